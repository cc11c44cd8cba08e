//! One round of a writer: the commands of each stream are decided in their order, and all are appended as one group.
//!
//! Every answer about a stream, also a refusal, stands only if the append finds the stream at the version that was decided on.

use std::collections::HashMap;
use std::time::Instant;

use foldline_stores::log::{self, Change, Event, Group, LogError, Stream};

use super::Writer;
use super::cache::Cached;
use crate::aggregates::State;
use crate::answer::{Answer, Position, Reason, Receipt};
use crate::decide::decide;
use crate::front::Job;

/// After this many conflicts, a command is decided while other writers are kept out.
const OPTIMISTIC_ATTEMPTS: u32 = 2;

/// The commands of one stream.
pub(super) struct Turn {
    pub stream: Stream,
    aggregate: usize,
    pub before: Cached,
    must_load: bool,
    pub after: Option<State>,
    pub jobs: Vec<Job>,
    /// One for each job. A receipt for an event of this round has no `seq` yet.
    pub answers: Vec<Answer>,
}

#[derive(Default)]
pub(super) struct Round {
    pub turns: Vec<Turn>,
    /// Calls that were refused before they came to a stream.
    pub refused: Vec<Job>,
    /// Once decided: a change for each turn, but those whose aggregates cannot be folded.
    pub group: Group,
    pub is_sent: bool,
}

impl Writer {
    /// Sorts the jobs by their streams.
    pub(super) fn arrange(&mut self, jobs: Vec<Job>) -> Round {
        let (mut round, mut places) = (Round::default(), HashMap::with_capacity(jobs.len()));
        for job in jobs {
            let Ok(order) = &job.order else {
                round.refused.push(job);
                continue;
            };
            let place = *places.entry(order.stream.clone()).or_insert_with(|| {
                let (stream, aggregate) = (order.stream.clone(), self.plan.service.commands[job.command].aggregate);
                let cached = if order.is_new { None } else { self.cache.take(&stream) };
                let must_load =
                    cached.as_ref().map_or(!order.is_new || job.conflicts > 0, |cached| cached.wary_turns > 0);
                let before =
                    cached.unwrap_or_else(|| Cached { state: self.aggregates.initial(aggregate), wary_turns: 0 });
                round.turns.push(Turn {
                    stream,
                    aggregate,
                    before,
                    must_load,
                    after: None,
                    jobs: Vec::new(),
                    answers: Vec::new(),
                });
                round.turns.len() - 1
            });
            round.turns[place].jobs.push(job);
        }
        round
    }

    /// Gives the last event of each command that has used one of the round's idempotency keys.
    fn load(&mut self, turns: &mut [Turn]) -> Result<HashMap<String, Event>, LogError> {
        if turns.iter().any(|turn| turn.jobs[0].conflicts >= OPTIMISTIC_ATTEMPTS) {
            self.log.hold()?;
        }
        let loading = turns.iter_mut().filter(|turn| turn.must_load);
        let loading: Vec<_> = loading.map(|turn| (&turn.stream, turn.aggregate, &mut turn.before.state)).collect();
        if !loading.is_empty() {
            let started = Instant::now();
            self.aggregates.catch_up(&mut *self.log, loading)?;
            self.meters.load_seconds.observe(started.elapsed().as_secs_f64());
        }
        // After the states, so that no key is missed that is in the events which they have.
        let jobs = turns.iter().filter(|turn| turn.before.state.version > 0).flat_map(|turn| &turn.jobs);
        let keys: Vec<_> = jobs.filter_map(|job| job.metadata.idempotency_key.as_deref()).collect();
        let found = keys.iter().zip(self.log.receipts(&keys)?);
        Ok(found.filter_map(|(key, event)| Some((key.to_string(), event?))).collect())
    }

    fn receipt(&self, event: &Event, is_repeat: bool) -> Receipt {
        let (aggregate_id, command_id) = (event.stream.id.clone(), event.metadata.command_id.clone());
        let position = Position { seq: event.seq, ..self.start.clone() };
        Receipt { aggregate_id, version: event.version, position, command_id, is_repeat }
    }

