//! Feeds an archiver from a log in tables, whose events and audit rows become two topics of one partition.
//!
//! Each round copies up to one moment of the log. So, unless a round is too large for one commit, the archive has a
//! command's events if and only if it has its audit row.

use std::sync::Arc;
use std::time::Duration;

use foldline_model::records::{Origin, Position, Positions, Records};
use foldline_plan::log::{Archiving, Database};
use foldline_stores::Patience;
use foldline_stores::archive::{self, ArchivedLog};
use foldline_stores::log::backup::{AUDIT, EVENTS, Entry};
use foldline_stores::log::{Log, LogError, Opening, TableLog};
use foldline_stores::position::{Offsets, TopicPosition};

use super::Archived;
use super::archiver::{Archiver, unwritable};
use crate::Error;

const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

struct Reader<'a> {
    log: TableLog,
    /// How far it has been read.
    at: Offsets,
    patience: &'a Patience,
}

/// Fails unless the log is still the one that was read up to `at`.
fn verify(log: &mut TableLog, at: &Offsets) -> Result<(), LogError> {
    log.admit()?;
    for (topic, at) in at {
        if !log.reaches(topic, at)? {
            return Err(LogError::Refused {
                message: format!(
                    "{} has gone back: its `{topic}` no longer has the archived row {}",
                    log.name, at.next[0]
                ),
                hint: "restore it from the archive, which has more; or give it a new `archive`",
            });
        }
    }
    Ok(())
}

fn records(topic: &str, entries: &[Entry]) -> Result<Records, Error> {
    let messages = entries.iter().map(Entry::to_message).collect::<Result<Vec<_>, _>>()?;
    let positions = entries.iter().map(|entry| Position { partition: 0, number: entry.offset as u64 });
    let origin = Arc::new(Origin { file: topic.into(), ..Origin::default() });
    Ok(Records::new(origin, archive::columns(&messages).map_err(unwritable)?, Positions::Each(positions.collect())))
}

impl Reader<'_> {
    /// Asks through a new connection after a failure, which may lead to another server.
    fn ask<T>(&mut self, work: impl Fn(&mut TableLog) -> Result<T, LogError>) -> Result<T, LogError> {
        let (subject, mut has_failed) = (self.log.name.clone(), false);
        self.patience.retry(&subject, LogError::may_pass, || {
            std::mem::replace(&mut has_failed, true).then(|| self.log.recover()).transpose()?;
            verify(&mut self.log, &self.at)?;
            work(&mut self.log)
        })
    }

    /// Copies what the log has now. If it is told to stop, it does so at the first commit.
    fn round(&mut self, archiver: &mut Archiver) -> Result<(), Error> {
        let cut = self.ask(TableLog::cut)?;
        archiver.log.iter_mut().for_each(|log| log.unpublished_from = Some(cut.unpublished_from));
        for topic in [EVENTS, AUDIT] {
            while let offsets = (self.at[topic].next[0]..cut.end_of(topic))
                && !offsets.is_empty()
                && let entries @ [.., last] = &self.ask(|log| log.entries(topic, offsets.clone()))?[..]
            {
                archiver.add(&records(topic, entries)?)?;
                self.at.entry(topic.into()).and_modify(|at| {
                    (at.next[0], at.last_time) = (last.offset + 1, Some(last.time));
                    at.messages[0] += entries.len() as u64;
                });
                archiver.reach(self.at.clone());
                if archiver.is_full() {
                    archiver.commit()?;
                    if self.patience.is_stopping() {
                        return Ok(());
                    }
                }
            }
        }
        archiver.reach(self.at.clone());
        archiver.commit()
    }
}

pub(super) fn copy(
    source: &str,
    database: &Database,
    archiving: &Archiving,
    patience: &Patience,
) -> Result<Archived, Error> {
    let open = || {
        let mut log = TableLog::open(database, Opening::Source)?;
        if !log.is_own {
            let message = format!("{database} was not made by Foldline, so its archive could not be restored");
            return Err(LogError::Refused {
                message,
                hint: "remove `archive`, and back the table up with PostgreSQL's tools",
            });
        }
        log.admit().map(|()| log)
    };
    let log = patience.retry("the log", LogError::may_pass, open)?;
    let (id, salt) = (log.id().into(), log.salt().into());
    let archived = ArchivedLog { id, salt, events: EVENTS.into(), is_table: true, ..ArchivedLog::default() };
    let mut archiver = Archiver::open(source, archiving, Some(archived), patience)?;
    let mut at = archiver.at.clone();
    for topic in [EVENTS, AUDIT] {
        at.entry(topic.into()).or_insert_with(|| TopicPosition::at_start(log.id().into(), vec![0]));
    }
    let (mut reader, mut goes_on) = (Reader { log, at, patience }, patience.is_endless());
    reader.round(&mut archiver)?;
    // A last round follows the signal to stop.
    while goes_on {
        goes_on = patience.sleep(archiving.interval.max(SHORTEST_PAUSE));
        reader.round(&mut archiver)?;
    }
    Ok(archiver.done)
}
