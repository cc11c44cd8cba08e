//! What a step or a compensation sends, and how often it tries.

use std::time::Duration;

use arrow::datatypes::FieldRef;
use foldline_model::Expr;
use foldline_model::types::{self, TEXT};

use super::provider::header_name;
use super::{Known, duration};
use crate::command::{Sender, compile};
use crate::declare::loosen;
use crate::document::{Entry, Section};
use crate::mistake::Problem;
use crate::sql::{self, Formula, Namespace};
use crate::view::find_column;

const KEYS: [&str; 3] = ["timeout", "retry", "may_be_refused"];
const COMMAND_KEYS: [&str; 3] = ["command", "id", "fields"];
const CALL_KEYS: [&str; 6] = ["call", "method", "path", "headers", "body", "status"];
const METHODS: [&str; 5] = ["POST", "PUT", "PATCH", "DELETE", "GET"];

/// One member of a JSON object that is sent.
pub type Member = (FieldRef, Expr);

#[derive(Debug)]
pub struct Action {
    pub work: Work,
    /// The provider's name, or `AGGREGATE.COMMAND`.
    pub target: String,
    pub timeout: Duration,
    pub retry: Retry,
    /// Whether the saga goes on after a refusal.
    pub may_be_refused: bool,
}

#[derive(Debug)]
pub enum Work {
    /// A compensation without an `id` goes to the aggregate that its step went to.
    Command {
        command: usize,
        id: Option<Expr>,
        fields: Vec<Member>,
    },
    Call(Call),
}

#[derive(Debug)]
pub struct Call {
    pub provider: usize,
    pub method: &'static str,
    pub path: Template,
    pub headers: Vec<(String, Expr)>,
    pub body: Option<Vec<Member>>,
    /// Where the provider says what has come of an operation.
    pub status: Option<Template>,
}

/// Pieces of a path, each with the value that follows it.
#[derive(Debug, Default)]
pub struct Template(pub Vec<(String, Option<Expr>)>);

#[derive(Clone, Debug)]
pub struct Retry {
    pub attempts: u32,
    pub first: Duration,
    pub longest: Duration,
    /// The statuses of HTTP that are worth another attempt.
    pub on: Vec<u16>,
}

impl Retry {
    fn read(entry: Option<Entry>) -> Retry {
        let section = entry.map(|entry| entry.section(&["attempts", "first", "longest", "on"]));
        let get = |key| section.as_ref()?.get(key);
        let statuses =
            |list: Entry| list.list().into_iter().filter_map(|it| Some(it.count(400..=599)? as u16)).collect();
        let first = get("first").and_then(duration).unwrap_or(Duration::from_millis(200));
        Retry {
            attempts: get("attempts").and_then(|entry| entry.count(1..=1000)).unwrap_or(10) as u32,
            first,
            longest: get("longest").and_then(duration).unwrap_or(first.max(Duration::from_secs(60))),
            on: get("on").map_or_else(|| vec![408, 425, 429, 500, 502, 503, 504], statuses),
        }
    }
}

impl Template {
    fn parse(text: &str, names: &Namespace) -> Result<Template, Problem> {
        let wrong = |message| Problem::new(message, "write it as in \"/things/{operation_id}\"");
        let (mut pieces, mut rest) = (Vec::new(), text);
        if !text.starts_with('/') {
            return Err(wrong("a path starts with /"));
        }
        while !rest.is_empty() {
            let (piece, after) = rest.split_once('{').map_or((rest, None), |(piece, after)| (piece, Some(after)));
            if !piece.chars().all(|letter| letter.is_ascii_graphic() && !"#}\\".contains(letter)) {
                return Err(wrong("outside of {…}, a path has only ASCII, and no space, # or \\"));
            }
            let inside =
                after.map(|after| after.split_once('}').ok_or_else(|| wrong("{ has no closing }"))).transpose()?;
            let value = inside.map(|(sql, _)| Formula::parse(sql)?.compile_as(names, &TEXT)).transpose()?;
            pieces.push((piece.to_string(), value));
            rest = inside.map_or("", |inside| inside.1);
        }
        Ok(Template(pieces))
    }
}

/// The keys of an action, which depend on its kind.
pub(super) fn keys(entry: Entry) -> Vec<&'static str> {
    match (entry.get("command"), entry.get("call")) {
        (Some(_), _) => [&COMMAND_KEYS[..], &KEYS].concat(),
        (None, Some(_)) => [&CALL_KEYS[..], &KEYS].concat(),
        (None, None) => [&COMMAND_KEYS[..], &CALL_KEYS, &KEYS].concat(),
    }
}

