//! `foldline history`, and what the HTTP route and `replay --as-of` share with it.

use std::sync::Arc;

use clap::{Args, ValueEnum};
use foldline::generation::Generations;
use foldline::history::{Historian, History, Moment};
use foldline::{Patience, Plan};
use foldline_plan::purpose::{Cut, Purpose};

use crate::arguments::{Machine, PipelineFile};
use crate::report::{note, say};
use crate::{CLEAN, FINDINGS, Outcome};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Clock {
    /// What had happened by then: `occurred_at`
    Business,
    /// What was known by then: `recorded_at`
    Recorded,
}

#[derive(Args, Default)]
pub struct AsOf {
    /// A version, or a time as in 2026-01-31T09:30:00Z
    #[arg(long, value_name = "VERSION|TIME", allow_negative_numbers = true)]
    pub as_of: Option<String>,
    /// Which time that is [default: business]
    #[arg(long, requires = "as_of")]
    pub by: Option<Clock>,
}

impl AsOf {
    pub fn cut(&self) -> Result<Option<Cut>, String> {
        let Some(text) = self.as_of.as_deref().map(str::trim) else {
            return self.by.map_or(Ok(None), |_| Err("`by` needs a time in `as_of`".into()));
        };
        Ok(Some(match (text.parse(), crate::audit::time(text), self.by) {
            (Ok(version), _, None) => Cut::Version(version),
            (Err(_), Some(time), Some(Clock::Recorded)) => Cut::Recorded(time),
            (Err(_), Some(time), _) => Cut::Business(time),
            (Ok(_), ..) => {
                return Err(
                    "a number is a version, which no clock applies to; write a time as in 2026-01-31T09:30:00Z".into(),
                );
            }
            _ => return Err(format!("{text:?} is neither a version nor a time, as in 2026-01-31T09:30:00Z")),
        }))
    }
}

#[derive(Args)]
pub struct Asking {
    #[command(flatten)]
    file: PipelineFile,
    aggregate: String,
    #[arg(allow_hyphen_values = true)]
    id: String,
    #[command(flatten)]
    as_of: AsOf,
    #[command(flatten)]
    machine: Machine,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn find_aggregate(plan: &Plan, name: &str) -> Result<usize, String> {
    let names: Vec<_> = plan.aggregates.iter().map(|aggregate| aggregate.name.as_str()).collect();
    let found =
        names.iter().position(|own| *own == name).or(names.iter().position(|own| own.eq_ignore_ascii_case(name)));
    found.ok_or_else(|| format!("there is no aggregate {name:?}; there are: {}", names.join(", ")))
}

pub fn as_json(Moment { envelope, payload, state, .. }: &Moment) -> String {
    format!(r#"{},"payload":{payload},"state":{state}}}"#, &envelope[..envelope.len() - 1])
}

/// The members that follow the events.
pub fn findings_as_json(history: &History) -> String {
    format!(r#""gap":{},"rejects":[{}]"#, history.gap.as_deref().unwrap_or("null"), history.rejects.join(","))
}

pub fn run(Asking { file, aggregate, id, as_of, machine, json }: Asking) -> Outcome {
    let (plan, cut) = (Arc::new(file.load_as(false, Purpose::Current)?), as_of.cut()?);
    let historian = Historian::new(&Generations::open(&plan, &Patience::default())?.serving()?)?;
    let history = historian.ask(find_aggregate(historian.plan(), &aggregate)?, &id, cut, machine.means())?;
    let (mut count, mut text) = (0, String::from(r#"{"events":["#));
    let plain = |text: String| say(text.replace(|letter: char| letter.is_control() && letter != '\n', ""));
    history.each(None, |moment| {
        let Moment { version, event_type, occurred_at, payload, state, .. } = &moment;
        match json {
            true => text.extend([if count > 0 { "," } else { "" }, &as_json(&moment)]),
            false => plain(format!(
                "{version}  {event_type}  {}\n    event {payload}\n    state {state}",
                occurred_at.as_deref().unwrap_or_default()
            )),
        }
        count += 1;
        true
    })?;
    if json {
        say(format!("{text}],{}}}", findings_as_json(&history)));
    } else {
        history.gap.iter().for_each(|gap| plain(format!("gap {gap}")));
        history.rejects.iter().for_each(|reject| plain(format!("reject {reject}")));
    }
    match cut {
        _ if count > 0 || history.has_findings => {}
        Some(cut) => note(format!("{aggregate} {id:?} has no event as of {cut}")),
        None => return Err(format!("{aggregate} {id:?} has no event").into()),
    }
    Ok(if history.has_findings { FINDINGS } else { CLEAN })
}
