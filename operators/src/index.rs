//! A hash table of small fixed entries whose place in memory is known before it is probed.
//!
//! Folding and grouping wait on memory, so they ask for a batch's entries ahead; the standard tables
//! offer no way to. Shards grow one at a time, which keeps the peak near the steady size.

const SHARDS: usize = 64;
const LOOK_AHEAD: usize = 24;
/// Keys that are busy at one time are often few, and a table of just those stays in the cache.
const RECENT: usize = 1 << 16;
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

pub(crate) struct Index {
    shards: Box<[Shard; SHARDS]>,
    /// For [`Index::guess`], once the shards have outgrown the cache: 32 bits of a hash, and its occupant.
    recent: Vec<(u32, u32)>,
}

impl Default for Index {
    fn default() -> Self {
        Index { shards: Box::new(std::array::from_fn(|_| Shard::with_capacity(4))), recent: Vec::new() }
    }
}

impl Index {
    pub fn bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.occupied).sum::<usize>() * size_of::<Entry>() * 5 / 2
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.shards.iter().flat_map(|shard| &shard.entries).copied().filter(|entry| entry.occupant != 0)
    }

    /// Keeps the room of the shards that were using it.
    pub fn clear(&mut self) {
        for shard in self.shards.iter_mut() {
            if shard.entries.len() > 8 * (shard.occupied + 1) {
                *shard = Shard::with_capacity(4);
            }
            shard.entries.fill(Entry::default());
            shard.occupied = 0;
        }
        self.recent.clear();
    }

    /// The slot that each hash probably has, unless it repeats the one before. Looked up together, they wait for memory at the same time.
    pub fn guess(&mut self, hashes: impl ExactSizeIterator<Item = u64>) -> Vec<Option<usize>> {
        if self.recent.len() < RECENT {
            let is_large = self.shards[0].occupied * SHARDS > 2 * RECENT;
            self.recent.resize(if is_large { RECENT } else { 1 }, (0, 0));
        }
        let (mask, mut missed, mut last) = (self.recent.len() - 1, 0, 0);
        let mut misses = vec![(0, 0); hashes.len()];
        let look = |(position, hash): (usize, u64)| {
            let (tag, occupant) = self.recent[hash as usize & mask];
            misses[missed] = (position, hash);
            missed += usize::from(
                (tag != (hash >> 16) as u32 || occupant == 0) & (std::mem::replace(&mut last, hash) != hash),
            );
            (occupant as usize).checked_sub(1)
        };
        let mut guesses: Vec<_> = hashes.enumerate().map(look).collect();
        let misses = &misses[..missed];
        misses.iter().take(LOOK_AHEAD).for_each(|&(_, hash)| self.prefetch(hash));
        for (turn, &(position, hash)) in misses.iter().enumerate() {
            if let Some(&(_, later)) = misses.get(turn + LOOK_AHEAD) {
                self.prefetch(later);
            }
            let entry = self.find(hash, |_| true);
            guesses[position] = entry.map(Entry::slot);
            if let Some(entry) = entry {
                self.recent[hash as usize & mask] = ((hash >> 16) as u32, entry.occupant);
            }
        }
        guesses
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let shard = &self.shards[hash as usize % SHARDS];
        let home = shard.entries.as_ptr().wrapping_add(shard.home(hash));
        prefetch(home);
        prefetch(home.wrapping_add(2));
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, matches: impl Fn(Entry) -> bool) -> Option<Entry> {
        self.shards[hash as usize % SHARDS].probe(hash, matches).ok()
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) {
        let shard = &mut self.shards[entry.hash as usize % SHARDS];
        shard.place(entry);
        shard.occupied += 1;
        if let Some(recent) = self.recent.get_mut(entry.hash as usize % RECENT) {
            *recent = ((entry.hash >> 16) as u32, entry.occupant);
        }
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
