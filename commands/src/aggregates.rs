//! Loads aggregates from the log: a snapshot if there is a sound one, and then the events after it.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use foldline_model::fold::Outcome;
use foldline_model::{Arena, Cell, Datum, Row};
use foldline_operators::decode::StreamFolder;
use foldline_plan::Plan;
use foldline_stores::log::{Event, Log, LogError, PAGE_EVENTS, Snapshot, Stream};
use foldline_stores::series::checksum;

use crate::past::Past;

/// Starts a snapshot's fingerprint.
const SNAPSHOT_FORMAT: u32 = 1;
/// Events are folded this many at a time.
const BATCH_EVENTS: usize = 512;

#[derive(Clone, Debug)]
pub struct State {
    pub version: i64,
    /// False before the first event, and after one that deletes.
    pub exists: bool,
    pub cells: Vec<Cell>,
    /// The version of its last snapshot, or 0.
    pub(crate) saved_version: i64,
    /// The version that it has in the archives in front of the log, where that has been looked up.
    pub(crate) floor: i64,
    /// Why the event after `version` cannot be folded.
    pub fault: Option<String>,
}

/// A stream, the position of its aggregate in the plan, and its state as far as that is known.
pub(crate) type Loading<'a> = (&'a Stream, usize, &'a mut State);

pub struct Aggregates {
    plan: Arc<Plan>,
    /// For the aggregates that have commands.
    folders: Vec<Option<(StreamFolder, String)>>,
    pasts: Vec<Option<Past>>,
    arena: Arena,
}

fn seal(snapshot: &Snapshot, state: &str) -> String {
    let Snapshot { stream, version, fingerprint, .. } = snapshot;
    checksum(format!("{} {} {version} {fingerprint} {state}", stream.kind, stream.id).as_bytes())
}

impl Aggregates {
    pub fn new(plan: &Arc<Plan>) -> Aggregates {
        let has_commands = |index: usize| plan.service.commands.iter().any(|command| command.aggregate == index);
        let folder = |index: usize| {
            let fingerprint =
                format!("{SNAPSHOT_FORMAT}:{}", plan.fingerprint.of_aggregate(&plan.aggregates[index].name));
            has_commands(index).then(|| (StreamFolder::new(plan, index), fingerprint))
        };
        Aggregates {
            plan: plan.clone(),
            folders: (0..plan.aggregates.len()).map(folder).collect(),
            pasts: (0..plan.aggregates.len())
                .map(|index| has_commands(index).then(|| Past::of(plan, index))?)
                .collect(),
            arena: Arena::default(),
        }
    }

    /// Fails if an aggregate has events in files that it cannot be looked up in.
    pub fn verify_archives(&mut self) -> Result<(), LogError> {
        self.pasts.iter_mut().flatten().try_for_each(Past::verify)
    }

    pub(crate) fn initial(&self, aggregate: usize) -> State {
        let cells = self.plan.aggregates[aggregate].state.initial.clone();
        State { version: 0, exists: false, cells, saved_version: 0, floor: 0, fault: None }
    }

    fn fingerprint(&self, aggregate: usize) -> &str {
        self.folders[aggregate].as_ref().map_or("", |own| &own.1)
    }

    pub(crate) fn snapshot(&self, stream: &Stream, aggregate: usize, state: &State) -> Snapshot {
        let packed = STANDARD
            .encode(&*Row::pack([Datum::Bool(state.exists)].into_iter().chain(state.cells.iter().map(Cell::get))));
        let fingerprint = self.fingerprint(aggregate).into();
        let snapshot = Snapshot { stream: stream.clone(), version: state.version, fingerprint, state: String::new() };
        Snapshot { state: format!("{} {packed}", seal(&snapshot, &packed)), ..snapshot }
    }

    /// `None` for one of other rules, or a damaged one.
    fn restore(&self, aggregate: usize, snapshot: &Snapshot) -> Option<State> {
        let (sum, packed) =
            snapshot.state.split_once(' ').filter(|_| snapshot.fingerprint == self.fingerprint(aggregate))?;
        let row = Row::new(&STANDARD.decode(packed).ok().filter(|_| sum == seal(snapshot, packed))?);
        let (version, cells) = (snapshot.version, row.iter().skip(1).map(Cell::new).collect());
        Some(State { version, exists: row.get(0).is_true(), cells, saved_version: version, floor: 0, fault: None })
    }

