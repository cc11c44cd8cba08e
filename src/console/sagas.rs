//! The open sagas, and what a person can do about a parked one.

use std::sync::Arc;

use foldline_commands::Logs;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::input::{self, Input, Page, required};
use super::{Console, reply};
use crate::http::{self, Problem, Reply};
use crate::sagas::{self, Failure, Filter, Resolution, STATUSES};
use crate::serve;

fn problem(failure: Failure) -> Box<Problem> {
    match failure {
        Failure::Unknown(why) => Problem::new(StatusCode::NOT_FOUND, "not_found", why),
        Failure::Refused { refusal, .. } => serve::problem_of(&refusal),
        Failure::Log(error) => serve::log_failed(&error),
        Failure::Runtime(error) => Problem::unavailable("failed", error.to_string()),
    }
}

fn logs(console: &Console) -> Result<Arc<Logs>, Box<Problem>> {
    let mut known = console.logs.lock();
    let logs = known.clone().map_or_else(|| sagas::open(&console.plan), Ok).map_err(problem)?;
    Ok(known.insert(logs).clone())
}

pub(super) fn list(console: &Console, input: &Input) -> Reply {
    let [saga, status, limit] = input.parameters(["saga", "status", "limit"])?;
    if status.as_deref().is_some_and(|status| !STATUSES.contains(&status)) {
        return Err(Problem::invalid(format!("`status` must be one of: {}", STATUSES.join(", "))));
    }
    let filter = Filter { saga, status, limit: Page::new(None, limit)?.limit };
    Ok(http::json(StatusCode::OK, sagas::list(&logs(console)?, &filter, true).map_err(problem)?.0))
}

pub(super) fn show(console: &Console, input: &Input) -> Reply {
    let [saga, id] = input.parameters(["saga", "id"])?;
    let (saga, id) = (required("saga", saga)?, required("id", id)?);
    Ok(http::json(StatusCode::OK, sagas::show(&*logs(console)?, &saga, &id, true).map_err(problem)?))
}

pub(super) fn retry(console: &Console, input: &Input) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        saga: String,
        ids: Vec<String>,
    }
    let Body { saga, ids } = input.body()?;
    let ids = input::ids(ids)?;
    reply(json!({ "retried": sagas::retry(&logs(console)?, &saga, ids, &input.actor).map_err(problem)? }))
}

pub(super) fn resolve(console: &Console, input: &Input) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        saga: String,
        id: String,
        outcome: String,
        result: Option<String>,
        reason: String,
    }
    let Body { saga, id, outcome, result, reason } = input.body()?;
    let resolution = Resolution { outcome, result, reason: input::reason(&reason)? };
    sagas::resolve(&logs(console)?, &saga, &id, &resolution, &input.actor).map_err(problem)?;
    reply(json!({ "resolved": [id] }))
}
