//! The event log that commands append to.
//!
//! Invariants of every [`Log`]:
//! - A stream's versions start at 1, or go on from an archive's, and have no gap. A change is stored only if its stream is at the expected version.
//! - A change's events, outbox rows, audit rows and snapshot are stored together or not at all, and durably.
//! - After an error, an append may or may not have happened. After [`Log::recover`], reading tells which.
//! - No writer appends to a log from the start of a restore into it until that has verified what it loaded.

pub mod audit;
pub mod backup;
mod event;
pub mod outbox;
pub mod postgres;
pub mod restore;
mod sql;
mod sqlite;
mod table;
pub mod tail;
pub mod versioned;

pub use self::event::{Event, Metadata, Stream, Trigger};
pub use self::table::{Opening, TableLog};
use crate::kafka::KafkaError;

/// Of a log's tables, and of its messages in Kafka.
pub const FORMAT_VERSION: i64 = 1;
/// How many of a stream's events one call reads.
pub const PAGE_EVENTS: usize = 4096;

/// Why a log that is behind the fence of a restore refuses.
pub const RESTORING: &str = "the log is being restored, and takes no command until that has finished";

/// An aggregate's state at one version. The log does not look into it.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub stream: Stream,
    pub version: i64,
    pub fingerprint: String,
    pub state: String,
}

/// What some commands have decided about one stream. Without events it still verifies the version.
#[derive(Clone, Debug)]
pub struct Change {
    pub stream: Stream,
    pub expected_version: i64,
    /// The version that the stream has while the log has none of its events.
    pub floor: i64,
    pub events: Vec<Event>,
    pub audit: Vec<audit::Row>,
    pub snapshot: Option<Snapshot>,
    /// Set by the append if the stream was at another version, and nothing of the change has been stored.
    pub is_stale: bool,
}

/// One commit. No stream has two changes in it.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub changes: Vec<Change>,
    /// Those that depend on no change.
    pub audit: Vec<audit::Row>,
    pub snapshots: Vec<Snapshot>,
}

impl Group {
    fn fresh(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| !change.is_stale)
    }

    /// These three give what is to be stored.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.fresh().flat_map(|change| &change.events)
    }

    pub fn audit_rows(&self) -> impl Iterator<Item = &audit::Row> {
        self.audit.iter().chain(self.fresh().flat_map(|change| &change.audit))
    }

    pub fn all_snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.snapshots.iter().chain(self.fresh().flat_map(|change| &change.snapshot))
    }

    pub fn number_events(&mut self, numbers: impl IntoIterator<Item = i64>) {
        let events = self.changes.iter_mut().filter(|change| !change.is_stale).flat_map(|change| &mut change.events);
        events.zip(numbers).for_each(|(event, seq)| event.seq = seq);
    }
}

/// One partition of a log, for one thread.
pub trait Log: Send {
    /// Tells this log from any other, also from one that took its place.
    fn id(&self) -> &str;

    /// Goes into the ids that are derived from idempotency keys. A restored log has that of the log that it continues.
    fn salt(&self) -> &str {
        self.id()
    }

    /// Fails unless this process may append now. A writer calls it at least once a second.
    fn claim(&mut self) -> Result<(), LogError> {
        Ok(())
    }

    /// Keeps other writers out until the next append, which then finds nothing stale that is read from now on.
    fn hold(&mut self) -> Result<(), LogError> {
        Ok(())
    }

    /// Makes the log usable after an error, and sees to it that no earlier append of this writer can still commit.
    fn recover(&mut self) -> Result<(), LogError>;

    /// Marks the changes that are stale, stores the others, and gives their events a `seq`.
    fn append(&mut self, group: &mut Group) -> Result<(), LogError>;

    /// For each stream, up to [`PAGE_EVENTS`] events after that version, in order.
    fn events(&mut self, after: &[(&Stream, i64)], take: &mut dyn FnMut(usize, Event)) -> Result<(), LogError>;

    /// The first events of all streams after the number `seq`. None are given only if there are none.
    fn events_after(&mut self, seq: i64) -> Result<Vec<Event>, LogError>;

    fn snapshots(&mut self, streams: &[&Stream]) -> Result<Vec<Option<Snapshot>>, LogError>;

    /// For each idempotency key, the last event of the command that used it.
    fn receipts(&mut self, keys: &[&str]) -> Result<Vec<Option<Event>>, LogError>;

    /// Up to `limit` rows. `after` is the `next` of an earlier page.
    fn audit(&mut self, filter: &audit::Filter, after: Option<&str>, limit: usize) -> Result<audit::Page, LogError>;

    /// Deletes a class's audit rows from before `cutoff`, and records that if there were any.
    fn purge(&mut self, class: &str, cutoff: i64) -> Result<(), LogError>;
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot use {log}: {cause}")]
    Failed { log: String, cause: String, may_pass: bool },
    #[error("{log} cannot store a value: {cause}")]
    Unstorable { log: String, cause: String },
    #[error("{message}\n  hint: {hint}")]
    Refused { message: String, hint: &'static str },
    /// With the URL of that process, if it is known.
    #[error("another process writes this partition")]
    Elsewhere(Option<String>),
    #[error("{RESTORING}\n  hint: `foldline restore` without --follow finishes it, also after an interruption")]
    Restoring,
    #[error("{0} has been replaced by another log\n  hint: start again")]
    Replaced(String),
    #[error(transparent)]
    Kafka(#[from] KafkaError),
}

impl LogError {
    pub fn may_pass(&self) -> bool {
        match self {
            LogError::Failed { may_pass, .. } => *may_pass,
            LogError::Kafka(error) => error.may_pass(),
            LogError::Restoring => true,
            LogError::Unstorable { .. } | LogError::Refused { .. } | LogError::Elsewhere(_) | LogError::Replaced(_) => {
                false
            }
        }
    }

    /// Whether something that was to be stored is the cause.
    pub fn is_about_data(&self) -> bool {
        matches!(self, LogError::Unstorable { .. } | LogError::Kafka(KafkaError::Unsendable(_)))
    }

    /// Whether it is known that the append which met it has stored nothing.
    pub fn is_before_commit(&self) -> bool {
        matches!(self, LogError::Restoring | LogError::Replaced(_))
    }

    pub fn newer_format(log: &str, version: impl std::fmt::Display) -> LogError {
        let message = format!("{log} is in format {version}, which is newer than this program");
        LogError::Refused { message, hint: "upgrade Foldline" }
    }
}

/// Microseconds since 1970.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

/// A UUID that starts with the time, so that new ones lie together in an index.
pub fn new_id(time: i64) -> String {
    let id = uuid::Builder::from_unix_timestamp_millis(time as u64 / 1000, &rand::random()).into_uuid();
    id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).into()
}

/// A time in microseconds, as RFC 3339 text.
pub mod as_time {
    use chrono::{DateTime, SecondsFormat};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn text(time: i64) -> String {
        DateTime::from_timestamp_micros(time).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Micros, true)
    }

    pub fn serialize<S: Serializer>(time: &i64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&text(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
        let time = DateTime::parse_from_rfc3339(<&str>::deserialize(deserializer)?);
        time.map(|time| time.timestamp_micros()).map_err(de::Error::custom)
    }
}
