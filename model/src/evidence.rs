//! One record apart from its batch: enough to show it in a reject, to store it, and to deliver it again.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, FieldRef, Schema};
use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::json::Members;
use crate::records::{Form, Origin, Position, Positions, Records, as_ipc};
use crate::row::Unpack;
use crate::{Arena, Datum, columns, render, types};

/// What the pieces of evidence from one batch share.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    origin: Arc<Origin>,
    /// The original columns, without a row.
    #[serde(with = "as_ipc")]
    columns: RecordBatch,
    #[serde(skip)]
    stored: OnceLock<(u64, Vec<u8>)>,
}

/// By their hashes.
pub type Layouts = HashMap<u64, Arc<Layout>>;

impl Layout {
    fn new(origin: Arc<Origin>, fields: &[FieldRef]) -> Arc<Layout> {
        let columns = RecordBatch::new_empty(Arc::new(Schema::new(fields)));
        Arc::new(Layout { origin, columns, stored: OnceLock::new() })
    }

    fn fields(&self) -> &[FieldRef] {
        self.columns.schema_ref().fields()
    }

    /// The hash by which stored evidence names it, and its own stored form.
    pub fn stored(&self) -> &(u64, Vec<u8>) {
        self.stored.get_or_init(|| {
            let bytes = serde_json::to_vec(self).expect("a layout has only text keys");
            (xxh3_64(&bytes), bytes)
        })
    }

    pub fn load(stored: &[u8]) -> Option<(u64, Arc<Layout>)> {
        Some((xxh3_64(stored), Arc::new(serde_json::from_slice(stored).ok()?)))
    }
}

/// Takes evidence from one batch.
pub struct Witness<'a> {
    records: &'a Records,
    arena: &'a Arena,
    /// One for each origin.
    layouts: RefCell<Vec<Option<Arc<Layout>>>>,
    /// How many records have been asked for, and whole columns once that is many.
    asked: Cell<usize>,
    columns: OnceCell<Vec<&'a [Datum<'a>]>>,
}

impl<'a> Witness<'a> {
    pub fn new(records: &'a Records, arena: &'a Arena) -> Self {
        Witness { records, arena, layouts: RefCell::default(), asked: Cell::new(0), columns: OnceCell::new() }
    }

