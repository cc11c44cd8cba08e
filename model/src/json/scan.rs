//! A strict JSON scanner that borrows from its input and leaves numbers as they are written.

use std::fmt;

use crate::Arena;
use crate::exact::Exact;
use crate::limits::JSON_DEPTH;

/// Why a text is not the JSON that was expected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Malformed {
    EndsEarly,
    Unexpected { offset: u32 },
    TooDeep,
    NotAnObject,
}

impl fmt::Display for Malformed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Malformed::EndsEarly => write!(out, "malformed JSON: it ends inside a value"),
            Malformed::Unexpected { offset } => write!(out, "malformed JSON at byte {}", offset + 1),
            Malformed::TooDeep => write!(out, "JSON nested deeper than the limit of {JSON_DEPTH} levels"),
            Malformed::NotAnObject => write!(out, "not a JSON object"),
        }
    }
}

pub(super) type Scanned<T> = Result<T, Malformed>;

/// The bytes of `"name":` as two words that may overlap, so that a key is recognised without being scanned.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Spelling {
    words: [u128; 2],
    /// The bits that must match: none past the end, and not the one that gives a letter its case.
    masks: [u128; 2],
    length: usize,
}

impl Spelling {
    pub fn of(name: &str) -> Spelling {
        let spelled = format!("{}:", serde_json::Value::from(name));
        if spelled.len() > 32 || spelled.contains('\\') {
            return Spelling { words: [1; 2], masks: [0; 2], length: 0 };
        }
        let mask = |byte: u8| if byte.is_ascii_alphabetic() { !0x20 } else { 0xff };
        let pack = |each: &dyn Fn(u8) -> u8| {
            [0, spelled.len().saturating_sub(16)].map(|start| {
                u128::from_le_bytes(std::array::from_fn(|at| {
                    spelled.as_bytes().get(start + at).map_or(0, |&byte| each(byte))
                }))
            })
        };
        Spelling { words: pack(&|byte| byte & mask(byte)), masks: pack(&mask), length: spelled.len() }
    }
}

pub(super) struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
    depth: usize,
    pub arena: &'a Arena,
}

