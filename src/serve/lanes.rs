//! The generations that a process has in memory: the one that serves, and candidates that readers have asked for.
//!
//! After a switch, the old one goes on answering, and stays current, until the new one has come as far.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldline::generation::{Generation, Generations};
use foldline::history::Historian;
use foldline::{Error, Means, Patience, Plan};
use foldline_pipelines::served::Tables;
use hyper::StatusCode;
use parking_lot::{Mutex, RwLock};

use super::projection::Projection;
use super::routes::{Routes, misdirected};
use crate::http::Problem;

const SUBJECT: &str = "the switch of generations";
const POLL: Duration = Duration::from_millis(250);
/// A read waits for no longer than this, so the old generation has no readers after it.
const DRAIN: Duration = Duration::from_millis(2500);
const CANARIES: usize = 2;
/// A candidate that nobody has asked for in this time leaves memory. One that has failed is tried again after the second.
const CANARY_TIMES: [Duration; 2] = [Duration::from_secs(600), Duration::from_secs(10)];

pub(super) struct Lane {
    pub plan: Arc<Plan>,
    /// `None` until the checkpoints have been read, and in a process that neither projects nor answers queries.
    pub generation: Option<Generation>,
    pub routes: Routes,
    /// With the role `query`.
    pub tables: Option<Arc<Tables>>,
    pub projection: Projection,
    historian: OnceLock<Arc<Historian>>,
}

/// A lane and the thread that keeps it current.
struct Running(Arc<Lane>, JoinHandle<Result<(), Error>>);

