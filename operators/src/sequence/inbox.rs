//! The ids of the events that each aggregate has applied, each with a check of its version and content.
//!
//! Most aggregates are short. Their entries fill a chain of blocks, and a small filter answers nearly
//! every question about a new id without a look at those. Once an aggregate outgrows its filter, its
//! entries move to a hash table, and its blocks go to others.

use foldline_model::budget::Budget;
use hashbrown::HashMap;

use crate::cold::Runs;

use crate::index::{Entry, Index, prefetch};

const BLOCK_ENTRIES: usize = 5;
/// At this length the filter is wrong about one new id in twelve.
const LONGEST_CHAIN: u16 = 25;
const IN_TABLE: u16 = u16::MAX;
const PAGE_BLOCKS: usize = 1 << 12;

/// One cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Block {
    id_hashes: [u64; BLOCK_ENTRIES],
    checks: [u32; BLOCK_ENTRIES],
    previous: u32,
}

#[derive(Clone, Copy, Default)]
struct Chain {
    /// Once the entries are in the table: the hash of the aggregate's id, and whether some of them are on disk.
    filter: [u64; 2],
    last: u32,
    length: u16,
    /// How many of its first entries the last checkpoint has.
    saved: u16,
}

/// The entries that the last checkpoint lacks, of aggregates whose entries are in the table.
pub(super) type Tabled = HashMap<usize, Vec<(u64, u32)>>;

#[derive(Default)]
pub(super) struct Inbox {
    /// One for each slot.
    chains: Vec<Chain>,
    /// In pages, so that growing moves nothing.
    pages: Vec<Box<[Block]>>,
    used_blocks: u32,
    free_blocks: Vec<u32>,
    table: Index,
    /// Entries that have left the table. Each number is a check, and then the end of the hash of the aggregate's id.
    pub spilled: Runs,
    unsaved_of_table: Option<Tabled>,
    unsaved_count: usize,
}

#[inline(always)]
fn filter_bits(id_hash: u64) -> [u64; 2] {
    [1 << (id_hash >> 6 & 63) | 1 << (id_hash >> 12 & 63), 1 << (id_hash >> 18 & 63) | 1 << (id_hash >> 24 & 63)]
}

impl Inbox {
    pub fn new(saves: bool) -> Inbox {
        Inbox { unsaved_of_table: saves.then(Tabled::new), ..Inbox::default() }
    }

    pub fn add_slot(&mut self) {
        self.chains.push(Chain::default());
    }

    #[inline(always)]
    pub fn prefetch_chain(&self, slot: usize) {
        prefetch(self.chains.as_ptr().wrapping_add(slot));
    }

    /// Prefetches the place where the id would go. That needs the chain.
    #[inline(always)]
    pub fn prefetch_end(&self, slot: usize, id_hash: u64) {
        match self.chains[slot] {
            Chain { length: IN_TABLE, .. } => self.table.prefetch(id_hash),
            Chain { length: 0, .. } => {}
            Chain { last, .. } => prefetch(self.block(last)),
        }
    }

    #[inline(always)]
    fn block(&self, position: u32) -> &Block {
        &self.pages[position as usize / PAGE_BLOCKS][position as usize % PAGE_BLOCKS]
    }

    /// The positions of a chain's blocks from the last, each with its number of entries.
    fn blocks(&self, chain: Chain) -> impl Iterator<Item = (u32, usize)> {
        (0..chain.length as usize).step_by(BLOCK_ENTRIES).rev().scan(chain.last, move |position, first| {
            let previous = self.block(*position).previous;
            Some((std::mem::replace(position, previous), BLOCK_ENTRIES.min(chain.length as usize - first)))
        })
    }

    fn entries(&self, (position, count): (u32, usize)) -> impl Iterator<Item = (u64, u32)> + use<> {
        let block = self.block(position);
        block.id_hashes.into_iter().zip(block.checks).take(count)
    }

