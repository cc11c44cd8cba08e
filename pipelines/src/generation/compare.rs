//! Compares one table of two generations, row for row, in bounded memory.

use std::sync::Arc;

use arrow::datatypes::{DataType, Decimal256Type, DecimalType, i256};
use foldline_model::budget::{Budget, Share};
use foldline_model::convert::Convert;
use foldline_model::exact::Exact;
use foldline_model::row::Unpack;
use foldline_model::{Arena, Datum, Row, render, types};
use foldline_plan::table::Table;
use foldline_sinks::{Delta, Spool};
use serde::Serialize;

use super::obstacles::Obstacles;
use crate::Error;

/// A count or a control total, in the serving generation and in the candidate.
#[derive(Debug, Serialize)]
pub struct Measure {
    pub name: String,
    pub serving: Option<String>,
    pub candidate: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct TableReport {
    pub name: String,
    /// The rows, and then the total of each exact column. For a state table, the first of those is of its versions.
    pub measures: Vec<Measure>,
    /// Rows that only the serving generation has, that only the candidate has, and that both have with other values.
    pub missing: u64,
    pub extra: u64,
    pub changed: u64,
    /// The columns that both have, and in which no row differs.
    pub identical_columns: Vec<String>,
}

/// A column that both sides have, in a type that holds the values of both.
struct Shared {
    name: String,
    data_type: DataType,
    sides: [(usize, Convert); 2],
    changed: u64,
    example: String,
}

fn shared([before, after]: [&Table; 2], obstacles: &mut Obstacles) -> Vec<Shared> {
    let (find, table) =
        (|table: &Table, name: &String| table.fields.iter().position(|field| field.name() == name), &before.name);
    for field in after.fields.iter().filter(|field| find(before, field.name()).is_none()) {
        obstacles.add(format!("new-column:{table}.{}", field.name()), types::name(field.data_type()));
    }
    let each = before.fields.iter().enumerate().filter_map(|(own, field)| {
        let (name, from) = (field.name(), field.data_type());
        let Some(other) = find(after, name) else {
            obstacles.add(format!("dropped-column:{table}.{name}"), types::name(from));
            return None;
        };
        let to = after.fields[other].data_type();
        if types::name(from) != types::name(to) {
            obstacles
                .add(format!("retyped:{table}.{name}"), format!("from {} to {}", types::name(from), types::name(to)));
        }
        let data_type = types::widen(from, to).or(Convert::between(from, &types::TEXT).map(|_| types::TEXT))?;
        let sides = [(own, Convert::between(from, &data_type)?), (other, Convert::between(to, &data_type)?)];
        Some(Shared { name: name.clone(), data_type, sides, changed: 0, example: String::new() })
    });
    each.collect()
}

pub(super) struct Comparison<'a> {
    pub budget: &'a Arc<Budget>,
    pub obstacles: &'a mut Obstacles,
    /// Rows of the evidence: a table, a key, a kind, a column, and what each side has.
    pub differences: &'a mut Spool,
}

