//! A batch of records as columns, and which of them have an envelope that can be used.

use arrow::array::ArrayRef;
use foldline_model::evidence::Witness;
use foldline_model::expr::Frame;
use foldline_model::records::{Flaw, Form, Records};
use foldline_model::{Arena, Datum, columns};
use foldline_plan::binding::{Binding, Payload};
use foldline_plan::purpose::Cut;
use foldline_plan::source::{Source, envelope::*};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::findings::{self, Reason};
use crate::parcel::Stray;

/// Which records count. The others are skipped.
#[derive(Clone, Default)]
pub struct Lens {
    /// An aggregate id.
    pub only: Option<Box<[u8]>>,
    pub cut: Option<Cut>,
}

pub(super) struct Batch<'a> {
    records: &'a Records,
    witness: Witness<'a>,
    /// The columns that the binding reads.
    pub frame: Frame<'a>,
    /// The source's envelope.
    pub envelope: Vec<&'a [Datum<'a>]>,
    /// JSON text, or the named values that stand in for it.
    pub payload: Vec<&'a [Datum<'a>]>,
    pub nulls: &'a [Datum<'a>],
    /// The column of the records that is the event id, if evidence keeps it.
    pub id_column: Option<usize>,
    /// Typed copies have these in the place of the event ids.
    pub id_hashes: Option<&'a [Datum<'a>]>,
}

#[derive(Default)]
pub(super) struct Sifted {
    pub readable: Vec<u32>,
    pub strays: Vec<Stray>,
    pub skipped: u64,
}

fn may_lack(source: &Source, column: usize) -> bool {
    matches!(column, EVENT_ID | OCCURRED_AT) || (column == VERSION && source.by_arrival)
}

impl<'a> Batch<'a> {
    /// `arrays` are the binding's leaves.
    pub fn new(binding: &'a Binding, records: &'a Records, arrays: &'a [ArrayRef], arena: &'a Arena) -> Batch<'a> {
        let rows = records.batch.num_rows();
        let frame = Frame::new(arrays.iter().map(|array| columns::read(array, 0..rows, arena)).collect(), rows, arena);
        let (nulls, envelope) = (&*arena.repeat(Datum::Null, rows), binding.envelope.iter());
        Batch {
            records,
            witness: Witness::new(records, arena),
            envelope: envelope
                .map(|value| if value.as_literal() == Some(Datum::Null) { nulls } else { value.evaluate_batch(&frame) })
                .collect(),
            payload: match &binding.payload {
                Payload::Json(text) => vec![text.evaluate_batch(&frame)],
                Payload::Fields(values) => values.iter().map(|(_, (value, _))| value.evaluate_batch(&frame)).collect(),
                Payload::Copies(_) => Vec::new(),
            },
            id_column: binding
                .leaves
                .plain_column(&binding.envelope[EVENT_ID])
                .filter(|_| records.origin.form == Form::Columns),
            id_hashes: binding.id_hashes.as_ref().map(|hashes| hashes.evaluate_batch(&frame)),
            frame,
            nulls,
        }
    }

    /// Bytes that a repeat of the record shares, for when its fields cannot be decoded.
    pub fn identity(&self, row: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.envelope[..=SCHEMA_VERSION].iter().chain(&self.payload).for_each(|column| column[row].pack(&mut bytes));
        bytes
    }

    pub fn stray(
        &self,
        row: usize,
        reason: Reason,
        detail: &str,
        aggregate: Option<&str>,
        has_envelope: bool,
    ) -> Stray {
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

    /// The times by which the lens cuts, and their name. A log's own events are recorded as they occur.
    fn times(&self, source: &Source, cut: Option<Cut>) -> Option<(&'a [Datum<'a>], &'static str)> {
        let (batch, form, arena) = (&self.records.batch, self.records.origin.form, self.frame.arena);
        let stand_ins = match (cut?, form) {
            (Cut::Version(_), _) => return None,
            (Cut::Business(_), _) => return Some((self.envelope[OCCURRED_AT], "occurred_at")),
            _ if source.is_log => self.envelope[OCCURRED_AT],
            (_, Form::Message { .. }) => {
                columns::read(batch.column(form.first_original(batch.num_columns())), 0..batch.num_rows(), arena)
            }
            _ => self.nulls,
        };
        let times = self.envelope[RECORDED_AT].iter().zip(stand_ins);
        Some((arena.collect(times.map(|(own, other)| if own.is_null() { *other } else { *own })), "recorded_at"))
    }

    /// `only` names the source's aggregate, if it has just one.
    pub fn sift(&self, source: &Source, binding: &'a Binding, lens: &Lens, only: Option<&str>) -> Sifted {
        let (rows, times) = (self.frame.rows, self.times(source, lens.cut));
        let kept = binding.filter.as_ref().map(|filter| filter.evaluate_batch(&self.frame));
        let mut sifted = Sifted { readable: Vec::with_capacity(rows), ..Sifted::default() };
        // Usually every record is sound, which a look down each column shows much sooner than one along each row.
        let is_usual = |column: usize| {
            self.envelope[column].iter().all(|value| match value {
                Datum::Int(number) => column != VERSION || *number >= source.first_version,
                Datum::Text([_, ..]) => true,
                Datum::Null => may_lack(source, column),
                _ => false,
            })
        };
        let takes_all = kept.is_none() && times.is_none() && lens.only.is_none();
        if takes_all && self.records.flaws.is_empty() && (AGGREGATE_ID..=OCCURRED_AT).all(is_usual) {
            sifted.readable.extend(0..rows as u32);
        }
        let mut flaws = self.records.flaws.iter().peekable();
        for row in sifted.readable.len()..rows {
            let flaw = flaws.next_if(|(flawed, _)| *flawed as usize == row).map(|(_, flaw)| flaw);
            let time = times.map(|(times, name)| (times[row], name));
            let is_unseen = lens.only.as_ref().is_some_and(|id| self.envelope[AGGREGATE_ID][row] != Datum::Text(id))
                || matches!((lens.cut, time), (Some(Cut::Recorded(last)), Some((Datum::Int(time), _))) if time > last);
            let fault = match (flaw, kept.map(|kept| kept[row])) {
                (Some(Flaw::Unreadable(detail)), _) if !is_unseen => Some(detail.clone()),
                (None, Some(Datum::Error(message))) if !is_unseen => Some(format!("filter: {message}")),
                (None, None | Some(Datum::Bool(true))) if !is_unseen => {
                    self.envelope_fault(source, row).or_else(|| {
                        let (_, name) = time.filter(|time| !matches!(time.0, Datum::Int(_)))?;
                        Some(format!("it has no {name} to tell whether it is before or after the time asked for"))
                    })
                }
                _ => {
                    sifted.skipped += 1;
                    continue;
                }
            };
            match (fault, self.envelope[VERSION][row]) {
                (Some(detail), _) => sifted.strays.push(self.stray(row, Reason::Unreadable, &detail, only, false)),
                (None, Datum::Int(version)) if version < source.first_version => {
                    let detail =
                        format!("version {version} is below the source's first_version, {}", source.first_version);
                    sifted.strays.push(self.stray(row, Reason::Unreadable, &detail, only, true));
                }
                _ => sifted.readable.push(row as u32),
            }
        }
        sifted
    }
}
