//! What every other crate computes with: values, types, compiled expressions and the fold.
//! Nothing here does I/O or knows about dataflow.

pub mod arena;
pub mod budget;
pub mod cell;
pub mod children;
pub mod columns;
pub mod convert;
pub mod datum;
mod dynamodb;
pub mod evidence;
pub mod exact;
pub mod expr;
pub mod fold;
pub mod guard;
pub mod json;
pub mod limits;
pub mod native;
pub mod notation;
pub mod records;
pub mod render;
pub mod row;
pub mod types;

pub use arena::Arena;
pub use cell::Cell;
pub use datum::Datum;
pub use expr::{Expr, Op};
pub use row::Row;
