//! Sorts one aggregate's records by their rule, and packs the decoded deliveries for their workers.

use foldline_model::Datum;
use foldline_model::expr::Frame;
use foldline_model::render::excerpt;
use foldline_model::row::same_bytes;
use foldline_plan::aggregate::{Aggregate, Event};
use foldline_plan::binding::Payload;
use foldline_plan::source::{Source, envelope::*};
use hashbrown::HashTable;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::batch::Batch;
use super::event::{Decoded, EventDecoder, Payloads};
use crate::parcel::{self, Deliveries, Delivery, Head, owner};

pub(super) struct AggregateDecoder {
    pub index: usize,
    /// For each column of the aggregate's envelope, the source's column of that name.
    envelope: Vec<Option<usize>>,
    by_type: HashTable<(Box<[u8]>, usize)>,
    catch_all: Option<usize>,
    pub events: Vec<EventDecoder>,
    fold_reads_id: bool,
}

/// Records of one rule and one schema, which are decoded together.
pub(super) struct Group {
    pub event: usize,
    schema: i64,
    pub rows: Vec<u32>,
}

/// A record's group and its position there.
type Place = (u32, u32);
/// Stands for a group, for records that are poison before their payload is read.
pub(super) const POISON: u32 = u32::MAX;

impl AggregateDecoder {
    pub fn new(index: usize, aggregate: &Aggregate, source: &Source, payload: &Payload) -> Self {
        let mut by_type = HashTable::<(Box<[u8]>, usize)>::new();
        for (index, name) in aggregate
            .events
            .iter()
            .enumerate()
            .filter_map(|(index, event)| Some((index, event.name.as_ref()?.as_bytes())))
        {
            by_type.insert_unique(xxh3_64(name), (name.into(), index), |known| xxh3_64(&known.0));
        }
        AggregateDecoder {
            index,
            envelope: aggregate
                .envelope
                .iter()
                .map(|field| source.envelope.iter().position(|column| column.field == *field))
                .collect(),
            by_type,
            fold_reads_id: aggregate
                .events
                .iter()
                .flat_map(Event::fold_exprs)
                .any(|expr| expr.columns().contains(&EVENT_ID)),
            catch_all: aggregate.events.iter().position(|event| event.name.is_none()),
            events: aggregate.events.iter().map(|event| EventDecoder::new(event, payload, source.notation)).collect(),
        }
    }

