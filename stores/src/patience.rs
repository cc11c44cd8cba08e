//! How long to wait for a service that fails, and the list of those that are failing now.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// For a run that will end, and for one that has been told to stop.
const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Trouble {
    pub subject: String,
    pub since: SystemTime,
    pub cause: String,
}

#[derive(Default)]
struct State {
    is_endless: bool,
    is_stopping: bool,
    is_told_to_stop: bool,
    troubles: BTreeMap<String, Trouble>,
}

/// Shared by all of a run's clients. The default gives up after a few attempts.
#[derive(Clone, Default)]
pub struct Patience(Arc<(Mutex<State>, Condvar)>);

impl Patience {
    /// Waits out any outage, until it is told to stop.
    pub fn endless() -> Patience {
        let patience = Patience::default();
        patience.lock().is_endless = true;
        patience
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    pub fn is_endless(&self) -> bool {
        self.lock().is_endless
    }

    /// Asks the run to commit what it has read, and to end.
    pub fn stop(&self) {
        self.lock().is_told_to_stop = true;
        self.wind_down();
    }

    /// The same, from the run itself, so that another may follow it.
    pub fn wind_down(&self) {
        self.lock().is_stopping = true;
        self.0.1.notify_all();
    }

    pub fn begin_again(&self) {
        let mut state = self.lock();
        (state.is_stopping, state.troubles) = (state.is_told_to_stop, BTreeMap::new());
    }

    pub fn is_told_to_stop(&self) -> bool {
        self.lock().is_told_to_stop
    }

    pub fn is_stopping(&self) -> bool {
        self.lock().is_stopping
    }

    /// Returns false, and early, if the run is told to stop.
    pub fn sleep(&self, time: Duration) -> bool {
        let mut state = self.lock();
        self.0.1.wait_while_for(&mut state, |state| !state.is_stopping, time);
        !state.is_stopping
    }

    pub fn troubles(&self) -> Vec<Trouble> {
        self.lock().troubles.values().cloned().collect()
    }

    pub fn note_trouble(&self, subject: &str, cause: &dyn Display) {
        let (mut state, cause) = (self.lock(), cause.to_string());
        let new = || Trouble { subject: subject.into(), since: SystemTime::now(), cause: String::new() };
        let trouble = state.troubles.entry(subject.into()).or_insert_with(new);
        if trouble.cause.is_empty() {
            tracing::warn!(subject, cause, "failing, and trying again");
        }
        trouble.cause = cause;
    }

    pub fn note_recovery(&self, subject: &str) {
        if let Some(trouble) = self.lock().troubles.remove(subject) {
            tracing::info!(subject, seconds = trouble.since.elapsed().unwrap_or_default().as_secs(), "working again");
        }
    }

    /// How long to pause after `failures` in a row, or `None` to give up.
    pub fn pause(&self, subject: &str, failures: u32, cause: &dyn Display) -> Option<Duration> {
        if failures >= ATTEMPTS && (self.is_stopping() || !self.is_endless()) {
            return None;
        }
        if self.is_endless() {
            self.note_trouble(subject, cause);
        }
        Some((FIRST_PAUSE * (1 << failures.min(8))).min(LONGEST_PAUSE).mul_f64(rand::random_range(0.5..1.0)))
    }

    /// Repeats `work` while it fails in a way that `may_pass`.
    pub fn retry<T, E: Display>(
        &self,
        subject: &str,
        may_pass: impl Fn(&E) -> bool,
        mut work: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        for failures in 1.. {
            match work() {
                Err(error) if may_pass(&error) => self.sleep(self.pause(subject, failures, &error).ok_or(error)?),
                outcome => return outcome.inspect(|_| self.note_recovery(subject)),
            };
        }
        work()
    }
}
