//! Publishes the outbox to Kafka: at least once, and for each aggregate first in the order of its versions.
//!
//! A relay sends from the oldest row that is due, and never sends a stream's event after an earlier one has failed.
//! So even two relays at once only repeat events, and the lease is there to spare that.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use foldline_plan::log::Outbox;
use foldline_stores::Patience;
use foldline_stores::kafka::{Client, Courier, KafkaError, Letter};
use foldline_stores::log::outbox::DUE_BYTES;
use foldline_stores::log::{Event, Log, LogError, Stream, TableLog, tail};
use foldline_stores::series::token;

use crate::Meters;

/// A round reads as many rows as would have fitted the last one, and few if that tells nothing.
const ROUND_EVENTS: usize = 2048;
const FEWEST_EVENTS: usize = 64;
const POLL: Duration = Duration::from_millis(20);
/// Events that come within this time of a round wait for the next.
const LINGER: Duration = Duration::from_millis(10);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const SUBJECT: &str = "the outbox";

#[derive(Debug)]
pub enum Setback {
    /// The brokers will not take one of the events as it is.
    Refused(String),
    /// Anything else, which says nothing about an event.
    Outage(LogError),
}

pub trait Publisher: Send {
    /// After a setback any of the events may have arrived, but none without the earlier ones of its stream.
    fn publish(&mut self, events: &[&Event]) -> Result<(), Setback>;
}

pub struct KafkaPublisher {
    outbox: Outbox,
    courier: Option<Courier>,
}

impl KafkaPublisher {
    pub fn new(outbox: &Outbox) -> KafkaPublisher {
        KafkaPublisher { outbox: outbox.clone(), courier: None }
    }

    fn connect(&self) -> Result<Courier, LogError> {
        Client::connect(&self.outbox.connection, None)?.ensure(&self.outbox.topic, None, &[])?;
        // With these, a batch that fails ends the producer before a later one of its partition is sent.
        // A message that timed out alone would not.
        let settings = [
            ("enable.gapless.guarantee", "true"),
            ("max.in.flight.requests.per.connection", "1"),
            ("message.timeout.ms", "0"),
        ];
        Ok(Courier::connect(&self.outbox.connection, &settings)?)
    }
}

impl Publisher for KafkaPublisher {
    fn publish(&mut self, events: &[&Event]) -> Result<(), Setback> {
        let mut letters = Vec::with_capacity(events.len());
        for event in events {
            let value =
                event.to_message().map_err(|error| Setback::Refused(format!("its payload is not JSON: {error}")))?;
            letters.push(Letter { topic: &self.outbox.topic, partition: None, key: &event.stream.id, value });
        }
        let courier = self.courier.take().map_or_else(|| self.connect(), Ok).map_err(Setback::Outage)?;
        match courier.deliver(&letters) {
            Ok(_) => self.courier = Some(courier),
            Err(KafkaError::Unsendable(error)) => return Err(Setback::Refused(error.to_string())),
            Err(error) => return Err(Setback::Outage(error.into())),
        }
        Ok(())
    }
}

pub struct Relay<P> {
    log: TableLog,
    publisher: P,
    outbox: Outbox,
    token: String,
    /// What the lease said when it was last read or written, and since when it has.
    lease: (String, Instant),
    /// No row up to this number is due, as of this time.
    done: (i64, Instant),
    limit: usize,
    meters: Meters,
    patience: Patience,
}

/// What has come of a round's rows so far.
#[derive(Default)]
struct Round {
    published: Vec<i64>,
    held: Vec<i64>,
    dead: Vec<(i64, String)>,
}

impl<P: Publisher> Relay<P> {
    pub fn new(log: TableLog, publisher: P, outbox: &Outbox, meters: &Meters, patience: &Patience) -> Relay<P> {
        let (now, outbox, meters, patience) = (Instant::now(), outbox.clone(), meters.clone(), patience.clone());
        Relay {
            log,
            publisher,
            outbox,
            token: token(),
            lease: (String::new(), now),
            done: (0, now),
            limit: FEWEST_EVENTS,
            meters,
            patience,
        }
    }

    /// Takes or renews the lease if it can. Its holder changes it often, so no two clocks are compared.
    fn has_lease(&mut self) -> Result<bool, LogError> {
        if self.lease.0.starts_with(&self.token) && self.lease.1.elapsed() < self.outbox.lease / 4 {
            return Ok(true);
        }
        let now = self.log.setting("lease")?.unwrap_or_default();
        if now != self.lease.0 {
            self.lease = (now, Instant::now());
        }
        let (is_own, new) = (self.lease.0.starts_with(&self.token), format!("{} {}", self.token, token()));
        let is_free = is_own || self.lease.0.is_empty() || self.lease.1.elapsed() >= self.outbox.lease;
        if !is_free || !self.log.swap_lease(&self.lease.0, &new)? {
            return Ok(false);
        }
        if !is_own {
            self.done.0 = 0;
            tracing::info!("relaying the outbox");
        }
        self.lease = (new, Instant::now());
        Ok(true)
    }

