//! Evaluation for one row: the form that the fold uses, since each event reads what the last one wrote.

use smallvec::SmallVec;

use super::{Expr, Op};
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

    fn evaluate_operation<'a>(&'a self, scope: &Scope<'a>) -> Datum<'a> {
        match (&self.op, &self.args[..]) {
            (Op::Binary(binary), [first, rest @ ..]) => {
                let mut value = first.evaluate(scope);
                for arg in rest {
                    if binary.is_decided_by(value) {
                        break;
                    }
                    value = binary.apply(value, arg.evaluate(scope), scope.arena);
                }
                value
            }
            (Op::Unary(unary), [arg]) => unary.apply(arg.evaluate(scope), scope.arena),
            (Op::Case, [branches @ .., otherwise]) => {
                for branch in branches.chunks_exact(2) {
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
                let values: SmallVec<[Datum; 4]> = self.args.iter().map(|arg| arg.evaluate(scope)).collect();
                call.apply(&values.chunks(1).collect::<SmallVec<[_; 4]>>(), 1, arena)[0]
            }
            _ => Datum::Error("an operation lacks its arguments"),
        }
    }
}
