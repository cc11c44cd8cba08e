//! Collects one worker's changes, and hands them over an epoch at a time.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use foldline_model::budget::{self, Holder};
use foldline_operators::pile::Pile;
use foldline_operators::{Tick, Update};
use foldline_plan::Plan;
use foldline_sinks::Spool;

use crate::engine::Collector;
use crate::feed::Feed;
use crate::health::Health;
use crate::served::Tables;

/// The key of each of the plan's outputs, then that of the tolerated differences.
pub(crate) fn keys(plan: &Plan) -> impl Iterator<Item = &[usize]> {
    plan.outputs.iter().map(|output| &output.table.key[..]).chain([&[0, 1][..]])
}

/// What one worker has of one epoch.
pub(crate) struct Share {
    /// One for each of [`keys`].
    pub runs: Vec<Spool>,
    /// By how many rows each has grown.
    pub growth: Vec<i64>,
    /// How many rows have come or gone in each.
    pub changes: Vec<u64>,
    /// Entries of a checkpoint.
    pub kept: Pile,
}

impl Share {
    fn new(plan: &Plan) -> Share {
        Share {
            runs: keys(plan).map(Spool::new).collect(),
            growth: keys(plan).map(|_| 0).collect(),
            changes: keys(plan).map(|_| 0).collect(),
            kept: Pile::default(),
        }
    }
}

pub(crate) struct Gatherer {
    plan: Arc<Plan>,
    feed: Arc<Feed>,
    worker: usize,
    health: Arc<Health>,
    /// For each output, the first tick whose rows are more than counted.
    wanted_from: Vec<Tick>,
    tables: Option<(Arc<Tables>, Holder)>,
    seal: Option<(Tick, Sender<Share>)>,
    /// Up to the seal, and after it.
    shares: [Share; 2],
}

impl Gatherer {
    pub fn new(
        plan: &Arc<Plan>,
        feed: &Arc<Feed>,
        worker: usize,
        health: &Arc<Health>,
        wanted_from: &[Tick],
        tables: &Option<Arc<Tables>>,
    ) -> Gatherer {
        let shares = [Share::new(plan), Share::new(plan)];
        Gatherer {
            plan: plan.clone(),
            feed: feed.clone(),
            worker,
            health: health.clone(),
            wanted_from: wanted_from.into(),
            tables: tables.clone().map(|tables| (tables, feed.budget.holder("the tables that are served"))),
            seal: None,
            shares,
        }
    }

    /// A seal is there before any change of a later tick can be.
    fn sealed_tick(&mut self) -> Tick {
        self.seal = self.seal.take().or_else(|| self.feed.take_seal(self.worker));
        self.seal.as_ref().map_or(Tick::MAX, |seal| seal.0)
    }
}

impl Collector for Gatherer {
    fn collect(&mut self, output: usize, updates: &[Update]) {
        self.tables.iter().for_each(|(tables, holder)| holder.add(tables.collect(output, updates)));
        let (sealed, wanted_from) = (self.sealed_tick(), self.wanted_from.get(output).copied().unwrap_or(0));
        for (row, tick, copies) in updates {
            let share = &mut self.shares[usize::from(*tick > sealed)];
            let Some(run) = share.runs.get_mut(output) else {
                self.feed.budget.check(share.kept.push(row, &self.feed.budget));
                continue;
            };
            share.growth[output] += *copies as i64;
            share.changes[output] += copies.unsigned_abs() as u64;
            if *tick >= wanted_from {
                run.push(row, *copies);
            }
        }
        let (budget, spools) = (&self.feed.budget, self.shares.iter_mut().flat_map(|share| &mut share.runs));
        budget.check(Spool::keep_within(spools, budget.share(budget::Share::Rows), budget));
    }

    fn reach(&mut self, tick: Option<Tick>) {
        if self.worker == 0 {
            // After a failure, a tick may lack some of its jobs.
            if let Some(((tables, _), tick)) = self.tables.as_ref().zip(tick).filter(|_| !self.feed.has_failed()) {
                tables.complete(tick);
            }
            self.health.complete(tick);
        }
        let sealed = self.sealed_tick();
        if let Some((_, shares)) = self.seal.take_if(|_| tick.is_none_or(|tick| tick > sealed)) {
            let mut share = std::mem::replace(&mut self.shares[0], Share::new(&self.plan));
            self.shares.swap(0, 1);
            // Sorting here uses every core, but holds up the next tick.
            if !self.health.is_following() {
                share.runs.iter_mut().for_each(Spool::sort);
            }
            let _ = shares.send(share);
        }
    }
}
