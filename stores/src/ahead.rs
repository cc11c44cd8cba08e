//! Runs requests ahead of the thread that uses their results.

use std::collections::VecDeque;

use futures::future::BoxFuture;
use tokio::task::JoinHandle;

use crate::store::runtime;

const REQUESTS: usize = 32;
const BYTES: u64 = 24 << 20;

/// Gives the results of `requests` in their order. Each request comes with the bytes that it will hold.
pub struct ReadAhead<I, T> {
    requests: I,
    running: VecDeque<(u64, JoinHandle<T>)>,
}

impl<I, T> ReadAhead<I, T> {
    pub fn new(requests: I) -> Self {
        ReadAhead { requests, running: VecDeque::new() }
    }
}

impl<I: Iterator<Item = (u64, BoxFuture<'static, T>)>, T: Send + 'static> Iterator for ReadAhead<I, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        while self.running.len() < 2
            || (self.running.len() < REQUESTS && self.running.iter().map(|request| request.0).sum::<u64>() < BYTES)
        {
            let Some((bytes, request)) = self.requests.next() else { break };
            self.running.push_back((bytes, runtime().spawn(request)));
        }
        let outcome = runtime().block_on(self.running.pop_front()?.1);
        Some(outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }
}

impl<I, T> Drop for ReadAhead<I, T> {
    fn drop(&mut self) {
        self.running.iter().for_each(|request| request.1.abort());
    }
}
