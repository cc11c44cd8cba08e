//! A file of tests, checked against the plan that they run.

use std::path::Path;
use std::time::Duration;

use foldline_model::types::{self, TEXT, fold_case};

use super::given::{self, Given};
use super::pattern::Pattern;
use super::sandbox::Sandbox;
use crate::Plan;
use crate::command::Command;
use crate::declare::{self, loosen};
use crate::document::{Document, Entry, Section};
use crate::mistake::{Mistakes, Problem};
use crate::sink::Findings;
use crate::table::Table;

/// Positions are those in the plan of a sandbox.
#[derive(Debug)]
pub struct Test {
    pub name: String,
    pub given: Vec<Given>,
    /// For each reference table, its rows as JSON objects.
    pub references: Vec<Vec<String>>,
    pub steps: Vec<Step>,
    pub calls: Vec<Call>,
    /// Every findings table is among them.
    pub expected: Vec<Expected>,
}

#[derive(Debug)]
pub enum Step {
    Send(Sending),
    /// Puts the sagas' clock forward.
    Pass(Duration),
}

#[derive(Debug)]
pub struct Sending {
    pub command: usize,
    pub id: Option<String>,
    pub actor: Option<String>,
    /// In JSON.
    pub body: String,
    pub verdict: Verdict,
}

#[derive(Debug)]
pub enum Verdict {
    Accepted,
    /// Each event's type and payload.
    Emits(Vec<(String, Pattern)>),
    /// Its message, or its code.
    Refused(String),
}

/// A call that a provider must get, and its answer.
#[derive(Clone, Debug)]
pub struct Call {
    pub provider: usize,
    /// A segment `*` stands for any.
    pub path: Option<String>,
    pub body: Pattern,
    pub status: u16,
    /// In JSON.
    pub reply: String,
}

/// All rows of one table, in any order.
#[derive(Debug)]
pub struct Expected {
    pub table: String,
    pub rows: Vec<Pattern>,
}

struct Reader<'a> {
    /// The user's, and that of a sandbox.
    original: &'a Plan,
    plan: &'a Plan,
    sandbox: &'a Sandbox<'a>,
}

fn list<'d>(section: &Section<'d>, key: &str) -> Vec<Entry<'d>> {
    section.get(key).map(Entry::list).unwrap_or_default()
}

fn object(section: &Section, key: &str) -> String {
    section.get(key).filter(|own| !own.entries().is_empty()).map_or("{}".into(), Entry::json)
}

fn position<'n>(kind: &str, name: &str, known: impl Iterator<Item = &'n String> + Clone) -> Result<usize, Problem> {
    known.clone().position(|own| own == name).ok_or_else(|| Problem::unknown(kind, name, known))
}

