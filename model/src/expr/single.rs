//! Evaluation for one row: the form that the fold uses, since each event reads what the last one wrote.

use smallvec::SmallVec;

use super::{Binary, Expr, Op};
use crate::{Arena, Cell, Datum};

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub columns: &'a [Datum<'a>],
    pub state: &'a [Cell],
    pub variables: &'a [Datum<'a>],
    pub arena: &'a Arena,
}

impl Expr {
    #[inline(always)]
    pub fn evaluate<'a>(&'a self, scope: &Scope<'a>) -> Datum<'a> {
        match &self.op {
            Op::Column(index) => scope.columns[*index],
            Op::State(index) => scope.state[*index].get(),
            Op::Literal(cell) => cell.get(),
            _ => self.evaluate_operation(scope),
        }
    }

    /// The value if it and all its parts are numbers of 64 bits and simple arithmetic, as most of a fold is.
    /// `None` says nothing about the value.
    #[inline(always)]
    pub fn evaluate_small(&self, scope: &Scope) -> Option<i64> {
        let cell = match &self.op {
            Op::Column(index) => return if let Datum::Int(value) = scope.columns[*index] { Some(value) } else { None },
            Op::State(index) => &scope.state[*index],
            Op::Literal(cell) => cell,
            _ => return self.evaluate_small_operation(scope),
        };
        if let Cell::Int(value) = cell { Some(*value) } else { None }
    }

    fn evaluate_small_operation(&self, scope: &Scope) -> Option<i64> {
        match (&self.op, &self.args[..]) {
            (Op::Binary(binary), [left, right]) => {
                binary.apply_small(left.evaluate_small(scope)?, right.evaluate_small(scope)?)
            }
            (Op::Unary(unary), [arg]) => unary.apply_small(arg.evaluate_small(scope)?),
            (Op::Case, [branches @ .., otherwise]) => {
                for branch in branches.as_chunks::<2>().0 {
                    if branch[0].holds_plainly(scope)? {
                        return branch[1].evaluate_small(scope);
                    }
                }
                otherwise.evaluate_small(scope)
            }
            _ => None,
        }
    }

    /// As [`Expr::evaluate_small`], for comparisons of such numbers joined by AND and OR.
    pub fn holds_plainly(&self, scope: &Scope) -> Option<bool> {
        if let Op::Column(index) = self.op
            && let Datum::Bool(value) = scope.columns[index]
        {
            return Some(value);
        }
        match (self.as_binary()?, &self.args[..]) {
            (Binary::Compare(comparison), [left, right]) => {
                Some(comparison.holds(left.evaluate_small(scope)?.cmp(&right.evaluate_small(scope)?)))
            }
            (Binary::And, [left, right]) => Some(left.holds_plainly(scope)? && right.holds_plainly(scope)?),
            (Binary::Or, [left, right]) => Some(left.holds_plainly(scope)? || right.holds_plainly(scope)?),
            _ => None,
        }
    }

    fn evaluate_operation<'a>(&'a self, scope: &Scope<'a>) -> Datum<'a> {
        match (&self.op, &self.args[..]) {
            (Op::Binary(binary), [first, rest @ ..]) => {
                let mut value = first.evaluate(scope);
                for arg in rest {
                    if binary.is_decided_by(value) {
                        break;
                    }
                    let left = value;
                    binary.apply_into(&left, &arg.evaluate(scope), &mut value, scope.arena);
                }
                value
            }
            (Op::Unary(unary), [arg]) => unary.apply(arg.evaluate(scope), scope.arena),
            (Op::Case, [branches @ .., otherwise]) => {
                for branch in branches.as_chunks::<2>().0 {
                    match branch[0].evaluate(scope) {
                        Datum::Bool(true) => return branch[1].evaluate(scope),
                        error @ Datum::Error(_) => return error,
                        _ => {}
                    }
                }
                otherwise.evaluate(scope)
            }
            _ => self.evaluate_slowly(scope),
        }
    }

    #[inline(never)]
    fn evaluate_slowly<'a>(&'a self, scope: &Scope<'a>) -> Datum<'a> {
        let arena = scope.arena;
        match &self.op {
            Op::Variable(level) => scope.variables[*level],
            Op::Pack if self.args[0].evaluate(scope).is_null() => Datum::Null,
            Op::Pack => arena.nested(self.args[1..].iter().map(|arg| arg.evaluate(scope))),
            Op::Lambda(lambda) => {
                let list = self.args[0].evaluate(scope);
                let results = list.items().map(|item| {
                    let variables = arena.repeat(item, scope.variables.len() + 1);
                    variables[1..].copy_from_slice(scope.variables);
                    self.args[1].evaluate(&Scope { variables, ..*scope })
                });
                lambda.finish(list, results, arena)
            }
            Op::Call(call) => {
                let values: SmallVec<Datum, 4> = self.args.iter().map(|arg| arg.evaluate(scope)).collect();
                call.apply(&values.chunks(1).collect::<SmallVec<_, 4>>(), 1, arena)[0]
            }
            _ => Datum::Error("an operation lacks its arguments"),
        }
    }
}
