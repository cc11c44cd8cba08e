//! What is known of the tables without holding them: their sizes, and the findings that are open.

use std::collections::BTreeMap;

use foldline_model::row::Unpack;
use foldline_model::{Datum, Row};
use foldline_operators::findings::is_resolved;
use foldline_plan::Plan;
use foldline_plan::sink::Findings as Kind;
use foldline_sinks::Delta;

use crate::ages::Ages;
use crate::gather::keys;
use crate::health::{Activity, Findings};

/// The columns of a reject before its raw record.
const REJECT_COLUMNS: usize = 9;

/// Rows with their copies.
#[derive(Default)]
pub(crate) struct Bag {
    pub rows: BTreeMap<Row, isize>,
    count: isize,
}

impl Bag {
    fn add(&mut self, row: Row, copies: isize) {
        self.count += copies;
        let left = self.rows.remove(&row).unwrap_or(0) + copies;
        self.rows.extend((left != 0).then_some((row, left)));
    }
}

pub(crate) struct Tally {
    /// For each output.
    pub rows: Vec<i64>,
    pub changes: Vec<u64>,
    pub ages: Ages,
    pub rejects: Bag,
    pub errors: Bag,
    pub tolerated: Bag,
}

impl Tally {
    pub fn new(plan: &Plan, ages: Ages) -> Tally {
        Tally {
            rows: keys(plan).map(|_| 0).collect(),
            changes: keys(plan).map(|_| 0).collect(),
            ages,
            rejects: Bag::default(),
            errors: Bag::default(),
            tolerated: Bag::default(),
        }
    }

    /// Takes an epoch's changes to the outputs and the tolerated differences, and gives those to the outputs' tables.
    pub fn update(&mut self, plan: &Plan, mut changes: Vec<Delta>, now: Option<i64>) -> std::io::Result<Vec<Delta>> {
        for tolerated in changes.pop().map(|tolerated| tolerated.whole()).transpose()?.iter() {
            tolerated.iter().for_each(|(row, copies)| self.tolerated.add(Row::new(row), copies));
        }
        changes[Kind::Errors as usize].whole()?.iter().for_each(|(row, copies)| self.errors.add(Row::new(row), copies));
        for (row, copies) in changes[Kind::Rejects as usize].whole()?.iter() {
            let row = Row::pack(Unpack::new(row).take(REJECT_COLUMNS).chain([Datum::Null]));
            if !is_resolved(&row) {
                self.rejects.add(row, copies);
            }
        }
        let aged = [Kind::Gaps as usize, Kind::Breaks as usize];
        let (keys, [gaps, breaks]) =
            (aged.map(|output| &plan.outputs[output].table.key[..]), aged.map(|output| changes[output].whole()));
        let tables = self.ages.update([&*gaps?, &*breaks?], keys, now);
        aged.into_iter()
            .zip(keys)
            .zip(tables)
            .for_each(|((output, key), table)| changes[output] = Delta::of(key, table));
        Ok(changes)
    }

    pub fn activity(&self, plan: &Plan) -> Vec<Activity> {
        let outputs = plan.outputs.iter().zip(&self.rows).zip(&self.changes);
        outputs.map(|((output, &rows), &changes)| Activity { name: output.table.name.clone(), rows, changes }).collect()
    }

    pub fn findings(&self) -> Findings {
        Findings {
            unresolved_rejects: self.rejects.count as u64,
            errors: self.errors.count as u64,
            ..self.ages.findings()
        }
    }

    pub fn example(&self, kind: Kind) -> Option<&Row> {
        match kind {
            Kind::Gaps | Kind::Breaks => self.ages.example(kind == Kind::Breaks),
            Kind::Rejects => self.rejects.rows.keys().next(),
            Kind::Errors => self.errors.rows.keys().next(),
        }
    }
}
