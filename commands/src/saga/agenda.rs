//! The sagas that are open, and when each is due. One that waits costs an entry here, and no work.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use foldline_plan::Plan;
use foldline_stores::log::Event;
use serde::{Deserialize, Serialize};

use super::fact::{Fact, Kind, Status};
use super::progress::Progress;
use super::script::MISFIT;

/// What belongs to another runner is left to that one for this long, in microseconds.
const GRACE: i64 = 5_000_000;

/// Which sagas a runner takes at once.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub index: usize,
    pub of: usize,
}

impl Share {
    pub const ALL: Share = Share { index: 0, of: 1 };
}

/// A trigger whose saga has no event yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Start {
    pub subject: String,
    pub trigger_id: String,
    pub correlation_id: Option<String>,
    pub input: String,
}

/// What the agenda knows of a saga at one version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Standing {
    pub version: i64,
    pub status: Status,
    pub step: Option<Box<str>>,
    pub due: Option<i64>,
    /// Why it is parked.
    pub reason: Option<Box<str>>,
}

impl Standing {
    pub fn of(Progress { version, status, step, parked, .. }: Progress, due: Option<i64>) -> Standing {
        Standing { version, status, step: step.map(Into::into), due, reason: parked.map(|parked| parked.0.into()) }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Entry {
    standing: Standing,
    /// When it came to its step.
    since: i64,
    start: Option<Box<Start>>,
    lane: Option<Arc<str>>,
    /// Its place among the timers.
    #[serde(skip)]
    scheduled: Option<i64>,
}

/// Those of one saga of the plan.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Book {
    entries: HashMap<Arc<str>, Box<Entry>>,
    parked: usize,
    #[serde(skip)]
    timers: BTreeSet<(i64, Arc<str>)>,
    /// Those that a driver has.
    #[serde(skip)]
    busy: HashSet<Arc<str>>,
}

/// A saga that has not ended, or that still looks for a late success.
#[derive(Debug)]
pub struct Open<'a> {
    pub saga: usize,
    pub id: &'a str,
    pub status: Status,
    pub step: Option<&'a str>,
    pub since: i64,
    pub due: Option<i64>,
    pub reason: Option<&'a str>,
    /// Whether it is a reaction that waits for an earlier one.
    pub is_held: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Agenda {
    /// For each partition, the number and the id of the last event that it has.
    pub cursors: Vec<(i64, String)>,
    books: Vec<Book>,
    /// The reactions to one aggregate's events that go to one target, in the order of the events.
    lanes: HashMap<Arc<str>, VecDeque<(usize, Arc<str>)>>,
    #[serde(skip)]
    share: Option<Share>,
}

impl Agenda {
    pub fn new(plan: &Plan, partitions: usize) -> Agenda {
        let books = plan.service.sagas.iter().map(|_| Book::default()).collect();
        Agenda { cursors: vec![Default::default(); partitions], books, lanes: HashMap::new(), share: None }
    }

    /// From now on it keeps timers. Parked sagas are looked at once, since the pipeline file may fit them now.
    pub fn activate(&mut self, share: Share, now: i64) {
        self.share = Some(share);
        for saga in 0..self.books.len() {
            let entries = &mut self.books[saga].entries;
            let parked = entries.values_mut().filter(|entry| entry.standing.status == Status::Parked);
            parked.for_each(|entry| entry.standing.due = Some(0));
            entries.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.schedule(saga, id, now));
        }
    }

    pub fn len(&self) -> usize {
        self.books.iter().map(|book| book.entries.len()).sum()
    }

    /// Those that a runner may find to have ended: a trigger that is read after its saga's end, in another partition
    /// or as the second with that id, and an ended saga that has had a callback.
    pub fn unsure(&self, saga: usize) -> Vec<Arc<str>> {
        let is_unsure = |entry: &Entry| {
            entry.start.is_some() || (entry.standing.status.has_ended() && entry.standing.due == Some(0))
        };
        self.books[saga].entries.iter().filter(|own| is_unsure(own.1)).map(|own| own.0.clone()).collect()
    }

