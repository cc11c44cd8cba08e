//! How a pipeline is doing, for whoever asks while it runs. Times are in milliseconds since 1970.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use foldline_operators::Tick;
use foldline_operators::counts::Counts;
use foldline_sinks::stores::{Board, Pace};
use foldline_stores::Patience;
use foldline_stores::position::{Offsets, distance};
use hdrhistogram::Histogram;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

/// The upper bounds of the buckets of a [`Distribution`], in milliseconds.
const BOUNDS: [u64; 13] = [5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 15_000, 60_000, 900_000];
/// Longer times count as this one.
const LONGEST_MILLISECONDS: u64 = 86_400_000;

pub fn now() -> i64 {
    milliseconds(SystemTime::now())
}

fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// Checkpoints store it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub gaps: u64,
    /// The time of the oldest.
    pub gaps_since: Option<i64>,
    pub unresolved_rejects: u64,
    pub errors: u64,
    pub breaks: Vec<Breaks>,
}

/// Those of one reconciliation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Breaks {
    pub name: String,
    pub count: u64,
    /// Those that have outlasted the grace.
    pub alarms: u64,
    pub since: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Lag {
    pub name: String,
    /// Offsets of a log, and files, that have not been read.
    pub events: u64,
    pub files: u64,
    /// While some have not: the time of the last that has.
    pub since: Option<i64>,
}

