//! The dataflow's source operator: each worker takes the next chunk and decodes it, a batch at a time.

use std::sync::Arc;

use differential_dataflow::AsCollection;
use foldline_model::Row;
use foldline_operators::parcel::{Cargo, Parcel, owner};
use foldline_operators::saved::{self, Kind};
use foldline_operators::{Rows, Tick, Update};
use foldline_plan::Plan;
use foldline_sources::Chunk;
use timely::dataflow::operators::Concat;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::{Scope, Stream};

use crate::cluster::errands::{self, Errand};
use crate::feed::{Feed, Job, Offer, Target, Work};
use crate::shipping::{ROW_BYTES, Shipper};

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

/// Each worker's entries of a checkpoint, and those that views keep.
fn share_out(entries: &[u8], workers: usize) -> (Vec<Cargo>, Vec<(Row, isize)>) {
    let (mut shares, mut kept) = (vec![Vec::new(); workers], Vec::new());
    for (entry, bytes) in saved::spans(entries) {
        match entry.kind {
            Kind::Row | Kind::Sums => kept.push((Row::new(bytes), 1)),
            Kind::Layout => shares.iter_mut().for_each(|share| share.extend_from_slice(bytes)),
            _ => shares[owner(entry.group, workers)].extend_from_slice(bytes),
        }
    }
    (shares.into_iter().map(Cargo::Saved).collect(), kept)
}

pub(crate) fn ingest<'scope>(scope: Scope<'scope, Tick>, plan: &Arc<Plan>, feed: &Arc<Feed>) -> Ingested<'scope> {
    let mut builder = OperatorBuilder::new("Ingest".into(), scope);
    let (mut parcel_output, parcels) = builder.new_output::<Vec<Parcel>>();
    let (mut errand_output, errands) = builder.new_output::<Vec<Errand>>();
    let (mut row_outputs, streams): (Vec<_>, Vec<_>) =
        (0..REFERENCES + plan.references.len()).map(|_| builder.new_output::<Vec<Update>>()).unzip();
    let (address, workers, index) = (builder.operator_info().address, scope.peers(), scope.index());
    let sync_activator = || scope.worker().sync_activator_for(address.to_vec());
    feed.subscribe(sync_activator());
    let (mut shipper, again) = (Shipper::new(plan, feed, sync_activator()), scope.activator_for(address.clone()));
    let own = feed.clone();
    builder.build(move |mut capabilities| {
        let (feed, mut current) = (own, None::<Job>);
        move |_| {
            if capabilities.is_empty() || feed.has_failed() {
                return;
            }
            let job = match current.take().map_or_else(|| feed.poll(index), Offer::Job) {
                Offer::Job(job) => current.insert(job),
                Offer::Wait(tick) => return capabilities.iter_mut().for_each(|capability| capability.downgrade(&tick)),
                Offer::End => return capabilities.clear(),
            };
            let place @ (chunk, tick) = (job.number, job.tick);
            capabilities.iter_mut().for_each(|capability| capability.downgrade(&tick));
            if shipper.must_pause() {
                return;
            }
            again.activate();
            let mut send = |mut parcels: Vec<Parcel>| parcel_output.activate().give(&capabilities[0], &mut parcels);
            let mut emit = |port: usize, rows: Vec<(Row, isize)>| {
                let mut updates = rows.into_iter().map(|(row, copies)| (row, tick, copies)).collect();
                row_outputs[port].activate().give(&capabilities[port + 2], &mut updates);
            };
            match &mut job.work {
                Work::Records(Target::Events(pass), Chunk { ticket: Some(ticket), .. }) => {
                    let errand =
                        Errand { worker: chunk as usize % workers, chunk, pass: pass.clone(), ticket: ticket.clone() };
                    errand_output.activate().give(&capabilities[1], &mut vec![errand]);
                    return current = None;
                }
                Work::Records(target, chunk) => {
                    if let Some(records) = chunk.batches.next() {
                        let outcome = records.and_then(|records| match *target {
                            Target::Events(_) => shipper.ship(place, target, records).map(&mut send),
                            Target::Reference(index) => shipper.decoders.reference(index, &records).map(|both| {
                                let [rows, errors] = both.map(|rows| rows.into_iter().map(|row| (row, 1)).collect());
                                emit(REFERENCES + index, rows);
                                emit(ERRORS, errors);
                            }),
                        });
                        return outcome.unwrap_or_else(|error| feed.close(Some(error.into())));
                    }
                }
                Work::Reference { index, rows, errors } => {
                    emit(REFERENCES + *index, std::mem::take(rows));
                    emit(ERRORS, std::mem::take(errors));
                }
                Work::Saved(entries) => {
                    let (shares, kept) = share_out(entries, workers);
                    send(shipper.wrap(place, shares, entries.len() * 8 / ROW_BYTES));
                    emit(KEPT, kept);
                }
                Work::Order(order) => send(shipper.for_all(place, Cargo::Order(order.clone()))),
            }
            if job.work.is_ordered() {
                send(shipper.for_all(place, Cargo::End));
            }
            current = None;
        }
    });
    let parcels = if feed.setup.team.is_some() { parcels.concat(errands::run(errands, plan, feed)) } else { parcels };
    let mut collections: Vec<_> = streams.into_iter().map(AsCollection::as_collection).collect();
    let references = collections.split_off(REFERENCES);
    Ingested { parcels, kept: collections.remove(KEPT), errors: collections.remove(ERRORS), references }
}
