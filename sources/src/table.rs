//! The `log` source, where the log is a table: embedded, or in PostgreSQL.
//!
//! Its position is the `global_seq` of the last event read, as the offset of a topic with one partition.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use foldline_model::json::Members;
use foldline_model::records::{Origin, Position, Positions, Records};
use foldline_model::types::{self, BIGINT};
use foldline_model::{Arena, Datum, Row, columns};
use foldline_plan::log::Database;
use foldline_plan::source::{Medium, Source};
use foldline_stores::Patience;
use foldline_stores::log::backup::EVENTS as TOPIC;
use foldline_stores::log::{Log, LogError, Opening, TableLog, tail};
use foldline_stores::position::{Mark, Offsets, TopicPosition};
use parking_lot::Mutex;

use crate::{BATCH_ROWS, Chunk, Connector, Piece, SourceError, Take, Watch};

/// The envelope's names for columns of the table, each with that column's position in [`tail::COLUMNS`].
const ALIASES: [(&str, usize); 2] = [("aggregate_id", 1), ("schema_version", 4)];
/// Members of the metadata that are columns too.
const MEMBERS: [&str; 4] = ["actor", "causation_id", "command_id", "correlation_id"];
const METADATA: usize = 6;
const OCCURRED_AT: usize = 7;
const BATCH_BYTES: usize = 16 << 20;
/// Events that come within this time of a read are read together.
const LINGER: Duration = Duration::from_millis(3);
/// How often another process's appends are looked for, after the last one and after a quiet second.
const POLLS: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(10)];
/// A transaction that holds up the reader for this long is reported.
const SLOW: Duration = Duration::from_secs(5);

/// A connection that is made anew after a failure.
struct Link {
    log: TableLog,
    has_failed: bool,
}

impl Link {
    fn open(database: &Database) -> Result<Link, LogError> {
        TableLog::open(database, Opening::Source).map(|log| Link { log, has_failed: false })
    }

    fn ask<T>(&mut self, work: impl FnOnce(&mut TableLog) -> Result<T, LogError>) -> Result<T, LogError> {
        let outcome = self.has_failed.then(|| self.log.recover()).transpose().and_then(|_| work(&mut self.log));
        self.has_failed = outcome.is_err();
        outcome
    }
}

fn offsets(at: TopicPosition) -> Offsets {
    [(TOPIC.into(), at)].into()
}

fn end(log: &mut TableLog) -> Result<Offsets, LogError> {
    Ok(offsets(TopicPosition {
        id: log.id().into(),
        first: vec![0],
        next: vec![log.head()?],
        ..TopicPosition::default()
    }))
}

/// Fails unless `at` is a place in this log.
fn verify(log: &mut TableLog, at: &TopicPosition) -> Result<(), LogError> {
    let cause = match at.last_time {
        _ if at.id != log.id() => "it is a new one".into(),
        Some(time) if !log.continues(at.next[0], time)? => format!("it no longer has event {}", at.next[0]),
        _ => return Ok(()),
    };
    Err(another_log(&log.name, &cause))
}

fn another_log(name: &str, cause: &str) -> LogError {
    let message = format!("{name} is not the log that was read so far: {cause}");
    LogError::Refused { message, hint: "run with --rebuild to make the tables anew from it" }
}

/// Fails if a log's position is in another topic, or another kind of log. Its tables may have events that this one lacks.
pub(crate) fn verify_unmoved(source: &Source, from: &Offsets) -> Result<(), LogError> {
    let topic = if let Medium::Kafka(topics) = &source.medium { &topics.names[0] } else { TOPIC };
    match source.is_log && !from.is_empty() && !from.contains_key(topic) {
        true => Err(another_log(&format!("the source `{}`", source.name), "that was kept elsewhere")),
        false => Ok(()),
    }
}

pub(crate) struct TableSource {
    link: Link,
    watch: Arc<TableWatch>,
    origin: Arc<Origin>,
    /// The columns that the envelope reads beside the table's own.
    added: Arc<[String]>,
    at: TopicPosition,
    patience: Patience,
    /// An aggregate id, if no other's events are needed.
    only: Option<String>,
}

