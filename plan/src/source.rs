//! A source: where its records are, and how they become envelopes.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::notation::Notation;
use foldline_model::types::{self, BIGINT, TEXT, fold_case};
use foldline_model::{Datum, Expr};

use crate::aggregate::{Aggregate, WRITTEN};
use crate::binding::{Needs, Requirement};
use crate::copies::Copies;
use crate::document::{Entry, Section};
use crate::files::{Files, Location, NOTATION_KEYS, notation};
use crate::kafka::{Attribute, Connection, Topics};
use crate::log::{self, Database};
use crate::mistake::Problem;
use crate::sql::{Formula, Namespace, Path};

/// The positions of the envelope's columns. Further ones follow these.
pub mod envelope {
    pub const AGGREGATE_ID: usize = 0;
    pub const VERSION: usize = 1;
    pub const EVENT_ID: usize = 2;
    pub const EVENT_TYPE: usize = 3;
    pub const SCHEMA_VERSION: usize = 4;
    pub const OCCURRED_AT: usize = 5;
    pub const RECORDED_AT: usize = 6;
}

pub(crate) fn standard_envelope() -> Vec<FieldRef> {
    let columns = [
        ("aggregate_id", TEXT),
        ("version", BIGINT),
        ("event_id", TEXT),
        ("event_type", TEXT),
        ("schema_version", BIGINT),
        ("occurred_at", types::timestamp()),
        ("recorded_at", types::timestamp()),
        ("correlation_id", TEXT),
        ("causation_id", TEXT),
        ("producer", TEXT),
    ];
    columns.into_iter().map(|(name, data_type)| types::field(name, data_type)).collect()
}

/// SQL over a record, whose types are known only once a file is open.
#[derive(Debug)]
pub(crate) struct RecordFormula {
    pub formula: Formula,
    pub paths: Vec<Path>,
}

impl RecordFormula {
    fn parse(text: &str, medium: &Medium) -> Result<RecordFormula, Problem> {
        let mut formula = Formula::parse(text)?;
        if let Medium::Kafka(_) = medium {
            formula.name_attributes()?;
        }
        formula.check_functions()?;
        Ok(RecordFormula { paths: formula.take_paths(|_| true), formula })
    }

    /// Whether it is true of a record that has none of its columns.
    fn holds_for_nulls(&self) -> bool {
        let mut names = Namespace::default();
        self.paths.iter().for_each(|path| names.add(types::field(path.name(), TEXT), Expr::literal(Datum::Null)));
        self.formula.compile(&names).is_ok_and(|(value, _)| value.as_literal() == Some(Datum::Bool(true)))
    }

    /// The type of the result if the record's values are text or, failing that, numbers.
    fn assumed_type(&self) -> Result<DataType, Problem> {
        let assuming = |data_type: DataType| {
            let known = |path: &Path| Attribute::of_column(&path.name()).map(|attribute| attribute.data_type());
            let fields: Vec<_> = self
                .paths
                .iter()
                .map(|path| types::field(path.name(), known(path).unwrap_or(data_type.clone())))
                .collect();
            self.formula.compile(&Namespace::of(&fields))
        };
        let (_, data_type) = assuming(TEXT).or_else(|problem| assuming(BIGINT).map_err(|_| problem))?;
        crate::sql::storable(&data_type, "it")
    }
}

#[derive(Debug)]
pub struct EnvelopeColumn {
    pub field: FieldRef,
    /// `None` reads the record's column of the same name, if it has one.
    pub(crate) formula: Option<RecordFormula>,
    /// Whether sequencing, a rule or a view reads it.
    pub(crate) used: bool,
}

#[derive(Debug)]
pub(crate) enum PayloadSource {
    Column,
    Record,
    /// The whole value of a message.
    Value,
    Formula(Box<RecordFormula>),
}

#[derive(Debug)]
pub enum Medium {
    Files(Files),
    /// A log in Kafka is read as any other topic.
    Kafka(Topics),
    Table(Database),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Files,
    Kafka,
    Log,
}

