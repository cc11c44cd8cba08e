//! Makes one layer: scatters its records, sorts and writes each bucket, and reads all of them back.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use foldline_model::budget::{Budget, Share};
use foldline_model::records::Records;
use foldline_model::row::Unpack;
use foldline_operators::decode::Copier;
use foldline_plan::Plan;
use foldline_sinks::Spool;
use foldline_sources::compacted::Compacted;
use foldline_sources::{Chunk, Connector, Piece, SourceError, Take};
use foldline_stores::compacted::{BucketFile, KEY, Layer, Sums, VERSION, bucket_of};
use foldline_stores::position::{Mark, Offsets};
use foldline_stores::series::{Series, token};
use foldline_stores::{block_on, in_parallel};
use parking_lot::Mutex;

use super::bucket::{Writer, properties};
use super::lanes::{LANES, Lanes};
use super::layout::{self, Kind, Layout};
use crate::Error;
use crate::catch_up::Tracker;

/// A bucket has up to about this many records, and bytes. A replay holds the aggregates of one at a time.
const BUCKET: [u64; 2] = [1 << 18, 96 << 20];
const MOST_BUCKETS: u64 = 1 << 16;

pub(super) struct Maker<'a> {
    pub plan: &'a Arc<Plan>,
    pub source: usize,
    pub manifests: &'a Series,
    pub budget: &'a Arc<Budget>,
    pub threads: usize,
}

/// The records that have been met, the sum of their hashes, and their bytes.
#[derive(Default)]
struct Totals([AtomicU64; 3]);

impl Totals {
    fn add(&self, records: &Records) {
        self.0[0].fetch_add(records.batch.num_rows() as u64, Relaxed);
        self.0[1].fetch_add(layout::hash(records), Relaxed);
    }

    fn get(&self) -> [u64; 3] {
        self.0.each_ref().map(|total| total.load(Relaxed))
    }
}

type Chunks<'a> = &'a mut dyn Iterator<Item = Chunk>;

