//! The sink's record of the files that it has written, which are the only ones that it deletes.
//!
//! A commit first creates a numbered claim that lists its files, so those of a killed run are known
//! too. Before it switches readers it records its pointers, and afterwards it creates a receipt.
//! Its files may go when a later commit's receipt is older than the grace time. All times are the
//! store's own.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use foldline_stores::manifest::Stamp;
use foldline_stores::{Store, StoreError};
use serde::{Deserialize, Serialize};

const FOLDER: &str = "_foldline";

#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    #[serde(flatten)]
    pub stamp: Stamp,
    /// Tells this writer's claim from that of another who wanted the same number.
    pub token: String,
    pub data_files: Vec<String>,
    pub symlinks: Vec<String>,
}

pub(super) fn claim_path(commit: u64) -> String {
    format!("{FOLDER}/{commit:010}.claim.json")
}

/// The files that lead readers to a commit, each as its path and text.
#[derive(Serialize, Deserialize)]
pub(super) struct Pointers {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub files: Vec<(String, String)>,
}

pub(super) fn pointers_path(commit: u64) -> String {
    format!("{FOLDER}/{commit:010}.pointers.json")
}

pub(super) fn receipt_path(commit: u64) -> String {
    format!("{FOLDER}/{commit:010}.receipt.json")
}

#[derive(Clone, Copy, Default)]
struct Times {
    claimed: Option<SystemTime>,
    has_pointers: bool,
    published: Option<SystemTime>,
}

pub(super) struct Ledger(BTreeMap<u64, Times>);

impl Ledger {
    pub async fn read(store: &Store) -> Result<Ledger, StoreError> {
        let mut commits = BTreeMap::<u64, Times>::new();
        for file in store.list(FOLDER).await? {
            match file.path[FOLDER.len() + 1..].split('.').next().and_then(|number| number.parse().ok()) {
                Some(commit) if file.path == claim_path(commit) => {
                    commits.entry(commit).or_default().claimed = Some(file.modified)
                }
                Some(commit) if file.path == receipt_path(commit) => {
                    commits.entry(commit).or_default().published = Some(file.modified)
                }
                Some(commit) if file.path == pointers_path(commit) => {
                    commits.entry(commit).or_default().has_pointers = true
                }
                _ => {}
            }
        }
        Ok(Ledger(commits))
    }

    pub fn next_number(&self) -> u64 {
        self.0.last_key_value().map_or(1, |(commit, _)| commit + 1)
    }

    /// The last commit after `commit` that is whole, and to which readers are being switched or have been.
    pub fn successor(&self, commit: u64) -> Option<u64> {
        self.0.range(commit + 1..).rfind(|(_, times)| times.has_pointers).map(|(commit, _)| *commit)
    }

    /// The commits that no reader has been led to for `grace` before `current` was published.
    pub fn expired(&self, current: u64, grace: Duration) -> Vec<u64> {
        let Some(now) = self.0.get(&current).and_then(|times| times.published) else { return Vec::new() };
        let is_expired = |commit: u64, times: &Times| {
            let mut later = self.0.range(commit + 1..).filter_map(|(_, times)| times.published);
            later.any(|replaced| {
                Some(replaced) >= times.claimed.max(times.published)
                    && now.duration_since(replaced).is_ok_and(|age| age >= grace)
            })
        };
        self.0
            .range(..current)
            .filter(|(commit, times)| is_expired(**commit, times))
            .map(|(commit, _)| *commit)
            .collect()
    }
}
