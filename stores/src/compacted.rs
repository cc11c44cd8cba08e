//! A compacted archive: the same records as its originals, in buckets by aggregate. Everything here is a stored format.
//!
//! ```text
//! _compacted/manifests/N.json             creating it is the switch; only the last one counts
//! _compacted/LAYER/BUCKET-N.parquet       sorted by aggregate id and version, with typed copies for every record
//! _compacted/LAYER/BUCKET-N-rest.parquet  each aggregate's records from its first gap, fork or flaw on
//! _compacted/LAYER/FILE.parquet.sums      a checksum of each block of that file
//! _compacted/ORIGINALS_REMOVED            for readers that would not look here
//! ```
//!
//! A layer has some originals that follow one another in source order. Later layers have later ones.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldline_model::records::Form;
use foldline_plan::copies::Copies;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::position::{Offsets, SourceFile};
use crate::series::Series;
use crate::{Patience, Store, StoreError};

pub const FORMAT_VERSION: u32 = 1;
pub const FOLDER: &str = "_compacted";
pub const REMOVED: &str = "ORIGINALS_REMOVED";
/// The first columns of every file.
pub const KEY: usize = 0;
pub const VERSION: usize = 1;
pub const EVENT_HASH: usize = 2;
/// The columns that say where a record was: its original's position in the layer, its partition and its number;
/// and then why it could not be read, where its bytes do not show that.
pub const PLACE: [&str; 4] = ["foldline_file", "foldline_partition", "foldline_number", "foldline_damage"];

/// `archive` is the folder of the originals.
pub fn manifests(archive: &foldline_plan::files::Location, patience: &Patience) -> Result<Series, StoreError> {
    let hint = "restore it from a backup or, if the originals are there, delete the folder _compacted";
    Ok(Series {
        store: Store::open(&archive.join(FOLDER), patience)?,
        folder: "manifests",
        format: FORMAT_VERSION,
        hint,
    })
}

/// `buckets` is a power of two. Workers are chosen by the other end of the hash, so all of them share each bucket.
pub fn bucket_of(aggregate_id: &[u8], buckets: usize) -> usize {
    xxh3_64(aggregate_id) as usize & (buckets - 1)
}

/// The low 32 bits of the XXH3-64 of each block of a file, by which any part of it is checked as it is read.
#[derive(Clone, PartialEq)]
pub struct Sums(pub Bytes);

impl Sums {
    const BLOCK_BYTES: u64 = 4096;
    pub const WRONG: &str = "it is damaged, or the file of its checksums is";

    pub fn path(file: &str) -> String {
        format!("{file}.sums")
    }

    pub fn of(bytes: &[u8]) -> Sums {
        Sums(bytes.chunks(Sums::BLOCK_BYTES as usize).flat_map(|block| (xxh3_64(block) as u32).to_le_bytes()).collect())
    }

    /// If they are missing, every check fails.
    pub async fn load(store: &Store, file: &str) -> Result<Sums, StoreError> {
        Ok(Sums(store.get(&Sums::path(file)).await?.unwrap_or_default()))
    }

    /// What to read for a range of a file of that size.
    pub fn blocks(range: &Range<u64>, size: u64) -> Range<u64> {
        range.start / Sums::BLOCK_BYTES * Sums::BLOCK_BYTES..range.end.next_multiple_of(Sums::BLOCK_BYTES).min(size)
    }

    /// The range out of its blocks, if those are sound.
    pub fn cut(&self, range: &Range<u64>, blocks: Bytes) -> Option<Bytes> {
        let (first, skipped) = ((range.start / Sums::BLOCK_BYTES) as usize, (range.start % Sums::BLOCK_BYTES) as usize);
        let own = blocks.get(skipped..)?.get(..(range.end - range.start) as usize)?;
        self.0.get(4 * first..)?.starts_with(&Sums::of(&blocks).0).then(|| blocks.slice_ref(own))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub token: String,
    pub layers: Vec<Arc<Layer>>,
    /// Layers that have been replaced, each with that time in milliseconds since 1970. Readers may still be at them.
    pub replaced: Vec<(String, i64)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Layer {
    pub id: String,
    pub copies: Copies,
    /// Its originals: files, or the messages of topics between two places.
    pub files: Vec<SourceFile>,
    pub offsets: [Offsets; 2],
    pub are_originals_removed: bool,
    pub records: u64,
    /// The sum of a hash of each record with its place.
    pub hash: u64,
    pub shape: Shape,
    /// For each bucket, its files in the order in which they are read.
    pub buckets: Vec<Vec<BucketFile>>,
}

/// What the columns of a layer's files are.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shape {
    pub form: Form,
    /// The first line of CSV files.
    pub header: Vec<u8>,
    /// The column of each of a record's original columns, and of the first of [`PLACE`].
    pub originals: Vec<usize>,
    pub place: usize,
    /// Each typed copy's name, and its column. That may be one of the originals.
    pub copies: Vec<(String, usize)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BucketFile {
    pub path: String,
    /// Whether every record has its typed copies.
    pub is_typed: bool,
    pub rows: u64,
    pub bytes: u64,
    pub checksum: String,
}

impl Layer {
    /// The paths of its files or the names of its topics.
    pub fn origins(&self) -> impl Iterator<Item = &String> {
        self.files.iter().map(|file| &file.path).chain(self.offsets[1].keys())
    }

    pub fn bucket_files(&self) -> impl Iterator<Item = &BucketFile> {
        self.buckets.iter().flatten()
    }
}
