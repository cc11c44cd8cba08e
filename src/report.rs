//! What the commands print.

use std::cell::Cell;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use foldline::compact::Compaction;
use foldline::generate::Planted;
use foldline::generate::load::{Report, Times};
use foldline::{Counts, Plan, Progress, Summary};
use foldline_plan::files::Location;
use foldline_plan::sink::Findings;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Writes to standard output. A reader that has gone away is no failure of the run.
pub fn say(text: String) {
    if let Err(error) = writeln!(std::io::stdout(), "{text}")
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        note(format!("warning: cannot write to standard output: {error}"));
    }
}

/// Writes to standard error.
pub fn note(text: String) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn count(number: u64, singular: &str, plural: &str) -> String {
    format!("{} {}", HumanCount(number), if number == 1 { singular } else { plural })
}

/// The start of a text from the data, without what a terminal would act on.
pub fn printable(value: &str) -> String {
    value.chars().take(300).filter(|letter| !letter.is_control()).collect()
}

/// Shows a bar on a terminal, and elsewhere logs a line every few seconds.
pub fn with_progress<T>(work: impl FnOnce(&dyn Fn(Progress)) -> T) -> T {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
    let (bar, logged) = (
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())),
        Cell::new(Instant::now()),
    );
    let outcome = work(&|progress| match progress {
        Progress::Reading { done, total } => {
            bar.set_message("reading");
            bar.set_length(total);
            bar.set_position(done);
            if bar.is_hidden() && logged.get().elapsed() >= PROGRESS_INTERVAL {
                logged.set(Instant::now());
                tracing::info!(
                    percent = 100 * done.min(total) / total.max(1),
                    seconds_left = bar.eta().as_secs(),
                    "reading"
                );
            }
        }
        Progress::Publishing => bar.set_message("publishing"),
    });
    bar.finish_and_clear();
    outcome
}

pub fn compacted(
    Compaction { source, location, new_records, removed_files, layers, buckets, records, bytes }: &Compaction,
) -> String {
    let new = if *new_records > 0 {
        format!("compacted and verified {}", count(*new_records, "record", "records"))
    } else {
        "no new record".into()
    };
    let removed = if *removed_files > 0 {
        format!(", and removed {}", count(*removed_files as u64, "original", "originals"))
    } else {
        String::new()
    };
    let parts = [
        count(*records, "record", "records"),
        count(*buckets as u64, "bucket", "buckets"),
        count(*layers as u64, "layer", "layers"),
    ];
    format!(
        "{source}: {new}{removed}\n  {location} has {} in {} and {}, {}",
        parts[0],
        parts[1],
        parts[2],
        HumanBytes(*bytes)
    )
}

pub fn checked(path: &Path, plan: &Plan) -> String {
    let parts = [
        count(plan.sources.len() as u64, "source", "sources"),
        count(plan.aggregates.len() as u64, "aggregate", "aggregates"),
        count(plan.views.len() as u64, "view", "views"),
        count(plan.reconciliations.len() as u64, "reconciliation", "reconciliations"),
        count(plan.sinks.len() as u64, "sink", "sinks"),
    ];
    let reactions = plan.service.sagas.iter().filter(|saga| saga.is_reaction).count();
    let written = [
        (plan.service.commands.iter().filter(|command| command.has_routes()).count(), "command", "commands"),
        (plan.service.sagas.len() - reactions, "saga", "sagas"),
        (reactions, "reaction", "reactions"),
    ];
    let written =
        written.into_iter().filter(|own| own.0 > 0).map(|(number, one, many)| count(number as u64, one, many));
    format!("{} has no mistakes: {}", path.display(), parts.into_iter().chain(written).collect::<Vec<_>>().join(", "))
}

