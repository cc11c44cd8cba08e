//! One file of a source, and the requests that read it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use foldline_model::records::{Form, Origin, Positions, Records};
use foldline_model::types::fold_case;
use foldline_plan::binding::Needs;
use foldline_plan::files::{Files, Format};
use foldline_plan::mistake::Problem;
use foldline_stores::position::SourceFile;
use foldline_stores::{File, Store};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::listing::{self, Compression};
use super::parquet;
use super::partition::Partitions;
use crate::{Chunk, SourceError};

/// Bytes of a text file in one request.
const TEXT_REQUEST_BYTES: u64 = 4 << 20;

/// One file, and what is wanted of it.
pub(super) struct Input {
    pub store: Store,
    pub file: File,
    pub format: Format,
    pub compression: Compression,
    pub origin: Arc<Origin>,
    pub needs: Arc<Needs>,
    pub partitions: Partitions,
    /// Whether its row groups are left to whoever gets their tickets.
    pub is_deferred: bool,
}

/// How positions and findings name a file: by its path from the source's folder, or its name if it is the source.
pub(super) fn identify(store: &Store, file: &File) -> SourceFile {
    let location = store.location("").to_string();
    let path = if file.path.is_empty() { location.rsplit('/').next().unwrap_or_default() } else { &file.path };
    SourceFile { path: path.into(), bytes: file.bytes, etag: file.etag.clone() }
}

impl Input {
    pub fn new(
        source: &str,
        files: &Files,
        needs: &Arc<Needs>,
        store: &Store,
        file: File,
    ) -> Result<Input, SourceError> {
        let location = store.location(&file.path).to_string();
        let (format, compression) = listing::kind(&location);
        let format = files.format.or(format).ok_or(SourceError::UnknownFormat(location))?;
        let form = if matches!(format, Format::Parquet | Format::Avro) { Form::Columns } else { Form::Text };
        let origin =
            Arc::new(Origin { source: source.into(), file: identify(store, &file).path, form, ..Origin::default() });
        let partitions = Partitions::of(&file.path, needs);
        Ok(Input {
            store: store.clone(),
            file,
            format,
            compression,
            origin,
            needs: needs.clone(),
            partitions,
            is_deferred: false,
        })
    }

    pub fn location(&self) -> String {
        self.store.location(&self.file.path).to_string()
    }

    /// The positions of the columns to read among the file's own.
    pub fn select(&self, own: &[String]) -> Result<Vec<usize>, SourceError> {
        let mut present = own.to_vec();
        for name in self.partitions.names() {
            if present.iter().all(|other| fold_case(other) != *name) {
                present.push(name.clone());
            }
        }
        let selected = self.needs.select(&present).map_err(|problem| self.mismatch(problem))?;
        Ok(selected.into_iter().filter(|&index| index < own.len()).collect())
    }

    pub fn records(&self, batch: RecordBatch, positions: Positions) -> Result<Records, SourceError> {
        let is_json = self.format == Format::Json;
        let batch = match &positions {
            Positions::Scattered(origins, places) => {
                let files: Vec<_> = origins.iter().map(|origin| Partitions::of(&origin.file, &self.needs)).collect();
                Partitions::add_to(&files, |row| places[row].0 as usize, batch, is_json)
            }
            _ => Partitions::add_to(std::slice::from_ref(&self.partitions), |_| 0, batch, is_json),
        };
        let batch = batch.map_err(|error| self.unreadable(error))?;
        Ok(Records::new(self.origin.clone(), batch, positions))
    }

    pub fn unreadable(&self, cause: impl ToString) -> SourceError {
        SourceError::Unreadable { file: self.location(), cause: cause.to_string() }
    }

    /// A request's own failure comes back as it was.
    pub fn failed(&self, error: std::io::Error) -> SourceError {
        error.downcast().unwrap_or_else(|error| self.unreadable(error))
    }

    pub fn mismatch(&self, problem: Problem) -> SourceError {
        SourceError::Mismatch { name: self.origin.source.clone(), file: self.location(), problem: problem.into() }
    }
}

/// What one request brings.
pub(super) enum Fetched {
    RowGroup(Chunk),
    /// The next bytes of a file that is read from start to end, and whether they are its last.
    Text(Arc<Input>, Bytes, bool),
    /// Follows the last piece of a file.
    End(SourceFile),
}

pub(crate) type Request<T> = (u64, BoxFuture<'static, Result<T, SourceError>>);

/// The requests that read a file. Finding them takes a request of its own for Parquet.
pub(super) async fn requests(input: Arc<Input>) -> Result<Vec<Request<Fetched>>, SourceError> {
    if input.format == Format::Parquet {
        return parquet::requests(input, None).await;
    }
    let size = input.file.bytes;
    let request = |start: u64| {
        let (input, end) = (input.clone(), size.min(start + TEXT_REQUEST_BYTES));
        (
            end - start,
            async move {
                Ok(Fetched::Text(input.clone(), input.store.get_range(&input.file, start..end).await?, end == size))
            }
            .boxed(),
        )
    };
    Ok((0..size.max(1)).step_by(TEXT_REQUEST_BYTES as usize).map(request).collect())
}
