//! `foldline payments`: the outside service of the marketplace example, with switches to make it misbehave.

mod books;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use clap::Args;
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use self::books::{Books, Record};
use crate::http::{self, Problem, Reply, Request};
use crate::{Outcome, arguments, process};

const BODY_BYTES: usize = 4096;

/// Each share is of the charges and refunds, from 0 to 1.
#[derive(Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Switches {
    /// The share that it neither carries out nor answers
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    hang: f64,
    /// The share that it answers with 500, and does not carry out
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    fail: f64,
    /// The share that it carries out, and does not answer
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    lose_reply: f64,
    /// The share that it carries out, and answers with half a body
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    garble: f64,
    /// The share that it carries out only after the delay
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    late: f64,
    /// Carry an operation out each time that it is sent
    #[arg(long)]
    no_deduplication: bool,
    /// Answer every look-up with 404
    #[arg(long)]
    no_look_up: bool,
}

#[derive(Args)]
pub struct Settings {
    /// The folder of its records
    records: PathBuf,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8090", value_parser = arguments::address)]
    listen: SocketAddr,
    /// A larger charge is declined
    #[arg(long, default_value_t = 100_000)]
    limit_cents: i64,
    /// For how long it hangs or is late
    #[arg(long, default_value_t = 15_000)]
    delay_ms: u64,
    /// Tell URL/ORDER_ID of each late charge, twice
    #[arg(long, value_name = "URL", value_parser = arguments::service_url)]
    notify: Option<String>,
    #[command(flatten)]
    switches: Switches,
    /// Log in JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Hang,
    Fail,
    LoseReply,
    Garble,
    Late,
}

impl Switches {
    fn draw(&self) -> Option<Fault> {
        let mut left: f64 = rand::random();
        let faults = [Fault::Hang, Fault::Fail, Fault::LoseReply, Fault::Garble, Fault::Late];
        let mut shares = faults.into_iter().zip([self.hang, self.fail, self.lose_reply, self.garble, self.late]);
        let is_drawn = |(fault, share)| {
            left -= share;
            (left < 0.0).then_some(fault)
        };
        shares.find_map(is_drawn)
    }
}

struct Service {
    settings: Settings,
    switches: Mutex<Switches>,
    books: Arc<Books>,
    requests: AtomicU64,
    client: reqwest::Client,
}

#[derive(Deserialize)]
struct Charge {
    order_id: String,
    amount_cents: u32,
}

fn said(record: &Record) -> String {
    json!({ "status": record.status }).to_string()
}

fn read<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Box<Problem>> {
    serde_json::from_slice(body).map_err(|error| Problem::invalid(error.to_string()))
}

impl Service {
    async fn carry_out(self: Arc<Service>, record: Record) -> Reply {
        let switches = self.switches.lock().clone();
        let (fault, delay) = (switches.draw(), Duration::from_millis(self.settings.delay_ms));
        if matches!(fault, Some(Fault::Hang | Fault::Late)) {
            tokio::time::sleep(delay).await;
        }
        if matches!(fault, Some(Fault::Hang | Fault::Fail)) {
            return Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "failed", "a switch has made it fail"));
        }
        let record = self.books.add(record, !switches.no_deduplication).await;
        let mut body = said(&record);
        match (fault, &self.settings.notify) {
            (Some(Fault::LoseReply), _) => tokio::time::sleep(delay).await,
            (Some(Fault::Garble), _) => body.truncate(body.len() / 2),
            (Some(Fault::Late), Some(url)) if record.kind == "charge" => {
                let url = format!("{url}/{}", utf8_percent_encode(&record.order_id, NON_ALPHANUMERIC));
                for _ in 0..2 {
                    drop(self.client.post(&url).body(body.clone()).timeout(delay).send().await);
                }
            }
            _ => {}
        }
        Ok(http::json(StatusCode::OK, body))
    }

    async fn handle(self: Arc<Service>, request: Request) -> Reply {
        let (head, body) = request.into_parts();
        let body =
            Limited::new(body, BODY_BYTES).collect().await.map_err(|error| Problem::invalid(error.to_string()))?;
        let (body, path) = (body.to_bytes(), head.uri.path().split('/').skip(1).collect::<Vec<_>>());
        let key = head.headers.get("idempotency-key").and_then(|key| key.to_str().ok()).map(str::to_string);
        let key = || key.clone().ok_or_else(|| Problem::invalid("it needs an Idempotency-Key"));
        let missing = || Problem::new(StatusCode::NOT_FOUND, "not_found", "there is no such operation or route");
        let requests =
            self.requests.fetch_add(u64::from(!matches!(path[..], ["requests" | "switches"])), Ordering::Relaxed);
        let record = match (head.method.as_str(), &path[..]) {
            ("GET", ["requests"]) => {
                return Ok(http::json(StatusCode::OK, json!({ "requests": requests }).to_string()));
            }
            ("PUT", ["switches"]) => {
                *self.switches.lock() = read(&body)?;
                return Ok(http::json(StatusCode::OK, "{}"));
            }
            ("GET", ["operations", id]) => {
                let found = self.books.find(id).await.filter(|_| !self.switches.lock().no_look_up);
                return Ok(http::json(StatusCode::OK, said(&found.ok_or_else(missing)?)));
            }
            ("POST", ["charges"]) => {
                let Charge { order_id, amount_cents } = read(&body)?;
                let (kind, amount_cents) = ("charge".into(), amount_cents.into());
                let status = if amount_cents > self.settings.limit_cents { "declined" } else { "captured" }.into();
                Record { kind, operation_id: key()?, order_id, amount_cents, status, ..Record::default() }
            }
            ("POST", ["charges", id, "refunds"]) => {
                let charge = self.books.find(id).await.filter(|own| own.status == "captured").ok_or_else(missing)?;
                Record { kind: "refund".into(), operation_id: key()?, status: "refunded".into(), ..charge }
            }
            _ => return Err(missing()),
        };
        // It goes on when its caller has gone.
        tokio::spawn(self.carry_out(record)).await.unwrap_or_else(|_| Err(missing()))
    }
}

pub fn run(settings: Settings) -> Outcome {
    process::log_to_standard_error(settings.json);
    let (path, listen) = (&settings.records, settings.listen);
    if !listen.ip().is_loopback() {
        return Err("this example checks no caller, and so listens only on loopback".into());
    }
    let service = Arc::new(Service {
        books: Books::open(path).map_err(|error| format!("cannot use {}: {error}", path.display()))?,
        switches: Mutex::new(settings.switches.clone()),
        requests: AtomicU64::new(0),
        client: reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?,
        settings,
    });
    http::listen(listen, 1, move |request| service.clone().handle(request))?;
    loop {
        std::thread::park();
    }
}
