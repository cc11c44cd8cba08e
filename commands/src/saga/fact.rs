//! A saga's own events. They are stored, so a member may be added, but none may change its meaning.

use foldline_stores::log::{Event, as_time};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The end of the year 9999.
const LAST_TIME: i64 = 253_402_300_799_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Running,
    Waiting,
    Compensating,
    Parked,
    Completed,
    Compensated,
    /// Closed by a person.
    Resolved,
}

impl Status {
    pub fn has_ended(self) -> bool {
        self >= Status::Completed
    }

    pub fn name(self) -> &'static str {
        ["running", "waiting", "compensating", "parked", "completed", "compensated", "resolved"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    Started,
    /// The intent of an attempt, or the start of a wait.
    StepStarted,
    StepSucceeded,
    StepSkipped,
    /// It was refused, and may be.
    StepRefused,
    /// The saga turns back.
    StepFailed,
    AttemptFailed,
    OutcomeUnknown,
    CompensationStarted,
    CompensationSucceeded,
    SucceededLate,
    /// A look for a late success has found none.
    Watched,
    Escalated,
    Parked,
    Completed,
    Compensated,
    /// After a late success, or the like. So what `Compensated` sets off happens once.
    CompensatedAgain,
    /// These three come from outside, but for `Resumed` once the steps fit again.
    Signalled,
    Resumed,
    Resolved,
}

impl Kind {
    /// Whether a saga has at most one for each operation. The number is stored in its id, so it may never change.
    pub fn once(self) -> Option<usize> {
        use Kind::*;
        let all = [
            Started,
            StepSucceeded,
            StepSkipped,
            StepRefused,
            StepFailed,
            CompensationSucceeded,
            SucceededLate,
            Completed,
            Compensated,
        ];
        all.iter().position(|own| *own == self)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Time(#[serde(with = "as_time")] pub i64);

pub(super) fn time(microseconds: i64) -> Option<Time> {
    Some(Time(microseconds.clamp(0, LAST_TIME)))
}

/// One of the steps that a saga was started with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Outline {
    pub name: String,
    pub does: String,
    /// What its compensation goes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pivot: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Succeeded,
    Failed,
    Closed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Note {
    /// The saga's, after this event.
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// Whether it is about the step's compensation.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub compensation: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// The aggregate that a command goes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_id: Option<String>,
    /// By the runner's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Time>,
    /// When the attempt or the pause ends. A failed attempt without it is the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// When a runner must look at the saga again, on the last of the events that are recorded together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_doubt: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_refusal: bool,
    /// Whether the error is not worth another attempt.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_final: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_reversible: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_result: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Outline>,
}

#[derive(Clone, Debug)]
pub(super) struct Fact {
    pub kind: Kind,
    pub note: Note,
}

impl Fact {
    /// The error quotes nothing of the payload.
    pub fn read(event: &Event) -> Result<Fact, String> {
        let name: serde::de::value::StrDeserializer<serde::de::value::Error> = (*event.event_type).into_deserializer();
        let read = Kind::deserialize(name).ok().zip(serde_json::from_str(&event.payload).ok());
        let (kind, note) =
            read.ok_or_else(|| format!("its event at version {} is not one of a saga", event.version))?;
        Ok(Fact { kind, note })
    }
}
