//! The real program, left running.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::project::{Project, Ran};
use super::service::Api;

/// Waits for something that must come. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(90), "{what} never came");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Running {
    child: Child,
    log: PathBuf,
}

impl Project {
    pub fn run_command(&self, args: &[&str]) -> Command {
        self.command(&[&["run", "pipeline.toml", "--json", "--listen", "127.0.0.1:0"], args].concat())
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let log = self.path(&format!("{:x}.log", rand::random::<u64>()));
        Running {
            child: command.stdout(Stdio::piped()).stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap(),
            log,
        }
    }

    /// Starts `foldline run`, and waits until it has caught up.
    #[track_caller]
    pub fn start(&self) -> Running {
        let mut running = self.spawn(&mut self.run_command(&[]));
        running.until("readiness", |status| status["ready"] == true);
        running
    }
}

impl Running {
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// Once it listens.
    pub fn address(&self) -> Option<String> {
        Some(self.log().split_once("\"address\":\"")?.1.split_once('"')?.0.into())
    }

    /// The response's status and body.
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        Api(self.address()?).send("GET", path, "", "").map(|answer| (answer.status, answer.text))
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert!(self.child.try_wait().unwrap().is_none(), "it has ended:\n{}", self.log());
    }

    /// The first status of which `holds` is true.
    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            self.assert_alive();
            Some(serde_json::from_str(&self.get("/status")?.1).unwrap()).filter(&holds)
        })
    }

    /// Waits until that many deliveries are committed and published.
    #[track_caller]
    pub fn until_delivered(&mut self, deliveries: usize) -> Value {
        self.until(&format!("delivery {deliveries}"), |status| {
            status["ready"] == true && status["counts"]["deliveries"].as_u64() >= Some(deliveries as u64)
        })
    }

    pub fn signal(&self, signal: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{signal} {}", self.child.id())]).status().unwrap().success()
        );
    }

    #[track_caller]
    pub fn ends(mut self, code: i32) -> Ran {
        let (status, mut out) = (eventually("the end", || self.child.try_wait().unwrap()), String::new());
        self.child.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        Ran { code: status.code().unwrap_or(-1), out, error: self.log() }.exits(code)
    }

    #[track_caller]
    pub fn stop(self, code: i32) -> Ran {
        self.signal("TERM");
        self.ends(code)
    }
}

/// As `kill -9`.
impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