    pub fn envelope<'a>(&self, batch: &Batch<'a>) -> Frame<'a> {
        let columns = self.envelope.iter().map(|column| column.map_or(batch.nulls, |column| batch.envelope[column]));
        Frame::new(columns.collect(), batch.frame.rows, batch.frame.arena)
    }

    pub fn has_rule(&self, event_type: &[u8]) -> bool {
        self.catch_all.is_some()
            || self.by_type.find(xxh3_64(event_type), |known| same_bytes(&known.0, event_type)).is_some()
    }

    pub fn group<'a>(
        &self,
        aggregate: &Aggregate,
        envelope: &Frame<'a>,
        rows: &[u32],
    ) -> (Vec<Group>, Vec<Place>, Vec<Datum<'a>>) {
        let (types, schemas, arena) = (envelope.columns[EVENT_TYPE], envelope.columns[SCHEMA_VERSION], envelope.arena);
        let mut groups: Vec<Group> = Vec::new();
        let mut groups_of_event = vec![Vec::<usize>::new(); aggregate.events.len()];
        let mut poison = Vec::new();
        let mut refuse = |why: std::fmt::Arguments| {
            poison.push(arena.error(why));
            (POISON, poison.len() as u32 - 1)
        };
        let mut place = |row: u32| {
            let name = types[row as usize].as_bytes().unwrap_or_default();
            let Some(event) = self
                .by_type
                .find(xxh3_64(name), |known| same_bytes(&known.0, name))
                .map(|known| known.1)
                .or(self.catch_all)
            else {
                return refuse(format_args!("there is no rule for the event type {}", excerpt(name)));
            };
            let schema = match (schemas[row as usize], aggregate.events[event].schema) {
                (Datum::Int(schema), Some(current)) if (1..=current).contains(&schema) => schema,
                (Datum::Int(schema), Some(current)) => {
                    return refuse(format_args!("schema_version is {schema}, and the rule knows 1 to {current}"));
                }
                _ => 1,
            };
            let known = &mut groups_of_event[event];
            let group = known.iter().copied().find(|&group| groups[group].schema == schema).unwrap_or_else(|| {
                known.push(groups.len());
                groups.push(Group { event, schema, rows: Vec::with_capacity(rows.len().min(512)) });
                groups.len() - 1
            });
            groups[group].rows.push(row);
            (group as u32, groups[group].rows.len() as u32 - 1)
        };
        let places = rows.iter().map(|&row| place(row)).collect();
        (groups, places, poison)
    }

    pub fn decode_groups<'a>(
        &'a self,
        aggregate: &'a Aggregate,
        groups: &[Group],
        payloads: &Payloads<'_, 'a>,
        envelope: &Frame<'a>,
    ) -> Vec<Decoded<'a>> {
        let decode = |Group { event, schema, rows }: &Group| {
            self.events[*event].decode(&aggregate.events[*event], *schema, payloads, envelope, rows)
        };
        groups.iter().map(decode).collect()
    }

    /// Each worker's share of `rows`, in their order. Events that occurred after `last_time` only take their versions.
    pub fn decode<'a>(
        &'a self,
        aggregate: &'a Aggregate,
        batch: &Batch<'a>,
        envelope: &Frame<'a>,
        rows: &[u32],
        (workers, last_time): (usize, Option<i64>),
    ) -> Vec<Deliveries> {
        let (groups, places, poison) = self.group(aggregate, envelope, rows);
        let payloads = Payloads { record: &batch.frame, values: &batch.payload, nulls: batch.nulls };
        let decoded = self.decode_groups(aggregate, &groups, &payloads, envelope);

        let expected = rows.len() / workers * 9 / 8 + 8;
        let share = |_| Deliveries {
            aggregate: self.index,
            delivery: Delivery::First,
            heads: Vec::with_capacity(expected),
            bodies: Vec::with_capacity(expected * 72),
        };
        let mut shares: Vec<_> = (0..workers).map(share).collect();
        let [keys, versions, ids] = [AGGREGATE_ID, VERSION, EVENT_ID].map(|column| envelope.columns[column]);
        let id_column = batch.id_column.filter(|_| !self.fold_reads_id);
        // In a loop of their own, several hashes are under way at once.
        let hash = |&row: &u32| {
            let key_hash = xxh3_64(keys[row as usize].as_bytes().unwrap_or_default());
            let id_hash = match batch.id_hashes.map(|hashes| hashes[row as usize]) {
                Some(Datum::Int(hash)) => hash as u64,
                _ => xxh3_64(ids[row as usize].as_bytes().unwrap_or_default()),
            };
            (key_hash, key_hash ^ id_hash.rotate_left(32))
        };
        let hashes: Vec<_> = rows.iter().map(hash).collect();
        for ((&row, place), &(key_hash, id_hash)) in rows.iter().zip(&places).zip(&hashes) {
            let at = row as usize;

            let id = match batch.id_hashes {
                Some(hashes) => (!hashes[at].is_null()).then(|| ids[at].as_bytes().unwrap_or_default()),
                None => ids[at].as_bytes().filter(|id| !id.is_empty()),
            };
            let version = if let Datum::Int(version) = versions[at] { version } else { 0 };
            let Deliveries { heads, bodies, .. } = &mut shares[owner(parcel::group(key_hash), workers)];
            keys[at].pack(bodies);
            match (id, id_column) {
                (None, _) => Datum::Null.pack(bodies),
                (Some(id), None) => Datum::Text(id).pack(bodies),
                (_, Some(column)) => Datum::Int(column as i64).pack(bodies),
            }

            let sound = match *place {
                (POISON, index) => Err(poison[index as usize]),
                (group, index) => decoded[group as usize]
                    .pack(index as usize, bodies)
                    .map(|hash| (Head::rule_of(groups[group as usize].event, groups[group as usize].schema), hash)),
            };
            let (rule, fields_hash) = sound.unwrap_or_else(|why| {
                why.pack(bodies);
                (Head::POISON, xxh3_64(&batch.identity(at)))
            });
            let id_hash = match id {
                Some(_) => id_hash,
                None => xxh3_64_with_seed([fields_hash, version as u64].map(u64::to_le_bytes).as_flattened(), key_hash),
            };
            let content_hash = if id.is_some() { fields_hash ^ id_hash } else { fields_hash };
            let is_later = last_time.is_some_and(|last| envelope.columns[OCCURRED_AT][at] > Datum::Int(last));
            let rule = if is_later { Head::LATER } else { rule };
            heads.push(Head { key_hash, id_hash, content_hash, version, end: bodies.len(), row, rule });
        }
        shares
    }
}
