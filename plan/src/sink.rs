//! Sinks, and the tables that they are given.

use std::time::Duration;

use arrow::datatypes::DataType;
use foldline_model::types::{self, BIGINT, TEXT, fold_case};

use crate::aggregate::Aggregate;
use crate::document::Entry;
use crate::files::Location;
use crate::mistake::Problem;
use crate::relation::{Input, Relation, Step};
use crate::source::Source;
use crate::sql::Catalog;
use crate::table::Table;

const DEFAULT_GRACE: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub struct Sink {
    pub name: String,
    pub location: Location,
    /// Positions in the plan's outputs.
    pub outputs: Vec<usize>,
    /// How long the files of a replaced commit stay, for queries that still read them.
    pub grace: Duration,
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
            Findings::Gaps => ("gaps", &["aggregate", "aggregate_id", "missing_version", "parked"][..], vec![0, 1]),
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
                ][..],
                vec![3, 4, 5, 7, 8],
            ),
            Findings::Breaks => {
                ("breaks", &["name", "key", "kind", "column_name", "expected", "actual"][..], vec![0, 1, 2, 3])
            }
            Findings::Errors => ("errors", &["view", "detail", "key"][..], Vec::new()),
        };
        let field = |name: &&str| match *name {
            "missing_version" | "parked" | "version" => types::field(*name, BIGINT),
            "resolved" => types::field(*name, DataType::Boolean),
            _ => types::field(*name, TEXT),
        };
        Table { name: format!("foldline_{name}"), fields: columns.iter().map(field).collect(), key }
    }
}

impl Output {
    pub(crate) fn relation(&mut self) -> Option<&mut Relation> {
        if let Content::Relation(relation) = &mut self.content { Some(relation) } else { None }
    }
}

pub(crate) fn read_all(
    entries: &[Entry],
    sources: &[Source],
    aggregates: &[Aggregate],
    catalog: &Catalog,
) -> (Vec<Sink>, Vec<Output>) {
    let mut outputs: Vec<_> =
        Findings::ALL.map(|kind| Output { table: kind.table(), content: Content::Findings(kind) }).into();
    let mut sinks: Vec<Sink> = Vec::new();
    for &entry in entries {
        let section = entry.section(&["type", "url", "tables", "grace"]);
        section.require("type", "type = \"parquet\"").and_then(|entry| entry.choice(&[("parquet", ())]));
        let names: Vec<_> = match section.get("tables") {
            Some(tables) => {
                tables.list().into_iter().filter_map(|entry| Some((entry, fold_case(&entry.string()?)))).collect()
            }
            None => catalog
                .names_of(|input| matches!(input, Input::State(_) | Input::View(_)))
                .map(|name| (entry, name.clone()))
                .collect(),
        };
        let mut chosen: Vec<_> =
            names.iter().filter_map(|(entry, name)| output(*entry, name, aggregates, catalog, &mut outputs)).collect();
        chosen.extend(0..Findings::ALL.len());
        chosen.sort_unstable();
        chosen.dedup();
        let grace = section.get("grace").and_then(|entry| entry.parse(duration)).unwrap_or(DEFAULT_GRACE);

        let Some((url, location)) =
            section.require("url", "url = \"out\"").and_then(|url| Some((url, Location::read(url)?)))
        else {
            continue;
        };
        if let Some(other) = sinks.iter().find(|other| other.location == location) {
            url.fail(
                format!("the sink `{}` writes to the same place", other.name),
                "give each sink a folder of its own",
            );
        }
        let reads_it = |source: &&Source| {
            let path = source.files.location.path_to(&location);
            path.is_some_and(|path| !path.split('/').any(|segment| segment.starts_with(['_', '.'])))
        };
        if let Some(source) = sources.iter().find(reads_it) {
            url.fail(
                format!("the source `{}` would read this sink's output", source.name),
                "put the sink outside the source's folder",
            );
        }
        sinks.push(Sink { name: entry.name.into(), location, outputs: chosen, grace });
    }
    (sinks, outputs)
}

/// The position of the named table among `outputs`, to which it is added if it is new.
fn output(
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
    outputs.push(Output { table: Table { name: name.into(), fields, key }, content: Content::Relation(relation) });
    Some(outputs.len() - 1)
}

fn duration(text: &str) -> Result<Duration, Problem> {
    let (count, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let units = [("ms", 1), ("s", 1_000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let unit = units.iter().find(|known| known.0 == unit.trim());
    let milliseconds = unit.and_then(|unit| count.parse::<u64>().ok()?.checked_mul(unit.1));
    milliseconds.map(Duration::from_millis).ok_or_else(|| {
        Problem::new("this is not a duration", "write a whole number and ms, s, m, h or d, as in \"90m\"")
    })
}
