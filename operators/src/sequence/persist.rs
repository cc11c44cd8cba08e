//! Writes the aggregates that have changed as entries of a checkpoint, and reads them back.
//!
//! A parked event is saved as the record that it came in, and is delivered again on a restart. So
//! a checkpoint holds nothing that depends on how rules are compiled.

use std::collections::BTreeMap;

use foldline_model::evidence::{Evidence, Layouts};
use foldline_model::row::Unpack;
use foldline_model::{Cell, Datum, Row};
use foldline_plan::aggregate::Aggregate;
use foldline_plan::fingerprint::Used;
use xxhash_rust::xxh3::xxh3_64;

use super::docket::{Case, Docket, Judge, SavedReject};
use super::rejects::Rejects;
use super::{Context, LOOK_AHEAD, Sequencer, Slot};
use crate::findings;
use crate::index::prefetch;
use crate::order::Again;
use crate::saved::{self, Entry, Kind, Part};

/// An applied id's hash and its check.
const ID_BYTES: usize = 12;

pub(super) fn ids_in(log: &[u8]) -> impl Iterator<Item = (u64, u32)> {
    log.as_chunks::<ID_BYTES>()
        .0
        .iter()
        .map(|&[hash @ .., a, b, c, d]| (u64::from_le_bytes(hash), u32::from_le_bytes([a, b, c, d])))
}

pub(super) fn push_id(log: &mut Vec<u8>, (id_hash, check): (u64, u32)) {
    log.extend_from_slice(&(u128::from(id_hash) | u128::from(check) << 64).to_le_bytes()[..ID_BYTES]);
}

/// The events of an entry of parked ones.
pub fn parked(entry: Entry, aggregate: usize, layouts: &Layouts) -> Option<Vec<Again>> {
    let Some(Datum::Int(version)) = Unpack::new(entry.key).nth(1) else { return None };
    let again = |(stored, rank): (Datum, u64)| {
        Some(Again {
            aggregate: Some(aggregate),
            version: Some(version),
            rank,
            evidence: Evidence::load(stored.as_bytes()?, layouts)?,
        })
    };
    Unpack::new(entry.value).zip(0..).map(again).collect()
}

