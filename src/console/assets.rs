//! The files of the page. They hold no data, so anyone may have them.

use hyper::{Method, StatusCode, header};

use crate::http::{self, Reply};

/// Nothing from elsewhere, nothing inline, and no way to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),+ $(,)?) => { &[$(($name, include_str!(concat!("page/", $name)))),+] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "app.js",
    "chart.js",
    "dialog.js",
    "dom.js",
    "findings.js",
    "flow.js",
    "format.js",
    "generations.js",
    "layout.js",
    "live.js",
    "overview.js",
    "sagas.js",
    "tables.js",
    "timeline.js",
];

/// `path` is what follows `/console`.
pub(super) fn answer(method: &Method, path: &str) -> Reply {
    let name = match path.strip_prefix('/') {
        _ if method != Method::GET && method != Method::HEAD => return Err(http::other_method("GET, HEAD")),
        None => "index.html",
        // The page's links are relative, so that it works under a proxy's prefix.
        Some("" | "index.html") => {
            let response = http::respond(StatusCode::PERMANENT_REDIRECT, "text/plain", "");
            return Ok(http::with_header(response, header::LOCATION, "../console"));
        }
        Some(name) => name,
    };
    let (_, text) = FILES.iter().find(|file| file.0 == name).ok_or_else(http::no_route)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    let response = http::respond(StatusCode::OK, kind, *text);
    Ok(headers.into_iter().fold(response, |response, (name, value)| http::with_header(response, name, value)))
}
