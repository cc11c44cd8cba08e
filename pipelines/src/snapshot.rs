//! Reads a reference table from a database, all at once.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use foldline_model::json::Members;
use foldline_model::records::{self, Flaw, Positions, Records};
use foldline_model::{Arena, Datum};
use foldline_plan::table::{Origin, Reference, Table};
use foldline_sinks::stores;
use foldline_sources::{BATCH_ROWS, Chunk};
use foldline_stores::position::SourceFile;
use xxhash_rust::xxh3::xxh3_128;

use crate::Error;

/// A chunk ends at about this size, if it does not have its rows before.
const CHUNK_BYTES: usize = 16 << 20;

/// Rows as JSON objects.
#[derive(Default)]
pub(crate) struct Snapshot {
    /// Each has its rows' text, and where each ends.
    pages: Vec<(String, Vec<usize>)>,
    /// It does not depend on their order.
    hash: u128,
}

impl Snapshot {
    pub fn take(Reference { table, origin, .. }: &Reference) -> Result<Snapshot, Error> {
        let mut snapshot = Snapshot::default();
        let add = &mut |row: &str| snapshot.add(row);
        match origin {
            Origin::Files(_) => {}
            Origin::Postgres(place, _) => {
                stores::read_postgres(place, table, add).map_err(foldline_sources::SourceError::from)?
            }
            Origin::Sink(store, name, _) => {
                stores::read_back(store, &Table { name: name.clone(), ..table.clone() }, add)?
            }
        }
        Ok(snapshot)
    }

    fn add(&mut self, row: &str) {
        self.hash = self.hash.wrapping_add(xxh3_128(row.as_bytes()));
        let (text, ends) = match self.pages.last_mut() {
            Some(page) if page.1.len() < BATCH_ROWS && page.0.len() < CHUNK_BYTES => page,
            _ => self.pages.push_mut(Default::default()),
        };
        text.push_str(row);
        ends.push(text.len());
    }

    /// As if it were one file.
    pub fn listing(&self, reference: &Reference) -> Vec<SourceFile> {
        let bytes = self.pages.iter().map(|page| page.0.len() as u64).sum();
        vec![SourceFile { path: reference.origin.to_string(), bytes, etag: Some(format!("{:032x}", self.hash)) }]
    }

    /// Every column is text, which the table's decoder converts.
    pub fn chunks(self, reference: &Reference) -> impl Iterator<Item = Chunk> + use<> {
        let names = Arc::new(reference.needs.columns.clone());
        let origin = records::Origin {
            source: reference.table.name.clone(),
            file: reference.origin.to_string(),
            ..Default::default()
        };
        let (origin, mut next) = (Arc::new(origin), 1);
        self.pages.into_iter().map(move |(text, ends)| {
            let (names, origin, first, size) = (names.clone(), origin.clone(), next, text.len() as u64);
            next += ends.len() as u64;
            Chunk::new(std::iter::once_with(move || Ok(records(&names, &text, &ends, origin, first))), size)
        })
    }
}

fn records(names: &[String], text: &str, ends: &[usize], origin: Arc<records::Origin>, first: u64) -> Records {
    let (members, arena, mut flaws) = (Members::as_text(names), Arena::default(), Vec::new());
    let mut columns: Vec<_> = names.iter().map(|_| StringBuilder::new()).collect();
    let mut values = vec![Datum::Null; names.len()];
    for (row, (start, end)) in [&0].into_iter().chain(ends).zip(ends).enumerate() {
        if let Err(malformed) = members.read(&text.as_bytes()[*start..*end], &mut values, &arena) {
            flaws.push((row as u32, Flaw::Unreadable(malformed.to_string())));
        }
        for (column, value) in columns.iter_mut().zip(&values) {
            column.append_option(value.as_bytes().map(String::from_utf8_lossy));
        }
    }
    let columns =
        names.iter().zip(&mut columns).map(|(name, column)| (name, Arc::new(column.finish()) as ArrayRef, true));
    let batch = RecordBatch::try_from_iter_with_nullable(columns).expect("a table has columns, all of one length");
    Records { flaws, ..Records::new(origin, batch, Positions::From(first)) }
}
