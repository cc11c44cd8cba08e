//! Conversions between types. One that would lose a digit gives an error instead.

use arrow::compute::kernels::cast_utils::{Parser, string_to_datetime};
use arrow::datatypes::{DataType, Date32Type};
use chrono::Utc;

use crate::exact::{Exact, parse_any, power_of_ten};
use crate::json::Shape;
use crate::notation::Notation;
use crate::render::{self, SECONDS_A_DAY, excerpt, units_a_second};
use crate::types::{self, fold_case, is_binary, is_text, item_type};
use crate::{Arena, Datum};

/// A double with more significant digits than this no longer says which number was meant.
/// Up to four places of the target count among them, or a large amount could lose its cents unseen.
const FLOAT_DIGITS: i64 = 15;

#[derive(Clone, Debug, PartialEq)]
pub enum Convert {
    Same,
    Rescale {
        scale: i8,
        to: Exact,
    },
    ExactToFloat {
        scale: i8,
    },
    FloatToExact(Exact),
    /// Between dates and times, as the number of units that each has in a day.
    Time {
        from: i128,
        to: i128,
        range: Exact,
    },
    CheckUtf8,
    ToText(DataType),
    ParseExact(Exact),
    ParseFloat,
    ParseBool,
    ParseDate,
    ParseTime {
        units_a_second: i64,
    },
    /// One of those for numbers and times, which also takes other spellings.
    Written(Box<(Convert, Notation)>),
    ParseJson(Box<Shape>),
    List(Box<Convert>),
    /// For each field of the result, the field that it comes from, if there is one.
    Struct(Vec<Option<(usize, Convert)>>),
    Then(Box<[Convert; 2]>),
}

fn units_a_day(data_type: &DataType) -> Option<i128> {
    Some(match data_type {
        DataType::Date32 => 1,
        DataType::Date64 => i128::from(SECONDS_A_DAY) * 1000,
        DataType::Timestamp(unit, _) => (SECONDS_A_DAY * units_a_second(*unit)).into(),
        _ => return None,
    })
}

/// The microseconds of the commonest spelling, as in `2026-01-31T09:30:00.123Z`. The library reads all others.
#[inline]
fn usual_time(text: &[u8]) -> Option<i64> {
    let (head @ [_, _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', _, _, b':', _, _], [fraction @ .., b'Z']) =
        text.split_first_chunk::<19>()?
    else {
        return None;
    };
    let number = |digits: &[u8]| {
        digits.iter().try_fold(0, |number, digit| digit.is_ascii_digit().then(|| number * 10 + u32::from(digit - b'0')))
    };
    let microseconds = match fraction {
        [] => 0,
        [b'.', digits @ ..] if (1..=6).contains(&digits.len()) => number(digits)? * 10u32.pow(6 - digits.len() as u32),
        _ => return None,
    };
    let day = chrono::NaiveDate::from_ymd_opt(number(&head[..4])? as i32, number(&head[5..7])?, number(&head[8..10])?)?;
    let time = day.and_hms_opt(number(&head[11..13])?, number(&head[14..16])?, number(&head[17..])?)?;
    Some(time.and_utc().timestamp() * 1_000_000 + i64::from(microseconds))
}

/// Whether the type shows its times in a zone other than UTC.
pub fn is_zoned(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(zone)) if !matches!(&**zone, "UTC" | "+00:00" | "Z"))
}

