//! The answers of the stores that speak HTTP.

use std::time::Duration;

use serde::Deserialize;

use super::Fault;

pub(super) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Fault> {
    serde_json::from_slice(body).map_err(|_| Fault::Failed("its answer is not that of such a store".into()))
}

/// Repeats `work` after growing pauses, while it gives `None` for a store that is too busy.
pub(super) fn until_admitted<T>(mut work: impl FnMut() -> Result<Option<T>, Fault>) -> Result<T, Fault> {
    for attempt in 0..9 {
        match work()? {
            Some(outcome) => return Ok(outcome),
            None => std::thread::sleep(Duration::from_millis(20 << attempt)),
        }
    }
    Err(Fault::Failed("it is too busy to take more".into()))
}
