//! What every log must do, and what a writer makes of one that fails.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use foldline::{Patience, Plan};
use foldline_commands::{Call, Front, Logs, Meters, Ownership, Reason};
use foldline_stores::log::audit::{Filter, Page, Row};
use foldline_stores::log::{self, Change, Event, Group, Log, LogError, Metadata, PAGE_EVENTS, Snapshot, Stream};

use crate::support::project::Project;
use crate::support::service::{BANK, Kind, on_each_log};

on_each_log!(
    a_change_is_stored_whole_and_only_at_its_version,
    the_audit_trail_is_paged_filtered_and_purged_by_class,
    an_unknown_outcome_is_resolved_by_reading,
);

fn open(kind: Kind) -> (Project, Arc<Logs>, Box<dyn Log>) {
    let project = Project::new(&kind.keep(BANK));
    let logs = Arc::new(Logs::open(&Arc::new(Plan::load(&project.path("pipeline.toml")).unwrap()), true).unwrap());
    let writer = logs.writers(&Ownership::default()).unwrap().remove(0);
    (project, logs, writer)
}

fn stream(id: &str) -> Stream {
    Stream { kind: "account".into(), id: id.into() }
}

fn row(class: &str, id: &str, recorded_at: i64) -> Row {
    Row {
        recorded_at,
        class: class.into(),
        command_id: log::new_id(recorded_at),
        stream_id: Some(id.into()),
        ..Row::default()
    }
}

fn change(id: &str, expected_version: i64, events: usize) -> Change {
    let event = |version| Event {
        seq: 0,
        stream: stream(id),
        version,
        id: log::new_id(log::now()),
        event_type: "Moved".into(),
        schema_version: 1,
        occurred_at: log::now(),
        payload: r#"{"amount":9007199254740993.01,"memo":"é\u0000'\""}"#.into(),
        metadata: Metadata {
            actor: Some("a'b".into()),
            idempotency_key: Some(format!("{id} {version}")),
            ..Metadata::default()
        },
    };
    let (version, fingerprint) = (expected_version + events as i64, "rules".into());
    Change {
        stream: stream(id),
        expected_version,
        floor: 0,
        events: (expected_version + 1..=version).map(event).collect(),
        audit: vec![row("accepted", id, log::now())],
        snapshot: Some(Snapshot { stream: stream(id), version, fingerprint, state: "state".into() }),
        is_stale: false,
    }
}

fn append(log: &mut dyn Log, changes: Vec<Change>) -> Vec<Change> {
    let mut group = Group { changes, ..Group::default() };
    log.append(&mut group).unwrap();
    group.changes
}

fn events(log: &mut dyn Log, id: &str, after: i64) -> Vec<Event> {
    let mut events = Vec::new();
    log.events(&[(&stream("nobody"), 0), (&stream(id), after)], &mut |index, event| events.push((index, event)))
        .unwrap();
    events.into_iter().inspect(|own| assert_eq!(own.0, 1)).map(|own| own.1).collect()
}

fn trail(log: &mut dyn Log, filter: &Filter) -> Vec<Row> {
    let (mut rows, mut after) = (Vec::new(), None);
    loop {
        let page = log.audit(filter, after.as_deref(), 2).unwrap();
        assert!(page.rows.len() <= 2);
        rows.extend(page.rows);
        after = page.next;
        if after.is_none() {
            return rows;
        }
    }
}

fn a_change_is_stored_whole_and_only_at_its_version(kind: Kind) {
    let (_project, logs, mut log) = open(kind);
    let first = append(&mut *log, vec![change("a", 0, 2), change("b'; --", 0, 1), change("long", 0, PAGE_EVENTS + 1)]);
    let changes =
        vec![change("a", 1, 3), change("b'; --", 1, 1), change("c", 1, 1), change("long", 7, 0), change("d", 0, 0)];
    let second = append(&mut *log, changes);
    assert_eq!(second.iter().map(|change| change.is_stale).collect::<Vec<_>>(), [true, false, true, true, false]);
    assert!(second[1].events[0].seq > first[2].events[PAGE_EVENTS].seq);

    log.recover().unwrap();
    let check = |log: &mut dyn Log| {
        assert_eq!(events(log, "a", 0), first[0].events);
        assert_eq!(events(log, "b'; --", 1), second[1].events);
        assert_eq!(events(log, "c", 0), []);
        assert_eq!([events(log, "long", 0), events(log, "long", PAGE_EVENTS as i64)].concat(), first[2].events);
        assert_eq!(log.receipts(&["a 3", "a 2"]).unwrap(), [None, Some(first[0].events[1].clone())]);
        assert_eq!(log.snapshots(&[&stream("c"), &stream("a")]).unwrap(), [None, first[0].snapshot.clone()]);
        let audited =
            first.iter().chain(&second).filter(|change| !change.is_stale).map(|change| change.audit[0].clone());
        assert_eq!(trail(log, &Filter::default()), audited.collect::<Vec<_>>());
        Ok(log.id().to_string())
    };
    assert_eq!(check(&mut *log).unwrap(), logs.with(0, check).unwrap());

    // A second writer sees all that the first has appended, and the first cannot append behind its back.
    let mut other = logs.writers(&Ownership::default()).unwrap().remove(0);
    assert!(!append(&mut *other, vec![change("a", 2, 1)])[0].is_stale);
    let mut late = Group { changes: vec![change("a", 2, 1)], ..Group::default() };
    assert!(log.append(&mut late).is_err() || late.changes[0].is_stale);
    assert_eq!(logs.with(0, |log| Ok(events(log, "a", 0).len())).unwrap(), 3);
}