impl Medium {
    fn read<'d>(entry: Entry<'d>, kind: Kind, data: &std::path::Path) -> (Medium, Section<'d>) {
        let common = [&["type", "first_version", "versions", "filter", "envelope"][..], &NOTATION_KEYS].concat();
        if kind == Kind::Log {
            return log::read(entry, &common, data);
        }
        if kind == Kind::Kafka {
            let section = entry.section(&[&Connection::KEYS[..], &Topics::KEYS, &common].concat());
            return (Medium::Kafka(Topics::read(&section)), section);
        }
        let section = entry.section(&[&Files::KEYS[..], &common].concat());
        let files = Files::read(&section, || {
            let names = section.require("columns", "columns = [\"a\", \"b\"]").map(Entry::list).unwrap_or_default();
            names.into_iter().filter_map(Entry::string).collect()
        });
        if let (Some(columns), None) = (section.get("columns"), &files.column_names) {
            columns
                .fail("`columns` names the columns of CSV files without a header", "add header = false, or remove it");
        }
        (Medium::Files(files), section)
    }
}

#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub medium: Medium,
    /// Whether its records have the form that commands write.
    pub is_log: bool,
    pub archive: Option<log::Archiving>,
    pub notation: Notation,
    pub first_version: i64,
    /// Whether versions are given out in the order of arrival.
    pub by_arrival: bool,
    pub envelope: Vec<EnvelopeColumn>,
    /// Whether a record without a `schema_version` is unreadable.
    pub needs_schema_version: bool,
    /// The columns that a connector must read.
    pub needs: Needs,
    pub copies: Copies,
    pub(crate) filter: Option<RecordFormula>,
    pub(crate) payload: PayloadSource,
}

impl Source {
    pub(crate) fn read(entry: Entry, data: &std::path::Path) -> Source {
        let kind = entry.kind(&[("files", Kind::Files), ("kafka", Kind::Kafka), ("log", Kind::Log)]);
        let (medium, section) = Medium::read(entry, kind, data);
        let formula = |text: &str| RecordFormula::parse(text, &medium);
        let by_arrival = section.get("versions").and_then(|entry| entry.choice(&[("arrival", ())])).is_some();
        let added = log::ENVELOPE.iter().filter(|_| kind == Kind::Log).map(|name| types::field(*name, TEXT));
        let columns = standard_envelope().into_iter().chain(added).enumerate();
        let mut envelope: Vec<_> = columns
            .map(|(index, field)| EnvelopeColumn { field, formula: None, used: index <= envelope::OCCURRED_AT })
            .collect();
        envelope[envelope::VERSION].used = !by_arrival;

        let mut payload = PayloadSource::Column;
        for entry in section.entries("envelope") {
            let name = fold_case(entry.name);
            if name == "payload" {
                let read = |text: &str| match text.trim() {
                    "*" if matches!(medium, Medium::Kafka(_)) => Ok(PayloadSource::Value),
                    "*" => Ok(PayloadSource::Record),
                    _ => formula(text).map(|formula| PayloadSource::Formula(formula.into())),
                };
                payload = entry.parse(read).unwrap_or(payload);
                continue;
            }
            let formula = entry.parse(formula);
            match envelope.iter_mut().find(|column| *column.field.name() == name) {
                _ if name == "state" => {
                    entry.fail("`state` cannot name an envelope column", "rules read the state by that name")
                }
                Some(_) if by_arrival && name == "version" => {
                    entry.fail("`version` conflicts with versions = \"arrival\"", "keep one of them")
                }
                Some(column) if column.formula.is_some() => {
                    entry.fail(format!("`{name}` is given twice"), "names match whatever their letter case")
                }
                Some(column) => column.formula = formula,
                None => {
                    let data_type = formula.as_ref().and_then(|formula| entry.check(formula.assumed_type()));
                    envelope.push(EnvelopeColumn {
                        field: types::field(name, data_type.unwrap_or(DataType::Null)),
                        formula,
                        used: false,
                    });
                }
            }
        }
        let first_version = section.get("first_version").and_then(|entry| {
            let wrong =
                || Problem::new("`first_version` is out of range", "it is usually 0 or 1, and at most 2^62 from zero");
            entry.check(Some(entry.integer()?).filter(|first| first.unsigned_abs() <= 1 << 62).ok_or_else(wrong))
        });
        Source {
            name: entry.name.into(),
            is_log: kind == Kind::Log,
            archive: log::Archiving::of(&medium, &section),
            notation: if let Medium::Files(files) = &medium { files.notation } else { notation(&section) },
            first_version: first_version.unwrap_or(1),
            by_arrival,
            envelope,
            needs_schema_version: false,
            needs: Needs::default(),
            copies: Copies::default(),
            filter: section.get("filter").and_then(|entry| entry.parse(formula)),
            payload,
            medium,
        }
    }

