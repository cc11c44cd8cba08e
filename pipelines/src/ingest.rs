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
use foldline_operators::parcel::Parcel;
use foldline_operators::{Rows, Tick, Update};
use foldline_plan::Plan;
use foldline_sources::SourceError;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::{Scope, Stream};
use timely::scheduling::SyncActivator;

use crate::feed::{Feed, Job, Offer, Target};

/// Records that one worker may have decoded and not seen folded. It covers a usual row group.
const AHEAD_ROWS: usize = 160_000;
/// Larger records count as several.
const ROW_BYTES: usize = 1024;

pub(crate) struct Ingested<'scope> {
    pub parcels: Stream<'scope, Tick, Vec<Parcel>>,
    pub references: Vec<Rows<'scope>>,
    /// Records that do not fit their reference table.
    pub errors: Rows<'scope>,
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

enum Bound {
    Events(Box<Decoder>),
    Reference(usize, ReferenceDecoder),
}

/// The decoders for the schemas that have been met.
struct Decoders {
    plan: Arc<Plan>,
    known: Vec<(Target, SchemaRef, Bound)>,
}

impl Decoders {
    fn get(&mut self, target: &Target, records: &Records) -> Result<&mut Bound, SourceError> {
        let schema = records.batch.schema_ref();
        self.known.retain(|known| known.0 == *target);
        if let Some(position) = self.known.iter().rposition(|known| known.1 == *schema) {
            return Ok(&mut self.known[position].2);
        }
        let bound = match target {
            Target::Events(pass) => {
                Decoder::new(self.plan.clone(), pass.clone(), schema).map(|decoder| Bound::Events(decoder.into()))
            }
            Target::Reference(index) => ReferenceDecoder::new(&self.plan.references[*index], schema)
                .map(|decoder| Bound::Reference(*index, decoder)),
        };
        let origin = &records.origin;
        let bound = bound.map_err(|problem| SourceError::Mismatch {
            name: origin.source.clone(),
            file: origin.file.clone(),
            problem: problem.into(),
        })?;
        Ok(&mut self.known.push_mut((target.clone(), schema.clone(), bound)).2)
    }
}

pub(crate) fn ingest<'scope>(scope: Scope<'scope, Tick>, plan: &Arc<Plan>, feed: &Arc<Feed>) -> Ingested<'scope> {
    let mut builder = OperatorBuilder::new("Ingest".into(), scope);
    let (mut parcel_output, parcels) = builder.new_output::<Vec<Parcel>>();
    let (mut row_outputs, streams): (Vec<_>, Vec<_>) =
        (0..=plan.references.len()).map(|_| builder.new_output::<Vec<Update>>()).unzip();
    let (address, workers) = (builder.operator_info().address, scope.peers());
    let sync_activator = || scope.worker().sync_activator_for(address.to_vec());
    feed.subscribe(sync_activator());
    let outstanding = Arc::new(Outstanding { rows: AtomicUsize::new(0), worker: sync_activator() });
    let again = scope.activator_for(address.clone());
    let (feed, mut decoders) = (feed.clone(), Decoders { plan: plan.clone(), known: Vec::new() });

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

            let mut send = |mut parcels: Vec<Parcel>| parcel_output.activate().give(&capabilities[0], &mut parcels);
            let Some(records) = job.chunk.batches.next() else {
                if matches!(job.target, Target::Events(_)) {
                    send(
                        (0..workers)
                            .map(|worker| Parcel { worker, chunk, tick, contents: None, receipt: None })
                            .collect(),
                    );
                }
                return current = None;
            };
            match records.and_then(|records| Ok((decoders.get(&job.target, &records)?, records))) {
                Err(error) => feed.close(Some(error.into())),
                Ok((Bound::Events(decoder), records)) => {
                    let rows = records.batch.num_rows().max(records.bytes() / ROW_BYTES);
                    outstanding.rows.fetch_add(rows, Ordering::AcqRel);
                    let receipt = Arc::new(Receipt(outstanding.clone(), rows));
                    let shares = decoder.decode(records, workers).into_iter().enumerate();
                    send(
                        shares
                            .map(|(worker, share)| Parcel {
                                worker,
                                chunk,
                                tick,
                                contents: Some(share),
                                receipt: Some(receipt.clone()),
                            })
                            .collect(),
                    );
                }
                Ok((Bound::Reference(index, decoder), records)) => {
                    let (rows, errors) = decoder.decode(&records);
                    for (port, rows) in [(*index + 1, rows), (0, errors)] {
                        let mut updates = rows.into_iter().map(|row: Row| (row, tick, 1)).collect();
                        row_outputs[port].activate().give(&capabilities[port + 1], &mut updates);
                    }
                }
            }
        }
    });

    let mut references: Vec<_> = streams.into_iter().map(AsCollection::as_collection).collect();
    Ingested { parcels, errors: references.remove(0), references }
}
