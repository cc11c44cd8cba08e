//! CSV records as cells.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use foldline_model::records::Flaw;
use foldline_plan::files::Files;

use super::{Input, header};
use crate::SourceError;
use crate::cells::{Cells, Parser};

pub(super) struct Csv {
    delimiter: u8,
    width: usize,
    /// The positions and names of the columns that are read.
    selected: Vec<usize>,
    names: Vec<String>,
}

/// The cells of one record at a time.
pub(super) struct Line {
    reader: Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Line {
    fn new(delimiter: u8) -> Line {
        Line { reader: ReaderBuilder::new().delimiter(delimiter).build(), bytes: Vec::new(), ends: Vec::new() }
    }

    pub fn cells(record: &[u8], delimiter: u8) -> Vec<String> {
        let mut line = Line::new(delimiter);
        (0..line.read(record)).map(|index| String::from_utf8_lossy(line.cell(index)).into_owned()).collect()
    }

    /// Returns the number of cells.
    fn read(&mut self, record: &[u8]) -> usize {
        if self.bytes.len() <= record.len() {
            self.bytes.resize(record.len() + 1, 0);
            self.ends.resize(record.len() + 2, 0);
        }
        let (_, _, written, ended) = self.reader.read_record(record, &mut self.bytes, &mut self.ends);
        let (outcome, _, _, last) = self.reader.read_record(b"\n", &mut self.bytes[written..], &mut self.ends[ended..]);
        if outcome != ReadRecordResult::Record {
            self.reader.reset();
            return 0;
        }
        ended + last
    }

    fn cell(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }
}

impl Csv {
    pub fn new(input: &Input, files: &Files, header: &[u8]) -> Result<Csv, SourceError> {
        let delimiter = header::delimiter(input, files, header);
        let all = files.column_names.clone().unwrap_or_else(|| header::names(input, header, delimiter));
        let selected = input.select(&all)?;
        Ok(Csv {
            delimiter,
            width: all.len(),
            names: selected.iter().map(|&index| all[index].clone()).collect(),
            selected,
        })
    }
}

impl Parser for Csv {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn parse(&self, records: &mut dyn Iterator<Item = &[u8]>, batch: &mut Cells) {
        let mut line = Line::new(self.delimiter);
        for record in records {
            match line.read(record) {
                width if width == self.width => batch
                    .push(self.selected.iter().map(|&index| Some(line.cell(index)).filter(|cell| !cell.is_empty()))),
                0 => batch.push_flaw(Flaw::Unreadable("it is not one row".into())),
                width => batch.push_flaw(Flaw::Unreadable(format!(
                    "the row has {width} cells, and there are {} columns",
                    self.width
                ))),
            }
        }
    }

    fn is_cut_short(&self, record: &[u8]) -> bool {
        Line::new(self.delimiter).read(record) < self.width
    }
}
