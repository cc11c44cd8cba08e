//! The commands that look at rejects and record repairs.

use std::io::Read;
use std::path::Path;

use foldline::repairs::{Repair, Version};
use foldline::{Inspection, Reject};
use foldline_model::limits::RECORD_BYTES;

use crate::arguments::Operation;
use crate::report::{count, note, printable, say};
use crate::{CLEAN, Outcome};

fn subject(reject: &Reject) -> String {
    let version = reject.version.map(|version| format!("version {version}"));
    let parts: Vec<_> =
        [&reject.aggregate, &reject.aggregate_id, &version].into_iter().flatten().map(|part| printable(part)).collect();
    parts.join(" ")
}

fn line(reject: &Reject) -> String {
    let resolution = reject
        .resolution
        .as_ref()
        .map(|resolution| format!(" (resolved: {})", printable(resolution)))
        .unwrap_or_default();
    format!(
        "{}  {}  {}  {}  {}{resolution}",
        reject.id,
        reject.reason,
        subject(reject),
        printable(&reject.position),
        printable(&reject.detail)
    )
}

/// The one with this id, or else the unresolved ones or `all`.
pub fn find_rejects(inspection: &Inspection, id: Option<&str>, all: bool) -> Vec<Reject> {
    let mut rejects = inspection.rejects();
    rejects.retain(|reject| id.map_or(all || !reject.resolved, |id| reject.id == id));
    rejects
}

/// Without `ids` it is of all unresolved poison, and `None` if there is none.
pub fn redrive(inspection: &Inspection, ids: Vec<String>, record: Option<String>) -> Result<Option<Repair>, String> {
    if let Some(record) = record {
        let [reject] = <[_; 1]>::try_from(ids).map_err(|_| "a record corrects one reject, so give one id")?;
        return Ok(Some(Repair::Correct { reject, record }));
    }
    let poison = || find_rejects(inspection, None, false).into_iter().filter(|reject| reject.reason == "poison");
    let rejects = if ids.is_empty() { poison().map(|reject| reject.id).collect() } else { ids };
    Ok((!rejects.is_empty()).then_some(Repair::Redrive { rejects }))
}

fn rejects(inspection: &Inspection, id: Option<String>, all: bool, raw: bool, json: bool) -> Outcome {
    let rejects = find_rejects(inspection, id.as_deref(), all);
    match (&id, rejects.first()) {
        (Some(id), None) => {
            return Err(format!("there is no reject {id:?}\n  hint: `foldline rejects CONFIG --all` lists them").into());
        }
        (Some(_), Some(reject)) if raw => say(reject.raw.clone()),
        (Some(_), Some(reject)) if !json => {
            let record: String =
                reject.raw.chars().filter(|letter| !letter.is_control() || letter.is_whitespace()).collect();
            say(format!("{}\nfrom the source `{}`:\n{record}", line(reject), reject.source));
        }
        (None, None) => note(if all { "There are no rejects" } else { "There are no unresolved rejects" }.into()),
        _ => rejects.iter().for_each(|reject| {
            say(if json { serde_json::to_string(reject).unwrap_or_default() } else { line(reject) })
        }),
    }
    Ok(CLEAN)
}

/// Without the byte-order mark and the last line break that an editor may add.
fn read_record(path: &Path) -> Result<String, String> {
    let (mut text, failed) = (String::new(), |error| format!("cannot read {}: {error}", path.display()));
    let file = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(std::fs::File::open(path).map_err(failed)?);
    file.take(RECORD_BYTES as u64 + 1).read_to_string(&mut text).map_err(failed)?;
    match text.trim_matches(['\r', '\n']) {
        _ if text.len() > RECORD_BYTES => {
            Err(format!("{} is larger than the limit of {} MiB for a record", path.display(), RECORD_BYTES >> 20))
        }
        "" => Err(format!("{} is empty", path.display())),
        record => Ok(record.into()),
    }
}

pub fn run(operation: Operation) -> Outcome {
    let (Operation::Rejects { file, .. }
    | Operation::Redrive { file, .. }
    | Operation::Skip { file, .. }
    | Operation::Dismiss { file, .. }) = &operation;
    let inspection = Inspection::open(file.load()?)?;
    let (repair, reason) = match operation {
        Operation::Rejects { id, all, raw, json, .. } => return rejects(&inspection, id, all, raw, json),
        Operation::Redrive { ids, record, reason, .. } => {
            let Some(repair) = redrive(&inspection, ids, record.as_deref().map(read_record).transpose()?)? else {
                say("There is no unresolved poison, so nothing was recorded".into());
                return Ok(CLEAN);
            };
            (repair, reason)
        }
        Operation::Skip { aggregate, aggregate_id, version, reason, .. } => {
            (Repair::Skip(Version { aggregate, aggregate_id, version }), reason)
        }
        Operation::Dismiss { parked: Some(place), reason, .. } => {
            let version = place[2].parse().map_err(|_| format!("{:?} is not a version", place[2]))?;
            (
                Repair::DismissParked(Version { aggregate: place[0].clone(), aggregate_id: place[1].clone(), version }),
                reason,
            )
        }
        Operation::Dismiss { ids, reason, .. } => (Repair::Dismiss { rejects: ids }, reason),
    };
    let subjects = match &repair {
        Repair::Redrive { rejects } | Repair::Dismiss { rejects } => {
            format!(", for {}", count(rejects.len() as u64, "reject", "rejects"))
        }
        _ => String::new(),
    };
    let number = inspection.record(repair, &reason)?;
    say(format!(
        "Recorded repair {number}{subjects}. A running pipeline applies it within seconds; otherwise the next replay or run does."
    ));
    Ok(CLEAN)
}
