//! What the decoders send to the workers that own the aggregates.
//!
//! The input is cut into numbered chunks, in source order. For each batch of a chunk, every worker
//! gets one parcel, so that each can put the parcels back in that order.

use std::any::Any;
use std::sync::Arc;

use foldline_model::Row;
use foldline_model::records::Records;
use serde::{Deserialize, Serialize};

use crate::Tick;

/// Aggregates are divided among this many groups, whatever the number of workers.
const KEY_GROUP_BITS: u32 = 10;

/// The worker that owns the key with this hash.
#[inline]
pub(crate) fn owner(hash: u64, workers: usize) -> usize {
    ((hash >> (64 - KEY_GROUP_BITS)) as usize * workers) >> KEY_GROUP_BITS
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub worker: usize,
    pub chunk: u64,
    pub tick: Tick,
    /// `None` ends the chunk.
    pub contents: Option<Contents>,
    /// Dropped once the parcel is folded, which tells the sender that it may read on.
    #[serde(skip)]
    pub receipt: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    /// Looked at only for a delivery that is parked or rejected.
    pub(crate) records: Arc<Records>,
    pub(crate) deliveries: Vec<Deliveries>,
    /// Rejects that reached no aggregate, each with a hash that its repeats share.
    pub(crate) strays: Vec<(u128, Row)>,
    pub(crate) skipped: u64,
}

/// Deliveries for one kind of aggregate, in source order.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Deliveries {
    pub aggregate: usize,
    pub heads: Vec<Head>,
    /// For each delivery, packed: its aggregate id, its event id, and then the values that its rule
    /// needs or, for poison, why it is. An id that only a reject would need may be left in the records;
    /// the number of its column then stands in its place.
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
    /// The position of its rule among the aggregate's, or [`Head::POISON`].
    pub event: u32,
}

impl Head {
    pub const POISON: u32 = u32::MAX;
}
