//! Finds what a request is for.

use std::borrow::Cow;
use std::sync::Arc;

use foldline::Plan;
use foldline_commands::saga::ERRANDS;
use foldline_plan::command::{Command, Creates};
use foldline_plan::service::Scope;
use foldline_stores::log::LogError;
use hyper::header::HeaderName;
use hyper::{Method, StatusCode};
use matchit::Router;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::reads::{GENERATION, Read};
use super::{Service, commands, history, openapi};
use crate::http::{self, PAGE_ROWS, Problem, Reply, Request, parameters};
use crate::{console, monitor};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// How many columns of a key a generic route takes.
const KEY_SEGMENTS: usize = 16;

#[derive(Clone, Copy)]
enum Target {
    Health,
    Ready,
    Status,
    Metrics,
    OpenApi,
    Staleness,
    Audit,
    History,
    Command(usize),
    /// A position among the served tables, and whether this is the route that the pipeline file gives it.
    Table(usize, bool),
}

pub(super) struct Routes {
    get: Router<Target>,
    post: Router<Target>,
}

pub(super) fn segment(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// The generic route of a command, without the aggregate's id.
pub(super) fn command_path(plan: &Plan, command: &Command) -> String {
    format!("/commands/{}/{}", plan.aggregates[command.aggregate].name, command.name)
}

pub(super) fn command_paths(plan: &Plan, command: &Command) -> impl Iterator<Item = String> {
    let path = command_path(plan, command);
    let own = command.route.iter().map(|route| route.path.clone());
    let all = own.chain([format!("{path}/{{id}}")]).chain((command.creates == Creates::Always).then_some(path));
    all.filter(|_| command.has_routes())
}

/// The generic routes of a table: with none of its key's columns, and then with one more each.
pub(super) fn table_paths(table: &foldline_plan::table::Table) -> impl Iterator<Item = String> {
    let path = |count| {
        (1..=count).fold(format!("/tables/{}", segment(&table.name)), |path, key| format!("{path}/{{key{key}}}"))
    };
    (0..=table.key.len().min(KEY_SEGMENTS)).map(path)
}

impl Routes {
    pub fn new(plan: &Plan) -> Result<Routes, matchit::InsertError> {
        let (mut get, mut post) = (Router::new(), Router::new());
        for (path, target) in [
            ("/health", Target::Health),
            ("/ready", Target::Ready),
            ("/status", Target::Status),
            ("/metrics", Target::Metrics),
            ("/openapi.json", Target::OpenApi),
            ("/staleness", Target::Staleness),
            ("/audit", Target::Audit),
            ("/history/{aggregate}/{id}", Target::History),
        ] {
            get.insert(path, target)?;
        }
        for (index, command) in plan.service.commands.iter().enumerate() {
            command_paths(plan, command).try_for_each(|path| post.insert(path, Target::Command(index)))?;
        }
        for (index, served) in plan.served.iter().enumerate() {
            served.route.iter().try_for_each(|route| get.insert(&route.path, Target::Table(index, true)))?;
            table_paths(&plan.outputs[served.output].table)
                .try_for_each(|path| get.insert(path, Target::Table(index, false)))?;
        }
        Ok(Routes { get, post })
    }

    /// Also gives the path's parameters.
    fn find<'p>(&self, method: &Method, path: &'p str) -> Result<(Target, Vec<Cow<'p, str>>), Box<Problem>> {
        let router = match *method {
            Method::GET | Method::HEAD => Some(&self.get),
            Method::POST => Some(&self.post),
            _ => None,
        };
        let Some(found) = router.and_then(|router| router.at(path).ok()) else {
            let allowed =
                [(&self.get, "GET, HEAD"), (&self.post, "POST")].into_iter().filter(|own| own.0.at(path).is_ok());
            return Err(match allowed.map(|own| own.1).collect::<Vec<_>>().join(", ") {
                allowed if allowed.is_empty() => {
                    Problem::new(StatusCode::NOT_FOUND, "no_route", "there is no such route; /openapi.json lists them")
                }
                allowed => http::other_method(&allowed),
            });
        };
        Ok((*found.value, found.params.iter().map(|(_, value)| http::decode(value)).collect::<Result<_, _>>()?))
    }
}

pub(super) fn misdirected(role: &str) -> Box<Problem> {
    Problem::new(StatusCode::MISDIRECTED_REQUEST, "other_role", format!("this process does not have the role `{role}`"))
}

/// The cause is logged, since it says more about the log than a caller should learn.
pub fn log_failed(error: &LogError) -> Box<Problem> {
    tracing::warn!(cause = %error, "a request could not read the log");
    Problem::unavailable("failed", "the log cannot be read")
}

pub(super) async fn blocking<T: Send + 'static>(
    service: &Arc<Service>,
    work: impl FnOnce(&Service) -> Result<T, Box<Problem>> + Send + 'static,
) -> Result<T, Box<Problem>> {
    let service = service.clone();
    http::blocking(move || work(&service)).await
}

