//! Keeps a run going for the roles `projector` and `query`. Its failures are no reason to stop taking commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldline::health::{Health, Status};
use foldline::{Error, Plan, Run};
use foldline_pipelines::freshness::last_commit;
use parking_lot::Mutex;

use super::Service;

const SUBJECT: &str = "the projection";
/// A projector can merge away the files of a checkpoint that another process is reading.
const FIRST_ATTEMPTS: u32 = 4;
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Projection {
    run: Mutex<Option<Arc<Health>>>,
    had_caught_up: AtomicBool,
    /// While it has left the checkpoints to a later projector: their last manifest, and since when it has been behind.
    fenced: Mutex<Option<(u64, Instant)>>,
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

    pub fn stop(&self) {
        self.run.lock().iter().for_each(|run| run.patience.stop());
    }

    /// Ends a run that has been fenced, for one that commits again, if the projector that fenced it seems to be gone.
    pub fn watch_successor(&self, plan: &Plan) {
        let mut fenced = self.fenced.lock();
        let Some((manifest, since)) = &mut *fenced else { return };
        match last_commit(plan).zip(self.status()) {
            Some(((number, deliveries), own)) if number == *manifest && deliveries < own.counts.deliveries => {}
            other => (*manifest, *since) = (other.map_or(0, |(last, _)| last.0), Instant::now()),
        }
        if since.elapsed() > SILENCE + 2 * plan.commit_interval.unwrap_or_default() {
            tracing::warn!("no other process commits; taking the checkpoints back");
            *fenced = None;
            self.stop();
        }
    }

    /// Fails if no run gets as far as catching up, or if it is fenced and has nothing to serve.
    pub fn keep(
        &self,
        service: &Service,
        workers: usize,
        is_projector: bool,
        mut is_rebuild: bool,
    ) -> Result<(), Error> {
        let (patience, mut commits) = (&service.patience, is_projector);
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
                Ok(_) if patience.is_stopping() => break,
                Ok(_) => commits = is_projector,
                Err(Error::OtherRules { .. }) if self.has_caught_up() && service.tables.is_some() => commits = false,
                Err(Error::Fenced(place)) if service.tables.is_some() => {
                    tracing::warn!(
                        place,
                        "a later process has taken the checkpoints over; this one goes on without committing"
                    );
                    (commits, *self.fenced.lock()) = (false, Some((0, Instant::now())));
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
