//! Matches a saga in flight with the steps that the pipeline file has now, and gives their expressions its values.

use arrow::datatypes::FieldRef;
use foldline_model::expr::Scope;
use foldline_model::json::{Members, member_names};
use foldline_model::{Arena, Datum, Expr, render};
use foldline_plan::saga::{Action, Saga, Step, column};
use serde_json::value::RawValue;

use super::fact::Outline;
use super::progress::{Op, Phase, Progress, Track};
use crate::input::derived_id;

/// Of a trigger's values, and of a step's result.
pub(super) const VALUES_BYTES: usize = 64 << 10;
/// Starts the reason of a saga that goes on by itself once its steps fit. It is stored.
pub(super) const MISFIT: &str = "it does not fit the step";

/// What is prepared once for each saga of a plan.
pub(super) struct Script {
    input: Members,
    replies: Vec<[Members; 2]>,
    /// What a new saga is started with.
    pub outline: Vec<Outline>,
}

impl Script {
    pub fn new(saga: &Saga) -> Script {
        let members = |fields: &[FieldRef]| Members::of(fields).expect("every declarable type can be read from JSON");
        let outline = |step: &Step| Outline {
            name: step.name.clone(),
            does: step.does().into(),
            undo: step.compensation.as_ref().map(|action| action.target.clone()),
            pivot: step.is_pivot,
        };
        Script {
            input: members(&saga.trigger.input),
            replies: saga.steps.iter().map(|step| step.replies.each_ref().map(|own| members(&own.fields))).collect(),
            outline: saga.steps.iter().filter(|step| !step.is_retired).map(outline).collect(),
        }
    }
}

/// What a reply or a callback says.
pub(super) enum Judged {
    /// With the declared fields, and nothing else of it.
    Succeeded(Option<Box<RawValue>>),
    Declined,
    Unknown(String),
}

pub(super) struct Values<'a> {
    pub saga: &'a Saga,
    script: &'a Script,
    id: &'a str,
    pub progress: &'a Progress,
    /// For each track, its position among the saga's steps.
    steps: Vec<Option<usize>>,
    has_input: bool,
    columns: Vec<Datum<'a>>,
    arena: &'a Arena,
}

/// Reads values that a saga has stored, and says whether they are a JSON object. Those that it lacks become errors.
fn read_stored<'a>(
    (members, fields): (&Members, &[FieldRef]),
    text: &'a str,
    is_read: impl Fn(usize) -> bool,
    values: &mut [Datum<'a>],
    arena: &'a Arena,
) -> bool {
    let is_object = members.read(text.as_bytes(), values, arena).is_ok();
    if values.iter().enumerate().any(|(index, value)| value.is_null() && is_read(index)) {
        let given = member_names(text.as_bytes()).unwrap_or_default();
        for (field, value) in fields.iter().zip(values).filter(|own| !given.contains(own.0.name())) {
            *value = arena.error(format_args!("it has not stored `{}`", field.name()));
        }
    }
    is_object
}

impl<'a> Values<'a> {
    pub fn new(saga: &'a Saga, script: &'a Script, id: &'a str, progress: &'a Progress, arena: &'a Arena) -> Self {
        let (mut columns, trigger) = (vec![Datum::Null; saga.width], &saga.trigger);
        (columns[column::SAGA_ID], columns[column::FAILURE]) =
            (Datum::text(id), Datum::optional(progress.failure.as_deref()));
        let (input, is_kept) =
            (&mut columns[column::INPUT..][..trigger.input.len()], |own| trigger.kept.contains(&own));
        let has_input = read_stored((&script.input, &trigger.input), &progress.input, is_kept, input, arena);
        let find = |track: &Track| saga.steps.iter().position(|step| step.name == track.outline.name);
        let steps: Vec<_> = progress.tracks.iter().map(find).collect();
        for (index, track) in steps.iter().zip(&progress.tracks).filter_map(|(index, track)| Some(((*index)?, track))) {
            let (reply, members) = (&saga.steps[index].replies[0], &script.replies[index][0]);
            if let Some(result) = &track.result {
                read_stored((members, &reply.fields), result, |_| true, &mut columns[reply.columns.clone()], arena);
            }
        }
        Values { saga, script, id, progress, steps, has_input, columns, arena }
    }

