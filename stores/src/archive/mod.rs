//! The archive of a log: its messages as they were, in Parquet, with a manifest for each commit.
//!
//! ```text
//! date=2026-01-31/COMMIT-N.parquet    the messages of one topic with timestamps on that day
//! _audit/date=…/COMMIT-N.parquet      the same for the audit rows of a log that commands write
//! _manifest/COMMIT.json               creating it is the commit
//! _staging/                           files that have not been moved into place
//! ```
//!
//! A file moves into place only after its commit, so whoever reads all `date=` folders sees no message twice.

mod messages;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use bytes::Bytes;
use foldline_model::types::{self, BIGINT, TEXT};
use serde::{Deserialize, Serialize};

pub use self::messages::{Message, columns};
use crate::position::Offsets;
use crate::series::{RecordError, Series};
use crate::{Store, StoreError};

pub const FORMAT_VERSION: u32 = 1;
pub const STAGING: &str = "_staging";
pub const AUDIT: &str = "_audit";

pub fn header_fields() -> Fields {
    [types::field("name", TEXT), types::field("value", DataType::Binary)].into()
}

/// What is kept of a message, apart from where it was.
pub fn message_fields() -> [FieldRef; 4] {
    [
        types::field("timestamp", types::timestamp()),
        types::field("key", DataType::Binary),
        types::field("headers", types::list_of(DataType::Struct(header_fields()))),
        types::field("value", DataType::Binary),
    ]
}

pub fn schema() -> SchemaRef {
    let place =
        [types::field("topic", TEXT), types::field("partition", DataType::Int32), types::field("offset", BIGINT)];
    Arc::new(Schema::new([&place[..], &message_fields()].concat()))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commit {
    pub token: String,
    pub written_at: String,
    /// What the archive covers as of this commit.
    pub offsets: Offsets,
    pub ranges: Vec<OffsetRange>,
    pub files: Vec<ArchiveFile>,
    /// If it is the archive of a log that commands write.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<ArchivedLog>,
}

/// What a restore needs beside the messages, as of one commit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ArchivedLog {
    pub id: String,
    /// See [`Log::salt`](crate::log::Log::salt).
    pub salt: String,
    /// The topic of its events. All others hold audit rows.
    pub events: String,
    /// Whether it is kept in tables, whose rows have an offset of their number less one.
    pub is_table: bool,
    /// For each audit class, the time before which the log has purged its rows.
    pub purged: BTreeMap<String, i64>,
    /// No event before this number was left in its outbox.
    pub unpublished_from: Option<i64>,
}

/// The commit holds every message of the partition from one offset up to, and without, another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OffsetRange {
    pub topic: String,
    pub partition: usize,
    pub from: i64,
    pub to: i64,
    pub messages: u64,
}

/// Its rows are in the order of their offsets within each partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArchiveFile {
    pub path: String,
    pub staged: String,
    pub topic: String,
    pub messages: u64,
    pub bytes: u64,
    pub checksum: String,
}

#[derive(Clone)]
pub struct Archive(pub Series);

impl Archive {
    pub fn new(store: Store) -> Archive {
        Archive(Series { store, folder: "_manifest", format: FORMAT_VERSION, hint: "restore the file from a backup" })
    }

    /// A commit that must exist.
    pub async fn commit(&self, number: u64) -> Result<Commit, RecordError> {
        self.0.read(number).await?.ok_or_else(|| self.0.damaged(&self.0.path(number), "it is missing"))
    }

    /// The number of the last commit, which is `known` or a later one.
    pub async fn last(&self, known: u64) -> Result<u64, StoreError> {
        Ok(self.0.numbers(known).await?.last().copied().unwrap_or(known))
    }

    /// The paths of the files that have moved into place, each with the number of its commit.
    pub async fn files_in_place(&self) -> Result<BTreeMap<String, u64>, StoreError> {
        let commit = |path: &str| {
            let dated = path.strip_prefix(AUDIT).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path);
            let name = dated.strip_prefix("date=")?.split_once('/')?.1.strip_suffix(".parquet")?;
            name.split_once('-')?.0.parse().ok()
        };
        let files = self.0.store.list("").await?.into_iter();
        Ok(files.filter_map(|file| commit(&file.path).map(|number| (file.path, number))).collect())
    }

    /// Reads a committed file, also while it is on its way into place.
    pub async fn file(&self, file: &ArchiveFile) -> Result<Bytes, RecordError> {
        match self.0.verified(&file.path, &file.checksum).await {
            Err(RecordError::Damaged { .. }) => match self.0.verified(&file.staged, &file.checksum).await {
                Err(RecordError::Damaged { .. }) => self.0.verified(&file.path, &file.checksum).await,
                staged => staged,
            },
            in_place => in_place,
        }
    }

    /// Moves a commit's files into place, if that has not been done.
    pub async fn settle(&self, commit: &Commit) -> Result<(), StoreError> {
        let moves = commit.files.iter().map(|file| self.0.store.rename(&file.staged, &file.path));
        crate::at_once(moves).await.map(drop)
    }
}
