//! Source connectors. Each cuts its input into chunks, in source order, that any worker can decode.

pub mod files;

use std::ops::ControlFlow;

use foldline_model::records::Records;
use foldline_plan::mistake::Problem;
use foldline_stores::StoreError;
use foldline_stores::manifest::SourcePosition;

/// Records in one batch: enough to spread the cost of a step of the dataflow, and few enough to stay in the cache.
const BATCH_ROWS: usize = 4096;

/// A piece of the input that is already in memory. Iterating over it does the work of parsing it.
pub struct Chunk {
    pub batches: Box<dyn Iterator<Item = Result<Records, SourceError>> + Send>,
    /// How much of the source's size it stands for.
    pub bytes: u64,
}

pub trait Connector: Send + Sync {
    /// The end that [`Connector::read`] reads to.
    fn position(&self) -> SourcePosition;

    /// The size of the input up to that end.
    fn bytes(&self) -> u64;

    /// Hands each chunk to `take`, until there are no more or it breaks.
    fn read(&self, take: &mut dyn FnMut(Chunk) -> ControlFlow<()>) -> Result<(), SourceError>;
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "`{name}` matches no file at {location}\n  hint: check its url; names that start with _ or . are passed over"
    )]
    NoFiles { name: String, location: String },
    #[error(
        "cannot tell the format of {0} from its name\n  hint: set `format`, or leave the file out with a url like folder/**/*.parquet"
    )]
    UnknownFormat(String),
    #[error("{file} is truncated or unreadable: {cause}")]
    Unreadable { file: String, cause: String },
    #[error("{file} does not fit `{name}`: {problem}")]
    Mismatch { name: String, file: String, problem: Box<Problem> },
}
