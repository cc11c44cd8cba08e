//! Reads from the brokers.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use arrow::array::AsArray;
use foldline_stores::kafka::{Event, Session};
use foldline_stores::position::{Offsets, distance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::KafkaSource;
use super::batch::Batch;
use crate::{Piece, SourceError, Take};

/// How long to wait for a message before looking whether the run is to stop.
const WAIT: Duration = Duration::from_millis(100);
/// Messages that arrive within this time are handed over together.
const LINGER: Duration = Duration::from_millis(4);
/// A read that has an end, and gets nothing for this long, finds out why.
const SILENCE: Duration = Duration::from_secs(10);

/// What has arrived and has not been handed over.
struct Arrived {
    /// These are by the topic's position, and then by partition.
    batches: Vec<Batch>,
    next: Vec<Vec<i64>>,
    messages: Vec<Vec<u64>>,
    ends: Vec<Vec<i64>>,
    /// How handing over has gone. After a break or an error, nothing more is.
    outcome: Result<ControlFlow<()>, SourceError>,
}

impl Arrived {
    fn goes_on(&self) -> bool {
        matches!(self.outcome, Ok(ControlFlow::Continue(())))
    }
}

impl KafkaSource {
    fn hand_over(&mut self, arrived: &mut Arrived, take: Take) -> Result<ControlFlow<()>, SourceError> {
        let (before, mut all, mut times) = (self.at.clone(), Vec::new(), Vec::new());
        for (index, (topic, batch)) in self.topics.names.iter().zip(&mut arrived.batches).enumerate() {
            if let Some(at) = self.at.get_mut(topic) {
                at.next.clone_from(&arrived.next[index]);
                at.messages.clone_from(&arrived.messages[index]);
            }
            if batch.len() > 0 {
                let (records, more) = batch.take();
                if let Some((survey, expander)) =
                    self.survey.as_mut().filter(|own| !own.is_satisfied()).zip(self.expander.as_ref())
                {
                    let sent = records.batch.column(3).as_binary::<i32>();
                    let decoded = expander.decode(sent)?.map(|decoded| decoded.0);
                    survey.observe(
                        &format!("the topic `{topic}`"),
                        &[],
                        decoded.as_ref().unwrap_or(sent).iter().flatten(),
                    )?;
                }
                all.push(Ok(records));
                times.extend(more);
            }
        }
        if !all.is_empty() {
            let chunk = crate::Chunk { times, ..self.chunk(all.into_iter(), distance(&before, &self.at)) };
            if take(Piece::Chunk(chunk)).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(if before == self.at { ControlFlow::Continue(()) } else { take(self.reached()) })
    }

    /// Returns `None` if the topics must be looked at again first.
    pub(super) fn consume(
        &mut self,
        until: Option<&Offsets>,
        take: Take,
    ) -> Result<Option<ControlFlow<()>>, SourceError> {
        let (watch, names) = (self.watch.clone(), self.topics.names.clone());
        let failed = |code| {
            watch
                .client
                .context()
                .failed(format!("read `{}`", names.join("`, `")), &KafkaError::MessageConsumption(code))
        };
        let ends = |topic: &String| {
            (0..self.at[topic].next.len()).map(|partition| self.wanted(topic, partition, until).end).collect()
        };
        let mut arrived = Arrived {
            batches: self.origins.iter().map(Batch::new).collect(),
            next: names.iter().map(|topic| self.at[topic].next.clone()).collect(),
            messages: names.iter().map(|topic| self.at[topic].messages.clone()).collect(),
            ends: names.iter().map(ends).collect(),
            outcome: Ok(ControlFlow::Continue(())),
        };
        let mut open: Vec<_> = arrived
            .next
            .iter()
            .enumerate()
            .flat_map(|(topic, next)| (0..next.len()).map(move |partition| (topic, partition)))
            .collect();
        open.retain(|&(topic, partition)| arrived.next[topic][partition] < arrived.ends[topic][partition]);
        let mut session = Session::new(&watch.client, &names).map_err(failed)?;
        open.iter()
            .try_for_each(|&(topic, partition)| session.start(topic, partition, arrived.next[topic][partition]))
            .map_err(failed)?;

        let (mut heard, mut handed_over) = (Instant::now(), Instant::now());
        while !open.is_empty() {
            let (mut has_heard, mut was_full, mut failure) = (false, false, None);
            let is_holding = arrived.batches.iter().any(|batch| batch.len() > 0);
            let wait = if is_holding { LINGER.saturating_sub(handed_over.elapsed()) } else { WAIT };
            session.serve(wait, |topic, partition, event| {
                let (end, goes_on) = (arrived.ends[topic][partition], failure.is_none() && arrived.goes_on());
                let next = &mut arrived.next[topic][partition];
                has_heard = true;
                match event {
                    _ if !goes_on => {}
                    Event::Message(offset, message) if (*next..end).contains(&offset) => {
                        *next = offset + 1;
                        arrived.messages[topic][partition] += 1;
                        arrived.batches[topic].push(partition, offset, &message);
                        if arrived.batches[topic].is_full() {
                            (arrived.outcome, was_full) = (self.hand_over(&mut arrived, take), true);
                        }
                    }
                    Event::Message(offset, _) | Event::End(offset) => *next = offset.min(end).max(*next),
                    Event::Failed(code) => failure = Some(code),
                }
            });
            for (topic, partition) in open.extract_if(.., |(topic, partition)| {
                arrived.next[*topic][*partition] >= arrived.ends[*topic][*partition]
            }) {
                session.stop(topic, partition);
            }
            heard = if has_heard { Instant::now() } else { heard };
            handed_over = if was_full { Instant::now() } else { handed_over };
            let must_look = failure.is_some()
                || watch.has_changed.load(Ordering::Acquire)
                || (until.is_some() && heard.elapsed() > SILENCE);
            if arrived.goes_on() && (open.is_empty() || must_look || !has_heard || handed_over.elapsed() >= LINGER) {
                (arrived.outcome, handed_over) = (self.hand_over(&mut arrived, take), Instant::now());
            }
            if !arrived.goes_on() {
                return arrived.outcome.map(Some);
            }
            if self.patience.is_stopping() {
                return Ok(Some(ControlFlow::Break(())));
            }
            if let Some(code) = failure.filter(|code| *code != RDKafkaErrorCode::AutoOffsetReset) {
                Some(failed(code)).filter(|error| !error.may_pass()).map_or(Ok(()), Err)?;
            }
            if must_look && !open.is_empty() {
                failure.map(|_| self.patience.sleep(WAIT));
                return Ok(None);
            }
        }
        Ok(Some(ControlFlow::Continue(())))
    }
}
