//! Sink connectors.
//!
//! A sink stores its cursor together with its data, so it knows which epoch it holds after any crash.
//! Publishing has two steps, so that a run with several sinks shows nothing until all of them hold its data.

mod changes;
mod documents;
mod kafka;
pub mod parquet;
mod spool;
pub mod stores;

use std::sync::Arc;

use foldline_model::budget::Budget;
use foldline_plan::Plan;
use foldline_plan::purpose::Purpose;
use foldline_plan::sink::{Destination, Sink};
use foldline_stores::kafka::KafkaError;
use foldline_stores::manifest::{Cursor, SourcePosition};
use foldline_stores::series::RecordError;
use foldline_stores::{Patience, StoreError};

pub use crate::changes::{Changes, Run};
pub use crate::spool::{Delta, Spool};

/// What a sink is given of one epoch.
pub struct Epoch<'a> {
    /// `None` for a replay without checkpoints.
    pub cursor: Option<Cursor>,
    /// In the order of the sink's outputs.
    pub tables: Vec<&'a Delta>,
    /// Whether they are the whole tables, which replace whatever the sink holds.
    pub is_whole: bool,
    /// Whether the run ends with it.
    pub is_last: bool,
    pub sources: &'a [SourcePosition],
    pub counts: serde_json::Value,
    /// How many threads may encode at once.
    pub threads: usize,
    pub budget: &'a Arc<Budget>,
}

pub trait Connector: Send {
    /// The epoch that the sink holds of all its tables. Changes nothing.
    fn cursor(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// Shuts out every earlier writer, and then gives the cursor. It is called again after a failure.
    fn take_over(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// Whether it must be shown all rows of a table through [`Connector::observe`], also after a restart.
    fn observes(&self, _table: usize) -> bool {
        false
    }

    /// Called once with each change, before it is delivered.
    fn observe(&mut self, _table: usize, _changes: &Changes) {}

    /// Writes the epoch where no reader looks yet. It may not be committed yet.
    fn stage(&mut self, _epoch: &Epoch) -> Result<(), SinkError> {
        Ok(())
    }

    /// Makes the staged epoch the one that readers see.
    fn switch(&mut self, epoch: &Epoch) -> Result<(), SinkError>;

    /// Does or starts the housekeeping that is due. With `is_last`, does all of it.
    fn maintain(&mut self, _is_last: bool) -> Result<(), SinkError> {
        Ok(())
    }

    /// For a sink that writes at its own pace: whether it waits for [`Connector::permit`].
    /// With `is_last`, it says no only once it has nothing left to write.
    fn asks_to_take_over(&mut self, _is_last: bool) -> Result<bool, SinkError> {
        Ok(false)
    }

    /// The run was still the pipeline's own after the sink had asked.
    fn permit(&mut self) {}
}

/// Fails, before any work is done, if something is in the sink's way.
pub fn connect(
    plan: &Plan,
    sink: &Sink,
    patience: &Patience,
    board: &Arc<stores::Board>,
) -> Result<Box<dyn Connector>, SinkError> {
    let tables = sink.outputs.iter().map(|&output| plan.outputs[output].table.clone()).collect();
    Ok(match &sink.destination {
        Destination::Parquet(folder) => {
            let caveat = match &plan.options.purpose {
                Purpose::Trial { cut: Some(cut), .. } => Some(format!("a replay as of {cut}")),
                Purpose::Trial { cut: None, .. } => Some("a trial replay".into()),
                _ => None,
            };
            Box::new(parquet::ParquetSink::open(&plan.name, caveat, folder, tables, patience)?)
        }
        Destination::Kafka { connection, topics, pattern } => {
            // Pipelines of one name that write to different topics must not fence each other.
            let identity = format!("foldline.{}.{}.{}", plan.name, sink.name, pattern.replace("{table}", ""));
            Box::new(kafka::KafkaSink::open(&plan.name, identity, connection, topics, tables)?)
        }
        Destination::Store(store) => Box::new(stores::Detached::open(&plan.name, store, tables, board)?),
    })
}

#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Kafka(#[from] KafkaError),
    #[error(transparent)]
    Spill(#[from] std::io::Error),
    #[error(
        "{0} was not written by Foldline, so it is left alone\n  hint: move it away, or give the sink another folder"
    )]
    Foreign(String),
    #[error(
        "the topic `{0}` holds messages that this pipeline did not write, so it is left alone\n  hint: give the sink another `topic`"
    )]
    ForeignTopic(String),
    #[error(
        "one of the topics `{0}` has been deleted during the run\n  hint: start again, which sends the tables whole"
    )]
    TopicsReplaced(String),
    #[error(
        "{location} holds the output of the pipeline `{pipeline}`\n  hint: give each pipeline a folder of its own, or empty this one"
    )]
    OtherPipeline { location: String, pipeline: String },
    #[error(
        "{location} is in format {version}, which is newer than this program\n  hint: upgrade Foldline, or give the sink another folder"
    )]
    NewerFormat { location: String, version: u32 },
    #[error("a run that started later has taken over {0}, and its output stays")]
    Superseded(String),
    #[error("cannot use {store}: {fault}")]
    ReadStore { store: String, fault: stores::Fault },
    #[error("cannot encode the table `{table}`: {cause}")]
    Encode { table: String, cause: ::parquet::errors::ParquetError },
}

impl SinkError {
    /// Whether it may help to wait and take over again.
    pub fn may_pass(&self) -> bool {
        matches!(self, SinkError::Kafka(error) if error.may_pass())
    }
}