fn the_audit_trail_is_paged_filtered_and_purged_by_class(kind: Kind) {
    let (_project, logs, mut log) = open(kind);
    let mut write = |names: &[(&str, &str)]| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        let audit = names.iter().map(|(class, id)| row(class, id, log::now())).collect();
        log.append(&mut Group { audit, ..Group::default() }).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5));
        log::now()
    };
    let cutoff = write(&[("accepted", "a"), ("refused", "b"), ("refused", "a"), ("closings", "c")]);
    write(&[("refused", "d"), ("accepted", "a")]);
    let ids = |filter: Filter| {
        let rows = logs.with(0, |log| Ok(trail(log, &filter))).unwrap();
        crate::support::sorted(
            rows.iter().map(|row| format!("{} {}", row.class, row.stream_id.as_deref().unwrap_or("-"))).collect(),
        )
    };
    let column = Row::COLUMNS.iter().position(|name| *name == "stream_id").unwrap();
    assert_eq!(
        ids(Filter { equal: vec![(column, "a".into())], until: Some(cutoff), since: None }),
        ["accepted a", "refused a"]
    );
    (0..2).for_each(|_| logs.with(0, |log| log.purge("refused", cutoff)).unwrap());
    assert_eq!(ids(Filter::default()), ["accepted a", "accepted a", "closings c", "purges -", "refused d"]);
}

#[derive(Clone, Copy)]
enum Fault {
    BeforeCommit,
    AfterCommit,
}

/// A real log, whose next appends of events go wrong as they are told to.
struct Faulty(Box<dyn Log>, Receiver<Fault>);

impl Log for Faulty {
    fn id(&self) -> &str {
        self.0.id()
    }

    fn claim(&mut self) -> Result<(), LogError> {
        self.0.claim()
    }

    fn recover(&mut self) -> Result<(), LogError> {
        self.0.recover()
    }

    fn append(&mut self, group: &mut Group) -> Result<(), LogError> {
        let fault = group.events().next().and_then(|_| self.1.try_recv().ok());
        match fault {
            None => return self.0.append(group),
            Some(Fault::AfterCommit) => self.0.append(&mut group.clone())?,
            Some(Fault::BeforeCommit) => {}
        }
        Err(LogError::Failed { log: "the log".into(), cause: "timed out".into(), may_pass: true })
    }

    fn events(&mut self, after: &[(&Stream, i64)], take: &mut dyn FnMut(usize, Event)) -> Result<(), LogError> {
        self.0.events(after, take)
    }

    fn events_after(&mut self, seq: i64) -> Result<Vec<Event>, LogError> {
        self.0.events_after(seq)
    }

    fn snapshots(&mut self, streams: &[&Stream]) -> Result<Vec<Option<Snapshot>>, LogError> {
        self.0.snapshots(streams)
    }

    fn receipts(&mut self, keys: &[&str]) -> Result<Vec<Option<Event>>, LogError> {
        self.0.receipts(keys)
    }

    fn audit(&mut self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page, LogError> {
        self.0.audit(filter, after, limit)
    }

    fn purge(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        self.0.purge(class, cutoff)
    }
}

fn an_unknown_outcome_is_resolved_by_reading(kind: Kind) {
    let ((_project, logs, log), (faults, planned)) = (open(kind), mpsc::channel());
    let front = Front::start(&logs, vec![Box::new(Faulty(log, planned))], &Meters::default(), &Patience::endless());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let send = |planned: &[Fault]| {
        planned.iter().for_each(|fault| faults.send(*fault).unwrap());
        runtime.block_on(front.submit(&Call { aggregate_id: Some("a"), body: br#"{"amount": 1}"#, ..Call::default() }))
    };
    let receipts =
        [send(&[Fault::AfterCommit]), send(&[Fault::BeforeCommit]), send(&[Fault::BeforeCommit, Fault::AfterCommit])];
    assert_eq!(send(&[Fault::BeforeCommit; 2]).unwrap_err().reason, Reason::Failed);
    let receipts: Vec<_> = receipts.into_iter().chain([send(&[])]).map(Result::unwrap).collect();
    front.stop();

    let (stored, rows) = logs.with(0, |log| Ok((events(log, "a", 0), trail(log, &Filter::default())))).unwrap();
    let of_events: Vec<_> = stored.iter().map(|event| (event.version, event.seq, &event.metadata.command_id)).collect();
    assert_eq!(
        of_events,
        receipts.iter().map(|own| (own.version, own.position.seq, &own.command_id)).collect::<Vec<_>>()
    );
    let outcomes = crate::support::sorted(rows.into_iter().map(|row| row.outcome).collect());
    assert_eq!(outcomes, ["accepted", "accepted", "accepted", "accepted", "failed"]);
}
