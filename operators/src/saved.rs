//! The entries of which checkpoints are made, and how later ones combine with earlier ones.
//!
//! This is a stored format. An entry is its kind (1 byte), key group (2) and root (4), little-endian;
//! the lengths of its key, value and log, each in LEB128; and then those three. Values are packed rows.

use std::borrow::Cow;
use std::ops::Range;

use hashbrown::HashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

pub use crate::parcel::KEY_GROUPS;
use crate::parcel::group;
use crate::view::add_saved_sums;

/// Entries are cut into parts of about this size.
pub const PART_BYTES: usize = 8 << 20;

/// Unless it says otherwise, the latest value of a key stands, and an empty one deletes the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An aggregate's version and state. Its log holds applied ids, and is appended to.
    Aggregate,
    /// A row that a view keeps of the applied events. Values are numbers of copies, and add up.
    Row,
    /// A group of applied events. Values are totals, and add up.
    Sums,
    /// The events parked at one version of one aggregate.
    Parked,
    Reject,
    /// What pieces of evidence share.
    Layout,
    /// Since when a gap or a break has been there.
    Age,
    /// One step of the order in which things were read.
    Step,
}

const KINDS: [Kind; 8] =
    [Kind::Aggregate, Kind::Row, Kind::Sums, Kind::Parked, Kind::Reject, Kind::Layout, Kind::Age, Kind::Step];

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub kind: Kind,
    pub group: u16,
    /// Which aggregate or operator it belongs to.
    pub root: u32,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub log: &'a [u8],
}

pub fn root(name: &str) -> u32 {
    xxh3_64(name.as_bytes()) as u32
}

impl<'a> Entry<'a> {
    /// In the group that its key falls into.
    pub fn new(kind: Kind, root: u32, key: &'a [u8], value: &'a [u8]) -> Entry<'a> {
        Entry { kind, group: group(xxh3_64(key)), root, key, value, log: &[] }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let (group, root) = (self.group.to_le_bytes(), self.root.to_le_bytes());
        out.extend_from_slice(&[self.kind as u8, group[0], group[1], root[0], root[1], root[2], root[3]]);
        for mut length in [self.key.len(), self.value.len(), self.log.len()] {
            while length >= 0x80 {
                out.push(length as u8 | 0x80);
                length >>= 7;
            }
            out.push(length as u8);
        }
        [self.key, self.value, self.log].into_iter().for_each(|bytes| out.extend_from_slice(bytes));
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(16 + self.key.len() + self.value.len());
        self.write(&mut bytes);
        bytes
    }
}

/// The entries in bytes whose checksum has been verified.
pub fn entries(bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    spans(bytes).map(|(entry, _)| entry)
}

pub fn select(bytes: &[u8], is_wanted: impl Fn(Kind) -> bool) -> Vec<u8> {
    spans(bytes).filter(|(entry, _)| is_wanted(entry.kind)).map(|(_, span)| span).collect::<Vec<_>>().concat()
}

/// Each with its own bytes.
#[inline]
pub fn spans(mut bytes: &[u8]) -> impl Iterator<Item = (Entry<'_>, &[u8])> {
    std::iter::from_fn(move || {
        let start = bytes;
        let (&[kind, group_low, group_high, a, b, c, d], rest) = bytes.split_first_chunk()?;
        bytes = rest;
        let mut lengths = [0usize; 3];
        for length in &mut lengths {
            for shift in (0..usize::BITS).step_by(7) {
                let byte = *bytes.split_off_first()?;
                *length |= usize::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    break;
                }
            }
        }
        let entry = Entry {
            kind: *KINDS.get(usize::from(kind))?,
            group: u16::from_le_bytes([group_low, group_high]),
            root: u32::from_le_bytes([a, b, c, d]),
            key: bytes.split_off(..lengths[0])?,
            value: bytes.split_off(..lengths[1])?,
            log: bytes.split_off(..lengths[2])?,
        };
        Some((entry, &start[..start.len() - bytes.len()]))
    })
}

/// Entries, all of them in `groups`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Part {
    pub groups: Range<u16>,
    pub bytes: Vec<u8>,
}

/// Cuts `groups` into ranges that each hold about [`PART_BYTES`] of `bytes`.
pub fn ranges(groups: Range<u16>, bytes: usize) -> impl Iterator<Item = Range<u16>> {
    let width = groups.len().div_ceil(bytes.div_ceil(PART_BYTES).max(1)).max(1);
    groups.clone().step_by(width).map(move |start| start..groups.end.min(start + width as u16))
}

pub(crate) fn copies(value: &[u8]) -> i64 {
    value.try_into().map_or(0, i64::from_le_bytes)
}

/// A key's first entry, its value so far, and the logs of its later entries.
type Merged<'a> = (Entry<'a>, Cow<'a, [u8]>, SmallVec<&'a [u8], 2>);

/// One entry for each key that `inputs`, oldest first, have in `groups`. Keys keep the order of their first entries.
/// A deletion is passed on unless nothing is older than the inputs.
pub fn merge<'a>(inputs: impl IntoIterator<Item = &'a [u8]>, groups: Range<u16>, is_oldest: bool) -> Part {
    let mut positions = HashMap::new();
    let mut merged: Vec<Merged> = Vec::new();
    for entry in inputs.into_iter().flat_map(entries).filter(|entry| groups.contains(&entry.group)) {
        let position = *positions.entry((entry.kind, entry.root, entry.key)).or_insert(merged.len());
        let Some((_, value, logs)) = merged.get_mut(position) else {
            merged.push((entry, entry.value.into(), SmallVec::new()));
            continue;
        };
        *value = match entry.kind {
            Kind::Row => Some(copies(value) + copies(entry.value))
                .filter(|sum| *sum != 0)
                .map_or(Cow::default(), |sum| sum.to_le_bytes().to_vec().into()),
            Kind::Sums => add_saved_sums(value, entry.value).into(),
            _ => entry.value.into(),
        };
        logs.push(entry.log);
    }
    let size = merged.iter().map(|(first, value, logs)| {
        16 + first.key.len() + value.len() + first.log.len() + logs.iter().map(|log| log.len()).sum::<usize>()
    });
    let (mut bytes, mut log) = (Vec::with_capacity(size.sum()), Vec::new());
    for (first, value, logs) in &merged {
        if !value.is_empty() || !(is_oldest || first.kind == Kind::Row) {
            log.clear();
            [first.log].iter().chain(logs).for_each(|part| log.extend_from_slice(part));
            Entry { value, log: &log, ..*first }.write(&mut bytes);
        }
    }
    Part { groups, bytes }
}
