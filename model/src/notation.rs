//! Numbers and times as people and other programs write them. What could mean two things is an error that names the setting.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};

use crate::convert::Convert;
use crate::exact::parse_any;
use crate::render::excerpt;
use crate::{Arena, Datum};

/// What a source says about its values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Notation {
    pub decimal_mark: Option<char>,
    pub is_day_first: Option<bool>,
    /// The unit of a time that is a number, as its decimal places of a second.
    pub epoch_places: Option<i64>,
}

/// `Ok(None)` for a text that is nothing of the kind.
type Plain = Result<Option<String>, &'static str>;

const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\'', '’', '\u{a0}', '\u{202f}'];
const DAYS: [&str; 9] =
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether it reads as well with a mark between thousands as with a decimal one, as `1,234` does.
pub fn could_be_thousands(text: &str, mark: char) -> bool {
    let halves = text.trim().trim_start_matches(['-', '+']).split_once(mark);
    halves.is_some_and(|(high, low)| low.len() == 3 && is_digits(low) && is_first_group(high))
}

fn is_first_group(text: &str) -> bool {
    (1..=3).contains(&text.len()) && is_digits(text) && !text.starts_with('0')
}

impl Notation {
    /// For values inside JSON, whose numbers always have a point.
    pub fn in_json(self) -> Notation {
        Notation { decimal_mark: None, ..self }
    }

    pub fn number(&self, text: &str) -> Plain {
        let unsigned = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
        let mark = match (self.decimal_mark, unsigned.matches([',', '.']).collect::<Vec<_>>().as_slice()) {
            (Some(mark), _) => mark,
            (_, [","]) if could_be_thousands(unsigned, ',') => {
                return Err(
                    "could have a decimal comma or one between thousands; for CSV, set decimal = \",\" or \".\"",
                );
            }
            (_, [.., ",", ","] | [.., ",", "."] | ["."] | []) => '.',
            _ => ',',
        };
        let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, ""));
        let groups: Vec<_> = whole.split(GROUP_MARKS).collect();
        if groups.len() > 1 && !(is_first_group(groups[0]) && groups[1..].iter().all(|group| group.len() == 3)) {
            return self
                .decimal_mark
                .map_or(Ok(None), |_| Err("is not a number with the decimal mark that `decimal` names"));
        }
        let sign = if text.starts_with(['-', '−']) { "-" } else { "" };
        Ok(Some(format!("{sign}{}{}{fraction}", groups.concat(), if fraction.is_empty() { "" } else { "." })))
    }

    /// The day at the start of `text`, and the rest.
    fn day<'a>(&self, text: &'a str) -> Result<Option<(NaiveDate, &'a str)>, &'static str> {
        let read =
            |format: &str| NaiveDate::parse_and_remainder(text, format).ok().filter(|found| found.0.year() >= 1000);
        let numeric = |first: char, second: char| {
            ['/', '.', '-'].into_iter().find_map(|mark| read(&format!("%{first}{mark}%{second}{mark}%Y")))
        };
        Ok(match (numeric('d', 'm'), numeric('m', 'd'), self.is_day_first) {
            (None, None, _) => DAYS.into_iter().find_map(read),
            (day, _, Some(true)) | (_, day, Some(false)) => {
                Some(day.ok_or("is not a day in the order that `dates` names")?)
            }
            (Some(one), Some(other), None) if one != other => {
                return Err("could have its day or its month first; set dates = \"dmy\" or \"mdy\"");
            }
            (one, other, None) => one.or(other),
        })
    }

    fn time(&self, text: &str) -> Plain {
        if let Some((digits, places)) = parse_any(text.as_bytes()) {
            let unit =
                self.epoch_places.ok_or("is a number, and not a time; set epoch = \"s\", \"ms\", \"us\" or \"ns\"")?;
            let power = |places: i64| 10i128.checked_pow(places.max(0).try_into().ok()?);
            let microseconds =
                || digits.checked_mul(power(6 - places - unit)?)?.checked_div_euclid(power(places + unit - 6)?);
            let time = microseconds().and_then(|all| DateTime::from_timestamp_micros(all.try_into().ok()?));
            let time = time
                .filter(|time| (0..=9999).contains(&time.year()))
                .ok_or("is no time in the unit that `epoch` names")?;
            return Ok(Some(time.to_rfc3339()));
        }
        let Some((day, rest)) = self.day(text)? else {
            return Ok(DateTime::parse_from_rfc2822(text).ok().map(|time| time.to_rfc3339()));
        };
        let rest = rest.trim_start_matches([' ', ',', 'T']).replace(',', ".");
        let time = TIMES.into_iter().find_map(|format| NaiveTime::parse_and_remainder(&rest, format).ok());
        let (time, zone) = time.unwrap_or((NaiveTime::MIN, &rest));
        Ok(Some(match zone.trim() {
            "" | "Z" | "UTC" | "GMT" => format!("{day}T{time}Z"),
            offset if offset.starts_with(['+', '-']) => format!("{day}T{time}{offset}"),
            _ => return Ok(None),
        }))
    }

    /// `parse` reads the plain spelling.
    pub(crate) fn read<'a>(&self, parse: &Convert, bytes: &'a [u8], arena: &'a Arena) -> Datum<'a> {
        let is_time = matches!(parse, Convert::ParseDate | Convert::ParseTime { .. });
        let direct = parse.apply(Datum::Text(bytes), arena);
        if !direct.is_error() && (is_time || self.decimal_mark != Some(',')) {
            return direct;
        }
        let Ok(text) = std::str::from_utf8(bytes).map(str::trim) else { return direct };
        match if is_time { self.time(text) } else { self.number(text) } {
            Ok(Some(plain)) if plain != text => match parse.apply(arena.text(&plain), arena) {
                Datum::Error(_) if !is_time && parse_any(plain.as_bytes()).is_none() && direct.is_error() => direct,
                value => value,
            },
            Ok(_) => direct,
            Err(why) => arena.error(format_args!("{} {why}", excerpt(bytes))),
        }
    }
}
