//! `foldline archive`, `restore` and `verify`.

use std::sync::Arc;

use clap::Subcommand;
use foldline::{Archived, Error, Means, Patience, Plan};
use foldline_commands::recovery::{self, Finding, Report, Restored};
use foldline_stores::log::as_time;
use serde_json::json;

use crate::arguments::{Machine, PipelineFile, location};
use crate::report::{count, say, with_progress};
use crate::{CLEAN, FINDINGS, Outcome, process};

#[derive(Subcommand)]
pub enum Recovery {
    /// Copy the log or the topics of each source that names an archive to it, until SIGTERM
    Archive {
        #[command(flatten)]
        file: PipelineFile,
        /// Stop at the sources' present end
        #[arg(long)]
        once: bool,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// Load an archive into a new, empty log, which takes no command until that is verified
    Restore {
        #[command(flatten)]
        file: PipelineFile,
        /// The archive, as a folder or a URL [default: the log's own]
        #[arg(long, value_name = "URL")]
        from: Option<String>,
        /// Keep loading until SIGTERM, and leave the fence standing for a last run without this
        #[arg(long)]
        follow: bool,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// Check the checksums, counts and versions of the archives and the logs
    Verify {
        #[command(flatten)]
        file: PipelineFile,
        #[command(flatten)]
        machine: Machine,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

fn archived(each: &Archived) -> String {
    let (messages, commits) = (count(each.messages, "message", "messages"), count(each.commits, "commit", "commits"));
    format!("{}: archived {messages} in {commits}", each.source)
}

fn restored(restored: &Restored) -> String {
    let Restored { source, commit, archived_at, unpublished, .. } = restored;
    let Some(totals) = &restored.totals else {
        return format!("{source}: stopped at commit {commit}, and still fenced; run it without --follow to finish");
    };
    let (events, rows) = (count(totals.events, "event", "events"), count(totals.audit_rows, "audit row", "audit rows"));
    let mut lines = vec![format!("{source}: restored and verified {events} and {rows}, as archived at {archived_at}")];
    lines.extend(totals.last_event_at.map(|time| format!("  the last event is from {}", as_time::text(time))));
    if *unpublished > 0 {
        lines.push(format!("  {} in the outbox", count(*unpublished, "event waits", "events wait")));
    }
    if !restored.keeps_positions {
        lines.push(
            "  its positions are new: give it an `archive` of its own, and make the tables with --rebuild".into(),
        );
    }
    lines.join("\n")
}

fn verified(report: &Report) -> String {
    let verdict = match report.findings.len() as u64 + report.unlisted {
        0 if report.checked.is_empty() => "nothing to verify".into(),
        0 => "sound".into(),
        findings => count(findings, "finding", "findings"),
    };
    let checked = report.checked.iter().map(|what| format!("  checked {what}"));
    let lines = [format!("{}: {verdict}", report.source)].into_iter().chain(checked).chain(report.lines());
    lines.collect::<Vec<_>>().join("\n")
}

/// For a run that logs, and that SIGTERM stops.
fn start(is_endless: bool, json: bool) -> std::io::Result<Patience> {
    process::log_to_standard_error(json);
    let patience = if is_endless { Patience::endless() } else { Patience::default() };
    process::stop_on_signal(patience.clone()).map(|()| patience)
}

fn say_each<T: serde::Serialize>(sources: &[T], json: bool, words: fn(&T) -> String) {
    say(match json {
        true => json!({ "sources": sources }).to_string(),
        false => sources.iter().map(words).collect::<Vec<_>>().join("\n"),
    });
}

fn verify(plan: &Arc<Plan>, means: &Means) -> Result<Vec<Report>, Box<dyn std::error::Error>> {
    let mut reports = Vec::new();
    for (index, source) in plan.sources.iter().enumerate() {
        let (report, (files, faults)) = (
            reports.push_mut(recovery::verify(plan, source, &Patience::default())?),
            foldline::compact::verify(plan, index, means)?,
        );
        report.checked.extend((files > 0).then(|| {
            format!("the checksums, counts and hashes of {}", count(files, "compacted file", "compacted files"))
        }));
        faults.into_iter().for_each(|fault| report.add(Finding::new("damaged", fault)));
    }
    // A log's own versions have been checked. Those of other sources can go on from one source to the next.
    if plan.sources.iter().any(|source| !source.is_log) {
        let report = reports.push_mut(Report::new("the aggregates"));
        match with_progress(|report| foldline_pipelines::versions::check(plan, means.clone(), report)) {
            Ok((counts, findings)) => {
                report.checked.push(format!(
                    "the versions of {}, {} of them repeats",
                    count(counts.deliveries, "record", "records"),
                    counts.duplicates
                ));
                findings.into_iter().for_each(|(kind, detail)| report.add(Finding::new(kind, detail)));
            }
            Err(Error::Source(error)) => report.add(Finding::new("unreadable", error.to_string())),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(reports)
}

pub fn run(recovery: Recovery) -> Outcome {
    match recovery {
        Recovery::Archive { file, once, json } => {
            let patience = start(!once, json)?;
            say_each(&foldline::archive(&Arc::new(file.load()?), &patience)?, json, archived);
            Ok(CLEAN)
        }
        Recovery::Restore { file, from, follow, json } => {
            let (patience, from) = (start(follow, json)?, from.as_deref().map(location).transpose()?);
            let outcome = recovery::restore(&Arc::new(file.load()?), from.as_ref(), follow, &patience)?;
            say(if json { serde_json::to_string(&outcome)? } else { restored(&outcome) });
            Ok(CLEAN)
        }
        Recovery::Verify { file, machine, json } => {
            let reports = verify(&Arc::new(file.load()?), &machine.means())?;
            say_each(&reports, json, verified);
            Ok(if reports.iter().all(|report| report.findings.is_empty()) { CLEAN } else { FINDINGS })
        }
    }
}
