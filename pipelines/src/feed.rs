//! The queue between the thread that reads the sources and the workers that decode them.
//!
//! It numbers the chunks of events, which fixes source order, and gives each chunk its tick. A
//! replay is one tick; a caller that wants the tables as of more moments advances the clock.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use foldline_operators::Tick;
use foldline_operators::decode::Pass;
use foldline_sources::Chunk;
use timely::scheduling::SyncActivator;

use crate::Error;

/// What a chunk's records are.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Events(Pass),
    Reference(usize),
}

pub(crate) struct Job {
    pub target: Target,
    pub chunk: Chunk,
    /// Its place among the chunks of events.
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
    failure: Option<Error>,
    workers: Vec<SyncActivator>,
}

pub struct Feed {
    queue: Mutex<Queue>,
    has_room: Condvar,
    capacity: usize,
}

impl Feed {
    pub(crate) fn new(capacity: usize) -> Feed {
        Feed { queue: Mutex::default(), has_room: Condvar::new(), capacity }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(queue: MutexGuard<Queue>) {
        // A worker that has ended needs no waking.
        for worker in &queue.workers {
            let _ = worker.activate();
        }
    }

    /// Waits for room. Breaks if the run has failed.
    pub fn push(&self, target: &Target, chunk: Chunk) -> ControlFlow<()> {
        let queue =
            self.has_room.wait_while(self.lock(), |queue| queue.jobs.len() >= self.capacity && !queue.is_closed);
        let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
        if queue.is_closed {
            return ControlFlow::Break(());
        }
        let job = Job { target: target.clone(), chunk, number: queue.next_number, tick: queue.tick };
        queue.next_number += u64::from(matches!(target, Target::Events(_)));
        queue.jobs.push_back(job);
        Feed::wake(queue);
        ControlFlow::Continue(())
    }

    /// Ends the present tick: what has been pushed so far is in it, and nothing else.
    pub fn advance(&self) {
        let mut queue = self.lock();
        queue.tick += 1;
        Feed::wake(queue);
    }

    /// Ends the input. After a failure, the chunks that wait are dropped.
    pub(crate) fn close(&self, failure: Option<Error>) {
        let mut queue = self.lock();
        queue.is_closed = true;
        queue.failure = queue.failure.take().or(failure);
        if queue.failure.is_some() {
            queue.jobs.clear();
        }
        self.has_room.notify_all();
        Feed::wake(queue);
    }

    pub fn has_failed(&self) -> bool {
        self.lock().failure.is_some()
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
