//! What a load is to do, and what it has seen.

use std::time::Duration;

use clap::{Args, ValueEnum};
use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

use crate::generate::rate;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Probe {
    Plain,
    MinVersion,
}

#[derive(Clone, Debug, Args)]
pub struct Settings {
    /// The service, as in http://127.0.0.1:8080; several take the requests in turn
    #[arg(required = true, value_name = "URL", value_parser = host)]
    pub hosts: Vec<String>,
    /// Requests a second, whatever the answers; 0 sends each as soon as a connection is free
    #[arg(long, default_value_t = 1000)]
    pub rate: u32,
    /// For how long
    #[arg(long, default_value_t = 10)]
    pub seconds: u32,
    /// Send this many requests instead
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    pub commands: Option<u64>,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Requests that may be under way at once
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=8192))]
    pub connections: u16,
    /// Orders that are open at one time
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub orders: u32,
    /// Place them before the clock starts
    #[arg(long)]
    pub preload: bool,
    /// The share of commands that go to one order
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub hot_share: f64,
    /// That order [default: a new one]
    #[arg(long, value_name = "ID")]
    pub hot_order: Option<String>,
    /// A file with the ids of orders that exist already, one on each line
    #[arg(long, value_name = "FILE")]
    pub old_orders: Option<std::path::PathBuf>,
    /// The share of commands that cancel the next of those, for as long as there is one
    #[arg(long, default_value_t = 0.5, value_parser = rate, value_name = "SHARE", requires = "old_orders")]
    pub old_share: f64,
    /// The share of commands that expect an outdated version
    #[arg(long, default_value_t = 0.01, value_parser = rate, value_name = "SHARE")]
    pub stale_share: f64,
    /// The share of requests that read an order
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub read_share: f64,
    /// Read an order as soon as a command to it is acknowledged
    #[arg(long)]
    pub probe: Option<Probe>,
    /// After this share of the commands
    #[arg(long, default_value_t = 0.05, value_parser = rate, value_name = "SHARE")]
    pub probe_share: f64,
}

pub(crate) fn host(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| url.scheme() == "http" && url.path() == "/" && url.username().is_empty());
    url.and_then(|url| Some(format!("{}:{}", url.host()?, url.port_or_known_default()?)))
        .ok_or("write it as in http://127.0.0.1:8080")
}

/// It is shown as percentiles in milliseconds.
#[derive(Debug)]
pub struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Times {
        Times(Histogram::new_with_max(86_400_000_000, 3).expect("its bounds are valid"))
    }
}

impl Times {
    pub(crate) fn add(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros() as u64);
    }

    pub fn percentiles(&self) -> [(&'static str, f64); 6] {
        let named = [("p50", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];
        named.map(|(name, quantile)| (name, self.0.value_at_quantile(quantile) as f64 / 1000.0))
    }
}

impl Serialize for Times {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let count = ("count", serde_json::Value::from(self.0.len()));
        serializer.collect_map([count].into_iter().chain(self.percentiles().map(|(name, time)| (name, time.into()))))
    }
}

#[derive(Debug, Default, Serialize)]
pub struct HotOrder {
    pub id: String,
    pub version: i64,
    /// What this load has added.
    pub total_cents: i64,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub seconds: f64,
    /// Those that were timed, and answered.
    pub commands: u64,
    pub commands_per_second: f64,
    /// With those before and after the clock.
    pub accepted: u64,
    /// Those of them that cancelled an old order.
    pub old_accepted: u64,
    /// 409s that were asked for, and others.
    pub stale: u64,
    pub conflicts: u64,
    pub overloaded: u64,
    /// No answer, or a 5xx.
    pub errors: u64,
    pub unexpected: u64,
    pub reads: u64,
    pub reads_per_second: f64,
    pub probes: u64,
    /// Those that did not show their command.
    pub stale_probes: u64,
    /// From the time at which a request was due.
    pub command_ms: Times,
    pub read_ms: Times,
    /// From the acknowledgement.
    pub probe_ms: Times,
    pub paid_cents: i64,
    /// Of the last command.
    pub position: String,
    pub hot_order: HotOrder,
}