    pub fn parked(&self, saga: usize) -> usize {
        self.books[saga].parked
    }

    fn is_held(&self, saga: usize, id: &str, entry: &Entry) -> bool {
        let first = entry.lane.as_ref().and_then(|lane| self.lanes.get(lane)?.front());
        entry.standing.version == 0 && first.is_some_and(|first| (first.0, &*first.1) != (saga, id))
    }

    pub fn open(&self) -> impl Iterator<Item = Open<'_>> {
        let entries =
            self.books.iter().enumerate().flat_map(|(saga, book)| book.entries.iter().map(move |own| (saga, own)));
        entries.map(|(saga, (id, entry))| {
            let Standing { status, step, due, reason, .. } = &entry.standing;
            let (step, reason, is_held) = (step.as_deref(), reason.as_deref(), self.is_held(saga, id, entry));
            Open {
                saga,
                id,
                status: *status,
                step,
                since: entry.since,
                due: due.filter(|due| *due > 0),
                reason,
                is_held,
            }
        })
    }

    fn schedule(&mut self, saga: usize, id: &Arc<str>, earliest: i64) {
        let (Some(share), Some(entry)) = (self.share, self.books[saga].entries.get(id)) else { return };
        let is_own =
            share.of == 1 || crate::logs::partition(entry.lane.as_ref().unwrap_or(id), share.of) == share.index;
        let is_free = !self.is_held(saga, id, entry) && !self.books[saga].busy.contains(id);
        let overdue = |due: i64| if is_own { due } else { due.max(entry.since) + GRACE };
        let time = entry.standing.due.filter(|_| is_free).map(|due| overdue(due).max(earliest));
        let Book { entries, timers, .. } = &mut self.books[saga];
        let old = entries.get_mut(id).and_then(|entry| std::mem::replace(&mut entry.scheduled, time));
        old.map(|old| timers.remove(&(old, id.clone())));
        timers.extend(time.map(|time| (time, id.clone())));
    }

    fn remove(&mut self, saga: usize, id: &Arc<str>, now: i64) {
        let Some(entry) = self.books[saga].entries.remove(id) else { return };
        entry.scheduled.map(|time| self.books[saga].timers.remove(&(time, id.clone())));
        let Some((name, lane)) = entry.lane.and_then(|name| Some((name.clone(), self.lanes.get_mut(&name)?))) else {
            return;
        };
        lane.iter().position(|own| own.0 == saga && own.1 == *id).map(|place| lane.remove(place));
        match lane.front().cloned() {
            Some((saga, id)) => self.schedule(saga, &id, now),
            None => drop(self.lanes.remove(&name)),
        }
    }

    fn update(&mut self, saga: usize, id: &Arc<str>, standing: Standing, at: i64, now: i64) {
        let Book { entries, parked, .. } = &mut self.books[saga];
        let entry = entries.entry(id.clone()).or_default();
        if standing.version < entry.standing.version {
            return self.schedule(saga, id, now);
        }
        let is_parked = |standing: &Standing| usize::from(standing.status == Status::Parked);
        *parked = *parked + is_parked(&standing) - is_parked(&entry.standing);
        if entry.since == 0 || (&entry.standing.step, entry.standing.status) != (&standing.step, standing.status) {
            entry.since = at;
        }
        let has_ended = standing.status.has_ended() && standing.due.is_none();
        (entry.standing, entry.start) = (standing, None);
        if has_ended { self.remove(saga, id, now) } else { self.schedule(saga, id, now) }
    }

    fn note_own(&mut self, saga: usize, event: &Event, now: i64) {
        let known = self.books[saga].entries.get(&event.stream.id).map(|entry| &entry.standing);
        if known.is_some_and(|known| known.version >= event.version) {
            return;
        }
        let earlier = || Standing { version: event.version, due: Some(0), ..known.cloned().unwrap_or_default() };
        let standing = match Fact::read(event) {
            Ok(Fact { kind: Kind::Signalled, note }) => Standing { status: note.status, ..earlier() },
            Ok(Fact { kind, note }) => {
                // Another runner's pipeline file may be older than this one's.
                let may_fit = note.reason.as_ref().is_some_and(|reason| reason.starts_with(MISFIT));
                let goes_on = may_fit || matches!(note.status, Status::Running | Status::Compensating);
                let due = note.due_at.map(|time| time.0).or(goes_on.then_some(0));
                let reason = note.reason.filter(|_| kind == Kind::Parked).map(Into::into);
                Standing { version: event.version, status: note.status, step: note.step.map(Into::into), due, reason }
            }
            Err(_) => earlier(),
        };
        self.update(saga, &event.stream.id, standing, event.occurred_at, now);
    }

    /// Takes the next event of a partition.
    pub fn note(&mut self, plan: &Plan, event: Event, now: i64) {
        let sagas = &plan.service.sagas;
        if let Some(saga) = sagas.iter().position(|saga| *saga.name == *event.stream.kind) {
            self.note_own(saga, &event, now);
        }
        for trigger in event.metadata.triggers {
            let Some(saga) = sagas.iter().position(|saga| saga.name == trigger.name) else { continue };
            let id: Arc<str> = trigger.id.as_ref().unwrap_or(&event.id).as_str().into();
            let entry = self.books[saga].entries.entry(id.clone()).or_insert_with(|| {
                let (subject, trigger_id) = (event.stream.id.to_string(), event.id.clone());
                let correlation_id = event.metadata.correlation_id.clone();
                let start = Some(Box::new(Start { subject, trigger_id, correlation_id, input: trigger.input }));
                let standing = Standing { due: Some(0), ..Standing::default() };
                Box::new(Entry { standing, since: event.occurred_at, start, ..Entry::default() })
            });
            if sagas[saga].is_reaction && entry.lane.is_none() {
                let target = sagas[saga].steps[0].does().split('.').next().unwrap_or_default();
                let lane: Arc<str> = format!("{target}\n{}\n{}", event.stream.kind, event.stream.id).into();
                self.lanes.entry(entry.lane.insert(lane).clone()).or_default().push_back((saga, id.clone()));
            }
            self.schedule(saga, &id, now);
        }
    }

    /// When the next one is due that there is room for.
    pub fn next_due(&self, plan: &Plan) -> Option<i64> {
        let books =
            self.books.iter().zip(&plan.service.sagas).filter(|(book, saga)| book.busy.len() < saga.concurrency);
        books.filter_map(|(book, _)| Some(book.timers.first()?.0)).min()
    }

    /// One that is due, if there is room for it. It is the caller's until [`Agenda::hand_back`].
    pub fn take(&mut self, saga: usize, concurrency: usize, now: i64) -> Option<(Arc<str>, Option<Start>)> {
        let Book { entries, timers, busy, .. } = &mut self.books[saga];
        timers.first().filter(|first| first.0 <= now && busy.len() < concurrency)?;
        let (_, id) = timers.pop_first()?;
        let entry = entries.get_mut(&id)?;
        entry.scheduled = None;
        busy.insert(id.clone());
        Some((id, entry.start.as_deref().cloned()))
    }

    /// Without a standing, it is taken again, though not before `now`.
    pub fn hand_back(&mut self, saga: usize, id: &Arc<str>, standing: Option<Standing>, now: i64) {
        self.books[saga].busy.remove(id);
        // If it is gone, the log has shown its end.
        match standing.filter(|_| self.books[saga].entries.contains_key(id)) {
            Some(standing) => self.update(saga, id, standing, foldline_stores::log::now(), now),
            None => self.schedule(saga, id, now),
        }
    }
}
