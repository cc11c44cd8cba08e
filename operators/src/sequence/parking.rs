//! Events that wait for an earlier one. Parking and releasing each cost one look-up, in any order of arrival.

use foldline_model::evidence::Evidence;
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
pub(super) struct Parking {
    /// By slot and version.
    places: HashMap<(usize, i64), Place>,
    /// The places that have changed since the last checkpoint, and whether that has them.
    unsaved: Option<HashMap<(usize, i64), bool>>,
}

impl Parking {
    pub fn new(saves: bool) -> Parking {
        Parking { places: HashMap::new(), unsaved: saves.then(HashMap::new) }
    }

    /// Notes that the last checkpoint has events parked here.
    pub fn note_saved(&mut self, slot: usize, version: i64) {
        self.unsaved.as_mut().map(|unsaved| unsaved.insert((slot, version), true));
    }

    /// The slot, version and events of each place that has changed since this was last called.
    pub fn take_unsaved(&mut self) -> impl Iterator<Item = (usize, i64, impl Iterator<Item = &Parked>)> {
        self.unsaved.as_mut().map(std::mem::take).into_iter().flatten().map(|((slot, version), _)| {
            let parked = self.places.get(&(slot, version)).into_iter().flat_map(|Place { first, rivals }| {
                std::iter::once(first).chain(rivals.iter().flat_map(|rivals| &rivals.in_source_order))
            });
            (slot, version, parked)
        })
    }

    /// Parks the event, unless the same one is parked already.
    pub fn park(&mut self, slot: usize, parked: Parked) -> bool {
        let (content, key) = (parked.head.content_hash, (slot, parked.head.version));
        let place = self.places.entry(key);
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.entry(key).or_insert(matches!(place, hashbrown::hash_map::Entry::Occupied(_)));
        }
        match place {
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
        let Place { first, rivals } = self.places.remove(&(slot, version))?;
        if let Some(unsaved) = &mut self.unsaved
            && !*unsaved.entry((slot, version)).or_insert(true)
        {
            unsaved.remove(&(slot, version));
        }
        Some(std::iter::once(first).chain(rivals.map(|rivals| rivals.in_source_order).unwrap_or_default()))
    }
}
