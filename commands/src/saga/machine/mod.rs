//! What a saga does next. Nothing here does I/O or reads a clock.

mod answers;
mod waits;

use std::time::Duration;

use foldline_model::Datum;
use foldline_plan::saga::{Action, Kind as Does, Retry, Step};
use serde_json::value::RawValue;

use super::fact::{Fact, Kind, Note, Status, time};
use super::progress::{Op, Operation, Phase, Progress, Track};
use super::request::Request;
use super::script::Values;

const DECLINED: &str = "the answer does not meet `require`";

/// A request, and what its answer will be about.
#[derive(Debug)]
pub(super) struct Sending {
    pub op: Op,
    /// `None` for a look-up.
    pub attempt: Option<u32>,
    pub operation_id: String,
    /// No answer is awaited past this time.
    pub until: i64,
    pub request: Request,
}

pub(super) enum Move {
    Record(Fact),
    /// The intent must be in the log before the request is sent. A look-up has none.
    Send(Option<Fact>, Box<Sending>),
    /// Until that time, or until something comes from outside.
    Rest(Option<i64>),
}

pub(super) struct Machine<'a> {
    values: Values<'a>,
    progress: &'a Progress,
    now: i64,
}

pub(super) fn after(time: i64, pause: Duration) -> i64 {
    time.saturating_add(pause.as_micros() as i64)
}

/// Before the next try, after that many.
fn pause(retry: &Retry, tries: u32) -> Duration {
    let full = retry.first.saturating_mul(1 << tries.saturating_sub(1).min(30)).min(retry.longest);
    full.mul_f64(rand::random_range(0.5..1.0))
}

fn action(step: &Step, op: Op) -> Option<&Action> {
    if op.is_compensation { step.compensation.as_ref() } else { step.action() }
}

fn plain(kind: Kind, reason: Option<String>) -> Move {
    Move::Record(Fact { kind, note: Note { reason, ..Note::default() } })
}

