//! Operations on two values.

use std::cmp::Ordering;

use crate::children::{self, Layout};
use crate::exact::{Exact, Rounding, divide_with_remainder, multiply};
use crate::{Arena, Datum};

#[derive(Clone, Debug, PartialEq)]
pub enum Binary {
    /// Operands of one scale, and the result's type.
    Add(Exact),
    Subtract(Exact),
    Remainder(Exact),
    /// Operands of any scale; the result's is their sum.
    Multiply(Exact),
    /// The left operand × 10^`shift` / the right.
    Divide {
        shift: i64,
        mode: Rounding,
        to: Exact,
    },
    /// Rounds a number of `scale` to as many places as the right operand says. `to` is `None` for a double.
    Round {
        scale: i8,
        mode: Rounding,
        to: Option<Exact>,
    },
    Float(Arithmetic),
    Compare(Comparison),
    /// Equality under which NULL equals NULL.
    Same,
    And,
    Or,
    Coalesce,
    Greatest,
    Least,
    Concat,
    ListAppend,
    ListContains,
    /// Of child rows, and a key or a row.
    FindRow,
    RemoveRow,
    PutRow(Box<Layout>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    #[inline(always)]
    pub(super) fn holds(self, ordering: Ordering) -> bool {
        match self {
            Comparison::Equal => ordering.is_eq(),
            Comparison::NotEqual => ordering.is_ne(),
            Comparison::Less => ordering.is_lt(),
            Comparison::LessOrEqual => ordering.is_le(),
            Comparison::Greater => ordering.is_gt(),
            Comparison::GreaterOrEqual => ordering.is_ge(),
        }
    }
}

impl Arithmetic {
    fn apply(self, left: f64, right: f64) -> Datum<'static> {
        let value = match self {
            Arithmetic::Divide | Arithmetic::Remainder if right == 0.0 => return Datum::Error("division by zero"),
            Arithmetic::Add => left + right,
            Arithmetic::Subtract => left - right,
            Arithmetic::Multiply => left * right,
            Arithmetic::Divide => left / right,
            Arithmetic::Remainder => left % right,
        };
        let overflowed = value.is_infinite() && left.is_finite() && right.is_finite();
        if overflowed { Datum::Error("overflow: the value does not fit double") } else { Datum::Float(value) }
    }
}

impl Binary {
    pub fn divide(left: &Exact, right: &Exact, to: Exact, mode: Rounding) -> Binary {
        Binary::Divide { shift: i64::from(to.scale) - i64::from(left.scale) + i64::from(right.scale), mode, to }
    }

    /// Whether `left` is the result whatever the other operand is, even an error.
    #[inline(always)]
    pub fn is_decided_by(&self, left: Datum) -> bool {
        match self {
            Binary::And => matches!(left, Datum::Bool(false)),
            Binary::Or => left.is_true(),
            Binary::Coalesce => !left.is_null(),
            _ => false,
        }
    }

    /// The result of the commonest arithmetic, unless it leaves 64 bits or fails. It stays in a register.
    #[inline(always)]
    pub fn apply_small(&self, left: i64, right: i64) -> Option<i64> {
        match self {
            Binary::Add(to) => to.fit_small(left.checked_add(right)),
            Binary::Subtract(to) => to.fit_small(left.checked_sub(right)),
            Binary::Multiply(to) => to.fit_small(left.checked_mul(right)),
            Binary::Greatest => Some(left.max(right)),
            Binary::Least => Some(left.min(right)),
            Binary::Coalesce => Some(left),
            Binary::Divide { .. } | Binary::Round { to: Some(_), .. } | Binary::Remainder(_) => {
                self.divide_small(left, right)
            }
            _ => None,
        }
    }

    #[inline(never)]
    fn divide_small(&self, left: i64, right: i64) -> Option<i64> {
        let (left, right) = (i128::from(left), i128::from(right));
        let (quotient, to) = match self {
            Binary::Divide { shift, mode, to } if right != 0 => (mode.divide(left, right, *shift)?, to),
            Binary::Round { scale, mode, to: Some(to) } if right == to.scale.into() => {
                (mode.divide(left, 1, (to.scale - scale).into())?, to)
            }
            Binary::Remainder(to) => (divide_with_remainder(left, right)?.1, to),
            _ => return None,
        };
        to.fit_small(quotient.try_into().ok())
    }

