//! An aggregate's child rows of one kind: a list in its state, in the order of the rows' packed bytes.
//!
//! A row starts with its key, and a packed value is no prefix of another, so a key's bytes find its row.

use std::cmp::Ordering;

use crate::limits::CHILD_ROWS;
use crate::{Arena, Datum};

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub name: String,
    /// How many of a row's first columns are its key.
    pub keys: usize,
    /// The columns that may not be NULL, with their names.
    pub required: Vec<(usize, String)>,
}

fn rows(list: Datum<'_>) -> impl Iterator<Item = &[u8]> {
    list.items().map(|row| row.items().rest())
}

/// The row with this key, which is a struct, or NULL.
pub fn find<'a>(list: Datum<'a>, key: Datum) -> Datum<'a> {
    let key = key.items().rest();
    rows(list).find(|row| row.starts_with(key)).map_or(Datum::Null, Datum::Nested)
}

/// The list without the row of `key`, and with `row` in its place.
fn splice<'a>(list: Datum<'a>, key: &[u8], row: Option<Datum>, arena: &'a Arena) -> (Datum<'a>, usize) {
    let (whole, mut items, mut count) = (list.items().rest(), list.items(), usize::from(row.is_some()));
    let (mut start, mut end) = (0, 0);
    while let Some(item) = items.next().map(|item| item.items().rest()) {
        let (passed, is_same) = (whole.len() - items.rest().len(), item.starts_with(key));
        count += usize::from(!is_same);
        if is_same {
            end = passed;
        } else if item < key {
            (start, end) = (passed, passed);
        }
    }
    let write = |out: &mut Vec<u8>| {
        out.extend_from_slice(&whole[..start]);
        row.into_iter().for_each(|row| row.pack(out));
        out.extend_from_slice(&whole[end..]);
    };
    (Datum::Nested(arena.build(write).0), count)
}

pub fn remove<'a>(list: Datum<'a>, key: Datum, arena: &'a Arena) -> Datum<'a> {
    splice(list, key.items().rest(), None, arena).0
}

impl Layout {
    pub fn put<'a>(&self, list: Datum<'a>, row: Datum, arena: &'a Arena) -> Datum<'a> {
        let is_null = |column: usize| row.items().nth(column).is_none_or(|value| value.is_null());
        if let Some((_, column)) = self.required.iter().find(|own| is_null(own.0)) {
            return arena.error(format_args!("{}.{column} would be NULL", self.name));
        }
        let (whole, mut after_key) = (row.items().rest(), row.items());
        after_key.by_ref().take(self.keys).for_each(drop);
        match splice(list, &whole[..whole.len() - after_key.rest().len()], Some(row), arena) {
            (_, count) if count > CHILD_ROWS => arena.error(format_args!(
                "the aggregate would have more than the limit of {CHILD_ROWS} rows of {}",
                self.name
            )),
            (list, _) => list,
        }
    }
}

/// Gives `take` each packed row that only one of the lists has: with -1 if it has gone, and 1 if it has come.
pub fn difference<'a>(before: Datum<'a>, after: Datum<'a>, mut take: impl FnMut(&'a [u8], isize)) {
    let (mut before, mut after) = (rows(before).peekable(), rows(after).peekable());
    loop {
        let ordering = match (before.peek(), after.peek()) {
            (None, None) => return,
            (Some(old), Some(new)) => old.cmp(new),
            (old, _) => {
                if old.is_some() {
                    Ordering::Less
                } else {
                    Ordering::Greater
                }
            }
        };
        match (before.next_if(|_| ordering.is_le()), after.next_if(|_| ordering.is_ge())) {
            (Some(old), None) => take(old, -1),
            (None, Some(new)) => take(new, 1),
            _ => {}
        }
    }
}
