//! What an aggregate keeps only if something has gone wrong: parked events and rejects.

use std::collections::BTreeMap;

use foldline_model::Row;
use foldline_model::records::Evidence;
use hashbrown::HashSet;
use smallvec::SmallVec;

use crate::parcel::Head;

pub(super) struct Parked {
    /// Orders rivals as their source did.
    pub arrival: u64,
    pub head: Head,
    pub body: Box<[u8]>,
    pub evidence: Evidence,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// By version and content.
    parked: BTreeMap<(i64, u64), Box<Parked>>,
    rejected: HashSet<(i64, u64)>,
    /// Rows of the rejects table, by the version that the aggregate has yet to pass.
    poison: BTreeMap<i64, Vec<Row>>,
    /// The highest version that has been parked or rejected.
    highest: Option<i64>,
}

fn identity(head: &Head) -> (i64, u64) {
    (head.version, head.content_hash)
}

impl Backlog {
    /// Whether the same delivery is parked or was rejected.
    pub fn knows(&self, head: &Head) -> bool {
        self.parked.contains_key(&identity(head)) || self.rejected.contains(&identity(head))
    }

    pub fn park(&mut self, parked: Parked) {
        self.highest = self.highest.max(Some(parked.head.version));
        self.parked.insert(identity(&parked.head), Box::new(parked));
    }

    pub fn note_reject(&mut self, head: &Head) {
        self.highest = self.highest.max(Some(head.version));
        self.rejected.insert(identity(head));
    }

    pub fn note_unresolved(&mut self, version: i64, reject: Row) {
        self.poison.entry(version).or_default().push(reject);
    }

    pub fn highest(&self) -> Option<i64> {
        self.highest
    }

    /// Takes out the events parked at `version`, which is the lowest that can be, in source order.
    pub fn take_turn(&mut self, version: i64) -> SmallVec<[Box<Parked>; 2]> {
        let mut rivals = SmallVec::<[Box<Parked>; 2]>::new();
        while let Some(first) = self.parked.first_entry().filter(|first| first.key().0 == version) {
            rivals.push(first.remove());
        }
        rivals.sort_unstable_by_key(|parked| parked.arrival);
        rivals
    }

    /// Takes out the poison that an aggregate has passed once it waits for `next`.
    pub fn take_resolved(&mut self, next: i64) -> impl Iterator<Item = Row> {
        std::iter::from_fn(move || Some(self.poison.first_entry().filter(|first| *first.key() < next)?.remove()))
            .flatten()
    }

    /// The number of parked events, if the aggregate belongs in the gaps table.
    pub fn gap(&self) -> Option<usize> {
        (!self.parked.is_empty() || !self.poison.is_empty()).then_some(self.parked.len())
    }

    pub fn is_empty(&self) -> bool {
        self.parked.is_empty() && self.rejected.is_empty()
    }
}
