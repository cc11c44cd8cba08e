//! Tables: their columns, and the reference tables.

use std::fmt;
use std::time::Duration;

use arrow::datatypes::{FieldRef, Schema};
use foldline_model::Expr;
use foldline_model::types::fold_case;

use crate::aggregate::Aggregate;
use crate::binding::{Binder, Leaves, Needs, Requirement, about};
use crate::declare;
use crate::document::{Entry, Section};
use crate::files::{Files, NOTATION_KEYS};
use crate::log::Postgres;
use crate::mistake::Problem;
use crate::read_store::ReadStore;
use crate::relation::{Input, Relation};
use crate::sink;
use crate::sql::{self, Catalog, Listing, Path};

#[derive(Clone, Debug)]
pub struct Table {
    pub name: String,
    pub fields: Vec<FieldRef>,
    /// The columns that identify a row, if any are known.
    pub key: Vec<usize>,
    /// Whether no two rows can share the key. A key that a view only declares is not known to be.
    pub is_unique: bool,
}

impl Table {
    /// Whether that many of the key's first columns leave at most one row.
    pub fn names_one_row(&self, columns: usize) -> bool {
        self.is_unique && columns == self.key.len()
    }
}

#[derive(Debug)]
pub struct View {
    pub table: Table,
    pub relation: Relation,
    /// Whether nothing that this process keeps needs it.
    pub is_idle: bool,
}

#[derive(Debug)]
pub struct Reference {
    pub table: Table,
    pub origin: Origin,
    pub needs: Needs,
}

/// A time is how often it is read again.
#[derive(Debug)]
pub enum Origin {
    Files(Files),
    Postgres(Postgres, Duration),
    /// What a sink serves of the table with that name. Only reconciliations read it.
    Sink(ReadStore, String, Duration),
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Origin::Files(files) => files.location.fmt(out),
            Origin::Postgres(place, _) => write!(out, "{place:?}"),
            Origin::Sink(store, table, _) => write!(out, "{table} of {store:?}"),
        }
    }
}

fn poll_interval(section: &Section) -> Duration {
    section.get("poll_interval").and_then(|entry| entry.parse(declare::duration)).unwrap_or(Duration::from_secs(10))
}

impl Reference {
    fn new(entry: Entry, index: usize, fields: Vec<FieldRef>, origin: Origin, catalog: &mut Catalog) -> Reference {
        let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
        catalog.add(
            entry,
            entry.name,
            (!fields.is_empty()).then(|| Listing::flat(Input::Reference(index), &fields, Vec::new())),
        );
        Reference {
            origin,
            needs: Needs {
                required: names.iter().map(|name| Requirement::for_reference(name)).collect(),
                columns: names,
                ..Needs::default()
            },
            table: Table { name: fold_case(entry.name), fields, key: Vec::new(), is_unique: false },
        }
    }

    pub(crate) fn read(entry: Entry, index: usize, catalog: &mut Catalog) -> Reference {
        let is_postgres =
            entry.get("type").and_then(|kind| kind.choice(&[("files", false), ("postgres", true)])) == Some(true);
        let keys = match is_postgres {
            true => vec!["url", "schema", "table", "ca", "columns", "poll_interval"],
            false => [&Files::KEYS[..], &NOTATION_KEYS].concat(),
        };
        let section = entry.section(&[&keys[..], &["type", "sink"]].concat());
        let declared = section.require("columns", "columns = { id = \"text\", amount = \"bigint\" }");
        let columns = declare::columns(declared.map(Entry::entries).unwrap_or_default());
        let fields: Vec<_> = columns.into_iter().map(|column| column.without_default().loosened()).collect();
        if let Some(declared) = declared.filter(|declared| fields.is_empty() && declared.is_table()) {
            declared.fail("the table has no columns", "declare each as NAME = \"TYPE\"");
        }
        let origin = match is_postgres {
            true => Origin::Postgres(Postgres::read(&section, entry.name), poll_interval(&section)),
            false => Origin::Files(Files::read(&section, || fields.iter().map(|field| field.name().clone()).collect())),
        };
        Reference::new(entry, index, fields, origin, catalog)
    }

    /// One that has a `sink`. It has the columns of the table that it reads back, so the views come first.
    pub(crate) fn read_back(
        entry: Entry,
        index: usize,
        (root, pipeline): (&Section, &str),
        aggregates: &[Aggregate],
        catalog: &mut Catalog,
    ) -> Option<Reference> {
        let (section, sinks) = (entry.section(&["sink", "table", "poll_interval"]), root.entries("sinks"));
        let read = || {
            let (kind, sink) = section.get("sink")?.parse(|name| {
                let sink = sinks.iter().find(|sink| sink.name == name);
                match sink::Kind::of(
                    *sink.ok_or_else(|| Problem::unknown("sink", name, sinks.iter().map(|own| own.name)))?,
                ) {
                    (sink::Kind::Store(kind), section) => Ok((kind, section)),
                    _ => Err(Problem::new(
                        format!("the sink `{name}` cannot be read back"),
                        "only a sink to a read store can",
                    )),
                }
            })?;
            let tables = sink.get("tables").map(Entry::list).unwrap_or_default();
            let tables: Vec<_> = tables.into_iter().filter_map(Entry::string).map(|name| fold_case(&name)).collect();
            let named = section.require("table", "table = \"NAME\"")?;
            let find = |name: &str| {
                tables
                    .iter()
                    .find(|own| **own == fold_case(name))
                    .ok_or_else(|| Problem::unknown("table of the sink", name, &tables))
            };
            let table = named.parse(find)?;
            let (_, fields) = catalog.find(table).ok()??.select_all(aggregates).ok()?;
            Some((fields, Origin::Sink(ReadStore::read(kind, &sink, pipeline), table.clone(), poll_interval(&section))))
        };
        let Some((fields, origin)) = read() else {
            catalog.add(entry, entry.name, None);
            return None;
        };
        Some(Reference::new(entry, index, fields, origin, catalog))
    }

    pub fn is_read_back(&self) -> bool {
        matches!(self.origin, Origin::Sink(..))
    }

    /// The table's columns over those of one schema.
    pub fn bind(&self, schema: &Schema) -> Result<(Leaves, Vec<Expr>), Problem> {
        let mut binder = Binder::new(schema);
        let columns = self.table.fields.iter().map(|field| {
            let typed = binder.value(&Path::of(field.name()));
            typed.and_then(|(value, from)| sql::assign(value, &from, field.data_type())).map_err(about(field.name()))
        });
        let notation = if let Origin::Files(files) = &self.origin { files.notation } else { Default::default() };
        let columns =
            columns.map(|column| column.map(|column| column.following(notation))).collect::<Result<_, _>>()?;
        Ok((binder.leaves, columns))
    }
}
