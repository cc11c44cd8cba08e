//! Reads a log and its archive into one census.

use std::collections::BTreeMap;

use foldline_plan::Plan;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::census::{Census, Sighting};
use foldline_stores::log::LogError;
use foldline_stores::log::backup::{Content, Entry};
use xxhash_rust::xxh3::xxh3_128;

use super::compare::{Agreement, Comparison};
use super::inspect::inspect;
use super::kept::Kept;
use super::{Finding, RecoveryError, Report, Totals};

pub(super) struct Survey {
    census: Census,
    /// The locations of the archive's files.
    files: Vec<String>,
    /// For each audit class, the latest cutoff that either has a record of.
    purged: BTreeMap<String, i64>,
    /// The first offset that each partition of the log retains, once all of it has been read.
    retained: Option<Vec<i64>>,
    /// The aggregates whose first events may be in files in front of the log.
    older: Vec<String>,
}

impl Survey {
    pub fn new(plan: &Plan) -> Result<Survey, RecoveryError> {
        let older = plan
            .aggregates
            .iter()
            .filter(|aggregate| aggregate.sources.len() > 1)
            .map(|aggregate| aggregate.name.clone())
            .collect();
        Ok(Survey { census: Census::new()?, files: Vec::new(), purged: BTreeMap::new(), retained: None, older })
    }

    fn note(
        &mut self,
        entry: &Entry,
        file: Option<u32>,
        is_covered: bool,
        totals: &mut Totals,
    ) -> Result<(), RecoveryError> {
        let digest = xxh3_128(&entry.content.value()?);
        let (is_event, kind, version, time) = match &entry.content {
            Content::Event(event) => {
                (totals.events, totals.content_hash) = (totals.events + 1, totals.content_hash.wrapping_add(digest));
                totals.last_event_at = totals.last_event_at.max(Some(event.occurred_at));
                (true, &*event.stream.kind, event.version, event.occurred_at)
            }
            Content::Audit(row) => {
                totals.audit_rows += 1;
                row.note_purge(&mut self.purged);
                (false, &*row.class, digest as i64, row.recorded_at)
            }
        };
        let (kind, name, digest) = (kind.into(), entry.content.key().into(), digest as i64);
        let (partition, offset) = (entry.partition as u32, entry.offset);
        Ok(self.census.add(&Sighting {
            is_event,
            kind,
            name,
            version,
            digest,
            file,
            partition,
            offset,
            time,
            is_covered,
        })?)
    }

    /// `events` is the topic that holds them, and `last` the number of the last commit to be read.
    pub fn read_archive(
        &mut self,
        archive: &Archive,
        last: u64,
        events: &str,
        report: &mut Report,
    ) -> Result<(), RecoveryError> {
        let mut totals = Totals::default();
        inspect(archive, last, report, &mut |file, location, messages, report| {
            let index = self.files.len() as u32;
            self.files.push(location.into());
            for message in messages {
                match Entry::from_message(file.topic == events, &message) {
                    Ok(entry) => self.note(&entry, Some(index), true, &mut totals)?,
                    Err(why) => {
                        let what = format!("offset {} is no event or audit row: {why}", message.offset);
                        report.add(Finding::in_file("unreadable", location, what));
                    }
                }
            }
            Ok(())
        })?;
        report.archive = Some(totals);
        Ok(())
    }

    /// `archived` is the last commit of its archive. `None` says that all its events are to be in the archive.
    pub fn read_log(
        &mut self,
        log: &mut Kept,
        archived: Option<&Commit>,
        report: &mut Report,
    ) -> Result<(), RecoveryError> {
        log.flaws()?.into_iter().for_each(|flaw| report.add(Finding::new("integrity", flaw)));
        let (mut totals, mut outcome) = (Totals::default(), Ok(()));
        let retained = log.entries(archived.is_none(), &mut |topic, entry| {
            let end = |commit: &Commit| commit.offsets.get(topic)?.next.get(entry.partition).copied();
            let is_covered = archived.is_none_or(|commit| end(commit).is_some_and(|end| entry.offset < end));
            outcome = match self.note(entry, None, is_covered, &mut totals) {
                Err(RecoveryError::Log(LogError::Refused { message, .. })) => {
                    report.add(Finding::new("unreadable", message));
                    Ok(())
                }
                other => other,
            };
            outcome.is_ok()
        })?;
        outcome?;
        let archived = archived.and_then(|commit| commit.offsets.get(&commit.log.as_ref()?.events));
        for (partition, &first) in retained.iter().enumerate() {
            let end = archived.and_then(|at| at.next.get(partition).copied()).unwrap_or(0);
            if end < first {
                let offsets = format!("offsets {end} to {} of the log's partition {partition}", first - 1);
                report.add(Finding::new("hole", offsets + " have been deleted, and no archive holds them"));
            }
        }
        report.checked.push(format!("the log (events {}, audit rows {})", totals.events, totals.audit_rows));
        (report.log, self.retained) = (Some(totals), Some(retained));
        Ok(())
    }

    /// Checks the versions of whichever of the two were read whole, and that they agree.
    pub fn conclude(self, agreement: Option<Agreement>, report: &mut Report) -> Result<(), RecoveryError> {
        let agreement = agreement.filter(|_| self.retained.is_some());
        report.checked.extend(agreement.map(|_| "that the two agree".into()));
        let mut comparison = Comparison::new(self.files, self.purged, self.retained, self.older, agreement);
        Ok(self.census.sort(&mut |same| comparison.judge(same, report))?)
    }
}
