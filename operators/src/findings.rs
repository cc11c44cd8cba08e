//! Rows of the findings tables, in the column order of [`foldline_plan::sink::Findings`].
//!
//! The dataflow has no clock, so gaps and breaks leave it without the columns about their age.

use foldline_model::evidence::Evidence;
use foldline_model::{Datum, Row};
use serde::{Deserialize, Serialize};

const RESOLVED_COLUMN: usize = 2;
const AGGREGATE_ID_COLUMN: usize = 4;
const RESOLUTION_COLUMN: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reason {
    Unreadable,
    Unrouted,
    Poison,
    Fork,
    RepeatedId,
    /// An operator took it out of the parking lot.
    Dismissed,
}

/// A reject that is not resolved. `subject` is its aggregate, aggregate id, version and event id.
pub(crate) fn reject(id: u64, reason: Reason, detail: &str, subject: [Datum; 4], evidence: &Evidence) -> Row {
    let reason = match reason {
        Reason::Unreadable => "unreadable",
        Reason::Unrouted => "unrouted",
        Reason::Poison => "poison",
        Reason::Fork => "fork",
        Reason::RepeatedId => "repeated_id",
        Reason::Dismissed => "dismissed",
    };
    let (position, raw, id) = (evidence.position(), evidence.raw(), format!("{id:016x}"));
    let verdict = [Datum::text(reason), Datum::text(detail), Datum::Bool(false)];
    Row::pack(
        verdict
            .into_iter()
            .chain(subject)
            .chain([evidence.source(), &position, &raw, &id].map(Datum::text))
            .chain([Datum::Null]),
    )
}

pub(crate) fn parse_id(id: &str) -> Option<u64> {
    u64::from_str_radix(id, 16).ok()
}

pub(crate) fn resolved(reject: &Row, resolution: &str) -> Row {
    Row::pack(reject.iter().enumerate().map(|(column, value)| match column {
        RESOLVED_COLUMN => Datum::Bool(true),
        RESOLUTION_COLUMN => Datum::text(resolution),
        _ => value,
    }))
}

pub(crate) fn aggregate(reject: &Row) -> Datum<'_> {
    reject.get(AGGREGATE_ID_COLUMN - 1)
}

pub(crate) fn aggregate_id(reject: &Row) -> Datum<'_> {
    reject.get(AGGREGATE_ID_COLUMN)
}

pub(crate) fn is_poison(reject: &Row) -> bool {
    reject.get(0) == Datum::text("poison")
}

pub fn is_resolved(reject: &Row) -> bool {
    reject.get(RESOLVED_COLUMN).is_true()
}

pub(crate) fn gap(aggregate: &str, id: Datum, missing_version: i64, parked: u32) -> Row {
    Row::pack([Datum::text(aggregate), id, Datum::Int(missing_version), Datum::Int(parked.into())])
}

pub(crate) fn error(view: &str, detail: &str, key: Option<&str>) -> Row {
    Row::pack([Datum::text(view), Datum::text(detail), Datum::optional(key)])
}
