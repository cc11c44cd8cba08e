//! Connects relations to the fold, and splits each rule into what needs the state and what does not.

use foldline_model::{Expr, Op};

use crate::aggregate::Aggregate;
use crate::relation::{Input, Relation, Step};
use crate::source::envelope;

/// How many of the envelope's first columns the fold has without being sent them again.
pub const KNOWN_TO_FOLD: usize = envelope::EVENT_ID + 1;

/// A stream that leaves the fold with just the columns that its reader needs.
#[derive(Debug, PartialEq)]
pub enum Tap {
    /// Changes of a state table. The columns are over `aggregate_id`, `version` and the state.
    State { aggregate: usize, columns: Vec<Expr> },
    /// Changes of the child rows in one state column. The columns are over `aggregate_id` and a row.
    Children { aggregate: usize, list: usize, columns: Vec<Expr> },
    /// Applied events, with the names of the columns. Each event type holds its own expressions for them.
    Events(Vec<String>),
}

pub(crate) fn attach<'a>(relations: impl Iterator<Item = &'a mut Relation>, aggregates: &mut [Aggregate]) -> Vec<Tap> {
    let mut taps = Vec::new();
    relations.for_each(|relation| attach_scans(relation, aggregates, &mut taps));
    for aggregate in aggregates {
        for event in &mut aggregate.events {
            let rule = &mut event.rule;
            let exprs = (rule.require.iter_mut().map(|require| &mut require.0))
                .chain(&mut rule.delete)
                .chain(rule.native.iter_mut().map(|own| &mut own.input))
                .chain(rule.sets.iter_mut().map(|set| &mut set.1))
                .chain(event.taps.iter_mut().flat_map(|tap| &mut tap.1));
            exprs.for_each(|expr| hoist(expr, aggregate.by_arrival, &mut event.carried));
            if event.name.is_none() {
                event.carried.push(Expr::column(envelope::EVENT_TYPE));
            }
        }
    }
    taps
}

fn attach_scans(relation: &mut Relation, aggregates: &mut [Aggregate], taps: &mut Vec<Tap>) {
    relation.inputs.iter_mut().for_each(|input| attach_scans(input, aggregates, taps));
    let Step::Scan { input, columns, skipped_events, .. } = &relation.step else { return };
    let tap = match *input {
        Input::State(aggregate) => {
            let column = |&index: &usize| {
                index
                    .checked_sub(envelope::VERSION + 1)
                    .map_or(Expr::column(index), |index| Expr::leaf(Op::State(index)))
            };
            Tap::State { aggregate, columns: columns.iter().map(column).collect() }
        }
        Input::Child(aggregate, child) => {
            let list = aggregates[aggregate].children[child].column;
            Tap::Children { aggregate, list, columns: columns.iter().copied().map(Expr::column).collect() }
        }
        Input::Events(aggregate) => {
            let aggregate = &mut aggregates[aggregate];
            for event in (0..aggregate.events.len()).filter(|event| !skipped_events.contains(event)) {
                let exprs =
                    columns.iter().map(|&column| aggregate.events_column(&aggregate.events[event], column)).collect();
                aggregate.events[event].taps.push((taps.len(), exprs));
            }
            let payload = aggregate.payload.iter().map(|part| format!("payload.{}", part.field.name()));
            let state = aggregate.state.fields.iter().map(|field| format!("state.{}", field.name()));
            let names: Vec<_> =
                aggregate.envelope.iter().map(|field| field.name().clone()).chain(payload).chain(state).collect();
            Tap::Events(columns.iter().map(|&column| names[column].clone()).collect())
        }
        Input::Reference(_) | Input::View(_) => return,
    };
    relation.step = Step::Tap(taps.len());
    taps.push(tap);
}

/// Moves each largest part of `expr` that does not need the fold into `carried`.
fn hoist(expr: &mut Expr, by_arrival: bool, carried: &mut Vec<Expr>) {
    if expr.as_literal().is_some() || expr.as_column().is_some_and(|column| column < KNOWN_TO_FOLD) {
        return;
    }
    let needs_fold = |op: &Op| matches!(op, Op::State(_)) || (by_arrival && *op == Op::Column(envelope::VERSION));
    if expr.any(&needs_fold) || has_free_variable(expr, 0) {
        return expr.args.iter_mut().for_each(|arg| hoist(arg, by_arrival, carried));
    }
    let position = carried.iter().position(|known| known == expr).unwrap_or_else(|| {
        carried.push(expr.clone());
        carried.len() - 1
    });
    *expr = Expr::column(KNOWN_TO_FOLD + position);
}

fn has_free_variable(expr: &Expr, bound: usize) -> bool {
    match expr.op {
        Op::Variable(level) => level >= bound,
        Op::Lambda(_) => has_free_variable(&expr.args[0], bound) || has_free_variable(&expr.args[1], bound + 1),
        _ => expr.args.iter().any(|arg| has_free_variable(arg, bound)),
    }
}
