//! Calls providers, and tells what certainly had no effect from what may have had one.
//!
//! No reason quotes a URL, a header or a body.

use std::time::Duration;

use foldline_plan::saga::Provider;
use foldline_stores::http::client_for;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, Url};

use super::request::{HttpCall, Outcome};

const REPLY_BYTES: usize = 1 << 20;

/// Of a request that has got no whole reply.
pub(super) fn broken(error: &reqwest::Error, name: &str) -> Outcome {
    if error.is_connect() || error.is_builder() {
        let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
        let cause = causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()).last();
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        return Outcome::Failed { reason: format!("{name} cannot be reached{cause}"), may_pass: error.is_connect() };
    }
    let what = if error.is_timeout() { "did not answer in time" } else { "broke the connection off" };
    Outcome::Unknown { reason: format!("{name} {what}"), may_pass: true }
}

pub(super) struct Line {
    name: String,
    url: Url,
    client: Client,
}

impl Line {
    pub fn new(Provider { name, url, headers }: &Provider) -> Result<Line, String> {
        let client = client_for(url, headers);
        let client =
            client.map_err(|_| format!("no client can be made for `{name}`: are there certificates to trust?"))?;
        Ok(Line { name: format!("`{name}`"), url: url.clone(), client })
    }

    fn address(&self, path: &str) -> Url {
        let (mut url, (path, query)) = (self.url.clone(), path.split_once('?').unwrap_or((path, "")));
        if !path.is_empty() {
            url.set_path(&format!("{}{path}", self.url.path().trim_end_matches('/')));
        }
        if !query.is_empty() {
            url.set_query(Some(&self.url.query().map_or(query.into(), |own| format!("{own}&{query}"))));
        }
        url
    }

    async fn exchange(&self, call: &HttpCall, key: &str, time: Duration) -> Result<(u16, Vec<u8>), reqwest::Error> {
        let method = Method::from_bytes(call.method.as_bytes()).unwrap_or(Method::POST);
        let mut request = self.client.request(method, self.address(&call.path)).timeout(time);
        if !call.is_look_up {
            request = request.header("idempotency-key", key);
        }
        if call.body.is_some() && call.headers.iter().all(|own| own.0 != CONTENT_TYPE.as_str()) {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        request = call.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let mut response = request.body(call.body.clone().unwrap_or_default()).send().await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await?.filter(|_| body.len() <= REPLY_BYTES) {
            body.extend_from_slice(&chunk);
        }
        Ok((response.status().as_u16(), body))
    }

    pub async fn send(&self, call: &HttpCall, operation_id: &str, time: Duration) -> Outcome {
        let (status, body) = match self.exchange(call, operation_id, time).await {
            Ok(reply) => reply,
            Err(error) => return broken(&error, &self.name),
        };
        let (reason, may_pass) = (|| format!("{} answered {status}", self.name), call.retry_on.contains(&status));
        match status {
            404 if call.is_look_up => Outcome::Absent,
            202 if call.is_look_up => Outcome::Unknown { reason: reason(), may_pass },
            200..300 => Outcome::Answered(body),
            _ if call.is_look_up => Outcome::Unknown { reason: reason(), may_pass },
            // These say that the caller is wrong or early, and nothing about what it asks for.
            401 | 403..=405 | 407 | 408 | 425 | 429 | 503 => Outcome::Failed { reason: reason(), may_pass },
            400..500 if may_pass => Outcome::Failed { reason: reason(), may_pass },
            400..500 => Outcome::Refused(reason()),
            _ => Outcome::Unknown { reason: reason(), may_pass },
        }
    }
}
