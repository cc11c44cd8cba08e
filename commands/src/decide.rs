//! A command and its aggregate's state give events, or a refusal. Nothing here does I/O.

use arrow::datatypes::FieldRef;
use foldline_model::expr::Scope;
use foldline_model::json::Members;
use foldline_model::native::{Call, Code, Registered};
use foldline_model::{Arena, Cell, Datum, render};
use foldline_plan::Plan;
use foldline_plan::command::{Creates, Decider, Sender};
use foldline_stores::log::{self, Event, Metadata, Trigger};

use crate::aggregates::{Aggregates, State};
use crate::answer::{Reason, Refusal};
use crate::front::{Job, Order};
use crate::input::derived_id;
use crate::saga::trigger;

/// Of one event's payload. With its envelope it fits a Kafka message of the default size.
const PAYLOAD_BYTES: usize = 768 << 10;

/// An event before it has a version.
struct Draft<'a> {
    /// Its position among the aggregate's.
    event: usize,
    id: Option<String>,
    payload: String,
    /// Those of its fields, where they are known.
    values: Option<&'a [Datum<'a>]>,
}

/// Also gives the state after the events, which have been folded as a projection will fold them.
pub(crate) fn decide(
    plan: &Plan,
    aggregates: &mut Aggregates,
    (job, order): (&Job, &Order),
    state: &State,
    time: i64,
    arena: &Arena,
) -> Result<(Vec<Event>, State), Refusal> {
    let command = &plan.service.commands[job.command];
    let (aggregate, version) = (&plan.aggregates[command.aggregate], state.version);
    let at_version = |refusal| Refusal { current_version: Some(version), ..refusal };
    let subject = || format!("{} {}", aggregate.name, render::excerpt(order.stream.id.as_bytes()));
    if order.is_throttled {
        return Err(Reason::Throttled.because("the tables are behind, and this command can wait"));
    }
    if order.not_after.is_some_and(|limit| time > limit) {
        return Err(Reason::Failed.because("its time has passed"));
    }
    match (command.creates, state.exists, order.expected_version) {
        (Creates::Never, false, _) => return Err(Reason::NotFound.because(format!("there is no {}", subject()))),
        (Creates::Always, true, _) => {
            return Err(at_version(Reason::AlreadyExists.because(format!("{} exists", subject()))));
        }
        (_, _, Some(expected)) if expected != version => {
            return Err(at_version(
                Reason::VersionConflict.because(format!("{} is at version {version}, not {expected}", subject())),
            ));
        }
        _ => {}
    }

    let refuse = |detail: String| at_version(Reason::Refused.because(detail));
    let is_sensitive = command.fields.iter().any(|field| field.is_sensitive);
    let fail = |what: String, why: &str| refuse(if is_sensitive { what } else { format!("{what}: {why}") });
    let actor = Datum::optional(job.metadata.actor.as_deref());
    let context = [Datum::text(&order.stream.id), Datum::Int(version), actor, Datum::Int(time)];
    let columns: Vec<_> = context.into_iter().chain(order.fields.iter()).collect();
    let scope = Scope { columns: &columns, state: &state.cells, variables: &[], arena };
    for (condition, message) in &command.guards {
        match condition.evaluate(&scope) {
            Datum::Bool(true) => {}
            Datum::Error(why) => return Err(fail(message.clone(), why)),
            _ => return Err(refuse(message.clone())),
        }
    }

    let mut drafts = Vec::with_capacity(command.emits.len());
    if command.sender == Sender::Recorder {
        let mut given = order.fields.iter().filter_map(Datum::as_bytes);
        while let [Some(name), Some(payload), Some(id)] = [given.next(), given.next(), given.next()] {
            let event =
                aggregate.events.iter().position(|own| own.name.as_ref().is_some_and(|it| it.as_bytes() == name));
            let event = event.ok_or_else(|| refuse(format!("a saga has no event {}", render::excerpt(name))))?;
            let id = (!id.is_empty()).then(|| render::escape_invalid(id));
            drafts.push(Draft { event, id, payload: render::escape_invalid(payload), values: None });
        }
    }
    let mut emitted = Vec::with_capacity(command.emits.len());
    if let Some(Decider { registered: Registered { code: Code::Decider(decide), .. }, types, events }) =
        &command.decider
    {
        let (input, cells) =
            ((Datum::Nested(&order.fields), &types[0]), arena.nested(state.cells.iter().map(Cell::get)));
        let call = Call { envelope: [context[0], context[1], context[3]], state: (cells, &types[1]), input, arena };
        let decided =
            decide(&call, events).map_err(|why| refuse(if is_sensitive { "it is refused".into() } else { why }))?;
        emitted.extend(
            decided
                .into_iter()
                .map(|(event, payload)| (event, &*arena.collect(payload.items().collect::<Vec<_>>().into_iter()))),
        );
    }
    for emit in command.emits.iter().filter(|_| command.sender != Sender::Recorder) {
        match emit.when.as_ref().map(|condition| condition.evaluate(&scope)) {
            None | Some(Datum::Bool(true)) => {}
            Some(Datum::Error(why)) => {
                let event_type = aggregate.events[emit.event].name.as_deref().unwrap_or_default();
                return Err(fail(format!("the condition of {event_type} cannot be computed"), why));
            }
            _ => continue,
        }
        emitted.push((emit.event, &*arena.collect(emit.payload.iter().map(|value| value.evaluate(&scope)))));
    }
    for (event, values) in emitted {
        let rule = &aggregate.events[event];
        if let Some((field, why)) =
            rule.fields.iter().zip(values).find_map(|(field, value)| Some((field, value.as_error()?)))
        {
            let event_type = rule.name.as_deref().unwrap_or_default();
            return Err(fail(format!("{event_type}.{} cannot be computed", field.name()), why));
        }
        let mut payload = String::with_capacity(128);
        let members = rule.fields.iter().zip(values).filter(|member| !member.1.is_null());
        render::object(members.map(|(field, value)| (field.name(), *value, field.data_type())), &mut payload);
        let key = job.metadata.idempotency_key.as_ref().filter(|_| order.derives_ids);
        let id = key.map(|key| derived_id(&[key, &drafts.len().to_string()]));
        drafts.push(Draft { event, id, payload, values: Some(values) });
    }

    let mut events = Vec::with_capacity(drafts.len());
    for Draft { event, id, payload, .. } in &mut drafts {
        let rule = &aggregate.events[*event];
        let event_type = rule.name.as_deref().unwrap_or_default();
        if payload.len() > PAYLOAD_BYTES {
            return Err(Reason::TooLarge
                .because(format!("{event_type} would be larger than the limit of {} KiB", PAYLOAD_BYTES >> 10)));
        }
        let Metadata { command_id, actor, correlation_id, causation_id, .. } = &job.metadata;
        events.push(Event {
            seq: 0,
            stream: order.stream.clone(),
            version: version + 1 + events.len() as i64,
            id: id.take().unwrap_or_else(|| log::new_id(time)),
            event_type: event_type.into(),
            schema_version: rule.schema.unwrap_or(1),
            occurred_at: time,
            payload: std::mem::take(payload),
            metadata: Metadata {
                command_id: command_id.clone(),
                actor: actor.clone(),
                correlation_id: correlation_id.clone(),
                causation_id: causation_id.clone(),
                ..Metadata::default()
            },
        });
    }
    let Some(Event { metadata, .. }) = events.last_mut() else {
        return Err(refuse("the command would change nothing".into()));
    };
    metadata.idempotency_key.clone_from(&job.metadata.idempotency_key);
    metadata.request_digest.clone_from(&job.metadata.request_digest);

    let mut after = state.clone();
    if let Err((index, why)) = aggregates.fold(command.aggregate, &mut after, &events) {
        return Err(fail(format!("the rule of {} does not take it", events[index].event_type), &why));
    }
    for saga in plan.service.sagas.iter().filter(|saga| saga.trigger.aggregate == command.aggregate) {
        for (event, Draft { values, .. }) in
            events.iter_mut().zip(&drafts).filter(|own| own.1.event == saga.trigger.event)
        {
            let values =
                values.unwrap_or_else(|| read_fields(&aggregate.events[saga.trigger.event].fields, event, arena));
            match trigger::mark(saga, event, values, &after.cells, arena) {
                Ok(()) => {}
                // What a runner records has happened. It is the saga to be set off that must wait for a person.
                Err((_, input)) if command.sender == Sender::Recorder => {
                    event.metadata.triggers.push(Trigger { name: saga.name.clone(), id: None, input });
                }
                Err((what, why)) => return Err(fail(what, &why)),
            }
        }
    }
    Ok((events, after))
}

/// Of an event that has been folded, and so can be read.
fn read_fields<'a>(fields: &[FieldRef], event: &Event, arena: &'a Arena) -> &'a [Datum<'a>] {
    let values = arena.repeat(Datum::Null, fields.len());
    Members::of(fields).map(|members| members.read(arena.bytes(event.payload.as_bytes()), values, arena));
    values
}
