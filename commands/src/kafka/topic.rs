//! The topics of a log in Kafka, and who writes each of its partitions.
//!
//! ```text
//! TOPIC                the events
//! TOPIC.audit.CLASS    the audit rows of one class, in one partition
//! TOPIC.writers        for each partition, its writer's URL every few seconds
//! TOPIC.restore        how far a restore into it has come, if there has been one
//! ```

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldline_plan::Plan;
use foldline_plan::kafka::Topics;
use foldline_plan::service::PURGES;
use foldline_stores::kafka::{Client, Courier, Event, KafkaError, Session, TIMEOUT};
use foldline_stores::log::LogError;
use foldline_stores::position::TopicPosition;
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use serde::{Deserialize, Serialize};

const KEPT_FOR_EVER: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")];
const KEPT_BRIEFLY: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "3600000"), ("segment.ms", "3600000")];
/// A writer's last word is among this many offsets, which markers and aborted words take too.
const LAST_OFFSETS: i64 = 8;

#[derive(Serialize, Deserialize)]
pub(super) struct Heartbeat {
    pub url: String,
}

pub(crate) struct Topic {
    pub(super) plan: Arc<Plan>,
    pub(super) source: String,
    pub(super) topics: Topics,
    pub id: String,
    pub partitions: usize,
    pub(super) client: Arc<Client>,
    /// Sees the ends of open transactions too.
    pub(super) far_sighted: Arc<Client>,
    /// For each partition, its writer's URL and when that was last heard. Empty until someone asks.
    writers: Mutex<Vec<(Option<String>, Instant)>>,
    /// For each partition, when a writer in this process last committed, and so had the index up to date.
    pub(super) indexed: Mutex<Vec<Option<Instant>>>,
}

impl Topic {
    pub fn open(plan: &Arc<Plan>, source: &str, topics: &Topics, creates: bool) -> Result<Arc<Topic>, LogError> {
        let client = Client::connect(&topics.connection, None)?;
        let find = |topic: &str, partitions, settings: &[_]| match creates {
            true => client.ensure(topic, Some(partitions), settings),
            false => client.describe(&[topic.into()], TIMEOUT).map(|mut described| described.remove(0)),
        };
        let (id, partitions) = find(&topics.names[0], topics.partitions.unwrap_or(1), &KEPT_FOR_EVER)?;
        let topic = Topic {
            plan: plan.clone(),
            source: source.into(),
            topics: topics.clone(),
            id,
            partitions,
            client: client.clone(),
            far_sighted: Client::connect(&topics.connection.uncommitted(), None)?,
            writers: Mutex::default(),
            indexed: Mutex::new(vec![None; partitions]),
        };
        creates.then(|| find(&topic.of_restore(), 1, &KEPT_FOR_EVER)).transpose()?;
        let first = find(&topic.of_writers(), partitions, &KEPT_BRIEFLY)?.1;
        if let Some(wanted) = topics.partitions.into_iter().chain([first]).find(|wanted| *wanted != partitions) {
            let message = format!("the topic `{}` has {partitions} partitions, and the log has {wanted}", topic.name());
            return Err(LogError::Refused {
                message,
                hint: "an aggregate's partition follows from their number, which therefore cannot change",
            });
        }
        for (class, _) in plan.service.audit.iter().filter(|_| creates) {
            topic.ensure_audit(class)?;
        }
        Ok(Arc::new(topic))
    }

    pub(super) fn name(&self) -> &str {
        &self.topics.names[0]
    }

    pub(super) fn of_writers(&self) -> String {
        format!("{}.writers", self.name())
    }

    pub(super) fn of_audit(&self, class: &str) -> String {
        format!("{}.audit.{class}", self.name())
    }

    pub(super) fn of_restore(&self) -> String {
        format!("{}.restore", self.name())
    }

    pub(super) fn ensure_audit(&self, class: &str) -> Result<(), KafkaError> {
        self.client.ensure(&self.of_audit(class), Some(1), &KEPT_FOR_EVER).map(drop)
    }

    /// The audit topics that there are, also of classes that no command has now. That of the purges is the last.
    pub(super) fn audit_topics(&self) -> Result<Vec<String>, KafkaError> {
        let listed = self.client.consumer.fetch_metadata(None, TIMEOUT);
        let listed = listed.map_err(|error| self.client.context().failed("list the topics", &error))?;
        let (prefix, purges) = (self.of_audit(""), self.of_audit(PURGES));
        let is_own = |name: &&str| name.strip_prefix(&prefix).is_some_and(|class| !class.contains(['.', '-']));
        let mut names: Vec<String> =
            listed.topics().iter().map(|topic| topic.name()).filter(is_own).map(Into::into).collect();
        names.sort_by_key(|name| (*name == purges, name.clone()));
        Ok(names)
    }

    /// What one of its topics retains, if that exists. With `waits`, it ends past the transactions that are open now.
    pub(super) fn extent(&self, name: &str, waits: bool) -> Result<Option<TopicPosition>, KafkaError> {
        match (if waits { &self.far_sighted } else { &self.client }).extent(&[name.into()], TIMEOUT) {
            Err(KafkaError::NoTopic { .. }) => Ok(None),
            extent => Ok(extent?.remove(name)),
        }
    }

    /// The transactional producer of a partition. It fences the one before.
    pub(super) fn courier(&self, partition: usize) -> Result<Courier, KafkaError> {
        let id = format!("foldline.log.{}.{partition}", self.name());
        let settings =
            [("transactional.id", &*id), ("transaction.timeout.ms", "10000"), ("message.timeout.ms", "10000")];
        Courier::connect(&self.topics.connection, &settings)
    }

    /// The URL of a partition's writer, and for how long that has been silent.
    pub fn writer(self: &Arc<Topic>, partition: usize) -> (Option<String>, Duration) {
        let mut writers = self.writers.lock();
        if writers.is_empty() {
            *writers = vec![(None, Instant::now()); self.partitions];
            let topic = Arc::downgrade(self);
            std::thread::spawn(move || {
                while let Some(client) = topic.upgrade().map(|topic| topic.client.clone()) {
                    Topic::listen(&topic, &client);
                    std::thread::sleep(Duration::from_millis(200));
                }
            });
        }
        (writers[partition].0.clone(), writers[partition].1.elapsed())
    }

    /// Until something fails, or nobody has the topic any more.
    fn listen(topic: &Weak<Topic>, client: &Client) -> Option<()> {
        let name = [topic.upgrade()?.of_writers()];
        let (extent, mut session) =
            (client.extent(&name, TIMEOUT).ok()?.remove(&name[0])?, Session::new(client, &name).ok()?);
        for (partition, (first, next)) in extent.first.iter().zip(&extent.next).enumerate() {
            session.start(0, partition, (next - LAST_OFFSETS).max(*first)).ok()?;
        }
        let mut is_sound = true;
        while is_sound {
            let topic = topic.upgrade()?;
            session.serve(Duration::from_millis(200), |_, partition, event| match event {
                Event::Message(_, message) => {
                    let beat = serde_json::from_slice::<Heartbeat>(message.value().unwrap_or_default());
                    topic
                        .writers
                        .lock()
                        .get_mut(partition)
                        .into_iter()
                        .zip(beat)
                        .for_each(|(own, beat)| *own = (Some(beat.url), Instant::now()));
                }
                Event::End(_) => {}
                Event::Failed(_) => is_sound = false,
            });
        }
        None
    }
}
