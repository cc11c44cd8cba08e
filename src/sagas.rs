//! `foldline sagas`, and what the console shares with it. It reads the log, and asks for a change with the commands that HTTP has too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use foldline::{Patience, Plan};
use foldline_commands::saga::{Errand, Open, Post, Status, events_of, open_sagas};
use foldline_commands::{Front, Logs, Meters, Ownership, Reason, Refusal};
use foldline_plan::saga::{RESOLVE, RETRY};
use foldline_stores::log::{Event, LogError, as_time};
use serde_json::{Value, json};

use crate::arguments::{PipelineFile, reason};
use crate::report::{count, printable, say};
use crate::{CLEAN, FINDINGS, Outcome};

pub const STATUSES: [&str; 6] = ["running", "held", "waiting", "compensating", "parked", "compensated"];
/// For how long the writer of a partition in Kafka is listened for.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unknown(String),
    #[error("{saga} {id:?}: {}", refusal.detail)]
    Refused { saga: String, id: String, refusal: Box<Refusal> },
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Runtime(#[from] std::io::Error),
}

#[derive(Args)]
pub struct Filter {
    /// List only those of this saga or reaction
    #[arg(long, value_name = "NAME")]
    pub saga: Option<String>,
    /// List only those with this status. Of the compensated, only those are open that watch for a late success
    #[arg(long, value_parser = STATUSES)]
    pub status: Option<String>,
    /// List at most this many, the parked ones first and then the oldest
    #[arg(long, default_value_t = 100)]
    pub limit: usize,
}

#[derive(Args)]
pub struct Resolution {
    /// `succeeded` goes on, `failed` compensates, and `closed` ends it as it is
    #[arg(long = "as", value_name = "OUTCOME", value_parser = ["succeeded", "failed", "closed"])]
    pub outcome: String,
    /// With `succeeded`: the step's result, if it declares one
    #[arg(long, value_name = "JSON")]
    pub result: Option<String>,
    /// Why, for the record
    #[arg(long, value_parser = reason)]
    pub reason: String,
}

#[derive(Args)]
pub struct Asking {
    #[command(flatten)]
    file: PipelineFile,
    #[command(flatten)]
    filter: Filter,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Show each event of one
    Show { saga: String, id: String },
    /// Give parked ones their attempts anew
    Retry {
        saga: String,
        /// [default: all that are parked]
        ids: Vec<String>,
    },
    /// Say what has come of a parked one's step, or close it
    Resolve {
        saga: String,
        id: String,
        #[command(flatten)]
        resolution: Resolution,
    },
}

pub fn open(plan: &Arc<Plan>) -> Result<Arc<Logs>, Failure> {
    if plan.service.sagas.is_empty() {
        let message = "the pipeline has no saga or reaction\n  hint: declare one, as in [sagas.NAME]";
        return Err(Failure::Unknown(message.into()));
    }
    Ok(Arc::new(Logs::open(plan, false)?))
}

fn find(plan: &Plan, name: &str) -> Result<usize, Failure> {
    let names: Vec<_> = plan.service.sagas.iter().map(|saga| saga.name.as_str()).collect();
    let found = names.iter().position(|own| own.eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        Failure::Unknown(format!("there is no saga or reaction {name:?}; there are: {}", names.join(", ")))
    })
}

fn status(open: &Open) -> &'static str {
    if open.is_held { "held" } else { open.status.name() }
}

fn listing(plan: &Plan, mut open: Vec<Open>, filter: &Filter, as_json: bool) -> (String, u8) {
    open.retain(|own| filter.status.as_ref().is_none_or(|wanted| wanted == status(own)));
    open.sort_by_key(|own| own.status != Status::Parked);
    let counts = STATUSES.map(|name| (name, open.iter().filter(|own| status(own) == name).count()));
    let exit = if open.first().is_some_and(|own| own.status == Status::Parked) { FINDINGS } else { CLEAN };
    let (shown, name) = (open.iter().take(filter.limit), |own: &Open| &plan.service.sagas[own.saga].name);
    if as_json {
        let row = |own: &Open| {
            json!({
                "saga": name(own), "id": own.id, "status": status(own), "step": own.step, "reason": own.reason,
                "since": as_time::text(own.since), "due_at": own.due.map(as_time::text),
            })
        };
        let (counts, sagas) = (Value::from_iter(counts), shown.map(row).collect::<Value>());
        return (json!({ "open": open.len(), "counts": counts, "sagas": sagas }).to_string(), exit);
    }
    let parts = counts.iter().filter(|own| own.1 > 0).map(|(status, number)| format!(", {number} {status}"));
    let mut lines = vec![format!("{} open{}", count(open.len() as u64, "is", "are"), parts.collect::<String>())];
    lines.extend(shown.map(|own| {
        let status = status(own);
        let step = own.step.map(|step| format!(" at {step}")).unwrap_or_default();
        let reason = own.reason.map(|reason| format!("\n      {}", printable(reason))).unwrap_or_default();
        format!("  {} {}  {status}{step} since {}{reason}", name(own), printable(own.id), as_time::text(own.since))
    }));
    lines.extend((open.len() > filter.limit).then(|| format!("  and {} more", open.len() - filter.limit)));
    (lines.join("\n"), exit)
}

