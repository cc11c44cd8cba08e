//! The topics of a log in Kafka, and who writes each of its partitions.
//!
//! ```text
//! TOPIC                the events
//! TOPIC.audit.CLASS    the audit rows of one class, in one partition
//! TOPIC.writers        for each partition, its writer's URL every few seconds
//! ```

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldline_plan::Plan;
use foldline_plan::kafka::Topics;
use foldline_stores::kafka::{Client, Event, Session, TIMEOUT};
use foldline_stores::log::{FORMAT_VERSION, LogError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const KEPT_FOR_EVER: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")];
const KEPT_BRIEFLY: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "3600000"), ("segment.ms", "3600000")];
/// A writer's last word is among this many offsets, which markers and aborted words take too.
const LAST_OFFSETS: i64 = 8;

/// A message of Foldline's own, with the version of its format.
#[derive(Serialize, Deserialize)]
pub(super) struct Versioned<T> {
    pub foldline_format: i64,
    #[serde(flatten)]
    pub body: T,
}

pub(super) fn encode(body: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { foldline_format: FORMAT_VERSION, body }).expect("it has only text keys")
}

#[derive(Serialize, Deserialize)]
pub(super) struct Heartbeat {
    pub url: String,
}

pub(crate) struct Topic {
    pub(super) plan: Arc<Plan>,
    pub(super) source: String,
    pub(super) topics: Topics,
    pub(super) id: String,
    pub partitions: usize,
    pub(super) client: Arc<Client>,
    /// Sees the ends of open transactions too.
    pub(super) far_sighted: Arc<Client>,
    /// For each partition, its writer's URL and when that was last heard. Empty until someone asks.
    writers: Mutex<Vec<(Option<String>, Instant)>>,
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
        };
        let first = find(&topic.of_writers(), partitions, &KEPT_BRIEFLY)?.1;
        if let Some(wanted) = topics.partitions.into_iter().chain([first]).find(|wanted| *wanted != partitions) {
            let message = format!("the topic `{}` has {partitions} partitions, and the log has {wanted}", topic.name());
            return Err(LogError::Refused {
                message,
                hint: "an aggregate's partition follows from their number, which therefore cannot change",
            });
        }
        for (class, _) in plan.service.audit.iter().filter(|_| creates) {
            find(&topic.of_audit(class), 1, &KEPT_FOR_EVER)?;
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

    /// The URL of a partition's writer, and for how long that has been silent.
    pub(super) fn writer(self: &Arc<Topic>, partition: usize) -> (Option<String>, Duration) {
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
