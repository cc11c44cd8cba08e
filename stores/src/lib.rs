//! What readers and writers share: object store clients, and the formats of stored files.

mod ahead;
pub mod manifest;
mod store;
mod writer;

pub use crate::ahead::ReadAhead;
pub use crate::store::{File, Store, StoreError, block_on};
pub use crate::writer::parquet_writer;
