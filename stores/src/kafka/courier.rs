//! A producer that sends a few messages at a time, and waits for them.

use std::time::{Duration, Instant};

use foldline_plan::kafka::Connection;
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError as NativeError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Message as _};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer, ProducerContext, PurgeConfig};

use super::{Context, KafkaError, TIMEOUT, is_purge};

/// The wrapper's own wait for reports lasts its whole timeout, however soon they come.
const POLL: Duration = Duration::from_micros(250);

pub struct Letter<'a> {
    pub topic: &'a str,
    /// `None` leaves it to the key, as Kafka's Java client would.
    pub partition: Option<usize>,
    pub key: &'a str,
    pub value: Vec<u8>,
}

/// A message's offset, or why it has none.
type Report = Result<i64, NativeError>;

struct Reporting {
    context: Context,
    reports: Mutex<Vec<(usize, Report)>>,
}

impl ClientContext for Reporting {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: NativeError, reason: &str) {
        self.context.error(error, reason);
    }

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.context.generate_oauth_token(config)
    }
}

impl ProducerContext for Reporting {
    type DeliveryOpaque = usize;

    fn delivery(&self, outcome: &DeliveryResult, index: usize) {
        let report = outcome.as_ref().map(|message| message.offset()).map_err(|(error, _)| error.clone());
        self.reports.lock().push((index, report));
    }
}

pub struct Courier(BaseProducer<Reporting>);

impl Courier {
    /// `settings` count whatever the connection's properties say. With a transactional id among them,
    /// it fences the earlier producers of that id, and settles what they left open.
    pub fn connect(connection: &Connection, settings: &[(&str, &str)]) -> Result<Courier, KafkaError> {
        let defaults = [
            ("message.timeout.ms", "10000"),
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("linger.ms", "1"),
            ("retry.backoff.ms", "10"),
            ("metadata.recovery.strategy", "none"),
        ];
        let (mut config, context) = Context::new(connection, &defaults)?;
        config.remove("group.id").remove("transactional.id").set("enable.idempotence", "true");
        config.extend(settings.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        let unconnected = Context::new(connection, &[])?.1;
        let producer = config.create_with_context(Reporting { context, reports: Mutex::default() });
        let courier = Courier(producer.map_err(|error| unconnected.failed("connect", &error))?);
        if config.get("transactional.id").is_some() {
            // A token is asked for only of a client that polls.
            courier.0.poll(Duration::from_millis(10));
            courier.0.init_transactions(2 * TIMEOUT).map_err(|error| courier.failed("begin transactions", &error))?;
        }
        Ok(courier)
    }

    fn failed(&self, action: &str, error: &NativeError) -> KafkaError {
        match error.rdkafka_error_code() {
            Some(
                Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidMessageSize | Code::InvalidRecord,
            ) => KafkaError::Unsendable(error.clone()),
            _ => self.0.context().context.failed(action, error),
        }
    }

    /// Whether a later producer has taken its transactional id.
    pub fn is_fenced(&self) -> bool {
        let fatal = self.0.client().fatal_error();
        fatal.is_some_and(|(code, _)| matches!(code, Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch))
    }

    /// Sends the letters in their order, up to one that it cannot even queue, and gives their offsets.
    /// After an error, some may have arrived.
    pub fn deliver(&self, letters: &[Letter]) -> Result<Vec<i64>, KafkaError> {
        self.deliver_dated(letters, &[])
    }

    fn deliver_dated(&self, letters: &[Letter], times: &[i64]) -> Result<Vec<i64>, KafkaError> {
        let mut reports = vec![Err(NativeError::MessageProduction(Code::PurgeQueue)); letters.len()];
        for (index, Letter { topic, partition, key, value }) in letters.iter().enumerate() {
            let record = BaseRecord::with_opaque_to(topic, index).key(*key).payload(value);
            let (partition, timestamp) = (partition.map(|own| own as i32), times.get(index).copied());
            if let Err((error, _)) = self.0.send(BaseRecord { partition, timestamp, ..record }) {
                reports[index] = Err(error);
                break;
            }
        }
        let started = Instant::now();
        while self.0.in_flight_count() > 0 {
            // This takes all that are left at once, which their own timeouts would not.
            if started.elapsed() > TIMEOUT + TIMEOUT / 5 {
                self.0.purge(PurgeConfig::default().queue().inflight());
            }
            std::thread::sleep(POLL);
            (0..8).for_each(|_| self.0.poll(Duration::ZERO));
        }
        let context = self.0.context();
        context.reports.lock().drain(..).for_each(|(index, report)| reports[index] = report);
        if reports.iter().any(Result::is_ok) {
            context.context.note_success();
        }
        // One that the brokers refuse makes others fail, and says the most.
        let errors =
            reports.iter().zip(letters).filter_map(|(report, letter)| Some((report.as_ref().err()?, letter.topic)));
        let explain = |(error, topic)| (is_purge(error), self.failed(&format!("write to `{topic}`"), error));
        match errors
            .map(explain)
            .min_by_key(|(is_purge, error)| (!matches!(error, KafkaError::Unsendable(_)), *is_purge))
        {
            Some((_, error)) => Err(error),
            None => Ok(reports.into_iter().flatten().collect()),
        }
    }

    /// Writes all letters or none, and gives their offsets. After an error, which of the two is not known.
    pub fn commit(&self, letters: &[Letter]) -> Result<Vec<i64>, KafkaError> {
        self.commit_dated(letters, &[])
    }

    /// The same, where the first letters have `times`, in milliseconds, for their timestamps.
    pub fn commit_dated(&self, letters: &[Letter], times: &[i64]) -> Result<Vec<i64>, KafkaError> {
        let failed = |error| self.failed("commit a transaction", &error);
        self.0.begin_transaction().map_err(failed)?;
        let offsets = self.deliver_dated(letters, times)?;
        self.0.commit_transaction(TIMEOUT).map_err(failed)?;
        Ok(offsets)
    }
}
