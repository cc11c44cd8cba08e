//! What a run reports when it ends.

use std::collections::BTreeMap;
use std::time::Duration;

use foldline_model::{Datum, render};
use foldline_operators::counts::Counts;
use foldline_operators::reconcile::tolerated_type;
use foldline_plan::Plan;
use foldline_plan::sink::Findings;
use serde::Serialize;

use crate::tally::{Bag, Tally};

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    /// If the run has checkpoints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    /// Whether the generation has ever reached the end of its input.
    #[serde(skip)]
    pub has_caught_up: bool,
    /// The deliveries that a checkpoint did not have yet.
    pub new_deliveries: u64,
    pub gaps: u64,
    pub unresolved_rejects: u64,
    pub breaks: u64,
    pub errors: u64,
    pub tolerated: Vec<Tolerated>,
    /// The number of rows of each table that was collected.
    pub tables: BTreeMap<String, u64>,
    pub seconds: f64,
    /// What the processes of a cluster have sent one another. One that is not the first knows only its own, and no count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exchanged_bytes: Option<u64>,
    /// A row of each findings table that has an open one, with the names of its columns.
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
    pub(crate) fn new(plan: &Plan, [earlier, counts]: [Counts; 2], tally: &Tally, took: Duration) -> Summary {
        let example = |kind: Findings| {
            let values = tally.example(kind)?.iter().zip(kind.table().fields);
            Some((
                kind,
                values
                    .filter_map(|(value, field)| Some((field.name().clone(), render::text(value, field.data_type())?)))
                    .collect(),
            ))
        };
        let findings = tally.findings();
        Summary {
            counts,
            new_deliveries: counts.deliveries.saturating_sub(earlier.deliveries),
            gaps: findings.gaps,
            unresolved_rejects: findings.unresolved_rejects,
            breaks: findings.breaks.iter().map(|breaks| breaks.count).sum(),
            errors: findings.errors,
            tolerated: tolerated(plan, &tally.tolerated),
            tables: plan
                .outputs
                .iter()
                .zip(&tally.rows)
                .map(|(output, rows)| (output.table.name.clone(), *rows as u64))
                .collect(),
            seconds: took.as_secs_f64(),
            exchanged_bytes: None,
            generation: None,
            has_caught_up: false,
            examples: Findings::ALL.into_iter().filter_map(example).collect(),
        }
    }

    pub(crate) fn of_follower(sent: u64) -> Summary {
        Summary { exchanged_bytes: Some(sent), ..Summary::default() }
    }

    pub fn has_findings(&self) -> bool {
        self.gaps + self.unresolved_rejects + self.breaks + self.errors > 0
    }
}

fn tolerated(plan: &Plan, differences: &Bag) -> Vec<Tolerated> {
    let mut totals = BTreeMap::<(usize, usize), (u64, Datum)>::new();
    for row in differences.rows.iter().flat_map(|(row, copies)| std::iter::repeat_n(row, *copies as usize)) {
        let [Datum::Int(reconciliation), Datum::Int(column), size] = row.iter().collect::<Vec<_>>()[..] else {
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