impl Convert {
    /// The conversion from one type to another, if there is one with a single meaning.
    pub fn between(from: &DataType, to: &DataType) -> Option<Convert> {
        use DataType::*;
        Some(match (from, to) {
            _ if from == to => Convert::Same,
            (Null, _) => Convert::Same,
            (Dictionary(_, values), _) => Convert::between(values, to)?,
            (_, _) if is_text(to) => match from {
                _ if is_text(from) => Convert::Same,
                FixedSizeBinary(16) => Convert::ToText(from.clone()),
                _ if is_binary(from) => Convert::CheckUtf8,
                _ if is_zoned(from) => return None,
                _ => types::storable(from).map(|_| Convert::ToText(from.clone()))?,
            },
            _ if is_text(from) => Convert::parse(to)?,
            _ if is_binary(from) || matches!(from, Map(..)) => {
                Convert::Then(Box::new([Convert::between(from, &Utf8)?, Convert::parse(to)?]))
            }
            (Struct(sources), Struct(targets)) => {
                let mut fields = Vec::new();
                for target in targets {
                    let name = fold_case(target.name());
                    fields.push(match sources.iter().position(|source| fold_case(source.name()) == name) {
                        Some(index) => Some((index, Convert::between(sources[index].data_type(), target.data_type())?)),
                        None => None,
                    });
                }
                let in_place = |(index, field): (usize, &Option<_>)| *field == Some((index, Convert::Same));
                match fields.iter().flatten().count() {
                    0 => return None,
                    _ if fields.len() == sources.len() && fields.iter().enumerate().all(in_place) => Convert::Same,
                    _ => Convert::Struct(fields),
                }
            }
            (_, List(item) | LargeList(item)) => match Convert::between(item_type(from)?, item.data_type())? {
                Convert::Same => Convert::Same,
                each => Convert::List(Box::new(each)),
            },
            _ if from.is_temporal() => {
                let instants = matches!((from, to), (Timestamp(..), Timestamp(..)) | (Date32 | Date64, Date32));
                let (source, target) = (units_a_day(from)?, units_a_day(to)?);
                let local = matches!(from, Timestamp(_, None)) || !instants;
                match to {
                    _ if local && (is_zoned(from) || is_zoned(to)) => return None,
                    Date64 => return None,
                    _ if source == target => Convert::Same,
                    Date32 => Convert::Time { from: source, to: target, range: Exact::of(&Int32)? },
                    _ => Convert::Time { from: source, to: target, range: Exact::of(&Int64)? },
                }
            }
            _ => match (Exact::of(from), Exact::of(to)) {
                (Some(source), Some(target)) if target.contains(&source) => Convert::Same,
                (Some(source), Some(target)) => Convert::Rescale { scale: source.scale, to: target },
                (Some(source), None) if *to == Float64 => Convert::ExactToFloat { scale: source.scale },
                (None, Some(target)) if from.is_floating() => Convert::FloatToExact(target),
                (None, None) if from.is_floating() && *to == Float64 => Convert::Same,
                _ => return None,
            },
        })
    }

    fn parse(to: &DataType) -> Option<Convert> {
        Some(match to {
            DataType::Float64 => Convert::ParseFloat,
            DataType::Boolean => Convert::ParseBool,
            DataType::Date32 => Convert::ParseDate,
            DataType::Timestamp(unit, _) if !is_zoned(to) => {
                Convert::ParseTime { units_a_second: units_a_second(*unit) }
            }
            DataType::List(_) | DataType::Struct(_) => Convert::ParseJson(Box::new(Shape::of(to)?)),
            _ => Convert::ParseExact(Exact::of(to)?),
        })
    }

    /// Has it read numbers and times as a source writes them.
    pub fn follow(&mut self, notation: Notation) {
        match self {
            Convert::ParseExact(_) | Convert::ParseFloat | Convert::ParseDate | Convert::ParseTime { .. } => {
                *self = Convert::Written(Box::new((self.clone(), notation)))
            }
            Convert::ParseJson(shape) => shape.follow(notation.in_json()),
            Convert::List(each) => each.follow(notation),
            Convert::Struct(fields) => fields.iter_mut().flatten().for_each(|field| field.1.follow(notation)),
            // What is parsed is checked too.
            Convert::Then(steps) if steps[0] == Convert::CheckUtf8 => {
                steps[1].follow(notation);
                if matches!(steps[1], Convert::Written(_)) {
                    *self = steps[1].clone();
                }
            }
            _ => {}
        }
    }

    /// What it does with the plain spelling.
    #[inline(always)]
    pub(crate) fn plain(&self) -> &Convert {
        if let Convert::Written(written) = self { &written.0 } else { self }
    }

    #[inline]
    pub fn apply<'a>(&self, datum: Datum<'a>, arena: &'a Arena) -> Datum<'a> {
        match (self, datum) {
            (Convert::Same, _) | (_, Datum::Null | Datum::Error(_)) => datum,
            (Convert::CheckUtf8, Datum::Text(bytes)) if bytes.is_ascii() => datum,
            (Convert::ParseExact(to), Datum::Text(text)) => to.parse(text, arena),
            (Convert::Rescale { scale, to }, Datum::Int(value)) => to.rescale(value.into(), (*scale).into(), arena),
            (_, Datum::Text(text)) if let Some(value) = self.parse_usual(text) => Datum::Int(value),
            (Convert::Written(written), Datum::Text(text)) => written.1.read(&written.0, text, arena),
            _ => self.apply_slowly(datum, arena),
        }
    }

    /// Reads the commonest spellings of numbers and times, without a datum in between.
    #[inline(always)]
    pub(crate) fn parse_usual(&self, text: &[u8]) -> Option<i64> {
        match self.plain() {
            Convert::ParseExact(to) if (1..=18).contains(&text.len()) => to.rescale_small(
                text.iter().try_fold(0, |number, digit| {
                    digit.is_ascii_digit().then(|| number * 10 + i64::from(digit - b'0'))
                })?,
                0,
            ),
            Convert::ParseTime { units_a_second: 1_000_000 } => usual_time(text),
            _ => None,
        }
    }

