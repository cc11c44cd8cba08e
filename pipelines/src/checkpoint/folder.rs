//! The files of a pipeline's checkpoints.
//!
//! ```text
//! manifests/N.json          creating it is the commit; only the last one counts
//! parts/WRITER-TOKEN.bin    entries
//! repairs/N.json            operators' decisions
//! generations/NAME/         the manifests and parts of each generation but the first
//! switches/N.json           each promotion and rollback; the last names the generation that serves
//! evidence/, diffs/         what promotions and comparisons have found
//! tables/NAMES/             the same, for a run that keeps just those tables
//! ```

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use foldline_operators::saved::{self, KEY_GROUPS, Kind, Part};
use foldline_plan::{Plan, TABLES_FOLDER};
use foldline_stores::series::{RecordError, Series, checksum, token};
use foldline_stores::{Patience, ReadAhead, Store, StoreError, block_on};
use futures::FutureExt;

use super::manifest::{FORMAT_VERSION, Manifest, PartFile, Shelf};
use super::pin::Copy;
use crate::Error;

pub(crate) const PARTS: &str = "parts";
pub(crate) const GENERATIONS: &str = "generations";
pub(crate) const FIRST_GENERATION: &str = "g1";

#[derive(Clone)]
pub(crate) struct Folder {
    pub manifests: Series,
    /// Of all generations.
    pub root: Store,
    pub(super) pipeline: String,
    /// Of the files of a commit that is pinned, by their paths.
    pub(super) copies: Arc<HashMap<String, Copy>>,
    /// The number of the manifest with which this writer took over.
    pub(super) writer: u64,
}

impl Folder {
    /// That of the first generation. Makes no request.
    pub fn root(plan: &Plan, patience: &Patience) -> Result<Folder, StoreError> {
        let store = Store::open(plan.checkpoints.as_ref().unwrap_or(&plan.default_checkpoints), patience)?;
        let hint = "restore it from a backup, or run with --rebuild to make the tables anew from the sources";
        Ok(Folder {
            root: store.clone(),
            copies: Arc::default(),
            manifests: Series { store, folder: "manifests", format: FORMAT_VERSION, hint },
            pipeline: plan.name.clone(),
            writer: 0,
        })
    }

    pub fn of(&self, generation: &str) -> Result<Folder, StoreError> {
        let store = if generation == FIRST_GENERATION {
            self.root.clone()
        } else {
            self.root.inside(&format!("{GENERATIONS}/{generation}"))?
        };
        Ok(Folder {
            manifests: Series { store, ..self.manifests.clone() },
            writer: 0,
            copies: Arc::default(),
            ..self.clone()
        })
    }

    /// For a candidate of some tables, beside a generation that serves all.
    pub fn with_repairs_of(self, serving: &Folder) -> Folder {
        Folder { root: serving.root.clone(), ..self }
    }

    pub fn written_by(self, writer: u64) -> Folder {
        Folder { writer, ..self }
    }

    /// The roots of the runs that keep just some of the tables.
    pub fn of_tables(&self) -> Result<Vec<Folder>, StoreError> {
        let files = block_on(self.root.list(TABLES_FOLDER))?;
        let names: BTreeSet<_> = files.iter().filter_map(|file| file.path.split('/').nth(1)).collect();
        let open = |name| {
            Folder { root: self.root.inside(&format!("{TABLES_FOLDER}/{name}"))?, ..self.clone() }.of(FIRST_GENERATION)
        };
        names.into_iter().map(open).collect()
    }

    pub fn location(&self) -> String {
        self.manifests.store.location("").to_string()
    }

    /// Records that all generations share.
    pub fn series(&self, folder: &'static str) -> Series {
        Series { store: self.root.clone(), folder, hint: "restore it from a backup", format: FORMAT_VERSION }
    }

    pub fn repairs(&self) -> Series {
        self.series("repairs")
    }

    pub fn has_repairs(&self) -> Result<bool, StoreError> {
        Ok(!block_on(self.repairs().numbers(0))?.is_empty())
    }

    /// What `read` makes of the last commit, if there is one. The writer may merge a file away meanwhile.
    pub fn with_latest<T>(&self, mut read: impl FnMut(Manifest) -> Result<T, RecordError>) -> Result<Option<T>, Error> {
        let mut tried = None;
        while let Some((number, manifest)) = self.latest()?.filter(|(_, manifest)| manifest.epoch > 0) {
            match read(manifest) {
                Err(RecordError::Damaged { .. }) if tried.replace(number) != Some(number) => {}
                outcome => return Ok(Some(outcome?)),
            }
        }
        Ok(None)
    }

    pub fn latest(&self) -> Result<Option<(u64, Manifest)>, Error> {
        match block_on(self.manifests.latest::<Manifest>())? {
            Some((_, Manifest { pipeline, .. })) if pipeline != self.pipeline => {
                Err(Error::OtherPipeline { location: self.location(), pipeline })
            }
            latest => Ok(latest),
        }
    }

    pub async fn read(&self, file: &PartFile) -> Result<Bytes, RecordError> {
        match self.copies.get(&file.path) {
            Some(Copy::Held(bytes)) => Ok(bytes.clone()),
            Some(Copy::Spilled(scratch, offset)) if let Ok(bytes) = scratch.read(*offset, file.bytes as usize) => {
                Ok(bytes.into())
            }
            _ => self.manifests.verified(&file.path, &file.checksum).await,
        }
    }

    pub async fn write(&self, Part { groups, bytes }: Part) -> Result<PartFile, StoreError> {
        let path = format!("{PARTS}/{:012}-{}.bin", self.writer, token());
        let file = PartFile { path, groups, bytes: bytes.len() as u64, checksum: checksum(&bytes) };
        self.manifests.store.replace(&file.path, bytes.into()).await.map(|()| file)
    }

    pub fn read_files<'a>(
        &self,
        files: impl Iterator<Item = &'a PartFile>,
    ) -> impl Iterator<Item = Result<Bytes, RecordError>> {
        ReadAhead::new(files.map(|file| {
            let (folder, file) = (self.clone(), file.clone());
            (file.bytes, async move { folder.read(&file).await }.boxed())
        }))
    }

    /// The shelf's files, oldest first.
    pub fn read_shelf(&self, manifest: &Manifest, shelf: Shelf) -> impl Iterator<Item = Result<Bytes, RecordError>> {
        self.read_files(manifest.shelves[shelf as usize].iter().flatten())
    }

    /// The entries that stand, one for each key of a kind that is wanted.
    pub fn read_merged(
        &self,
        manifest: &Manifest,
        shelf: Shelf,
        is_wanted: fn(Kind) -> bool,
    ) -> Result<Vec<u8>, RecordError> {
        let files = self.read_shelf(manifest, shelf).map(|file| Ok(saved::select(&file?, is_wanted)));
        let files = files.collect::<Result<Vec<_>, RecordError>>()?;
        Ok(saved::merge(files.iter().map(|file| &file[..]), 0..KEY_GROUPS, true).bytes)
    }
}
