//! The command line.

mod demo;
mod report;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use foldline::{Plan, generate};
use foldline_model::limits::WORKERS;
use foldline_plan::files::Location;

use crate::report::{note, say};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Finished and published, with findings.
const FINDINGS: u8 = 3;

type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Exact, fast projections of an event log, from one pipeline file.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 clean, 1 failed, 2 wrong usage, 3 published with findings.")]
enum Command {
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
    Replay {
        /// The pipeline file
        config: PathBuf,
        #[command(flatten)]
        workers: Workers,
        /// Print the summary as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Generate example data
    #[command(subcommand)]
    Gen(Generator),
}

#[derive(Subcommand)]
enum Generator {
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
struct Workers {
    /// Worker threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=WORKERS as u64))]
    workers: Option<usize>,
}

impl Workers {
    fn count(&self) -> usize {
        self.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(WORKERS))
    }
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Demo { dir, orders, workers } => return demo::run(dir, orders, workers.count()),
        Command::Check { config } => say(report::checked(&config, &Plan::load(&config)?)),
        Command::Replay { config, workers, json } => {
            let summary = report::replay_with_progress(Plan::load(&config)?, workers.count())?;
            say(if json { serde_json::to_string(&summary)? } else { report::replayed(&summary) });
            if summary.has_findings() {
                return Ok(FINDINGS.into());
            }
        }
        Command::Gen(Generator::Orders { dir, settings, json }) => {
            let location = Location::parse(&dir, &std::env::current_dir()?)?;
            let planted = generate::orders(&settings, &location)?;
            say(if json { serde_json::to_string(&planted)? } else { report::generated(&planted, &location) });
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    // The other workers would wait for ever on one that has died. Nothing half-done is visible.
    std::panic::set_hook(Box::new(|panic| {
        if !foldline_model::guard::is_guarded() {
            note(format!("error: a fault in Foldline itself; please report it: {panic}"));
            std::process::exit(1);
        }
    }));
    run(Command::parse()).unwrap_or_else(|error| {
        note(format!("error: {error}"));
        ExitCode::FAILURE
    })
}
