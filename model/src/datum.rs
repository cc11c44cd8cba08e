//! One value, borrowed from a row, an Arrow array or an arena.
//!
//! A datum does not know its type: the plan does. A failed computation is a value too, so an error
//! belongs to its row and matters only if something uses it.

use std::cmp::Ordering;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::row::Unpack;

#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Datum<'a> {
    Null,
    Bool(bool),
    /// An integer, an unscaled decimal, a date or a time that fits 64 bits.
    Int(i64),
    /// The same where it does not fit. Made only by [`Datum::exact`], so equal numbers have one form.
    Wide(Wide),
    Float(f64),
    /// UTF-8 where the type is text.
    Text(&'a [u8]),
    /// The packed items of a list or fields of a struct. Never holds an error.
    Nested(&'a [u8]),
    Error(&'a str),
}

/// An `i128` that does not force 16-byte alignment on every datum.
#[derive(Clone, Copy, Debug)]
pub struct Wide(u64, i64);

impl Wide {
    pub fn get(self) -> i128 {
        i128::from(self.1) << 64 | i128::from(self.0)
    }
}

impl<'a> Datum<'a> {
    #[inline(always)]
    pub fn exact(value: i128) -> Self {
        i64::try_from(value).map_or_else(|_| Datum::Wide(Wide(value as u64, (value >> 64) as i64)), Datum::Int)
    }

    #[inline]
    pub fn text(text: &'a str) -> Self {
        Datum::Text(text.as_bytes())
    }

    /// Text, or NULL.
    #[inline]
    pub fn optional(text: Option<&'a str>) -> Self {
        text.map_or(Datum::Null, Datum::text)
    }

    #[inline]
    pub fn as_exact(self) -> Option<i128> {
        match self {
            Datum::Int(value) => Some(value.into()),
            Datum::Wide(value) => Some(value.get()),
            _ => None,
        }
    }

    #[inline]
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        if let Datum::Text(bytes) = self { Some(bytes) } else { None }
    }

    #[inline]
    pub fn as_error(self) -> Option<&'a str> {
        if let Datum::Error(message) = self { Some(message) } else { None }
    }

    /// The items of a list or fields of a struct; none for anything else.
    #[inline]
    pub fn items(self) -> Unpack<'a> {
        Unpack::new(if let Datum::Nested(bytes) = self { bytes } else { &[] })
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Datum::Null)
    }

    #[inline]
    pub fn is_true(&self) -> bool {
        matches!(self, Datum::Bool(true))
    }

    #[inline]
    pub fn is_error(&self) -> bool {
        matches!(self, Datum::Error(_))
    }

    /// Mixes the value into a hash that is the same in every process and release.
    #[inline(always)]
    pub fn hash(&self, seed: u64) -> u64 {
        let mix = |bytes: &[u8], kind: u64| xxh3_64_with_seed(bytes, seed ^ kind.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        match *self {
            Datum::Int(value) => mix(&value.to_le_bytes(), 0),
            Datum::Text(bytes) | Datum::Nested(bytes) => mix(bytes, 1),
            Datum::Wide(value) => mix(&value.get().to_le_bytes(), 2),
            Datum::Float(value) => mix(&canonical(value).to_le_bytes(), 3),
            Datum::Bool(value) => mix(&[value.into()], 4),
            Datum::Null | Datum::Error(_) => mix(&[], 5),
        }
    }

    /// Appends bytes that sort as the datum does, and that are no prefix of another datum's.
    pub fn sort_key(self, descending: bool, nulls_first: bool, out: &mut Vec<u8>) {
        if self.is_null() {
            return out.push(if nulls_first { 0 } else { u8::MAX });
        }
        let start = out.len();
        match self {
            Datum::Bool(value) => out.push(1 + u8::from(value)),
            Datum::Int(value) => {
                out.push(2);
                out.extend((value ^ i64::MIN).to_be_bytes());
            }
            Datum::Wide(value) => {
                out.push(if value.get() < 0 { 1 } else { 3 });
                out.extend(value.get().to_be_bytes());
            }
            Datum::Float(value) => {
                let bits = canonical(value).to_bits();
                out.push(1);
                out.extend((if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }).to_be_bytes());
            }
            Datum::Text(bytes) => {
                // UTF-8 has no byte 0xff, which leaves 0 free to end the text.
                out.push(1);
                out.extend(bytes.iter().map(|byte| byte.saturating_add(1)));
                out.push(0);
            }
            Datum::Nested(_) => {
                out.push(1);
                self.items().for_each(|item| item.sort_key(false, false, out));
                out.push(0);
            }
            Datum::Null | Datum::Error(_) => out.push(4),
        }
        if descending {
            out[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }

    fn rank(&self) -> u8 {
        match self {
            Datum::Bool(_) => 0,
            Datum::Int(_) | Datum::Wide(_) => 1,
            Datum::Float(_) => 2,
            Datum::Text(_) => 3,
            Datum::Nested(_) => 4,
            Datum::Error(_) => 5,
            Datum::Null => 6,
        }
    }

    fn compare_slowly(&self, other: &Self) -> Ordering {
        match (*self, *other) {
            (Datum::Bool(left), Datum::Bool(right)) => left.cmp(&right),
            (Datum::Float(left), Datum::Float(right)) => canonical(left).total_cmp(&canonical(right)),
            (Datum::Nested(_), Datum::Nested(_)) => self.items().cmp(other.items()),
            (Datum::Error(left), Datum::Error(right)) => left.cmp(right),
            (left, right) => (left.rank(), left.as_exact()).cmp(&(right.rank(), right.as_exact())),
        }
    }
}

/// One zero and one NaN, so that equal floats have equal bytes.
#[inline]
pub(crate) fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value + 0.0 }
}

/// The order of values of one type, with NULL last and equal to itself.
impl Ord for Datum<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Datum::Int(left), Datum::Int(right)) => left.cmp(right),
            (Datum::Text(left), Datum::Text(right)) => left.cmp(right),
            _ => self.compare_slowly(other),
        }
    }
}

impl PartialOrd for Datum<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Datum<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Datum::Text(left), Datum::Text(right)) => left == right,
            _ => self.cmp(other).is_eq(),
        }
    }
}

impl Eq for Datum<'_> {}
