//! Collects messages into files, and commits those to an archive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::TimestampMicrosecondType;
use foldline_model::records::Records;
use foldline_plan::log::Archiving;
use foldline_sinks::parquet::scripts;
use foldline_sources::{Piece, Watch};
use foldline_stores::archive::{self, AUDIT, Archive, ArchiveFile, ArchivedLog, Commit, OffsetRange, STAGING};
use foldline_stores::log::audit::Row;
use foldline_stores::log::versioned;
use foldline_stores::position::{Mark, Offsets};
use foldline_stores::series::{checksum, token};
use foldline_stores::{Patience, Store, block_on, parquet_writer};
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;

use super::Archived;
use crate::Error;

/// A commit is made early once its messages have this many bytes, or their files are this many.
const COMMIT_BYTES: usize = 256 << 20;
const COMMIT_FILES: usize = 64;
/// Row groups are what the workers of a replay share out.
const ROW_GROUP_BYTES: usize = 16 << 20;
const MICROSECONDS_A_DAY: i64 = 86_400_000_000;
/// The days from 1970 to the end of 9999.
const LAST_DAY: i64 = 2_932_896;

/// A file that is being written, with its messages and the bytes of its open row group.
type Open = (ArrowWriter<Vec<u8>>, u64, usize);

pub(super) struct Archiver {
    archive: Archive,
    pub watch: Option<Arc<dyn Watch>>,
    /// If commands write the source.
    pub log: Option<ArchivedLog>,
    interval: Duration,
    number: u64,
    pub done: Archived,
    /// How far it has read, and where the next commit's ranges start.
    pub at: Offsets,
    from: Offsets,
    /// By topic and day.
    files: BTreeMap<(String, i64), Open>,
    /// By topic and partition.
    counts: BTreeMap<(String, u32), u64>,
    bytes: usize,
    began: Instant,
    is_at_mark: bool,
}

pub(super) fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::Workers(format!("cannot encode the archive's messages: {cause}"))
}

/// Deletes what killed runs have staged for the commits up to `number`.
fn sweep(store: &Store, number: u64) -> Result<(), Error> {
    let is_dead = |path: &str| {
        path[STAGING.len() + 1..]
            .split('-')
            .next()
            .and_then(|commit| commit.parse().ok())
            .is_some_and(|commit: u64| commit <= number)
    };
    block_on(store.delete_all(
        block_on(store.list(STAGING))?.into_iter().map(|file| file.path).filter(|path| is_dead(path)).collect(),
    ))?;
    store.remove_leftovers(STAGING, &is_dead);
    Ok(())
}

impl Archiver {
    /// Finishes what an earlier run left.
    pub fn open(
        source: &str,
        archiving: &Archiving,
        log: Option<ArchivedLog>,
        patience: &Patience,
    ) -> Result<Archiver, Error> {
        let store = Store::open(&archiving.location, patience)?;
        let archive = Archive::new(store.clone());
        let (number, last): (_, Commit) = block_on(archive.0.latest())?.unwrap_or_default();
        let is_own = |log: &ArchivedLog| last.offsets.get(&log.events).is_some_and(|events| events.id == log.id);
        if number > 0 && !log.as_ref().map_or(last.log.is_none(), is_own) {
            return Err(Error::refused(
                format!("{} is the archive of another log than `{source}`", archiving.location),
                "give the source a new `archive`; if its log has been lost, `foldline restore` brings it back from this one",
            ));
        }
        block_on(archive.settle(&last))?;
        sweep(&store, number)?;
        for (path, script) in scripts::of_archive(&store.location(""), source) {
            block_on(store.create(path, script.into()))?;
        }
        Ok(Archiver {
            archive,
            watch: None,
            log: log.map(|log| ArchivedLog { purged: last.log.unwrap_or_default().purged, ..log }),
            interval: archiving.interval,
            number,
            at: last.offsets.clone(),
            from: last.offsets.clone(),
            done: Archived { source: source.into(), messages: 0, commits: 0, offsets: last.offsets },
            files: BTreeMap::new(),
            counts: BTreeMap::new(),
            bytes: 0,
            began: Instant::now(),
            is_at_mark: true,
        })
    }

    fn write(&mut self, records: &Records) -> Result<(), ParquetError> {
        let (topic, rows) = (&records.origin.file, records.batch.num_rows());
        let positions = || (0..rows).map(|row| records.position(row));
        for same in positions().collect::<Vec<_>>().chunk_by(|left, right| left.partition == right.partition) {
            *self.counts.entry((topic.clone(), same[0].partition)).or_default() += same.len() as u64;
        }
        if let Some(log) = self.log.as_mut().filter(|log| log.events != *topic) {
            let values = records.batch.column(3).as_binary::<i32>().iter().flatten();
            values.flat_map(versioned::decode::<Row>).for_each(|row| row.note_purge(&mut log.purged));
        }
        let place: [ArrayRef; 3] = [
            Arc::new(StringArray::from_iter_values(std::iter::repeat_n(topic, rows))),
            Arc::new(positions().map(|position| position.partition as i32).collect::<Int32Array>()),
            Arc::new(positions().map(|position| position.number as i64).collect::<Int64Array>()),
        ];
        let batch = RecordBatch::try_new(archive::schema(), [&place[..], records.batch.columns()].concat())?;
        let times = records.batch.column(0).as_primitive::<TimestampMicrosecondType>();
        let days: Vec<_> =
            times.iter().map(|time| (time.unwrap_or(0) / MICROSECONDS_A_DAY).clamp(0, LAST_DAY)).collect();
        for day in days.iter().copied().collect::<std::collections::BTreeSet<_>>() {
            let own = arrow::compute::filter_record_batch(
                &batch,
                &days.iter().map(|other| Some(*other == day)).collect::<BooleanArray>(),
            )?;
            let bytes =
                own.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum::<usize>();
            let (writer, messages, open_bytes) = match self.files.entry((topic.clone(), day)) {
                std::collections::btree_map::Entry::Occupied(open) => open.into_mut(),
                std::collections::btree_map::Entry::Vacant(vacancy) => {
                    vacancy.insert((parquet_writer(archive::schema())?, 0, 0))
                }
            };
            writer.write(&own)?;
            (*messages, *open_bytes, self.bytes) =
                (*messages + own.num_rows() as u64, *open_bytes + bytes, self.bytes + bytes);
            if *open_bytes >= ROW_GROUP_BYTES {
                *open_bytes = 0;
                writer.flush()?;
            }
        }
        Ok(())
    }

