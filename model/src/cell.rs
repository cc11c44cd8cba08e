//! One owned value in 16 bytes: a slot of an aggregate's state, or a literal.

use crate::{Datum, Row};

const INLINE_BYTES: usize = 14;

/// Numbers and short text are held in place; only larger values allocate.
#[derive(Debug, Default)]
pub enum Cell {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    ShortText(u8, [u8; INLINE_BYTES]),
    Packed(Box<Row>),
}

impl Cell {
    #[inline(always)]
    pub fn new(datum: Datum) -> Self {
        match datum {
            Datum::Int(value) => Cell::Int(value),
            Datum::Null => Cell::Null,
            Datum::Bool(value) => Cell::Bool(value),
            Datum::Float(value) => Cell::Float(value),
            Datum::Text(text) if text.len() <= INLINE_BYTES => {
                let mut bytes = [0; INLINE_BYTES];
                bytes[..text.len()].copy_from_slice(text);
                Cell::ShortText(text.len() as u8, bytes)
            }
            _ => Cell::Packed(Box::new(Row::pack([datum]))),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        if let Cell::Packed(row) = self { size_of::<Row>() + row.heap_bytes() } else { 0 }
    }

    #[inline(always)]
    pub fn get(&self) -> Datum<'_> {
        match self {
            Cell::Int(value) => Datum::Int(*value),
            Cell::Null => Datum::Null,
            Cell::Bool(value) => Datum::Bool(*value),
            Cell::Float(value) => Datum::Float(*value),
            Cell::ShortText(length, bytes) => Datum::Text(&bytes[..usize::from(*length)]),
            Cell::Packed(row) => row.get(0),
        }
    }
}

impl Clone for Cell {
    fn clone(&self) -> Cell {
        Cell::new(self.get())
    }

    /// Writes the usual values in place, which is several times faster than moving a clone there.
    #[inline(always)]
    fn clone_from(&mut self, source: &Cell) {
        match source {
            Cell::Null => *self = Cell::Null,
            Cell::Int(value) => *self = Cell::Int(*value),
            Cell::ShortText(length, bytes) => *self = Cell::ShortText(*length, *bytes),
            _ => *self = source.clone(),
        }
    }
}

impl PartialEq for Cell {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}
