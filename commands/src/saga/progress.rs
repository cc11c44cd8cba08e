//! Where one saga stands. It follows from its events alone, whatever the pipeline file says now.

use foldline_stores::log::Event;

use super::fact::{Fact, Kind, Note, Outline, Status, Verdict};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Fresh,
    /// An attempt may be on its way, or the step waits.
    Sent,
    /// The next thing is to ask what has come of it.
    Doubted,
    /// Between attempts, or after the last.
    Resting,
    Succeeded,
    Skipped,
    Failed,
}

/// A step or its compensation, through all of its attempts.
#[derive(Clone, Debug, Default)]
pub(super) struct Operation {
    pub phase: Phase,
    pub attempts: u32,
    /// Since it was last resumed: attempts, and look-ups in a row that got no answer.
    pub tries: u32,
    pub asks: u32,
    pub in_doubt: bool,
    pub is_refused: bool,
    pub is_final: bool,
    /// The result with which a person has said that it succeeded.
    pub vouched: Option<String>,
    pub at: i64,
    pub until: Option<i64>,
    pub escalations: usize,
    pub target_id: Option<String>,
    pub reason: String,
}

impl Operation {
    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Skipped)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Track {
    pub outline: Outline,
    /// Forward, and the compensation.
    pub operations: [Operation; 2],
    pub result: Option<String>,
    /// When callbacks have come, and what they have said.
    pub signals: Vec<(i64, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Op {
    pub track: usize,
    pub is_compensation: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    pub version: i64,
    pub status: Status,
    pub step: Option<String>,
    pub trigger_id: String,
    pub correlation_id: Option<String>,
    pub input: String,
    pub deadline: Option<i64>,
    /// The step whose lock's expiry that is, if it is one.
    pub expiring: Option<String>,
    pub tracks: Vec<Track>,
    /// Why it has turned back.
    pub failure: Option<String>,
    pub was_compensated: bool,
    /// Why it is parked, and at which operation, if at any.
    pub parked: Option<(String, Option<Op>)>,
}

/// A command gives a result as a string of JSON.
fn given_result(note: &Note) -> String {
    note.result.as_ref().and_then(|text| serde_json::from_str(text.get()).ok()).unwrap_or_default()
}

impl Progress {
    pub fn of(events: &[Event]) -> Result<Progress, String> {
        let mut progress = Progress::default();
        events.iter().try_for_each(|event| Fact::read(event).map(|fact| progress.apply(&fact)))?;
        Ok(progress)
    }

    pub fn operation(&self, op: Op) -> &Operation {
        &self.tracks[op.track].operations[usize::from(op.is_compensation)]
    }

    pub fn is_past_pivot(&self) -> bool {
        self.tracks.iter().any(|track| track.outline.pivot && track.operations[0].is_done())
    }

    /// Gives the parked operation its attempts anew, beginning with a look-up if it is in doubt.
    fn resume(&mut self) {
        let Some((_, Some(op))) = self.parked.take() else { return };
        let track = &mut self.tracks[op.track];
        let own = &mut track.operations[usize::from(op.is_compensation)];
        (own.tries, own.asks, own.is_final, own.until) = (0, 0, false, Some(0));
        own.phase = match own.phase {
            Phase::Sent => Phase::Fresh,
            Phase::Resting if own.in_doubt => Phase::Doubted,
            phase => phase,
        };
    }

    fn settle(&mut self, note: &Note) {
        let (verdict, reason) = (note.outcome, note.reason.clone());
        let op = self.parked.take().and_then(|parked| parked.1);
        let own = op.map(|op| &mut self.tracks[op.track].operations[usize::from(op.is_compensation)]);
        match (verdict, own) {
            (Some(Verdict::Succeeded), Some(own)) => own.vouched = Some(given_result(note)),
            (Some(Verdict::Failed), Some(own)) => (own.phase, own.until, self.failure) = (Phase::Failed, None, reason),
            _ => {}
        }
    }

    fn advance(&mut self, op: Op, kind: Kind, note: &Note) {
        let (track, until) = (&mut self.tracks[op.track], note.until.map(|time| time.0));
        let own = &mut track.operations[usize::from(op.is_compensation)];
        let (at, result) = (note.at.map_or(own.at, |time| time.0), note.result.as_ref().map(|it| it.get().to_string()));
        match kind {
            Kind::StepStarted | Kind::CompensationStarted => {
                // No earlier callback is about this attempt.
                if note.operation_id.is_some() && !op.is_compensation {
                    track.signals.clear();
                }
                (own.phase, own.at, own.until, own.asks, own.escalations) = (Phase::Sent, at, until, 0, 0);
                (own.attempts, own.tries) = (own.attempts + 1, own.tries + 1);
                own.target_id.clone_from(&note.target_id);
            }
            Kind::StepSucceeded | Kind::SucceededLate => (own.phase, track.result) = (Phase::Succeeded, result),
            Kind::CompensationSucceeded => own.phase = Phase::Succeeded,
            Kind::StepSkipped | Kind::StepRefused => own.phase = Phase::Skipped,
            Kind::AttemptFailed => {
                (own.phase, own.until, own.in_doubt, own.is_refused) =
                    (Phase::Resting, until, note.in_doubt, note.is_refusal);
                own.reason = note.reason.clone().unwrap_or_default();
            }
            Kind::OutcomeUnknown => {
                if own.phase == Phase::Doubted {
                    own.asks += 1;
                } else {
                    (own.is_final, own.reason) = (note.is_final, note.reason.clone().unwrap_or_default());
                }
                (own.phase, own.until, own.in_doubt) = (Phase::Doubted, until, true);
            }
            Kind::StepFailed => (own.phase, own.at, own.until, own.asks) = (Phase::Failed, at, until, 0),
            Kind::Watched => (own.until, own.asks) = (until, own.asks + u32::from(note.reason.is_some())),
            Kind::Escalated => own.escalations += 1,
            Kind::Signalled => track.signals.push((at, given_result(note))),
            // A wait that is resumed needs another answer.
            Kind::Parked if own.phase == Phase::Sent => (track.signals, own.vouched) = Default::default(),
            Kind::Parked => own.vouched = None,
            _ => {}
        }
    }

    pub fn apply(&mut self, Fact { kind, note }: &Fact) {
        self.version += 1;
        let track = self.tracks.iter().position(|track| Some(&track.outline.name) == note.step.as_ref());
        let op = track.map(|track| Op { track, is_compensation: note.compensation });
        op.into_iter().for_each(|op| self.advance(op, *kind, note));
        if let Some(time) = note.deadline_at.filter(|time| self.deadline.is_none_or(|known| time.0 < known)) {
            (self.deadline, self.expiring) = (Some(time.0), note.step.clone());
        }
        match kind {
            Kind::Started => {
                let track = |outline: &Outline| Track { outline: outline.clone(), ..Track::default() };
                self.tracks = note.steps.iter().map(track).collect();
                for track in self.tracks.iter_mut().filter(|track| track.outline.name == foldline_plan::saga::TRIGGER) {
                    track.operations[0].phase = Phase::Succeeded;
                }
                self.input = note.input.as_ref().map(|input| input.get().into()).unwrap_or_default();
                self.trigger_id = note.trigger_id.clone().unwrap_or_default();
                self.correlation_id.clone_from(&note.correlation_id);
            }
            Kind::StepFailed => self.failure.clone_from(&note.reason),
            Kind::Parked => self.parked = Some((note.reason.clone().unwrap_or_default(), op)),
            Kind::Compensated => self.was_compensated = true,
            Kind::Resumed => self.resume(),
            // The answer to an attempt can come after another runner has parked the saga.
            Kind::StepSucceeded | Kind::CompensationSucceeded | Kind::SucceededLate => self.resume(),
            Kind::Resolved => self.settle(note),
            _ => {}
        }
        if !matches!(kind, Kind::Signalled | Kind::Resumed | Kind::Resolved) {
            self.step.clone_from(&note.step);
        }
        self.status = match kind {
            Kind::Signalled | Kind::Watched => self.status,
            Kind::Resolved if note.outcome == Some(Verdict::Closed) => Status::Resolved,
            Kind::Parked => Status::Parked,
            Kind::Completed => Status::Completed,
            Kind::Compensated | Kind::CompensatedAgain => Status::Compensated,
            Kind::StepStarted | Kind::Escalated if note.operation_id.is_none() => Status::Waiting,
            _ if self.failure.is_some() => Status::Compensating,
            _ => Status::Running,
        };
    }
}
