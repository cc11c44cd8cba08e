//! What one epoch, and one compaction, makes of a table's entry in the manifest.

use arrow::datatypes::{Decimal256Type, DecimalType, i256};
use foldline_model::exact::Exact;
use foldline_model::types;
use foldline_plan::table::Table;
use foldline_stores::manifest::{ColumnEntry, TableEntry};

use super::data::Writer;
use super::encode::{self, Totals};
use crate::{Changes, SinkError};

/// A table whose files have at most this size is written anew for each change.
const SMALL_BYTES: u64 = 256 << 10;

pub(super) fn empty(table: &Table) -> TableEntry {
    let column = |field: &arrow::datatypes::FieldRef| ColumnEntry {
        name: field.name().clone(),
        type_name: types::name(field.data_type()),
    };
    TableEntry {
        name: table.name.clone(),
        rows: 0,
        columns: table.fields.iter().map(column).collect(),
        key: table.key.iter().map(|&column| table.fields[column].name().clone()).collect(),
        control_totals: Default::default(),
        files: Vec::new(),
        changes: Vec::new(),
    }
}

fn count(entry: &mut TableEntry, table: &Table, rows: i64, [plus, minus]: [Totals; 2]) {
    entry.rows = entry.rows.saturating_add_signed(rows);
    for (column, field) in table.fields.iter().enumerate() {
        let Some(Exact { scale, .. }) = Exact::of(field.data_type()) else { continue };
        let total = entry.control_totals.entry(field.name().clone()).or_default();
        let before = i256::from_string(&total.replace('.', "")).unwrap_or_default();
        let after = before.wrapping_add(plus[column]).wrapping_sub(minus[column]);
        *total = Decimal256Type::format_decimal(after, Decimal256Type::MAX_PRECISION, scale);
    }
}

pub(super) fn whole(writer: &Writer, table: &Table, rows: &Changes) -> Result<TableEntry, SinkError> {
    let [rows, retracted] = rows.sides();
    assert!(retracted.is_empty(), "a row was retracted more often than it was inserted");
    let (files, totals) = writer.whole(table, &rows)?;
    let mut entry = TableEntry { files, ..empty(table) };
    count(&mut entry, table, rows.len() as i64, [totals, encode::totals(table, &[])]);
    Ok(entry)
}

/// Changes are appended, unless merging them at once is cheap or is wanted anyway.
pub(super) fn changed(
    writer: &Writer,
    table: &Table,
    before: &TableEntry,
    changes: &Changes,
    is_last: bool,
) -> Result<TableEntry, SinkError> {
    let mut entry = before.clone();
    if changes.is_empty() {
        return Ok(entry);
    }
    let is_small = entry.files.iter().map(|file| file.bytes).sum::<u64>() <= SMALL_BYTES;
    let totals = if entry.changes.is_empty() && (is_small || is_last) {
        entry.files = writer.rewrite(table, &entry.files, changes)?;
        changes.sides().map(|rows| encode::totals(table, &rows))
    } else {
        let (files, totals) = writer.append(table, changes)?;
        entry.changes.push(files);
        totals
    };
    count(&mut entry, table, changes.iter().map(|(_, copies)| copies as i64).sum(), totals);
    Ok(entry)
}

/// Merges the appended changes into the table's files or, unless `is_full`, just with one another.
pub(super) fn compacted(
    writer: &Writer,
    table: &Table,
    before: &TableEntry,
    is_full: bool,
) -> Result<TableEntry, SinkError> {
    let changes = writer.read_changes(table, &before.changes)?;
    Ok(match is_full {
        true => {
            TableEntry { files: writer.rewrite(table, &before.files, &changes)?, changes: Vec::new(), ..before.clone() }
        }
        false => TableEntry { changes: vec![writer.append(table, &changes)?.0], ..before.clone() },
    })
}
