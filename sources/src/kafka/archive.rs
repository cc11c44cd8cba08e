//! Reads from the archive what it has of the offsets that are wanted.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Int32Type, Int64Type};
use arrow::error::ArrowError;
use bytes::Bytes;
use foldline_model::records::{Origin, Position, Positions, Records};
use foldline_stores::archive::{self, Archive, Commit, OffsetRange};
use foldline_stores::position::Offsets;
use foldline_stores::{ReadAhead, at_once, block_on};
use futures::FutureExt;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use super::KafkaSource;
use crate::{BATCH_ROWS, Piece, SourceError, Take};

/// The columns of the archive from here on are a message's own.
const MESSAGE_COLUMN: usize = 3;
/// About the size of a commit's files, which bounds how many are fetched ahead.
const COMMIT_BYTES: u64 = 8 << 20;

/// The offsets to read of each partition.
type Wanted = HashMap<u32, Range<i64>>;
/// A file, and one of its row groups.
type RowGroup = (Bytes, ArrowReaderMetadata, usize);

fn batches((bytes, metadata, group): RowGroup) -> Vec<Result<RecordBatch, ArrowError>> {
    let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata);
    builder
        .with_row_groups(vec![group])
        .with_batch_size(BATCH_ROWS)
        .build()
        .map_or_else(|error| vec![Err(error.into())], Iterator::collect)
}

/// The wanted messages of some row groups, in the order of their offsets.
fn records(origin: &Arc<Origin>, groups: Vec<RowGroup>, wanted: &Wanted) -> Result<Vec<Records>, ArrowError> {
    let is_sorted = groups.len() == 1;
    let batches = groups.into_iter().flat_map(batches).collect::<Result<Vec<_>, _>>()?;
    let mut rows = Vec::new();
    for (index, batch) in batches.iter().enumerate() {
        let (partitions, offsets) =
            (batch.column(1).as_primitive::<Int32Type>(), batch.column(2).as_primitive::<Int64Type>());
        let places = (0..offsets.len()).map(|row| (partitions.value(row) as u32, offsets.value(row), (index, row)));
        rows.extend(
            places.filter(|(partition, offset, _)| wanted.get(partition).is_some_and(|wanted| wanted.contains(offset))),
        );
    }
    if !is_sorted {
        rows.sort_unstable();
    }
    let own: Vec<_> = (MESSAGE_COLUMN..archive::schema().fields().len()).collect();
    let batches = batches.iter().map(|batch| batch.project(&own)).collect::<Result<Vec<_>, _>>()?;
    let records = |rows: &[(u32, i64, (usize, usize))]| {
        let picked: Vec<_> = rows.iter().map(|row| row.2).collect();
        let first = picked[0].0;
        let batch = match picked.iter().copied().eq((0..batches[first].num_rows()).map(|row| (first, row))) {
            true => batches[first].clone(),
            false => interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &picked)?,
        };
        let positions = rows.iter().map(|&(partition, offset, _)| Position { partition, number: offset as u64 });
        Ok(Records::new(origin.clone(), batch, Positions::Each(positions.collect())))
    };
    rows.chunks(BATCH_ROWS).map(records).collect()
}

impl KafkaSource {
    /// Whether an archive that reaches `offsets` holds something that is still to be read.
    fn is_behind(&self, offsets: &Offsets, until: Option<&Offsets>) -> bool {
        offsets.iter().any(|(topic, stored)| {
            let mut wanted =
                stored.next.iter().enumerate().map(|(partition, end)| (self.wanted(topic, partition, until), *end));
            wanted.any(|(wanted, end)| wanted.start < wanted.end.min(end))
        })
    }