impl TableSource {
    pub fn connect(
        source: &Source,
        database: &Database,
        from: &Offsets,
        is_rebuild: bool,
        patience: &Patience,
    ) -> Result<TableSource, SourceError> {
        let subject = database.to_string();
        let open = || patience.retry(&subject, LogError::may_pass, || Link::open(database));
        let (mut link, watched) = (open()?, Mutex::new(open()?));
        let known = tail::COLUMNS.into_iter().chain(ALIASES.map(|alias| alias.0)).chain(MEMBERS);
        let known: Vec<_> = known.map(str::to_string).collect();
        let mismatch = |problem| SourceError::Mismatch {
            name: source.name.clone(),
            file: subject.clone(),
            problem: Box::new(problem),
        };
        let read = source.needs.select(&known).map_err(mismatch)?;

        if link.ask(|log| log.first_after(i64::MIN))?.is_some_and(|first| first.0 < 1) {
            let message = format!("{subject} has a global_seq below 1");
            return Err(LogError::Refused { message, hint: "number its events from 1" }.into());
        }
        let at = from.get(TOPIC).filter(|_| !is_rebuild).cloned();
        let at = at.unwrap_or_else(|| TopicPosition::at_start(link.log.id().into(), vec![0]));
        link.ask(|log| verify(log, &at))?;
        Ok(TableSource {
            watch: Arc::new(TableWatch { link: watched, subject, patience: patience.clone() }),
            origin: Arc::new(Origin { source: source.name.clone(), file: TOPIC.into(), ..Origin::default() }),
            added: read
                .into_iter()
                .filter(|&column| column >= tail::COLUMNS.len())
                .map(|column| known[column].clone())
                .collect(),
            at,
            patience: patience.clone(),
            link,
            only: None,
        })
    }

    fn reached(&self) -> Piece {
        Piece::Reached(Mark::Offsets(offsets(self.at.clone())))
    }

    /// The next events as packed rows, and whether an open transaction holds up further ones.
    fn fetch(&mut self, until: i64, limit: usize) -> Result<(Vec<Row>, bool), LogError> {
        self.patience.retry(&self.watch.subject, LogError::may_pass, || {
            let (mut rows, mut buffer, mut bytes) = (Vec::new(), Vec::new(), 0);
            let mut take = |row: &[Datum]| {
                if bytes < BATCH_BYTES {
                    bytes += rows.push_mut(Row::pack_with(&mut buffer, row.iter().copied())).len();
                }
            };
            let is_new_link = self.link.has_failed;
            let is_blocked = self.link.ask(|log| {
                is_new_link.then(|| verify(log, &self.at)).transpose()?;
                log.tail(self.at.next[0], until, limit, &mut take)
            })?;
            Ok((rows, is_blocked))
        })
    }

    fn chunk(&mut self, rows: Vec<Row>) -> Chunk {
        let number = |value: Datum| value.as_exact().unwrap_or_default() as i64;
        let (size, last) = (rows.len() as u64, &rows[rows.len() - 1]);
        (self.at.next[0], self.at.last_time) = (number(last.get(0)), Some(number(last.get(OCCURRED_AT))));
        self.at.messages[0] += size;
        let times: Vec<_> = rows.iter().map(|row| number(row.get(OCCURRED_AT)) / 1000).collect();
        let times = times.chunk_by(i64::eq).map(|same| (same[0], same.len() as u32)).collect();
        let (origin, added) = (self.origin.clone(), self.added.clone());
        Chunk { times, ..Chunk::new(std::iter::once_with(move || records(origin, &added, &rows)), size) }
    }