    /// The check that was stored with the id, if the aggregate has it.
    #[inline(always)]
    pub fn find(&self, slot: usize, id_hash: u64, budget: &Budget) -> Option<u32> {
        let (chain, bits) = (&self.chains[slot], filter_bits(id_hash));
        if chain.length == IN_TABLE {
            let found = self.table.find(id_hash, |entry| entry.slot() == slot).map(|entry| entry.check);
            if found.is_none() && chain.filter[1] != 0 {
                self.find_on_disk(chain.filter[0], id_hash, budget)
            } else {
                found
            }
        } else if (bits[0] & !chain.filter[0]) | (bits[1] & !chain.filter[1]) == 0 {
            self.find_in_chain(*chain, id_hash)
        } else {
            None
        }
    }

    #[inline(never)]
    fn find_in_chain(&self, chain: Chain, id_hash: u64) -> Option<u32> {
        self.blocks(chain).flat_map(|block| self.entries(block)).find(|entry| entry.0 == id_hash).map(|entry| entry.1)
    }

    #[inline(never)]
    fn find_on_disk(&self, key_hash: u64, id_hash: u64, budget: &Budget) -> Option<u32> {
        let own = |number: u64| Ok((number as u32 == key_hash as u32).then_some((number >> 32) as u32));
        budget.check(self.spilled.find(id_hash, own)).flatten()
    }

    pub fn bytes(&self) -> usize {
        self.chains.len() * size_of::<Chain>() + self.used_blocks as usize * size_of::<Block>() + self.table.bytes() * 2
    }

    /// Prefetches the last block of one chain, and the one before the last of another.
    #[inline]
    pub fn prefetch_blocks(&self, later: usize, sooner: usize) {
        let last = |slot: usize| self.chains.get(slot).filter(|chain| (1..IN_TABLE).contains(&chain.length));
        last(later).inspect(|chain| prefetch(self.block(chain.last)));
        last(sooner).inspect(|chain| prefetch(self.block(self.block(chain.last).previous)));
    }

    /// Hands over the entries of an aggregate that leaves memory, and says whether it had them in a chain.
    pub fn leave(&mut self, slot: usize, key_hash: u64, take: impl FnMut((u64, u32))) -> bool {
        let chain = self.chains[slot];
        match chain.length {
            IN_TABLE => self.chains[slot].filter[0] = key_hash,
            _ => self.blocks(chain).flat_map(|block| self.entries(block)).for_each(take),
        }
        chain.length != IN_TABLE
    }

    /// After every aggregate has left.
    pub fn spill_table(&mut self, budget: &Budget) -> std::io::Result<()> {
        let pair = |entry: Entry| {
            (entry.hash, u64::from(entry.check) << 32 | u64::from(self.chains[entry.slot()].filter[0] as u32))
        };
        let pairs = self.table.entries().map(pair).collect();
        self.table = Index::default();
        self.spilled.add(budget, pairs, false, |number| Ok(Some(number)))
    }

    /// For an aggregate that has come back, and whose entries had been in the table.
    pub fn note_spilled(&mut self, slot: usize, key_hash: u64) {
        self.chains[slot] = Chain { filter: [key_hash, 1], last: 0, length: IN_TABLE, saved: IN_TABLE };
    }

    pub fn clear(&mut self, keeps_room: bool) {
        self.pages.truncate(if keeps_room { (self.used_blocks as usize).div_ceil(PAGE_BLOCKS) } else { 0 });
        self.chains.clear();
        self.chains.shrink_to(if keeps_room { usize::MAX } else { 0 });
        self.free_blocks.clear();
        self.table.clear();
        (self.used_blocks, self.unsaved_count) = (0, 0);
    }

