//! Turns a panic inside a library into an error, where that library is handed users' bytes.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work`, and returns the message of its panic if it has one.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    DEPTH.set(DEPTH.get() + 1);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    DEPTH.set(DEPTH.get() - 1);
    outcome.map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"malformed input").to_string(),
    })
}

/// Whether a panic on this thread will be caught, so that a panic hook can stay silent.
pub fn is_guarded() -> bool {
    DEPTH.get() > 0
}
