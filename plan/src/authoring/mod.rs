//! What helps to write a pipeline: its tests, and the spelling of a draft.

mod given;
mod pattern;
pub mod sandbox;
pub mod spell;
mod suite;

pub use self::given::Given;
pub use self::pattern::Pattern;
pub use self::suite::{Call, Expected, Sending, Step, Test, Verdict, read_tests};
