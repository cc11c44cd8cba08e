//! The fold: one aggregate's state and its next event give its next state, or nothing changes.

use arrow::datatypes::{DataType, FieldRef};

use crate::expr::Scope;
use crate::native::{Call, Code, Registered};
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
    pub native: Option<Box<Native>>,
}

/// A fold in Rust, for one type of event.
#[derive(Clone, Debug)]
pub struct Native {
    pub registered: Registered,
    pub event_type: String,
    /// A struct of the aggregate's id, the version, the time, and the payload.
    pub input: Expr,
    /// Those of the payload, and of the state's columns that are no child rows.
    pub types: [DataType; 2],
}

impl Native {
    /// Adds the columns that it changes to `changed`.
    #[inline(never)]
    fn apply(&self, state: &State, scope: &Scope, changed: &mut Vec<(usize, Cell)>) -> Result<(), String> {
        let (Code::Fold(apply), [payload, own @ DataType::Struct(fields)]) = (self.registered.code, &self.types) else {
            return Ok(());
        };
        let (input, arena) = (self.input.evaluate(scope), scope.arena);
        let failure = |why: &str| format!("{}: {why}", self.registered.name);
        input.as_error().map_or(Ok(()), |why| Err(failure(why)))?;
        let ([id, version, time, values], cells) = (
            std::array::from_fn(|index| input.items().nth(index).unwrap_or(Datum::Null)),
            &scope.state[..fields.len()],
        );
        let before = (arena.nested(cells.iter().map(Cell::get)), own);
        let call = Call { envelope: [id, version, time], state: before, input: (values, payload), arena };
        let after = apply(&call, &self.event_type).map_err(|why| failure(&why))?;
        for (column, (value, cell)) in after.items().zip(cells).enumerate() {
            match value {
                Datum::Null if state.initial[column] != Cell::Null => {
                    return Err(failure(&format!("`{}` has a default, and may not be NULL", fields[column].name())));
                }
                // Structs and lists are equal if their bytes are, which is quicker to see.
                Datum::Nested(bytes) if matches!(cell.get(), Datum::Nested(old) if old == bytes) => {}
                _ => changed.push((column, Cell::new(value))),
            }
        }
        Ok(())
    }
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
        if let Some(native) = &rule.native {
            native.apply(state, &scope, &mut self.others)?;
            self.others.retain(|(column, _)| rule.sets.iter().all(|set| set.0 != *column));
        }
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
        if self.numbers.len() == rule.sets.len() && rule.native.is_none() {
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
