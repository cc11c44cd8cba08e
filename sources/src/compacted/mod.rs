//! Reads the layers of a compacted archive in the place of their originals. The format is in [`foldline_stores::compacted`].
//!
//! Positions and findings go on naming the originals, so compacting changes no table and no checkpoint.

mod columns;
mod lookup;
mod stream;

use std::ops::ControlFlow;
use std::sync::Arc;

use foldline_model::records::{Form, Records};
use foldline_plan::binding::Needs;
use foldline_plan::copies::Copies;
use foldline_plan::files::Location;
use foldline_plan::source::Source;
use foldline_stores::compacted::{self, BucketFile, Layer, Manifest};
use foldline_stores::position::BucketPosition;
use foldline_stores::series::Series;
use foldline_stores::{Patience, ReadAhead, Store, block_on, in_parallel};
use futures::FutureExt;
use futures::future::BoxFuture;

use self::columns::Opened;
use self::lookup::Indexes;
use self::stream::Manner;
use crate::{Chunk, Piece, SourceError, Take, Ticket};

/// A look-up waits for one read after another, so several are under way at once.
const LOOK_UP_THREADS: usize = 8;
const LOOK_UPS_FOR_A_THREAD: usize = 6;

/// Parses records that have only their original columns.
pub(crate) type Expand = Arc<dyn Fn(Records) -> Result<Records, SourceError> + Send + Sync>;

/// What a source wants of any layer.
struct Reading {
    source: String,
    store: Store,
    needs: Needs,
    /// `None` if only the records themselves will do.
    copies: Option<Copies>,
    message_form: Form,
    expand: Expand,
}

pub struct Compacted {
    manifests: Series,
    reading: Arc<Reading>,
    order: String,
    /// The number of the manifest, and those of its layers that are sorted as the source would have them.
    number: u64,
    layers: Vec<Arc<Opened>>,
    /// The others.
    pub(crate) unfit: Vec<Arc<Layer>>,
    indexes: Indexes,
    /// Where an earlier run stopped inside a layer.
    pub(crate) from: Option<BucketPosition>,
    pub(crate) is_deferred: bool,
    /// An aggregate id, if no other's records are needed.
    pub(crate) only: Option<String>,
    /// Whether it is read to be compacted again, so that the order of the records plays no part.
    is_whole: bool,
}

impl Compacted {
    /// Makes no request. `archive` is the folder of the originals. With `is_whole`, records come with all their columns.
    pub(crate) fn new(
        source: &Source,
        archive: &Location,
        is_whole: bool,
        patience: &Patience,
    ) -> Result<Compacted, SourceError> {
        let manifests = compacted::manifests(archive, patience)?;
        let reading = Reading {
            source: source.name.clone(),
            store: manifests.store.clone(),
            needs: Needs { whole_record: is_whole || source.needs.whole_record, ..source.needs.clone() },
            copies: (!is_whole).then(|| source.copies.clone()),
            message_form: crate::kafka::Expander::new(source, patience).form(),
            expand: crate::expander(source)?,
        };
        let (order, indexes) = (source.copies.order.clone(), Indexes::default());
        Ok(Compacted {
            manifests,
            reading: reading.into(),
            order,
            number: 0,
            layers: Vec::new(),
            unfit: Vec::new(),
            indexes,
            from: None,
            is_deferred: false,
            only: None,
            is_whole,
        })
    }

    /// Reads the last manifest, if that is a new one.
    pub(crate) fn refresh(&mut self) -> Result<(), SourceError> {
        if self.number > 0 && block_on(self.manifests.numbers(0))?.last() == Some(&self.number) {
            return Ok(());
        }
        let (number, manifest): (_, Manifest) = block_on(self.manifests.latest())?.unwrap_or_default();
        if number == 0 && block_on(self.manifests.store.get(compacted::REMOVED))?.is_some() {
            return Err(self.refusal(
                "its manifest is missing, and its originals have been removed",
                "restore the folder `manifests` from a backup",
            ));
        }
        let layers: Vec<_>;
        (layers, self.unfit) =
            manifest.layers.into_iter().partition(|layer| self.is_whole || layer.copies.order == self.order);
        self.layers = layers.into_iter().map(|layer| Opened::new(layer, &self.reading).into()).collect();
        self.number = number;
        Ok(())
    }

    pub(crate) fn refusal(&self, cause: impl Into<String>, hint: &'static str) -> SourceError {
        SourceError::Layers { location: self.reading.store.location("").to_string(), cause: cause.into(), hint }
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        self.layers.iter().map(|opened| &opened.layer)
    }

