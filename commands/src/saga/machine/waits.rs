//! Steps that send nothing: timers, and waits for a callback or a person.

use foldline_plan::saga::{Kind as Does, Step};

use super::{DECLINED, Machine, Move, after};
use crate::saga::fact::{Kind, Note, time};
use crate::saga::progress::{Op, Phase};

impl Machine<'_> {
    fn begin_wait(&self, op: Op, step: &Step) -> Move {
        let until = match &step.kind {
            Does::Wait { timeout, .. } => Ok(timeout.map(|timeout| after(self.now, timeout))),
            Does::Sleep(pause) => Ok(Some(after(self.now, *pause))),
            Does::Until(expr) => match self.values.with(expr, "`until`", |value| value.as_exact()) {
                Ok(None) => Err("`until` is NULL".into()),
                other => other.map(|time| time.map(|time| time as i64)),
            },
            _ => Ok(Some(self.now)),
        };
        let (at, attempt) = (time(self.now), Some(self.progress.operation(op).attempts + 1));
        let note = |until: Option<i64>| Note { at, attempt, until: until.and_then(time), ..Note::default() };
        match until {
            Ok(until) => Move::Record(self.fact(Kind::StepStarted, op, note(until))),
            Err(why) => self.give_up(op, step, &why),
        }
    }

    pub(super) fn wait(&self, op: Op, step: &Step) -> Move {
        let (own, mut escalation) = (self.progress.operation(op), None);
        let has_ended = own.until.is_some_and(|until| until <= self.now);
        if own.phase != Phase::Sent {
            return if self.is_overdue(op) {
                self.give_up(op, step, &self.why_overdue())
            } else {
                self.begin_wait(op, step)
            };
        }
        if let Does::Wait { escalations, .. } = &step.kind {
            match self.signalled(op, own.until.into_iter().chain(self.deadline(op)).min()).next() {
                Some(Ok(result)) => return Move::Record(self.succeed(op, step, result)),
                Some(Err(())) => return self.give_up(op, step, DECLINED),
                None if has_ended => return self.give_up(op, step, "no answer has come in time"),
                None => escalation = escalations.get(own.escalations).map(|pause| after(own.at, *pause)),
            }
        }
        match () {
            _ if self.is_overdue(op) => self.give_up(op, step, &self.why_overdue()),
            _ if has_ended => Move::Record(self.succeed(op, step, None)),
            _ if escalation.is_some_and(|time| time <= self.now) => Move::Record(self.fact(
                Kind::Escalated,
                op,
                Note { level: Some(own.escalations + 1), ..Note::default() },
            )),
            _ => Move::Rest([own.until, self.deadline(op), escalation].into_iter().flatten().min()),
        }
    }
}
