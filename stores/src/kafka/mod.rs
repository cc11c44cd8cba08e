//! Kafka clients: their settings, their credentials, and errors that quote no secret.

mod courier;
mod iam;
mod native;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldline_model::render::excerpt;
use foldline_plan::kafka::Connection;
use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError as NativeError, RDKafkaErrorCode};
use rdkafka::message::{DeliveryResult, Message as _};
use rdkafka::producer::{Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

pub use self::courier::{Courier, Letter};
pub use self::native::{Event, Message, Session};
use crate::position::{Offsets, TopicPosition};

/// How long one request to the brokers may take.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const SECRET_WORDS: [&str; 6] = ["password", "secret", "passphrase", "key.pem", "jaas", "oauthbearer.config"];

#[derive(Debug, thiserror::Error)]
pub enum KafkaError {
    #[error("the Kafka property `{name}` is wrong: {cause}\n  hint: see librdkafka's list of properties")]
    Property { name: String, cause: String },
    #[error("cannot {action} at {brokers}: {cause}")]
    Request { action: String, brokers: String, cause: String, may_pass: bool },
    #[error("there is no topic `{topic}` at {brokers}\n  hint: create it, or correct its name")]
    NoTopic { topic: String, brokers: String },
    #[error("the brokers refuse a message: {0}")]
    Unsendable(NativeError),
}

impl KafkaError {
    /// Whether waiting can help.
    pub fn may_pass(&self) -> bool {
        matches!(self, KafkaError::Request { may_pass: true, .. })
    }
}

/// What librdkafka calls back.
pub struct Context {
    brokers: String,
    secrets: Vec<String>,
    iam: Option<iam::Signer>,
    /// The last error of a connection, and whether it was about who we or the broker are.
    last_error: Mutex<Option<(String, bool)>>,
    has_connected: AtomicBool,
    /// Why a message was not delivered, and which.
    undelivered: Mutex<Option<(NativeError, String)>>,
}

impl Context {
    /// The settings are `defaults`, overridden by the connection's own.
    pub fn new(connection: &Connection, defaults: &[(&str, &str)]) -> Result<(ClientConfig, Context), KafkaError> {
        let is_secret = |(name, value): &&(String, String)| {
            !value.is_empty() && SECRET_WORDS.iter().any(|word| name.contains(word))
        };
        let mut context = Context {
            brokers: connection.brokers.clone(),
            secrets: connection.properties.iter().filter(is_secret).map(|property| property.1.clone()).collect(),
            iam: None,
            last_error: Mutex::default(),
            has_connected: AtomicBool::new(false),
            undelivered: Mutex::default(),
        };
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &connection.brokers).set("client.id", "foldline").set("log.queue", "false");
        config
            .set("reconnect.backoff.max.ms", "1000")
            .set("socket.nagle.disable", "true")
            .set("socket.keepalive.enable", "true");
        config.set("allow.auto.create.topics", "false").set("enable.metrics.push", "false");
        config.extend(defaults.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        for (name, value) in &connection.properties {
            if let Err(error) = ClientConfig::new().set(name, value).create_native_config() {
                // A secret may have been put under a misspelt name.
                let NativeError::ClientConfig(_, cause, ..) = error else { continue };
                let cause = context.scrub(&cause.replace(&format!("\"{value}\""), "given"));
                return Err(KafkaError::Property { name: name.clone(), cause });
            }
            if matches!(name.as_str(), "sasl.mechanism" | "sasl.mechanisms") && value == "AWS_MSK_IAM" {
                context.iam = Some(
                    iam::Signer::new(&connection.brokers)
                        .map_err(|cause| KafkaError::Property { name: name.clone(), cause })?,
                );
                config.set(name, "OAUTHBEARER").set("security.protocol", "SASL_SSL");
            } else {
                config.set(name, value);
            }
        }
        config.set_log_level(RDKafkaLogLevel::Warning);
        Ok((config, context))
    }

    fn scrub(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, secret| text.replace(secret, "…"))
    }

    pub fn note_success(&self) {
        self.has_connected.store(true, Ordering::Relaxed);
        self.last_error.lock().take();
    }

    fn is_failing(&self) -> bool {
        self.last_error.lock().is_some()
    }

    /// Credentials that have never worked are a mistake, not an outage.
    fn is_refused(&self) -> bool {
        let last = self.last_error.lock();
        !self.has_connected.load(Ordering::Relaxed) && last.as_ref().is_some_and(|last| last.1)
    }

    pub fn failed(&self, action: impl Into<String>, error: &NativeError) -> KafkaError {
        use RDKafkaErrorCode::*;
        let code = match error {
            NativeError::Transaction(error) => Some(error.code()),
            other => other.rdkafka_error_code(),
        };
        let is_final = matches!(error, NativeError::ClientCreation(_) | NativeError::ClientConfig(..))
            || code.is_some_and(|code| {
                matches!(
                    code,
                    TopicAuthorizationFailed
                        | GroupAuthorizationFailed
                        | ClusterAuthorizationFailed
                        | TransactionalIdAuthorizationFailed
                        | MessageSizeTooLarge
                        | InvalidTopic
                        | InvalidRecord
                        | InvalidTransactionTimeout
                        | PolicyViolation
                        | BadCompression
                        | BadMessage
                        | NotImplemented
                        | UnsupportedFeature
                )
            });
        let (may_pass, last) = (!is_final && !self.is_refused(), self.last_error.lock().clone());
        let cause = match error {
            NativeError::ClientConfig(_, _, name, _) => format!("the property `{name}` is wrong"),
            _ if code == Some(MessageSizeTooLarge) => {
                format!("{error}\n  hint: raise the topic's max.message.bytes, or leave the table out of the sink")
            }
            _ => last.map_or(error.to_string(), |last| format!("{error}; {}", last.0)),
        };
        KafkaError::Request {
            action: action.into(),
            brokers: self.brokers.clone(),
            cause: self.scrub(&cause),
            may_pass,
        }
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{}", self.scrub(message));
    }

    fn error(&self, error: NativeError, reason: &str) {
        let code = error.rdkafka_error_code();
        if code != Some(RDKafkaErrorCode::AllBrokersDown) {
            let is_refusal = matches!(code, Some(RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL));
            *self.last_error.lock() = Some((reason.into(), is_refusal));
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        Ok(self.iam.as_ref().ok_or("OAUTHBEARER is supported only as sasl.mechanism = \"AWS_MSK_IAM\"")?.token()?)
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult, (): ()) {
        if let Err((error, message)) = outcome {
            let mut undelivered = self.undelivered.lock();
            // A failed message purges the others of its transaction, and they may be reported before it is.
            if undelivered.as_ref().is_none_or(|(first, _)| is_purge(first) && !is_purge(error)) {
                let key = excerpt(message.key().unwrap_or_default());
                *undelivered = Some((error.clone(), format!("write the key {key} to `{}`", message.topic())));
            }
        }
    }
}

/// Why a producer's call failed. A message that was not delivered says more than the transaction that it spoilt.
pub fn explain(producer: &impl Producer<Context>, action: String, error: &NativeError) -> KafkaError {
    // The report may still be on its way.
    drop(producer.flush(Duration::from_secs(1)));
    let context = producer.context();
    let undelivered = context.undelivered.lock().take();
    let (error, action) = undelivered.unwrap_or((error.clone(), action));
    context.failed(action, &error)
}

fn is_purge(error: &NativeError) -> bool {
    matches!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::PurgeQueue | RDKafkaErrorCode::PurgeInflight))
}

