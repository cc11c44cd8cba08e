//! The manifest of a Parquet sink: what one commit holds, and what it was made from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::position::{Offsets, SourceFile};

/// Covers the manifest, the records and the layout of the sink's folder.
pub const FORMAT_VERSION: u32 = 1;

/// What every version of the manifest starts with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub foldline_format: u32,
    pub pipeline: String,
}

/// Which epoch of which checkpoints a sink holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// Changes with each rebuild.
    pub generation: String,
    pub epoch: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub commit: u64,
    /// Why the tables are not the pipeline's own, if they are not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub non_authoritative: Option<String>,
    /// `None` for a replay without checkpoints.
    pub cursor: Option<Cursor>,
    pub written_at: String,
    /// What became of the deliveries.
    pub counts: serde_json::Value,
    pub sources: Vec<SourcePosition>,
    pub tables: Vec<TableEntry>,
}

/// How far a source or reference table was read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourcePosition {
    pub name: String,
    pub url: String,
    pub file_count: u64,
    /// The last [`SourcePosition::FILES`], in the order in which they were read, each to its end.
    pub files: Vec<SourceFile>,
    pub offsets: Offsets,
}

impl SourcePosition {
    pub const FILES: usize = 1000;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableEntry {
    pub name: String,
    pub rows: u64,
    pub columns: Vec<ColumnEntry>,
    pub key: Vec<String>,
    /// The sum of each integer and decimal column, as text so that no digit is lost.
    pub control_totals: BTreeMap<String, String>,
    /// The whole table, in the order of its key, as of the last compaction.
    pub files: Vec<DataFile>,
    /// The rows that have come and gone since, oldest first. `rows` and the totals include them.
    pub changes: Vec<ChangeFiles>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeFiles {
    pub added: Vec<DataFile>,
    pub removed: Vec<DataFile>,
}

impl TableEntry {
    pub fn all_files(&self) -> impl Iterator<Item = &DataFile> {
        self.files.iter().chain(self.changes.iter().flat_map(|changes| changes.added.iter().chain(&changes.removed)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    /// From the sink's folder.
    pub path: String,
    pub rows: u64,
    pub bytes: u64,
    pub checksum: String,
    /// For compaction: its first row, packed, in base 64. Left out if it is long or the file before ends with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_row: Option<String>,
}