fn staleness(service: &Service) -> Reply {
    let (started, reached) = (service.started()?, service.reached().unwrap_or_default());
    let staleness = started
        .freshness
        .staleness(&reached)
        .ok_or_else(|| Problem::unavailable("failed", "the log does not answer"))?;
    Ok(http::json(StatusCode::OK, serde_json::to_string(&staleness).unwrap_or_default()))
}

fn audit(service: &Service, query: &str) -> Reply {
    let logs = service.started()?.logs.as_ref().ok_or_else(|| misdirected("command"))?;
    let (mut filter, mut after, mut limit) = (Default::default(), None, PAGE_ROWS[0]);
    for (name, value) in parameters(Some(query)) {
        match &*name {
            "after" => after = Some(value),
            "limit" => limit = http::limit(&value)?,
            _ => crate::audit::narrow(&mut filter, &name, &value).map_err(Problem::invalid)?,
        }
    }
    match logs.with(0, |log| log.audit(&filter, after.as_deref(), limit)) {
        Ok(page) => Ok(http::json(StatusCode::OK, crate::audit::page_as_json(&page))),
        Err(LogError::Refused { message, .. }) => Err(Problem::invalid(message)),
        Err(error) => Err(log_failed(&error)),
    }
}

pub(super) async fn handle(service: Arc<Service>, request: Request) -> Reply {
    if console::owns(request.uri().path()) {
        return Box::pin(service.console.clone().answer(Some(&service.access), request)).await;
    }
    let (head, body) = request.into_parts();
    let (mut lane, is_post) = (service.lanes.current(), head.method == Method::POST);
    // Commands keep to the rules that the process was started with.
    let mut found = (if is_post { &service.routes } else { &lane.routes }).find(&head.method, head.uri.path());
    match found {
        Ok((Target::Health, _)) if service.is_up() => return Ok(http::json(StatusCode::OK, r#"{"status":"ready"}"#)),
        Ok((Target::Health, _)) => {
            return Err(Problem::unavailable("not_ready", "it is starting or stopping, or cannot write its log"));
        }
        Ok((Target::Ready, _)) => return Ok(monitor::ready(&service.status())),
        _ => {}
    }
    if is_post && head.uri.path() == ERRANDS && service.access.is_runner(&head.headers) {
        return commands::take_errand(&service, body).await;
    }
    let (caller, mut is_named) = (service.access.caller(&head.method, &head.headers)?, false);
    if let Some((_, name)) = parameters(head.uri.query()).find(|own| own.0 == GENERATION.0).filter(|_| !is_post) {
        caller.needs(Scope::Read)?;
        lane.tables.as_ref().ok_or_else(|| misdirected("query"))?;
        lane = match (service.lanes.loaded(&name), name.to_string()) {
            (Some(loaded), _) => loaded,
            (None, name) => blocking(&service, move |service| service.lanes.named(&name)).await?,
        };
        (found, is_named) = (lane.routes.find(&head.method, head.uri.path()), true);
    }
    let (target, parameters) = found?;
    match target {
        Target::Command(command) => {
            return commands::handle(&service, command, parameters.first(), caller, &head, body).await;
        }
        Target::OpenApi => {}
        // Findings quote records.
        Target::Table(served, _) if served < foldline_plan::sink::Findings::ALL.len() => caller.needs(Scope::Admin)?,
        Target::Audit | Target::History => caller.needs(Scope::Admin)?,
        _ => caller.needs(Scope::Read)?,
    }
    let named = |response| {
        lane.generation.iter().fold(response, |response, own| {
            http::with_header(response, HeaderName::from_static("foldline-generation"), &own.name)
        })
    };
    match target {
        Target::Table(served, is_own) => {
            let answer = Read::new(&service, &lane, served, is_own, &parameters, head.uri.query())?.answer().await;
            // After a switch the old generation may be ahead of the new one, and the caller's next read would go back.
            if !is_named && lane.generation.is_some() && !Arc::ptr_eq(&lane, &service.lanes.current()) {
                return Box::pin(handle(service.clone(), Request::from_parts(head.clone(), body))).await;
            }
            let status = answer.as_ref().map_or_else(|problem| problem.status(), |response| response.status());
            if matches!(status, StatusCode::OK | StatusCode::NOT_FOUND) {
                service.reads.inc();
            }
            answer.map(named)
        }
        Target::History => {
            let (own, means) = (lane.clone(), service.lanes.means.clone());
            history::answer(move || own.historian(), means, &parameters, head.uri.query()).await.map(named)
        }
        Target::Staleness => blocking(&service, staleness).await,
        Target::Audit => {
            let query = head.uri.query().unwrap_or_default().to_string();
            blocking(&service, move |service| audit(service, &query)).await
        }
        Target::OpenApi => Ok(http::json(StatusCode::OK, openapi::document(&service.plan, &lane.plan).to_string())),
        Target::Metrics => {
            blocking(&service, |service| Ok(monitor::metrics(service.status(), &|registry| service.register(registry))))
                .await
        }
        _ => Ok(monitor::status(&service.status())),
    }
}
