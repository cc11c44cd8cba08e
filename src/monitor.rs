//! The HTTP endpoints of a running pipeline. None shows a row or an event.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use foldline::health::Health;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

async fn ready(State(health): State<Arc<Health>>) -> (StatusCode, String) {
    let status = health.status();
    match status.troubles.first() {
        _ if status.ready => (StatusCode::OK, "ready\n".into()),
        Some(trouble) => (StatusCode::SERVICE_UNAVAILABLE, format!("{} is failing\n", trouble.subject)),
        None => (StatusCode::SERVICE_UNAVAILABLE, "not following\n".into()),
    }
}

/// Serves for as long as the process lives.
pub fn listen(address: SocketAddr, health: Arc<Health>) -> Result<(), Box<dyn std::error::Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind(address))
        .map_err(|error| format!("cannot listen on {address}: {error}"))?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    let status = async |State(health): State<Arc<Health>>| {
        ([(header::CONTENT_TYPE, "application/json")], serde_json::to_string(&health.status()).unwrap_or_default())
    };
    let metrics = async |State(health): State<Arc<Health>>| {
        ([(header::CONTENT_TYPE, OPEN_METRICS)], crate::metrics::text(health.status()))
    };
    let routes = Router::new()
        .route("/health", get(async || "alive\n"))
        .route("/ready", get(ready))
        .route("/status", get(status))
        .route("/metrics", get(metrics));
    std::thread::spawn(move || runtime.block_on(async { axum::serve(listener, routes.with_state(health)).await }));
    Ok(())
}
