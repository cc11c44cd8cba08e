//! The sink's numbered records, and the pointers that lead readers to the last of them.
//!
//! Creating a record is the sink's commit. A writer begins with a copy of the last one, which takes
//! the number that an earlier writer needs next. Pointers follow a record, and never go back.

use std::collections::HashMap;

use foldline_plan::table::Table;
use foldline_stores::manifest::{FORMAT_VERSION, Manifest, Stamp};
use foldline_stores::series::{Series, token};
use foldline_stores::{Store, Swap, at_once};
use serde::{Deserialize, Serialize};

use super::{data, scripts};
use crate::SinkError;

const DUCKDB: &str = "duckdb.sql";
const ATHENA: &str = "athena.sql";
const MANIFEST: &str = "manifest.json";
const STAGED: &str = "_foldline/staged";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    token: String,
    /// No later record names a file of a commit below this one, unless this record does.
    pub floor: u64,
    pub manifest: Option<Manifest>,
}

pub(super) struct Ledger {
    pub records: Series,
    pub stamp: Stamp,
    /// The last record, which is this writer's once it has taken over.
    pub number: u64,
    pub record: Record,
    /// What each pointer holds.
    shown: HashMap<String, String>,
}

impl Ledger {
    pub fn new(store: Store, pipeline: &str) -> Ledger {
        let hint = "empty the sink's folder, and the next run writes its tables anew";
        Ledger {
            records: Series { store, folder: "_foldline/commits", format: FORMAT_VERSION, hint },
            stamp: Stamp { foldline_format: FORMAT_VERSION, pipeline: pipeline.into() },
            number: 0,
            record: Record::default(),
            shown: HashMap::new(),
        }
    }

    fn superseded(&self) -> SinkError {
        SinkError::Superseded(self.records.store.location("").to_string())
    }

    fn check(&self, stamp: Stamp) -> Result<(), SinkError> {
        let location = self.records.store.location("").to_string();
        match stamp {
            Stamp { foldline_format: version, .. } if version > FORMAT_VERSION => {
                Err(SinkError::NewerFormat { location, version })
            }
            Stamp { pipeline, .. } if pipeline != self.stamp.pipeline => {
                Err(SinkError::OtherPipeline { location, pipeline })
            }
            _ => Ok(()),
        }
    }

    /// A pointer's text. One that this sink may not replace is an error.
    pub async fn own_pointer(&self, path: &str) -> Result<Option<String>, SinkError> {
        let Some(bytes) = self.records.store.get(path).await? else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        let is_own = match path {
            MANIFEST => serde_json::from_str(&text).ok().map(|stamp| self.check(stamp)).transpose()?.is_some(),
            DUCKDB | ATHENA => text.starts_with(scripts::SIGNATURE),
            _ => !text.is_empty() && text.lines().all(|line| data::parse_path(line).is_some()),
        };
        if is_own {
            Ok(Some(text.into()))
        } else {
            Err(SinkError::Foreign(self.records.store.location(path).to_string()))
        }
    }

    pub async fn read_pointers(&mut self, tables: &[Table]) -> Result<(), SinkError> {
        let symlinks = tables.iter().map(|table| scripts::symlink_path(&table.name));
        let paths: Vec<_> = [MANIFEST, DUCKDB, ATHENA].map(String::from).into_iter().chain(symlinks).collect();
        let texts = at_once(paths.iter().map(|path| self.own_pointer(path))).await?;
        self.shown = paths.into_iter().zip(texts).filter_map(|(path, text)| Some((path, text?))).collect();
        Ok(())
    }

    pub async fn read_latest(&mut self) -> Result<(), SinkError> {
        (self.number, self.record) = self.records.latest().await?.unwrap_or_default();
        self.record.manifest.iter().try_for_each(|manifest| self.check(manifest.stamp.clone()))
    }

    pub async fn take_over(&mut self, tables: &[Table]) -> Result<(), SinkError> {
        loop {
            self.read_latest().await?;
            self.number += 1;
            self.record = Record { token: token(), floor: self.number + 1, manifest: self.record.manifest.take() };
            if self.records.append(self.number, &self.record).await? {
                break;
            }
        }
        let is_earlier = |path: &str| {
            path[STAGED.len() + 1..].split('-').next().and_then(|number| number.parse().ok()) <= Some(self.number)
        };
        let staged = self.records.store.list(STAGED).await?.into_iter().map(|file| file.path);
        self.records.store.delete_all(staged.filter(|path| is_earlier(path)).collect()).await?;
        self.records.store.remove_leftovers(STAGED, &is_earlier);
        self.read_pointers(tables).await
    }

    /// Creates the next record, and leads readers to it. `floor` is the commit of a compaction that is running.
    pub async fn commit(&mut self, manifest: Manifest, floor: Option<u64>, tables: &[Table]) -> Result<(), SinkError> {
        let number = self.number + 1;
        let record = Record {
            token: token(),
            floor: floor.unwrap_or(number + 1),
            manifest: Some(Manifest { commit: number, ..manifest }),
        };
        if !self.records.create(number, &record).await? {
            return Err(self.superseded());
        }
        (self.number, self.record) = (number, record);
        self.point(tables).await
    }

    /// Brings the pointers to the last record, which holds `tables`.
    pub async fn point(&mut self, tables: &[Table]) -> Result<(), SinkError> {
        let (store, Some(manifest)) = (&self.records.store, &self.record.manifest) else { return Ok(()) };
        let root = store.location("");
        let symlinks =
            manifest.tables.iter().map(|table| (scripts::symlink_path(&table.name), scripts::symlink(&root, table)));
        let mut due: Vec<_> = symlinks.collect();
        due.extend([
            (DUCKDB.into(), scripts::duckdb(&root, manifest)),
            (ATHENA.into(), scripts::athena(&root, tables.iter())),
            (MANIFEST.into(), serde_json::to_string_pretty(manifest).expect("manifests have only text keys") + "\n"),
        ]);
        due.retain(|(path, text)| self.shown.get(path) != Some(text));
        while !due.is_empty() {
            let staged = || format!("{STAGED}/{:010}-{}", self.number, token());
            let swaps =
                at_once(due.iter().map(|(path, text)| Swap::prepare(store, path, staged(), text.clone().into())))
                    .await?;
            if !self.records.numbers(self.number).await?.is_empty() {
                return Err(self.superseded());
            }
            // Athena's go first: they need folders of their own, and so are the likelier to fail.
            let (athena, others) = swaps.split_at(due.partition_point(|(path, _)| path.contains('/')));
            let mut done = at_once(athena.iter().map(|swap| swap.finish(store))).await?;
            done.extend(at_once(others.iter().map(|swap| swap.finish(store))).await?);
            let mut done = done.into_iter();
            self.shown.extend(due.extract_if(.., |_| done.next() == Some(true)));
        }
        Ok(())
    }
}
