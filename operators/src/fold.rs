//! The keyed operator: puts parcels back in source order, and sequences and folds their deliveries.
//!
//! Its outputs are complete for a tick once the input's frontier has passed it. Chunk numbers and
//! ticks rise together, so by then every chunk of that tick has been folded.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::AsCollection;
use foldline_model::budget::Budget;
use foldline_plan::Plan;
use foldline_plan::purpose::Cut;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use crate::counts::Counts;
use crate::desk::Desk;
use crate::order::{Note, Order, Reply};
use crate::parcel::{Cargo, Parcel};
use crate::{Rows, Tick, Update};

pub struct Folded<'scope> {
    /// One for each of the plan's taps.
    pub taps: Vec<Rows<'scope>>,
    pub gaps: Rows<'scope>,
    pub rejects: Rows<'scope>,
    /// This worker's, so far.
    pub counts: Rc<Cell<Counts>>,
    /// Only in a cluster.
    pub notes: Stream<'scope, Tick, Vec<Note>>,
}

/// In a cluster: makes a reply fit to be sent to another process.
pub type Relay = Box<dyn Fn(Reply) -> Reply>;

/// With `saves`, it remembers what has changed since the last seal.
pub fn fold<'scope>(
    parcels: Stream<'scope, Tick, Vec<Parcel>>,
    plan: &Arc<Plan>,
    (saves, cut): (bool, Option<Cut>),
    budget: &Arc<Budget>,
    relay: Option<Relay>,
) -> Folded<'scope> {
    let mut builder = OperatorBuilder::new("Fold".into(), parcels.scope());
    let again = parcels.scope().activator_for(builder.operator_info().address);
    let index = parcels.scope().index();
    let mut input = builder.new_input(parcels, Exchange::new(|parcel: &Parcel| parcel.worker as u64));
    let mut worker = Desk::new(plan, saves, cut, budget);
    let (mut outputs, streams): (Vec<_>, Vec<_>) =
        worker.changes.ports.iter().map(|_| builder.new_output::<Vec<Update>>()).unzip();
    let (mut note_output, notes) = builder.new_output::<Vec<Note>>();
    let counts = Rc::new(Cell::new(Counts::default()));
    let shared_counts = counts.clone();

    builder.build(move |mut capabilities| {
        let (mut waiting, mut next_chunk) = (BTreeMap::<u64, VecDeque<Parcel>>::new(), 0);
        move |frontiers| {
            input.for_each(|_, parcels| {
                parcels.drain(..).for_each(|parcel| waiting.entry(parcel.chunk).or_default().push_back(parcel))
            });
            let (mut is_closing, mut notes, before) = (false, Vec::new(), next_chunk);
            let mut answer = |order: &Order, chunk: u64, reply: Reply| match (&order.reply, &relay) {
                // If nobody listens, the run has failed.
                (Some(sender), _) => drop(sender.send(reply)),
                (None, relay) => notes.extend(relay.as_ref().map(|relay| Note::Reply(chunk, relay(reply)))),
            };
            while let Some(parcel) = waiting.get_mut(&next_chunk).and_then(|parcels| {
                parcels.pop_front_if(|parcel| {
                    is_closing = !worker.advance(Some(parcel.tick))
                        || matches!(&parcel.cargo, Cargo::Order(order) if !worker.prepare(&order.task, &mut |reply| answer(order, parcel.chunk, reply)));
                    !is_closing
                })
            }) {
                match parcel.cargo {
                    Cargo::Records(contents) => worker.fold(contents),
                    Cargo::Saved(entries) => worker.restore(&entries),
                    Cargo::Order(order) => worker.obey(&order.task, &mut |reply| answer(&order, parcel.chunk, reply)),
                    Cargo::End => {
                        waiting.remove(&next_chunk);
                        next_chunk += 1;
                    }
                }
            }
            notes.extend((relay.is_some() && next_chunk > before).then_some(Note::Folded { worker: index, chunks: next_chunk }));
            if let Some(capability) = capabilities.last().filter(|_| !notes.is_empty()) {
                note_output.activate().give(capability, &mut notes);
            }
            let frontier = frontiers[0].frontier().first().copied();
            is_closing = is_closing || !worker.advance(frontier);
            shared_counts.set(worker.changes.counts);

            for ((messages, output), capability) in
                worker.changes.ports.iter_mut().zip(&mut outputs).zip(&mut capabilities)
            {
                let mut session = output.activate();
                messages.drain(..).for_each(|mut message| session.give(&*capability, &mut message));
                drop(session);
                capability.downgrade(&worker.changes.tick);
            }
            capabilities.last_mut().into_iter().for_each(|capability| capability.downgrade(&worker.changes.tick));
if is_closing { again.activate();
            } else if frontier.is_none() {
                capabilities.clear();
            }
        }
    });

    let mut taps: Vec<_> = streams.into_iter().map(AsCollection::as_collection).collect();
    let (rejects, gaps) = (taps.swap_remove(plan.taps.len() + 1), taps.swap_remove(plan.taps.len()));
    Folded { taps, gaps, rejects, counts, notes }
}
