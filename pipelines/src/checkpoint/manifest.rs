//! What a checkpoint holds. Everything here is a stored format.

use std::collections::BTreeMap;
use std::ops::Range;

use foldline_operators::counts::Counts;
use foldline_plan::Plan;
use foldline_plan::fingerprint::{Fingerprint, Usage};
use foldline_stores::manifest::Cursor;
use foldline_stores::position::{BucketPosition, Offsets};
use serde::{Deserialize, Serialize};

use crate::health::Findings;

/// Covers the manifest, the entries in its files, and repairs.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub pipeline: String,
    /// The number of the manifest with which its writer took over, and a token of that writer's.
    pub writer: u64,
    pub token: String,
    /// Tells one build of the tables from another, for the cursors of sinks.
    pub generation: String,
    /// When that was begun, in milliseconds since 1970.
    #[serde(default)]
    pub begun_at: i64,
    /// Zero if nothing has been committed.
    pub epoch: u64,
    /// In milliseconds since 1970.
    pub committed_at: i64,
    pub fingerprint: Fingerprint,
    pub usage: Usage,
    /// The pipeline file, without what can hold a secret, and whether it was planned to be served.
    #[serde(default)]
    pub rules: String,
    #[serde(default)]
    pub serves: bool,
    /// The number of the last switch of generations after which it has taken the steps of the one before.
    #[serde(default)]
    pub switch: u64,
    /// The collections that are kept of applied events.
    pub roots: Vec<String>,
    pub counts: Counts,
    pub read: Reading,
    /// The last epoch that was meant for the sinks.
    pub published: Option<Published>,
    pub shelves: Shelves,
}

/// How far the input has been taken in. The files are among the steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reading {
    /// By the name of the reader.
    pub offsets: BTreeMap<String, Offsets>,
    #[serde(default)]
    pub buckets: BTreeMap<String, BucketPosition>,
    /// How many steps have been taken. The others are left from before a rebuild.
    pub steps_taken: usize,
    /// The number of the last repair.
    pub repairs: u64,
    /// A digest of the listings of the reference tables.
    pub references: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Published {
    pub epoch: u64,
    pub findings: Findings,
    /// Left out if they are many. A sink that lacks them then gets its tables whole.
    pub changes: Option<SavedChanges>,
}

/// How `tables` have changed since the epoch `after`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedChanges {
    pub after: u64,
    pub tables: Vec<String>,
    pub file: PartFile,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PartFile {
    pub path: String,
    pub groups: Range<u16>,
    pub bytes: u64,
    pub checksum: String,
}

/// Files in which no key has entries in two.
pub(crate) type Layer = Vec<PartFile>;

/// For each [`Shelf`], its layers from the oldest.
pub(crate) type Shelves = [Vec<Layer>; 3];

/// Entries are kept apart by who reads them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shelf {
    /// Aggregates, and what views keep.
    State,
    /// Parked events, rejects, and the ages of gaps and breaks.
    Findings,
    /// The order in which things were read.
    Steps,
}

impl Manifest {
    pub fn made_with(self, plan: &Plan, roots: Vec<String>) -> Manifest {
        let (pipeline, fingerprint) = (plan.name.clone(), plan.fingerprint.clone());
        Manifest { pipeline, fingerprint, rules: plan.rules(), serves: plan.options.serves, roots, ..self }
    }

    pub fn cursor(&self, epoch: u64) -> Cursor {
        Cursor { generation: self.generation.clone(), epoch }
    }

    pub fn files(&self) -> impl Iterator<Item = &PartFile> {
        let changes = self.published.iter().flat_map(|published| &published.changes).map(|changes| &changes.file);
        self.shelves.iter().flatten().flatten().chain(changes)
    }
}