pub fn loaded(report: &Report) -> String {
    let Report { seconds, stale, conflicts, overloaded, errors, unexpected, probes, stale_probes, .. } = report;
    let times = |times: &Times| times.percentiles().map(|(name, time)| format!("{name} {time:.1} ms")).join(", ");
    let rate = |total, singular, plural, rate: f64| {
        format!("{} in {seconds:.1} s, {}/s", count(total, singular, plural), HumanCount(rate.round() as u64))
    };
    let mut lines = vec![
        format!(
            "{}: {}",
            rate(report.commands, "command", "commands", report.commands_per_second),
            times(&report.command_ms)
        ),
        format!(
            "  {stale} stale on purpose, {conflicts} other conflicts, {overloaded} overloaded, {errors} errors, {unexpected} unexpected"
        ),
    ];
    if report.reads > 0 {
        lines.push(format!(
            "{}: {}",
            rate(report.reads, "read", "reads", report.reads_per_second),
            times(&report.read_ms)
        ));
    }
    if *probes > 0 {
        lines.push(format!("{stale_probes} of {probes} reads after a write were stale: {}", times(&report.probe_ms)));
    }
    lines.join("\n")
}

pub fn rate(summary: &Summary) -> String {
    let (new, all) = (summary.new_deliveries, summary.counts.deliveries);
    let per_second = HumanCount((new as f64 / summary.seconds.max(1e-6)) as u64);
    let in_all = if new == all { String::new() } else { format!(", and {} in all", HumanCount(all)) };
    format!("{} in {:.2} s ({per_second} a second){in_all}", count(new, "delivery", "deliveries"), summary.seconds)
}

pub fn outcomes(counts: &Counts) -> String {
    let outcomes = [
        ("applied", counts.applied),
        ("duplicates", counts.duplicates),
        ("parked", counts.parked),
        ("rejected", counts.rejected),
        ("skipped", counts.skipped),
    ];
    outcomes.map(|(name, number)| format!("{} {name}", HumanCount(number))).join(", ")
}

pub fn replayed(summary: &Summary) -> String {
    if let Some(sent) = summary.exchanged_bytes.filter(|_| summary.tables.is_empty()) {
        return format!("This process has done its part, and sent {}; the first one has the summary", HumanBytes(sent));
    }
    let mut lines = vec![rate(summary), format!("  {}", outcomes(&summary.counts))];
    lines.extend(summary.exchanged_bytes.map(|bytes| format!("  the processes exchanged {}", HumanBytes(bytes))));
    let is_findings = |name: &String| Findings::ALL.iter().any(|kind| kind.table().name == *name);
    lines.extend(
        summary
            .tables
            .iter()
            .filter(|(name, _)| !is_findings(name))
            .map(|(name, rows)| format!("{name}: {}", count(*rows, "row", "rows"))),
    );
    for each in &summary.tolerated {
        let differences = count(each.count, "difference", "differences");
        lines.push(format!(
            "{}: the tolerance let through {differences} in {}, {} in all",
            each.reconciliation, each.column, each.sum
        ));
    }
    for (kind, example) in &summary.examples {
        let (total, columns) = match kind {
            Findings::Gaps => {
                (count(summary.gaps, "gap", "gaps"), &["aggregate", "aggregate_id", "missing_version"][..])
            }
            Findings::Rejects => (
                count(summary.unresolved_rejects, "unresolved reject", "unresolved rejects"),
                &["reason", "position", "detail"][..],
            ),
            Findings::Breaks => (
                count(summary.breaks, "break", "breaks"),
                &["name", "key", "kind", "column_name", "expected", "actual"][..],
            ),
            Findings::Errors => (count(summary.errors, "error", "errors"), &["view", "key", "detail"][..]),
        };
        let shown: Vec<_> = columns
            .iter()
            .filter_map(|&column| Some(format!("{column}: {}", printable(example.get(column)?))))
            .collect();
        lines.push(format!("{}: {total}, such as\n  {}", kind.table().name, shown.join(", ")));
    }
    lines.join("\n")
}

pub fn generated(planted: &Planted, location: &Location) -> String {
    let Planted { duplicates, late, lost, forked, malformed, breaks, .. } = planted;
    format!(
        "{} of {} in {location}\n  {duplicates} duplicate, {late} late, {lost} lost, {forked} forked, {malformed} malformed; {breaks} wrong in the authority's table",
        count(planted.deliveries, "delivery", "deliveries"),
        count(planted.orders, "order", "orders"),
    )
}
