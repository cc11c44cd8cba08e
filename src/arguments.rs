//! The commands and their options.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use foldline::{Cluster, Means, generate};
use foldline_commands::saga::Share;
use foldline_model::budget::Budget;
use foldline_model::limits::WORKERS;
use foldline_plan::files::Location;
use foldline_plan::purpose::Purpose;
use foldline_plan::{LoadError, Options, Plan};

/// Exact, fast projections of an event log, from one pipeline file.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 clean, 1 failed, 2 wrong usage, 3 published with findings.")]
pub enum Command {
    /// Generate orders, replay them, and show what was found
    Demo {
        /// Where to put the events and the tables [default: a new temporary folder]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// How many orders to generate
        #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u64).range(1..=generate::MAX_COUNT))]
        orders: u64,
        /// Instead serve a brokerage with traffic and faults, and its console, until it is interrupted
        #[arg(long, conflicts_with = "orders")]
        live: bool,
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = address, requires = "live")]
        listen: SocketAddr,
        #[command(flatten)]
        machine: Machine,
    },
    /// Report every mistake in a pipeline file, without reading any source
    Check {
        /// The pipeline file
        config: PathBuf,
        /// Lay this section of [profiles] over the file
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
    },
    /// Read the sources to their present end, publish the tables, and exit
    Replay {
        #[command(flatten)]
        running: Running,
        #[command(flatten)]
        spread: Spread,
        #[command(flatten)]
        as_of: crate::timeline::AsOf,
        /// Write the tables only to this folder or URL, marked as not authoritative, and make no checkpoint
        #[arg(long, value_name = "URL", conflicts_with = "rebuild")]
        into: Option<String>,
    },
    /// Catch up with the sources, and keep the tables current until SIGTERM
    Run {
        #[command(flatten)]
        running: Running,
        #[command(flatten)]
        spread: Spread,
        /// Serve /console, /metrics, /status, /health and /ready here, as in 127.0.0.1:9464
        #[arg(long, value_name = "ADDRESS", value_parser = address)]
        listen: Option<SocketAddr>,
    },
    #[command(flatten)]
    Switch(crate::generations::Switching),
    /// Show one aggregate's events, each with the state after it
    History(crate::timeline::Asking),
    /// Rewrite the sources' archives into buckets by aggregate, which replay faster and can be looked up in
    Compact {
        #[command(flatten)]
        file: PipelineFile,
        /// Only this source's; may be repeated
        #[arg(long = "source", value_name = "NAME")]
        sources: Vec<String>,
        /// Then delete the files that have been compacted
        #[arg(long)]
        remove_originals: bool,
        #[command(flatten)]
        machine: Machine,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// Take commands and answer queries over HTTP, until SIGTERM
    Serve(Serving),
    /// Send a load of orders to a service, and report its latencies
    #[command(after_help = "A bearer token is taken from FOLDLINE_TOKEN.")]
    Load {
        #[command(flatten)]
        settings: generate::load::Settings,
        /// Print the report as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List or export the audit trail of the commands
    Audit(Auditing),
    /// Show the outbox's backlog and dead letters, or have events published again
    Outbox(Relaying),
    /// List the open sagas and reactions, or show, retry or resolve one
    Sagas(crate::sagas::Asking),
    /// Run the payment service of the marketplace example, until it is killed
    Payments(crate::payments::Settings),
    #[command(flatten)]
    Recover(crate::recovery::Recovery),
    /// Say what is behind or stuck, since when and why
    Status {
        #[command(flatten)]
        file: PipelineFile,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Operate(Operation),
    /// Run the tests that are written beside a pipeline file
    Test(crate::testing::Asking),
    /// Draft a pipeline file from a sample of events
    Init(crate::init::Asking),
    /// Work out whether a projection pays
    Cost(crate::cost::Asking),
    /// Print the JSON Schema of pipeline files, for editors
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Generate example data
    #[command(subcommand)]
    Gen(Generator),
}

#[derive(Args)]
pub struct PipelineFile {
    /// The pipeline file
    pub config: PathBuf,
    /// The folder of the embedded log, the default checkpoints and what spills [default: .foldline/NAME beside the file]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Keep just this table, with checkpoints of its own; may be repeated
    #[arg(long = "table", value_name = "NAME", value_delimiter = ',')]
    tables: Vec<String>,
    /// Lay this section of [profiles] over the file
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

impl PipelineFile {
    pub fn of(config: PathBuf) -> PipelineFile {
        PipelineFile { config, data: None, tables: Vec::new(), profile: None }
    }

    pub fn load(&self) -> Result<Plan, LoadError> {
        self.load_as(false, Purpose::Current)
    }

    pub fn load_as(&self, serves: bool, purpose: Purpose) -> Result<Plan, LoadError> {
        Plan::load_with(
            &self.config,
            &Options {
                data: self.data.clone(),
                tables: self.tables.clone(),
                profile: self.profile.clone(),
                serves,
                purpose,
            },
        )
    }
}

/// A path from the present folder, or a URL.
pub fn location(url: &str) -> Result<Location, Box<dyn std::error::Error>> {
    Ok(Location::parse(url, &std::env::current_dir()?)?)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    /// Decides commands, and appends their events
    Command,
    /// Keeps the tables in memory, and answers reads
    Query,
    /// Commits checkpoints, and writes the sinks
    Projector,
    /// Publishes the outbox
    Relay,
    /// Runs sagas and reactions, and sends their effects
    Saga,
}

#[derive(Args)]
pub struct Serving {
    #[command(flatten)]
    pub running: Running,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = address)]
    pub listen: SocketAddr,
    /// What this process does; may be repeated [default: all]
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
    pub roles: Vec<Role>,
    /// The partitions of a log in Kafka that it takes at its start, as in 0,1 [default: all]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub partitions: Option<Vec<usize>>,
    /// Where other processes redirect the commands of its partitions [default: the address that it listens on]
    #[arg(long, value_name = "URL", value_parser = service_url)]
    pub advertise: Option<String>,
    /// As runner I of N, from 0: take that share of the sagas at once, and the others once they are overdue
    #[arg(long, value_name = "I/N", default_value = "0/1", value_parser = share)]
    pub share: Share,
    /// Answer anyone, on any address, although the pipeline has no tokens
    #[arg(long)]
    pub allow_unauthenticated: bool,
}

fn share(text: &str) -> Result<Share, &'static str> {
    let numbers = text.split_once('/').and_then(|(index, of)| index.trim().parse().ok().zip(of.trim().parse().ok()));
    numbers.filter(|(index, of)| index < of).map(|(index, of)| Share { index, of }).ok_or("write it as in 0/2 or 1/2")
}

pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.replace("localhost:", "127.0.0.1:").parse().map_err(|_| "write it as in 127.0.0.1:8080")
}

pub fn service_url(text: &str) -> Result<String, &'static str> {
    let url =
        url::Url::parse(text).ok().filter(|url| url.scheme().starts_with("http") && !url.authority().contains('@'));
    url.map(|url| url.as_str().trim_end_matches('/').into()).ok_or("write it as in http://10.0.0.1:8080")
}

#[derive(Args)]
pub struct Auditing {
    #[command(flatten)]
    pub file: PipelineFile,
    /// As in outcome=refused, stream_id=ID, actor=NAME or since=2026-01-31
    #[arg(value_name = "COLUMN=VALUE")]
    pub conditions: Vec<String>,
    /// Write the rows to a new Parquet file
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    pub export: Option<PathBuf>,
    /// Print one JSON object for each
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Relaying {
    #[command(flatten)]
    pub file: PipelineFile,
    /// Have these dead letters tried again [default: all]
    #[arg(long, value_name = "SEQ", num_args = 0.., group = "action")]
    pub replay: Option<Vec<i64>>,
    /// Have the relay go on without these dead letters
    #[arg(long, value_name = "SEQ", num_args = 1.., group = "action")]
    pub discard: Option<Vec<i64>>,
    /// Have all events from this number on published again
    #[arg(long, value_name = "SEQ", group = "action")]
    pub from: Option<i64>,
    /// Print one JSON object
    #[arg(long, group = "action")]
    pub json: bool,
}

#[derive(Args)]
pub struct Running {
    #[command(flatten)]
    pub file: PipelineFile,
    #[command(flatten)]
    pub machine: Machine,
    /// Set the checkpoint aside, and make the tables anew from the sources and the repairs
    #[arg(long)]
    pub rebuild: bool,
    /// Print the summary as one JSON object, and log in JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Operation {
    /// List the unresolved rejects, or show one
    Rejects {
        #[command(flatten)]
        file: PipelineFile,
        /// The reject to show
        id: Option<String>,
        /// List the resolved ones too
        #[arg(long, conflicts_with = "id")]
        all: bool,
        /// Print just the record
        #[arg(long, requires = "id", conflicts_with = "json")]
        raw: bool,
        /// Print one JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Have poison judged again from its original bytes, or deliver a corrected record
    Redrive {
        #[command(flatten)]
        file: PipelineFile,
        /// The rejects [default: all unresolved poison]
        ids: Vec<String>,
        /// A file with the corrected record, in the form that `rejects --raw` prints
        #[arg(long, value_name = "FILE", requires = "ids")]
        record: Option<PathBuf>,
        /// Why, for the record
        #[arg(long, default_value = "redriven", value_parser = reason)]
        reason: String,
    },
    /// Pass the one version that an aggregate waits for
    Skip {
        #[command(flatten)]
        file: PipelineFile,
        aggregate: String,
        aggregate_id: String,
        #[arg(allow_negative_numbers = true)]
        version: i64,
        /// Why, for the record
        #[arg(long, value_parser = reason)]
        reason: String,
    },
    /// Resolve rejects, or the events parked at one version, without applying them
    Dismiss {
        #[command(flatten)]
        file: PipelineFile,
        /// The rejects
        #[arg(required_unless_present = "parked", conflicts_with = "parked")]
        ids: Vec<String>,
        /// The parked events
        #[arg(long, num_args = 3, value_names = ["AGGREGATE", "AGGREGATE_ID", "VERSION"], action = clap::ArgAction::Set)]
        parked: Option<Vec<String>>,
        /// Why, for the record
        #[arg(long, value_parser = reason)]
        reason: String,
    },
}

pub fn reason(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_string()).filter(|text| !text.is_empty()).ok_or("a reason may not be empty")
}

#[derive(Subcommand)]
pub enum Generator {
    /// An archive of order events, the authority's table, and a pipeline file for them
    Orders {
        /// A folder or an s3:// URL
        dir: String,
        #[command(flatten)]
        settings: generate::Settings,
        /// Print what was planted as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Send customers' orders and a venue's fills to the brokerage example, and print what was seen as JSON
    #[command(after_help = "A bearer token is taken from FOLDLINE_TOKEN.")]
    Brokerage(generate::brokerage::Settings),
    /// Replay orders as they are generated, without storing them, and check the totals
    Replay {
        /// A folder for the pipeline file, the tables and what spills
        dir: PathBuf,
        /// How many orders, of about ten events each
        #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..=generate::MAX_COUNT))]
        orders: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[command(flatten)]
        machine: Machine,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct Machine {
    /// Worker threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=WORKERS as u64))]
    workers: Option<usize>,
    /// The memory that the process may use, as in 4GiB [default: 85% of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<usize>,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let (number, unit) =
        text.trim().split_at(text.trim().find(char::is_alphabetic).ok_or("give it a unit, as in 4GiB or 512MiB")?);
    let unit = unit.to_ascii_lowercase();
    let power = unit
        .split_at_checked(1)
        .filter(|(_, rest)| ["", "b", "i", "ib"].contains(rest))
        .and_then(|(first, _)| "kmgt".find(first));
    let base: f64 = if unit.ends_with('b') && !unit.ends_with("ib") { 1000.0 } else { 1024.0 };
    let bytes =
        number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32 + 1));
    bytes.filter(|bytes| *bytes >= 1.0).map(|bytes| bytes as usize).ok_or("write it as in 4GiB or 512MiB")
}

impl Machine {
    pub fn means(&self) -> Means {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(WORKERS);
        let fit = |bytes: usize| (1..=cores()).rfind(|&workers| Budget::least(workers) <= bytes).unwrap_or(1);
        let workers = self.workers.unwrap_or_else(|| self.memory.map_or_else(cores, fit));
        let (last_resort, release) = (crate::process::give_up, || mimalloc::collect(true));
        Means { workers, memory: self.memory, cluster: None, last_resort: Some(last_resort), release: Some(release) }
    }
}

#[derive(Args)]
pub struct Spread {
    /// Run as one of several processes, which listen on these addresses, as in a:7400,b:7400
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "process", value_parser = host)]
    hosts: Vec<String>,
    /// This one's position among them, from 0
    #[arg(long, value_name = "N", requires = "hosts")]
    process: Option<usize>,
}

fn host(text: &str) -> Result<String, &'static str> {
    let has_port = |text: &&str| {
        text.rsplit_once(':')
            .is_some_and(|(name, port)| !name.is_empty() && port.parse::<std::num::NonZeroU16>().is_ok())
    };
    Some(text.trim()).filter(has_port).map(String::from).ok_or("write each as in 10.0.0.1:7400")
}

impl Spread {
    pub fn over(self, means: Means) -> Result<Means, String> {
        if let Some(twice) = self.hosts.iter().enumerate().find(|(index, host)| self.hosts[..*index].contains(host)) {
            return Err(format!("--hosts has {} twice\n  hint: give each process an address of its own", twice.1));
        }
        Ok(Means { cluster: self.process.map(|process| Cluster { hosts: self.hosts, process }), ..means })
    }
}
