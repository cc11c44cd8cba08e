//! Datums packed one after another as bytes: the form in which they are exchanged and kept.
//!
//! Equal values have equal bytes, so rows are hashed and compared without being unpacked.
//!
//! ```
//! use foldline_model::{Datum, Row};
//! let row = Row::pack([Datum::text("a"), Datum::Null, Datum::Int(7)]);
//! assert_eq!(row.iter().last(), Some(Datum::Int(7)));
//! ```

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::datum::{Datum, canonical};

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INT_32: u8 = 3;
const INT_64: u8 = 4;
const WIDE: u8 = 5;
const FLOAT: u8 = 6;
const SHORT_TEXT: u8 = 7;
const TEXT: u8 = 8;
const NESTED: u8 = 9;
const ERROR: u8 = 10;

/// Owned packed datums. A key as long as a UUID needs no allocation.
#[derive(Default, Serialize, Deserialize)]
pub struct Row(SmallVec<u8, 40>);

impl Row {
    #[inline]
    pub fn new(packed: &[u8]) -> Self {
        Row(SmallVec::from(packed))
    }

    pub fn pack<'a>(datums: impl IntoIterator<Item = Datum<'a>>) -> Self {
        Row::pack_with(&mut Vec::with_capacity(128), datums)
    }

    /// As [`Row::pack`], through a buffer that a loop reuses.
    #[inline]
    pub fn pack_with<'a>(buffer: &mut Vec<u8>, datums: impl IntoIterator<Item = Datum<'a>>) -> Self {
        buffer.clear();
        datums.into_iter().for_each(|datum| datum.pack(buffer));
        Row::new(buffer)
    }

    /// The columns of `left`, then those of `right`.
    pub fn concat(left: &[u8], right: &[u8]) -> Self {
        let mut bytes = SmallVec::with_capacity(left.len() + right.len());
        bytes.extend_from_slice_copy(left);
        bytes.extend_from_slice_copy(right);
        Row(bytes)
    }

    #[inline]
    pub fn iter(&self) -> Unpack<'_> {
        Unpack::new(&self.0)
    }

    pub fn heap_bytes(&self) -> usize {
        if self.0.spilled() { self.0.capacity() } else { 0 }
    }

    /// The datum in `column`, or NULL past the end.
    pub fn get(&self, column: usize) -> Datum<'_> {
        self.iter().nth(column).unwrap_or(Datum::Null)
    }
}

/// Whether two byte strings are equal. For the lengths of usual keys and names, this is quicker than a call to the C library.
#[inline(always)]
pub fn same_bytes(left: &[u8], right: &[u8]) -> bool {
    #[inline(always)]
    fn ends<const N: usize>(left: &[u8], right: &[u8]) -> bool {
        (left.first_chunk::<N>() == right.first_chunk::<N>()) & (left.last_chunk::<N>() == right.last_chunk::<N>())
    }
    left.len() == right.len()
        && match left.len() {
            33..=64 => ends::<32>(left, right),
            17..=32 => ends::<16>(left, right),
            8..=16 => ends::<8>(left, right),
            4..8 => ends::<4>(left, right),
            _ => left == right,
        }
}

impl Deref for Row {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Clone for Row {
    #[inline]
    fn clone(&self) -> Self {
        Row::new(self)
    }
}

impl Hash for Row {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(xxh3_64(self));
    }
}

/// The order of the bytes, which is not the order of the values.
impl Ord for Row {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let (left, right) = (&**self, &**other);
        // Rows are short, and often start alike, so a call to the C library costs more than it saves.
        let shared = left.len().min(right.len());
        let ((words, rest), (other_words, other_rest)) = (left[..shared].as_chunks(), right[..shared].as_chunks());
        match words.iter().zip(other_words).find(|(word, other)| word != other) {
            Some((word, other)) => u64::from_be_bytes(*word).cmp(&u64::from_be_bytes(*other)),
            None => rest.iter().cmp(other_rest).then(left.len().cmp(&right.len())),
        }
    }
}

impl PartialOrd for Row {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Row {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        same_bytes(self, other)
    }
}

impl Eq for Row {}