    fn read_one(&mut self, id: &str, until: i64, take: Take) -> Result<ControlFlow<()>, SourceError> {
        let mut numbers = self.link.ask(|log| log.numbers_of(id))?;
        numbers.retain(|number| (self.at.next[0] + 1..=until).contains(number));
        for numbers in numbers.chunks(BATCH_ROWS / 16) {
            let mut rows = Vec::new();
            self.link.ask(|log| log.pick(numbers, &mut |row| rows.push(Row::pack(row.iter().copied()))))?;
            rows.sort_by_key(|row| row.get(0).as_exact());
            if !rows.is_empty() && take(Piece::Chunk(self.chunk(rows))).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        self.at.next[0] = self.at.next[0].max(until);
        Ok(take(self.reached()))
    }

    fn read_until(&mut self, until: i64, take: Take) -> Result<ControlFlow<()>, SourceError> {
        if let Some(id) = self.only.clone() {
            return self.read_one(&id, until, take);
        }
        let (mut heard, mut moved, mut limit) = (0, Instant::now(), BATCH_ROWS);
        let slow = format!("reading {}", self.watch.subject);
        let mut flow = take(self.reached());
        while flow.is_continue() && self.at.next[0] < until && !self.patience.is_stopping() {
            let began = Instant::now();
            let (rows, is_blocked) = self.fetch(until, limit)?;
            let (count, bytes) = (rows.len(), rows.iter().map(|row| row.len()).sum::<usize>());
            if count > 0 {
                self.patience.note_recovery(&slow);
                (moved, limit) = (began, (BATCH_BYTES * count / bytes).clamp(1, BATCH_ROWS));
                flow = take(Piece::Chunk(self.chunk(rows)));
                flow = if flow.is_continue() { take(self.reached()) } else { flow };
            } else if is_blocked {
                limit = 1;
                if moved.elapsed() > SLOW {
                    self.patience
                        .note_trouble(&slow, &"it waits for a transaction that may still add an earlier event");
                }
            } else if until < i64::MAX {
                break;
            }
            if count < limit && (until == i64::MAX || is_blocked) {
                std::thread::sleep(LINGER.saturating_sub(began.elapsed()) * u32::from(count > 0));
                tail::listen(&mut heard, POLLS[usize::from(moved.elapsed().as_secs() > 0)]);
            }
        }
        Ok(flow)
    }
}

fn records(origin: Arc<Origin>, added: &[String], rows: &[Row]) -> Result<Records, SourceError> {
    let arena = Arena::default();
    let values = columns::transpose(rows.iter().map(|row| &**row), tail::COLUMNS.len(), &arena);
    let build = || {
        let mut built: Vec<(&str, ArrayRef)> = Vec::new();
        for (name, values) in tail::COLUMNS.into_iter().zip(&values) {
            let data_type = match name {
                "global_seq" | "version" => BIGINT,
                "occurred_at" => types::timestamp(),
                "payload" | "metadata" => DataType::Binary,
                _ => types::TEXT,
            };
            built.push((name, columns::build(values, &data_type)?));
        }
        for name in added {
            let member = foldline_model::expr::Unary::JsonMember(Members::as_text(std::slice::from_ref(name)));
            let members =
                values[METADATA].iter().map(|text| Some(member.apply(*text, &arena)).filter(|own| !own.is_error()));
            built.push(match ALIASES.iter().find(|alias| alias.0 == name) {
                Some((_, column)) => (name, built[*column].1.clone()),
                None => {
                    (name, columns::build(arena.collect(members.map(|own| own.unwrap_or(Datum::Null))), &types::TEXT)?)
                }
            });
        }
        let fields: Vec<_> = built.iter().map(|(name, array)| types::field(*name, array.data_type().clone())).collect();
        RecordBatch::try_new(Arc::new(Schema::new(fields)), built.into_iter().map(|column| column.1).collect())
    };
    let batch =
        build().map_err(|cause| SourceError::Unreadable { file: origin.source.clone(), cause: cause.to_string() })?;
    let place = |seq: &Datum| Position { partition: 0, number: seq.as_exact().unwrap_or_default() as u64 };
    Ok(Records::new(origin, batch, Positions::Each(values[0].iter().map(place).collect())))
}

impl Connector for TableSource {
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError> {
        Ok(vec![Mark::Offsets(self.patience.retry(&self.watch.subject, LogError::may_pass, || self.link.ask(end))?)])
    }

    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError> {
        for mark in marks {
            let Mark::Offsets(until) = mark else { continue };
            let Some(until) = until.get(TOPIC).filter(|until| until.id == self.link.log.id()) else { continue };
            // A place that an earlier run has read up to needs no waiting for, unless the log has gone back since.
            if until.last_time.is_some() && self.link.ask(|log| Ok(verify(log, until).is_ok()))? {
                self.link.log.note_settled(until.next[0]);
            }
            if self.read_until(until.next[0], take)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn follow(&mut self, take: Take) -> Result<(), SourceError> {
        self.read_until(i64::MAX, take).map(drop)
    }

    fn watch(&self) -> Option<Arc<dyn Watch>> {
        Some(self.watch.clone())
    }

    fn narrow(&mut self, aggregate_id: &str) {
        self.only = (self.link.log.is_own && !aggregate_id.contains('\0')).then(|| aggregate_id.into());
    }
}

struct TableWatch {
    link: Mutex<Link>,
    subject: String,
    patience: Patience,
}

impl Watch for TableWatch {
    fn ends(&self) -> Option<Offsets> {
        let ends = self.link.lock().ask(end);
        match &ends {
            Ok(_) => self.patience.note_recovery(&self.subject),
            Err(error) => self.patience.note_trouble(&self.subject, error),
        }
        ends.ok()
    }

    fn time_after(&self, offsets: &Offsets) -> Option<i64> {
        let seq = offsets.get(TOPIC).map_or(0, |at| at.next[0]);
        self.link.lock().ask(|log| log.first_after(seq)).ok()?.map(|first| first.1 / 1000)
    }
}
