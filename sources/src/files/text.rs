//! What JSON and CSV files share: decompressing, and cutting into chunks.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BinaryArray, BinaryBuilder, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use bytes::{Buf, Bytes};
use foldline_model::notation::{Notation, could_be_thousands};
use foldline_model::records::{Flaw, Origin, Position, Positions, Records};
use foldline_model::types;
use foldline_plan::files::{Files, Format};
use foldline_plan::mistake::Problem;

use super::listing::Compression;
use super::split::{Block, Framing, Span, Splitter};
use super::{Fetched, Input, csv, framing, header};
use crate::cells::json::Json;
use crate::cells::survey::Survey;
use crate::cells::{self, Cells, Parser};
use crate::{BATCH_ROWS, Chunk, SourceError};

/// One file's bytes, as its requests bring them.
pub(super) struct Pieces<'a> {
    pub bytes: Bytes,
    pub is_last: bool,
    pub later: &'a mut dyn Iterator<Item = Result<Fetched, SourceError>>,
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.is_empty() && !self.is_last {
            let Some(Fetched::Text(_, bytes, is_last)) = self.later.next().transpose().map_err(io::Error::other)?
            else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            (self.bytes, self.is_last) = (bytes, is_last);
        }
        (&mut self.bytes).reader().read(buffer)
    }
}

/// How the records of one text file become a batch.
pub(super) struct Reader {
    input: Arc<Input>,
    origin: Arc<Origin>,
    parser: Box<dyn Parser>,
    schema: SchemaRef,
}

impl Reader {
    /// `take_header` is called only if the file has one.
    pub fn new<'a>(
        input: &Arc<Input>,
        files: &Files,
        take_header: impl FnOnce() -> &'a [u8],
    ) -> Result<Reader, SourceError> {
        let mut origin = Origin::clone(&input.origin);
        let parser: Box<dyn Parser> = match input.format {
            Format::Csv => {
                origin.header = files.column_names.is_none().then(take_header).unwrap_or_default().into();
                Box::new(csv::Csv::new(input, files, &origin.header)?)
            }
            _ if files.notation.decimal_mark.is_some() => {
                return Err(input
                    .mismatch(Problem::new("`decimal` applies only to CSV", "give JSON files a source of their own")));
            }
            _ => Box::new(Json::new(&input.needs.columns)),
        };
        let fields: Vec<_> =
            cells::fields(&*parser).chain([types::field(Records::TEXT_COLUMN, DataType::Binary)]).collect();
        Ok(Reader { input: input.clone(), origin: origin.into(), parser, schema: Arc::new(Schema::new(fields)) })
    }

    /// `damage` says why a record cannot be parsed, if that is known.
    pub fn records(
        &self,
        texts: BinaryArray,
        positions: Positions,
        damage: impl Fn(usize) -> Option<String>,
    ) -> Result<Records, SourceError> {
        let (mut cells, mut row) = (Cells::new(&*self.parser, texts.len(), texts.value_data().len()), 0);
        while row < texts.len() {
            let sound = row..(row..texts.len()).find(|&row| damage(row).is_some()).unwrap_or(texts.len());
            self.parser.parse(&mut sound.clone().map(|row| texts.value(row)), &mut cells);
            (sound.end < texts.len())
                .then(|| damage(sound.end))
                .flatten()
                .into_iter()
                .for_each(|why| cells.push_flaw(Flaw::Unreadable(why)));
            row = sound.end + 1;
        }
        let (mut arrays, flaws) = cells.finish();
        arrays.push(Arc::new(texts));
        let batch = RecordBatch::try_new(self.schema.clone(), arrays).map_err(|error| self.input.unreadable(error))?;
        Ok(Records { origin: self.origin.clone(), flaws, ..self.input.records(batch, positions)? })
    }

    fn batch(&self, bytes: &[u8], spans: &[Span]) -> Result<Records, SourceError> {
        let mut texts = BinaryBuilder::with_capacity(spans.len(), spans.iter().map(|span| span.bytes.len()).sum());
        spans.iter().for_each(|span| texts.append_value(&bytes[span.bytes.clone()]));
        let lines = spans.iter().map(|span| Position { partition: 0, number: span.line }).collect();
        self.records(texts.finish(), Positions::Each(lines), |row| spans[row].damage.map(|damage| damage.to_string()))
    }
}

fn has_decimal_comma(cell: &str) -> bool {
    let is_number = |plain: String| foldline_model::exact::parse_any(plain.as_bytes()).is_some();
    let is_last = cell.rfind(',') > cell.rfind('.') && cell.matches(',').count() == 1;
    is_last
        && Notation { decimal_mark: Some(','), ..Notation::default() }
            .number(cell)
            .ok()
            .flatten()
            .is_some_and(is_number)
}

