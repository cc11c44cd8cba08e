//! Writes one bucket's sorted rows as its files.

use arrow::array::RecordBatch;
use foldline_model::budget::Budget;
use foldline_model::row::Unpack;
use foldline_model::{Arena, Datum, Row, columns};
use foldline_sinks::Delta;
use foldline_stores::compacted::{BucketFile, EVENT_HASH, KEY, Sums};
use foldline_stores::series::checksum;
use foldline_stores::{Store, block_on};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, Type, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, SortingColumn};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::layout::Layout;
use crate::Error;

const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 8 << 20;
const ROW_GROUP_ROWS: usize = 1 << 15;
const ROW_GROUP_BYTES: usize = 16 << 20;
const FILE_BYTES: usize = 32 << 20;
/// A look-up reads one page of each column.
const PAGE_BYTES: usize = 4 << 10;
const PAGE_ROWS: usize = 2048;
const KEY_PAGE_ROWS: usize = 256;

fn unwritable(cause: ParquetError) -> Error {
    Error::Workers(format!("cannot encode the archive's records: {cause}"))
}

/// Numbers are packed and not compressed, which is quicker to read and hardly larger.
pub(super) fn properties(layout: &Layout) -> Result<WriterProperties, Error> {
    let sorted = |column_idx| SortingColumn { column_idx, descending: false, nulls_first: false };
    let mut builder = WriterProperties::builder()
        .set_key_value_metadata(Some(vec![KeyValue::new(
            "foldline_format".into(),
            foldline_stores::compacted::FORMAT_VERSION.to_string(),
        )]))
        .set_sorting_columns(Some(vec![sorted(0), sorted(1)]))
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
        .set_write_batch_size(64)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_data_page_row_count_limit(ROW_GROUP_ROWS)
        .set_dictionary_page_size_limit(1 << 10)
        .set_statistics_enabled(EnabledStatistics::None);
    let leaves = ArrowSchemaConverter::new().convert(&layout.schema).map_err(unwritable)?;
    for (leaf, column) in leaves.columns().iter().enumerate() {
        let (path, root) = (|| column.path().clone(), leaves.get_column_root_idx(leaf));
        if root < layout.shape.place && !layout.shape.originals.contains(&root) {
            builder = builder.set_column_data_page_size_limit(path(), 1 << 20);
        } else {
            builder = builder.set_column_data_page_row_count_limit(path(), PAGE_ROWS);
        }
        if matches!(column.physical_type(), Type::INT32 | Type::INT64) {
            let encoding = if root == EVENT_HASH { Encoding::PLAIN } else { Encoding::DELTA_BINARY_PACKED };
            builder = builder.set_column_dictionary_enabled(path(), false).set_column_encoding(path(), encoding);
            builder = builder.set_column_compression(path(), Compression::UNCOMPRESSED);
        }
        if root == KEY {
            builder = builder
                .set_column_statistics_enabled(path(), EnabledStatistics::Page)
                .set_column_compression(path(), Compression::UNCOMPRESSED);
            builder = builder
                .set_column_dictionary_enabled(path(), false)
                .set_column_encoding(path(), Encoding::DELTA_BYTE_ARRAY)
                .set_column_data_page_row_count_limit(path(), KEY_PAGE_ROWS);
        }
    }
    Ok(builder.build())
}

pub(super) struct Writer<'a> {
    pub layout: &'a Layout,
    pub properties: &'a WriterProperties,
    pub store: &'a Store,
    pub layer: &'a str,
    /// The version with which an aggregate starts in this layer, if that is known.
    pub first_version: Option<i64>,
}

/// The files with typed copies, or those of the rest.
#[derive(Default)]
struct Series {
    open: Option<(ArrowWriter<Vec<u8>>, u64)>,
    files: Vec<BucketFile>,
}

