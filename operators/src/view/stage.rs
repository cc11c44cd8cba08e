//! A collection, and the row-by-row steps that still have to be applied to it.
//!
//! The steps run inside the next operator that needs their result, so a row is unpacked once.

use std::cell::RefCell;
use std::rc::Rc;

use arrow::datatypes::DataType;
use differential_dataflow::{AsCollection, VecCollection};
use foldline_model::budget::Holder;
use foldline_model::expr::Frame;
use foldline_model::{Arena, Expr, Row, columns};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::linear::{Action, Batch, Linear};
use crate::keep::Keeper;
use crate::{MESSAGE_ROWS, Rows, Tick, Update};

/// Whose rows these are, and where the ones that fail are listed.
#[derive(Clone)]
pub struct Blame<'scope> {
    pub view: Rc<str>,
    pub errors: Rc<RefCell<Vec<Rows<'scope>>>>,
    pub holder: Holder,
}

#[derive(Clone)]
pub struct Stage<'scope> {
    rows: Rows<'scope>,
    steps: Vec<Linear>,
    /// The types of the columns after the steps.
    pub(crate) types: Vec<DataType>,
    pub(crate) blame: Blame<'scope>,
    /// Set if the rows follow from applied events alone, and the run makes checkpoints.
    pub keeper: Option<Keeper<'scope>>,
}

/// What an operator does with the batches that a stage produces.
pub(super) trait Consumer<D, R>: 'static {
    fn take(&mut self, batch: &Batch, output: &mut Vec<(D, Tick, R)>);

    /// Gives up whatever it has held back. Called before a tick can complete.
    fn flush(&mut self, _output: &mut Vec<(D, Tick, R)>) {}
}

/// Packs each row with a function of its columns and position, which may leave it out.
struct Packer<F>(F);

impl<D, F: FnMut(&Frame, usize) -> Option<D> + 'static> Consumer<D, isize> for Packer<F> {
    fn take(&mut self, batch: &Batch, output: &mut Vec<(D, Tick, isize)>) {
        output.reserve(batch.weights.len());
        let rows = batch.weights.iter().enumerate();
        output.extend(rows.filter_map(|(row, &(tick, copies))| Some((self.0(&batch.frame, row)?, tick, copies))));
    }
}

pub(super) fn all_columns(width: usize) -> Vec<Expr> {
    (0..width).map(Expr::column).collect()
}

impl<'scope> Stage<'scope> {
    pub fn new(rows: Rows<'scope>, types: Vec<DataType>, blame: Blame<'scope>) -> Self {
        Stage { rows, steps: Vec::new(), types, blame, keeper: None }
    }

    fn then(mut self, action: Action, types: Vec<DataType>) -> Self {
        self.steps.push(Linear { action, types: std::mem::replace(&mut self.types, types) });
        self
    }

    pub fn map(self, values: Vec<Expr>, types: Vec<DataType>) -> Self {
        self.then(Action::Map(values), types)
    }

    pub fn filter(self, condition: Expr) -> Self {
        let types = self.types.clone();
        self.then(Action::Filter(condition), types)
    }

    pub fn unnest(self, lists: Vec<Expr>, types: Vec<DataType>) -> Self {
        self.then(Action::Unnest(lists), types)
    }

    /// Drops the rows that hold an error, and names them by the `key` columns.
    pub fn check(self, key: Vec<usize>) -> Self {
        let types = self.types.clone();
        self.then(Action::Require { values: all_columns(types.len()), strict: types.len(), key }, types)
    }

    /// Puts `values` before the columns, or in their place, and drops the rows in which one fails.
    /// No later step can fail on the new columns, so their types are left open.
    pub(super) fn require(self, mut values: Vec<Expr>, keep_columns: bool) -> Self {
        let (strict, mut types) = (values.len(), vec![DataType::Null; values.len()]);
        if keep_columns {
            values.extend(all_columns(self.types.len()));
            types.extend_from_slice(&self.types);
        }
        self.then(Action::Require { values, strict, key: Vec::new() }, types)
    }

