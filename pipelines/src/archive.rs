//! Copies a source's topics to its archive, exactly once. The format is in [`foldline_stores::archive`].

use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::TimestampMicrosecondType;
use foldline_model::records::Records;
use foldline_plan::Plan;
use foldline_plan::kafka::Topics;
use foldline_plan::source::Medium;
use foldline_sinks::parquet::scripts;
use foldline_sources::kafka::KafkaSource;
use foldline_sources::{Connector, Piece, Watch};
use foldline_stores::archive::{self, Archive, ArchiveFile, Commit, OffsetRange, STAGING};
use foldline_stores::position::{Mark, Offsets};
use foldline_stores::series::{checksum, token};
use foldline_stores::{Patience, Store, block_on, parquet_writer};
use parking_lot::Mutex;
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;
use serde::Serialize;

use crate::Error;

/// A commit is made early once its messages have this many bytes, or their files are this many.
const COMMIT_BYTES: usize = 256 << 20;
const COMMIT_FILES: usize = 64;
/// Row groups are what the workers of a replay share out.
const ROW_GROUP_BYTES: usize = 16 << 20;
const MICROSECONDS_A_DAY: i64 = 86_400_000_000;
/// The days from 1970 to the end of 9999.
const LAST_DAY: i64 = 2_932_896;
const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize)]
pub struct Archived {
    pub source: String,
    /// What this run has added.
    pub messages: u64,
    pub commits: u64,
    pub offsets: Offsets,
}

/// A file that is being written, with its messages and the bytes of its open row group.
type Open = (ArrowWriter<Vec<u8>>, u64, usize);

struct Archiver {
    archive: Archive,
    watch: Option<Arc<dyn Watch>>,
    interval: Duration,
    number: u64,
    done: Archived,
    /// How far it has read, and where the next commit's ranges start.
    at: Offsets,
    from: Offsets,
    /// By topic and day.
    files: BTreeMap<(String, i64), Open>,
    /// By topic and partition.
    counts: BTreeMap<(String, u32), u64>,
    bytes: usize,
    began: Instant,
    is_at_mark: bool,
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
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
    fn open(source: &str, topics: &Topics, store: Store) -> Result<Archiver, Error> {
        let archive = Archive::new(store.clone());
        let (number, last): (_, Commit) = block_on(archive.0.latest())?.unwrap_or_default();
        block_on(archive.settle(&last))?;
        sweep(&store, number)?;
        for (path, script) in scripts::of_archive(&store.location(""), source) {
            block_on(store.create(path, script.into()))?;
        }
        Ok(Archiver {
            archive,
            watch: None,
            interval: topics.archive_interval,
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

    fn accept(&mut self, piece: Piece) -> Result<(), Error> {
        match piece {
            Piece::Chunk(mut chunk) => {
                self.is_at_mark = false;
                chunk.batches.try_for_each(|records| self.write(&records?).map_err(unwritable))
            }
            Piece::Reached(Mark::Offsets(offsets)) => {
                (self.at, self.is_at_mark) = (offsets, true);
                self.commit_if_due()
            }
            Piece::Lost { topic, partition, to } => self.pass_over(&topic, partition, to),
            _ => Ok(()),
        }
    }

    fn commit_if_due(&mut self) -> Result<(), Error> {
        let is_due =
            self.began.elapsed() >= self.interval || self.bytes >= COMMIT_BYTES || self.files.len() >= COMMIT_FILES;
        if is_due { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<(), Error> {
        if !self.is_at_mark || self.at == self.done.offsets {
            return Ok(());
        }
        // If it fails, its messages are gone from memory, and nothing after them may be committed.
        self.is_at_mark = false;
        let (number, store) = (self.number + 1, &self.archive.0.store);
        let written_at = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        let mut commit = Commit { token: token(), written_at, offsets: self.at.clone(), ..Commit::default() };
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
            let file = commit.files.push_mut(ArchiveFile {
                path: format!("date={date}/{number:012}-{index}.parquet"),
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

    /// Offsets that have expired leave a hole between two ranges.
    fn pass_over(&mut self, topic: &str, partition: usize, to: i64) -> Result<(), Error> {
        self.commit()?;
        self.from.get_mut(topic).into_iter().for_each(|from| {
            from.next.resize(from.next.len().max(partition + 1), 0);
            from.next[partition] = to;
        });
        Ok(())
    }
}

fn archive_source(
    plan: &Plan,
    name: &str,
    topics: &Topics,
    store: Store,
    patience: &Patience,
) -> Result<Archived, Error> {
    let mut archiver = Archiver::open(name, topics, store)?;
    let group = format!("foldline.{}.archive", plan.name);
    let mut source = KafkaSource::for_archive(name, topics, &group, archiver.at.clone(), patience)?;
    archiver.watch = source.watch();
    let (watch, archiver, failure) = (source.watch(), Mutex::new(archiver), Mutex::new(None));
    let with_archiver = |work: &mut dyn FnMut(&mut Archiver) -> Result<(), Error>| {
        let Err(error) = work(&mut archiver.lock()) else {
            return Continue(());
        };
        failure.lock().get_or_insert(error);
        patience.stop();
        Break(())
    };
    let mut take = |piece| {
        let mut piece = Some(piece);
        with_archiver(&mut |archiver| piece.take().map_or(Ok(()), |piece| archiver.accept(piece)))
    };
    let outcome = std::thread::scope(|scope| {
        if !patience.is_endless() {
            return source.ahead().and_then(|ends| source.read(&ends, &mut take));
        }
        scope.spawn(|| {
            while patience.sleep(POLL.min(topics.archive_interval).max(POLL / 20)) {
                watch.iter().for_each(|watch| drop(watch.ends()));
                let _ = with_archiver(&mut Archiver::commit_if_due);
            }
        });
        source.follow(&mut take).inspect_err(|_| patience.stop())
    });
    // What has been read is sound, whatever stopped the reading.
    let _ = with_archiver(&mut Archiver::commit);
    failure.into_inner().map_or(Ok(()), Err)?;
    outcome?;
    Ok(archiver.into_inner().done)
}

/// Archives every source that names an archive: to its present end or, with endless patience, until that is told to stop.
pub fn archive(plan: &Plan, patience: &Patience) -> Result<Vec<Archived>, Error> {
    let sources = plan.sources.iter().filter_map(|source| match &source.medium {
        Medium::Kafka(topics) => Some((&source.name, topics, topics.archive.as_ref()?)),
        Medium::Files(_) | Medium::Table(_) => None,
    });
    let sources: Vec<_> = sources.collect();
    if sources.is_empty() {
        return Err(Error::refused(
            "no source names an archive",
            "give a kafka source one, as in archive = \"s3://bucket/orders\"",
        ));
    }
    std::thread::scope(|scope| {
        let start = |&(name, topics, location): &(_, _, _)| {
            let work = move || archive_source(plan, name, topics, Store::open(location, patience)?, patience);
            scope.spawn(move || work().inspect_err(|_| patience.stop()))
        };
        let threads: Vec<_> =
            sources.iter().map(|&(name, topics, location)| start(&(name.as_str(), topics, location))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
