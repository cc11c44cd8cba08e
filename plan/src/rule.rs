//! The rule for one type of event: its fields, its upcasters and its part of the fold.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::fold::{Native, Rule};
use foldline_model::limits::SCHEMA_VERSION;
use foldline_model::native::Registered;
use foldline_model::types::{self, TEXT, fold_case};
use foldline_model::{Cell, Datum, Expr, Op};

use crate::aggregate::Aggregate;
use crate::declare::{self, loosen};
use crate::document::Entry;
use crate::mistake::Problem;
use crate::native;
use crate::source::envelope;
use crate::sql::{self, Formula, Namespace, Path};

/// Starts the name of a field that is read as text just as the event has it, whatever its declaration.
pub const WRITTEN: &str = "written.";

#[derive(Debug)]
pub struct Event {
    /// `None` for the rule that takes all undeclared types.
    pub name: Option<String>,
    /// The current schema. `None` takes any, which only a catch-all rule without fields does.
    pub schema: Option<i64>,
    /// The declared fields; not nullable where they are required.
    pub fields: Vec<FieldRef>,
    /// What is read from a payload of an older schema: the declared fields, then others as text.
    pub read: Vec<FieldRef>,
    /// In the order of their schemas.
    pub upcasts: Vec<Upcast>,
    /// Evaluated on whole batches before the exchange, over the envelope and then the fields.
    /// For the rule that takes all undeclared types, the last is the event's type.
    pub carried: Vec<Expr>,
    /// Its columns are `aggregate_id`, `version` and `event_id`, then the carried values.
    pub rule: Rule,
    /// For each tap of applied events that takes this type: its position in the plan, and its columns.
    pub taps: Vec<(usize, Vec<Expr>)>,
}

/// One step from a schema to the next. Its expressions read the envelope and then the fields.
#[derive(Debug)]
pub struct Upcast {
    pub from: i64,
    pub assignments: Vec<(usize, Expr)>,
}

impl Event {
    /// `children` are the entries of the aggregate's.
    pub(crate) fn read(entry: Entry, aggregate: &Aggregate, children: &[Entry]) -> Event {
        let section = entry.section(&["schema", "fields", "upcast", "require", "set", "delete"]);
        let name = (entry.name != "*").then(|| entry.name.to_string());
        let fields: Vec<_> = declare::columns(section.entries("fields"))
            .into_iter()
            .map(|column| column.without_default().field)
            .collect();
        let schema = section.get("schema").and_then(|entry| {
            let schema = entry.integer()?;
            let wrong = || {
                Problem::new(
                    format!("`schema` must be from 1 to {SCHEMA_VERSION}"),
                    "the first schema of an event is 1",
                )
            };
            entry.check((1..=SCHEMA_VERSION).contains(&schema).then_some(schema).ok_or_else(wrong))
        });
        let mut event = Event {
            schema: schema.or((name.is_some() || !fields.is_empty()).then_some(1)),
            name,
            read: fields.iter().map(loosen).collect(),
            fields,
            upcasts: Vec::new(),
            carried: Vec::new(),
            rule: Rule::default(),
            taps: Vec::new(),
        };

        let mut names = event.names(aggregate);
        let state = &aggregate.state;
        names.add_struct(
            "state",
            &state.fields,
            Expr::literal(Datum::Bool(true)),
            (0..state.fields.len()).map(|index| Expr::leaf(Op::State(index))),
        );
        let mut changed = Vec::new();
        for (child, declared) in aggregate.children.iter().zip(children) {
            let Some(rule) = declared.get("events").and_then(|rules| rules.get(entry.name)) else { continue };
            let (rule, offered) =
                (rule.section(&["key", "set", "require", "delete"]), (&event.read[..], aggregate.envelope.len()));
            let key = rule.entry.check(child.key(rule.get("key"), offered, &names));
            let key = key.unwrap_or_else(|| vec![Expr::literal(Datum::Null); child.keys]);
            child.show(&key, &mut names);
            changed.push((child, rule, key));
        }
        event
            .rule
            .sets
            .extend(changed.into_iter().map(|(child, rule, key)| (child.column, child.fold(&rule, key, &names))));
        let own = &state.fields[..aggregate.own_columns()];
        let compile = |entry: Entry, data_type| entry.parse(|text| Formula::parse(text)?.compile_as(&names, data_type));
        event.rule.require = section
            .get("require")
            .and_then(|entry| Some((compile(entry, &DataType::Boolean)?, entry.written().into())));
        event.rule.delete = section.get("delete").and_then(|entry| compile(entry, &DataType::Boolean));
        for entry in section.entries("set") {
            let Some(column) = own.iter().position(|field| *field.name() == fold_case(entry.name)) else {
                let problem = Problem::unknown("state column", entry.name, own.iter().map(|field| field.name()));
                entry.fail(problem.message, problem.hint);
                continue;
            };
            if event.rule.sets.iter().any(|set| set.0 == column) {
                entry.fail(format!("`{}` is set twice", entry.name), "names match whatever their letter case");
            }
            let value = compile(entry, state.fields[column].data_type());
            if value.as_ref().and_then(Expr::as_literal) == Some(Datum::Null) && state.initial[column] != Cell::Null {
                entry.fail(
                    format!("`{}` has a default, so it may not become NULL", entry.name),
                    "set another value, or remove the default",
                );
            }
            event.rule.sets.extend(value.map(|value| (column, value)));
        }

        for entry in section.entries("upcast") {
            let current = event.schema.unwrap_or(1);
            match entry.name.parse().ok().filter(|from| (1..current).contains(from)) {
                Some(from) => {
                    let assignments = entry
                        .entries()
                        .into_iter()
                        .filter_map(|entry| entry.parse(|text| event.assignment(entry.name, text, aggregate)));
                    let upcast = Upcast { from, assignments: assignments.collect() };
                    event.upcasts.push(upcast);
                }
                None => entry.fail(
                    format!("`{}` is not a schema below the current one, {current}", entry.name),
                    "upcast.N turns schema N into N + 1; raise `schema` to the newest",
                ),
            }
        }
        event.upcasts.sort_by_key(|upcast| upcast.from);
        event.refuse_idle_assignments(entry, aggregate);
        event
    }

