//! Rust's types as values of the declared ones. What does not fit exactly is an error.

use std::cell::Cell;

use arrow::datatypes::{DataType, Fields};
use serde::de::value::Error;
use serde::ser::{self, Error as _, Impossible, Serialize, Serializer};

use super::{Events, Typed};
use crate::convert::Convert;
use crate::types::{self, TEXT, item_type};
use crate::{Arena, Datum};

type Written<'a> = Result<Datum<'a>, Error>;

#[derive(Clone, Copy)]
struct Writer<'a, 'c> {
    target: &'a DataType,
    /// A struct keeps those of these values that it does not write.
    base: Datum<'a>,
    /// For an event: those that there are, and which it is.
    events: Option<(&'a Events, &'c Cell<usize>)>,
    arena: &'a Arena,
}

pub(super) fn over<'a>(
    value: &impl Serialize,
    (base, target): Typed<'a>,
    arena: &'a Arena,
) -> Result<Datum<'a>, String> {
    value.serialize(Writer { target, base, events: None, arena }).map_err(|error| error.to_string())
}

pub(super) fn variant<'a>(
    value: &impl Serialize,
    events: &'a Events,
    chosen: &Cell<usize>,
    arena: &'a Arena,
) -> Result<Datum<'a>, String> {
    let writer = Writer { target: &DataType::Null, base: Datum::Null, events: Some((events, chosen)), arena };
    value.serialize(writer).map_err(|error| error.to_string())
}

impl<'a> Writer<'a, '_> {
    fn of(self, target: &'a DataType) -> Self {
        Writer { target, base: Datum::Null, events: None, ..self }
    }

    fn misfit(self, what: &str) -> Error {
        match self.events {
            Some(_) => Error::custom(format_args!("an event is a variant of an enum, and not {what}")),
            None => Error::custom(format_args!("{what} does not fit {}", types::name(self.target))),
        }
    }

    fn convert(self, value: Datum<'a>, from: &DataType) -> Written<'a> {
        let convert = Convert::between(from, self.target).filter(|_| self.events.is_none());
        let value = convert.ok_or_else(|| self.misfit(&types::name(from)))?.apply(value, self.arena);
        value.as_error().map_or(Ok(value), |why| Err(Error::custom(why)))
    }

    fn event(self, name: &str) -> Result<Self, Error> {
        let (events, chosen) = self.events.ok_or_else(|| self.misfit("an enum with fields"))?;
        let index = events.iter().position(|event| event.0 == name);
        chosen.set(index.ok_or_else(|| Error::custom(format_args!("the aggregate declares no event {name}")))?);
        Ok(self.of(&events[chosen.get()].1))
    }
}

struct Items<'a, 'c>(Writer<'a, 'c>, Vec<Datum<'a>>);

impl<'a> ser::SerializeSeq for Items<'a, '_> {
    type Ok = Datum<'a>;
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, item: &T) -> Result<(), Error> {
        item.serialize(self.0).map(|item| self.1.push(item))
    }

    fn end(self) -> Written<'a> {
        Ok(self.0.arena.nested(self.1))
    }
}

struct Members<'a, 'c>(Writer<'a, 'c>, &'a Fields, &'a mut [Datum<'a>]);

impl<'a> ser::SerializeStruct for Members<'a, '_> {
    type Ok = Datum<'a>;
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Error> {
        let index = self.1.iter().position(|field| field.name() == name);
        let index = index.ok_or_else(|| Error::custom(format_args!("`{name}` is not declared")))?;
        let value = value.serialize(self.0.of(self.1[index].data_type()));
        value.map(|value| self.2[index] = value).map_err(|why| Error::custom(format_args!("{name}: {why}")))
    }

    /// One that serde leaves out, as for being empty, must not keep its old value.
    fn skip_field(&mut self, name: &'static str) -> Result<(), Error> {
        ser::SerializeStruct::serialize_field(self, name, &())
    }

    fn end(self) -> Written<'a> {
        Ok(self.0.arena.nested(self.2.iter().copied()))
    }
}

