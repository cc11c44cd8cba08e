//! The `parquet` sink: immutable data files, and small files that point readers at one commit of them.
//!
//! ```text
//! duckdb.sql                     one view for each table; replacing it switches all of them
//! athena.sql                     one external table for each
//! athena/TABLE/symlink.txt       the table's files as of its last compaction; replacing it switches that table
//! manifest.json                  sources, row counts and control totals
//! data/COMMIT/TABLE/N.parquet
//! _foldline/                     records, receipts and staged pointers
//! ```
//!
//! A pointer is replaced only after all the data that it names is stored, so a run that is killed
//! at any moment leaves every pointer naming a whole commit.

mod compact;
mod data;
mod encode;
mod ledger;
pub mod scripts;
mod table;
mod tidy;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldline_model::budget::Budget;
use foldline_plan::sink::Folder;
use foldline_plan::table::Table;
use foldline_stores::in_parallel;
use foldline_stores::manifest::{Cursor, Manifest, TableEntry};
use foldline_stores::{Patience, Store, at_once, block_on, in_background};

use self::compact::Compactor;
use self::data::Writer;
use self::ledger::Ledger;
use crate::{Connector, Epoch, SinkError};

/// Old files are looked for four times in each grace time, within these bounds.
const TIDY_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(120)];

pub struct ParquetSink {
    folder: Folder,
    tables: Vec<Table>,
    ledger: Ledger,
    staged: Option<Vec<TableEntry>>,
    compactor: Compactor,
    /// How many threads may encode at once, and the memory for them.
    means: (usize, Arc<Budget>),
    /// Why the tables are not authoritative, if they are not.
    caveat: Option<String>,
    /// The last record that has been tidied up to, and when.
    tidied: (u64, Instant),
    tidying: Option<JoinHandle<Result<(), SinkError>>>,
}

impl ParquetSink {
    pub fn open(
        pipeline: &str,
        caveat: Option<String>,
        folder: &Folder,
        tables: Vec<Table>,
        patience: &Patience,
    ) -> Result<ParquetSink, SinkError> {
        // Under another name, so that neither kind of output can take the other's folder.
        let name = if caveat.is_some() { format!("{pipeline} (not authoritative)") } else { pipeline.into() };
        let mut ledger = Ledger::new(Store::open(&folder.location, patience)?, &name);
        block_on(ledger.read_pointers(&tables))?;
        let (compactor, tidied) = (Compactor::default(), (0, Instant::now()));
        Ok(ParquetSink {
            folder: folder.clone(),
            tables,
            ledger,
            staged: None,
            compactor,
            means: (1, Budget::unlimited()),
            caveat,
            tidied,
            tidying: None,
        })
    }

    /// The last manifest, if it has just the tables that are written now.
    fn manifest(&self) -> Option<&Manifest> {
        let is_same = |(entry, table): (&TableEntry, &Table)| {
            let wanted = table::empty(table);
            (&entry.name, &entry.columns, &entry.key) == (&wanted.name, &wanted.columns, &wanted.key)
        };
        let manifest = self.ledger.record.manifest.as_ref();
        manifest.filter(|manifest| {
            manifest.tables.len() == self.tables.len() && manifest.tables.iter().zip(&self.tables).all(is_same)
        })
    }

    /// The last manifest's cursor, unless one of its files has gone.
    fn whole_cursor(&self) -> Result<Option<Cursor>, SinkError> {
        let Some(manifest) = self.manifest().filter(|manifest| manifest.cursor.is_some()) else { return Ok(None) };
        let files = manifest.tables.iter().flat_map(TableEntry::all_files);
        let found = block_on(at_once(files.map(|file| self.ledger.records.store.head(&file.path))))?;
        Ok(manifest.cursor.clone().filter(|_| found.iter().all(Option::is_some)))
    }

    fn commit(&mut self, manifest: Manifest) -> Result<(), SinkError> {
        let written_at = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        block_on(self.ledger.commit(Manifest { written_at, ..manifest }, self.compactor.running_commit(), &self.tables))
    }

