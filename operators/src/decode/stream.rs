//! Decodes and folds the events of one aggregate apart from the dataflow, with the dataflow's own rules.

use foldline_model::expr::Frame;
use foldline_model::fold::{Folder, Outcome};
use foldline_model::{Arena, Cell, Datum, Expr};
use foldline_plan::Plan;
use foldline_plan::aggregate::Aggregate;
use foldline_plan::binding::Payload;
use foldline_plan::tap::KNOWN_TO_FOLD;

use super::aggregate::{AggregateDecoder, POISON};
use super::event::Payloads;

pub struct StreamFolder {
    decoder: AggregateDecoder,
    folder: Folder,
}

impl StreamFolder {
    pub fn new(plan: &Plan, index: usize) -> StreamFolder {
        let (aggregate, payload) = (&plan.aggregates[index], Payload::Json(Expr::column(0)));
        let decoder = AggregateDecoder::new(
            index,
            aggregate,
            &plan.sources[aggregate.sources[aggregate.sources.len() - 1]],
            &payload,
        );
        StreamFolder { decoder, folder: Folder::default() }
    }

    /// Folds one event or more into `cells`, each with its JSON payload and a value in every column of `envelope`.
    /// It stops at the first that is poison, and gives its position and why it is.
    pub fn fold<'a>(
        &'a mut self,
        aggregate: &'a Aggregate,
        envelope: Vec<&'a [Datum<'a>]>,
        payloads: &'a [Datum<'a>],
        cells: &mut [Cell],
        arena: &'a Arena,
    ) -> Result<Outcome, (usize, String)> {
        let (count, nulls) = (payloads.len(), &*arena.repeat(Datum::Null, payloads.len()));
        let envelope = Frame::new(envelope, count, arena);
        let (groups, places, poison) = self.decoder.group(aggregate, &envelope, arena.collect(0..count as u32));
        let payloads = Payloads { record: &envelope, values: &[payloads], nulls };
        let decoded = self.decoder.decode_groups(aggregate, &groups, &payloads, &envelope);
        let (mut outcome, mut inputs) = (Outcome::Kept, Vec::new());
        for (row, (group, index)) in places.into_iter().enumerate() {
            let refuse = |why: Datum| (row, why.as_error().unwrap_or_default().to_string());
            if group == POISON {
                return Err(refuse(poison[index as usize]));
            }
            inputs.clear();
            inputs.extend(envelope.columns[..KNOWN_TO_FOLD].iter().map(|column| column[row]));
            inputs.extend(decoded[group as usize].carried(index as usize).map_err(refuse)?);
            let rule = &aggregate.events[groups[group as usize].event].rule;
            outcome = self.folder.apply(&aggregate.state, rule, &inputs, cells, arena).map_err(|why| (row, why))?;
        }
        Ok(outcome)
    }
}
