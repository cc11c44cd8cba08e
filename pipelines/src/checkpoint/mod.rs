//! Incremental checkpoints: each commit adds a layer with what has changed, and layers are merged in the background.
//!
//! Invariants:
//! - Creating manifest N+1 is the only commit point, and all files that it names are stored before.
//! - A writer takes over by committing a copy of the last manifest. The writer before then finds its
//!   next number taken or, if that has been deleted since, finds later ones.
//! - A writer deletes only files that its own last manifest does not name, and that no later writer wrote.

mod folder;
pub(crate) mod manifest;
mod merge;
mod pin;

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use foldline_model::budget::Budget;
use foldline_operators::saved::{PART_BYTES, Part};
use foldline_stores::series::{RecordError, token};
use foldline_stores::{StoreError, Task, block_on, in_background};

pub(crate) use self::folder::{FIRST_GENERATION, Folder, GENERATIONS, PARTS};
use self::manifest::{Layer, Manifest, PartFile, Shelf, Shelves};
use crate::Error;

/// Parts that may be on their way to the store.
const UPLOADS: usize = 6;
/// With this many layers on a shelf, commits wait for its merge.
const MOST_LAYERS: usize = 256;

struct Merge {
    layers: Range<usize>,
    thread: JoinHandle<Result<Layer, Error>>,
}

pub(crate) struct Checkpoints {
    pub folder: Folder,
    /// The last manifest, which is this writer's, and its number.
    pub manifest: Manifest,
    number: u64,
    /// What the next manifest builds on. After a rebuild has begun, that is nothing.
    shelves: Shelves,
    /// For each shelf: small parts that wait to share a file, and the files of the next layer.
    small: [Option<Part>; 3],
    layers: [Layer; 3],
    uploads: VecDeque<(usize, Task<Result<PartFile, StoreError>>)>,
    merges: [Option<Merge>; 3],
    is_cancelled: Arc<AtomicBool>,
    budget: Arc<Budget>,
    deleting: Option<Task<Result<(), StoreError>>>,
}

impl Checkpoints {
    /// Fences every earlier writer, unless `check` refuses the last manifest. With `is_rebuild`, a damaged one is passed over.
    pub fn take_over(
        mut folder: Folder,
        is_rebuild: bool,
        budget: &Arc<Budget>,
        check: impl Fn(&Manifest) -> Result<(), Error>,
    ) -> Result<Checkpoints, Error> {
        let (number, manifest) = loop {
            let empty = || Manifest { pipeline: folder.pipeline.clone(), ..Manifest::default() };
            let (last, manifest) = match folder.latest() {
                Err(Error::Record(RecordError::Damaged { .. })) if is_rebuild => {
                    (block_on(folder.manifests.numbers(0))?.pop().unwrap_or(0), empty())
                }
                latest => latest?.unwrap_or_else(|| (0, empty())),
            };
            check(&manifest)?;
            let manifest = Manifest { writer: last + 1, token: token(), ..manifest };
            if block_on(folder.manifests.append(last + 1, &manifest))? {
                break (last + 1, manifest);
            }
        };
        folder.writer = number;
        let named: HashSet<_> = manifest.files().map(|file| file.path.clone()).collect();
        let (small, layers, merges) = Default::default();
        Ok(Checkpoints {
            deleting: Some(Task::start(remove_leftovers(folder.clone(), named))),
            shelves: manifest.shelves.clone(),
            folder,
            manifest,
            number,
            small,
            layers,
            uploads: VecDeque::new(),
            merges,
            is_cancelled: Arc::default(),
            budget: budget.clone(),
        })
    }

    /// The next commit will hold only what is added from now on.
    pub fn start_afresh(&mut self) {
        self.shelves = Shelves::default();
    }

    pub fn verify_owner(&self) -> Result<(), Error> {
        match block_on(self.folder.manifests.numbers(self.number))?.is_empty() {
            true => Ok(()),
            false => Err(Error::Fenced(self.folder.location())),
        }
    }

    /// Starts to store a file that the next manifest may name.
    pub fn upload(&self, part: Part) -> Task<Result<PartFile, StoreError>> {
        let folder = self.folder.clone();
        Task::start(async move { folder.write(part).await })
    }

    fn finish_uploads(&mut self, left: usize) -> Result<(), Error> {
        for (shelf, upload) in self.uploads.drain(..self.uploads.len().saturating_sub(left)) {
            self.layers[shelf].push(upload.wait()?);
        }
        Ok(())
    }

    /// Adds entries to the next commit. Those of one key must come in one part.
    pub fn add(&mut self, shelf: Shelf, mut part: Part) -> Result<(), Error> {
        if part.bytes.is_empty() {
            return Ok(());
        }
        if part.bytes.len() < PART_BYTES / 4 {
            if let Some(Part { groups, mut bytes }) = self.small[shelf as usize].take() {
                bytes.append(&mut part.bytes);
                part = Part { groups: groups.start.min(part.groups.start)..groups.end.max(part.groups.end), bytes };
            }
            if part.bytes.len() < PART_BYTES / 2 {
                self.small[shelf as usize] = Some(part);
                return Ok(());
            }
        }
        self.uploads.push_back((shelf as usize, self.upload(part)));
        self.finish_uploads(UPLOADS)
    }

