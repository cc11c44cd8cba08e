//! The command line.

use std::path::Path;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use foldline::{Plan, Run, Summary, generate};
use foldline_plan::Options;
use foldline_plan::purpose::Purpose;
use foldline_plan::sink::Destination;
use foldline_plan::source::Medium;

use crate::arguments::{Command, Generator, Running, location};
use crate::report::{self, note, say};
use crate::{
    audit, cost, demo, generations, init, monitor, operate, outbox, payments, process, recovery, sagas, serve, status,
    testing, timeline,
};

/// The exit statuses.
pub const CLEAN: u8 = 0;
pub const FAILED: u8 = 1;
/// Finished and published, with findings.
pub const FINDINGS: u8 = 3;

pub type Outcome = Result<u8, Box<dyn std::error::Error>>;

fn check(config: &Path, profile: Option<String>) -> Outcome {
    let plan = Plan::load_with(config, &Options { profile, ..Options::default() })?;
    let sources = plan
        .sources
        .iter()
        .filter_map(|source| if let Medium::Kafka(topics) = &source.medium { Some(&topics.connection) } else { None });
    let sinks = plan.sinks.iter().filter_map(|sink| {
        if let Destination::Kafka { connection, .. } = &sink.destination { Some(connection) } else { None }
    });
    let outbox = plan.service.outbox.iter().map(|outbox| &outbox.connection);
    sources.chain(sinks).chain(outbox).try_for_each(foldline_stores::kafka::check)?;
    say(report::checked(config, &plan));
    Ok(CLEAN)
}

pub fn conclude(summary: &Summary, json: bool) -> Outcome {
    say(if json { serde_json::to_string(summary)? } else { report::replayed(summary) });
    Ok(if summary.has_findings() { FINDINGS } else { CLEAN })
}

fn token() -> Option<String> {
    std::env::var("FOLDLINE_TOKEN").ok().map(|token| token.trim().into())
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Demo { dir, live: true, listen, machine, .. } => demo::live::run(dir, listen, machine),
        Command::Demo { dir, orders, machine, .. } => demo::run(dir, orders, machine.means()),
        Command::Check { config, profile } => check(&config, profile),
        Command::Replay { running: Running { file, machine, rebuild, json }, spread, as_of, into } => {
            process::log_to_standard_error(json);
            let purpose = match (as_of.cut()?, into.as_deref().map(location).transpose()?) {
                (cut, Some(into)) => file.load()?.check_unused(&into).map(|()| Purpose::Trial { into, cut })?,
                (None, None) => Purpose::Current,
                (Some(_), None) => Command::command()
                    .error(ErrorKind::MissingRequiredArgument, "--as-of needs --into, a place for its tables")
                    .exit(),
            };
            let run = Run::replaying(file.load_as(false, purpose)?, spread.over(machine.means())?).rebuilding(rebuild);
            process::RUN.get_or_init(|| run.health());
            conclude(&report::with_progress(|report| run.execute(report))?, json)
        }
        Command::Switch(switching) => generations::run(switching),
        Command::History(asking) => timeline::run(asking),
        Command::Compact { file, sources, remove_originals, machine, json } => {
            process::log_to_standard_error(json);
            let plan = std::sync::Arc::new(file.load()?);
            let all = report::with_progress(|report| {
                foldline::compact::compact(&plan, &sources, remove_originals, &machine.means(), report)
            })?;
            say(if json {
                serde_json::json!({ "sources": all }).to_string()
            } else {
                all.iter().map(report::compacted).collect::<Vec<_>>().join("\n")
            });
            Ok(CLEAN)
        }
        Command::Gen(Generator::Replay { dir, orders, seed, machine, json }) => {
            process::log_to_standard_error(json);
            demo::stream(&dir, orders, seed, machine.means(), json)
        }
        Command::Run { running: Running { file, machine, rebuild, json }, spread, listen } => {
            process::log_to_standard_error(json);
            let plan = std::sync::Arc::new(file.load()?);
            let run = Run::following(plan.clone(), spread.over(machine.means())?).rebuilding(rebuild);
            process::RUN.get_or_init(|| run.health());
            process::stop_on_signal(run.health().patience.clone())?;
            listen.map(|address| monitor::listen(address, run.health(), plan, machine.means())).transpose()?;
            conclude(&run.execute(&|_| {})?, json)
        }
        Command::Recover(recovery) => recovery::run(recovery),
        Command::Status { file, json } => status::run(file.load()?, json),
        Command::Serve(serving) => serve::run(serving, |_| {}),
        Command::Load { settings, json } => {
            let report = generate::load::run(settings, token().as_deref())?;
            say(if json { serde_json::to_string(&report)? } else { report::loaded(&report) });
            Ok(if report.errors + report.unexpected > 0 { FINDINGS } else { CLEAN })
        }
        Command::Test(asking) => testing::run(asking),
        Command::Init(asking) => init::run(asking),
        Command::Cost(asking) => cost::run(asking),
        Command::Schema => {
            say(include_str!("../configs/pipeline.schema.json").trim_end().into());
            Ok(CLEAN)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "foldline", &mut script);
            say(String::from_utf8(script)?);
            Ok(CLEAN)
        }
        Command::Audit(auditing) => audit::run(auditing),
        Command::Outbox(relaying) => outbox::run(relaying),
        Command::Sagas(asking) => sagas::run(asking),
        Command::Payments(settings) => payments::run(settings),
        Command::Operate(operation) => operate::run(operation),
        Command::Gen(Generator::Brokerage(settings)) => {
            say(serde_json::to_string(&generate::brokerage::run(settings, token().as_deref())?)?);
            Ok(CLEAN)
        }
        Command::Gen(Generator::Orders { dir, settings, json }) => {
            let location = location(&dir)?;
            let planted = generate::orders(&settings, &location)?;
            say(if json { serde_json::to_string(&planted)? } else { report::generated(&planted, &location) });
            Ok(CLEAN)
        }
    }
}

/// Runs the command that the process was started with, and exits. A program [registers](crate::rules) its own rules first.
pub fn main() -> ! {
    // The other workers would wait for ever on one that has died. Nothing half-done is visible.
    std::panic::set_hook(Box::new(|panic| {
        if !foldline_model::guard::is_guarded() {
            note(format!("error: a fault in Foldline itself; please report it: {panic}"));
            process::end(FAILED);
        }
    }));
    let status = run(Command::parse()).unwrap_or_else(|error| {
        note(format!("error: {error}"));
        FAILED
    });
    process::end(status)
}
