//! One aggregate's events, each with the state after it, by the same run that makes the tables.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use foldline_model::row::Unpack;
use foldline_model::{Datum, render};
use foldline_operators::decode::Lens;
use foldline_plan::purpose::{Cut, Purpose};
use foldline_plan::sink::Findings;
use foldline_plan::{Options, Plan};
use foldline_sinks::Delta;
use foldline_stores::Patience;

use crate::generation::Generation;
use crate::outlets::Capture;
use crate::role::Role;
use crate::{Error, Means, Run};

/// Answers by one generation's rules, order and repairs.
pub struct Historian(Generation);

/// An applied event. Its parts are JSON objects, without their NULLs but for the state's.
pub struct Moment {
    pub version: i64,
    pub event_type: String,
    pub occurred_at: Option<String>,
    pub envelope: String,
    pub payload: String,
    pub state: String,
}

pub struct History {
    fields: [Vec<FieldRef>; 3],
    events: Delta,
    /// As JSON objects: the aggregate's row of the gaps, and its rejects without their records.
    pub gap: Option<String>,
    pub rejects: Vec<String>,
    pub has_findings: bool,
}

fn object<'a>(
    fields: &'a [FieldRef],
    values: impl Iterator<Item = Datum<'a>>,
    is_shown: impl Fn(&str, Datum) -> bool,
) -> String {
    let (members, mut text) =
        (fields.iter().zip(values).filter(|(field, value)| is_shown(field.name(), *value)), String::new());
    render::object(members.map(|(field, value)| (field.name(), value, field.data_type())), &mut text);
    text
}

impl Historian {
    /// `generation` may be one of a plan for any purpose.
    pub fn new(generation: &Generation) -> Result<Historian, Error> {
        let plan = match generation.plan.options.purpose {
            Purpose::History => generation.plan.clone(),
            _ => generation
                .plan
                .with_options(&Options { purpose: Purpose::History, ..generation.plan.options.clone() })?
                .into(),
        };
        Ok(Historian(Generation { plan, ..generation.clone() }))
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.0.plan
    }

    pub fn ask(&self, aggregate: usize, id: &str, cut: Option<Cut>, means: Means) -> Result<History, Error> {
        let (plan, capture) = (self.plan(), Capture::default());
        let run = Run::new(plan.clone(), means, Role::Apart { is_guided: true }, Patience::default());
        let focus = Some((aggregate, Lens { only: Some(id.as_bytes().into()), cut }));
        Run { generation: Some(self.0.clone()), focus, capture: Some(capture.clone()), ..run }.execute(&|_| {})?;
        let (tables, name, mut is_open) = (capture.take().0, Datum::text(&plan.aggregates[aggregate].name), false);
        let mut findings = |kind: Findings, column: usize| {
            let (fields, rows) = (kind.table().fields, tables[kind as usize].whole()?);
            let own = rows.iter().map(|own| Unpack::new(own.0)).filter(|row| row.clone().nth(column) == Some(name));
            let own = own.inspect(|row| is_open |= !row.clone().nth(2).is_some_and(|resolved| resolved.is_true()));
            Ok::<Vec<_>, Error>(
                own.map(|row| object(&fields, row, |name, value| name != "raw" && !value.is_null())).collect(),
            )
        };
        let (gap, rejects) = (findings(Findings::Gaps, 0)?.pop(), findings(Findings::Rejects, 3)?);
        let events = tables[Findings::ALL.len() + aggregate].clone();
        Ok(History { fields: plan.aggregates[aggregate].event_fields(), events, gap, rejects, has_findings: is_open })
    }
}

impl History {
    /// Gives `take` the events after the version `after` in their order, for as long as it says so.
    pub fn each(&self, after: Option<i64>, mut take: impl FnMut(Moment) -> bool) -> Result<(), Error> {
        let [envelope, payload, state] = &self.fields;
        for piece in self.events.pieces(&foldline_model::budget::Budget::unlimited()) {
            let piece = piece?;
            for (row, _) in piece.iter() {
                let mut values = Unpack::new(row);
                let own: Vec<_> = values.by_ref().take(envelope.len()).collect();
                let text = |column: usize| render::text(own[column], envelope[column].data_type());
                let version = own[1].as_exact().unwrap_or_default() as i64;
                let moment = || Moment {
                    version,
                    event_type: text(3).unwrap_or_default(),
                    occurred_at: text(5),
                    envelope: object(envelope, own.iter().copied(), |_, value| !value.is_null()),
                    payload: object(payload, values.clone(), |_, value| !value.is_null()),
                    state: object(state, values.clone().skip(payload.len()), |_, _| true),
                };
                if Some(version) > after && !take(moment()) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
