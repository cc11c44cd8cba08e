//! Records that have left memory: appended to one file, and found again by the hashes of their keys.
//!
//! Invariant: a key has at most one record, since a record is taken out before its key can be put again.

mod filter;
mod runs;

use std::io;
use std::sync::Arc;

use foldline_model::budget::{Budget, Scratch, Share};
use hashbrown::HashSet;

pub(crate) use self::runs::Runs;

const BUFFER_BYTES: usize = 1 << 20;
/// A record's place is its offset, and in this many further bits its length, unless that is larger.
const LENGTH_BITS: u32 = 16;
const LONG: u64 = (1 << LENGTH_BITS) - 1;
/// What the file may hold of records that have been taken, beyond the size of those that have not.
const SLACK_SHARES: u64 = 2;

#[derive(Default)]
struct Records {
    file: Option<Arc<dyn Scratch>>,
    buffer: Vec<u8>,
}

impl Records {
    /// Gives the record's place.
    fn write(&mut self, budget: &Budget, record: &[u8]) -> io::Result<u64> {
        let offset = self.file.as_ref().map_or(0, |file| file.size()) + self.buffer.len() as u64;
        if record.len() as u64 >= LONG {
            self.buffer.extend_from_slice(&(record.len() as u64).to_le_bytes());
        }
        self.buffer.extend_from_slice(record);
        if self.buffer.len() >= BUFFER_BYTES {
            self.flush(budget)?;
        }
        Ok(offset << LENGTH_BITS | LONG.min(record.len() as u64))
    }

    fn flush(&mut self, budget: &Budget) -> io::Result<()> {
        if !self.buffer.is_empty() {
            let file = self.file.take().map_or_else(|| budget.file(), Ok)?;
            self.file.insert(file).append(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    fn read(&self, place: u64) -> io::Result<Vec<u8>> {
        let (file, offset) = (self.file.as_ref().ok_or(io::ErrorKind::UnexpectedEof)?, place >> LENGTH_BITS);
        if place & LONG < LONG {
            return file.read(offset, (place & LONG) as usize);
        }
        let length = file.read(offset, 8)?.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
        file.read(offset + 8, length as usize)
    }
}

#[derive(Default)]
pub(crate) struct Cold {
    records: Records,
    /// The hashes and places of the records since the last [`Cold::settle`], and of those before.
    unsettled: Vec<(u64, u64)>,
    pub places: Runs,
    /// The places of records that have been taken, for as long as a run has them, and the bytes of all that have.
    taken: HashSet<u64>,
    taken_bytes: u64,
}

impl Cold {
    /// The record starts with its key. It cannot be found before [`Cold::settle`].
    pub fn put(&mut self, budget: &Budget, hash: u64, record: &[u8]) -> io::Result<()> {
        self.records.write(budget, record).map(|place| self.unsettled.push((hash, place)))
    }

    pub fn settle(&mut self, budget: &Budget) -> io::Result<()> {
        self.records.flush(budget)?;
        let size = self.records.file.as_ref().map_or(0, |file| file.size());
        let slack = SLACK_SHARES * budget.share(Share::Fold) as u64;
        let mut rewritten = (2 * self.taken_bytes > size + slack).then(Records::default);
        let merges_all = rewritten.is_some() || self.taken.len() * 64 > budget.share(Share::Filters);
        self.places.add(budget, std::mem::take(&mut self.unsettled), merges_all, |place| match &mut rewritten {
            _ if !self.taken.is_empty() && self.taken.remove(&place) => Ok(None),
            Some(rewritten) => rewritten.write(budget, &self.records.read(place)?).map(Some),
            None => Ok(Some(place)),
        })?;
        if let Some(rewritten) = rewritten {
            (self.records, self.taken_bytes) = (rewritten, 0);
        }
        self.records.flush(budget).map(|()| self.records.buffer = Vec::new())
    }

    /// Takes out the record of a key, which no other key starts with.
    #[inline]
    pub fn take(&mut self, hash: u64, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let own = |place: u64| match self.taken.contains(&place) {
            true => Ok(None),
            false => self.records.read(place).map(|record| record.starts_with(key).then_some((place, record))),
        };
        let Some((place, record)) = self.places.find(hash, own)? else { return Ok(None) };
        self.taken.insert(place);
        self.taken_bytes += record.len() as u64;
        Ok(Some(record))
    }
}
