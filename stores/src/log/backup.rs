//! A log's events and audit rows as an archive keeps them, and how they are read from tables.
//!
//! Whoever adds to Foldline's own tables holds their lock, so numbers appear in order, and a gap is final.

use foldline_model::Datum;

use super::audit::{Row, select_audit};
use super::sql::number;
use super::table::{event, select_events};
use super::{Event, LogError, TableLog, versioned};
use crate::archive::Message;
use crate::position::TopicPosition;

/// The names that a log's tables have as topics.
pub const EVENTS: &str = "events";
pub const AUDIT: &str = "audit";

const PAGE_ROWS: i64 = 1024;
const PAGE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub enum Content {
    Event(Event),
    Audit(Row),
}

/// An event or an audit row, with its place. In a table, the offset is its number less one.
#[derive(Clone, Debug)]
pub struct Entry {
    pub partition: usize,
    pub offset: i64,
    /// In microseconds.
    pub time: i64,
    pub content: Content,
}

/// A message of which only the format is read.
#[derive(serde::Deserialize)]
struct Anything {}

impl Content {
    /// The error quotes nothing of the message.
    pub fn read(is_event: bool, offset: i64, value: &[u8]) -> Result<Content, String> {
        if !is_event {
            return versioned::decode(value).map(Content::Audit);
        }
        // The parser's own message can quote a value.
        let explain = |_| versioned::decode::<Anything>(value).err().unwrap_or("it lacks the members of one".into());
        Event::from_message(offset + 1, value).map(Content::Event).map_err(explain)
    }

    pub fn key(&self) -> &str {
        match self {
            Content::Event(event) => &event.stream.id,
            Content::Audit(row) => &row.command_id,
        }
    }

    pub fn value(&self) -> Result<Vec<u8>, LogError> {
        match self {
            Content::Audit(row) => Ok(versioned::encode(row)),
            Content::Event(event) => event.to_message().map_err(|_| LogError::Refused {
                message: format!(
                    "the payload of {} {}, version {}, is not JSON",
                    event.stream.kind, event.stream.id, event.version
                ),
                hint: "the log has been damaged or edited; restore it from an archive",
            }),
        }
    }
}

impl Entry {
    pub fn from_message(is_event: bool, message: &Message) -> Result<Entry, String> {
        let Message { partition, offset, time, .. } = *message;
        Ok(Entry { partition, offset, time, content: Content::read(is_event, offset, &message.value)? })
    }

    pub fn to_message(&self) -> Result<Message, LogError> {
        let Entry { partition, offset, time, ref content } = *self;
        Ok(Message { partition, offset, time, key: content.key().into(), value: content.value()? })
    }
}

/// A log's tables at one moment, between two of its commits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut {
    /// The last numbers.
    pub events: i64,
    pub audit: i64,
    /// No event before this number is in the outbox.
    pub unpublished_from: i64,
}

impl Cut {
    /// Of [`EVENTS`] or [`AUDIT`].
    pub fn end_of(&self, topic: &str) -> i64 {
        if topic == EVENTS { self.events } else { self.audit }
    }
}

impl TableLog {
    pub fn cut(&mut self) -> Result<Cut, LogError> {
        let query = "SELECT (SELECT max(global_seq) FROM {events}), (SELECT max(seq) FROM {audit}),
            (SELECT min(global_seq) FROM {outbox})";
        let mut cut = Cut::default();
        self.sql.run(query, &[], &mut |row| {
            let unpublished_from = if row[2].is_null() { number(row[0]) + 1 } else { number(row[2]) };
            cut = Cut { events: number(row[0]), audit: number(row[1]), unpublished_from };
        })?;
        Ok(cut)
    }

    /// The first entries of [`EVENTS`] or [`AUDIT`] that have these offsets. None are given only if there are none.
    pub fn entries(&mut self, topic: &str, offsets: std::ops::Range<i64>) -> Result<Vec<Entry>, LogError> {
        let query = match topic {
            EVENTS => {
                select_events!(" FROM {events} WHERE global_seq > $1 AND global_seq <= $2 ORDER BY global_seq LIMIT $3")
            }
            _ => select_audit!(" WHERE seq > $1 AND seq <= $2 ORDER BY seq LIMIT $3"),
        };
        let (mut entries, mut bytes) = (Vec::new(), 0);
        self.sql.run(query, &[offsets.start, offsets.end, PAGE_ROWS].map(Datum::Int), &mut |row| {
            if bytes < PAGE_BYTES {
                bytes += row.iter().filter_map(|value| value.as_bytes()).map(<[u8]>::len).sum::<usize>();
                let (time, content) = match topic {
                    EVENTS => (number(row[9]), Content::Event(event(row, None))),
                    _ => (number(row[1]), Content::Audit(Row::of(&row[1..]))),
                };
                entries.push(Entry { partition: 0, offset: number(row[0]) - 1, time, content });
            }
        })?;
        Ok(entries)
    }

    /// Whether the table goes on from a place up to which it was read. An audit row may have been purged since.
    pub fn reaches(&mut self, topic: &str, at: &TopicPosition) -> Result<bool, LogError> {
        let end = at.next[0];
        Ok(match self.entries(topic, end - 1..end)?.first() {
            Some(last) => at.last_time == Some(last.time),
            None => end == 0 || (topic == AUDIT && self.cut()?.audit > end),
        })
    }

    /// What the database finds wrong with its own files. PostgreSQL has no such check built in.
    pub fn flaws(&mut self) -> Result<Vec<String>, LogError> {
        self.sql.flaws()
    }
}
