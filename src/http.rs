//! What every HTTP server here shares: its limits, and the form of its answers.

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
