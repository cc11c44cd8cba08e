//! Feeds the real dataflow from memory, and shows its tables as of each tick.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use foldline::{Counts, Plan};
use foldline_model::Row;
use foldline_model::budget::Budget;
use foldline_model::records::{Origin, Positions, Records};
use foldline_pipelines::engine::{self, Collector, Setup};
use foldline_pipelines::feed::Target;
use foldline_pipelines::{Update, passes};
use foldline_sources::Chunk;
use rand::RngExt;
use rand::rngs::StdRng;

use super::{line, sorted};

const COLUMNS: [&str; 6] = ["aggregate_id", "version", "event_id", "event_type", "schema_version", "payload"];

/// The values of [`COLUMNS`].
pub type Record = [Option<String>; 6];

pub fn record(aggregate: &str, version: i64, event_type: &str, payload: &str) -> Record {
    [aggregate, &version.to_string(), &format!("{aggregate}-{version}"), event_type, "1", payload]
        .map(|value| Some(value.into()))
}

/// `body` follows the table of the one source, `log`, and so may start with further keys of it.
pub fn try_plan(body: &str) -> Result<Arc<Plan>, String> {
    let text = format!(
        "name = 'test'\nsinks.all = {{ type = 'parquet', url = 'out' }}\n[sources.log]\ntype = 'files'\nurl = 'log'\n{body}"
    );
    Plan::parse(&text, "test.toml".as_ref(), &|_| None).map(Arc::new).map_err(|mistakes| mistakes.to_string())
}

#[track_caller]
pub fn plan(body: &str) -> Arc<Plan> {
    try_plan(body).unwrap_or_else(|mistakes| panic!("{mistakes}\nin:\n{body}"))
}

#[derive(Default)]
struct Changes(Vec<(usize, Update)>);

impl Collector for Changes {
    fn collect(&mut self, output: usize, updates: &[Update]) {
        self.0.extend(updates.iter().map(|update| (output, update.clone())));
    }
}

pub struct History {
    plan: Arc<Plan>,
    changes: Vec<(usize, Update)>,
    pub counts: Counts,
}

impl History {
    /// The table's rows once `tick` is complete.
    pub fn at(&self, table: &str, tick: usize) -> Vec<String> {
        let output = self.plan.outputs.iter().position(|output| output.table.name == table).unwrap();
        let mut rows = BTreeMap::<&Row, isize>::new();
        for (_, (row, _, copies)) in
            self.changes.iter().filter(|(index, update)| *index == output && update.1 <= tick as u64)
        {
            *rows.entry(row).or_default() += copies;
        }
        let types = || self.plan.outputs[output].table.fields.iter().map(|field| field.data_type());
        let copies = |count: isize| {
            usize::try_from(count).unwrap_or_else(|_| panic!("{table} has a negative row at tick {tick}"))
        };
        sorted(rows.into_iter().flat_map(|(row, count)| vec![line(row.iter().zip(types())); copies(count)]).collect())
    }

    pub fn last(&self, table: &str) -> Vec<String> {
        self.at(table, usize::MAX)
    }
}

fn records(rows: &[Record], first: &mut u64) -> Records {
    let column =
        |index: usize| Arc::new(rows.iter().map(|row| row[index].as_deref()).collect::<StringArray>()) as ArrayRef;
    let batch =
        RecordBatch::try_from_iter_with_nullable((0..COLUMNS.len()).map(|index| (COLUMNS[index], column(index), true)))
            .unwrap();
    let positions = Positions::From(*first);
    *first += rows.len() as u64;
    let records = Records::new(
        Arc::new(Origin { source: "log".into(), file: "memory".into(), ..Origin::default() }),
        batch,
        positions,
    );
    // Some go through the form in which they would travel between processes.
    if rows.len().is_multiple_of(5) {
        serde_json::from_str(&serde_json::to_string(&records).unwrap()).unwrap()
    } else {
        records
    }
}

/// Delivers each of `ticks` in chunks and batches of random sizes, to a random number of workers.
pub fn run(plan: &Arc<Plan>, ticks: &[Vec<Record>], random: &mut StdRng) -> History {
    let (target, mut position) = (Target::Events(passes(plan).remove(0)), 1);
    let (workers, largest) = (random.random_range(1..=4), 1 << random.random_range(0..8));
    // A third of the runs have so little memory that aggregates keep going to disk.
    let bytes = [usize::MAX, usize::MAX, 1 << random.random_range(8..19)][random.random_range(0..3)];
    let setup = Setup::new(
        plan,
        workers,
        false,
        Budget::new(bytes, workers, foldline_stores::scratch::disk(std::env::temp_dir())),
    );
    let supply = |feed: &foldline_pipelines::feed::Feed| {
        for tick in ticks {
            for chunk in tick.chunks(random.random_range(1..=4 * largest)) {
                let batches: Vec<_> = chunk
                    .chunks(random.random_range(1..=largest))
                    .map(|rows| Ok(records(rows, &mut position)))
                    .collect();
                assert!(feed.push(&target, Chunk::new(batches.into_iter(), 0)).is_continue());
            }
            feed.advance();
        }
        Ok(())
    };
    let (collectors, counts) = engine::run(plan, setup, |_, _| Changes::default(), supply).unwrap();
    History { plan: plan.clone(), changes: collectors.into_iter().flat_map(|changes| changes.0).collect(), counts }
}

/// One tick, for a test that is not about batches.
pub fn run_once(body: &str, records: &[Record]) -> History {
    run(&plan(body), &[records.into()], &mut rand::SeedableRng::seed_from_u64(1))
}
