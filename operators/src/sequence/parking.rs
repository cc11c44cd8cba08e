//! Events that wait for an earlier one. Parking and releasing each cost one look-up, in any order of arrival.

use foldline_model::records::Evidence;
use hashbrown::{HashMap, HashSet};

use crate::parcel::Head;

pub(super) struct Parked {
    pub head: Head,
    /// With the delivery's body attached.
    pub evidence: Evidence,
}

/// The events parked at one version of one aggregate. There is nearly always just one.
struct Place {
    first: Parked,
    rivals: Option<Box<Rivals>>,
}

#[derive(Default)]
struct Rivals {
    in_source_order: Vec<Parked>,
    contents: HashSet<u64>,
}

#[derive(Default)]
pub(super) struct Parking(HashMap<(usize, i64), Place>);

impl Parking {
    /// Parks the event, unless the same one is parked already.
    pub fn park(&mut self, slot: usize, parked: Parked) -> bool {
        let content = parked.head.content_hash;
        match self.0.entry((slot, parked.head.version)) {
            hashbrown::hash_map::Entry::Vacant(vacancy) => drop(vacancy.insert(Place { first: parked, rivals: None })),
            hashbrown::hash_map::Entry::Occupied(place) => {
                let Place { first, rivals } = place.into_mut();
                if first.head.content_hash == content || !rivals.get_or_insert_default().contents.insert(content) {
                    return false;
                }
                rivals.get_or_insert_default().in_source_order.push(parked);
            }
        }
        true
    }

    /// Takes out the events parked at `version`, in source order.
    pub fn take_turn(&mut self, slot: usize, version: i64) -> Option<impl Iterator<Item = Parked> + use<>> {
        let Place { first, rivals } = self.0.remove(&(slot, version))?;
        Some(std::iter::once(first).chain(rivals.map(|rivals| rivals.in_source_order).unwrap_or_default()))
    }
}