impl Maker<'_> {
    /// Has `work` done on each thread with its share of the chunks that `read` hands over.
    fn share_out(
        &self,
        read: impl FnOnce(&dyn Fn(Chunk) -> ControlFlow<()>) -> Result<(), Error>,
        work: impl Fn(Chunks) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        let ((sender, receiver), has_failed) = (mpsc::sync_channel(self.threads), AtomicBool::new(false));
        let (receiver, has_failed) = (Mutex::new(receiver), &has_failed);
        std::thread::scope(|scope| {
            let share = || {
                let mut chunks = std::iter::from_fn(|| receiver.lock().recv().ok());
                work(&mut chunks)
                    .inspect_err(|_| has_failed.store(true, Relaxed))
                    .inspect_err(|_| chunks.for_each(drop))
            };
            let threads: Vec<_> = (0..self.threads).map(|_| scope.spawn(share)).collect();
            let outcome = read(&move |chunk| {
                if has_failed.load(Relaxed) || sender.send(chunk).is_err() { Break(()) } else { Continue(()) }
            });
            let outcomes: Vec<_> = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect();
            outcomes.into_iter().chain([outcome]).collect()
        })
    }

    fn parsed(&self, records: Result<Records, SourceError>, is_parsed: bool) -> Result<Records, SourceError> {
        if is_parsed { records } else { foldline_sources::expand(&self.plan.sources[self.source], records?) }
    }

    fn scatter(
        &self,
        chunks: Chunks,
        layout: &OnceLock<(Kind, Layout)>,
        origins: (&HashMap<String, i64>, bool),
        lanes: &Lanes,
        totals: &Totals,
    ) -> Result<(), Error> {
        let (mut blocks, mut copier) = (lanes.blocks()?, None::<(arrow::datatypes::SchemaRef, Copier)>);
        for records in chunks.flat_map(|chunk| chunk.batches) {
            let (records, mut bytes) = (self.parsed(records, origins.1)?, 0);
            let (schema, (_, layout)) =
                (records.batch.schema(), layout.get().expect("it is set before the first chunk"));
            let new = || {
                Copier::new(self.plan, self.source, &schema)
                    .map_err(|problem| SourceError::mismatch(&records.origin, problem))
            };
            let known = copier.take().filter(|known| known.0 == schema).map_or_else(new, |known| Ok(known.1))?;
            copier.insert((schema, known)).1.copy(&records, |copied| {
                layout.rows(&copied, &records, origins.0, |id, row| {
                    bytes += row.len() as u64;
                    blocks.push(bucket_of(id.unwrap_or(row), LANES), row);
                })
            });
            totals.add(&records);
            totals.0[2].fetch_add(bytes, Relaxed);
            blocks.relieve()?;
        }
        blocks.finish();
        Ok(())
    }

    fn write(
        &self,
        layer: &mut Layer,
        layout: &Layout,
        lanes: &Lanes,
        bytes: u64,
        is_first: bool,
    ) -> Result<(), Error> {
        let count =
            layer.records.div_ceil(BUCKET[0]).max(bytes.div_ceil(BUCKET[1])).next_power_of_two().min(MOST_BUCKETS)
                as usize;
        let (properties, place, budget) = (properties(layout)?, layout.shape.place, self.budget);
        let first_version = is_first.then_some(self.plan.sources[self.source].first_version);
        let (writer, tasks) = (
            Writer { layout, properties: &properties, store: &self.manifests.store, layer: &layer.id, first_version },
            count.min(LANES),
        );
        let task = |task: usize| {
            let mut spools: Vec<_> = (task..count)
                .step_by(tasks)
                .map(|_| Spool::new(&[KEY, VERSION, place, place + 1, place + 2]))
                .collect();
            for lane in (task..LANES).step_by(tasks) {
                lanes.drain(lane, |rows| {
                    for row in rows {
                        let id = Unpack::new(row).next().and_then(|id| id.as_bytes());
                        spools[bucket_of(id.unwrap_or(row), count) / tasks].push(row, 1);
                    }
                    Spool::keep_within(&mut spools, budget.share(Share::Fold), budget)
                })?;
            }
            let buckets = (task..count).step_by(tasks).zip(spools).map(|(bucket, mut spool)| {
                spool.sort();
                Ok((bucket, writer.bucket(bucket, &spool.finish(), budget)?))
            });
            buckets.collect::<Result<Vec<_>, Error>>()
        };
        let mut buckets: Vec<_> =
            in_parallel((0..tasks).collect(), self.threads, task)?.into_iter().flatten().collect();
        buckets.sort_by_key(|bucket| bucket.0);
        (layer.buckets, layer.shape) = (buckets.into_iter().map(|bucket| bucket.1).collect(), layout.shape.clone());
        Ok(())
    }

    /// Fails unless all of a file is as it was written.
    pub fn verify_file(&self, file: &BucketFile) -> Result<(), Error> {
        let bytes = block_on(self.manifests.verified(&file.path, &file.checksum))?;
        if block_on(Sums::load(&self.manifests.store, &file.path))? != Sums::of(&bytes) {
            return Err(self
                .manifests
                .damaged(&Sums::path(&file.path), "it is missing, or not that of its file")
                .into());
        }
        Ok(())
    }

    /// Fails unless the store gives back the layer's records, and no others.
    pub fn verify(&self, layer: &Arc<Layer>) -> Result<(), Error> {
        let (source, totals) = (&self.plan.sources[self.source], Totals::default());
        let read = |send: &dyn Fn(Chunk) -> ControlFlow<()>| {
            let take: Take = &mut |piece| if let Piece::Chunk(chunk) = piece { send(chunk) } else { Continue(()) };
            Ok(Compacted::read_layer(source, source.originals().expect("it has layers"), layer.clone(), take)
                .map(drop)?)
        };
        self.share_out(read, |chunks| {
            Ok(chunks
                .flat_map(|chunk| chunk.batches)
                .try_for_each(|records| records.map(|records| totals.add(&records)))?)
        })?;
        match totals.get() {
            [records, hash, _] if (records, hash) == (layer.records, layer.hash) => Ok(()),
            [records, ..] => Err(self
                .manifests
                .damaged(&layer.id, format!("its {records} records are not the {} that were read", layer.records))
                .into()),
        }
    }

    /// Of as many of `marks` as have records of one kind. For topics, `origins` are their names and `from` is where
    /// they start. With `is_first`, no layer comes before it.
    pub fn make(
        &self,
        connector: &mut dyn Connector,
        marks: &[Mark],
        from: Option<&Offsets>,
        is_first: bool,
        progress: &mut Tracker,
    ) -> Result<Arc<Layer>, Error> {
        let names = marks.iter().flat_map(|mark| match mark {
            Mark::File(file) => vec![file.path.clone()],
            Mark::Offsets(_) => from.into_iter().flat_map(Offsets::keys).cloned().collect(),
        });
        let (origins, is_parsed): (HashMap<_, _>, _) = (names.zip(0..).collect(), from.is_none());
        let (layout, lanes, totals) = (OnceLock::new(), Lanes::new(self.budget), Totals::default());
        let mut layer = Layer {
            id: token(),
            copies: self.plan.sources[self.source].copies.clone(),
            files: Vec::new(),
            offsets: [(); 2].map(|()| from.cloned().unwrap_or_default()),
            are_originals_removed: false,
            records: 0,
            hash: 0,
            shape: Default::default(),
            buckets: vec![Vec::new()],
        };
        let read = |send: &dyn Fn(Chunk) -> ControlFlow<()>| {
            let (mut is_new_file, mut failure) = (true, None);
            // Says whether the chunk's records are of the layer's kind.
            let fits = |chunk: &mut Chunk| {
                let Some(records) = chunk.batches.next() else { return Ok(None) };
                let (records, rest) = (
                    self.parsed(records, is_parsed)?,
                    std::mem::replace(&mut chunk.batches, Box::new(std::iter::empty())),
                );
                let kind = Kind::of(self.plan, self.source, &records);
                let fits = layout.get().is_none_or(|own: &(Kind, Layout)| own.0 == kind);
                if layout.get().is_none() {
                    let own = Layout::new(self.plan, self.source, &kind, &records)?;
                    layout.get_or_init(|| (kind, own));
                }
                let first = if is_parsed {
                    Ok(records)
                } else {
                    records.excerpt(&(0..records.batch.num_rows() as u32).collect::<Vec<_>>())
                };
                let first = first
                    .map_err(|cause| SourceError::Unreadable { file: "the archive".into(), cause: cause.to_string() });
                chunk.batches = Box::new(std::iter::once(first).chain(rest));
                Ok::<_, SourceError>(Some(fits))
            };
            connector.read(marks, &mut |piece| {
                match piece {
                    Piece::Chunk(mut chunk) => {
                        let fit = if is_new_file { fits(&mut chunk) } else { Ok(Some(true)) };
                        match fit.map_err(|error| failure = Some(error)) {
                            Ok(Some(true)) => is_new_file = false,
                            Ok(None) => {}
                            _ => return Break(()),
                        }
                        progress.add(chunk.size);
                        return send(chunk);
                    }
                    Piece::Passed(Mark::File(file)) | Piece::Reached(Mark::File(file)) => {
                        layer.files.push(file);
                        is_new_file = true;
                    }
                    Piece::Reached(Mark::Offsets(offsets)) => {
                        layer.offsets[1].extend(offsets.into_iter().filter(|own| origins.contains_key(&own.0)))
                    }
                    _ => {}
                }
                Continue(())
            })?;
            failure.map_or(Ok(()), |error| Err(error.into()))
        };
        self.share_out(read, |chunks| self.scatter(chunks, &layout, (&origins, is_parsed), &lanes, &totals))?;
        let bytes;
        [layer.records, layer.hash, bytes] = totals.get();
        layout.get().into_iter().try_for_each(|(_, layout)| self.write(&mut layer, layout, &lanes, bytes, is_first))?;
        let layer = Arc::new(layer);
        self.verify(&layer).map(|()| layer)
    }
}