    fn take_turn(&mut self, turn: &mut Turn, keyed: &HashMap<String, Event>, time: i64) -> Change {
        let (mut events, mut audit) = (Vec::<Event>::new(), Vec::with_capacity(turn.jobs.len()));
        for job in &turn.jobs {
            let Ok(order) = &job.order else { continue };
            let (key, count) = (&job.metadata.idempotency_key, events.len());
            let earlier = key.as_ref().and_then(|own| {
                keyed.get(own).or_else(|| events.iter().find(|event| event.metadata.idempotency_key == *key))
            });
            let answer = match earlier {
                Some(event) if event.metadata.request_digest == job.metadata.request_digest => {
                    Ok(self.receipt(event, true))
                }
                Some(_) => Err(Reason::KeyReused.because("this idempotency key has been used for another request")),
                None => {
                    self.arena.reset();
                    let state = turn.after.as_ref().unwrap_or(&turn.before.state);
                    decide(&self.plan, &mut self.aggregates, (job, order), state, time, &self.arena).map(
                        |(mut own, after)| {
                            turn.after = Some(after);
                            events.append(&mut own);
                            self.receipt(&events[events.len() - 1], false)
                        },
                    )
                }
            };
            audit.push(job.audit_row(&self.plan, &answer, events.len() - count, time));
            turn.answers.push(answer);
        }
        let (state, every) = (turn.after.as_ref().unwrap_or(&turn.before.state), self.plan.service.snapshot_every);
        let snapshot =
            (every > 0 && state.version > state.floor && state.version - state.saved_version >= every).then(|| {
                let state = turn.after.get_or_insert_with(|| turn.before.state.clone());
                state.saved_version = state.version;
                self.aggregates.snapshot(&turn.stream, turn.aggregate, state)
            });
        Change {
            stream: turn.stream.clone(),
            expected_version: turn.before.state.version,
            floor: turn.before.state.floor,
            events,
            audit,
            snapshot,
            is_stale: false,
        }
    }

    pub(super) fn carry_out(&mut self, round: &mut Round) -> Result<(), LogError> {
        let (keyed, time) = (self.load(&mut round.turns)?, log::now());
        for turn in round.turns.extract_if(.., |turn| turn.before.state.fault.is_some()) {
            let fault = turn.before.state.fault.unwrap_or_default();
            tracing::error!(
                stream_type = &*turn.stream.kind,
                stream_id = &*turn.stream.id,
                "an aggregate cannot be loaded"
            );
            // The reason can quote a payload.
            let detail = format!(
                "the aggregate cannot be loaded: {}; `foldline rejects` says why",
                fault.split(':').next().unwrap_or_default()
            );
            for mut job in turn.jobs {
                job.order = Err(Reason::Unfoldable.because(&detail));
                round.refused.push(job);
            }
        }
        round.group.changes = round.turns.iter_mut().map(|turn| self.take_turn(turn, &keyed, time)).collect();
        round.group.audit = self.unwritten.drain(..self.unwritten.len().min(super::GROUP_JOBS)).collect();
        for job in &round.refused {
            round.group.audit.extend(
                job.order.as_ref().err().map(|refusal| job.audit_row(&self.plan, &Err(refusal.clone()), 0, time)),
            );
        }
        let mut deferred = Vec::new();
        if self.plan.service.snapshots_in_background {
            deferred.extend(round.group.changes.iter_mut().map(|change| change.snapshot.take()));
        }

        let started = Instant::now();
        round.is_sent = true;
        self.log.append(&mut round.group)?;
        self.meters.append_seconds.observe(started.elapsed().as_secs_f64());
        let deferred = deferred.into_iter().zip(&round.group.changes).filter(|(_, change)| !change.is_stale);
        for snapshot in deferred.filter_map(|(snapshot, _)| snapshot) {
            self.meters.note_snapshot(&snapshot);
            // A snapshot only saves time, so one that finds no room is dropped.
            let _ = self.snapshots.try_send((self.start.partition, snapshot));
        }
        Ok(())
    }
}
