//! Runs requests ahead of the thread that uses their results.

use std::collections::VecDeque;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use tokio::task::JoinHandle;

use crate::store::runtime;

const REQUESTS: usize = 32;
const BYTES: u64 = 24 << 20;

/// The results of `requests`, in their order, of which a bounded number run at the same time.
pub async fn at_once<T, E>(
    requests: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    futures::stream::iter(requests).buffered(REQUESTS).try_collect().await
}

/// A request that runs while its thread does something else. Dropping it cancels it.
pub struct Task<T>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn start(request: impl Future<Output = T> + Send + 'static) -> Task<T> {
        Task(runtime().spawn(request))
    }

    pub fn wait(mut self) -> T {
        runtime().block_on(&mut self.0).unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Gives the results of `requests` in their order. Each request comes with the bytes that it will hold.
pub struct ReadAhead<I, T> {
    requests: I,
    running: VecDeque<(u64, Task<T>)>,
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
            self.running.push_back((bytes, Task::start(request)));
        }
        Some(self.running.pop_front()?.1.wait())
    }
}
