//! Rows of the findings tables, in the column order of [`foldline_plan::sink::Findings`].

use foldline_model::records::Evidence;
use foldline_model::{Datum, Row};
use serde::{Deserialize, Serialize};

const RESOLVED_COLUMN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reason {
    Unreadable,
    Unrouted,
    Poison,
    Fork,
    RepeatedId,
}

pub(crate) fn optional(text: Option<&str>) -> Datum<'_> {
    text.map_or(Datum::Null, Datum::text)
}

/// A reject that is not resolved. `subject` is its aggregate, aggregate id, version and event id.
pub(crate) fn reject(reason: Reason, detail: &str, subject: [Datum; 4], evidence: &Evidence) -> Row {
    let reason = match reason {
        Reason::Unreadable => "unreadable",
        Reason::Unrouted => "unrouted",
        Reason::Poison => "poison",
        Reason::Fork => "fork",
        Reason::RepeatedId => "repeated_id",
    };
    let (position, raw) = (evidence.position(), evidence.raw());
    let verdict = [Datum::text(reason), Datum::text(detail), Datum::Bool(false)];
    Row::pack(verdict.into_iter().chain(subject).chain([evidence.source(), &position, &raw].map(Datum::text)))
}

pub(crate) fn resolved(reject: &Row) -> Row {
    Row::pack(
        reject
            .iter()
            .enumerate()
            .map(|(column, value)| if column == RESOLVED_COLUMN { Datum::Bool(true) } else { value }),
    )
}

pub fn is_resolved(reject: &Row) -> bool {
    reject.get(RESOLVED_COLUMN).is_true()
}

pub(crate) fn gap(aggregate: &str, id: Datum, missing_version: i64, parked: u32) -> Row {
    Row::pack([Datum::text(aggregate), id, Datum::Int(missing_version), Datum::Int(parked.into())])
}

pub(crate) fn error(view: &str, detail: &str, key: Option<&str>) -> Row {
    Row::pack([Datum::text(view), Datum::text(detail), optional(key)])
}
