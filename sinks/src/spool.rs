//! Changes to a table that may be too many for memory: sorted in parts, kept on disk, and merged as they are read.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;
use std::sync::Arc;

use foldline_model::budget::{Budget, Scratch, Share};

use crate::{Changes, Run};

/// A merge holds one block of each part.
const BLOCK_BYTES: usize = 64 << 10;
/// A piece makes four whole files of a Parquet sink.
const PIECE_ROWS: usize = 4 << 17;

/// Sorted changes on disk: the offset and length of each block.
struct Segment {
    file: Arc<dyn Scratch>,
    blocks: Vec<(u64, usize)>,
}

pub struct Spool {
    key: Vec<usize>,
    /// Never empty. Rows go to the last.
    runs: Vec<Run>,
    segments: Vec<Arc<Segment>>,
}

impl Spool {
    pub fn new(key: &[usize]) -> Spool {
        Spool { key: key.into(), runs: vec![Run::new(key)], segments: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, row: &[u8], copies: isize) {
        let last = self.runs.len() - 1;
        self.runs[last].push(row, copies);
    }

    /// Of memory.
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(Run::bytes).sum()
    }

    pub fn append(&mut self, mut other: Spool) {
        self.runs.extend(other.runs.into_iter().filter(|run| run.size() > 0));
        self.segments.append(&mut other.segments);
    }

    /// Done by each worker on its own thread, which leaves only a merge for [`Spool::finish`].
    pub fn sort(&mut self) {
        self.runs.iter_mut().for_each(Run::sort);
    }

    /// Frees memory: by adding the changes up if most of them cancel, and otherwise by moving them to disk.
    pub fn relieve(&mut self, budget: &Budget) -> io::Result<()> {
        let before: usize = self.runs.iter().map(Run::size).sum();
        self.runs.last_mut().into_iter().for_each(Run::sort);
        let changes = Changes::merge(&self.key, std::mem::replace(&mut self.runs, vec![Run::new(&self.key)]));
        if changes.len() * 4 <= before {
            changes.iter().for_each(|(row, copies)| self.push(row, copies));
            return Ok(());
        }
        let (mut segment, mut block) = (Segment { file: budget.shared_file()?, blocks: Vec::new() }, Vec::new());
        for (index, (row, copies)) in changes.iter().enumerate() {
            block.extend_from_slice([row.len() as u32, copies as u32].map(u32::to_le_bytes).as_flattened());
            block.extend_from_slice(row);
            if block.len() >= BLOCK_BYTES || index + 1 == changes.len() {
                segment.blocks.push((segment.file.append(&block)?, block.len()));
                block.clear();
            }
        }
        self.segments.push(segment.into());
        Ok(())
    }

    /// Relieves the largest of them until all together have at most `bytes`.
    pub fn keep_within<'a>(
        spools: impl IntoIterator<Item = &'a mut Spool>,
        bytes: usize,
        budget: &Budget,
    ) -> io::Result<()> {
        let mut spools: Vec<_> = spools.into_iter().map(|spool| (spool.bytes(), spool)).collect();
        let mut total: usize = spools.iter().map(|spool| spool.0).sum();
        spools.sort_unstable_by_key(|spool| spool.0);
        while let Some((size, spool)) = spools.pop_if(|_| total > bytes) {
            spool.relieve(budget)?;
            total -= size;
        }
        Ok(())
    }

    pub fn finish(self) -> Delta {
        Delta { held: vec![Changes::merge(&self.key, self.runs).into()], key: self.key, segments: self.segments }
    }
}

/// The rows that have come to a table or gone from it. A whole table is the changes to an empty one.
#[derive(Clone)]
pub struct Delta {
    key: Vec<usize>,
    held: Vec<Arc<Changes>>,
    segments: Vec<Arc<Segment>>,
}

/// A place in one sorted part.
struct Cursor {
    block: Arc<Changes>,
    at: usize,
    /// With the number of the next block.
    rest: Option<(Arc<Segment>, usize)>,
}

