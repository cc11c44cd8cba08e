//! Finds one aggregate's records in a layer, by the page indexes of its bucket.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Fields, Schema};
use bytes::{Buf, Bytes};
use foldline_model::records::Records;
use foldline_model::{Arena, Datum, columns};
use foldline_plan::files::Location;
use foldline_stores::compacted::{BucketFile, KEY, Sums, bucket_of};
use foldline_stores::{File, Store, block_on};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMask, PageIndexPolicy, ParquetMetaDataReader};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::reader::{ChunkReader, Length};

use super::columns::{Opened, Selection};
use super::stream::listed;
use crate::ranged::{arrow_metadata, parsing};
use crate::{BATCH_ROWS, SourceError};

/// The footers and page indexes that are kept may have this many bytes.
const KEPT_BYTES: usize = 1 << 30;

/// Reads on the caller's thread.
#[derive(Clone)]
struct Direct(Arc<(Store, File, Option<std::fs::File>, Sums)>);

impl Length for Direct {
    fn len(&self) -> u64 {
        self.0.1.bytes
    }
}

impl ChunkReader for Direct {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.get_bytes(start, self.len().saturating_sub(start) as usize).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let (store, file, local, sums) = &*self.0;
        let end = start
            .checked_add(length as u64)
            .filter(|end| *end <= file.bytes)
            .ok_or(ParquetError::EOF("it points outside itself".into()))?;
        let blocks = Sums::blocks(&(start..end), file.bytes);
        let bytes = match local {
            None => {
                block_on(store.get_range(file, blocks)).map_err(|error| ParquetError::General(error.to_string()))?
            }
            Some(local) => {
                let mut bytes = vec![0; (blocks.end - blocks.start) as usize];
                local.read_exact_at(&mut bytes, blocks.start)?;
                bytes.into()
            }
        };
        sums.cut(&(start..end), bytes).ok_or_else(|| ParquetError::General(Sums::WRONG.into()))
    }
}

struct Indexed {
    metadata: ArrowReaderMetadata,
    /// The ids, and the records.
    selections: [Selection; 2],
    /// The records but for their ids, whose dictionary is the largest page that a look-up would read.
    keyless: Option<Selection>,
    sums: Sums,
}

impl Indexed {
    fn rows(
        &self,
        file: &Direct,
        selection: &Selection,
        group: usize,
        rows: Range<usize>,
    ) -> Result<ParquetRecordBatchReader, ParquetError> {
        let (all, builder) = (
            self.metadata.metadata().row_group_num_rows(group)?,
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), self.metadata.clone()),
        );
        let builder = builder
            .with_projection(selection.mask.clone())
            .with_row_groups(vec![group])
            .with_batch_size(rows.len().min(BATCH_ROWS));
        let rows = RowSelection::from_consecutive_ranges([rows].into_iter(), all);
        builder.with_row_selection_policy(RowSelectionPolicy::Selectors).with_row_selection(rows).build()
    }

    /// Those rows, which all have the id.
    fn records(
        &self,
        file: &Direct,
        group: usize,
        rows: Range<usize>,
        id: &str,
    ) -> Result<Vec<RecordBatch>, ParquetError> {
        let complete = |batch: RecordBatch| {
            let ids: ArrayRef = Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(id, batch.num_rows())));
            let (schema, columns, _) = batch.into_parts();
            let fields: Fields =
                [&self.metadata.schema().fields()[KEY]].into_iter().chain(schema.fields()).cloned().collect();
            RecordBatch::try_new(Schema::new(fields).into(), [ids].into_iter().chain(columns).collect())
        };
        let batches = self.rows(file, self.keyless.as_ref().unwrap_or(&self.selections[1]), group, rows)?;
        let batches = batches.map(|batch| if self.keyless.is_some() { complete(batch?) } else { batch });
        Ok(batches.collect::<Result<_, _>>()?)
    }

    /// The rows of a row group that have the id.
    fn find(&self, file: &Direct, group: usize, id: &[u8]) -> Result<Range<usize>, ParquetError> {
        let index = self.metadata.metadata().page_index_for_row_group(group);
        let (Some(ColumnIndexMetaData::BYTE_ARRAY(bounds)), Some(pages)) =
            (index.column_index(KEY), index.page_locations(KEY))
        else {
            return Err(ParquetError::General("it has no page index".into()));
        };
        // Rows are sorted, so most row groups are ruled out by their ends.
        let last_max = pages.len().checked_sub(1).and_then(|last| bounds.max_value(last));
        if pages.is_empty() || last_max.is_some_and(|max| max < id) || bounds.min_value(0).is_some_and(|min| id < min) {
            return Ok(0..0);
        }
        let may_have = |page: &usize| {
            bounds.max_value(*page).is_some_and(|max| id <= max) && bounds.min_value(*page).is_some_and(|min| min <= id)
        };
        let Some((first, last)) = (0..pages.len()).find(may_have).zip((0..pages.len()).rfind(may_have)) else {
            return Ok(0..0);
        };
        let all = self.metadata.metadata().row_group_num_rows(group)?;
        let start = |page: usize| pages.get(page).map_or(all, |page| page.first_row_index as usize);
        let mut found = start(first)..start(first);
        for batch in self.rows(file, &self.selections[0], group, start(first)..start(last + 1))? {
            let (batch, arena) = (batch?, Arena::default());
            let keys = columns::read(batch.column(0), 0..batch.num_rows(), &arena);
            found.start += keys.partition_point(|key| key.as_bytes().is_some_and(|key| key < id));
            found.end += keys.partition_point(|key: &Datum| key.as_bytes().is_some_and(|key| key <= id));
        }
        Ok(found)
    }
}

