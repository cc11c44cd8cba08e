//! The tables that are served, in memory and in the order of their keys.
//!
//! Invariant: all of them are as of one complete tick, and `reached` is exactly what that tick had read.
//! A run builds them out of sight until it has caught up, while those of an earlier run go on being shown.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use foldline_model::{Datum, Row};
use foldline_operators::{Tick, Update};
use foldline_plan::Plan;
use foldline_plan::table::Table;
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use tokio::sync::Notify;

use crate::freshness::Reached;

/// A row's output and key, the row, and how many copies of it come or go.
type Change = (usize, Row, Box<[u8]>, isize);

type Copies = (Box<[u8]>, isize);

pub struct Shown {
    /// By output: each row and its copies, under its key. Where keys repeat, the whole row follows the key there.
    tables: Vec<BTreeMap<Row, Copies>>,
    pub reached: Reached,
}

/// Bytes that sort as these columns of a key do, and that start the key of each row that has them.
pub fn key<'a>(values: impl IntoIterator<Item = Datum<'a>>) -> Vec<u8> {
    let mut key = Vec::new();
    values.into_iter().for_each(|value| value.sort_key(false, false, &mut key));
    key
}

impl Shown {
    /// The rows whose keys start with `prefix`, from the key `from` on, each with its key and its copies.
    pub fn rows<'a>(
        &'a self,
        output: usize,
        prefix: &'a [u8],
        from: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a [u8], usize)> {
        let rows = self.tables[output].range((Bound::Included(Row::new(from.max(prefix))), Bound::Unbounded));
        rows.map(|(key, (row, copies))| (&**key, &**row, *copies as usize)).take_while(|row| row.0.starts_with(prefix))
    }

    /// `changes` are in order, and each row has one.
    fn apply(&mut self, changes: Vec<Change>) {
        let mut changes = changes.into_iter().peekable();
        while let Some((output, key, mut row, mut copies)) = changes.next() {
            // A key has one row before and one after. Of two changes, one takes the old row away.
            let second = changes.next_if(|next| (next.0, &next.1) == (output, &key));
            let is_replaced = second.is_some();
            if let Some((_, _, other, added @ 1..)) = second {
                (row, copies) = (other, added);
            }
            match self.tables[output].entry(key) {
                Entry::Vacant(place) => drop(place.insert((row, copies))),
                Entry::Occupied(mut place) if is_replaced => drop(place.insert((row, copies))),
                Entry::Occupied(place) if place.get().1 + copies == 0 => drop(place.remove()),
                Entry::Occupied(mut place) => place.get_mut().1 += copies,
            }
        }
    }
}

#[derive(Default)]
struct Pending {
    changes: BTreeMap<Tick, Vec<Change>>,
    /// What had been read at the end of each tick.
    ends: VecDeque<(Tick, Reached)>,
}

pub struct Tables {
    plan: Arc<Plan>,
    pending: Mutex<Pending>,
    hidden: Mutex<Option<Shown>>,
    shown: RwLock<Option<Shown>>,
    /// Notified whenever what is shown has moved on.
    pub changed: Notify,
}

impl Tables {
    pub fn new(plan: &Arc<Plan>) -> Tables {
        Tables {
            plan: plan.clone(),
            pending: Mutex::default(),
            hidden: Mutex::default(),
            shown: RwLock::default(),
            changed: Notify::new(),
        }
    }

    /// `None` until a run has caught up.
    pub fn read(&self) -> Option<MappedRwLockReadGuard<'_, Shown>> {
        RwLockReadGuard::try_map(self.shown.read(), Option::as_ref).ok()
    }

    pub(crate) fn begin(&self) {
        *self.pending.lock() = Pending::default();
        *self.hidden.lock() =
            Some(Shown { tables: vec![BTreeMap::new(); self.plan.outputs.len()], reached: Reached::default() });
    }

    pub(crate) fn show(&self) {
        let mut hidden = self.hidden.lock();
        let earlier = std::mem::replace(&mut *self.shown.write(), hidden.take());
        self.changed.notify_waiters();
        drop((hidden, earlier));
    }

    /// Before the tick ends.
    pub(crate) fn note_end(&self, tick: Tick, reached: Reached) {
        self.pending.lock().ends.push_back((tick, reached));
    }

    /// Gives about how many bytes the tables grow by.
    pub(crate) fn collect(&self, output: usize, updates: &[Update]) -> isize {
        if self.plan.served.iter().all(|served| served.output != output) {
            return 0;
        }
        let (Table { key, is_unique, .. }, mut buffer) = (&self.plan.outputs[output].table, Vec::new());
        for same in updates.chunk_by(|left, right| left.1 == right.1) {
            let change = |(row, _, copies): &Update| {
                buffer.clear();
                let rest = row.iter().take(if *is_unique { 0 } else { usize::MAX });
                key.iter()
                    .map(|&column| row.get(column))
                    .chain(rest)
                    .for_each(|own| own.sort_key(false, false, &mut buffer));
                (output, Row::new(&buffer), Box::from(&**row), *copies)
            };
            let mut changes: Vec<_> = same.iter().map(change).collect();
            self.pending.lock().changes.entry(same[0].1).or_default().append(&mut changes);
        }
        updates.iter().map(|(row, _, copies)| (row.len() + 2 * size_of::<(Row, Copies)>()) as isize * copies).sum()
    }

    /// All changes of the ticks before `frontier` have been collected.
    pub(crate) fn complete(&self, frontier: Tick) {
        let mut pending = self.pending.lock();
        let Some((_, reached)) = std::iter::from_fn(|| pending.ends.pop_front_if(|end| end.0 < frontier)).last() else {
            return;
        };
        let later = pending.changes.split_off(&frontier);
        let complete = std::mem::replace(&mut pending.changes, later);
        drop(pending);

        let mut changes = complete
            .into_values()
            .reduce(|mut all, mut more| {
                all.append(&mut more);
                all
            })
            .unwrap_or_default();
        changes.sort_unstable();
        changes.dedup_by(|next, first| {
            let is_same = (next.0, &next.1, &next.2) == (first.0, &first.1, &first.2);
            first.3 += if is_same { next.3 } else { 0 };
            is_same
        });
        changes.retain(|change| change.3 != 0);
        let (mut hidden, mut shown) = (self.hidden.lock(), None);
        if let Some(tables) = hidden.as_mut().or_else(|| shown.insert(self.shown.write()).as_mut()) {
            tables.apply(changes);
            tables.reached = reached;
        }
        drop(shown);
        self.changed.notify_waiters();
    }
}
