//! Takes one saga as far as it can go now.

use std::sync::Arc;
use std::time::Duration;

use foldline_model::Arena;
use foldline_plan::saga::{RECORD, Saga};
use foldline_stores::log::{self, Event, LogError, PAGE_EVENTS, Stream};
use serde_json::value::RawValue;

use super::agenda::{Standing, Start};
use super::fact::{Fact, Kind, Note, time};
use super::machine::{Machine, Move, Sending, after};
use super::post::Errand;
use super::progress::Progress;
use super::request::{Outcome, Request};
use super::runner::Shared;
use super::script::Values;
use crate::input::{derived_id, key_digest};
use crate::{Logs, Reason, Refusal};

/// An answer that the log does not take is kept for this many tries, before the saga is left in doubt.
const SETBACKS: u32 = 120;
const SETBACK_PAUSE: Duration = Duration::from_millis(500);

/// All events of one saga.
pub fn events_of(logs: &Logs, saga: &str, id: &str) -> Result<Vec<Event>, LogError> {
    let stream = Stream { kind: saga.into(), id: id.into() };
    logs.with(logs.partition_of(id), |log| {
        let mut events = Vec::new();
        loop {
            let before = events.len();
            log.events(&[(&stream, before as i64)], &mut |_, event| events.push(event))?;
            if events.len() < before + PAGE_EVENTS {
                return Ok(events);
            }
        }
    })
}

pub(super) struct Driver<'a> {
    pub shared: &'a Arc<Shared>,
    pub index: usize,
    pub id: &'a Arc<str>,
    pub start: Option<Start>,
}

/// An event in the body of the command that records it.
#[derive(serde::Serialize)]
struct Given<'a> {
    r#type: Kind,
    id: String,
    payload: &'a Note,
}

/// A saga with the events that are not in the log yet.
#[derive(Default)]
struct Draft {
    progress: Progress,
    pending: Vec<Fact>,
}

impl Draft {
    fn add(&mut self, mut fact: Fact) {
        self.progress.apply(&fact);
        fact.note.status = self.progress.status;
        self.pending.push(fact);
    }
}

