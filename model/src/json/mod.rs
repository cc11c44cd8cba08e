//! Reads the declared members of a JSON object straight into datums, and only checks the rest.
//!
//! No number passes through a float unless its type is `double`. A member that does not fit its
//! type becomes an error value; only a syntax error fails the whole object.
//!
//! ```
//! use foldline_model::{Arena, Datum, json::Members, types};
//! let (members, arena) = (Members::of(&[types::field("n", types::BIGINT)]).unwrap(), Arena::default());
//! let mut values = [Datum::Null];
//! members.read(br#"{"other": [1], "N": 9007199254740993}"#, &mut values, &arena).unwrap();
//! assert_eq!(values, [Datum::Int(9007199254740993)]);
//! ```

mod scan;

use arrow::datatypes::{DataType, FieldRef};
use smallvec::SmallVec;

pub use self::scan::Malformed;
use self::scan::{Scanned, Scanner, Spelling};
use crate::convert::Convert;
use crate::notation::Notation;
use crate::render::excerpt;
use crate::types::{TEXT, fold_case};
use crate::{Arena, Datum};

/// How to read one JSON value as one type.
#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// The value's text, converted: a string's content, or anything else as it is written.
    Scalar(Convert),
    List(Box<Shape>),
    Struct(Members),
}

/// The members of an object that are wanted, by their names in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct Members {
    names: Vec<String>,
    shapes: Vec<Shape>,
    spellings: Vec<Spelling>,
}

impl Shape {
    pub fn of(data_type: &DataType) -> Option<Shape> {
        Some(match data_type {
            DataType::List(item) => Shape::List(Box::new(Shape::of(item.data_type())?)),
            DataType::Struct(fields) => Shape::Struct(Members::of(fields)?),
            _ => Shape::Scalar(Convert::between(&TEXT, data_type)?),
        })
    }

    pub(crate) fn follow(&mut self, notation: Notation) {
        match self {
            Shape::Scalar(convert) => convert.follow(notation),
            Shape::List(item) => item.follow(notation),
            Shape::Struct(members) => members.shapes.iter_mut().for_each(|shape| shape.follow(notation)),
        }
    }

    /// Reads a whole JSON text.
    pub fn parse<'a>(&self, text: &'a [u8], arena: &'a Arena) -> Datum<'a> {
        let mut scanner = Scanner::new(text, arena);
        let value = self.read(&mut scanner).and_then(|value| scanner.finish().map(|()| value));
        value.unwrap_or_else(|malformed| arena.error(malformed))
    }

    fn read<'a>(&self, scanner: &mut Scanner<'a>) -> Scanned<Datum<'a>> {
        let (first, arena) = (scanner.peek(), scanner.arena);
        let Shape::Scalar(convert) = self else { return self.read_nested(first, scanner) };
        let text = if first == b'"' { scanner.string()? } else { scanner.skip()? };
        Ok(if first == b'n' { Datum::Null } else { convert.apply(Datum::Text(text), arena) })
    }

    fn read_nested<'a>(&self, first: u8, scanner: &mut Scanner<'a>) -> Scanned<Datum<'a>> {
        let arena = scanner.arena;
        match (self, first) {
            (Shape::List(shape), b'[') => {
                let mut items = SmallVec::<Datum, 8>::new();
                scanner.items(b']', |scanner| shape.read(scanner).map(|item| items.push(item)))?;
                Ok(arena.nested(items.iter().copied()))
            }
            (Shape::Struct(members), b'{') => {
                let mut values: SmallVec<Datum, 8> = std::iter::repeat_n(Datum::Null, members.names.len()).collect();
                members.read_members(scanner, &mut values)?;
                Ok(match values.iter().zip(&members.names).find_map(|(value, name)| Some((value.as_error()?, name))) {
                    Some((message, name)) => arena.error(format_args!("{name}: {message}")),
                    None => arena.nested(values.iter().copied()),
                })
            }
            (_, b'n') => scanner.skip().map(|_| Datum::Null),
            _ => {
                let expected = if matches!(self, Shape::List(_)) { "array" } else { "object" };
                Ok(arena.error(format_args!("{} is not a JSON {expected}", excerpt(scanner.skip()?))))
            }
        }
    }
}

