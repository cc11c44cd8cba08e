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

impl Parked {
    /// With its share of a table that is about to grow.
    fn bytes(&self) -> usize {
        self.evidence.bytes() + 3 * size_of::<Place>()
    }
}

impl Place {
    fn events(&self) -> impl Iterator<Item = &Parked> {
        std::iter::once(&self.first).chain(self.rivals.iter().flat_map(|rivals| &rivals.in_source_order))
    }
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
    /// About how much memory the places take.
    pub bytes: usize,
}

impl Parking {
    pub fn new(saves: bool) -> Parking {
        Parking { places: HashMap::new(), unsaved: saves.then(HashMap::new), bytes: 0 }
    }

    /// Notes that the last checkpoint has events parked here.
    pub fn note_saved(&mut self, slot: usize, version: i64) {
        self.unsaved.as_mut().map(|unsaved| unsaved.insert((slot, version), true));
    }

    /// The slot, version and events of each place that has changed since this was last called.
    pub fn take_unsaved(&mut self) -> impl Iterator<Item = (usize, i64, impl Iterator<Item = &Parked>)> {
        self.unsaved.as_mut().map(std::mem::take).into_iter().flatten().map(|((slot, version), _)| {
            (slot, version, self.places.get(&(slot, version)).into_iter().flat_map(Place::events))
        })
    }

    /// The slot, version and events of each place.
    pub fn places(&self) -> impl Iterator<Item = (usize, i64, impl Iterator<Item = &Parked>)> {
        self.places.iter().map(|(&(slot, version), place)| (slot, version, place.events()))
    }

    pub fn clear(&mut self) {
        *self = Parking::new(self.unsaved.is_some());
    }

    /// For an event that was parked before, and that the last checkpoint has.
    pub fn put_back(&mut self, slot: usize, parked: Parked) {
        let unsaved = self.unsaved.take();
        self.park(slot, parked);
        self.unsaved = unsaved;
    }

    /// Parks the event, unless the same one is parked already.
    pub fn park(&mut self, slot: usize, parked: Parked) -> bool {
        let (content, key, bytes) = (parked.head.content_hash, (slot, parked.head.version), parked.bytes());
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
        self.bytes += bytes;
        true
    }

    /// Takes out the events parked at `version`, in source order.
    pub fn take_turn(&mut self, slot: usize, version: i64) -> Option<impl Iterator<Item = Parked> + use<>> {
        let place = self.places.remove(&(slot, version))?;
        self.bytes -= place.events().map(Parked::bytes).sum::<usize>();
        let Place { first, rivals } = place;
        if let Some(unsaved) = &mut self.unsaved
            && !*unsaved.entry((slot, version)).or_insert(true)
        {
            unsaved.remove(&(slot, version));
        }
        Some(std::iter::once(first).chain(rivals.map(|rivals| rivals.in_source_order).unwrap_or_default()))
    }
}
