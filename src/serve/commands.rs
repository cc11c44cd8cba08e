//! A command as HTTP carries it.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use bytes::Bytes;
use foldline_commands::saga::Errand;
use foldline_commands::{Call, Reason, Receipt, Refusal};
use foldline_model::render;
use foldline_plan::command::{Command, Creates, Sender};
use foldline_plan::service::Scope;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderMap, HeaderName};
use hyper::http::request::Parts;

use super::Service;
use super::access::Caller;
use super::routes::{command_path, segment};
use crate::http::{self, Problem, Reply};

const BODY_BYTES: usize = 256 << 10;
const BODY_TIME: Duration = Duration::from_secs(10);

pub async fn read_body(body: Incoming) -> Result<Bytes, Refusal> {
    let too_large =
        || Reason::TooLarge.because(format!("the body is larger than the limit of {} KiB", BODY_BYTES >> 10));
    if body.size_hint().lower() > BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIME, Limited::new(body, BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(_)) => Err(Reason::Invalid.because("the body was cut short")),
        Err(_) => {
            Err(Reason::Invalid.because(format!("the body did not arrive within {} seconds", BODY_TIME.as_secs())))
        }
    }
}

/// Without the quotes that the standards put around a version and a key.
fn header<'a>(headers: &'a HeaderMap, name: &'static str) -> Result<Option<&'a str>, Refusal> {
    let mut values = headers.get_all(HeaderName::from_static(name)).into_iter();
    let Some(value) = values.next() else { return Ok(None) };
    let text = std::str::from_utf8(value.as_bytes()).ok().filter(|_| values.all(|other| other == value));
    let text =
        text.ok_or_else(|| Reason::Invalid.because(format!("the header {name} must be UTF-8, and have one value")))?;
    Ok(Some(text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text)))
}

fn read_head<'a>(head: &'a Parts, command: &Command, call: &mut Call<'a>) -> Result<(), Refusal> {
    call.correlation_id = header(&head.headers, "x-correlation-id")?;
    call.causation_id = header(&head.headers, "x-causation-id")?;
    call.idempotency_key = header(&head.headers, "idempotency-key")?;
    call.expected_version = match (header(&head.headers, "if-match")?, header(&head.headers, "if-none-match")?) {
        (None, None) => None,
        (Some("*"), None) if command.creates == Creates::Never => None,
        (None, Some("*")) => Some(0),
        (Some(version), None) if let Ok(version) = version.parse() => Some(version),
        _ => return Err(Reason::Invalid.because("give If-Match one version, as in \"3\", or If-None-Match *")),
    };
    match head.uri.query() {
        None | Some("") => Ok(()),
        Some(_) => Err(Reason::Invalid.because("a command takes no query; put its fields in the body")),
    }
}

pub fn problem_of(refusal: &Refusal) -> Box<Problem> {
    let status = match refusal.reason {
        Reason::Invalid => StatusCode::BAD_REQUEST,
        Reason::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Reason::Denied => StatusCode::FORBIDDEN,
        Reason::NotFound => StatusCode::NOT_FOUND,
        Reason::Refused => StatusCode::UNPROCESSABLE_ENTITY,
        Reason::VersionConflict | Reason::AlreadyExists | Reason::KeyReused | Reason::Contended => StatusCode::CONFLICT,
        Reason::Throttled | Reason::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        Reason::Failed => StatusCode::SERVICE_UNAVAILABLE,
        Reason::Unknown => StatusCode::GATEWAY_TIMEOUT,
        Reason::Unfoldable => StatusCode::INTERNAL_SERVER_ERROR,
        Reason::Elsewhere { .. } => StatusCode::TEMPORARY_REDIRECT,
    };
    Problem::new(status, refusal.reason.name(), &refusal.detail)
}

fn refuse(service: &Service, command: &Command, refusal: Refusal) -> Box<Problem> {
    let problem = problem_of(&refusal);
    match (refusal.reason, refusal.current_version) {
        // The id goes along, also where it has just been drawn.
        (Reason::Elsewhere { url, aggregate_id }, _) => problem.header(
            header::LOCATION,
            format!("{url}{}/{}", command_path(&service.plan, command), segment(&aggregate_id)),
        ),
        (_, Some(version)) => problem.member("current_version", version),
        _ => problem,
    }
}

/// Takes what a runner in another process sends to the writer of a partition.
pub(super) async fn take_errand(service: &Service, body: Incoming) -> Reply {
    let (front, body) = (service.front()?, read_body(body).await.map_err(|refusal| Problem::invalid(refusal.detail))?);
    let errand: Errand =
        serde_json::from_slice(&body).map_err(|_| Problem::invalid("this is not a runner's command"))?;
    let answer = errand.carry_out(&service.plan, front).await;
    Ok(http::json(StatusCode::OK, serde_json::to_string(&answer).unwrap_or_default()))
}

pub(super) async fn handle(
    service: &Service,
    index: usize,
    id: Option<&Cow<'_, str>>,
    caller: &Caller,
    head: &Parts,
    body: Incoming,
) -> Reply {
    let (started, settings) = (service.started()?, &service.plan.service);
    let (front, command) = (service.front()?, &settings.commands[index]);
    let body = read_body(body).await;
    let mut call =
        Call { command: index, aggregate_id: id.map(|id| &**id), actor: caller.actor.as_deref(), ..Call::default() };
    let fault = read_head(head, command, &mut call)
        .and(body.as_ref().map(|body| call.body = body).map_err(Refusal::clone))
        .err();
    call.is_throttled = command.is_low_priority && service.age(started) > settings.throttle_after;
    let scope = if command.sender == Sender::Anyone { Scope::Command } else { Scope::Admin };
    call.refusal = caller.lacks(scope).map(|why| Reason::Denied.because(why)).or(fault);

    let answer = front.submit(&call).await.map_err(|refusal| refuse(service, command, refusal))?;
    let Receipt { aggregate_id, version, position, command_id, is_repeat } = answer;
    let mut body = String::with_capacity(192);
    body.extend(["{\"", &service.plan.aggregates[command.aggregate].name, "_id\":"]);
    render::string(&aggregate_id, &mut body);
    let _ = write!(body, r#","version":{version},"position":"{position}","command_id":"#);
    render::string(&command_id, &mut body);
    body.push('}');
    let response =
        http::json(if command.creates == Creates::Always { StatusCode::CREATED } else { StatusCode::OK }, body);
    Ok(if is_repeat {
        http::with_header(response, HeaderName::from_static("idempotent-replayed"), "true")
    } else {
        response
    })
}
