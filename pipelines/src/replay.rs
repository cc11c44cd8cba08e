//! Reads the sources to their present end, and publishes the tables.

use std::sync::Arc;
use std::time::Instant;

use foldline_operators::Update;
use foldline_plan::Plan;
use foldline_sinks::parquet::ParquetSink;
use foldline_sinks::{Commit, Connector as _, Run, Snapshot};
use foldline_sources::Connector as _;
use foldline_sources::files::FilesSource;

use crate::engine::{self, Collector};
use crate::feed::Target;
use crate::{Error, Summary, passes};

/// How far a replay has come.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    Reading { bytes: u64, total_bytes: u64 },
    Publishing,
}

/// One run for each output.
struct Runs(Vec<Run>);

fn keys(plan: &Plan) -> impl Iterator<Item = &[usize]> {
    plan.outputs.iter().map(|output| &output.table.key[..]).chain([&[0, 1][..]])
}

impl Collector for Runs {
    fn collect(&mut self, output: usize, updates: &[Update]) {
        updates.iter().for_each(|(row, _, copies)| self.0[output].push(row, *copies));
    }

    fn finish(&mut self) {
        self.0.iter_mut().for_each(Run::sort);
    }
}

/// Nothing is published unless every source was read whole and every sink holds its data.
pub fn replay(plan: Plan, workers: usize, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
    let (started, plan) = (Instant::now(), Arc::new(plan));
    let sources = plan.sources.iter().map(|source| FilesSource::open(&source.name, &source.files, &source.needs));
    let references = plan
        .references
        .iter()
        .map(|reference| FilesSource::open(&reference.table.name, &reference.files, &reference.needs));
    let inputs = sources.chain(references).collect::<Result<Vec<_>, _>>()?;
    let tables_of = |outputs: &[usize]| outputs.iter().map(|&output| &plan.outputs[output].table).collect::<Vec<_>>();
    let sinks = plan.sinks.iter().map(|sink| ParquetSink::open(&plan.name, sink, tables_of(&sink.outputs).into_iter()));
    let mut sinks = sinks.collect::<Result<Vec<_>, _>>()?;

    let references =
        (0..plan.references.len()).map(|index| (&inputs[plan.sources.len() + index], Target::Reference(index)));
    let reads: Vec<_> =
        references.chain(passes(&plan).into_iter().map(|pass| (&inputs[pass.source], Target::Events(pass)))).collect();
    let (mut bytes, total_bytes) = (0, reads.iter().map(|(input, _)| input.bytes()).sum());
    let (collectors, counts) = engine::run(
        &plan,
        workers,
        |plan| Runs(keys(plan).map(Run::new).collect()),
        |feed| {
            for (input, target) in reads.iter().take_while(|_| !feed.has_failed()) {
                input.read(&mut |chunk| {
                    bytes += chunk.bytes;
                    report(Progress::Reading { bytes, total_bytes });
                    feed.push(target, chunk)
                })?;
            }
            Ok(())
        },
    )?;

    report(Progress::Publishing);
    let mut runs: Vec<_> = collectors.into_iter().map(|runs| runs.0.into_iter()).collect();
    let snapshots: Vec<_> =
        keys(&plan).map(|key| Snapshot::merge(key, runs.iter_mut().filter_map(Iterator::next))).collect();
    let mut summary = Summary::new(&plan, counts, &snapshots);
    let positions: Vec<_> = inputs.iter().map(|input| input.position()).collect();
    for (connector, sink) in sinks.iter_mut().zip(&plan.sinks) {
        let tables = sink.outputs.iter().map(|&output| (&plan.outputs[output].table, &snapshots[output])).collect();
        let counts = serde_json::to_value(counts).unwrap_or_default();
        connector.stage(&Commit { tables, sources: &positions, counts, threads: workers })?;
    }
    sinks.iter_mut().try_for_each(|sink| sink.switch())?;
    // The output is published by now, and the next run tries again.
    summary.warnings.extend(
        sinks
            .iter_mut()
            .filter_map(|sink| sink.tidy().err())
            .map(|error| format!("old files were not removed: {error}")),
    );
    summary.seconds = started.elapsed().as_secs_f64();
    Ok(summary)
}
