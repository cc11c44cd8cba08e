//! Decides when appended changes are merged, and merges them on a thread of its own.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldline_model::budget::Budget;
use foldline_plan::table::Table;
use foldline_stores::manifest::TableEntry;
use foldline_stores::series::Series;

use super::data::Writer;
use super::table;
use crate::SinkError;

/// When a table has this many sets of changes, they are merged with one another.
const MANY_CHANGES: usize = 16;
/// At this many, commits wait for that.
const MOST_CHANGES: usize = 64;
/// Merging changes into tables takes at most about one part in this many of the time.
const DUTY: u32 = 10;

/// A table's position, how many sets of changes were merged, and its entry with them merged.
type Compacted = (usize, usize, TableEntry);

struct Job {
    commit: u64,
    is_full: bool,
    started: Instant,
    thread: JoinHandle<Result<Vec<Compacted>, SinkError>>,
}

#[derive(Default)]
pub(super) struct Compactor {
    job: Option<Job>,
    /// When the oldest changes that no full compaction has taken were first seen.
    waiting_since: Option<Instant>,
    last_took: Duration,
}

impl Compactor {
    /// The commit under whose number files are being written.
    pub fn running_commit(&self) -> Option<u64> {
        self.job.as_ref().map(|job| job.commit)
    }

    /// Starts a compaction if none is running and one is due. With `interval` zero, any change makes one due.
    pub fn start(
        &mut self,
        records: &Series,
        commit: u64,
        tables: &[Table],
        entries: &[TableEntry],
        interval: Duration,
        means: (usize, Arc<Budget>),
    ) {
        let most = entries.iter().map(|entry| entry.changes.len()).max().unwrap_or(0);
        if most == 0 || self.job.is_some() {
            return;
        }
        let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        let is_full = interval.is_zero() || waited >= interval.max(self.last_took * DUTY);
        let least = if is_full { 1 } else { MANY_CHANGES };
        if most < least {
            return;
        }
        self.waiting_since.take_if(|_| is_full);
        let due = tables
            .iter()
            .cloned()
            .zip(entries.iter().cloned())
            .enumerate()
            .filter(|(_, (_, entry))| entry.changes.len() >= least);
        let (due, writer): (Vec<_>, _) = (due.collect(), Writer::new(records, commit, means));
        let compact = move |(index, (table, entry)): (usize, (Table, TableEntry))| {
            Ok((index, entry.changes.len(), table::compacted(&writer, &table, &entry, is_full)?))
        };
        let thread = foldline_stores::in_background("compact", move || due.into_iter().map(compact).collect());
        self.job = Some(Job { commit, is_full, started: Instant::now(), thread });
    }

    /// Puts a finished compaction's files into `entries`, and says whether there was one.
    pub fn adopt(&mut self, entries: &mut [TableEntry], waits: bool) -> Result<bool, SinkError> {
        let waits = waits || entries.iter().any(|entry| entry.changes.len() >= MOST_CHANGES);
        let Some(job) = self.job.take_if(|job| waits || job.thread.is_finished()) else { return Ok(false) };
        for (index, merged, compacted) in job.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))? {
            entries[index].files = compacted.files;
            entries[index].changes.splice(..merged, compacted.changes);
        }
        if job.is_full {
            self.last_took = job.started.elapsed();
        }
        Ok(true)
    }
}
