//! The `kafka` sink: one topic for each table, and one transaction for each epoch.
//!
//! The cursor is the metadata of a consumer group's offset in each topic, which the same transaction
//! commits. It names the topic's id, so a topic that is created again gets its table whole.

mod held;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use foldline_plan::kafka::Connection;
use foldline_plan::table::Table;
use foldline_stores::kafka::{Client, Context, KafkaError, TIMEOUT, explain};
use foldline_stores::manifest::Cursor;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError as NativeError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ThreadedProducer};
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::documents::Encoder;
use crate::{Changes, Connector, Epoch, SinkError};

const PIPELINE_HEADER: &str = "foldline_pipeline";
const EPOCH_HEADER: &str = "foldline_epoch";
const FORMAT_VERSION: u32 = 1;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct StoredCursor {
    foldline_format: u32,
    table: String,
    topic_id: String,
    cursor: Option<Cursor>,
}

pub(crate) struct KafkaSink {
    pipeline: String,
    /// The transactional id and the cursor's group, unless properties name them.
    identity: String,
    connection: Connection,
    topics: Vec<String>,
    /// As of the last reading of the cursor.
    topic_ids: Vec<String>,
    encoders: Vec<Encoder>,
    client: Arc<Client>,
    group: Arc<Client>,
    producer: Option<ThreadedProducer<Context>>,
}

impl KafkaSink {
    pub fn open(
        pipeline: &str,
        identity: String,
        connection: &Connection,
        topics: &[String],
        tables: Vec<Table>,
    ) -> Result<KafkaSink, SinkError> {
        Ok(KafkaSink {
            pipeline: pipeline.into(),
            connection: connection.clone(),
            topics: topics.into(),
            topic_ids: Vec::new(),
            encoders: tables.into_iter().map(Encoder::new).collect(),
            client: Client::connect(connection, None)?,
            group: Client::connect(connection, Some(connection.property("group.id").unwrap_or(&identity)))?,
            producer: None,
            identity,
        })
    }

    fn topic_ids(&self) -> Result<Vec<String>, KafkaError> {
        Ok(self.client.describe(&self.topics, TIMEOUT)?.into_iter().map(|(id, _)| id).collect())
    }

