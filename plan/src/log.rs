//! Where a `log` source is kept and archived, and the outbox through which it reaches Kafka.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::declare::duration;
use crate::document::{Entry, Section};
use crate::files::Location;
use crate::kafka::{Connection, Topics, topic_name};
use crate::mistake::Problem;
use crate::source::Medium;

/// The envelope columns that a log adds to the standard ones, in this order.
pub(crate) const ENVELOPE: [&str; 2] = ["stream_type", "actor"];
const MOST_PARTITIONS: i64 = 256;
const DEFAULT_ARCHIVE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub enum Database {
    /// A SQLite file.
    Embedded(PathBuf),
    Postgres(Postgres),
}

#[derive(Clone)]
pub struct Postgres {
    /// It may hold a password.
    pub url: String,
    /// `None` leaves it to the connection's search path.
    pub schema: Option<String>,
    pub table: String,
    /// Certificates to trust beside the system's.
    pub ca: Option<PathBuf>,
}

impl fmt::Debug for Postgres {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let schema = self.schema.as_ref().map(|schema| format!("{schema}.")).unwrap_or_default();
        write!(out, "the PostgreSQL table {schema}{}", self.table)
    }
}

impl fmt::Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Database::Embedded(path) => path.display().fmt(out),
            Database::Postgres(postgres) => write!(out, "{postgres:?}"),
        }
    }
}

/// Where `foldline archive` copies a source to, and how often it commits.
#[derive(Clone, Debug)]
pub struct Archiving {
    pub location: Location,
    pub interval: Duration,
}

impl Archiving {
    const KEYS: [&str; 2] = ["archive", "archive_interval"];

    pub(crate) fn read(section: &Section) -> (Option<Location>, Duration) {
        let interval = section.get("archive_interval").and_then(|entry| entry.parse(duration));
        (section.get("archive").and_then(Location::read), interval.unwrap_or(DEFAULT_ARCHIVE_INTERVAL))
    }

    /// `medium` has been read from `section`.
    pub(crate) fn of(medium: &Medium, section: &Section) -> Option<Archiving> {
        let (location, interval) = match medium {
            Medium::Files(_) => return None,
            Medium::Kafka(topics) => (topics.archive.clone(), topics.archive_interval),
            Medium::Table(_) => Archiving::read(section),
        };
        Some(Archiving { location: location?, interval })
    }
}

/// The names of a log's other tables and indexes are made from its own, and PostgreSQL cuts one at 63 bytes.
fn identifier(name: &str) -> Result<String, Problem> {
    match (1..=48).contains(&name.len()) && !name.contains(['\0', '$', '{', '}']) {
        true => Ok(name.into()),
        false => Err(Problem::new("this cannot name a schema or a table", "use up to 48 bytes, and none of $ { }")),
    }
}

/// The keys that are given choose the kind of log.
pub(crate) fn read<'d>(entry: Entry<'d>, common: &[&str], data: &Path) -> (Medium, Section<'d>) {
    if entry.get("brokers").is_some() || entry.get("topic").is_some() {
        let section =
            entry.section(&[&Connection::KEYS[..], &["topic", "partitions"], &Archiving::KEYS, common].concat());
        let topic = section.require("topic", "topic = \"events\"").and_then(|entry| entry.parse(topic_name));
        let partitions = section.get("partitions").and_then(|entry| entry.count(1..=MOST_PARTITIONS));
        return (Medium::Kafka(Topics { partitions, ..Topics::named(topic.into_iter().collect(), &section) }), section);
    }
    let section = entry.section(&[&["url", "schema", "table", "ca", "brokers"][..], &Archiving::KEYS, common].concat());
    if section.get("url").is_none() {
        for stray in ["schema", "table", "ca"].into_iter().filter_map(|key| section.get(key)) {
            stray.fail(format!("`{}` belongs to a log in PostgreSQL", stray.name), "add its `url`, or remove this");
        }
        return (Medium::Table(Database::Embedded(data.join("log.sqlite"))), section);
    }
    (Medium::Table(Database::Postgres(Postgres::read(&section, "events"))), section)
}

impl Postgres {
    /// `table` is the one that it has unless the section names another.
    pub(crate) fn read(section: &Section, table: &str) -> Postgres {
        let check = |url: &str| match url.starts_with("postgres://") || url.starts_with("postgresql://") {
            true => Ok(url.to_string()),
            false => {
                Err(Problem::new("this is not a PostgreSQL URL", "write postgres://USER:${PASSWORD}@HOST/DATABASE"))
            }
        };
        let url = section.require("url", "url = \"postgres://USER:${PASSWORD}@HOST/DATABASE\"");
        Postgres {
            url: url.and_then(|url| url.parse(check)).unwrap_or_default(),
            schema: section.get("schema").and_then(|entry| entry.parse(identifier)),
            table: section.get("table").and_then(|entry| entry.parse(identifier)).unwrap_or(table.into()),
            ca: section.get("ca").and_then(Entry::string).map(|path| section.entry.folder().join(path)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Outbox {
    pub connection: Connection,
    pub topic: String,
    /// How often an event that the brokers refuse is tried before it becomes a dead letter.
    pub attempts: usize,
    /// How long a relay may be silent before another takes over.
    pub lease: Duration,
}

impl Outbox {
    pub(crate) fn read(entry: Entry) -> Outbox {
        let section = entry.section(&[&Connection::KEYS[..], &["topic", "attempts", "lease"]].concat());
        let topic = section.require("topic", "topic = \"events\"").and_then(|entry| entry.parse(topic_name));
        let lease = |text: &str| {
            let wrong = || Problem::new("a lease lasts from 100ms to 1h", "the default is \"10s\"");
            Some(duration(text)?).filter(|lease| (100..=3_600_000).contains(&lease.as_millis())).ok_or_else(wrong)
        };
        Outbox {
            connection: Connection::read(&section),
            topic: topic.unwrap_or_default(),
            attempts: section.get("attempts").and_then(|entry| entry.count(1..=20)).unwrap_or(5),
            lease: section.get("lease").and_then(|entry| entry.parse(lease)).unwrap_or(Duration::from_secs(10)),
        }
    }
}
