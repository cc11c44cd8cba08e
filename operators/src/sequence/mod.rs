//! Orders, deduplicates and folds the deliveries of one kind of aggregate on one worker.
//!
//! Invariants:
//! - Deliveries come in source order, so every verdict is the same for any number of workers.
//! - Nothing is parked at or below an aggregate's `next`.
//! - The work for one delivery does not grow with the length of its aggregate's history.
//! - Between two repairs or spills in a tick, an aggregate retracts at most one state row and inserts at most one.

mod changes;
mod children;
mod docket;
mod inbox;
mod parking;
mod persist;
mod rejects;
mod repair;
mod spill;
mod testimony;

use std::sync::Arc;

use foldline_model::budget::Budget;
use foldline_model::evidence::Evidence;
use foldline_model::expr::Scope;
use foldline_model::fold::{Folder, Outcome};
use foldline_model::records::Records;
use foldline_model::row::{Unpack, same_bytes};
use foldline_model::{Arena, Cell, Datum, Expr, Row};
use foldline_plan::Plan;
use foldline_plan::aggregate::Aggregate;
use foldline_plan::fingerprint::Used;
use foldline_plan::purpose::Cut;
use foldline_plan::tap::{KNOWN_TO_FOLD, Tap};
use hashbrown::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::changes::Changes;
use self::children::Children;
pub use self::docket::SavedReject;
pub(crate) use self::docket::{Case, Docket, Judge};
use self::inbox::Inbox;
use self::parking::{Parked, Parking};
pub use self::persist::parked as saved_parked;
use self::rejects::Rejects;
use self::spill::Spilled;
use self::testimony::Testimony;
use crate::MESSAGE_ROWS;
use crate::findings::{self, Reason};
use crate::index::{Entry, Index};
use crate::parcel::{Deliveries, Delivery, Head, group};
use crate::saved;

/// How many deliveries ahead an aggregate is prefetched.
const LOOK_AHEAD: usize = 16;
const PASSED: &str = "the aggregate has passed its version";

/// One aggregate, in one cache line. Its state lies beside those of the others.
#[repr(align(64))]
struct Slot {
    /// The aggregate id, packed.
    key: Row,
    /// The version that it waits for.
    next: i64,
    rejects: Option<Box<Rejects>>,
}

impl Slot {
    /// A packed text starts with its length, so only the same key is a prefix of a delivery's body.
    #[inline(always)]
    fn has_key(&self, body: &[u8]) -> bool {
        body.get(..self.key.len()).is_some_and(|start| same_bytes(start, &self.key))
    }
}

#[derive(Clone, Copy, Default)]
struct Marks {
    parked: u32,
    /// How many versions it has passed since its last event, since they occurred after a cut.
    passed: u32,
    group: u16,
    has_row: bool,
    /// Whether its rows have been retracted in this tick.
    is_touched: bool,
    /// Whether it has changed since the last checkpoint.
    is_unsaved: bool,
}

/// The aggregates of one kind that one worker owns.
pub(crate) struct Sequencer {
    /// Its position in the plan, and its name in checkpoints.
    index: usize,
    pub root: u32,
    saves: bool,
    by_key: Index,
    inbox: Inbox,
    slots: Vec<Slot>,
    marks: Vec<Marks>,
    cells: Vec<Cell>,
    touched: Vec<u32>,
    unsaved: Vec<u32>,
    /// For each rule, the lowest and highest schema that it has applied.
    schemas: Vec<(u16, u16)>,
    /// The types that the rule for undeclared ones has applied.
    other_types: HashSet<Box<[u8]>>,
    /// The taps of the state table, with their columns.
    taps: Vec<(usize, Vec<Expr>)>,
    children: Children,
    parking: Parking,
    folder: Folder,
    /// Later versions are skipped.
    last_version: i64,
    budget: Arc<Budget>,
    spilled: Spilled,
}

