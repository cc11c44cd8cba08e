//! All that one worker has folded, and what it does with each kind of parcel.

use std::sync::Arc;

use foldline_model::budget::{Budget, Share};
use foldline_model::evidence::{Layout, Witness};
use foldline_model::{Arena, Datum};
use foldline_plan::Plan;
use foldline_plan::fingerprint::Usage;
use foldline_plan::purpose::Cut;

use crate::Tick;
use crate::findings;
use crate::order::{Again, Repair, Reply, Task, Version};
use crate::parcel::{Contents, Stray, group};
use crate::pile::Pile;
use crate::saved::{self, Kind};
use crate::sequence::{Case, Changes, Context, Docket, Judge, SavedReject, Sequencer};
use crate::solo::Standing;

/// How many entries ahead an aggregate's place in the index is prefetched.
const LOOK_AHEAD: usize = 12;

pub(crate) type Answer<'a> = &'a mut dyn FnMut(Reply);

pub(crate) struct Desk {
    plan: Arc<Plan>,
    sequencers: Vec<Sequencer>,
    docket: Docket,
    pub changes: Changes,
    arena: Arena,
    has_ended: bool,
    budget: Arc<Budget>,
    /// What has left memory since the last seal: aggregates, and then parked events and rejects.
    piles: [Pile; 2],
    is_full: bool,
}

impl Desk {
    pub fn new(plan: &Arc<Plan>, saves: bool, cut: Option<Cut>, budget: &Arc<Budget>) -> Desk {
        let mut docket = Docket::default();
        docket.unsaved = saves.then(Vec::new);
        Desk {
            plan: plan.clone(),
            sequencers: (0..plan.aggregates.len())
                .map(|index| Sequencer::new(plan, index, saves, cut, budget))
                .collect(),
            docket,
            changes: Changes::new(plan.taps.len(), budget),
            arena: Arena::default(),
            has_ended: false,
            budget: budget.clone(),
            piles: Default::default(),
            is_full: false,
        }
    }

    /// Forgets everything. It must not have spilled or saved.
    pub fn reset(&mut self) {
        self.sequencers.iter_mut().for_each(Sequencer::clear);
        self.docket = Docket::default();
        self.changes.ports.iter_mut().for_each(Vec::clear);
    }

    pub fn standing(&mut self, index: usize, aggregate_id: &str) -> Standing {
        self.at(index, |sequencer, context| sequencer.standing(aggregate_id, context))
    }

    /// Notes whether the aggregates have outgrown their share of the memory.
    fn weigh(&mut self) {
        let each = self.sequencers.iter().zip(&self.plan.aggregates);
        let bytes: usize = each.map(|(sequencer, aggregate)| sequencer.bytes(aggregate.state.initial.len())).sum();
        self.is_full = bytes > self.budget.share(Share::Fold);
    }

    /// Empties the memory, onto the disk unless `is_final`. No aggregate may be touched.
    fn retire(&mut self, is_final: bool) {
        if self.docket.unsaved.is_some() {
            self.save(None);
        }
        for (sequencer, aggregate) in self.sequencers.iter_mut().zip(&self.plan.aggregates) {
            self.budget.check(if is_final { Ok(()) } else { sequencer.spill(aggregate.state.initial.len()) });
            sequencer.clear();
        }
        let mut runs: Vec<_> = self.sequencers.iter_mut().flat_map(Sequencer::runs).collect();
        while runs.iter().map(|runs| runs.filter_bytes()).sum::<usize>() > self.budget.share(Share::Filters)
            && runs.iter_mut().max_by_key(|runs| runs.filter_bytes()).is_some_and(|runs| runs.shrink())
        {}
        self.is_full = false;
    }

    fn at<T>(&mut self, index: usize, work: impl FnOnce(&mut Sequencer, &mut Context) -> T) -> T {
        let Desk { plan, sequencers, docket, changes, arena, .. } = self;
        work(&mut sequencers[index], &mut Context { aggregate: &plan.aggregates[index], arena, changes, docket })
    }

