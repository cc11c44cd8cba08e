//! Turns records into deliveries, a batch at a time, and addresses each to the worker that owns it.
//!
//! Everything that does not need an aggregate's state is done here, before the exchange.

mod aggregate;
mod event;
mod reference;
mod stream;

use std::sync::Arc;

use arrow::datatypes::Schema;
use foldline_model::evidence::Witness;
use foldline_model::expr::Frame;
use foldline_model::records::{Flaw, Form, Records};
use foldline_model::render::escape_invalid;
use foldline_model::row::Unpack;
use foldline_model::{Arena, Datum, columns};
use foldline_plan::Plan;
use foldline_plan::binding::{Binding, Payload};
use foldline_plan::mistake::Problem;
use foldline_plan::source::{Source, envelope::*};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use self::aggregate::AggregateDecoder;
pub use self::reference::ReferenceDecoder;
pub use self::stream::StreamFolder;
use crate::findings::{self, Reason};
use crate::parcel::{Contents, Delivery, Head, Stray, group, owner};

/// One pass over a source. There are several only where aggregates list their sources in conflicting orders.
#[derive(Clone, Debug, PartialEq)]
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
}

/// A batch as columns.
struct Batch<'a> {
    witness: Witness<'a>,
    /// The columns that the binding reads.
    frame: Frame<'a>,
    /// The source's envelope.
    envelope: Vec<&'a [Datum<'a>]>,
    /// JSON text, or the named values that stand in for it.
    payload: Vec<&'a [Datum<'a>]>,
    nulls: &'a [Datum<'a>],
    /// The column of the records that is the event id, if evidence keeps it.
    id_column: Option<usize>,
}

fn may_lack(source: &Source, column: usize) -> bool {
    matches!(column, EVENT_ID | OCCURRED_AT) || (column == VERSION && source.by_arrival)
}

impl Batch<'_> {
    /// Bytes that a repeat of the record shares, for when its fields cannot be decoded.
    fn identity(&self, row: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.envelope[..=SCHEMA_VERSION].iter().chain(&self.payload).for_each(|column| column[row].pack(&mut bytes));
        bytes
    }

    fn stray(&self, row: usize, reason: Reason, detail: &str, aggregate: Option<&str>, has_envelope: bool) -> Stray {
        let evidence = self.witness.evidence(row, &[]);
        let mut identity = if has_envelope { self.identity(row) } else { evidence.raw().into_bytes() };
        Datum::optional(aggregate).pack(&mut identity);
        let known =
            |column: usize| Some(self.envelope[column][row]).filter(|value| !value.is_error()).unwrap_or(Datum::Null);
        let subject = [Datum::optional(aggregate), known(AGGREGATE_ID), known(VERSION), known(EVENT_ID)];
        let identity = xxh3_128_with_seed(&identity, evidence.repair());
        let id = subject[..3].iter().fold(evidence.identity(), |hash, part| part.hash(hash));
        Stray { identity, id, row, reject: findings::reject(id, reason, detail, subject, &evidence) }
    }

    /// Why the record's envelope cannot be used, if it cannot.
    #[inline]
    fn envelope_fault(&self, source: &Source, row: usize) -> Option<String> {
        for column in AGGREGATE_ID..=OCCURRED_AT {
            let name = || source.envelope[column].field.name();
            match self.envelope[column][row] {
                Datum::Error(message) => return Some(format!("{}: {message}", name())),
                Datum::Null | Datum::Text([]) if !may_lack(source, column) => {
                    return Some(format!("{} is missing", name()));
                }
                _ => {}
            }
        }
        None
    }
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
        Ok(Decoder { plan, pass, binding, aggregates, arena: Arena::default() })
    }

    /// The aggregate id of one record, or why it would not reach a fold.
    pub fn preview(&mut self, record: Records) -> Result<String, String> {
        let (contents, text) = (self.decode(record, 1).remove(0), |value: Option<Datum>| {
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
    pub fn decode(&mut self, records: Records, workers: usize) -> Vec<Contents> {
        self.arena.reset();
        let (records, arena, source) = (Arc::new(records), &self.arena, &self.plan.sources[self.pass.source]);
        let (arrays, rows) = (self.binding.leaves.arrays(&records.batch), records.batch.num_rows());
        let frame = Frame::new(arrays.iter().map(|array| columns::read(array, 0..rows, arena)).collect(), rows, arena);
        let nulls = &*arena.repeat(Datum::Null, rows);
        let envelope = self.binding.envelope.iter();
        let batch = Batch {
            witness: Witness::new(&records, arena),
            envelope: envelope
                .map(|value| if value.as_literal() == Some(Datum::Null) { nulls } else { value.evaluate_batch(&frame) })
                .collect(),
            payload: match &self.binding.payload {
                Payload::Json(text) => vec![text.evaluate_batch(&frame)],
                Payload::Fields(values) => values.iter().map(|(_, (value, _))| value.evaluate_batch(&frame)).collect(),
            },
            frame,
            nulls,
            id_column: self
                .binding
                .leaves
                .plain_column(&self.binding.envelope[EVENT_ID])
                .filter(|_| records.origin.form == Form::Columns),
        };

        let only =
            if let [only] = &self.aggregates[..] { Some(self.plan.aggregates[only.index].name.as_str()) } else { None };
        let kept = self.binding.filter.as_ref().map(|filter| filter.evaluate_batch(&batch.frame));
        let (mut readable, mut strays, mut skipped) = (Vec::with_capacity(rows), Vec::new(), 0);
        let mut flaws = records.flaws.iter().peekable();
        // Usually every record is sound, which a look down each column shows much sooner than one along each row.
        let is_usual = |column: usize| {
            batch.envelope[column].iter().all(|value| match value {
                Datum::Int(number) => column != VERSION || *number >= source.first_version,
                Datum::Text([_, ..]) => true,
                Datum::Null => may_lack(source, column),
                _ => false,
            })
        };
        let all_sound = kept.is_none() && records.flaws.is_empty() && (AGGREGATE_ID..=OCCURRED_AT).all(is_usual);
        if all_sound {
            readable.extend(0..rows as u32);
        }
        for row in readable.len()..rows {
            let flaw = flaws.next_if(|(flawed, _)| *flawed as usize == row).map(|(_, flaw)| flaw);
            let fault = match (flaw, kept.map(|kept| kept[row])) {
                (Some(Flaw::Unreadable(detail)), _) => Some(detail.clone()),
                (None, Some(Datum::Error(message))) => Some(format!("filter: {message}")),
                (None, None | Some(Datum::Bool(true))) => batch.envelope_fault(source, row),
                _ => {
                    skipped += 1;
                    continue;
                }
            };
            match (fault, batch.envelope[VERSION][row]) {
                (Some(detail), _) => strays.push(batch.stray(row, Reason::Unreadable, &detail, only, false)),
                (None, Datum::Int(version)) if version < source.first_version => {
                    let detail =
                        format!("version {version} is below the source's first_version, {}", source.first_version);
                    strays.push(batch.stray(row, Reason::Unreadable, &detail, only, true));
                }
                _ => readable.push(row as u32),
            }
        }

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
                let mut shares = decoder.decode(aggregate, &batch, &envelope, &taken, workers);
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
