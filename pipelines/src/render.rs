//! Turns a plan into operators.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use arrow::datatypes::DataType;
use differential_dataflow::collection::concatenate;
use foldline_model::budget::Holder;
use foldline_model::types;
use foldline_operators::counts::Counts;
use foldline_operators::fold::fold;
use foldline_operators::keep::{Keeper, Vault};
use foldline_operators::reconcile::reconcile;
use foldline_operators::view::{Blame, Stage, join};
use foldline_operators::{Rows, Tick};
use foldline_plan::Plan;
use foldline_plan::relation::{Input, Relation, Step};
use foldline_plan::sink::{Content, Findings};
use foldline_plan::tap::Tap;
use timely::dataflow::Scope;

use crate::cluster::post;
use crate::feed::Feed;
use crate::ingest::ingest;
use crate::meter::Meter;

struct Tables<'scope, 'plan> {
    scope: Scope<'scope, Tick>,
    plan: &'plan Plan,
    taps: Vec<Rows<'scope>>,
    references: Vec<Rows<'scope>>,
    views: Vec<(Rows<'scope>, Option<Keeper<'scope>>)>,
    /// Only if the run makes checkpoints.
    vault: Option<Rc<Vault<'scope>>>,
    errors: Rc<RefCell<Vec<Rows<'scope>>>>,
    /// Of the view or reconciliation that is being rendered.
    holder: RefCell<Holder>,
}

impl<'scope> Tables<'scope, '_> {
    /// `name` is blamed for the rows that fail.
    fn relation(&self, relation: &Relation, name: &str) -> Stage<'scope> {
        let types = relation.types.clone();
        let stage = |(rows, keeper): (Rows<'scope>, Option<Keeper<'scope>>), types| {
            let mut stage = Stage::new(
                rows,
                types,
                Blame { view: name.into(), errors: self.errors.clone(), holder: self.holder.borrow().clone() },
            );
            stage.keeper = keeper;
            stage
        };
        let input = |index: usize| self.relation(&relation.inputs[index], name);
        match &relation.step {
            Step::Tap(tap) => stage((self.taps[*tap].clone(), self.keeper(&self.plan.taps[*tap], &types)), types),
            Step::Scan { input, columns, .. } => {
                let (rows, table) = match *input {
                    Input::Reference(index) => {
                        ((self.references[index].clone(), None), &self.plan.references[index].table)
                    }
                    Input::View(index) => (self.views[index].clone(), &self.plan.views[index].table),
                    Input::State(_) | Input::Events(_) | Input::Child(..) => {
                        unreachable!("planning turns these into taps")
                    }
                };
                let whole = stage(rows, table.fields.iter().map(|field| field.data_type().clone()).collect());
                match columns.len() == table.fields.len() {
                    true => whole,
                    false => whole.map(columns.iter().copied().map(foldline_model::Expr::column).collect(), types),
                }
            }
            Step::Map(values) => input(0).map(values.clone(), types),
            Step::Filter(condition) => input(0).filter(condition.clone()),
            Step::Check { key } => input(0).check(key.clone()),
            Step::Unnest { lists } => input(0).unnest(lists.clone(), types),
            Step::Join(how) => join([input(0).kept(), input(1).kept()], how),
            Step::Reduce { key, aggregations } => {
                input(0).reduce(key.clone(), aggregations.clone(), types, self.never_retracts(&relation.inputs[0]))
            }
            Step::TopK { partition, order, limit } => {
                input(0).kept().top_k(partition.clone(), order.clone(), limit.unwrap_or(usize::MAX))
            }
            Step::Union => {
                let inputs: Vec<_> = (0..relation.inputs.len()).map(input).collect();
                let names: Option<Vec<_>> =
                    inputs.iter().map(|input| Some(input.keeper.as_ref()?.name.clone())).collect();
                let keeper =
                    names.zip(self.vault.clone()).map(|(names, vault)| Keeper { vault, name: names.join(" and ") });
                let rows = inputs
                    .into_iter()
                    .map(|input| if keeper.is_some() { input.finish() } else { input.kept().finish() });
                stage((concatenate(self.scope, rows.collect::<Vec<_>>()), keeper), types)
            }
        }
    }

    fn keeper(&self, tap: &Tap, types: &[DataType]) -> Option<Keeper<'scope>> {
        let Tap::Events(names) = tap else { return None };
        let columns: Vec<_> =
            names.iter().zip(types).map(|(name, data_type)| format!("{name} {}", types::name(data_type))).collect();
        Some(Keeper { vault: self.vault.clone()?, name: format!("({})", columns.join(", ")) })
    }

    fn never_retracts(&self, relation: &Relation) -> bool {
        match &relation.step {
            Step::Tap(tap) => matches!(self.plan.taps[*tap], Tap::Events(_)),
            Step::Scan { .. } | Step::Reduce { .. } | Step::TopK { .. } => false,
            Step::Join(how) if how.outer != [false; 2] => false,
            _ => relation.inputs.iter().all(|input| self.never_retracts(input)),
        }
    }
}

