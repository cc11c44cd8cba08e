//! Numbered records in a folder. Creating the next one is a commit, which only one writer can win.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Store, StoreError};

/// Makes a writer's files and records differ from those of any other.
pub fn token() -> String {
    format!("{:016x}", rand::random::<u64>())
}

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

/// What every version of a record has.
#[derive(Serialize, Deserialize)]
struct Wrapper<'a> {
    foldline_format: u32,
    #[serde(default)]
    checksum: String,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{location} is in format {version}, which is newer than this program\n  hint: upgrade Foldline")]
    NewerFormat { location: String, version: u32 },
    #[error("{location} is damaged: {cause}\n  hint: {hint}")]
    Damaged { location: String, cause: String, hint: &'static str },
}

#[derive(Clone)]
pub struct Series {
    pub store: Store,
    pub folder: &'static str,
    pub format: u32,
    /// What to do about a damaged file.
    pub hint: &'static str,
}

impl Series {
    pub fn path(&self, number: u64) -> String {
        format!("{}/{number:012}.json", self.folder)
    }

    pub fn number_of(&self, path: &str) -> Option<u64> {
        let number = path.rsplit('/').next()?.strip_suffix(".json")?.parse().ok()?;
        (self.path(number) == path).then_some(number)
    }

    pub fn damaged(&self, path: &str, cause: impl ToString) -> RecordError {
        RecordError::Damaged {
            location: self.store.location(path).to_string(),
            cause: cause.to_string(),
            hint: self.hint,
        }
    }

    /// The numbers above `after`, in order.
    pub async fn numbers(&self, after: u64) -> Result<Vec<u64>, StoreError> {
        let files = self.store.list_after(self.folder, &self.path(after)).await?;
        Ok(files.iter().filter_map(|file| self.number_of(&file.path)).collect())
    }

    pub async fn read<T: DeserializeOwned>(&self, number: u64) -> Result<Option<T>, RecordError> {
        let path = self.path(number);
        let Some(bytes) = self.store.get(&path).await? else { return Ok(None) };
        let wrapper: Wrapper = serde_json::from_slice(&bytes).map_err(|error| self.damaged(&path, error))?;
        if wrapper.foldline_format > self.format {
            let location = self.store.location(&path).to_string();
            return Err(RecordError::NewerFormat { location, version: wrapper.foldline_format });
        }
        let body = wrapper.body.map(RawValue::get).filter(|body| checksum(body.as_bytes()) == wrapper.checksum);
        let body = body.ok_or_else(|| self.damaged(&path, "its checksum is wrong"))?;
        serde_json::from_str(body).map(Some).map_err(|error| self.damaged(&path, error))
    }

    /// The last record, with its number.
    pub async fn latest<T: DeserializeOwned>(&self) -> Result<Option<(u64, T)>, RecordError> {
        // One that has gone by the time it is read has a successor.
        while let Some(&number) = self.numbers(0).await?.last() {
            if let Some(record) = self.read(number).await? {
                return Ok(Some((number, record)));
            }
        }
        Ok(None)
    }

    /// Says whether the number was free. The record must hold a [`token`], so that it can be told from a rival.
    pub async fn create(&self, number: u64, record: &impl Serialize) -> Result<bool, StoreError> {
        let body = serde_json::value::to_raw_value(record).expect("records have only text keys");
        let wrapper =
            Wrapper { foldline_format: self.format, checksum: checksum(body.get().as_bytes()), body: Some(&body) };
        self.store.create(&self.path(number), serde_json::to_vec(&wrapper).expect("as above").into()).await
    }

    /// Says whether the record is now the last. Where old records are deleted, a writer that has
    /// stalled can find its number free again, but the last record is never deleted.
    pub async fn append(&self, number: u64, record: &impl Serialize) -> Result<bool, StoreError> {
        Ok(self.create(number, record).await? && self.numbers(number).await?.is_empty())
    }

    /// A file that a record lists with its checksum.
    pub async fn verified(&self, path: &str, expected: &str) -> Result<bytes::Bytes, RecordError> {
        let bytes = self.store.get(path).await?.ok_or_else(|| self.damaged(path, "it is missing"))?;
        if checksum(&bytes) == expected { Ok(bytes) } else { Err(self.damaged(path, "its checksum is wrong")) }
    }
}
