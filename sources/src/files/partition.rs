//! Columns that exist only in the names of folders, as in `region=eu/part-0.parquet`.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use arrow::error::ArrowError;
use foldline_model::types::{self, fold_case};
use foldline_plan::binding::Needs;

/// The wanted ones of one file. A column of the file itself comes first.
pub(super) struct Partitions(Vec<(String, Option<Vec<u8>>)>);

impl Partitions {
    pub fn of(path: &str, needs: &Needs) -> Partitions {
        let pairs = path.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
        let value = |value: &str| {
            (!matches!(value, "" | "__HIVE_DEFAULT_PARTITION__" | "NULL"))
                .then(|| percent_encoding::percent_decode_str(value).collect())
        };
        let pairs = pairs.map(|(name, text)| (fold_case(name), value(text)));
        Partitions(pairs.filter(|(name, _)| needs.whole_record || needs.columns.contains(name)).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(name, _)| name)
    }

    /// Adds the columns that the batch lacks. With `fill_nulls`, for JSON, so are the members that a record lacks.
    /// `file_of` gives each row's position in `files`.
    pub fn add_to(
        files: &[Partitions],
        file_of: impl Fn(usize) -> usize,
        mut batch: RecordBatch,
        fill_nulls: bool,
    ) -> Result<RecordBatch, ArrowError> {
        let mut known = HashSet::new();
        for name in files.iter().flat_map(Partitions::names).filter(|name| known.insert(*name)) {
            let values: Vec<_> =
                files.iter().map(|file| file.0.iter().find(|own| own.0 == *name)?.1.as_deref()).collect();
            let (schema, mut columns, rows) = batch.into_parts();
            let (mut fields, values) = (schema.fields().to_vec(), (0..rows).map(|row| values[file_of(row)]));
            match fields.iter().position(|field| fold_case(field.name()) == *name) {
                Some(own) if fill_nulls && *fields[own].data_type() == types::TEXT => {
                    let cells = columns[own].as_string::<i32>().iter().zip(values);
                    columns[own] =
                        Arc::new(cells.map(|(cell, value)| cell.map(str::as_bytes).or(value)).collect::<BinaryArray>());
                    fields[own] = types::field(name, DataType::Binary);
                }
                Some(_) => {}
                None => {
                    fields.insert(0, types::field(name, DataType::Binary));
                    columns.insert(0, Arc::new(values.collect::<BinaryArray>()) as ArrayRef);
                }
            }
            batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
        }
        Ok(batch)
    }
}
