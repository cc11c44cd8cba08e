//! The operator with which any worker of a cluster fetches and decodes a row group that the first has assigned to it.
//!
//! All errands come from one worker, so each worker gets its own in source order.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use foldline_operators::Tick;
use foldline_operators::decode::Pass;
use foldline_operators::parcel::{Cargo, Parcel};
use foldline_plan::Plan;
use foldline_sources::{Chunk, Redeemer, SourceError, Ticket};
use serde::{Deserialize, Serialize};
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use crate::feed::{Feed, Target};
use crate::shipping::Shipper;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Errand {
    pub worker: usize,
    pub chunk: u64,
    pub pass: Pass,
    pub ticket: Ticket,
}

pub(crate) fn run<'scope>(
    errands: Stream<'scope, Tick, Vec<Errand>>,
    plan: &Arc<Plan>,
    feed: &Arc<Feed>,
) -> Stream<'scope, Tick, Vec<Parcel>> {
    let scope = errands.scope();
    let mut builder = OperatorBuilder::new("Errands".into(), scope);
    let mut input = builder.new_input(errands, Exchange::new(|errand: &Errand| errand.worker as u64));
    let (mut output, parcels) = builder.new_output::<Vec<Parcel>>();
    let address = builder.operator_info().address;
    let mut shipper = Shipper::new(plan, feed, scope.worker().sync_activator_for(address.to_vec()));
    let (again, plan, feed) = (scope.activator_for(address), plan.clone(), feed.clone());
    builder.build(move |_| {
        let (mut redeemers, mut waiting, mut current) = (HashMap::new(), VecDeque::new(), None);
        let mut step = move |feed: &Feed| -> Result<(), SourceError> {
            let mut arrived = Vec::new();
            input.for_each(|time, errands| {
                arrived.extend(errands.drain(..).filter_map(|errand| Some((time.retain_least(0)?, errand))))
            });
            for (capability, errand) in arrived {
                let redeemer = match redeemers.entry(errand.pass.source) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => {
                        place.insert(Redeemer::new(&plan.sources[errand.pass.source], &feed.setup.patience)?)
                    }
                };
                waiting.push_back((
                    capability,
                    errand.chunk,
                    Target::Events(errand.pass),
                    redeemer.start(&errand.ticket)?,
                ));
            }
            if current.is_none()
                && let Some((capability, number, target, fetching)) = waiting.pop_front()
            {
                current = Some((capability, number, target, fetching.wait()?));
            }
            let Some((capability, number, target, Chunk { batches, .. })) =
                current.as_mut().filter(|_| !shipper.must_pause())
            else {
                return Ok(());
            };
            again.activate();
            let (place, records) = ((*number, *capability.time()), batches.next().transpose()?);
            let is_done = records.is_none();
            let mut parcels = match records {
                Some(records) => shipper.ship(place, target, records)?,
                None => shipper.for_all(place, Cargo::End),
            };
            output.activate().give(&*capability, &mut parcels);
            current.take_if(|_| is_done);
            Ok(())
        };
        move |_| step(&feed).unwrap_or_else(|error| feed.close(Some(error.into())))
    });
    parcels
}
