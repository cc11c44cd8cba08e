//! Matches two collections by key, and keeps the list of their differences current.

use arrow::datatypes::DataType;
use foldline_model::exact::Exact;
use foldline_model::{Arena, Datum, Row, render};
use foldline_plan::reconcile::{Compared, Reconciliation};

use crate::Rows;
use crate::view::Stage;
use crate::view::per_key::{Group, per_key};

pub struct Reconciled<'scope> {
    /// Rows of the breaks table.
    pub breaks: Rows<'scope>,
    /// For each difference that a tolerance let through: the reconciliation's position, the column's, and its size.
    pub tolerated: Rows<'scope>,
}

/// Each side's rows are marked with its position as their first byte.
const EXPECTED: u8 = 0;
const ACTUAL: u8 = 1;

struct Judge {
    position: usize,
    name: String,
    key_types: Vec<DataType>,
    /// Of the compared columns, on each side.
    types: [Vec<DataType>; 2],
    columns: Vec<Compared>,
}

impl Judge {
    fn finding(&self, key: &[u8], kind: &str, column: Option<&str>, values: [Option<String>; 2]) -> Row {
        let key = render::key(Datum::Nested(key).items().zip(&self.key_types));
        let texts = [Some(&*self.name), key.as_deref(), Some(kind), column, values[0].as_deref(), values[1].as_deref()];
        Row::pack(texts.map(Datum::optional))
    }

    /// The break for a row that only one side has.
    fn lone(&self, key: &[u8], side: u8, values: &[u8]) -> Row {
        let shown = render::key(Datum::Nested(values).items().zip(&self.types[usize::from(side)]));
        if side == EXPECTED {
            self.finding(key, "missing", None, [shown, None])
        } else {
            self.finding(key, "unexpected", None, [None, shown])
        }
    }

    fn judge(&self, key: &[u8], rows: &Group, findings: &mut Vec<(Row, isize)>) {
        let count = |side: u8| rows.iter().filter(|row| row.0[0] == side).map(|row| row.1).sum::<isize>();
        match (count(EXPECTED), count(ACTUAL), rows) {
            (1, 1, [(expected, _), (actual, _)]) => self.compare(key, [&expected[1..], &actual[1..]], findings),
            (0..=1, 0..=1, [(row, _)]) => findings.push((self.lone(key, row[0], &row[1..]), 1)),
            (expected, actual, _) => {
                let counts =
                    [expected, actual].map(|count| Some(format!("{count} row{}", if count == 1 { "" } else { "s" })));
                findings.push((self.finding(key, "duplicate_key", None, counts), 1));
            }
        }
    }

    fn compare(&self, key: &[u8], rows: [&[u8]; 2], findings: &mut Vec<(Row, isize)>) {
        let arena = Arena::default();
        let pairs = Datum::Nested(rows[0]).items().zip(Datum::Nested(rows[1]).items());
        for (index, (column, values)) in self.columns.iter().zip(pairs).enumerate() {
            let values = <[Datum; 2]>::from(values);
            let [expected, actual] = [0, 1].map(|side| column.converts[side].apply(values[side], &arena));
            if expected == actual && !expected.is_error() {
                continue;
            }
            let size = match (expected, actual) {
                (Datum::Float(expected), Datum::Float(actual)) => Some(Datum::Float((actual - expected).abs())),
                _ => expected
                    .as_exact()
                    .zip(actual.as_exact())
                    .and_then(|(expected, actual)| actual.checked_sub(expected)?.checked_abs())
                    .map(Datum::exact),
            };
            let finding =
                match size.filter(|size| column.tolerance.as_ref().is_some_and(|tolerance| *size <= tolerance.get())) {
                    Some(size) => Row::pack([Datum::Int(self.position as i64), Datum::Int(index as i64), size]),
                    None => self.finding(
                        key,
                        "mismatch",
                        Some(&column.name),
                        [0, 1].map(|side| render::text(values[side], &self.types[side][index])),
                    ),
                };
            findings.push((finding, 1));
        }
    }
}

/// The type of the sum of a column's tolerated differences.
pub fn tolerated_type(column: &Compared) -> DataType {
    Exact::of(&column.common_type).map_or(DataType::Float64, |exact| DataType::Decimal128(38, exact.scale))
}

pub fn reconcile<'scope>(
    plan: &Reconciliation,
    position: usize,
    expected: Option<Stage<'scope>>,
    actual: Stage<'scope>,
) -> Reconciled<'scope> {
    let (key_width, holder) = (plan.key_types.len(), actual.blame.holder.clone());
    let judge = Judge {
        position,
        name: plan.name.clone(),
        key_types: plan.key_types.clone(),
        types: [expected.as_ref().unwrap_or(&actual), &actual].map(|side| side.types[key_width..].into()),
        columns: plan.columns.clone(),
    };
    let findings = match expected {
        None => actual.keyed(key_width).map(move |(key, values)| judge.lone(&key, ACTUAL, &values)),
        Some(expected) => {
            let [expected, actual] = [(expected, EXPECTED), (actual, ACTUAL)].map(|(stage, side)| {
                stage.keyed(key_width).map(move |(key, values)| (key, Row::concat(&[side], &values)))
            });
            per_key("Reconcile", expected.concat(actual), holder, move |key, rows, findings| {
                judge.judge(key, rows, findings)
            })
        }
    };
    let is_break = |finding: &Row| finding.get(0).as_bytes().is_some();
    Reconciled {
        breaks: findings.clone().filter(is_break),
        tolerated: findings.filter(move |finding| !is_break(finding)),
    }
}
