//! Keeps a run going for the roles `projector` and `query`. Its failures are no reason to stop taking commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldline::health::{Health, Status};
use foldline::{Error, Run};
use parking_lot::Mutex;

use super::Service;

const SUBJECT: &str = "the projection";
/// A projector can merge away the files of a checkpoint that another process is reading.
const FIRST_ATTEMPTS: u32 = 4;

#[derive(Default)]
pub(super) struct Projection {
    run: Mutex<Option<Arc<Health>>>,
    had_caught_up: AtomicBool,
}

impl Projection {
    pub fn is_following(&self) -> bool {
        self.run.lock().as_ref().is_some_and(|run| run.is_following())
    }

    /// Now or earlier.
    pub fn has_caught_up(&self) -> bool {
        self.had_caught_up.load(Ordering::Relaxed) || self.is_following()
    }

    pub fn status(&self) -> Option<Status> {
        self.run.lock().as_ref().map(|run| run.status())
    }

    /// The service's patience has been told to stop.
    pub fn stop(&self) {
        self.run.lock().iter().for_each(|run| run.patience.stop());
    }

    /// Fails if no run gets as far as catching up, or if it is fenced and has nothing to serve.
    pub fn keep(
        &self,
        service: &Service,
        workers: usize,
        mut commits: bool,
        mut is_rebuild: bool,
    ) -> Result<(), Error> {
        let patience = &service.patience;
        for attempt in 1.. {
            let run = Run::following(service.plan.clone(), workers)
                .serving(service.tables.clone(), commits)
                .rebuilding(is_rebuild);
            let health = self.run.lock().insert(run.health()).clone();
            if patience.is_stopping() {
                break;
            }
            let outcome = run.execute(&|progress| {
                matches!(progress, foldline::Progress::Publishing).then(|| patience.note_recovery(SUBJECT));
            });
            self.had_caught_up.fetch_or(health.is_following(), Ordering::Relaxed);
            (*self.run.lock(), is_rebuild) = (None, false);
            match outcome {
                Ok(_) => break,
                Err(Error::Fenced(place)) if service.tables.is_some() => {
                    tracing::warn!(
                        place,
                        "a later process has taken the checkpoints over; this one goes on without committing"
                    );
                    commits = false;
                }
                Err(Error::Record(_)) if !commits && attempt < FIRST_ATTEMPTS => {}
                Err(error) if matches!(error, Error::Fenced(_)) || !self.has_caught_up() || patience.is_stopping() => {
                    return Err(error);
                }
                Err(error) => _ = patience.pause(SUBJECT, attempt + 3, &error).map(|pause| patience.sleep(pause)),
            }
        }
        Ok(())
    }
}
