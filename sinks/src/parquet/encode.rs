//! A range of a table's rows as one Parquet file.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, i256};
use bytes::Bytes;
use foldline_model::{Arena, columns};
use foldline_plan::table::Table;
use parquet::errors::ParquetError;

use crate::Snapshot;

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 16 << 20;

/// The file, and the sum of each column's unscaled numbers.
pub(super) fn encode(
    table: &Table,
    snapshot: &Snapshot,
    rows: Range<usize>,
) -> Result<(Bytes, Vec<i256>), ParquetError> {
    let schema = Arc::new(Schema::new(table.fields.clone()));
    let mut writer = foldline_stores::parquet_writer(schema.clone())?;
    let (mut arena, mut totals) = (Arena::default(), vec![i256::ZERO; table.fields.len()]);
    for batch in snapshot.split(rows, BATCH_ROWS, BATCH_BYTES) {
        arena.reset();
        // Sorted rows lie all over memory. Copying them first lets the processor fetch many at once.
        let rows: Vec<_> = snapshot.rows(batch).map(|row| arena.bytes(row)).collect();
        let values = columns::transpose(rows.into_iter(), table.fields.len(), &arena);
        let mut arrays = Vec::new();
        for ((values, field), total) in values.iter().zip(&table.fields).zip(&mut totals) {
            arrays.push(columns::build(values, field.data_type())?);
            if field.data_type().is_numeric() {
                *total = values
                    .iter()
                    .filter_map(|value| value.as_exact())
                    .fold(*total, |total, value| total.wrapping_add(i256::from_i128(value)));
            }
        }
        writer.write(&RecordBatch::try_new(schema.clone(), arrays)?)?;
    }
    Ok((writer.into_inner()?.into(), totals))
}
