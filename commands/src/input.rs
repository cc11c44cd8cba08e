//! Reads a command's fields from the JSON of its body.

use arrow::datatypes::{DataType, FieldRef};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldline_model::json::Members;
use foldline_model::render::{self, excerpt};
use foldline_model::types::{self, BIGINT, TEXT, fold_case};
use foldline_model::{Arena, Datum, Row};
use foldline_plan::command::{Command, EXPECTED_VERSION, IDEMPOTENCY_KEY};
use serde_json::Value;
use sha2::{Digest, Sha256};

const REDACTED: &str = "\"[redacted]\"";

pub(crate) struct Input {
    /// One for each of the command's fields, with the defaults in place.
    pub fields: Row,
    pub expected_version: Option<i64>,
    pub idempotency_key: Option<String>,
    /// The fields that were given, as JSON in one spelling.
    pub spelled: String,
    /// The same without the values of sensitive fields, if there are any.
    pub redacted: Option<String>,
}

/// Stored, so it may never change.
pub(crate) fn digest(parts: &[&str]) -> [u8; 16] {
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
    /// The command's fields in the order of their names, which a reordered declaration does not change.
    order: Vec<usize>,
}

impl Reader {
    pub fn new(command: &Command) -> Reader {
        let own = command.fields.iter().map(|own| own.as_given());
        let fields: Vec<_> =
            own.chain([types::field(EXPECTED_VERSION, BIGINT), types::field(IDEMPOTENCY_KEY, TEXT)]).collect();
        let mut order: Vec<_> = (0..command.fields.len()).collect();
        order.sort_by_key(|&index| fold_case(fields[index].name()));
        Reader { members: Members::of(&fields).expect("every declarable type can be read from JSON"), fields, order }
    }

    pub fn read(&self, command: &Command, body: &[u8], arena: &Arena) -> Result<Input, String> {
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

        let spell = |redacts: bool| {
            let mut text = String::with_capacity(body.len() + 2);
            for &index in self.order.iter().filter(|&&index| !values[index].is_null()) {
                text.push(if text.is_empty() { '{' } else { ',' });
                render::string(self.fields[index].name(), &mut text);
                text.push(':');
                match redacts && is_sensitive(index) {
                    true => text.push_str(REDACTED),
                    false => render::json(values[index], self.fields[index].data_type(), &mut text),
                }
            }
            text.push_str(if text.is_empty() { "{}" } else { "}" });
            text
        };
        let [given @ .., version, key] = &*values else { unreachable!("there are two more than the command has") };
        let filled = given.iter().zip(&command.fields).map(|(value, own)| match &own.default {
            Some(default) if value.is_null() => default.get(),
            _ => *value,
        });
        Ok(Input {
            fields: Row::pack(filled),
            expected_version: version.as_exact().map(|version| version as i64),
            idempotency_key: key.as_bytes().map(render::escape_invalid),
            spelled: spell(false),
            redacted: command.fields.iter().any(|own| own.is_sensitive).then(|| spell(true)),
        })
    }
}
