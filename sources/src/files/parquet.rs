//! Reads Parquet a row group at a time, and only the column chunks that are needed.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use bytes::{Buf, Bytes};
use foldline_model::guard::guarded;
use foldline_model::records::{Positions, Records};
use futures::FutureExt;
use futures::future::try_join_all;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use super::{Fetched, Input, Request};
use crate::{BATCH_ROWS, Chunk, SourceError};

/// The first request takes this much of a file's end, which holds most footers and all of a small file.
const TAIL_BYTES: u64 = 64 << 10;
/// Column chunks nearer to each other than this share a request.
const GAP_BYTES: u64 = 16 << 10;

impl Input {
    /// Runs the Parquet library on this file's bytes, which may be corrupt in any way.
    fn parsing<T, E: ToString>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, SourceError> {
        guarded(work).map_err(|panic| self.unreadable(panic))?.map_err(|error| self.unreadable(error))
    }
}

/// The parts of a file that have been fetched, each with its offset.
struct Parts(Vec<(u64, Bytes)>);

impl Length for Parts {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(offset, bytes)| offset + bytes.len() as u64)
    }
}

impl Parts {
    fn from(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let (offset, bytes) = self.0.iter().rfind(|part| part.0 <= start).ok_or_else(outside)?;
        let skipped = (start - offset) as usize;
        if skipped.saturating_add(length) <= bytes.len() { Ok(bytes.slice(skipped..)) } else { Err(outside()) }
    }
}

fn outside() -> ParquetError {
    ParquetError::EOF("its footer points outside its data".into())
}

impl ChunkReader for Parts {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.from(start, 0).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.from(start, length).map(|bytes| bytes.slice(..length))
    }
}

/// The file's footer, and the bytes at its end that were fetched for it.
async fn footer(input: &Input) -> Result<(ParquetMetaData, Bytes), SourceError> {
    let size = input.file.bytes;
    let mut wanted = TAIL_BYTES.min(size);
    loop {
        let tail = input.store.get_range(&input.file, size - wanted..size).await?;
        let mut reader = ParquetMetaDataReader::new();
        let more = input.parsing(|| match reader.try_parse_sized(&tail, size) {
            Err(ParquetError::NeedMoreData(needed)) if (wanted + 1..=size).contains(&(needed as u64)) => {
                Ok(Some(needed as u64))
            }
            Err(ParquetError::NeedMoreData(_)) => {
                Err(ParquetError::EOF(format!("{size} bytes are too few for its footer")))
            }
            other => other.map(|()| None),
        })?;
        match more {
            Some(needed) => wanted = needed,
            None => return Ok((input.parsing(|| reader.finish())?, tail)),
        }
    }
}

/// The type in which to read a column: text without copying it, and INT96 in microseconds, which reach past 2262.
fn preferred(field: &FieldRef, leaves: &mut impl Iterator<Item = PhysicalType>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| preferred(field, leaves)).collect()),
        DataType::List(item) => DataType::List(preferred(item, leaves)),
        DataType::Map(entries, sorted) => DataType::Map(preferred(entries, leaves), *sorted),
        leaf => match (leaf, leaves.next()) {
            (_, Some(PhysicalType::INT96)) => DataType::Timestamp(TimeUnit::Microsecond, None),
            (DataType::Utf8, _) => DataType::Utf8View,
            (DataType::Binary, _) => DataType::BinaryView,
            _ => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

fn arrow_metadata(metadata: ParquetMetaData) -> Result<ArrowReaderMetadata, ParquetError> {
    let plain =
        ArrowReaderMetadata::try_new(Arc::new(metadata), ArrowReaderOptions::new().with_skip_arrow_metadata(true))?;
    let mut leaves = plain.parquet_schema().columns().iter().map(|column| column.physical_type());
    let fields: Vec<_> = plain.schema().fields().iter().map(|field| preferred(field, &mut leaves)).collect();
    ArrowReaderMetadata::try_new(
        plain.metadata().clone(),
        ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields))),
    )
}

/// Where the wanted columns of one row group lie.
fn ranges(
    metadata: &ParquetMetaData,
    group: usize,
    mask: &ProjectionMask,
    size: u64,
) -> Result<Vec<Range<u64>>, ParquetError> {
    let columns = metadata.row_group(group).columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
    let mut spans: Vec<_> = columns.map(|(_, column)| column.byte_range()).collect();
    spans.sort_unstable();
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for (start, length) in spans {
        let end = start.checked_add(length).filter(|end| *end <= size).ok_or_else(outside)?;
        match ranges.last_mut().filter(|last| start <= last.end + GAP_BYTES) {
            Some(last) => last.end = last.end.max(end),
            None => ranges.push(start..end),
        }
    }
    Ok(ranges)
}

/// One request for each row group.
pub(super) async fn requests(input: Arc<Input>) -> Result<Vec<Request<Fetched>>, SourceError> {
    let (metadata, tail) = footer(&input).await?;
    let row_counts: Vec<_> = metadata.row_groups().iter().map(|group| group.num_rows().max(0) as u64).collect();
    if row_counts.iter().all(|&rows| rows == 0) {
        return Ok(Vec::new());
    }
    let metadata = input.parsing(|| arrow_metadata(metadata))?;
    let names: Vec<_> = metadata.schema().fields().iter().map(|field| field.name().clone()).collect();
    let selected = input.select(&names)?;
    let mask = if input.needs.whole_record {
        ProjectionMask::all()
    } else {
        ProjectionMask::roots(metadata.parquet_schema(), selected)
    };

    let (size, mut first_row, mut requests) = (input.file.bytes, 1u64, Vec::new());
    let (tail_start, share) = (size - tail.len() as u64, size / row_counts.len() as u64);
    for (group, rows) in row_counts.into_iter().enumerate().filter(|(_, rows)| *rows > 0) {
        let ranges = input.parsing(|| ranges(metadata.metadata(), group, &mask, size))?;
        let bytes = ranges.iter().map(|range| range.end - range.start).sum();
        let (input, metadata, mask, tail) = (input.clone(), metadata.clone(), mask.clone(), tail.clone());
        let span = first_row..first_row.saturating_add(rows);
        first_row = span.end;
        let request = async move {
            let fetch = async |range: Range<u64>| match range.start >= tail_start {
                true => Ok((tail_start, tail.clone())),
                false => input.store.get_range(&input.file, range.clone()).await.map(|bytes| (range.start, bytes)),
            };
            let parts = Parts(try_join_all(ranges.into_iter().map(fetch)).await?);
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(parts, metadata);
            let builder = builder.with_projection(mask).with_row_groups(vec![group]).with_batch_size(BATCH_ROWS);
            Ok(Fetched::RowGroup(Chunk::new(batches(input.clone(), builder, span)?, share)))
        };
        requests.push((bytes, request.boxed()));
    }
    Ok(requests)
}

fn batches(
    input: Arc<Input>,
    builder: ParquetRecordBatchReaderBuilder<Parts>,
    mut rows: Range<u64>,
) -> Result<impl Iterator<Item = Result<Records, SourceError>>, SourceError> {
    let mut reader = input.parsing(|| builder.build())?;
    Ok(std::iter::from_fn(move || match input.parsing(|| reader.next().transpose()) {
        Ok(Some(batch)) => {
            let positions = Positions::From(rows.start);
            rows.start += batch.num_rows() as u64;
            Some(input.records(batch, positions))
        }
        Ok(None) if rows.start == rows.end => None,
        Ok(None) => Some(Err(input.unreadable("a row group does not hold the number of rows that the footer states"))),
        Err(error) => Some(Err(error)),
    }))
}
