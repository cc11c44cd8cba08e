//! Stands for a row group that any process of a cluster can fetch from the store.

use std::time::SystemTime;

use foldline_plan::source::Source;
use foldline_stores::{File, Patience, Task};
use serde::{Deserialize, Serialize};

use crate::{Chunk, SourceError};

#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    /// Of a compacted archive, if the file is one of its.
    pub(crate) layer: Option<String>,
    pub(crate) path: String,
    pub(crate) bytes: u64,
    pub(crate) etag: Option<String>,
    pub(crate) group: usize,
}

impl Ticket {
    pub(crate) fn file(&self) -> File {
        File { path: self.path.clone(), bytes: self.bytes, etag: self.etag.clone(), modified: SystemTime::UNIX_EPOCH }
    }
}

/// Fetches what one source's tickets stand for.
pub struct Redeemer {
    files: Option<crate::files::FilesSource>,
    compacted: Option<crate::compacted::Compacted>,
}

impl Redeemer {
    /// Makes no request.
    pub fn new(source: &Source, patience: &Patience) -> Result<Redeemer, SourceError> {
        let files = crate::files::FilesSource::of(source, false, patience)?;
        let compacted =
            source.originals().map(|archive| crate::compacted::Compacted::new(source, archive, false, patience));
        Ok(Redeemer { files, compacted: compacted.transpose()? })
    }

    pub fn start(&mut self, ticket: &Ticket) -> Result<Task<Result<Chunk, SourceError>>, SourceError> {
        Ok(Task::start(match (&ticket.layer, &mut self.compacted, &mut self.files) {
            (Some(layer), Some(compacted), _) => compacted.redeem(layer, ticket)?,
            (_, _, Some(files)) => files.redeem(ticket)?,
            _ => unreachable!("all processes have the same sources"),
        }))
    }
}
