//! Integers and decimals: parsed, scaled and divided without a float, and never wrapped.
//!
//! ```
//! use arrow::datatypes::DataType;
//! use foldline_model::{Arena, Datum, exact::Exact};
//! let (money, arena) = (Exact::of(&DataType::Decimal128(12, 2)).unwrap(), Arena::default());
//! assert_eq!(money.parse(b"1.5e1", &arena), Datum::Int(1500));
//! assert!(money.parse(b"0.001", &arena).is_error());
//! ```

use arrow::datatypes::{DataType, i256};

use crate::render::{decimal, excerpt};
use crate::types::{self, MAX_PRECISION};
use crate::{Arena, Datum};

/// An integer or decimal type: the scale and range of its unscaled values.
#[derive(Clone, Debug, PartialEq)]
pub struct Exact {
    pub scale: i8,
    min: i128,
    max: i128,
    /// The part of the range that fits 64 bits.
    small: (i64, i64),
    data_type: DataType,
}

#[inline]
pub fn power_of_ten(exponent: i64) -> Option<i128> {
    const POWERS: [i128; 39] = {
        let (mut powers, mut index) = ([1; 39], 1);
        while index < powers.len() {
            powers[index] = powers[index - 1] * 10;
            index += 1;
        }
        powers
    };
    POWERS.get(usize::try_from(exponent).ok()?).copied()
}

impl Exact {
    pub fn of(data_type: &DataType) -> Option<Exact> {
        use DataType::*;
        let (scale, min, max) = match *data_type {
            Decimal32(precision, scale)
            | Decimal64(precision, scale)
            | Decimal128(precision, scale)
            | Decimal256(precision, scale) => {
                let max = power_of_ten(precision.min(MAX_PRECISION).into())? - 1;
                (scale, -max, max)
            }
            _ if data_type.is_integer() => {
                let values = 1i128 << (8 * data_type.primitive_width()?);
                if data_type.is_signed_integer() { (0, -values / 2, values / 2 - 1) } else { (0, 0, values - 1) }
            }
            _ => return None,
        };
        Some(Exact::new(scale, min, max, data_type.clone()))
    }

    fn new(scale: i8, min: i128, max: i128, data_type: DataType) -> Exact {
        let small = (min.try_into().unwrap_or(i64::MIN), max.try_into().unwrap_or(i64::MAX));
        Exact { scale, min, max, small, data_type }
    }

    /// The decimal type with the most digits at `scale`.
    pub fn widest(scale: i8) -> Exact {
        let max = 10i128.pow(MAX_PRECISION.into()) - 1;
        Exact::new(scale, -max, max, DataType::Decimal128(MAX_PRECISION, scale))
    }

    /// Whether every value of `other` is a value of this type, digit for digit.
    pub fn contains(&self, other: &Exact) -> bool {
        self.scale == other.scale && self.min <= other.min && other.max <= self.max
    }

