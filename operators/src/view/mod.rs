//! The operators of views. Each takes insertions and retractions, and gives the changes that follow.
//!
//! Whatever they emit is a function of their input alone, errors included, so that a later
//! retraction cancels it.

mod join;
mod linear;
pub(crate) mod per_key;
mod reduce;
mod stage;
mod sums;
mod top_k;

pub use self::join::join;
pub use self::stage::{Blame, Stage};
pub(crate) use self::sums::add_saved_sums;
