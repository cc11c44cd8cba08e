//! Replaces a file in two steps, so that a writer that stalls between them cannot undo a later writer's work.
//!
//! A writer prepares, then makes sure that nobody has taken over, then finishes. In a bucket, finishing
//! is conditional on the version that was seen at first. On disk it renames a staged file, which
//! whoever takes over deletes.

use bytes::Bytes;

use crate::{Store, StoreError};

pub struct Swap {
    path: String,
    step: Step,
}

enum Step {
    Rename { staged: String },
    Put { bytes: Bytes, etag: Option<String> },
}

impl Swap {
    pub async fn prepare(store: &Store, path: &str, staged: String, bytes: Bytes) -> Result<Swap, StoreError> {
        let step = match store.is_local() {
            true => store.replace(&staged, bytes).await.map(|()| Step::Rename { staged })?,
            false => Step::Put { bytes, etag: store.head(path).await?.and_then(|file| file.etag) },
        };
        Ok(Swap { path: path.into(), step })
    }

    /// Says whether the file was replaced.
    pub async fn finish(&self, store: &Store) -> Result<bool, StoreError> {
        match &self.step {
            Step::Rename { staged } => store.rename(staged, &self.path).await,
            Step::Put { bytes, etag } => store.write_over(&self.path, bytes.clone(), etag.clone()).await,
        }
    }
}
