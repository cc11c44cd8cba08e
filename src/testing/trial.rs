//! One test: lays out what it is given, takes its steps, and compares the tables.

use std::path::Path;
use std::sync::Arc;

use foldline::Plan;
use foldline_commands::Logs;
use foldline_plan::authoring::Test;
use foldline_plan::authoring::sandbox::{Sandbox, reference_folder, source_folder};
use foldline_stores::log::{Change, Event, FORMAT_VERSION, Group};

use super::Attempt;
use super::compare::{self, Failure};
use super::providers::Providers;
use super::service::Service;

const WORKERS: usize = 1;

fn write<'a>(folder: &Path, records: impl Iterator<Item = &'a String>) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let lines: Vec<_> = records.map(String::as_str).collect();
    std::fs::write(folder.join("given.json"), lines.join("\n") + "\n")
}

fn given_to(source: usize, test: &Test) -> impl Iterator<Item = &String> {
    test.given.iter().filter(move |given| given.source == source).map(|given| &given.record)
}

/// The log with its given events. Commands find those from before it only in files that are compacted.
fn open_log(plan: &Arc<Plan>, log: usize, test: &Test) -> Attempt<Logs> {
    let written = plan.service.commands.iter().map(|command| &plan.aggregates[command.aggregate]);
    let before = written.flat_map(|aggregate| &aggregate.sources).filter(|&&source| source != log);
    let before: Vec<_> = before.map(|&source| plan.sources[source].name.clone()).collect();
    if !before.is_empty() {
        foldline::compact::compact(plan, &before, false, &WORKERS.into(), &|_| {})?;
    }
    let logs = Logs::open(plan, true)?;
    for record in given_to(log, test) {
        let message = format!("{{\"foldline_format\":{FORMAT_VERSION},{}", &record[1..]);
        let event =
            Event::from_message(0, message.as_bytes()).map_err(|why| format!("the log takes no {record}: {why}"))?;
        let change = Change {
            stream: event.stream.clone(),
            expected_version: event.version - 1,
            floor: event.version - 1,
            events: vec![event],
            audit: Vec::new(),
            snapshot: None,
            is_stale: false,
        };
        let mut group = Group { changes: vec![change], ..Group::default() };
        logs.with(0, |log| log.append(&mut group))?;
        if group.changes[0].is_stale {
            return Err("an aggregate's events from before the log must be given before those in it".into());
        }
    }
    Ok(logs)
}

pub fn run(original: &Plan, test: &Test, providers: &Providers) -> Attempt<Vec<Failure>> {
    let temporary = tempfile::TempDir::with_prefix("foldline-test-")?;
    let (folder, tables) = (temporary.path(), test.expected.iter().map(|own| own.table.clone()).collect::<Vec<_>>());
    let plan = Arc::new(original.in_sandbox(&Sandbox { folder, providers: &providers.url, tables: &tables })?);
    for source in (0..plan.sources.len()).filter(|&source| Some(source) != plan.service.log) {
        write(&folder.join(source_folder(source)), given_to(source, test))?;
    }
    for (reference, rows) in test.references.iter().enumerate() {
        write(&folder.join(reference_folder(reference)), rows.iter())?;
    }

    providers.await_calls(&test.calls);
    if let Some(log) = plan.service.log {
        let service = Service::start(open_log(&plan, log, test)?.into())?;
        for (number, step) in (1..).zip(&test.steps) {
            // What follows a step that has gone wrong would only differ because of it.
            if let Some(failure) = service.take(number, step)? {
                return Ok(vec![failure]);
            }
        }
    }

    let all = foldline_pipelines::once::tables(&plan, WORKERS.into())?;
    let differences = test.expected.iter().filter_map(|expected| {
        let output = plan.outputs.iter().position(|own| own.table.name == expected.table).expect("it was asked for");
        compare::rows(&plan.outputs[output].table, &expected.rows, &all[output])
    });
    Ok(providers.failure().into_iter().chain(differences).collect())
}