    /// The folder that `foldline compact` works on.
    pub fn originals(&self) -> Option<&Location> {
        match &self.medium {
            Medium::Files(files) => Some(files.root().0),
            Medium::Kafka(topics) => topics.archive.as_ref(),
            Medium::Table(_) => None,
        }
    }

    /// Whether its aggregate ids are the column of that name.
    pub fn has_plain_ids(&self) -> bool {
        self.envelope[envelope::AGGREGATE_ID].formula.is_none()
    }

    /// The envelope's columns that are read.
    pub fn envelope_read(&self) -> impl Iterator<Item = usize> {
        (0..self.envelope.len()).filter(|&column| self.envelope[column].used)
    }

    /// Works out what must be read for the aggregates that take this source's records.
    pub(crate) fn serve<'a>(&mut self, aggregates: impl Iterator<Item = &'a Aggregate>) {
        let mut payload_fields = Vec::new();
        for aggregate in aggregates {
            self.needs_schema_version |= aggregate.events.iter().any(|event| event.schema > Some(1));
            payload_fields.extend(
                aggregate
                    .events
                    .iter()
                    .flat_map(|event| &event.read)
                    .map(|field| field.name().trim_start_matches(WRITTEN).to_string()),
            );
            for index in aggregate.envelope_read().filter(|&index| index != envelope::VERSION) {
                let named =
                    self.envelope.iter_mut().filter(|column| column.field.name() == aggregate.envelope[index].name());
                named.for_each(|column| column.used = true);
            }
        }

        let needs = &mut self.needs;
        let mut add = |purpose: &str, formula: Option<&RecordFormula>, required: bool, vital: bool| {
            let paths = formula.map_or_else(|| vec![Path::of(purpose)], |formula| formula.paths.clone());
            needs.columns.extend(paths.iter().map(|path| path.0[0].clone()));
            needs.dotted.extend(paths.iter().filter(|path| path.0.len() > 1).map(Path::name));
            // Every message has its attributes, so a formula that reads one is never without a column.
            if (required || formula.is_some()) && paths.iter().all(|path| Attribute::of_column(&path.0[0]).is_none()) {
                needs.required.push(Requirement::for_envelope(purpose, &paths, vital));
            }
        };
        for (index, column) in
            self.envelope.iter().enumerate().filter(|(_, column)| column.used || column.formula.is_some())
        {
            let required = match index {
                envelope::AGGREGATE_ID | envelope::VERSION | envelope::EVENT_TYPE => true,
                envelope::SCHEMA_VERSION => self.needs_schema_version,
                _ => false,
            };
            let vital = required || matches!(index, envelope::EVENT_ID | envelope::OCCURRED_AT);
            add(column.field.name(), column.formula.as_ref(), required, vital);
        }
        if let Some(filter) = &self.filter {
            add("filter", Some(filter), true, !filter.holds_for_nulls());
        }
        match &self.payload {
            PayloadSource::Column => add("payload", None, !payload_fields.is_empty(), true),
            PayloadSource::Formula(formula) => add("payload", Some(formula), true, true),
            PayloadSource::Value => needs.whole_record = true,
            PayloadSource::Record => {
                needs.columns.extend(payload_fields);
                needs.whole_record = true;
            }
        }
        needs.columns.sort();
        needs.columns.dedup();
    }
}
