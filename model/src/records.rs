//! A batch of records as a source read them, and the evidence that a reject keeps of one.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::row::Unpack;
use crate::{Arena, Datum, columns, render};

/// Where records come from.
#[derive(Debug, Serialize, Deserialize)]
pub struct Origin {
    pub source: String,
    pub file: String,
    /// Whether each record's original text follows its columns, as the batch's last column.
    pub has_text: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Positions {
    /// Rows of a file, counted from 1, starting at this one.
    From(u64),
    /// The line on which each record starts.
    Lines(Vec<u64>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Records {
    pub origin: Arc<Origin>,
    #[serde(with = "as_ipc")]
    pub batch: RecordBatch,
    pub positions: Positions,
    /// Rows that hold no usable record, in order.
    pub flaws: Vec<(u32, Flaw)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Flaw {
    Tombstone,
    Unreadable(String),
}

impl Records {
    /// The name of the column that holds the original text. No SQL name can spell it.
    pub const TEXT_COLUMN: &str = " text";

    pub fn position(&self, row: usize) -> u64 {
        match &self.positions {
            Positions::From(first) => first + row as u64,
            Positions::Lines(lines) => lines[row],
        }
    }

    /// Copies what is needed to show one record later, after the batch has gone.
    pub fn evidence(&self, row: usize, arena: &Arena) -> Evidence {
        let arrays = self.batch.columns();
        let kept = if self.origin.has_text { &arrays[arrays.len() - 1..] } else { arrays };
        let (packed, ()) =
            arena.build(|out| kept.iter().for_each(|array| columns::read(array, row..row + 1, arena)[0].pack(out)));
        Evidence {
            origin: self.origin.clone(),
            schema: self.batch.schema(),
            position: self.position(row),
            packed: packed.into(),
        }
    }
}

/// One record, apart from its batch.
pub struct Evidence {
    origin: Arc<Origin>,
    schema: SchemaRef,
    position: u64,
    packed: Box<[u8]>,
}

impl Evidence {
    pub fn source(&self) -> &str {
        &self.origin.source
    }

    pub fn position(&self) -> String {
        format!("{}:{}", self.origin.file, self.position)
    }

    /// The record's own text, or else a JSON object of the columns that were read.
    pub fn raw(&self) -> String {
        let raw = if self.origin.has_text {
            Unpack::new(&self.packed).next().and_then(|text| render::text(text, &DataType::Binary))
        } else {
            render::text(Datum::Nested(&self.packed), &DataType::Struct(self.schema.fields().clone()))
        };
        raw.unwrap_or_default()
    }
}

/// Workers in one process share a batch. Between processes it travels in Arrow's own format.
mod as_ipc {
    use arrow::array::RecordBatch;
    use arrow_ipc::{reader::StreamReader, writer::StreamWriter};
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    pub fn serialize<S: Serializer>(batch: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = StreamWriter::try_new(Vec::new(), batch.schema_ref())
            .and_then(|mut writer| writer.write(batch).and_then(|()| writer.into_inner()));
        serializer.serialize_bytes(&bytes.map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        let mut reader = StreamReader::try_new(&bytes[..], None).map_err(de::Error::custom)?;
        reader.next().ok_or_else(|| de::Error::custom("no batch"))?.map_err(de::Error::custom)
    }
}
