//! Evaluation for whole columns: one tight loop for each operation, and one call for each library function.

use super::{Expr, Op};
use crate::{Arena, Datum};

/// Columns of equal length. One that no expression reads may be left empty.
#[derive(Clone)]
pub struct Frame<'a> {
    pub columns: Vec<&'a [Datum<'a>]>,
    pub rows: usize,
    pub arena: &'a Arena,
    variables: Vec<&'a [Datum<'a>]>,
}

impl<'a> Frame<'a> {
    pub fn new(columns: Vec<&'a [Datum<'a>]>, rows: usize, arena: &'a Arena) -> Self {
        Frame { columns, rows, arena, variables: Vec::new() }
    }

    pub fn gather(&self, column: &[Datum<'a>], rows: &[u32]) -> &'a [Datum<'a>] {
        self.arena.collect(rows.iter().map(|&row| column[row as usize]))
    }

    /// The given rows, which may repeat, of just the columns that `readers` need.
    pub fn select<'e>(&self, rows: &[u32], readers: impl IntoIterator<Item = &'e Expr>) -> Frame<'a> {
        let mut selected = Frame::new(vec![&[]; self.columns.len()], rows.len(), self.arena);
        selected.variables = self.variables.iter().map(|variable| self.gather(variable, rows)).collect();
        for index in readers.into_iter().flat_map(Expr::columns) {
            if selected.columns[index].is_empty() {
                selected.columns[index] = self.gather(self.columns[index], rows);
            }
        }
        selected
    }

    pub fn evaluate(&self, exprs: &'a [Expr]) -> Vec<&'a [Datum<'a>]> {
        exprs.iter().map(|expr| expr.evaluate_batch(self)).collect()
    }
}

impl Expr {
    pub fn evaluate_batch<'a>(&'a self, frame: &Frame<'a>) -> &'a [Datum<'a>] {
        let arena = frame.arena;
        match &self.op {
            _ if frame.rows == 0 => &[],
            Op::Column(index) => frame.columns[*index],
            Op::Variable(level) => frame.variables[*level],
            Op::Literal(cell) => arena.repeat(cell.get(), frame.rows),
            Op::State(_) => arena.repeat(Datum::Error("there is no state here"), frame.rows),
            Op::Unary(unary) => {
                let results = arena.repeat(Datum::Null, frame.rows);
                results
                    .iter_mut()
                    .zip(self.args[0].evaluate_batch(frame))
                    .for_each(|(place, value)| unary.apply_into(value, place, arena));
                results
            }
            Op::Binary(binary) => self.args[1..].iter().fold(self.args[0].evaluate_batch(frame), |left, arg| {
                let results = arena.repeat(Datum::Null, frame.rows);
                let places = results.iter_mut().zip(left);
                match arg.as_literal() {
                    Some(right) => places.for_each(|(place, left)| binary.apply_into(left, &right, place, arena)),
                    None => places
                        .zip(arg.evaluate_batch(frame))
                        .for_each(|((place, left), right)| binary.apply_into(left, right, place, arena)),
                }
                results
            }),
            Op::Case => self.case(frame),
            Op::Pack => {
                let parts = frame.evaluate(&self.args);
                arena.collect((0..frame.rows).map(|row| match parts[0][row] {
                    Datum::Null => Datum::Null,
                    _ => arena.nested(parts[1..].iter().map(|part| part[row])),
                }))
            }
            Op::Lambda(lambda) => {
                let lists = self.args[0].evaluate_batch(frame);
                let (mut parents, mut counts) = (Vec::with_capacity(2 * lists.len()), Vec::with_capacity(lists.len()));
                for (row, list) in lists.iter().enumerate() {
                    let first = parents.len();
                    list.items().for_each(|_| parents.push(row as u32));
                    counts.push(first..parents.len());
                }
                let mut inner = frame.select(&parents, [&self.args[1]]);
                let items = arena.repeat(Datum::Null, parents.len());
                for (list, places) in lists.iter().zip(&counts) {
                    let mut values = list.items();
                    items[places.clone()].iter_mut().for_each(|place| values.next_into(place));
                }
                inner.variables.insert(0, items);
                let results = self.args[1].evaluate_batch(&inner);
                let lists = lists.iter().zip(counts);
                arena.collect(lists.map(|(list, items)| lambda.finish(*list, results[items].iter().copied(), arena)))
            }
            Op::Call(call) => call.apply(&frame.evaluate(&self.args), frame.rows, arena),
        }
    }

    /// Each branch sees only the rows that reach it.
    fn case<'a>(&'a self, frame: &Frame<'a>) -> &'a [Datum<'a>] {
        let results = frame.arena.repeat(Datum::Null, frame.rows);
        let evaluate = |expr: &'a Expr, rows: &[u32]| match rows.len() == frame.rows {
            true => expr.evaluate_batch(frame),
            false => expr.evaluate_batch(&frame.select(rows, [expr])),
        };
        let mut open: Vec<u32> = (0..frame.rows as u32).collect();
        for branch in self.args.chunks(2) {
            let mut taken = std::mem::take(&mut open);
            if let [condition, _] = branch {
                let mut conditions = evaluate(condition, &taken).iter();
                taken.retain(|&row| {
                    match conditions.next() {
                        Some(Datum::Bool(true)) => return true,
                        Some(error @ Datum::Error(_)) => results[row as usize] = *error,
                        _ => open.push(row),
                    }
                    false
                });
            }
            let values = evaluate(&branch[branch.len() - 1], &taken);
            taken.iter().zip(values).for_each(|(&row, value)| results[row as usize] = *value);
        }
        results
    }
}
