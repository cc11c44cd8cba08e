//! How far a source has been read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A file that has been read to its end.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceFile {
    pub path: String,
    pub bytes: u64,
    pub etag: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicPosition {
    /// The broker's id for the topic, which a topic of the same name does not share.
    pub id: String,
    /// For each partition, the offset at which reading began and the one at which it goes on.
    pub first: Vec<i64>,
    pub next: Vec<i64>,
    /// How many messages were read between the two. Empty for a place that has not been read up to.
    pub messages: Vec<u64>,
    /// For a log in a table: the time of the last event read, by which one that has gone back and grown again shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_time: Option<i64>,
}

impl TopicPosition {
    pub fn at_start(id: String, first: Vec<i64>) -> TopicPosition {
        TopicPosition { id, next: first.clone(), messages: vec![0; first.len()], first, last_time: None }
    }

    pub fn rewind(&mut self) {
        *self = TopicPosition::at_start(self.id.clone(), self.first.clone());
    }
}

/// By the topic's name.
pub type Offsets = BTreeMap<String, TopicPosition>;

/// How many offsets lie between `from` and `to`. Transaction markers and aborted records take offsets too.
pub fn distance(from: &Offsets, to: &Offsets) -> u64 {
    let of_topic = |(name, to): (&String, &TopicPosition)| {
        let from = from.get(name).map_or(&to.first, |from| &from.next);
        let each = to.next.iter().enumerate().map(|(partition, end)| end - from.get(partition).unwrap_or(&0));
        each.map(|behind| behind.max(0) as u64).sum::<u64>()
    };
    to.iter().map(of_topic).sum()
}

/// A place in a source at which a commit can fall.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    File(SourceFile),
    Offsets(Offsets),
}

/// A layer of a compacted archive has been read up to this bucket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BucketPosition {
    pub layer: String,
    pub next: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Position {
    /// In the order in which they were read.
    pub files: Vec<SourceFile>,
    pub offsets: Offsets,
    /// How far it has come with what follows those.
    pub bucket: Option<BucketPosition>,
}

impl Position {
    pub fn advance(&mut self, mark: Mark) {
        self.bucket.take_if(|_| mark != Mark::Offsets(self.offsets.clone()));
        match mark {
            Mark::File(file) => self.files.push(file),
            Mark::Offsets(offsets) => self.offsets = offsets,
        }
    }
}