/// Grows a small vector eightfold. Each growth copies it to fresh memory, while room that stays unused costs nothing.
fn make_room<T>(items: &mut Vec<T>, additional: usize) {
    if items.len() + additional > items.capacity() && size_of_val(&items[..]) < 256 << 20 {
        items.reserve(additional + 7 * items.len());
    }
}

enum Verdict {
    /// Applied, or a duplicate.
    Settled,
    /// Unless the same delivery is parked already.
    Park,
    Reject(Reason, String),
}

pub(crate) struct Context<'a> {
    pub aggregate: &'a Aggregate,
    pub arena: &'a Arena,
    pub changes: &'a mut Changes,
    pub docket: &'a mut Docket,
}

impl Sequencer {
    pub fn new(plan: &Plan, index: usize, saves: bool, cut: Option<Cut>, budget: &Arc<Budget>) -> Sequencer {
        let taps = plan.taps.iter().enumerate().filter_map(|(tap, kind)| match kind {
            Tap::State { aggregate, columns } if *aggregate == index => Some((tap, columns.clone())),
            _ => None,
        });
        Sequencer {
            index,
            root: saved::root(&plan.aggregates[index].name),
            saves,
            inbox: Inbox::new(saves),
            parking: Parking::new(saves),
            schemas: vec![(u16::MAX, 0); plan.aggregates[index].events.len()],
            taps: taps.collect(),
            children: Children::new(plan, index),
            last_version: Cut::last_version(cut),
            budget: budget.clone(),
            spilled: Spilled::default(),
            by_key: Index::default(),
            slots: Vec::new(),
            marks: Vec::new(),
            cells: Vec::new(),
            touched: Vec::new(),
            unsaved: Vec::new(),
            other_types: HashSet::new(),
            folder: Folder::default(),
        }
    }

    pub fn deliver(&mut self, deliveries: &Deliveries, records: &Records, context: &mut Context) {
        let Deliveries { heads, bodies, delivery, .. } = deliveries;
        let (arena, width, mut start) = (context.arena, context.aggregate.state.initial.len(), 0);
        context.changes.counts.deliveries += heads.len() as u64;
        let guesses = self.by_key.guess(heads.iter().map(|head| head.key_hash));
        let (originals, budget) = (Default::default(), self.budget.clone());
        let (mut inputs, testimony, mut last) =
            (Vec::new(), Testimony::new(records, &originals, arena, &budget), (0, None));
        for (position, head) in heads.iter().enumerate() {
            if let Some(&Some(slot)) = guesses.get(position + LOOK_AHEAD) {
                self.prefetch_slot(slot, width);
            }

            if let Some(&Some(slot)) = guesses.get(position + LOOK_AHEAD / 2) {
                self.inbox.prefetch_end(slot, heads[position + LOOK_AHEAD / 2].id_hash);
            }

            let body = &bodies[std::mem::replace(&mut start, head.end)..head.end];
            let slot = if head.key_hash == last.0 { last.1 } else { guesses[position] };
            let slot = slot.filter(|&slot| self.slots[slot].has_key(body));
            let slot = slot.unwrap_or_else(|| self.slot_of(head.key_hash, body, context.aggregate));
            last = (head.key_hash, Some(slot));
            if *delivery == Delivery::Restored {
                self.parking.note_saved(slot, head.version);
            }
            let numbered;
            let head = if context.aggregate.by_arrival {
                let Some(version) = self.number(slot, head, body, !records.versions.is_empty()) else {
                    context.changes.counts.duplicates += 1;
                    continue;
                };
                numbered = Head { version, ..*head };
                &numbered
            } else {
                head
            };
            if head.version > self.last_version {
                context.changes.counts.skipped += 1;
                continue;
            }
            match self.judge(slot, head, body, *delivery == Delivery::Again, &mut inputs, context) {
                Verdict::Settled => {}
                Verdict::Reject(reason, detail) => {
                    self.reject(slot, head, reason, &detail, testimony.evidence(head, body), context);
                }
                Verdict::Park => {
                    self.recall_parked(slot, head.version);
                    let is_new =
                        self.parking.park(slot, Parked { head: *head, evidence: testimony.evidence(head, body) });
                    self.marks[slot].parked += u32::from(is_new);
                    context.changes.counts.parked += u64::from(is_new);
                    context.changes.counts.duplicates += u64::from(!is_new);
                    continue;
                }
            }
            if self.marks[slot].parked > 0 {
                self.release(slot, context);
            }
        }
    }

