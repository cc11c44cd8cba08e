//! The write side of one test: the real writers and the real runner of sagas, on the sandbox's log.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldline::Patience;
use foldline_commands::saga::{Clock, Open, Post, Runner, Share, Status, events_of, open_sagas};
use foldline_commands::{Call, Front, Logs, Meters, Ownership, Refusal};
use foldline_plan::authoring::{Pattern, Sending, Step, Verdict};
use foldline_stores::log::{self, Event};
use tokio::runtime::Runtime;

use super::Attempt;
use super::compare::Failure;

const POLL: Duration = Duration::from_millis(5);
/// How long sagas may take to come to rest.
const PATIENCE: Duration = Duration::from_secs(30);
/// In microseconds. An answer to a wait that has changed nothing for this long was not a decisive one.
const UNHEEDED: i64 = 2_000_000;

pub struct Service {
    logs: Arc<Logs>,
    front: Arc<Front>,
    runner: Option<JoinHandle<()>>,
    clock: Clock,
    /// In microseconds, how far that is ahead.
    passed: Arc<AtomicI64>,
    patience: Patience,
    runtime: Runtime,
}

/// Both sides of a failure, unless the answer is the expected one.
fn judge(verdict: &Verdict, answer: &Result<Vec<Event>, Refusal>) -> Option<(Vec<String>, Vec<String>)> {
    let is_event = |((name, payload), event): (&(String, Pattern), &Event)| {
        *name == event.event_type && payload.matches(&event.payload)
    };
    let expected = match (verdict, answer) {
        (Verdict::Accepted, Ok(_)) => return None,
        (Verdict::Emits(all), Ok(events)) if all.len() == events.len() && all.iter().zip(events).all(is_event) => {
            return None;
        }
        (Verdict::Refused(text), Err(refusal)) if *text == refusal.detail || text == refusal.reason.name() => {
            return None;
        }
        (Verdict::Accepted, _) => vec!["accepted".into()],
        (Verdict::Emits(all), _) => all.iter().map(|(name, payload)| format!("{name} {payload}")).collect(),
        (Verdict::Refused(text), _) => vec![format!("refused: {text}")],
    };
    let actual = match answer {
        Ok(events) => events.iter().map(|event| format!("{} {}", event.event_type, event.payload)).collect(),
        Err(refusal) => vec![format!("{}: {}", refusal.reason.name(), refusal.detail)],
    };
    Some((expected, actual))
}

impl Service {
    pub fn start(logs: Arc<Logs>) -> Attempt<Service> {
        let (patience, passed) = (Patience::endless(), Arc::new(AtomicI64::new(0)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let front = Arc::new(Front::start(&logs, logs.writers(&Ownership::default())?, &Meters::default(), &patience));
        let ahead = passed.clone();
        let clock: Clock = Arc::new(move || log::now().saturating_add(ahead.load(Ordering::Relaxed)));
        let runner = || Runner::new(Post::new(&logs, Some(front.clone())), Share::ALL, clock.clone(), &patience);
        let runner = (!logs.plan.service.sagas.is_empty()).then(runner).transpose()?;
        let runner = runner.map(|runner| std::thread::spawn(move || runner.run()));
        Ok(Service { logs, front, runner, clock, passed, patience, runtime })
    }

    /// The events that the command has appended, or its refusal.
    fn send(&self, Sending { command, id, actor, body, .. }: &Sending) -> Attempt<Result<Vec<Event>, Refusal>> {
        let (aggregate_id, actor, body) = (id.as_deref(), actor.as_deref(), body.as_bytes());
        let call = Call { command: *command, aggregate_id, actor, body, ..Call::default() };
        let receipt = match self.runtime.block_on(self.front.submit(&call)) {
            Ok(receipt) => receipt,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let aggregate = &self.logs.plan.aggregates[self.logs.plan.service.commands[*command].aggregate];
        let mut events = events_of(&self.logs, aggregate.stream.as_deref().unwrap_or_default(), &receipt.aggregate_id)?;
        events.retain(|event| !receipt.is_repeat && event.metadata.command_id == receipt.command_id);
        Ok(Ok(events))
    }

    /// Whether it has something to do before a timer, an answer or a person gives it more.
    fn is_busy(&self, open: &Open) -> bool {
        let has_new_answer = || {
            let events = events_of(&self.logs, &self.logs.plan.service.sagas[open.saga].name, open.id);
            let last = events.ok().and_then(|mut events| events.pop());
            last.is_some_and(|last| last.event_type == "Signalled" && log::now() < last.occurred_at + UNHEEDED)
        };
        match (open.status, open.due) {
            _ if open.is_held => false,
            (Status::Running | Status::Compensating, _) => true,
            (_, Some(due)) => due <= (self.clock)(),
            (status, None) => status.has_ended() || has_new_answer(),
        }
    }

    /// Waits for the sagas and reactions, and gives those that have not come to rest.
    fn settle(&self) -> Attempt<Vec<String>> {
        let (began, sagas) = (Instant::now(), &self.logs.plan.service.sagas);
        let show = |own: &Open| {
            format!(
                "{} {:?} is {} at {}",
                sagas[own.saga].name,
                own.id,
                own.status.name(),
                own.step.unwrap_or("its start")
            )
        };
        loop {
            let busy: Vec<_> =
                open_sagas(&self.logs, |open| open.iter().filter(|own| self.is_busy(own)).map(show).collect())?;
            if busy.is_empty() || began.elapsed() > PATIENCE {
                return Ok(busy);
            }
            std::thread::sleep(POLL);
        }
    }

    /// `number` counts the test's steps from 1.
    pub fn take(&self, number: usize, step: &Step) -> Attempt<Option<Failure>> {
        match step {
            Step::Pass(time) => _ = self.passed.fetch_add(time.as_micros().min(1 << 52) as i64, Ordering::Relaxed),
            Step::Send(sending) => {
                if let Some((expected, actual)) = judge(&sending.verdict, &self.send(sending)?) {
                    let command = &self.logs.plan.service.commands[sending.command];
                    let aggregate = &self.logs.plan.aggregates[command.aggregate].name;
                    let subject = format!("command {number}, {aggregate}.{}", command.name);
                    return Ok(Some(Failure { subject, expected, actual }));
                }
            }
        }
        let actual = if self.runner.is_some() { self.settle()? } else { Vec::new() };
        let expected = vec![format!("at rest within {} s", PATIENCE.as_secs())];
        Ok((!actual.is_empty()).then(|| Failure { subject: format!("sagas after command {number}"), expected, actual }))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.patience.stop();
        drop(self.runner.take().map(JoinHandle::join));
        self.front.stop();
    }
}
