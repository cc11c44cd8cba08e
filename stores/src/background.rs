//! Threads for work that can wait.

use std::thread::JoinHandle;

/// Lets the threads that keep the tables current go first. Threads that this one starts do the same.
pub fn give_way() {
    // Only on Linux is a priority a thread's own.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
}

pub fn in_background<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let work = || {
        give_way();
        work()
    };
    std::thread::Builder::new().name(format!("foldline-{name}")).spawn(work).expect("a thread starts")
}
