//! The changes of many epochs to one table, added up as they gather, and on disk where they are many.

use std::io;

use foldline_model::budget::{Budget, Share};

use crate::{Changes, Delta, Spool};

/// So many parts of one tier make one of the next.
const PARTS: usize = 16;
/// A sum that is larger goes to disk.
const HELD_BYTES: usize = 16 << 20;

pub(super) struct Backlog {
    key: Vec<usize>,
    tiers: Vec<Vec<Delta>>,
}

impl Backlog {
    pub fn new(key: &[usize]) -> Backlog {
        Backlog { key: key.into(), tiers: Vec::new() }
    }

    fn sum_of<'a>(&self, parts: impl IntoIterator<Item = &'a Delta>) -> Delta {
        parts.into_iter().fold(Delta::of(&self.key, Changes::merge(&self.key, [])), Delta::and)
    }

    pub fn sum(&self) -> Delta {
        self.sum_of(self.tiers.iter().flatten())
    }

    pub fn take(&mut self) -> Delta {
        let sum = self.sum();
        self.tiers.clear();
        sum
    }

    fn settle(&self, delta: &Delta, budget: &Budget) -> io::Result<Delta> {
        let (mut spool, most) = (Spool::new(&self.key), budget.share(Share::Rows).min(HELD_BYTES));
        for piece in delta.pieces(budget) {
            piece?.iter().for_each(|(row, copies)| spool.push(row, copies));
            Spool::keep_within([&mut spool], most, budget)?;
        }
        Ok(spool.finish())
    }

    pub fn add(&mut self, delta: &Delta, budget: &Budget) -> io::Result<()> {
        if delta.is_empty() {
            return Ok(());
        }
        // A large part starts in the tier of its size, so that small ones do not have it copied again and again.
        let mut tier = (delta.bytes() >> 20).checked_ilog(PARTS).map_or(0, |log| log as usize + 1);
        let mut part = if delta.bytes() > HELD_BYTES { self.settle(delta, budget)? } else { delta.clone() };
        loop {
            self.tiers.resize_with(self.tiers.len().max(tier + 1), Vec::new);
            self.tiers[tier].push(part);
            if self.tiers[tier].len() < PARTS {
                return Ok(());
            }
            let parts = std::mem::take(&mut self.tiers[tier]);
            (part, tier) = (self.settle(&self.sum_of(&parts), budget)?, tier + 1);
        }
    }
}
