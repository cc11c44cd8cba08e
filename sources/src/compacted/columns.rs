//! Which columns of a layer's files a source reads, and how they become the records that its originals would give.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{Int32Type, Int64Type, Schema};
use arrow::error::ArrowError;
use foldline_model::records::{Flaw, Form, Origin, Position, Positions, Records};
use foldline_model::types::fold_case;
use foldline_plan::copies::EVENT_HASH;
use foldline_stores::compacted::{Layer, PLACE};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;

use super::Reading;
use crate::SourceError;

/// A layer, as one source reads it.
pub(super) struct Opened {
    pub layer: Arc<Layer>,
    pub reading: Arc<Reading>,
    origins: Vec<Arc<Origin>>,
}

/// Some of a file's columns.
#[derive(Clone)]
pub(super) struct Selection {
    /// Sorted, as a batch has them.
    columns: Vec<usize>,
    pub mask: ProjectionMask,
}

impl Selection {
    pub fn of(mut columns: Vec<usize>, metadata: &ArrowReaderMetadata) -> Selection {
        columns.sort_unstable();
        columns.dedup();
        Selection { mask: ProjectionMask::roots(metadata.parquet_schema(), columns.clone()), columns }
    }

    /// The same without one column, if it has that.
    pub fn without(&self, column: usize, metadata: &ArrowReaderMetadata) -> Option<Selection> {
        let others = self.columns.iter().copied().filter(|own| *own != column);
        self.position(column).map(|_| Selection::of(others.collect(), metadata))
    }

    fn position(&self, column: usize) -> Option<usize> {
        self.columns.binary_search(&column).ok()
    }
}

impl Opened {
    pub fn new(layer: Arc<Layer>, reading: &Arc<Reading>) -> Opened {
        let form = if let Form::Message { .. } = layer.shape.form { reading.message_form } else { layer.shape.form };
        let origin = |file: &String| {
            Arc::new(Origin {
                source: reading.source.clone(),
                file: file.clone(),
                form,
                header: layer.shape.header.clone(),
                repair: None,
            })
        };
        Opened { origins: layer.origins().map(origin).collect(), layer, reading: reading.clone() }
    }

    fn unreadable(&self, cause: ArrowError) -> SourceError {
        SourceError::Unreadable {
            file: self.reading.store.location(&self.layer.id).to_string(),
            cause: cause.to_string(),
        }
    }

    fn copy(&self, name: &str) -> Option<usize> {
        self.layer.shape.copies.iter().find(|copy| copy.0 == name).map(|copy| copy.1)
    }

    /// Where the original columns are that the source reads.
    fn originals(&self, schema: &Schema) -> Result<Vec<usize>, SourceError> {
        let (Reading { needs, source, store, .. }, shape) = (&*self.reading, &self.layer.shape);
        if shape.form != Form::Columns || needs.whole_record {
            return Ok(shape.originals.clone());
        }
        let names: Vec<_> = shape.originals.iter().map(|&column| fold_case(schema.field(column).name())).collect();
        let selected = needs.select(&names).map_err(|problem| SourceError::Mismatch {
            name: source.clone(),
            file: store.location(&self.layer.id).to_string(),
            problem: problem.into(),
        })?;
        Ok(selected.into_iter().map(|index| shape.originals[index]).collect())
    }

    /// The columns for [`Opened::records`], and with `has_ids` those for [`Opened::event_ids`].
    pub fn raw(&self, metadata: &ArrowReaderMetadata, has_ids: bool) -> Result<Selection, SourceError> {
        let (mut columns, Layer { shape, files, .. }) = (self.originals(metadata.schema())?, &*self.layer);
        // Only a topic has partitions, and only text can be damaged.
        let is_used = [true, files.is_empty(), true, shape.form == Form::Text];
        columns.extend((0..PLACE.len()).filter(|&index| is_used[index]).map(|index| shape.place + index));
        columns.extend(self.copy("event_id").filter(|_| has_ids));
        Ok(Selection::of(columns, metadata))
    }

    pub fn event_ids(&self, selection: &Selection, batch: &RecordBatch) -> Option<ArrayRef> {
        Some(batch.column(selection.position(self.copy("event_id")?)?).clone())
    }