    /// Adds an id that the aggregate does not have.
    #[inline(always)]
    pub fn insert(&mut self, slot: usize, id_hash: u64, check: u32) {
        let (chain, bits) = (self.chains[slot], filter_bits(id_hash));
        self.unsaved_count += 1;
        if chain.length >= LONGEST_CHAIN || self.used_blocks == u32::MAX {
            if chain.length != IN_TABLE {
                self.move_to_table(slot);
            }
            if let Some(unsaved) = &mut self.unsaved_of_table {
                unsaved.entry(slot).or_default().push((id_hash, check));
            }
            return self.table.insert(Entry::new(id_hash, slot, check));
        }
        let entry = chain.length as usize % BLOCK_ENTRIES;
        let last = if entry == 0 { self.new_block() } else { chain.last };
        let block = &mut self.pages[last as usize / PAGE_BLOCKS][last as usize % PAGE_BLOCKS];
        (block.id_hashes[entry], block.checks[entry]) = (id_hash, check);
        if entry == 0 {
            block.previous = chain.last;
        }
        self.chains[slot] = Chain {
            filter: [chain.filter[0] | bits[0], chain.filter[1] | bits[1]],
            last,
            length: chain.length + 1,
            ..chain
        };
    }

    /// Adds ids that the last checkpoint has.
    pub fn restore(&mut self, slot: usize, ids: impl Iterator<Item = (u64, u32)>) {
        let kept = (self.unsaved_of_table.take(), self.unsaved_count);
        ids.for_each(|(id_hash, check)| self.insert(slot, id_hash, check));
        self.chains[slot].saved = self.chains[slot].length;
        (self.unsaved_of_table, self.unsaved_count) = kept;
    }

    pub fn take_unsaved_count(&mut self) -> usize {
        std::mem::take(&mut self.unsaved_count)
    }

    pub fn take_unsaved_of_table(&mut self) -> Tabled {
        self.unsaved_of_table.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Prefetches a block, counted from the chain's last, if it holds unsaved entries. That needs the later ones.
    #[inline(always)]
    pub fn prefetch_unsaved(&self, slot: usize, back: usize) {
        let Chain { last, length, saved, .. } = self.chains[slot];
        if length != IN_TABLE && usize::from(length - saved) > back * BLOCK_ENTRIES {
            prefetch(self.block((0..back).fold(last, |position, _| self.block(position).previous)));
        }
    }

    /// Hands over the aggregate's entries that the last checkpoint lacks.
    #[inline]
    pub fn take_unsaved(&mut self, slot: usize, tabled: &Tabled, mut take: impl FnMut((u64, u32))) {
        let chain = self.chains[slot];
        if chain.length == IN_TABLE {
            return tabled.get(&slot).into_iter().flatten().copied().for_each(take);
        }
        let (mut position, mut end) = (chain.last, usize::from(chain.length));
        while end > chain.saved.into() {
            let (block, first) = (self.block(position), (end - 1) / BLOCK_ENTRIES * BLOCK_ENTRIES);
            (first.max(chain.saved.into()) - first..end - first)
                .for_each(|entry| take((block.id_hashes[entry], block.checks[entry])));
            (position, end) = (block.previous, first);
        }
        self.chains[slot].saved = chain.length;
    }

    fn new_block(&mut self) -> u32 {
        self.free_blocks.pop().unwrap_or_else(|| {
            if self.used_blocks as usize == self.pages.len() * PAGE_BLOCKS {
                self.pages.push(vec![Block::default(); PAGE_BLOCKS].into());
            }
            self.used_blocks += 1;
            self.used_blocks - 1
        })
    }

    #[cold]
    fn move_to_table(&mut self, slot: usize) {
        if let Some(mut tabled) = self.unsaved_of_table.take() {
            let mut unsaved = Vec::new();
            self.take_unsaved(slot, &tabled, |entry| unsaved.push(entry));
            tabled.insert(slot, unsaved);
            self.unsaved_of_table = Some(tabled);
        }
        let prefetch_entries =
            |block: &(u32, usize)| self.entries(*block).for_each(|entry| self.table.prefetch(entry.0));
        let blocks: Vec<_> = self.blocks(self.chains[slot]).inspect(prefetch_entries).collect();
        for block in blocks {
            self.entries(block).for_each(|(id_hash, check)| self.table.insert(Entry::new(id_hash, slot, check)));
            self.free_blocks.push(block.0);
        }
        self.chains[slot] = Chain { filter: [0; 2], length: IN_TABLE, ..self.chains[slot] };
    }
}