impl Driver<'_> {
    fn saga(&self) -> &Saga {
        &self.shared.plan.service.sagas[self.index]
    }

    fn begin(&self) -> Option<Draft> {
        let (Start { subject, trigger_id, correlation_id, input }, mut draft) = (self.start.clone()?, Draft::default());
        // What is not JSON is kept as a string, and parks the saga.
        let quoted = |_| serde_json::value::to_raw_value(&input);
        let note = Note {
            subject: Some(subject),
            trigger_id: Some(trigger_id),
            correlation_id,
            input: RawValue::from_string(input.clone()).or_else(quoted).ok(),
            steps: self.shared.scripts[self.index].outline.clone(),
            deadline_at: self.saga().deadline.and_then(|deadline| time(after((self.shared.clock)(), deadline))),
            ..Note::default()
        };
        draft.add(Fact { kind: Kind::Started, note });
        Some(draft)
    }

    /// Reads the log on a thread that may wait.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Logs) -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, String> {
        let logs = self.shared.post.logs.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&logs)).await;
        outcome.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }

    async fn load(&self) -> Result<Draft, String> {
        let (name, id) = (self.saga().name.clone(), self.id.clone());
        let events = self.read(move |logs| events_of(logs, &name, &id));
        let draft = Draft { progress: Progress::of(&events.await?)?, pending: Vec::new() };
        if draft.progress.version > 0 { Ok(draft) } else { self.begin().ok_or("the log has none of its events".into()) }
    }

    /// Adds what an answer and the time have brought, up to the first thing that is not just a record.
    fn plan(&self, draft: &mut Draft, heard: Option<&(Box<Sending>, Outcome)>) -> (Option<Box<Sending>>, Option<i64>) {
        let (arena, now, script) = (Arena::default(), (self.shared.clock)(), &self.shared.scripts[self.index]);
        if let Some((sending, outcome)) = heard {
            let machine = Machine::new(Values::new(self.saga(), script, self.id, &draft.progress, &arena), now);
            machine.conclude(sending, outcome).into_iter().for_each(|fact| draft.add(fact));
        }
        loop {
            match Machine::new(Values::new(self.saga(), script, self.id, &draft.progress, &arena), now).next() {
                Move::Record(fact) => draft.add(fact),
                Move::Rest(due) => return (None, due),
                Move::Send(..) if self.shared.patience.is_stopping() => return (None, Some(now)),
                Move::Send(intent, sending) => {
                    intent.into_iter().for_each(|fact| draft.add(fact));
                    let until = sending.until;
                    return (Some(sending), Some(until));
                }
            }
        }
    }

    fn errand(&self, progress: &Progress, aggregate: &str, command: &str, id: &str, body: String) -> Errand {
        Errand {
            aggregate: aggregate.into(),
            command: command.into(),
            id: id.into(),
            actor: format!("saga:{}", self.saga().name),
            correlation_id: Some(progress.correlation_id.as_ref().unwrap_or(&progress.trigger_id).clone()),
            body,
            ..Errand::default()
        }
    }

    async fn record(&self, Draft { progress, pending }: &mut Draft, due: Option<i64>) -> Result<(), Refusal> {
        let Some(last) = pending.last_mut() else { return Ok(()) };
        last.note.due_at = due.and_then(time);
        let id = |Fact { kind, note }: &Fact| {
            let what = format!("{} {} {}", kind.once()?, note.step.as_deref().unwrap_or_default(), note.compensation);
            Some(derived_id(&[&progress.trigger_id, &self.saga().name, self.id, &what]))
        };
        let given = pending.iter().map(|fact| Given {
            r#type: fact.kind,
            id: id(fact).unwrap_or_default(),
            payload: &fact.note,
        });
        let body = serde_json::to_string(&given.collect::<Vec<_>>()).expect("facts have only text keys");
        let expected_version = Some(progress.version - pending.len() as i64);
        let errand = Errand { expected_version, ..self.errand(progress, &self.saga().name, RECORD, self.id, body) };
        self.shared.post.send(&errand).await?;
        for fact in pending.drain(..) {
            self.shared.meters.count(self.index, &fact);
            if fact.kind == Kind::Parked {
                let (saga, reason) = (&self.saga().name, fact.note.reason);
                tracing::error!(saga, id = &**self.id, reason, "a saga is parked; see `foldline sagas`");
            }
        }
        Ok(())
    }

    async fn command(
        &self,
        progress: &Progress,
        command: usize,
        id: &str,
        body: Option<&String>,
        (key, left): (&str, i64),
    ) -> Outcome {
        let command = &self.shared.plan.service.commands[command];
        let aggregate = &self.shared.plan.aggregates[command.aggregate];
        let Some(body) = body else {
            let key = key_digest(aggregate.stream.as_deref().unwrap_or_default(), id, key);
            let partition = self.shared.post.logs.partition_of(id);
            return match self.read(move |logs| logs.with(partition, |log| log.receipts(&[&key]))).await {
                Ok(found) if found[0].is_some() => Outcome::Answered(Vec::new()),
                Ok(_) => Outcome::Absent,
                Err(_) => Outcome::Unknown { reason: "the log cannot be read".into(), may_pass: true },
            };
        };
        let errand = self.errand(progress, &aggregate.name, &command.name, id, body.clone());
        let (key, not_after) = (Some(key.to_string()), Some(log::now() + left));
        let errand = Errand { idempotency_key: key.clone(), causation_id: key, not_after, ..errand };
        let Err(Refusal { reason, detail, .. }) = self.shared.post.send(&errand).await else {
            return Outcome::Answered(Vec::new());
        };
        match reason {
            // Only an earlier attempt has this key.
            Reason::KeyReused => Outcome::Answered(Vec::new()),
            Reason::Refused | Reason::NotFound | Reason::AlreadyExists => Outcome::Refused(detail),
            Reason::Invalid | Reason::TooLarge => Outcome::Failed { reason: detail, may_pass: false },
            Reason::Unknown => Outcome::Unknown { reason: detail, may_pass: true },
            _ => Outcome::Failed { reason: detail, may_pass: true },
        }
    }

    async fn perform(&self, progress: &Progress, Sending { operation_id, until, request, .. }: &Sending) -> Outcome {
        // From then on, another runner may take the attempt as lost.
        let left @ 1.. = until - (self.shared.clock)() else {
            return Outcome::Failed { reason: "its time had passed before it could be sent".into(), may_pass: true };
        };
        match request {
            Request::Command { command, id, body } => {
                self.command(progress, *command, id, body.as_ref(), (operation_id, left)).await
            }
            Request::Call(call) => {
                self.shared.lines[call.provider].send(call, operation_id, Duration::from_micros(left as u64)).await
            }
        }
    }

    /// The error is about the log, and the saga is then as that has it.
    pub async fn drive(&self) -> Result<Standing, String> {
        let (mut known, mut heard, mut setbacks) = (self.begin(), None, 0);
        loop {
            let draft = if let Some(draft) = known.take() { Ok(draft) } else { self.load().await };
            let trouble = match draft {
                Err(why) => why,
                Ok(mut draft) => {
                    let (sending, due) = self.plan(&mut draft, heard.as_ref());
                    match (self.record(&mut draft, due).await, sending) {
                        (Ok(()), Some(sending)) => {
                            let outcome = self.perform(&draft.progress, &sending).await;
                            (known, heard, setbacks) = (Some(draft), Some((sending, outcome)), 0);
                            continue;
                        }
                        (Ok(()), None) => return Ok(Standing::of(draft.progress, due)),
                        // Something else has come first. The answer is judged again after that.
                        (Err(refusal), _) if refusal.reason == Reason::VersionConflict && setbacks < SETBACKS => {
                            setbacks += 1;
                            continue;
                        }
                        (Err(refusal), _) => refusal.detail,
                    }
                }
            };
            setbacks += 1;
            if heard.is_none() || setbacks > SETBACKS || self.shared.patience.is_stopping() {
                return Err(trouble);
            }
            tokio::time::sleep(SETBACK_PAUSE).await;
        }
    }
}
