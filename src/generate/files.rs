//! Rows as numbered Parquet files in a folder.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use foldline_model::{Arena, Datum, columns};
use foldline_stores::{Store, block_on, parquet_writer};
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;

use super::GenerateError;

const BATCH_ROWS: usize = 4096;
const FILE_ROWS: usize = 128 * BATCH_ROWS;

pub(super) fn create(store: &Store, path: &str, bytes: Vec<u8>) -> Result<(), GenerateError> {
    if block_on(store.create(path, bytes.into()))? {
        Ok(())
    } else {
        Err(GenerateError::InTheWay(store.location(path)))
    }
}

pub(super) struct Parts<'a> {
    store: &'a Store,
    folder: &'static str,
    schema: SchemaRef,
    writer: ArrowWriter<Vec<u8>>,
    /// The packed rows of the open batch, and where each ends.
    batch: (Vec<u8>, Vec<usize>),
    rows: usize,
    files: usize,
}

impl<'a> Parts<'a> {
    pub fn new(store: &'a Store, folder: &'static str, schema: SchemaRef) -> Result<Self, GenerateError> {
        Ok(Parts {
            store,
            folder,
            writer: parquet_writer(schema.clone())?,
            schema,
            batch: Default::default(),
            rows: 0,
            files: 0,
        })
    }

    pub fn push<const N: usize>(&mut self, row: [Datum; N]) -> Result<(), GenerateError> {
        row.iter().for_each(|value| value.pack(&mut self.batch.0));
        self.batch.1.push(self.batch.0.len());
        self.rows += 1;
        match (self.rows % BATCH_ROWS, self.rows % FILE_ROWS) {
            (_, 0) => self.close_file(),
            (0, _) => Ok(self.close_batch()?),
            _ => Ok(()),
        }
    }

    fn close_batch(&mut self) -> Result<(), ParquetError> {
        let ((bytes, ends), arena, mut start) = (std::mem::take(&mut self.batch), Arena::default(), 0);
        let rows = ends.iter().map(|&end| &bytes[std::mem::replace(&mut start, end)..end]);
        let values = columns::transpose(rows, self.schema.fields().len(), &arena);
        let arrays =
            values.iter().zip(self.schema.fields()).map(|(values, field)| columns::build(values, field.data_type()));
        self.writer.write(&RecordBatch::try_new(self.schema.clone(), arrays.collect::<Result<_, _>>()?)?)
    }

    fn path(&self, file: usize) -> String {
        format!("{}/part-{file:08}.parquet", self.folder)
    }

    fn close_file(&mut self) -> Result<(), GenerateError> {
        self.close_batch()?;
        let bytes = std::mem::replace(&mut self.writer, parquet_writer(self.schema.clone())?).into_inner()?;
        self.files += 1;
        create(self.store, &self.path(self.files - 1), bytes)
    }

    /// Writes the rest. Files that an earlier run left would be read with these, so they are an error.
    pub fn finish(mut self) -> Result<(), GenerateError> {
        if self.rows == 0 || !self.rows.is_multiple_of(FILE_ROWS) {
            self.close_file()?;
        }
        let listed = block_on(self.store.list(self.folder))?;
        let other = listed
            .iter()
            .enumerate()
            .find(|(position, file)| *position >= self.files || file.path != self.path(*position));
        other.map_or(Ok(()), |(_, file)| Err(GenerateError::InTheWay(self.store.location(&file.path))))
    }
}
