//! The `parquet` sink: immutable data files, and small files that point readers at one commit of them.
//!
//! ```text
//! duckdb.sql                     one view for each table; replacing it switches all of them
//! athena.sql                     one external table for each
//! athena/TABLE/symlink.txt       the table's files; replacing it switches that table
//! manifest.json                  sources, row counts and control totals
//! data/COMMIT/TABLE/N.parquet
//! _foldline/                     claims, pointers and receipts
//! ```
//!
//! A pointer is replaced only after all the data that it names is stored, so a run that is killed
//! at any moment leaves every pointer naming a whole commit.

mod encode;
mod ledger;
mod scripts;

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use arrow::datatypes::{Decimal256Type, DecimalType, i256};
use bytes::Bytes;
use foldline_model::exact::Exact;
use foldline_model::types;
use foldline_plan::sink::Sink;
use foldline_plan::table::Table;
use foldline_stores::manifest::{ColumnEntry, DataFile, FORMAT_VERSION, Manifest, Stamp, TableEntry};
use foldline_stores::{Store, block_on};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};

use self::ledger::{Claim, Ledger, Pointers, claim_path, pointers_path, receipt_path};
use crate::{Commit, Connector, SinkError};

const DUCKDB: &str = "duckdb.sql";
const ATHENA: &str = "athena.sql";
const MANIFEST: &str = "manifest.json";
const FILE_ROWS: usize = 1 << 17;
const FILE_BYTES: usize = 128 << 20;

pub struct ParquetSink {
    store: Store,
    stamp: Stamp,
    grace: Duration,
    /// The commit that has been staged: its number, and the pointers that switch to it.
    staged: Option<(u64, Pointers)>,
}

/// One data file of a commit.
struct Part {
    table: usize,
    rows: Range<usize>,
    path: String,
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("manifests have only text keys") + "\n"
}