/// The first cell of a CSV file that `is_sought`, with its line.
fn find_cell(records: &Records, is_sought: impl Fn(&str) -> bool) -> Option<String> {
    let cells = records.batch.columns()[..records.batch.num_columns() - 1]
        .iter()
        .filter_map(|column| column.as_binary_opt::<i32>());
    cells.flat_map(|column| column.iter().enumerate()).find_map(|(row, cell)| {
        let cell = std::str::from_utf8(cell?).ok().filter(|cell| is_sought(cell))?;
        Some(format!("{cell:?} on line {}", records.position(row).number))
    })
}

/// Reads one text file to its end, unless `take` breaks.
pub(super) fn read(
    input: &Arc<Input>,
    files: &Files,
    pieces: Pieces,
    survey: &mut Survey,
    take: &mut dyn FnMut(Chunk) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, SourceError> {
    let failed = |error| input.failed(error);
    // Firehose gives its files no extension.
    let bytes: Box<dyn Read> = match (input.compression, &pieces.bytes[..]) {
        (Compression::Gzip, _) | (_, [0x1f, 0x8b, ..]) => Box::new(flate2::read::MultiGzDecoder::new(pieces)),
        (Compression::Zstd, _) => Box::new(zstd::Decoder::new(pieces).map_err(failed)?),
        (Compression::None, _) => Box::new(pieces),
    };
    let mut decoding = encoding_rs_io::DecodeReaderBytesBuilder::new();
    let mut text = decoding
        .encoding(files.encoding)
        .bom_override(true)
        .utf8_passthru(files.encoding.is_none())
        .strip_bom(true)
        .build(bytes);
    let mut start = Vec::new();
    text.by_ref().take(framing::START_BYTES).read_to_end(&mut start).map_err(failed)?;
    let controls = start.iter().filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()).count();
    if controls > 3 + start.len() / 20 {
        return Err(input.unreadable("it is not text; set `encoding` for UTF-16 without a mark, and only gzip and, in a file named .zst, zstd are decompressed"));
    }
    let framing = match input.format {
        Format::Csv => Framing::Csv { delimiter: header::find(input, files, &mut start) },
        _ => framing::of_json(&start),
    };
    let mut splitter = Splitter::new(Read::chain(start.as_slice(), text), framing);

    let mut has_commas = None;
    let (mut reader, mut unreported_bytes) = (None::<Arc<Reader>>, input.file.bytes);
    while let Some(Block { bytes, mut spans, ends_abruptly }) = splitter.next_block().map_err(failed)? {
        if spans.is_empty() {
            continue;
        }
        let reader = match &mut reader {
            Some(known) => known.clone(),
            unknown => unknown.insert(Reader::new(input, files, || &bytes[spans.remove(0).bytes])?.into()).clone(),
        };
        if let Some(last) = spans.last().filter(|last| {
            ends_abruptly && last.damage.is_none() && reader.parser.is_cut_short(&bytes[last.bytes.clone()])
        }) {
            return Err(input.unreadable(format!("it ends in the middle of the record on line {}", last.line)));
        }
        if input.format == Format::Json {
            let (place, given): (_, Vec<_>) = (input.location(), input.partitions.names().cloned().collect());
            survey.observe(&place, &given, spans.iter().map(|span| &bytes[span.bytes.clone()]))?;
        }

        if input.format == Format::Csv && files.notation.decimal_mark.is_none() && has_commas.is_none() {
            let first = reader.batch(&bytes, &spans[..spans.len().min(1000)])?;
            // Spreadsheets save semicolons where the comma is the decimal mark.
            let has_semicolons = files.delimiter.is_none() && framing == Framing::Csv { delimiter: b';' };
            has_commas = Some(find_cell(&first, has_decimal_comma).or(has_semicolons.then(|| "semicolons".into())));
        }
        let comma = has_commas.clone().flatten();

        let share = unreported_bytes.min(bytes.len() as u64);
        unreported_bytes -= share;
        let batches = (0..spans.len()).step_by(BATCH_ROWS);
        let batches = batches.map(move |first| {
            let records = reader.batch(&bytes, &spans[first..spans.len().min(first + BATCH_ROWS)])?;
            let Some((comma, point)) = comma
                .as_ref()
                .and_then(|comma| Some((comma, find_cell(&records, |cell| could_be_thousands(cell, '.'))?)))
            else {
                return Ok(records);
            };
            let message = format!("it has {comma}, so {point} could have a point between thousands");
            Err(reader.input.mismatch(Problem::new(message, "set decimal = \",\" or \".\"")))
        });
        if take(Chunk::new(batches, share)).is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
    if reader.is_none() && input.format == Format::Csv && files.column_names.is_none() {
        return Err(input.unreadable("it has no header"));
    }
    Ok(ControlFlow::Continue(()))
}
