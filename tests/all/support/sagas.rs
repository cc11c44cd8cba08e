//! The marketplace with its payment service, a provider that answers as it is told, and ways to look at sagas.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::project::Project;
use super::running::{Running, eventually};
use super::service::{Api, Kind};

pub const MARKETPLACE: &str = include_str!("../../../configs/marketplace.toml");

/// Jobs, whose events set off whatever follows this text.
pub const JOBS: &str = r#"name = "jobs"
commit_interval = "50ms"
[sources.log]
type = "log"
[aggregates.job]
from = ["log"]
state = { notes = "text default ''" }
events.Opened = { fields = { what = "text", amount = "decimal(38,2) null" } }
events.Noted = { fields = { note = "text" }, set.notes = "state.notes || payload.note || ' '" }
commands.open = { creates = "if_missing", fields = { what = "text default 'x'", amount = "decimal(38,2) null" }, emit = "Opened" }
commands.note = { fields = { note = "text" }, guards = [{ require = "command.note <> 'no'", message = "not that" }], emit = "Noted" }
"#;

pub struct Market {
    pub project: Project,
    pub payments: Api,
    _process: Running,
}

impl Market {
    /// Calls time out after `timeout`.
    pub fn new(kind: Kind, pipeline: &str, timeout: &str, switches: &[&str]) -> Market {
        let project = Project::empty();
        let words = [&["payments", "payments", "--json", "--listen", "127.0.0.1:0"], switches].concat();
        let process = project.spawn(&mut project.command(&words));
        let payments = Api(eventually("the payment service", || process.address()));
        let text = pipeline.replace("127.0.0.1:8090", &payments.0).replace("../data/", "");
        let text = text.replace(":-5s", &format!(":-{timeout}")).replace("250ms", "10ms");
        project.write("pipeline.toml", kind.keep(&text) + "[sinks.lake]\ntype = 'parquet'\nurl = 'out'\n");
        Market { project, payments, _process: process }
    }

    pub fn switch(&self, switches: Value) {
        self.payments.send("PUT", "/switches", "", &switches.to_string()).unwrap().is(200);
    }

    /// The statuses of the provider's records of an order, once all of its records can be seen.
    pub fn records(&self, order: &str) -> Vec<String> {
        eventually("the records", || (!self.project.path("payments/.open").exists()).then_some(()));
        let files = self.project.files("payments").into_iter().filter(|file| file.ends_with(".json"));
        let records: String = files.map(|file| self.project.read(&format!("payments/{file}"))).collect();
        let records = records.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        records.filter(|own| own["order_id"] == order).map(|own| own["status"].as_str().unwrap().into()).collect()
    }
}

impl Api {
    pub fn place(&self, order: &str, qty: i64, amount_cents: i64) {
        let body = json!({ "sku": "tea", "qty": qty, "amount_cents": amount_cents });
        self.post(&format!("/commands/order/place/{order}"), body).is(201);
    }

    pub fn open(&self, job: &str, what: &str) {
        self.post(&format!("/commands/job/open/{job}"), json!({ "what": what })).is(200);
    }

    /// The row, once its column has that value.
    #[track_caller]
    pub fn row_with(&self, table: &str, id: &str, column: &str, value: impl Into<Value>) -> Value {
        let (value, path) = (value.into(), format!("/tables/{table}/{id}"));
        let look =
            || serde_json::from_str::<Value>(&self.get(&path).text).ok().filter(|own| own["row"][column] == value);
        eventually(&format!("{column} = {value} in {path}"), look)["row"].clone()
    }
}

impl Project {
    /// Each event's type, and its step if it has one.
    pub fn story(&self, saga: &str, id: &str) -> String {
        let shown = self.on_data("sagas", &["--json", "show", saga, id]).exits(0).json();
        tell(
            shown["events"]
                .as_array()
                .unwrap()
                .iter()
                .map(|own| (own["event_type"].as_str().unwrap(), own["payload"].clone())),
        )
    }
}

pub fn tell<'a>(events: impl Iterator<Item = (&'a str, Value)>) -> String {
    let word =
        |(kind, payload): (&str, Value)| payload["step"].as_str().map_or(kind.into(), |step| format!("{kind}:{step}"));
    events.map(word).collect::<Vec<String>>().join(" ")
}

/// A request's line, its headers in small letters, and its body.
#[derive(Clone, Debug)]
pub struct Heard {
    pub line: String,
    pub headers: Vec<String>,
    pub body: String,
}

type Script = Box<dyn FnMut(&Heard) -> (u16, String) + Send>;

/// Answers with a status and a body. Status 0 ends the connection without a word.
pub struct Provider {
    pub url: String,
    heard: Arc<Mutex<Vec<Heard>>>,
    script: Arc<Mutex<Script>>,
}

impl Provider {
    pub fn new(script: impl FnMut(&Heard) -> (u16, String) + Send + 'static) -> Provider {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let provider =
            Provider { url: url.clone(), heard: Arc::default(), script: Arc::new(Mutex::new(Box::new(script))) };
        let (all, script) = (provider.heard.clone(), provider.script.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let mut reader = BufReader::new(stream.unwrap());
                let mut head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let (Some(line), headers) = (head.next(), head.collect::<Vec<_>>()) else { continue };
                let length = headers.iter().find_map(|header| header.strip_prefix("content-length: ")?.parse().ok());
                let mut body = String::new();
                drop(reader.by_ref().take(length.unwrap_or(0)).read_to_string(&mut body));
                let heard = Heard { line: line.replace(" HTTP/1.1", ""), headers, body };
                all.lock().unwrap().push(heard.clone());
                if let (status @ 1.., body) = (script.lock().unwrap())(&heard) {
                    let head = format!("Connection: close\r\nLocation: {url}/moved\r\nContent-Length: {}", body.len());
                    drop(write!(reader.get_mut(), "HTTP/1.1 {status} X\r\n{head}\r\n\r\n{body}"));
                }
            }
        });
        provider
    }

    pub fn answer_with(&self, script: impl FnMut(&Heard) -> (u16, String) + Send + 'static) {
        *self.script.lock().unwrap() = Box::new(script);
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.heard.lock().unwrap().clone()
    }

    /// The lines of the requests whose path has `word`.
    pub fn lines(&self, word: &str) -> Vec<String> {
        self.heard().into_iter().map(|own| own.line).filter(|line| line.contains(word)).collect()
    }

    /// The jobs, with this provider as `p`, and then `rest`.
    pub fn pipeline(&self, rest: &str) -> String {
        format!(
            "{JOBS}[providers.p]\nurl = '{}'\nheaders.Authorization = 'Bearer ${{KEY:-hush-hush}}'\n{rest}",
            self.url
        )
    }
}
