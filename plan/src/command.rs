//! A command: its fields, its guards, and the events that it emits.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::native::Registered;
use foldline_model::types::{self, BIGINT, TEXT, fold_case};
use foldline_model::{Cell, Datum, Expr, Op};

use crate::aggregate::{Aggregate, Event};
use crate::declare::{self, loosen};
use crate::document::Entry;
use crate::mistake::Problem;
use crate::native;
use crate::route::{Route, Routes};
use crate::service::audit_class;
use crate::sql::{self, Formula, Namespace};
use crate::view::find_column;

/// The members of a request's body that are not fields.
pub const EXPECTED_VERSION: &str = "expected_version";
pub const IDEMPOTENCY_KEY: &str = "idempotency_key";
/// The audit classes of commands that were carried out, unless they name another, and of all others.
pub const ACCEPTED: &str = "accepted";
pub const REFUSED: &str = "refused";

/// What a command's expressions read before its fields.
pub(crate) const CONTEXT: [&str; 4] = ["aggregate_id", "version", "actor", "occurred_at"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Creates {
    Never,
    Always,
    IfMissing,
}

/// Who may send a command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sender {
    Anyone,
    Admin,
    /// A runner of sagas. It has no route.
    Runner,
    /// The same, and its body is the events themselves.
    Recorder,
}

#[derive(Debug)]
pub struct Command {
    pub name: String,
    /// Its position in the plan.
    pub aggregate: usize,
    /// Its one parameter, if it has any, is the aggregate's id.
    pub route: Option<Route>,
    pub creates: Creates,
    pub fields: Vec<CommandField>,
    /// Each condition with its message. Expressions read the aggregate's id, its version, the actor and the time,
    /// then the fields; and the state as it is before the command.
    pub guards: Vec<(Expr, String)>,
    pub emits: Vec<Emit>,
    pub decider: Option<Decider>,
    pub is_low_priority: bool,
    pub audit_class: String,
    pub sender: Sender,
}

/// Code in Rust that takes the place of `emit`.
#[derive(Debug)]
pub struct Decider {
    pub registered: Registered,
    /// Those of the command's fields, and of the state.
    pub types: [DataType; 2],
    /// For each of the aggregate's events, its type and its fields.
    pub events: Vec<(String, DataType)>,
}

impl Decider {
    fn read(entry: Entry, aggregate: &Aggregate, fields: &[FieldRef]) -> Option<Decider> {
        let types = [fields, &aggregate.state.fields].map(native::struct_of);
        let event = |own: &Event| (own.name.clone().unwrap_or_default(), native::struct_of(&own.fields));
        let registered = native::find(entry, aggregate, &types[1])?;
        Some(Decider { registered, types, events: aggregate.events.iter().map(event).collect() })
    }
}

#[derive(Debug)]
pub struct CommandField {
    /// Not nullable where it is required.
    pub field: FieldRef,
    pub default: Option<Cell>,
    pub is_sensitive: bool,
}

impl CommandField {
    pub(crate) fn read_all(entries: Vec<Entry>) -> Vec<CommandField> {
        let read = |column: declare::Declared| {
            if [EXPECTED_VERSION, IDEMPOTENCY_KEY].contains(&column.field.name().as_str()) {
                column.entry.fail(format!("every command takes `{}`", column.field.name()), "do not declare it");
            }
            CommandField { field: column.field, default: column.default, is_sensitive: false }
        };
        declare::columns(entries).into_iter().map(read).collect()
    }

    /// As a caller gives it: one with a default may be left out.
    pub fn as_given(&self) -> FieldRef {
        if self.default.is_some() {
            types::field(self.field.name(), self.field.data_type().clone())
        } else {
            self.field.clone()
        }
    }
}

#[derive(Debug)]
pub struct Emit {
    /// Its position among the aggregate's events.
    pub event: usize,
    pub when: Option<Expr>,
    /// One for each of the event's fields.
    pub payload: Vec<Expr>,
}

impl Command {
    pub fn has_routes(&self) -> bool {
        matches!(self.sender, Sender::Anyone | Sender::Admin)
    }