    pub fn add(&mut self, records: &Records) -> Result<(), Error> {
        self.is_at_mark = false;
        self.write(records).map_err(unwritable)
    }

    /// All messages up to `offsets` have been added, and no other.
    pub fn reach(&mut self, offsets: Offsets) {
        (self.at, self.is_at_mark) = (offsets, true);
    }

    pub fn accept(&mut self, piece: Piece) -> Result<(), Error> {
        match piece {
            Piece::Chunk(mut chunk) => {
                self.is_at_mark = false;
                chunk.batches.try_for_each(|records| self.add(&records?))
            }
            Piece::Reached(Mark::Offsets(offsets)) => {
                self.reach(offsets);
                self.commit_if_due()
            }
            Piece::Lost { topic, partition, to } => self.pass_over(&topic, partition, to),
            _ => Ok(()),
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= COMMIT_BYTES || self.files.len() >= COMMIT_FILES
    }

    pub fn commit_if_due(&mut self) -> Result<(), Error> {
        if self.began.elapsed() >= self.interval || self.is_full() { self.commit() } else { Ok(()) }
    }

    pub fn commit(&mut self) -> Result<(), Error> {
        if !self.is_at_mark || self.at == self.done.offsets {
            return Ok(());
        }
        // If it fails, its messages are gone from memory, and nothing after them may be committed.
        self.is_at_mark = false;
        let (number, store) = (self.number + 1, &self.archive.0.store);
        let written_at = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        let mut commit =
            Commit { token: token(), written_at, offsets: self.at.clone(), log: self.log.clone(), ..Commit::default() };
        for (topic, at) in &self.at {
            for (partition, &to) in at.next.iter().enumerate() {
                let from = self
                    .from
                    .get(topic)
                    .and_then(|from| from.next.get(partition).copied())
                    .unwrap_or(at.first[partition]);
                let messages = self.counts.remove(&(topic.clone(), partition as u32)).unwrap_or(0);
                commit.ranges.extend((from < to).then(|| OffsetRange {
                    topic: topic.clone(),
                    partition,
                    from,
                    to,
                    messages,
                }));
            }
        }
        for (index, ((topic, day), (writer, messages, _))) in std::mem::take(&mut self.files).into_iter().enumerate() {
            let (bytes, date) = (
                writer.into_inner().map_err(unwritable)?,
                chrono::DateTime::UNIX_EPOCH.date_naive() + chrono::Days::new(day as u64),
            );
            let is_audit = self.log.as_ref().is_some_and(|log| log.events != topic);
            let folder = if is_audit { format!("{AUDIT}/") } else { String::new() };
            let file = commit.files.push_mut(ArchiveFile {
                path: format!("{folder}date={date}/{number:012}-{index}.parquet"),
                staged: format!("{STAGING}/{number:012}-{index}-{}", commit.token),
                topic,
                messages,
                bytes: bytes.len() as u64,
                checksum: checksum(&bytes),
            });
            block_on(store.replace(&file.staged, bytes.into()))?;
        }
        self.watch.iter().try_for_each(|watch| watch.verify(&self.at))?;
        if !block_on(self.archive.0.create(number, &commit))? {
            block_on(store.delete_all(commit.files.into_iter().map(|file| file.staged).collect()))?;
            return Err(Error::refused(
                format!("another archiver has written to {}", store.location("")),
                "run one for each archive",
            ));
        }
        block_on(self.archive.settle(&commit))?;
        if self.done.commits == 0 {
            sweep(store, number)?;
        }
        self.watch.iter().for_each(|watch| watch.acknowledge(&self.at));
        let messages = commit.files.iter().map(|file| file.messages).sum::<u64>();
        tracing::debug!(commit = number, messages, "archived");
        (self.done.messages, self.done.commits, self.done.offsets) =
            (self.done.messages + messages, self.done.commits + 1, commit.offsets);
        (self.number, self.from, self.bytes, self.began, self.is_at_mark) =
            (number, self.at.clone(), 0, Instant::now(), true);
        Ok(())
    }

    /// Offsets that have expired leave a hole between two ranges. A log may have one only where audit rows were purged.
    fn pass_over(&mut self, topic: &str, partition: usize, to: i64) -> Result<(), Error> {
        self.commit()?;
        if self.log.as_ref().is_some_and(|log| log.events == topic) {
            let from = self.at.get(topic).and_then(|at| at.next.get(partition)).unwrap_or(&0);
            return Err(Error::refused(
                format!(
                    "offsets {from} to {} of `{topic}`, partition {partition}, were deleted before they were archived",
                    to - 1
                ),
                "keep the --data folders of the log's writers, whose indexes may be the only copy of those events",
            ));
        }
        self.from.get_mut(topic).into_iter().for_each(|from| {
            from.next.resize(from.next.len().max(partition + 1), 0);
            from.next[partition] = to;
        });
        Ok(())
    }
}
