//! How much memory a run may use, and the disk that takes what does not fit.
//!
//! Whatever can spill keeps within its [`Share`]. Whatever cannot is a [`Holder`], so that a run that must stop can say why.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// What a process needs whatever its state, and what each of its workers adds to that.
const BASE_BYTES: [usize; 2] = [64 << 20, 48 << 20];
/// More than this in one buffer makes sorting no faster.
const BUFFER_BYTES: usize = 96 << 20;
/// A shared file takes no more once it has this size, so that its space comes back.
const SHARED_FILE_BYTES: u64 = 1 << 30;

/// A file that is gone once it is dropped, or its process has ended.
pub trait Scratch: Send + Sync {
    /// Gives the offset of the bytes.
    fn append(&self, bytes: &[u8]) -> io::Result<u64>;
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>>;
    fn size(&self) -> u64;
}

pub type Disk = Box<dyn Fn() -> io::Result<Arc<dyn Scratch>> + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Share {
    /// Aggregates, their ids and their parked events.
    Fold,
    /// What finds those that are on disk.
    Filters,
    /// Rows on their way to the sinks.
    Rows,
    /// Entries on their way to a checkpoint.
    Entries,
}

/// About how many bytes something holds that cannot spill.
#[derive(Clone, Default)]
pub struct Holder(Arc<AtomicIsize>);

impl Holder {
    pub fn add(&self, bytes: isize) {
        self.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

pub struct Budget {
    pub bytes: usize,
    threads: usize,
    is_tight: AtomicBool,
    disk: Disk,
    shared: Mutex<Option<Weak<dyn Scratch>>>,
    holders: Mutex<BTreeMap<String, Holder>>,
    failure: OnceLock<String>,
}

impl Budget {
    pub fn new(bytes: usize, threads: usize, disk: Disk) -> Arc<Budget> {
        let (is_tight, shared, holders, failure) = Default::default();
        Arc::new(Budget { bytes, threads, is_tight, disk, shared, holders, failure })
    }

    pub fn unlimited() -> Arc<Budget> {
        Budget::new(usize::MAX, 1, Box::new(|| Err(io::Error::other("there is no place to spill to"))))
    }

    /// The smallest budget that can hold.
    pub fn least(threads: usize) -> usize {
        2 * BASE_BYTES[0] + threads * (BASE_BYTES[1] + (16 << 20))
    }

    /// For one thread.
    pub fn share(&self, share: Share) -> usize {
        let spare = self.bytes.saturating_sub(BASE_BYTES[0] + self.threads * BASE_BYTES[1]).max(self.bytes / 8);
        let (own, squeeze) = (spare / self.threads, if self.is_tight() { 8 } else { 1 });
        match share {
            Share::Fold => own / 5 * 2 / squeeze,
            Share::Filters => own / 8,
            Share::Rows => (own / 10 / squeeze).min(BUFFER_BYTES),
            Share::Entries => (own / 32).min(BUFFER_BYTES),
        }
    }

    /// Whether the process is near its budget, so that what can spill must make way for what cannot.
    pub fn is_tight(&self) -> bool {
        self.is_tight.load(Ordering::Relaxed)
    }

    pub fn set_tight(&self, is_tight: bool) {
        self.is_tight.store(is_tight, Ordering::Relaxed);
    }

    pub fn file(&self) -> io::Result<Arc<dyn Scratch>> {
        (self.disk)()
    }

    /// A file that others append to as well.
    pub fn shared_file(&self) -> io::Result<Arc<dyn Scratch>> {
        let mut shared = self.shared.lock().expect("a panic ends the process");
        match shared.as_ref().and_then(Weak::upgrade).filter(|file| file.size() < SHARED_FILE_BYTES) {
            Some(file) => Ok(file),
            None => self.file().inspect(|file| *shared = Some(Arc::downgrade(file))),
        }
    }

    pub fn holder(&self, name: &str) -> Holder {
        self.holders.lock().expect("a panic ends the process").entry(name.into()).or_default().clone()
    }

    pub fn largest_holder(&self) -> Option<(String, usize)> {
        let holders = self.holders.lock().expect("a panic ends the process");
        let sizes = holders.iter().map(|(name, holder)| (name, holder.0.load(Ordering::Relaxed).max(0) as usize));
        sizes.max_by_key(|holder| holder.1).map(|(name, bytes)| (name.clone(), bytes))
    }

    /// For an operator, which has no caller to tell. After an error, nothing that the run computes is committed.
    pub fn check<T>(&self, outcome: Result<T, impl ToString>) -> Option<T> {
        outcome.map_err(|error| self.failure.set(error.to_string())).ok()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }
}