impl std::fmt::Debug for Row {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_list().entries(self.iter()).finish()
    }
}

impl Datum<'_> {
    #[inline(always)]
    pub fn pack(self, out: &mut Vec<u8>) {
        match self {
            Datum::Null => out.push(NULL),
            Datum::Bool(value) => out.push(FALSE + u8::from(value)),
            Datum::Int(value) => match i32::try_from(value) {
                Ok(small) => tagged::<4, 5>(INT_32, small.to_le_bytes(), out),
                Err(_) => tagged::<8, 9>(INT_64, value.to_le_bytes(), out),
            },
            Datum::Wide(value) => tagged::<16, 17>(WIDE, value.get().to_le_bytes(), out),
            Datum::Float(value) => tagged::<8, 9>(FLOAT, canonical(value).to_le_bytes(), out),
            Datum::Text(bytes) => match u8::try_from(bytes.len()) {
                Ok(length) => {
                    out.extend_from_slice(&[SHORT_TEXT, length]);
                    out.extend_from_slice(bytes);
                }
                Err(_) => sized(TEXT, bytes, out),
            },
            Datum::Nested(bytes) => sized(NESTED, bytes, out),
            Datum::Error(message) => sized(ERROR, message.as_bytes(), out),
        }
    }
}

#[inline(always)]
fn tagged<const N: usize, const WITH_TAG: usize>(tag: u8, bytes: [u8; N], out: &mut Vec<u8>) {
    let mut whole = [tag; WITH_TAG];
    whole[1..].copy_from_slice(&bytes);
    out.extend_from_slice(&whole);
}

fn sized(tag: u8, bytes: &[u8], out: &mut Vec<u8>) {
    let Ok(length) = u32::try_from(bytes.len()) else { return sized(ERROR, b"a value is larger than 4 GiB", out) };
    tagged::<4, 5>(tag, length.to_le_bytes(), out);
    out.extend_from_slice(bytes);
}

/// Reads packed datums back.
#[derive(Clone)]
pub struct Unpack<'a>(&'a [u8]);

impl<'a> Unpack<'a> {
    #[inline]
    pub fn new(packed: &'a [u8]) -> Self {
        Unpack(packed)
    }

    /// The bytes of the datums not yet read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// Reads the next datum, or NULL at the end, straight into its place. Going through a
    /// temporary would stall the processor, which writes a datum in parts and copies it whole.
    #[inline(always)]
    pub fn next_into(&mut self, place: &mut Datum<'a>) {
        match *self.0 {
            [INT_32, a, b, c, d, ref rest @ ..] => {
                *place = Datum::Int(i32::from_le_bytes([a, b, c, d]).into());
                self.0 = rest;
            }
            [SHORT_TEXT, length, ref rest @ ..] if rest.len() >= length.into() => {
                let (text, rest) = rest.split_at(length.into());
                *place = Datum::Text(text);
                self.0 = rest;
            }
            _ => *place = self.next().unwrap_or(Datum::Null),
        }
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    #[inline(always)]
    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_le_bytes(self.fixed()?);
        self.0.split_off(..length as usize)
    }
}

impl<'a> Iterator for Unpack<'a> {
    type Item = Datum<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Datum<'a>> {
        let [tag] = self.fixed()?;
        Some(match tag {
            INT_32 => Datum::Int(i32::from_le_bytes(self.fixed()?).into()),
            SHORT_TEXT => {
                let [length] = self.fixed()?;
                Datum::Text(self.0.split_off(..usize::from(length))?)
            }
            NULL => Datum::Null,
            FALSE | TRUE => Datum::Bool(tag == TRUE),
            INT_64 => Datum::Int(i64::from_le_bytes(self.fixed()?)),
            WIDE => Datum::exact(i128::from_le_bytes(self.fixed()?)),
            FLOAT => Datum::Float(f64::from_le_bytes(self.fixed()?)),
            TEXT => Datum::Text(self.sized()?),
            NESTED => Datum::Nested(self.sized()?),
            _ => Datum::Error(std::str::from_utf8(self.sized()?).ok()?),
        })
    }
}