    fn slot_of(&mut self, key_hash: u64, body: &[u8], aggregate: &Aggregate) -> usize {
        let found = self.by_key.find(key_hash, |entry| self.slots[entry.slot()].has_key(body));
        found.map(Entry::slot).unwrap_or_else(|| {
            let mut rest = Unpack::new(body);
            rest.next();
            let key = Row::new(&body[..body.len() - rest.rest().len()]);
            make_room(&mut self.slots, 1);
            make_room(&mut self.cells, aggregate.state.initial.len());
            self.inbox.add_slot();
            self.by_key.insert(Entry::new(key_hash, self.slots.len(), 0));
            self.slots.push(Slot { key, next: aggregate.first_version, rejects: None });
            self.marks.push(Marks { group: group(key_hash), ..Marks::default() });
            let first = self.cells.len();
            self.cells.resize_with(first + aggregate.state.initial.len(), Cell::default);
            self.cells[first..].clone_from_slice(&aggregate.state.initial);
            self.recall(self.slots.len() - 1, key_hash, aggregate.state.initial.len());
            self.slots.len() - 1
        })
    }

    /// The next number for a delivery without a version, unless its id has been seen. One that `is_numbered` keeps its own.
    fn number(&mut self, slot: usize, head: &Head, body: &[u8], is_numbered: bool) -> Option<i64> {
        if Unpack::new(body).nth(1).is_some_and(|id| !id.is_null()) {
            match self.inbox.find(slot, head.id_hash, &self.budget) {
                None => self.inbox.insert(slot, head.id_hash, 0),
                Some(_) if is_numbered => {}
                Some(_) => return None,
            }
        }
        if is_numbered {
            return Some(head.version);
        }
        let Slot { next, rejects, .. } = &mut self.slots[slot];
        let Some(rejects) = rejects else { return Some(*next) };
        rejects.numbered = (rejects.numbered + 1).max(*next);
        Some(rejects.numbered)
    }

