//! Finds where the records of a text file start and end, so that any worker can parse them.

use std::io::{self, Read};
use std::ops::Range;

use foldline_model::limits::RECORD_BYTES;
use memchr::{memchr2, memchr3};

const BLOCK_BYTES: usize = 1 << 20;
/// How much of a record past the limit is kept, to show which it was.
const SHOWN_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    /// A record on each line.
    Lines,
    /// The same, but a line may end inside a quoted cell.
    Csv { delimiter: u8 },
    /// JSON objects over any number of lines, in an array or not.
    Objects,
}

pub(super) struct Span {
    pub bytes: Range<usize>,
    pub line: u64,
    pub damage: Option<Damage>,
}

#[derive(Clone, Copy, PartialEq, Debug, thiserror::Error)]
pub(super) enum Damage {
    #[error("the record is larger than the limit of {} MiB; raw holds its start", RECORD_BYTES >> 20)]
    Oversized,
    #[error("a cell starts with a quote and does not end with one")]
    StrayQuote,
}

/// Whole records, without blank ones.
#[derive(Default)]
pub(super) struct Block {
    pub bytes: Vec<u8>,
    pub spans: Vec<Span>,
    /// Whether the file ends with the last record, and no line break.
    pub ends_abruptly: bool,
}

pub(super) struct Splitter<R> {
    reader: R,
    framing: Framing,
    /// The start of a record whose end has not been read yet. All of it has been scanned.
    pending: Vec<u8>,
    damage: Option<Damage>,
    /// The line on which that record starts, and the line that the scan has reached.
    lines: (u64, u64),
    in_quotes: bool,
    /// In CSV, the last byte closed a quoted cell; in a JSON string, it was a backslash.
    is_escaping: bool,
    /// Of the brackets inside the record, and of those around the records.
    depths: (usize, isize),
    is_done: bool,
}

impl<R: Read> Splitter<R> {
    pub fn new(reader: R, framing: Framing) -> Self {
        Splitter {
            reader,
            framing,
            pending: Vec::new(),
            damage: None,
            lines: (1, 1),
            in_quotes: false,
            is_escaping: false,
            depths: (0, 0),
            is_done: false,
        }
    }

    pub fn next_block(&mut self) -> io::Result<Option<Block>> {
        if self.is_done {
            return Ok(None);
        }
        let mut block = Block { bytes: std::mem::take(&mut self.pending), ..Block::default() };
        let (mut start, mut at) = (0, block.bytes.len());
        block.bytes.reserve(BLOCK_BYTES);
        self.is_done = self.reader.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block.bytes)? < BLOCK_BYTES;
        while let Some((end, next)) = self.find_end(&block.bytes, start, at) {
            self.push(&mut block, start..end);
            (start, at) = (next, next);
        }

