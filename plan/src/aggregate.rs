//! An aggregate: its sources, its state, its rules, and the two tables that views read of it.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::convert::Convert;
use foldline_model::expr::{Binary, Comparison};
use foldline_model::fold::State;
use foldline_model::types::{self, fold_case};
use foldline_model::{Datum, Expr, Op};

use crate::child::Child;
use crate::declare::{self, loosen};
use crate::document::Entry;
use crate::mistake::Problem;
use crate::native;
use crate::relation::Input;
pub use crate::rule::{Event, Upcast, WRITTEN};
use crate::source::{Source, envelope, standard_envelope};
use crate::sql::{Catalog, Formula, Listing, Namespace};

#[derive(Debug)]
pub struct Aggregate {
    pub name: String,
    /// Positions in the plan's sources, in source order.
    pub sources: Vec<usize>,
    /// False if `from` has a mistake.
    pub(crate) has_all_sources: bool,
    pub first_version: i64,
    pub by_arrival: bool,
    /// The standard columns, then those that its sources add.
    pub envelope: Vec<FieldRef>,
    /// Which deliveries it takes, over the envelope.
    pub condition: Option<Expr>,
    /// The `stream_type` of the events that it takes from a log, if not of all.
    pub stream: Option<String>,
    /// Its last columns hold the children.
    pub state: State,
    pub children: Vec<Child>,
    pub events: Vec<Event>,
    /// The payload fields of all events, each in the type that holds every declaration of it.
    pub(crate) payload: Vec<PayloadField>,
}

#[derive(Debug)]
pub(crate) struct PayloadField {
    pub field: FieldRef,
    /// Why it cannot be used, if two events declare it incompatibly.
    pub conflict: Option<Problem>,
}

impl Aggregate {
    pub(crate) fn read(entry: Entry, index: usize, sources: &[Source], catalog: &mut Catalog) -> Aggregate {
        let section =
            entry.section(&["from", "table", "where", "stream", "state", "events", "commands", "children", "fold"]);
        let mut aggregate = Aggregate {
            name: entry.name.into(),
            sources: Vec::new(),
            has_all_sources: false,
            first_version: 1,
            by_arrival: false,
            envelope: standard_envelope(),
            condition: None,
            stream: None,
            state: State::default(),
            children: Vec::new(),
            events: Vec::new(),
            payload: Vec::new(),
        };
        if let Some(from) = section.require("from", "from = [\"SOURCE\"]") {
            let names = from.list();
            if names.is_empty() {
                from.fail("`from` names no source", "list one or more, as in from = [\"SOURCE\"]");
            }
            let added = names.iter().filter_map(|name| name.parse(|name| aggregate.add_source(name, sources))).count();
            aggregate.has_all_sources = added == names.len().max(1);
        }
        aggregate.condition = section.get("where").and_then(|entry| {
            entry.parse(|text| {
                aggregate.before_sequencing(
                    Formula::parse(text)?.compile_as(&Namespace::of(&aggregate.envelope), &DataType::Boolean)?,
                )
            })
        });
        match section.get("stream") {
            Some(stream) => drop(stream.parse(|name| aggregate.take_stream(name, sources))),
            // Where that fails, the commands say why.
            None => drop(section.get("commands").map(|_| aggregate.take_stream(entry.name, sources))),
        }
        for column in declare::columns(section.entries("state")) {
            if matches!(column.field.name().as_str(), "aggregate_id" | "version") {
                column
                    .entry
                    .fail(format!("the state table has `{}` already", column.field.name()), "choose another name");
                continue;
            }
            aggregate.state.fields.push(column.loosened());
            aggregate.state.initial.push(column.default.unwrap_or_default());
        }
        let (children, events) = (section.entries("children"), section.entries("events"));
        let own_state = native::struct_of(&aggregate.state.fields);
        let fold = section.get("fold").and_then(|entry| native::find(entry, &aggregate, &own_state));
        for &child in &children {
            aggregate.children.push(Child::read(child, &mut aggregate.state, &aggregate.envelope));
            for rule in child.get("events").into_iter().flat_map(Entry::entries) {
                if events.iter().all(|event| event.name != rule.name) {
                    let problem = Problem::unknown("event", rule.name, events.iter().map(|event| event.name));
                    rule.fail(problem.message, problem.hint);
                }
            }
        }
        if events.is_empty() && entry.is_table() {
            entry.fail(
                "the aggregate has no events",
                format!("add a rule for each type, as in [aggregates.{}.events.TYPE]", entry.name),
            );
        }
        aggregate.events = events.into_iter().map(|entry| Event::read(entry, &aggregate, &children)).collect();
        if let Some(fold) = fold {
            aggregate.events.iter_mut().for_each(|event| event.fold_with(&fold, &own_state, aggregate.envelope.len()));
        }
        aggregate.payload = merge_payloads(&aggregate.events);

        let table =
            section.get("table").and_then(|entry| Some((entry, entry.string()?))).unwrap_or((entry, entry.name.into()));
        let state_fields =
            [&aggregate.envelope[..=envelope::VERSION], &aggregate.state.fields[..aggregate.own_columns()]].concat();
        catalog.add(
            table.0,
            &table.1,
            Some(Listing::flat(Input::State(index), &state_fields, vec![envelope::AGGREGATE_ID])),
        );
        for (position, (entry, child)) in children.iter().zip(&aggregate.children).enumerate() {
            let table = entry.get("table").and_then(Entry::string).unwrap_or_else(|| child.name.clone());
            let fields = [&aggregate.envelope[..=envelope::AGGREGATE_ID], &child.fields].concat();
            catalog.add(
                *entry,
                &table,
                Some(Listing::flat(Input::Child(index, position), &fields, (0..=child.keys).collect())),
            );
        }
        catalog.add(entry, &format!("{}_events", fold_case(entry.name)), Some(aggregate.events_listing(index)));
        aggregate
    }