    /// Fails if an earlier run stopped inside a layer, and `next`, which is about to be read whole, is not that one.
    pub(crate) fn verify_resumable(&self, next: Option<usize>) -> Result<(), SourceError> {
        match &self.from {
            Some(from) if next.is_none_or(|next| self.layers[next].layer.id != from.layer) => Err(self.refusal(
                "a layer that was being read has been replaced",
                "run with --rebuild, or prune the generation and start it again",
            )),
            _ => Ok(()),
        }
    }

    /// For each of these aggregates, its records in all layers, in source order.
    pub fn find(&self, ids: Vec<&str>) -> Result<Vec<Vec<Records>>, SourceError> {
        let threads = ids.len().div_ceil(LOOK_UPS_FOR_A_THREAD).min(LOOK_UP_THREADS);
        in_parallel(ids, threads, |id| {
            let found = self.layers.iter().map(|opened| self.indexes.find(opened, id, None));
            Ok(found.collect::<Result<Vec<_>, SourceError>>()?.into_iter().flatten().collect())
        })
    }

    /// Reads a layer that stands for `size` of the source: all of it, or the records of the `wanted` originals.
    /// With `is_last`, nothing of the source follows it.
    pub(crate) fn read(
        &mut self,
        index: usize,
        wanted: Option<Arc<[bool]>>,
        size: u64,
        is_last: bool,
        take: Take,
    ) -> Result<ControlFlow<()>, SourceError> {
        let opened = self.layers[index].clone();
        if let Some(id) = &self.only {
            let found = self.indexes.find(&opened, id, wanted.as_deref())?;
            return Ok(take(Piece::Chunk(Chunk::new(found.into_iter().map(Ok), size))));
        }
        let (buckets, first) = (&opened.layer.buckets, self.from.take().map_or(0, |from| from.next));
        let manner = |file: &BucketFile| match &wanted {
            Some(wanted) => Manner::Of(wanted.clone()),
            None if self.is_deferred => Manner::Deferred,
            None if file.is_typed => Manner::Typed,
            None => Manner::Raw,
        };
        let of_bucket = |files: &Vec<BucketFile>| {
            let requests = files.iter().map(|file| opened.clone().requests(file.clone(), manner(file), size));
            let all = futures::future::try_join_all(requests)
                .map(|all| Ok(all?.into_iter().flatten().chain([(0, async { Ok(None) }.boxed())]).collect()));
            // Few footers are enough to keep the row groups coming.
            (8 << 20, all.boxed())
        };
        let failed = |error: SourceError| vec![(0, async { Err(error) }.boxed())];
        let requests = ReadAhead::new(buckets[first..].iter().map(of_bucket))
            .flat_map(|all: Result<Vec<_>, _>| all.unwrap_or_else(failed));
        let mut next = first;
        let mut pass = |is_start: bool, take: Take| {
            next += usize::from(!is_start);
            let position = wanted.is_none().then(|| BucketPosition { layer: opened.layer.id.clone(), next });
            // A small layer is no reason to empty the memory.
            if buckets.len() == 1 {
                ControlFlow::Continue(())
            } else {
                take(Piece::Between { position, is_final: is_last && !is_start })
            }
        };
        let mut flow = pass(true, take);
        let mut chunks = ReadAhead::new(requests);
        while let (ControlFlow::Continue(()), Some(chunk)) = (flow, chunks.next()) {
            flow = match chunk? {
                Some(chunk) => take(Piece::Chunk(chunk)),
                None => pass(false, take),
            };
        }
        Ok(flow)
    }

    pub(crate) fn redeem(
        &mut self,
        layer: &str,
        ticket: &Ticket,
    ) -> Result<BoxFuture<'static, Result<Chunk, SourceError>>, SourceError> {
        if self.layers.iter().all(|opened| opened.layer.id != layer) {
            self.refresh()?;
        }
        let opened = self.layers.iter().find(|opened| opened.layer.id == layer).cloned();
        let opened = opened.ok_or_else(|| {
            self.refusal("a layer that another process reads is not here", "give all processes the same store")
        })?;
        let (file, group) = (ticket.file(), ticket.group);
        Ok(async move {
            let ranged = opened.open(&file).await?;
            let ranged =
                ranged.ok_or_else(|| crate::ranged::unreadable(&opened.reading.store, &file, "it has no rows"))?;
            opened.chunk(ranged, group, Manner::Raw, 0).await
        }
        .boxed())
    }

    /// Reads any layer with all its columns, also one that no manifest names yet.
    pub fn read_layer(
        source: &Source,
        archive: &Location,
        layer: Arc<Layer>,
        take: Take,
    ) -> Result<ControlFlow<()>, SourceError> {
        let mut compacted = Compacted::new(source, archive, true, &Patience::default())?;
        let size = layer.records;
        compacted.layers = vec![Opened::new(layer, &compacted.reading).into()];
        compacted.read(0, None, size, true, take)
    }
}
