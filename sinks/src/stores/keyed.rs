//! What the stores share that keep a row as a JSON document under its key.

use std::collections::HashSet;

use foldline_plan::table::Table;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::{Catalog, Driver, Fault, Pieces, Place};
use crate::documents::Encoder;

/// Starts a key that stands for another.
const HASHED: &str = "foldline:";
const LONGEST_KEY: usize = 512;

/// A key with its document, or with `None` if it has gone.
pub(super) type Change = (String, Option<String>);

pub(super) trait Documents: Catalog {
    /// How many changes one request takes, and about how many bytes.
    const REQUEST: (usize, usize);

    fn put(&mut self, at: Place, changes: &[Change]) -> Result<(), Fault>;

    /// Hands over each key and document, some perhaps twice.
    fn scan(&mut self, at: Place, each: &mut dyn FnMut(&str, &str)) -> Result<(), Fault>;
}

fn stored_key(key: &str) -> String {
    match key.is_empty() || key.len() > LONGEST_KEY || key.starts_with(HASHED) {
        true => Sha256::digest(key).iter().fold(HASHED.into(), |text, byte| format!("{text}{byte:02x}")),
        false => key.into(),
    }
}

fn encode(table: &Table, pieces: Pieces, mut each: impl FnMut(Change) -> Result<(), Fault>) -> Result<(), Fault> {
    let encoder = Encoder::new(table.clone());
    for piece in pieces {
        encoder.encode(&*piece?, |key, document| each((stored_key(key), document.map(String::from))))?;
    }
    Ok(())
}

struct Requests<'a, D> {
    store: &'a mut D,
    at: Place<'a>,
    changes: Vec<Change>,
    bytes: usize,
}

impl<'a, D: Documents> Requests<'a, D> {
    fn new(store: &'a mut D, at: Place<'a>) -> Self {
        Requests { store, at, changes: Vec::new(), bytes: 0 }
    }

    fn add(&mut self, change: Change) -> Result<(), Fault> {
        self.bytes += change.0.len() + change.1.as_ref().map_or(0, String::len);
        self.changes.push(change);
        if self.changes.len() >= D::REQUEST.0 || self.bytes >= D::REQUEST.1 { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.bytes = 0;
        if self.changes.is_empty() { Ok(()) } else { self.store.put(self.at, &std::mem::take(&mut self.changes)) }
    }
}

impl<D: Documents> Driver for D {
    fn write(&mut self, at: Place, changes: Pieces) -> Result<(), Fault> {
        let mut requests = Requests::new(self, at);
        encode(at.table, changes, |change| requests.add(change))?;
        requests.flush()
    }

    fn replace(&mut self, at: Place, rows: Pieces) -> Result<(), Fault> {
        let hash = |key: &str, document: &str| xxh3_128_with_seed(document.as_bytes(), xxh3_64(key.as_bytes()));
        let mut held = Vec::new();
        self.scan(at, &mut |key, document| held.push(hash(key, document)))?;
        held.sort_unstable();
        held.dedup();
        let (mut requests, mut is_wanted, mut written) = (Requests::new(self, at), vec![false; held.len()], Vec::new());
        encode(at.table, rows, |(key, document)| {
            match held.binary_search(&hash(&key, document.as_deref().unwrap_or_default())) {
                Ok(place) => {
                    is_wanted[place] = true;
                    Ok(())
                }
                Err(_) => {
                    written.extend((!held.is_empty()).then(|| xxh3_128(key.as_bytes())));
                    requests.add((key, document))
                }
            }
        })?;
        requests.flush()?;
        // Keeping every key would take five times the memory. What has been neither wanted nor replaced is found again.
        let mut gone = Vec::new();
        if is_wanted.contains(&false) {
            let is_left = |key: &str, document: &str| {
                held.binary_search(&hash(key, document)).is_ok_and(|place| !is_wanted[place])
            };
            requests
                .store
                .scan(at, &mut |key, document| gone.extend(is_left(key, document).then(|| key.to_string())))?;
        }
        // A store may give a document back in another form than it was sent in.
        written.sort_unstable();
        gone.retain(|key| written.binary_search(&xxh3_128(key.as_bytes())).is_err());
        gone.sort_unstable();
        gone.dedup();
        gone.into_iter().try_for_each(|key| requests.add((key, None)))?;
        requests.flush()
    }

    fn read(&mut self, at: Place, each: &mut dyn FnMut(&str)) -> Result<(), Fault> {
        let mut seen = HashSet::new();
        self.scan(at, &mut |key, document| _ = seen.insert(xxh3_128(key.as_bytes())).then(|| each(document)))
    }
}