    /// Decides one delivery. The first test that matches is the verdict. `inputs` is scratch space.
    #[inline(always)]
    fn judge<'a>(
        &mut self,
        slot: usize,
        head: &Head,
        body: &'a [u8],
        is_repair: bool,
        inputs: &mut Vec<Datum<'a>>,
        context: &mut Context,
    ) -> Verdict {
        let Slot { next, ref rejects, .. } = self.slots[slot];
        let check = ((head.content_hash ^ (head.version as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> 32) as u32;
        let by_arrival = context.aggregate.by_arrival;
        let seen = if by_arrival { None } else { self.inbox.find(slot, head.id_hash, &self.budget) };
        let was_applied = seen == Some(check) && head.version < next && head.rule != Head::POISON;
        if was_applied || rejects.as_ref().is_some_and(|rejects| !is_repair && rejects.knows(head)) {
            context.changes.counts.duplicates += 1;
            return Verdict::Settled;
        }

        self.touch(slot, context);
        if head.rule == Head::POISON {
            Verdict::Reject(
                Reason::Poison,
                Unpack::new(body).last().and_then(Datum::as_error).unwrap_or_default().into(),
            )
        } else if head.version < next {
            Verdict::Reject(Reason::Fork, format!("another event took version {} first", head.version))
        } else if head.version > next {
            Verdict::Park
        } else if head.rule == Head::LATER {
            self.slots[slot].next = next + 1;
            self.marks[slot].passed += 1;
            context.changes.counts.skipped += 1;
            if !by_arrival && seen.is_none() {
                self.inbox.insert(slot, head.id_hash, check);
            }
            Verdict::Settled
        } else if seen.is_some() {
            self.slots[slot].next = next + 1;
            self.note_use(head, Unpack::new(body).last(), context);
            Verdict::Reject(Reason::RepeatedId, "the aggregate applied this event id at an earlier version".into())
        } else if let Err(detail) = self.apply(slot, head, body, inputs, context) {
            Verdict::Reject(Reason::Poison, detail)
        } else {
            if !by_arrival {
                self.inbox.insert(slot, head.id_hash, check);
            }
            Verdict::Settled
        }
    }

    #[inline(always)]
    fn apply<'a>(
        &mut self,
        slot: usize,
        head: &Head,
        body: &'a [u8],
        inputs: &mut Vec<Datum<'a>>,
        context: &mut Context,
    ) -> Result<(), String> {
        let (state, event, arena) = (&context.aggregate.state, &context.aggregate.events[head.event()], context.arena);

        if KNOWN_TO_FOLD + event.carried.len() > inputs.len() {
            inputs.resize(KNOWN_TO_FOLD + event.carried.len(), Datum::Null);
        }
        // The body starts with the aggregate id, whose place is before the version's.
        let (inputs, mut values) = (&mut inputs[..], Unpack::new(body));
        values.next_into(&mut inputs[0]);
        inputs[1] = Datum::Int(head.version);
        inputs[2..KNOWN_TO_FOLD + event.carried.len()].iter_mut().for_each(|input| values.next_into(input));
        let cells = &mut self.cells[slot * state.initial.len()..][..state.initial.len()];
        self.marks[slot].has_row = self.folder.apply(state, &event.rule, inputs, cells, arena)? == Outcome::Kept;
        (self.slots[slot].next, self.marks[slot].passed) = (head.version + 1, 0);
        context.changes.counts.applied += 1;
        for (tap, columns) in &event.taps {
            context.changes.tap(*tap, columns, &Scope { columns: inputs, state: cells, variables: &[], arena }, 1);
        }
        if self.saves {
            self.note_use(head, Some(inputs[KNOWN_TO_FOLD + event.carried.len() - 1]), context);
        }
        Ok(())
    }

    /// `last` is the last value of the delivery's body.
    #[inline(always)]
    fn note_use(&mut self, head: &Head, last: Option<Datum>, context: &Context) {
        let schemas = &mut self.schemas[head.event()];
        *schemas = (schemas.0.min(head.schema()), schemas.1.max(head.schema()));
        if context.aggregate.events[head.event()].name.is_none() && self.other_types.len() <= Used::TYPES {
            self.other_types.get_or_insert_with(last.and_then(Datum::as_bytes).unwrap_or_default(), |name| name.into());
        }
    }

    /// Returns the reject's id.
    #[cold]
    fn reject(
        &mut self,
        slot: usize,
        head: &Head,
        reason: Reason,
        detail: &str,
        evidence: Evidence,
        context: &mut Context,
    ) -> u64 {
        // A correction may have the content of the reject that it replaces.
        let (version, content) = (head.version, head.content_hash ^ evidence.repair());
        let parts = [head.key_hash, version as u64, evidence.identity()];
        let id =
            context.docket.free_id(xxh3_64_with_seed(parts.map(u64::to_le_bytes).as_flattened(), self.root.into()));
        let mut ids = Unpack::new(evidence.attached());
        let [key, event_id] = std::array::from_fn(|_| ids.next().unwrap_or(Datum::Null));
        let event_id = if let Datum::Int(column) = event_id { evidence.column(column as usize) } else { event_id };
        let subject = [Datum::text(&context.aggregate.name), key, Datum::Int(version), event_id];
        let mut row = findings::reject(id, reason, detail, subject, &evidence);
        let Slot { next, rejects, .. } = &mut self.slots[slot];
        let rejects = rejects.get_or_insert_with(|| Rejects::new(version));
        rejects.known.insert((version, content));
        match reason {
            Reason::Poison if version < *next => row = findings::resolved(&row, PASSED),
            Reason::Poison => rejects.note_unresolved(version, id),
            _ => {}
        }
        let judge = Judge::Aggregate { index: self.index, version, content };
        context.docket.add(
            id,
            Case { judge, home: (self.marks[slot].group, self.root), row, evidence, rank: 0 },
            context.changes,
        );
        id
    }

    /// Resolves the aggregate's poison at versions below `next`.
    fn resolve_poison(&mut self, slot: usize, next: i64, resolution: &str, context: &mut Context) {
        for id in self.slots[slot].rejects.iter_mut().flat_map(|rejects| rejects.take_resolved(next)) {
            context.docket.resolve(id, resolution, context.changes);
        }
    }

    /// Gives parked events their turn for as long as the version advances.
    fn release(&mut self, slot: usize, context: &mut Context) {
        while self.marks[slot].parked > 0 {
            self.recall_parked(slot, self.slots[slot].next);
            let Some(turn) = self.parking.take_turn(slot, self.slots[slot].next) else { break };
            for Parked { head, evidence } in turn {
                self.marks[slot].parked -= 1;
                context.changes.counts.parked -= 1;
                context.changes.counts.released += 1;
                if let Verdict::Reject(reason, detail) =
                    self.judge(slot, &head, evidence.attached(), false, &mut Vec::new(), context)
                {
                    self.reject(slot, &head, reason, &detail, evidence, context);
                }
            }
        }
    }

    /// Retracts the aggregate's rows before its first change in a tick.
    #[inline(always)]
    fn retract(&mut self, slot: usize, context: &mut Context) {
        if !self.marks[slot].is_touched {
            self.marks[slot].is_touched = true;
            self.touched.push(slot as u32);
            self.publish(slot, -1, context);
            let width = context.aggregate.state.initial.len();
            self.children.note_before(&self.cells[slot * width..][..width]);
        }
    }

    /// Before each change.
    #[inline(always)]
    fn touch(&mut self, slot: usize, context: &mut Context) {
        self.retract(slot, context);
        if self.saves && !std::mem::replace(&mut self.marks[slot].is_unsaved, true) {
            self.unsaved.push(slot as u32);
        }
    }

    fn publish(&self, slot: usize, copies: isize, context: &mut Context) {
        let (Slot { key, next, rejects }, width) = (&self.slots[slot], context.aggregate.state.initial.len());
        if self.marks[slot].has_row {
            let columns = [key.get(0), Datum::Int(next - 1 - i64::from(self.marks[slot].passed))];
            let scope = Scope {
                columns: &columns,
                state: &self.cells[slot * width..][..width],
                variables: &[],
                arena: context.arena,
            };
            self.taps.iter().for_each(|(tap, columns)| context.changes.tap(*tap, columns, &scope, copies));
        }
        let parked = self.marks[slot].parked;
        if parked > 0 || rejects.as_ref().is_some_and(|rejects| rejects.has_unresolved()) {
            context.changes.gap(findings::gap(&context.aggregate.name, key.get(0), *next, parked), copies);
        }
    }

    /// Inserts the rows of aggregates that the tick has touched, and says whether that was all of them.
    /// It takes a few at a time, so that their rows are used while they are in the cache.
    pub fn close_tick(&mut self, context: &mut Context) -> bool {
        let (width, before) = (context.aggregate.state.initial.len(), self.children.take_before(4 * MESSAGE_ROWS));
        for (slot, before) in self
            .touched
            .split_off(self.touched.len().saturating_sub(4 * MESSAGE_ROWS))
            .into_iter()
            .map(|slot| slot as usize)
            .zip(before.chunks(self.children.width()).chain(std::iter::repeat(&[][..])))
        {
            if self.slots[slot].rejects.is_some() {
                self.resolve_poison(slot, self.slots[slot].next, PASSED, context);
            }
            self.marks[slot].is_touched = false;
            self.publish(slot, 1, context);
            self.children.publish(&self.slots[slot].key, before, &self.cells[slot * width..][..width], context);
        }
        self.touched.is_empty()
    }

    /// Frees what only further deliveries would need.
    pub fn end_of_input(&mut self) {
        (self.by_key, self.inbox, self.spilled) = Default::default();
    }
}
