//! A hash table of small fixed entries whose place in memory is known before it is probed.
//!
//! Folding and grouping wait on memory, so they ask for a batch's entries ahead; the standard tables
//! offer no way to. Shards grow one at a time, which keeps the peak near the steady size.

const SHARDS: usize = 64;
/// The bits that choose the worker are the same for many of its keys, so positions come from those below.
const IGNORED_BITS: u32 = 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    pub hash: u64,
    /// One more than the slot, so that zero means empty.
    occupant: u32,
    pub check: u32,
}

impl Entry {
    #[inline]
    pub fn new(hash: u64, slot: usize, check: u32) -> Entry {
        Entry { hash, occupant: u32::try_from(slot + 1).expect("a worker holds fewer than 2^32 aggregates"), check }
    }

    #[inline]
    pub fn slot(self) -> usize {
        self.occupant as usize - 1
    }
}

#[derive(Clone)]
struct Shard {
    /// A power of two of them, never all occupied.
    entries: Vec<Entry>,
    shift: u32,
    occupied: usize,
}

impl Shard {
    fn with_capacity(capacity: usize) -> Shard {
        Shard { entries: vec![Entry::default(); capacity], shift: 64 - capacity.ilog2(), occupied: 0 }
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (hash << IGNORED_BITS >> self.shift) as usize
    }

    /// The matching entry, or the position of the vacancy that ends the search.
    #[inline(always)]
    fn probe(&self, hash: u64, matches: impl Fn(Entry) -> bool) -> Result<Entry, usize> {
        let mut position = self.home(hash);
        loop {
            let entry = self.entries[position];
            if entry.occupant == 0 {
                return Err(position);
            }
            if entry.hash == hash && matches(entry) {
                return Ok(entry);
            }
            position = (position + 1) & (self.entries.len() - 1);
        }
    }

    #[inline(always)]
    fn place(&mut self, entry: Entry) {
        if let Err(position) = self.probe(entry.hash, |_| false) {
            self.entries[position] = entry;
        }
    }

    #[cold]
    fn grow(&mut self) {
        let mut grown = Shard { occupied: self.occupied, ..Shard::with_capacity(self.entries.len() * 2) };
        self.entries.iter().filter(|entry| entry.occupant != 0).for_each(|entry| grown.place(*entry));
        *self = grown;
    }
}

pub(crate) struct Index(Box<[Shard; SHARDS]>);

impl Default for Index {
    fn default() -> Self {
        Index(Box::new(std::array::from_fn(|_| Shard::with_capacity(4))))
    }
}

impl Index {
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let shard = &self.0[hash as usize % SHARDS];
        let home = shard.entries.as_ptr().wrapping_add(shard.home(hash));
        prefetch(home);
        prefetch(home.wrapping_add(2));
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, matches: impl Fn(Entry) -> bool) -> Option<Entry> {
        self.0[hash as usize % SHARDS].probe(hash, matches).ok()
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) {
        let shard = &mut self.0[entry.hash as usize % SHARDS];
        shard.place(entry);
        shard.occupied += 1;
        if shard.occupied * 4 >= shard.entries.len() * 3 {
            shard.grow();
        }
    }
}

/// Asks the processor to bring an address into its cache.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch is a hint. It neither reads nor faults, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
