//! The one thread of a process that appends to a partition.
//!
//! Invariants:
//! - A command is answered only once its outcome is known. While an append is in doubt, nothing else is appended.
//! - The commands of a stream are decided in the order in which they came, also across retries.

mod cache;
mod outage;
mod round;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use foldline_model::Arena;
use foldline_plan::Plan;
use foldline_stores::Patience;
use foldline_stores::log::{Log, LogError, Snapshot, Stream, audit};

use self::cache::{Cache, Cached};
use self::round::Round;
use crate::Meters;
use crate::aggregates::Aggregates;
use crate::answer::{Position, Reason, Refusal};
use crate::front::Job;

/// In places of the queue, of which a large body takes several.
const GROUP_JOBS: usize = 1024;
/// How often a command is decided again: after conflicts, and after failures of the log.
const CONFLICTS: u32 = 8;
const FAILURES: u32 = 1;
/// The longest pause after a first conflict. It doubles with each.
const FIRST_PAUSE: Duration = Duration::from_micros(250);
/// For this many turns after a conflict, a stream is read before it is decided on.
const WARY_TURNS: u32 = 64;
const IDLE: Duration = Duration::from_millis(200);

pub(crate) struct Writer {
    plan: Arc<Plan>,
    log: Box<dyn Log>,
    start: Position,
    aggregates: Aggregates,
    cache: Cache,
    arena: Arena,
    /// Streams whose commands are to be decided again, and when.
    waiting: HashMap<Stream, (Instant, Vec<Job>)>,
    unwritten: VecDeque<audit::Row>,
    /// After a failure: the round that met it, and when to try the log again.
    outage: Option<(Round, Instant)>,
    is_failing: bool,
    /// How many writers are failing.
    broken: Arc<AtomicUsize>,
    snapshots: SyncSender<(usize, Snapshot)>,
    meters: Meters,
    patience: Patience,
}

impl Writer {
    pub fn new(
        plan: &Arc<Plan>,
        log: Box<dyn Log>,
        partition: usize,
        snapshots: SyncSender<(usize, Snapshot)>,
        meters: &Meters,
        patience: &Patience,
        broken: &Arc<AtomicUsize>,
    ) -> Writer {
        Writer {
            plan: plan.clone(),
            start: Position::start_of(log.id(), partition),
            log,
            aggregates: Aggregates::new(plan),
            cache: Cache::new(plan.service.cached_aggregates),
            arena: Arena::default(),
            waiting: HashMap::new(),
            unwritten: VecDeque::new(),
            outage: None,
            is_failing: false,
            broken: broken.clone(),
            snapshots,
            meters: meters.clone(),
            patience: patience.clone(),
        }
    }

    /// Works until it is sent `None`, and has answered what came before.
    pub fn serve(mut self, queue: &Receiver<Option<Job>>) {
        let mut is_ending = false;
        while !is_ending || !self.waiting.is_empty() {
            let now = Instant::now();
            let wait = self.waiting.values().map(|own| own.0.saturating_duration_since(now)).min().unwrap_or(IDLE);
            let (mut jobs, mut places) = (Vec::new(), 0);
            for job in queue.recv_timeout(wait).into_iter().chain(queue.try_iter()) {
                let Some(job) = job else {
                    is_ending = true;
                    continue;
                };
                places += job.places.as_ref().map_or(1, |own| own.num_permits());
                match job.order.as_ref().ok().and_then(|order| self.waiting.get_mut(&order.stream)) {
                    Some((_, earlier)) => earlier.push(job),
                    None => jobs.push(job),
                }
                if places >= GROUP_JOBS {
                    break;
                }
            }
            let now = Instant::now();
            jobs.extend(self.waiting.extract_if(|_, own| own.0 <= now).flat_map(|(_, (_, jobs))| jobs));
            self.work(jobs);
        }
        self.work(Vec::new());
        while !self.unwritten.is_empty() && !self.is_failing {
            self.work(Vec::new());
        }
        self.note_lost(self.unwritten.len());
    }

