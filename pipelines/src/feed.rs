//! The queue between whoever reads the sources and the workers that decode them.
//!
//! It numbers its jobs, which fixes source order, and gives each its tick. A caller that wants the
//! tables as of more moments than the last advances the clock.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{Sender, SyncSender};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldline_model::Row;
use foldline_model::budget::Budget;
use foldline_operators::Tick;
use foldline_operators::decode::Pass;
use foldline_operators::order::{Note, Order, Reply};
use foldline_sources::Chunk;
use parking_lot::{Condvar, Mutex, MutexGuard};
use timely::scheduling::SyncActivator;

use crate::Error;
use crate::engine::Setup;
use crate::gather::Share;

/// In a cluster, this many chunks for each worker may be on their way to the slowest.
const WINDOW: u64 = 3;

/// What a chunk's records are.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Events(Pass),
    Reference(usize),
}

pub(crate) enum Work {
    Records(Target, Chunk),
    /// Changes to a reference table, and to the list of records that do not fit it.
    Reference {
        index: usize,
        rows: Vec<(Row, isize)>,
        errors: Vec<(Row, isize)>,
    },
    /// Entries of a checkpoint.
    Saved(Bytes),
    Order(Order),
}

impl Work {
    /// Whether it goes to the fold.
    pub fn is_ordered(&self) -> bool {
        !matches!(self, Work::Records(Target::Reference(_), _) | Work::Reference { .. })
    }
}

pub(crate) struct Job {
    pub work: Work,
    /// Its place among the jobs that go to the fold.
    pub number: u64,
    pub tick: Tick,
}

pub(crate) enum Offer {
    Job(Job),
    /// Nothing now, and nothing later in a tick before this one.
    Wait(Tick),
    End,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    next_number: u64,
    tick: Tick,
    is_closed: bool,
    has_failed: bool,
    failure: Option<Error>,
    workers: Vec<SyncActivator>,
    /// For each worker that has yet to take it: the last tick of an epoch, and where its share of that goes.
    seals: Vec<Option<(Tick, Sender<Share>)>>,
    /// In a cluster: how many chunks each worker has folded, and where the replies go to the orders that some have not.
    folded: Vec<u64>,
    replies: BTreeMap<u64, SyncSender<Reply>>,
}

pub struct Feed {
    queue: Mutex<Queue>,
    has_room: Condvar,
    pub(crate) setup: Setup,
    pub(crate) budget: Arc<Budget>,
    /// When all that has been decoded will be within the rate.
    paced: Mutex<Instant>,
}

impl Feed {
    pub(crate) fn new(setup: Setup) -> Feed {
        let queue = Queue { folded: vec![0; setup.team.as_ref().map_or(0, |_| setup.peers())], ..Queue::default() };
        Feed {
            queue: queue.into(),
            has_room: Condvar::new(),
            budget: setup.budget.clone(),
            setup,
            paced: Instant::now().into(),
        }
    }

    /// Waits until that many more records are within the rate.
    pub(crate) fn pace(&self, records: usize) {
        let Some(rate) = self.setup.rate else { return };
        let (mut paced, processes) = (self.paced.lock(), self.setup.peers() / self.setup.workers);
        *paced = paced.max(Instant::now() - Duration::from_millis(100))
            + Duration::from_secs_f64((records * processes) as f64 / rate as f64);
        let due = *paced;
        drop(paced);
        self.setup.patience.sleep(due.saturating_duration_since(Instant::now()));
    }

