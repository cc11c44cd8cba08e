//! An archive's messages one at a time, for those who need no headers.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, TimestampMicrosecondArray, new_null_array};
use arrow::datatypes::{Int32Type, Int64Type, Schema, TimestampMicrosecondType};
use arrow::error::ArrowError;
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use super::{Archive, ArchiveFile, message_fields, schema};
use crate::block_on;
use crate::series::RecordError;

#[derive(Clone, Debug)]
pub struct Message {
    pub partition: usize,
    pub offset: i64,
    /// In microseconds, or 0.
    pub time: i64,
    /// Both are empty where the message has none.
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

/// In the columns of [`message_fields`].
pub fn columns(messages: &[Message]) -> Result<RecordBatch, ArrowError> {
    let (fields, each) = (message_fields(), || messages.iter());
    let columns: Vec<ArrayRef> = vec![
        Arc::new(TimestampMicrosecondArray::from_iter_values(each().map(|own| own.time)).with_timezone("UTC")),
        Arc::new(BinaryArray::from_iter_values(each().map(|own| &own.key))),
        new_null_array(fields[2].data_type(), messages.len()),
        Arc::new(BinaryArray::from_iter_values(each().map(|own| &own.value))),
    ];
    RecordBatch::try_new(Arc::new(Schema::new(fields.to_vec())), columns)
}

fn decode(bytes: Bytes) -> Result<Vec<Message>, ArrowError> {
    let (options, mut messages) = (ArrowReaderOptions::new().with_schema(schema()), Vec::new());
    for batch in ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, options)?.build()? {
        let batch = batch?;
        let times = batch.column(3).as_primitive::<TimestampMicrosecondType>();
        messages.extend((0..batch.num_rows()).map(|row| Message {
            partition: batch.column(1).as_primitive::<Int32Type>().value(row) as usize,
            offset: batch.column(2).as_primitive::<Int64Type>().value(row),
            time: if times.is_null(row) { 0 } else { times.value(row) },
            key: batch.column(4).as_binary::<i32>().value(row).into(),
            value: batch.column(6).as_binary::<i32>().value(row).into(),
        }));
    }
    Ok(messages)
}

impl Archive {
    /// Those of a committed file, if it has the checksum and the count that its manifest gives.
    pub fn messages(&self, file: &ArchiveFile) -> Result<Vec<Message>, RecordError> {
        let messages = decode(block_on(self.file(file))?).map_err(|error| self.0.damaged(&file.path, error))?;
        if messages.len() as u64 != file.messages {
            let cause = format!("it has {} rows, and its manifest says {}", messages.len(), file.messages);
            return Err(self.0.damaged(&file.path, cause));
        }
        Ok(messages)
    }
}