    fn work(&mut self, mut jobs: Vec<Job>) {
        let had_outage = self.outage.is_some();
        if !self.mend() {
            return jobs.into_iter().for_each(|job| self.turn_away(job));
        }
        if had_outage {
            jobs.splice(..0, self.waiting.drain().flat_map(|(_, (_, jobs))| jobs));
        }
        let claim = self.log.claim();
        let now = Instant::now();
        for job in &mut jobs {
            let Ok(order) = &job.order else { continue };
            match &claim {
                Err(LogError::Elsewhere(Some(url))) => {
                    let reason = Reason::Elsewhere { url: url.clone(), aggregate_id: order.stream.id.clone() };
                    job.answer(Err(reason.because("another process writes this aggregate")), &self.meters);
                }
                Err(LogError::Elsewhere(None)) => {
                    job.order =
                        Err(Reason::Failed.because("no process writes this aggregate's partition at the moment"))
                }
                _ if job.deadline < now => {
                    job.order = Err(Reason::Failed.because("it has waited too long for the log"))
                }
                _ => {}
            }
        }
        jobs.retain(|job| job.places.is_some());
        let mut round = self.arrange(jobs);
        let outcome = match claim {
            Ok(()) | Err(LogError::Elsewhere(_))
                if round.turns.is_empty() && round.refused.is_empty() && self.unwritten.is_empty() =>
            {
                return self.note(None);
            }
            Ok(()) | Err(LogError::Elsewhere(_)) => self.carry_out(&mut round),
            Err(error) => Err(error),
        };
        self.answer_refused(&mut round);
        match outcome {
            Ok(()) => {
                self.note(None);
                self.conclude(round, true);
            }
            Err(error) => self.break_off(round, &error),
        }
    }

    fn answer_refused(&mut self, round: &mut Round) {
        for mut job in std::mem::take(&mut round.refused) {
            match job.order.as_ref().err().cloned() {
                Some(refusal) if round.is_sent => job.answer(Err(refusal), &self.meters),
                Some(refusal) => self.give_up(job, refusal),
                None => {}
            }
        }
    }

    /// Answers the commands whose changes stand, and has the others decided again.
    fn conclude(&mut self, round: Round, has_committed: bool) {
        if !has_committed {
            self.unwritten.extend(round.group.audit);
            for turn in round.turns {
                let failed = Reason::Failed.because("the log did not commit it");
                self.retry(turn.stream, turn.jobs, |job| (&mut job.failures, FAILURES), failed);
            }
            return;
        }
        for (turn, change) in round.turns.into_iter().zip(round.group.changes) {
            if change.is_stale {
                self.meters.conflicts.inc_by(turn.jobs.len() as u64);
                self.cache.put(turn.stream.clone(), Cached { wary_turns: WARY_TURNS, ..turn.before });
                let contended = Reason::Contended.because("other writers changed the aggregate at each attempt");
                self.retry(turn.stream, turn.jobs, |job| (&mut job.conflicts, CONFLICTS), contended);
                continue;
            }
            change.snapshot.iter().for_each(|snapshot| self.meters.note_snapshot(snapshot));
            self.meters.note_events(&change.events);
            for (mut job, mut answer) in turn.jobs.into_iter().zip(turn.answers) {
                if let Some(receipt) = answer.as_mut().ok().filter(|receipt| receipt.version > change.expected_version)
                {
                    let own = change.events.get((receipt.version - change.expected_version - 1) as usize);
                    receipt.position.seq = own.map_or(receipt.position.seq, |event| event.seq);
                }
                job.answer(answer, &self.meters);
            }
            let state = turn.after.unwrap_or(turn.before.state);
            if state.version > 0 {
                self.cache.put(turn.stream, Cached { state, wary_turns: turn.before.wary_turns.saturating_sub(1) });
            }
        }
    }

    /// `counter` gives a job's count of such setbacks, and how many it may have.
    fn retry(&mut self, stream: Stream, jobs: Vec<Job>, counter: fn(&mut Job) -> (&mut u32, u32), refusal: Refusal) {
        let mut again = Vec::new();
        for mut job in jobs {
            let (count, limit) = counter(&mut job);
            *count += 1;
            if *count <= limit {
                again.push(job);
            } else {
                self.meters.exhausted.inc_by(u64::from(refusal.reason == Reason::Contended));
                self.give_up(job, refusal.clone());
            }
        }
        if let Some(first) = again.first() {
            let pause = (FIRST_PAUSE * (1 << first.conflicts.saturating_sub(1))).mul_f64(rand::random());
            self.waiting.insert(stream, (Instant::now() + pause, again));
        }
    }
}