    pub fn step(&self, track: usize) -> Option<&'a Step> {
        self.steps[track].map(|index| &self.saga.steps[index])
    }

    /// What the step of a track reads, and this saga does not have.
    fn lack(&self, track: usize, step: &Step) -> Option<String> {
        let is_done = self.progress.tracks[track].operations[0].is_done();
        (if is_done { &step.undo_reads } else { &step.reads }).iter().find_map(|column| {
            let source = self.saga.steps.iter().position(|other| other.replies[0].columns.contains(column));
            match source.filter(|source| !self.steps[..=track].contains(&Some(*source))) {
                Some(source) => Some(format!("it has no step `{}` before it", self.saga.steps[source].name)),
                None => self.columns[*column].as_error().map(str::to_string),
            }
        })
    }

    /// Why the pipeline file cannot take the saga to its end, if it cannot.
    pub fn misfit(&self) -> Option<String> {
        if !self.has_input {
            return Some(format!("its trigger cannot be read: {}", render::excerpt(self.progress.input.as_bytes())));
        }
        let (has_failed, is_past_pivot) = (self.progress.failure.is_some(), self.progress.is_past_pivot());
        let is_needed = |Track { outline, operations: [forward, back], .. }: &Track| match forward.phase {
            Phase::Succeeded => outline.undo.is_some() && !back.is_done() && (has_failed || !is_past_pivot),
            Phase::Skipped => false,
            Phase::Failed => forward.until.is_some(),
            _ => !has_failed,
        };
        self.progress.tracks.iter().enumerate().filter(|own| is_needed(own.1)).find_map(|(index, track)| {
            let (Outline { name, does, undo, .. }, is_watched) =
                (&track.outline, track.operations[0].phase == Phase::Failed);
            let why = match self.step(index) {
                None => "the pipeline file no longer has it".into(),
                Some(step) if step.does() != does => format!("it was {does}, and is now {}", step.does()),
                Some(step)
                    if let Some(undo) = undo
                        && step.compensation.as_ref().is_none_or(|own| own.target != *undo) =>
                {
                    format!("its compensation is no longer {undo}")
                }
                Some(step) if is_watched && !step.action().is_some_and(Action::can_be_looked_up) => {
                    "it has lost its `status`".into()
                }
                Some(step) => self.lack(index, step)?,
            };
            Some(format!("{MISFIT} `{name}`: {why}"))
        })
    }

    /// The same for every attempt, in every process, and after a restore of the log.
    pub fn operation_id(&self, Op { track, is_compensation }: Op) -> String {
        let (step, way) = (&self.progress.tracks[track].outline.name, if is_compensation { "back" } else { "forward" });
        derived_id(&[&self.progress.trigger_id, &self.saga.name, self.id, step, way])
    }

    fn name_operation(&self, op: Op, step: &Step, columns: &mut [Datum<'a>]) {
        for (column, op) in
            [(column::OPERATION_ID, op), (column::STEP_OPERATION_ID, Op { is_compensation: false, ..op })]
        {
            if step.reads.contains(&column) {
                columns[column] = self.arena.text(self.operation_id(op));
            }
        }
    }

    /// Makes `op` the operation that expressions are about.
    pub fn focus(&mut self, op: Op, step: &Step, now: i64, expiry: i64) {
        let mut columns = std::mem::take(&mut self.columns);
        self.name_operation(op, step, &mut columns);
        (columns[column::NOW], columns[column::EXPIRY]) = (Datum::Int(now), Datum::Int(expiry));
        self.columns = columns;
    }

    /// Gives `take` the value. The error names it as `what`.
    pub fn with<T>(&self, expr: &Expr, what: &str, take: impl FnOnce(Datum) -> T) -> Result<T, String> {
        match expr.evaluate(&Scope { columns: &self.columns, state: &[], variables: &[], arena: self.arena }) {
            Datum::Error(why) => Err(format!("{what} cannot be computed: {why}")),
            value => Ok(take(value)),
        }
    }

    /// Why it is unknown quotes nothing of `body`, which may hold secrets.
    pub fn judge(&self, op: Op, body: &[u8]) -> Judged {
        let Some(index) = self.steps[op.track] else { return Judged::Unknown("the step is gone".into()) };
        let (step, mut columns) = (&self.saga.steps[index], self.columns.clone());
        self.name_operation(op, step, &mut columns);
        let (way, mut text) = (usize::from(op.is_compensation), String::new());
        let (reply, result) = (&step.replies[way], &mut columns[step.replies[way].columns.clone()]);
        if !result.is_empty() {
            let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
            if self.script.replies[index][way].read(self.arena.bytes(body), result, self.arena).is_err() {
                return Judged::Unknown("the answer is not a JSON object".into());
            }
            let members = reply.fields.iter().zip(&*result);
            let is_wrong = |own: &(&FieldRef, &Datum)| own.1.is_error() || (own.1.is_null() && !own.0.is_nullable());
            if let Some((field, _)) = members.clone().find(is_wrong) {
                return Judged::Unknown(format!("the answer has no valid `{}`", field.name()));
            }
            render::object(members.map(|(field, value)| (field.name(), *value, field.data_type())), &mut text);
        }
        let scope = Scope { columns: &columns, state: &[], variables: &[], arena: self.arena };
        match reply.require.as_ref().map_or(Datum::Bool(true), |condition| condition.evaluate(&scope)) {
            _ if text.len() > VALUES_BYTES => {
                Judged::Unknown(format!("the result is larger than the limit of {} KiB", VALUES_BYTES >> 10))
            }
            Datum::Bool(true) => Judged::Succeeded(RawValue::from_string(text).ok()),
            Datum::Bool(false) => Judged::Declined,
            _ => Judged::Unknown("the answer does not decide `require`".into()),
        }
    }
}