    /// How many of the state's columns are in its table.
    pub fn own_columns(&self) -> usize {
        self.state.fields.len() - self.children.len()
    }

    fn add_source(&mut self, name: &str, sources: &[Source]) -> Result<(), Problem> {
        let index = sources.iter().position(|source| source.name == name);
        let index = index.ok_or_else(|| Problem::unknown("source", name, sources.iter().map(|source| &source.name)))?;
        let source = &sources[index];
        if self.sources.contains(&index) {
            return Err(Problem::new(format!("`{name}` is listed twice"), "list each source once"));
        }
        if !self.sources.is_empty() && (self.by_arrival || source.by_arrival) {
            let message = "a source with versions = \"arrival\" must be the aggregate's only one";
            return Err(Problem::new(message, "read all of the files through one source"));
        }
        if !self.sources.is_empty() && self.first_version != source.first_version {
            let hint = "give them one first_version, and shift the other in its envelope, as in version = \"seq + 1\"";
            return Err(Problem::new("the aggregate's sources differ in first_version", hint));
        }
        (self.first_version, self.by_arrival) = (source.first_version, source.by_arrival);
        self.sources.push(index);
        for column in &source.envelope {
            match self.envelope.iter().find(|field| field.name() == column.field.name()) {
                None => self.envelope.push(column.field.clone()),
                Some(field) if *field == column.field => {}
                Some(field) => {
                    return Err(Problem::new(
                        format!("the sources give `{}` different types", field.name()),
                        "CAST it to one type in both envelopes",
                    ));
                }
            }
        }
        Ok(())
    }

    fn take_stream(&mut self, name: &str, sources: &[Source]) -> Result<(), Problem> {
        let column = self.envelope.iter().position(|field| field.name() == crate::log::ENVELOPE[0]);
        let column = column.ok_or_else(|| Problem::new("only a log has streams", "choose the events with `where`"))?;
        let (mut stream, own) = (Expr::column(column), Expr::literal(Datum::text(name)));
        // Files in front of a log need not name a stream.
        if self.sources.iter().any(|&source| !sources[source].is_log) {
            stream = Expr::binary(Binary::Coalesce, stream, own.clone());
        }
        let is_own = Expr::binary(Binary::Compare(Comparison::Equal), stream, own);
        self.condition = Some(Expr::chain(Binary::And, self.condition.take().into_iter().chain([is_own]).collect()));
        self.stream = Some(name.into());
        Ok(())
    }

