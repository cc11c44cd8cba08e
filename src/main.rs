//! The `foldline` program.

#[global_allocator]
static ALLOCATOR: foldline::Allocator = foldline::Allocator;

fn main() {
    foldline::main()
}
