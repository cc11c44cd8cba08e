//! The write side. It decides from the log, through the same fold as the tables, and never reads a projection.
//!
//! ```text
//! call ─ read fields ─ queue ─ writer: load, decide, append a group ─ receipt
//!                              (one for each partition)     └─ outbox ─ relay ─ Kafka
//! ```

mod aggregates;
mod answer;
mod decide;
mod front;
mod input;
mod kafka;
mod logs;
mod meters;
mod past;
pub mod recovery;
pub mod relay;
pub mod saga;
mod upkeep;
mod writer;

pub use crate::aggregates::{Aggregates, State};
pub use crate::answer::{Answer, Position, Reason, Receipt, Refusal};
pub use crate::front::{Call, Front};
pub use crate::kafka::Ownership;
pub use crate::logs::Logs;
pub use crate::meters::Meters;