    /// Refuses an expression that needs a version before one has been given out.
    pub(crate) fn before_sequencing(&self, expr: Expr) -> Result<Expr, Problem> {
        if self.by_arrival && expr.columns().contains(&envelope::VERSION) {
            let hint = "with versions = \"arrival\", only require, set, delete and views can read it";
            return Err(Problem::new("`version` is not known yet here", hint).near("version"));
        }
        Ok(expr)
    }

    /// The columns of its applied events: the envelope, the payload and the state.
    pub fn event_fields(&self) -> [Vec<FieldRef>; 3] {
        [self.envelope.clone(), self.payload.iter().map(|part| part.field.clone()).collect(), self.state.fields.clone()]
    }

    fn events_listing(&self, index: usize) -> Listing {
        let payload: Vec<_> = self.payload.iter().map(|part| part.field.clone()).collect();
        let mut names = Namespace::of(&self.envelope);
        let mut next = self.envelope.len();
        for (name, fields) in [("payload", &payload), ("state", &self.state.fields)] {
            let parts = (next..next + fields.len()).map(Expr::column);
            names.add_struct(name, fields, Expr::column(envelope::AGGREGATE_ID), parts);
            next += fields.len();
        }
        let types =
            self.envelope.iter().chain(&payload).chain(&self.state.fields).map(|field| field.data_type().clone());
        let key = vec![envelope::AGGREGATE_ID, envelope::VERSION];
        Listing {
            input: Input::Events(index),
            types: types.collect(),
            names,
            shown_key: key.clone(),
            is_unique: true,
            key,
        }
    }

    /// A column of the events table, over the envelope, payload and state of one type of event.
    pub(crate) fn events_column(&self, event: &Event, column: usize) -> Expr {
        let Some(part) = column.checked_sub(self.envelope.len()) else { return event.envelope_column(column) };
        let Some(PayloadField { field, .. }) = self.payload.get(part) else {
            return Expr::leaf(Op::State(part - self.payload.len()));
        };
        let own = event.fields.iter().position(|own| own.name() == field.name());
        let convert = own.and_then(|own| Convert::between(event.read[own].data_type(), field.data_type()));
        own.zip(convert).map_or(Expr::literal(Datum::Null), |(own, convert)| {
            Expr::column(self.envelope.len() + own).convert(convert)
        })
    }

    /// The envelope columns that are evaluated before the exchange, with repeats.
    pub fn envelope_read(&self) -> impl Iterator<Item = usize> {
        let exprs = self.condition.iter().chain(self.events.iter().flat_map(Event::batch_exprs));
        exprs.flat_map(Expr::columns).filter(|&column| column < self.envelope.len())
    }
}

fn merge_payloads(events: &[Event]) -> Vec<PayloadField> {
    let mut merged: Vec<(PayloadField, &Event)> = Vec::new();
    for (event, field) in events.iter().flat_map(|event| event.fields.iter().map(move |field| (event, loosen(field)))) {
        let Some((known, first)) = merged.iter_mut().find(|(known, _)| known.field.name() == field.name()) else {
            merged.push((PayloadField { field, conflict: None }, event));
            continue;
        };
        match types::widen(known.field.data_type(), field.data_type()) {
            Some(data_type) => known.field = types::field(field.name(), data_type),
            None => {
                let describe = |field: &FieldRef, event: &Event| {
                    format!("{} in {}", types::name(field.data_type()), event.name.as_deref().unwrap_or("*"))
                };
                let message = format!(
                    "`payload.{}` is declared as {} and as {}",
                    field.name(),
                    describe(&known.field, first),
                    describe(&field, event)
                );
                known.conflict = Some(
                    Problem::new(message, "declare it alike in both, or keep it in the state and read that")
                        .near(field.name()),
                );
            }
        }
    }
    merged.into_iter().map(|(field, _)| field).collect()
}
