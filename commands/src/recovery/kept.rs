//! A log of Foldline's own as a whole, of whichever kind.

use std::sync::Arc;

use foldline_plan::Plan;
use foldline_plan::kafka::Topics;
use foldline_plan::source::{Medium, Source};
use foldline_stores::archive::ArchivedLog;
use foldline_stores::kafka::KafkaError;
use foldline_stores::log::backup::{AUDIT, EVENTS, Entry};
use foldline_stores::log::restore::{Progress, TableRestore, Target};
use foldline_stores::log::{Log, LogError, Opening, TableLog};

use crate::kafka::{Topic, TopicRestore};

pub(super) enum Kept {
    Table(Box<TableLog>),
    Kafka(Arc<Topic>),
}

/// `None` for a topic that no commands have written, which has none of the others beside it.
fn open_topic(plan: &Arc<Plan>, source: &Source, topics: &Topics) -> Result<Option<Arc<Topic>>, LogError> {
    match Topic::open(plan, &source.name, topics, false) {
        Err(LogError::Kafka(KafkaError::NoTopic { topic, .. }))
            if topic != topics.names[0] && !has_commands(plan, source) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

fn has_commands(plan: &Plan, source: &Source) -> bool {
    plan.service.log.is_some_and(|log| plan.sources[log].name == source.name)
}

/// If the source is a log that commands write in Kafka: what its archive is to record, and all its topics.
pub fn topics_to_archive(
    plan: &Arc<Plan>,
    source: &Source,
    topics: &Topics,
) -> Result<Option<(ArchivedLog, Vec<String>)>, LogError> {
    let topic = source.is_log.then(|| open_topic(plan, source, topics)).transpose()?.flatten();
    topic.map(|topic| topic.to_archive(has_commands(plan, source))).transpose()
}

/// Creates the source's log if need be, and fences it.
pub(super) fn begin_restore(
    plan: &Arc<Plan>,
    source: &Source,
    archived: &ArchivedLog,
) -> Result<(Box<dyn Target>, Progress), LogError> {
    fn boxed((target, progress): (impl Target + 'static, Progress)) -> (Box<dyn Target>, Progress) {
        (Box::new(target), progress)
    }
    match &source.medium {
        Medium::Table(database) => {
            TableRestore::begin(TableLog::open(database, Opening::Writer { has_outbox: false })?, archived).map(boxed)
        }
        Medium::Kafka(topics) => {
            TopicRestore::begin(Topic::open(plan, &source.name, topics, true)?, archived).map(boxed)
        }
        Medium::Files(_) => unreachable!("a log is not kept in files"),
    }
}

impl Kept {
    /// Creates nothing. `None` for a source that is no log, or another program's.
    pub fn open(plan: &Arc<Plan>, source: &Source) -> Result<Option<Kept>, LogError> {
        Ok(match &source.medium {
            Medium::Table(database) => {
                Some(TableLog::open(database, Opening::Source)?).filter(|log| log.is_own).map(Box::new).map(Kept::Table)
            }
            Medium::Kafka(topics) if source.is_log => open_topic(plan, source, topics)?.map(Kept::Kafka),
            Medium::Kafka(_) | Medium::Files(_) => None,
        })
    }

    pub fn id(&self) -> &str {
        match self {
            Kept::Table(log) => log.id(),
            Kept::Kafka(topic) => &topic.id,
        }
    }

    pub fn is_restoring(&mut self) -> Result<bool, LogError> {
        let admitted = match self {
            Kept::Table(log) => log.admit(),
            Kept::Kafka(topic) => topic.admit(),
        };
        if matches!(admitted, Err(LogError::Restoring)) { Ok(true) } else { admitted.map(|()| false) }
    }

    pub fn flaws(&mut self) -> Result<Vec<String>, LogError> {
        if let Kept::Table(log) = self { log.flaws() } else { Ok(Vec::new()) }
    }

    /// As [`Topic::entries`].
    pub fn entries(&mut self, waits: bool, take: &mut dyn FnMut(&str, &Entry) -> bool) -> Result<Vec<i64>, LogError> {
        let log = match self {
            Kept::Table(log) => log,
            Kept::Kafka(topic) => return topic.entries(waits, take),
        };
        for topic in [EVENTS, AUDIT] {
            // The end is looked up again once, since a purge that runs meanwhile puts its record there.
            let mut next = 0;
            for _ in 0..2 {
                let end = log.cut()?.end_of(topic);
                while let page @ [.., last] = &log.entries(topic, next..end)?[..] {
                    next = last.offset + 1;
                    if !page.iter().all(|entry| take(topic, entry)) {
                        return Ok(vec![0]);
                    }
                }
            }
        }
        Ok(vec![0])
    }
}
