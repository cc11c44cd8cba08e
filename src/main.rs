//! The `foldline` program. One with rules of its own in Rust is written in the same way.

mod matcher;

use foldline::rules::{register_decider, register_fold};

#[global_allocator]
static ALLOCATOR: foldline::Allocator = foldline::Allocator;

fn main() {
    register_fold::<matcher::Book>("book", 1);
    register_decider::<matcher::Submit>("submit", 1);
    register_decider::<matcher::Withdraw>("withdraw", 1);
    foldline::main()
}
