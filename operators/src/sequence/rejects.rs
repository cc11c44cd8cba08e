//! What an aggregate keeps of the deliveries that it has rejected.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::parcel::Head;

#[derive(Serialize, Deserialize)]
pub(super) struct Rejects {
    /// The version and content of each.
    pub known: HashSet<(i64, u64)>,
    /// The ids of unresolved poison, by the version that the aggregate has yet to pass.
    poison: BTreeMap<i64, Vec<u64>>,
    /// Where versions are given out on arrival: the last one, which poison keeps the aggregate from reaching.
    pub numbered: i64,
}

impl Rejects {
    pub fn new(numbered: i64) -> Box<Rejects> {
        Box::new(Rejects { known: HashSet::new(), poison: BTreeMap::new(), numbered })
    }

    pub fn knows(&self, head: &Head) -> bool {
        self.known.contains(&(head.version, head.content_hash))
    }

    pub fn note_unresolved(&mut self, version: i64, id: u64) {
        self.poison.entry(version).or_default().push(id);
    }

    pub fn forget_unresolved(&mut self, version: i64, id: u64) {
        if let Some(ids) = self.poison.get_mut(&version) {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.poison.remove(&version);
            }
        }
    }

    pub fn has_unresolved(&self) -> bool {
        !self.poison.is_empty()
    }

    /// Takes out the poison that an aggregate has passed once it waits for `next`.
    pub fn take_resolved(&mut self, next: i64) -> impl Iterator<Item = u64> {
        std::iter::from_fn(move || Some(self.poison.first_entry().filter(|first| *first.key() < next)?.remove()))
            .flatten()
    }
}
