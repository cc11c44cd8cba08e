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

pub mod generate;
#[doc(hidden)]
pub mod list;

pub use foldline_pipelines::inspect::{Inspection, Reject};
pub use foldline_pipelines::{
    Archived, Cluster, Counts, Error, Means, Progress, Run, Summary, archive, compact, generation, health, history,
    repairs, replay,
};
pub use foldline_plan::Plan;
pub use foldline_stores::Patience;
