//! The files of a pipeline's checkpoints.
//!
//! ```text
//! manifests/N.json          creating it is the commit; only the last one counts
//! parts/WRITER-TOKEN.bin    entries
//! repairs/N.json            operators' decisions
//! tables/NAMES/             the same, for a run that keeps just those tables
//! ```

use std::collections::BTreeSet;

use bytes::Bytes;
use foldline_operators::saved::{self, KEY_GROUPS, Part};
use foldline_plan::{Plan, TABLES_FOLDER};
use foldline_stores::series::{RecordError, Series, checksum, token};
use foldline_stores::{Patience, ReadAhead, Store, StoreError, block_on};
use futures::FutureExt;

use super::manifest::{FORMAT_VERSION, Manifest, PartFile, Shelf};
use crate::Error;

pub(super) const PARTS: &str = "parts";

#[derive(Clone)]
pub(crate) struct Folder {
    pub manifests: Series,
    pipeline: String,
    /// The number of the manifest with which this writer took over.
    pub(super) writer: u64,
}

impl Folder {
    /// Makes no request.
    pub fn open(plan: &Plan, patience: &Patience) -> Result<Folder, StoreError> {
        let store = Store::open(plan.checkpoints.as_ref().unwrap_or(&plan.default_checkpoints), patience)?;
        let hint = "restore it from a backup, or run with --rebuild to make the tables anew from the sources";
        Ok(Folder {
            manifests: Series { store, folder: "manifests", format: FORMAT_VERSION, hint },
            pipeline: plan.name.clone(),
            writer: 0,
        })
    }

    /// The folders of the runs that keep just some of the tables.
    pub fn of_tables(&self) -> Result<Vec<Folder>, StoreError> {
        let store = &self.manifests.store;
        let files = block_on(store.list(TABLES_FOLDER))?;
        let names: BTreeSet<_> = files.iter().filter_map(|file| file.path.split('/').nth(1)).collect();
        let open = |name| {
            let store = Store::open(&store.location(&format!("{TABLES_FOLDER}/{name}")), &Patience::default())?;
            Ok(Folder { manifests: Series { store, ..self.manifests.clone() }, ..self.clone() })
        };
        names.into_iter().map(open).collect()
    }

    pub fn location(&self) -> String {
        self.manifests.store.location("").to_string()
    }

    pub fn repairs(&self) -> Series {
        Series { folder: "repairs", hint: "restore it from a backup", ..self.manifests.clone() }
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
        self.manifests.verified(&file.path, &file.checksum).await
    }

    pub async fn write(&self, Part { groups, bytes }: Part) -> Result<PartFile, StoreError> {
        let path = format!("{PARTS}/{:012}-{}.bin", self.writer, token());
        let file = PartFile { path, groups, bytes: bytes.len() as u64, checksum: checksum(&bytes) };
        self.manifests.store.replace(&file.path, bytes.into()).await.map(|()| file)
    }

    /// The shelf's files, oldest first.
    pub fn read_shelf(&self, manifest: &Manifest, shelf: Shelf) -> impl Iterator<Item = Result<Bytes, RecordError>> {
        ReadAhead::new(manifest.shelves[shelf as usize].iter().flatten().map(|file| {
            let (folder, file) = (self.clone(), file.clone());
            (file.bytes, async move { folder.read(&file).await }.boxed())
        }))
    }

    /// The entries that stand, one for each key.
    pub fn read_merged(&self, manifest: &Manifest, shelf: Shelf) -> Result<Vec<u8>, RecordError> {
        let files = self.read_shelf(manifest, shelf).collect::<Result<Vec<_>, _>>()?;
        Ok(saved::merge(files.iter().map(|file| &file[..]), 0..KEY_GROUPS, true).bytes)
    }
}