impl Cursor {
    /// Says whether there is a change at its place.
    fn settle(&mut self, key: &[usize]) -> io::Result<bool> {
        if let Some((segment, next)) = self.rest.as_mut().filter(|_| self.at == self.block.len())
            && let Some(&(offset, length)) = segment.blocks.get(*next)
        {
            let (bytes, mut run) = (segment.file.read(offset, length)?, Run::new(key));
            let mut rest = &bytes[..];
            while let Some((&[a, b, c, d, ref copies @ ..], after)) = rest.split_first_chunk::<8>() {
                let row;
                (row, rest) = after.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
                run.push(row, i32::from_le_bytes(*copies) as isize);
            }
            (self.block, self.at, *next) = (Changes::sorted(run).into(), 0, *next + 1);
        }
        Ok(self.at < self.block.len())
    }
}

/// The first change is the greatest.
impl Ord for Cursor {
    #[inline]
    fn cmp(&self, other: &Cursor) -> Ordering {
        other.block.compare(other.at, &self.block, self.at)
    }
}

impl PartialOrd for Cursor {
    fn partial_cmp(&self, other: &Cursor) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Cursor) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Cursor {}

impl Delta {
    pub fn of(key: &[usize], changes: Changes) -> Delta {
        Delta { key: key.into(), held: vec![changes.into()], segments: Vec::new() }
    }

    /// These changes and the others together.
    pub fn and(mut self, other: &Delta) -> Delta {
        self.held.extend(other.held.iter().cloned());
        self.held.retain(|held| !held.is_empty());
        self.segments.extend(other.segments.iter().cloned());
        self
    }

    /// If it is not, its changes may still all cancel.
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.held.iter().all(|held| held.is_empty())
    }

    /// In memory and on disk.
    pub(crate) fn bytes(&self) -> usize {
        let spilled = self.segments.iter().flat_map(|segment| &segment.blocks).map(|block| block.1);
        self.held.iter().map(|held| held.bytes()).chain(spilled).sum()
    }

    /// All changes, if they are in memory and in one part.
    pub fn held(&self) -> Option<&Arc<Changes>> {
        self.held.first().filter(|_| self.held.len() == 1 && self.segments.is_empty())
    }

    /// All changes, in memory.
    pub fn whole(&self) -> io::Result<Arc<Changes>> {
        self.cut(usize::MAX, usize::MAX).next().unwrap_or_else(|| Ok(Changes::merge(&self.key, []).into()))
    }

    /// The changes in order and added up, in pieces that fit the budget. No piece is empty. Those of one key stay
    /// together, unless they alone would fill a piece.
    pub fn pieces(&self, budget: &Budget) -> impl Iterator<Item = io::Result<Arc<Changes>>> + use<> {
        self.cut(PIECE_ROWS, budget.share(Share::Rows))
    }

    fn cut(&self, most_rows: usize, most_bytes: usize) -> impl Iterator<Item = io::Result<Arc<Changes>>> + use<> {
        let (mut only, key) = (self.held().cloned(), self.key.clone());
        let held = self.held.iter().map(|held| Cursor { block: held.clone(), at: 0, rest: None });
        let empty = Arc::new(Changes::merge(&key, []));
        let spilled = self.segments.iter().map(|segment| Cursor {
            block: empty.clone(),
            at: 0,
            rest: Some((segment.clone(), 0)),
        });
        let (mut unread, mut cursors): (Vec<_>, _) =
            (held.chain(spilled).filter(|_| only.is_none()).collect(), BinaryHeap::new());
        let mut merge = move || {
            for mut cursor in unread.drain(..) {
                if cursor.settle(&key)? {
                    cursors.push(cursor);
                }
            }
            let mut run = Run::new(&key);
            while let Some(mut first) = cursors.peek_mut() {
                let is_over = |times: usize| run.size() / times >= most_rows || run.bytes() / times >= most_bytes;
                if !run.add(&first.block, first.at, [is_over(1), is_over(2)]) {
                    break;
                }
                first.at += 1;
                if !first.settle(&key)? {
                    PeekMut::pop(first);
                }
            }
            Ok((run.size() > 0).then(|| Arc::new(Changes::sorted(run))))
        };
        std::iter::from_fn(move || only.take().filter(|only| !only.is_empty()).map(Ok).or_else(|| merge().transpose()))
    }
}
