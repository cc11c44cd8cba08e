//! What a topic holds already, so that a whole table is sent as just its differences from that.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use foldline_stores::kafka::{Client, Event, Session, TIMEOUT};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use xxhash_rust::xxh3::xxh3_128;

use super::PIPELINE_HEADER;
use crate::SinkError;

/// A hash of the last value of each key that has one.
pub(super) fn held(client: &Client, topic: &str, pipeline: &str) -> Result<HashMap<Vec<u8>, u128>, SinkError> {
    let topics = [topic.to_string()];
    let failed = |code| client.context().failed(format!("read `{topic}`"), &KafkaError::MessageConsumption(code));
    let extent = client.extent(&topics, TIMEOUT)?.remove(topic).unwrap_or_default();
    let (mut session, mut next, mut held) =
        (Session::new(client, &topics).map_err(failed)?, extent.first, HashMap::new());
    let open = |next: &[i64]| {
        (0..next.len()).filter(|&partition| next[partition] < extent.next[partition]).collect::<Vec<_>>()
    };
    open(&next).into_iter().try_for_each(|partition| session.start(0, partition, next[partition])).map_err(failed)?;
    let (mut heard, mut outcome) = (Instant::now(), Ok(()));
    while outcome.is_ok() && !open(&next).is_empty() {
        if heard.elapsed() > TIMEOUT {
            return Err(failed(RDKafkaErrorCode::OperationTimedOut).into());
        }
        let before = next.clone();
        session.serve(Duration::from_millis(100), |_, partition, event| match event {
            Event::Message(offset, message) => {
                next[partition] = offset + 1;
                let is_own =
                    message.headers().any(|header| header == (PIPELINE_HEADER.as_bytes(), Some(pipeline.as_bytes())));
                match (message.key().filter(|_| is_own), message.value()) {
                    (Some(key), Some(value)) => drop(held.insert(key.to_vec(), xxh3_128(value))),
                    (Some(key), None) => drop(held.remove(key)),
                    (None, _) => outcome = Err(SinkError::ForeignTopic(topic.into())),
                }
            }
            Event::End(offset) => next[partition] = offset,
            Event::Failed(code) => outcome = Err(failed(code).into()),
        });
        heard = if before == next { heard } else { Instant::now() };
    }
    outcome.map(|()| held)
}
