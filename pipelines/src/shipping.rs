//! Decodes records on one worker, and wraps what each worker gets of them as parcels.
//!
//! It pauses while too much that it has decoded is not folded yet. That cannot deadlock:
//! chunks are taken in order, so all that the owner of the earliest one has sent can be folded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::SchemaRef;
use foldline_model::records::Records;
use foldline_operators::Tick;
use foldline_operators::decode::{Decoder, Lens, ReferenceDecoder};
use foldline_operators::parcel::{Cargo, Contents, Parcel};
use foldline_plan::Plan;
use foldline_sources::SourceError;
use timely::scheduling::SyncActivator;

use crate::feed::{Feed, Target};

/// Records that one worker may have decoded and not seen folded. It covers a usual row group.
const AHEAD_ROWS: usize = 160_000;
/// Larger records count as several.
pub(crate) const ROW_BYTES: usize = 1024;
const DECODERS: usize = 32;

struct Outstanding {
    rows: AtomicUsize,
    worker: SyncActivator,
}

/// Shared by a batch's parcels, and dropped with the last of them that is in this process.
struct Receipt(Arc<Outstanding>, usize);

impl Drop for Receipt {
    fn drop(&mut self) {
        if self.0.rows.fetch_sub(self.1, Ordering::AcqRel) >= AHEAD_ROWS {
            let _ = self.0.worker.activate();
        }
    }
}

pub(crate) enum Bound {
    Events(Box<Decoder>),
    Reference(ReferenceDecoder),
}

/// The decoders for the schemas that have been met.
pub(crate) struct Decoders {
    plan: Arc<Plan>,
    lens: Lens,
    known: Vec<(Target, SchemaRef, Bound)>,
}

impl Decoders {
    pub fn new(plan: &Arc<Plan>, lens: &Lens) -> Decoders {
        Decoders { plan: plan.clone(), lens: lens.clone(), known: Vec::new() }
    }

    pub fn get(&mut self, target: &Target, records: &Records) -> Result<&mut Bound, SourceError> {
        let schema = records.batch.schema_ref();
        if let Some(position) = self.known.iter().rposition(|known| known.0 == *target && known.1 == *schema) {
            return Ok(&mut self.known[position].2);
        }
        let bound = match target {
            Target::Events(pass) => Decoder::new(self.plan.clone(), pass.clone(), schema).and_then(|mut decoder| {
                decoder.look_through(self.lens.clone()).map(|()| Bound::Events(decoder.into()))
            }),
            Target::Reference(index) => {
                ReferenceDecoder::new(&self.plan.references[*index], schema).map(Bound::Reference)
            }
        };
        self.known.drain(..self.known.len().saturating_sub(DECODERS));
        let bound = bound.map_err(|problem| SourceError::mismatch(&records.origin, problem))?;
        Ok(&mut self.known.push_mut((target.clone(), schema.clone(), bound)).2)
    }

    pub fn reference(&mut self, index: usize, records: &Records) -> Result<[Vec<foldline_model::Row>; 2], SourceError> {
        let Bound::Reference(decoder) = self.get(&Target::Reference(index), records)? else {
            unreachable!("a reference table has a reference decoder")
        };
        Ok(decoder.decode(records).into())
    }

    fn events(
        &mut self,
        target: &Target,
        records: &Arc<Records>,
        workers: usize,
    ) -> Result<Vec<Contents>, SourceError> {
        let Bound::Events(decoder) = self.get(target, records)? else {
            unreachable!("events have a decoder of events")
        };
        let contents = decoder.decode(records, workers);
        // Typed copies cannot tell one faulty record from another.
        match records.originals.as_ref().filter(|_| contents.iter().any(Contents::has_faults)) {
            None => Ok(contents),
            Some(fetch) => {
                let unreadable = |cause| SourceError::Unreadable { file: records.origin.file.clone(), cause };
                self.events(target, &fetch().map_err(unreadable)?.0, workers)
            }
        }
    }
}

pub(crate) struct Shipper {
    feed: Arc<Feed>,
    pub decoders: Decoders,
    outstanding: Arc<Outstanding>,
}

impl Shipper {
    /// `worker` wakes the operator when it may go on.
    pub fn new(plan: &Arc<Plan>, feed: &Arc<Feed>, worker: SyncActivator) -> Shipper {
        let outstanding = Arc::new(Outstanding { rows: AtomicUsize::new(0), worker });
        Shipper { feed: feed.clone(), decoders: Decoders::new(plan, &feed.setup.lens), outstanding }
    }

    pub fn must_pause(&self) -> bool {
        self.outstanding.rows.load(Ordering::Acquire) >= AHEAD_ROWS
    }

    /// One cargo for each worker. `rows` is how much they count as until they have been folded.
    pub fn wrap(&self, (chunk, tick): (u64, Tick), cargoes: Vec<Cargo>, rows: usize) -> Vec<Parcel> {
        self.outstanding.rows.fetch_add(rows, Ordering::AcqRel);
        let receipt = Arc::new(Receipt(self.outstanding.clone(), rows));
        let local = self.feed.setup.local();
        // Timely may keep what it has sent to another process until it sends more, so nothing may wait for its drop.
        let parcel = |(worker, mut cargo)| {
            let is_local = local.contains(&worker);
            if let (Cargo::Order(order), false) = (&mut cargo, is_local) {
                order.reply = None;
            }
            Parcel { worker, chunk, tick, cargo, receipt: is_local.then(|| receipt.clone() as _) }
        };
        cargoes.into_iter().enumerate().map(parcel).collect()
    }

    pub fn for_all(&self, place: (u64, Tick), cargo: Cargo) -> Vec<Parcel> {
        self.wrap(place, vec![cargo; self.feed.setup.peers()], 0)
    }

    pub fn ship(&mut self, place: (u64, Tick), target: &Target, records: Records) -> Result<Vec<Parcel>, SourceError> {
        let (records, local) = (Arc::new(records), self.feed.setup.local());
        self.feed.pace(records.batch.num_rows());
        let cargo = |(worker, contents): (usize, Contents)| match local.contains(&worker) {
            true => Ok(Cargo::Records(contents)),
            false => contents.narrowed().map(Cargo::Records),
        };
        let cargoes =
            self.decoders.events(target, &records, self.feed.setup.peers())?.into_iter().enumerate().map(cargo);
        let unreadable = |cause: arrow::error::ArrowError| SourceError::Unreadable {
            file: records.origin.file.clone(),
            cause: cause.to_string(),
        };
        let rows = records.batch.num_rows().max(records.bytes() / ROW_BYTES);
        Ok(self.wrap(place, cargoes.collect::<Result<_, _>>().map_err(unreadable)?, rows))
    }
}