impl<'a> ser::SerializeStructVariant for Members<'a, '_> {
    type Ok = Datum<'a>;
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Error> {
        ser::SerializeStruct::serialize_field(self, name, value)
    }

    fn end(self) -> Written<'a> {
        ser::SerializeStruct::end(self)
    }
}

impl<'a, 'c> Serializer for Writer<'a, 'c> {
    type Ok = Datum<'a>;
    type Error = Error;
    type SerializeSeq = Items<'a, 'c>;
    type SerializeStruct = Members<'a, 'c>;
    type SerializeStructVariant = Members<'a, 'c>;
    type SerializeTuple = Impossible<Datum<'a>, Error>;
    type SerializeTupleStruct = Impossible<Datum<'a>, Error>;
    type SerializeTupleVariant = Impossible<Datum<'a>, Error>;
    type SerializeMap = Impossible<Datum<'a>, Error>;

    fn serialize_bool(self, value: bool) -> Written<'a> {
        self.convert(Datum::Bool(value), &DataType::Boolean)
    }

    fn serialize_i8(self, value: i8) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_i16(self, value: i16) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_i32(self, value: i32) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_i64(self, value: i64) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_u8(self, value: u8) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_u16(self, value: u16) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_u32(self, value: u32) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_u64(self, value: u64) -> Written<'a> {
        self.serialize_i128(value.into())
    }

    fn serialize_i128(self, value: i128) -> Written<'a> {
        match (Datum::exact(value), self.target) {
            (value @ Datum::Int(_), DataType::Int64 | DataType::Timestamp(..)) => Ok(value),
            (value, _) => self.convert(value, &DataType::Decimal128(types::MAX_PRECISION, 0)),
        }
    }

    fn serialize_f32(self, value: f32) -> Written<'a> {
        self.serialize_f64(value.into())
    }

    fn serialize_f64(self, value: f64) -> Written<'a> {
        if self.target.is_floating() { Ok(Datum::Float(value)) } else { Err(self.misfit("a float")) }
    }

    fn serialize_char(self, value: char) -> Written<'a> {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, text: &str) -> Written<'a> {
        let text = Datum::Text(self.arena.bytes(text.as_bytes()));
        if matches!(self.target, DataType::Utf8) { Ok(text) } else { self.convert(text, &TEXT) }
    }

    fn serialize_bytes(self, _: &[u8]) -> Written<'a> {
        Err(self.misfit("bytes"))
    }

    fn serialize_none(self) -> Written<'a> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written<'a> {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Written<'a> {
        if self.events.is_some() { Err(self.misfit("nothing")) } else { Ok(self.base) }
    }

    fn serialize_unit_struct(self, _: &'static str) -> Written<'a> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, name: &'static str) -> Written<'a> {
        match self.events {
            Some(_) => ser::SerializeStruct::end(self.event(name)?.serialize_struct(name, 0)?),
            None => self.serialize_str(name),
        }
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Written<'a> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &'static str,
        value: &T,
    ) -> Written<'a> {
        value.serialize(self.event(name)?)
    }

    fn serialize_seq(self, length: Option<usize>) -> Result<Items<'a, 'c>, Error> {
        let item = item_type(self.target).ok_or_else(|| self.misfit("a list"))?;
        Ok(Items(self.of(item), Vec::with_capacity(length.unwrap_or(0))))
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Members<'a, 'c>, Error> {
        let DataType::Struct(fields) = self.target else { return Err(self.misfit("a struct")) };
        let values = self.arena.repeat(Datum::Null, fields.len());
        values.iter_mut().zip(self.base.items()).for_each(|(place, value)| *place = value);
        Ok(Members(self, fields, values))
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &'static str,
        length: usize,
    ) -> Result<Members<'a, 'c>, Error> {
        self.event(name)?.serialize_struct(name, length)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self::SerializeTuple, Error> {
        Err(self.misfit("a tuple"))
    }

    fn serialize_tuple_struct(self, _: &'static str, length: usize) -> Result<Self::SerializeTuple, Error> {
        self.serialize_tuple(length)
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, _: &str, length: usize) -> Result<Self::SerializeTuple, Error> {
        self.serialize_tuple(length)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self::SerializeMap, Error> {
        Err(self.misfit("a map"))
    }
}
