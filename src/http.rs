//! What every HTTP server here shares: its limits, and the form of its answers.

use std::borrow::Cow;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const CONNECTIONS: usize = 10_000;
/// Of a request's line and headers. The time also ends an idle connection.
const HEAD_BYTES: usize = 32 << 10;
const HEAD_TIME: Duration = Duration::from_secs(30);
/// How many rows a page has by default, and at most. It ends early once it has that many bytes.
pub const PAGE_ROWS: [usize; 2] = [100, 1000];
pub const PAGE_BYTES: usize = 4 << 20;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    respond(status, "application/json", body)
}

pub fn with_header(mut response: Response, name: HeaderName, value: impl TryInto<HeaderValue>) -> Response {
    response.headers_mut().extend(value.try_into().ok().map(|value| (name, value)));
    response
}

/// An answer in the form of RFC 9457.
#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    body: Value,
    header: Option<(HeaderName, String)>,
}

impl Problem {
    /// `code` is for programs, and `detail` for people.
    pub fn new(status: StatusCode, code: &str, detail: impl Into<String>) -> Box<Problem> {
        let (title, detail) = (status.canonical_reason(), detail.into());
        let body =
            json!({ "type": "about:blank", "title": title, "status": status.as_u16(), "code": code, "detail": detail });
        let may_pass = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        Box::new(Problem { status, body, header: may_pass.then(|| (header::RETRY_AFTER, "1".into())) })
    }

    pub fn invalid(detail: impl Into<String>) -> Box<Problem> {
        Problem::new(StatusCode::BAD_REQUEST, "invalid", detail)
    }

    pub fn unavailable(code: &str, detail: impl Into<String>) -> Box<Problem> {
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, code, detail)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn member(mut self: Box<Self>, name: &str, value: impl Into<Value>) -> Box<Problem> {
        self.body[name] = value.into();
        self
    }

    pub fn header(mut self: Box<Self>, name: HeaderName, value: impl Into<String>) -> Box<Problem> {
        self.header = Some((name, value.into()));
        self
    }

    fn response(self) -> Response {
        let response = respond(self.status, "application/problem+json", self.body.to_string());
        self.header.into_iter().fold(response, |response, (name, value)| with_header(response, name, value))
    }
}

pub type Reply = Result<Response, Box<Problem>>;

pub fn no_route() -> Box<Problem> {
    Problem::new(StatusCode::NOT_FOUND, "no_route", "there is no such route")
}

pub fn other_method(allowed: &str) -> Box<Problem> {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "no_route", format!("this route takes {allowed}"))
        .header(header::ALLOW, allowed)
}

pub fn no_parameter(name: &str, known: &[&str]) -> Box<Problem> {
    let known = if known.is_empty() { "none".into() } else { known.join(", ") };
    Problem::invalid(format!("`{name}` is not a parameter; there are: {known}"))
}

/// A segment of a path.
pub fn decode(segment: &str) -> Result<Cow<'_, str>, Box<Problem>> {
    percent_encoding::percent_decode_str(segment).decode_utf8().map_err(|_| Problem::invalid("the path is not UTF-8"))
}

/// A query's parameters.
pub fn parameters(query: Option<&str>) -> url::form_urlencoded::Parse<'_> {
    url::form_urlencoded::parse(query.unwrap_or_default().as_bytes())
}

pub fn number(name: &str, text: &str, range: std::ops::RangeInclusive<i64>) -> Result<i64, Box<Problem>> {
    let wrong =
        || Problem::invalid(format!("`{name}` must be a whole number from {} to {}", range.start(), range.end()));
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(wrong)
}

pub fn limit(text: &str) -> Result<usize, Box<Problem>> {
    number("limit", text, 1..=PAGE_ROWS[1] as i64).map(|limit| limit as usize)
}

/// Does what waits for a log or a store on a thread of its own.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Box<Problem>> + Send + 'static,
) -> Result<T, Box<Problem>> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.unwrap_or_else(|_| Err(Problem::unavailable("failed", "the service is stopping")))
}

/// Serves for as long as the process lives, and gives the address that it has got.
pub fn listen<F: Future<Output = Reply> + Send + 'static>(
    address: SocketAddr,
    threads: usize,
    handle: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Result<SocketAddr, String> {
    let failed = |error| format!("cannot listen on {address}: {error}");
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    if threads > 1 {
        runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads);
    }
    // Whatever blocks asks a log, over a connection of its own.
    let runtime = runtime.max_blocking_threads(8).enable_all().build().map_err(failed)?;
    let bind = || {
        let _inside = runtime.enter();
        let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).and_then(|()| socket.listen(4096))
    };
    let listener: TcpListener = bind().map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    tracing::info!(%address, "listening");

    let accept = async move {
        let places = Arc::new(Semaphore::new(CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Mostly there is no file descriptor left.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            drop(stream.set_nodelay(true));
            let handle = handle.clone();
            let service = hyper::service::service_fn(move |request| {
                let reply = handle(request);
                async move { Ok::<_, Infallible>(reply.await.unwrap_or_else(|problem| problem.response())) }
            });
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIME)
                .max_buf_size(HEAD_BYTES)
                .half_close(true)
                .writev(false);
            let connection = builder.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { drop((connection.await, place)) });
        }
    };
    std::thread::Builder::new().name("foldline-http".into()).spawn(move || runtime.block_on(accept)).map_err(failed)?;
    Ok(address)
}
