//! Loading an archive into an empty log, behind a fence.
//!
//! Invariants of every [`Target`]:
//! - The fence is the stored [`Progress`]. It is there before anything is loaded, and only [`Target::lift`] removes it.
//! - Entries and the progress that counts them are stored together or not at all.
//! - Of two restores into one log, the one that began later goes on, and the other can change nothing more.

use foldline_model::Datum;
use serde::{Deserialize, Serialize};

use super::audit::{Row, WINDOW_ROWS};
use super::backup::{Content, Entry};
use super::sql::text;
use super::{LogError, TableLog, tail, versioned};
use crate::archive::ArchivedLog;
use crate::series::token;

/// The name of the setting that holds the fence.
const FENCE: &str = "restore";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The id of the archived log.
    pub origin: String,
    /// The archive's commits before this one have been loaded, and this many of its own entries.
    pub commit: u64,
    pub entries: usize,
    /// That commit's, which tells it from one in another archive of the same log.
    pub token: String,
}

impl Progress {
    pub fn at_start(archived: &ArchivedLog) -> Progress {
        Progress { origin: archived.id.clone(), ..Progress::default() }
    }

    /// For a restore that finds this one unfinished.
    pub fn resume(self, archived: &ArchivedLog) -> Result<Progress, LogError> {
        if self.origin == archived.id { Ok(self) } else { Err(another_archive()) }
    }
}

pub fn another_archive() -> LogError {
    LogError::Refused {
        message: "the log holds an unfinished restore from another archive".into(),
        hint: "finish that one with --from, or restore into a new log",
    }
}

pub fn not_empty(what: &str) -> LogError {
    LogError::Refused {
        message: format!("{what} is not empty, and a restore overwrites nothing"),
        hint: "restore into a new log: give another --data, `schema`, `table` or `topic`",
    }
}

pub fn overtaken() -> LogError {
    LogError::Refused { message: "a later restore has taken this log over".into(), hint: "run one at a time" }
}

/// A log behind its fence.
pub trait Target {
    fn load(&mut self, entries: Vec<Entry>, progress: &Progress) -> Result<(), LogError>;

    /// Deletes a class's audit rows from before `cutoff`. The record of that purge is among those that were loaded.
    fn forget(&mut self, class: &str, cutoff: i64) -> Result<(), LogError>;

    /// Opens the log to commands, with the events from the number `publish_from` on in its outbox, and counts those.
    fn lift(&mut self, publish_from: Option<i64>) -> Result<u64, LogError>;
}

#[derive(Serialize, Deserialize)]
struct Fence {
    /// The token of the run that holds it.
    holder: String,
    progress: Progress,
}

pub struct TableRestore {
    log: TableLog,
    holder: String,
    /// Whether entries keep their numbers, and the log its id. Positions in the archived log then hold in this one.
    keeps_places: bool,
}

impl TableLog {
    /// Fails while the log is being restored, or if a restore has made it another than the one that was opened.
    pub fn admit(&mut self) -> Result<(), LogError> {
        let (mut is_fenced, mut id) = (false, String::new());
        let query = "SELECT name, value FROM {foldline} WHERE name IN ('id', $1)";
        self.sql.run(query, &[Datum::text(FENCE)], &mut |row| match row[0] == Datum::text(FENCE) {
            true => is_fenced = true,
            false => id = text(row[1]),
        })?;
        match (is_fenced, id == self.id) {
            (true, _) => Err(LogError::Restoring),
            (false, true) => Ok(()),
            (false, false) => Err(LogError::Replaced(self.name.clone())),
        }
    }

    fn fence(&mut self) -> Result<Option<Fence>, LogError> {
        let fence = self.setting(FENCE)?.map(|stored| versioned::decode(stored.as_bytes())).transpose();
        let cause = |why| format!("the record of its restore cannot be read: {why}");
        fence.map_err(|why| LogError::Failed { log: self.name.clone(), cause: cause(why), may_pass: false })
    }

    fn set_fence(&mut self, holder: &str, progress: &Progress) -> Result<(), LogError> {
        let fence = Fence { holder: holder.into(), progress: progress.clone() };
        self.set(FENCE, &String::from_utf8_lossy(&versioned::encode(fence)))
    }

