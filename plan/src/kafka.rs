//! How a source or sink reaches Kafka, and what an envelope can read of a message.

use std::fmt;
use std::time::Duration;

use arrow::datatypes::DataType;
use foldline_model::types::{self, BIGINT, TEXT};

use crate::document::{Entry, Section};
use crate::files::Location;
use crate::log::Archiving;
use crate::mistake::Problem;
use crate::saga::Provider;

/// Properties on which exactly-once delivery rests.
const FIXED: [&str; 13] = [
    "isolation.level",
    "auto.offset.reset",
    "enable.auto.commit",
    "auto.commit.enable",
    "enable.auto.offset.store",
    "enable.partition.eof",
    "enable.idempotence",
    "offset.store.method",
    "consume.callback.max.messages",
    "allow.auto.create.topics",
    "delivery.report.only.error",
    "bootstrap.servers",
    "metadata.broker.list",
];

#[derive(Clone, Default)]
pub struct Connection {
    pub brokers: String,
    /// For librdkafka. Values may be secrets.
    pub properties: Vec<(String, String)>,
}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.brokers)
    }
}

impl Connection {
    pub(crate) const KEYS: [&str; 2] = ["brokers", "properties"];

    pub(crate) fn read(section: &Section) -> Connection {
        let broker = |text: &str| match text.trim().is_empty() || text.contains('@') {
            true => Err(Problem::new(
                "this is not a broker's address",
                "write HOST:PORT, and put credentials in `properties`",
            )),
            false => Ok(text.trim().to_string()),
        };
        let brokers =
            section.require("brokers", "brokers = \"localhost:9092\"").map(Entry::one_or_more).unwrap_or_default();
        let brokers: Vec<_> = brokers.into_iter().filter_map(|entry| entry.parse(broker)).collect();
        let mut connection = Connection { brokers: brokers.join(","), properties: Vec::new() };
        section.entries("properties").into_iter().for_each(|entry| connection.add(entry.name.into(), entry));
        connection
    }

    /// TOML takes the dots of a name without quotes for nested tables.
    fn add(&mut self, name: String, entry: Entry) {
        if entry.is_table() {
            return entry.entries().into_iter().for_each(|inner| self.add(format!("{name}.{}", inner.name), inner));
        }
        if FIXED.contains(&name.trim_start_matches("topic.")) {
            entry.fail(format!("Foldline sets `{name}` itself"), "remove it");
        }
        self.properties.extend(entry.scalar().map(|value| (name, value)));
    }

    /// The same, for a client that sees the ends of open transactions too.
    pub fn uncommitted(&self) -> Connection {
        let mut connection = self.clone();
        connection.properties.push(("isolation.level".into(), "read_uncommitted".into()));
        connection
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.properties.iter().find(|property| property.0 == name).map(|property| &*property.1)
    }
}

pub(crate) fn topic_name(name: &str) -> Result<String, Problem> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    if (1..=249).contains(&name.len()) && name.chars().all(is_allowed) && !matches!(name, "." | "..") {
        return Ok(name.into());
    }
    Err(Problem::new(format!("{name:?} cannot name a topic"), "Kafka takes up to 249 letters, digits, dots, _ and -"))
}

/// The topics of a source.
#[derive(Clone, Debug)]
pub struct Topics {
    pub connection: Connection,
    pub names: Vec<String>,
    /// Where `foldline archive` keeps them.
    pub archive: Option<Location>,
    pub archive_interval: Duration,
    /// Whether to go on when records have been deleted unread.
    pub accept_expired: bool,
    /// Of the schemas of values in Avro.
    pub registry: Option<Provider>,
    /// For a log: how many its topic is to have.
    pub partitions: Option<usize>,
}

impl Topics {
    pub(crate) const KEYS: [&str; 5] = ["topics", "registry", "archive", "archive_interval", "accept_expired"];

    pub(crate) fn read(section: &Section) -> Topics {
        let mut names = Vec::new();
        for entry in section.require("topics", "topics = [\"orders\"]").map(Entry::one_or_more).unwrap_or_default() {
            match entry.parse(topic_name) {
                Some(name) if names.contains(&name) => {
                    entry.fail(format!("`{name}` is listed twice"), "list each topic once")
                }
                name => names.extend(name),
            }
        }
        Topics { registry: section.get("registry").map(Provider::read), ..Topics::named(names, section) }
    }

    pub(crate) fn named(names: Vec<String>, section: &Section) -> Topics {
        let (archive, archive_interval) = Archiving::read(section);
        Topics {
            connection: Connection::read(section),
            names,
            archive,
            archive_interval,
            accept_expired: section.get("accept_expired").and_then(Entry::boolean).unwrap_or(false),
            registry: None,
            partitions: None,
        }
    }
}

/// The column that has each value as JSON, where that is not how it was sent.
pub const DECODED: &str = "@message:decoded";

/// A part of a message other than its value.
#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Topic,
    Partition,
    Offset,
    Timestamp,
    Key,
    Header(String),
}

impl Attribute {
    const NAMED: [(&str, Attribute); 5] = [
        ("topic", Attribute::Topic),
        ("partition", Attribute::Partition),
        ("offset", Attribute::Offset),
        ("timestamp", Attribute::Timestamp),
        ("key", Attribute::Key),
    ];

    pub(crate) fn named(name: &str) -> Option<Attribute> {
        Attribute::NAMED.into_iter().find(|named| named.0 == name).map(|named| named.1)
    }

    /// The name of its column, which no member of a value shares. Header names keep their letter case.
    pub fn column(&self) -> String {
        match self {
            Attribute::Header(name) => {
                name.bytes().fold("@message:header ".into(), |column, byte| format!("{column}{byte:02x}"))
            }
            _ => format!(
                "@message:{}",
                Attribute::NAMED.iter().find(|named| named.1 == *self).map_or("", |named| named.0)
            ),
        }
    }

    pub fn of_column(column: &str) -> Option<Attribute> {
        let name = column.strip_prefix("@message:")?;
        let Some(digits) = name.strip_prefix("header ") else { return Attribute::named(name) };
        let byte = |start| u8::from_str_radix(digits.get(start..start + 2)?, 16).ok();
        String::from_utf8((0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?).ok().map(Attribute::Header)
    }

    pub(crate) fn data_type(&self) -> DataType {
        match self {
            Attribute::Partition | Attribute::Offset => BIGINT,
            Attribute::Timestamp => types::timestamp(),
            _ => TEXT,
        }
    }
}