impl Reader<'_> {
    fn emitted(&self, entry: Entry, command: &Command) -> Option<(String, Pattern)> {
        let section = entry.is_table().then(|| entry.section(&["type", "payload"]));
        let kind = section.as_ref().map_or(Some(entry), |section| section.require("type", "type = \"EVENT_TYPE\""))?;
        let events = &self.plan.aggregates[command.aggregate].events;
        let (name, event) = kind.parse(|name| {
            let event = events.iter().find(|event| event.name.as_deref() == Some(name));
            let unknown = || Problem::unknown("event", name, events.iter().flat_map(|own| &own.name));
            Ok((name.to_string(), event.ok_or_else(unknown)?))
        })?;
        let payload = section.map(|section| section.entries("payload")).unwrap_or_default();
        Some((name, Pattern::read(payload, &event.fields.iter().map(loosen).collect::<Vec<_>>())))
    }

    fn step(&self, entry: Entry) -> Option<Step> {
        if let Some(time) = entry.get("pass") {
            entry.section(&["pass"]);
            return time.parse(declare::duration).map(Step::Pass);
        }
        let section = entry.section(&["send", "id", "actor", "fields", "emits", "refused", "pass"]);
        let commands = self.plan.service.commands.iter().enumerate().filter(|own| own.1.has_routes());
        let name = |own: &Command| format!("{}.{}", self.plan.aggregates[own.aggregate].name, own.name);
        let (commands, names): (Vec<_>, Vec<_>) = commands.map(|own| (own, name(own.1))).unzip();
        let send = section.require("send", "send = \"AGGREGATE.COMMAND\"")?;
        let (index, command) = commands[send.parse(|name| position("command", name, names.iter()))?];
        let verdict = match (section.get("emits"), section.get("refused")) {
            (None, None) => Verdict::Accepted,
            (Some(emits), None) => {
                Verdict::Emits(emits.one_or_more().into_iter().filter_map(|own| self.emitted(own, command)).collect())
            }
            (None, Some(refused)) => Verdict::Refused(refused.string()?),
            (Some(_), Some(refused)) => {
                refused.fail("a command that is refused emits nothing", "keep one of `emits` and `refused`");
                return None;
            }
        };
        let text = |key| section.get(key).and_then(Entry::scalar);
        let body = object(&section, "fields");
        Some(Step::Send(Sending { command: index, id: text("id"), actor: text("actor"), body, verdict }))
    }

    fn call(&self, entry: Entry) -> Option<Call> {
        let section = entry.section(&["provider", "path", "body", "status", "reply"]);
        let providers = self.plan.service.providers.iter().map(|provider| &provider.name);
        let provider = section.require("provider", "provider = \"NAME\"")?;
        let members = section.entries("body");
        let fields: Vec<_> = members.iter().map(|own| types::field(fold_case(own.name), TEXT)).collect();
        Some(Call {
            provider: provider.parse(|name| position("provider", name, providers))?,
            path: section.get("path").and_then(Entry::string),
            body: Pattern::read(members, &fields),
            status: section.get("status").and_then(|own| own.count(200..=599)).unwrap_or(200) as u16,
            reply: object(&section, "reply"),
        })
    }

    /// A table of events or of reference data is an output only where a test asks for it.
    fn table(&self, name: &str) -> Result<Table, Problem> {
        let find = |plan: &Plan| plan.outputs.iter().find(|own| own.table.name == name).map(|own| own.table.clone());
        if let Some(table) = find(self.plan) {
            return Ok(table);
        }
        let plan = self.original.in_sandbox(&Sandbox { tables: &[name.into()], ..*self.sandbox });
        let plan = plan.map_err(|mistakes| Problem::new(&mistakes.list[0].message, &mistakes.list[0].hint))?;
        find(&plan).ok_or_else(|| Problem::unknown("table", name, plan.outputs.iter().map(|own| &own.table.name)))
    }

    fn expected(&self, entry: Entry) -> Option<Expected> {
        let table = self.table(&fold_case(entry.name)).map_err(|problem| entry.fail(problem.message, problem.hint));
        let Table { name, fields, .. } = table.ok()?;
        let rows = entry.list().into_iter().map(|row| Pattern::read(row.entries(), &fields));
        Some(Expected { table: name, rows: rows.collect() })
    }

    fn references(&self, entries: Vec<Entry>) -> Vec<Vec<String>> {
        let (known, mut all) = (&self.plan.references, vec![Vec::new(); self.plan.references.len()]);
        for entry in entries {
            match position("reference table", &fold_case(entry.name), known.iter().map(|own| &own.table.name)) {
                Ok(index) => {
                    let fields = &known[index].table.fields;
                    let rows = entry.list().into_iter();
                    all[index].extend(rows.map(|row| Pattern::read(row.entries(), fields).filled(fields)));
                }
                Err(problem) => entry.fail(problem.message, problem.hint),
            }
        }
        all
    }

    fn test(&self, entry: Entry) -> Test {
        let section = entry.section(&["given", "tables", "commands", "calls", "expect"]);
        let mut given = given::Reader::new(self.plan);
        let mut expected: Vec<_> = section.entries("expect").into_iter().filter_map(|own| self.expected(own)).collect();
        for table in Findings::ALL.map(|kind| kind.table().name) {
            if expected.iter().all(|own| own.table != table) {
                expected.push(Expected { table, rows: Vec::new() });
            }
        }
        Test {
            name: entry.name.into(),
            given: list(&section, "given").into_iter().filter_map(|own| given.read(own)).collect(),
            references: self.references(section.entries("tables")),
            steps: list(&section, "commands").into_iter().filter_map(|own| self.step(own)).collect(),
            calls: list(&section, "calls").into_iter().filter_map(|own| self.call(own)).collect(),
            expected,
        }
    }
}

/// Reads `text` as the file at `path`. It touches nothing of the sandbox.
pub fn read_tests(original: &Plan, sandbox: &Sandbox, text: &str, path: &Path) -> Result<Vec<Test>, Mistakes> {
    let reader = Reader { original, plan: &original.in_sandbox(sandbox)?, sandbox };
    Document::read(text, path, None, &|name| std::env::var(name).ok(), |root| {
        let tests = root.section(&["tests"]).entries("tests");
        if tests.is_empty() {
            root.fail("the file has no test", "add one, as in [tests.\"what it shows\"]");
        }
        tests.into_iter().map(|entry| reader.test(entry)).collect()
    })
}
