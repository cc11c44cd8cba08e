//! The dataflow's source operator: each worker takes the next chunk and decodes it, a batch at a time.
//!
//! A worker pauses while too much that it has decoded is not folded yet. That cannot deadlock:
//! chunks are taken in order, so all that the owner of the earliest one has sent can be folded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::SchemaRef;
use differential_dataflow::AsCollection;
use foldline_model::Row;
use foldline_model::records::Records;
use foldline_operators::decode::{Decoder, ReferenceDecoder};
use foldline_operators::parcel::{Cargo, Parcel, owner};
use foldline_operators::saved::{self, Kind};
use foldline_operators::{Rows, Tick, Update};
use foldline_plan::Plan;
use foldline_sources::SourceError;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::{Scope, Stream};
use timely::scheduling::SyncActivator;

use crate::feed::{Feed, Job, Offer, Target, Work};

/// Records that one worker may have decoded and not seen folded. It covers a usual row group.
const AHEAD_ROWS: usize = 160_000;
/// Larger records count as several.
const ROW_BYTES: usize = 1024;
const DECODERS: usize = 32;

/// The positions of the outputs that carry rows. Those of the reference tables follow.
const ERRORS: usize = 0;
const KEPT: usize = 1;
const REFERENCES: usize = 2;

pub(crate) struct Ingested<'scope> {
    pub parcels: Stream<'scope, Tick, Vec<Parcel>>,
    pub references: Vec<Rows<'scope>>,
    /// Records that do not fit their reference table.
    pub errors: Rows<'scope>,
    /// The entries of a checkpoint that views keep.
    pub kept: Rows<'scope>,
}

struct Outstanding {
    rows: AtomicUsize,
    worker: SyncActivator,
}

/// Shared by a batch's parcels, and dropped with the last of them.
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
    Reference(usize, ReferenceDecoder),
}

/// The decoders for the schemas that have been met.
pub(crate) struct Decoders {
    plan: Arc<Plan>,
    known: Vec<(Target, SchemaRef, Bound)>,
}

impl Decoders {
    pub fn new(plan: &Arc<Plan>) -> Decoders {
        Decoders { plan: plan.clone(), known: Vec::new() }
    }

    pub fn get(&mut self, target: &Target, records: &Records) -> Result<&mut Bound, SourceError> {
        let schema = records.batch.schema_ref();
        if let Some(position) = self.known.iter().rposition(|known| known.0 == *target && known.1 == *schema) {
            return Ok(&mut self.known[position].2);
        }
        let bound = match target {
            Target::Events(pass) => {
                Decoder::new(self.plan.clone(), pass.clone(), schema).map(|decoder| Bound::Events(decoder.into()))
            }
            Target::Reference(index) => ReferenceDecoder::new(&self.plan.references[*index], schema)
                .map(|decoder| Bound::Reference(*index, decoder)),
        };
        self.known.drain(..self.known.len().saturating_sub(DECODERS));
        let origin = &records.origin;
        let bound = bound.map_err(|problem| SourceError::Mismatch {
            name: origin.source.clone(),
            file: origin.file.clone(),
            problem: problem.into(),
        })?;
        Ok(&mut self.known.push_mut((target.clone(), schema.clone(), bound)).2)
    }
}

/// Each worker's entries of a checkpoint, and those that views keep.
fn share_out(entries: &[u8], workers: usize) -> (Vec<Cargo>, Vec<(Row, isize)>) {
    let (mut shares, mut kept) = (vec![Vec::new(); workers], Vec::new());
    for entry in saved::entries(entries) {
        match entry.kind {
            Kind::Row | Kind::Sums => kept.push((Row::new(&entry.to_vec()), 1)),
            Kind::Layout => shares.iter_mut().for_each(|share| entry.write(share)),
            _ => entry.write(&mut shares[owner(entry.group, workers)]),
        }
    }
    (shares.into_iter().map(Cargo::Saved).collect(), kept)
}

