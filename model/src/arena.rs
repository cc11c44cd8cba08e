//! Scratch memory for the values that one batch computes.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;

use bumpalo::Bump;

use crate::Datum;

/// Holds computed text, lists and error messages until the next [`Arena::reset`].
#[derive(Default)]
pub struct Arena {
    bump: Bump,
    spare: RefCell<Vec<Vec<u8>>>,
}

impl Arena {
    pub fn reset(&mut self) {
        self.bump.reset();
    }

    pub fn bytes(&self, bytes: &[u8]) -> &[u8] {
        self.bump.alloc_slice_copy(bytes)
    }

    #[inline]
    pub fn collect<T: Copy>(&self, items: impl ExactSizeIterator<Item = T>) -> &mut [T] {
        self.bump.alloc_slice_fill_iter(items)
    }

    pub fn repeat<T: Copy>(&self, item: T, count: usize) -> &mut [T] {
        self.bump.alloc_slice_fill_copy(count, item)
    }

    /// Keeps the bytes that `write` produces. Calls may nest.
    #[inline]
    pub fn build<T>(&self, write: impl FnOnce(&mut Vec<u8>) -> T) -> (&[u8], T) {
        let mut buffer = self.spare.borrow_mut().pop().unwrap_or_default();
        let outcome = write(&mut buffer);
        let bytes = self.bytes(&buffer);
        buffer.clear();
        self.spare.borrow_mut().push(buffer);
        (bytes, outcome)
    }

    /// A list or struct of `items`, or the first of them that is an error.
    #[inline]
    pub fn nested<'a>(&'a self, items: impl IntoIterator<Item = Datum<'a>>) -> Datum<'a> {
        let (bytes, error) = self.build(|out| items.into_iter().inspect(|item| item.pack(out)).find(Datum::is_error));
        error.unwrap_or(Datum::Nested(bytes))
    }

    pub fn text(&self, text: impl Display) -> Datum<'_> {
        Datum::Text(self.build(|out| write!(out, "{text}")).0)
    }

    #[cold]
    pub fn error(&self, message: impl Display) -> Datum<'_> {
        Datum::Error(self.bump.alloc_str(&message.to_string()))
    }
}
