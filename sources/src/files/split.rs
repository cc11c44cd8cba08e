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
    pub is_oversized: bool,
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
    is_oversized: bool,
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
            is_oversized: false,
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
                self.is_oversized = true;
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
        let is_oversized = std::mem::take(&mut self.is_oversized) || bytes.len() > RECORD_BYTES;
        let is_blank = |byte: &u8| byte.is_ascii_whitespace() || self.framing == Framing::Csv { delimiter: *byte };
        if is_oversized || !block.bytes[bytes.clone()].iter().all(is_blank) {
            bytes.end = if is_oversized { bytes.start + SHOWN_BYTES } else { bytes.end };
            block.spans.push(Span { bytes, line: self.lines.0, is_oversized });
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
            at += memchr3(b'"', b'\n', b'\r', &bytes[at..])?;
            let previous = if at > start { bytes[at - 1] } else { delimiter };
            if bytes[at] == b'"' {
                // A quote opens a cell only at its start, or as the second of a doubled pair.
                let opens = !self.in_quotes && (previous == delimiter || (previous == b'"' && self.is_escaping));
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