/// Finds the mistakes in a connection's properties, without the network.
pub fn check(connection: &Connection) -> Result<(), KafkaError> {
    Context::new(connection, &[]).map(drop)
}

/// Reads topics and asks about them. It never joins a group.
pub struct Client {
    pub consumer: BaseConsumer<Context>,
}

impl Client {
    /// A client with a `group` can only ask about that group.
    pub fn connect(connection: &Connection, group: Option<&str>) -> Result<Arc<Client>, KafkaError> {
        let defaults = [
            ("isolation.level", "read_committed"),
            ("auto.offset.reset", "error"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            ("check.crcs", "true"),
            ("fetch.queue.backoff.ms", "1"),
            ("fetch.error.backoff.ms", "100"),
            ("fetch.wait.max.ms", "100"),
            ("queued.min.messages", "10000"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.max.bytes", "2097152"),
        ];
        let (mut config, context) = Context::new(connection, &defaults)?;
        config.remove("group.id").remove("transactional.id").set("topic.auto.commit.enable", "false");
        group.map(|group| config.set("group.id", group));
        let failed = Context::new(connection, &[])?.1;
        let consumer = config.create_with_context(context).map_err(|error| failed.failed("connect", &error))?;
        let client = Arc::new(Client { consumer });
        // Errors and requests for a token come only to a client that polls.
        let polled = Arc::downgrade(&client);
        std::thread::spawn(move || {
            while Weak::upgrade(&polled).map(|client| drop(client.consumer.poll(Duration::from_millis(250)))).is_some()
            {
            }
        });
        Ok(client)
    }

    pub fn context(&self) -> &Context {
        self.consumer.context()
    }

    /// The id and number of partitions of each topic.
    pub fn describe(&self, topics: &[String], timeout: Duration) -> Result<Vec<(String, usize)>, KafkaError> {
        let failed =
            |code| self.context().failed(format!("look up `{}`", topics.join("`, `")), &NativeError::AdminOp(code));
        let described = native::describe(self, topics, timeout).map_err(failed)?;
        self.context().note_success();
        let named = |(topic, outcome): (&String, Result<_, _>)| match outcome {
            Err(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                Err(KafkaError::NoTopic { topic: topic.clone(), brokers: self.context().brokers.clone() })
            }
            outcome => outcome.map_err(failed),
        };
        topics.iter().zip(described).map(named).collect()
    }

    /// For each partition, the first offset that is retained and the end of what is committed.
    pub fn extent(&self, topics: &[String], timeout: Duration) -> Result<Offsets, KafkaError> {
        let position = |(id, partitions)| TopicPosition {
            messages: Vec::new(),
            ..TopicPosition::at_start(id, vec![0; partitions])
        };
        let mut extent: Offsets =
            topics.iter().cloned().zip(self.describe(topics, timeout)?.into_iter().map(position)).collect();
        let failed = |error| self.context().failed(format!("find the offsets of `{}`", topics.join("`, `")), &error);
        for end in [Offset::Beginning, Offset::End] {
            let mut asked = TopicPartitionList::new();
            extent
                .iter()
                .for_each(|(topic, position)| asked.add_partition_range(topic, 0, position.next.len() as i32 - 1));
            asked.set_all_offsets(end).map_err(failed)?;
            for answer in self.consumer.offsets_for_times(asked, timeout).map_err(failed)?.elements() {
                answer.error().map_err(failed)?;
                let (Offset::Offset(offset), Some(position)) = (answer.offset(), extent.get_mut(answer.topic())) else {
                    return Err(failed(NativeError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable)));
                };
                (if end == Offset::End { &mut position.next } else { &mut position.first })
                    [answer.partition() as usize] = offset;
            }
        }
        Ok(extent)
    }

    /// Gives a topic's id and its number of partitions. A missing one is created, with the broker's defaults
    /// for all that is not given.
    pub fn ensure(
        &self,
        topic: &str,
        partitions: Option<usize>,
        settings: &[(&str, &str)],
    ) -> Result<(String, usize), KafkaError> {
        loop {
            match self.describe(&[topic.into()], TIMEOUT) {
                Err(KafkaError::NoTopic { .. }) => {}
                described => return Ok(described?.remove(0)),
            }
            match native::create(self, topic, partitions, settings, TIMEOUT) {
                Ok(()) | Err(RDKafkaErrorCode::TopicAlreadyExists) => std::thread::sleep(Duration::from_millis(20)),
                Err(code) => {
                    return Err(self.context().failed(format!("create `{topic}`"), &NativeError::AdminOp(code)));
                }
            }
        }
    }

    /// Deletes the messages of a topic's first partition up to the first with this time, in milliseconds, or a later one.
    pub fn delete_before(&self, topic: &str, time: i64) -> Result<(), KafkaError> {
        let failed = |error| self.context().failed(format!("delete old messages of `{topic}`"), &error);
        let mut asked = TopicPartitionList::new();
        asked.add_partition_offset(topic, 0, Offset::Offset(time.max(0))).map_err(failed)?;
        // Without such a message, the answer stands for the end, whatever that is by the time of the deletion.
        let end = self.extent(&[topic.into()], TIMEOUT)?[topic].next[0];
        let mut found = self.consumer.offsets_for_times(asked, TIMEOUT).map_err(failed)?;
        found.elements()[0].error().map_err(failed)?;
        if found.elements()[0].offset() == Offset::End {
            found.set_all_offsets(Offset::Offset(end)).map_err(failed)?;
        }
        native::delete_records(self, &found, TIMEOUT).map_err(|code| failed(NativeError::AdminOp(code)))
    }

    /// Sets its group's offsets, for whoever watches the lag. It waits for as long as the group has no coordinator.
    /// The administrative request for this has a timeout, but after one librdkafka 2.16 uses memory that it has freed.
    pub fn show_offsets(&self, offsets: &Offsets) -> Result<(), KafkaError> {
        let failed = |error| self.context().failed("commit the offsets of its group", &error);
        let mut list = TopicPartitionList::new();
        for (topic, position) in offsets {
            for (next, partition) in position.next.iter().zip(0..) {
                list.add_partition_offset(topic, partition, Offset::Offset(*next)).map_err(failed)?;
            }
        }
        self.consumer.commit(&list, CommitMode::Sync).map_err(failed)
    }
}
