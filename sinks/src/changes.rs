//! Changes to a table in the order of its key, gathered from what each worker saw.
//!
//! The order makes files the same for any number of workers, and lets readers skip by their statistics.

use std::cmp::Ordering;

use foldline_model::Datum;
use foldline_model::row::Unpack;

/// Rows are copied into pages of about this size, so that collecting them never moves them.
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Entry {
    /// The start of the sort key, which settles most comparisons.
    prefix: [u64; 2],
    page: u32,
    start: u32,
    length: u32,
    copies: i32,
}

/// One worker's changes to one table.
pub struct Run {
    key: Vec<usize>,
    pages: Vec<Vec<u8>>,
    entries: Vec<Entry>,
    buffer: Vec<u8>,
    row_bytes: usize,
}

impl Run {
    /// Without a key, rows are ordered by their first column.
    pub fn new(key: &[usize]) -> Run {
        Run {
            key: if key.is_empty() { vec![0] } else { key.into() },
            pages: Vec::new(),
            entries: Vec::new(),
            buffer: Vec::new(),
            row_bytes: 0,
        }
    }

    pub fn push(&mut self, row: &[u8], copies: isize) {
        self.buffer.clear();
        for &column in &self.key {
            // Text can be cut short, as whatever follows it then lies outside the prefix.
            let value = match Unpack::new(row).nth(column).unwrap_or(Datum::Null) {
                Datum::Text(text) => Datum::Text(&text[..text.len().min(16)]),
                value => value,
            };
            value.sort_key(false, false, &mut self.buffer);
            if self.buffer.len() >= 16 {
                break;
            }
        }
        self.buffer.resize(16, 0);
        let prefix = [0, 8].map(|start| self.buffer[start..].first_chunk().map_or(0, |word| u64::from_be_bytes(*word)));

        self.store(prefix, row, copies);
    }

    /// Adds a change that sorts after all it has, or to the last if that is the same row. It declines one of another
    /// key if it `is_full`, and one of another row if it is so twice over.
    #[inline]
    pub(crate) fn add(&mut self, changes: &Changes, index: usize, is_full: [bool; 2]) -> bool {
        let entry = &changes.0.entries[index];
        let (row, last) = (changes.0.row(entry), self.entries.last().copied());
        match last.filter(|last| last.prefix == entry.prefix && self.row(last) == row) {
            Some(last) => {
                self.entries.pop();
                self.store(last.prefix, row, last.copies as isize + entry.copies as isize);
            }
            None if is_full[0]
                && last.is_some_and(|last| is_full[1] || self.compare_keys(self.row(&last), row).is_ne()) =>
            {
                return false;
            }
            None => self.store(entry.prefix, row, entry.copies as isize),
        }
        true
    }

    #[inline]
    fn store(&mut self, prefix: [u64; 2], row: &[u8], mut copies: isize) {
        self.row_bytes += row.len();
        if self.pages.last().is_none_or(|page| page.len() + row.len() > page.capacity()) {
            self.pages.push(Vec::with_capacity(row.len().max(PAGE_BYTES.min(4096 << self.pages.len().min(8)))));
        }
        let page = self.pages.len() - 1;
        let entry = Entry {
            prefix,
            page: page as u32,
            start: self.pages[page].len() as u32,
            length: row.len() as u32,
            copies: 0,
        };
        self.pages[page].extend_from_slice(row);
        while copies != 0 {
            let part = copies.clamp(i32::MIN as isize, i32::MAX as isize);
            self.entries.push(Entry { copies: part as i32, ..entry });
            copies -= part;
        }
    }

    /// How many changes it holds.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// About how much memory it takes while it is sorted.
    pub fn bytes(&self) -> usize {
        self.row_bytes + self.entries.len() * size_of::<Entry>() * 3 / 2
    }

    fn row(&self, entry: &Entry) -> &[u8] {
        &self.pages[entry.page as usize][entry.start as usize..][..entry.length as usize]
    }

    #[inline]
    fn compare(&self, left: &Entry, right: &Entry) -> Ordering {
        left.prefix.cmp(&right.prefix).then_with(|| self.compare_rows(self.row(left), self.row(right)))
    }

    fn compare_rows(&self, left: &[u8], right: &[u8]) -> Ordering {
        self.compare_keys(left, right).then_with(|| left.cmp(right))
    }

    fn compare_keys(&self, left: &[u8], right: &[u8]) -> Ordering {
        let by_key = self.key.iter().map(|&column| Unpack::new(left).nth(column).cmp(&Unpack::new(right).nth(column)));
        by_key.into_iter().find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }

    pub fn sort(&mut self) {
        let mut entries = std::mem::take(&mut self.entries);
        entries.sort_unstable_by(|left, right| self.compare(left, right));
        self.entries = entries;
    }
}

/// Rows that have come or gone, in memory and in order.
pub struct Changes(Run);

impl Changes {
    pub fn merge(key: &[usize], runs: impl IntoIterator<Item = Run>) -> Changes {
        let (mut all, mut entries) = (Run::new(key), Vec::new());
        for mut run in runs {
            entries
                .extend(run.entries.iter().map(|entry| Entry { page: entry.page + all.pages.len() as u32, ..*entry }));
            all.pages.append(&mut run.pages);
        }
        entries.sort_by(|left, right| all.compare(left, right));
        entries.dedup_by(|later, kept| {
            let is_same = later.prefix == kept.prefix && all.row(later) == all.row(kept);
            is_same && kept.copies.checked_add(later.copies).map(|sum| kept.copies = sum).is_some()
        });
        entries.retain(|entry| entry.copies != 0);
        Changes(Run { entries, ..all })
    }

    pub fn of<'a>(key: &[usize], rows: impl IntoIterator<Item = (&'a [u8], isize)>) -> Changes {
        let mut run = Run::new(key);
        rows.into_iter().for_each(|(row, copies)| run.push(row, copies));
        Changes::merge(key, [run])
    }

    /// `run` is in order, and no row is in it twice.
    pub(crate) fn sorted(run: Run) -> Changes {
        Changes(run)
    }

    /// Compares one of its changes with one of another's.
    #[inline]
    pub(crate) fn compare(&self, index: usize, other: &Changes, other_index: usize) -> Ordering {
        let (own, others) = (&self.0.entries[index], &other.0.entries[other_index]);
        own.prefix.cmp(&others.prefix).then_with(|| self.0.compare_rows(self.0.row(own), other.0.row(others)))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.pages.iter().map(Vec::len).sum::<usize>() + self.len() * size_of::<Entry>()
    }

    pub fn len(&self) -> usize {
        self.0.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.entries.is_empty()
    }

    /// Each packed row, and how many copies of it came or went.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], isize)> {
        self.range(0..self.len())
    }

    pub(crate) fn range(&self, range: std::ops::Range<usize>) -> impl ExactSizeIterator<Item = (&[u8], isize)> {
        self.0.entries[range].iter().map(|entry| (self.0.row(entry), entry.copies as isize))
    }

    /// How many of the changes sort before `row`.
    pub(crate) fn count_before(&self, row: &[u8]) -> usize {
        self.0.entries.partition_point(|entry| self.0.compare_rows(self.0.row(entry), row).is_lt())
    }

    /// The rows that came and those that went, each as often as it did.
    pub(crate) fn sides(&self) -> [Vec<&[u8]>; 2] {
        let mut sides = [Vec::with_capacity(self.len()), Vec::new()];
        for (row, copies) in self.iter() {
            sides[usize::from(copies < 0)].extend(std::iter::repeat_n(row, copies.unsigned_abs()));
        }
        sides
    }
}
