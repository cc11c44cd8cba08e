//! Runs sagas and reactions. Nothing else in Foldline sends an effect.
//!
//! ```text
//! log ─ tail ─ agenda ─ driver: load, ask the machine, record, send, record …
//!              (what is open,     └─ commands and calls
//!               and when it is due)
//! ```
//!
//! Invariants:
//! - An attempt is sent only by the runner whose record of it the log has taken, at the version that it decided on.
//!   So runners need no lease: that record is one, until the attempt's timeout.
//! - An attempt without a recorded outcome is in doubt, and stays so until it is known to have succeeded or been declined.
//! - The agenda is a cache of the log, and can be lost at any time.

mod agenda;
mod calls;
mod driver;
mod fact;
mod machine;
mod meters;
mod post;
mod progress;
mod request;
mod runner;
mod script;
mod tail;
pub(crate) mod trigger;

pub use self::agenda::{Open, Share};
pub use self::driver::events_of;
pub use self::fact::Status;
pub use self::post::{ERRANDS, Errand, Post, runner_token};
pub use self::runner::{Clock, Runner};
pub use self::tail::open_sagas;
