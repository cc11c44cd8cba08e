//! Opens the log that a plan's commands write, of whichever kind.

use std::sync::Arc;

use foldline_plan::Plan;
use foldline_plan::log::Database;
use foldline_plan::source::Medium;
use foldline_stores::log::{Log, LogError, Opening, TableLog};
use parking_lot::Mutex;

use crate::kafka::{KafkaLog, Ownership, Topic};

enum Place {
    Table(Database),
    Kafka(Arc<Topic>),
}

pub struct Logs {
    pub plan: Arc<Plan>,
    place: Place,
    /// Handles that have been used, each with its partition.
    idle: Mutex<Vec<(usize, Box<dyn Log>)>>,
}

/// Stored logs rest on it, so it may never change.
pub(crate) fn partition(aggregate_id: &str, partitions: usize) -> usize {
    (xxhash_rust::xxh3::xxh3_64(aggregate_id.as_bytes()) % partitions as u64) as usize
}

impl Logs {
    /// With `creates`, a log that is not there yet is made.
    pub fn open(plan: &Arc<Plan>, creates: bool) -> Result<Logs, LogError> {
        let place = match plan.service.log.map(|log| (&plan.sources[log].name, &plan.sources[log].medium)) {
            Some((_, Medium::Table(database))) => {
                TableLog::open(
                    database,
                    if creates { Opening::Writer { has_outbox: false } } else { Opening::Existing },
                )?;
                Place::Table(database.clone())
            }
            Some((name, Medium::Kafka(topics))) => Place::Kafka(Topic::open(plan, name, topics, creates)?),
            _ => {
                let hint = "declare one, as in [aggregates.NAME.commands.NAME]";
                return Err(LogError::Refused { message: "the pipeline has no command".into(), hint });
            }
        };
        Ok(Logs { plan: plan.clone(), place, idle: Mutex::default() })
    }

    pub fn partitions(&self) -> usize {
        if let Place::Kafka(topic) = &self.place { topic.partitions } else { 1 }
    }

    pub fn partition_of(&self, aggregate_id: &str) -> usize {
        partition(aggregate_id, self.partitions())
    }

    /// Whether each partition has one writer, which other processes must send their commands to.
    pub fn has_owners(&self) -> bool {
        matches!(self.place, Place::Kafka(_))
    }

    /// The URL of that writer, once it has been heard.
    pub fn writer_of(&self, aggregate_id: &str) -> Option<String> {
        let Place::Kafka(topic) = &self.place else { return None };
        topic.writer(self.partition_of(aggregate_id)).0.filter(|url| !url.is_empty())
    }

    /// A handle of the caller's own, which appends no event.
    pub(crate) fn reader(&self, partition: usize) -> Result<Box<dyn Log>, LogError> {
        self.handle(partition, None)
    }

    /// The log's tables, for its outbox.
    pub fn table(&self) -> Result<TableLog, LogError> {
        match &self.place {
            Place::Table(database) if self.plan.service.outbox.is_some() => TableLog::open(database, Opening::Existing),
            _ => Err(LogError::Refused {
                message: "the pipeline has no outbox".into(),
                hint: "add [outbox] with `brokers` and `topic`",
            }),
        }
    }

    fn handle(&self, partition: usize, ownership: Option<&Ownership>) -> Result<Box<dyn Log>, LogError> {
        let writer = Opening::Writer { has_outbox: self.plan.service.outbox.is_some() };
        Ok(match &self.place {
            Place::Table(database) => {
                let mut log = TableLog::open(database, ownership.map_or(Opening::Existing, |_| writer))?;
                ownership.map(|_| log.admit()).transpose()?;
                Box::new(log)
            }
            Place::Kafka(topic) => Box::new(KafkaLog::open(topic, partition, ownership)?),
        })
    }

    /// One for each partition. In Kafka, this fences the earlier writers of those that `ownership` names.
    pub fn writers(&self, ownership: &Ownership) -> Result<Vec<Box<dyn Log>>, LogError> {
        if let Some(unknown) = ownership.partitions.iter().flatten().find(|&&own| own >= self.partitions()) {
            let message = format!("the log has no partition {unknown}");
            return Err(LogError::Refused { message, hint: "only a log in Kafka has several, and they count from 0" });
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..self.partitions()).map(|own| scope.spawn(move || self.handle(own, Some(ownership)))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Lends a handle that reads, and that stores snapshots, but appends no event.
    pub fn with<T>(
        &self,
        partition: usize,
        mut work: impl FnMut(&mut dyn Log) -> Result<T, LogError>,
    ) -> Result<T, LogError> {
        loop {
            let idle = self.idle.lock().extract_if(.., |idle| idle.0 == partition).next();
            let is_fresh = idle.is_none();
            let mut log = idle.map_or_else(|| self.handle(partition, None), |idle| Ok(idle.1))?;
            match work(&mut *log) {
                // A connection may have ended while it was idle.
                Err(error) if error.may_pass() && !is_fresh => {}
                outcome => return outcome.inspect(|_| self.idle.lock().push((partition, log))),
            }
        }
    }
}
