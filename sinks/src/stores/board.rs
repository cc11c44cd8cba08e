//! How far behind a run's read stores are, and which of them must make way for the others.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use foldline_stores::Patience;
use parking_lot::Mutex;

/// A sink that works, and is yet this far behind, is short of something.
const OVERLOAD: Duration = Duration::from_secs(2);
/// A sink that is shed still writes this often.
const LONGEST_SHED: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct Pace {
    /// When the first epoch was committed that it lacks.
    pub since: Option<SystemTime>,
    pub is_shed: bool,
    pub(super) is_failing: bool,
    pub(super) is_low_priority: bool,
}

#[derive(Default)]
pub struct Board {
    paces: Mutex<BTreeMap<String, Pace>>,
    is_pipeline_behind: AtomicBool,
    /// Its troubles do not make the pipeline unready.
    pub patience: Patience,
}

fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

impl Board {
    pub fn new(follows: bool) -> Board {
        Board { patience: if follows { Patience::endless() } else { Patience::default() }, ..Board::default() }
    }

    pub fn paces(&self) -> BTreeMap<String, Pace> {
        self.paces.lock().clone()
    }

    /// Takes the age of the last message that was read, while others wait.
    pub fn note_lag(&self, lag: Duration) {
        self.is_pipeline_behind.store(lag >= OVERLOAD, Ordering::Relaxed);
    }

    pub(super) fn note(&self, sink: &str, change: impl FnOnce(&mut Pace)) {
        change(self.paces.lock().entry(sink.into()).or_default());
    }

    pub(super) fn forget(&self, sink: &str) {
        self.paces.lock().remove(sink);
    }

    /// Whether a sink whose oldest waiting epoch is from `since` should leave it for now.
    pub(super) fn sheds(&self, sink: &str, since: SystemTime) -> bool {
        let mut paces = self.paces.lock();
        let is_short = |own: &Pace| {
            !own.is_low_priority && !own.is_failing && own.since.is_some_and(|since| age(since) >= OVERLOAD)
        };
        let is_overloaded = self.is_pipeline_behind.load(Ordering::Relaxed) || paces.values().any(is_short);
        paces.get_mut(sink).is_some_and(|own| {
            own.is_shed = own.is_low_priority && is_overloaded && age(since) < LONGEST_SHED;
            own.is_shed
        })
    }
}
