//! Generates orders, replays them, and checks the outcome against what was generated.

pub mod live;

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use foldline::generate::stream::{self, Stream, Totals};
use foldline::generate::{self, Settings};
use foldline::{Means, Plan, Run};
use foldline_plan::files::Location;
use foldline_plan::sink::Findings;
use foldline_stores::manifest::Manifest;
use foldline_stores::{Store, block_on};

use crate::report::{self, count, say};
use crate::{CLEAN, Outcome};

fn new_temporary_folder() -> std::io::Result<PathBuf> {
    let stamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
    let folder = std::env::temp_dir().join(format!("foldline-demo-{stamp:08x}"));
    std::fs::create_dir(&folder).map(|()| folder)
}

pub fn run(folder: Option<PathBuf>, orders: u64, means: Means) -> Outcome {
    let folder = std::path::absolute(folder.map_or_else(new_temporary_folder, Ok)?)?;
    let location = Location::parse(&folder.to_string_lossy(), &folder)?;
    let planted = generate::orders(&Settings { orders, breaks: 1, ..Settings::default() }, &location)?;
    say(format!("Generated  {} in {location}", count(planted.orders, "order", "orders")));

    let run = Run::replaying(Plan::load(&folder.join(generate::PIPELINE_FILE))?, means);
    let summary = report::with_progress(|report| run.execute(report))?;
    let counts = summary.counts;
    say(format!("Replayed   {}", report::rate(&summary)));
    say(format!(
        "Dropped    {}, of {} planted",
        count(counts.duplicates, "duplicate", "duplicates"),
        indicatif::HumanCount(planted.duplicates)
    ));
    say(format!(
        "Parked     {} behind late ones, and applied in order; {} left",
        count(counts.released + counts.parked, "event", "events"),
        count(summary.gaps, "gap", "gaps"),
    ));
    let found = summary.examples.iter().find(|(kind, _)| *kind == Findings::Breaks).map(|(_, row)| row);
    let cell = |column: &str| found.and_then(|row| row.get(column)).map_or("?", String::as_str);
    say(format!("Found      {}, of 1 planted", count(summary.breaks, "break", "breaks")));
    if found.is_some() {
        say(format!(
            "           order {}: {} is {}, the authority says {}",
            cell("key"),
            cell("column_name"),
            cell("actual"),
            cell("expected")
        ));
    }
    let script = folder.join("out/duckdb.sql").display().to_string().replace('\'', r"'\''");
    say(format!("\nTry:  duckdb -init '{script}' -c \"SELECT * FROM finance_daily ORDER BY day LIMIT 5\""));

    let as_planted = counts.duplicates == planted.duplicates
        && counts.applied == planted.events
        && (summary.gaps, counts.rejected, summary.errors, summary.breaks) == (0, 0, 0, 1)
        && planted.first_break.as_deref() == Some(cell("key"));
    if as_planted { Ok(CLEAN) } else { Err("the replay did not find exactly what was planted".into()) }
}

/// `foldline gen replay`.
pub fn stream(folder: &std::path::Path, orders: u64, seed: u64, means: Means, json: bool) -> Outcome {
    let (location, patience) = (Location::Local(std::path::absolute(folder)?), foldline::Patience::default());
    let store = Store::open(&location, &patience)?;
    if !block_on(store.create("stream.toml", stream::pipeline().into()))? {
        return Err(generate::GenerateError::InTheWay(location.join("stream.toml")).into());
    }
    let expected = std::sync::Arc::default();
    let source = Stream { orders, seed, expected: std::sync::Arc::clone(&expected) };
    let run = Run::replaying(Plan::load(&folder.join("stream.toml"))?, means).reading(Box::new(source));
    let summary = report::with_progress(|report| run.execute(report))?;
    let manifest: Manifest = serde_json::from_slice(&block_on(store.get("out/manifest.json"))?.unwrap_or_default())?;
    let totals = manifest.tables.iter().find(|table| table.name == "totals").map(|table| &table.control_totals);
    let [orders, events, total_cents, paid_cents] = ["orders", "events", "total_cents", "paid_cents"]
        .map(|name| totals.and_then(|totals| totals.get(name)?.parse().ok()).unwrap_or(-1));
    let (found, (expected, duplicates)) = (Totals { orders, events, total_cents, paid_cents }, expected.lock().clone());
    if found != expected || summary.counts.duplicates != duplicates || summary.has_findings() {
        return Err(format!(
            "the replay has {found:?} and {} duplicates, and the generator {expected:?} and {duplicates}",
            summary.counts.duplicates
        )
        .into());
    }
    report::note(format!(
        "The totals are the generator's: {orders} orders, {events} events, {total_cents} cents ordered and {paid_cents} paid"
    ));
    crate::conclude(&summary, json)
}