/// Also gives the exit status.
pub fn list(logs: &Arc<Logs>, filter: &Filter, as_json: bool) -> Result<(String, u8), Failure> {
    let saga = filter.saga.as_ref().map(|name| find(&logs.plan, name)).transpose()?;
    Ok(open_sagas(logs, |mut open| {
        open.retain(|own| saga.is_none_or(|saga| saga == own.saga));
        listing(&logs.plan, open, filter, as_json)
    })?)
}

pub fn show(logs: &Logs, saga: &str, id: &str, as_json: bool) -> Result<String, Failure> {
    let events = events_of(logs, &logs.plan.service.sagas[find(&logs.plan, saga)?].name, id)?;
    if events.is_empty() {
        return Err(Failure::Unknown(format!("{saga} {id:?} has no event")));
    }
    let line = |Event { version, event_type, occurred_at, payload, metadata, .. }: &Event| {
        let (time, actor) = (as_time::text(*occurred_at), metadata.actor.as_deref());
        if as_json {
            let head = json!({ "version": version, "event_type": event_type, "occurred_at": time, "actor": actor });
            return format!(r#"{{"payload":{payload},{}"#, &head.to_string()[1..]);
        }
        let text = format!("{version}  {time}  {event_type}  {}", actor.unwrap_or_default());
        [text, payload.clone()].map(|text| text.replace(char::is_control, "")).join("\n    ")
    };
    let lines: Vec<_> = events.iter().map(line).collect();
    Ok(if as_json { format!(r#"{{"events":[{}]}}"#, lines.join(",")) } else { lines.join("\n") })
}

/// Sends `command` to each of the sagas, and stops at the first that refuses it.
fn ask(logs: &Arc<Logs>, saga: usize, ids: &[String], command: &str, body: &Value, actor: &str) -> Result<(), Failure> {
    let (meters, patience, name) = (Meters::default(), Patience::default(), &logs.plan.service.sagas[saga].name);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let writers = (!logs.has_owners()).then(|| logs.writers(&Ownership::default())).transpose()?;
    let front = writers.map(|writers| Arc::new(Front::start(logs, writers, &meters, &patience)));
    let post = Post::new(logs, front.clone());
    let outcome = ids.iter().try_for_each(|id| {
        let (aggregate, command, id, body) = (name.clone(), command.into(), id.clone(), body.to_string());
        let errand = Errand { aggregate, command, id, actor: actor.into(), body, ..Errand::default() };
        let began = Instant::now();
        while let Err(refusal) = runtime.block_on(post.send(&errand)) {
            if refusal.reason != Reason::Failed || began.elapsed() > PATIENCE {
                return Err(Failure::Refused { saga: errand.aggregate, id: errand.id, refusal: refusal.into() });
            }
            patience.sleep(PATIENCE / 50);
        }
        Ok(())
    });
    patience.stop();
    front.iter().for_each(|front| front.stop());
    outcome
}

/// Without `ids`, all that are parked. Gives those that will be tried again.
pub fn retry(logs: &Arc<Logs>, saga: &str, ids: Vec<String>, actor: &str) -> Result<Vec<String>, Failure> {
    let saga = find(&logs.plan, saga)?;
    let parked = |open: Vec<Open>| {
        let own = open.iter().filter(|own| own.saga == saga && own.status == Status::Parked);
        own.map(|own| own.id.to_string()).collect()
    };
    let ids = if ids.is_empty() { open_sagas(logs, parked)? } else { ids };
    ask(logs, saga, &ids, RETRY, &json!({}), actor).map(|()| ids)
}

pub fn resolve(logs: &Arc<Logs>, saga: &str, id: &str, resolution: &Resolution, actor: &str) -> Result<(), Failure> {
    let Resolution { outcome, result, reason } = resolution;
    let body = json!({ "outcome": outcome, "result": result, "reason": reason });
    ask(logs, find(&logs.plan, saga)?, &[id.into()], RESOLVE, &body, actor)
}

pub fn run(Asking { file, filter, json, action }: Asking) -> Outcome {
    let logs = open(&Arc::new(file.load()?))?;
    let actor = format!("operator:{}", std::env::var("USER").unwrap_or_default()).trim_end_matches(':').to_string();
    let done = |key: &str, ids: &[String], text: String| say(if json { json!({ key: ids }).to_string() } else { text });
    match action {
        None => {
            let (text, exit) = list(&logs, &filter, json)?;
            say(text);
            return Ok(exit);
        }
        Some(Action::Show { saga, id }) => say(show(&logs, &saga, &id, json)?),
        Some(Action::Retry { saga, ids }) => {
            let ids = retry(&logs, &saga, ids, &actor)?;
            done("retried", &ids, format!("{} will be tried again by a runner", ids.len()));
        }
        Some(Action::Resolve { saga, id, resolution }) => {
            resolve(&logs, &saga, &id, &resolution, &actor)?;
            let text = format!("{saga} {id:?} is resolved as {}", resolution.outcome);
            done("resolved", &[id], text);
        }
    }
    Ok(CLEAN)
}