    fn compact(&mut self, is_last: bool) -> Result<(), SinkError> {
        let Some(mut manifest) = self.manifest().cloned() else { return Ok(()) };
        let mut has_changed = self.compactor.adopt(&mut manifest.tables, is_last)?;
        if is_last {
            let (records, commit) = (&self.ledger.records, self.ledger.number + 1);
            self.compactor.start(records, commit, &self.tables, &manifest.tables, Duration::ZERO, self.means.clone());
            has_changed |= self.compactor.adopt(&mut manifest.tables, true)?;
        }
        if has_changed {
            self.commit(manifest.clone())?;
        }
        let interval = self.folder.compact_interval.max(Duration::from_millis(1));
        self.compactor.start(
            &self.ledger.records,
            self.ledger.number + 1,
            &self.tables,
            &manifest.tables,
            interval,
            (1, self.means.1.clone()),
        );
        Ok(())
    }

    fn finish_tidying(&mut self, waits: bool) {
        // The output is published by now, and the next round tries again.
        if let Some(Ok(Err(error))) = self.tidying.take_if(|thread| waits || thread.is_finished()).map(JoinHandle::join)
        {
            tracing::warn!(cause = %error, "old files were not removed");
        }
    }
}

impl Connector for ParquetSink {
    fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        block_on(self.ledger.read_latest())?;
        self.whole_cursor()
    }

    fn take_over(&mut self) -> Result<Option<Cursor>, SinkError> {
        // The files of a compaction that began before may be deleted as another writer's leftovers.
        self.compactor = Compactor::default();
        block_on(self.ledger.take_over(&self.tables))?;
        let cursor = self.whole_cursor()?;
        if cursor.is_some() {
            block_on(self.ledger.point(&self.tables))?;
        }
        Ok(cursor)
    }

    fn stage(&mut self, epoch: &Epoch) -> Result<(), SinkError> {
        // Twice the threads, since each waits for the store half of the time.
        self.means = (2 * epoch.threads, epoch.budget.clone());
        if epoch.is_whole {
            self.compactor = Compactor::default();
        }
        let writer = Writer::new(&self.ledger.records, self.ledger.number + 1, self.means.clone());
        let (tables, before) = (&self.tables, self.manifest().filter(|_| !epoch.is_whole));
        let stage = |index: usize| match before {
            None => table::whole(&writer, &tables[index], epoch.tables[index]),
            Some(before) => {
                table::changed(&writer, &tables[index], &before.tables[index], epoch.tables[index], epoch.is_last)
            }
        };
        self.staged = Some(
            in_parallel(
                (0..tables.len()).rev().collect(),
                if epoch.tables.iter().all(|table| table.held().is_some()) { self.means.0 } else { 1 },
                stage,
            )?
            .into_iter()
            .rev()
            .collect(),
        );
        Ok(())
    }

    fn switch(&mut self, epoch: &Epoch) -> Result<(), SinkError> {
        let Some(mut tables) = self.staged.take() else { return Ok(()) };
        self.compactor.adopt(&mut tables, false)?;
        self.commit(Manifest {
            stamp: self.ledger.stamp.clone(),
            commit: 0,
            non_authoritative: self.caveat.clone(),
            cursor: epoch.cursor.clone(),
            written_at: String::new(),
            counts: epoch.counts.clone(),
            sources: epoch.sources.into(),
            tables,
        })
    }

    fn maintain(&mut self, is_last: bool) -> Result<(), SinkError> {
        self.compact(is_last)?;
        self.finish_tidying(is_last);
        let is_due =
            is_last || self.tidied.1.elapsed() >= (self.folder.grace / 4).clamp(TIDY_INTERVALS[0], TIDY_INTERVALS[1]);
        if is_due && self.tidied.0 != self.ledger.number && self.tidying.is_none() && self.manifest().is_some() {
            self.tidied = (self.ledger.number, Instant::now());
            let tables = self.tables.iter().map(|table| table.name.clone()).collect();
            let round = tidy::tidy(self.ledger.records.clone(), self.ledger.number, tables, self.folder.grace);
            self.tidying = Some(in_background("tidy", || block_on(round)));
            self.finish_tidying(is_last);
        }
        Ok(())
    }
}