impl Running {
    fn end(self) -> Result<(), Error> {
        self.0.projection.stop();
        self.1.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub(super) struct Lanes {
    all: Generations,
    current: RwLock<Arc<Lane>>,
    /// Each with when it was last asked for.
    canaries: Mutex<HashMap<String, (Running, Instant)>>,
    pub means: Means,
}

impl Lane {
    fn new(plan: &Arc<Plan>, generation: Option<Generation>, tables: Option<Arc<Tables>>) -> Result<Arc<Lane>, Error> {
        let routes = Routes::new(plan).map_err(|error| Error::Workers(error.to_string()))?;
        Ok(Arc::new(Lane {
            plan: plan.clone(),
            generation,
            routes,
            tables,
            projection: Projection::default(),
            historian: OnceLock::new(),
        }))
    }

    /// It may block.
    pub fn historian(&self) -> Result<Arc<Historian>, Box<Problem>> {
        self.tables.as_ref().ok_or_else(|| misdirected("query"))?;
        let starting = || Problem::unavailable("starting", "the service is starting");
        match self.historian.get() {
            Some(known) => Ok(known.clone()),
            None => Historian::new(self.generation.as_ref().ok_or_else(starting)?)
                .map(|new| self.historian.get_or_init(|| new.into()).clone())
                .map_err(|error| failed(&error)),
        }
    }

    pub fn seq(&self) -> Option<i64> {
        self.tables.as_ref()?.read().map(|shown| shown.reached.seq)
    }
}

impl Lanes {
    pub fn new(plan: &Arc<Plan>, has_tables: bool, means: Means, patience: &Patience) -> Result<Lanes, Error> {
        let first = Lane::new(plan, None, has_tables.then(|| Arc::new(Tables::new(plan))))?;
        Ok(Lanes { all: Generations::open(plan, patience)?, current: first.into(), canaries: Mutex::default(), means })
    }

    pub fn current(&self) -> Arc<Lane> {
        self.current.read().clone()
    }

    fn start(
        &self,
        generation: Generation,
        means: Means,
        commits: bool,
        is_rebuild: bool,
        patience: &Patience,
    ) -> Result<Running, Error> {
        let (current, plan) = (self.current(), generation.plan.clone());
        // Reads that came early wait for the first tables.
        let is_first = current.generation.is_none() && Arc::ptr_eq(&current.plan, &plan);
        let tables = current.tables.clone().map(|first| if is_first { first } else { Arc::new(Tables::new(&plan)) });
        let lane = Lane::new(&plan, Some(generation.clone()), tables)?;
        let (own, patience) = (lane.clone(), patience.clone());
        Ok(Running(
            lane,
            std::thread::spawn(move || {
                own.projection.keep(&generation, own.tables.clone(), &means, &patience, commits, is_rebuild)
            }),
        ))
    }

    /// Starts the generation that serves now, and waits until it has caught up. `None` if that has become pointless.
    fn successor(&self, old: &Lane, is_projector: bool, patience: &Patience) -> Result<Option<Running>, Error> {
        let generation = self.all.successor()?;
        let (new, mut looked) =
            (self.start(generation.clone(), self.means.clone(), is_projector, false, patience)?, Instant::now());
        while !new.0.projection.has_caught_up() {
            let is_due = looked.elapsed() > POLL;
            if new.1.is_finished() || !patience.sleep(POLL / 25) || (is_due && !generation.is_serving().unwrap_or(true))
            {
                return new.end().map(|()| None);
            }
            looked = if is_due { Instant::now() } else { looked };
        }
        // So that no reader sees the tables go back.
        let started = Instant::now();
        loop {
            let mut current = self.current.write();
            if new.0.seq() >= old.seq() || started.elapsed() > DRAIN {
                *current = new.0.clone();
                tracing::info!(generation = generation.name, "serving");
                return Ok(Some(new));
            }
            drop(current);
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Works until `ending` is told to stop. Fails as [`Projection::keep`] does for the generation that answers.
    pub fn keep(
        &self,
        is_projector: bool,
        is_rebuild: bool,
        patience: &Patience,
        ending: &Patience,
    ) -> Result<(), Error> {
        let generation = if is_rebuild { self.all.serving_as(&self.current().plan) } else { self.all.serving() }?;
        let (mut running, mut failures) =
            (self.start(generation, self.means.clone(), is_projector, is_rebuild, patience)?, 0);
        *self.current.write() = running.0.clone();
        while !running.1.is_finished() && ending.sleep(POLL) {
            let serving = running.0.generation.as_ref().expect("it has been started for one");
            let is_stale = |name: &String, (_, asked): &mut (Running, Instant)| {
                *name == serving.name || asked.elapsed() > CANARY_TIMES[0]
            };
            self.canaries.lock().extract_if(is_stale).for_each(|(_, (canary, _))| retire(canary));
            let next = serving.is_serving().and_then(|is_serving| {
                if is_serving || patience.is_stopping() {
                    Ok(None)
                } else {
                    self.successor(&running.0, is_projector, patience)
                }
            });
            match next {
                Ok(next) => {
                    failures = 0;
                    patience.note_recovery(SUBJECT);
                    next.into_iter().for_each(|next| retire(std::mem::replace(&mut running, next)));
                }
                Err(error) => {
                    failures += 1;
                    patience.pause(SUBJECT, failures + 3, &error).map(|pause| patience.sleep(pause));
                }
            }
        }
        running.end()
    }

    /// The lane of a generation by its name, which is loaded if need be. It may block.
    pub fn named(&self, name: &str) -> Result<Arc<Lane>, Box<Problem>> {
        if let Some(lane) = self.loaded(name) {
            return Ok(lane);
        }
        let generation = self.all.named(name).map_err(|error| match error {
            Error::Refused { message, .. } => Problem::new(StatusCode::NOT_FOUND, "no_generation", message),
            other => failed(&other),
        })?;
        let mut canaries = self.canaries.lock();
        for (_, (canary, _)) in
            canaries.extract_if(|_, (canary, asked)| canary.1.is_finished() && asked.elapsed() > CANARY_TIMES[1])
        {
            drop(canary.end().map_err(|error| failed(&error)));
        }
        match canaries.get(name) {
            Some((canary, _)) if !canary.1.is_finished() => return Ok(canary.0.clone()),
            Some(_) => return Err(Problem::unavailable("failed", "that generation cannot be loaded")),
            None if canaries.len() == CANARIES => {
                return Err(Problem::unavailable("busy", format!("{CANARIES} other generations are loaded already")));
            }
            None => {}
        }
        let means = crate::generations::yielding(&self.means);
        let canary =
            self.start(generation, means, false, false, &Patience::default()).map_err(|error| failed(&error))?;
        Ok(canaries.entry(name.into()).or_insert((canary, Instant::now())).0.0.clone())
    }

    pub fn loaded(&self, name: &str) -> Option<Arc<Lane>> {
        let canary = || {
            let mut canaries = self.canaries.lock();
            let (canary, asked) = canaries.get_mut(name).filter(|own| !own.0.1.is_finished())?;
            *asked = Instant::now();
            Some(canary.0.clone())
        };
        Some(self.current()).filter(|lane| lane.generation.as_ref().is_some_and(|own| own.name == name)).or_else(canary)
    }
}

fn retire(running: Running) {
    std::thread::spawn(move || {
        std::thread::sleep(DRAIN);
        if let Err(error) = running.end() {
            tracing::warn!(cause = %error, "a generation that does not serve has failed");
        }
    });
}

/// The cause is logged, since it names places that a caller need not know.
pub fn failed(error: &Error) -> Box<Problem> {
    tracing::warn!(cause = %error, "a request could not be answered");
    Problem::unavailable("failed", "the checkpoints or the sources cannot be read")
}
