//! Compiled expressions: typed, with every conversion explicit.
//!
//! There are two ways to evaluate one: [`Expr::evaluate`] for a single event against a state, and
//! [`Expr::evaluate_batch`] for whole columns. Both call the same kernels, so an operation's
//! meaning is written once.
//!
//! ```
//! use foldline_model::{Datum, Expr, expr::Binary};
//! let first = Expr::binary(Binary::Coalesce, Expr::literal(Datum::Null), Expr::literal(Datum::Int(3)));
//! assert_eq!(first.as_literal(), Some(Datum::Int(3)));
//! ```

mod batch;
mod binary;
mod call;
mod single;
mod unary;

pub use self::batch::Frame;
pub use self::binary::{Arithmetic, Binary, Comparison};
pub use self::call::{Call, Function};
pub use self::single::Scope;
pub use self::unary::Unary;
use crate::convert::Convert;
use crate::exact::Exact;
use crate::notation::Notation;
use crate::{Arena, Cell, Datum};

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub op: Op,
    pub args: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Column(usize),
    /// A column of the state. Only [`Expr::evaluate`] has one.
    State(usize),
    /// A lambda's parameter, counted from the innermost lambda.
    Variable(usize),
    Literal(Cell),
    Unary(Box<Unary>),
    /// Applied from the left over two arguments or more.
    Binary(Box<Binary>),
    /// Pairs of condition and value, then the value for when none holds.
    Case,
    /// A list or struct of all arguments but the first. It is NULL if the first is, and then so are the others.
    Pack,
    /// The first argument is a list; the second is evaluated for each of its items.
    Lambda(Box<Lambda>),
    Call(Call),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lambda {
    Transform,
    Filter,
    AnyMatch,
    First,
    /// The sum of what `Transform` would give, without that list.
    Sum(Exact),
}

impl Lambda {
    /// The result for one list, given what the lambda made of each item.
    #[inline]
    fn finish<'a>(&self, list: Datum<'a>, mut results: impl Iterator<Item = Datum<'a>>, arena: &'a Arena) -> Datum<'a> {
        let chosen = |(item, result): (Datum<'a>, Datum<'a>)| match result {
            Datum::Bool(true) => Some(item),
            Datum::Error(_) => Some(result),
            _ => None,
        };
        match self {
            _ if !matches!(list, Datum::Nested(_)) => list,
            Lambda::Sum(to) => to.sum(results, arena),
            Lambda::Transform => arena.nested(results),
            Lambda::Filter => arena.nested(list.items().zip(results).filter_map(chosen)),
            Lambda::First => list.items().zip(&mut results).find_map(chosen).unwrap_or(Datum::Null),
            Lambda::AnyMatch => results.fold(Datum::Bool(false), |any, result| Binary::Or.apply(any, result, arena)),
        }
    }
}

impl Expr {
    /// An operation, computed at once if its arguments are constants.
    pub fn new(op: Op, mut args: Vec<Expr>) -> Expr {
        match &op {
            Op::Unary(unary) => match **unary {
                Unary::Convert(Convert::Same) => return args.swap_remove(0),
                Unary::ListSum(Some(ref to)) if args[0].op == Op::Lambda(Lambda::Transform.into()) => {
                    return Expr { op: Op::Lambda(Lambda::Sum(to.clone()).into()), args: args.swap_remove(0).args };
                }
                Unary::Field(index) if args[0].op == Op::Pack => return args[0].args.swap_remove(index + 1),
                _ => {}
            },
            Op::Binary(binary) => {
                let decides = |arg: &Expr| {
                    matches!(**binary, Binary::And | Binary::Or)
                        && arg.as_literal().is_some_and(|value| binary.is_decided_by(value))
                };
                if let Some(index) = args.iter().position(decides) {
                    return args.swap_remove(index);
                }
            }
            _ => {}
        }
        let expr = Expr { op, args };
        let reads_input =
            matches!(expr.op, Op::Column(_) | Op::State(_) | Op::Variable(_) | Op::Literal(_) | Op::Lambda(_));
        if reads_input || expr.args.iter().any(|arg| arg.as_literal().is_none()) {
            return expr;
        }
        Expr::literal(expr.evaluate(&Scope { columns: &[], state: &[], variables: &[], arena: &Arena::default() }))
    }

