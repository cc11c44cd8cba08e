//! Records that are text, as columns of cells.

pub(crate) mod json;
pub(crate) mod survey;

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, StringArray};
use arrow::datatypes::{DataType, FieldRef};
use foldline_model::records::Flaw;
use foldline_model::types;

/// How the records become cells.
pub(crate) trait Parser: Send + Sync {
    /// The names of the cells that it gives.
    fn names(&self) -> &[String];

    /// Whether it has made sure that they are UTF-8.
    fn gives_text(&self) -> bool {
        false
    }

    /// Adds each record's cells, or its flaw, to `batch`.
    fn parse(&self, records: &mut dyn Iterator<Item = &[u8]>, batch: &mut Cells);

    /// Whether a file's last record, which has no line break after it, was cut short.
    fn is_cut_short(&self, record: &[u8]) -> bool;
}

/// A batch under construction. Unless the parser knows, whether a cell is text is checked where it is used.
pub(crate) struct Cells {
    columns: Vec<BinaryBuilder>,
    flaws: Vec<(u32, Flaw)>,
    rows: u32,
    is_text: bool,
}

pub(crate) fn fields(parser: &dyn Parser) -> impl Iterator<Item = FieldRef> {
    parser
        .names()
        .iter()
        .map(|name| types::field(name, if parser.gives_text() { types::TEXT } else { DataType::Binary }))
}

impl Cells {
    /// For `rows` records that have `bytes` in all.
    pub fn new(parser: &dyn Parser, rows: usize, bytes: usize) -> Cells {
        let columns = parser.names().iter().map(|_| BinaryBuilder::with_capacity(rows, bytes / parser.names().len()));
        Cells { columns: columns.collect(), flaws: Vec::new(), rows: 0, is_text: parser.gives_text() }
    }

    pub fn finish(mut self) -> (Vec<ArrayRef>, Vec<(u32, Flaw)>) {
        let finish = |column: &mut BinaryBuilder| match self.is_text {
            true => {
                Arc::new(StringArray::try_from_binary(column.finish()).expect("the parser gives only text")) as ArrayRef
            }
            false => Arc::new(column.finish()),
        };
        (self.columns.iter_mut().map(finish).collect(), self.flaws)
    }

    #[inline]
    pub fn push<'a>(&mut self, cells: impl Iterator<Item = Option<&'a [u8]>>) {
        self.columns.iter_mut().zip(cells).for_each(|(column, cell)| column.append_option(cell));
        self.rows += 1;
    }

    pub fn push_flaw(&mut self, flaw: Flaw) {
        self.flaws.push((self.rows, flaw));
        self.push(std::iter::repeat(None));
    }
}
