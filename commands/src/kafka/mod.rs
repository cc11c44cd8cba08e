//! A log in Kafka, which has no conditional append. So each partition has one writer, which checks versions itself.
//!
//! - All writers of a partition share one transactional id. One that takes over fences the last, and only then reads
//!   the partition to its end. From there on, its index has every event that can ever be in front of its own.
//! - A writer says its URL every few seconds, in a transaction, so a fenced one cannot. The others redirect to it,
//!   and take over when it has been silent. Silence only decides when; fencing makes it safe.

mod audit;
mod backup;
mod fence;
mod index;
mod restore;
mod scan;
mod topic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldline_stores::kafka::{Courier, Letter};
use foldline_stores::log::audit::{Filter, Page, Row};
use foldline_stores::log::versioned::encode;
use foldline_stores::log::{Event, Group, Log, LogError, Snapshot, Stream};

use self::index::Index;
pub(crate) use self::restore::TopicRestore;
use self::topic::Heartbeat;
pub(crate) use self::topic::Topic;

const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(8);
/// The brokers finish a transaction after they have confirmed it. One that begins sooner is put off for 20 ms.
const REST: Duration = Duration::from_millis(4);

/// What a process asks of a log in Kafka.
#[derive(Clone, Debug, Default)]
pub struct Ownership {
    /// Where others are to send the commands of its partitions.
    pub url: String,
    /// Those that it takes at its start. `None` is all.
    pub partitions: Option<Vec<usize>>,
}

enum Role {
    Reader,
    /// Since when it has listened for the writer without a break.
    Standby(Instant),
    Writer {
        courier: Courier,
        announced: Option<Instant>,
        committed: Instant,
        has_marker: bool,
    },
    /// A writer that has lost its producer, and not to another.
    Recovering,
}

pub(crate) struct KafkaLog {
    topic: Arc<Topic>,
    partition: usize,
    url: String,
    /// Only one that may write has looked it up.
    salt: String,
    role: Role,
    index: Index,
    /// For audit rows where it is not the writer.
    plain: Option<Courier>,
    claimed: Instant,
}

impl KafkaLog {
    pub fn open(topic: &Arc<Topic>, partition: usize, ownership: Option<&Ownership>) -> Result<KafkaLog, LogError> {
        let (url, index) = (ownership.map(|own| own.url.clone()).unwrap_or_default(), Index::open(topic, partition)?);
        let salt = ownership.map(|_| fence::admit(topic)).transpose()?.unwrap_or_default();
        let role = ownership.map_or(Role::Reader, |_| Role::Standby(Instant::now()));
        let mut log =
            KafkaLog { topic: topic.clone(), partition, url, salt, role, index, plain: None, claimed: Instant::now() };
        if let Some(ownership) = ownership {
            topic.writer(partition);
            if ownership.partitions.as_ref().is_none_or(|own| own.contains(&partition)) {
                log.take_over()?;
            }
        }
        Ok(log)
    }

    fn take_over(&mut self) -> Result<(), LogError> {
        // Most of the reading is done while the last writer can still work.
        self.index.catch_up(&self.topic, false)?;
        self.role = Role::Recovering;
        let courier = self.topic.courier(self.partition)?;
        // In this order: a restore that begins later fences this producer.
        if fence::admit(&self.topic)? != self.salt {
            return Err(LogError::Replaced(format!("the topic `{}`", self.topic.name())));
        }
        self.index.catch_up(&self.topic, true)?;
        self.role = Role::Writer { courier, announced: None, committed: Instant::now() - REST, has_marker: false };
        tracing::info!(topic = self.topic.name(), partition = self.partition, "writing this partition");
        self.append(&mut Group::default())
    }

    fn elsewhere(&self) -> LogError {
        let (url, silence) = self.topic.writer(self.partition);
        LogError::Elsewhere(url.filter(|url| !url.is_empty() && *url != self.url && silence < SILENCE))
    }

    /// The index, with all that this handle must know.
    fn current(&mut self) -> Result<&mut dyn Log, LogError> {
        if matches!(self.role, Role::Reader) {
            self.index.catch_up(&self.topic, false)?;
        }
        Ok(&mut self.index.log)
    }

    fn audit_letters<'a>(
        rows: impl Iterator<Item = &'a Row>,
        topics: &'a [(&str, String)],
    ) -> impl Iterator<Item = Letter<'a>> {
        rows.filter_map(|row| {
            let topic = &topics.iter().find(|own| own.0 == row.class)?.1;
            Some(Letter { topic, partition: Some(0), key: &row.command_id, value: encode(row) })
        })
    }
}

impl Log for KafkaLog {
    fn id(&self) -> &str {
        &self.topic.id
    }

    fn salt(&self) -> &str {
        &self.salt
    }