    /// Copies what is needed of one record after the batch has gone. `attached` shares its allocation.
    pub fn evidence(&self, row: usize, attached: &[u8]) -> Evidence {
        let (batch, (index, origin)) = (&self.records.batch, self.records.origin_of(row));
        let first = origin.form.first_original(batch.num_columns());
        let (kept, read) =
            (&batch.columns()[first..], |array: &'a ArrayRef, rows| columns::read(array, rows, self.arena));
        let values: SmallVec<&Datum, 16> = if self.asked.replace(self.asked.get() + 1) < batch.num_rows() / 32 + 4 {
            kept.iter().map(|array| &read(array, row..row + 1)[0]).collect()
        } else {
            let columns = self.columns.get_or_init(|| kept.iter().map(|array| read(array, 0..array.len())).collect());
            columns.iter().map(|column| &column[row]).collect()
        };
        let size: usize = values.iter().map(|value| value.as_bytes().map_or(9, |bytes| 5 + bytes.len())).sum();
        let mut packed = Vec::with_capacity(attached.len() + size);
        packed.extend_from_slice(attached);
        values.iter().for_each(|value| value.pack(&mut packed));
        let layouts = &mut *self.layouts.borrow_mut();
        layouts.resize(layouts.len().max(index + 1), None);
        let layout =
            layouts[index].get_or_insert_with(|| Layout::new(origin.clone(), &batch.schema_ref().fields()[first..]));
        let Position { partition, number } = self.records.position(row);
        Evidence { layout: layout.clone(), number, partition, attached: attached.len() as u32, packed }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Evidence {
    layout: Arc<Layout>,
    number: u64,
    partition: u32,
    /// How many of the first bytes are not the record.
    attached: u32,
    packed: Vec<u8>,
}

impl Evidence {
    fn record(&self) -> &[u8] {
        &self.packed[self.attached as usize..]
    }

    fn place(&self) -> Position {
        Position { partition: self.partition, number: self.number }
    }

    /// One of the original columns.
    pub fn column(&self, index: usize) -> Datum<'_> {
        Unpack::new(self.record()).nth(index).unwrap_or(Datum::Null)
    }

    pub fn attached(&self) -> &[u8] {
        &self.packed[..self.attached as usize]
    }

    pub fn attaching(self, attached: &[u8]) -> Evidence {
        Evidence { packed: [attached, self.record()].concat(), attached: attached.len() as u32, ..self }
    }

    pub fn bytes(&self) -> usize {
        self.packed.capacity()
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn source(&self) -> &str {
        &self.layout.origin.source
    }

    pub fn position(&self) -> String {
        self.layout.origin.place(self.place())
    }

    /// The number of the repair that wrote the record, or zero.
    pub fn repair(&self) -> u64 {
        self.layout.origin.repair.unwrap_or(0)
    }

    /// A hash that stays when the rules change. Which columns of a file are kept does not, so its row is known by its place.
    pub fn identity(&self) -> u64 {
        let seed = xxh3_64_with_seed(self.source().as_bytes(), self.repair());
        match self.layout.origin.form {
            Form::Columns => xxh3_64_with_seed(self.position().as_bytes(), seed),
            // A folder like `region=eu` is part of its files' records.
            Form::Text => {
                let folders = self.layout.origin.file.rsplit('/').skip(1).filter(|folder| folder.contains('='));
                folders.map(Datum::text).chain([self.column(0)]).fold(seed, |hash, part| part.hash(hash))
            }
            Form::Message { .. } => Unpack::new(self.record()).skip(1).fold(seed, |hash, part| part.hash(hash)),
        }
    }

    /// The first column that [`Evidence::raw`] shows, and whether it shows that one as it is rather than all as JSON.
    fn shown(&self) -> (usize, bool) {
        match self.layout.origin.form {
            Form::Columns => (0, false),
            Form::Message { shows_all: true } => (1, false),
            Form::Text | Form::Message { .. } => (self.layout.fields().len() - 1, true),
        }
    }

    /// The record's own text, or else a JSON object of its columns.
    pub fn raw(&self) -> String {
        let ((first, is_text), mut values) = (self.shown(), Unpack::new(self.record()));
        values.by_ref().take(first).for_each(drop);
        let raw = match is_text {
            true => values.next().and_then(|text| render::text(text, &DataType::Binary)),
            false => {
                render::text(Datum::Nested(values.rest()), &DataType::Struct(self.layout.fields()[first..].into()))
            }
        };
        raw.unwrap_or_default()
    }

    /// The record that `raw` spells, in the form of [`Evidence::raw`], in the place of this one.
    pub fn corrected(&self, raw: &[u8], repair: u64) -> Result<Evidence, String> {
        let ((first, is_text), arena) = (self.shown(), Arena::default());
        let mut values: Vec<_> = Unpack::new(self.record()).collect();
        if is_text {
            values[first] = Datum::Text(raw);
        } else {
            let fields: Vec<_> = self.layout.fields()[first..].iter().map(as_written).collect();
            let members = Members::of(&fields).ok_or("the record has a column that JSON cannot spell")?;
            members.read(raw, &mut values[first..], &arena).map_err(|malformed| malformed.to_string())?;
        }
        let mut packed = Vec::new();
        for (value, field) in values.iter().zip(self.layout.fields()) {
            value.as_error().map_or(Ok(()), |message| Err(format!("{}: {message}", field.name().trim())))?;
            value.pack(&mut packed);
        }
        let origin = Origin { repair: Some(repair), ..Origin::clone(&self.layout.origin) };
        let fields = self.layout.fields().iter().map(|field| match field.data_type() {
            DataType::FixedSizeBinary(_) => as_written(field),
            _ => Arc::new(field.as_ref().clone().with_nullable(true)),
        });
        let layout = Layout::new(origin.into(), &fields.collect::<Vec<_>>());
        let corrected = Evidence { layout, attached: 0, packed, ..*self };
        Evidence::records(&[&corrected]).map_err(|error| error.to_string())?;
        Ok(corrected)
    }

    /// Records with just the original columns, from one or more pieces of evidence that share a layout.
    pub fn records(pieces: &[&Evidence]) -> Result<Records, ArrowError> {
        let (layout, arena) = (&pieces[0].layout, Arena::default());
        let values = columns::transpose(pieces.iter().map(|piece| piece.record()), layout.fields().len(), &arena);
        let arrays =
            values.iter().zip(layout.fields()).map(|(values, field)| columns::build(values, field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(pieces.len()));
        let batch =
            RecordBatch::try_new_with_options(layout.columns.schema(), arrays.collect::<Result<_, _>>()?, &options)?;
        Ok(Records::new(
            layout.origin.clone(),
            batch,
            Positions::Each(pieces.iter().map(|piece| piece.place()).collect()),
        ))
    }

    /// The form that checkpoints store, beside its layout's. What is attached is left out.
    pub fn stored(&self) -> Vec<u8> {
        let layout = self.layout.stored().0.to_le_bytes();
        [&layout[..], &self.number.to_le_bytes(), &self.partition.to_le_bytes(), self.record()].concat()
    }

    pub fn load(stored: &[u8], layouts: &Layouts) -> Option<Evidence> {
        let (layout, rest) = stored.split_first_chunk()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (partition, record) = rest.split_first_chunk()?;
        Some(Evidence {
            layout: layouts.get(&u64::from_le_bytes(*layout))?.clone(),
            number: u64::from_le_bytes(*number),
            partition: u32::from_le_bytes(*partition),
            attached: 0,
            packed: record.into(),
        })
    }
}

/// The field with text in the place of bytes, which is how JSON has them.
fn as_written(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(as_written).collect()),
        DataType::List(item) => DataType::List(as_written(item)),
        DataType::FixedSizeBinary(_) => types::TEXT,
        other if types::is_binary(other) || types::is_text(other) => types::TEXT,
        other => other.clone(),
    };
    types::field(field.name(), data_type)
}
