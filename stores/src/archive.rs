//! The archive of a log: its messages as they were, in Parquet, with a manifest for each commit.
//!
//! ```text
//! date=2026-01-31/COMMIT-N.parquet    the messages of one topic with timestamps on that day
//! _manifest/COMMIT.json               creating it is the commit
//! _staging/                           files that have not been moved into place
//! ```
//!
//! A file moves into place only after its commit, so whoever reads all `date=` folders sees no message twice.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use bytes::Bytes;
use foldline_model::types::{self, BIGINT, TEXT};
use serde::{Deserialize, Serialize};

use crate::position::Offsets;
use crate::series::{RecordError, Series};
use crate::{Store, StoreError};

pub const FORMAT_VERSION: u32 = 1;
pub const STAGING: &str = "_staging";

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