    /// Keeps the records of the originals that are `wanted`.
    pub fn keep(
        &self,
        selection: &Selection,
        batch: &RecordBatch,
        wanted: &[bool],
    ) -> Result<RecordBatch, SourceError> {
        let files = batch.column(selection.position(self.layer.shape.place).unwrap_or(0)).as_primitive::<Int32Type>();
        let keeps: BooleanArray = files.values().iter().map(|&file| wanted.get(file as usize).copied()).collect();
        arrow::compute::filter_record_batch(batch, &keeps).map_err(|error| self.unreadable(error))
    }

    /// `batch` has at least one row.
    pub fn records(&self, schema: &Schema, selection: &Selection, batch: &RecordBatch) -> Result<Records, SourceError> {
        let place =
            |index: usize| selection.position(self.layer.shape.place + index).map(|column| batch.column(column));
        let (Some(files), Some(numbers)) = (place(0), place(2)) else { unreachable!("a raw selection has them") };
        let partitions = place(1).map(|column| column.as_primitive::<Int32Type>());
        let (mut origins, mut known, mut places) = (Vec::new(), HashMap::new(), Vec::with_capacity(batch.num_rows()));
        let mut last = None;
        for (row, (&file, &number)) in files
            .as_primitive::<Int32Type>()
            .values()
            .iter()
            .zip(numbers.as_primitive::<Int64Type>().values())
            .enumerate()
        {
            let index = last
                .filter(|last: &(i32, u32)| last.0 == file)
                .map_or_else(|| *known.entry(file).or_insert(origins.len() as u32), |last| last.1);
            if index as usize == origins.len() {
                let origin =
                    self.origins.get(file as usize).ok_or(ArrowError::ParseError("a record has no original".into()));
                origins.push(origin.map_err(|error| self.unreadable(error))?.clone());
            }
            last = Some((file, index));
            places.push((
                index,
                Position { partition: partitions.map_or(0, |own| own.value(row) as u32), number: number as u64 },
            ));
        }
        let columns: Vec<_> =
            self.originals(schema)?.into_iter().filter_map(|column| selection.position(column)).collect();
        let mut originals = batch.project(&columns).map_err(|error| self.unreadable(error))?;
        if self.layer.shape.form != Form::Columns {
            // Their parsers take the bytes in one buffer.
            let plain = Records::new(Default::default(), originals, Positions::From(0));
            originals = plain
                .excerpt(&(0..batch.num_rows() as u32).collect::<Vec<_>>())
                .map_err(|error| self.unreadable(error))?
                .batch;
        }
        let damage = place(3).into_iter().flat_map(|column| column.as_string_view().iter().zip(0..));
        let flaws = damage.filter_map(|(damage, row)| Some((row, Flaw::Unreadable(damage?.into())))).collect();
        (self.reading.expand)(Records {
            flaws,
            ..Records::new(origins[0].clone(), originals, Positions::Scattered(origins, places))
        })
    }

    /// The columns for [`Opened::copies`], and the schema that it gives them, if they hold all that the rules read.
    pub fn typed(&self, metadata: &ArrowReaderMetadata) -> Option<(Selection, Arc<Schema>, Vec<usize>)> {
        let copies = self.reading.copies.as_ref().filter(|copies| copies.are_in(&self.layer.copies))?;
        let read: Vec<_> = self.layer.shape.copies.iter().filter(|copy| copies.reads(&copy.0)).collect();
        let selection = Selection::of(read.iter().map(|copy| copy.1).collect(), metadata);
        let fields: Vec<_> =
            read.iter().map(|(name, column)| metadata.schema().field(*column).clone().with_name(name)).collect();
        let schema = Schema::new(fields).with_metadata([(EVENT_HASH.to_string(), String::new())]);
        let positions = read.iter().filter_map(|copy| selection.position(copy.1)).collect();
        Some((selection, schema.into(), positions))
    }

    pub fn copies(
        &self,
        schema: &Arc<Schema>,
        positions: &[usize],
        batch: &RecordBatch,
    ) -> Result<Records, SourceError> {
        let batch = RecordBatch::try_new(
            schema.clone(),
            positions.iter().map(|&column| batch.column(column).clone()).collect(),
        );
        let origin = Origin { source: self.reading.source.clone(), file: self.layer.id.clone(), ..Origin::default() };
        Ok(Records::new(origin.into(), batch.map_err(|error| self.unreadable(error))?, Positions::From(0)))
    }
}