/// Of a table that is served or written, as of the last commit.
#[derive(Clone, Debug, Serialize)]
pub struct Activity {
    pub name: String,
    pub rows: i64,
    /// How many rows have come or gone in this run.
    pub changes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SinkLag {
    pub name: String,
    /// When the first epoch was committed that it lacks.
    pub since: Option<i64>,
    /// Whether it is making way for others.
    pub is_shed: bool,
}

/// Something that fails, or is behind.
#[derive(Clone, Debug, Serialize)]
pub struct Trouble {
    pub subject: String,
    pub since: Option<i64>,
    pub cause: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Distribution {
    pub count: u64,
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
    #[serde(skip)]
    pub sum: f64,
    /// Each bound, and how many lie between it and the one before.
    #[serde(skip)]
    pub buckets: Vec<(u64, u64)>,
}

impl Distribution {
    fn of(histogram: &Histogram<u64>) -> Distribution {
        let mut buckets: Vec<_> = BOUNDS.into_iter().chain([u64::MAX]).map(|bound| (bound, 0)).collect();
        for value in histogram.iter_recorded() {
            buckets[BOUNDS.partition_point(|bound| *bound < histogram.lowest_equivalent(value.value_iterated_to()))]
                .1 += value.count_at_value();
        }
        let [p50, p99] = [0.5, 0.99].map(|quantile| histogram.value_at_quantile(quantile));
        Distribution {
            count: histogram.len(),
            p50,
            p99,
            max: histogram.max(),
            sum: histogram.mean() * histogram.len() as f64,
            buckets,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub pipeline: String,
    /// Whether it has caught up and published, and nothing but a read store is in trouble.
    pub ready: bool,
    /// These are as of the last commit.
    pub epoch: u64,
    pub committed_at: Option<i64>,
    pub counts: Counts,
    #[serde(flatten)]
    pub findings: Findings,
    pub sources: Vec<Lag>,
    pub tables: Vec<Activity>,
    /// Those that follow the commits at their own pace. Only a running pipeline knows them.
    pub sinks: Vec<SinkLag>,
    pub troubles: Vec<Trouble>,
    /// From a message's timestamp until all tables in memory hold it. Only a running pipeline knows these two.
    pub latency_ms: Distribution,
    /// From the end of an epoch until all sinks hold it.
    pub commit_ms: Distribution,
}

#[derive(Default)]
struct Log {
    name: String,
    read: Offsets,
    committed: Offsets,
    ends: Offsets,
    last_time: Option<i64>,
}

struct State {
    status: Status,
    logs: Vec<Log>,
    /// The timestamps of the messages in each tick that is not complete.
    arrivals: VecDeque<(Tick, Vec<(i64, u32)>)>,
    latency: Histogram<u64>,
    commits: Histogram<u64>,
    next_alarm: Option<i64>,
}

pub struct Health {
    state: Mutex<State>,
    is_following: AtomicBool,
    pub patience: Patience,
    pub(crate) board: Arc<Board>,
}

impl Health {
    pub fn new(pipeline: &str, patience: Patience) -> Health {
        let histogram = || Histogram::new_with_max(LONGEST_MILLISECONDS, 3).expect("its bounds are valid");
        let status = Status { pipeline: pipeline.into(), ..Status::default() };
        let state = State {
            status,
            logs: Vec::new(),
            arrivals: VecDeque::new(),
            latency: histogram(),
            commits: histogram(),
            next_alarm: None,
        };
        let board = Board::new(patience.is_endless()).into();
        Health { state: Mutex::new(state), is_following: AtomicBool::new(false), patience, board }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn status(&self) -> Status {
        let trouble = |each: foldline_stores::Trouble| Trouble {
            subject: each.subject,
            since: Some(milliseconds(each.since)),
            cause: each.cause,
        };
        let (troubles, state): (Vec<_>, _) = (self.patience.troubles().into_iter().map(trouble).collect(), self.lock());
        let lag = |log: &Log| {
            let events = distance(&log.read, &log.ends);
            Lag { name: log.name.clone(), events, files: 0, since: log.last_time.filter(|_| events > 0) }
        };
        let sink =
            |(name, pace): (_, Pace)| SinkLag { name, since: pace.since.map(milliseconds), is_shed: pace.is_shed };
        Status {
            ready: self.is_following() && troubles.is_empty() && !self.patience.is_stopping(),
            sources: state.logs.iter().filter(|log| !log.ends.is_empty()).map(lag).collect(),
            sinks: self.board.paces().into_iter().map(sink).collect(),
            troubles: troubles.into_iter().chain(self.board.patience.troubles().into_iter().map(trouble)).collect(),
            latency_ms: Distribution::of(&state.latency),
            commit_ms: Distribution::of(&state.commits),
            ..state.status.clone()
        }
    }

    /// Whether it has caught up.
    pub fn is_following(&self) -> bool {
        self.is_following.load(Ordering::Acquire)
    }

    pub(crate) fn start_following(&self) {
        self.is_following.store(true, Ordering::Release);
    }

    /// For the run of another generation.
    pub(crate) fn begin_again(&self) {
        self.is_following.store(false, Ordering::Release);
        self.patience.begin_again();
        let mut state = self.lock();
        (state.logs, state.arrivals) = Default::default();
    }

    pub(crate) fn add_reader(&self, name: &str, read: &Offsets) {
        self.lock().logs.push(Log { name: name.into(), read: read.clone(), committed: read.clone(), ..Log::default() });
    }

    pub(crate) fn reach(&self, reader: usize, read: &Offsets) {
        self.lock().logs[reader].read.clone_from(read);
    }

    pub(crate) fn note_ends(&self, reader: usize, ends: Offsets) {
        self.lock().logs[reader].ends = ends;
    }

    pub(crate) fn committed_offsets(&self, reader: usize) -> Offsets {
        self.lock().logs[reader].committed.clone()
    }

    pub(crate) fn arrive(&self, reader: usize, tick: Tick, times: Vec<(i64, u32)>) {
        let mut state = self.lock();
        state.logs[reader].last_time = times.last().map(|time| time.0).or(state.logs[reader].last_time);
        if self.is_following() && !times.is_empty() {
            state.arrivals.push_back((tick, times));
        }
    }

    /// The tables hold all ticks before `tick`.
    pub(crate) fn complete(&self, tick: Option<Tick>) {
        let (mut state, now) = (self.lock(), now());
        while let Some((_, times)) = state.arrivals.pop_front_if(|arrival| tick.is_none_or(|tick| arrival.0 < tick)) {
            times.into_iter().for_each(|(time, count)| {
                state.latency.saturating_record_n(now.saturating_sub(time).max(0) as u64, count.into())
            });
        }
    }

    pub(crate) fn note_commit(&self, manifest: &crate::checkpoint::manifest::Manifest, took: Option<Duration>) {
        let State { status, logs, commits, .. } = &mut *self.lock();
        (status.epoch, status.committed_at, status.counts) =
            (manifest.epoch, Some(manifest.committed_at), manifest.counts);
        logs.iter_mut()
            .for_each(|log| log.committed = manifest.read.offsets.get(&log.name).cloned().unwrap_or_default());
        let waiting = logs.iter().filter(|log| distance(&log.read, &log.ends) > 0).filter_map(|log| log.last_time);
        self.board.note_lag(Duration::from_millis(waiting.min().map_or(0, |time| (now() - time).max(0) as u64)));
        took.into_iter().for_each(|took| commits.saturating_record(took.as_millis() as u64));
    }

    pub(crate) fn note_tables(&self, tables: Vec<Activity>) {
        self.lock().status.tables = tables;
    }

    /// `next_alarm` is in microseconds.
    pub(crate) fn note_findings(&self, findings: Findings, next_alarm: Option<i64>) {
        let mut state = self.lock();
        (state.status.findings, state.next_alarm) = (findings, next_alarm);
    }

    pub(crate) fn is_alarm_due(&self) -> bool {
        self.lock().next_alarm.is_some_and(|due| due <= now() * 1000)
    }
}