    fn apply_slowly<'a>(&self, datum: Datum<'a>, arena: &'a Arena) -> Datum<'a> {
        let number = datum.as_exact().unwrap_or_default();
        match (self, datum) {
            (Convert::Rescale { scale, to }, _) => to.rescale(number, (*scale).into(), arena),
            (Convert::ExactToFloat { scale }, _) => Datum::Float(exact_to_float(number, *scale)),
            (Convert::FloatToExact(to), Datum::Float(value)) => match parse_any(format!("{value:e}").as_bytes()) {
                Some((digits, scale))
                    if Some(digits.abs()) < power_of_ten(FLOAT_DIGITS)
                        && value.abs() < 10f64.powi(FLOAT_DIGITS as i32 - i32::from(to.scale.min(4))) =>
                {
                    to.rescale(digits, scale, arena)
                }
                _ => arena.error(format_args!(
                    "the double {value:?} has too many digits to be exact; round() it, or avoid doubles"
                )),
            },
            (Convert::Time { from, to, range }, Datum::Int(value)) => {
                let converted =
                    if from > to { value.div_euclid((from / to) as i64).into() } else { number * (to / from) };
                range.fit(Some(converted), arena)
            }
            (Convert::ToText(from), Datum::Int(value)) if from.is_integer() => arena.text(value),
            (Convert::ToText(from), _) => arena.text(render::text(datum, from).unwrap_or_default()),
            (Convert::ParseJson(shape), Datum::Text(text)) => shape.parse(text, arena),
            (Convert::List(each), _) => arena.nested(datum.items().map(|item| each.apply(item, arena))),
            (Convert::Struct(fields), _) => arena.nested(fields.iter().map(|field| {
                let value =
                    field.as_ref().and_then(|(index, each)| Some(each.apply(datum.items().nth(*index)?, arena)));
                value.unwrap_or(Datum::Null)
            })),
            (Convert::Then(steps), _) => steps[1].apply(steps[0].apply(datum, arena), arena),
            (_, Datum::Text(bytes)) => match std::str::from_utf8(bytes) {
                Err(_) => arena
                    .error(format_args!("{} is not UTF-8 text; a file in another needs `encoding`", excerpt(bytes))),
                Ok(_) if *self == Convert::CheckUtf8 => datum,
                Ok(text) => self
                    .parse_text(text.trim())
                    .unwrap_or_else(|expected| arena.error(format_args!("{} is not {expected}", excerpt(bytes)))),
            },
            _ => datum,
        }
    }

    fn parse_text(&self, text: &str) -> Result<Datum<'static>, &'static str> {
        match self {
            Convert::ParseBool => {
                let is_any = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
                let value = is_any(["true", "t", "yes", "y", "1"]);
                (value || is_any(["false", "f", "no", "n", "0"])).then_some(Datum::Bool(value)).ok_or("true or false")
            }
            Convert::ParseDate => {
                Date32Type::parse(text).map(|days| Datum::Int(days.into())).ok_or("a date like 2026-01-31")
            }
            Convert::ParseTime { units_a_second } => {
                let units = string_to_datetime(&Utc, text).ok().and_then(|time| {
                    let fraction = i64::from(time.timestamp_subsec_nanos()) / (1_000_000_000 / units_a_second);
                    time.timestamp().checked_mul(*units_a_second)?.checked_add(fraction)
                });
                units.map(Datum::Int).ok_or(
                    "a time like 2026-01-31T09:30:00Z; read another spelling with to_timestamp(text, format), \
                     and an epoch number with to_timestamp_seconds or to_timestamp_millis",
                )
            }
            _ => {
                let in_range =
                    |value: &f64| !value.is_infinite() || !text.ends_with(|last: char| last.is_ascii_digit());
                text.parse().ok().filter(in_range).map(Datum::Float).ok_or("a double")
            }
        }
    }
}

/// The double nearest to `value` × 10^-`scale`.
fn exact_to_float(value: i128, scale: i8) -> f64 {
    match power_of_ten(scale.into()) {
        // Both operands are exact, so the one rounding is the division's.
        Some(divisor) if value.unsigned_abs() < 1 << 53 && scale <= 18 => value as i64 as f64 / divisor as i64 as f64,
        _ => render::decimal(value, scale.into()).parse().unwrap_or(f64::NAN),
    }
}
