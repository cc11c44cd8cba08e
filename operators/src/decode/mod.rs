//! Turns records into deliveries, a batch at a time, and addresses each to the worker that owns it.
//!
//! Everything that does not need an aggregate's state is done here, before the exchange.

mod aggregate;
mod batch;
mod copy;
mod event;
mod reference;
mod stream;

use std::sync::Arc;

use arrow::datatypes::Schema;
use foldline_model::records::Records;
use foldline_model::render::escape_invalid;
use foldline_model::row::Unpack;
use foldline_model::{Arena, Datum};
use foldline_plan::Plan;
use foldline_plan::binding::Binding;
use foldline_plan::mistake::Problem;
use foldline_plan::purpose::Cut;
use foldline_plan::source::{Medium, envelope};
use serde::{Deserialize, Serialize};

use self::aggregate::AggregateDecoder;
pub use self::batch::Lens;
use self::batch::{Batch, Sifted};
pub use self::copy::{Copied, Copier};
pub use self::reference::ReferenceDecoder;
pub use self::stream::StreamFolder;
use crate::findings::Reason;
use crate::parcel::{Contents, Delivery, Head, group, owner};

/// One pass over a source. There are several only where aggregates list their sources in conflicting orders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub source: usize,
    pub aggregates: Vec<usize>,
    pub delivery: Delivery,
}

/// Decodes the records of one source that have one schema.
pub struct Decoder {
    plan: Arc<Plan>,
    pass: Pass,
    binding: Binding,
    aggregates: Vec<AggregateDecoder>,
    arena: Arena,
    lens: Lens,
}

impl Decoder {
    pub fn new(plan: Arc<Plan>, pass: Pass, schema: &Schema) -> Result<Decoder, Problem> {
        let source = &plan.sources[pass.source];
        let binding = source.bind(schema)?;
        let readers =
            plan.aggregates.iter().enumerate().filter(|(_, aggregate)| aggregate.sources.contains(&pass.source));
        let is_read = matches!(pass.delivery, Delivery::First | Delivery::Later);
        let aggregates = readers
            .filter(|(index, _)| is_read || pass.aggregates.contains(index))
            .map(|(index, aggregate)| AggregateDecoder::new(index, aggregate, source, &binding.payload))
            .collect();
        Ok(Decoder { plan, pass, binding, aggregates, arena: Arena::default(), lens: Lens::default() })
    }

    /// Fails if the records lack the time by which the lens cuts.
    pub fn look_through(&mut self, lens: Lens) -> Result<(), Problem> {
        let source = &self.plan.sources[self.pass.source];
        let needed = match lens.cut {
            Some(Cut::Business(_)) => Some(envelope::OCCURRED_AT),
            Some(Cut::Recorded(_)) if matches!(source.medium, Medium::Files(_)) => Some(envelope::RECORDED_AT),
            _ => None,
        };
        self.lens = lens;
        needed.filter(|&column| self.binding.envelope[column].columns().is_empty()).map_or(Ok(()), |column| {
            let name = source.envelope[column].field.name();
            Err(Problem::new(
                format!("there is no column `{name}` to cut by"),
                format!("set {name} = \"COLUMN\" in the source's envelope"),
            ))
        })
    }

    /// The aggregate id of one record, or why it would not reach a fold.
    pub fn preview(&mut self, record: Records) -> Result<String, String> {
        let (contents, text) = (self.decode(&Arc::new(record), 1).remove(0), |value: Option<Datum>| {
            escape_invalid(value.and_then(Datum::as_bytes).unwrap_or_default())
        });
        if let Some(stray) = contents.strays.first() {
            return Err(text(stray.reject.iter().nth(1)));
        }
        let taken =
            contents.deliveries.iter().find(|taken| !taken.heads.is_empty()).ok_or("the source would skip it")?;
        match Unpack::new(&taken.bodies).last() {
            Some(Datum::Error(why)) if taken.heads[0].rule == Head::POISON => Err(why.into()),
            _ => Ok(text(Unpack::new(&taken.bodies).next())),
        }
    }

    /// What each of `workers` gets of the records.
    pub fn decode(&mut self, records: &Arc<Records>, workers: usize) -> Vec<Contents> {
        self.arena.reset();
        let (arrays, rows) = (self.binding.leaves.arrays(&records.batch), records.batch.num_rows());
        let batch = Batch::new(&self.binding, records, &arrays, &self.arena);
        let only =
            if let [only] = &self.aggregates[..] { Some(self.plan.aggregates[only.index].name.as_str()) } else { None };
        let Sifted { readable, mut strays, skipped } =
            batch.sift(&self.plan.sources[self.pass.source], &self.binding, &self.lens, only);
        let last_time = if let Some(Cut::Business(time)) = self.lens.cut { Some(time) } else { None };

        let empty = Contents { records: records.clone(), deliveries: Vec::new(), strays: Vec::new(), skipped: 0 };
        let mut contents = vec![empty; workers];
        let mut routed = vec![false; rows];
        for decoder in &self.aggregates {
            let aggregate = &self.plan.aggregates[decoder.index];
            let envelope = decoder.envelope(&batch);
            let mut taken = readable.clone();
            if let Some(condition) = &aggregate.condition {
                let verdicts = condition.evaluate_batch(&envelope);
                taken.retain(|&row| {
                    let (row, verdict) = (row as usize, verdicts[row as usize]);
                    routed[row] |= verdict.is_true() || verdict.is_error();
                    if let Datum::Error(message) = verdict {
                        strays.push(batch.stray(
                            row,
                            Reason::Unreadable,
                            &format!("where: {message}"),
                            Some(&aggregate.name),
                            true,
                        ));
                    }
                    verdict.is_true()
                });
            } else {
                routed.fill(true);
            }
            if self.pass.aggregates.contains(&decoder.index) {
                let mut shares = decoder.decode(aggregate, &batch, &envelope, &taken, (workers, last_time));
                for share in &mut shares {
                    share.delivery = self.pass.delivery;
                    if aggregate.by_arrival && !records.versions.is_empty() {
                        share.heads.iter_mut().for_each(|head| head.version = records.versions[head.row as usize]);
                    }
                }
                contents.iter_mut().zip(shares).for_each(|(contents, share)| contents.deliveries.push(share));
            }
        }
        if self.pass.delivery != Delivery::Later {
            let unrouted = readable.iter().map(|&row| row as usize).filter(|&row| !routed[row]);
            strays.extend(
                unrouted.map(|row| batch.stray(row, Reason::Unrouted, "no aggregate's `where` takes it", None, true)),
            );
            strays
                .into_iter()
                .for_each(|stray| contents[owner(group(stray.identity as u64), workers)].strays.push(stray));
            contents[0].skipped = skipped;
        }
        contents
    }
}
