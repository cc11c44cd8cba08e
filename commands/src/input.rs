//! Reads a command's fields from the JSON of its body.

use arrow::datatypes::{DataType, FieldRef};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldline_model::json::Members;
use foldline_model::render::{self, excerpt};
use foldline_model::types::{self, BIGINT, TEXT};
use foldline_model::{Arena, Datum, Row};
use foldline_plan::command::{Command, EXPECTED_VERSION, IDEMPOTENCY_KEY, Sender};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub(crate) struct Input {
    /// One for each of the command's fields, with the defaults in place.
    pub fields: Row,
    /// The same as they were given, and as JSON without the values of sensitive ones.
    given: Row,
    pub redacted: String,
    pub expected_version: Option<i64>,
    pub idempotency_key: Option<String>,
}

/// Spells members so that neither their order, a NULL, nor the width of a type shows. It is digested and stored.
fn spell_members<'a>(members: impl Iterator<Item = (&'a FieldRef, Datum<'a>)>) -> String {
    let members = members.filter(|member| !member.1.is_null());
    let mut parts: Vec<_> =
        members.map(|(field, value)| format!("{}:{}", json!(field.name()), spell(value, field.data_type()))).collect();
    parts.sort_unstable();
    format!("{{{}}}", parts.join(","))
}

fn spell(value: Datum, data_type: &DataType) -> String {
    match data_type {
        DataType::Struct(fields) => spell_members(fields.iter().zip(value.items())),
        DataType::List(item) => {
            format!("[{}]", value.items().map(|own| spell(own, item.data_type())).collect::<Vec<_>>().join(","))
        }
        DataType::Decimal128(_, 1..) => {
            json!(render::text(value, data_type).unwrap_or_default().trim_end_matches('0').trim_end_matches('.'))
                .to_string()
        }
        _ => json!(render::text(value, data_type)).to_string(),
    }
}

impl Input {
    /// The same for two requests that give the same values.
    pub fn meaning(&self, command: &Command) -> String {
        spell_members(command.fields.iter().map(|own| &own.field).zip(self.given.iter()))
    }
}

/// Stored, so it may never change.
fn digest(parts: &[&str]) -> [u8; 16] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    *hash.finalize().first_chunk().expect("it has 32 bytes")
}

pub(crate) fn digest_text(parts: &[&str]) -> String {
    URL_SAFE_NO_PAD.encode(digest(parts))
}

/// A UUID.
pub(crate) fn derived_id(parts: &[&str]) -> String {
    uuid::Builder::from_custom_bytes(digest(parts)).into_uuid().to_string()
}

/// What the log keeps of an idempotency key.
pub(crate) fn key_digest(stream_type: &str, stream_id: &str, key: &str) -> String {
    digest_text(&[stream_type, stream_id, key])
}

