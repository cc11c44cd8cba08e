//! Loads a log's archive into a new log, commit by commit. What keeps that exact is in [`foldline_stores::log::restore`].

use std::sync::Arc;
use std::time::Duration;

use foldline_plan::Plan;
use foldline_plan::files::Location;
use foldline_plan::source::Source;
use foldline_stores::archive::{Archive, ArchivedLog, Commit};
use foldline_stores::log::LogError;
use foldline_stores::log::backup::{Content, Entry};
use foldline_stores::log::restore::{Progress, Target, another_archive};
use foldline_stores::{Patience, Store, block_on};
use serde::Serialize;

use super::compare::Agreement;
use super::kept::{Kept, begin_restore};
use super::survey::Survey;
use super::{Finding, RecoveryError, Report, Totals};

/// Of one transaction in the new log.
const BATCH_ENTRIES: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;
const POLL: Duration = Duration::from_millis(250);

#[derive(Debug, Default, Serialize)]
pub struct Restored {
    pub source: String,
    /// The archive's last commit that has been loaded, and when that was made.
    pub commit: u64,
    pub archived_at: String,
    /// Whether it still takes no command. What follows is known only once it does.
    pub is_fenced: bool,
    #[serde(flatten)]
    pub totals: Option<Totals>,
    /// The events in its outbox.
    pub unpublished: u64,
    /// Whether positions in the archived log hold in this one, and so its checkpoints and its archive.
    pub keeps_positions: bool,
}

struct Restore<'a> {
    archive: &'a Archive,
    target: Box<dyn Target>,
    progress: Progress,
    /// The last commit that has been seen, which may not have been loaded yet.
    latest: Commit,
    archived: ArchivedLog,
    patience: &'a Patience,
}

fn refused(message: String, hint: &'static str) -> RecoveryError {
    RecoveryError::Refused { message, hint }
}

fn log_of(archive: &Archive, commit: &Commit) -> Result<ArchivedLog, RecoveryError> {
    let message = || format!("{} is not the archive of a log", archive.0.store.location(""));
    commit.log.clone().ok_or_else(|| refused(message(), "name the folder that `foldline archive` has written for one"))
}

impl Restore<'_> {
    /// A commit's entries with their sizes, always in the same order: events before audit rows.
    fn entries(&self, commit: &Commit) -> Result<Vec<(Entry, usize)>, RecoveryError> {
        let mut entries = Vec::new();
        for file in &commit.files {
            for message in self.archive.messages(file)? {
                let entry = Entry::from_message(file.topic == self.archived.events, &message).map_err(|why| {
                    self.archive.0.damaged(&file.path, format!("offset {} cannot be read: {why}", message.offset))
                })?;
                entries.push((entry, message.value.len()));
            }
        }
        // Kafka has a topic for each class, and a table is purged in the belief that its rows are in the order of time.
        entries.sort_by_key(|(entry, _)| match entry.content {
            Content::Event(_) => (0, entry.partition as i64, entry.offset),
            Content::Audit(_) => (1, if self.archived.is_table { 0 } else { entry.time }, entry.offset),
        });
        Ok(entries)
    }

    fn is_purged(&self, entry: &Entry) -> bool {
        let Content::Audit(row) = &entry.content else { return false };
        self.archived.purged.get(&row.class).is_some_and(|cutoff| row.recorded_at < *cutoff)
    }

    /// Loads what is left of a commit, unless it is told to stop.
    fn load(&mut self, number: u64) -> Result<(), RecoveryError> {
        let commit = block_on(self.archive.commit(number))?;
        if number != self.progress.commit {
            self.progress =
                Progress { commit: number, entries: 0, token: commit.token.clone(), ..self.progress.clone() };
        } else if commit.token != self.progress.token {
            return Err(another_archive().into());
        }
        let mut entries = self.entries(&commit)?.into_iter().skip(self.progress.entries);
        while entries.len() > 0 && !self.patience.is_stopping() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < BATCH_ENTRIES
                && bytes < BATCH_BYTES
                && let Some((entry, size)) = entries.next()
            {
                self.progress.entries += 1;
                // A table's last audit row is always loaded, so that its number is not given out again.
                if !self.is_purged(&entry) || (self.archived.is_table && entries.len() == 0) {
                    batch.push(entry);
                    bytes += size;
                }
            }
            self.target.load(batch, &self.progress)?;
            tracing::debug!(commit = number, entries = self.progress.entries, "loaded");
        }
        Ok(())
    }

    /// Loads the commits from the number `next` on, until the archive has no more or it is told to stop.
    /// Says whether there were any.
    fn catch_up(&mut self, mut next: u64) -> Result<bool, RecoveryError> {
        let first = next;
        while let last = block_on(self.archive.last(next - 1))?
            && last >= next
            && !self.patience.is_stopping()
        {
            self.latest = block_on(self.archive.commit(last))?;
            self.archived = log_of(self.archive, &self.latest)?;
            self.progress.clone().resume(&self.archived)?;
            while next <= last && !self.patience.is_stopping() {
                self.load(next)?;
                next += 1;
            }
        }
        Ok(next > first)
    }

    /// Reads the archive and the log anew, and fails unless they are sound and hold the same.
    fn verify(&mut self, plan: &Arc<Plan>, source: &Source) -> Result<Restored, RecoveryError> {
        self.archived.purged.iter().try_for_each(|(class, cutoff)| self.target.forget(class, *cutoff))?;
        let (mut report, mut survey) = (Report::new(&source.name), Survey::new(plan)?);
        survey.read_archive(self.archive, self.progress.commit, &self.archived.events, &mut report)?;
        let mut log = Kept::open(plan, source)?.ok_or_else(|| LogError::Replaced("the log".into()))?;
        survey.read_log(&mut log, None, &mut report)?;
        let keeps_positions = log.id() == self.archived.id;
        survey.conclude(Some(if keeps_positions { Agreement::InPlace } else { Agreement::Renumbered }), &mut report)?;
        let events = |totals: &Option<Totals>| totals.as_ref().map(|totals| (totals.events, totals.content_hash));
        if report.findings.is_empty() && events(&report.log) != events(&report.archive) {
            report.add(Finding::new("differs", "the log's events do not have the archive's count and hash"));
        }
        if !report.findings.is_empty() {
            return Err(RecoveryError::Unsound(report.into()));
        }
        Ok(Restored { totals: report.log, keeps_positions, ..self.summary(source) })
    }

    fn summary(&self, source: &Source) -> Restored {
        let (source, archived_at) = (source.name.clone(), self.latest.written_at.clone());
        Restored { source, commit: self.progress.commit, archived_at, is_fenced: true, ..Restored::default() }
    }
}

