//! Sagas and reactions: what an event sets off. A reaction is a saga of one step that only goes forward.
//!
//! All expressions of one saga read the same columns: those of [`column`], the trigger's, and each step's result.

mod action;
mod provider;
mod step;
pub(crate) mod streams;

use std::time::Duration;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::types::{self, BIGINT, TEXT};
use foldline_model::{Datum, Expr};

pub use self::action::{Action, Call, Member, Retry, Template, Work};
pub use self::provider::Provider;
pub use self::step::{Kind, Reply, Step, TRIGGER};
pub use self::streams::{RECORD, RESOLVE, RETRY};
use crate::aggregate::Aggregate;
use crate::command::{Command, compile};
use crate::declare::{self, loosen};
use crate::document::{Entry, Section};
use crate::mistake::Problem;
use crate::sql::Namespace;

/// The columns that the runner gives.
pub mod column {
    pub const SAGA_ID: usize = 0;
    pub const OPERATION_ID: usize = 1;
    /// In a compensation, that of the operation which it undoes.
    pub const STEP_OPERATION_ID: usize = 2;
    pub const FAILURE: usize = 3;
    /// Only a lock reads these two.
    pub const NOW: usize = 4;
    pub const EXPIRY: usize = 5;
    /// The first of the trigger's.
    pub const INPUT: usize = 6;
}

const OWN: [&str; 4] = ["saga_id", "operation_id", "step_operation_id", "failure"];
/// What is read of a trigger before its payload and its aggregate's state.
const ENVELOPE: [&str; 6] = ["aggregate_id", "version", "event_id", "actor", "correlation_id", "occurred_at"];
const MOST_STEPS: usize = 100;
const LONGEST_TIME: Duration = Duration::from_secs(3650 * 86_400);

#[derive(Debug)]
pub struct Saga {
    pub name: String,
    /// The position in the plan of the aggregate that its own events make.
    pub aggregate: usize,
    pub is_reaction: bool,
    pub trigger: Trigger,
    pub deadline: Option<Duration>,
    /// How many of it one runner works on at a time.
    pub concurrency: usize,
    pub steps: Vec<Step>,
    /// How many columns its expressions have.
    pub width: usize,
}

#[derive(Debug)]
pub struct Trigger {
    /// Positions in the plan, and among that aggregate's events.
    pub aggregate: usize,
    pub event: usize,
    pub when: Option<Expr>,
    /// Without it a saga has the id of its event.
    pub id: Option<Expr>,
    /// The envelope, then the payload's fields, then the state after the command.
    pub input: Vec<FieldRef>,
    /// The positions in `input` that some step reads. Only those are stored.
    pub kept: Vec<usize>,
}

/// What a plan has read before its sagas.
struct Known<'a> {
    aggregates: &'a [Aggregate],
    commands: &'a [Command],
    providers: &'a [Provider],
}

impl Known<'_> {
    /// Splits `AGGREGATE.NAME`.
    fn aggregate_of<'t>(&self, text: &'t str, example: &str) -> Result<(usize, &'t str), Problem> {
        let wrong = || Problem::new("this needs an aggregate's name in front", format!("write it as in \"{example}\""));
        let (name, rest) = text.split_once('.').ok_or_else(wrong)?;
        let writes = |index: &usize| self.commands.iter().any(|command| command.aggregate == *index);
        let names = || (0..self.aggregates.len()).filter(writes).map(|index| (index, &self.aggregates[index].name));
        match names().find(|own| own.1 == name) {
            Some((index, _)) => Ok((index, rest)),
            None if self.aggregates.iter().any(|aggregate| aggregate.name == name) => Err(Problem::new(
                format!("the aggregate `{name}` has no commands"),
                "sagas and reactions work with aggregates that commands write",
            )),
            None => Err(Problem::unknown("aggregate", name, names().map(|own| own.1))),
        }
    }
}

fn duration(entry: Entry) -> Option<Duration> {
    let wrong = || Problem::new(format!("`{}` must be from 1ms to 3650d", entry.name), "choose a time in between");
    entry.parse(|text| {
        Some(declare::duration(text)?).filter(|own| !own.is_zero() && *own <= LONGEST_TIME).ok_or_else(wrong)
    })
}

fn add_struct(names: &mut Namespace, name: &str, fields: &[FieldRef], first: usize) {
    names.add_struct(name, fields, Expr::literal(Datum::Bool(true)), (first..first + fields.len()).map(Expr::column));
}

