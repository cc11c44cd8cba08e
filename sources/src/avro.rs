//! Avro's binary records as columns.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_avro::reader::{Decoder, DecoderMode, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use foldline_model::guard::guarded;

/// Takes records of one schema. It is of no use after an error.
pub(crate) struct Datums(Decoder);

fn contained<T, E: ToString>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    guarded(work).map_err(|panic| panic.to_string())?.map_err(|error| error.to_string())
}

impl Datums {
    /// It has room for `records` between two flushes. `projection` has the positions of the fields to read.
    pub fn new(schema: &str, records: usize, projection: Option<Vec<usize>>) -> Result<Datums, String> {
        contained(|| {
            let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
            let only = store.set(Fingerprint::Id(0), AvroSchema::new(schema.into()))?;
            let builder = ReaderBuilder::new().with_writer_schema_store(store).with_active_fingerprint(only);
            let builder = builder.with_decoder_mode(DecoderMode::UnframedDatum).with_batch_size(records);
            projection.into_iter().fold(builder, ReaderBuilder::with_projection).build_decoder().map(Datums)
        })
    }

    pub fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    /// Takes `count` records from the start of `bytes`, and gives the rest.
    pub fn take<'a>(&mut self, bytes: &'a [u8], count: usize) -> Result<&'a [u8], String> {
        contained(|| (0..count).try_fold(bytes, |rest, _| self.0.decode(rest).map(|taken| &rest[taken..])))
    }

    pub fn flush(&mut self) -> Result<RecordBatch, String> {
        Ok(contained(|| self.0.flush())?.unwrap_or_else(|| RecordBatch::new_empty(self.schema())))
    }
}
