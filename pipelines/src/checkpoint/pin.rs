//! Holds one commit still for a reader, while its writer goes on merging files and deleting them.
//!
//! The newest layers are merged within seconds, so those are copied first. The oldest is read where it is.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use foldline_model::budget::{Budget, Scratch, Share};
use foldline_stores::series::RecordError;

use super::Folder;
use super::manifest::Manifest;
use crate::Error;

pub(super) enum Copy {
    Held(Bytes),
    /// At this offset.
    Spilled(Arc<dyn Scratch>, u64),
}

impl Folder {
    /// The last commit, if there is one, and the folder from which to read it.
    pub fn pin(&self, budget: &Budget) -> Result<Option<(Manifest, Folder)>, Error> {
        let (mut copies, mut tried, mut held) = (HashMap::new(), None, 0);
        'again: while let Some((number, manifest)) = self.latest()?.filter(|(_, manifest)| manifest.epoch > 0) {
            let newer = manifest.shelves.iter().rev().flat_map(|layers| layers.iter().skip(1).rev().flatten());
            let is_small = manifest.files().map(|file| file.bytes).sum::<u64>() < budget.share(Share::Entries) as u64;
            let oldest = manifest
                .shelves
                .iter()
                .flat_map(|layers| layers.first())
                .flatten()
                .filter(|file| is_small || file.bytes < 1 << 20);
            let files: Vec<_> = newer.chain(oldest).filter(|file| !copies.contains_key(&file.path)).collect();
            for (file, bytes) in files.iter().zip(self.read_files(files.iter().copied())) {
                let bytes = match bytes {
                    Err(RecordError::Damaged { .. }) if tried.replace(number) != Some(number) => continue 'again,
                    bytes => bytes?,
                };
                held += bytes.len();
                let copy = match (held > budget.share(Share::Entries)).then(|| budget.shared_file()).transpose()? {
                    Some(scratch) => Copy::Spilled(scratch.clone(), scratch.append(&bytes)?),
                    None => Copy::Held(bytes),
                };
                copies.insert(file.path.clone(), copy);
            }
            return Ok(Some((manifest, Folder { copies: copies.into(), ..self.clone() })));
        }
        Ok(None)
    }
}
