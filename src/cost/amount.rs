//! Exact numbers, small enough that no product of two overflows.

use std::ops::{Add, Mul};

use foldline_model::exact::{Rounding, parse_any, power_of_ten};
use foldline_model::render;

/// What is given has up to this many digits before the point, and after it.
const DIGITS: i64 = 9;
const PLACES: i64 = 6;
/// One more place keeps a half and a tenth exact.
const SCALE: i64 = PLACES + 1;

#[derive(Clone, Copy, PartialEq)]
pub struct Amount(i128);

impl Amount {
    pub const ZERO: Amount = Amount(0);
    pub const ONE: Amount = Amount(10i128.pow(SCALE as u32));

    /// The number `digits` × 10^-`scale`.
    pub fn new(digits: i128, scale: i64) -> Result<Amount, String> {
        match digits {
            0 => Ok(Amount::ZERO),
            ..0 => Err("it cannot be negative".into()),
            _ if scale > PLACES => Err(format!("it may have at most {PLACES} places after the point")),
            _ => power_of_ten(SCALE - scale)
                .and_then(|factor| digits.checked_mul(factor))
                .filter(|value| Some(*value) < power_of_ten(DIGITS + SCALE))
                .map(Amount)
                .ok_or_else(|| format!("it may have at most {DIGITS} digits; writes and reads count in millions")),
        }
    }

    pub fn parse(text: &str) -> Result<Amount, String> {
        let number = parse_any(text.trim().as_bytes()).ok_or("write a plain number with a point, as in 1.80")?;
        Amount::new(number.0, number.1)
    }

    pub fn positive(text: &str) -> Result<Amount, String> {
        let amount = Some(Amount::parse(text)?).filter(|amount| *amount != Amount::ZERO);
        amount.ok_or_else(|| "it must be more than 0, since the break-even point divides by it".into())
    }

    pub fn times(self, factor: i128) -> Amount {
        Amount(self.0 * factor)
    }

    pub fn over(self, divisor: i128) -> Amount {
        Amount(self.0 / divisor)
    }

    /// With all its digits, and at least `places` after the point.
    pub fn text(self, places: i64) -> String {
        let shorten = |places: i64| {
            let unit = power_of_ten(SCALE - places)?;
            (self.0 % unit == 0).then(|| render::decimal(self.0 / unit, places))
        };
        (places..=SCALE).find_map(shorten).unwrap_or_default()
    }
}

impl Add for Amount {
    type Output = Amount;

    fn add(self, other: Amount) -> Amount {
        Amount(self.0 + other.0)
    }
}

/// A product has twice the places, so it goes only with other products.
impl Mul for Amount {
    type Output = i128;

    fn mul(self, other: Amount) -> i128 {
        self.0 * other.0
    }
}

/// Of two products, rounded half away from zero to two places.
pub fn ratio(numerator: i128, denominator: i128) -> String {
    render::decimal(Rounding::HalfUp.divide(numerator, denominator, 2).expect("amounts are small"), 2)
}