pub(crate) struct Rendered<'scope> {
    /// One for each of the plan's outputs, then the tolerated differences, then the entries of what views keep.
    pub outputs: Vec<Rows<'scope>>,
    /// The worker's.
    pub counts: Rc<Cell<Counts>>,
    /// The names of what views keep.
    pub roots: Vec<String>,
}

pub(crate) fn render<'scope>(
    scope: Scope<'scope, Tick>,
    plan: &Arc<Plan>,
    feed: &Arc<Feed>,
    meter: &Meter,
) -> Rendered<'scope> {
    let ingested = ingest(scope, plan, feed);
    let (saves, begin) = (feed.setup.saves, |kind: &str, name: &str| {
        meter.begin(scope.worker(), &feed.budget, &format!("the {kind} `{name}`"))
    });
    let folded = fold(ingested.parcels, plan, (saves, feed.setup.lens.cut), &feed.budget, post::relay(feed));
    if feed.setup.team.is_some() {
        post::deliver(folded.notes, feed);
    }
    let vault =
        saves.then(|| Rc::new(Vault { restored: ingested.kept, saved: RefCell::default(), roots: RefCell::default() }));
    let errors = Rc::new(RefCell::new(vec![ingested.errors]));
    let mut tables = Tables {
        scope,
        plan,
        vault,
        taps: folded.taps,
        references: ingested.references,
        views: Vec::new(),
        errors,
        holder: RefCell::default(),
    };
    for view in &plan.views {
        if view.is_idle {
            tables.views.push((concatenate(scope, None), None));
            continue;
        }
        tables.holder.replace(begin("view", &view.table.name));
        let stage = tables.relation(&view.relation, &view.table.name);
        let keeper = stage.keeper.clone();
        tables.views.push((stage.finish(), keeper));
    }
    let reconciled = plan.reconciliations.iter().enumerate().map(|(position, each)| {
        tables.holder.replace(begin("reconciliation", &each.name));
        let expected = each.expected.as_ref().map(|expected| tables.relation(expected, &each.name).kept());
        let reconciled = reconcile(each, position, expected, tables.relation(&each.actual, &each.name).kept());
        (reconciled.breaks, reconciled.tolerated)
    });
    let (breaks, tolerated): (Vec<_>, Vec<_>) = reconciled.unzip();

    // The findings come first, and are rendered last: any other output may add to the errors.
    let outputs = plan.outputs.iter().rev().map(|output| match &output.content {
        Content::Relation(relation) => tables.relation(relation, &output.table.name).kept().finish(),
        Content::Findings(Findings::Gaps) => folded.gaps.clone(),
        Content::Findings(Findings::Rejects) => folded.rejects.clone(),
        Content::Findings(Findings::Breaks) => concatenate(scope, breaks.clone()),
        Content::Findings(Findings::Errors) => concatenate(scope, tables.errors.take()),
    });
    let mut outputs: Vec<_> = outputs.collect();
    outputs.reverse();
    outputs.push(concatenate(scope, tolerated));
    let (saved, roots) = tables.vault.map(|vault| (vault.saved.take(), vault.roots.take())).unwrap_or_default();
    outputs.push(concatenate(scope, saved));
    Rendered { outputs, counts: folded.counts, roots }
}