    pub fn fold(&mut self, contents: Contents) {
        self.arena.reset();
        for deliveries in &contents.deliveries {
            self.at(deliveries.aggregate, |sequencer, context| {
                sequencer.deliver(deliveries, &contents.records, context)
            });
        }
        self.changes.counts.deliveries += contents.skipped + contents.strays.len() as u64;
        self.changes.counts.skipped += contents.skipped;
        let witness = Witness::new(&contents.records, &self.arena);
        for Stray { identity, id, row, reject } in contents.strays {
            if self.docket.strays.insert(identity) {
                let (home, evidence) = ((group(identity as u64), 0), witness.evidence(row, &[]));
                let case = Case { judge: Judge::Nobody { identity }, home, row: reject, evidence, rank: 0 };
                self.docket.add(id, case, &mut self.changes);
            } else {
                self.changes.counts.duplicates += 1;
            }
        }
        self.weigh();
    }

    /// Takes in entries of a checkpoint.
    pub fn restore(&mut self, bytes: &[u8]) {
        let find = |sequencers: &[Sequencer], root: u32| sequencers.iter().position(|sequencer| sequencer.root == root);
        let mut ahead = saved::entries(bytes).skip(LOOK_AHEAD);
        for entry in saved::entries(bytes) {
            let index = find(&self.sequencers, entry.root);
            match (entry.kind, index) {
                (Kind::Aggregate, Some(index)) => {
                    ahead.next().inspect(|later| self.sequencers[index].prefetch_key(later.key));
                    self.at(index, |sequencer, context| sequencer.restore(entry, context));
                }
                (Kind::Layout, _) => self.docket.layouts.extend(Layout::load(entry.value)),
                (Kind::Reject, _)
                    if let (Some(reject), Some(&id)) = (SavedReject::load(entry.value), entry.key.first_chunk()) =>
                {
                    let id = u64::from_le_bytes(id);
                    let judge = index.map_or(Judge::Nobody { identity: reject.identity }, |index| {
                        self.at(index, |sequencer, context| sequencer.restore_reject(id, &reject, context))
                    });
                    self.changes.counts.deliveries += 1;
                    self.changes.counts.rejected += 1;
                    self.changes.reject(reject.row.clone(), 1);
                    self.docket.restore(entry, id, reject, judge);
                }
                _ => {}
            }
        }
        self.weigh();
    }

    /// Inserts the rows of the aggregates that the open tick has touched. Returns false if it must be called again.
    fn close(&mut self, is_last: bool) -> bool {
        if is_last && !std::mem::replace(&mut self.has_ended, true) {
            self.sequencers.iter_mut().for_each(Sequencer::end_of_input);
        }
        (0..self.sequencers.len()).all(|index| self.at(index, Sequencer::close_tick))
    }

    /// Closes the open tick if `tick` is later. `None` is the end of the input.
    /// Returns false if it must be called again, before anything more is folded.
    pub fn advance(&mut self, tick: Option<Tick>) -> bool {
        if self.is_full && tick.is_some() && !self.has_ended {
            if !self.close(false) {
                return false;
            }
            self.retire(false);
        }
        if tick.is_some_and(|tick| tick <= self.changes.tick) {
            return true;
        }
        let is_closed = self.close(tick.is_none());
        if is_closed {
            self.changes.tick = tick.unwrap_or(self.changes.tick);
        }
        is_closed
    }

    /// Hands over the entries of what has changed since the last seal or, without `answer`, keeps them for that.
    fn save(&mut self, mut answer: Option<Answer>) {
        let (is_direct, [aggregates, findings]) = (self.piles[0].is_empty(), &mut self.piles);
        for (sequencer, aggregate) in self.sequencers.iter_mut().zip(&self.plan.aggregates) {
            sequencer.save(aggregate.state.initial.len(), &mut self.docket, &mut |part| match &mut answer {
                Some(answer) if is_direct => answer(Reply::Entries { are_findings: false, part }),
                _ => _ = self.budget.check(aggregates.push(&part.bytes, &self.budget)),
            });
        }
        let entries = self.docket.unsaved.as_mut().map(std::mem::take).unwrap_or_default();
        self.budget.check(findings.push(&entries, &self.budget));
        if let Some(answer) = answer {
            let parts = std::mem::take(aggregates).into_parts(false).map_while(|part| self.budget.check(part));
            parts.for_each(|part| answer(Reply::Entries { are_findings: false, part }));
        }
    }

