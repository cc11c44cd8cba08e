//! The sample's records, by the reader that the drafted pipeline will use.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use arrow::array::AsArray;
use foldline::Patience;
use foldline_model::records::{Flaw, Form, Records};
use foldline_model::types::fold_case;
use foldline_model::{Arena, columns};
use foldline_plan::binding::Needs;
use foldline_plan::files::Files;
use foldline_sources::files::FilesSource;
use foldline_sources::{Connector, Piece, SourceError};

use super::value::Value;

const DELIMITERS: [u8; 4] = *b",;\t|";

pub struct Sample {
    pub files: Files,
    needs: Needs,
}

fn header(line: &[u8], delimiter: u8) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(line);
    let names = reader.byte_headers().into_iter().flatten();
    names.map(|name| fold_case(&String::from_utf8_lossy(name))).collect()
}

/// Those that can be read.
fn values(Records { origin, batch, flaws, .. }: &Records, take: &mut dyn FnMut(Value)) {
    let (arena, fields, is_text) = (Arena::default(), batch.schema_ref().fields(), origin.form == Form::Text);
    let (is_csv, width) = (!origin.header.is_empty(), fields.len() - usize::from(is_text));
    let columns: Vec<_> =
        batch.columns()[..width].iter().map(|array| columns::read(array, 0..batch.num_rows(), &arena)).collect();
    for row in (0..batch.num_rows()).filter(|&row| flaws.binary_search_by_key(&(row as u32), |flaw| flaw.0).is_err()) {
        let record = match is_text && !is_csv {
            true => str::from_utf8(batch.column(width).as_binary::<i32>().value(row)).ok().and_then(Value::parse),
            false => Some(Value::object(fields.iter().zip(&columns).map(|(field, column)| {
                match Value::of(column[row], field.data_type()) {
                    Value::Text(text) if is_csv => (field.name(), Value::Cell(text)),
                    value => (field.name(), value),
                }
            }))),
        };
        record.into_iter().for_each(|record| take(record.opened()));
    }
}

impl Sample {
    /// Finds the delimiter and the columns of any CSV files.
    pub fn open(files: Files) -> Result<Sample, SourceError> {
        let mut sample = Sample { files, needs: Needs { whole_record: true, ..Needs::default() } };
        let mut headers = BTreeSet::new();
        sample.batches(true, &mut |records| headers.extend(Some(records.origin.header.clone())))?;
        headers.retain(|line| !line.is_empty());
        if let Some(first) = headers.first() {
            let delimiter = DELIMITERS.into_iter().rev().max_by_key(|&own| header(first, own).len()).unwrap_or(b',');
            let names: BTreeSet<_> = headers.iter().flat_map(|line| header(line, delimiter)).collect();
            sample.needs.columns = names.into_iter().filter(|name| !name.is_empty()).collect();
            sample.files.delimiter = Some(delimiter);
        }
        Ok(sample)
    }

    /// With `is_glance`, just the first of each file.
    fn batches(&self, is_glance: bool, take: &mut dyn FnMut(&Records)) -> Result<(), SourceError> {
        let mut source = FilesSource::new("the sample", &self.files, &self.needs, &Patience::default());
        let mut outcome = Ok(());
        for mark in source.ahead()? {
            source.read(&[mark], &mut |piece| {
                let Piece::Chunk(chunk) = piece else { return ControlFlow::Continue(()) };
                let mut batches = chunk.batches.take(if is_glance { 1 } else { usize::MAX });
                outcome = batches.try_for_each(|records| records.map(|records| take(&records)));
                if is_glance || outcome.is_err() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            std::mem::replace(&mut outcome, Ok(()))?;
        }
        Ok(())
    }

    /// The place of the first record that cannot be read, and why.
    pub fn first_flaw(&self) -> Result<Option<String>, SourceError> {
        let mut first = None;
        self.batches(true, &mut |records| {
            if let Some((row, Flaw::Unreadable(why))) = records.flaws.first() {
                first.get_or_insert(format!("{}: {why}", records.origin.place(records.position(*row as usize))));
            }
        })?;
        Ok(first)
    }

    pub fn each(&self, mut take: impl FnMut(Value)) -> Result<(), SourceError> {
        self.batches(false, &mut |records| values(records, &mut take))
    }
}
