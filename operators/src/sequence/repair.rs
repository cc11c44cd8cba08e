//! What an operator's repairs do to one aggregate.

use foldline_model::{Datum, Row};

use super::parking::Parked;
use super::{Context, Sequencer, Slot};
use crate::findings::Reason;
use crate::order::Version;
use crate::solo::Standing;

impl Sequencer {
    fn find(&mut self, aggregate_id: Datum, context: &Context) -> usize {
        let key = Row::pack([aggregate_id]);
        self.slot_of(Sequencer::hash_of(&key), &key, context.aggregate)
    }

    /// `None` if another worker owns the aggregate, or nothing has come for it.
    fn known(&mut self, subject: &Version, context: &Context) -> Option<usize> {
        let slot = self.find(Datum::text(&subject.aggregate_id), context);
        let (Slot { next, rejects, .. }, marks) = (&self.slots[slot], self.marks[slot]);
        (*next != context.aggregate.first_version || rejects.is_some() || marks.parked > 0).then_some(slot)
    }

    pub fn standing(&mut self, aggregate_id: &str, context: &mut Context) -> Standing {
        while !self.close_tick(context) {}
        let (slot, width) = (self.find(Datum::text(aggregate_id), context), context.aggregate.state.initial.len());
        let (Slot { next, rejects, .. }, marks) = (&self.slots[slot], self.marks[slot]);
        Standing {
            next: *next,
            cells: marks.has_row.then(|| self.cells[slot * width..][..width].into()),
            parked: marks.parked,
            has_poison: rejects.as_ref().is_some_and(|rejects| rejects.has_unresolved()),
        }
    }

    /// Stops a reject from holding a gap open. With its `content`, a repeat of it is no longer a duplicate.
    pub fn forget(&mut self, aggregate_id: Datum, id: u64, version: i64, content: Option<u64>, context: &mut Context) {
        let slot = self.find(aggregate_id, context);
        self.touch(slot, context);
        if let Some(rejects) = &mut self.slots[slot].rejects {
            rejects.forget_unresolved(version, id);
            content.map(|content| rejects.known.remove(&(version, content)));
        }
    }

    /// Says whether the aggregate was waiting for that version.
    pub fn skip(&mut self, subject: &Version, reason: &str, context: &mut Context) -> bool {
        let Some(slot) = self.known(subject, context).filter(|&slot| self.slots[slot].next == subject.version) else {
            return false;
        };
        self.touch(slot, context);
        self.resolve_poison(slot, subject.version + 1, &format!("skipped: {reason}"), context);
        self.slots[slot].next += 1;
        self.release(slot, context);
        true
    }

    /// Says whether anything was parked at that version.
    pub fn dismiss_parked(&mut self, subject: &Version, reason: &str, context: &mut Context) -> bool {
        let Some(slot) = self.known(subject, context) else { return false };
        self.recall_parked(slot, subject.version);
        let Some(turn) = self.parking.take_turn(slot, subject.version) else { return false };
        self.touch(slot, context);
        for Parked { head, evidence } in turn {
            self.marks[slot].parked -= 1;
            context.changes.counts.parked -= 1;
            let detail = format!("it was parked behind version {}", self.slots[slot].next);
            let id = self.reject(slot, &head, Reason::Dismissed, &detail, evidence, context);
            context.docket.resolve(id, &format!("dismissed: {reason}"), context.changes);
        }
        true
    }
}