/// Reads a body that is the events themselves. Its fields are each one's type, payload and id, in turn. An id may be empty.
fn read_events(body: &[u8]) -> Result<Input, String> {
    #[derive(serde::Deserialize)]
    struct Given<'a> {
        r#type: &'a str,
        #[serde(default)]
        id: &'a str,
        #[serde(borrow)]
        payload: &'a serde_json::value::RawValue,
    }
    let events: Vec<Given> =
        serde_json::from_slice(body).map_err(|error| format!("the body is not events: {error}"))?;
    let fields =
        Row::pack(events.iter().flat_map(|event| [event.r#type, event.payload.get(), event.id].map(Datum::text)));
    let redacted = json!({ "events": events.iter().map(|event| event.r#type).collect::<Vec<_>>() }).to_string();
    Ok(Input { fields, given: Row::default(), redacted, expected_version: None, idempotency_key: None })
}

/// What is wrong with a value's shape: the rest of the path to the place, and then the fault. No value is quoted.
fn misfit(value: &Value, data_type: &DataType) -> Option<String> {
    let expected = match (data_type, value) {
        (DataType::Struct(fields), Value::Object(members)) => {
            return misfit_members(members, fields).map(|fault| format!(".{fault}"));
        }
        (DataType::List(item), Value::Array(items)) => {
            let fault = |(index, own)| Some(format!("[{index}]{}", misfit(own, item.data_type())?));
            return items.iter().enumerate().find_map(fault);
        }
        (DataType::Struct(_), _) => "an object",
        (DataType::List(_), _) => "an array",
        (DataType::Boolean, Value::Bool(_)) => return None,
        (DataType::Boolean, _) => "true or false",
        (_, Value::String(_)) => return None,
        (_, Value::Number(_)) if data_type.is_numeric() => return None,
        _ if data_type.is_numeric() => "a number",
        _ => "a string",
    };
    Some(format!(" must be {expected}"))
}

fn misfit_members(members: &serde_json::Map<String, Value>, fields: &[FieldRef]) -> Option<String> {
    let is_named = |field: &FieldRef, name: &String| name == field.name() || name.to_lowercase() == *field.name();
    for (name, value) in members {
        let Some(field) = fields.iter().find(|field| is_named(field, name)) else {
            let known: Vec<_> = fields.iter().map(|field| field.name().as_str()).collect();
            return Some(format!("{} is not a field; there are: {}", excerpt(name.as_bytes()), known.join(", ")));
        };
        if let Some(fault) = misfit(value, field.data_type()).filter(|_| !value.is_null()) {
            return Some(format!("{}{fault}", field.name()));
        }
    }
    let is_given = |field: &FieldRef| members.iter().any(|(name, value)| is_named(field, name) && !value.is_null());
    fields
        .iter()
        .find(|field| !field.is_nullable() && !is_given(field))
        .map(|field| format!("{} is missing", field.name()))
}

/// Reads the bodies of one command.
pub(crate) struct Reader {
    /// The command's fields, then the expected version and the key.
    fields: Vec<FieldRef>,
    members: Members,
}

impl Reader {
    pub fn new(command: &Command) -> Reader {
        let own = command.fields.iter().map(|own| own.as_given());
        let fields: Vec<_> =
            own.chain([types::field(EXPECTED_VERSION, BIGINT), types::field(IDEMPOTENCY_KEY, TEXT)]).collect();
        Reader { members: Members::of(&fields).expect("every declarable type can be read from JSON"), fields }
    }

    pub fn read(&self, command: &Command, body: &[u8], arena: &Arena) -> Result<Input, String> {
        if command.sender == Sender::Recorder {
            return read_events(body);
        }
        let body = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii() {
            [] => b"{}",
            body => body,
        };
        // The shape is judged on one reading, and numbers are taken from another, which never makes a float of them.
        match serde_json::from_slice(body).map_err(|error| format!("the body is not JSON: {error}"))? {
            Value::Object(members) => misfit_members(&members, &self.fields).map_or(Ok(()), Err)?,
            _ => return Err("the body must be a JSON object".into()),
        }
        let values = arena.repeat(Datum::Null, self.fields.len());
        self.members.read(body, values, arena).map_err(|malformed| malformed.to_string())?;
        let is_sensitive = |index: usize| command.fields.get(index).is_some_and(|own| own.is_sensitive);
        for (index, (field, value)) in self.fields.iter().zip(&*values).enumerate() {
            match value.as_error() {
                Some(_) if is_sensitive(index) => {
                    return Err(format!("{} is not a valid {}", field.name(), types::name(field.data_type())));
                }
                Some(message) => return Err(format!("{}: {message}", field.name())),
                None => {}
            }
        }

        let [given @ .., version, key] = &*values else { unreachable!("there are two more than the command has") };
        let filled = given.iter().zip(&command.fields).map(|(value, own)| match &own.default {
            Some(default) if value.is_null() => default.get(),
            _ => *value,
        });
        let mut redacted = String::with_capacity(body.len());
        let shown =
            given.iter().zip(&command.fields).filter(|(value, _)| !value.is_null()).map(|(value, own)| {
                match own.is_sensitive {
                    true => (own.field.name(), Datum::text("[redacted]"), &TEXT),
                    false => (own.field.name(), *value, own.field.data_type()),
                }
            });
        render::object(shown, &mut redacted);
        Ok(Input {
            fields: Row::pack(filled),
            expected_version: version.as_exact().map(|version| version as i64),
            idempotency_key: key.as_bytes().map(render::escape_invalid),
            given: Row::pack(given.iter().copied()),
            redacted,
        })
    }
}
