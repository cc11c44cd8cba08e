//! The audit trail of a log in Kafka: one class after another, each in the order of its topic.

use std::time::{Duration, Instant};

use foldline_stores::kafka::{Client, Event, KafkaError, Session, TIMEOUT};
use foldline_stores::log::audit::{Filter, Page, Row, wrong_cursor};
use foldline_stores::log::{FORMAT_VERSION, LogError};
use rdkafka::error::{KafkaError as NativeError, RDKafkaErrorCode};

use super::topic::{Topic, Versioned};

/// Gives `take` a class's rows from an offset on, each with the offset after it, for as long as it says so.
fn scan(topic: &Topic, class: &str, from: i64, take: &mut dyn FnMut(i64, Row) -> bool) -> Result<(), LogError> {
    // A client reads a partition only once at a time.
    let (client, name) = (Client::connect(&topic.topics.connection, None)?, [topic.of_audit(class)]);
    let extent = match client.extent(&name, TIMEOUT) {
        Err(KafkaError::NoTopic { .. }) => return Ok(()),
        extent => extent?,
    };
    let (mut next, end) = (from.max(extent[&name[0]].first[0]), extent[&name[0]].next[0]);
    let failed = |code| {
        LogError::from(client.context().failed(format!("read `{}`", name[0]), &NativeError::MessageConsumption(code)))
    };
    let mut session = Session::new(&client, &name).map_err(failed)?;
    (next < end).then(|| session.start(0, 0, next)).transpose().map_err(failed)?;
    let (mut outcome, mut heard) = (Ok(true), Instant::now());
    while next < end && matches!(outcome, Ok(true)) {
        session.serve(Duration::from_millis(100), |_, _, event| {
            heard = Instant::now();
            match event {
                _ if !matches!(outcome, Ok(true)) => {}
                Event::Message(offset, message) => {
                    next = offset + 1;
                    outcome = match serde_json::from_slice::<Versioned<Row>>(message.value().unwrap_or_default()) {
                        Ok(row) if row.foldline_format > FORMAT_VERSION => {
                            Err(LogError::newer_format(&name[0], row.foldline_format))
                        }
                        Ok(row) => Ok(take(next, row.body)),
                        Err(_) => Err(LogError::Failed {
                            log: name[0].clone(),
                            cause: format!("offset {offset} is not an audit row"),
                            may_pass: false,
                        }),
                    };
                }
                Event::End(offset) => next = next.max(offset),
                Event::Failed(code) => outcome = Err(failed(code)),
            }
        });
        if heard.elapsed() > TIMEOUT {
            return Err(failed(RDKafkaErrorCode::OperationTimedOut));
        }
    }
    outcome.map(drop)
}

pub(super) fn page(topic: &Topic, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page, LogError> {
    let (classes, mut page) = (&topic.plan.service.audit, Page::default());
    let place = |after: &str| {
        let (class, offset) = after.split_once('.')?;
        Some((classes.iter().position(|own| own.0 == class)?, offset.parse().ok()?))
    };
    let (first, mut from) = after.map_or(Some((0, 0)), place).ok_or_else(wrong_cursor)?;
    for (class, _) in &classes[first..] {
        scan(topic, class, std::mem::take(&mut from), &mut |next, row| {
            if filter.takes(&row.values()) {
                page.rows.push(row);
            }
            page.next = (page.rows.len() >= limit).then(|| format!("{class}.{next}"));
            page.next.is_none()
        })?;
        if page.next.is_some() {
            break;
        }
    }
    Ok(page)
}

/// The time of a class's first row.
pub(super) fn oldest(topic: &Topic, class: &str) -> Result<Option<i64>, LogError> {
    let mut oldest = None;
    scan(topic, class, 0, &mut |_, row| oldest.replace(row.recorded_at).is_some()).map(|()| oldest)
}
