//! One step of a saga, with its compensation.

use std::ops::Range;
use std::time::Duration;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::types::{self, TEXT};
use foldline_model::{Datum, Expr};

use super::action::{self, Action, Work};
use super::streams::{self, LOCKS};
use super::{ENVELOPE, Known, OWN, add_struct, column, duration};
use crate::command::compile;
use crate::declare::loosen;
use crate::document::{Entry, Section};
use crate::sql::{Formula, Namespace};

/// The step that stands for the event which has set the saga off, where that has a compensation.
pub const TRIGGER: &str = "trigger";
const KEYS: [&str; 4] = ["name", "when", "pivot", "retired"];
const TAKEN: [&str; 7] = [TRIGGER, "payload", "state", "result", streams::RECORD, streams::RETRY, streams::RESOLVE];

#[derive(Debug)]
pub struct Step {
    pub name: String,
    pub kind: Kind,
    pub when: Option<Expr>,
    /// Its own, and its compensation's.
    pub replies: [Reply; 2],
    pub compensation: Option<Action>,
    /// For how long a late success is looked for, once the step has been given up in doubt.
    pub watch: Duration,
    pub is_pivot: bool,
    /// Whether only the sagas that were started with it have it.
    pub is_retired: bool,
    /// The columns that its expressions read, and those of them that its compensation reads.
    pub reads: Vec<usize>,
    pub undo_reads: Vec<usize>,
}

/// What is read from a reply or a callback.
#[derive(Debug, Default)]
pub struct Reply {
    pub fields: Vec<FieldRef>,
    pub columns: Range<usize>,
    /// Whether it has succeeded, or NULL if that is not known yet.
    pub require: Option<Expr>,
}

#[derive(Debug)]
pub enum Kind {
    Trigger,
    Act(Action),
    /// Its compensation releases the lock, also when the saga completes.
    Lock {
        action: Action,
        lasts: Duration,
    },
    Wait {
        timeout: Option<Duration>,
        escalations: Vec<Duration>,
    },
    Sleep(Duration),
    Until(Expr),
}

impl Step {
    fn new(name: &str, kind: Kind) -> Step {
        Step {
            name: name.into(),
            kind,
            when: None,
            replies: Default::default(),
            compensation: None,
            watch: Duration::from_secs(86_400),
            is_pivot: false,
            is_retired: false,
            reads: Vec::new(),
            undo_reads: Vec::new(),
        }
    }

    pub fn action(&self) -> Option<&Action> {
        if let Kind::Act(action) | Kind::Lock { action, .. } = &self.kind { Some(action) } else { None }
    }

    /// What it does, as far as a saga in flight depends on that. Stored, so these words may never change.
    pub fn does(&self) -> &str {
        match &self.kind {
            Kind::Trigger => "(trigger)",
            Kind::Act(action) | Kind::Lock { action, .. } => &action.target,
            Kind::Wait { .. } => "(wait)",
            Kind::Sleep(_) | Kind::Until(_) => "(sleep)",
        }
    }

    fn with_reads(self) -> Step {
        let actions = self.action().into_iter().chain(&self.compensation).flat_map(Action::exprs);
        let until = if let Kind::Until(time) = &self.kind { Some(time) } else { None };
        let reads = actions
            .chain(until)
            .chain(&self.when)
            .chain(self.replies.iter().flat_map(|own| &own.require))
            .flat_map(Expr::columns)
            .collect();
        let undoing = self.compensation.iter().flat_map(Action::exprs).chain(&self.replies[1].require);
        Step { reads, undo_reads: undoing.flat_map(Expr::columns).collect(), ..self }
    }
}

/// The keys of a command or a call.
pub(super) fn acting_keys(entry: Entry) -> Vec<&'static str> {
    [action::keys(entry), if entry.get("command").is_none() { vec!["result", "require"] } else { Vec::new() }].concat()
}

fn keys(entry: Entry) -> Vec<&'static str> {
    let has = |key| entry.is_table() && entry.get(key).is_some();
    let own = match () {
        _ if has("command") || has("call") => [acting_keys(entry), vec!["compensate", "watch"]].concat(),
        _ if has("wait") => vec!["wait", "timeout", "escalate_after", "result", "require"],
        _ if has("sleep") => vec!["sleep"],
        _ if has("until") => vec!["until"],
        _ if has("lock") => vec!["lock", "expires", "retry"],
        _ => [acting_keys(entry), vec!["compensate", "wait", "sleep", "until", "lock"]].concat(),
    };
    [&KEYS[..], &own].concat()
}

/// Reads the steps of one saga in their order. Each adds the names of its result.
pub(super) struct Reader<'a> {
    pub known: &'a Known<'a>,
    pub saga: &'a str,
    pub names: Namespace,
    /// The first column that is free.
    pub next: usize,
}

