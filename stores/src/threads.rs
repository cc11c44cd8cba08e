//! Shares work that blocks among a few threads.

use std::sync::Mutex;

/// Does `work` for each item on up to `threads` threads, and gives the results in order.
pub fn in_parallel<I: Send, T: Send, E: Send>(
    items: Vec<I>,
    threads: usize,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let (threads, queue) = (threads.min(items.len()), Mutex::new(items.into_iter().enumerate()));
    let next = || queue.lock().ok()?.next();
    let share =
        || std::iter::from_fn(next).map(|(index, item)| Ok((index, work(item)?))).collect::<Result<Vec<_>, E>>();
    let mut results = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(share)).collect();
        let mut results = share()?;
        for thread in others {
            results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(results)
    })?;
    results.sort_by_key(|result| result.0);
    Ok(results.into_iter().map(|result| result.1).collect())
}
