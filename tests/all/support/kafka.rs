//! A topic of its own on a real broker.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Headers, Message, OwnedMessage};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::bucket::setting;
use super::project::{Project, WALLETS};
use super::running::eventually;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A broker of a test's own, which it may kill.
pub struct Broker(Project);

impl Broker {
    pub fn start() -> Broker {
        let broker = Broker(Project::empty());
        broker.tell("start");
        broker
    }

    pub fn tell(&self, what: &str) {
        let mut script = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka"));
        assert!(script.arg(what).arg(self.0.path("")).status().unwrap().success());
    }

    pub fn address(&self) -> String {
        self.0.read("env").lines().next().unwrap().split_once('=').unwrap().1.into()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.tell("kill");
    }
}

pub struct Topic {
    pub brokers: String,
    pub name: String,
}

impl Topic {
    pub fn new(partitions: i32) -> Topic {
        Topic::at(&setting("FOLDLINE_KAFKA"), partitions)
    }

    pub fn at(brokers: &str, partitions: i32) -> Topic {
        assert!(brokers.starts_with("127.0.0.1:"));
        let topic = Topic { brokers: brokers.into(), name: format!("t{:x}", rand::random::<u64>()) };
        topic.create(partitions);
        topic
    }

    /// The topic whose name is this one's and then `suffix`.
    pub fn beside(&self, suffix: &str) -> Topic {
        Topic { brokers: self.brokers.clone(), name: format!("{}{suffix}", self.name) }
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    fn partitions(&self) -> usize {
        self.admin().inner().fetch_metadata(Some(&self.name), TIMEOUT).unwrap().topics()[0].partitions().len()
    }

    pub fn create(&self, partitions: i32) {
        self.create_with(partitions, &[]);
    }

    pub fn create_with(&self, partitions: i32, settings: &[(&str, &str)]) {
        let new =
            NewTopic { config: settings.into(), ..NewTopic::new(&self.name, partitions, TopicReplication::Fixed(1)) };
        let admin = self.admin();
        block_on(admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic", || (self.partitions() == partitions as usize).then_some(()));
    }

    pub fn delete(&self) {
        block_on(self.admin().delete_topics(&[&self.name], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic's end", || (self.partitions() == 0).then_some(()));
    }

    pub fn grow_to(&self, partitions: usize) {
        block_on(self.admin().create_partitions([&NewPartitions::new(&self.name, partitions)], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        eventually("the partitions", || (self.partitions() == partitions).then_some(()));
    }

    /// As retention would. The offset -1 is the end.
    pub fn expire_before(&self, partition: i32, offset: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(&self.name, partition, Offset::from_raw(offset)).unwrap();
        block_on(self.admin().delete_records(&offsets, &AdminOptions::new())).unwrap().elements()[0].error().unwrap();
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> BaseProducer {
        let mut config = self.config();
        config
            .set("enable.idempotence", "true")
            .extend(settings.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        config.create().unwrap()
    }

    pub fn record<'a>(&'a self, partition: i32, value: &'a str) -> BaseRecord<'a, str, str> {
        BaseRecord::to(&self.name).partition(partition).payload(value.trim_end())
    }

    pub fn send_records<'a>(
        &self,
        producer: &BaseProducer,
        records: impl IntoIterator<Item = BaseRecord<'a, str, str>>,
    ) {
        records.into_iter().for_each(|record| producer.send(record).map_err(|refused| refused.0).unwrap());
        producer.flush(TIMEOUT).unwrap();
    }

    pub fn send(&self, partition: i32, values: &[String]) {
        self.send_records(&self.producer(&[]), values.iter().map(|value| self.record(partition, value)));
    }

    /// The lines of a source that reads it.
    pub fn source(&self) -> String {
        format!("type = \"kafka\"\nbrokers = \"{}\"\ntopics = [\"{}\"]\n", self.brokers, self.name)
    }

    /// The wallets, read from it, with checkpoints. Keys of the source may follow.
    pub fn wallets(&self) -> String {
        format!(
            "checkpoints = 'state'\ncommit_interval = '50ms'\n{}",
            WALLETS.replace("type = \"files\"\nurl = \"log\"\n", &self.source())
        )
    }

    /// Everything that is committed.
    pub fn messages(&self) -> Vec<OwnedMessage> {
        let consumer: BaseConsumer = self
            .config()
            .set("group.id", "test")
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10")
            .create()
            .unwrap();
        let (mut all, mut open, mut messages) = (TopicPartitionList::new(), self.partitions(), Vec::new());
        (0..open as i32)
            .for_each(|partition| all.add_partition_offset(&self.name, partition, Offset::Beginning).unwrap());
        consumer.assign(&all).unwrap();
        while open > 0 {
            match consumer.poll(TIMEOUT).unwrap() {
                Err(KafkaError::PartitionEOF(_)) => open -= 1,
                message => messages.push(message.unwrap().detach()),
            }
        }
        messages
    }

    /// The last value of each key that has one. No key may come twice in one epoch, nor an epoch after a later one.
    pub fn last_values(&self) -> BTreeMap<String, String> {
        let (mut values, mut epochs, mut latest) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
        for message in self.messages() {
            let header = message.headers().unwrap().iter().find(|header| header.key == "foldline_epoch").unwrap();
            let (key, epoch) = (text(message.key().unwrap()), text(header.value.unwrap()).parse::<u64>().unwrap());
            assert!(
                epochs.insert(key.clone(), epoch) < Some(epoch),
                "{key} of {} came again in epoch {epoch}",
                self.name
            );
            assert!(
                latest.insert(message.partition(), epoch) <= Some(epoch),
                "{} went back to epoch {epoch}",
                self.name
            );
            match message.payload() {
                Some(value) => values.insert(key, text(value)),
                None => values.remove(&key),
            };
        }
        values
    }
}
