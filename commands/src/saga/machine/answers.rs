//! What a saga makes of a reply, a look-up, a callback or a person's word.

use foldline_plan::saga::{Action, Kind as Does, Step, Work};
use serde_json::value::RawValue;

use super::{DECLINED, Machine, Sending, action, after, pause};
use crate::saga::fact::{Fact, Kind, Note, Status, time};
use crate::saga::progress::{Op, Operation, Phase};
use crate::saga::request::Outcome;
use crate::saga::script::{Judged, MISFIT};

impl Machine<'_> {
    fn refuse(&self, op: Op, action: &Action, reason: String, in_doubt: bool) -> Fact {
        let mut fact = self.fail_attempt(op, action, reason, false, in_doubt);
        fact.note.is_refusal = true;
        fact
    }

    /// The callbacks up to `until` that decide something: a result, or that it has been declined.
    pub(super) fn signalled(
        &self,
        op: Op,
        until: Option<i64>,
    ) -> impl Iterator<Item = Result<Option<Box<RawValue>>, ()>> {
        let signals = self.progress.tracks[op.track].signals.iter();
        let signals = signals.filter(move |signal| until.is_none_or(|until| signal.0 < until));
        signals.filter_map(move |signal| match self.values.judge(op, signal.1.as_bytes()) {
            Judged::Succeeded(result) => Some(Ok(result)),
            Judged::Declined => Some(Err(())),
            Judged::Unknown(_) => None,
        })
    }

    /// What a provider has called back about, at whichever step the saga is.
    pub(super) fn called_back(&self) -> Option<Fact> {
        self.progress.tracks.iter().enumerate().filter(|own| !own.1.signals.is_empty()).find_map(|(track, own)| {
            let (op, own, step) = (Op { track, is_compensation: false }, &own.operations[0], self.values.step(track)?);
            let action = step.action().filter(|_| own.attempts > 0 && !own.is_done())?;
            match self.signalled(op, None).max_by_key(Result::is_ok)? {
                Ok(result) => Some(self.succeed(op, step, result)),
                Err(()) if own.phase == Phase::Failed || (own.phase == Phase::Resting && !own.in_doubt) => None,
                Err(()) => Some(self.refuse(op, action, DECLINED.into(), false)),
            }
        })
    }

    /// A success that a person has reported is recorded as any other, so that it sets off the same reactions.
    pub(super) fn vouched_for(&self) -> Option<Fact> {
        let both = |track| [false, true].map(|is_compensation| Op { track, is_compensation });
        let mut open =
            (0..self.progress.tracks.len()).flat_map(both).filter(|op| !self.progress.operation(*op).is_done());
        let (op, result) = open.find_map(|op| Some((op, self.progress.operation(op).vouched.as_ref()?)))?;
        let step = self.values.step(op.track)?;
        Some(match self.values.judge(op, result.as_bytes()) {
            _ if op.is_compensation || step.replies[0].fields.is_empty() => self.succeed(op, step, None),
            Judged::Succeeded(result) => self.succeed(op, step, result),
            Judged::Declined => self.park(op, &format!("it was resolved, but {DECLINED}")),
            Judged::Unknown(why) => self.park(op, &format!("it was resolved, but {why}")),
        })
    }

    /// Whether something has come that lets a parked saga go on by itself.
    pub(super) fn may_resume(&self, reason: &str, op: Option<Op>) -> bool {
        let is_answered =
            |op: Op| self.progress.operation(op).phase == Phase::Sent && self.signalled(op, None).next().is_some();
        self.called_back().is_some() || op.map_or(reason.starts_with(MISFIT), is_answered)
    }

    /// After a look for a late success that has found none. The pauses double, and the last look must get an answer.
    fn watch_on(&self, op: Op, step: &Step, action: &Action, outcome: Outcome) -> Fact {
        let Operation { at: since, asks, .. } = *self.progress.operation(op);
        let (end, mut note) = (after(since, step.watch), Note::default());
        match outcome {
            Outcome::Refused(_) => {}
            _ if self.now < end => {
                note.until = time(after(self.now, action.timeout).max(2 * self.now - since).min(end))
            }
            Outcome::Failed { reason, .. } | Outcome::Unknown { reason, .. } => {
                if asks + 1 >= action.retry.attempts {
                    return self.park(op, &format!("it was given up; and when asked whether it took effect, {reason}"));
                }
                (note.reason, note.until) = (Some(reason), time(after(self.now, pause(&action.retry, asks + 1))));
            }
            Outcome::Absent | Outcome::Answered(_) => {}
        }
        self.fact(Kind::Watched, op, note)
    }

    /// A success counts whenever it comes. Anything else counts only while the saga still waits for that answer.
    pub fn conclude(self, Sending { op, attempt, until, .. }: &Sending, outcome: &Outcome) -> Option<Fact> {
        let (op, step) = (*op, self.values.step(op.track)?);
        let (own, action) = (self.progress.operation(op), action(step, op)?);
        if own.is_done() || self.progress.status == Status::Resolved {
            return None;
        }
        let is_command = matches!(action.work, Work::Command { .. });
        let (outcome, in_doubt) = match outcome {
            Outcome::Answered(body) => match self.values.judge(op, body) {
                Judged::Succeeded(result) => return Some(self.succeed(op, step, result)),
                Judged::Declined => (Outcome::Refused(DECLINED.into()), false),
                Judged::Unknown(reason) => (Outcome::Unknown { reason, may_pass: true }, true),
            },
            // An earlier attempt of a command has run out of time before this one was sent. If it was decided by then,
            // it was on an older version, and cannot be appended. One of a call may still be on its way.
            Outcome::Refused(_) if is_command => (outcome.clone(), false),
            other => (other.clone(), own.in_doubt),
        };
        let is_awaited = match attempt {
            Some(attempt) => own.phase == Phase::Sent && own.attempts == *attempt,
            None => own.phase == Phase::Doubted || (own.phase == Phase::Failed && own.until.is_some()),
        };
        let is_contended = matches!(step.kind, Does::Lock { .. }) && !op.is_compensation;
        (is_awaited && self.progress.parked.is_none()).then(|| match outcome {
            _ if own.phase == Phase::Failed => self.watch_on(op, step, action, outcome),
            Outcome::Refused(reason) if is_contended => self.fail_attempt(op, action, reason, true, in_doubt),
            Outcome::Refused(reason) => self.refuse(op, action, reason, in_doubt),
            Outcome::Failed { reason, .. } | Outcome::Unknown { reason, .. } if attempt.is_none() => {
                if own.asks + 1 >= action.retry.attempts {
                    return self.park(op, &format!("{}; and when asked what came of it, {reason}", own.reason));
                }
                self.doubt(op, reason, true, after(self.now, pause(&action.retry, own.asks + 1)))
            }
            Outcome::Failed { reason, may_pass } => self.fail_attempt(op, action, reason, may_pass, in_doubt),
            Outcome::Unknown { reason, may_pass } => {
                self.doubt(op, reason, may_pass, if is_command { self.now.max(*until) } else { self.now })
            }
            Outcome::Absent | Outcome::Answered(_) => {
                self.fail_attempt(op, action, own.reason.clone(), !own.is_final, true)
            }
        })
    }
}
