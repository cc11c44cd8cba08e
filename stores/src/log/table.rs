//! A log in the tables of a SQL database.

use std::path::Path;

use foldline_model::Datum;
use foldline_plan::log::Database;

use super::backup::{Content, EVENTS, Entry};
use super::postgres::Postgres;
use super::sql::{Found, Sql, number, optional_text, text};
use super::sqlite::Sqlite;
use super::{Event, FORMAT_VERSION, Group, Log, LogError, PAGE_EVENTS, Snapshot, Stream, audit, tail};
use crate::series::token;

const DEFINITIONS: &str = r#"
CREATE TABLE {foldline} (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE {events} (
  global_seq {serial} PRIMARY KEY, stream_type TEXT NOT NULL, stream_id TEXT NOT NULL, version BIGINT NOT NULL,
  event_id TEXT NOT NULL, event_type TEXT NOT NULL, event_schema BIGINT NOT NULL, payload {json} NOT NULL,
  metadata {json} NOT NULL, occurred_at {time} NOT NULL, idempotency_key TEXT, UNIQUE (stream_id, stream_type, version));
CREATE UNIQUE INDEX "{name}_receipts" ON {events} (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE TABLE {outbox} (global_seq BIGINT PRIMARY KEY, state TEXT, error TEXT);
CREATE INDEX "{name}_set_aside" ON {outbox} (state) WHERE state IS NOT NULL;
CREATE TABLE {audit} (
  seq {serial} PRIMARY KEY, recorded_at {time} NOT NULL, class TEXT NOT NULL, outcome TEXT NOT NULL,
  command_id TEXT NOT NULL, command TEXT NOT NULL, stream_type TEXT NOT NULL, stream_id TEXT, actor TEXT,
  correlation_id TEXT, causation_id TEXT, request TEXT, detail TEXT, first_version BIGINT, last_version BIGINT);
CREATE TABLE {retention} (class TEXT PRIMARY KEY, cutoff {time} NOT NULL, purged_to BIGINT NOT NULL);
CREATE TABLE {snapshots} (
  stream_id TEXT NOT NULL, stream_type TEXT NOT NULL, version BIGINT NOT NULL, fingerprint TEXT NOT NULL,
  state TEXT NOT NULL, PRIMARY KEY (stream_id, stream_type));"#;

/// The columns of [`event`], before the rest of a query.
macro_rules! select_events {
    ($rest:literal) => {
        concat!(
            "SELECT global_seq, stream_type, stream_id, version, event_id, event_type, event_schema, payload, metadata, occurred_at",
            $rest
        )
    };
}
pub(super) use select_events;

/// `stream` spares making one, where it is known.
pub(super) fn event(row: &[Datum], stream: Option<&Stream>) -> Event {
    Event {
        seq: number(row[0]),
        stream: stream.cloned().unwrap_or_else(|| Stream { kind: text(row[1]).into(), id: text(row[2]).into() }),
        version: number(row[3]),
        id: text(row[4]),
        event_type: text(row[5]),
        schema_version: number(row[6]),
        payload: text(row[7]),
        metadata: serde_json::from_slice(row[8].as_bytes().unwrap_or_default()).unwrap_or_default(),
        occurred_at: number(row[9]),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    /// Only its events are read, and it may be another program's table.
    Source,
    Existing,
    /// It is created if there is none.
    Writer {
        has_outbox: bool,
    },
}

pub struct TableLog {
    pub(super) sql: Box<dyn Sql>,
    /// How messages name it.
    pub name: String,
    pub(super) id: String,
    pub(super) salt: Option<String>,
    /// Whether Foldline has made it.
    pub is_own: bool,
    has_outbox: bool,
    is_held: bool,
    /// Whether this connection has appended events, after which no restore can begin in its tables.
    has_appended: bool,
    pub(super) settled: i64,
}

fn key(stream: &Stream) -> [Datum<'_>; 2] {
    [Datum::text(&stream.id), Datum::text(&stream.kind)]
}

impl TableLog {
    pub fn open(database: &Database, opening: Opening) -> Result<TableLog, LogError> {
        match database {
            Database::Embedded(path) => TableLog::open_file(path, true, opening),
            Database::Postgres(place) => TableLog::new(Box::new(Postgres::open(place)?), database.to_string(), opening),
        }
    }

    /// Unless it `is_durable`, a power cut can take its last commits.
    pub fn open_file(path: &Path, is_durable: bool, opening: Opening) -> Result<TableLog, LogError> {
        let name = path.display().to_string();
        if let (Opening::Writer { .. }, Some(folder)) = (opening, path.parent()) {
            let failed = |error: std::io::Error| LogError::Failed {
                log: name.clone(),
                cause: error.to_string(),
                may_pass: false,
            };
            std::fs::create_dir_all(folder).map_err(failed)?;
        } else if !path.exists() {
            return Err(TableLog::absent(&name));
        }
        TableLog::new(Box::new(Sqlite::open(path, is_durable)?), name, opening)
    }

    fn absent(name: &str) -> LogError {
        let hint = "`foldline serve` creates one; give other commands the same --data";
        LogError::Refused { message: format!("there is no log at {name}"), hint }
    }

    fn new(sql: Box<dyn Sql>, name: String, opening: Opening) -> Result<TableLog, LogError> {
        let has_outbox = opening == Opening::Writer { has_outbox: true };
        let mut log = TableLog {
            sql,
            name,
            id: String::new(),
            salt: None,
            is_own: true,
            has_outbox,
            is_held: false,
            has_appended: false,
            settled: 0,
        };
        if matches!(opening, Opening::Writer { .. }) && log.sql.find()? == Found::Nothing {
            log.transaction(|log| {
                if log.sql.find()? == Found::Nothing {
                    log.sql.create(DEFINITIONS)?;
                    let settings =
                        [("format", FORMAT_VERSION.to_string()), ("id", token() + &token()), ("lease", String::new())];
                    settings.iter().try_for_each(|(name, value)| log.set(name, value))?;
                }
                Ok(())
            })?;
        }
        log.id = log.identify()?;
        if !log.is_own && opening != Opening::Source {
            let message = format!("{} was not made by Foldline, which can only read it", log.name);
            return Err(LogError::Refused { message, hint: "give the commands' log another `table` or `schema`" });
        }
        log.salt = log.is_own.then(|| log.setting("salt")).transpose()?.flatten();
        Ok(log)
    }

    /// The id of the log that is there now.
    pub fn identify(&mut self) -> Result<String, LogError> {
        match self.sql.find()? {
            Found::Nothing => Err(TableLog::absent(&self.name)),
            Found::Foreign(id) => {
                self.is_own = false;
                Ok(id)
            }
            Found::Own => match self.setting("format")?.unwrap_or_default() {
                format if format == FORMAT_VERSION.to_string() => Ok(self.setting("id")?.unwrap_or_default()),
                format => Err(LogError::newer_format(&self.name, format)),
            },
        }
    }

    pub fn setting(&mut self, name: &str) -> Result<Option<String>, LogError> {
        let (mut value, query) = (None, "SELECT value FROM {foldline} WHERE name = $1");
        self.sql.run(query, &[Datum::text(name)], &mut |row| value = optional_text(row[0])).map(|_| value)
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), LogError> {
        let statement =
            "INSERT INTO {foldline} VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        self.sql.execute(statement, &[name, value].map(Datum::text)).map(drop)
    }

    /// After an error the log must be recovered.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut TableLog) -> Result<T, LogError>) -> Result<T, LogError> {
        self.hold()?;
        self.is_held = false;
        let is_connected = |error: &LogError| !error.may_pass() || error.is_before_commit();
        let value = work(self).inspect_err(|error| drop(is_connected(error).then(|| self.sql.script("ROLLBACK"))))?;
        self.sql.script("COMMIT").map(|()| value)
    }

    pub fn mark_stale(&mut self, group: &mut Group) -> Result<(), LogError> {
        let keys: Vec<_> = group.changes.iter().flat_map(|change| key(&change.stream)).collect();
        let mut versions = vec![0; group.changes.len()];
        let query =
            "SELECT version FROM {events} WHERE stream_id = $1 AND stream_type = $2 ORDER BY version DESC LIMIT 1";
        self.sql.run_each(query, 2, &keys, &mut |run, row| versions[run] = number(row[0]))?;
        group
            .changes
            .iter_mut()
            .zip(versions)
            .for_each(|(change, now)| change.is_stale = change.expected_version != now.max(change.floor));
        Ok(())
    }

    /// The events have their numbers.
    pub fn insert_events(&mut self, events: &[&Event]) -> Result<(), LogError> {
        let json = |event: &&Event| serde_json::to_string(&event.metadata).expect("metadata has only text keys");
        let metadata: Vec<_> = events.iter().map(json).collect();
        let mut values = Vec::with_capacity(11 * events.len());
        for (event, metadata) in events.iter().zip(&metadata) {
            values.extend([event.seq, event.version, event.schema_version, event.occurred_at].map(Datum::Int));
            values.extend(key(&event.stream));
            values.extend([&event.id, &event.event_type, &event.payload, metadata].map(|text| Datum::text(text)));
            values.push(Datum::optional(event.metadata.idempotency_key.as_deref()));
        }
        let statement =
            "INSERT INTO {events} (global_seq, version, event_schema, occurred_at, stream_id, stream_type, event_id,
            event_type, payload, metadata, idempotency_key) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        self.sql.run_each(statement, 11, &values, &mut |_, _| {})
    }

    pub fn insert_snapshots(&mut self, group: &Group) -> Result<(), LogError> {
        let mut values = Vec::new();
        for Snapshot { stream, version, fingerprint, state } in group.all_snapshots() {
            values.extend(key(stream).into_iter().chain([
                Datum::Int(*version),
                Datum::text(fingerprint),
                Datum::text(state),
            ]));
        }
        let statement = "INSERT INTO {snapshots} VALUES ($1, $2, $3, $4, $5) ON CONFLICT (stream_id, stream_type)
            DO UPDATE SET version = excluded.version, fingerprint = excluded.fingerprint, state = excluded.state";
        self.sql.run_each(statement, 5, &values, &mut |_, _| {})
    }
}

impl Log for TableLog {
    fn id(&self) -> &str {
        &self.id
    }

    fn salt(&self) -> &str {
        self.salt.as_ref().unwrap_or(&self.id)
    }

    fn hold(&mut self) -> Result<(), LogError> {
        if std::mem::replace(&mut self.is_held, true) {
            Ok(())
        } else {
            self.sql.begin().inspect_err(|_| self.is_held = false)
        }
    }

    fn recover(&mut self) -> Result<(), LogError> {
        (self.is_held, self.has_appended, self.settled) = (false, false, 0);
        self.sql.reconnect()?;
        if self.identify()? == self.id { Ok(()) } else { Err(LogError::Replaced(self.name.clone())) }
    }

    fn append(&mut self, group: &mut Group) -> Result<(), LogError> {
        self.transaction(|log| {
            log.mark_stale(group)?;
            let count = group.events().count();
            // Tables that were dropped and made again have another sequence, so drawing numbers fails in them.
            if !log.has_appended || count == 0 {
                log.admit()?;
            }
            if count > 0 {
                group.number_events(log.sql.next_numbers(count)?);
                log.insert_events(&group.events().collect::<Vec<_>>())?;
            }
            if log.has_outbox {
                let numbers: Vec<_> = group.events().map(|event| Datum::Int(event.seq)).collect();
                log.sql.run_each("INSERT INTO {outbox} (global_seq) VALUES ($1)", 1, &numbers, &mut |_, _| {})?;
            }
            log.insert_audit(group.audit_rows())?;
            log.insert_snapshots(group)
        })?;
        self.has_appended |= group.events().next().is_some();
        tail::ring();
        Ok(())
    }

    fn events(&mut self, after: &[(&Stream, i64)], take: &mut dyn FnMut(usize, Event)) -> Result<(), LogError> {
        let mut values = Vec::with_capacity(4 * after.len());
        for (stream, version) in after {
            values.extend(key(stream).into_iter().chain([*version, version + PAGE_EVENTS as i64].map(Datum::Int)));
        }
        let query = select_events!(
            " FROM {events} WHERE stream_id = $1 AND stream_type = $2 AND version > $3 AND version <= $4 ORDER BY version"
        );
        self.sql.run_each(query, 4, &values, &mut |run, row| take(run, event(row, Some(after[run].0))))
    }

    fn events_after(&mut self, seq: i64) -> Result<Vec<Event>, LogError> {
        let event = |entry: Entry| if let Content::Event(event) = entry.content { Some(event) } else { None };
        Ok(self.entries(EVENTS, seq..i64::MAX)?.into_iter().filter_map(event).collect())
    }

    fn snapshots(&mut self, streams: &[&Stream]) -> Result<Vec<Option<Snapshot>>, LogError> {
        let (mut found, keys) = (vec![None; streams.len()], streams.iter().copied().flat_map(key).collect::<Vec<_>>());
        let query =
            "SELECT version, fingerprint, state FROM {snapshots} WHERE stream_id = $1 AND stream_type = $2 LIMIT 1";
        self.sql.run_each(query, 2, &keys, &mut |run, row| {
            let stream = streams[run].clone();
            found[run] =
                Some(Snapshot { stream, version: number(row[0]), fingerprint: text(row[1]), state: text(row[2]) });
        })?;
        Ok(found)
    }

    fn receipts(&mut self, keys: &[&str]) -> Result<Vec<Option<Event>>, LogError> {
        let (mut found, keys) = (vec![None; keys.len()], keys.iter().copied().map(Datum::text).collect::<Vec<_>>());
        let query = select_events!(" FROM {events} WHERE idempotency_key = $1 LIMIT 1");
        self.sql.run_each(query, 1, &keys, &mut |run, row| found[run] = Some(event(row, None))).map(|()| found)
    }

    fn audit(&mut self, filter: &audit::Filter, after: Option<&str>, limit: usize) -> Result<audit::Page, LogError> {
        self.select_audit(filter, after, limit)
    }

    fn purge(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        self.admit()?;
        self.purge_audit(class, cutoff)
    }
}
