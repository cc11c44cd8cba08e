//! A group's running totals, as a differential difference.
//!
//! Every total is kept exactly, doubles too, so it does not depend on the order of its terms and a
//! retraction undoes an insertion. Checkpoints store [`Sums`] field by field, so its fields are a stored format.

use arrow::datatypes::i256;
use bincode::Options;
use differential_dataflow::difference::{IsZero, Semigroup};
use foldline_model::exact::{Exact, Rounding};
use foldline_model::{Arena, Datum, Row};
use foldline_plan::relation::{Aggregation, Reducer};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::index::prefetch;
use crate::keep::Saved;
use crate::saved;

/// Bits between one place of a long number and the next.
const PLACE_BITS: i32 = 32;
/// Places above any finite double's, which count the values that are not finite.
const NOT_A_NUMBER: i32 = 100;
const PLUS_INFINITY: i32 = 101;
const MINUS_INFINITY: i32 = 102;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Sums {
    rows: i64,
    lanes: SmallVec<Lane, 2>,
    rare: Option<Box<Rare>>,
}

/// One aggregation's count of values, and what it keeps of the numbers among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Lane {
    count: i64,
    kind: Kind,
    number: i128,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Kind {
    /// The sum of the values' lowest 64 bits.
    #[default]
    Sum,
    /// Only for an input that never retracts.
    Min,
    Max,
}

impl Lane {
    #[inline(always)]
    fn combine(&mut self, kind: Kind, number: i128) {
        match (self.kind, kind) {
            (_, Kind::Sum) => self.number += number,
            (Kind::Sum, _) => (self.kind, self.number) = (kind, number),
            (_, Kind::Min) => self.number = self.number.min(number),
            (_, Kind::Max) => self.number = self.number.max(number),
        }
    }
}

/// Each list is sorted, and keyed first by the aggregation's position.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Rare {
    /// Doubles and wide decimals, as multiples of 2^(`PLACE_BITS` × place).
    places: Vec<((usize, i32), i128)>,
    /// The minimum or maximum that another operator has chosen, and may retract.
    chosen: Vec<((usize, Row), i128)>,
    /// The minimum, or with `true` the maximum, of an input that never retracts and is not exact numbers.
    best: Vec<((usize, bool), Row)>,
}

fn add<K: Ord + Clone>(terms: &mut Vec<(K, i128)>, key: &K, amount: i128) {
    match terms.binary_search_by(|term| term.0.cmp(key)) {
        Ok(position) if terms[position].1 == -amount => drop(terms.remove(position)),
        Ok(position) => terms[position].1 += amount,
        Err(_) if amount == 0 => {}
        Err(position) => terms.insert(position, (key.clone(), amount)),
    }
}

impl Rare {
    fn offer(&mut self, key: (usize, bool), value: Datum) {
        match self.best.binary_search_by(|best| best.0.cmp(&key)) {
            Ok(position) => {
                let best = &mut self.best[position].1;
                if if key.1 { value > best.get(0) } else { value < best.get(0) } {
                    *best = Row::pack([value]);
                }
            }
            Err(position) => self.best.insert(position, (key, Row::pack([value]))),
        }
    }

    fn add_float(&mut self, lane: usize, value: f64, copies: i128) {
        let (place, amount) = match value {
            _ if value.is_nan() => (NOT_A_NUMBER, 1),
            f64::INFINITY => (PLUS_INFINITY, 1),
            f64::NEG_INFINITY => (MINUS_INFINITY, 1),
            _ => {
                let (biased, fraction) = ((value.to_bits() >> 52 & 0x7ff) as i32, value.to_bits() & ((1 << 52) - 1));
                let mantissa = i128::from(fraction | u64::from(biased != 0) << 52) * value.signum() as i128;
                let exponent = biased.max(1) - 1075;
                (exponent.div_euclid(PLACE_BITS), mantissa << exponent.rem_euclid(PLACE_BITS))
            }
        };
        add(&mut self.places, &(lane, place), amount * copies);
    }
}

