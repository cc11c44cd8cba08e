//! A batch of records as a source read them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use crate::{Arena, columns, types};

/// Where records come from. Checkpoints store it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub source: String,
    /// A file's path, or a topic.
    pub file: String,
    pub form: Form,
    /// The first line of a CSV file that has a header.
    pub header: Vec<u8>,
    /// The repair that replaced the record.
    pub repair: Option<u64>,
}

/// Which of a batch's columns hold the records as they were stored. The others were parsed from those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Form {
    /// All of them.
    #[default]
    Columns,
    /// The last.
    Text,
    /// The last four: a message's timestamp, key, headers and value.
    Message { shows_all: bool },
}

impl Form {
    /// The position of the first such column.
    pub fn first_original(self, columns: usize) -> usize {
        match self {
            Form::Columns => 0,
            Form::Text => columns - 1,
            Form::Message { .. } => columns - 4,
        }
    }
}

/// A line or row of a file, or an offset in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub partition: u32,
    pub number: u64,
}

impl Origin {
    /// How a finding names a record.
    pub fn place(&self, Position { partition, number }: Position) -> String {
        let place = match self.form {
            Form::Message { .. } => format!("{}/{partition}:{number}", self.file),
            _ => format!("{}:{number}", self.file),
        };
        self.repair.map(|repair| format!("{place}, repair {repair}")).unwrap_or(place)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Positions {
    /// Rows of a file, counted from 1, starting at this one.
    From(u64),
    Each(Vec<Position>),
    /// Each with its origin among these. All of them have the form of the batch's own.
    Scattered(Vec<Arc<Origin>>, Vec<(u32, Position)>),
}

/// The records of which a batch has only typed copies, and their event ids. They are read when first asked for.
pub type Originals = Arc<dyn Fn() -> Result<(Arc<Records>, ArrayRef), String> + Send + Sync>;

#[derive(Serialize, Deserialize)]
pub struct Records {
    pub origin: Arc<Origin>,
    #[serde(with = "as_ipc")]
    pub batch: RecordBatch,
    pub positions: Positions,
    /// Rows that hold no usable record, in order.
    pub flaws: Vec<(u32, Flaw)>,
    /// For records that are delivered again: the versions that they had. Otherwise empty.
    pub versions: Vec<i64>,
    #[serde(skip)]
    pub originals: Option<Originals>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Flaw {
    Tombstone,
    Unreadable(String),
}

impl Records {
    /// The name of the column that holds the original text. No SQL name can spell it.
    pub const TEXT_COLUMN: &str = " text";

    pub fn new(origin: Arc<Origin>, batch: RecordBatch, positions: Positions) -> Records {
        Records { origin, batch, positions, flaws: Vec::new(), versions: Vec::new(), originals: None }
    }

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

    pub fn position(&self, row: usize) -> Position {
        match &self.positions {
            Positions::From(first) => Position { partition: 0, number: first + row as u64 },
            Positions::Each(positions) => positions[row],
            Positions::Scattered(_, places) => places[row].1,
        }
    }

    /// A record's origin, and a number that only those of that origin share.
    pub fn origin_of(&self, row: usize) -> (usize, &Arc<Origin>) {
        match &self.positions {
            Positions::Scattered(origins, places) => (places[row].0 as usize, &origins[places[row].0 as usize]),
            _ => (0, &self.origin),
        }
    }

    /// The original columns of some rows, in buffers that hold nothing else.
    pub fn excerpt(&self, rows: &[u32]) -> Result<Records, ArrowError> {
        let (arena, count) = (Arena::default(), self.batch.num_columns());
        let batch = self.batch.project(&(self.origin.form.first_original(count)..count).collect::<Vec<_>>())?;
        let pick = |array: &ArrayRef| {
            let values = columns::read(array, 0..array.len(), &arena);
            let data_type = types::without_views(array.data_type());
            columns::build(arena.collect(rows.iter().map(|&row| values[row as usize])), &data_type)
        };
        let arrays = batch.columns().iter().map(pick).collect::<Result<Vec<_>, _>>()?;
        let fields = batch
            .schema_ref()
            .fields()
            .iter()
            .zip(&arrays)
            .map(|(field, array)| types::field(field.name(), array.data_type().clone()));
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), arrays)?;
        let positions = match &self.positions {
            Positions::Scattered(origins, places) => {
                Positions::Scattered(origins.clone(), rows.iter().map(|&row| places[row as usize]).collect())
            }
            _ => Positions::Each(rows.iter().map(|&row| self.position(row as usize)).collect()),
        };
        let versions = rows.iter().filter_map(|&row| self.versions.get(row as usize).copied()).collect();
        Ok(Records { versions, ..Records::new(self.origin.clone(), batch, positions) })
    }
}

/// Workers in one process share a batch. Between processes it travels in Arrow's own format.
pub(crate) mod as_ipc {
    use arrow::array::RecordBatch;
    use arrow_ipc::{reader::StreamReader, writer::StreamWriter};
    use serde::{Deserializer, Serializer, de, ser};

    pub fn serialize<S: Serializer>(batch: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = StreamWriter::try_new(Vec::new(), batch.schema_ref())
            .and_then(|mut writer| writer.write(batch).and_then(|()| writer.into_inner()));
        serializer.serialize_bytes(&bytes.map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
        let bytes: Vec<u8> = serde_bytes::deserialize(deserializer)?;
        let mut reader = StreamReader::try_new(&bytes[..], None).map_err(de::Error::custom)?;
        reader.next().ok_or_else(|| de::Error::custom("no batch"))?.map_err(de::Error::custom)
    }
}