    pub(crate) fn read(entry: Entry, index: usize, aggregate: &Aggregate, routes: &mut Routes) -> Command {
        let section = entry.section(&[
            "route",
            "creates",
            "fields",
            "sensitive",
            "guards",
            "emit",
            "priority",
            "audit_class",
            "key",
            "decide",
        ]);
        let is_word = |name: &str| name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        if [entry.name, &aggregate.name].iter().any(|name| name.is_empty() || !is_word(name)) {
            let hint = "name it and its aggregate with letters, digits, - and _";
            entry.fail("a command's name and its aggregate's are part of a URL", hint);
        }
        let creates = section.get("creates").and_then(|entry| match entry.is_string() {
            true => entry.parse(|text| {
                let wrong =
                    || Problem::new(format!("`creates` cannot be {text:?}"), "write true, false or \"if_missing\"");
                (text == "if_missing").then_some(Creates::IfMissing).ok_or_else(wrong)
            }),
            false => entry.boolean().map(|creates| if creates { Creates::Always } else { Creates::Never }),
        });
        let creates = creates.unwrap_or(Creates::Never);
        let route = section.get("route").and_then(|entry| {
            let route = routes.read(entry)?;
            if route.parameters.len() > 1 || (route.parameters.is_empty() && creates != Creates::Always) {
                let hint = "write {id} where it goes; only a command with creates = true can do without";
                entry.fail("the route needs one parameter, for the aggregate's id", hint);
            }
            Some(route)
        });

        let mut fields = CommandField::read_all(section.entries("fields"));
        let loose: Vec<_> = fields.iter().map(|own| loosen(&own.field)).collect();
        for entry in section.get("sensitive").map(Entry::list).unwrap_or_default() {
            entry.parse(|name| find_column(name, &loose)).into_iter().for_each(|own| fields[own].is_sensitive = true);
        }

        let context = CONTEXT.into_iter().zip([TEXT, BIGINT, TEXT, types::timestamp()]);
        let mut names = Namespace::of(&context.map(|(name, kind)| types::field(name, kind)).collect::<Vec<_>>());
        let (present, state) = (Expr::literal(Datum::Bool(true)), &aggregate.state.fields);
        names.add_struct("command", &loose, present.clone(), (CONTEXT.len()..).take(loose.len()).map(Expr::column));
        names.add_struct("state", state, present, (0..state.len()).map(|column| Expr::leaf(Op::State(column))));
        let children: Vec<_> = aggregate.children.iter().map(|child| child.name.as_str()).collect();
        let keys = section.get("key").map(|entry| entry.section(&children));
        for child in &aggregate.children {
            let given = keys.as_ref().and_then(|keys| keys.get(&child.name));
            match (child.key(given, (&loose, CONTEXT.len()), &names), given) {
                (Ok(key), _) => child.show(&key, &mut names),
                (Err(problem), Some(given)) => given.report(problem),
                // The command is about none of those rows.
                (Err(_), None) => {}
            }
        }

        let guard = |entry: Entry| {
            let section = entry.section(&["require", "message"]);
            let message = section.require("message", "message = \"what the caller is told\"").and_then(Entry::string);
            compile(section.require("require", "require = \"state.is_open\"")?, &names, &DataType::Boolean).zip(message)
        };
        if let Some(both) = section.get("decide").and(section.get("emit")) {
            both.fail("the decider says what is emitted", "remove `emit` or `decide`");
        }
        let emits = section
            .get("decide")
            .map_or_else(|| section.require("emit", "emit = \"EVENT_TYPE\""), |_| None)
            .map(Entry::one_or_more)
            .unwrap_or_default();
        let priority = section.get("priority").and_then(|entry| entry.choice(&[("normal", false), ("low", true)]));
        let class = section.get("audit_class").and_then(|entry| entry.parse(audit_class));
        Command {
            name: entry.name.into(),
            aggregate: index,
            route,
            creates,
            guards: section.get("guards").map(Entry::list).unwrap_or_default().into_iter().filter_map(guard).collect(),
            emits: emits.into_iter().filter_map(|entry| Emit::read(entry, aggregate, &loose, &names)).collect(),
            decider: section.get("decide").and_then(|entry| Decider::read(entry, aggregate, &loose)),
            fields,
            is_low_priority: priority == Some(true),
            audit_class: class.unwrap_or(ACCEPTED.into()),
            sender: Sender::Anyone,
        }
    }
}

pub(crate) fn compile(entry: Entry, names: &Namespace, data_type: &DataType) -> Option<Expr> {
    entry.parse(|text| Formula::parse(text)?.compile_as(names, data_type))
}

impl Emit {
    fn read(entry: Entry, aggregate: &Aggregate, command: &[FieldRef], names: &Namespace) -> Option<Emit> {
        let section = entry.is_table().then(|| entry.section(&["type", "when", "payload"]));
        let kind = section.as_ref().map_or(Some(entry), |section| section.require("type", "type = \"EVENT_TYPE\""))?;
        let event = kind.parse(|name| {
            let position = aggregate.events.iter().position(|event| event.name.as_deref() == Some(name));
            position.ok_or_else(|| Problem::unknown("event", name, aggregate.events.iter().flat_map(|own| &own.name)))
        })?;
        let (fields, given) = (&aggregate.events[event].fields, section.iter().flat_map(|own| own.entries("payload")));
        let given: Vec<_> = given.filter(|given| given.check(find_column(given.name, fields)).is_some()).collect();
        let value = |field: &FieldRef| {
            let (name, target) = (field.name(), loosen(field));
            if let Some(given) = given.iter().find(|given| fold_case(given.name) == *name) {
                return compile(*given, names, target.data_type());
            }
            kind.check(match find_column(name, command) {
                Ok(own) => sql::assign(Expr::column(CONTEXT.len() + own), command[own].data_type(), target.data_type())
                    .map_err(crate::binding::about(name)),
                Err(_) if field.is_nullable() => Ok(Expr::literal(Datum::Null)),
                Err(_) => Err(Problem::new(
                    format!("nothing gives the event's field `{name}`"),
                    format!("declare it in the command, or emit {{ type = …, payload.{name} = \"EXPRESSION\" }}"),
                )),
            })
        };
        let when = section.as_ref().and_then(|section| compile(section.get("when")?, names, &DataType::Boolean));
        Some(Emit { event, when, payload: fields.iter().filter_map(value).collect() })
    }
}
