//! How far tables are behind their logs. Times are in milliseconds since 1970.
//!
//! The logs' ends are sampled. Tables that have reached a sample hold all that the logs had at its time,
//! so their age also grows while a log cannot be asked.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};

use foldline_plan::Plan;
use foldline_plan::source::Medium;
use foldline_sources::Watch;
use foldline_stores::Patience;
use foldline_stores::position::{Offsets, Position, distance};
use parking_lot::Mutex;
use serde::Serialize;

use crate::Error;
use crate::checkpoint::Folder;
use crate::health::now;

/// Past this many, a new sample takes the place of the last.
const SAMPLES: usize = 10_000;

/// A place in each log.
#[derive(Clone, Debug, Default)]
pub struct Reached {
    /// By the name of its source.
    logs: BTreeMap<String, Offsets>,
    /// The sum of the positions in the commands' log or, without one, in all.
    pub seq: i64,
}

fn is_counted(plan: &Plan, source: &str) -> bool {
    plan.service.log.is_none_or(|log| plan.sources[log].name == source)
}

impl Reached {
    /// `logs` are by reader.
    pub(crate) fn of(plan: &Plan, mut logs: BTreeMap<String, Offsets>) -> Reached {
        logs.retain(|reader, _| plan.sources.iter().any(|source| source.name == *reader));
        let counted =
            logs.iter().filter(|(source, _)| is_counted(plan, source)).flat_map(|(_, offsets)| offsets.values());
        Reached { seq: counted.flat_map(|topic| &topic.next).sum(), logs }
    }

    /// Where the plan's last commit is, or that of the slowest projector of single tables if those have come further.
    pub fn committed(plan: &Plan) -> Result<Reached, Error> {
        let last = |root: &Folder| {
            let folder = crate::generation::serving_folder(root)?;
            Ok::<_, Error>(Reached::of(plan, folder.latest()?.map(|(_, last)| last.read.offsets).unwrap_or_default()))
        };
        let whole = Folder::root(plan, &Patience::default())?;
        let parts = whole.of_tables()?.iter().map(last).collect::<Result<Vec<_>, _>>()?;
        let whole = last(&whole)?;
        Ok(parts.into_iter().min_by_key(|part| part.seq).filter(|part| part.seq > whole.seq).unwrap_or(whole))
    }

    /// Whether it has come to `seq` in that partition of the log whose id ends so. `None` if there is none.
    pub fn has(&self, log: &str, partition: usize, seq: i64) -> Option<bool> {
        let topic = self.logs.values().flat_map(Offsets::values).find(|topic| topic.id.ends_with(log))?;
        Some(*topic.next.get(partition)? >= seq)
    }

    fn covers(&self, ends: &Reached) -> bool {
        ends.logs.iter().all(|(name, ends)| distance(self.logs.get(name).unwrap_or(&Offsets::new()), ends) == 0)
    }
}

#[derive(Debug, Serialize)]
pub struct Staleness {
    pub write_head_seq: i64,
    pub projection_seq: i64,
    pub lag_events: u64,
    pub lag_ms: i64,
}

/// Each with the name of its source.
type Watches = Vec<(String, Arc<dyn Watch>)>;

pub struct Freshness {
    plan: Arc<Plan>,
    /// Of the logs that a `seq` counts.
    watches: Watches,
    /// Of the other logs, once they have answered. Commands do not wait for that.
    others: OnceLock<Watches>,
    /// Those that have not been reached.
    samples: Mutex<VecDeque<(i64, Reached)>>,
    current_at: AtomicI64,
    /// Of the last sample that has been reached.
    current_seq: AtomicI64,
}

fn watches(plan: &Plan, counted: bool, patience: &Patience) -> Result<Watches, Error> {
    let mut watches = Vec::new();
    for source in plan
        .sources
        .iter()
        .filter(|own| !matches!(own.medium, Medium::Files(_)) && is_counted(plan, &own.name) == counted)
    {
        let connector = foldline_sources::connect(&plan.name, source, &Position::default(), false, patience)?;
        watches.extend(connector.watch().map(|watch| (source.name.clone(), watch)));
    }
    Ok(watches)
}

impl Freshness {
    pub fn connect(plan: &Arc<Plan>, patience: &Patience) -> Result<Freshness, Error> {
        let (current_at, watches) = (now().into(), watches(plan, true, patience)?);
        Ok(Freshness {
            plan: plan.clone(),
            watches,
            others: OnceLock::new(),
            samples: Mutex::default(),
            current_at,
            current_seq: 0.into(),
        })
    }

    fn ask<'a>(&self, watches: impl Iterator<Item = &'a (String, Arc<dyn Watch>)>) -> Option<Reached> {
        let ends = watches.map(|(name, watch)| Some((name.clone(), watch.ends()?))).collect::<Option<_>>();
        ends.map(|ends| Reached::of(&self.plan, ends))
    }

    /// Of the logs that a `seq` counts. `None` if one does not answer.
    pub fn ends(&self) -> Option<Reached> {
        self.ask(self.watches.iter())
    }

    /// Asks the logs for their ends.
    pub fn sample(&self) {
        let connect =
            || watches(&self.plan, false, &Patience::default()).ok().map(|own| self.others.get_or_init(|| own));
        let Some(others) = self.others.get().or_else(connect) else { return };
        let (time, Some(ends)) = (now(), self.ask(self.watches.iter().chain(others))) else { return };
        let mut samples = self.samples.lock();
        samples.truncate(SAMPLES);
        samples.push_back((time, ends));
    }

    pub fn note(&self, reached: &Reached) {
        while let Some((time, ends)) = self.samples.lock().pop_front_if(|sample| reached.covers(&sample.1)) {
            self.current_seq.store(ends.seq, Ordering::Release);
            self.current_at.store(time, Ordering::Release);
        }
    }

    /// The tables hold everything that the logs had at this time.
    pub fn current_at(&self) -> i64 {
        self.current_at.load(Ordering::Acquire)
    }

    pub fn current_seq(&self) -> i64 {
        self.current_seq.load(Ordering::Acquire)
    }

    /// `None` if a log does not answer.
    pub fn staleness(&self, reached: &Reached) -> Option<Staleness> {
        let ends = self.ends()?;
        let lag_events = (ends.seq - reached.seq).max(0) as u64;
        let unread = |(name, watch): &(String, Arc<dyn Watch>)| {
            watch.time_after(reached.logs.get(name).unwrap_or(&Offsets::new()))
        };
        let since = (lag_events > 0).then(|| self.watches.iter().filter_map(unread).min().unwrap_or(self.current_at()));
        let lag_ms = since.map_or(0, |since| (now() - since).max(0));
        Some(Staleness { write_head_seq: ends.seq, projection_seq: reached.seq, lag_events, lag_ms })
    }
}
