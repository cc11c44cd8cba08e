//! Sink connectors.
//!
//! Publishing has two steps, so that a run with several sinks shows nothing until all of them hold its data.

pub mod parquet;
mod snapshot;

use foldline_plan::table::Table;
use foldline_stores::StoreError;
use foldline_stores::manifest::SourcePosition;

pub use crate::snapshot::{Run, Snapshot};

/// Tables as of one moment, and what they were made from.
pub struct Commit<'a> {
    pub tables: Vec<(&'a Table, &'a Snapshot)>,
    pub sources: &'a [SourcePosition],
    pub counts: serde_json::Value,
    /// How many threads may encode at once.
    pub threads: usize,
}

pub trait Connector {
    /// Writes the commit where no reader looks yet.
    fn stage(&mut self, commit: &Commit) -> Result<(), SinkError>;

    /// Makes the staged commit the one that readers see.
    fn switch(&mut self) -> Result<(), SinkError>;

    /// Removes what earlier commits left and nobody can still be reading.
    fn tidy(&mut self) -> Result<(), SinkError>;
}

#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "{0} was not written by Foldline, so it is left alone\n  hint: move it away, or give the sink another folder"
    )]
    Foreign(String),
    #[error(
        "{location} holds the output of the pipeline `{pipeline}`\n  hint: give each pipeline a folder of its own, or empty this one"
    )]
    OtherPipeline { location: String, pipeline: String },
    #[error(
        "{location} is in format {version}, which is newer than this program\n  hint: upgrade Foldline, or give the sink another folder"
    )]
    NewerFormat { location: String, version: u32 },
    #[error("a run that started later has published to {0}, and its output stays")]
    Superseded(String),
    #[error("cannot encode the table `{table}`: {cause}")]
    Encode { table: String, cause: ::parquet::errors::ParquetError },
}
