//! Reads a layer's files, a row group at a time.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use arrow::array::{ArrayRef, RecordBatch};
use foldline_model::records::{Originals, Records};
use foldline_stores::compacted::{BucketFile, Sums};
use foldline_stores::{File, block_on};
use futures::FutureExt;

use super::columns::Opened;
use crate::files::Request;
use crate::ranged::Ranged;
use crate::{Chunk, SourceError, Ticket};

/// How the records of a file are wanted.
#[derive(Clone)]
pub(super) enum Manner {
    /// As typed copies, if those are enough.
    Typed,
    Raw,
    /// Only those of some originals.
    Of(Arc<[bool]>),
    /// As tickets.
    Deferred,
}

/// A layer's files never change.
pub(super) fn listed(file: &BucketFile) -> File {
    File { path: file.path.clone(), bytes: file.bytes, etag: None, modified: SystemTime::UNIX_EPOCH }
}

/// The batches of one row group with their event ids, once a delivery has needed them.
type Fetched = OnceLock<Result<Vec<(Arc<Records>, ArrayRef)>, String>>;

impl Opened {
    pub async fn open(&self, file: &File) -> Result<Option<Arc<Ranged>>, SourceError> {
        Ranged::open(&self.reading.store, file, Some(Sums::load(&self.reading.store, &file.path).await?)).await
    }

    fn fetch(&self, file: &Arc<Ranged>, group: usize) -> Result<Vec<(Arc<Records>, ArrayRef)>, SourceError> {
        let selection = self.raw(&file.metadata, true)?;
        let each = |batch: Result<RecordBatch, SourceError>| {
            let batch = batch?;
            let ids = self
                .event_ids(&selection, &batch)
                .unwrap_or_else(|| Arc::new(arrow::array::NullArray::new(batch.num_rows())));
            Ok((self.records(file.metadata.schema(), &selection, &batch)?.into(), ids))
        };
        block_on(file.clone().read(group, selection.mask.clone()))?.map(each).collect()
    }

    pub async fn chunk(
        self: Arc<Self>,
        file: Arc<Ranged>,
        group: usize,
        manner: Manner,
        size: u64,
    ) -> Result<Chunk, SourceError> {
        if let Some((selection, schema, positions)) =
            self.typed(&file.metadata).filter(|_| matches!(manner, Manner::Typed))
        {
            let fetched = Arc::new(Fetched::new());
            let batches = file.clone().read(group, selection.mask).await?.enumerate().map(move |(index, batch)| {
                let (opened, file, fetched) = (self.clone(), file.clone(), fetched.clone());
                let originals: Originals = Arc::new(move || {
                    let all = fetched.get_or_init(|| opened.fetch(&file, group).map_err(|error| error.to_string()));
                    all.as_ref().map(|all| all[index].clone()).map_err(String::clone)
                });
                Ok(Records { originals: Some(originals), ..self.copies(&schema, &positions, &batch?)? })
            });
            return Ok(Chunk::new(batches, size));
        }
        let selection = self.raw(&file.metadata, false)?;
        let batches = file.clone().read(group, selection.mask.clone()).await?.map(move |batch| {
            let batch = if let Manner::Of(wanted) = &manner { self.keep(&selection, &batch?, wanted)? } else { batch? };
            (batch.num_rows() > 0).then(|| self.records(file.metadata.schema(), &selection, &batch)).transpose()
        });
        Ok(Chunk::new(batches.filter_map(Result::transpose), size))
    }

    /// One for each row group. `size` is how much of the source the whole layer stands for.
    pub async fn requests(
        self: Arc<Self>,
        file: BucketFile,
        manner: Manner,
        size: u64,
    ) -> Result<Vec<Request<Option<Chunk>>>, SourceError> {
        let opened = self.open(&listed(&file)).await?;
        let Some(opened) = opened.filter(|opened| opened.groups().iter().sum::<u64>() == file.rows) else {
            return Err(crate::ranged::unreadable(
                &self.reading.store,
                &listed(&file),
                "it does not have the rows that its manifest states",
            ));
        };
        let request = |(group, rows): (usize, u64)| {
            let size = (u128::from(size) * u128::from(rows) / u128::from(self.layer.records)) as u64;
            let ticket = Ticket {
                layer: Some(self.layer.id.clone()),
                path: file.path.clone(),
                bytes: file.bytes,
                etag: None,
                group,
            };
            let request = match manner {
                Manner::Deferred => async move { Ok(Some(Chunk::deferred(ticket, size))) }.boxed(),
                _ => {
                    self.clone().chunk(opened.clone(), group, manner.clone(), size).map(|chunk| chunk.map(Some)).boxed()
                }
            };
            (file.bytes * rows / file.rows, request)
        };
        Ok(opened.groups().into_iter().enumerate().map(request).collect())
    }
}
