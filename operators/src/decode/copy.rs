//! Typed copies of what the rules read of each record, which a compacted archive keeps beside the record itself.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use foldline_model::Datum;
use foldline_model::records::{Form, Records};
use foldline_model::types::{self, BIGINT};
use foldline_plan::Plan;
use foldline_plan::copies::{EVENT_HASH, name_of};
use foldline_plan::mistake::Problem;
use foldline_plan::source::envelope::{EVENT_ID, EVENT_TYPE};
use xxhash_rust::xxh3::xxh3_64;

use super::aggregate::POISON;
use super::batch::{Batch, Sifted};
use super::event::Payloads;
use super::{Decoder, Pass};
use crate::parcel::Delivery;

pub struct Copier {
    decoder: Decoder,
    /// The source's envelope columns that are read.
    envelope: Vec<usize>,
    /// Those columns, the hash of the event id, and the payload's fields, as a typed batch names them.
    pub fields: Vec<FieldRef>,
}

/// One batch's copies.
pub struct Copied<'a> {
    /// One for each of the copier's fields.
    pub columns: Vec<&'a [Datum<'a>]>,

    /// Whether the copies of a record say all that the record does.
    pub is_whole: Vec<bool>,
}

impl Copier {
    pub fn new(plan: &Arc<Plan>, source: usize, schema: &Schema) -> Result<Copier, Problem> {
        let decoder =
            Decoder::new(plan.clone(), Pass { source, aggregates: Vec::new(), delivery: Delivery::First }, schema)?;
        let envelope: Vec<_> = plan.sources[source].envelope_read().collect();
        let mut fields: Vec<_> =
            envelope.iter().map(|&column| plan.sources[source].envelope[column].field.clone()).collect();
        fields.push(types::field(EVENT_HASH, BIGINT));
        fields.extend(plan.copied_fields(source));
        Ok(Copier { decoder, envelope, fields })
    }

    /// The column of the records that is one of the copies as it is, so that the copy can be left out.
    pub fn original(&self, field: usize, form: Form) -> Option<usize> {
        let binding = &self.decoder.binding;
        binding.leaves.plain_column(&binding.envelope[*self.envelope.get(field)?]).filter(|_| form == Form::Columns)
    }

    pub fn copy<T>(&mut self, records: &Records, take: impl FnOnce(Copied) -> T) -> T {
        self.decoder.arena.reset();
        let Decoder { plan, pass, binding, aggregates, arena, lens } = &self.decoder;
        let (arrays, rows) = (binding.leaves.arrays(&records.batch), records.batch.num_rows());
        let batch = Batch::new(binding, records, &arrays, arena);
        let Sifted { readable, .. } = batch.sift(&plan.sources[pass.source], binding, lens, None);
        let payloads = Payloads { record: &batch.frame, values: &batch.payload, nulls: batch.nulls };
        let first = self.envelope.len() + 1;
        let mut values: Vec<_> = self.fields[first..].iter().map(|_| arena.repeat(Datum::Null, rows)).collect();
        let (mut is_known, mut is_sound) = (vec![false; rows], vec![true; rows]);
        for decoder in aggregates {
            let aggregate = &plan.aggregates[decoder.index];
            let (groups, places, _) = decoder.group(aggregate, &decoder.envelope(&batch), &readable);
            // Of a schema that the rule does not know, no field is copied.
            for (&row, _) in readable.iter().zip(places).filter(|(_, place)| place.0 == POISON) {
                is_sound[row as usize] &=
                    !decoder.has_rule(batch.envelope[EVENT_TYPE][row as usize].as_bytes().unwrap_or_default());
            }
            for group in groups {
                let (event, mut verdicts) = (&aggregate.events[group.event], vec![Ok(0); group.rows.len()]);
                let read = decoder.events[group.event].read(event, true, &payloads, &group.rows, &mut verdicts);
                for (field, column) in event.read.iter().zip(read) {
                    let name = name_of(field);
                    let Some(own) = self.fields[first..].iter().position(|own| *own.name() == name) else { continue };
                    for (&row, value) in group.rows.iter().zip(column) {
                        values[own][row as usize] = *value;
                        is_sound[row as usize] &= !value.is_error();
                    }
                }
                for (&row, verdict) in group.rows.iter().zip(verdicts) {
                    is_known[row as usize] = true;
                    is_sound[row as usize] &= verdict.is_ok();
                }
            }
        }
        let hash = |id: &Datum| {
            id.as_bytes().filter(|id| !id.is_empty()).map_or(Datum::Null, |id| Datum::Int(xxh3_64(id) as i64))
        };
        let mut columns: Vec<_> = self.envelope.iter().map(|&column| batch.envelope[column]).collect();
        let is_whole =
            |row: usize| is_known[row] && is_sound[row] && !columns.iter().any(|column| column[row].is_error());
        let is_whole = (0..rows).map(is_whole).collect();
        columns.push(arena.collect(batch.envelope[EVENT_ID].iter().map(hash)));
        columns.extend(values.into_iter().map(|column| &*column));
        take(Copied { columns, is_whole })
    }
}
