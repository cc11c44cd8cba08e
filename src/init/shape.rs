//! What the values in one place have been, and the type that reads them all exactly.

use arrow::datatypes::DataType;
use foldline_model::convert::Convert;
use foldline_model::exact::parse_any;
use foldline_model::types::{self, MAX_PRECISION};
use foldline_model::{Arena, Datum};
use foldline_plan::authoring::spell;

use super::names;
use super::value::Value;

/// An object with more names than this is a map, and is kept as JSON text.
const MEMBERS: usize = 200;
/// The digits that fit 64 bits.
const SMALL: i64 = 18;
/// A float is taken for a decimal if it has no more digits than these, before the point and after it.
const FLOAT: (i64, i64) = (9, 6);

#[derive(Clone, Copy, PartialEq, Default)]
pub enum Kind {
    /// Only NULL has been seen.
    #[default]
    Unknown,
    Boolean,
    Number,
    Date,
    Time,
    Text,
    List,
    Object,
    Unreadable,
}

#[derive(Default)]
pub struct Shape {
    pub kind: Kind,
    /// How many were not NULL, and how many of those were objects.
    pub count: u64,
    pub objects: u64,
    /// Of the numbers: the most digits before the point, and after it.
    pub digits: i64,
    pub places: i64,
    has_floats: bool,
    /// The first value that was only text.
    pub example: Option<String>,
    pub members: Vec<(String, Shape)>,
    pub is_map: bool,
    items: Option<Box<Shape>>,
}

fn is_time(text: &str) -> bool {
    let convert = Convert::ParseTime { units_a_second: 1_000_000 };
    text.as_bytes().get(4) == Some(&b'-') && !convert.apply(Datum::text(text), &Arena::default()).is_error()
}

impl Shape {
    fn number(&mut self, text: &str) -> Option<Kind> {
        let (value, scale) = parse_any(text.as_bytes())?;
        let written =
            text.split_once('.').filter(|_| !text.contains(['e', 'E'])).map_or(scale, |own| own.1.len() as i64);
        self.digits =
            self.digits.max(value.unsigned_abs().checked_ilog10().map_or(0, |log| i64::from(log) + 1 - scale));
        self.places = self.places.max(written);
        Some(Kind::Number)
    }

    /// A string is a number only where it is an amount, and a cell unless it is a code, as 007 is.
    fn text(&mut self, name: &str, text: &str, is_cell: bool) -> Kind {
        let plain = text.trim();
        let is_code = || matches!(plain.as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+', ..]) || names::is_code(name);
        let is_number = plain.ends_with(|last: char| last.is_ascii_digit())
            && parse_any(plain.as_bytes()).is_some()
            && (names::is_amount(name) || (is_cell && !is_code()));
        match is_number.then(|| self.number(plain)).flatten() {
            Some(number) => number,
            None if is_cell && ["true", "false"].iter().any(|word| word.eq_ignore_ascii_case(plain)) => Kind::Boolean,
            None if is_time(plain) && plain.len() == "2026-01-31".len() => Kind::Date,
            None if is_time(plain) => Kind::Time,
            None => {
                self.example.get_or_insert_with(|| text.into());
                Kind::Text
            }
        }
    }

    pub fn add_members<'a>(&mut self, members: impl Iterator<Item = &'a (String, Value)>) {
        self.objects += 1;
        for (name, value) in members {
            match self.members.iter().position(|own| own.0 == *name) {
                Some(known) => self.members[known].1.add(name, value),
                None if self.members.len() == MEMBERS => self.is_map = true,
                None => self.members.push_mut((name.clone(), Shape::default())).1.add(name, value),
            }
        }
    }

    pub fn add(&mut self, name: &str, value: &Value) {
        let kind = match value {
            Value::Null => return,
            _ if name.is_empty() => Kind::Unreadable,
            Value::Unreadable => Kind::Unreadable,
            Value::Bool(_) => Kind::Boolean,
            Value::Number(text) => self.number(text).unwrap_or(Kind::Text),
            Value::Float(text) => {
                self.has_floats = true;
                self.number(text).unwrap_or_else(|| {
                    self.digits = i64::from(MAX_PRECISION);
                    Kind::Number
                })
            }
            Value::Text(text) => self.text(name, text, false),
            Value::Cell(text) => self.text(name, text, true),
            Value::List(items) => {
                let shape = self.items.get_or_insert_default();
                items.iter().for_each(|item| shape.add(name, item));
                Kind::List
            }
            Value::Object(members) => {
                self.add_members(members.iter());
                Kind::Object
            }
        };
        self.count += 1;
        self.kind = match (self.kind, kind) {
            (Kind::Unknown, _) => kind,
            (known, _) if known == kind => kind,
            (Kind::Unreadable, _) | (_, Kind::Unreadable) => Kind::Unreadable,
            (Kind::Date | Kind::Time, Kind::Date | Kind::Time) => Kind::Time,
            _ => Kind::Text,
        };
    }

    pub fn member(&self, name: &str) -> Option<&Shape> {
        self.members.iter().find(|own| own.0 == name).map(|own| &own.1)
    }

    pub fn is_whole(&self) -> bool {
        self.kind == Kind::Number && self.places == 0 && self.digits <= SMALL
    }

    pub fn is_readable(&self) -> bool {
        self.kind != Kind::Unreadable && self.items.as_ref().is_none_or(|items| items.is_readable())
    }

    /// Later values may be larger, and an amount may have cents although the sample's have none.
    fn number_type(&self, name: &str) -> DataType {
        let places = if names::is_amount(name) && !names::is_in_cents(name) { self.places.max(2) } else { self.places };
        match self.digits + places {
            _ if self.has_floats && (self.digits > FLOAT.0 || self.places > FLOAT.1) => DataType::Float64,
            ..=SMALL if places == 0 => types::BIGINT,
            all if all + 4 <= SMALL => DataType::Decimal128(SMALL as u8, places as i8),
            all if all <= MAX_PRECISION.into() => DataType::Decimal128(MAX_PRECISION, places as i8),
            _ if names::is_amount(name) => types::TEXT,
            _ => DataType::Float64,
        }
    }

    /// `None` for a list or an object.
    pub fn scalar_type(&self, name: &str) -> Option<DataType> {
        Some(match self.kind {
            Kind::List | Kind::Object | Kind::Unreadable => return None,
            Kind::Unknown | Kind::Text => types::TEXT,
            Kind::Boolean => DataType::Boolean,
            Kind::Number => self.number_type(name),
            Kind::Date => DataType::Date32,
            Kind::Time => types::timestamp(),
        })
    }

    /// As a pipeline file spells it.
    pub fn declared(&self, name: &str) -> String {
        let member = |(name, own): &(String, Shape)| {
            format!("{} {}{}", spell::identifier(name), own.declared(name), own.null_among(self.objects))
        };
        let members: Vec<_> = self.members.iter().filter(|own| own.1.is_readable()).map(member).collect();
        match (self.kind, &self.items) {
            (Kind::List, Some(items)) => items.declared(name) + "[]",
            (Kind::Object, _) if !members.is_empty() && !self.is_map => format!("struct({})", members.join(", ")),
            _ => types::name(&self.scalar_type(name).unwrap_or(types::TEXT)),
        }
    }

    /// What follows its type, if it was looked for in that many `objects`.
    pub fn null_among(&self, objects: u64) -> &'static str {
        if self.count < objects { " null" } else { "" }
    }
}