fn attempt(
    plan: &Arc<Plan>,
    source: &Source,
    archive: &Archive,
    follows: bool,
    patience: &Patience,
) -> Result<Restored, RecoveryError> {
    let (last, latest) = block_on(archive.0.latest::<Commit>())?.unwrap_or_default();
    let archived = log_of(archive, &latest)?;
    let (target, progress) = begin_restore(plan, source, &archived)?;
    if progress.commit > last {
        return Err(another_archive().into());
    }
    tracing::info!(source = source.name, "the log is fenced; loading its archive");
    let mut restore = Restore { archive, target, progress, latest, archived, patience };
    restore.catch_up(restore.progress.commit.max(1))?;
    if follows {
        tracing::info!(commit = restore.progress.commit, "following the archive");
        while patience.sleep(POLL) {
            restore.catch_up(restore.progress.commit + 1)?;
        }
        return Ok(restore.summary(source));
    }
    while !patience.is_stopping() {
        let restored = restore.verify(plan, source)?;
        if restore.catch_up(restore.progress.commit + 1)? {
            tracing::warn!(
                "the archive is still growing; the fence stays until the archived log takes no more commands"
            );
        } else if !patience.is_stopping() {
            let publish_from = restore.archived.unpublished_from.filter(|_| plan.service.outbox.is_some());
            return Ok(Restored { unpublished: restore.target.lift(publish_from)?, is_fenced: false, ..restored });
        }
    }
    Err(refused("the restore was stopped, and the log stays fenced".into(), "run it again, and it goes on"))
}

/// Restores the log that the plan's commands write, or else its only one. If it `follows`, it loads whatever the
/// archive gets until `patience` is told to stop, and leaves the fence standing.
pub fn restore(
    plan: &Arc<Plan>,
    from: Option<&Location>,
    follows: bool,
    patience: &Patience,
) -> Result<Restored, RecoveryError> {
    let logs: Vec<_> = plan.sources.iter().filter(|source| source.is_log).collect();
    let source = match (plan.service.log, &logs[..]) {
        (Some(log), _) => &plan.sources[log],
        (None, [only]) => *only,
        _ => {
            return Err(refused(
                "the pipeline has no one log to restore".into(),
                "use the file whose commands write it",
            ));
        }
    };
    let from = from.or(source.archive.as_ref().map(|archive| &archive.location));
    let from = from.ok_or_else(|| refused(format!("`{}` names no archive", source.name), "give one with --from"))?;
    let archive = Archive::new(Store::open(from, patience)?);
    // Each attempt reads from the log how far the one before has come.
    let may_pass = |error: &RecoveryError| matches!(error, RecoveryError::Log(error) if error.may_pass());
    patience.retry("the log", may_pass, || attempt(plan, source, &archive, follows, patience))
}
