//! `foldline serve`, on each kind of log, and a client for it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::bucket::setting;
use super::project::Project;
use super::running::{Running, eventually};

pub const ORDERS: &str = include_str!("../../../configs/orders.toml");

/// Accounts on the source `log`. Further sections may follow it.
pub const BANK: &str = r#"name = "bank"
commit_interval = "50ms"
[sources.log]
type = "log"
[aggregates.account]
from = ["log"]
state = { balance = "decimal(38,2) default 0", moves = "int default 0" }
events.Moved = { fields = { amount = "decimal(38,2)", memo = "text null" }, require = "state.balance + payload.amount >= 0", set = { balance = "state.balance + payload.amount", moves = "state.moves + 1" } }
events.Closed = { delete = "true" }
[aggregates.account.commands.move]
route = "/accounts/{id}/moves"
creates = "if_missing"
fields = { amount = "decimal(38,2)", memo = "text null", pin = "int null" }
sensitive = ["pin"]
guards = [{ require = "command.amount <> 0", message = "nothing moves" }]
emit = "Moved"
[aggregates.account.commands.close]
emit = [{ type = "Moved", when = "state.balance > 0", payload.amount = "-state.balance" }, "Closed"]
audit_class = "closings"
[aggregates.account.commands.tip]
priority = "low"
emit = { type = "Moved", payload.amount = "0.01" }
[queries.account]
route = "/accounts/{id}"
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Embedded,
    Postgres,
    Kafka,
}

/// Makes a test for each kind of log from a function of the kind.
macro_rules! on_each_log {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use crate::support::service::Kind;

            #[test]
            fn embedded() {
                super::$case(Kind::Embedded);
            }

            #[test]
            #[ignore = "needs PostgreSQL"]
            fn postgres() {
                super::$case(Kind::Postgres);
            }

            #[test]
            #[ignore = "needs Kafka"]
            fn kafka() {
                super::$case(Kind::Kafka);
            }
        }
    )+};
}
pub(crate) use on_each_log;

pub fn new_name() -> String {
    format!("t{:x}", rand::random::<u64>())
}

/// Adds keys to a pipeline's log.
pub fn with_log(pipeline: &str, keys: &str) -> String {
    pipeline.replace("type = \"log\"\n", &format!("type = \"log\"\n{keys}\n"))
}

impl Kind {
    /// The pipeline, with a new log of this kind.
    pub fn keep(self, pipeline: &str) -> String {
        match self {
            Kind::Embedded => pipeline.into(),
            Kind::Postgres => {
                with_log(pipeline, &format!("url = '{}'\nschema = '{}'", setting("FOLDLINE_POSTGRES"), new_name()))
            }
            Kind::Kafka => {
                with_log(pipeline, &format!("brokers = '{}'\ntopic = '{}'", setting("FOLDLINE_KAFKA"), new_name()))
            }
        }
    }
}

pub fn psql() -> Command {
    let mut command = Command::new("psql");
    command
        .args(["-XqAt", "-v", "ON_ERROR_STOP=1", &setting("FOLDLINE_POSTGRES")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn is(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        assert_eq!(self.header("content-type") == Some("application/problem+json"), status >= 300, "{}", self.head);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The problem's detail.
    #[track_caller]
    pub fn fails(&self, status: u16, code: &str) -> String {
        let problem = self.is(status);
        assert_eq!(problem["code"], code, "{problem}");
        problem["detail"].as_str().unwrap().into()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// The address of a service.
#[derive(Clone, Debug)]
pub struct Api(pub String);

impl Api {
    /// Sends a request, and leaves the answer to the caller. `headers` are whole lines.
    pub fn begin(&self, method: &str, path: &str, headers: &str, body: &str) -> Option<TcpStream> {
        let (mut stream, length) = (TcpStream::connect(&self.0).ok()?, body.len());
        let host = if headers.contains("Host:") { String::new() } else { format!("Host: {}\r\n", self.0) };
        let request = format!(
            "{method} {path} HTTP/1.1\r\n{host}Connection: close\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
        );
        // A service that refuses a body may answer before it has read it.
        drop(stream.write_all(request.as_bytes()));
        Some(stream)
    }

    pub fn finish(mut stream: TcpStream) -> Option<Answer> {
        let mut bytes = Vec::new();
        drop(stream.read_to_end(&mut bytes));
        let (head, text) = std::str::from_utf8(&bytes).ok()?.split_once("\r\n\r\n")?;
        Some(Answer { status: head.get(9..12)?.parse().ok()?, head: head.into(), text: text.into() })
    }

    pub fn send(&self, method: &str, path: &str, headers: &str, body: &str) -> Option<Answer> {
        Api::finish(self.begin(method, path, headers, body)?)
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "", "").unwrap()
    }

    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, "", &body.to_string()).unwrap()
    }

    /// Follows redirects, as a client of a log in Kafka must.
    pub fn post_anywhere(&self, path: &str, body: &Value) -> Option<Answer> {
        let answer = self.send("POST", path, "", &body.to_string())?;
        let Some(url) = answer.header("location") else { return Some(answer) };
        let (host, path) = url["http://".len()..].split_once('/').unwrap();
        Api(host.into()).send("POST", &format!("/{path}"), "", &body.to_string())
    }

    pub fn move_by(&self, account: &str, amount: i64) -> Answer {
        self.post(&format!("/accounts/{account}/moves"), json!({ "amount": amount }))
    }

    /// The row, once it has this version.
    #[track_caller]
    pub fn account(&self, account: &str, version: i64) -> Value {
        let look = || {
            Some(self.get(&format!("/accounts/{account}?min_version={version}"))).filter(|answer| answer.status != 202)
        };
        eventually("the version", look).is(200)
    }

    /// The rows of all pages. `path` has a query.
    pub fn all(&self, path: &str) -> Vec<Value> {
        let (mut rows, mut after) = (Vec::new(), String::new());
        loop {
            let page = eventually("the page", || {
                Some(self.get(&format!("{path}{after}"))).filter(|answer| answer.status != 202)
            })
            .is(200);
            rows.extend(page["rows"].as_array().unwrap().iter().cloned());
            let Some(next) = page["next"].as_str() else { return rows };
            after = format!("&after={next}");
        }
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text;
        text.lines()
            .find(|line| line.starts_with(&format!("foldline_{name}{{")))
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

impl Project {
    pub fn serve_command(&self, args: &[&str]) -> Command {
        let data: &[_] = if args.contains(&"--data") { &[] } else { &["--data", "data"] };
        self.command(
            &[&["serve", "pipeline.toml", "--json", "--listen", "127.0.0.1:0", "--workers", "2"], data, args].concat(),
        )
    }

    /// Starts `foldline serve`, and waits until it is up.
    #[track_caller]
    pub fn serve(&self, args: &[&str]) -> (Running, Api) {
        let mut running = self.spawn(&mut self.serve_command(args));
        eventually("health", || {
            running.assert_alive();
            running.get("/health").filter(|answer| answer.0 == 200)
        });
        let api = Api(running.address().unwrap());
        (running, api)
    }

    /// Runs a command that takes the pipeline file and its data.
    pub fn on_data(&self, command: &str, args: &[&str]) -> super::project::Ran {
        self.run(&[&[command, "pipeline.toml", "--data", "data"], args].concat())
    }

    pub fn sqlite(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("data/log.sqlite")).unwrap()
    }
}
