//! Stands in for every provider, inside this process, and answers as the running test says.

use std::sync::Arc;

use foldline::Plan;
use foldline_plan::authoring::Call;
use http_body_util::BodyExt;
use hyper::StatusCode;
use parking_lot::Mutex;

use super::compare::Failure;
use crate::http::{self, Reply, Request};

#[derive(Default)]
struct Script {
    names: Vec<String>,
    awaited: Vec<Call>,
    unexpected: Vec<String>,
}

pub struct Providers {
    /// Each takes its calls under its position in the plan.
    pub url: String,
    script: Arc<Mutex<Script>>,
}

fn is_path(pattern: &str, path: &str) -> bool {
    let is_segment = |(pattern, segment)| pattern == "*" || pattern == segment;
    pattern.split('/').count() == path.split('/').count() && pattern.split('/').zip(path.split('/')).all(is_segment)
}

/// A call that is not awaited gets 404, which has no effect and is not tried again.
async fn answer(script: Arc<Mutex<Script>>, request: Request) -> Reply {
    let target = request.uri().to_string();
    let rest = target.trim_start_matches('/');
    let (provider, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let body = request.into_body().collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let (body, provider, mut script) = (String::from_utf8_lossy(&body), provider.parse().ok(), script.lock());
    let is_it = |call: &Call| {
        Some(call.provider) == provider
            && call.path.as_ref().is_none_or(|pattern| is_path(pattern, path))
            && call.body.matches(&body)
    };
    let Some(Call { status, reply, .. }) = script.awaited.iter().position(is_it).map(|own| script.awaited.remove(own))
    else {
        let name = provider.and_then(|provider| script.names.get(provider)).cloned();
        script.unexpected.extend(name.map(|name| format!("{name} {path} {body}").trim_end().to_string()));
        return Ok(http::json(StatusCode::NOT_FOUND, "{}"));
    };
    Ok(http::json(StatusCode::from_u16(status).unwrap_or_default(), reply))
}

impl Providers {
    /// It listens, on loopback, only if the pipeline has a provider.
    pub fn start(plan: &Plan) -> Result<Providers, String> {
        let names: Vec<_> = plan.service.providers.iter().map(|provider| provider.name.clone()).collect();
        let (is_needed, script) = (!names.is_empty(), Arc::new(Mutex::new(Script { names, ..Script::default() })));
        let shared = script.clone();
        let listen = || http::listen(([127, 0, 0, 1], 0).into(), 1, move |request| answer(shared.clone(), request));
        let address = is_needed.then(listen).transpose()?;
        Ok(Providers { url: address.map(|address| format!("http://{address}")).unwrap_or_default(), script })
    }

    pub fn await_calls(&self, calls: &[Call]) {
        let mut script = self.script.lock();
        (script.awaited, script.unexpected) = (calls.into(), Vec::new());
    }

    /// The calls that have not come, and those that should not have.
    pub fn failure(&self) -> Option<Failure> {
        let Script { names, awaited, unexpected } = &*self.script.lock();
        let show = |own: &Call| format!("{} {} {}", names[own.provider], own.path.as_deref().unwrap_or("*"), own.body);
        (!awaited.is_empty() || !unexpected.is_empty()).then(|| Failure {
            subject: "calls".into(),
            expected: awaited.iter().map(show).collect(),
            actual: unexpected.clone(),
        })
    }
}