    /// `last` is the number of the archive's last commit, and `end` how far that reaches.
    pub(super) fn read_archive(
        &mut self,
        archive: &Archive,
        (last, end): (u64, &Offsets),
        until: Option<&Offsets>,
        take: Take,
    ) -> Result<ControlFlow<()>, SourceError> {
        if !self.is_behind(end, until) {
            return Ok(ControlFlow::Continue(()));
        }
        let mut search = 1..last;
        while !search.is_empty() {
            let middle = search.start.midpoint(search.end);
            search = if self.is_behind(&block_on(archive.commit(middle))?.offsets, until) {
                search.start..middle
            } else {
                middle + 1..search.end
            };
        }
        let fetch = |number| {
            let archive = archive.clone();
            let request = async move {
                let mut commit = archive.commit(number).await?;
                commit.files.retain(|file| !file.path.starts_with(archive::AUDIT));
                let reads: Vec<_> = commit.files.iter().map(|file| archive.file(file)).collect();
                Ok::<_, SourceError>((at_once(reads).await?, commit))
            };
            (COMMIT_BYTES, request.boxed())
        };
        for fetched in ReadAhead::new((search.start..=last).map(fetch)) {
            let (files, commit) = fetched?;
            if self.read_commit(&commit, &files, until, take)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            if !self.is_behind(end, until) {
                break;
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn read_commit(
        &mut self,
        commit: &Commit,
        files: &[Bytes],
        until: Option<&Offsets>,
        take: Take,
    ) -> Result<ControlFlow<()>, SourceError> {
        for origin in self.origins.clone() {
            let (topic, mut wanted) = (&origin.file, Wanted::new());
            for range in commit.ranges.iter().filter(|range| range.topic == *topic) {
                self.pass_over(
                    topic,
                    range.partition,
                    range.from.min(self.wanted(topic, range.partition, until).end),
                    take,
                )?;
                let Range { start, end } = self.wanted(topic, range.partition, until);
                wanted
                    .extend((start < end.min(range.to)).then_some((range.partition as u32, start..end.min(range.to))));
            }
            let own: Vec<_> =
                commit.files.iter().zip(files).filter(|(file, _)| file.topic == *topic && !wanted.is_empty()).collect();
            let unreadable = {
                let file = format!("the archive of `{topic}`");
                move |cause: ArrowError| SourceError::Unreadable { file: file.clone(), cause: cause.to_string() }
            };
            let mut groups: Vec<RowGroup> = Vec::new();
            for (_, bytes) in &own {
                let metadata =
                    ArrowReaderMetadata::load(*bytes, ArrowReaderOptions::new().with_schema(archive::schema()));
                let metadata = metadata.map_err(|error| unreadable(error.into()))?;
                groups.extend(
                    (0..metadata.metadata().num_row_groups())
                        .map(|group| (Bytes::clone(bytes), metadata.clone(), group)),
                );
            }
            let mut counts = HashMap::new();
            let ranges = commit.ranges.iter().filter(|range| range.topic == *topic);
            let is_whole = |range: &OffsetRange| {
                wanted.get(&(range.partition as u32)).is_none_or(|wanted| *wanted == (range.from..range.to))
            };
            if ranges.clone().all(is_whole) {
                counts.extend(ranges.map(|range| (range.partition as u32, range.messages)));
            } else {
                for records in records(&origin, groups.clone(), &wanted).map_err(&unreadable)? {
                    (0..records.batch.num_rows())
                        .for_each(|row| *counts.entry(records.position(row).partition).or_default() += 1);
                }
            }
            // The files of several days must be merged. Those of one can go to different workers, a row group each.
            let shares: Vec<_> =
                groups.chunks(if own.len() == 1 { 1 } else { groups.len().max(1) }).map(<[_]>::to_vec).collect();
            let size = wanted.values().map(|wanted| (wanted.end - wanted.start) as u64).sum::<u64>()
                / shares.len().max(1) as u64;
            for share in shares {
                let (origin, wanted, unreadable) = (origin.clone(), wanted.clone(), unreadable.clone());
                let batches = std::iter::once(share).flat_map(move |share| match records(&origin, share, &wanted) {
                    Ok(records) => records.into_iter().map(Ok).collect(),
                    Err(error) => vec![Err(unreadable(error))],
                });
                if take(Piece::Chunk(self.chunk(batches, size))).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            for (partition, read) in wanted {
                let Some(at) = self.at.get_mut(topic) else { continue };
                at.next[partition as usize] = read.end;
                at.messages[partition as usize] += counts.get(&partition).unwrap_or(&0);
            }
        }
        Ok(take(self.reached()))
    }
}
