//! What a run may use of the machine, and the watch that keeps it within its memory.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use foldline_model::budget::Budget;
use foldline_plan::Plan;

use crate::Error;
use crate::cluster::Cluster;
use crate::feed::Feed;

/// In hundredths: of the machine's memory, the default budget; and of the budget, where it gets tight, where the run
/// is told to stop, and where it is not waited for.
const DEFAULT: usize = 85;
const LEVELS: [usize; 3] = [80, 103, 108];
/// The process is looked at often enough for one that grows this fast.
const BYTES_A_MILLISECOND: usize = 4 << 20;
/// Where the system does not tell how much memory it has.
const UNKNOWN_BYTES: usize = 8 << 30;

#[derive(Clone, Default)]
pub struct Means {
    /// Threads in this process.
    pub workers: usize,
    /// In bytes, for the whole process. The default is most of what the machine or the cgroup has.
    pub memory: Option<usize>,
    pub cluster: Option<Cluster>,
    /// Ends the process where a run cannot wait for its threads: it is running out of memory, or its cluster has
    /// failed. Nothing half-done is visible then.
    pub last_resort: Option<fn(&Error) -> !>,
    /// Has the allocator give the system back what has been freed.
    pub release: Option<fn()>,
}

impl From<usize> for Means {
    fn from(workers: usize) -> Means {
        Means { workers, ..Means::default() }
    }
}

/// A line of one of the kernel's lists, in bytes.
fn listed(path: &str, name: &str) -> Option<usize> {
    let text = std::fs::read_to_string(path).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
}

/// The least of the machine's memory and the limits of the process's cgroups.
fn available() -> Option<usize> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(("/sys/fs/cgroup", group, "memory.max")),
        [_, "memory", group] => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    let paths = limits.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |own| format!("{root}{}/{file}", own.display()))
    });
    let limits = paths.filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.chain(listed("/proc/meminfo", "MemTotal:")).min()
}

impl Means {
    pub fn bytes(&self) -> usize {
        self.memory.unwrap_or_else(|| available().map_or(UNKNOWN_BYTES, |bytes| bytes / 100 * DEFAULT))
    }

    pub(crate) fn budget(&self, plan: &Plan) -> Result<Arc<Budget>, Error> {
        let least = Budget::least(self.workers);
        if self.memory.is_some_and(|bytes| bytes < least) {
            let message = format!("--workers {} needs a memory budget of {} MiB or more", self.workers, least >> 20);
            return Err(Error::refused(message, "raise --memory, or lower --workers"));
        }
        Ok(Budget::new(self.bytes(), self.workers, foldline_stores::scratch::disk(plan.data.clone())))
    }

    /// Works until `ending` is dropped.
    pub(crate) fn watch(&self, feed: &Feed, ending: &Receiver<()>) {
        let (budget, mut pause) = (&feed.budget, Duration::ZERO);
        let [tight, over, far_over] = LEVELS.map(|level| budget.bytes / 100 * level);
        let look = || listed("/proc/self/status", "VmRSS:");
        let relieve = |resident: usize| match self.release.filter(|_| resident > tight) {
            Some(release) => {
                release();
                look()
            }
            None => Some(resident),
        };
        while ending.recv_timeout(pause) == Err(RecvTimeoutError::Timeout)
            && let Some(resident) = look().and_then(relieve)
        {
            budget.set_tight(resident > tight);
            let error = || {
                let holder = budget.largest_holder().filter(|holder| holder.1 > budget.bytes / 16);
                Error::OutOfMemory { mebibytes: budget.bytes >> 20, holder: holder.map(|holder| holder.0) }
            };
            if resident > over {
                feed.close(Some(error()));
            }
            if let Some(end) = self.last_resort.filter(|_| resident > far_over) {
                end(&feed.take_failure().unwrap_or_else(error));
            }
            pause = Duration::from_millis((tight.saturating_sub(resident) / BYTES_A_MILLISECOND).clamp(2, 500) as u64);
        }
    }
}
