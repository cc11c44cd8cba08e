//! Clients for HTTP.

use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, redirect};

/// It follows no redirect, and repeats nothing by itself.
pub fn client(is_secure: bool, is_direct: bool, headers: HeaderMap) -> Result<Client, reqwest::Error> {
    let builder = Client::builder().redirect(redirect::Policy::none()).retry(reqwest::retry::never());
    // Servers commonly end an idle connection after five seconds, and a request that meets that is in doubt.
    let builder = builder.pool_idle_timeout(Duration::from_secs(4)).user_agent("foldline").default_headers(headers);
    let builder = if is_direct { builder.no_proxy() } else { builder };
    if is_secure { builder } else { builder.tls_certs_only([]) }.build()
}
