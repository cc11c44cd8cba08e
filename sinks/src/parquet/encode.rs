//! A table's rows as one Parquet file, and back.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, i256};
use bytes::Bytes;
use foldline_model::{Arena, Datum, columns};
use foldline_plan::table::Table;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 16 << 20;

/// The sum of each column's unscaled numbers.
pub(super) type Totals = Vec<i256>;

/// Cuts rows into as few even parts of at most `most_rows` rows, and about `most_bytes` bytes, as it can.
pub(super) fn split<'a, 'b>(mut rows: &'a [&'b [u8]], most_rows: usize, most_bytes: usize) -> Vec<&'a [&'b [u8]]> {
    let (mut parts, even) = (Vec::new(), rows.len().div_ceil(rows.len().div_ceil(most_rows).max(1)));
    while !rows.is_empty() {
        let mut size = 0;
        let fits = |row: &&&[u8]| {
            size += row.len();
            size - row.len() < most_bytes
        };
        let count = rows.iter().take(even).take_while(fits).count();
        parts.extend(rows.split_off(..count));
    }
    parts
}

/// Hands the rows to `take` as columns, a batch at a time.
fn scan<E>(table: &Table, rows: &[&[u8]], mut take: impl FnMut(&[&[Datum]]) -> Result<(), E>) -> Result<Totals, E> {
    let (mut arena, mut totals) = (Arena::default(), vec![i256::ZERO; table.fields.len()]);
    for batch in split(rows, BATCH_ROWS, BATCH_BYTES) {
        arena.reset();
        // Sorted rows lie all over memory. Copying them first lets the processor fetch many at once.
        let rows: Vec<_> = batch.iter().map(|row| arena.bytes(row)).collect();
        let values = columns::transpose(rows.into_iter(), table.fields.len(), &arena);
        for ((values, _), total) in
            values.iter().zip(&table.fields).zip(&mut totals).filter(|((_, field), _)| field.data_type().is_numeric())
        {
            *total = values
                .iter()
                .filter_map(|value| value.as_exact())
                .fold(*total, |total, value| total.wrapping_add(i256::from_i128(value)));
        }
        take(&values)?;
    }
    Ok(totals)
}

pub(super) fn totals(table: &Table, rows: &[&[u8]]) -> Totals {
    let Ok(totals) = scan(table, rows, |_| Ok::<_, std::convert::Infallible>(()));
    totals
}

pub(super) fn encode(table: &Table, rows: &[&[u8]]) -> Result<(Bytes, Totals), ParquetError> {
    let schema = Arc::new(Schema::new(table.fields.clone()));
    let mut writer = foldline_stores::parquet_writer(schema.clone())?;
    let totals = scan(table, rows, |values| {
        let arrays = values.iter().zip(&table.fields).map(|(values, field)| columns::build(values, field.data_type()));
        writer.write(&RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_, _>>()?)?)
    })?;
    Ok((writer.into_inner()?.into(), totals))
}

pub(super) fn decode(file: Bytes, take: &mut dyn FnMut(&[u8])) -> Result<(), ParquetError> {
    let (mut arena, mut packed) = (Arena::default(), Vec::new());
    for batch in ParquetRecordBatchReaderBuilder::try_new(file)?.with_batch_size(BATCH_ROWS / 4).build()? {
        let batch = batch?;
        arena.reset();
        let values: Vec<_> =
            batch.columns().iter().map(|array| columns::read(array, 0..batch.num_rows(), &arena)).collect();
        for row in 0..batch.num_rows() {
            packed.clear();
            values.iter().for_each(|column| column[row].pack(&mut packed));
            take(&packed);
        }
    }
    Ok(())
}
