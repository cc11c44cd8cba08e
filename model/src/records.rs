//! A batch of records as a source read them, and the evidence that a reject keeps of one.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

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

impl Origin {
    /// How a finding names a line or row of the file.
    pub fn place(&self, position: u64) -> String {
        format!("{}:{position}", self.file)
    }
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

    /// About how much memory its values take. The pages that view arrays share count only as far as they are used.
    pub fn bytes(&self) -> usize {
        let bytes = |array: &ArrayRef| match array.data_type() {
            DataType::Utf8View => array.as_string_view().total_buffer_bytes_used(),
            DataType::BinaryView => array.as_binary_view().total_buffer_bytes_used(),
            DataType::Binary => array.as_binary::<i32>().value_data().len(),
            other => array.len() * other.primitive_width().unwrap_or(64),
        };
        self.batch.columns().iter().map(bytes).sum()
    }

    pub fn position(&self, row: usize) -> u64 {
        match &self.positions {
            Positions::From(first) => first + row as u64,
            Positions::Lines(lines) => lines[row],
        }
    }
}

/// Takes evidence from one batch. Its pieces share one description of the batch, which stays on this thread.
pub struct Witness<'a> {
    records: &'a Records,
    arena: &'a Arena,
    layout: OnceCell<Rc<Layout>>,
    /// How many records have been asked for, and whole columns once that is many.
    asked: Cell<usize>,
    columns: OnceCell<Vec<&'a [Datum<'a>]>>,
}

struct Layout {
    origin: Arc<Origin>,
    schema: SchemaRef,
}

impl<'a> Witness<'a> {
    pub fn new(records: &'a Records, arena: &'a Arena) -> Self {
        Witness { records, arena, layout: OnceCell::new(), asked: Cell::new(0), columns: OnceCell::new() }
    }

    /// Copies what is needed to show one record later, after the batch has gone.
    /// `attached` shares its allocation.
    pub fn evidence(&self, row: usize, attached: &[u8]) -> Evidence {
        let Records { origin, batch, .. } = self.records;
        let kept = if origin.has_text { &batch.columns()[batch.num_columns() - 1..] } else { batch.columns() };
        let read = |array: &'a ArrayRef, rows| columns::read(array, rows, self.arena);
        let values: SmallVec<[&Datum; 16]> = if self.asked.replace(self.asked.get() + 1) < batch.num_rows() / 32 + 4 {
            kept.iter().map(|array| &read(array, row..row + 1)[0]).collect()
        } else {
            let columns = self.columns.get_or_init(|| kept.iter().map(|array| read(array, 0..array.len())).collect());
            columns.iter().map(|column| &column[row]).collect()
        };
        let size: usize = values.iter().map(|value| value.as_bytes().map_or(9, |bytes| 5 + bytes.len())).sum();
        let mut packed = Vec::with_capacity(attached.len() + size);
        packed.extend_from_slice(attached);
        values.iter().for_each(|value| value.pack(&mut packed));
        let layout = self.layout.get_or_init(|| Rc::new(Layout { origin: origin.clone(), schema: batch.schema() }));
        Evidence { layout: layout.clone(), position: self.records.position(row), packed, attached: attached.len() }
    }
}

/// One record, apart from its batch.
pub struct Evidence {
    layout: Rc<Layout>,
    position: u64,
    packed: Vec<u8>,
    /// How many of the first bytes are not the record.
    attached: usize,
}

impl Evidence {
    /// A column of a record that has no text of its own.
    pub fn column(&self, index: usize) -> Datum<'_> {
        Unpack::new(&self.packed[self.attached..]).nth(index).unwrap_or(Datum::Null)
    }

    pub fn attached(&self) -> &[u8] {
        &self.packed[..self.attached]
    }

    pub fn source(&self) -> &str {
        &self.layout.origin.source
    }

    pub fn position(&self) -> String {
        self.layout.origin.place(self.position)
    }

    /// The record's own text, or else a JSON object of the columns that were read.
    pub fn raw(&self) -> String {
        let record = &self.packed[self.attached..];
        let raw = if self.layout.origin.has_text {
            Unpack::new(record).next().and_then(|text| render::text(text, &DataType::Binary))
        } else {
            render::text(Datum::Nested(record), &DataType::Struct(self.layout.schema.fields().clone()))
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