/// By the paths of their files, and their bytes in all.
#[derive(Default)]
pub(super) struct Indexes(Mutex<(HashMap<String, Arc<Indexed>>, usize)>);

impl Indexes {
    fn load(&self, opened: &Opened, file: &Direct) -> Result<Arc<Indexed>, SourceError> {
        let (store, listed, _, sums) = &*file.0;
        let footer = parsing(store, listed, || ParquetMetaDataReader::new().parse_and_finish(file))?;
        let plain = parsing(store, listed, || arrow_metadata(footer.clone()))?;
        let selections = [Selection::of(vec![KEY], &plain), opened.raw(&plain, false)?];
        let leaves = (0..plain.parquet_schema().num_columns())
            .filter(|&leaf| leaf == KEY || selections[1].mask.leaf_included(leaf));
        let reader = ParquetMetaDataReader::new_with_metadata(footer).with_page_index_policy(PageIndexPolicy::Optional);
        let mut reader = reader
            .with_column_index_mask(ColumnChunkMask::columns([KEY]))
            .with_offset_index_mask(ColumnChunkMask::columns(leaves));
        let metadata =
            parsing(store, listed, || reader.read_page_indexes(file).and_then(|()| arrow_metadata(reader.finish()?)))?;
        let is_text = *plain.schema().field(KEY).data_type() == DataType::Utf8View;
        let keyless = selections[1].without(KEY, &plain).filter(|_| is_text);
        let (indexed, mut kept) =
            (Arc::new(Indexed { metadata, selections, keyless, sums: sums.clone() }), self.0.lock());
        if kept.1 > KEPT_BYTES {
            *kept = Default::default();
        }
        kept.1 += indexed.metadata.metadata().memory_size() + sums.0.len();
        kept.0.insert(listed.path.clone(), indexed.clone());
        Ok(indexed)
    }

    fn find_in(
        &self,
        opened: &Opened,
        file: &BucketFile,
        id: &str,
        wanted: Option<&[bool]>,
        found: &mut Vec<Records>,
    ) -> Result<(), SourceError> {
        let (store, listed) = (&opened.reading.store, listed(file));
        let local = if let Location::Local(path) = store.location(&file.path) {
            Some(parsing(store, &listed, || std::fs::File::open(path))?)
        } else {
            None
        };
        let known = self.0.lock().0.get(&file.path).cloned();
        let sums =
            known.as_ref().map_or_else(|| block_on(Sums::load(store, &file.path)), |known| Ok(known.sums.clone()))?;
        let direct = Direct(Arc::new((store.clone(), listed.clone(), local, sums)));
        let indexed = known.map_or_else(|| self.load(opened, &direct), Ok)?;
        for group in 0..indexed.metadata.metadata().num_row_groups() {
            let (rows, selection) =
                (parsing(store, &listed, || indexed.find(&direct, group, id.as_bytes()))?, &indexed.selections[1]);
            if rows.is_empty() {
                continue;
            }
            for batch in parsing(store, &listed, || indexed.records(&direct, group, rows, id))? {
                let batch = wanted.map_or(Ok(batch.clone()), |wanted| opened.keep(selection, &batch, wanted))?;
                found.extend(
                    (batch.num_rows() > 0)
                        .then(|| opened.records(indexed.metadata.schema(), selection, &batch))
                        .transpose()?,
                );
            }
        }
        Ok(())
    }

    /// In source order. Only those of the `wanted` originals, if that is given.
    pub fn find(&self, opened: &Opened, id: &str, wanted: Option<&[bool]>) -> Result<Vec<Records>, SourceError> {
        let (buckets, mut found) = (&opened.layer.buckets, Vec::new());
        for file in buckets[bucket_of(id.as_bytes(), buckets.len())].iter() {
            self.find_in(opened, file, id, wanted, &mut found)?;
        }
        Ok(found)
    }
}