impl<'a> Scanner<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], arena: &'a Arena) -> Self {
        Scanner { bytes, at: 0, depth: 0, arena }
    }

    #[cold]
    fn unexpected(&self) -> Malformed {
        if self.at < self.bytes.len() { Malformed::Unexpected { offset: self.at as u32 } } else { Malformed::EndsEarly }
    }

    /// The byte here; 0, which JSON never has, at the end.
    #[inline(always)]
    fn byte(&self) -> u8 {
        self.bytes.get(self.at).copied().unwrap_or(0)
    }

    /// The next byte that is not white space.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        loop {
            let byte = self.byte();
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return byte;
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        if found {
            self.at += 1;
        }
        found
    }

    #[inline]
    pub fn finish(&mut self) -> Scanned<()> {
        self.peek();
        if self.at == self.bytes.len() { Ok(()) } else { Err(self.unexpected()) }
    }

    /// Calls `each` for every item between the bracket here and `close`.
    #[inline(always)]
    pub fn items(&mut self, close: u8, mut each: impl FnMut(&mut Self) -> Scanned<()>) -> Scanned<()> {
        self.at += 1;
        self.depth += 1;
        if self.depth > JSON_DEPTH {
            return Err(Malformed::TooDeep);
        }
        if !self.eat(close) {
            loop {
                each(self)?;
                if self.eat(b',') {
                    continue;
                }
                if self.eat(close) {
                    break;
                }
                return Err(self.unexpected());
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// A member's name and the colon after it.
    #[inline(always)]
    pub fn key(&mut self) -> Scanned<&'a [u8]> {
        if self.peek() != b'"' {
            return Err(self.unexpected());
        }
        let key = self.string()?;
        if self.eat(b':') { Ok(key) } else { Err(self.unexpected()) }
    }

    /// Moves past the key and its colon if they are spelled just so.
    #[inline(always)]
    pub fn eat_key(&mut self, spelling: &Spelling) -> bool {
        self.peek();
        let matches = |half: usize| {
            let word =
                self.bytes.get(self.at + half * spelling.length.saturating_sub(16)..).and_then(<[u8]>::first_chunk);
            word.is_some_and(|word| u128::from_le_bytes(*word) & spelling.masks[half] == spelling.words[half])
        };
        let found = matches(0) && matches(1);
        if found {
            self.at += spelling.length;
        }
        found
    }

    /// Moves to the next quote, backslash, control character or byte that is not ASCII.
    #[inline(always)]
    fn pass_plain_text(&mut self) {
        const ONES: u64 = u64::MAX / 255;
        let mut at = self.at;
        while let Some(word) = self.bytes.get(at..).and_then(<[u8]>::first_chunk) {
            let word = u64::from_le_bytes(*word);
            let (quotes, slashes) = (word ^ (ONES * u64::from(b'"')), word ^ (ONES * u64::from(b'\\')));
            let below = quotes.wrapping_sub(ONES) | slashes.wrapping_sub(ONES) | word.wrapping_sub(ONES * 0x20);
            let stops = (below | word) & (ONES * 0x80);
            if stops != 0 {
                self.at = at + stops.trailing_zeros() as usize / 8;
                return;
            }
            at += 8;
        }
        self.at = at;
        while matches!(self.byte(), b' '..=0x7f) && !matches!(self.byte(), b'"' | b'\\') {
            self.at += 1;
        }
    }

    /// The string that starts here, unescaped.
    #[inline(always)]
    pub fn string(&mut self) -> Scanned<&'a [u8]> {
        self.at += 1;
        let start = self.at;
        self.pass_plain_text();
        if self.byte() == b'"' {
            self.at += 1;
            return Ok(&self.bytes[start..self.at - 1]);
        }
        let (text, outcome) = self.arena.build(|out| self.unescape(start, out));
        outcome.map(|()| text)
    }

    #[inline(never)]
    fn unescape(&mut self, mut start: usize, out: &mut Vec<u8>) -> Scanned<()> {
        loop {
            self.pass_plain_text();
            match self.byte() {
                b'"' => {
                    out.extend_from_slice(&self.bytes[start..self.at]);
                    self.at += 1;
                    return Ok(());
                }
                b'\\' => {
                    out.extend_from_slice(&self.bytes[start..self.at]);
                    out.extend_from_slice(self.escape()?.encode_utf8(&mut [0; 4]).as_bytes());
                    start = self.at;
                }
                0x80.. => {
                    let run = &self.bytes[self.at..];
                    let run = &run[..run.iter().position(u8::is_ascii).ok_or(Malformed::EndsEarly)?];
                    std::str::from_utf8(run).map_err(|_| self.unexpected())?;
                    self.at += run.len();
                }
                _ => return Err(self.unexpected()),
            }
        }
    }

    fn escape(&mut self) -> Scanned<char> {
        self.at += 1;
        let simple = match self.byte() {
            byte @ (b'"' | b'\\' | b'/') => byte,
            b'b' => 8,
            b'f' => 12,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            _ => {
                let mut units = [self.code_unit()?, 0];
                if (0xd800..0xdc00).contains(&units[0]) && self.bytes[self.at..].starts_with(b"\\u") {
                    let single = self.at;
                    self.at += 1;
                    units[1] = self.code_unit()?;
                    if !(0xdc00..0xe000).contains(&units[1]) {
                        self.at = single;
                    }
                }
                // Half of a pair is valid JSON, which producers write when they cut a string short.
                return Ok(char::decode_utf16(units)
                    .next()
                    .and_then(Result::ok)
                    .unwrap_or(char::REPLACEMENT_CHARACTER));
            }
        };
        self.at += 1;
        Ok(simple.into())
    }

    fn code_unit(&mut self) -> Scanned<u16> {
        self.word(b"u")?;
        (0..4).try_fold(0, |unit, _| {
            let digit = char::from(self.byte()).to_digit(16).ok_or_else(|| self.unexpected())?;
            self.at += 1;
            Ok(unit << 4 | digit as u16)
        })
    }

    fn word(&mut self, word: &[u8]) -> Scanned<()> {
        for &byte in word {
            if self.byte() != byte {
                return Err(self.unexpected());
            }
            self.at += 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Scanned<()> {
        let start = self.at;
        while self.byte().is_ascii_digit() {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { Err(self.unexpected()) }
    }

    /// The commonest number, in one pass: at most 18 plain digits that fit `to`. Anything else is left unread.
    #[inline(always)]
    pub fn small_number(&mut self, to: &Exact) -> Option<i64> {
        let (bytes, start, mut value) = (self.bytes, self.at, 0i64);
        let mut digits = |mut at: usize| {
            while let Some(digit @ b'0'..=b'9') = bytes.get(at) {
                value = value.wrapping_mul(10).wrapping_add(i64::from(digit - b'0'));
                at += 1;
            }
            at
        };
        let point = digits(start);
        let end = if bytes.get(point) == Some(&b'.') { digits(point + 1) } else { point };
        let is_plain = end - start <= 18 && end != point + 1 && (bytes[start] != b'0' || point == start + 1);
        if !is_plain || matches!(bytes.get(end), Some(b'e' | b'E')) {
            return None;
        }
        to.rescale_small(value, end.saturating_sub(point + 1) as i64).inspect(|_| self.at = end)
    }

    #[inline(always)]
    fn number(&mut self) -> Scanned<()> {
        self.at += usize::from(self.byte() == b'-');
        if self.byte() == b'0' {
            self.at += 1
        } else {
            self.digits()?
        }
        if self.byte() == b'.' {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.byte(), b'e' | b'E') {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    /// Checks the next value, and returns it as written.
    #[inline(always)]
    pub fn skip(&mut self) -> Scanned<&'a [u8]> {
        let first = self.peek();
        let start = self.at;
        match first {
            b'"' => self.string().map(drop)?,
            b'-' | b'0'..=b'9' => self.number()?,
            _ => self.skip_other(first)?,
        }
        Ok(&self.bytes[start..self.at])
    }

    #[inline(never)]
    fn skip_other(&mut self, first: u8) -> Scanned<()> {
        match first {
            b'{' => self.items(b'}', |scanner| scanner.key().and_then(|_| scanner.skip()).map(drop)),
            b'[' => self.items(b']', |scanner| scanner.skip().map(drop)),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            _ => self.word(b"null"),
        }
    }
}
