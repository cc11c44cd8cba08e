//! What an aggregate keeps of the deliveries that it has rejected.

use std::collections::BTreeMap;

use foldline_model::Row;
use hashbrown::HashSet;

use crate::parcel::Head;

#[derive(Default)]
pub(super) struct Rejects {
    /// The version and content of each.
    known: HashSet<(i64, u64)>,
    /// Rows of the rejects table, by the version that the aggregate has yet to pass.
    poison: BTreeMap<i64, Vec<Row>>,
    /// Where versions are given out on arrival: the last one, which poison keeps the aggregate from reaching.
    pub numbered: i64,
}

impl Rejects {
    pub fn knows(&self, head: &Head) -> bool {
        self.known.contains(&(head.version, head.content_hash))
    }

    pub fn note(&mut self, head: &Head) {
        if self.known.is_empty() {
            self.numbered = head.version;
        }
        self.known.insert((head.version, head.content_hash));
    }

    pub fn note_unresolved(&mut self, version: i64, reject: Row) {
        self.poison.entry(version).or_default().push(reject);
    }

    pub fn has_unresolved(&self) -> bool {
        !self.poison.is_empty()
    }

    /// Takes out the poison that an aggregate has passed once it waits for `next`.
    pub fn take_resolved(&mut self, next: i64) -> impl Iterator<Item = Row> {
        std::iter::from_fn(move || Some(self.poison.first_entry().filter(|first| *first.key() < next)?.remove()))
            .flatten()
    }
}
