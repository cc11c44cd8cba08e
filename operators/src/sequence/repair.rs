//! What an operator's repairs do to one aggregate.

use foldline_model::{Datum, Row};

use super::parking::Parked;
use super::{Context, Sequencer};
use crate::findings::Reason;
use crate::index::Entry;
use crate::order::Version;

impl Sequencer {
    fn find(&self, aggregate_id: &str) -> Option<usize> {
        let key = Row::pack([Datum::text(aggregate_id)]);
        self.by_key.find(Sequencer::hash_of(&key), |entry| self.slots[entry.slot()].has_key(&key)).map(Entry::slot)
    }

    /// Stops a reject from holding a gap open. With its `content`, a repeat of it is no longer a duplicate.
    pub fn forget(&mut self, slot: usize, id: u64, version: i64, content: Option<u64>, context: &mut Context) {
        self.touch(slot, context);
        if let Some(rejects) = &mut self.slots[slot].rejects {
            rejects.forget_unresolved(version, id);
            content.map(|content| rejects.known.remove(&(version, content)));
        }
    }

    /// Says whether the aggregate was waiting for that version.
    pub fn skip(&mut self, subject: &Version, reason: &str, context: &mut Context) -> bool {
        let Some(slot) = self.find(&subject.aggregate_id).filter(|&slot| self.slots[slot].next == subject.version)
        else {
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
        let Some(slot) = self.find(&subject.aggregate_id) else { return false };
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
