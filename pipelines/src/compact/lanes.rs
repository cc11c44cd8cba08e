//! Rows on their way to their buckets, scattered over scratch files by the hash of their aggregate.

use std::io;
use std::sync::Arc;

use foldline_model::budget::{Budget, Scratch, Share};
use parking_lot::Mutex;

/// A bucket is some lanes, or a part of one.
pub(super) const LANES: usize = 128;
const BLOCK_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Lane {
    file: Option<Arc<dyn Scratch>>,
    /// Of each block in it: the offset, the length, and the length before compression.
    blocks: Vec<(u64, usize, usize)>,
    held: Vec<Vec<u8>>,
}

pub(super) struct Lanes<'a> {
    budget: &'a Budget,
    lanes: Vec<Mutex<Lane>>,
}

/// One thread's open blocks.
pub(super) struct Blocks<'a> {
    lanes: &'a Lanes<'a>,
    open: Vec<Vec<u8>>,
    compressor: zstd::bulk::Compressor<'static>,
}

impl<'a> Lanes<'a> {
    pub fn new(budget: &'a Budget) -> Lanes<'a> {
        Lanes { budget, lanes: (0..LANES).map(|_| Mutex::default()).collect() }
    }

    pub fn blocks(&'a self) -> io::Result<Blocks<'a>> {
        Ok(Blocks { lanes: self, open: vec![Vec::new(); LANES], compressor: zstd::bulk::Compressor::new(1)? })
    }

    /// Hands over a lane's rows a block at a time, and frees its file.
    pub fn drain(
        &self,
        lane: usize,
        mut take: impl FnMut(&mut dyn Iterator<Item = &[u8]>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (Lane { file, blocks, held }, mut decompressor) =
            (std::mem::take(&mut *self.lanes[lane].lock()), zstd::bulk::Decompressor::new()?);
        let spilled = file.iter().flat_map(|file| blocks.iter().map(move |block| (file, block)));
        let spilled =
            spilled.map(|(file, &(offset, length, size))| decompressor.decompress(&file.read(offset, length)?, size));
        for block in spilled.chain(held.into_iter().map(Ok)) {
            let block = block?;
            let mut rest = &block[..];
            take(&mut std::iter::from_fn(|| {
                let (length, after) = rest.split_first_chunk()?;
                let row;
                (row, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
                Some(row)
            }))?;
        }
        Ok(())
    }
}

impl Blocks<'_> {
    #[inline]
    pub fn push(&mut self, lane: usize, row: &[u8]) {
        self.open[lane].extend_from_slice(&(row.len() as u32).to_le_bytes());
        self.open[lane].extend_from_slice(row);
    }

    /// Moves the blocks that are full to disk.
    pub fn relieve(&mut self) -> io::Result<()> {
        let Lanes { budget, lanes } = self.lanes;
        let full = BLOCK_BYTES.min(budget.share(Share::Fold) / 2 / LANES);
        for (lane, block) in lanes.iter().zip(&mut self.open).filter(|(_, block)| block.len() > full) {
            let (compressed, mut lane) = (self.compressor.compress(block)?, lane.lock());
            let file = lane.file.take().map_or_else(|| budget.file(), Ok)?;
            let offset = lane.file.insert(file).append(&compressed)?;
            lane.blocks.push((offset, compressed.len(), block.len()));
            block.clear();
        }
        Ok(())
    }

    pub fn finish(self) {
        self.lanes.lanes.iter().zip(self.open).for_each(|(lane, block)| lane.lock().held.push(block));
    }
}
