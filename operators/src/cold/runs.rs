//! Pairs of a hash and a number on disk, in sorted runs. A hash that is not there costs no read, as a rule.
//!
//! Each run is more than twice as long as the next, so they are few.

use std::io;
use std::sync::Arc;

use foldline_model::budget::{Budget, Scratch};

use super::filter::Filter;

const PAIR_BYTES: usize = 16;
/// Pairs that a look-up reads, and that a merge reads or writes, at once.
const BLOCK_PAIRS: usize = 128;
const BUFFER_PAIRS: usize = 128 * BLOCK_PAIRS;

type Pair = (u64, u64);

/// One worker's hashes share their first bits, and those of one bucket their last.
#[inline(always)]
fn spread(hash: u64) -> u64 {
    hash.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

struct Run {
    file: Arc<dyn Scratch>,
    pairs: usize,
    /// The first hash of each block.
    fences: Vec<u64>,
    filter: Filter,
}

impl Run {
    /// `next` gives up to `most` pairs, in order.
    fn write(
        budget: &Budget,
        (most, filter_bytes): (usize, usize),
        mut next: impl FnMut() -> io::Result<Option<Pair>>,
    ) -> io::Result<Run> {
        let mut run =
            Run { file: budget.file()?, pairs: 0, fences: Vec::new(), filter: Filter::new(most, filter_bytes) };
        let mut buffer = Vec::new();
        while let Some((hash, number)) = next()? {
            run.fences.extend(run.pairs.is_multiple_of(BLOCK_PAIRS).then_some(hash));
            run.filter.insert(hash);
            run.pairs += 1;
            buffer.extend_from_slice([hash, number].map(u64::to_le_bytes).as_flattened());
            if buffer.len() == BUFFER_PAIRS * PAIR_BYTES {
                run.file.append(&buffer)?;
                buffer.clear();
            }
        }
        run.file.append(&buffer).map(|_| run)
    }

    fn read(&self, first: usize, count: usize) -> io::Result<Vec<Pair>> {
        let bytes = self.file.read((first * PAIR_BYTES) as u64, count.min(self.pairs - first) * PAIR_BYTES)?;
        let pairs = bytes.as_chunks::<8>().0.as_chunks::<2>().0.iter();
        Ok(pairs.map(|[hash, number]| (u64::from_le_bytes(*hash), u64::from_le_bytes(*number))).collect())
    }
}

/// Reads a run from its start.
struct Cursor {
    run: Run,
    read: usize,
    buffer: std::vec::IntoIter<Pair>,
}

impl Cursor {
    #[inline]
    fn peek(&mut self) -> io::Result<Option<Pair>> {
        if self.buffer.len() == 0 && self.read < self.run.pairs {
            self.buffer = self.run.read(self.read, BUFFER_PAIRS)?.into_iter();
            self.read += self.buffer.len();
        }
        Ok(self.buffer.as_slice().first().copied())
    }
}

/// The oldest first.
#[derive(Default)]
pub(crate) struct Runs(Vec<Run>);

impl Runs {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn filter_bytes(&self) -> usize {
        self.0.iter().map(|run| run.filter.bytes()).sum()
    }

    /// Gives up half of the largest filter, and says whether it could.
    pub fn shrink(&mut self) -> bool {
        self.0.iter_mut().max_by_key(|run| run.filter.bytes()).is_some_and(|run| run.filter.halve())
    }

    /// The first number under the hash of which `judge` makes something.
    #[inline]
    pub fn find<T>(&self, hash: u64, mut judge: impl FnMut(u64) -> io::Result<Option<T>>) -> io::Result<Option<T>> {
        let hash = spread(hash);
        self.0.iter().for_each(|run| run.filter.prefetch(hash));
        for run in self.0.iter().rev().filter(|run| run.filter.may_have(hash)) {
            let first = run.fences.partition_point(|fence| *fence < hash).saturating_sub(1);
            let blocks = run.fences[first..].iter().take_while(|fence| **fence <= hash).count();
            for (_, number) in
                run.read(first * BLOCK_PAIRS, blocks * BLOCK_PAIRS)?.into_iter().filter(|pair| pair.0 == hash)
            {
                if let Some(found) = judge(number)? {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    }

    /// Adds pairs as a run, and merges the runs that are due or, with `merges_all`, all of them.
    /// `revise` gives the number that a pair has from then on, unless it is to go.
    pub fn add(
        &mut self,
        budget: &Budget,
        mut pairs: Vec<Pair>,
        merges_all: bool,
        mut revise: impl FnMut(u64) -> io::Result<Option<u64>>,
    ) -> io::Result<()> {
        pairs.iter_mut().for_each(|pair| pair.0 = spread(pair.0));
        pairs.sort_unstable_by_key(|pair| pair.0);
        let (mut most, mut cursors) = (pairs.len(), Vec::new());
        while let Some(run) = self.0.pop_if(|run| merges_all || run.pairs <= 2 * most) {
            most += run.pairs;
            let run = Run { filter: Filter::new(0, 0), fences: Vec::new(), ..run };
            cursors.push(Cursor { run, read: 0, buffer: Vec::new().into_iter() });
        }
        let mut pairs = pairs.into_iter();
        let next = || loop {
            let mut least = (pairs.as_slice().first().copied(), None);
            for (index, cursor) in cursors.iter_mut().enumerate() {
                if let Some(pair) = cursor.peek()?.filter(|pair| least.0.is_none_or(|least| pair.0 < least.0)) {
                    least = (Some(pair), Some(index));
                }
            }
            let Some((hash, number)) = least.1.map_or(&mut pairs, |index| &mut cursors[index].buffer).next() else {
                return Ok(None);
            };
            if let Some(number) = revise(number)? {
                return Ok(Some((hash, number)));
            }
        };
        if most > 0 {
            let run = Run::write(budget, (most, budget.share(foldline_model::budget::Share::Filters)), next)?;
            self.0.extend((run.pairs > 0).then_some(run));
        }
        Ok(())
    }
}
