//! Marks an event with the sagas and reactions that it sets off, before it is appended.

use foldline_model::expr::Scope;
use foldline_model::{Arena, Cell, Datum, Expr, render};
use foldline_plan::saga::{Saga, column};
use foldline_stores::log::{Event, Trigger};

use super::script::VALUES_BYTES;
use crate::front::check_name;

/// `payload` has the event's fields, and `state` is that after its command. The error says what failed, and then why.
pub(crate) fn mark(
    saga: &Saga,
    event: &mut Event,
    payload: &[Datum],
    state: &[Cell],
    arena: &Arena,
) -> Result<(), (String, String)> {
    let (trigger, metadata) = (&saga.trigger, &event.metadata);
    let envelope = [
        Datum::text(&event.stream.id),
        Datum::Int(event.version),
        Datum::text(&event.id),
        Datum::optional(metadata.actor.as_deref()),
        Datum::optional(metadata.correlation_id.as_deref()),
        Datum::Int(event.occurred_at),
    ];
    let columns = [Datum::Null; column::INPUT].into_iter().chain(envelope).chain(payload.iter().copied());
    let columns: Vec<_> = columns.chain(state.iter().map(Cell::get)).collect();
    let scope = Scope { columns: &columns, state: &[], variables: &[], arena };
    let failed = |why: &str| (format!("`{}` cannot be set off", saga.name), why.to_string());
    let text = |expr: &Expr| match expr.evaluate(&scope) {
        Datum::Error(why) => Err(failed(why)),
        value => Ok(value.as_bytes().map(render::escape_invalid).unwrap_or_default()),
    };
    match trigger.when.as_ref().map(|condition| condition.evaluate(&scope)) {
        None | Some(Datum::Bool(true)) => {}
        Some(Datum::Error(why)) => return Err(failed(why)),
        _ => return Ok(()),
    }
    let id = trigger.id.as_ref().map(text).transpose()?;
    id.as_ref().map(|id| check_name("its id", id)).transpose().map_err(|refusal| failed(&refusal.detail))?;
    let (mut input, fields) = (String::new(), &trigger.input);
    let kept =
        trigger.kept.iter().map(|&own| (fields[own].name(), columns[column::INPUT + own], fields[own].data_type()));
    render::object(kept, &mut input);
    if metadata.triggers.iter().map(|own| own.input.len()).sum::<usize>() + input.len() > VALUES_BYTES {
        return Err(failed(&format!(
            "the values that steps read are larger than the limit of {} KiB",
            VALUES_BYTES >> 10
        )));
    }
    event.metadata.triggers.push(Trigger { name: saga.name.clone(), id, input });
    Ok(())
}
