//! A Parquet file in a store, read a row group at a time, and only the column chunks that are needed.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use bytes::{Buf, Bytes};
use foldline_model::guard::guarded;
use foldline_stores::compacted::Sums;
use foldline_stores::{File, Store};
use futures::future::try_join_all;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use crate::{BATCH_ROWS, SourceError};

/// The first request takes this much of a file's end, which holds most footers and all of a small file.
const TAIL_BYTES: u64 = 64 << 10;
/// Column chunks nearer to each other than this share a request.
const GAP_BYTES: u64 = 16 << 10;

pub(crate) fn unreadable(store: &Store, file: &File, cause: impl ToString) -> SourceError {
    SourceError::Unreadable { file: store.location(&file.path).to_string(), cause: cause.to_string() }
}

/// Runs the Parquet library on a file's bytes, which may be corrupt in any way.
pub(crate) fn parsing<T, E: ToString>(
    store: &Store,
    file: &File,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, SourceError> {
    guarded(work).map_err(|panic| unreadable(store, file, panic))?.map_err(|error| unreadable(store, file, error))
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

async fn fetch(store: &Store, file: &File, sums: Option<&Sums>, range: Range<u64>) -> Result<Bytes, SourceError> {
    let Some(sums) = sums else { return Ok(store.get_range(file, range).await?) };
    let blocks = store.get_range(file, Sums::blocks(&range, file.bytes)).await?;
    sums.cut(&range, blocks).ok_or_else(|| unreadable(store, file, Sums::WRONG))
}

/// The file's footer, and the bytes at its end that were fetched for it.
async fn footer(store: &Store, file: &File, sums: Option<&Sums>) -> Result<(ParquetMetaData, Bytes), SourceError> {
    let size = file.bytes;
    let mut wanted = TAIL_BYTES.min(size);
    loop {
        let tail = fetch(store, file, sums, size - wanted..size).await?;
        let mut reader = ParquetMetaDataReader::new();
        let more = parsing(store, file, || match reader.try_parse_sized(&tail, size) {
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
            None => return Ok((parsing(store, file, || reader.finish())?, tail)),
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

pub(crate) fn arrow_metadata(metadata: ParquetMetaData) -> Result<ArrowReaderMetadata, ParquetError> {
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

pub(crate) struct Ranged {
    store: Store,
    file: File,
    pub metadata: ArrowReaderMetadata,
    /// The bytes at its end.
    tail: Bytes,
    sums: Option<Sums>,
}

impl Ranged {
    /// `None` if it has no rows, whatever its columns.
    pub async fn open(store: &Store, file: &File, sums: Option<Sums>) -> Result<Option<Arc<Ranged>>, SourceError> {
        let (metadata, tail) = footer(store, file, sums.as_ref()).await?;
        if metadata.row_groups().iter().all(|group| group.num_rows() <= 0) {
            return Ok(None);
        }
        let metadata = parsing(store, file, || arrow_metadata(metadata))?;
        Ok(Some(Arc::new(Ranged { store: store.clone(), file: file.clone(), metadata, tail, sums })))
    }

    /// The number of rows of each row group.
    pub fn groups(&self) -> Vec<u64> {
        self.metadata.metadata().row_groups().iter().map(|group| group.num_rows().max(0) as u64).collect()
    }

    fn ranges(&self, group: usize, mask: &ProjectionMask) -> Result<Vec<Range<u64>>, SourceError> {
        parsing(&self.store, &self.file, || ranges(self.metadata.metadata(), group, mask, self.file.bytes))
    }

    pub fn bytes(&self, group: usize, mask: &ProjectionMask) -> Result<u64, SourceError> {
        Ok(self.ranges(group, mask)?.iter().map(|range| range.end - range.start).sum())
    }

    /// Fetches a row group. Iterating decodes it.
    pub async fn read(
        self: Arc<Self>,
        group: usize,
        mask: ProjectionMask,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, SourceError>> + Send + use<>, SourceError> {
        let tail_start = self.file.bytes - self.tail.len() as u64;
        let fetch = async |range: Range<u64>| match range.start >= tail_start {
            true => Ok((tail_start, self.tail.clone())),
            false => fetch(&self.store, &self.file, self.sums.as_ref(), range.clone())
                .await
                .map(|bytes| (range.start, bytes)),
        };
        let parts = Parts(try_join_all(self.ranges(group, &mask)?.into_iter().map(fetch)).await?);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(parts, self.metadata.clone());
        let builder = builder.with_projection(mask).with_row_groups(vec![group]).with_batch_size(BATCH_ROWS);
        let mut reader = parsing(&self.store, &self.file, || builder.build())?;
        let mut left = self.metadata.metadata().row_group(group).num_rows();
        Ok(std::iter::from_fn(move || match parsing(&self.store, &self.file, || reader.next().transpose()) {
            Ok(Some(batch)) => {
                left -= batch.num_rows() as i64;
                Some(Ok(batch))
            }
            Ok(None) if left == 0 => None,
            Ok(None) => Some(Err(unreadable(
                &self.store,
                &self.file,
                "a row group does not hold the number of rows that the footer states",
            ))),
            Err(error) => Some(Err(error)),
        }))
    }
}