        if !self.is_done {
            self.pending = if start == 0 { std::mem::take(&mut block.bytes) } else { block.bytes.split_off(start) };
            if self.pending.len() > RECORD_BYTES {
                // The last byte stays, as the scan looks back at it.
                self.pending.drain(SHOWN_BYTES..self.pending.len() - 1);
                self.damage = Some(Damage::Oversized);
            }
        } else if self.in_quotes || self.depths != (0, 0) {
            let message =
                format!("it ends before a quote or bracket is closed, in the record on line {}", self.lines.0);
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        } else {
            let (complete, end) = (block.spans.len(), block.bytes.len());
            self.push(&mut block, start..end);
            block.ends_abruptly = block.spans.len() > complete;
        }
        Ok(Some(block))
    }

    fn push(&mut self, block: &mut Block, mut bytes: Range<usize>) {
        let damage = self.damage.take().or((bytes.len() > RECORD_BYTES).then_some(Damage::Oversized));
        let is_blank = |byte: &u8| byte.is_ascii_whitespace() || self.framing == Framing::Csv { delimiter: *byte };
        if damage.is_some() || !block.bytes[bytes.clone()].iter().all(is_blank) {
            if damage == Some(Damage::Oversized) {
                bytes.end = bytes.start + SHOWN_BYTES;
            }
            block.spans.push(Span { bytes, line: self.lines.0, damage });
        }
        self.lines.0 = self.lines.1;
    }

    /// Scans on from `at` in the record that begins at `start`. Returns its end and the start of the next.
    fn find_end(&mut self, bytes: &[u8], start: usize, mut at: usize) -> Option<(usize, usize)> {
        let Framing::Csv { delimiter } = self.framing else {
            if self.framing == Framing::Objects {
                return self.find_object_end(bytes, at);
            }
            at += memchr::memchr(b'\n', &bytes[at..])?;
            self.lines.1 += 1;
            return Some((at - usize::from(at > start && bytes[at - 1] == b'\r'), at + 1));
        };
        loop {
            // What follows a closing quote must double it or end the cell.
            if self.is_escaping && bytes.get(at).is_some_and(|next| ![b'"', b'\n', b'\r', delimiter].contains(next)) {
                self.is_escaping = false;
                if let Some(first_line) = self.give_up_quote(&bytes[..at], start) {
                    return Some(first_line);
                }
            }
            let Some(skipped) = memchr3(b'"', b'\n', b'\r', &bytes[at..]) else {
                self.is_escaping &= at == bytes.len();
                let is_never_closed = self.is_done && self.in_quotes && bytes.ends_with(b"\n");
                return if is_never_closed { self.give_up_quote(&bytes[..bytes.len() - 2], start) } else { None };
            };
            let follows_closing_quote = std::mem::take(&mut self.is_escaping) && skipped == 0;
            at += skipped;
            let previous = if at > start { bytes[at - 1] } else { delimiter };
            if bytes[at] == b'"' {
                // A quote opens a cell only at its start, or as the second of a doubled pair.
                let opens = !self.in_quotes && (previous == delimiter || follows_closing_quote);
                (self.is_escaping, self.in_quotes) = (self.in_quotes, opens);
            } else if bytes[at] == b'\r' && bytes.get(at + 1).map_or(!self.is_done, |&next| next == b'\n') {
                // The line feed that follows does the counting.
                if !self.in_quotes {
                    return Some((at, at + 1));
                }
            } else {
                self.lines.1 += 1;
                if !self.in_quotes {
                    return Some((at, at + 1));
                }
            }
            at += 1;
        }
    }

    /// Marks the record as damaged. If its quote has swallowed later lines, ends it with its first, which frees them.
    fn give_up_quote(&mut self, scanned: &[u8], start: usize) -> Option<(usize, usize)> {
        if *self.damage.get_or_insert(Damage::StrayQuote) == Damage::Oversized {
            return None;
        }
        let end = start + memchr2(b'\n', b'\r', scanned.get(start..)?)?;
        (self.in_quotes, self.lines.1) = (false, self.lines.0);
        Some((end, end))
    }

    fn find_object_end(&mut self, bytes: &[u8], mut at: usize) -> Option<(usize, usize)> {
        loop {
            if self.in_quotes && !self.is_escaping {
                at += memchr2(b'"', b'\\', &bytes[at..])?;
            }
            let byte = *bytes.get(at)?;
            at += 1;
            self.lines.1 += u64::from(byte == b'\n');
            match (byte, self.depths.0) {
                _ if self.is_escaping => self.is_escaping = false,
                (b'\\', _) => self.is_escaping = self.in_quotes,
                (b'"', _) => self.in_quotes = !self.in_quotes,
                (b'[' | b']' | b',' | b'\n', 0) => {
                    self.depths.1 += isize::from(byte == b'[') - isize::from(byte == b']');
                    return Some((at - 1, at));
                }
                (b'{' | b'[', _) => self.depths.0 += 1,
                (b'}' | b']', 1) => {
                    self.depths.0 = 0;
                    return Some((at, at));
                }
                (b'}' | b']', 2..) => self.depths.0 -= 1,
                _ => {}
            }
        }
    }
}
