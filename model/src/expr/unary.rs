//! Operations on one value.

use crate::convert::Convert;
use crate::exact::Exact;
use crate::json::Members;
use crate::{Arena, Cell, Datum};

#[derive(Clone, Debug, PartialEq)]
pub enum Unary {
    Convert(Convert),
    /// As `Convert`, with NULL for a value that does not convert.
    TryConvert(Convert),
    Not,
    IsNull,
    /// The result's type, or `None` for a double.
    Negate(Option<Exact>),
    Abs(Option<Exact>),
    ListSum(Option<Exact>),
    ListLength,
    Sign,
    /// An interval in nanoseconds, with a month as 30 days, which is how intervals compare.
    IntervalLength,
    /// Membership among sorted constants, none of them NULL.
    In(Vec<Cell>),
    Field(usize),
    /// The one member of a JSON object, as text.
    JsonMember(Members),
    FromDynamoDb,
}

impl Unary {
    /// The result of the commonest operations, unless it leaves 64 bits or fails.
    #[inline(always)]
    pub fn apply_small(&self, value: i64) -> Option<i64> {
        match self {
            Unary::Convert(Convert::Rescale { scale, to }) => to.rescale_small(value, (*scale).into()),
            Unary::Negate(Some(to)) => to.fit_small(value.checked_neg()),
            Unary::Abs(Some(to)) => to.fit_small(value.checked_abs()),
            _ => None,
        }
    }

    /// As [`Unary::apply`], with the commonest cases written straight into their place.
    #[inline(always)]
    pub fn apply_into<'a>(&self, datum: &Datum<'a>, place: &mut Datum<'a>, arena: &'a Arena) {
        match (self, datum) {
            (Unary::Convert(Convert::CheckUtf8), Datum::Text(bytes)) if bytes.is_ascii() => *place = Datum::Text(bytes),
            (Unary::Convert(convert), Datum::Text(text)) if let Some(value) = convert.parse_usual(text) => {
                *place = Datum::Int(value)
            }
            (Unary::Field(index), Datum::Nested(_)) => {
                let mut fields = datum.items();
                (0..=*index).for_each(|_| fields.next_into(place));
            }
            (_, Datum::Int(value)) if let Some(value) = self.apply_small(*value) => *place = Datum::Int(value),
            _ => *place = self.apply(*datum, arena),
        }
    }

    #[inline]
    pub fn apply<'a>(&self, datum: Datum<'a>, arena: &'a Arena) -> Datum<'a> {
        match (self, datum) {
            (Unary::Convert(convert), _) => convert.apply(datum, arena),
            (_, Datum::Error(_)) => datum,
            (Unary::IsNull, _) => Datum::Bool(datum.is_null()),
            (_, Datum::Null) => datum,
            (Unary::Field(index), _) => datum.items().nth(*index).unwrap_or(Datum::Null),
            (Unary::Not, _) => Datum::Bool(!datum.is_true()),
            _ => self.apply_slowly(datum, arena),
        }
    }

    fn apply_slowly<'a>(&self, datum: Datum<'a>, arena: &'a Arena) -> Datum<'a> {
        match (self, datum) {
            (Unary::TryConvert(convert), _) => {
                Some(convert.apply(datum, arena)).filter(|value| !value.is_error()).unwrap_or(Datum::Null)
            }
            (Unary::Negate(Some(to)), _) => to.fit(datum.as_exact().and_then(i128::checked_neg), arena),
            (Unary::Abs(Some(to)), _) => to.fit(datum.as_exact().and_then(i128::checked_abs), arena),
            (Unary::Negate(None), Datum::Float(value)) => Datum::Float(-value),
            (Unary::Abs(None), Datum::Float(value)) => Datum::Float(value.abs()),
            (Unary::ListSum(Some(to)), _) => to.sum(datum.items(), arena),
            (Unary::ListSum(None), _) => {
                let numbers =
                    datum.items().filter_map(|item| if let Datum::Float(value) = item { Some(value) } else { None });
                numbers.reduce(|sum, value| sum + value).map_or(Datum::Null, Datum::Float)
            }
            (Unary::Sign, Datum::Float(value)) => Datum::Int(i64::from(value > 0.0) - i64::from(value < 0.0)),
            (Unary::Sign, _) => Datum::exact(datum.as_exact().unwrap_or_default().signum()),
            (Unary::IntervalLength, _) => {
                let bits = datum.as_exact().unwrap_or_default();
                Datum::exact(
                    (i128::from(bits as i32) * 30 + i128::from((bits >> 32) as i32)) * 86_400_000_000_000
                        + (bits >> 64),
                )
            }
            (Unary::ListLength, _) => Datum::Int(datum.items().count() as i64),
            (Unary::In(values), _) if values.len() <= 8 => Datum::Bool(values.iter().any(|value| value.get() == datum)),
            (Unary::In(values), _) => Datum::Bool(values.binary_search_by(|value| value.get().cmp(&datum)).is_ok()),
            (Unary::JsonMember(member), Datum::Text(text)) if !text.is_empty() => {
                let mut value = [Datum::Null];
                member.read(text, &mut value, arena).map_or_else(|malformed| arena.error(malformed), |()| value[0])
            }
            (Unary::FromDynamoDb, Datum::Text(text)) => match crate::dynamodb::plain(text) {
                Some(plain) => arena.text(plain),
                None => arena.error(format_args!("{} is not an item in DynamoDB's JSON", crate::render::excerpt(text))),
            },
            _ => Datum::Null,
        }
    }
}
