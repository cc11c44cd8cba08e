//! Values as text and as JSON, for casts, findings and messages.

use std::fmt::Write;

use arrow::datatypes::{DataType, TimeUnit};
use chrono::{DateTime, SecondsFormat};

use crate::Datum;
use crate::exact::Exact;
use crate::types::item_type;

pub(crate) const SECONDS_A_DAY: i64 = 86_400;

pub(crate) fn units_a_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

/// The number `value` × 10^-`scale`, with all of its places.
pub fn decimal(value: i128, scale: i64) -> String {
    match scale {
        0 => value.to_string(),
        1..=76 => {
            let digits = format!("{:0>width$}", value.unsigned_abs(), width = scale as usize + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale as usize);
            format!("{}{whole}.{fraction}", if value < 0 { "-" } else { "" })
        }
        _ => format!("{value}e{}", -scale),
    }
}

/// Bytes as text. A byte that is not UTF-8 becomes `\xNN`, so none is lost.
pub fn escape_invalid(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    text
}

/// The start of a value, quoted for a message.
pub fn excerpt(bytes: &[u8]) -> String {
    const SHOWN_BYTES: usize = 60;
    let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN_BYTES)]);
    format!("{shown:?}{}", if bytes.len() > SHOWN_BYTES { "…" } else { "" })
}

fn time(value: i64, per_second: i64) -> Option<DateTime<chrono::Utc>> {
    let nanoseconds = value.rem_euclid(per_second) * (1_000_000_000 / per_second);
    DateTime::from_timestamp(value.div_euclid(per_second), nanoseconds as u32)
}

/// A value as text; `None` for NULL and for an error. Lists and structs are JSON.
pub fn text(datum: Datum, data_type: &DataType) -> Option<String> {
    Some(match (datum, data_type) {
        (Datum::Null | Datum::Error(_), _) => return None,
        (_, DataType::Dictionary(_, values)) => return text(datum, values),
        (Datum::Bool(value), _) => value.to_string(),
        (Datum::Float(value), _) => format!("{value:?}"),
        (Datum::Text(bytes), DataType::FixedSizeBinary(16)) => {
            let mut uuid = String::with_capacity(36);
            for (index, byte) in bytes.iter().enumerate() {
                write!(uuid, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" }).ok()?;
            }
            uuid
        }
        (Datum::Text(bytes), _) => escape_invalid(bytes),
        (Datum::Nested(_), _) => {
            let mut out = String::new();
            json(datum, data_type, &mut out);
            out
        }
        (Datum::Int(days), DataType::Date32) => {
            time(days.saturating_mul(SECONDS_A_DAY), 1).map_or(days.to_string(), |time| time.date_naive().to_string())
        }
        (Datum::Int(value), DataType::Timestamp(unit, _)) => time(value, units_a_second(*unit))
            .map_or(value.to_string(), |time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
        (Datum::Int(value), DataType::Time32(unit) | DataType::Time64(unit)) => {
            time(value, units_a_second(*unit)).map_or(value.to_string(), |time| time.time().to_string())
        }
        (number, _) => decimal(number.as_exact()?, Exact::of(data_type).map_or(0, |exact| exact.scale.into())),
    })
}

pub fn json(datum: Datum, data_type: &DataType, out: &mut String) {
    match (datum, data_type) {
        (Datum::Nested(_), DataType::Struct(fields)) => {
            object(fields.iter().zip(datum.items()).map(|(field, item)| (field.name(), item, field.data_type())), out)
        }
        (Datum::Nested(_), DataType::Map(entries, _)) => {
            let DataType::Struct(parts) = entries.data_type() else { return out.push_str("null") };
            let members = datum.items().filter_map(|entry| {
                let mut entry = entry.items();
                Some((text(entry.next()?, parts[0].data_type())?, entry.next()?, parts[1].data_type()))
            });
            object(members, out);
        }
        (Datum::Nested(_), _) => {
            array(datum.items().map(|item| (item, item_type(data_type).unwrap_or(&DataType::Null))), out)
        }
        (Datum::Int(value), DataType::Int32 | DataType::Int64) => _ = write!(out, "{value}"),
        (Datum::Text(bytes), DataType::Utf8) if let Ok(text) = std::str::from_utf8(bytes) => string(text, out),
        _ => match text(datum, data_type) {
            None => out.push_str("null"),
            Some(text) if matches!(datum, Datum::Float(value) if !value.is_finite()) => string(&text, out),
            Some(text) if data_type.is_numeric() || *data_type == DataType::Boolean => out.push_str(&text),
            Some(text) => string(&text, out),
        },
    }
}

pub fn string(text: &str, out: &mut String) {
    match text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        true => out.push_str(&serde_json::Value::from(text).to_string()),
        false => out.extend(["\"", text, "\""]),
    }
}

pub fn object<'a>(members: impl Iterator<Item = (impl AsRef<str>, Datum<'a>, &'a DataType)>, out: &mut String) {
    out.push('{');
    for (index, (name, datum, data_type)) in members.enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        string(name.as_ref(), out);
        out.push(':');
        json(datum, data_type, out);
    }
    out.push('}');
}

fn array<'a>(items: impl Iterator<Item = (Datum<'a>, &'a DataType)>, out: &mut String) {
    out.push('[');
    for (index, (datum, data_type)) in items.enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        json(datum, data_type, out);
    }
    out.push(']');
}

/// How a finding names a row: one value as text, several as a JSON array.
pub fn key<'a>(values: impl IntoIterator<Item = (Datum<'a>, &'a DataType)>) -> Option<String> {
    match values.into_iter().collect::<Vec<_>>()[..] {
        [] => None,
        [(datum, data_type)] => text(datum, data_type),
        ref values => {
            let mut out = String::new();
            array(values.iter().copied(), &mut out);
            Some(out)
        }
    }
}
