//! Reads a pipeline's last commit without disturbing whoever writes it.

use std::sync::Arc;

use foldline_model::evidence::Evidence;
use foldline_model::{Datum, Row, render};
use foldline_operators::SavedReject;
use foldline_operators::saved::{self, Kind};
use foldline_plan::Plan;
use foldline_stores::Patience;

use serde::Serialize;

use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Shelf};
use crate::generation::{Generation, Generations};
use crate::journal::Journal;
use crate::{Error, ages, restore};

#[derive(Serialize)]
pub struct Reject {
    pub id: String,
    pub reason: String,
    pub detail: String,
    pub resolved: bool,
    pub resolution: Option<String>,
    pub aggregate: Option<String>,
    pub aggregate_id: Option<String>,
    pub version: Option<i64>,
    pub event_id: Option<String>,
    pub source: String,
    pub position: String,
    pub raw: String,
    #[serde(skip)]
    pub(crate) evidence: Option<Evidence>,
}

#[derive(Debug, Serialize)]
pub struct Gap {
    pub aggregate: String,
    pub aggregate_id: String,
    pub missing_version: i64,
    /// In milliseconds since 1970.
    pub since: Option<i64>,
}

/// All breaks of one key. What differs is in `foldline_breaks`, which a checkpoint does not keep.
#[derive(Debug, Serialize)]
pub struct Break {
    pub name: String,
    pub key: Option<String>,
    /// In milliseconds since 1970.
    pub since: Option<i64>,
    pub alarm: bool,
}

pub struct Inspection {
    pub(crate) plan: Arc<Plan>,
    pub(crate) folder: Folder,
    pub(crate) manifest: Manifest,
    findings: Vec<u8>,
    pub(crate) journal: Journal,
}

fn text(row: &Row, column: usize) -> Option<String> {
    row.get(column).as_bytes().map(render::escape_invalid)
}

fn number(row: &Row, column: usize) -> Option<i64> {
    row.get(column).as_exact().map(|number| number as i64)
}

impl Inspection {
    pub fn open(plan: Plan) -> Result<Inspection, Error> {
        Inspection::of(Generations::open(&plan.into(), &Patience::default())?.serving()?)
    }

    pub fn of(Generation { plan, folder, .. }: Generation) -> Result<Inspection, Error> {
        let read = |manifest: Manifest| {
            let [findings, steps] =
                [Shelf::Findings, Shelf::Steps].map(|shelf| folder.read_merged(&manifest, shelf, |_| true));
            let journal = Journal::load(&steps?, manifest.read.steps_taken);
            Ok(Inspection { plan: plan.clone(), folder: folder.clone(), manifest, findings: findings?, journal })
        };
        folder.with_latest(read)?.ok_or_else(|| Error::no_checkpoint(&folder))
    }

    /// By aggregate and version.
    pub fn rejects(&self) -> Vec<Reject> {
        let layouts = restore::layouts(&self.findings);
        let saved = saved::entries(&self.findings)
            .filter(|entry| entry.kind == Kind::Reject)
            .filter_map(|entry| SavedReject::load(entry.value));
        let reject = |SavedReject { row, evidence, .. }: SavedReject| {
            let [reason, detail, source, position, raw, id] =
                [0, 1, 7, 8, 9, 10].map(|column| text(&row, column).unwrap_or_default());
            let [aggregate, aggregate_id, event_id, resolution] = [3, 4, 6, 11].map(|column| text(&row, column));
            let (resolved, version, evidence) =
                (row.get(2).is_true(), number(&row, 5), Evidence::load(evidence, &layouts));
            Reject {
                id,
                reason,
                detail,
                resolved,
                resolution,
                aggregate,
                aggregate_id,
                version,
                event_id,
                source,
                position,
                raw,
                evidence,
            }
        };
        let mut rejects: Vec<_> = saved.map(reject).collect();
        rejects.sort_by_cached_key(|reject| {
            (reject.aggregate.clone(), reject.aggregate_id.clone(), reject.version, reject.position.clone())
        });
        rejects
    }

    /// The oldest first.
    pub fn gaps(&self) -> Vec<Gap> {
        let gap = |(identity, (since, _)): (Row, (Option<i64>, bool))| {
            let (aggregate, aggregate_id, missing_version) =
                (text(&identity, 1)?, text(&identity, 2)?, number(&identity, 3)?);
            (number(&identity, 0)? == ages::GAP).then_some(Gap {
                aggregate,
                aggregate_id,
                missing_version,
                since: since.map(|since| since / 1000),
            })
        };
        let mut gaps: Vec<_> = ages::load(&self.findings).filter_map(gap).collect();
        gaps.sort_by(|left, right| (left.since, &left.aggregate_id).cmp(&(right.since, &right.aggregate_id)));
        gaps
    }

    /// By reconciliation and key.
    pub fn breaks(&self) -> Vec<Break> {
        let each = |(identity, (since, alarm)): (Row, (Option<i64>, bool))| {
            let (name, key, since) = (text(&identity, 1)?, text(&identity, 2), since.map(|since| since / 1000));
            (number(&identity, 0)? != ages::GAP).then_some(Break { name, key, since, alarm })
        };
        let mut breaks: Vec<_> = ages::load(&self.findings).filter_map(each).collect();
        breaks.sort_by(|left, right| (&left.name, &left.key).cmp(&(&right.name, &right.key)));
        breaks
    }

    /// `place` is an aggregate id and a version.
    pub(crate) fn is_parked(&self, aggregate: &str, place: &[Datum; 2]) -> bool {
        let (root, key) = (saved::root(aggregate), Row::pack(*place));
        saved::entries(&self.findings)
            .any(|entry| (entry.kind, entry.root, entry.key) == (Kind::Parked, root, &key[..]))
    }
}
