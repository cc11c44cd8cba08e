//! Reads a stretch of one partition of a log's topics.

use std::ops::Range;
use std::time::{Duration, Instant};

use foldline_stores::kafka::{Client, Event, Message, Session, TIMEOUT};
use foldline_stores::log::LogError;
use rdkafka::error::{KafkaError as NativeError, RDKafkaErrorCode};

use super::topic::Topic;

/// Gets a message with its offset, and says whether to go on.
type Take<'a> = &'a mut dyn FnMut(i64, &Message) -> Result<bool, LogError>;

pub(super) fn unreadable(topic: &str, partition: usize, offset: i64, what: &str, why: &str) -> LogError {
    let cause = format!("offset {offset} of partition {partition} is not {what}: {why}");
    LogError::Failed { log: format!("the topic `{topic}`"), cause, may_pass: false }
}

impl Topic {
    /// Gives `take` the committed messages at these offsets.
    pub(super) fn scan(&self, name: &str, partition: usize, offsets: Range<i64>, take: Take) -> Result<(), LogError> {
        if offsets.is_empty() {
            return Ok(());
        }
        // A client reads a partition only once at a time.
        let (client, names) = (Client::connect(&self.topics.connection, None)?, [name.to_string()]);
        let failed = |code| {
            LogError::from(client.context().failed(format!("read `{name}`"), &NativeError::MessageConsumption(code)))
        };
        let (mut session, mut next) = (Session::new(&client, &names).map_err(failed)?, offsets.start);
        session.start(0, partition, next).map_err(failed)?;
        let (mut outcome, mut heard) = (Ok(true), Instant::now());
        while next < offsets.end && matches!(outcome, Ok(true)) {
            session.serve(Duration::from_millis(100), |_, _, event| {
                match event {
                    _ if !matches!(outcome, Ok(true)) => {}
                    Event::Message(offset, message) if offset < offsets.end => {
                        (next, outcome) = (offset + 1, take(offset, &message))
                    }
                    Event::Message(offset, _) | Event::End(offset) => next = next.max(offset),
                    Event::Failed(code) => outcome = Err(failed(code)),
                }
                heard = Instant::now();
            });
            if heard.elapsed() > TIMEOUT {
                return Err(failed(RDKafkaErrorCode::OperationTimedOut));
            }
        }
        outcome.map(drop)
    }
}
