//! The aggregates that sagas and their locks are, written as pipeline text.
//!
//! A saga's events and state are the same whatever its steps, so changing those never calls for a rebuild.

use std::path::Path;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::convert::Convert;
use foldline_model::{Datum, Expr, Op};

use crate::aggregate::Aggregate;
use crate::command::{CONTEXT, Command, CommandField, Sender};
use crate::declare::{self, loosen};
use crate::document::{Document, Entry, Section};
use crate::mistake::Problem;
use crate::route::Routes;
use crate::source::Source;
use crate::sql::Catalog;

/// Stands for the rules below in a fingerprint. Raise it when they fold stored events in another way.
pub(crate) const RULES: &str = "saga 1";
/// The commands that every saga has.
pub const RECORD: &str = "record";
pub const RETRY: &str = "retry";
pub const RESOLVE: &str = "resolve";
pub(super) const LOCKS: &str = "saga_locks";
pub(super) const REACTION_STEP: &str = "send";

/// The events that a runner records, each with the fields and assignments that it has beside the usual ones.
const RECORDED: [(&str, &str, &str); 17] = [
    (
        "Started",
        r#"subject = "text", trigger_id = "text", input = "text","#,
        r#"subject = "payload.subject", started_at = "occurred_at","#,
    ),
    ("StepStarted", ATTEMPT.0, ATTEMPT.1),
    ("StepSucceeded", RESULT, PASSED),
    ("StepSkipped", "", r#"passed = "list_append(state.passed, payload.step)","#),
    ("StepRefused", REASON.0, REASON.1),
    ("StepFailed", REASON.0, r#"reason = "payload.reason", failure = "payload.reason","#),
    ("AttemptFailed", REASON.0, REASON.1),
    ("OutcomeUnknown", REASON.0, REASON.1),
    ("CompensationStarted", ATTEMPT.0, ATTEMPT.1),
    ("CompensationSucceeded", RESULT, r#"reason = "NULL","#),
    ("SucceededLate", RESULT, ""),
    ("Watched", "", ""),
    ("Escalated", r#"level = "bigint","#, ""),
    (
        "Parked",
        r#"reason = "text", is_reversible = "boolean null", needs_result = "boolean null","#,
        r#"reason = "payload.reason", is_reversible = "coalesce(payload.is_reversible, false)",
           needs_result = "coalesce(payload.needs_result, false)","#,
    ),
    ("Completed", "", r#"reason = "NULL","#),
    ("Compensated", "", r#"reason = "state.failure","#),
    ("CompensatedAgain", "", r#"reason = "state.failure","#),
];
const ATTEMPT: (&str, &str) = (r#"operation_id = "text null", attempt = "bigint","#, r#"attempt = "payload.attempt","#);
const REASON: (&str, &str) = (r#"reason = "text","#, r#"reason = "payload.reason","#);
const RESULT: &str = r#"operation_id = "text null", result = "text null","#;
const PASSED: &str = r#"reason = "NULL", passed = """CASE WHEN payload.operation_id IS NULL
  THEN list_append(state.passed, payload.step) ELSE state.passed END""","#;

const SAGA: &str = r#"
[state]
status = "text"
step = "text"
attempt = "bigint"
subject = "text"
reason = "text"
failure = "text"
is_reversible = "boolean default false"
needs_result = "boolean default false"
passed = "text[]"
started_at = "timestamp"
changed_at = "timestamp"
due_at = "timestamp"

[events.Signalled]
fields = { status = "text", step = "text", at = "timestamp", result = "text null" }

[events.Resumed]
fields = { status = "text", reason = "text null" }
set = { status = "payload.status", reason = "NULL", changed_at = "occurred_at" }

[events.Resolved]
fields = { status = "text", outcome = "text", reason = "text", result = "text null" }
set.status = "payload.status"
set.reason = "payload.reason"
set.failure = "CASE WHEN payload.outcome = 'failed' THEN payload.reason ELSE state.failure END"
set.changed_at = "occurred_at"

[commands.record]
creates = "if_missing"
emit = { type = "Resumed", payload.status = "state.status" }

[commands.retry]
fields = { reason = "text null" }
guards = [{ require = "state.status = 'parked'", message = "it is not parked" }]
emit = { type = "Resumed", payload.status = "CASE WHEN state.failure IS NULL THEN 'running' ELSE 'compensating' END" }

[commands.resolve]
fields = { outcome = "text", reason = "text", result = "text null" }
guards = [
  { require = "command.outcome IN ('succeeded', 'failed', 'closed')", message = "the outcome is succeeded, failed or closed" },
  { require = "state.status = 'parked'", message = "it is not parked" },
  { require = "command.outcome = 'closed' OR state.step IS NOT NULL", message = "it is parked at no step, and can only be closed" },
  { require = "command.outcome <> 'succeeded' OR NOT state.needs_result OR command.result IS NOT NULL", message = "the step has a result, so give that too, as JSON" },
  { require = "command.outcome <> 'failed' OR state.is_reversible", message = "it cannot be turned back: it is a reaction, past its pivot, or compensating already" },
]
emit.type = "Resolved"
emit.payload.status = """CASE WHEN command.outcome = 'closed' THEN 'resolved'
  WHEN command.outcome = 'failed' OR state.failure IS NOT NULL THEN 'compensating' ELSE 'running' END"""
"#;

const STILL_WAITS: &str = r#"guards = [{ require = "state.failure IS NULL AND state.status NOT IN ('completed', 'resolved') AND NOT coalesce(list_contains(state.passed, 'STEP'), false)", message = "the saga no longer waits for this" }]"#;

const LOCK: &str = r#"
state = { owner = "text", expires_at = "timestamp" }
events.Locked = { fields = { owner = "text", expires_at = "timestamp" }, set = { owner = "payload.owner", expires_at = "payload.expires_at" } }
events.Unlocked = { fields = { owner = "text" }, delete = "true" }

[commands.acquire]
creates = "if_missing"
fields = { owner = "text", as_of = "timestamp", expires_at = "timestamp" }
guards = [{ require = "state.owner IS NULL OR state.owner = command.owner OR state.expires_at <= command.as_of", message = "another saga holds the lock" }]
emit = "Locked"

[commands.release]
fields = { owner = "text" }
guards = [{ require = "state.owner = command.owner", message = "the lock has expired, and another saga holds it" }]
emit = "Unlocked"
"#;

/// A saga or a reaction whose aggregate has been made.
#[derive(Clone, Copy)]
pub(crate) struct Declared<'d> {
    pub(super) entry: Entry<'d>,
    pub(super) aggregate: usize,
    pub(super) is_reaction: bool,
}

/// The name of a saga or a step, which SQL and URLs use.
pub(super) fn word(name: &str) -> Result<String, Problem> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
    match is_word && name.len() <= 64 && name.starts_with(|first: char| first.is_ascii_lowercase()) {
        true => Ok(name.into()),
        false => Err(Problem::new(
            format!("{name:?} cannot name a saga, a reaction or a step"),
            "use up to 64 small letters, digits and _, with a letter first",
        )),
    }
}

pub(super) fn result(step: Entry) -> Vec<FieldRef> {
    let declared = declare::columns(step.get("result").map(Entry::entries).unwrap_or_default());
    declared.into_iter().map(|column| column.without_default().field).collect()
}

/// Has a step's command emit its fields as one JSON object.
fn take_result(command: &mut Command, step: Entry) {
    command.fields = CommandField::read_all(step.get("result").map(Entry::entries).unwrap_or_default());
    let fields: Vec<_> = command.fields.iter().map(|own| loosen(&own.field)).collect();
    let parts = (CONTEXT.len()..).take(fields.len()).map(Expr::column);
    let whole = Expr { op: Op::Pack, args: [Expr::literal(Datum::Bool(true))].into_iter().chain(parts).collect() };
    if let (Some(result), false) = (command.emits[0].payload.last_mut(), fields.is_empty()) {
        *result = whole.convert(Convert::ToText(DataType::Struct(fields.into())));
    }
}

pub(crate) struct Maker<'a> {
    pub sources: &'a [Source],
    pub aggregates: &'a mut Vec<Aggregate>,
    pub catalog: &'a mut Catalog,
}

impl Maker<'_> {
    /// Adds an aggregate on the source `log`, and gives its commands. Mistakes are noted at `place`.
    fn add(&mut self, name: &str, rules: &str, log: usize, place: Entry) -> Option<Vec<Command>> {
        let is_named = |own: &Aggregate| own.name == name || own.stream.as_deref() == Some(name);
        let has_table = self.catalog.has(name) || self.catalog.has(&format!("{name}_events"));
        if has_table || name.starts_with("foldline_") || self.aggregates.iter().any(is_named) {
            let hint = "sagas, reactions, aggregates and tables share one set of names";
            place.fail(format!("the name `{name}` is taken"), hint);
            return None;
        }
        let from = serde_json::json!(self.sources[log].name.replace("${", "$${"));
        let text = format!("[{name}]\nfrom = [{from}]\n{}", rules.replace("\n[", &format!("\n[{name}.")));
        let made = Document::read(&text, Path::new(""), None, &|_| None, |root| {
            let (entry, index) = (root.entries()[0], self.aggregates.len());
            let aggregate = self.aggregates.push_mut(Aggregate::read(entry, index, self.sources, self.catalog));
            let commands = entry.get("commands").into_iter().flat_map(Entry::entries);
            commands.map(|own| Command::read(own, index, aggregate, &mut Routes::default())).collect()
        });
        made.map_err(|mistakes| mistakes.list.into_iter().for_each(|own| place.fail(own.message, own.hint))).ok()
    }

    fn add_saga(&mut self, entry: Entry, steps: &[(String, Entry)], log: usize) -> Option<Vec<Command>> {
        let (name, mut rules) = (entry.check(word(entry.name))?, SAGA.to_string());
        for (event, fields, sets) in RECORDED {
            rules += &format!(
                r#"
[events.{event}]
fields = {{ {fields} status = "text", step = "text null", due_at = "timestamp null" }}
set = {{ {sets} status = "payload.status", step = "payload.step", due_at = "payload.due_at", changed_at = "occurred_at" }}"#
            );
        }
        let answered = |step: &&(String, Entry)| step.1.get("wait").or(step.1.get("call")).is_some();
        for (name, step) in steps.iter().filter(answered) {
            let guards = if step.get("wait").is_some() { STILL_WAITS.replace("STEP", name) } else { String::new() };
            let emit = format!(
                r#"{{ type = "Signalled", payload = {{ status = "state.status", step = "'{name}'", at = "occurred_at" }} }}"#
            );
            rules += &format!("\n[commands.{name}]\n{guards}\nemit = {emit}");
        }
        let mut commands = self.add(&name, &rules, log, entry)?;
        for command in &mut commands {
            match command.name.as_str() {
                RECORD => command.sender = Sender::Recorder,
                RETRY | RESOLVE => command.sender = Sender::Admin,
                _ => {
                    let step = steps.iter().find(|step| step.0 == command.name)?;
                    take_result(command, step.1);
                }
            }
        }
        Some(commands)
    }

    /// Adds the aggregates of all sagas, reactions and locks, and gives their commands.
    pub fn make<'d>(mut self, root: &Section<'d>) -> (Vec<Declared<'d>>, Vec<Command>) {
        let writes = |own: &(Entry, &Aggregate)| own.0.is_table() && own.0.get("commands").is_some();
        let writers = root.entries("aggregates").into_iter().zip(&*self.aggregates).filter(writes);
        let log = writers.filter_map(|own| own.1.sources.last().copied()).find(|log| self.sources[*log].is_log);
        let (mut declared, mut commands, mut lock) = (Vec::new(), Vec::new(), None);
        for (key, is_reaction) in [("sagas", false), ("reactions", true)] {
            for entry in root.entries(key) {
                let Some(log) = log else {
                    let hint = "declare an aggregate with commands, on a source of type \"log\"";
                    entry.fail("only the events of commands can set it off, and the pipeline has none", hint);
                    continue;
                };
                let mut steps = Vec::from_iter(is_reaction.then(|| (REACTION_STEP.to_string(), entry)));
                for step in entry.get("steps").filter(|_| !is_reaction).map(Entry::one_or_more).unwrap_or_default() {
                    let name = step.get("name").and_then(|name| name.parse(word));
                    let is_free = |name: &String| {
                        ![RECORD, RETRY, RESOLVE].contains(&name.as_str()) && steps.iter().all(|own| own.0 != *name)
                    };
                    lock = lock.or(step.get("lock").map(|place| (place, log)));
                    steps.extend(name.filter(is_free).map(|name| (name, step)));
                }
                if let Some(own) = self.add_saga(entry, &steps, log) {
                    declared.push(Declared { entry, aggregate: self.aggregates.len() - 1, is_reaction });
                    commands.extend(own);
                }
            }
        }
        let of_locks = lock.and_then(|(place, log)| self.add(LOCKS, LOCK, log, place)).unwrap_or_default();
        commands.extend(of_locks.into_iter().map(|command| Command { sender: Sender::Runner, ..command }));
        (declared, commands)
    }
}
