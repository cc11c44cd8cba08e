//! Copies a source's topics or its log to its archive, exactly once. The format is in [`foldline_stores::archive`].

mod archiver;
mod table;
mod topics;

use std::sync::Arc;

use foldline_plan::Plan;
use foldline_plan::source::{Medium, Source};
use foldline_stores::Patience;
use foldline_stores::position::Offsets;
use serde::Serialize;

use crate::Error;

#[derive(Debug, Serialize)]
pub struct Archived {
    pub source: String,
    /// What this run has added, audit rows included.
    pub messages: u64,
    pub commits: u64,
    pub offsets: Offsets,
}

fn archive_source(plan: &Arc<Plan>, source: &Source, patience: &Patience) -> Option<Result<Archived, Error>> {
    let archiving = source.archive.as_ref()?;
    let outcome = match &source.medium {
        Medium::Kafka(own) => topics::copy(plan, source, own, archiving, patience),
        Medium::Table(database) => table::copy(&source.name, database, archiving, patience),
        Medium::Files(_) => return None,
    };
    Some(outcome.inspect_err(|_| patience.stop()))
}

/// Archives every source that names an archive: to its present end or, with endless patience, until that is told to stop.
pub fn archive(plan: &Arc<Plan>, patience: &Patience) -> Result<Vec<Archived>, Error> {
    if plan.sources.iter().all(|source| source.archive.is_none()) {
        return Err(Error::refused(
            "no source names an archive",
            "give a kafka or log source one, as in archive = \"s3://bucket/orders\"",
        ));
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            plan.sources.iter().map(|source| scope.spawn(move || archive_source(plan, source, patience))).collect();
        threads
            .into_iter()
            .filter_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
