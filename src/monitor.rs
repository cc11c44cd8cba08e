//! The HTTP endpoints that say how a process is doing. None shows a row or an event, and so a run's need no token.

use std::net::SocketAddr;
use std::sync::Arc;

use foldline::health::{Health, Status};
use foldline::{Means, Plan};
use hyper::StatusCode;
use prometheus_client::registry::Registry;

use crate::console::{self, Console};
use crate::http::{self, Problem, Request, Response};
use crate::serve::Access;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

pub fn ready(status: &Status) -> Response {
    match status.troubles.first() {
        _ if status.ready => http::respond(StatusCode::OK, TEXT, "ready\n"),
        Some(trouble) => {
            http::respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{} is failing\n", trouble.subject))
        }
        None => http::respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "not following\n"),
    }
}

pub fn status(status: &Status) -> Response {
    http::json(StatusCode::OK, serde_json::to_string(status).unwrap_or_default())
}

/// `register` adds those of the write side.
pub fn metrics(status: Status, register: &dyn Fn(&mut Registry)) -> Response {
    http::respond(StatusCode::OK, OPEN_METRICS, crate::metrics::text(status, register))
}

/// Serves a run's endpoints and its console for as long as the process lives.
pub fn listen(address: SocketAddr, health: Arc<Health>, plan: Arc<Plan>, means: Means) -> Result<SocketAddr, String> {
    let console = Console::new(&plan, &means, false).map_err(|error| error.to_string())?;
    // Where `serve` would refuse to start, only the console is closed.
    let access = Access::new(&plan, address, false).ok().map(Arc::new);
    http::listen(address, 1, move |request: Request| {
        let (health, console, access) = (health.clone(), console.clone(), access.clone());
        async move {
            match request.uri().path() {
                "/health" => Ok(http::respond(StatusCode::OK, TEXT, "alive\n")),
                "/ready" => Ok(ready(&health.status())),
                "/status" => Ok(status(&health.status())),
                "/metrics" => Ok(metrics(health.status(), &|_| {})),
                path if console::owns(path) => console.answer(access.as_deref(), request).await,
                _ => {
                    let known = "there are /health, /ready, /status, /metrics and /console";
                    Err(Problem::new(StatusCode::NOT_FOUND, "no_route", known))
                }
            }
        }
    })
}
