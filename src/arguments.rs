//! The commands and their options.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use foldline::generate;
use foldline_model::limits::WORKERS;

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
        #[command(flatten)]
        workers: Workers,
    },
    /// Report every mistake in a pipeline file, without reading any source
    Check {
        /// The pipeline file
        config: PathBuf,
    },
    /// Read the sources to their present end, publish the tables, and exit
    Replay(Running),
    /// Catch up with the sources, and keep the tables current until SIGTERM
    Run {
        #[command(flatten)]
        running: Running,
        /// Serve /metrics, /status, /health and /ready here, as in 127.0.0.1:9464
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<SocketAddr>,
    },
    /// Copy the topics of each source that names an archive to it, until SIGTERM
    Archive {
        /// The pipeline file
        config: PathBuf,
        /// Stop at the topics' present end
        #[arg(long)]
        once: bool,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// Say what is behind or stuck, since when and why
    Status {
        /// The pipeline file
        config: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Operate(Operation),
    /// Generate example data
    #[command(subcommand)]
    Gen(Generator),
}

#[derive(Args)]
pub struct Running {
    /// The pipeline file
    pub config: PathBuf,
    #[command(flatten)]
    pub workers: Workers,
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
        /// The pipeline file
        config: PathBuf,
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
        /// The pipeline file
        config: PathBuf,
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
        /// The pipeline file
        config: PathBuf,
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
        /// The pipeline file
        config: PathBuf,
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

fn reason(text: &str) -> Result<String, &'static str> {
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
}

#[derive(Args)]
pub struct Workers {
    /// Worker threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=WORKERS as u64))]
    workers: Option<usize>,
}

impl Workers {
    pub fn count(&self) -> usize {
        self.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(WORKERS))
    }
}
