//! Decodes the payloads of one type of event: reads the fields, upcasts them, and checks them.

use arrow::datatypes::{DataType, Field};
use foldline_model::expr::{Frame, Unary};
use foldline_model::json::Members;
use foldline_model::limits::RECORD_BYTES;
use foldline_model::notation::Notation;
use foldline_model::{Datum, Expr};
use foldline_plan::aggregate::{Event, WRITTEN};
use foldline_plan::binding::Payload;
use foldline_plan::source::envelope::EVENT_TYPE;
use xxhash_rust::xxh3::xxh3_64;

/// The payloads of a batch.
pub(super) struct Payloads<'b, 'a> {
    /// The columns that the binding reads.
    pub record: &'b Frame<'a>,
    /// JSON text, or the named values that stand in for it.
    pub values: &'b [&'a [Datum<'a>]],
    pub nulls: &'a [Datum<'a>],
}

pub(super) struct EventDecoder {
    reader: Reader,
    /// The values of each of the event's upcasters, which read text as the source writes it.
    upcasts: Vec<Vec<Expr>>,
}

enum Reader {
    /// What to read of a payload of the current schema, and of an older one.
    Json { current: Members, older: Members },
    /// Each field that is read, over the record's columns.
    Fields(Vec<Expr>),
}

/// Payloads of one rule and one schema, decoded.
pub(super) struct Decoded<'a> {
    /// For a sound payload the hash of its type and fields; else an error that says why it is poison.
    verdicts: Vec<Result<u64, Datum<'a>>>,
    carried: Vec<&'a [Datum<'a>]>,
}

impl<'a> Decoded<'a> {
    /// What the fold needs of one event.
    pub fn carried(&self, index: usize) -> Result<impl Iterator<Item = Datum<'a>>, Datum<'a>> {
        self.verdicts[index].map(|_| self.carried.iter().map(move |column| column[index]))
    }

    /// Packs what the fold needs of one event.
    #[inline]
    pub fn pack(&self, index: usize, out: &mut Vec<u8>) -> Result<u64, Datum<'a>> {
        self.verdicts[index].inspect(|_| self.carried.iter().for_each(|column| column[index].pack(out)))
    }
}

impl EventDecoder {
    pub fn new(event: &Event, payload: &Payload, notation: Notation) -> Self {
        let members = |count: usize| {
            Members::of(&event.read[..count]).expect("every declarable type can be read from JSON").following(notation)
        };
        let reader = match payload {
            Payload::Json(_) => Reader::Json { current: members(event.fields.len()), older: members(event.read.len()) },
            Payload::Fields(values) => Reader::Fields(
                event.read.iter().map(|field| Payload::field(values, field).following(notation)).collect(),
            ),
            Payload::Copies(values) => {
                Reader::Fields(event.read.iter().map(|field| Payload::copy(values, field)).collect())
            }
        };
        let notation = if matches!(payload, Payload::Json(_)) { notation.in_json() } else { notation };
        let upcasts = event
            .upcasts
            .iter()
            .map(|own| own.assignments.iter().map(|set| set.1.clone().following(notation)).collect());
        EventDecoder { reader, upcasts: upcasts.collect() }
    }