impl<'a> Machine<'a> {
    pub fn new(values: Values<'a>, now: i64) -> Machine<'a> {
        Machine { progress: values.progress, values, now }
    }

    fn fact(&self, kind: Kind, op: Op, note: Note) -> Fact {
        let step = Some(self.progress.tracks[op.track].outline.name.clone());
        Fact { kind, note: Note { step, compensation: op.is_compensation, ..note } }
    }

    fn goes_only_forward(&self) -> bool {
        self.values.saga.is_reaction || self.progress.is_past_pivot()
    }

    /// The deadline, where it binds.
    fn deadline(&self, op: Op) -> Option<i64> {
        self.progress.deadline.filter(|_| !op.is_compensation && !self.goes_only_forward())
    }

    fn is_overdue(&self, op: Op) -> bool {
        self.deadline(op).is_some_and(|deadline| deadline <= self.now)
    }

    fn why_overdue(&self) -> String {
        let expired = |step| format!("the lock of the step `{step}` has expired");
        self.progress.expiring.as_ref().map_or("the deadline has passed".into(), expired)
    }

    fn park(&self, op: Op, why: &str) -> Fact {
        let what = if op.is_compensation { "the compensation of" } else { "the step" };
        let reason = Some(format!("{what} `{}`: {why}", self.progress.tracks[op.track].outline.name));
        let is_reversible = !op.is_compensation && self.progress.failure.is_none() && !self.goes_only_forward();
        let has_result = self.values.step(op.track).is_some_and(|step| !step.replies[0].fields.is_empty());
        let needs_result = has_result && !op.is_compensation;
        self.fact(Kind::Parked, op, Note { reason, is_reversible, needs_result, ..Note::default() })
    }

    /// Turns back where that is safe, and otherwise asks for a person.
    fn give_up(&self, op: Op, step: &Step, why: &str) -> Move {
        let (own, outline) = (self.progress.operation(op), &self.progress.tracks[op.track].outline);
        let watch = action(step, op).filter(|own| own.can_be_looked_up() && outline.undo.is_some());
        Move::Record(match () {
            _ if own.in_doubt
                && (op.is_compensation || outline.pivot || (outline.undo.is_some() && watch.is_none())) =>
            {
                self.park(op, &format!("{why}, and an attempt may have taken effect"))
            }
            _ if op.is_compensation || self.goes_only_forward() => self.park(op, why),
            _ => {
                let until = watch.filter(|_| own.in_doubt).and_then(|own| time(after(self.now, own.timeout)));
                let (reason, in_doubt) = (Some(format!("the step `{}`: {why}", step.name)), own.in_doubt);
                self.fact(Kind::StepFailed, op, Note { reason, in_doubt, at: time(self.now), until, ..Note::default() })
            }
        })
    }

    fn succeed(&self, op: Op, step: &Step, result: Option<Box<RawValue>>) -> Fact {
        let own = self.progress.operation(op);
        let kind = match own.phase {
            _ if op.is_compensation => Kind::CompensationSucceeded,
            Phase::Failed => Kind::SucceededLate,
            _ => Kind::StepSucceeded,
        };
        // A saga may not outlast its lock.
        let deadline_at = match step.kind {
            Does::Lock { lasts, .. } if kind == Kind::StepSucceeded => time(after(own.at, lasts)),
            _ => None,
        };
        let operation_id = action(step, op).map(|_| self.values.operation_id(op));
        self.fact(kind, op, Note { result, operation_id, deadline_at, ..Note::default() })
    }

    fn send(&mut self, op: Op, step: &Step, action: &Action, is_look_up: bool) -> Move {
        let (own, forward) = (self.progress.operation(op), &self.progress.tracks[op.track].operations[0]);
        let lasts = if let Does::Lock { lasts, .. } = step.kind { lasts } else { Duration::ZERO };
        self.values.focus(op, step, self.now, after(self.now, lasts));
        let operation_id = self.values.operation_id(op);
        let ids = [own.target_id.as_ref(), forward.target_id.as_ref()];
        let request = match Request::of(&self.values, action, ids, is_look_up) {
            Ok(request) => request,
            Err(why) if is_look_up => return Move::Record(self.park(op, &why)),
            Err(why) => return self.give_up(op, step, &why),
        };
        let (attempt, until) = ((!is_look_up).then_some(own.attempts + 1), after(self.now, action.timeout));
        let intent = attempt.map(|_| {
            let target_id = if let Request::Command { id, .. } = &request { Some(id.clone()) } else { None };
            let (operation_id, at, until) = (Some(operation_id.clone()), time(self.now), time(until));
            let kind = if op.is_compensation { Kind::CompensationStarted } else { Kind::StepStarted };
            self.fact(kind, op, Note { operation_id, attempt, target_id, at, until, ..Note::default() })
        });
        Move::Send(intent, Box::new(Sending { op, attempt, operation_id, until, request }))
    }

    fn fail_attempt(&self, op: Op, action: &Action, reason: String, may_pass: bool, in_doubt: bool) -> Fact {
        let tries = self.progress.operation(op).tries;
        let again = (may_pass && tries < action.retry.attempts).then(|| after(self.now, pause(&action.retry, tries)));
        let note = Note { reason: Some(reason), until: again.and_then(time), in_doubt, ..Note::default() };
        self.fact(Kind::AttemptFailed, op, note)
    }

    fn doubt(&self, op: Op, reason: String, may_pass: bool, until: i64) -> Fact {
        let note = Note { reason: Some(reason), is_final: !may_pass, until: time(until), ..Note::default() };
        self.fact(Kind::OutcomeUnknown, op, note)
    }

    fn act(&mut self, op: Op, step: &Step, action: &Action) -> Move {
        let own = self.progress.operation(op);
        match (own.phase, own.until) {
            (Phase::Sent | Phase::Doubted, Some(until)) if until > self.now => Move::Rest(Some(until)),
            (Phase::Sent, _) => Move::Record(self.doubt(op, "no outcome was recorded in time".into(), true, self.now)),
            (Phase::Doubted, _) if action.can_be_looked_up() => self.send(op, step, action, true),
            (Phase::Doubted, _) => Move::Record(self.fail_attempt(op, action, own.reason.clone(), !own.is_final, true)),
            (Phase::Resting, None) => {
                if !(own.is_refused && action.may_be_refused) || own.in_doubt {
                    return self.give_up(op, step, &own.reason);
                }
                Move::Record(self.fact(
                    Kind::StepRefused,
                    op,
                    Note { reason: Some(own.reason.clone()), ..Note::default() },
                ))
            }
            _ if self.is_overdue(op) => self.give_up(op, step, &self.why_overdue()),
            (Phase::Resting, Some(until)) if until > self.now => {
                Move::Rest(self.deadline(op).into_iter().chain([until]).min())
            }
            _ => self.send(op, step, action, false),
        }
    }

    fn drive(&mut self, op: Op) -> Move {
        let Some(step) = self.values.step(op.track) else { return Move::Rest(None) };
        self.values.focus(op, step, self.now, self.now);
        let is_fresh = !op.is_compensation && self.progress.operation(op).attempts == 0;
        if let Some(condition) = step.when.as_ref().filter(|_| is_fresh) {
            match self.values.with(condition, "`when`", |value: Datum| value.is_true()) {
                Ok(true) => {}
                Ok(false) => return Move::Record(self.fact(Kind::StepSkipped, op, Note::default())),
                Err(why) => return self.give_up(op, step, &why),
            }
        }
        match action(step, op) {
            Some(action) => self.act(op, step, action),
            None => self.wait(op, step),
        }
    }

    /// The last step that has succeeded, has a compensation that is wanted, and has not had it.
    fn to_undo(&self, is_wanted: impl Fn(&Step) -> bool) -> Option<Op> {
        let is_due = |(track, own): (usize, &Track)| {
            let step = self.values.step(track).filter(|step| step.compensation.is_some() && is_wanted(step));
            step.is_some() && own.operations[0].phase == Phase::Succeeded && !own.operations[1].is_done()
        };
        self.progress.tracks.iter().enumerate().rposition(is_due).map(|track| Op { track, is_compensation: true })
    }

    fn turn_back(&mut self) -> Move {
        let tracks = &self.progress.tracks;
        if tracks.iter().any(|track| track.outline.pivot && track.operations[0].phase == Phase::Succeeded) {
            return plain(Kind::Parked, Some("its pivot has succeeded after the saga had turned back".into()));
        }
        if let Some(op) = self.to_undo(|_| true) {
            return self.drive(op);
        }
        if self.progress.status != Status::Compensated {
            return plain(if self.progress.was_compensated { Kind::CompensatedAgain } else { Kind::Compensated }, None);
        }
        let watched = |(track, own): (usize, &Operation)| {
            Some((track, own.until.filter(|_| own.phase == Phase::Failed)?, self.values.step(track)?))
        };
        match tracks.iter().map(|track| &track.operations[0]).enumerate().find_map(watched) {
            Some((track, until, step)) if until <= self.now => match step.action().filter(|it| it.can_be_looked_up()) {
                Some(action) => self.send(Op { track, is_compensation: false }, step, action, true),
                None => Move::Rest(None),
            },
            other => Move::Rest(other.map(|own| own.1)),
        }
    }

    pub fn next(mut self) -> Move {
        let progress = self.progress;
        if matches!(progress.status, Status::Completed | Status::Resolved) {
            return Move::Rest(None);
        }
        match (self.values.misfit(), &progress.parked) {
            (None, Some((reason, op))) if self.may_resume(reason, *op) => return plain(Kind::Resumed, None),
            (_, Some(_)) => return Move::Rest(None),
            (Some(why), None) => return plain(Kind::Parked, Some(why)),
            (None, None) => {}
        }
        if let Some(fact) = self.vouched_for().or_else(|| self.called_back()) {
            return Move::Record(fact);
        }
        if progress.failure.is_some() {
            return self.turn_back();
        }
        let next = progress.tracks.iter().position(|track| !track.operations[0].is_done());
        let next = next.map(|track| Op { track, is_compensation: false });
        match next.or_else(|| self.to_undo(|step| matches!(step.kind, Does::Lock { .. }))) {
            Some(op) => self.drive(op),
            None => plain(Kind::Completed, None),
        }
    }
}