impl ParquetSink {
    /// Fails, before any work is done, if the folder has a file in the way.
    pub fn open<'a>(
        pipeline: &str,
        sink: &Sink,
        tables: impl Iterator<Item = &'a Table>,
    ) -> Result<ParquetSink, SinkError> {
        let stamp = Stamp { foldline_format: FORMAT_VERSION, pipeline: pipeline.into() };
        let sink = ParquetSink { store: Store::open(&sink.location)?, stamp, grace: sink.grace, staged: None };
        let pointers = [MANIFEST, DUCKDB, ATHENA]
            .map(String::from)
            .into_iter()
            .chain(tables.map(|table| scripts::symlink_path(&table.name)));
        block_on(try_join_all(pointers.map(async |path| sink.exists_as_own(&path).await)))?;
        Ok(sink)
    }

    /// Whether a pointer exists. One that this sink may not replace is an error.
    async fn exists_as_own(&self, path: &str) -> Result<bool, SinkError> {
        let Some(bytes) = self.store.get(path).await? else { return Ok(false) };
        let location = self.store.location("").to_string();
        let is_own = match path {
            MANIFEST => match serde_json::from_slice::<Stamp>(&bytes) {
                Ok(stamp) if stamp.foldline_format > FORMAT_VERSION => {
                    return Err(SinkError::NewerFormat { location, version: stamp.foldline_format });
                }
                Ok(Stamp { pipeline, .. }) if pipeline != self.stamp.pipeline => {
                    return Err(SinkError::OtherPipeline { location, pipeline });
                }
                stamp => stamp.is_ok(),
            },
            DUCKDB | ATHENA => bytes.starts_with(scripts::SIGNATURE.as_bytes()),
            _ => !bytes.is_empty() && String::from_utf8_lossy(&bytes).lines().all(is_data_path),
        };
        if is_own { Ok(true) } else { Err(SinkError::Foreign(self.store.location(path).to_string())) }
    }

    async fn create(&self, path: &str, bytes: Bytes) -> Result<(), SinkError> {
        if self.store.create(path, bytes).await? {
            Ok(())
        } else {
            Err(SinkError::Foreign(self.store.location(path).to_string()))
        }
    }

    /// Takes the next free number, and with it the names of the commit's files.
    async fn claim(&self, commit: &Commit<'_>) -> Result<(u64, Vec<Part>), SinkError> {
        let token = format!("{:016x}", rand::random::<u64>());
        let mut number = Ledger::read(&self.store).await?.next_number();
        loop {
            let mut parts = Vec::new();
            for (index, (table, snapshot)) in commit.tables.iter().enumerate() {
                let folder = format!("data/{number:010}-{token}/{}", scripts::folder(&table.name));
                let ranges = snapshot.split(0..snapshot.len(), FILE_ROWS, FILE_BYTES).into_iter().enumerate();
                parts.extend(ranges.map(|(part, rows)| Part {
                    table: index,
                    rows,
                    path: format!("{folder}/{part:05}.parquet"),
                }));
            }
            let claim = Claim {
                stamp: self.stamp.clone(),
                token: token.clone(),
                data_files: parts.iter().map(|part| part.path.clone()).collect(),
                symlinks: commit.tables.iter().map(|(table, _)| scripts::symlink_path(&table.name)).collect(),
            };
            if self.store.create(&claim_path(number), json(&claim).into()).await? {
                return Ok((number, parts));
            }
            number += 1;
        }
    }

    /// Encodes and stores the parts. Returns each one's size and totals.
    fn write(&self, commit: &Commit, parts: &[Part]) -> Result<Vec<(u64, Vec<i256>)>, SinkError> {
        let mut written = vec![(0, Vec::new()); parts.len()];
        let queue = Mutex::new(parts.iter().zip(&mut written));
        let next = || queue.lock().ok()?.next();
        let work = || {
            while let Some((part, outcome)) = next() {
                let (table, snapshot) = commit.tables[part.table];
                let encoded = encode::encode(table, snapshot, part.rows.clone());
                let (bytes, totals) =
                    encoded.map_err(|cause| SinkError::Encode { table: table.name.clone(), cause })?;
                *outcome = (bytes.len() as u64, totals);
                block_on(self.create(&part.path, bytes))?;
            }
            Ok::<_, SinkError>(())
        };
        // Twice the threads, since each waits for the store half of the time.
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..(2 * commit.threads).min(parts.len())).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(written)
    }

    async fn point(&self, pointers: &Pointers) -> Result<(), SinkError> {
        let existing = try_join_all(pointers.files.iter().map(|(path, _)| self.exists_as_own(path))).await?;
        let write = async |((path, text), exists): (&(String, String), bool)| {
            // Another run may have created it in the meantime.
            if exists || (!self.store.create(path, text.clone().into()).await? && self.exists_as_own(path).await?) {
                self.store.replace(path, text.clone().into()).await?;
            }
            Ok(())
        };
        // Athena's go first: they need folders of their own, and so are the likelier to fail.
        let (athena, others): (Vec<_>, Vec<_>) =
            pointers.files.iter().zip(existing).partition(|((path, _), _)| path.contains('/'));
        for group in [athena, others] {
            join_all(group.into_iter().map(write)).await.into_iter().collect::<Result<(), SinkError>>()?;
        }
        Ok(())
    }

    async fn remove(&self, commit: u64, current: &Pointers, in_use: &str) -> Result<(), SinkError> {
        let claim =
            self.store.get(&claim_path(commit)).await?.and_then(|bytes| serde_json::from_slice::<Claim>(&bytes).ok());
        let Some(claim) = claim else { return self.forget(commit).await };
        if claim.stamp.foldline_format > FORMAT_VERSION || in_use.contains(&claim.token) {
            return Ok(());
        }
        // A symlink that still names the commit belongs to a table that is no longer written.
        for path in claim.symlinks.iter().filter(|path| current.files.iter().all(|file| file.0 != **path)) {
            if self.store.get(path).await?.is_some_and(|text| String::from_utf8_lossy(&text).contains(&claim.token)) {
                self.store.delete(path).await?;
            }
        }
        let deletions = claim.data_files.iter().filter(|path| is_data_path(path)).map(|path| self.store.delete(path));
        futures::stream::iter(deletions).buffer_unordered(16).try_collect::<()>().await?;
        self.forget(commit).await?;
        Ok(self.store.delete(&claim_path(commit)).await?)
    }

    async fn forget(&self, commit: u64) -> Result<(), SinkError> {
        self.store.delete(&pointers_path(commit)).await?;
        Ok(self.store.delete(&receipt_path(commit)).await?)
    }
}