    fn claim(&mut self) -> Result<(), LogError> {
        // What this process did not hear while it stood still is no silence of another's.
        if let (true, Role::Standby(since)) =
            (std::mem::replace(&mut self.claimed, Instant::now()).elapsed() > HEARTBEAT, &mut self.role)
        {
            *since = Instant::now();
        }
        match &mut self.role {
            Role::Writer { announced, has_marker, committed, .. }
                if announced.is_none_or(|time| time.elapsed() > HEARTBEAT) =>
            {
                // Otherwise the last transaction's marker would count as a loss once retention has deleted it.
                if committed.elapsed() > HEARTBEAT / 2 && std::mem::take(has_marker) {
                    self.index.catch_up(&self.topic, false)?;
                }
                self.append(&mut Group::default())
            }
            Role::Writer { .. } => Ok(()),
            Role::Standby(since) if since.elapsed().min(self.topic.writer(self.partition).1) > SILENCE => {
                self.take_over()
            }
            _ => Err(self.elsewhere()),
        }
    }

    fn recover(&mut self) -> Result<(), LogError> {
        self.plain = None;
        self.index.log.recover()?;
        if matches!(&self.role, Role::Writer { courier, .. } if courier.is_fenced()) {
            tracing::info!(
                topic = self.topic.name(),
                partition = self.partition,
                "another process has taken this partition"
            );
            self.role = Role::Standby(Instant::now());
        }
        match self.role {
            Role::Writer { .. } | Role::Recovering => self.take_over(),
            Role::Reader | Role::Standby(_) => self.index.catch_up(&self.topic, true),
        }
    }

    fn append(&mut self, group: &mut Group) -> Result<(), LogError> {
        self.index.log.mark_stale(group)?;
        let (topic, partition, writers) = (&*self.topic, Some(self.partition), self.topic.of_writers());
        let classes: Vec<_> =
            topic.plan.service.audit.iter().map(|(class, _)| (&**class, topic.of_audit(class))).collect();
        let mut letters = Vec::new();
        for event in group.events() {
            let value = event.to_message().expect("a payload is JSON");
            letters.push(Letter { topic: topic.name(), partition, key: &event.stream.id, value });
        }
        let events = letters.len();
        letters.extend(KafkaLog::audit_letters(group.audit_rows(), &classes));

        let mut offsets = match &mut self.role {
            Role::Writer { courier, announced, committed, has_marker } => {
                // Each transaction has a letter, so that a fenced writer finds out before it answers.
                if letters.is_empty() || announced.is_none_or(|time| time.elapsed() > HEARTBEAT / 2) {
                    letters.push(Letter {
                        topic: &writers,
                        partition,
                        key: "",
                        value: encode(Heartbeat { url: self.url.clone() }),
                    });
                    *announced = Some(Instant::now());
                }
                std::thread::sleep(REST.saturating_sub(committed.elapsed()));
                let offsets = courier.commit(&letters)?;
                (*committed, *has_marker) = (Instant::now(), *has_marker || events > 0);
                topic.indexed.lock()[self.partition] = Some(*committed);
                offsets
            }
            _ if !group.changes.is_empty() => return Err(self.elsewhere()),
            _ if letters.is_empty() => Vec::new(),
            _ => {
                let courier = self.plain.take().map_or_else(|| Courier::connect(&topic.topics.connection, &[]), Ok)?;
                let offsets = courier.deliver(&letters)?;
                self.plain = Some(courier);
                offsets
            }
        };
        offsets.truncate(events);
        group.number_events(offsets.iter().map(|offset| offset + 1));
        let known = Index::offset(&mut self.index.log)?;
        // Only this writer's last marker may lie before them. Whatever else does, such as an aborted batch, is read.
        if offsets.first().is_some_and(|first| *first > known + 1)
            || !offsets.windows(2).all(|two| two[0] + 1 == two[1])
        {
            self.index.catch_up(&self.topic, true)?;
        }
        match offsets.last() {
            None if group.all_snapshots().next().is_none() => Ok(()),
            last => self.index.add(group.events(), group, last.map_or(0, |last| last + 1)),
        }
    }

    fn events(&mut self, after: &[(&Stream, i64)], take: &mut dyn FnMut(usize, Event)) -> Result<(), LogError> {
        self.current()?.events(after, take)
    }

    fn events_after(&mut self, seq: i64) -> Result<Vec<Event>, LogError> {
        let events = self.index.log.events_after(seq)?;
        let is_current = self.topic.indexed.lock()[self.partition].is_some_and(|time| time.elapsed() < 2 * HEARTBEAT);
        if events.is_empty() && !is_current { self.current()?.events_after(seq) } else { Ok(events) }
    }

    fn snapshots(&mut self, streams: &[&Stream]) -> Result<Vec<Option<Snapshot>>, LogError> {
        self.index.log.snapshots(streams)
    }

    fn receipts(&mut self, keys: &[&str]) -> Result<Vec<Option<Event>>, LogError> {
        self.current()?.receipts(keys)
    }

    fn audit(&mut self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page, LogError> {
        audit::page(&self.topic, filter, after, limit)
    }

    fn purge(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        if audit::oldest(&self.topic, class)?.is_some_and(|oldest| oldest < cutoff) {
            self.append(&mut Group { audit: vec![Row::purge(class, cutoff)], ..Group::default() })?;
            self.topic.client.delete_before(&self.topic.of_audit(class), cutoff / 1000)?;
        }
        Ok(())
    }
}