impl Reader<'_> {
    fn reply(&mut self, section: &Section) -> Reply {
        let (fields, mut names, first) = (streams::result(section.entry), self.names.clone(), self.next);
        add_struct(&mut names, "result", &fields.iter().map(loosen).collect::<Vec<_>>(), first);
        self.next += fields.len();
        let require = section.get("require").and_then(|entry| compile(entry, &names, &DataType::Boolean));
        Reply { fields, columns: first..self.next, require }
    }

    fn read_result(&mut self, step: &mut Step, section: &Section) {
        step.replies[0] = self.reply(section);
        let Reply { fields, columns, .. } = &step.replies[0];
        if !fields.is_empty() {
            add_struct(&mut self.names, &step.name, &fields.iter().map(loosen).collect::<Vec<_>>(), columns.start);
        }
    }

    fn read_compensation(&mut self, step: &mut Step, entry: Entry) {
        let undone = match step.action().map(|action| &action.work) {
            Some(Work::Command { command, .. }) => Some(self.known.commands[*command].aggregate),
            _ => None,
        };
        let section = entry.section(&acting_keys(entry));
        step.compensation = Action::read(&section, undone, &self.names, self.known);
        step.replies[1] = self.reply(&section);
    }

    pub fn trigger(&mut self, compensation: Entry) -> Step {
        let mut step = Step::new(TRIGGER, Kind::Trigger);
        self.read_compensation(&mut step, compensation);
        step.with_reads()
    }

    pub fn reaction(&mut self, section: &Section) -> Option<Step> {
        let action = Action::read(section, None, &self.names, self.known)?;
        let mut step = Step::new(streams::REACTION_STEP, Kind::Act(action));
        self.read_result(&mut step, section);
        Some(step.with_reads())
    }

    /// The lock's command `name`, with these of its fields.
    fn lock_action(&self, name: &str, id: Option<Expr>, values: Vec<Expr>, section: &Section) -> Option<Action> {
        let Known { aggregates, commands, .. } = self.known;
        let command = commands.iter().position(|own| own.name == name && aggregates[own.aggregate].name == LOCKS)?;
        let fields = commands[command].fields.iter().map(|own| loosen(&own.field)).zip(values).collect();
        Some(Action::of(Work::Command { command, id, fields }, format!("{LOCKS}.{name}"), section))
    }

    fn lock(&self, name: &str, key: Entry, section: &Section) -> Option<Step> {
        let lasts = section.require("expires", "expires = \"15m\"").and_then(duration);
        let key = compile(key, &self.names, &TEXT)?;
        let owner = Formula::parse(&format!("'{}/' || saga_id", self.saga)).and_then(|own| own.compile(&self.names));
        let owner = owner.ok()?.0;
        let values = vec![owner.clone(), Expr::column(column::NOW), Expr::column(column::EXPIRY)];
        let action = self.lock_action("acquire", Some(key), values, section)?;
        let release = Action { may_be_refused: true, ..self.lock_action("release", None, vec![owner], section)? };
        Some(Step { compensation: Some(release), ..Step::new(name, Kind::Lock { action, lasts: lasts? }) })
    }

    fn wait(entry: Entry, section: &Section) -> Kind {
        if entry.boolean() == Some(false) {
            entry.fail("`wait` can only be true", "remove the step, or give it a `when`");
        }
        let times = section.get("escalate_after").map(Entry::one_or_more).unwrap_or_default();
        let mut escalations: Vec<_> = times.into_iter().filter_map(duration).collect();
        escalations.sort_unstable();
        let timeout = section.get("timeout").and_then(duration);
        if escalations.last().zip(timeout).is_some_and(|(last, timeout)| *last >= timeout) {
            entry.fail("the wait times out before its last escalation", "raise `timeout`, or escalate sooner");
        }
        Kind::Wait { timeout, escalations }
    }

    pub fn step(&mut self, entry: Entry, earlier: &[Step]) -> Option<Step> {
        let section = entry.section(&keys(entry));
        let named = section.require("name", "name = \"reserve\"")?;
        let name = named.parse(streams::word)?;
        if TAKEN.iter().chain(&OWN).chain(&ENVELOPE).any(|own| *own == name) || earlier.iter().any(|it| it.name == name)
        {
            named.fail(format!("the name `{name}` is taken"), "give the step another");
            return None;
        }
        let when = section.get("when").and_then(|entry| compile(entry, &self.names, &DataType::Boolean));
        let timer = section.get("sleep").map(|time| duration(time).map_or(Kind::Trigger, Kind::Sleep)).or_else(|| {
            let time = compile(section.get("until")?, &self.names, &types::timestamp());
            Some(Kind::Until(time.unwrap_or(Expr::literal(Datum::Null))))
        });
        let mut step = match (section.get("lock"), section.get("wait"), timer) {
            (Some(key), ..) => self.lock(&name, key, &section),
            (_, Some(wait), _) => Some(Step::new(&name, Reader::wait(wait, &section))),
            (.., Some(timer)) => Some(Step::new(&name, timer)),
            _ => Action::read(&section, None, &self.names, self.known).map(|own| Step::new(&name, Kind::Act(own))),
        }
        // The mistake has been noted, and later steps may read this one's result.
        .unwrap_or_else(|| Step::new(&name, Kind::Trigger));
        self.read_result(&mut step, &section);
        let flag = |key| section.get(key).and_then(Entry::boolean).unwrap_or(false);
        (step.when, step.is_pivot, step.is_retired) = (when, flag("pivot"), flag("retired"));
        step.watch = section.get("watch").and_then(duration).unwrap_or(step.watch);

        let follows_pivot = !step.is_retired && earlier.iter().any(|own| own.is_pivot && !own.is_retired);
        if step.is_pivot && follows_pivot {
            named.fail("the saga has a pivot already", "mark only the first step that cannot be undone");
        }
        if let Some(compensation) = section.get("compensate") {
            self.read_compensation(&mut step, compensation);
            if step.is_pivot || follows_pivot {
                compensation
                    .fail("from the pivot on, no step is compensated", "remove it, or mark a later step as the pivot");
            }
        }
        Some(step.with_reads())
    }
}
