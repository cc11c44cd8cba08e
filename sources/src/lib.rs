//! Source connectors. Each cuts its input into chunks, in source order, that any worker can decode.

mod avro;
mod cells;
pub mod compacted;
pub mod files;
pub mod kafka;
mod ranged;
mod table;
mod ticket;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use foldline_model::records::Records;
use foldline_plan::mistake::Problem;
use foldline_plan::source::{Medium, Source};
use foldline_stores::kafka::KafkaError;
use foldline_stores::position::{BucketPosition, Mark, Offsets, Position};
use foldline_stores::series::RecordError;
use foldline_stores::{Patience, StoreError};

use crate::files::FilesSource;
use crate::kafka::{Expander, KafkaSource};
use crate::table::TableSource;
pub use crate::ticket::{Redeemer, Ticket};

/// Records in one batch: enough to spread the cost of a step of the dataflow, and few enough to stay in the cache.
pub const BATCH_ROWS: usize = 4096;

/// A piece of the input that is already in memory. Iterating over it does the work of parsing it.
pub struct Chunk {
    pub batches: Box<dyn Iterator<Item = Result<Records, SourceError>> + Send>,
    /// How much of the source it stands for: bytes of files, or offsets of a log.
    pub size: u64,
    /// For messages fresh from a log: their timestamps in milliseconds, each with how many have it.
    pub times: Vec<(i64, u32)>,
    /// In the place of the batches, where the source has been asked to [`Connector::defer`].
    pub ticket: Option<Ticket>,
}

impl Chunk {
    pub fn new(batches: impl Iterator<Item = Result<Records, SourceError>> + Send + 'static, size: u64) -> Chunk {
        Chunk { batches: Box::new(batches), size, times: Vec::new(), ticket: None }
    }

    fn deferred(ticket: Ticket, size: u64) -> Chunk {
        Chunk { ticket: Some(ticket), ..Chunk::new(std::iter::empty(), size) }
    }
}

pub enum Piece {
    Chunk(Chunk),
    /// All chunks up to this place have been handed over, and no other.
    Reached(Mark),
    /// A place that a later [`Piece::Reached`] includes, and at which no commit may fall.
    Passed(Mark),
    /// A bucket of a compacted archive begins or has ended, so the aggregates in memory will not be needed soon or, if
    /// `is_final`, for this source at all. With a position, all chunks up to it have been handed over, and no other.
    Between {
        position: Option<BucketPosition>,
        is_final: bool,
    },
    /// The offsets of a partition from its last mark up to this one are lost, and that is accepted.
    Lost {
        topic: String,
        partition: usize,
        to: i64,
    },
}

impl Piece {
    /// Whether a commit may fall after it.
    pub fn is_mark(&self) -> bool {
        matches!(self, Piece::Reached(_) | Piece::Between { position: Some(_), .. })
    }
}

/// Reading stops when it breaks.
pub type Take<'a> = &'a mut dyn FnMut(Piece) -> ControlFlow<()>;

pub trait Connector: Send {
    /// The places between what has been read and the source's present end.
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError>;

    /// Reads up to each of `marks`, which this or an earlier run got from [`Connector::ahead`].
    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError>;

    /// Reads whatever comes, until the run stops.
    fn follow(&mut self, take: Take) -> Result<(), SourceError>;

    fn watch(&self) -> Option<Arc<dyn Watch>> {
        None
    }

    /// Asks for tickets in the place of the chunks that another process can fetch.
    fn defer(&mut self) {}

    /// Lets it leave out the records of other aggregates, where that is quicker.
    fn narrow(&mut self, _aggregate_id: &str) {}
}

/// Questions about a log that another thread may ask while it is read.
pub trait Watch: Send + Sync {
    /// Fails if the log is known not to be the one that `offsets` were read from.
    fn verify(&self, _offsets: &Offsets) -> Result<(), SourceError> {
        Ok(())
    }

    /// The log's present ends, if it answers.
    fn ends(&self) -> Option<Offsets>;

    /// Tells whoever monitors the log how far it has been committed.
    fn acknowledge(&self, _offsets: &Offsets) {}

