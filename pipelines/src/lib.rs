//! Renders a plan as a running dataflow, feeds it, commits what it has folded, and publishes what it computes.
//!
//! ```text
//! readers ─ intake ─ feed ─ workers ─ gather ─ committer ─┬─ checkpoint
//!           (source order,                                 └─ then sinks
//!            ticks, epochs)
//! ```

mod ages;
mod archive;
mod catch_up;
mod checkpoint;
mod cluster;
mod commit;
pub mod compact;
mod decide;
pub mod engine;
pub mod feed;
mod follow;
pub mod freshness;
mod gather;
pub mod generation;
mod guide;
pub mod health;
pub mod history;
mod ingest;
pub mod inspect;
mod intake;
mod journal;
mod means;
mod meter;
pub mod once;
mod outlets;
mod passes;
mod readers;
mod references;
mod render;
pub mod repairs;
mod restore;
mod role;
mod run;
pub mod served;
mod session;
mod shipping;
mod snapshot;
mod start;
mod status;
mod summary;
mod tally;
pub mod versions;

pub use foldline_operators::counts::Counts;
pub use foldline_operators::decode::Pass;
pub use foldline_operators::{Tick, Update};

pub use crate::archive::{Archived, archive};
pub use crate::catch_up::Progress;
pub use crate::cluster::Cluster;
pub use crate::means::Means;
pub use crate::passes::passes;
pub use crate::run::{Run, replay};
pub use crate::summary::{Summary, Tolerated};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] foldline_sources::SourceError),
    #[error(transparent)]
    Sink(#[from] foldline_sinks::SinkError),
    #[error(transparent)]
    Store(#[from] foldline_stores::StoreError),
    #[error(transparent)]
    Record(#[from] foldline_stores::series::RecordError),
    #[error(transparent)]
    Spill(#[from] std::io::Error),
    #[error("the rules that the generation keeps cannot be planned here:\n{0}")]
    Rules(#[from] foldline_plan::mistake::Mistakes),
    #[error(
        "the run needs more than its memory budget of {mebibytes} MiB{}\n  hint: raise --memory, or spread the run over more processes with --hosts",
        holder.as_ref().map(|holder| format!(", mostly for {holder}, which cannot spill to disk")).unwrap_or_default()
    )]
    OutOfMemory { mebibytes: usize, holder: Option<String> },
    /// The cluster can resume from its last commit.
    #[error("{0}")]
    PeerLost(String),
    #[error("{0}")]
    Elsewhere(String),
    #[error("another generation serves now")]
    Retired,
    #[error(transparent)]
    Log(#[from] foldline_stores::log::LogError),
    #[error("the workers failed: {0}")]
    Workers(String),
    #[error(
        "the checkpoint in {location} was made with other rules, in {}\n  hint: build new tables beside these with `foldline rebuild`, replace them with --rebuild, or undo the change",
        sections.join(", ")
    )]
    OtherRules { location: String, sections: Vec<String> },
    #[error(
        "{location} holds the checkpoints of the pipeline `{pipeline}`\n  hint: give each pipeline a folder of its own"
    )]
    OtherPipeline { location: String, pipeline: String },
    #[error("this run is fenced: one that started later has taken over {0}")]
    Fenced(String),
    #[error(
        "the sink `{0}` no longer holds what this run gave it\n  hint: start again, which gives it its tables whole; see that no other pipeline writes to it"
    )]
    SinkMoved(String),
    #[error("{message}\n  hint: {hint}")]
    Refused { message: String, hint: String },
}

impl Error {
    pub(crate) fn no_checkpoint(folder: &checkpoint::Folder) -> Error {
        let hint = "start the pipeline with `foldline run`, or set `checkpoints` and replay it";
        Error::refused(format!("there is no checkpoint in {}", folder.location()), hint)
    }

    pub(crate) fn refused(message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error::Refused { message: message.into(), hint: hint.into() }
    }
}
