//! `foldline sagas`. It reads the log, and asks for a change with the commands that HTTP has too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use foldline::{Patience, Plan};
use foldline_commands::saga::{Errand, Open, Post, Status, events_of, open_sagas};
use foldline_commands::{Front, Logs, Meters, Ownership, Reason};
use foldline_plan::saga::{RESOLVE, RETRY};
use foldline_stores::log::{Event, as_time};
use serde_json::{Value, json};

use crate::arguments::{PipelineFile, reason};
use crate::report::{count, printable, say};
use crate::{CLEAN, FINDINGS, Outcome};

const STATUSES: [&str; 6] = ["running", "held", "waiting", "compensating", "parked", "compensated"];
/// For how long the writer of a partition in Kafka is listened for.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Asking {
    #[command(flatten)]
    file: PipelineFile,
    /// List only those of this saga or reaction
    #[arg(long, value_name = "NAME")]
    saga: Option<String>,
    /// List only those with this status. Of the compensated, only those are open that watch for a late success
    #[arg(long, value_parser = STATUSES)]
    status: Option<String>,
    /// List at most this many, the parked ones first and then the oldest
    #[arg(long, default_value_t = 100)]
    limit: usize,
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
        /// `succeeded` goes on, `failed` compensates, and `closed` ends it as it is
        #[arg(long = "as", value_name = "OUTCOME", value_parser = ["succeeded", "failed", "closed"])]
        outcome: String,
        /// With `succeeded`: the step's result, if it declares one
        #[arg(long, value_name = "JSON")]
        result: Option<String>,
        /// Why, for the record
        #[arg(long, value_parser = reason)]
        reason: String,
    },
}

fn find(plan: &Plan, name: &str) -> Result<usize, String> {
    let names: Vec<_> = plan.service.sagas.iter().map(|saga| saga.name.as_str()).collect();
    let found = names.iter().position(|own| own.eq_ignore_ascii_case(name));
    found.ok_or_else(|| format!("there is no saga or reaction {name:?}; there are: {}", names.join(", ")))
}

fn status(open: &Open) -> &'static str {
    if open.is_held { "held" } else { open.status.name() }
}

fn list(plan: &Plan, mut open: Vec<Open>, asking: &Asking) -> (String, u8) {
    open.retain(|own| asking.status.as_ref().is_none_or(|wanted| wanted == status(own)));
    open.sort_by_key(|own| own.status != Status::Parked);
    let counts = STATUSES.map(|name| (name, open.iter().filter(|own| status(own) == name).count()));
    let exit = if open.first().is_some_and(|own| own.status == Status::Parked) { FINDINGS } else { CLEAN };
    let (shown, name) = (open.iter().take(asking.limit), |own: &Open| &plan.service.sagas[own.saga].name);
    if asking.json {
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
    lines.extend((open.len() > asking.limit).then(|| format!("  and {} more", open.len() - asking.limit)));
    (lines.join("\n"), exit)
}

fn show(events: &[Event], as_json: bool) -> String {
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
    if as_json { format!(r#"{{"events":[{}]}}"#, lines.join(",")) } else { lines.join("\n") }
}

/// Sends `command` to each of the sagas, and stops at the first that refuses it.
fn ask(logs: &Arc<Logs>, saga: usize, ids: &[String], command: &str, body: &Value) -> Outcome {
    let (meters, patience, name) = (Meters::default(), Patience::default(), &logs.plan.service.sagas[saga].name);
    let writers = (!logs.has_owners()).then(|| logs.writers(&Ownership::default())).transpose()?;
    let front = writers.map(|writers| Arc::new(Front::start(logs, writers, &meters, &patience)));
    let (post, runtime) = (Post::new(logs, front), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let actor = format!("operator:{}", std::env::var("USER").unwrap_or_default()).trim_end_matches(':').to_string();
    for id in ids {
        let (aggregate, command, id, body) = (name.clone(), command.into(), id.clone(), body.to_string());
        let errand = Errand { aggregate, command, id, actor: actor.clone(), body, ..Errand::default() };
        let began = Instant::now();
        while let Err(refusal) = runtime.block_on(post.send(&errand)) {
            if refusal.reason != Reason::Failed || began.elapsed() > PATIENCE {
                return Err(format!("{name} {:?}: {}", errand.id, refusal.detail).into());
            }
            patience.sleep(PATIENCE / 50);
        }
    }
    Ok(CLEAN)
}

pub fn run(asking: Asking) -> Outcome {
    let plan = Arc::new(asking.file.load()?);
    if plan.service.sagas.is_empty() {
        return Err("the pipeline has no saga or reaction\n  hint: declare one, as in [sagas.NAME]".into());
    }
    let logs = Arc::new(Logs::open(&plan, false)?);
    let done =
        |key: &str, ids: &[String], text: String| say(if asking.json { json!({ key: ids }).to_string() } else { text });
    match &asking.action {
        None => {
            let saga = asking.saga.as_ref().map(|name| find(&plan, name)).transpose()?;
            let (text, exit) = open_sagas(&logs, |mut open| {
                open.retain(|own| saga.is_none_or(|saga| saga == own.saga));
                list(&plan, open, &asking)
            })?;
            say(text);
            Ok(exit)
        }
        Some(Action::Show { saga, id }) => {
            let events = events_of(&logs, &plan.service.sagas[find(&plan, saga)?].name, id)?;
            if events.is_empty() {
                return Err(format!("{saga} {id:?} has no event").into());
            }
            say(show(&events, asking.json));
            Ok(CLEAN)
        }
        Some(Action::Retry { saga, ids }) => {
            let saga = find(&plan, saga)?;
            let parked = |open: Vec<Open>| {
                let own = open.iter().filter(|own| own.saga == saga && own.status == Status::Parked);
                own.map(|own| own.id.to_string()).collect()
            };
            let ids: Vec<String> = if ids.is_empty() { open_sagas(&logs, parked)? } else { ids.clone() };
            let text = format!("{} will be tried again by a runner", ids.len());
            ask(&logs, saga, &ids, RETRY, &json!({})).inspect(|_| done("retried", &ids, text))
        }
        Some(Action::Resolve { saga, id, outcome, result, reason }) => {
            let (ids, body) =
                (std::slice::from_ref(id), json!({ "outcome": outcome, "result": result, "reason": reason }));
            let text = format!("{saga} {id:?} is resolved as {outcome}");
            ask(&logs, find(&plan, saga)?, ids, RESOLVE, &body).inspect(|_| done("resolved", ids, text))
        }
    }
}
