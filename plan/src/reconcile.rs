//! A reconciliation: two queries, matched by key and compared column by column.

use std::time::Duration;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::convert::Convert;
use foldline_model::exact::{Exact, Rounding, parse_any};
use foldline_model::types;
use foldline_model::{Cell, Datum, Expr};

use crate::aggregate::Aggregate;
use crate::document::Entry;
use crate::mistake::Problem;
use crate::relation::{Input, Relation, Step};
use crate::sql::{Catalog, Query};
use crate::table::View;
use crate::view::{find_column, read_key};

#[derive(Debug)]
pub struct Reconciliation {
    pub name: String,
    /// Both sides have the key's columns, in `key_types`, and then the compared ones in their own types.
    /// Without an expected side, every actual row is a break.
    pub expected: Option<Relation>,
    pub actual: Relation,
    pub key_types: Vec<DataType>,
    pub columns: Vec<Compared>,
    /// How long a break may last in a running pipeline before it is an alarm.
    pub grace: Duration,
}

#[derive(Clone, Debug)]
pub struct Compared {
    pub name: String,
    /// The type in which the values are compared, and how the expected and the actual one get there.
    pub common_type: DataType,
    pub converts: [Convert; 2],
    /// The largest difference that is let through, in the common type.
    pub tolerance: Option<Cell>,
}

impl Reconciliation {
    pub(crate) fn read(entry: Entry, aggregates: &[Aggregate], catalog: &Catalog) -> Option<Reconciliation> {
        let section = entry.section(&["expected", "actual", "key", "tolerance", "grace"]);
        let grace = section.get("grace").and_then(|entry| entry.parse(crate::declare::duration)).unwrap_or_default();
        let plan = |entry: Entry| entry.parse(Query::parse)?.plan(entry, aggregates, catalog);
        let expected = section.get("expected").map(plan);
        let key = if expected.is_some() { section.require("key", "key = [\"id\"]") } else { section.get("key") };
        let (actual, fields) = section.require("actual", "actual = \"SELECT …\"").and_then(plan)?;
        let key = key.map(|key| read_key(key, &fields)).unwrap_or_default();
        let (expected, expected_fields) = match expected {
            Some(planned) => planned.map(|(relation, fields)| (Some(relation), fields))?,
            None => (None, fields.clone()),
        };

        let mut order = key.clone();
        order.extend((0..fields.len()).filter(|column| !key.contains(column)));
        let lone = |own: &[FieldRef], other: &[FieldRef], side: &str| {
            for field in own.iter().filter(|field| find_column(field.name(), other).is_err()) {
                entry.fail(
                    format!("only `{side}` has the column `{}`", field.name()),
                    "both sides need the same names; rename with AS",
                );
            }
        };
        lone(&fields, &expected_fields, "actual");
        lone(&expected_fields, &fields, "expected");
        let expected_order: Vec<_> = order
            .iter()
            .map(|&column| find_column(fields[column].name(), &expected_fields).ok())
            .collect::<Option<_>>()?;
        let pairs = expected_order.iter().zip(&order);
        let compared: Vec<_> =
            pairs.map(|(&expected, &actual)| compare(entry, &expected_fields[expected], &fields[actual])).collect();
        let mut keys: Vec<_> = compared.into_iter().collect::<Option<_>>()?;
        let mut columns = keys.split_off(key.len());

        for entry in section.entries("tolerance") {
            let Some(column) = columns.iter_mut().find(|column| column.name == types::fold_case(entry.name)) else {
                let problem =
                    Problem::unknown("compared column", entry.name, columns.iter().map(|column| &column.name));
                entry.fail(problem.message, problem.hint);
                continue;
            };
            column.tolerance = entry.digits().and_then(|digits| entry.check(tolerance(&digits, &column.common_type)));
        }

        let arrange = |relation: Relation, order: &[usize], side: usize| {
            let columns = order.iter().enumerate().map(|(position, &column)| match keys.get(position) {
                Some(key) => (Expr::column(column).convert(key.converts[side].clone()), key.common_type.clone()),
                None => (Expr::column(column), relation.types[column].clone()),
            });
            let (exprs, types): (_, Vec<_>) = columns.unzip();
            relation.map(exprs, types.clone()).then(Step::Check { key: (0..keys.len()).collect() }, types)
        };
        Some(Reconciliation {
            name: entry.name.into(),
            expected: expected.map(|relation| arrange(relation, &expected_order, 0)),
            actual: arrange(actual, &order, 1),
            key_types: keys.into_iter().map(|key| key.common_type).collect(),
            columns,
            grace,
        })
    }

    pub(crate) fn reads(&self, views: &[View]) -> Vec<Input> {
        let mut reads = Vec::new();
        self.expected.iter().chain([&self.actual]).for_each(|relation| relation.add_reads(views, &mut reads));
        reads
    }

    pub(crate) fn relations(&mut self) -> impl Iterator<Item = &mut Relation> {
        self.expected.iter_mut().chain([&mut self.actual])
    }
}

fn compare(entry: Entry, expected: &FieldRef, actual: &FieldRef) -> Option<Compared> {
    let (left, right) = (expected.data_type(), actual.data_type());
    let common_type =
        types::widen(left, right).or_else(|| (left.is_numeric() && right.is_numeric()).then_some(DataType::Float64));
    let compared = common_type.and_then(|common_type| {
        let converts = [Convert::between(left, &common_type)?, Convert::between(right, &common_type)?];
        Some(Compared { name: actual.name().clone(), common_type, converts, tolerance: None })
    });
    if compared.is_none() {
        let message = format!(
            "`{}` is {} in `expected` and {} in `actual`",
            actual.name(),
            types::name(left),
            types::name(right)
        );
        entry.fail(message, "CAST one side to the other's type");
    }
    compared
}

fn tolerance(digits: &str, data_type: &DataType) -> Result<Cell, Problem> {
    let wrong = || Problem::new("a tolerance is a number, zero or more", "write it as in \"0.01\"");
    let (value, scale) = parse_any(digits.trim().as_bytes()).filter(|(value, _)| *value >= 0).ok_or_else(wrong)?;
    match Exact::of(data_type) {
        // Differences are whole units of the type, so a finer tolerance is as good as the unit below it.
        Some(exact) => Rounding::Down
            .divide(value, 1, i64::from(exact.scale) - scale)
            .map(|units| Cell::new(Datum::exact(units)))
            .ok_or_else(wrong),
        None if data_type.is_floating() => digits.trim().parse().map(Cell::Float).map_err(|_| wrong()),
        None => Err(Problem::new(format!("a {} has no tolerance", types::name(data_type)), "only numbers do")),
    }
}