    /// Settles what the tick has touched, so that an order meets the same state wherever ticks fall.
    /// Returns false if it must be called again before the order is obeyed.
    pub fn prepare(&mut self, task: &Task, answer: Answer) -> bool {
        let Task::Seal { saves, is_last } = *task else { return self.close(false) };
        // The last rows can then use the memory of the ids.
        if saves && is_last {
            self.save(Some(answer));
        }
        self.close(is_last)
    }

    pub fn obey(&mut self, task: &Task, answer: Answer) {
        match task {
            Task::Seal { saves, .. } => {
                if *saves {
                    self.save(Some(answer));
                    let parts =
                        std::mem::take(&mut self.piles[1]).into_parts(false).map_while(|part| self.budget.check(part));
                    parts.for_each(|part| answer(Reply::Entries { are_findings: true, part }));
                }
                let usage = self.sequencers.iter().zip(&self.plan.aggregates);
                let usage = Usage(
                    usage.map(|(sequencer, aggregate)| (aggregate.name.clone(), sequencer.usage(aggregate))).collect(),
                );
                // Without this answer nothing is committed, also where the failure is another process's.
                if self.budget.failure().is_none() {
                    answer(Reply::Sealed { counts: self.changes.counts, usage });
                }
            }
            Task::Repair { number, repair, reason } => {
                let mut again = Vec::new();
                let found = self.repair(*number, repair, reason, &mut again);
                answer(Reply::Repaired { found, again });
            }
            Task::Retire { is_final } => self.retire(*is_final),
        }
    }

    /// Returns how many of the repair's subjects this worker had.
    fn repair(&mut self, number: u64, repair: &Repair, reason: &str, again: &mut Vec<Again>) -> usize {
        let ids = |rejects: &[String]| rejects.iter().filter_map(|id| findings::parse_id(id)).collect::<Vec<_>>();
        match repair {
            Repair::Redrive { rejects } => {
                for id in ids(rejects) {
                    if self.docket.open.get(&id).is_some_and(|case| findings::is_poison(&case.row)) {
                        let case = self.docket.withdraw(id, &mut self.changes);
                        again.extend(case.map(|case| self.let_go(id, case, true)));
                    }
                }
                again.len()
            }
            Repair::Correct { reject, record } => {
                let corrected = findings::parse_id(reject).and_then(|id| {
                    let evidence = self.docket.open.get(&id)?.evidence.corrected(record.as_bytes(), number).ok()?;
                    let resolution = format!("corrected by repair {number}: {reason}");
                    let case = self.docket.resolve(id, &resolution, &mut self.changes)?;
                    Some(Again { evidence, ..self.let_go(id, case, false) })
                });
                again.extend(corrected);
                again.len()
            }
            Repair::Dismiss { rejects } => {
                let resolution = format!("dismissed: {reason}");
                let dismiss = |id| {
                    self.docket.resolve(id, &resolution, &mut self.changes).map(|case| self.let_go(id, case, false))
                };
                ids(rejects).into_iter().filter_map(dismiss).count()
            }
            Repair::Skip(subject) => self.about(subject, |sequencer, context| sequencer.skip(subject, reason, context)),
            Repair::DismissParked(subject) => {
                self.about(subject, |sequencer, context| sequencer.dismiss_parked(subject, reason, context))
            }
        }
    }

    fn about(&mut self, subject: &Version, work: impl FnOnce(&mut Sequencer, &mut Context) -> bool) -> usize {
        let index = self.plan.aggregates.iter().position(|aggregate| aggregate.name == subject.aggregate);
        index.is_some_and(|index| self.at(index, work)).into()
    }

    /// Tells the aggregate that one of its rejects has left the docket.
    fn let_go(&mut self, id: u64, Case { judge, row, evidence, rank, .. }: Case, is_withdrawn: bool) -> Again {
        let Judge::Aggregate { index, version, content } = judge else {
            let aggregate = self
                .plan
                .aggregates
                .iter()
                .position(|aggregate| findings::aggregate(&row) == Datum::text(&aggregate.name));
            return Again { aggregate, version: None, rank, evidence };
        };
        self.at(index, |sequencer, context| {
            sequencer.forget(findings::aggregate_id(&row), id, version, is_withdrawn.then_some(content), context)
        });
        Again { aggregate: Some(index), version: Some(version), rank, evidence }
    }
}
