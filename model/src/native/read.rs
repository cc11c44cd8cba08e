//! Values as Rust's types. A decimal is given as text, so it can never become a float unseen.

use arrow::datatypes::DataType;
use serde::de::value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

use super::Typed;
use crate::types::item_type;
use crate::{Datum, render};

struct Reader<'a>(Datum<'a>, &'a DataType);

pub(super) fn value<T: DeserializeOwned>((value, data_type): Typed) -> Result<T, String> {
    T::deserialize(Reader(value, data_type)).map_err(|error| error.to_string())
}

pub(super) fn variant<T: DeserializeOwned>(name: &str, (value, data_type): Typed) -> Result<T, String> {
    let entry = MapDeserializer::<_, Error>::new([(name, Reader(value, data_type))].into_iter());
    T::deserialize(MapAccessDeserializer::new(entry)).map_err(|error| error.to_string())
}

impl<'a> IntoDeserializer<'a, Error> for Reader<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for Reader<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.0, self.1) {
            (Datum::Null, _) => visitor.visit_unit(),
            (Datum::Error(why), _) => Err(de::Error::custom(why)),
            (Datum::Bool(value), _) => visitor.visit_bool(value),
            (Datum::Float(value), _) => visitor.visit_f64(value),
            (Datum::Int(value), DataType::Int32 | DataType::Int64 | DataType::Timestamp(..)) => {
                visitor.visit_i64(value)
            }
            (Datum::Nested(_), DataType::Struct(fields)) => {
                let members = fields.iter().zip(self.0.items());
                visitor.visit_map(MapDeserializer::new(
                    members.map(|(field, own)| (&**field.name(), Reader(own, field.data_type()))),
                ))
            }
            (Datum::Nested(_), list) => {
                let item = item_type(list).unwrap_or(&DataType::Null);
                SeqDeserializer::new(self.0.items().map(|own| Reader(own, item))).deserialize_any(visitor)
            }
            _ => self.deserialize_str(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0.as_bytes().and_then(|bytes| std::str::from_utf8(bytes).ok()) {
            Some(text) => visitor.visit_borrowed_str(text),
            None => match render::text(self.0, self.1) {
                Some(text) => visitor.visit_string(text),
                None => visitor.visit_unit(),
            },
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// A list that is NULL, as it is before the first event, is empty.
    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let is_empty = self.0.is_null() && item_type(self.1).is_some();
        if is_empty { Reader(Datum::Nested(&[]), self.1) } else { self }.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &'static [&str], visitor: V) -> Result<V::Value, Error> {
        match self.0.as_bytes() {
            Some(name) => visitor.visit_enum(String::from_utf8_lossy(name).into_deserializer()),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_unit<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf unit_struct tuple tuple_struct map struct identifier
    }
}
