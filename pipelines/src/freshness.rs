//! How far tables are behind their logs. Times are in milliseconds since 1970.
//!
//! The logs' ends are sampled. Tables that have reached a sample hold all that the logs had at its time,
//! so their age also grows while a log cannot be asked.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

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

/// A place in each of the logs that count, by the name of its source.
#[derive(Clone, Debug, Default)]
pub struct Reached(pub BTreeMap<String, Offsets>);

/// The commands' log, if there is one. Otherwise all.
fn logs(plan: &Plan) -> impl Iterator<Item = &foldline_plan::source::Source> {
    let sources = plan.sources.iter().enumerate().filter(|(index, _)| plan.service.log.is_none_or(|log| log == *index));
    sources.map(|source| source.1).filter(|source| !matches!(source.medium, Medium::Files(_)))
}

impl Reached {
    /// `offsets` are by reader.
    pub(crate) fn of(plan: &Plan, mut offsets: BTreeMap<String, Offsets>) -> Reached {
        offsets.retain(|reader, _| logs(plan).any(|source| source.name == *reader));
        Reached(offsets)
    }

    /// Where the last commit to the plan's checkpoints is.
    pub fn committed(plan: &Plan) -> Result<Reached, Error> {
        let latest = Folder::open(plan, &Patience::default())?.latest()?;
        Ok(Reached::of(plan, latest.map(|(_, manifest)| manifest.read.offsets).unwrap_or_default()))
    }

    /// The sum of its positions.
    pub fn seq(&self) -> i64 {
        self.0.values().flat_map(Offsets::values).flat_map(|topic| &topic.next).sum()
    }

    /// Whether it has come to `seq` in that partition of the log with this id.
    pub fn has(&self, log: &str, partition: usize, seq: i64) -> Option<bool> {
        let topic = self.0.values().flat_map(Offsets::values).find(|topic| topic.id.ends_with(log))?;
        Some(*topic.next.get(partition)? >= seq)
    }

    fn behind(&self, ends: &Reached) -> u64 {
        ends.0.iter().map(|(name, ends)| distance(self.0.get(name).unwrap_or(&Offsets::new()), ends)).sum()
    }
}

#[derive(Debug, Serialize)]
pub struct Staleness {
    pub write_head_seq: i64,
    pub projection_seq: i64,
    pub lag_events: u64,
    pub lag_ms: i64,
}

pub struct Freshness {
    watches: Vec<(String, Arc<dyn Watch>)>,
    /// Those that have not been reached.
    samples: Mutex<VecDeque<(i64, Reached)>>,
    current_at: AtomicI64,
}

impl Freshness {
    pub fn connect(plan: &Plan, patience: &Patience) -> Result<Freshness, Error> {
        let (started, mut watches) = (now(), Vec::new());
        for source in logs(plan) {
            let connector = foldline_sources::connect(&plan.name, source, &Position::default(), false, patience)?;
            watches.extend(connector.watch().map(|watch| (source.name.clone(), watch)));
        }
        Ok(Freshness { watches, samples: Mutex::default(), current_at: started.into() })
    }

    fn ends(&self) -> Option<Reached> {
        self.watches.iter().map(|(name, watch)| Some((name.clone(), watch.ends()?))).collect::<Option<_>>().map(Reached)
    }

    /// Asks the logs for their ends.
    pub fn sample(&self) {
        let (time, Some(ends)) = (now(), self.ends()) else { return };
        let mut samples = self.samples.lock();
        samples.truncate(SAMPLES);
        samples.push_back((time, ends));
    }

    pub fn note(&self, reached: &Reached) {
        while let Some((time, _)) = self.samples.lock().pop_front_if(|sample| reached.behind(&sample.1) == 0) {
            self.current_at.store(time, Ordering::Release);
        }
    }

    /// The tables hold everything that the logs had at this time.
    pub fn current_at(&self) -> i64 {
        self.current_at.load(Ordering::Acquire)
    }

    /// `None` if a log does not answer.
    pub fn staleness(&self, reached: &Reached) -> Option<Staleness> {
        let ends = self.ends()?;
        let lag_events = reached.behind(&ends);
        let unread =
            |(name, watch): &(String, Arc<dyn Watch>)| watch.time_after(reached.0.get(name).unwrap_or(&Offsets::new()));
        let since = (lag_events > 0).then(|| self.watches.iter().filter_map(unread).min().unwrap_or(self.current_at()));
        let lag_ms = since.map_or(0, |since| (now() - since).max(0));
        Some(Staleness { write_head_seq: ends.seq(), projection_seq: reached.seq(), lag_events, lag_ms })
    }
}
