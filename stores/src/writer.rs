//! The Parquet that Foldline writes: only what DuckDB and Athena both read.

use arrow::datatypes::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;

const ROW_GROUP_ROWS: usize = 1 << 17;
/// A column with more distinct values than fit here gains nothing from a dictionary.
const DICTIONARY_BYTES: usize = 128 << 10;

/// Writes one file into memory.
pub fn parquet_writer(schema: SchemaRef) -> Result<ArrowWriter<Vec<u8>>, ParquetError> {
    parquet_writer_to(Vec::new(), schema)
}

pub fn parquet_writer_to<W: std::io::Write + Send>(out: W, schema: SchemaRef) -> Result<ArrowWriter<W>, ParquetError> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(out, schema, options)
}