impl Trigger {
    /// Also gives the names of its columns.
    fn read(section: &Section, own: usize, known: &Known) -> Option<(Trigger, Namespace)> {
        let (aggregate, event) = section.require("on", "on = \"AGGREGATE.EVENT_TYPE\"")?.parse(|text| {
            let (aggregate, name) = known.aggregate_of(text, "AGGREGATE.EVENT_TYPE")?;
            if aggregate == own {
                return Err(Problem::new("it would set itself off without end", "name another aggregate's event"));
            }
            let events = &known.aggregates[aggregate].events;
            let event = events.iter().position(|event| event.name.as_deref() == Some(name));
            Ok((
                aggregate,
                event.ok_or_else(|| Problem::unknown("event", name, events.iter().flat_map(|it| &it.name)))?,
            ))
        })?;
        let envelope = ENVELOPE.into_iter().zip([TEXT, BIGINT, TEXT, TEXT, TEXT, types::timestamp()]);
        let mut input: Vec<_> = envelope.map(|(name, data_type)| types::field(name, data_type)).collect();
        let mut names = Namespace::default();
        input.iter().zip(column::INPUT..).for_each(|(field, column)| names.add(field.clone(), Expr::column(column)));
        let payload: Vec<_> = known.aggregates[aggregate].events[event].fields.iter().map(loosen).collect();
        for (name, fields) in [("payload", &payload), ("state", &known.aggregates[aggregate].state.fields)] {
            add_struct(&mut names, name, fields, column::INPUT + input.len());
            input.extend(fields.iter().map(|it| types::field(format!("{name}.{}", it.name()), it.data_type().clone())));
        }
        let when = section.get("when").and_then(|entry| compile(entry, &names, &DataType::Boolean));
        let id = section.get("id").filter(|_| section.get("steps").is_some());
        let id = id.and_then(|entry| compile(entry, &names, &TEXT));
        Some((Trigger { aggregate, event, when, id, input, kept: Vec::new() }, names))
    }
}

impl Saga {
    fn read(declared: &streams::Declared, known: &Known) -> Option<Saga> {
        let streams::Declared { entry, aggregate, is_reaction } = *declared;
        let section = match is_reaction {
            true => entry.section(&[&["on", "when", "concurrency"][..], &step::acting_keys(entry)].concat()),
            false => entry.section(&["on", "when", "id", "deadline", "concurrency", "compensate", "steps"]),
        };
        let (mut trigger, mut names) = Trigger::read(&section, aggregate, known)?;
        OWN.into_iter().enumerate().for_each(|(index, name)| names.add(types::field(name, TEXT), Expr::column(index)));
        let mut reader = step::Reader { known, saga: entry.name, names, next: column::INPUT + trigger.input.len() };
        let mut steps = Vec::new();
        if is_reaction {
            steps.extend(reader.reaction(&section));
        } else {
            steps.extend(section.get("compensate").map(|entry| reader.trigger(entry)));
            let list = section.require("steps", &format!("[[sagas.{}.steps]]", entry.name));
            let listed = list.map(Entry::one_or_more).unwrap_or_default();
            if listed.len() > MOST_STEPS {
                entry.fail(format!("a saga has at most {MOST_STEPS} steps"), "let its end set off another");
            }
            for entry in listed.into_iter().take(MOST_STEPS) {
                steps.extend(reader.step(entry, &steps));
            }
        }
        let is_read = |index: &usize| steps.iter().any(|step| step.reads.contains(&(column::INPUT + index)));
        trigger.kept = (0..trigger.input.len()).filter(is_read).collect();
        Some(Saga {
            name: entry.name.into(),
            aggregate,
            is_reaction,
            trigger,
            deadline: section.get("deadline").and_then(duration),
            concurrency: section.get("concurrency").and_then(|entry| entry.count(1..=10_000)).unwrap_or(256),
            steps,
            width: reader.next,
        })
    }
}

/// `commands` has those of the sagas' own aggregates too.
pub(crate) fn read_all(
    root: &Section,
    declared: &[streams::Declared],
    aggregates: &[Aggregate],
    commands: &[Command],
) -> (Vec<Saga>, Vec<Provider>) {
    let providers: Vec<_> = root.entries("providers").into_iter().map(Provider::read).collect();
    let known = Known { aggregates, commands, providers: &providers };
    (declared.iter().filter_map(|own| Saga::read(own, &known)).collect(), providers)
}
