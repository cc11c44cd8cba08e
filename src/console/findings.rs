//! Gaps, breaks and rejects as of the last commit, and their repairs.

use foldline::repairs::{Repair, Version};
use foldline::{Inspection, Reject, health};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::input::{self, Input, Page, required};
use super::{Console, problem, refused, reply};
use crate::http::{Problem, Reply};
use crate::operate;

/// Gaps are counted by whether they are younger than these, in seconds.
const AGES: [i64; 5] = [10, 60, 600, 3600, 86_400];
/// How much of a record is shown.
const SHOWN_BYTES: usize = 128 << 10;

fn inspect(console: &Console) -> Result<Inspection, Box<Problem>> {
    console.serving().and_then(Inspection::of).map_err(problem)
}

pub(super) fn gaps(console: &Console, input: &Input) -> Reply {
    let [after, limit] = input.parameters(["after", "limit"])?;
    let (page, gaps, now) = (Page::new(after, limit)?, inspect(console)?.gaps(), health::now());
    let mut counts = [0; AGES.len() + 1];
    for gap in &gaps {
        counts[AGES.partition_point(|age| age * 1000 <= now - gap.since.unwrap_or(now))] += 1;
    }
    let ages =
        counts.iter().enumerate().map(|(index, count)| json!({ "under_seconds": AGES.get(index), "count": count }));
    let mut body = page.of(&gaps, |gap| json!(gap));
    body["ages"] = ages.collect();
    reply(body)
}

pub(super) fn breaks(console: &Console, input: &Input) -> Reply {
    let [after, limit] = input.parameters(["after", "limit"])?;
    reply(Page::new(after, limit)?.of(&inspect(console)?.breaks(), |each| json!(each)))
}

fn without_record(reject: &Reject) -> Value {
    let mut object = json!(reject);
    object.as_object_mut().map(|members| members.remove("raw"));
    object
}

pub(super) fn rejects(console: &Console, input: &Input) -> Reply {
    let [after, limit, all] = input.parameters(["after", "limit", "all"])?;
    let all =
        all.map_or(Ok(false), |text| text.parse()).map_err(|_| Problem::invalid("`all` must be true or false"))?;
    reply(Page::new(after, limit)?.of(&operate::find_rejects(&inspect(console)?, None, all), without_record))
}

pub(super) fn reject(console: &Console, input: &Input) -> Reply {
    let [id] = input.parameters(["id"])?;
    let id = required("id", id)?;
    let found = operate::find_rejects(&inspect(console)?, Some(&id), true).pop();
    let mut reject =
        found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "not_found", "there is no such reject"))?;
    let is_cut = reject.raw.len() > SHOWN_BYTES;
    reject.raw.truncate(reject.raw.floor_char_boundary(SHOWN_BYTES));
    let mut body = json!(reject);
    body["is_cut"] = is_cut.into();
    reply(body)
}

fn record(inspection: &Inspection, repair: Repair, reason: &str) -> Reply {
    reply(json!({ "repair": inspection.record(repair, reason).map_err(problem)? }))
}

pub(super) fn redrive(console: &Console, input: &Input) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        ids: Option<Vec<String>>,
        record: Option<String>,
        #[serde(default)]
        reason: String,
    }
    let body: Body = input.body()?;
    let (ids, inspection) = (body.ids.map(input::ids).transpose()?.unwrap_or_default(), inspect(console)?);
    let repair = operate::redrive(&inspection, ids, body.record).map_err(Problem::invalid)?;
    record(&inspection, repair.ok_or_else(|| refused("there is no unresolved poison"))?, &body.reason)
}

pub(super) fn dismiss(console: &Console, input: &Input) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        ids: Vec<String>,
        reason: String,
    }
    let Body { ids, reason } = input.body()?;
    let (rejects, reason) = (input::ids(ids)?, input::reason(&reason)?);
    record(&inspect(console)?, Repair::Dismiss { rejects }, &reason)
}

pub(super) fn skip(console: &Console, input: &Input) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        aggregate: String,
        aggregate_id: String,
        version: i64,
        reason: String,
    }
    let Body { aggregate, aggregate_id, version, reason } = input.body()?;
    let reason = input::reason(&reason)?;
    record(&inspect(console)?, Repair::Skip(Version { aggregate, aggregate_id, version }), &reason)
}
