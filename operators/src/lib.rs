//! The dataflow's operators. None of them does I/O.
//!
//! ```text
//! records ─ decode ─ exchange ─ sequence and fold ─┬─ state changes ──┬─ views ─ reconcile
//!                                                  └─ applied events ─┘
//! ```
//!
//! Up to the fold, data moves in [`parcel`]s on plain timely streams. After it, everything is a
//! differential collection of [`Row`]s whose timestamp is the [`Tick`].

mod cold;
pub mod counts;
pub mod decode;
mod desk;
pub mod findings;
pub mod fold;
mod index;
pub mod keep;
pub mod order;
pub mod parcel;
pub mod pile;
pub mod reconcile;
pub mod saved;
mod sequence;
pub mod solo;
pub mod view;

use differential_dataflow::VecCollection;
use foldline_model::Row;

pub use crate::sequence::{SavedReject, saved_parked};

/// A step of the dataflow's clock. All tables are consistent as of each complete tick.
pub type Tick = u64;
/// A row, when it changed, and how many copies of it came or went.
pub type Update = (Row, Tick, isize);
pub type Rows<'scope> = VecCollection<'scope, Tick, Row, isize>;

/// Rows in one message between operators: few enough that their columns stay in the cache.
const MESSAGE_ROWS: usize = 1024;
