//! One worker's rejects: their rows, the evidence of those that are unresolved, and their entries for checkpoints.

use foldline_model::evidence::{Evidence, Layouts};
use foldline_model::row::Unpack;
use foldline_model::{Datum, Row};
use hashbrown::{HashMap, HashSet};

use super::Changes;
use crate::findings;
use crate::saved::{Entry, Kind};

/// What rejected a delivery, and how it knows a repeat.
#[derive(Clone, Copy)]
pub(crate) enum Judge {
    /// The delivery reached no aggregate.
    Nobody {
        identity: u128,
    },
    Aggregate {
        index: usize,
        version: i64,
        content: u64,
    },
}

pub(crate) struct Case {
    pub judge: Judge,
    /// The key group and root of its entry.
    pub home: (u16, u32),
    pub row: Row,
    pub evidence: Evidence,
    pub rank: u64,
}

/// A reject as a checkpoint has it.
pub struct SavedReject<'a> {
    pub row: Row,
    /// A stray's identity, or a version and a hash of the content.
    pub(crate) identity: u128,
    /// Empty once it is resolved.
    pub evidence: &'a [u8],
}

impl<'a> SavedReject<'a> {
    pub fn load(value: &'a [u8]) -> Option<SavedReject<'a>> {
        let mut parts = Unpack::new(value).map(Datum::as_bytes);
        let (row, identity, evidence) = (parts.next()??, parts.next()??, parts.next()??);
        Some(SavedReject { row: Row::new(row), identity: u128::from_le_bytes(identity.try_into().ok()?), evidence })
    }
}

#[derive(Default)]
pub(crate) struct Docket {
    /// By their ids.
    pub open: HashMap<u64, Case>,
    pub strays: HashSet<u128>,
    /// Those that a checkpoint brought.
    pub layouts: Layouts,
    /// Entries for the next checkpoint, if there will be one.
    pub unsaved: Option<Vec<u8>>,
    saved_layouts: HashSet<u64>,
    cases: u64,
}

impl Docket {
    /// The stored form of evidence, whose layout is saved along with it.
    pub fn store(&mut self, evidence: &Evidence) -> Vec<u8> {
        let (hash, layout) = evidence.layout().stored();
        if let Some(unsaved) = &mut self.unsaved
            && self.saved_layouts.insert(*hash)
        {
            Entry::new(Kind::Layout, 0, &hash.to_le_bytes(), layout).write(unsaved);
        }
        evidence.stored()
    }

    pub fn note(&mut self, entry: Entry) {
        self.unsaved.iter_mut().for_each(|unsaved| entry.write(unsaved));
    }

    /// Without a row, deletes the entry.
    fn save(&mut self, id: u64, case: &Case, row: Option<&Row>) {
        if self.unsaved.is_none() {
            return;
        }
        let identity = match case.judge {
            Judge::Nobody { identity } => identity,
            Judge::Aggregate { version, content, .. } => u128::from(version as u64) << 64 | u128::from(content),
        };
        let value = row.map(|row| {
            let evidence = if findings::is_resolved(row) { Vec::new() } else { self.store(&case.evidence) };
            Row::pack([&row[..], &identity.to_le_bytes(), &evidence].map(Datum::Text))
        });
        let ((group, root), value) = (case.home, value.unwrap_or_default());
        let key = [&id.to_le_bytes()[..], &identity.to_le_bytes()].concat();
        self.note(Entry { kind: Kind::Reject, group, root, key: &key, value: &value, log: &[] });
    }

    /// Two rejects have the same hash only if the same bytes were judged by different rules.
    pub fn free_id(&self, hash: u64) -> u64 {
        (0..).map(|turn| hash.wrapping_add(turn)).find(|id| !self.open.contains_key(id)).unwrap_or(hash)
    }

    /// Files a new reject.
    pub fn add(&mut self, id: u64, case: Case, changes: &mut Changes) {
        self.save(id, &case, Some(&case.row));
        changes.counts.rejected += 1;
        changes.reject(case.row.clone(), 1);
        if !findings::is_resolved(&case.row) {
            self.hold(id, case);
        }
    }

    pub fn hold(&mut self, id: u64, case: Case) {
        self.cases += 1;
        self.open.insert(id, Case { rank: self.cases, ..case });
    }

    pub fn resolve(&mut self, id: u64, resolution: &str, changes: &mut Changes) -> Option<Case> {
        let case = self.open.remove(&id)?;
        let resolved = findings::resolved(&case.row, resolution);
        self.save(id, &case, Some(&resolved));
        changes.reject(case.row.clone(), -1);
        changes.reject(resolved, 1);
        Some(case)
    }

    /// Removes a reject as if it had never been delivered.
    pub fn withdraw(&mut self, id: u64, changes: &mut Changes) -> Option<Case> {
        let case = self.open.remove(&id)?;
        self.save(id, &case, None);
        changes.reject(case.row.clone(), -1);
        changes.counts.rejected -= 1;
        changes.counts.deliveries -= 1;
        Some(case)
    }
}
