//! The sample's types of event, and the fields of each.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use foldline_model::limits::SCHEMA_VERSION;

use super::envelope::{Envelope, ONLY_TYPE};
use super::shape::{Kind, Shape};
use super::value::Value;

/// A column with more values than this is not one of types.
pub const MOST_TYPES: usize = 500;

#[derive(Default)]
pub struct EventType {
    pub name: String,
    /// The highest that it has had, or 0.
    pub schema: i64,
    pub payload: Shape,
}

#[derive(Default)]
pub struct Events {
    /// In the order in which they first came.
    pub types: Vec<EventType>,
    positions: HashMap<String, usize>,
    /// The payloads of all types together.
    pub all: Shape,
}

impl Events {
    pub fn add(&mut self, envelope: &Envelope, record: &Value) {
        let name = envelope.event_type.as_ref().map_or(Some(ONLY_TYPE), |path| record.at(path).text());
        let Some(name) = name.filter(|name| !name.is_empty() && self.types.len() <= MOST_TYPES) else { return };
        let position = *self.positions.entry(name.into()).or_insert_with(|| {
            self.types.push(EventType { name: name.into(), ..EventType::default() });
            self.types.len() - 1
        });
        let event = &mut self.types[position];
        let schema = envelope.schema_version.as_ref().and_then(|path| record.at(path).integer());
        event.schema = event.schema.max(schema.filter(|schema| *schema <= SCHEMA_VERSION).unwrap_or(1));
        let payload = record.at(envelope.payload.as_deref().unwrap_or_default());
        // A payload that is cut short says nothing about the fields.
        if matches!(payload, Value::Object(_) | Value::Null) {
            let is_taken = |name: &String| envelope.taken.iter().any(|path| path[..] == *std::slice::from_ref(name));
            let fields = payload.members().iter().filter(|own| envelope.payload.is_some() || !is_taken(&own.0));
            event.payload.add_members(fields.clone());
            self.all.add_members(fields);
        }
    }

    /// The type of a plain field, if it can be the same in all events that have it.
    pub fn shared_type(&self, name: &str) -> Option<DataType> {
        let all = self.all.member(name)?;
        let mut own = self.types.iter().filter_map(|event| event.payload.member(name));
        let is_alike = own.all(|own| own.kind == all.kind || matches!(own.kind, Kind::Unknown | Kind::Date));
        all.scalar_type(name).filter(|_| is_alike)
    }
}
