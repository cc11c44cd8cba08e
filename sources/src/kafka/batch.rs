//! Collects the messages of one topic as columns.

use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, BinaryBuilder, ListArray, RecordBatch, StringBuilder, StructArray,
    TimestampMicrosecondBuilder, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Schema};
use foldline_model::records::{Form, Origin, Position, Positions, Records};
use foldline_model::types;
use foldline_stores::archive::{header_fields, message_fields};
use foldline_stores::kafka::Message;

use crate::BATCH_ROWS;

const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Batch {
    origin: Arc<Origin>,
    positions: Vec<Position>,
    timestamps: TimestampMicrosecondBuilder,
    values: BinaryBuilder,
    /// Only if something reads them.
    extras: Option<Extras>,
    bytes: usize,
    /// Timestamps in milliseconds, each with how many messages in a row have it.
    times: Vec<(i64, u32)>,
}

#[derive(Default)]
struct Extras {
    keys: BinaryBuilder,
    header_counts: Vec<usize>,
    header_names: StringBuilder,
    header_values: BinaryBuilder,
}

impl Batch {
    pub fn new(origin: &Arc<Origin>) -> Batch {
        Batch::sized(origin, 0, 0)
    }

    fn sized(origin: &Arc<Origin>, rows: usize, bytes: usize) -> Batch {
        Batch {
            origin: origin.clone(),
            positions: Vec::with_capacity(rows),
            timestamps: TimestampMicrosecondBuilder::with_capacity(rows),
            values: BinaryBuilder::with_capacity(rows, bytes),
            extras: (origin.form == Form::Message { shows_all: true }).then(Extras::default),
            bytes: 0,
            times: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    #[inline]
    pub fn push(&mut self, partition: usize, offset: i64, message: &Message) {
        let (time, value) = (message.timestamp(), message.value());
        self.positions.push(Position { partition: partition as u32, number: offset as u64 });
        self.timestamps.append_option(time.map(|time| time.saturating_mul(1000)));
        self.values.append_option(value);
        self.bytes += value.map_or(0, <[u8]>::len);
        match (self.times.last_mut(), time) {
            (Some((last, count)), Some(time)) if *last == time => *count += 1,
            _ => self.times.extend(time.map(|time| (time, 1))),
        }
        if let Some(extras) = &mut self.extras {
            extras.keys.append_option(message.key());
            self.bytes += message.key().map_or(0, <[u8]>::len);
            let before = extras.header_names.len();
            for (name, value) in message.headers() {
                extras.header_names.append_value(String::from_utf8_lossy(name));
                extras.header_values.append_option(value);
                self.bytes += name.len() + value.map_or(0, <[u8]>::len);
            }
            extras.header_counts.push(extras.header_names.len() - before);
        }
    }

    /// The records so far, and their times. The next batch is expected to be as large.
    pub fn take(&mut self) -> (Records, Vec<(i64, u32)>) {
        let (rows, bytes) = (self.len(), self.values.values_slice().len());
        let next = Batch::sized(&self.origin, rows, bytes + bytes / 8);
        let Batch { origin, positions, mut timestamps, mut values, extras, times, .. } = std::mem::replace(self, next);
        let fields = message_fields();
        let [keys, headers]: [ArrayRef; 2] = match extras {
            None => [1, 2].map(|column| new_null_array(fields[column].data_type(), rows)),
            Some(mut extras) => {
                let parts: Vec<ArrayRef> =
                    vec![Arc::new(extras.header_names.finish()), Arc::new(extras.header_values.finish())];
                let item = types::field("item", DataType::Struct(header_fields()));
                let headers = Arc::new(StructArray::new(header_fields(), parts, None));
                [
                    Arc::new(extras.keys.finish()),
                    Arc::new(ListArray::new(item, OffsetBuffer::from_lengths(extras.header_counts), headers, None)),
                ]
            }
        };
        let columns: Vec<ArrayRef> =
            vec![Arc::new(timestamps.finish().with_timezone("UTC")), keys, headers, Arc::new(values.finish())];
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields.to_vec())), columns)
            .expect("the columns fit their fields");
        (Records::new(origin, batch, Positions::Each(positions)), times)
    }
}
