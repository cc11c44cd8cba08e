//! The manifest of a Parquet sink: what one commit holds, and what it was made from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Covers the manifest, the claims and the layout of the sink's folder.
pub const FORMAT_VERSION: u32 = 1;

/// What every version of the manifest, and of a claim, starts with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub foldline_format: u32,
    pub pipeline: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub commit: u64,
    pub written_at: String,
    /// What became of the deliveries.
    pub counts: serde_json::Value,
    pub sources: Vec<SourcePosition>,
    pub tables: Vec<TableEntry>,
}

/// How far a source or reference table was read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourcePosition {
    pub name: String,
    pub url: String,
    /// In the order in which they were read, each to its end.
    pub files: Vec<SourceFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceFile {
    pub path: String,
    pub bytes: u64,
    pub etag: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TableEntry {
    pub name: String,
    pub rows: u64,
    pub columns: Vec<ColumnEntry>,
    pub key: Vec<String>,
    /// The sum of each integer and decimal column, as text so that no digit is lost.
    pub control_totals: BTreeMap<String, String>,
    pub files: Vec<DataFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ColumnEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DataFile {
    /// From the sink's folder.
    pub path: String,
    pub rows: u64,
    pub bytes: u64,
}
