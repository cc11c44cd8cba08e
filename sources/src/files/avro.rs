//! The blocks of an Avro container file, as chunks. The library's own reader takes a file that is cut short for whole.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow_avro::reader::ReaderBuilder;
use foldline_model::records::{Positions, Records};

use super::Input;
use super::text::Pieces;
use crate::avro::Datums;
use crate::{BATCH_ROWS, Chunk, SourceError};

const CHUNK_BYTES: usize = 1 << 20;
/// Of a block, before and after it is decompressed. Writers make them of about 64 KiB.
const BLOCK_BYTES: u64 = 256 << 20;

struct Container {
    input: Arc<Input>,
    schema: String,
    codec: String,
    projection: Option<Vec<usize>>,
}

struct Block {
    records: usize,
    bytes: Vec<u8>,
}

fn cut_short(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        io::Error::other("it ends in the middle of a block")
    } else {
        error
    }
}

fn size(reader: &mut impl Read) -> io::Result<u64> {
    let mut zigzag = 0;
    for shift in [0, 7, 14, 21, 28] {
        let mut byte = [0];
        reader.read_exact(&mut byte).map_err(cut_short)?;
        zigzag |= u64::from(byte[0] & 127) << shift;
        if byte[0] < 128 && zigzag % 2 == 0 && zigzag / 2 <= BLOCK_BYTES {
            return Ok(zigzag / 2);
        } else if byte[0] < 128 {
            break;
        }
    }
    Err(io::Error::other(format!("a block is damaged, or over the limit of {} MiB", BLOCK_BYTES >> 20)))
}

fn block(reader: &mut impl Read, sync: [u8; 16]) -> io::Result<Block> {
    let (records, length, mut bytes, mut marker) = (size(reader)? as usize, size(reader)?, Vec::new(), [0; 16]);
    reader.take(length).read_to_end(&mut bytes)?;
    reader.read_exact(&mut marker).map_err(cut_short)?;
    if marker == sync { Ok(Block { records, bytes }) } else { Err(io::Error::other("a block lacks its marker")) }
}

impl Container {
    fn decompress<'a>(&self, bytes: &'a [u8]) -> io::Result<Cow<'a, [u8]>> {
        let mut plain = Vec::new();
        match (&*self.codec, bytes.split_last_chunk()) {
            ("null", _) => return Ok(bytes.into()),
            ("deflate", _) => _ = flate2::read::DeflateDecoder::new(bytes).take(BLOCK_BYTES).read_to_end(&mut plain)?,
            ("zstandard", _) => _ = zstd::Decoder::new(bytes)?.take(BLOCK_BYTES).read_to_end(&mut plain)?,
            ("snappy", Some((bytes, sum))) if snap::raw::decompress_len(bytes)? as u64 <= BLOCK_BYTES => {
                plain = snap::raw::Decoder::new().decompress_vec(bytes)?;
                let mut check = flate2::Crc::new();
                check.update(&plain);
                if check.sum().to_be_bytes() != *sum {
                    return Err(io::Error::other("a block fails its checksum"));
                }
            }
            ("snappy", _) => return Err(io::Error::other("a block is damaged")),
            (other, _) => {
                return Err(io::Error::other(format!("its codec {other:?} is none of deflate, snappy and zstandard")));
            }
        }
        Ok(plain.into())
    }

    fn decode(&self, blocks: &[Block], mut row: u64) -> Result<Vec<Records>, SourceError> {
        let failed = |cause: String| self.input.unreadable(cause);
        let mut datums = Datums::new(&self.schema, BATCH_ROWS, self.projection.clone()).map_err(failed)?;
        let (mut batches, mut room) = (Vec::new(), BATCH_ROWS);
        for block in blocks {
            let bytes = self.decompress(&block.bytes).map_err(|error| failed(error.to_string()))?;
            // Each record has a byte, or else a few could claim to be millions.
            let (mut rest, mut left) = (&bytes[..], block.records.min(bytes.len()));
            while left > 0 {
                let count = left.min(room);
                (rest, left, room) = (datums.take(rest, count).map_err(failed)?, left - count, room - count);
                if room == 0 {
                    batches.push(datums.flush().map_err(failed)?);
                    room = BATCH_ROWS;
                }
            }
            if !rest.is_empty() || block.records > bytes.len() {
                return Err(failed("a block does not have the records that it states".into()));
            }
        }
        batches.push(datums.flush().map_err(failed)?);
        let place = |batch: arrow::array::RecordBatch| {
            let first = row;
            row += batch.num_rows() as u64;
            self.input.records(batch, Positions::From(first))
        };
        batches.into_iter().filter(|batch| batch.num_rows() > 0).map(place).collect()
    }
}

/// Reads one file to its end, unless `take` breaks.
pub(super) fn read(
    input: &Arc<Input>,
    pieces: Pieces,
    take: &mut dyn FnMut(Chunk) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, SourceError> {
    let (mut reader, failed) = (BufReader::new(pieces), |error| input.failed(error));
    let header =
        ReaderBuilder::new().build(&mut reader).map_err(|error| input.unreadable(error))?.avro_header().clone();
    let text = |name| header.get(name).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let (schema, codec) = (text("avro.schema").unwrap_or_default(), text("avro.codec").unwrap_or("null".into()));
    let fields = Datums::new(&schema, 1, None).map_err(|cause| input.unreadable(cause))?.schema();
    let selected = input.select(&fields.fields().iter().map(|field| field.name().clone()).collect::<Vec<_>>())?;
    // The library cannot leave out a column that defines a type for another.
    let can_project =
        |selected: &Vec<_>| !selected.is_empty() && Datums::new(&schema, 1, Some(selected.clone())).is_ok();
    let projection = Some(selected).filter(|selected| !input.needs.whole_record && can_project(selected));
    let (container, mut row) = (Arc::new(Container { input: input.clone(), schema, codec, projection }), 1);
    loop {
        let (mut blocks, mut bytes, first) = (Vec::new(), 0, row);
        while bytes < CHUNK_BYTES && !reader.fill_buf().map_err(failed)?.is_empty() {
            let block = blocks.push_mut(block(&mut reader, header.sync()).map_err(failed)?);
            (bytes, row) = (bytes + block.bytes.len() + 18, row + block.records as u64);
        }
        if blocks.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let container = container.clone();
        let batches = std::iter::once_with(move || container.decode(&blocks, first));
        let batches =
            batches.flat_map(|all| all.map_or_else(|error| vec![Err(error)], |all| all.into_iter().map(Ok).collect()));
        if take(Chunk::new(batches, bytes as u64)).is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
}
