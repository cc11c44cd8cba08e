//! What a writer does from a failure of its log until it knows what has come of the round that met it.

use std::sync::atomic::Ordering;
use std::time::Instant;

use foldline_stores::log::{self, LogError};

use super::cache::Cache;
use super::round::Round;
use super::{IDLE, Writer};
use crate::answer::{Reason, Refusal};
use crate::front::{Job, TOO_LARGE};

/// Audit rows that wait in memory while the log is down.
const UNWRITTEN_ROWS: usize = 100_000;
/// The Nth of them keeps a request of an Nth of this many bytes, so that all keep at most twelve times as many.
const UNWRITTEN_SHARE: usize = 16 << 20;

impl Writer {
    pub(super) fn break_off(&mut self, mut round: Round, error: &LogError) {
        self.note(Some(error));
        // The log may be refusing an audit row, which must not come back for ever and take each group down with it.
        if error.is_about_data() {
            let before = round.group.audit.len();
            round.group.audit.retain_mut(|row| row.request.take().is_some() | row.detail.take().is_some());
            self.note_lost(before - round.group.audit.len());
        }
        round.is_sent &= !error.is_before_commit();
        self.outage = Some((round, Instant::now()));
        self.mend();
    }

    pub(super) fn note_lost(&self, rows: usize) {
        if rows > 0 {
            tracing::warn!(rows, "audit rows of commands that were not carried out are lost");
        }
    }

    /// Notes how the last use of the log has gone. That it can be reached again does not show that it can be written.
    pub(super) fn note(&mut self, failure: Option<&LogError>) {
        let subject = || format!("appending to partition {} of the log", self.start.partition);
        match (failure, std::mem::replace(&mut self.is_failing, failure.is_some())) {
            (Some(error), was_failing) => {
                self.patience.note_trouble(&subject(), error);
                self.broken.fetch_add(usize::from(!was_failing), Ordering::Relaxed);
            }
            (None, true) => {
                self.patience.note_recovery(&subject());
                self.broken.fetch_sub(1, Ordering::Relaxed);
            }
            (None, false) => {}
        }
    }

    /// For a command that comes during an outage. It may repeat one that is in doubt.
    pub(super) fn turn_away(&mut self, job: Job) {
        let key = &job.metadata.idempotency_key;
        let mut in_doubt =
            self.outage.iter().flat_map(|outage| &outage.0.group.changes).flat_map(|change| &change.events);
        let refusal = match key.is_some() && in_doubt.any(|event| event.metadata.idempotency_key == *key) {
            true => Reason::Unknown.because("the log has not said yet whether the command with this key took effect"),
            false => Reason::Failed.because("the log cannot be written"),
        };
        self.give_up(job, refusal);
    }

    /// Answers now, and leaves the audit row to a later round.
    pub(super) fn give_up(&mut self, mut job: Job, refusal: Refusal) {
        let answer = Err(job.order.as_ref().err().cloned().unwrap_or(refusal));
        if self.unwritten.len() < UNWRITTEN_ROWS {
            let mut row = job.audit_row(&self.plan, &answer, 0, log::now());
            if row.request.as_ref().is_some_and(|request| request.len() * self.unwritten.len() > UNWRITTEN_SHARE) {
                row.request = Some(TOO_LARGE.into());
            }
            self.unwritten.push_back(row);
        }
        job.answer(answer, &self.meters);
    }

    /// Tries to end an outage, and says whether there is none.
    pub(super) fn mend(&mut self) -> bool {
        let Some((mut round, _)) = self.outage.take_if(|outage| outage.1 <= Instant::now()) else {
            return self.outage.is_none();
        };
        match self.log.recover().and_then(|()| self.resolve(&mut round)) {
            Ok(has_committed) => {
                self.conclude(round, has_committed);
                // The log may have come back from a backup or a replica, without events that the states have.
                self.cache = Cache::new(self.plan.service.cached_aggregates);
                true
            }
            Err(error) => {
                self.note(Some(&error));
                // Nothing was sent for these, so their callers need not wait.
                if !round.is_sent {
                    let jobs = std::mem::take(&mut round).turns.into_iter().flat_map(|turn| turn.jobs);
                    jobs.for_each(|job| self.turn_away(job));
                }
                self.outage = Some((round, Instant::now() + IDLE));
                false
            }
        }
    }

    /// Finds out what has come of an append that failed, and says whether it committed.
    /// A change without events leaves no trace, so it counts as stale and is decided again.
    fn resolve(&mut self, round: &mut Round) -> Result<bool, LogError> {
        for change in &mut round.group.changes {
            let (mut found, mut is_own) = (0, true);
            while is_own && found < change.events.len() {
                let before = found;
                self.log.events(&[(&change.stream, change.expected_version + found as i64)], &mut |_, stored| {
                    if let Some(event) = change.events.get_mut(found).filter(|event| event.id == stored.id) {
                        (event.seq, found) = (stored.seq, found + 1);
                    }
                })?;
                is_own = found > before;
            }
            change.is_stale = found == 0;
        }
        Ok(round.group.events().next().is_some())
    }
}