    fn insert_numbered_audit(&mut self, rows: &[(i64, Row)]) -> Result<(), LogError> {
        let statement = "INSERT INTO {audit} VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)";
        let values = rows.iter().flat_map(|(seq, row)| [Datum::Int(*seq)].into_iter().chain(row.values()));
        self.sql.run_each(statement, 1 + Row::COLUMNS.len(), &values.collect::<Vec<_>>(), &mut |_, _| {})
    }
}

impl TableRestore {
    /// Fences an empty log, or takes over the unfinished restore in it.
    pub fn begin(mut log: TableLog, archived: &ArchivedLog) -> Result<(TableRestore, Progress), LogError> {
        let holder = token();
        let progress = log.transaction(|log| {
            let progress = match (log.fence()?, log.cut()?) {
                (Some(fence), _) => fence.progress.resume(archived)?,
                (None, cut) if cut.events > 0 || cut.audit > 0 => return Err(not_empty(&log.name)),
                (None, _) => {
                    // Never the id that it has: by that, a writer which is running sees that its salt is wrong.
                    log.set("id", &if archived.is_table { archived.id.clone() } else { token() + &token() })?;
                    log.set("salt", &archived.salt)?;
                    Progress::at_start(archived)
                }
            };
            log.set_fence(&holder, &progress).map(|()| progress)
        })?;
        Ok((TableRestore { log, holder, keeps_places: archived.is_table }, progress))
    }

    /// A transaction in which the fence is still this run's.
    fn fenced(&mut self, work: impl FnOnce(&mut TableLog, &str) -> Result<(), LogError>) -> Result<(), LogError> {
        self.log.transaction(|log| match log.fence()? {
            Some(fence) if fence.holder == self.holder => work(log, &self.holder),
            _ => Err(overtaken()),
        })
    }
}

impl Target for TableRestore {
    fn load(&mut self, entries: Vec<Entry>, progress: &Progress) -> Result<(), LogError> {
        let keeps_places = self.keeps_places;
        self.fenced(|log, holder| {
            let (mut last, mut events, mut rows) = (log.cut()?, Vec::new(), Vec::new());
            for Entry { offset, content, .. } in entries {
                let number = |last: &mut i64| {
                    *last = if keeps_places { offset + 1 } else { *last + 1 };
                    *last
                };
                match content {
                    Content::Event(event) => events.push(super::Event { seq: number(&mut last.events), ..event }),
                    Content::Audit(row) => rows.push((number(&mut last.audit), row)),
                }
            }
            log.insert_events(&events.iter().collect::<Vec<_>>())?;
            log.insert_numbered_audit(&rows)?;
            log.set_fence(holder, progress)
        })?;
        tail::ring();
        Ok(())
    }

    fn forget(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        // The last row stays for a later purge, so that its number is not given out again.
        let last = self.log.cut()?.audit;
        let statement = "DELETE FROM {audit} WHERE class = $1 AND recorded_at < $2 AND seq >= $3 AND seq < $4";
        (1..last).step_by(WINDOW_ROWS as usize).try_for_each(|from| {
            let [time, from, to] = [cutoff, from, last.min(from + WINDOW_ROWS)].map(Datum::Int);
            self.fenced(|log, _| {
                log.note_cutoff(class, cutoff, 0)?;
                log.sql.execute(statement, &[Datum::text(class), time, from, to]).map(drop)
            })
        })
    }

    fn lift(&mut self, publish_from: Option<i64>) -> Result<u64, LogError> {
        publish_from.map(|first| self.log.publish_again(first)).transpose()?;
        let unpublished = self.log.backlog()?.events as u64;
        self.fenced(|log, _| {
            let last = log.cut()?;
            log.sql.number_after("events", "global_seq", last.events)?;
            log.sql.number_after("audit", "seq", last.audit)?;
            log.sql.execute("DELETE FROM {foldline} WHERE name = $1", &[Datum::text(FENCE)]).map(drop)
        })?;
        Ok(unpublished)
    }
}
