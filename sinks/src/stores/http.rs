//! Requests to the stores that speak HTTP.

use std::time::Duration;

use foldline_stores::{block_on, without_secrets};
use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde::Deserialize;

use super::Fault;

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn client(url: &Url, headers: HeaderMap) -> Result<Client, Fault> {
    let is_direct = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    foldline_stores::http::client(url.scheme() == "https", is_direct, headers).map_err(failed)
}

fn failed(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source()).last();
    Fault::Failed(without_secrets(cause.map_or(String::new(), ToString::to_string)))
}

pub(super) fn exchange(request: RequestBuilder) -> Result<(StatusCode, bytes::Bytes), Fault> {
    let exchange = async {
        let response = request.timeout(TIMEOUT).send().await?;
        Ok((response.status(), response.bytes().await?))
    };
    block_on(exchange).map_err(failed)
}

pub(super) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Fault> {
    serde_json::from_slice(body).map_err(|_| Fault::Failed("its answer is not that of such a store".into()))
}

/// Repeats `work` after growing pauses, while it gives `None` for a store that is too busy.
pub(super) fn until_admitted<T>(mut work: impl FnMut() -> Result<Option<T>, Fault>) -> Result<T, Fault> {
    for attempt in 0..9 {
        match work()? {
            Some(outcome) => return Ok(outcome),
            None => std::thread::sleep(Duration::from_millis(20 << attempt)),
        }
    }
    Err(Fault::Failed("it is too busy to take more".into()))
}
