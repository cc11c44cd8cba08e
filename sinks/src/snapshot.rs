//! A table's rows in the order of its key, gathered from the changes that each worker saw.
//!
//! The order makes files the same for any number of workers, and lets readers skip by their statistics.

use std::cmp::Ordering;

use foldline_model::row::Unpack;
use foldline_model::{Datum, Row};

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
}

impl Run {
    /// Without a key, rows are ordered by their first column.
    pub fn new(key: &[usize]) -> Run {
        Run {
            key: if key.is_empty() { vec![0] } else { key.into() },
            pages: Vec::new(),
            entries: Vec::new(),
            buffer: Vec::new(),
        }
    }

    pub fn push(&mut self, row: &Row, mut copies: isize) {
        self.buffer.clear();
        for &column in &self.key {
            // Text can be cut short, as whatever follows it then lies outside the prefix.
            let value = if let Datum::Text(text) = row.get(column) {
                Datum::Text(&text[..text.len().min(16)])
            } else {
                row.get(column)
            };
            value.sort_key(false, false, &mut self.buffer);
        }
        self.buffer.resize(16, 0);
        let prefix = [0, 8].map(|start| self.buffer[start..].first_chunk().map_or(0, |word| u64::from_be_bytes(*word)));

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

    fn row(&self, entry: &Entry) -> &[u8] {
        &self.pages[entry.page as usize][entry.start as usize..][..entry.length as usize]
    }

    #[inline]
    fn compare(&self, left: &Entry, right: &Entry) -> Ordering {
        left.prefix.cmp(&right.prefix).then_with(|| {
            let (left, right) = (self.row(left), self.row(right));
            let by_key =
                self.key.iter().map(|&column| Unpack::new(left).nth(column).cmp(&Unpack::new(right).nth(column)));
            by_key.into_iter().find(|ordering| ordering.is_ne()).unwrap_or_else(|| left.cmp(right))
        })
    }

    /// Done by each worker on its own thread, which leaves only a merge for [`Snapshot::merge`].
    pub fn sort(&mut self) {
        let mut entries = std::mem::take(&mut self.entries);
        entries.sort_unstable_by(|left, right| self.compare(left, right));
        self.entries = entries;
    }
}

/// The rows that a table has, each as often as it has it.
pub struct Snapshot(Run);

impl Snapshot {
    pub fn merge(key: &[usize], runs: impl IntoIterator<Item = Run>) -> Snapshot {
        let (mut all, mut entries) = (Run::new(key), Vec::new());
        for mut run in runs {
            entries
                .extend(run.entries.iter().map(|entry| Entry { page: entry.page + all.pages.len() as u32, ..*entry }));
            all.pages.append(&mut run.pages);
        }
        entries.sort_by(|left, right| all.compare(left, right));
        let mut rows = Vec::with_capacity(entries.len());
        for same in entries.chunk_by(|left, right| left.prefix == right.prefix && all.row(left) == all.row(right)) {
            let copies: i64 = same.iter().map(|entry| i64::from(entry.copies)).sum();
            assert!(copies >= 0, "a row was retracted more often than it was inserted");
            rows.extend(std::iter::repeat_n(same[0], copies as usize));
        }
        Snapshot(Run { entries: rows, ..all })
    }

    pub fn len(&self) -> usize {
        self.0.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.entries.is_empty()
    }

    /// The packed rows in `range`.
    pub fn rows(&self, range: std::ops::Range<usize>) -> impl ExactSizeIterator<Item = &[u8]> {
        self.0.entries[range].iter().map(|entry| self.0.row(entry))
    }

    /// Cuts `range` into parts of at most `rows` rows and about `bytes` bytes. An empty range is one part.
    pub(crate) fn split(
        &self,
        range: std::ops::Range<usize>,
        rows: usize,
        bytes: usize,
    ) -> Vec<std::ops::Range<usize>> {
        let (mut parts, mut start, mut size) = (Vec::new(), range.start, 0);
        for position in range.clone() {
            if position - start == rows || size >= bytes {
                parts.push(start..position);
                (start, size) = (position, 0);
            }
            size += self.0.entries[position].length as usize;
        }
        parts.push(start..range.end);
        parts
    }
}
