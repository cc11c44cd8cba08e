//! What the decoders send to the workers that own the aggregates.
//!
//! The input is cut into numbered chunks, in source order. For each batch of a chunk, every worker
//! gets one parcel, so that each can put the parcels back in that order.

use std::any::Any;
use std::sync::Arc;

use foldline_model::Row;
use foldline_model::limits::SCHEMA_VERSION;
use foldline_model::records::Records;
use serde::{Deserialize, Serialize};

use crate::Tick;
use crate::order::Order;

/// Aggregates are divided among this many groups, whatever the number of workers.
const KEY_GROUP_BITS: u32 = 10;

pub const KEY_GROUPS: u16 = 1 << KEY_GROUP_BITS;

#[inline]
pub(crate) fn group(hash: u64) -> u16 {
    (hash >> (64 - KEY_GROUP_BITS)) as u16
}

/// The worker that owns a key group.
#[inline]
pub fn owner(group: u16, workers: usize) -> usize {
    (usize::from(group) * workers) >> KEY_GROUP_BITS
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub worker: usize,
    pub chunk: u64,
    pub tick: Tick,
    pub cargo: Cargo,
    /// Dropped once the parcel is folded, which tells the sender that it may read on.
    #[serde(skip)]
    pub receipt: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Cargo {
    Records(Contents),
    /// Entries of a checkpoint.
    Saved(#[serde(with = "serde_bytes")] Vec<u8>),
    Order(Order),
    /// Ends the chunk.
    End,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    /// Looked at only for a delivery that is parked or rejected.
    pub(crate) records: Arc<Records>,
    pub(crate) deliveries: Vec<Deliveries>,
    pub(crate) strays: Vec<Stray>,
    pub(crate) skipped: u64,
}

impl Contents {
    /// Whether any of its records is poison, or reached no aggregate.
    pub fn has_faults(&self) -> bool {
        !self.strays.is_empty()
            || self.deliveries.iter().flat_map(|each| &each.heads).any(|head| head.rule == Head::POISON)
    }

    /// For another process: with only its own records.
    pub fn narrowed(mut self) -> Result<Contents, arrow::error::ArrowError> {
        let mut rows = Vec::new();
        let mut keep = |row: u32| {
            rows.push(row);
            rows.len() as u32 - 1
        };
        self.deliveries.iter_mut().flat_map(|each| &mut each.heads).for_each(|head| head.row = keep(head.row));
        self.strays.iter_mut().for_each(|stray| stray.row = keep(stray.row as u32) as usize);
        Ok(Contents { records: Arc::new(self.records.excerpt(&rows)?), ..self })
    }
}

/// A reject that reached no aggregate.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stray {
    /// A hash that its repeats share.
    pub identity: u128,
    pub id: u64,
    /// Its row among the records.
    pub row: usize,
    pub reject: Row,
}

/// Why records are delivered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Delivery {
    /// The first pass over a source accounts for the records that reach no aggregate.
    First,
    Later,
    /// A repair sends them to the aggregate that had rejected them.
    Again,
    /// They were parked when the checkpoint was made.
    Restored,
}

/// Deliveries for one kind of aggregate, in source order.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Deliveries {
    pub aggregate: usize,
    pub delivery: Delivery,
    pub heads: Vec<Head>,
    /// For each delivery, packed: its aggregate id, its event id, and then the values that its rule
    /// needs or, for poison, why it is. An id that only a reject would need may be left in the records;
    /// the number of its column then stands in its place.
    #[serde(with = "serde_bytes")]
    pub bodies: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Head {
    pub key_hash: u64,
    /// Of the event id, or of the version and content where there is none.
    pub id_hash: u64,
    /// Of the event id, the type and the declared fields.
    pub content_hash: u64,
    pub version: i64,
    /// Where its body ends.
    pub end: usize,
    /// Its row among the records.
    pub row: u32,
    /// The position of its rule among the aggregate's and, in the lowest bits, its schema; or [`Head::POISON`], or [`Head::LATER`].
    pub rule: u32,
}

impl Head {
    pub const POISON: u32 = u32::MAX;
    /// The event occurred after a cut, so it only takes its version.
    pub const LATER: u32 = u32::MAX - 1;
    const SCHEMA_BITS: u32 = SCHEMA_VERSION.ilog2() + 1;

    #[inline]
    pub fn rule_of(event: usize, schema: i64) -> u32 {
        (event as u32) << Head::SCHEMA_BITS | schema as u32
    }

    #[inline]
    pub fn event(&self) -> usize {
        (self.rule >> Head::SCHEMA_BITS) as usize
    }

    #[inline]
    pub fn schema(&self) -> u16 {
        (self.rule & ((1 << Head::SCHEMA_BITS) - 1)) as u16
    }
}
