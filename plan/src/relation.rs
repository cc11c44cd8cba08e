//! A view's SQL as a tree of steps over numbered columns.
//!
//! A failed computation travels as a value. Its row is dropped, and reported, by the first step
//! that has to look at it.

use arrow::datatypes::DataType;
use foldline_model::Expr;

use crate::table::View;

#[derive(Clone, Debug)]
pub struct Relation {
    pub step: Step,
    pub inputs: Vec<Relation>,
    /// The types of the columns that the step produces.
    pub types: Vec<DataType>,
}

/// A table that SQL can name, by its position in the plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    State(usize),
    Events(usize),
    /// Of an aggregate, and a position among its children.
    Child(usize, usize),
    Reference(usize),
    View(usize),
}

impl Input {
    /// Whether it is a table of aggregates or of their children.
    pub fn is_state(self) -> bool {
        matches!(self, Input::State(_) | Input::Child(..))
    }

    /// Whether it is served and written unless the file says otherwise.
    pub fn is_usual(self) -> bool {
        self.is_state() || matches!(self, Input::View(_))
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Some columns of a table. `key` lists the table's columns that tell its rows apart, if it has such.
    Scan {
        input: Input,
        columns: Vec<usize>,
        key: Vec<usize>,
        skipped_events: Vec<usize>,
    },
    /// What a scan of an aggregate's table becomes in a finished plan.
    Tap(usize),
    Map(Vec<Expr>),
    Filter(Expr),
    /// Drops rows that hold an error, and names each by the `key` columns.
    Check {
        key: Vec<usize>,
    },
    /// Adds a column for each list, and gives a row for each position in the longest.
    Unnest {
        lists: Vec<Expr>,
    },
    /// The left input's columns, then the right's.
    Join(Join),
    /// The key's columns, then one for each aggregation. With no key it always has one row.
    Reduce {
        key: Vec<Expr>,
        aggregations: Vec<Aggregation>,
    },
    /// The first rows of each partition, with their rank as a further column.
    TopK {
        partition: Vec<Expr>,
        order: Vec<SortKey>,
        limit: Option<usize>,
    },
    Union,
}

#[derive(Clone, Debug)]
pub struct Join {
    /// For the left and the right input.
    pub keys: [Vec<Expr>; 2],
    /// Whether each input's rows are kept when nothing matches them.
    pub outer: [bool; 2],
    /// What a pair must also satisfy. Only an outer join has one.
    pub condition: Option<Expr>,
}

#[derive(Clone, Debug)]
pub struct Aggregation {
    pub function: Reducer,
    /// NULL for a row that does not count.
    pub argument: Expr,
    pub argument_type: DataType,
    pub distinct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    Count,
    Sum,
    Avg,
    Min,
    Max,
}

#[derive(Clone, Debug)]
pub struct SortKey {
    pub value: Expr,
    pub descending: bool,
    pub nulls_first: bool,
}

impl Relation {
    pub fn width(&self) -> usize {
        self.types.len()
    }

    /// Adds the tables that it reads, directly or through views. It must not have its taps yet.
    pub(crate) fn add_reads(&self, views: &[View], reads: &mut Vec<Input>) {
        self.inputs.iter().for_each(|input| input.add_reads(views, reads));
        if let Step::Scan { input, .. } = self.step
            && !reads.contains(&input)
        {
            reads.push(input);
            if let Input::View(view) = input {
                views[view].relation.add_reads(views, reads);
            }
        }
    }

    pub(crate) fn then(self, step: Step, types: Vec<DataType>) -> Relation {
        Relation { step, inputs: vec![self], types }
    }

    pub(crate) fn map(mut self, exprs: Vec<Expr>, types: Vec<DataType>) -> Relation {
        if exprs.len() == self.width()
            && exprs.iter().enumerate().all(|(index, expr)| expr.as_column() == Some(index))
            && types == self.types
        {
            return self;
        }
        match &self.step {
            Step::Map(inner) if exprs.iter().all(|expr| expr.as_column().is_some()) => {
                let exprs = exprs.iter().map(|expr| expr.substitute(&|column| inner[column].clone())).collect();
                self.inputs.swap_remove(0).map(exprs, types)
            }
            _ => self.then(Step::Map(exprs), types),
        }
    }

    pub(crate) fn filter(self, conditions: Vec<Expr>) -> Relation {
        let types = self.types.clone();
        match conditions.is_empty() {
            true => self,
            false => self.then(Step::Filter(Expr::chain(foldline_model::expr::Binary::And, conditions)), types),
        }
    }

    /// Columns that tell the rows apart, where that follows from the steps.
    pub(crate) fn key(&self) -> Option<Vec<usize>> {
        match &self.step {
            Step::Scan { columns, key, .. } if !key.is_empty() => {
                key.iter().map(|part| columns.iter().position(|column| column == part)).collect()
            }
            Step::Reduce { key, .. } => Some((0..key.len()).collect()),
            Step::Filter(_) | Step::Check { .. } | Step::TopK { .. } => self.inputs[0].key(),
            Step::Map(exprs) => {
                let key = self.inputs[0].key()?;
                key.into_iter().map(|part| exprs.iter().position(|expr| expr.as_column() == Some(part))).collect()
            }
            _ => None,
        }
    }
}
