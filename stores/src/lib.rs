//! What readers and writers share: the event logs, clients for object stores and Kafka, and the formats of stored files.

mod ahead;
pub mod archive;
mod background;
pub mod census;
pub mod compacted;
pub mod http;
pub mod kafka;
pub mod log;
pub mod manifest;
mod patience;
pub mod position;
pub mod scratch;
pub mod series;
mod store;
mod swap;
mod threads;
mod writer;

pub use crate::ahead::{ReadAhead, Task, at_once};
pub use crate::background::{give_way, in_background};
pub use crate::patience::{Patience, Trouble};
pub use crate::store::{File, Store, StoreError, aws_credentials, aws_region, block_on, without_secrets};
pub use crate::swap::Swap;
pub use crate::threads::in_parallel;
pub use crate::writer::{parquet_writer, parquet_writer_to};