    fn send(
        &self,
        producer: &ThreadedProducer<Context>,
        topic: &str,
        epoch: &str,
        key: &[u8],
        value: Option<&str>,
    ) -> Result<(), SinkError> {
        let headers = [(PIPELINE_HEADER, &*self.pipeline), (EPOCH_HEADER, epoch)];
        let headers = headers.into_iter().fold(OwnedHeaders::new_with_capacity(2), |headers, (key, value)| {
            headers.insert(Header { key, value: Some(value) })
        });
        let mut record = BaseRecord { payload: value, ..BaseRecord::to(topic).key(key).headers(headers) };
        loop {
            record = match producer.send(record) {
                Ok(()) => return Ok(()),
                Err((NativeError::MessageProduction(RDKafkaErrorCode::QueueFull), record)) => record,
                Err((error, _)) => return Err(explain(producer, format!("write to `{topic}`"), &error).into()),
            };
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn deliver(&self, producer: &ThreadedProducer<Context>, epoch: &Epoch) -> Result<(), SinkError> {
        let failed = |error| explain(producer, format!("commit to `{}`", self.topics.join("`, `")), &error);
        match self.topic_ids() {
            Ok(ids) if ids == self.topic_ids => {}
            Ok(_) | Err(KafkaError::NoTopic { .. }) => return Err(SinkError::TopicsReplaced(self.topics.join("`, `"))),
            Err(error) => return Err(error.into()),
        }
        let held = self.topics.iter().map(|topic| {
            if epoch.is_whole { held::held(&self.client, topic, &self.pipeline) } else { Ok(Default::default()) }
        });
        let held = held.collect::<Result<Vec<_>, _>>()?;
        let (number, mut cursors) =
            (epoch.cursor.as_ref().map_or(0, |cursor| cursor.epoch).to_string(), TopicPartitionList::new());
        producer.begin_transaction().map_err(failed)?;
        for (index, mut held) in held.into_iter().enumerate() {
            let (topic, encoder, changes) = (&self.topics[index], &self.encoders[index], epoch.tables[index]);
            for piece in changes.pieces(epoch.budget) {
                encoder.encode(&*piece?, |key, value| match held.remove(key.as_bytes()).zip(value) {
                    Some((hash, value)) if hash == xxh3_128(value.as_bytes()) => Ok(()),
                    _ => self.send(producer, topic, &number, key.as_bytes(), value),
                })?;
            }
            held.keys().try_for_each(|key| self.send(producer, topic, &number, key, None))?;
            let stored = StoredCursor {
                foldline_format: FORMAT_VERSION,
                table: encoder.table.name.clone(),
                topic_id: self.topic_ids[index].clone(),
                cursor: epoch.cursor.clone(),
            };
            let mut element = cursors.add_partition(topic, 0);
            element.set_offset(Offset::Offset(0)).map_err(failed)?;
            element.set_metadata(serde_json::to_string(&stored).expect("a cursor has only text keys"));
        }
        let group = self.group.consumer.group_metadata().expect("the client has a group");
        producer.flush(COMMIT_TIMEOUT).map_err(failed)?;
        // Whatever its timeout, this call waits for as long as it has no coordinator.
        let ((done, outcome), sender) = (mpsc::channel(), producer.clone());
        std::thread::spawn(move || done.send(sender.send_offsets_to_transaction(&cursors, &group, TIMEOUT)));
        outcome
            .recv_timeout(TIMEOUT)
            .unwrap_or(Err(NativeError::Flush(RDKafkaErrorCode::OperationTimedOut)))
            .map_err(failed)?;
        Ok(producer.commit_transaction(COMMIT_TIMEOUT).map_err(failed)?)
    }
}

impl Connector for KafkaSink {
    fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        self.topic_ids = match self.topic_ids() {
            Err(KafkaError::NoTopic { .. }) => return Ok(None),
            ids => ids?,
        };
        let failed = |error| self.group.context().failed("read the sink's cursor", &error);
        let mut asked = TopicPartitionList::new();
        self.topics.iter().for_each(|topic| asked.add_partition_range(topic, 0, 0));
        let answers = self.group.consumer.committed_offsets(asked, TIMEOUT).map_err(failed)?;
        let mut cursors = Vec::new();
        for ((topic, id), encoder) in self.topics.iter().zip(&self.topic_ids).zip(&self.encoders) {
            let answer = answers.find_partition(topic, 0);
            answer.iter().try_for_each(|answer| answer.error()).map_err(failed)?;
            let stored = answer.and_then(|answer| serde_json::from_str::<StoredCursor>(answer.metadata()).ok());
            if let Some(stored) = stored.as_ref().filter(|stored| stored.foldline_format > FORMAT_VERSION) {
                return Err(SinkError::NewerFormat {
                    location: format!("the topic `{topic}`"),
                    version: stored.foldline_format,
                });
            }
            cursors.push(
                stored
                    .filter(|stored| stored.table == encoder.table.name && stored.topic_id == *id)
                    .and_then(|stored| stored.cursor),
            );
        }
        cursors.dedup();
        Ok(cursors.pop().filter(|_| cursors.is_empty()).flatten())
    }

    fn take_over(&mut self) -> Result<Option<Cursor>, SinkError> {
        self.producer = None;
        for topic in &self.topics {
            self.client.ensure(topic, None, &[("cleanup.policy", "compact")])?;
        }
        let defaults = [
            ("transactional.id", &*self.identity),
            ("transaction.timeout.ms", "600000"),
            ("message.timeout.ms", "30000"),
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("message.max.bytes", "67108864"),
            ("queue.buffering.max.kbytes", "65536"),
            ("delivery.report.only.error", "true"),
            ("retry.backoff.ms", "20"),
            // After a failure the producer is replaced, which finds the brokers anew.
            ("metadata.recovery.strategy", "none"),
        ];
        let (mut config, context) = Context::new(&self.connection, &defaults)?;
        let producer = config.remove("group.id").create_with_context(context);
        let producer: ThreadedProducer<Context> =
            producer.map_err(|error| self.client.context().failed("connect", &error))?;
        // This also settles the transaction of an earlier writer, one way or the other.
        producer
            .init_transactions(COMMIT_TIMEOUT)
            .map_err(|error| producer.context().failed("begin transactions", &error))?;
        producer.context().note_success();
        self.producer = Some(producer);
        self.cursor()
    }

    fn observes(&self, table: usize) -> bool {
        self.encoders[table].observes()
    }

    fn observe(&mut self, table: usize, changes: &Changes) {
        self.encoders[table].observe(changes);
    }

    fn switch(&mut self, epoch: &Epoch) -> Result<(), SinkError> {
        let producer = self.producer.as_ref().expect("a sink is taken over before it is written to");
        // An open transaction would hold up the topics' readers until the next run.
        self.deliver(producer, epoch)
            .inspect_err(|error| drop((!error.may_pass()).then(|| producer.abort_transaction(TIMEOUT))))
    }
}