pub(crate) fn ingest<'scope>(scope: Scope<'scope, Tick>, plan: &Arc<Plan>, feed: &Arc<Feed>) -> Ingested<'scope> {
    let mut builder = OperatorBuilder::new("Ingest".into(), scope);
    let (mut parcel_output, parcels) = builder.new_output::<Vec<Parcel>>();
    let (mut row_outputs, streams): (Vec<_>, Vec<_>) =
        (0..REFERENCES + plan.references.len()).map(|_| builder.new_output::<Vec<Update>>()).unzip();
    let (address, workers) = (builder.operator_info().address, scope.peers());
    let sync_activator = || scope.worker().sync_activator_for(address.to_vec());
    feed.subscribe(sync_activator());
    let outstanding = Arc::new(Outstanding { rows: AtomicUsize::new(0), worker: sync_activator() });
    let again = scope.activator_for(address.clone());
    let (feed, mut decoders) = (feed.clone(), Decoders::new(plan));

    builder.build(move |mut capabilities| {
        let mut current: Option<Job> = None;
        move |_| {
            if capabilities.is_empty() || feed.has_failed() {
                return capabilities.clear();
            }
            let job = match current.take().map_or_else(|| feed.poll(), Offer::Job) {
                Offer::Job(job) => current.insert(job),
                Offer::Wait(tick) => return capabilities.iter_mut().for_each(|capability| capability.downgrade(&tick)),
                Offer::End => return capabilities.clear(),
            };
            let (chunk, tick) = (job.number, job.tick);
            capabilities.iter_mut().for_each(|capability| capability.downgrade(&tick));
            if outstanding.rows.load(Ordering::Acquire) >= AHEAD_ROWS {
                return;
            }
            again.activate();

            // `rows` is how much the parcels count as until they have been folded.
            let mut send = |cargoes: Vec<Cargo>, rows: usize| {
                outstanding.rows.fetch_add(rows, Ordering::AcqRel);
                let receipt = Arc::new(Receipt(outstanding.clone(), rows));
                let parcel = |(worker, cargo)| Parcel { worker, chunk, tick, cargo, receipt: Some(receipt.clone()) };
                parcel_output
                    .activate()
                    .give(&capabilities[0], &mut cargoes.into_iter().enumerate().map(parcel).collect());
            };
            let mut emit = |port: usize, rows: Vec<(Row, isize)>| {
                let mut updates = rows.into_iter().map(|(row, copies)| (row, tick, copies)).collect();
                row_outputs[port].activate().give(&capabilities[port + 1], &mut updates);
            };
            match &mut job.work {
                Work::Records(target, chunk) => {
                    if let Some(records) = chunk.batches.next() {
                        return match records.and_then(|records| Ok((decoders.get(target, &records)?, records))) {
                            Err(error) => feed.close(Some(error.into())),
                            Ok((Bound::Events(decoder), records)) => {
                                let rows = records.batch.num_rows().max(records.bytes() / ROW_BYTES);
                                send(decoder.decode(records, workers).into_iter().map(Cargo::Records).collect(), rows);
                            }
                            Ok((Bound::Reference(index, decoder), records)) => {
                                let [rows, errors] = <[_; 2]>::from(decoder.decode(&records))
                                    .map(|rows| rows.into_iter().map(|row| (row, 1)).collect());
                                emit(REFERENCES + *index, rows);
                                emit(ERRORS, errors);
                            }
                        };
                    }
                }
                Work::Reference { index, rows, errors } => {
                    emit(REFERENCES + *index, std::mem::take(rows));
                    emit(ERRORS, std::mem::take(errors));
                }
                Work::Saved(entries) => {
                    let (shares, kept) = share_out(entries, workers);
                    send(shares, entries.len() * 8 / ROW_BYTES);
                    emit(KEPT, kept);
                }
                Work::Order(order) => send(vec![Cargo::Order(order.clone()); workers], 0),
            }
            if job.work.is_ordered() {
                send(vec![Cargo::End; workers], 0);
            }
            current = None;
        }
    });

    let mut collections: Vec<_> = streams.into_iter().map(AsCollection::as_collection).collect();
    let references = collections.split_off(REFERENCES);
    Ingested { parcels, kept: collections.remove(KEPT), errors: collections.remove(ERRORS), references }
}
