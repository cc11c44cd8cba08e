//! Sinks, and the tables that they are given.

use std::time::Duration;

use arrow::datatypes::DataType;
use foldline_model::types::{self, BIGINT, TEXT, fold_case};

use crate::aggregate::Aggregate;
use crate::declare::duration;
use crate::document::{Entry, Section};
use crate::files::Location;
use crate::kafka::{Connection, topic_name};
use crate::read_store::{self, ReadStore};
use crate::relation::{Input, Relation, Step};
use crate::sql::Catalog;
use crate::table::Table;

const DEFAULT_GRACE: Duration = Duration::from_secs(3600);
const DEFAULT_COMPACT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Sink {
    pub name: String,
    /// Positions in the plan's outputs.
    pub outputs: Vec<usize>,
    pub destination: Destination,
}

#[derive(Debug)]
pub enum Destination {
    Parquet(Folder),
    Store(ReadStore),
    /// With one topic for each of the sink's outputs, and the name from which those were made.
    Kafka {
        connection: Connection,
        topics: Vec<String>,
        pattern: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Parquet,
    Kafka,
    Store(read_store::Kind),
}

impl Kind {
    pub fn of(entry: Entry) -> (Kind, Section) {
        let stores = read_store::Kind::NAMED.map(|(name, kind)| (name, Kind::Store(kind)));
        let kind = entry.kind(&[&[("parquet", Kind::Parquet), ("kafka", Kind::Kafka)][..], &stores].concat());
        let keys = match kind {
            Kind::Parquet => &["url", "grace", "compact_interval"],
            Kind::Kafka => &["brokers", "properties", "topic"],
            Kind::Store(kind) => kind.keys(),
        };
        (kind, entry.section(&[&["type", "tables"][..], keys].concat()))
    }
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub location: Location,
    /// How long the files of a replaced commit stay, for queries that still read them.
    pub grace: Duration,
    /// How long appended changes may wait to be merged into their table.
    pub compact_interval: Duration,
}

#[derive(Debug)]
pub struct Output {
    pub table: Table,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Findings(Findings),
    Relation(Relation),
}

/// The findings tables. They are a plan's first outputs, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Findings {
    Gaps,
    Rejects,
    Breaks,
    Errors,
}

impl Findings {
    pub const ALL: [Findings; 4] = [Findings::Gaps, Findings::Rejects, Findings::Breaks, Findings::Errors];

    pub fn table(self) -> Table {
        let (name, columns, key) = match self {
            Findings::Gaps => {
                ("gaps", &["aggregate", "aggregate_id", "missing_version", "parked", "since"][..], vec![0, 1])
            }
            Findings::Rejects => (
                "rejects",
                &[
                    "reason",
                    "detail",
                    "resolved",
                    "aggregate",
                    "aggregate_id",
                    "version",
                    "event_id",
                    "source",
                    "position",
                    "raw",
                    "id",
                    "resolution",
                ][..],
                vec![3, 4, 5, 7, 8],
            ),
            Findings::Breaks => (
                "breaks",
                &["name", "key", "kind", "column_name", "expected", "actual", "since", "alarm"][..],
                vec![0, 1, 2, 3],
            ),
            Findings::Errors => ("errors", &["view", "detail", "key"][..], Vec::new()),
        };
        let field = |name: &&str| match *name {
            "missing_version" | "parked" | "version" => types::field(*name, BIGINT),
            "resolved" | "alarm" => types::field(*name, DataType::Boolean),
            "since" => types::field(*name, types::timestamp()),
            _ => types::field(*name, TEXT),
        };
        Table {
            name: format!("foldline_{name}"),
            fields: columns.iter().map(field).collect(),
            key,
            is_unique: self == Findings::Gaps,
        }
    }
}

impl Output {
    pub(crate) fn relation(&mut self) -> Option<&mut Relation> {
        if let Content::Relation(relation) = &mut self.content { Some(relation) } else { None }
    }
}

/// Whether a sink lists its tables, and all are among `chosen`.
pub(crate) fn keeps_to(entry: Entry, chosen: &[String]) -> bool {
    let is_chosen = |table: &Entry| table.string().is_some_and(|name| chosen.contains(&fold_case(&name)));
    entry.get("tables").is_some_and(|tables| tables.list().iter().all(is_chosen))
}