    pub(crate) fn take_note(&self, note: Note) {
        let mut queue = self.lock();
        match note {
            Note::Folded { worker, chunks } => {
                queue.folded[worker] = chunks;
                let least = queue.folded.iter().copied().min().unwrap_or(0);
                queue.replies.retain(|chunk, _| *chunk >= least);
                self.has_room.notify_all();
            }
            Note::Reply(chunk, reply) => {
                let sender = queue.replies.get(&chunk).cloned();
                drop(queue);
                sender.map(|sender| sender.send(reply));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock()
    }

    fn wake(queue: MutexGuard<Queue>) {
        // A worker that has ended needs no waking.
        for worker in &queue.workers {
            let _ = worker.activate();
        }
    }

    /// Waits for room. Breaks if the run has failed.
    pub fn push(&self, target: &Target, chunk: Chunk) -> ControlFlow<()> {
        self.add(Work::Records(target.clone(), chunk))
    }

    pub(crate) fn add(&self, work: Work) -> ControlFlow<()> {
        let mut queue = self.lock();
        let is_full = |queue: &Queue| {
            let is_far_ahead = |folded: &u64| queue.next_number - folded >= WINDOW * queue.folded.len() as u64;
            queue.jobs.len() >= self.setup.workers || queue.folded.iter().any(is_far_ahead)
        };
        self.has_room.wait_while(&mut queue, |queue| is_full(queue) && !queue.is_closed);
        if queue.is_closed {
            return ControlFlow::Break(());
        }
        let job = Job { work, number: queue.next_number, tick: queue.tick };
        queue.next_number += u64::from(job.work.is_ordered());
        if let (Work::Order(Order { reply: Some(reply), .. }), Some(_)) = (&job.work, &self.setup.team) {
            queue.replies.insert(job.number, reply.clone());
        }
        queue.jobs.push_back(job);
        Feed::wake(queue);
        ControlFlow::Continue(())
    }

    pub(crate) fn tick(&self) -> Tick {
        self.lock().tick
    }

    /// Ends the present tick: what has been pushed so far is in it, and nothing else.
    pub fn advance(&self) {
        let mut queue = self.lock();
        queue.tick += 1;
        Feed::wake(queue);
    }

    /// Ends the present tick, and with it an epoch. The one before must have been gathered.
    pub(crate) fn seal(&self, shares: Sender<Share>) {
        let mut queue = self.lock();
        if !queue.is_closed {
            queue.seals = vec![Some((queue.tick, shares)); self.setup.workers];
        }
        queue.tick += 1;
        Feed::wake(queue);
    }

    pub(crate) fn take_seal(&self, worker: usize) -> Option<(Tick, Sender<Share>)> {
        self.lock().seals.get_mut(worker)?.take()
    }

    /// Ends the input. After a failure, the jobs that wait are dropped, and a cluster ends at once.
    pub(crate) fn close(&self, failure: Option<Error>) {
        let failure = self.budget.failure().map(|cause| std::io::Error::other(cause).into()).or(failure);
        if let (Some(team), Some(error)) = (&self.setup.team, &failure) {
            team.fail(error);
        }
        let mut queue = self.lock();
        queue.is_closed = true;
        queue.has_failed |= failure.is_some();
        queue.failure = queue.failure.take().or(failure);
        if queue.has_failed {
            queue.jobs.clear();
            queue.seals.clear();
        }
        self.has_room.notify_all();
        Feed::wake(queue);
    }

    pub fn has_failed(&self) -> bool {
        self.budget.failure().is_some() || self.lock().has_failed
    }

    pub(crate) fn take_failure(&self) -> Option<Error> {
        self.lock().failure.take()
    }

    pub(crate) fn subscribe(&self, worker: SyncActivator) {
        self.lock().workers.push(worker);
    }

    pub(crate) fn poll(&self, worker: usize) -> Offer {
        let mut queue = self.lock();
        let has_ticket = |job: &&Job| matches!(&job.work, Work::Records(_, Chunk { ticket: Some(_), .. }));
        let first = queue.jobs.front().filter(has_ticket).map(|job| job.tick);
        // Only the first worker hands out tickets, which keeps them in order.
        if let Some(tick) = first.filter(|_| worker > 0) {
            return Offer::Wait(tick);
        }
        match queue.jobs.pop_front() {
            Some(job) => {
                self.has_room.notify_one();
                if first.is_some() {
                    Feed::wake(queue);
                }
                Offer::Job(job)
            }
            None if queue.is_closed => Offer::End,
            None => Offer::Wait(queue.tick),
        }
    }
}