/// `undone` is the aggregate that the step went to, for its compensation.
fn command(section: &Section, undone: Option<usize>, names: &Namespace, known: &Known) -> Option<(Work, String)> {
    let named = section.get("command")?;
    let index = named.parse(|text| {
        let (aggregate, name) = known.aggregate_of(text, "AGGREGATE.COMMAND")?;
        let all = known.commands.iter().enumerate();
        let own = all.filter(|(_, own)| own.aggregate == aggregate && own.sender == Sender::Anyone);
        let found = own.clone().find(|own| own.1.name == name).map(|own| own.0);
        found.ok_or_else(|| Problem::unknown("command", name, own.map(|own| &own.1.name)))
    })?;
    let command = &known.commands[index];
    let declared: Vec<_> = command.fields.iter().map(|own| loosen(&own.field)).collect();
    let mut given = Vec::new();
    for entry in section.entries("fields") {
        given.extend(entry.check(find_column(entry.name, &declared)).map(|field| (field, entry)));
    }
    for (field, own) in command.fields.iter().enumerate().filter(|own| !own.1.as_given().is_nullable()) {
        if given.iter().all(|given| given.0 != field) {
            let name = own.field.name();
            named.fail(format!("the command needs the field `{name}`"), format!("add fields.{name} = \"EXPRESSION\""));
        }
    }
    let member = |(field, entry): (usize, Entry)| {
        compile(entry, names, declared[field].data_type()).map(|value| (declared[field].clone(), value))
    };
    let id = match undone == Some(command.aggregate) {
        true => section.get("id"),
        false => section.require("id", "id = \"aggregate_id\""),
    };
    let (id, fields) = (id.and_then(|id| compile(id, names, &TEXT)), given.into_iter().filter_map(member).collect());
    let target = format!("{}.{}", known.aggregates[command.aggregate].name, command.name);
    Some((Work::Command { command: index, id, fields }, target))
}

fn call(section: &Section, names: &Namespace, known: &Known) -> Option<(Work, String)> {
    let provider = section.get("call")?.parse(|name| {
        let position = known.providers.iter().position(|provider| provider.name == name);
        position.ok_or_else(|| Problem::unknown("provider", name, known.providers.iter().map(|own| &own.name)))
    });
    let template = |key| section.get(key)?.parse(|text| Template::parse(text, names));
    let header = |entry: Entry| header_name(entry).zip(compile(entry, names, &TEXT));
    let member = |entry: Entry| {
        entry.parse(|text| {
            let formula = Formula::parse(text)?;
            let data_type = sql::storable(&formula.compile(names)?.1, "the value")?;
            Ok((types::field(entry.name, data_type.clone()), formula.compile_as(names, &data_type)?))
        })
    };
    let method = section.get("method").and_then(|entry| entry.choice(&METHODS.map(|method| (method, method))));
    if let Some(body) = section.get("body").filter(|_| method == Some("GET")) {
        body.fail("a GET has no body", "put the values in `path`, as in \"/things?name={payload.name}\"");
    }
    let (path, status) = (template("path").unwrap_or_default(), template("status"));
    let headers = section.entries("headers").into_iter().filter_map(header).collect();
    let body = section.get("body").map(|body| body.entries().into_iter().filter_map(member).collect());
    let call = Call { provider: provider?, method: method.unwrap_or(METHODS[0]), path, headers, body, status };
    Some((Work::Call(call), known.providers[provider?].name.clone()))
}

impl Action {
    pub(super) fn read(section: &Section, undone: Option<usize>, names: &Namespace, known: &Known) -> Option<Action> {
        if section.get("command").or(section.get("call")).is_none() && section.entry.is_table() {
            let hint = "add command = \"AGGREGATE.COMMAND\" or call = \"PROVIDER\"";
            section.entry.fail("it neither sends a command nor calls a provider", hint);
        }
        let (work, target) = command(section, undone, names, known).or_else(|| call(section, names, known))?;
        Some(Action::of(work, target, section))
    }

    pub(super) fn of(work: Work, target: String, section: &Section) -> Action {
        Action {
            work,
            target,
            timeout: section.get("timeout").and_then(duration).unwrap_or(Duration::from_secs(10)),
            retry: Retry::read(section.get("retry")),
            may_be_refused: section.get("may_be_refused").and_then(Entry::boolean).unwrap_or(false),
        }
    }

    /// Whether there is a way to learn what has come of an attempt.
    pub fn can_be_looked_up(&self) -> bool {
        !matches!(self.work, Work::Call(Call { status: None, .. }))
    }

    pub(super) fn exprs(&self) -> Vec<&Expr> {
        match &self.work {
            Work::Command { id, fields, .. } => id.iter().chain(fields.iter().map(|own| &own.1)).collect(),
            Work::Call(Call { path, headers, body, status, .. }) => {
                let pieces = status.iter().chain([path]).flat_map(|template| &template.0).flat_map(|own| &own.1);
                pieces.chain(headers.iter().map(|own| &own.1)).chain(body.iter().flatten().map(|own| &own.1)).collect()
            }
        }
    }
}
