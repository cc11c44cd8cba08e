//! Sends on just the child rows that a tick has changed, however many their aggregate has.

use foldline_model::expr::Scope;
use foldline_model::row::Unpack;
use foldline_model::{Cell, Expr, Row, children};
use foldline_plan::Plan;
use foldline_plan::tap::Tap;

use super::Context;

/// Its position in the plan, and its columns.
type Reader = (usize, Vec<Expr>);

pub(super) struct Children {
    /// The state columns that are read, each with its taps.
    lists: Vec<(usize, Vec<Reader>)>,
    /// For each aggregate that the tick has touched, in that order: those lists as they were.
    before: Vec<Cell>,
}

impl Children {
    pub fn new(plan: &Plan, index: usize) -> Children {
        let taps_of = |wanted: usize| {
            let own = plan.taps.iter().enumerate().filter_map(|(tap, kind)| match kind {
                Tap::Children { aggregate, list, columns } if (*aggregate, *list) == (index, wanted) => {
                    Some((tap, columns.clone()))
                }
                _ => None,
            });
            Some((wanted, own.collect::<Vec<_>>())).filter(|own| !own.1.is_empty())
        };
        Children {
            lists: plan.aggregates[index].children.iter().filter_map(|child| taps_of(child.column)).collect(),
            before: Vec::new(),
        }
    }

    /// How many cells it keeps for each aggregate, or 1.
    pub fn width(&self) -> usize {
        self.lists.len().max(1)
    }

    #[inline(always)]
    pub fn note_before(&mut self, state: &[Cell]) {
        if !self.lists.is_empty() {
            self.before.extend(self.lists.iter().map(|own| state[own.0].clone()));
        }
    }

    /// Those of the last aggregates that were touched.
    pub fn take_before(&mut self, aggregates: usize) -> Vec<Cell> {
        self.before.split_off(self.before.len().saturating_sub(aggregates.saturating_mul(self.lists.len())))
    }

    #[inline]
    pub fn publish(&self, key: &Row, before: &[Cell], state: &[Cell], context: &mut Context) {
        let mut row = Vec::new();
        for ((list, taps), before) in self.lists.iter().zip(before) {
            children::difference(before.get(), state[*list].get(), |packed, copies| {
                row.clear();
                row.extend(key.iter().chain(Unpack::new(packed)));
                let scope = Scope { columns: &row, state: &[], variables: &[], arena: context.arena };
                taps.iter().for_each(|(tap, columns)| context.changes.tap(*tap, columns, &scope, copies));
            });
        }
    }
}
