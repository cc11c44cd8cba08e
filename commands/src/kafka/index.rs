//! A copy of one partition on the local disk, in which a stream can be looked up. It also holds the snapshots.
//!
//! Invariant: it has exactly the committed events below its offset. It can be deleted at any time that no
//! process has it open, and is then filled again from the archive and the topic.

use std::ops::ControlFlow::{Break, Continue};

use arrow::array::AsArray;
use foldline_model::records::Records;
use foldline_sources::kafka::KafkaSource;
use foldline_sources::{Connector, Piece, SourceError};
use foldline_stores::kafka::TIMEOUT;
use foldline_stores::log::{Event, Group, LogError, Opening, TableLog, tail};
use foldline_stores::position::Mark;

use super::Topic;

const OFFSET: &str = "offset";

pub(super) struct Index {
    pub log: TableLog,
    partition: usize,
}

fn refusal(error: SourceError) -> LogError {
    match error {
        SourceError::Kafka(error) => error.into(),
        SourceError::Expired { topic, partition, offsets } => LogError::Refused {
            message: format!(
                "offsets {} to {} of `{topic}`, partition {partition}, have been deleted, and commands need every event",
                offsets.start,
                offsets.end - 1
            ),
            hint: "name an `archive` that has them, or bring the --data folder of an earlier writer",
        },
        other => {
            LogError::Failed { log: "the log's topic or archive".into(), cause: other.to_string(), may_pass: false }
        }
    }
}

impl Index {
    pub fn open(topic: &Topic, partition: usize) -> Result<Index, LogError> {
        let path = topic.plan.data.join("index").join(format!("{}-{partition}.sqlite", topic.id));
        TableLog::open_file(&path, false, Opening::Writer { has_outbox: false }).map(|log| Index { log, partition })
    }

    /// The first offset that it has not seen.
    pub fn offset(log: &mut TableLog) -> Result<i64, LogError> {
        Ok(log.setting(OFFSET)?.and_then(|offset| offset.parse().ok()).unwrap_or(0))
    }

    /// `events` are all that lie between its offset and `next`. Another handle may have added some of them.
    pub fn add<'a>(
        &mut self,
        events: impl Iterator<Item = &'a Event>,
        snapshots: &Group,
        next: i64,
    ) -> Result<(), LogError> {
        self.log.transaction(|log| {
            let offset = Index::offset(log)?;
            log.insert_events(&events.filter(|event| event.seq > offset).collect::<Vec<_>>())?;
            log.insert_snapshots(snapshots)?;
            log.set(OFFSET, &offset.max(next).to_string())
        })?;
        tail::ring();
        Ok(())
    }

    fn add_records(&mut self, topic: &Topic, records: &Records) -> Result<(), LogError> {
        let read = |(row, value): (usize, Option<&[u8]>)| {
            let position = records.position(row);
            let event = Event::from_message(position.number as i64 + 1, value.unwrap_or_default());
            let is_home = |event: &Event| crate::logs::partition(&event.stream.id, topic.partitions) == self.partition;
            event
                .and_then(|event| if is_home(&event) { Ok(event) } else { Err("it is in the wrong partition".into()) })
                .map_err(|why| {
                    let message =
                        format!("the message at {} is not an event of this log: {why}", records.origin.place(position));
                    LogError::Refused { message, hint: "give the log a topic that only its commands write" }
                })
        };
        let events: Vec<_> =
            records.batch.column(3).as_binary::<i32>().iter().enumerate().map(read).collect::<Result<_, _>>()?;
        self.add(events.iter(), &Group::default(), events.last().map_or(0, |last| last.seq))
    }

    /// Reads to the partition's end. With `waits`, that is past the transactions that are open now.
    pub fn catch_up(&mut self, topic: &Topic, waits: bool) -> Result<(), LogError> {
        let until = (if waits { &topic.far_sighted } else { &topic.client }).extent(&topic.topics.names, TIMEOUT)?;
        let (offset, end) = (Index::offset(&mut self.log)?, &until[topic.name()]);
        if end.id != topic.id || end.next.len() != topic.partitions || (waits && end.next[self.partition] < offset) {
            let message = format!("the topic `{}` has been replaced, cut short or given more partitions", topic.name());
            return Err(LogError::Refused { message, hint: "see what has become of it before you start again" });
        }
        let end = end.next[self.partition];
        if offset >= end {
            return Ok(());
        }
        // The other partitions start and end where they are now.
        let mut until = topic.client.extent(&topic.topics.names, TIMEOUT)?;
        let mut from = until.clone();
        from.values_mut().for_each(|from| from.next[self.partition] = offset);
        until.values_mut().for_each(|until| until.next[self.partition] = end);
        let (mut source, mut outcome) =
            (KafkaSource::unparsed(&topic.source, &topic.topics, from).map_err(refusal)?, Ok(()));
        let read = source.read(&[Mark::Offsets(until)], &mut |piece| {
            if let Piece::Chunk(mut chunk) = piece {
                outcome = chunk.batches.try_for_each(|records| self.add_records(topic, &records.map_err(refusal)?));
            }
            if outcome.is_ok() { Continue(()) } else { Break(()) }
        });
        read.map_err(refusal).and(outcome)?;
        self.add([].into_iter(), &Group::default(), end)
    }
}
