//! Entries of a checkpoint that may be too many for memory, merged a range of key groups at a time.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use foldline_model::budget::{Budget, Scratch, Share};

use crate::saved::{self, KEY_GROUPS, Part};

/// Entries in the order of their groups, each group's in the order in which they came.
struct Heap {
    /// Where each group starts, and where the last ends.
    starts: Vec<usize>,
    /// Empty once they are in a file, at that offset.
    bytes: Vec<u8>,
    spilled: Option<(Arc<dyn Scratch>, u64)>,
}

impl Heap {
    fn of(entries: &[u8]) -> Heap {
        let mut starts = vec![0; usize::from(KEY_GROUPS) + 1];
        saved::spans(entries).for_each(|(entry, span)| starts[usize::from(entry.group) + 1] += span.len());
        (1..starts.len()).for_each(|group| starts[group] += starts[group - 1]);
        let (mut bytes, mut ends) = (vec![0; entries.len()], starts.clone());
        for (entry, span) in saved::spans(entries) {
            let end = &mut ends[usize::from(entry.group)];
            bytes[*end..][..span.len()].copy_from_slice(span);
            *end += span.len();
        }
        Heap { starts, bytes, spilled: None }
    }

    fn read(&self, groups: &Range<u16>) -> io::Result<Vec<u8>> {
        let span = self.starts[usize::from(groups.start)]..self.starts[usize::from(groups.end)];
        match &self.spilled {
            Some((file, offset)) => file.read(offset + span.start as u64, span.len()),
            None => Ok(self.bytes[span].into()),
        }
    }
}

#[derive(Default)]
pub struct Pile {
    heaps: Vec<Heap>,
    loose: Vec<u8>,
}

impl Pile {
    pub fn is_empty(&self) -> bool {
        self.heaps.is_empty() && self.loose.is_empty()
    }

    /// Takes entries that are later than those it has.
    pub fn push(&mut self, entries: &[u8], budget: &Budget) -> io::Result<()> {
        self.loose.extend_from_slice(entries);
        if self.loose.len() > budget.share(Share::Entries) {
            let (heap, file) = (Heap::of(&std::mem::take(&mut self.loose)), budget.shared_file()?);
            let offset = file.append(&heap.bytes)?;
            self.heaps.push(Heap { bytes: Vec::new(), spilled: Some((file, offset)), ..heap });
        }
        Ok(())
    }

    /// Takes entries whose order beside its own does not matter.
    pub fn absorb(&mut self, mut other: Pile, budget: &Budget) -> io::Result<()> {
        self.heaps.append(&mut other.heaps);
        self.push(&other.loose, budget)
    }

    /// One entry for each key. A deletion is passed on unless nothing is older than the pile.
    pub fn into_parts(self, is_oldest: bool) -> impl Iterator<Item = io::Result<Part>> {
        let Pile { mut heaps, loose } = self;
        heaps.extend((!loose.is_empty()).then(|| Heap::of(&loose)));
        let ranges = saved::ranges(0..KEY_GROUPS, heaps.iter().filter_map(|heap| heap.starts.last()).sum());
        let merge = move |groups: Range<u16>| {
            let inputs = heaps.iter().map(|heap| heap.read(&groups)).collect::<io::Result<Vec<_>>>()?;
            Ok(saved::merge(inputs.iter().map(Vec::as_slice), groups, is_oldest))
        };
        ranges.map(merge).filter(|part: &io::Result<Part>| part.as_ref().map_or(true, |part| !part.bytes.is_empty()))
    }
}