    /// Has a fold in Rust take the event, unless this is the rule for undeclared types. `first` is the payload's first column.
    pub(crate) fn fold_with(&mut self, fold: &Registered, state: &DataType, first: usize) {
        let envelope = [envelope::AGGREGATE_ID, envelope::VERSION, envelope::OCCURRED_AT].map(Expr::column);
        let input =
            Expr::pack(envelope.into_iter().chain([Expr::pack((first..first + self.fields.len()).map(Expr::column))]));
        let types = [native::struct_of(&self.fields), state.clone()];
        self.rule.native =
            self.name.clone().map(|event_type| Native { registered: fold.clone(), event_type, input, types }.into());
    }

    /// An envelope column. The type of a named event is a constant.
    pub(crate) fn envelope_column(&self, column: usize) -> Expr {
        match &self.name {
            Some(name) if column == envelope::EVENT_TYPE => Expr::literal(Datum::text(name)),
            _ => Expr::column(column),
        }
    }

    /// The envelope and `payload`.
    fn names(&self, aggregate: &Aggregate) -> Namespace {
        let (mut names, first) = (Namespace::default(), aggregate.envelope.len());
        aggregate
            .envelope
            .iter()
            .enumerate()
            .for_each(|(index, field)| names.add(field.clone(), self.envelope_column(index)));
        let fields = &self.read[..self.fields.len()];
        names.add_struct(
            "payload",
            fields,
            Expr::literal(Datum::Bool(true)),
            (first..first + fields.len()).map(Expr::column),
        );
        names
    }

    /// The position of a field among those read; an undeclared one is added, as text.
    fn slot(&mut self, name: &str) -> usize {
        self.read.iter().position(|field| field.name() == name).unwrap_or_else(|| {
            self.read.push(types::field(name, TEXT));
            self.read.len() - 1
        })
    }

    fn assignment(&mut self, target: &str, text: &str, aggregate: &Aggregate) -> Result<(usize, Expr), Problem> {
        let mut formula = Formula::parse(text)?;
        let mut names = self.names(aggregate);
        let is_undeclared = |name: &String| self.fields.iter().all(|field| field.name() != name);
        let is_text = |path: &Path| matches!(&path.0[..], [first, name, ..] if first == "written" || (first == "payload" && is_undeclared(name)));
        for path in formula.take_paths(is_text) {
            let name = if path.0[0] == "written" { format!("{WRITTEN}{}", path.0[1]) } else { path.0[1].clone() };
            let value = Expr::column(aggregate.envelope.len() + self.slot(&name));
            names.add(types::field(path.name(), TEXT), sql::json_path(value, &path.0[2..]));
        }
        let target = self.slot(&fold_case(target));
        Ok((target, aggregate.before_sequencing(formula.compile_as(&names, self.read[target].data_type())?)?))
    }

    /// An undeclared field is assigned only for a later step to read; otherwise its name is a slip.
    fn refuse_idle_assignments(&self, entry: Entry, aggregate: &Aggregate) {
        for (step, upcast) in self.upcasts.iter().enumerate() {
            let later = self.upcasts[step + 1..].iter().flat_map(|upcast| &upcast.assignments);
            let read_later: Vec<_> = later.flat_map(|(_, value)| value.columns()).collect();
            for (slot, _) in &upcast.assignments {
                if *slot >= self.fields.len() && !read_later.contains(&(aggregate.envelope.len() + slot)) {
                    let problem = Problem::unknown(
                        "field",
                        self.read[*slot].name(),
                        self.fields.iter().map(|field| field.name()),
                    );
                    let place = entry.get("upcast").unwrap_or(entry);
                    place.fail(format!("upcast.{} assigns the {}", upcast.from, problem.message), problem.hint);
                }
            }
        }
    }

    /// Everything that is evaluated in the fold.
    pub fn fold_exprs(&self) -> impl Iterator<Item = &Expr> {
        let Rule { require, delete, sets, native } = &self.rule;
        let values = sets.iter().map(|set| &set.1).chain(self.taps.iter().flat_map(|tap| &tap.1));
        require.iter().map(|require| &require.0).chain(delete).chain(native.iter().map(|own| &own.input)).chain(values)
    }

    /// Everything that is evaluated over the envelope and the fields.
    pub fn batch_exprs(&self) -> impl Iterator<Item = &Expr> {
        self.upcasts.iter().flat_map(|upcast| &upcast.assignments).map(|(_, value)| value).chain(&self.carried)
    }
}