    /// Adds a file that another process has stored.
    pub fn adopt(&mut self, shelf: Shelf, file: PartFile) {
        self.layers[shelf as usize].push(file);
    }

    /// Starts to store what has been added and is still held back.
    pub fn flush(&mut self) {
        for shelf in 0..self.small.len() {
            let upload = self.small[shelf].take().map(|part| (shelf, self.upload(part)));
            self.uploads.extend(upload);
        }
    }

    fn adopt_merges(&mut self, waits: bool) -> Result<bool, Error> {
        let mut has_changed = false;
        for (merge, layers) in self.merges.iter_mut().zip(&mut self.shelves) {
            if let Some(merge) =
                merge.take_if(|merge| waits || layers.len() >= MOST_LAYERS || merge.thread.is_finished())
            {
                let merged = merge.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                layers.splice(merge.layers, Some(merged).filter(|merged| !merged.is_empty()));
                has_changed = true;
            }
        }
        Ok(has_changed)
    }

    /// A merge fails when a later writer has deleted its input, which is no damage.
    fn adopt_or_blame(&mut self, waits: bool) -> Result<bool, Error> {
        self.adopt_merges(waits).or_else(|error| self.verify_owner().and(Err(error)))
    }

    /// Commits what has been added, with the rest of `manifest`.
    pub fn commit(&mut self, manifest: Manifest) -> Result<(), Error> {
        self.flush();
        self.finish_uploads(0)?;
        self.adopt_or_blame(false)?;
        for (layers, layer) in self.shelves.iter_mut().zip(&mut self.layers).filter(|(_, layer)| !layer.is_empty()) {
            layers.push(std::mem::take(layer));
        }
        let manifest = Manifest {
            writer: self.manifest.writer,
            token: self.manifest.token.clone(),
            shelves: self.shelves.clone(),
            ..manifest
        };
        if !block_on(self.folder.manifests.append(self.number + 1, &manifest))? {
            return Err(Error::Fenced(self.folder.location()));
        }
        let named: HashSet<_> = manifest.files().map(|file| &file.path).collect();
        let mut dead: Vec<_> =
            self.manifest.files().map(|file| &file.path).filter(|path| !named.contains(path)).cloned().collect();
        dead.push(self.folder.manifests.path(self.number));
        (self.number, self.manifest) = (self.number + 1, manifest);
        self.finish_deleting();
        let store = self.folder.manifests.store.clone();
        self.deleting = Some(Task::start(async move { store.delete_all(dead).await }));
        Ok(())
    }

    fn finish_deleting(&mut self) {
        if let Some(Err(error)) = self.deleting.take().map(Task::wait) {
            tracing::warn!(cause = %error, "old files of the checkpoint were not removed");
        }
    }

    /// Starts the merges that are due, and commits those that have finished. With `waits`, that is all of them.
    pub fn maintain(&mut self, waits: bool) -> Result<(), Error> {
        for (merge, layers) in self.merges.iter_mut().zip(&self.shelves).filter(|(merge, _)| merge.is_none()) {
            *merge = merge::due(layers).map(|first| {
                let (folder, input, is_cancelled) =
                    (self.folder.clone(), layers[first..].to_vec(), self.is_cancelled.clone());
                let budget = self.budget.clone();
                let thread =
                    in_background("merge", move || merge::merge(&folder, &input, first == 0, &budget, &is_cancelled));
                Merge { layers: first..layers.len(), thread }
            });
        }
        if self.adopt_or_blame(waits)? { self.commit(self.manifest.clone()) } else { Ok(()) }
    }

    pub fn close(mut self) {
        self.finish_deleting();
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// Deletes the earlier manifests, and the files of earlier writers that are not `named`.
async fn remove_leftovers(folder: Folder, named: HashSet<String>) -> Result<(), StoreError> {
    let (manifests, store) = (&folder.manifests, &folder.manifests.store);
    let writer =
        |path: &str| path.strip_prefix(PARTS)?.strip_suffix(".bin")?.get(1..)?.split_once('-')?.0.parse::<u64>().ok();
    let is_dead = |path: &str| {
        writer(path).or(manifests.number_of(path)).is_some_and(|number| number < folder.writer) && !named.contains(path)
    };
    let mut dead = Vec::new();
    for part in [PARTS, manifests.folder] {
        dead.extend(store.list(part).await?.into_iter().map(|file| file.path).filter(|path| is_dead(path)));
        store.remove_leftovers(part, &is_dead);
    }
    store.delete_all(dead).await
}