impl Sums {
    pub fn new(aggregations: usize) -> Sums {
        Sums { rows: 0, lanes: std::iter::repeat_n(Lane::default(), aggregations).collect(), rare: None }
    }

    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.lanes.as_ptr());
        prefetch(self.lanes.as_ptr().wrapping_add(self.lanes.len()).cast::<u8>().wrapping_sub(1));
    }

    #[inline]
    pub fn add_rows(&mut self, copies: isize) {
        self.rows += copies as i64;
    }

    /// Adds a value to the aggregation in `lane`. A minimum or maximum can be retracted only if it `is_chosen`.
    #[inline]
    pub fn add_value(&mut self, lane: usize, function: Reducer, is_chosen: bool, value: Datum, copies: isize) {
        if value.is_null() {
            return;
        }
        self.lanes[lane].count += copies as i64;
        let copies = copies as i128;
        match (function, value) {
            (Reducer::Count, _) => {}
            (Reducer::Sum | Reducer::Avg, Datum::Int(value)) => self.lanes[lane].number += i128::from(value) * copies,
            (Reducer::Sum | Reducer::Avg, Datum::Float(value)) => {
                self.rare.get_or_insert_default().add_float(lane, value, copies)
            }
            (Reducer::Sum | Reducer::Avg, _) => {
                let value = value.as_exact().unwrap_or_default();
                self.lanes[lane].number += i128::from(value as u64) * copies;
                add(&mut self.rare.get_or_insert_default().places, &(lane, 64 / PLACE_BITS), (value >> 64) * copies);
            }
            _ if is_chosen => add(&mut self.rare.get_or_insert_default().chosen, &(lane, Row::pack([value])), copies),
            _ if let Some(number) = value.as_exact() => {
                self.lanes[lane].combine(if function == Reducer::Max { Kind::Max } else { Kind::Min }, number)
            }
            _ => self.rare.get_or_insert_default().offer((lane, function == Reducer::Max), value),
        }
    }

    fn places(&self, lane: usize) -> impl DoubleEndedIterator<Item = (i32, i128)> {
        self.rare
            .iter()
            .flat_map(|rare| &rare.places)
            .filter(move |term| term.0.0 == lane)
            .map(|term| (term.0.1, term.1))
    }

    fn float_sum(&self, lane: usize) -> f64 {
        let special = |place| match place {
            PLUS_INFINITY => f64::INFINITY,
            MINUS_INFINITY => f64::NEG_INFINITY,
            _ => f64::NAN,
        };
        if let Some(sum) = self
            .places(lane)
            .filter(|term| term.0 >= NOT_A_NUMBER)
            .map(|term| special(term.0))
            .reduce(|sum, term| sum + term)
        {
            return sum;
        }
        // From the highest place down, until the lower ones are too small to matter.
        let (mut total, mut at) = (i256::ZERO, 0);
        for (place, amount) in self.places(lane).rev() {
            while total != i256::ZERO && at > place && total.wrapping_abs() >> 200u8 == i256::ZERO {
                (total, at) = (total << PLACE_BITS as u8, at - 1);
            }
            if total != i256::ZERO && at > place {
                break;
            }
            (total, at) = (total.wrapping_add(i256::from_i128(amount)), place);
        }
        let (mut magnitude, mut exponent, mut inexact) = (total.wrapping_abs(), at * PLACE_BITS, false);
        while magnitude.to_i128().is_none() {
            inexact |= magnitude.as_i128() as u32 != 0;
            (magnitude, exponent) = (magnitude >> PLACE_BITS as u8, exponent + PLACE_BITS);
        }
        let rounded = (magnitude.as_i128() | i128::from(inexact)) as f64;
        (if total.is_negative() { -rounded } else { rounded })
            * 2f64.powi(exponent / 2)
            * 2f64.powi(exponent - exponent / 2)
    }

    /// The aggregation's value. `to` is its type if that is exact.
    pub fn result<'a>(
        &'a self,
        lane: usize,
        aggregation: &Aggregation,
        to: Option<&Exact>,
        arena: &'a Arena,
    ) -> Datum<'a> {
        let Lane { count, kind, number: low } = self.lanes[lane];
        match (aggregation.function, to) {
            (Reducer::Count, _) => Datum::Int(count),
            _ if count == 0 => Datum::Null,
            _ if kind != Kind::Sum => Datum::exact(low),
            (Reducer::Min | Reducer::Max, _) => {
                let chosen = self.rare.iter().flat_map(|rare| &rare.chosen).map(|term| (term.0.0, &term.0.1));
                let mut values =
                    chosen.chain(self.rare.iter().flat_map(|rare| &rare.best).map(|best| (best.0.0, &best.1)));
                values.find(|value| value.0 == lane).map_or(Datum::Null, |value| value.1.get(0))
            }
            (function, None) => match self.float_sum(lane) {
                sum if sum.is_infinite() && self.places(lane).all(|term| term.0 < NOT_A_NUMBER) => {
                    Datum::Error("overflow: the sum does not fit double")
                }
                sum => Datum::Float(if function == Reducer::Avg { sum / count as f64 } else { sum }),
            },
            (function, Some(to)) => {
                let high = |total: i256, (place, amount): (i32, i128)| {
                    total.wrapping_add(i256::from_i128(amount) << (place * PLACE_BITS) as u8)
                };
                let sum = self.places(lane).fold(i256::from_i128(low), high).to_i128();
                let scale = Exact::of(&aggregation.argument_type).map_or(0, |exact| exact.scale);
                match sum.filter(|_| function == Reducer::Avg) {
                    Some(sum) => to.divide(sum, count.into(), (to.scale - scale).into(), Rounding::Down, arena),
                    None => to.fit(sum, arena),
                }
            }
        }
    }
}

impl IsZero for Sums {
    fn is_zero(&self) -> bool {
        self.rows == 0
            && self.rare.as_ref().is_none_or(|rare| **rare == Rare::default())
            && self.lanes.iter().all(|lane| *lane == Lane::default())
    }
}

impl Semigroup for Sums {
    fn plus_equals(&mut self, other: &Sums) {
        self.rows += other.rows;
        for (own, other) in self.lanes.iter_mut().zip(&other.lanes) {
            own.count += other.count;
            own.combine(other.kind, other.number);
        }
        if let Some(other) = &other.rare {
            let rare = self.rare.get_or_insert_default();
            other.places.iter().for_each(|(key, amount)| add(&mut rare.places, key, *amount));
            other.chosen.iter().for_each(|(key, amount)| add(&mut rare.chosen, key, *amount));
            other.best.iter().for_each(|(key, value)| rare.offer(*key, value.get(0)));
        }
    }
}

impl Saved for Sums {
    const KIND: saved::Kind = saved::Kind::Sums;

    fn stored(&self) -> Vec<u8> {
        bincode::options().serialize(self).expect("totals have a known length")
    }

    fn load(stored: &[u8]) -> Sums {
        bincode::options().deserialize(stored).expect("the checkpoint's checksum and format have been verified")
    }
}

pub(crate) fn add_saved_sums(left: &[u8], right: &[u8]) -> Vec<u8> {
    let mut sums = Sums::load(left);
    sums.plus_equals(&Sums::load(right));
    sums.stored()
}
