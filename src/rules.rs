//! Rules in Rust, for what outgrows SQL. A program registers its own, and then calls [`main`](crate::main).
//!
//! The pipeline file still declares the state's columns and the events' fields, and names each rule with its version.
//! `examples/matcher` is a whole program.

pub use foldline_model::native::{Decider, Envelope, Fold, register_decider, register_fold};
