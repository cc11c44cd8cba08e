//! Keeps a run going for the roles `projector` and `query`. Its failures are no reason to stop taking commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldline::generation::Generation;
use foldline::health::{Health, Status};
use foldline::{Error, Means, Patience, Run};
use foldline_pipelines::served::Tables;
use parking_lot::Mutex;

const SUBJECT: &str = "the projection";
/// A projector can merge away the files of a checkpoint that another process is reading.
const FIRST_ATTEMPTS: u32 = 4;
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Projection {
    run: Mutex<Option<Arc<Health>>>,
    had_caught_up: AtomicBool,
    /// Told to stop when the generation is no longer needed.
    life: Patience,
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
        self.life.stop();
        self.end_run();
    }

    fn end_run(&self) {
        self.run.lock().iter().for_each(|run| run.patience.stop());
    }

    /// Ends a run that has been fenced, for one that commits again, if the projector that fenced it seems to be gone.
    pub fn watch_successor(&self, generation: &Generation) {
        let mut fenced = self.fenced.lock();
        let Some((manifest, since)) = &mut *fenced else { return };
        match generation.last_commit().zip(self.status()) {
            Some(((number, deliveries), own)) if number == *manifest && deliveries < own.counts.deliveries => {}
            other => (*manifest, *since) = (other.map_or(0, |(last, _)| last.0), Instant::now()),
        }
        if since.elapsed() > SILENCE + 2 * generation.plan.commit_interval.unwrap_or_default() {
            tracing::warn!("no other process commits; taking the checkpoints back");
            *fenced = None;
            self.end_run();
        }
    }

    /// Fails if no run gets as far as catching up, if memory runs out, or if it is fenced and has nothing to serve.
    pub fn keep(
        &self,
        generation: &Generation,
        tables: Option<Arc<Tables>>,
        means: &Means,
        troubles: &Patience,
        is_projector: bool,
        mut is_rebuild: bool,
    ) -> Result<(), Error> {
        let (patience, mut commits) = (&self.life, is_projector);
        for attempt in 1.. {
            let run = Run::following(generation.plan.clone(), means.clone())
                .serving(generation, tables.clone(), commits)
                .rebuilding(is_rebuild);
            let health = self.run.lock().insert(run.health()).clone();
            if patience.is_stopping() {
                break;
            }
            let outcome = run.execute(&|progress| {
                matches!(progress, foldline::Progress::Publishing).then(|| troubles.note_recovery(SUBJECT));
            });
            self.had_caught_up.fetch_or(health.is_following(), Ordering::Relaxed);
            (*self.run.lock(), is_rebuild) = (None, false);
            match outcome {
                Ok(_) if patience.is_stopping() => break,
                Ok(_) => commits = is_projector,
                Err(Error::OtherRules { .. }) if self.has_caught_up() && tables.is_some() => commits = false,
                // It only answers its last reads, and a quick switch back has started its successor.
                Err(Error::Fenced(_)) if tables.is_some() && !generation.is_serving().unwrap_or(true) => {
                    commits = false
                }
                Err(Error::Fenced(place)) if tables.is_some() => {
                    tracing::warn!(
                        place,
                        "a later process has taken the checkpoints over; this one goes on without committing"
                    );
                    (commits, *self.fenced.lock()) = (false, Some((0, Instant::now())));
                }
                Err(Error::Record(_)) if !commits && attempt < FIRST_ATTEMPTS => {}
                Err(error)
                    if matches!(error, Error::Fenced(_) | Error::OutOfMemory { .. })
                        || !self.has_caught_up()
                        || patience.is_stopping() =>
                {
                    return Err(error);
                }
                Err(error) => _ = patience.sleep(troubles.pause(SUBJECT, attempt + 3, &error).ok_or(error)?),
            }
        }
        Ok(())
    }
}
