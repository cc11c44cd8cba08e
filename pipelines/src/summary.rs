//! What a run reports when it ends.

use std::collections::BTreeMap;

use foldline_model::row::Unpack;
use foldline_model::{Datum, Row, render};
use foldline_operators::counts::Counts;
use foldline_operators::findings::is_resolved;
use foldline_operators::reconcile::tolerated_type;
use foldline_plan::Plan;
use foldline_plan::sink::Findings;
use foldline_sinks::Snapshot;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    pub gaps: u64,
    pub unresolved_rejects: u64,
    pub breaks: u64,
    pub errors: u64,
    pub tolerated: Vec<Tolerated>,
    /// The number of rows of each table that was collected.
    pub tables: BTreeMap<String, u64>,
    pub warnings: Vec<String>,
    pub seconds: f64,
    /// The first row of each findings table that has an open one, with the names of its columns.
    #[serde(skip)]
    pub examples: Vec<(Findings, BTreeMap<String, String>)>,
}

/// The differences in one column that its tolerance let through.
#[derive(Debug, Serialize)]
pub struct Tolerated {
    pub reconciliation: String,
    pub column: String,
    pub count: u64,
    /// Of their absolute sizes, as text so that no digit is lost.
    pub sum: String,
}

impl Summary {
    /// `snapshots` holds the plan's outputs, then the tolerated differences.
    pub(crate) fn new(plan: &Plan, counts: Counts, snapshots: &[Snapshot]) -> Summary {
        let open = |kind: Findings| {
            let snapshot = &snapshots[kind as usize];
            snapshot
                .rows(0..snapshot.len())
                .filter(move |row| kind != Findings::Rejects || !is_resolved(&Row::new(row)))
        };
        let example = |kind: Findings| {
            let values = Unpack::new(open(kind).next()?).zip(kind.table().fields);
            Some((
                kind,
                values
                    .filter_map(|(value, field)| Some((field.name().clone(), render::text(value, field.data_type())?)))
                    .collect(),
            ))
        };
        let [gaps, unresolved_rejects, breaks, errors] = Findings::ALL.map(|kind| open(kind).count() as u64);
        Summary {
            counts,
            gaps,
            unresolved_rejects,
            breaks,
            errors,
            tolerated: tolerated(plan, &snapshots[plan.outputs.len()]),
            tables: plan
                .outputs
                .iter()
                .zip(snapshots)
                .map(|(output, snapshot)| (output.table.name.clone(), snapshot.len() as u64))
                .collect(),
            warnings: Vec::new(),
            seconds: 0.0,
            examples: Findings::ALL.into_iter().filter_map(example).collect(),
        }
    }

    pub fn has_findings(&self) -> bool {
        self.gaps + self.unresolved_rejects + self.breaks + self.errors > 0
    }
}

fn tolerated(plan: &Plan, differences: &Snapshot) -> Vec<Tolerated> {
    let mut totals = BTreeMap::<(usize, usize), (u64, Datum)>::new();
    for row in differences.rows(0..differences.len()) {
        let [Datum::Int(reconciliation), Datum::Int(column), size] = Unpack::new(row).collect::<Vec<_>>()[..] else {
            continue;
        };
        let (count, sum) = totals.entry((reconciliation as usize, column as usize)).or_insert((0, Datum::Null));
        *count += 1;
        *sum = match (*sum, size) {
            (Datum::Null, _) => size,
            (Datum::Float(sum), Datum::Float(size)) => Datum::Float(sum + size),
            (sum, _) => sum
                .as_exact()
                .and_then(|sum| sum.checked_add(size.as_exact()?))
                .map_or(Datum::Error("overflow"), Datum::exact),
        };
    }
    let describe = |((reconciliation, column), (count, sum)): ((usize, usize), (u64, Datum))| {
        let (name, column) =
            (&plan.reconciliations[reconciliation].name, &plan.reconciliations[reconciliation].columns[column]);
        let sum = render::text(sum, &tolerated_type(column)).unwrap_or_else(|| "overflow".into());
        Tolerated { reconciliation: name.clone(), column: column.name.clone(), count, sum }
    };
    totals.into_iter().map(describe).collect()
}