    pub fn finish(self) -> Rows<'scope> {
        if self.steps.is_empty() {
            return self.rows;
        }
        let mut buffer = Vec::new();
        self.pack(move |frame, row| Some(Row::pack_with(&mut buffer, frame.columns.iter().map(|column| column[row]))))
    }

    /// The same rows, but from all applied events rather than those since the last restart.
    pub fn kept(self) -> Self {
        let Some(keeper) = self.keeper.clone() else { return self };
        let (types, blame) = (self.types.clone(), self.blame.clone());
        Stage::new(keeper.keep(&blame.view, "rows", self.finish()), types, blame)
    }

    /// Runs the steps now, for a stage that several operators read.
    pub(super) fn shared(self) -> Self {
        let (types, blame) = (self.types.clone(), self.blame.clone());
        Stage::new(self.finish(), types, blame)
    }

    /// Each row as its first `key_width` columns and the rest.
    pub(crate) fn keyed(self, key_width: usize) -> VecCollection<'scope, Tick, (Row, Row), isize> {
        let mut buffer = Vec::new();
        self.pack(move |frame, row| {
            let (key, rest) = frame.columns.split_at(key_width);
            let [key, rest] =
                [key, rest].map(|columns| Row::pack_with(&mut buffer, columns.iter().map(|column| column[row])));
            Some((key, rest))
        })
    }

    pub(super) fn pack<D: Clone + 'static>(
        self,
        pack: impl FnMut(&Frame, usize) -> Option<D> + 'static,
    ) -> VecCollection<'scope, Tick, D, isize> {
        self.consume(Box::new(Packer(pack)))
    }

    pub(super) fn consume<D: Clone + 'static, R: Clone + 'static>(
        self,
        mut consumer: Box<dyn Consumer<D, R>>,
    ) -> VecCollection<'scope, Tick, D, R> {
        let Stage { rows, steps, types, blame: Blame { view, errors, .. }, keeper } = self;
        let width = steps.first().map_or(&types, |step| &step.types).len();
        let mut builder = OperatorBuilder::new("Stage".into(), rows.scope());
        let mut input = builder.new_input(rows.inner, Pipeline);
        let (mut output, results) = builder.new_output::<Vec<(D, Tick, R)>>();
        let (mut error_output, failures) = builder.new_output::<Vec<Update>>();
        let (failures, reader) = (failures.as_collection(), view.clone());
        errors.borrow_mut().push(match keeper {
            Some(keeper) => keeper.keep(&reader, "errors", failures),
            None => failures,
        });

        builder.build(move |_| {
            // For the earliest tick of which the consumer may hold something.
            let mut held: Option<Capability<Tick>> = None;
            let mut arena = Arena::default();
            move |frontiers| {
                let (mut output, mut error_output) = (output.activate(), error_output.activate());
                input.for_each(|capability, updates: &mut Vec<Update>| {
                    let (mut results, mut failures) = (Vec::new(), Vec::new());
                    for updates in updates.chunks(MESSAGE_ROWS) {
                        arena.reset();
                        let columns = columns::transpose(updates.iter().map(|update| &*update.0), width, &arena);
                        let weights = updates.iter().map(|update| (update.1, update.2)).collect();
                        let mut batch = Batch { frame: Frame::new(columns, updates.len(), &arena), weights };
                        steps.iter().for_each(|step| step.apply(&mut batch, &view, &mut failures));
                        consumer.take(&batch, &mut results);
                    }
                    updates.clear();
                    output.give(&capability, &mut results);
                    error_output.give(&capability, &mut failures);
                    held = held
                        .take()
                        .into_iter()
                        .chain(capability.retain_least(0))
                        .min_by_key(|capability| *capability.time());
                });
                if let Some(capability) = held.take_if(|capability| !frontiers[0].less_equal(capability.time())) {
                    let mut results = Vec::new();
                    consumer.flush(&mut results);
                    output.give(&capability, &mut results);
                }
            }
        });
        results.as_collection()
    }
}
