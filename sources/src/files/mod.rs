//! The `files` source: Parquet, JSON and CSV on disk or in an object store.
//!
//! Files are read in the order of their paths, by ranged requests that run ahead of the decoding.

mod csv;
mod json;
mod listing;
mod parquet;
mod partition;
mod split;
mod text;

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use foldline_model::records::{Flaw, Origin, Positions, Records};
use foldline_model::types::fold_case;
use foldline_plan::binding::Needs;
use foldline_plan::files::{Files, Format};
use foldline_plan::mistake::Problem;
use foldline_stores::manifest::{SourceFile, SourcePosition};
use foldline_stores::{File, ReadAhead, Store};
use futures::FutureExt;
use futures::future::BoxFuture;

use self::listing::Compression;
use self::partition::Partitions;
use crate::{Chunk, Connector, SourceError};

/// Bytes of a text file in one request.
const TEXT_REQUEST_BYTES: u64 = 4 << 20;

pub struct FilesSource {
    name: String,
    files: Files,
    inputs: Vec<Arc<Input>>,
}

/// One file, and what is wanted of it.
struct Input {
    store: Store,
    file: File,
    format: Format,
    compression: Compression,
    origin: Arc<Origin>,
    needs: Arc<Needs>,
    partitions: Partitions,
}

impl Input {
    /// The positions of the columns to read among the file's own.
    fn select(&self, own: &[String]) -> Result<Vec<usize>, SourceError> {
        let mut present = own.to_vec();
        for name in self.partitions.names() {
            if present.iter().all(|other| fold_case(other) != *name) {
                present.push(name.clone());
            }
        }
        let selected = self.needs.select(&present).map_err(|problem| self.mismatch(problem))?;
        Ok(selected.into_iter().filter(|&index| index < own.len()).collect())
    }

    fn records(
        &self,
        batch: RecordBatch,
        positions: Positions,
        flaws: Vec<(u32, Flaw)>,
    ) -> Result<Records, SourceError> {
        let batch =
            self.partitions.add_to(batch, self.format == Format::Json).map_err(|error| self.unreadable(error))?;
        Ok(Records { origin: self.origin.clone(), batch, positions, flaws })
    }

    fn unreadable(&self, cause: impl ToString) -> SourceError {
        SourceError::Unreadable { file: self.store.location(&self.file.path).to_string(), cause: cause.to_string() }
    }

    fn mismatch(&self, problem: Problem) -> SourceError {
        let file = self.store.location(&self.file.path).to_string();
        SourceError::Mismatch { name: self.origin.source.clone(), file, problem: problem.into() }
    }
}

/// What one request brings.
enum Piece {
    RowGroup(Chunk),
    /// The next bytes of a text file, and whether they are its last.
    Text(Arc<Input>, Bytes, bool),
}

type Request<T> = (u64, BoxFuture<'static, Result<T, SourceError>>);

impl FilesSource {
    /// Lists the files. Those that appear later are not read.
    pub fn open(name: &str, files: &Files, needs: &Needs) -> Result<FilesSource, SourceError> {
        let (store, listed) = listing::list(files)?;
        if listed.is_empty() {
            return Err(SourceError::NoFiles { name: name.into(), location: files.location.to_string() });
        }
        if let Some(first) = listed.first().filter(|_| listed.iter().all(|file| file.bytes == 0)) {
            return Err(SourceError::Unreadable {
                file: store.location(&first.path).to_string(),
                cause: "it is empty".into(),
            });
        }
        let needs = Arc::new(needs.clone());
        let input = |file: File| {
            let location = store.location(&file.path).to_string();
            let (format, compression) = listing::kind(&location);
            let format = files.format.or(format).ok_or_else(|| SourceError::UnknownFormat(location.clone()))?;
            let shown = if file.path.is_empty() { location.rsplit('/').next().unwrap_or_default() } else { &file.path };
            let origin =
                Arc::new(Origin { source: name.into(), file: shown.into(), has_text: format != Format::Parquet });
            let partitions = Partitions::of(&file.path, &needs);
            Ok(Arc::new(Input {
                partitions,
                store: store.clone(),
                file,
                format,
                compression,
                origin,
                needs: needs.clone(),
            }))
        };
        Ok(FilesSource {
            name: name.into(),
            files: files.clone(),
            inputs: listed.into_iter().map(input).collect::<Result<_, SourceError>>()?,
        })
    }
}

/// The requests that read a file. Finding them takes a request of its own for Parquet.
async fn requests(input: Arc<Input>) -> Result<Vec<Request<Piece>>, SourceError> {
    if input.format == Format::Parquet {
        return parquet::requests(input).await;
    }
    let size = input.file.bytes;
    let request = |start: u64| {
        let (input, end) = (input.clone(), size.min(start + TEXT_REQUEST_BYTES));
        (
            end - start,
            async move {
                Ok(Piece::Text(input.clone(), input.store.get_range(&input.file, start..end).await?, end == size))
            }
            .boxed(),
        )
    };
    Ok((0..size.max(1)).step_by(TEXT_REQUEST_BYTES as usize).map(request).collect())
}

impl Connector for FilesSource {
    fn position(&self) -> SourcePosition {
        let file = |input: &Arc<Input>| SourceFile {
            path: input.origin.file.clone(),
            bytes: input.file.bytes,
            etag: input.file.etag.clone(),
        };
        SourcePosition {
            name: self.name.clone(),
            url: self.files.location.to_string(),
            files: self.inputs.iter().map(file).collect(),
        }
    }

    fn bytes(&self) -> u64 {
        self.inputs.iter().map(|input| input.file.bytes).sum()
    }

    fn read(&self, take: &mut dyn FnMut(Chunk) -> ControlFlow<()>) -> Result<(), SourceError> {
        let files = ReadAhead::new(self.inputs.iter().map(|input| (0, requests(input.clone()).boxed())));
        let mut pieces = ReadAhead::new(
            files.flat_map(|requests| requests.unwrap_or_else(|error| vec![(0, async { Err(error) }.boxed())])),
        );
        let mut survey = json::Survey::default();
        while let Some(piece) = pieces.next() {
            let flow = match piece? {
                Piece::RowGroup(chunk) => take(chunk),
                Piece::Text(input, bytes, is_last) => {
                    let rest = text::Pieces { bytes, is_last, later: &mut pieces };
                    text::read(&input, &self.files, rest, &mut survey, take)?
                }
            };
            if flow.is_break() {
                return Ok(());
            }
        }
        survey.conclude()
    }
}
