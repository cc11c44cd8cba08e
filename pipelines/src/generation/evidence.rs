//! What a comparison has found, as three Parquet tables and a summary.

use std::sync::Arc;
use std::time::Duration;

use foldline_model::budget::Budget;
use foldline_model::types::{self, TEXT};
use foldline_model::{Datum, Row};
use foldline_plan::files::Location;
use foldline_plan::sink::Folder;
use foldline_plan::table::Table;
use foldline_sinks::parquet::ParquetSink;
use foldline_sinks::{Connector, Epoch, Spool};
use foldline_stores::{Patience, Store, block_on};

use super::Diff;
use crate::Error;

/// Its key is its first three columns.
const DIFFERENCES: [&str; 6] = ["table_name", "key", "kind", "column_name", "serving", "candidate"];

pub(super) fn write(
    pipeline: &str,
    diff: &Diff,
    differences: Spool,
    location: &Location,
    budget: &Arc<Budget>,
) -> Result<(), Error> {
    let table = |name: &str, columns: &[&str], key: usize| Table {
        name: name.into(),
        fields: columns.iter().map(|name| types::field(*name, TEXT)).collect(),
        key: (0..key).collect(),
        is_unique: false,
    };
    let mut obstacles = table("obstacles", &["name", "detail"], 1);
    obstacles.fields.push(types::field("accepted", arrow::datatypes::DataType::Boolean));
    let tables = vec![
        table("differences", &DIFFERENCES, 3),
        table("totals", &["table_name", "measure", "serving", "candidate"], 2),
        obstacles,
    ];
    let [mut totals, mut obstacles] = [1, 2].map(|table| Spool::new(&tables[table].key));
    for (table, measure) in
        diff.tables.iter().flat_map(|table| table.measures.iter().map(move |measure| (table, measure)))
    {
        let texts = [Some(&*table.name), Some(&measure.name), measure.serving.as_deref(), measure.candidate.as_deref()];
        totals.push(&Row::pack(texts.map(Datum::optional)), 1);
    }
    for obstacle in &diff.obstacles {
        obstacles.push(
            &Row::pack([Datum::text(&obstacle.name), Datum::text(&obstacle.detail), Datum::Bool(obstacle.is_accepted)]),
            1,
        );
    }
    let (rows, patience) = ([differences, totals, obstacles].map(Spool::finish), Patience::default());
    let folder = Folder { location: location.clone(), grace: Duration::ZERO, compact_interval: Duration::ZERO };
    let mut sink = ParquetSink::open(&format!("{pipeline} (comparison)"), None, &folder, tables, &patience)?;
    let counts = serde_json::json!({ "serving": diff.counts[0], "candidate": diff.counts[1] });
    let epoch = Epoch {
        cursor: None,
        tables: rows.iter().collect(),
        is_whole: true,
        is_last: true,
        sources: &[],
        counts,
        threads: 1,
        budget,
    };
    sink.take_over()
        .and_then(|_| sink.stage(&epoch))
        .and_then(|()| sink.switch(&epoch))
        .and_then(|()| sink.maintain(true))?;
    Ok(block_on(Store::open(location, &patience)?.replace("summary.txt", format!("{diff}\n").into()))?)
}
