//! Moves aggregates out of memory, and brings each back when a delivery or a repair asks for it.
//!
//! All of a worker's aggregates leave together, once their rows are out and a checkpoint has what it needs of them.
//! Long inboxes and parked events stay on disk when their aggregate comes back, and are asked for one at a time.

use std::io;

use foldline_model::evidence::{Evidence, Layouts};
use foldline_model::row::Unpack;
use foldline_model::{Cell, Datum, Row};
use xxhash_rust::xxh3::xxh3_64;

use super::parking::Parked;
use super::persist::{ids_in, push_id};
use super::{LOOK_AHEAD, Marks, Sequencer, Slot};
use crate::cold::{Cold, Runs};
use crate::index::Index;

/// How many aggregates stand for all in the estimate of what their values hold on the heap.
const SAMPLES: usize = 16;

#[derive(Default)]
pub(super) struct Spilled {
    aggregates: Cold,
    /// By aggregate and version.
    parked: Cold,
    layouts: Layouts,
}

fn number(value: Option<Datum>) -> i64 {
    if let Some(Datum::Int(number)) = value { number } else { 0 }
}

fn place_key(key: &[u8], version: i64) -> Row {
    Row::concat(key, &Row::pack([Datum::Int(version)]))
}

impl Sequencer {
    /// About how much memory its aggregates take, and would take more while they leave.
    pub fn bytes(&self, width: usize) -> usize {
        let (count, step) = (self.slots.len(), self.slots.len() / SAMPLES + 1);
        let heap = |slot: usize| {
            let cells = self.cells[slot * width..][..width].iter();
            self.slots[slot].key.heap_bytes() + cells.map(Cell::heap_bytes).sum::<usize>()
        };
        let each = size_of::<Slot>() + size_of::<Marks>() + width * size_of::<Cell>() + 32;
        count * each
            + (0..count).step_by(step).map(heap).sum::<usize>() * step
            + self.by_key.bytes()
            + self.inbox.bytes()
            + self.parking.bytes * (1 + usize::from(self.saves))
    }

    pub fn runs(&mut self) -> [&mut Runs; 3] {
        [&mut self.spilled.aggregates.places, &mut self.spilled.parked.places, &mut self.inbox.spilled]
    }

    /// No aggregate may be touched or unsaved.
    pub fn spill(&mut self, width: usize) -> io::Result<()> {
        let (mut record, mut ids) = (Vec::new(), Vec::new());
        for (index, Slot { key, next, rejects }) in self.slots.iter().enumerate() {
            self.inbox.prefetch_blocks(index + LOOK_AHEAD, index + LOOK_AHEAD / 2);
            let (Marks { parked, passed, has_row, .. }, hash) = (self.marks[index], Sequencer::hash_of(key));
            let rejects = rejects.as_ref().map(|rejects| bincode::serialize(rejects).expect("its lengths are known"));
            ids.clear();
            let is_chained = self.inbox.leave(index, hash, |id| push_id(&mut ids, id));
            record.clear();
            record.extend_from_slice(key);
            [*next, (i64::from(parked) << 1 | i64::from(has_row)), passed.into()]
                .into_iter()
                .for_each(|number| Datum::Int(number).pack(&mut record));
            rejects.as_deref().map_or(Datum::Null, Datum::Text).pack(&mut record);
            (if is_chained { Datum::Text(&ids) } else { Datum::Null }).pack(&mut record);
            self.cells[index * width..][..width].iter().for_each(|cell| cell.get().pack(&mut record));
            self.spilled.aggregates.put(&self.budget, hash, &record)?;
        }
        for (slot, version, events) in self.parking.places() {
            let key = place_key(&self.slots[slot].key, version);
            record.clear();
            record.extend_from_slice(&key);
            for Parked { head, evidence } in events {
                self.spilled.layouts.entry(evidence.layout().stored().0).or_insert_with(|| evidence.layout().clone());
                let head = bincode::serialize(head).expect("its length is known");
                [&head[..], evidence.attached(), &evidence.stored()]
                    .into_iter()
                    .for_each(|part| Datum::Text(part).pack(&mut record));
            }
            self.spilled.parked.put(&self.budget, xxh3_64(&key), &record)?;
        }
        self.inbox.spill_table(&self.budget)?;
        self.spilled.aggregates.settle(&self.budget)?;
        self.spilled.parked.settle(&self.budget)
    }

    /// Empties its memory. The room stays for those that come next, unless it is needed elsewhere.
    pub fn clear(&mut self) {
        let keeps_room = !self.budget.is_tight() && self.parking.bytes < size_of_val(&self.slots[..]);
        self.slots.clear();
        self.marks.clear();
        self.cells.clear();
        self.touched.clear();
        self.children.take_before(usize::MAX);
        self.by_key.clear();
        self.inbox.clear(keeps_room);
        self.parking.clear();
        if !keeps_room {
            (self.slots, self.marks, self.cells, self.by_key) = (Vec::new(), Vec::new(), Vec::new(), Index::default());
        }
    }

    /// Gives the slot that has just been made what the disk has of its aggregate.
    #[inline]
    pub(super) fn recall(&mut self, slot: usize, hash: u64, width: usize) {
        if self.spilled.aggregates.places.is_empty() {
            return;
        }
        let taken = self.spilled.aggregates.take(hash, &self.slots[slot].key);
        let Some(record) = self.budget.check(taken).flatten() else { return };
        let mut values = Unpack::new(&record[self.slots[slot].key.len()..]);
        let [next, parked, passed] = std::array::from_fn(|_| number(values.next()));
        let [rejects, ids] = std::array::from_fn(|_| values.next().and_then(Datum::as_bytes));
        self.slots[slot].next = next;
        self.slots[slot].rejects = rejects.and_then(|rejects| self.budget.check(bincode::deserialize(rejects)));
        let marks = &mut self.marks[slot];
        (marks.parked, marks.has_row, marks.passed) = ((parked >> 1) as u32, parked & 1 == 1, passed as u32);
        match ids {
            Some(ids) => self.inbox.restore(slot, ids_in(ids)),
            None => self.inbox.note_spilled(slot, hash),
        }
        self.cells[slot * width..][..width].iter_mut().zip(values).for_each(|(cell, value)| *cell = Cell::new(value));
    }

    /// Brings back the events that are parked on disk at that version.
    #[inline]
    pub(super) fn recall_parked(&mut self, slot: usize, version: i64) {
        if self.spilled.parked.places.is_empty() || self.marks[slot].parked == 0 {
            return;
        }
        let key = place_key(&self.slots[slot].key, version);
        let Some(record) = self.budget.check(self.spilled.parked.take(xxh3_64(&key), &key)).flatten() else { return };
        let parts: Vec<_> = Unpack::new(&record[key.len()..]).filter_map(Datum::as_bytes).collect();
        for [head, body, stored] in parts.as_chunks().0 {
            let parked = bincode::deserialize(head).ok().zip(Evidence::load(stored, &self.spilled.layouts));
            if let Some((head, evidence)) =
                self.budget.check(parked.ok_or("a parked event that was spilled cannot be read"))
            {
                self.parking.put_back(slot, Parked { head, evidence: evidence.attaching(body) });
            }
        }
    }
}