/// Whether a path ends as those of the sink's data files do.
fn is_data_path(path: &str) -> bool {
    let segments: Vec<_> = path.rsplit('/').take(4).collect();
    matches!(segments[..], [file, _, commit, "data"] if file.ends_with(".parquet") && commit.len() == 27 && commit.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit()))
}

fn describe<'a>(table: &Table, parts: impl Iterator<Item = (&'a Part, &'a (u64, Vec<i256>))> + Clone) -> TableEntry {
    let files: Vec<_> = parts
        .clone()
        .map(|(part, (bytes, _))| DataFile { path: part.path.clone(), rows: part.rows.len() as u64, bytes: *bytes })
        .collect();
    let totals = table.fields.iter().enumerate().filter_map(|(column, field)| {
        let total = parts.clone().fold(i256::ZERO, |total, (_, (_, totals))| total.wrapping_add(totals[column]));
        Some((
            field.name().clone(),
            Decimal256Type::format_decimal(total, Decimal256Type::MAX_PRECISION, Exact::of(field.data_type())?.scale),
        ))
    });
    TableEntry {
        name: table.name.clone(),
        rows: files.iter().map(|file| file.rows).sum(),
        columns: table
            .fields
            .iter()
            .map(|field| ColumnEntry { name: field.name().clone(), type_name: types::name(field.data_type()) })
            .collect(),
        key: table.key.iter().map(|&column| table.fields[column].name().clone()).collect(),
        control_totals: totals.collect(),
        files,
    }
}

impl Connector for ParquetSink {
    fn stage(&mut self, commit: &Commit) -> Result<(), SinkError> {
        let (number, parts) = block_on(self.claim(commit))?;
        let written = self.write(commit, &parts)?;
        let tables = commit.tables.iter().enumerate();
        let manifest = Manifest {
            stamp: self.stamp.clone(),
            commit: number,
            written_at: chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            counts: commit.counts.clone(),
            sources: commit.sources.into(),
            tables: tables
                .map(|(index, (table, _))| {
                    describe(table, parts.iter().zip(&written).filter(|(part, _)| part.table == index))
                })
                .collect(),
        };
        let root = self.store.location("");
        let mut pointers = vec![
            (DUCKDB.into(), scripts::duckdb(&root, &manifest.tables)),
            (MANIFEST.into(), json(&manifest)),
            (ATHENA.into(), scripts::athena(&root, commit.tables.iter().map(|(table, _)| *table))),
        ];
        pointers.extend(
            manifest.tables.iter().map(|table| (scripts::symlink_path(&table.name), scripts::symlink(&root, table))),
        );
        self.staged = Some((number, Pointers { stamp: self.stamp.clone(), files: pointers }));
        Ok(())
    }

    fn switch(&mut self) -> Result<(), SinkError> {
        let Some((number, pointers)) = &self.staged else { return Ok(()) };
        block_on(async {
            let superseded = || Err(SinkError::Superseded(self.store.location("").to_string()));
            if Ledger::read(&self.store).await?.successor(*number).is_some() {
                return superseded();
            }
            self.create(&pointers_path(*number), json(pointers).into()).await?;
            self.point(pointers).await?;
            // A later run may have switched at the same time. Whoever writes last leaves the latest commit's pointers.
            let mut shown = *number;
            while let Some(later) = Ledger::read(&self.store).await?.successor(shown) {
                if let Some(pointers) =
                    self.store.get(&pointers_path(later)).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok())
                {
                    self.point(&pointers).await?;
                }
                shown = later;
            }
            if shown == *number {
                self.create(&receipt_path(shown), json(&self.stamp).into()).await
            } else {
                superseded()
            }
        })
    }

    fn tidy(&mut self) -> Result<(), SinkError> {
        let Some((number, pointers)) = self.staged.take() else { return Ok(()) };
        block_on(async {
            let expired = Ledger::read(&self.store).await?.expired(number, self.grace);
            if !expired.is_empty() {
                // A run that stalled may have pointed readers back at its own commit.
                let in_use = String::from_utf8_lossy(&self.store.get(DUCKDB).await?.unwrap_or_default()).into_owned();
                for commit in expired {
                    self.remove(commit, &pointers, &in_use).await?;
                }
            }
            Ok(())
        })
    }
}
