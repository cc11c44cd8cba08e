//! The queue between whoever reads the sources and the workers that decode them.
//!
//! It numbers its jobs, which fixes source order, and gives each its tick. A caller that wants the
//! tables as of more moments than the last advances the clock.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::mpsc::Sender;

use bytes::Bytes;
use foldline_model::Row;
use foldline_operators::Tick;
use foldline_operators::decode::Pass;
use foldline_operators::order::Order;
use foldline_sources::Chunk;
use parking_lot::{Condvar, Mutex, MutexGuard};
use timely::scheduling::SyncActivator;

use crate::Error;
use crate::gather::Share;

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
}

pub struct Feed {
    queue: Mutex<Queue>,
    has_room: Condvar,
    workers: usize,
}

impl Feed {
    pub(crate) fn new(workers: usize) -> Feed {
        Feed { queue: Mutex::default(), has_room: Condvar::new(), workers }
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
        self.has_room.wait_while(&mut queue, |queue| queue.jobs.len() >= self.workers && !queue.is_closed);
        if queue.is_closed {
            return ControlFlow::Break(());
        }
        let job = Job { work, number: queue.next_number, tick: queue.tick };
        queue.next_number += u64::from(job.work.is_ordered());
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
            queue.seals = vec![Some((queue.tick, shares)); self.workers];
        }
        queue.tick += 1;
        Feed::wake(queue);
    }

    pub(crate) fn take_seal(&self, worker: usize) -> Option<(Tick, Sender<Share>)> {
        self.lock().seals.get_mut(worker)?.take()
    }

    /// Ends the input. After a failure, the jobs that wait are dropped.
    pub(crate) fn close(&self, failure: Option<Error>) {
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
        self.lock().has_failed
    }

    pub(crate) fn take_failure(&self) -> Option<Error> {
        self.lock().failure.take()
    }

    pub(crate) fn subscribe(&self, worker: SyncActivator) {
        self.lock().workers.push(worker);
    }

    pub(crate) fn poll(&self) -> Offer {
        let mut queue = self.lock();
        match queue.jobs.pop_front() {
            Some(job) => {
                self.has_room.notify_one();
                Offer::Job(job)
            }
            None if queue.is_closed => Offer::End,
            None => Offer::Wait(queue.tick),
        }
    }
}
