//! The fold: one aggregate's state and its next event give its next state, or nothing changes.

use arrow::datatypes::FieldRef;

use crate::expr::Scope;
use crate::{Arena, Cell, Datum, Expr, Op};

/// The columns of an aggregate's state.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub fields: Vec<FieldRef>,
    /// The state before any event. A column that does not start as NULL may never become NULL.
    pub initial: Vec<Cell>,
}

/// What one type of event does. Its expressions read the state and the event's inputs.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// The condition, and its text for the reject.
    pub require: Option<(Expr, String)>,
    pub delete: Option<Expr>,
    pub sets: Vec<(usize, Expr)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Kept,
    Deleted,
}

/// Applies rules. It holds new values back until all are known to be sound.
#[derive(Default)]
pub struct Folder {
    numbers: Vec<(usize, i64)>,
    others: Vec<(usize, Cell)>,
}

impl Folder {
    /// Folds one event into `cells`. On an error, which makes the event poison, they are untouched.
    #[inline]
    pub fn apply(
        &mut self,
        state: &State,
        rule: &Rule,
        inputs: &[Datum],
        cells: &mut [Cell],
        arena: &Arena,
    ) -> Result<Outcome, String> {
        let scope = Scope { columns: inputs, state: cells, variables: &[], arena };
        if let Some((condition, text)) = &rule.require
            && condition.holds_plainly(&scope) != Some(true)
        {
            match condition.evaluate(&scope) {
                Datum::Bool(true) => {}
                Datum::Error(message) => return Err(format!("require: {message}")),
                _ => return Err(format!("require does not hold: {text}")),
            }
        }
        match rule.delete.as_ref().map(|condition| condition.evaluate(&scope)) {
            Some(Datum::Error(message)) => return Err(format!("delete: {message}")),
            Some(Datum::Bool(true)) => {
                cells.clone_from_slice(&state.initial);
                return Ok(Outcome::Deleted);
            }
            _ => {}
        }
        self.numbers.clear();
        self.others.clear();
        for (column, value) in &rule.sets {
            if let Some(number) = value.evaluate_small(&scope) {
                self.numbers.push((*column, number));
                continue;
            }
            let failure = |message| Err(format!("set.{}: {message}", state.fields[*column].name()));
            match value.evaluate(&scope) {
                Datum::Error(message) => return failure(message),
                Datum::Null if !matches!(state.initial[*column], Cell::Null) => {
                    return failure("the result is NULL, and a column with a default may not be");
                }
                _ if matches!(value.op, Op::Literal(_)) => {}
                value => self.others.push((*column, Cell::new(value))),
            }
        }
        self.numbers.iter().for_each(|&(column, number)| cells[column] = Cell::Int(number));
        if self.numbers.len() == rule.sets.len() {
            return Ok(Outcome::Kept);
        }
        self.others.iter_mut().for_each(|(column, value)| std::mem::swap(&mut cells[*column], value));
        for (column, value) in &rule.sets {
            if let Op::Literal(constant) = &value.op {
                cells[*column].clone_from(constant);
            }
        }
        Ok(Outcome::Kept)
    }
}
