//! Foldline keeps exact projections of an event log, from one pipeline file.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let plan = foldline::Plan::load("orders.toml".as_ref())?;
//! let summary = foldline::replay(plan, 4, &|_| {})?;
//! assert!(!summary.has_findings());
//! # Ok(())
//! # }
//! ```

extern crate self as foldline;

mod arguments;
mod audit;
mod console;
mod cost;
mod demo;
pub mod generate;
mod generations;
mod http;
mod init;
mod list;
mod metrics;
mod monitor;
mod operate;
mod outbox;
mod payments;
mod process;
mod program;
mod recovery;
mod report;
pub mod rules;
mod sagas;
mod serve;
mod status;
mod testing;
mod timeline;

pub use foldline_pipelines::inspect::{Inspection, Reject};
pub use foldline_pipelines::{
    Archived, Cluster, Counts, Error, Means, Progress, Run, Summary, archive, compact, generation, health, history,
    repairs, replay,
};
pub use foldline_plan::Plan;
pub use foldline_stores::Patience;
/// The allocator that Foldline is tuned for, and can have give memory back under `--memory`.
pub use mimalloc::MiMalloc as Allocator;

pub use crate::program::main;
use crate::program::{CLEAN, FAILED, FINDINGS, Outcome, conclude};
