//! Asks the brokers about a source's topics while another thread reads them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use foldline_plan::kafka::{Connection, Topics};
use foldline_stores::Patience;
use foldline_stores::kafka::{Client, KafkaError};
use foldline_stores::position::{Offsets, TopicPosition};
use parking_lot::Mutex;

use crate::{SourceError, Watch};

/// None of these questions holds up a run for long.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Acknowledged {
    offsets: Offsets,
    /// Of the group.
    client: Option<Arc<Client>>,
}

pub(super) struct KafkaWatch {
    pub client: Arc<Client>,
    /// How an outage names the brokers.
    pub subject: String,
    /// Tells the reader to look at the topics again.
    pub has_changed: AtomicBool,
    topics: Vec<String>,
    connection: Connection,
    group: String,
    patience: Patience,
    expected: Mutex<Offsets>,
    acknowledged: Arc<Mutex<Acknowledged>>,
    has_warned: AtomicBool,
}

/// Why a topic with this id, and these ends, cannot be the one that `at` was read from.
pub(super) fn replaced(topic: &str, at: &TopicPosition, id: &str, ends: Option<&[i64]>) -> Option<SourceError> {
    let is_short =
        |partition: &usize| ends.is_some_and(|ends| ends.get(*partition).is_none_or(|end| *end < at.next[*partition]));
    let cause = match (0..at.next.len()).find(is_short) {
        _ if at.id != id => "it has been deleted and created again".into(),
        Some(partition) => format!("its partition {partition} ends before offset {}", at.next[partition]),
        None => return None,
    };
    let hint = "run with --rebuild to make the tables anew from what the sources hold now";
    Some(SourceError::Replaced { topic: topic.into(), holder: "was read so far", cause, hint })
}

impl KafkaWatch {
    pub fn new(client: Arc<Client>, topics: &Topics, group: &str, patience: &Patience) -> KafkaWatch {
        KafkaWatch {
            client,
            subject: format!("Kafka at {}", topics.connection.brokers),
            has_changed: AtomicBool::new(false),
            topics: topics.names.clone(),
            group: group.into(),
            patience: patience.clone(),
            expected: Mutex::default(),
            acknowledged: Arc::default(),
            connection: topics.connection.clone(),
            has_warned: AtomicBool::new(false),
        }
    }

    /// Notes the topics and partitions that the reader knows.
    pub fn expect(&self, at: &Offsets) {
        self.expected.lock().clone_from(at);
    }
}

impl Watch for KafkaWatch {
    fn verify(&self, offsets: &Offsets) -> Result<(), SourceError> {
        let described = self.client.describe(&self.topics, TIMEOUT).unwrap_or_default();
        let mut topics = self.topics.iter().zip(described);
        topics.find_map(|(topic, (id, _))| replaced(topic, offsets.get(topic)?, &id, None)).map_or(Ok(()), Err)
    }

    fn ends(&self) -> Option<Offsets> {
        let extent = self.client.extent(&self.topics, TIMEOUT);
        let expected = self.expected.lock();
        let is_expected = |(topic, now): (&String, &TopicPosition)| {
            expected.get(topic).is_some_and(|at| at.id == now.id && at.next.len() == now.next.len())
        };
        if extent
            .as_ref()
            .map_or_else(|error| matches!(error, KafkaError::NoTopic { .. }), |extent| !extent.iter().all(is_expected))
        {
            self.has_changed.store(true, Ordering::Release);
        }
        match &extent {
            Ok(_) => self.patience.note_recovery(&self.subject),
            Err(error) => self.patience.note_trouble(&self.subject, error),
        }
        extent.ok()
    }

    fn acknowledge(&self, offsets: &Offsets) {
        let mut offsets = offsets.clone();
        offsets.retain(|topic, _| self.topics.contains(topic));
        // A commit that has not been answered still holds the lock.
        if self.acknowledged.try_lock_for(TIMEOUT).is_none_or(|last| last.offsets == offsets) {
            return;
        }
        let (last, connection, group) = (self.acknowledged.clone(), self.connection.clone(), self.group.clone());
        let commit = move || {
            let mut last = last.lock();
            let client = last.client.take().map_or_else(|| Client::connect(&connection, Some(&group)), Ok)?;
            last.client.insert(client).show_offsets(&offsets).map(|()| last.offsets = offsets)
        };
        let (done, outcome) = mpsc::channel();
        std::thread::spawn(move || done.send(commit()));
        if let Ok(Err(error)) = outcome.recv_timeout(TIMEOUT)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(group = self.group, cause = %error, "lag monitors do not see this pipeline's progress");
        }
    }
}
