//! Generates orders with known faults, replays them, and checks that each fault was seen.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use foldline::generate::{self, Settings};
use foldline::{Plan, Run};
use foldline_plan::files::Location;
use foldline_plan::sink::Findings;

use crate::report::{self, count, say};
use crate::{CLEAN, Outcome};

fn new_temporary_folder() -> std::io::Result<PathBuf> {
    let stamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
    let folder = std::env::temp_dir().join(format!("foldline-demo-{stamp:08x}"));
    std::fs::create_dir(&folder).map(|()| folder)
}

pub fn run(folder: Option<PathBuf>, orders: u64, workers: usize) -> Outcome {
    let folder = std::path::absolute(folder.map_or_else(new_temporary_folder, Ok)?)?;
    let location = Location::parse(&folder.to_string_lossy(), &folder)?;
    let planted = generate::orders(&Settings { orders, breaks: 1, ..Settings::default() }, &location)?;
    say(format!("Generated  {} in {location}", count(planted.orders, "order", "orders")));

    let summary = report::with_progress(Run::replaying(Plan::load(&folder.join(generate::PIPELINE_FILE))?, workers))?;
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