impl Sequencer {
    /// Hands over the aggregates that have changed since it was last called, in parts.
    pub fn save(&mut self, width: usize, docket: &mut Docket, take: &mut dyn FnMut(Part)) {
        for (slot, version, parked) in self.parking.take_unsaved() {
            let stored: Vec<_> = parked.map(|parked| docket.store(&parked.evidence)).collect();
            let key = Row::concat(&self.slots[slot].key, &Row::pack([Datum::Int(version)]));
            docket.note(Entry::new(
                Kind::Parked,
                self.root,
                &key,
                &Row::pack(stored.iter().map(|bytes| Datum::Text(bytes))),
            ));
        }

        let (mut unsaved, tabled) = (std::mem::take(&mut self.unsaved), self.inbox.take_unsaved_of_table());
        let group = |slot: &u32| self.marks[*slot as usize].group;
        let (Some(first), Some(last)) = (unsaved.iter().map(group).min(), unsaved.iter().map(group).max()) else {
            return;
        };
        let bytes = unsaved.len() * (64 + 8 * width) + self.inbox.take_unsaved_count() * ID_BYTES;
        let ranges: Vec<_> = saved::ranges(first..last + 1, bytes).collect();
        // In the order of their slots, aggregates are read from memory in one sweep for each part.
        unsaved.sort_unstable();
        let mut shares = vec![Vec::new(); ranges.len()];
        unsaved.iter().for_each(|slot| shares[usize::from(group(slot) - first) / ranges[0].len()].push(*slot));

        let (mut value, mut log) = (Vec::new(), Vec::new());
        for (slots, groups) in shares.iter().zip(ranges) {
            let mut part = Vec::with_capacity(bytes / unsaved.len() * slots.len() * 9 / 8);
            for (position, slot) in slots.iter().map(|slot| *slot as usize).enumerate() {
                if let Some(&later) = slots.get(position + LOOK_AHEAD) {
                    self.prefetch_slot(later as usize, width);
                }
                if let Some(&soon) = slots.get(position + LOOK_AHEAD * 2 / 3) {
                    self.inbox.prefetch_unsaved(soon as usize, 0);
                }
                if let Some(&soon) = slots.get(position + LOOK_AHEAD / 3) {
                    self.inbox.prefetch_unsaved(soon as usize, 1);
                }
                let (Slot { key, next, rejects }, marks) = (&self.slots[slot], &mut self.marks[slot]);
                marks.is_unsaved = false;
                value.clear();
                Datum::Int(*next).pack(&mut value);
                rejects.as_ref().map_or(Datum::Null, |rejects| Datum::Int(rejects.numbered)).pack(&mut value);
                Datum::Bool(marks.has_row).pack(&mut value);
                self.cells[slot * width..][..width].iter().for_each(|cell| cell.get().pack(&mut value));
                log.clear();
                self.inbox.take_unsaved(slot, &tabled, |id| push_id(&mut log, id));
                Entry { kind: Kind::Aggregate, group: marks.group, root: self.root, key, value: &value, log: &log }
                    .write(&mut part);
            }
            if !part.is_empty() {
                take(Part { groups, bytes: part });
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetch_slot(&self, slot: usize, width: usize) {
        let state = self.cells.as_ptr().wrapping_add(slot * width);
        prefetch(self.slots.as_ptr().wrapping_add(slot));
        prefetch(self.marks.as_ptr().wrapping_add(slot));
        prefetch(state);
        prefetch(state.wrapping_add(width.saturating_sub(1)));
        self.inbox.prefetch_chain(slot);
    }

    /// `key` is an aggregate id, packed.
    pub(super) fn hash_of(key: &[u8]) -> u64 {
        xxh3_64(Unpack::new(key).next().and_then(Datum::as_bytes).unwrap_or_default())
    }

    pub fn prefetch_key(&self, key: &[u8]) {
        self.by_key.prefetch(Sequencer::hash_of(key));
    }

    fn restored_slot(&mut self, key: &[u8], context: &mut Context) -> usize {
        let slot = self.slot_of(Sequencer::hash_of(key), key, context.aggregate);
        self.retract(slot, context);
        slot
    }

    /// Entries come oldest first.
    pub fn restore(&mut self, entry: Entry, context: &mut Context) {
        let (slot, width) = (self.restored_slot(entry.key, context), context.aggregate.state.initial.len());
        let mut values = Unpack::new(entry.value);
        if let Some(Datum::Int(next)) = values.next() {
            self.slots[slot].next = next;
        }
        if let Some(Datum::Int(numbered)) = values.next() {
            self.slots[slot].rejects = Some(Rejects::new(numbered));
        }
        self.marks[slot].has_row = values.next().is_some_and(|value| value.is_true());
        self.cells[slot * width..][..width].iter_mut().zip(values).for_each(|(cell, value)| *cell = Cell::new(value));
        self.inbox.restore(slot, ids_in(entry.log));
    }

    /// Rejects come after all aggregates.
    pub fn restore_reject(&mut self, id: u64, reject: &SavedReject, context: &mut Context) -> Judge {
        let slot = self.restored_slot(&Row::pack([findings::aggregate_id(&reject.row)]), context);
        let (version, content) = ((reject.identity >> 64) as i64, reject.identity as u64);
        let rejects = self.slots[slot].rejects.get_or_insert_with(|| Rejects::new(version));
        rejects.known.insert((version, content));
        if findings::is_poison(&reject.row) && !findings::is_resolved(&reject.row) {
            rejects.note_unresolved(version, id);
        }
        Judge::Aggregate { index: self.index, version, content }
    }

    /// The rules that this worker's applied events have gone through, by the type of event.
    pub fn usage(&self, aggregate: &Aggregate) -> BTreeMap<String, Used> {
        let used = aggregate.events.iter().zip(&self.schemas).filter(|(_, schemas)| schemas.0 <= schemas.1);
        used.map(|(event, schemas)| {
            let types = self.other_types.iter().filter(|_| event.name.is_none());
            let types = types.map(|name| String::from_utf8_lossy(name).into()).collect();
            (event.name.clone().unwrap_or("*".into()), Used { schemas: (schemas.0.into(), schemas.1.into()), types })
        })
        .collect()
    }
}

impl Docket {
    pub fn restore(&mut self, entry: Entry, id: u64, reject: SavedReject, judge: Judge) {
        if let Judge::Nobody { identity } = judge {
            self.strays.insert(identity);
        }
        if let Some(evidence) = Evidence::load(reject.evidence, &self.layouts) {
            self.hold(id, Case { judge, home: (entry.group, entry.root), row: reject.row, evidence, rank: 0 });
        }
    }
}