    /// `value` if it is in range. `None` stands for a computation that overflowed.
    #[inline(always)]
    pub fn fit<'a>(&self, value: Option<i128>, arena: &'a Arena) -> Datum<'a> {
        match value {
            Some(value) if self.min <= value && value <= self.max => Datum::exact(value),
            _ => self.overflow(value, arena),
        }
    }

    /// `value` if it is in range and fits 64 bits.
    #[inline(always)]
    pub fn fit_small(&self, value: Option<i64>) -> Option<i64> {
        value.filter(|&value| self.small.0 <= value && value <= self.small.1)
    }

    /// [`Exact::rescale`] where that only adds places and stays within 64 bits.
    #[inline(always)]
    pub fn rescale_small(&self, value: i64, scale: i64) -> Option<i64> {
        match i64::from(self.scale) - scale {
            0 => self.fit_small(Some(value)),
            shift => self.fit_small(value.checked_mul(power_of_ten(shift)?.try_into().ok()?)),
        }
    }

    #[cold]
    fn overflow<'a>(&self, value: Option<i128>, arena: &'a Arena) -> Datum<'a> {
        let value = value.map_or("the value".into(), |value| decimal(value, self.scale.into()));
        arena.error(format_args!("overflow: {value} does not fit {}", types::name(&self.data_type)))
    }

    /// The number `value` × 10^-`scale` in this type, unless that would lose a digit.
    #[inline]
    pub fn rescale<'a>(&self, value: i128, scale: i64, arena: &'a Arena) -> Datum<'a> {
        let shift = i64::from(self.scale) - scale;
        if shift == 0 || value == 0 {
            return self.fit(Some(value), arena);
        }
        if shift > 0 {
            return self.fit(power_of_ten(shift).and_then(|factor| multiply(value, factor)), arena);
        }
        match power_of_ten(-shift).and_then(|divisor| divide_with_remainder(value, divisor)) {
            Some((quotient, 0)) => self.fit(Some(quotient), arena),
            _ => arena.error(format_args!(
                "{} does not fit {} exactly; ask for rounding with round() or divide()",
                decimal(value, scale),
                types::name(&self.data_type)
            )),
        }
    }

    #[inline]
    pub fn parse<'a>(&self, text: &[u8], arena: &'a Arena) -> Datum<'a> {
        match parse_short(text).or_else(|| parse_any(text.trim_ascii())) {
            Some((value, scale)) => self.rescale(value, scale, arena),
            None => {
                arena.error(format_args!("{} is not a number of type {}", excerpt(text), types::name(&self.data_type)))
            }
        }
    }

    /// The sum of the numbers among `items`, NULL if there are none, or the first error.
    #[inline]
    pub fn sum<'a>(&self, items: impl Iterator<Item = Datum<'a>>, arena: &'a Arena) -> Datum<'a> {
        let (mut total, mut is_empty) = (Some(0i128), true);
        for item in items {
            match item.as_exact() {
                Some(number) => (total, is_empty) = (total.and_then(|total| total.checked_add(number)), false),
                None if item.is_error() => return item,
                None => {}
            }
        }
        if is_empty { Datum::Null } else { self.fit(total, arena) }
    }

    /// `numerator` × 10^`shift` / `denominator`, rounded to an unscaled value of this type.
    pub fn divide<'a>(
        &self,
        numerator: i128,
        denominator: i128,
        shift: i64,
        mode: Rounding,
        arena: &'a Arena,
    ) -> Datum<'a> {
        if denominator == 0 {
            return Datum::Error("division by zero");
        }
        self.fit(mode.divide(numerator, denominator, shift), arena)
    }
}

#[inline(always)]
pub fn multiply(left: i128, right: i128) -> Option<i128> {
    match (i64::try_from(left), i64::try_from(right)) {
        (Ok(left), Ok(right)) => Some(i128::from(left) * i128::from(right)),
        _ => left.checked_mul(right),
    }
}

#[inline]
pub fn divide_with_remainder(numerator: i128, denominator: i128) -> Option<(i128, i128)> {
    match (i64::try_from(numerator), i64::try_from(denominator)) {
        (Ok(numerator), Ok(denominator @ 1..)) => {
            Some(((numerator / denominator).into(), (numerator % denominator).into()))
        }
        _ => Some((numerator.checked_div(denominator)?, numerator.checked_rem(denominator)?)),
    }
}

/// The usual number: at most 18 digits, with a point or without.
#[inline]
fn parse_short(text: &[u8]) -> Option<(i128, i64)> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if digits.len() > 18 || !digits.first()?.is_ascii_digit() {
        return None;
    }
    let (mut value, mut point) = (0i64, None);
    for (index, byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => value = value * 10 + i64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(index + 1),
            _ => return None,
        }
    }
    let value = if digits.len() < text.len() { -value } else { value };
    Some((value.into(), point.map_or(0, |point| (digits.len() - point) as i64)))
}

