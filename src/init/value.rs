//! A record of the sample as a tree, whatever its format. Numbers keep their digits.

use arrow::datatypes::DataType;
use foldline_model::exact::Exact;
use foldline_model::types::{self, fold_case};
use foldline_model::{Arena, Datum, render};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// What lies deeper is taken as text.
const DEPTH: usize = 8;

#[derive(Clone, Hash)]
pub enum Value {
    Null,
    Bool(bool),
    Number(String),
    /// A number that the file itself has as a float.
    Float(String),
    Text(String),
    /// Text that may stand for any type, as in CSV.
    Cell(String),
    /// What no declared type can read.
    Unreadable,
    List(Vec<Value>),
    /// Its names are in lower case.
    Object(Vec<(String, Value)>),
}

/// Reads an object's members in their order.
struct Members(usize);

impl<'de> Visitor<'de> for Members {
    type Value = Value;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Value, M::Error> {
        let mut members = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            // A declared name has no space around it, and so would not find this member.
            let value = if name == name.trim() { Value::nested(value, self.0 + 1) } else { Value::Unreadable };
            members.push((name, value));
        }
        Ok(Value::object(members))
    }
}

impl Value {
    pub fn object(members: impl IntoIterator<Item = (impl AsRef<str>, Value)>) -> Value {
        let mut all: Vec<(String, Value)> = Vec::new();
        for (name, value) in members {
            let name = fold_case(name.as_ref());
            match all.iter_mut().find(|own| own.0 == name) {
                Some(twice) => twice.1 = Value::Unreadable,
                None => all.push((name, value)),
            }
        }
        Value::Object(all)
    }

    /// `None` unless the text is a JSON object.
    pub fn parse(text: &str) -> Option<Value> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let object = text.trim_start().starts_with('{').then(|| reader.deserialize_map(Members(0)).ok())?;
        object.filter(|_| reader.end().is_ok())
    }

    fn nested(raw: &RawValue, depth: usize) -> Value {
        let text = raw.get();
        let value = match text.as_bytes()[0] {
            b'{' | b'[' if depth > DEPTH => Ok(Value::Text(text.into())),
            b'{' => serde_json::Deserializer::from_str(text).deserialize_map(Members(depth)),
            b'[' => serde_json::from_str::<Vec<&RawValue>>(text)
                .map(|items| Value::List(items.into_iter().map(|item| Value::nested(item, depth + 1)).collect())),
            b'"' => serde_json::from_str(text).map(Value::Text),
            b'n' => Ok(Value::Null),
            first @ (b't' | b'f') => Ok(Value::Bool(first == b't')),
            _ => Ok(Value::Number(text.into())),
        };
        value.unwrap_or(Value::Unreadable)
    }

    pub fn of(datum: Datum, data_type: &DataType) -> Value {
        let text = || render::text(datum, data_type).unwrap_or_default();
        match (datum, data_type) {
            (Datum::Null, _) => Value::Null,
            (Datum::Error(_), _) => Value::Unreadable,
            _ if types::storable(data_type).is_none() => Value::Unreadable,
            (_, DataType::Dictionary(_, values)) => Value::of(datum, values),
            (Datum::Bool(value), _) => Value::Bool(value),
            (Datum::Float(_), _) => Value::Float(text()),
            (_, DataType::FixedSizeBinary(16)) => Value::Text(text()),
            (Datum::Text(bytes), _) => str::from_utf8(bytes).map_or(Value::Unreadable, |text| Value::Text(text.into())),
            (_, DataType::Struct(fields)) => Value::object(
                fields
                    .iter()
                    .zip(datum.items())
                    .map(|(field, item)| (field.name(), Value::of(item, field.data_type()))),
            ),
            _ if let Some(item) = types::item_type(data_type) => {
                Value::List(datum.items().map(|own| Value::of(own, item)).collect())
            }
            _ if data_type.is_numeric() => Value::Number(text()),
            _ => Value::Text(text()),
        }
    }

    /// A record whose columns of JSON text are objects.
    pub fn opened(mut self) -> Value {
        let Value::Object(members) = &mut self else { return self };
        for (_, value) in members {
            if let Value::Text(text) | Value::Cell(text) = value
                && let Some(object) = Value::parse(text)
            {
                *value = object;
            }
        }
        self
    }

    pub fn members(&self) -> &[(String, Value)] {
        if let Value::Object(members) = self { members } else { &[] }
    }

    pub fn at(&self, path: &[String]) -> &Value {
        path.iter().fold(self, |value, name| {
            value.members().iter().find(|member| member.0 == *name).map_or(&Value::Null, |member| &member.1)
        })
    }

    /// In any spelling that a source takes for one, as 2.0 is.
    pub fn integer(&self) -> Option<i64> {
        let number = Exact::of(&types::BIGINT)?.parse(self.text()?.as_bytes(), &Arena::default()).as_exact();
        number?.try_into().ok()
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Value::Number(text) | Value::Float(text) | Value::Text(text) | Value::Cell(text) => Some(text),
            _ => None,
        }
    }
}
