//! The ids of the events that each aggregate has applied, each with a check of its version and content.
//!
//! Most aggregates are short. Their entries are appended to one log and chained, and a small filter
//! answers nearly every question about a new id, so an event costs no random memory access. Once
//! an aggregate outgrows its filter, its entries move to a hash table.

use super::index::{Entry, Index, prefetch};

/// At this length the filter is wrong about one new id in twelve.
const LONGEST_CHAIN: u32 = 24;
const IN_TABLE: u32 = u32::MAX;
const PAGE_LINKS: usize = 1 << 14;

#[derive(Clone, Copy)]
struct Link {
    id_hash: u64,
    check: u32,
    previous: u32,
}

#[derive(Clone, Copy, Default)]
struct Chain {
    filter: [u64; 2],
    last: u32,
    length: u32,
}

#[derive(Default)]
pub(super) struct Inbox {
    /// One for each slot.
    chains: Vec<Chain>,
    /// In pages, so that growing moves nothing.
    log: Vec<Vec<Link>>,
    links: u32,
    table: Index,
    /// Rises with each insertion into the table, and decays with each into the log.
    table_use: u8,
}

#[inline(always)]
fn filter_bits(id_hash: u64) -> [u64; 2] {
    [1 << (id_hash >> 6 & 63) | 1 << (id_hash >> 12 & 63), 1 << (id_hash >> 18 & 63) | 1 << (id_hash >> 24 & 63)]
}

impl Inbox {
    pub fn add_slot(&mut self) {
        self.chains.push(Chain::default());
    }

    #[inline(always)]
    pub fn prefetch(&self, slot: usize, id_hash: u64) {
        prefetch(self.chains.as_ptr().wrapping_add(slot));
        if self.table_use > 16 {
            self.table.prefetch(id_hash);
        }
    }

    fn links(&self, chain: Chain) -> impl Iterator<Item = Link> {
        (0..chain.length).scan(chain.last as usize, |position, _| {
            let link = self.log[*position / PAGE_LINKS][*position % PAGE_LINKS];
            *position = link.previous as usize;
            Some(link)
        })
    }

    /// The check that was stored with the id, if the aggregate has it.
    #[inline(always)]
    pub fn find(&self, slot: usize, id_hash: u64) -> Option<u32> {
        let (chain, bits) = (&self.chains[slot], filter_bits(id_hash));
        if chain.length == IN_TABLE {
            self.table.find(id_hash, |entry| entry.slot() == slot).map(|entry| entry.check)
        } else if (bits[0] & !chain.filter[0]) | (bits[1] & !chain.filter[1]) == 0 {
            self.links(*chain).find(|link| link.id_hash == id_hash).map(|link| link.check)
        } else {
            None
        }
    }

    /// Adds an id that the aggregate does not have.
    #[inline(always)]
    pub fn insert(&mut self, slot: usize, id_hash: u64, check: u32) {
        let chain = &mut self.chains[slot];
        if chain.length >= LONGEST_CHAIN || self.links == u32::MAX {
            return self.insert_into_table(slot, id_hash, check);
        }
        let (link, bits) = (Link { id_hash, check, previous: chain.last }, filter_bits(id_hash));
        *chain = Chain {
            filter: [chain.filter[0] | bits[0], chain.filter[1] | bits[1]],
            last: self.links,
            length: chain.length + 1,
        };
        match self.log.last_mut().filter(|page| page.len() < PAGE_LINKS) {
            Some(page) => page.push(link),
            None => self.log.push_mut(Vec::with_capacity(PAGE_LINKS)).push(link),
        }
        self.links += 1;
        self.table_use = self.table_use.saturating_sub(1);
    }

    fn insert_into_table(&mut self, slot: usize, id_hash: u64, check: u32) {
        let chain = self.chains[slot];
        if chain.length != IN_TABLE {
            let links: Vec<_> = self.links(chain).inspect(|link| self.table.prefetch(link.id_hash)).collect();
            links.into_iter().for_each(|link| self.table.insert(Entry::new(link.id_hash, slot, link.check)));
            self.chains[slot].length = IN_TABLE;
        }
        self.table.insert(Entry::new(id_hash, slot, check));
        self.table_use = self.table_use.saturating_add(8);
    }
}