impl Members {
    pub fn of(fields: &[FieldRef]) -> Option<Members> {
        let shapes = fields.iter().map(|field| Shape::of(field.data_type())).collect::<Option<_>>()?;
        Some(Members::new(fields.iter().map(|field| fold_case(field.name())).collect(), shapes))
    }

    /// The same, with numbers and times as a source writes them.
    pub fn following(mut self, notation: Notation) -> Members {
        self.shapes.iter_mut().for_each(|shape| shape.follow(notation.in_json()));
        self
    }

    /// Members that are all read as text.
    pub fn as_text(names: &[String]) -> Members {
        Members::new(names.to_vec(), vec![Shape::Scalar(Convert::Same); names.len()])
    }

    fn new(names: Vec<String>, shapes: Vec<Shape>) -> Members {
        Members { spellings: names.iter().map(|name| Spelling::of(name)).collect(), names, shapes }
    }

    /// Fills `values`, one for each member, from a JSON object. `null` counts as an empty object.
    #[inline]
    pub fn read<'a>(&self, text: &'a [u8], values: &mut [Datum<'a>], arena: &'a Arena) -> Result<(), Malformed> {
        values.fill(Datum::Null);
        let mut scanner = Scanner::new(text, arena);
        if scanner.peek() == b'{' {
            self.read_members(&mut scanner, values)?;
        } else if let Some(text @ [b'{', ..]) = text.strip_prefix("\u{feff}".as_bytes()) {
            return self.read(text, values, arena);
        } else if scanner.skip()? != b"null" {
            return Err(Malformed::NotAnObject);
        }
        scanner.finish()
    }

    fn read_members<'a>(&self, scanner: &mut Scanner<'a>, values: &mut [Datum<'a>]) -> Scanned<()> {
        let mut likely = 0;
        scanner.items(b'}', |scanner| {
            // Members mostly come in the order of their declaration.
            let is_likely = self.spellings.get(likely).is_some_and(|spelling| scanner.eat_key(spelling));
            let Some(index) = (if is_likely { Some(likely) } else { self.find(scanner.key()?) }) else {
                return scanner.skip().map(drop);
            };
            likely = index + 1;
            let (shape, place) = (&self.shapes[index], &mut values[index]);
            match (shape, scanner.peek()) {
                _ if !place.is_null() => {}
                (Shape::Scalar(Convert::Same), b'"') => return scanner.string().map(|text| *place = Datum::Text(text)),
                (Shape::Scalar(Convert::Same), b'0'..=b'9' | b'{') => {
                    return scanner.skip().map(|text| *place = Datum::Text(text));
                }
                (Shape::Scalar(convert), b'0'..=b'9')
                    if let Convert::ParseExact(to) = convert.plain()
                        && let Some(value) = scanner.small_number(to) =>
                {
                    *place = Datum::Int(value);
                    return Ok(());
                }
                _ => {}
            }
            let value = shape.read(scanner)?;
            *place = if place.is_null() || *place == value {
                value
            } else {
                Datum::Error("it is given twice, with different values")
            };
            Ok(())
        })
    }

    #[inline(always)]
    fn find(&self, key: &[u8]) -> Option<usize> {
        let is_key = |name: &String| {
            name.len() == key.len() && name.bytes().zip(key).all(|(own, byte)| own == byte.to_ascii_lowercase())
        };
        self.names.iter().position(is_key).or_else(|| if key.is_ascii() { None } else { self.find_unicode(key) })
    }

    #[cold]
    fn find_unicode(&self, key: &[u8]) -> Option<usize> {
        let key = fold_case(std::str::from_utf8(key).ok()?);
        self.names.iter().position(|name| *name == key)
    }
}

/// The names of an object's members, or `None` if the text is no JSON object.
pub fn member_names(text: &[u8]) -> Option<Vec<String>> {
    let (arena, mut names) = (Arena::default(), Vec::new());
    let mut scanner = Scanner::new(text, &arena);
    let mut member = |scanner: &mut Scanner| {
        names.push(String::from_utf8_lossy(scanner.key()?).into_owned());
        scanner.skip().map(drop)
    };
    (scanner.peek() == b'{').then(|| scanner.items(b'}', &mut member).ok())??;
    Some(names)
}