pub(crate) fn read_all(
    entries: &[Entry],
    pipeline: &str,
    aggregates: &[Aggregate],
    catalog: &Catalog,
) -> (Vec<Sink>, Vec<Output>) {
    let mut outputs: Vec<_> =
        Findings::ALL.map(|kind| Output { table: kind.table(), content: Content::Findings(kind) }).into();
    let mut sinks: Vec<Sink> = Vec::new();
    for &entry in entries {
        let (kind, section) = Kind::of(entry);
        let is_store = matches!(kind, Kind::Store(_));
        let names: Vec<_> = match section.get("tables") {
            Some(tables) => {
                tables.list().into_iter().filter_map(|entry| Some((entry, fold_case(&entry.string()?)))).collect()
            }
            None if is_store => Vec::new(),
            None => catalog.names_of(Input::is_usual).map(|name| (entry, name.clone())).collect(),
        };
        let mut chosen: Vec<_> =
            names.iter().filter_map(|(entry, name)| output(*entry, name, aggregates, catalog, &mut outputs)).collect();
        if kind == Kind::Parquet || (kind == Kind::Kafka && section.get("tables").is_none()) {
            chosen.extend(0..Findings::ALL.len());
        } else if names.is_empty() {
            entry.fail("the sink has no table", "list one or more in `tables`");
        }
        chosen.sort_unstable();
        chosen.dedup();
        let tables = chosen.iter().map(|&output| &outputs[output].table);
        let destination = match kind {
            Kind::Parquet => folder(&section).map(Destination::Parquet),
            Kind::Kafka => Some(topics(&section, pipeline, tables)),
            Kind::Store(kind) => {
                tables.for_each(|table| read_store::check_table(section.get("tables").unwrap_or(entry), table));
                Some(Destination::Store(ReadStore::read(kind, &section, pipeline)))
            }
        };
        sinks.extend(destination.map(|destination| Sink { name: entry.name.into(), outputs: chosen, destination }));
    }
    (sinks, outputs)
}

fn folder(section: &Section) -> Option<Folder> {
    let time = |key, default| section.get(key).and_then(|entry| entry.parse(duration)).unwrap_or(default);
    let (grace, compact_interval) = (time("grace", DEFAULT_GRACE), time("compact_interval", DEFAULT_COMPACT_INTERVAL));
    Some(Folder { location: Location::read(section.require("url", "url = \"out\"")?)?, grace, compact_interval })
}

fn topics<'a>(section: &Section, pipeline: &str, tables: impl ExactSizeIterator<Item = &'a Table>) -> Destination {
    let entry = section.get("topic").unwrap_or(section.entry);
    let pattern = section.get("topic").and_then(Entry::string).unwrap_or_else(|| format!("{pipeline}.{{table}}"));
    if tables.len() > 1 && !pattern.contains("{table}") {
        entry.fail("several tables would share this topic", "put {table} in its name, or list one table in `tables`");
    }
    let topic = |table: &Table| {
        let name = topic_name(&pattern.replace("{table}", &table.name));
        name.map_err(|problem| entry.fail(problem.message, problem.hint)).ok()
    };
    Destination::Kafka { connection: Connection::read(section), topics: tables.filter_map(topic).collect(), pattern }
}

/// The position of the named table among `outputs`, to which it is added if it is new.
pub(crate) fn output(
    entry: Entry,
    name: &str,
    aggregates: &[Aggregate],
    catalog: &Catalog,
    outputs: &mut Vec<Output>,
) -> Option<usize> {
    if let Some(known) = outputs.iter().position(|output| output.table.name == name) {
        return Some(known);
    }
    let listing = entry.check(catalog.find(name))??;
    let (mut relation, fields) = entry.check(listing.select_all(aggregates))?;
    let key = listing.shown_key.clone();
    if matches!(listing.input, Input::Events(_)) {
        let types = relation.types.clone();
        relation = relation.then(Step::Check { key: key.clone() }, types);
    }
    outputs.push(Output {
        table: Table { name: name.into(), is_unique: listing.is_unique, fields, key },
        content: Content::Relation(relation),
    });
    Some(outputs.len() - 1)
}
