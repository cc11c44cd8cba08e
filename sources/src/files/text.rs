//! What JSON and CSV share: decompressing, cutting into chunks, and collecting cells as columns.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use bytes::{Buf, Bytes};
use foldline_model::records::{Flaw, Positions, Records};
use foldline_model::types;
use foldline_plan::files::{Files, Format};

use super::listing::Compression;
use super::split::{Block, Framing, Span, Splitter};
use super::{Input, Piece, csv, json};
use crate::{BATCH_ROWS, Chunk, SourceError};

/// One file's bytes, as its requests bring them.
pub(super) struct Pieces<'a> {
    pub bytes: Bytes,
    pub is_last: bool,
    pub later: &'a mut dyn Iterator<Item = Result<Piece, SourceError>>,
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.is_empty() && !self.is_last {
            let Some(Piece::Text(_, bytes, is_last)) = self.later.next().transpose().map_err(io::Error::other)? else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            (self.bytes, self.is_last) = (bytes, is_last);
        }
        (&mut self.bytes).reader().read(buffer)
    }
}

/// How the records of one file become cells.
pub(super) trait Parser: Send + Sync {
    /// The names of the cells that it gives.
    fn names(&self) -> &[String];

    /// Adds each record's cells, or its flaw, to `batch`.
    fn parse(&self, records: &mut dyn Iterator<Item = &[u8]>, batch: &mut Cells);

    /// Whether a file's last record, which has no line break after it, was cut short.
    fn is_cut_short(&self, record: &[u8]) -> bool;
}

/// A batch under construction. Cells are bytes; whether they are text is checked where they are used.
pub(super) struct Cells {
    columns: Vec<BinaryBuilder>,
    flaws: Vec<(u32, Flaw)>,
    rows: u32,
}

impl Cells {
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

fn batch(
    input: &Input,
    parser: &dyn Parser,
    schema: &SchemaRef,
    bytes: &[u8],
    spans: &[Span],
) -> Result<Records, SourceError> {
    let size: usize = spans.iter().map(|span| span.bytes.len()).sum();
    let columns = parser.names().iter().map(|_| BinaryBuilder::with_capacity(spans.len(), size / parser.names().len()));
    let mut cells = Cells { columns: columns.collect(), flaws: Vec::new(), rows: 0 };
    for run in spans.chunk_by(|left, right| left.damage.or(right.damage).is_none()) {
        match run[0].damage {
            Some(damage) => cells.push_flaw(Flaw::Unreadable(damage.to_string())),
            None => parser.parse(&mut run.iter().map(|span| &bytes[span.bytes.clone()]), &mut cells),
        }
    }
    let mut texts = BinaryBuilder::with_capacity(spans.len(), size);
    spans.iter().for_each(|span| texts.append_value(&bytes[span.bytes.clone()]));
    let arrays =
        cells.columns.iter_mut().chain([&mut texts]).map(|column| Arc::new(column.finish()) as ArrayRef).collect();
    let batch = RecordBatch::try_new(schema.clone(), arrays).map_err(|error| input.unreadable(error))?;
    input.records(batch, Positions::Lines(spans.iter().map(|span| span.line).collect()), cells.flaws)
}

/// Reads one text file to its end, unless `take` breaks.
pub(super) fn read(
    input: &Arc<Input>,
    files: &Files,
    pieces: Pieces,
    survey: &mut json::Survey,
    take: &mut dyn FnMut(Chunk) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, SourceError> {
    let failed = |error: io::Error| error.downcast().unwrap_or_else(|error| input.unreadable(error));
    let bytes: Box<dyn Read> = match input.compression {
        Compression::None => Box::new(pieces),
        Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(pieces)),
        Compression::Zstd => Box::new(zstd::Decoder::new(pieces).map_err(failed)?),
    };
    let mut text = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut start = Vec::new();
    text.by_ref().take(json::START_BYTES).read_to_end(&mut start).map_err(failed)?;
    let controls = start.iter().filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()).count();
    if controls > 3 + start.len() / 20 {
        return Err(input.unreadable("it is not text; a compressed file's name must end in .gz or .zst"));
    }
    let delimiter = csv::delimiter(files, &input.origin.file);
    let framing = if input.format == Format::Csv { Framing::Csv { delimiter } } else { json::framing(&start) };
    let mut splitter = Splitter::new(Read::chain(start.as_slice(), text), framing);

    let (mut parser, mut unreported_bytes) = (None::<(Arc<dyn Parser>, SchemaRef)>, input.file.bytes);
    while let Some(Block { bytes, mut spans, ends_abruptly }) = splitter.next_block().map_err(failed)? {
        if spans.is_empty() {
            continue;
        }
        let (parser, schema) = match &mut parser {
            Some(known) => known.clone(),
            unknown => {
                let parser: Arc<dyn Parser> = match input.format {
                    Format::Csv => Arc::new(csv::Csv::new(input, files, delimiter, || &bytes[spans.remove(0).bytes])?),
                    _ => Arc::new(json::Json::new(&input.needs)),
                };
                let names = parser.names().iter().map(String::as_str).chain([Records::TEXT_COLUMN]);
                let schema = Schema::new(names.map(|name| types::field(name, DataType::Binary)).collect::<Vec<_>>());
                unknown.insert((parser, Arc::new(schema))).clone()
            }
        };
        if let Some(last) = spans
            .last()
            .filter(|last| ends_abruptly && last.damage.is_none() && parser.is_cut_short(&bytes[last.bytes.clone()]))
        {
            return Err(input.unreadable(format!("it ends in the middle of the record on line {}", last.line)));
        }
        if input.format == Format::Json {
            survey.observe(input, spans.iter().map(|span| &bytes[span.bytes.clone()]))?;
        }

        let share = unreported_bytes.min(bytes.len() as u64);
        unreported_bytes -= share;
        let input = input.clone();
        let batches = (0..spans.len()).step_by(BATCH_ROWS);
        let batches = batches.map(move |first| {
            batch(&input, &*parser, &schema, &bytes, &spans[first..spans.len().min(first + BATCH_ROWS)])
        });
        if take(Chunk { batches: Box::new(batches), bytes: share }).is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
    if parser.is_none() && input.format == Format::Csv && files.column_names.is_none() {
        return Err(input.unreadable("it has no header"));
    }
    Ok(ControlFlow::Continue(()))
}