    /// The time in milliseconds of the first event after `offsets`, if the log can tell.
    fn time_after(&self, _offsets: &Offsets) -> Option<i64> {
        None
    }
}

/// `from` is where an earlier run stopped. With `is_rebuild`, it began there, and the log may have been replaced since.
pub fn connect(
    pipeline: &str,
    source: &Source,
    from: &Position,
    is_rebuild: bool,
    patience: &Patience,
) -> Result<Box<dyn Connector>, SourceError> {
    (!is_rebuild).then(|| table::verify_unmoved(source, &from.offsets)).transpose()?;
    Ok(match &source.medium {
        Medium::Files(_) => Box::new(FilesSource::of(source, false, patience)?.expect("it has files").after(
            from,
            source.by_arrival,
            is_rebuild,
        )),
        Medium::Table(database) => {
            Box::new(TableSource::connect(source, database, &from.offsets, is_rebuild, patience)?)
        }
        Medium::Kafka(topics) => {
            let connector = KafkaSource::connect(
                &source.name,
                topics,
                &format!("foldline.{pipeline}"),
                from.offsets.clone(),
                patience,
            )?;
            Box::new(connector.parsing(source, from, is_rebuild)?)
        }
    })
}

/// Parses records that have only their original columns, as evidence keeps them.
pub fn expand(source: &Source, records: Records) -> Result<Records, SourceError> {
    expander(source)?(records)
}

fn expander(source: &Source) -> Result<compacted::Expand, SourceError> {
    Ok(match &source.medium {
        Medium::Files(files) => files::expander(&source.name, files, &source.needs)?,
        Medium::Table(_) => Arc::new(Ok),
        Medium::Kafka(_) => {
            let expander = Expander::new(source, &Patience::default());
            Arc::new(move |records| expander.expand(records))
        }
    })
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Kafka(#[from] KafkaError),
    #[error(transparent)]
    Log(#[from] foldline_stores::log::LogError),
    #[error(
        "`{name}` matches no file at {location}\n  hint: check its url; names that start with _ or . are passed over"
    )]
    NoFiles { name: String, location: String },
    #[error(
        "cannot tell the format of {0} from its name\n  hint: set `format`, or leave the file out with a url like folder/**/*.parquet"
    )]
    UnknownFormat(String),
    #[error("cannot use the schema registry: {0}")]
    Registry(String),
    #[error("{file} is truncated or unreadable: {cause}")]
    Unreadable { file: String, cause: String },
    #[error("{file} does not fit `{name}`: {problem}")]
    Mismatch { name: String, file: String, problem: Box<Problem> },
    #[error(
        "{file} of `{name}` has changed or moved since it was read, and its events have no versions to tell old from new\n  hint: undo that, or run with --rebuild; put new events in new files"
    )]
    Changed { name: String, file: String },
    #[error("{file} of `{name}` is no longer there\n  hint: run with --rebuild to go on with the files that are")]
    Gone { name: String, file: String },
    #[error(
        "offsets {} to {} of `{topic}`, partition {partition}, are needed and have been deleted, and no archive holds them\n  hint: name an `archive` that has them; or, if another source covers them or their loss is accepted, set accept_expired = true",
        offsets.start, offsets.end - 1
    )]
    Expired { topic: String, partition: usize, offsets: Range<i64> },
    #[error(
        "{lacking} of the messages that were read from `{topic}`, partition {partition}, have been compacted away\n  hint: name an `archive` that has them, or set accept_expired = true to rebuild without them"
    )]
    Compacted { topic: String, partition: usize, lacking: u64 },
    #[error("cannot use {location}: {cause}\n  hint: {hint}")]
    Layers { location: String, cause: String, hint: &'static str },
    #[error("the topic `{topic}` is not the one that {holder}: {cause}\n  hint: {hint}")]
    Replaced { topic: String, holder: &'static str, cause: String, hint: &'static str },
}

impl SourceError {
    pub fn mismatch(origin: &foldline_model::records::Origin, problem: Problem) -> SourceError {
        SourceError::Mismatch { name: origin.source.clone(), file: origin.file.clone(), problem: problem.into() }
    }
}