    /// As [`Binary::apply`], with the commonest cases written straight into their place.
    #[inline(always)]
    pub fn apply_into<'a>(&self, left: &Datum<'a>, right: &Datum<'a>, place: &mut Datum<'a>, arena: &'a Arena) {
        match (self, left, right) {
            (Binary::Compare(comparison), Datum::Int(left), Datum::Int(right)) => {
                *place = Datum::Bool(comparison.holds(left.cmp(right)))
            }
            (Binary::Compare(Comparison::Equal), Datum::Text(left), Datum::Text(right)) => {
                *place = Datum::Bool(left == right)
            }
            (_, Datum::Int(left), Datum::Int(right)) if let Some(value) = self.apply_small(*left, *right) => {
                *place = Datum::Int(value)
            }
            _ => *place = self.apply(*left, *right, arena),
        }
    }

    pub fn apply<'a>(&self, left: Datum<'a>, right: Datum<'a>, arena: &'a Arena) -> Datum<'a> {
        match (self, left, right) {
            _ if self.is_decided_by(left) => left,
            (Binary::Coalesce, ..) => right,
            _ if self.is_decided_by(right) => right,
            (_, Datum::Error(_), _) => left,
            (_, _, Datum::Error(_)) => right,
            (Binary::Same, ..) => Datum::Bool(left == right),
            (Binary::Greatest | Binary::Least, Datum::Null, other)
            | (Binary::Greatest | Binary::Least, other, Datum::Null) => other,
            (Binary::ListAppend, ..) => {
                let append = |out: &mut Vec<u8>| {
                    out.extend_from_slice(left.items().rest());
                    right.pack(out);
                };
                Datum::Nested(arena.build(append).0)
            }
            (_, Datum::Null, _) | (_, _, Datum::Null) => Datum::Null,
            (Binary::Compare(Comparison::Equal), ..) => Datum::Bool(left == right),
            (Binary::Compare(comparison), ..) => Datum::Bool(comparison.holds(left.cmp(&right))),
            (Binary::And | Binary::Or, ..) => left,
            (Binary::Greatest, ..) => left.max(right),
            (Binary::Least, ..) => left.min(right),
            (Binary::ListContains, ..) => Datum::Bool(left.items().any(|item| item == right)),
            (Binary::FindRow, ..) => children::find(left, right),
            (Binary::RemoveRow, ..) => children::remove(left, right, arena),
            (Binary::PutRow(layout), ..) => layout.put(left, right, arena),
            (Binary::Concat, Datum::Text(left), Datum::Text(right)) => {
                Datum::Text(arena.build(|out| [left, right].iter().for_each(|part| out.extend_from_slice(part))).0)
            }
            (Binary::Float(arithmetic), Datum::Float(left), Datum::Float(right)) => arithmetic.apply(left, right),
            (Binary::Round { mode, .. }, Datum::Float(value), Datum::Int(places)) => {
                Datum::Float(mode.round_float(value, places))
            }
            _ => match left.as_exact().zip(right.as_exact()) {
                Some((left, right)) => self.apply_exact(left, right, arena),
                None => Datum::Error("an operation met values of the wrong type"),
            },
        }
    }

    fn apply_exact<'a>(&self, left: i128, right: i128, arena: &'a Arena) -> Datum<'a> {
        match self {
            Binary::Add(to) => to.fit(left.checked_add(right), arena),
            Binary::Subtract(to) => to.fit(left.checked_sub(right), arena),
            Binary::Multiply(to) => to.fit(multiply(left, right), arena),
            Binary::Divide { shift, mode, to } => to.divide(left, right, *shift, *mode, arena),
            Binary::Remainder(_) if right == 0 => Datum::Error("division by zero"),
            Binary::Remainder(to) => to.fit(divide_with_remainder(left, right).map(|(_, remainder)| remainder), arena),
            Binary::Round { scale, mode, to: Some(to) } => {
                let scale = i64::from(*scale);
                let places = right.clamp(i128::from(scale) - 40, scale.into()) as i64;
                match mode.divide(left, 1, places - scale) {
                    Some(rounded) => to.rescale(rounded, places, arena),
                    None => to.fit(None, arena),
                }
            }
            _ => Datum::Error("an operation met values of the wrong type"),
        }
    }
}
