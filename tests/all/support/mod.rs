//! Two ways to run a pipeline: as a user does, and in memory with control over batches and ticks.

pub mod bucket;
pub mod engine;
pub mod kafka;
pub mod ledger;
pub mod project;
pub mod proxy;
pub mod running;
pub mod sagas;
pub mod service;
pub mod stores;

use foldline_model::{Datum, render};
use rand::SeedableRng;
use rand::rngs::StdRng;

/// A row as its values with `|` between them.
pub fn line<'a>(values: impl Iterator<Item = (Datum<'a>, &'a arrow::datatypes::DataType)>) -> String {
    values
        .map(|(value, data_type)| render::text(value, data_type).unwrap_or("NULL".into()))
        .collect::<Vec<_>>()
        .join("|")
}

pub fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

/// `FOLDLINE_TEST_ROUNDS` multiplies the length of the random tests.
pub fn rounds() -> u64 {
    std::env::var("FOLDLINE_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

/// Runs `case` with each of `count` seeds for each round.
pub fn for_each_seed(count: u64, case: impl Fn(u64, &mut StdRng)) {
    (0..count * rounds()).for_each(|seed| case(seed, &mut StdRng::seed_from_u64(seed)));
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
