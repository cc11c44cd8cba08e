//! Renders a plan as a running dataflow, feeds it, and publishes what it computes.

pub mod engine;
pub mod feed;
mod ingest;
mod passes;
mod render;
mod replay;
mod summary;

pub use foldline_operators::counts::Counts;
pub use foldline_operators::decode::Pass;
pub use foldline_operators::{Tick, Update};

pub use crate::passes::passes;
pub use crate::replay::{Progress, replay};
pub use crate::summary::{Summary, Tolerated};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] foldline_sources::SourceError),
    #[error(transparent)]
    Sink(#[from] foldline_sinks::SinkError),
    #[error("the workers failed: {0}")]
    Workers(String),
}
