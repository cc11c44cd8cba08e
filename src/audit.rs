//! `foldline audit`, and what the HTTP route shares with it.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use foldline_commands::Logs;
use foldline_model::convert::Convert;
use foldline_model::types::{self, BIGINT, TEXT};
use foldline_model::{Arena, Datum, columns};
use foldline_stores::log::as_time;
use foldline_stores::log::audit::{Filter, Page, Row};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::arguments::Auditing;
use crate::report::{count, printable, say};
use crate::{CLEAN, Outcome};

const PAGE_ROWS: usize = 8192;

/// In microseconds, as SQL reads it.
pub fn time(text: &str) -> Option<i64> {
    Convert::between(&TEXT, &types::timestamp())?
        .apply(Datum::text(text), &Arena::default())
        .as_exact()
        .map(|time| time as i64)
}

/// Adds a condition on a column, or on the time.
pub fn narrow(filter: &mut Filter, name: &str, value: &str) -> Result<(), String> {
    let time = || time(value).map(Some).ok_or_else(|| format!("`{name}` must be a time, as in 2026-01-31T09:30:00Z"));
    match (name, Filter::COLUMNS.into_iter().find(|&column| Row::COLUMNS[column] == name)) {
        ("since", _) => filter.since = time()?,
        ("until", _) => filter.until = time()?,
        (_, Some(column)) => filter.equal.push((column, value.into())),
        _ => return Err(format!("{name:?} is none of since, until, {}", Row::COLUMNS[Filter::COLUMNS].join(", "))),
    }
    Ok(())
}

/// The request is JSON in it, and not a string.
fn as_json(row: &Row) -> String {
    #[derive(Serialize)]
    struct Shown<'a> {
        #[serde(flatten)]
        row: Row,
        request: Option<&'a RawValue>,
    }
    let request = row.request.as_deref().and_then(|text| serde_json::from_str(text).ok());
    serde_json::to_string(&Shown { row: Row { request: None, ..row.clone() }, request }).unwrap_or_default()
}

pub fn page_as_json(page: &Page) -> String {
    format!(
        r#"{{"rows":[{}],"next":{}}}"#,
        page.rows.iter().map(as_json).collect::<Vec<_>>().join(","),
        serde_json::json!(page.next)
    )
}

fn line(row: &Row) -> String {
    let versions = row.first_version.zip(row.last_version).map(|(first, last)| format!("versions {first} to {last}"));
    let (time, actor) = (as_time::text(row.recorded_at), row.actor.as_ref().map(|actor| format!("by {actor}")));
    let parts = [&time, &row.outcome, &row.command, &row.stream_type].into_iter();
    parts
        .chain([&row.stream_id, &actor, &versions, &row.detail].into_iter().flatten())
        .map(|part| printable(part))
        .collect::<Vec<_>>()
        .join("  ")
}

type Pages<'a> = &'a mut dyn Iterator<Item = Result<Vec<Row>, foldline_stores::log::LogError>>;

/// The file appears whole or not at all, and replaces none.
fn export(pages: Pages, path: &Path) -> Result<u64, Box<dyn std::error::Error>> {
    let failed = |error: &dyn std::fmt::Display| format!("cannot write {}: {error}", path.display());
    let field = |name: &str| match name {
        "recorded_at" => types::field(name, types::timestamp()),
        "first_version" | "last_version" => types::field(name, BIGINT),
        _ => types::field(name, TEXT),
    };
    let schema = Arc::new(Schema::new(Row::COLUMNS.map(field).to_vec()));
    let file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))
        .map_err(|error| failed(&error.kind()))?;
    let (mut writer, mut rows) = (foldline_stores::parquet_writer_to(file, schema.clone())?, 0);
    for page in pages {
        let page = page?;
        let values: Vec<_> = page.iter().map(Row::values).collect();
        let column = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
            columns::build(&values.iter().map(|row| row[index]).collect::<Vec<_>>(), field.data_type())
        };
        writer.write(&RecordBatch::try_new(
            schema.clone(),
            schema.fields().iter().enumerate().map(column).collect::<Result<_, _>>()?,
        )?)?;
        rows += page.len() as u64;
    }
    let file = writer.into_inner()?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map_err(|error| failed(&error.error))?;
    Ok(rows)
}

pub fn run(Auditing { file, conditions, export: path, json }: Auditing) -> Outcome {
    let mut filter = Filter::default();
    for condition in &conditions {
        let (name, value) = condition.split_once('=').ok_or("a condition is COLUMN=VALUE, as in outcome=refused")?;
        narrow(&mut filter, name, value)?;
    }
    let (logs, mut after) = (Logs::open(&Arc::new(file.load()?), false)?, Some(None));
    let mut pages = std::iter::from_fn(|| {
        let from: Option<String> = after.take()?;
        let page = logs.with(0, |log| log.audit(&filter, from.as_deref(), PAGE_ROWS));
        Some(page.inspect(|page| after = page.next.clone().map(Some)).map(|page| page.rows))
    });
    match path {
        Some(path) => {
            say(format!("Wrote {} to {}", count(export(&mut pages, &path)?, "audit row", "audit rows"), path.display()))
        }
        None => pages
            .try_for_each(|page| page.map(|rows| rows.iter().map(if json { as_json } else { line }).for_each(say)))?,
    }
    Ok(CLEAN)
}
