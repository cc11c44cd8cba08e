//! Turns a plan into operators.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::collection::concatenate;
use foldline_operators::counts::Counts;
use foldline_operators::fold::fold;
use foldline_operators::reconcile::reconcile;
use foldline_operators::view::{Blame, Stage, join};
use foldline_operators::{Rows, Tick};
use foldline_plan::Plan;
use foldline_plan::relation::{Input, Relation, Step};
use foldline_plan::sink::{Content, Findings};
use foldline_plan::tap::Tap;
use timely::dataflow::Scope;

use crate::feed::Feed;
use crate::ingest::ingest;

struct Tables<'scope, 'plan> {
    plan: &'plan Plan,
    taps: Vec<Rows<'scope>>,
    references: Vec<Rows<'scope>>,
    views: Vec<Rows<'scope>>,
    errors: Rc<RefCell<Vec<Rows<'scope>>>>,
}

impl<'scope> Tables<'scope, '_> {
    /// `name` is blamed for the rows that fail.
    fn relation(&self, relation: &Relation, name: &str) -> Stage<'scope> {
        let types = relation.types.clone();
        let stage = |rows: Rows<'scope>, types| {
            Stage::new(rows, types, Blame { view: name.into(), errors: self.errors.clone() })
        };
        let input = |index: usize| self.relation(&relation.inputs[index], name);
        match &relation.step {
            Step::Tap(tap) => stage(self.taps[*tap].clone(), types),
            Step::Scan { input, columns, .. } => {
                let (rows, table) = match *input {
                    Input::Reference(index) => (&self.references[index], &self.plan.references[index].table),
                    Input::View(index) => (&self.views[index], &self.plan.views[index].table),
                    Input::State(_) | Input::Events(_) => unreachable!("planning turns these into taps"),
                };
                let whole = stage(rows.clone(), table.fields.iter().map(|field| field.data_type().clone()).collect());
                match columns.len() == table.fields.len() {
                    true => whole,
                    false => whole.map(columns.iter().copied().map(foldline_model::Expr::column).collect(), types),
                }
            }
            Step::Map(values) => input(0).map(values.clone(), types),
            Step::Filter(condition) => input(0).filter(condition.clone()),
            Step::Check { key } => input(0).check(key.clone()),
            Step::Unnest { lists } => input(0).unnest(lists.clone(), types),
            Step::Join(how) => join([input(0), input(1)], how),
            Step::Reduce { key, aggregations } => {
                input(0).reduce(key.clone(), aggregations.clone(), types, self.never_retracts(&relation.inputs[0]))
            }
            Step::TopK { partition, order, limit } => {
                input(0).top_k(partition.clone(), order.clone(), limit.unwrap_or(usize::MAX))
            }
            Step::Union => stage(
                input(0).finish().concatenate((1..relation.inputs.len()).map(|index| input(index).finish())),
                types,
            ),
        }
    }

    fn never_retracts(&self, relation: &Relation) -> bool {
        match &relation.step {
            Step::Tap(tap) => self.plan.taps[*tap] == Tap::Events,
            Step::Scan { .. } | Step::Reduce { .. } | Step::TopK { .. } => false,
            Step::Join(how) if how.outer != [false; 2] => false,
            _ => relation.inputs.iter().all(|input| self.never_retracts(input)),
        }
    }
}

/// One collection for each of the plan's outputs and then the tolerated differences, and the worker's counts.
pub(crate) fn render<'scope>(
    scope: Scope<'scope, Tick>,
    plan: &Arc<Plan>,
    feed: &Arc<Feed>,
) -> (Vec<Rows<'scope>>, Rc<Cell<Counts>>) {
    let ingested = ingest(scope, plan, feed);
    let folded = fold(ingested.parcels, plan);
    let errors = Rc::new(RefCell::new(vec![ingested.errors]));
    let mut tables = Tables { plan, taps: folded.taps, references: ingested.references, views: Vec::new(), errors };
    for view in &plan.views {
        let rows = tables.relation(&view.relation, &view.table.name).finish();
        tables.views.push(rows);
    }
    let reconciled = plan.reconciliations.iter().enumerate().map(|(position, each)| {
        let expected = each.expected.as_ref().map(|expected| tables.relation(expected, &each.name));
        let reconciled = reconcile(each, position, expected, tables.relation(&each.actual, &each.name));
        (reconciled.breaks, reconciled.tolerated)
    });
    let (breaks, tolerated): (Vec<_>, Vec<_>) = reconciled.unzip();

    // The findings come first, and are rendered last: any other output may add to the errors.
    let outputs = plan.outputs.iter().rev().map(|output| match &output.content {
        Content::Relation(relation) => tables.relation(relation, &output.table.name).finish(),
        Content::Findings(Findings::Gaps) => folded.gaps.clone(),
        Content::Findings(Findings::Rejects) => folded.rejects.clone(),
        Content::Findings(Findings::Breaks) => concatenate(scope, breaks.clone()),
        Content::Findings(Findings::Errors) => concatenate(scope, tables.errors.take()),
    });
    let mut outputs: Vec<_> = outputs.collect();
    outputs.reverse();
    outputs.push(concatenate(scope, tolerated));
    (outputs, folded.counts)
}