impl Writer<'_> {
    fn write(&self, series: &mut Series, rows: &mut Vec<&[u8]>) -> Result<(), ParquetError> {
        let (schema, arena) = (&self.layout.schema, Arena::default());
        if rows.is_empty() {
            return Ok(());
        }
        // Sorted rows lie all over memory. Copying them first lets the processor fetch many at once.
        let copies: Vec<_> = rows.drain(..).map(|row| arena.bytes(row)).collect();
        let values = columns::transpose(copies.into_iter(), schema.fields().len(), &arena);
        let arrays =
            values.iter().zip(schema.fields()).map(|(values, field)| columns::build(values, field.data_type()));
        let batch = RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_, _>>()?)?;
        let options =
            || ArrowWriterOptions::new().with_properties(self.properties.clone()).with_skip_arrow_metadata(true);
        let open = series.open.take().map_or_else(
            || ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options()).map(|writer| (writer, 0)),
            Ok,
        )?;
        let (writer, count) = series.open.insert(open);
        *count += batch.num_rows() as u64;
        writer.write(&batch)
    }

    /// Stores the open file if it has at least `bytes`.
    fn close(&self, series: &mut Series, bucket: usize, is_typed: bool, bytes: usize) -> Result<(), Error> {
        let Some((writer, rows)) = series.open.take_if(|open| open.0.bytes_written() >= bytes) else { return Ok(()) };
        let bytes = writer.into_inner().map_err(unwritable)?;
        let path =
            format!("{}/{bucket:05}-{}{}.parquet", self.layer, series.files.len(), if is_typed { "" } else { "-rest" });
        let file = series.files.push_mut(BucketFile {
            path,
            is_typed,
            rows,
            bytes: bytes.len() as u64,
            checksum: checksum(&bytes),
        });
        block_on(self.store.replace(&Sums::path(&file.path), Sums::of(&bytes).0))?;
        Ok(block_on(self.store.replace(&file.path, bytes.into()))?)
    }

    pub fn bucket(&self, bucket: usize, rows: &Delta, budget: &Budget) -> Result<Vec<BucketFile>, Error> {
        // The key, version and hash of the last row, and whether its aggregate has been regular up to there.
        let (mut series, mut last, mut is_regular) = ([Series::default(), Series::default()], Row::default(), false);
        for piece in rows.pieces(budget) {
            let (piece, mut batches, mut bytes) = (piece?, [Vec::new(), Vec::new()], 0);
            let mut before = head(&last);
            for (index, (row, _)) in piece.iter().enumerate() {
                let own @ [key, version, hash] = head(row);
                let follows = match (version, before[1]) {
                    _ if key != before[0] => {
                        self.first_version.is_none_or(|first| version.is_null() || version == Datum::Int(first))
                    }
                    (Datum::Int(own), Datum::Int(last)) => {
                        is_regular && (own - 1 == last || (own == last && hash == before[2]))
                    }
                    _ => is_regular,
                };
                (is_regular, before, bytes) = (
                    follows && Unpack::new(&row[row.len() - 1..]).all(|is_whole| is_whole.is_true()),
                    own,
                    bytes + row.len(),
                );
                batches[usize::from(!is_regular)].push(row);
                if batches.iter().any(|batch| batch.len() == BATCH_ROWS)
                    || bytes > BATCH_BYTES
                    || index + 1 == piece.len()
                {
                    bytes = 0;
                    for (kind, (series, batch)) in series.iter_mut().zip(&mut batches).enumerate() {
                        self.write(series, batch).map_err(unwritable)?;
                        self.close(series, bucket, kind == 0, FILE_BYTES)?;
                    }
                }
            }
            last = Row::pack(before);
        }
        series.iter_mut().enumerate().try_for_each(|(kind, series)| self.close(series, bucket, kind == 0, 0))?;
        Ok(series.into_iter().flat_map(|series| series.files).collect())
    }
}

#[inline]
fn head(row: &[u8]) -> [Datum<'_>; 3] {
    let mut values = Unpack::new(row);
    std::array::from_fn(|_| values.next().unwrap_or(Datum::Null))
}
