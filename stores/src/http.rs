//! Clients for HTTP.

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, RequestBuilder, StatusCode, Url, redirect};

use crate::{block_on, without_secrets};

/// It follows no redirect, and repeats nothing by itself.
pub fn client(is_secure: bool, is_direct: bool, headers: HeaderMap) -> Result<Client, reqwest::Error> {
    let builder = Client::builder().redirect(redirect::Policy::none()).retry(reqwest::retry::never());
    // Servers commonly end an idle connection after five seconds, and a request that meets that is in doubt.
    let builder = builder.pool_idle_timeout(Duration::from_secs(4)).user_agent("foldline").default_headers(headers);
    let builder = if is_direct { builder.no_proxy() } else { builder };
    if is_secure { builder } else { builder.tls_certs_only([]) }.build()
}

/// For a service that a pipeline file names. A proxy is not asked for one on this machine.
pub fn client_for(url: &Url, headers: &[(String, String)]) -> Result<Client, String> {
    let header = |(name, value): &(String, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name).ok()?, value))
    };
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|own| own.is_loopback());
    client(url.scheme() == "https", is_local, headers.iter().filter_map(header).collect()).map_err(cause)
}

fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source()).last();
    without_secrets(cause.map_or(String::new(), ToString::to_string))
}

/// Waits for the whole answer.
pub fn exchange(request: RequestBuilder) -> Result<(StatusCode, Bytes), String> {
    let exchange = async {
        let response = request.timeout(Duration::from_secs(30)).send().await?;
        Ok((response.status(), response.bytes().await?))
    };
    block_on(exchange).map_err(cause)
}
