//! What one epoch, and one compaction, makes of a table's entry in the manifest.

use arrow::datatypes::{Decimal256Type, DecimalType, i256};
use foldline_model::exact::Exact;
use foldline_model::types;
use foldline_plan::table::Table;
use foldline_stores::manifest::{ChangeFiles, ColumnEntry, TableEntry};

use super::data::Writer;
use super::encode::{self, Totals};
use crate::{Delta, SinkError};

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

pub(super) fn whole(writer: &Writer, table: &Table, rows: &Delta) -> Result<TableEntry, SinkError> {
    let mut entry = empty(table);
    count(&mut entry, table, 0, [(); 2].map(|()| encode::totals(table, &[])));
    let ChangeFiles { added, removed } =
        writer.append(table, rows, |rows, totals| count(&mut entry, table, rows, totals))?;
    assert!(removed.is_empty(), "a row was retracted more often than it was inserted");
    Ok(TableEntry { files: writer.or_empty(table, added)?, ..entry })
}

/// Only a compaction needs to know where a file starts.
fn plain(mut files: ChangeFiles) -> ChangeFiles {
    files.added.iter_mut().chain(&mut files.removed).for_each(|file| file.first_row = None);
    files
}

/// Changes are appended, unless merging them at once is cheap or is wanted anyway.
pub(super) fn changed(
    writer: &Writer,
    table: &Table,
    before: &TableEntry,
    changes: &Delta,
    is_last: bool,
) -> Result<TableEntry, SinkError> {
    let mut entry = before.clone();
    let is_small = entry.files.iter().map(|file| file.bytes).sum::<u64>() <= SMALL_BYTES;
    if entry.changes.is_empty() && (is_small || is_last) {
        writer.each_piece(changes, |piece| {
            entry.files = writer.rewrite(table, &entry.files, piece)?;
            let rows = piece.iter().map(|(_, copies)| copies as i64).sum();
            count(&mut entry, table, rows, piece.sides().map(|rows| encode::totals(table, &rows)));
            Ok(())
        })?;
    } else if !changes.is_empty() {
        let files = writer.append(table, changes, |rows, totals| count(&mut entry, table, rows, totals))?;
        entry.changes.push(plain(files));
    }
    Ok(entry)
}

/// Merges the appended changes into the table's files or, unless `is_full`, just with one another.
pub(super) fn compacted(
    writer: &Writer,
    table: &Table,
    before: &TableEntry,
    is_full: bool,
) -> Result<TableEntry, SinkError> {
    let (changes, mut entry) =
        (writer.read_changes(table, &before.changes)?, TableEntry { changes: Vec::new(), ..before.clone() });
    match is_full {
        true => writer.each_piece(&changes, |piece| {
            writer.rewrite(table, &entry.files, piece).map(|files| entry.files = files)
        })?,
        false => entry.changes.push(plain(writer.append(table, &changes, |_, _| {})?)),
    }
    Ok(entry)
}
