//! `foldline status`.

use std::time::Duration;

use foldline::health::{self, Status};
use foldline::{Inspection, Plan};
use indicatif::HumanDuration;

use crate::report::{count, outcomes, printable, say};
use crate::{CLEAN, FINDINGS, Outcome};

/// How many gaps are named.
const GAPS: usize = 10;

fn since(time: Option<i64>) -> String {
    let spell = |time: i64| {
        let moment = chrono::DateTime::from_timestamp_millis(time)?.to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        Some(format!(
            " since {moment} ({})",
            HumanDuration(Duration::from_millis((health::now() - time).max(0) as u64))
        ))
    };
    time.and_then(spell).unwrap_or_default()
}

fn lines(status: &Status, inspection: &Inspection) -> Vec<String> {
    let Status { pipeline, epoch, counts, findings, .. } = status;
    let mut lines = vec![
        format!("{pipeline} is at epoch {epoch}{}", since(status.committed_at)),
        format!("  {}: {}", count(counts.deliveries, "delivery", "deliveries"), outcomes(counts)),
    ];
    for lag in &status.sources {
        let behind =
            if lag.files > 0 { count(lag.files, "file", "files") } else { count(lag.events, "offset", "offsets") };
        let idle = if status.ready { "" } else { "; is `foldline run` running, and can it commit?" };
        lines.push(match lag.since {
            None => format!("the source `{}` is current", lag.name),
            time => format!("the source `{}` is {behind} behind, with no commit{}{idle}", lag.name, since(time)),
        });
    }
    lines.extend(
        status.troubles.iter().map(|trouble| format!("{}{}: {}", trouble.subject, since(trouble.since), trouble.cause)),
    );
    if findings.gaps > 0 {
        let rejects = inspection.rejects();
        lines.push(count(findings.gaps, "gap", "gaps"));
        for gap in inspection.gaps().iter().take(GAPS) {
            let place = (Some(&gap.aggregate), Some(&gap.aggregate_id), Some(gap.missing_version));
            let poison = rejects.iter().find(|reject| {
                !reject.resolved && (reject.aggregate.as_ref(), reject.aggregate_id.as_ref(), reject.version) == place
            });
            let why = poison.map_or("it has not arrived".into(), |reject| {
                format!("it is the reject {}: {}", reject.id, printable(&reject.detail))
            });
            let id = printable(&gap.aggregate_id);
            lines.push(format!(
                "  {} {id} waits for version {}{}: {why}",
                gap.aggregate,
                gap.missing_version,
                since(gap.since)
            ));
        }
    }
    if findings.unresolved_rejects > 0 {
        lines.push(format!(
            "{}; see `foldline rejects`",
            count(findings.unresolved_rejects, "unresolved reject", "unresolved rejects")
        ));
    }
    for breaks in findings.breaks.iter().filter(|breaks| breaks.count > 0) {
        let total = count(breaks.count, "break", "breaks");
        lines.push(format!(
            "{}: {total}{}, {} past the grace; see foldline_breaks",
            breaks.name,
            since(breaks.since),
            breaks.alarms
        ));
    }
    if findings.errors > 0 {
        lines.push(format!("{}; see foldline_errors", count(findings.errors, "error", "errors")));
    }
    lines
}

pub fn run(plan: Plan, json: bool) -> Outcome {
    let inspection = Inspection::open(plan)?;
    let status = inspection.status();
    say(if json { serde_json::to_string(&status)? } else { lines(&status, &inspection).join("\n") });
    let findings = &status.findings;
    let alarms = findings.gaps
        + findings.unresolved_rejects
        + findings.errors
        + findings.breaks.iter().map(|breaks| breaks.alarms).sum::<u64>();
    Ok(if status.ready && alarms == 0 { CLEAN } else { FINDINGS })
}