    /// Splits a batch that is refused, down to the events that are.
    fn publish(&mut self, events: &[&Event], round: &mut Round, blocked: &mut HashSet<Stream>) -> Result<(), LogError> {
        let (held, events): (Vec<&Event>, Vec<_>) = events.iter().partition(|event| blocked.contains(&event.stream));
        round.held.extend(held.iter().map(|event| event.seq));
        for attempt in 1.. {
            if events.is_empty() || !self.has_lease()? {
                break;
            }
            match (self.publisher.publish(&events), &events[..]) {
                (Ok(()), _) => round.published.extend(events.iter().map(|event| event.seq)),
                (Err(Setback::Outage(error)), _) => return Err(error),
                (Err(Setback::Refused(_)), [_]) if attempt < self.outbox.attempts => {
                    std::thread::sleep(
                        (FIRST_PAUSE * (1 << attempt)).min(LONGEST_PAUSE).mul_f64(rand::random_range(0.5..1.0)),
                    );
                    continue;
                }
                (Err(Setback::Refused(cause)), [event]) => {
                    tracing::error!(
                        seq = event.seq,
                        event_id = event.id,
                        cause,
                        "an event is a dead letter; see `foldline outbox`"
                    );
                    blocked.insert(event.stream.clone());
                    round.dead.push((event.seq, cause));
                }
                (Err(Setback::Refused(_)), _) => {
                    // Each refusal costs a new producer, so an event that stands out by its size is tried alone.
                    let usual = events.iter().map(|event| event.payload.len()).sum::<usize>() / events.len();
                    let large = events.iter().position(|event| event.payload.len() > 4 * usual);
                    let [from, to] = large.map_or([events.len() / 2; 2], |large| [large, large + 1]);
                    let parts = [&events[..from], &events[from..to], &events[to..]];
                    return parts.into_iter().try_for_each(|part| self.publish(part, round, blocked));
                }
            }
            return Ok(());
        }
        let lost = || LogError::Failed {
            log: SUBJECT.into(),
            cause: "another relay has taken the lease".into(),
            may_pass: true,
        };
        if events.is_empty() { Ok(()) } else { Err(lost()) }
    }

    /// Deals with the first rows that are due, and counts them.
    pub fn round(&mut self) -> Result<usize, LogError> {
        if !self.has_lease()? {
            return Ok(0);
        }
        // Until the round has succeeded, nothing is known to be done.
        let mut after = std::mem::take(&mut self.done.0);
        let (mut blocked, has_released) = self.log.settle_letters()?;
        // Starting past the rows that are set aside spares reading them, but an operator can make earlier ones due.
        if has_released || self.done.1.elapsed().as_secs() > 0 {
            (after, self.done.1) = (0, Instant::now());
        }
        let (mut events, mut round) =
            (self.log.due(after, std::mem::replace(&mut self.limit, FEWEST_EVENTS))?, Round::default());
        // Readers have no use for these, and could try out the values of a sensitive field against them.
        for Event { metadata, .. } in &mut events {
            (metadata.idempotency_key, metadata.request_digest, metadata.triggers) = (None, None, Vec::new());
        }
        let Some(last) = events.last() else {
            self.done.0 = after;
            return Ok(0);
        };
        let bytes = events.iter().map(|event| event.payload.len() + 1).sum::<usize>();
        self.limit = (DUE_BYTES * events.len() / bytes).clamp(FEWEST_EVENTS, ROUND_EVENTS);
        let outcome = self.publish(&events.iter().collect::<Vec<_>>(), &mut round, &mut blocked);
        self.meters.published.inc_by(round.published.len() as u64);
        self.log.note_round(&self.token, &round.published, &round.held, &round.dead)?;
        outcome?;
        self.done.0 = last.seq;
        Ok(events.len())
    }

    /// Works until its patience is told to stop.
    pub fn run(mut self) {
        let (mut heard, mut failures) = (0, 0);
        while !self.patience.is_stopping() {
            match (failures > 0).then(|| self.log.recover()).transpose().and_then(|_| self.round()) {
                Ok(count) => {
                    failures = 0;
                    self.patience.note_recovery(SUBJECT);
                    if count < FEWEST_EVENTS && self.patience.sleep(LINGER) {
                        tail::listen(&mut heard, POLL);
                    }
                }
                Err(error) => {
                    failures += 1;
                    self.patience.pause(SUBJECT, failures, &error).map(|pause| self.patience.sleep(pause));
                }
            }
        }
        if self.lease.0.starts_with(&self.token) {
            drop(self.log.swap_lease(&self.lease.0, ""));
        }
    }
}