    /// Folds the stream's next events. At one that is poison it gives that one's position and the reason,
    /// and `state` is then of no use.
    pub(crate) fn fold(
        &mut self,
        aggregate: usize,
        state: &mut State,
        events: &[Event],
    ) -> Result<(), (usize, String)> {
        let (Some((folder, _)), Some(last)) = (&mut self.folders[aggregate], events.last()) else { return Ok(()) };
        self.arena.reset();
        let (arena, aggregate) = (&self.arena, &self.plan.aggregates[aggregate]);
        let column = |value: fn(&Event) -> Datum| &*arena.collect(events.iter().map(value));
        let envelope = aggregate.envelope.iter().map(|field| {
            column(match field.name().as_str() {
                "aggregate_id" => |event| Datum::text(&event.stream.id),
                "version" => |event| Datum::Int(event.version),
                "event_id" => |event| Datum::text(&event.id),
                "event_type" => |event| Datum::text(&event.event_type),
                "schema_version" => |event| Datum::Int(event.schema_version),
                "occurred_at" => |event| Datum::Int(event.occurred_at),
                "correlation_id" => |event| Datum::optional(event.metadata.correlation_id.as_deref()),
                "causation_id" => |event| Datum::optional(event.metadata.causation_id.as_deref()),
                "stream_type" => |event| Datum::text(&event.stream.kind),
                "actor" => |event| Datum::optional(event.metadata.actor.as_deref()),
                _ => |_| Datum::Null,
            })
        });
        if let Some(odd) = events.iter().zip(state.version + 1..).position(|(event, next)| event.version != next) {
            return Err((odd, "the version before it is missing".into()));
        }
        let payloads = column(|event| Datum::text(&event.payload));
        state.exists = folder.fold(aggregate, envelope.collect(), payloads, &mut state.cells, arena)? == Outcome::Kept;
        state.version = last.version;
        Ok(())
    }

    fn fold_stored(&mut self, (_, aggregate, state): &mut Loading, events: &mut Vec<Event>) {
        if state.fault.is_none()
            && let Err((index, why)) = self.fold(*aggregate, state, events)
        {
            state.fault = Some(format!("its event at version {} cannot be folded: {why}", events[index].version));
        }
        events.clear();
    }

    /// Brings each state up to the end of its stream.
    pub(crate) fn catch_up(&mut self, log: &mut dyn Log, mut loading: Vec<Loading>) -> Result<(), LogError> {
        if self.plan.service.snapshot_every > 0 {
            let unknown: Vec<_> = loading.iter_mut().filter(|own| own.2.version == 0).collect();
            let snapshots = log.snapshots(&unknown.iter().map(|own| own.0).collect::<Vec<_>>())?;
            for ((_, aggregate, state), snapshot) in unknown.into_iter().zip(snapshots) {
                snapshot
                    .and_then(|own| self.restore(*aggregate, &own))
                    .into_iter()
                    .for_each(|restored| **state = restored);
            }
        }
        for (aggregate, past) in
            self.pasts.iter_mut().enumerate().filter_map(|(index, past)| Some((index, past.as_mut()?)))
        {
            let unknown = loading.iter_mut().filter(|own| own.1 == aggregate && own.2.version == 0);
            past.load(&mut unknown.map(|own| (&*own.0.id, &mut *own.2)).collect::<Vec<_>>())?;
        }
        while !loading.is_empty() {
            let after: Vec<_> = loading.iter().map(|own| (own.0, own.2.version)).collect();
            let (mut batch, mut current) = (Vec::new(), 0);
            log.events(&after, &mut |index, event| {
                if index != current || batch.len() == BATCH_EVENTS {
                    self.fold_stored(&mut loading[std::mem::replace(&mut current, index)], &mut batch);
                }
                batch.push(event);
            })?;
            self.fold_stored(&mut loading[current], &mut batch);
            let mut before = after.iter().map(|own| own.1);
            loading.retain(|own| before.next() == Some(own.2.version - PAGE_EVENTS as i64) && own.2.fault.is_none());
        }
        Ok(())
    }

    /// One aggregate's row, as the log has it now.
    pub fn load(&mut self, log: &mut dyn Log, aggregate: usize, id: &str) -> Result<State, LogError> {
        let kind = self.plan.aggregates[aggregate].stream.as_deref().unwrap_or_default();
        let (stream, mut state) = (Stream { kind: kind.into(), id: id.into() }, self.initial(aggregate));
        self.catch_up(log, vec![(&stream, aggregate, &mut state)])?;
        state.cells.truncate(self.plan.aggregates[aggregate].own_columns());
        Ok(state)
    }
}