/// Any spelling of a number with at most 38 significant digits, as its digits and their scale.
pub fn parse_any(text: &[u8]) -> Option<(i128, i64)> {
    let text = std::str::from_utf8(text).ok()?;
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let trailing_zeros = digits().rev().take_while(|&byte| byte == b'0').count();
    let mut significant = digits().take(whole.len() + fraction.len() - trailing_zeros);
    let value = significant.try_fold(0i128, |value, byte| value.checked_mul(10)?.checked_add((byte - b'0').into()))?;
    let scale = fraction.len() as i64 - trailing_zeros as i64 - i64::from(exponent.parse::<i32>().ok()?);
    Some((if mantissa.starts_with('-') { -value } else { value }, scale))
}

/// Where a quotient goes that lies between two values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    HalfUp,
    HalfEven,
    HalfDown,
    Up,
    Down,
    Ceiling,
    Floor,
}

impl Rounding {
    pub const NAMES: [(&str, Rounding); 7] = [
        ("half_up", Rounding::HalfUp),
        ("half_even", Rounding::HalfEven),
        ("half_down", Rounding::HalfDown),
        ("up", Rounding::Up),
        ("down", Rounding::Down),
        ("ceiling", Rounding::Ceiling),
        ("floor", Rounding::Floor),
    ];

    /// `numerator` × 10^`shift` / `denominator`, or `None` on overflow.
    pub fn divide(self, numerator: i128, denominator: i128, shift: i64) -> Option<i128> {
        let negative = (numerator < 0) != (denominator < 0);
        let (up, down) = (shift.max(0), (-shift).max(0));
        let narrow = |value: i128, exponent| multiply(value.checked_abs()?, power_of_ten(exponent)?);
        let (quotient, inexact, half) = match (narrow(numerator, up), narrow(denominator, down)) {
            (Some(numerator), Some(denominator)) => {
                let (quotient, remainder) = divide_with_remainder(numerator, denominator)?;
                (quotient, remainder != 0, remainder.cmp(&(denominator - remainder)))
            }
            _ => {
                let wide = |value, exponent| {
                    i256::from_i128(value).checked_abs()?.checked_mul(i256::from_i128(10).checked_pow(exponent as u32)?)
                };
                let (numerator, denominator) = (wide(numerator, up)?, wide(denominator, down)?);
                let remainder = numerator.checked_rem(denominator)?;
                let quotient = numerator.checked_div(denominator)?.to_i128()?;
                (quotient, remainder != i256::ZERO, remainder.cmp(&(denominator - remainder)))
            }
        };
        let away_from_zero = match self {
            Rounding::HalfUp => half.is_ge(),
            Rounding::HalfEven => half.is_gt() || (half.is_eq() && quotient % 2 == 1),
            Rounding::HalfDown => half.is_gt(),
            Rounding::Up => true,
            Rounding::Down => false,
            Rounding::Ceiling => !negative,
            Rounding::Floor => negative,
        };
        let magnitude = quotient.checked_add((inexact && away_from_zero).into())?;
        Some(if negative { -magnitude } else { magnitude })
    }

    pub fn round_float(self, value: f64, places: i64) -> f64 {
        let factor = 10f64.powi(places.clamp(-308, 308).unsigned_abs() as i32);
        let scaled = if places < 0 { value / factor } else { value * factor };
        let whole = match self {
            _ if !scaled.is_finite() => return value,
            Rounding::HalfUp => scaled.round(),
            Rounding::HalfEven => scaled.round_ties_even(),
            Rounding::HalfDown => (scaled.abs() - 0.5).ceil().copysign(scaled),
            Rounding::Up => scaled.abs().ceil().copysign(scaled),
            Rounding::Down => scaled.trunc(),
            Rounding::Ceiling => scaled.ceil(),
            Rounding::Floor => scaled.floor(),
        };
        if places < 0 { whole * factor } else { whole / factor }
    }
}