    /// The same, with numbers and times read from text as a source writes them.
    pub fn following(mut self, notation: Notation) -> Expr {
        let is_member = |arg: &Expr| matches!(&arg.op, Op::Unary(unary) if matches!(**unary, Unary::JsonMember(_)));
        if let Op::Unary(unary) = &mut self.op
            && let Unary::Convert(convert) | Unary::TryConvert(convert) = &mut **unary
        {
            convert.follow(if self.args.iter().any(is_member) { notation.in_json() } else { notation });
        }
        Expr { op: self.op, args: self.args.into_iter().map(|arg| arg.following(notation)).collect() }
    }

    pub fn leaf(op: Op) -> Expr {
        Expr { op, args: Vec::new() }
    }

    pub fn column(index: usize) -> Expr {
        Expr::leaf(Op::Column(index))
    }

    pub fn literal(datum: Datum) -> Expr {
        Expr::leaf(Op::Literal(Cell::new(datum)))
    }

    pub fn unary(self, op: Unary) -> Expr {
        Expr::new(Op::Unary(Box::new(op)), vec![self])
    }

    pub fn binary(op: Binary, left: Expr, right: Expr) -> Expr {
        Expr::chain(op, vec![left, right])
    }

    /// `op` over one argument or more.
    pub fn chain(op: Binary, mut args: Vec<Expr>) -> Expr {
        if args.len() == 1 { args.swap_remove(0) } else { Expr::new(Op::Binary(Box::new(op)), args) }
    }

    /// A list or struct that is never NULL.
    pub fn pack(items: impl IntoIterator<Item = Expr>) -> Expr {
        Expr::new(Op::Pack, std::iter::once(Expr::literal(Datum::Bool(true))).chain(items).collect())
    }

    pub fn convert(self, convert: Convert) -> Expr {
        self.unary(Unary::Convert(convert))
    }

    pub fn as_literal(&self) -> Option<Datum<'_>> {
        if let Op::Literal(cell) = &self.op { Some(cell.get()) } else { None }
    }

    pub fn as_column(&self) -> Option<usize> {
        if let Op::Column(index) = self.op { Some(index) } else { None }
    }

    pub fn as_binary(&self) -> Option<&Binary> {
        if let Op::Binary(binary) = &self.op { Some(binary) } else { None }
    }

    pub fn visit(&self, visitor: &mut impl FnMut(&Op)) {
        visitor(&self.op);
        self.args.iter().for_each(|arg| arg.visit(visitor));
    }

    pub fn any(&self, test: &impl Fn(&Op) -> bool) -> bool {
        test(&self.op) || self.args.iter().any(|arg| arg.any(test))
    }

    /// The columns that it reads, with repeats.
    pub fn columns(&self) -> Vec<usize> {
        let mut columns = Vec::new();
        self.visit(&mut |op| columns.extend(if let Op::Column(index) = op { Some(*index) } else { None }));
        columns
    }

    /// Puts `replacement(index)` in the place of each column, and simplifies the result.
    pub fn substitute(&self, replacement: &impl Fn(usize) -> Expr) -> Expr {
        match self.op {
            Op::Column(index) => replacement(index),
            _ => Expr::new(self.op.clone(), self.args.iter().map(|arg| arg.substitute(replacement)).collect()),
        }
    }

    /// The conditions that an AND joins.
    pub fn conjuncts(self) -> Vec<Expr> {
        match self.as_binary() {
            Some(Binary::And) => self.args.into_iter().flat_map(Expr::conjuncts).collect(),
            _ => vec![self],
        }
    }
}