impl Comparison<'_> {
    /// Gives `take` each row, and returns the table's measures.
    fn scan(
        &self,
        (table, rows): (&Table, &Delta),
        mut take: impl FnMut(&[Datum], isize) -> std::io::Result<()>,
    ) -> Result<Vec<(String, String)>, Error> {
        let exact: Vec<_> = table
            .fields
            .iter()
            .enumerate()
            .filter_map(|(column, field)| Some((column, Exact::of(field.data_type())?.scale)))
            .collect();
        let (mut count, mut totals) = (0, vec![i256::ZERO; exact.len()]);
        for piece in rows.pieces(self.budget) {
            let (piece, mut values) = (piece?, Vec::new());
            for (row, copies) in piece.iter() {
                values.clear();
                values.extend(Unpack::new(row));
                count += copies;
                for (total, (column, _)) in totals.iter_mut().zip(&exact) {
                    let value = i256::from_i128(values[*column].as_exact().unwrap_or(0));
                    *total = total.wrapping_add(if copies == 1 {
                        value
                    } else {
                        value.wrapping_mul(i256::from_i128(copies as i128))
                    });
                }
                take(&values, copies)?;
            }
        }
        let total = |(total, (column, scale)): (i256, (usize, i8))| {
            (
                format!("sum of {}", table.fields[column].name()),
                Decimal256Type::format_decimal(total, Decimal256Type::MAX_PRECISION, scale),
            )
        };
        Ok([("rows".into(), count.to_string())].into_iter().chain(totals.into_iter().zip(exact).map(total)).collect())
    }

    fn note(&mut self, texts: [Option<&str>; 6]) -> std::io::Result<()> {
        self.differences.push(&Row::pack(texts.map(Datum::optional)), 1);
        Spool::keep_within([&mut *self.differences], self.budget.share(Share::Rows), self.budget)
    }

    /// `rows` are those of one key that the sides do not share: the serving generation's with negative copies.
    fn judge(
        &mut self,
        report: &mut TableReport,
        columns: &mut [Shared],
        key_width: usize,
        rows: &[(Row, isize)],
    ) -> std::io::Result<()> {
        let show =
            |row: &Row, columns: &[Shared]| render::key(row.iter().zip(columns.iter().map(|column| &column.data_type)));
        let key = rows.first().and_then(|(row, _)| show(row, &columns[..key_width]));
        if let [(before, -1), (after, 1)] | [(after, 1), (before, -1)] = rows {
            report.changed += 1;
            for (column, values) in
                columns.iter_mut().zip(before.iter().zip(after.iter())).filter(|(_, values)| values.0 != values.1)
            {
                let [before, after] = [values.0, values.1].map(|value| render::text(value, &column.data_type));
                if column.changed == 0 {
                    let [before, after] = [&before, &after].map(|text| text.as_deref().unwrap_or("NULL"));
                    let key = key.as_ref().map(|key| format!("{key}: ")).unwrap_or_default();
                    column.example = format!("{key}{before} becomes {after}");
                }
                column.changed += 1;
                self.note([
                    Some(&report.name),
                    key.as_deref(),
                    Some("changed"),
                    Some(&column.name),
                    before.as_deref(),
                    after.as_deref(),
                ])?;
            }
            return Ok(());
        }
        for (row, copies) in rows {
            let (text, is_extra) = (show(row, columns), *copies > 0);
            *(if is_extra { &mut report.extra } else { &mut report.missing }) += copies.unsigned_abs() as u64;
            let (kind, sides) =
                if is_extra { ("extra", [None, text.as_deref()]) } else { ("missing", [text.as_deref(), None]) };
            (0..copies.abs()).try_for_each(|_| {
                self.note([Some(&report.name), key.as_deref(), Some(kind), None, sides[0], sides[1]])
            })?;
        }
        Ok(())
    }

    /// A table that only one side has is measured, and nothing more.
    pub fn compare(&mut self, name: &str, sides: [Option<(&Table, &Delta)>; 2]) -> Result<TableReport, Error> {
        let (mut columns, mut key_width) = (Vec::new(), None);
        if let [Some((before, _)), Some((after, _))] = sides {
            columns = shared([before, after], self.obstacles);
            let [key, other] = [before, after]
                .map(|table| table.key.iter().map(|&column| table.fields[column].name()).collect::<Vec<_>>());
            if key == other
                && (before.is_unique || !key.is_empty())
                && key.iter().all(|name| columns.iter().any(|column| column.name == **name))
            {
                columns.sort_by_key(|column| key.iter().position(|name| **name == column.name).unwrap_or(usize::MAX));
                key_width = Some(key.len());
            }
        } else {
            self.obstacles
                .add(format!("{}-table:{name}", if sides[0].is_none() { "new" } else { "dropped" }), String::new());
        }
        // Rows that both sides have cancel.
        let key_width = key_width.unwrap_or(columns.len());
        let (mut left, mut measures) = (Spool::new(&(0..key_width).collect::<Vec<_>>()), [Vec::new(), Vec::new()]);
        let (mut arena, mut packed, mut pushed, is_paired) =
            (Arena::default(), Vec::new(), 0u32, sides.iter().all(Option::is_some));
        for (side, table) in sides.into_iter().enumerate().filter_map(|(side, table)| Some((side, table?))) {
            measures[side] = self.scan(table, |values, copies| {
                if !is_paired {
                    return Ok(());
                }
                packed.clear();
                columns.iter().for_each(|Shared { sides, .. }| {
                    sides[side].1.apply(values[sides[side].0], &arena).pack(&mut packed)
                });
                left.push(&packed, if side == 0 { -copies } else { copies });
                pushed = pushed.wrapping_add(1);
                if !pushed.is_multiple_of(256) {
                    return Ok(());
                }
                arena.reset();
                Spool::keep_within([&mut left], self.budget.share(Share::Rows), self.budget)
            })?;
        }
        let (mut report, mut group) =
            (TableReport { name: name.into(), ..TableReport::default() }, Vec::<(Row, isize)>::new());
        for piece in left.finish().pieces(self.budget) {
            for (row, copies) in piece?.iter() {
                let is_same =
                    |first: &(Row, isize)| first.0.iter().take(key_width).eq(Unpack::new(row).take(key_width));
                if !group.first().is_none_or(is_same) {
                    self.judge(&mut report, &mut columns, key_width, &std::mem::take(&mut group))?;
                }
                group.push((Row::new(row), copies));
            }
        }
        self.judge(&mut report, &mut columns, key_width, &group)?;
        for (kind, count) in [("missing", report.missing), ("extra", report.extra)].into_iter().filter(|own| own.1 > 0)
        {
            self.obstacles.add(format!("{kind}-rows:{name}"), format!("{count} of them"));
        }
        for Shared { name: column, changed, example, .. } in columns {
            match changed {
                0 => report.identical_columns.push(column),
                _ => self
                    .obstacles
                    .add(format!("changed:{name}.{column}"), format!("in {changed} of the rows, such as {example}")),
            }
        }
        for (side, (name, value)) in
            measures.into_iter().enumerate().flat_map(|(side, all)| all.into_iter().map(move |own| (side, own)))
        {
            let known = report.measures.iter().position(|own| own.name == name).unwrap_or_else(|| {
                report.measures.push(Measure { name, serving: None, candidate: None });
                report.measures.len() - 1
            });
            *(if side == 0 { &mut report.measures[known].serving } else { &mut report.measures[known].candidate }) =
                Some(value);
        }
        Ok(report)
    }
}
