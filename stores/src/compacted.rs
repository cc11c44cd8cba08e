//! A compacted archive: the same records as its originals, in buckets by aggregate. Everything here is a stored format.
//!
//! ```text
//! _compacted/manifests/N.json             creating it is the switch; only the last one counts
//! _compacted/LAYER/BUCKET-N.parquet       sorted by aggregate id and version, with typed copies for every record
//! _compacted/LAYER/BUCKET-N-rest.parquet  each aggregate's records from its first gap, fork or flaw on
//! _compacted/ORIGINALS_REMOVED            for readers that would not look here
//! ```
//!
//! A layer has some originals that follow one another in source order. Later layers have later ones.

use std::sync::Arc;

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