    /// The declared fields as the payloads have them, and for those that may be `older` also what upcasters read.
    pub fn read<'a>(
        &'a self,
        event: &Event,
        is_older: bool,
        payloads: &Payloads<'_, 'a>,
        rows: &[u32],
        verdicts: &mut [Result<u64, Datum<'a>>],
    ) -> Vec<&'a [Datum<'a>]> {
        let (arena, width) = (payloads.record.arena, if is_older { event.read.len() } else { event.fields.len() });
        let members = match &self.reader {
            Reader::Fields(fields) => {
                return payloads.record.select(rows, &fields[..width]).evaluate(&fields[..width]);
            }
            Reader::Json { current, older } => {
                if is_older {
                    older
                } else {
                    current
                }
            }
        };
        // Row by row first: a value that has just been written is slow to copy.
        let values = arena.repeat(Datum::Null, width * rows.len());
        for (index, &row) in rows.iter().enumerate() {
            match payloads.values[0][row as usize] {
                Datum::Text(text) if text.len() > RECORD_BYTES => {
                    verdicts[index] =
                        Err(arena.error(format_args!("payload: larger than the limit of {} MiB", RECORD_BYTES >> 20)));
                }
                Datum::Text(text @ [_, ..]) => {
                    if let Err(malformed) = members.read(text, &mut values[index * width..][..width], arena) {
                        verdicts[index] = Err(arena.error(format_args!("payload: {malformed}")));
                    }
                }
                Datum::Error(message) => verdicts[index] = Err(arena.error(format_args!("payload: {message}"))),
                _ => {}
            }
        }
        let column = |slot: usize| match event.read[slot].name().strip_prefix(WRITTEN) {
            None => &*arena.collect(values.chunks_exact(width).map(|row| row[slot])),
            Some(name) => {
                let member = Unary::JsonMember(Members::as_text(&[name.into()]));
                &*arena.collect(rows.iter().map(|&row| member.apply(payloads.values[0][row as usize], arena)))
            }
        };
        (0..width).map(column).collect()
    }

    pub fn decode<'a>(
        &'a self,
        event: &'a Event,
        schema: i64,
        payloads: &Payloads<'_, 'a>,
        envelope: &Frame<'a>,
        rows: &[u32],
    ) -> Decoded<'a> {
        let arena = envelope.arena;
        let upcasts = &event.upcasts[event.upcasts.partition_point(|upcast| upcast.from < schema)..];

        let mut verdicts = vec![Ok(0); rows.len()];

        let first = envelope.columns.len();
        let mut frame = envelope.clone();
        frame.columns.resize(first + event.read.len(), payloads.nulls);
        let is_envelope = |expr: &&Expr| expr.columns().iter().any(|&column| column < first);
        let mut frame = frame.select(rows, event.batch_exprs().filter(is_envelope));
        frame.columns.truncate(first);
        frame.columns.extend(self.read(event, !upcasts.is_empty(), payloads, rows, &mut verdicts));
        for (upcast, values) in upcasts.iter().zip(&self.upcasts[self.upcasts.len() - upcasts.len()..]) {
            let values: Vec<_> = values.iter().map(|value| value.evaluate_batch(&frame)).collect();
            upcast.assignments.iter().zip(values).for_each(|((slot, _), value)| frame.columns[first + slot] = value);
        }

        let type_hash = event.name.as_ref().map(|name| xxh3_64(name.as_bytes()));
        for (verdict, &row) in verdicts.iter_mut().zip(rows) {
            if let Ok(hash) = verdict {
                *hash = type_hash.unwrap_or_else(|| {
                    xxh3_64(envelope.columns[EVENT_TYPE][row as usize].as_bytes().unwrap_or_default())
                });
            }
        }
        for (field, column) in event.fields.iter().zip(&frame.columns[first..]) {
            for (verdict, value) in verdicts.iter_mut().zip(*column) {
                let Ok(hash) = verdict else { continue };
                *hash = value.hash(*hash);
                if let Datum::Error(message) = value {
                    *verdict = Err(arena.error(format_args!("payload.{}: {message}", field.name())));
                } else if matches!(value, Datum::Null | Datum::Nested(_))
                    && let Some(path) = missing(*value, field)
                {
                    *verdict = Err(arena.error(format_args!("payload.{path} is missing")));
                }
            }
        }
        Decoded { verdicts, carried: frame.evaluate(&event.carried) }
    }
}

/// The path to a required part of `value` that is NULL.
fn missing(value: Datum, field: &Field) -> Option<String> {
    match value {
        Datum::Null if !field.is_nullable() => Some(field.name().clone()),
        Datum::Nested(_) => missing_inside(value, field.data_type()).map(|path| format!("{}.{path}", field.name())),
        _ => None,
    }
}

fn missing_inside(value: Datum, data_type: &DataType) -> Option<String> {
    match data_type {
        DataType::Struct(fields) => value.items().zip(fields).find_map(|(part, field)| missing(part, field)),
        DataType::List(item) if item.data_type().is_nested() => {
            value.items().find_map(|part| missing_inside(part, item.data_type()))
        }
        _ => None,
    }
}
