//! The states of the aggregates that were used last.

use std::collections::HashMap;

use foldline_stores::log::Stream;

use crate::aggregates::State;

pub(super) struct Cached {
    /// As of some version that the log has. It may have later ones, which the append finds out.
    pub state: State,
    /// For how many more turns to read on before deciding, since another writer has been seen.
    pub wary_turns: u32,
}

/// Two generations. When the young one is full, the old one goes.
pub(super) struct Cache {
    generations: [HashMap<Stream, Cached>; 2],
    capacity: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Cache {
        Cache { generations: Default::default(), capacity }
    }

    pub fn take(&mut self, stream: &Stream) -> Option<Cached> {
        self.generations.iter_mut().find_map(|generation| generation.remove(stream))
    }

    pub fn put(&mut self, stream: Stream, cached: Cached) {
        if self.generations[0].len() >= self.capacity / 2 {
            self.generations.swap(0, 1);
            self.generations[0].clear();
        }
        if self.capacity > 0 {
            self.generations[0].insert(stream, cached);
        }
    }
}
