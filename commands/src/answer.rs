//! What a command's caller is told.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub type Answer = Result<Receipt, Refusal>;

#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    pub aggregate_id: Arc<str>,
    pub version: i64,
    pub position: Position,
    pub command_id: String,
    /// Whether an earlier call with the same idempotency key got it first.
    pub is_repeat: bool,
}

/// The place of a command's last event.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    /// The end of the log's id.
    pub log: Arc<str>,
    pub partition: usize,
    pub seq: i64,
}

impl Position {
    const LOG_DIGITS: usize = 8;

    pub(crate) fn start_of(log: &str, partition: usize) -> Position {
        Position { log: log[log.len().saturating_sub(Position::LOG_DIGITS)..].into(), partition, seq: 0 }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}-{}-{}", self.log, self.partition, self.seq)
    }
}

impl FromStr for Position {
    type Err = ();

    fn from_str(text: &str) -> Result<Position, ()> {
        match text.split('-').collect::<Vec<_>>()[..] {
            [log, partition, seq] if log.len() == Position::LOG_DIGITS => Ok(Position {
                log: log.into(),
                partition: partition.parse().map_err(drop)?,
                seq: seq.parse().map_err(drop)?,
            }),
            _ => Err(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    Invalid,
    TooLarge,
    Denied,
    NotFound,
    /// By a guard, or by the rule of an event.
    Refused,
    VersionConflict,
    AlreadyExists,
    KeyReused,
    /// Other writers came first at every attempt.
    Contended,
    Throttled,
    Overloaded,
    /// It is known that nothing has been appended.
    Failed,
    /// Its events may or may not have been appended.
    Unknown,
    /// The rules cannot fold the aggregate's events.
    Unfoldable,
    /// With the URL of the process that writes the aggregate's partition.
    Elsewhere {
        url: String,
        aggregate_id: Arc<str>,
    },
}

impl Reason {
    /// In audit rows, metrics and answers.
    pub fn name(&self) -> &'static str {
        match self {
            Reason::Invalid => "invalid",
            Reason::TooLarge => "too_large",
            Reason::Denied => "denied",
            Reason::NotFound => "not_found",
            Reason::Refused => "refused",
            Reason::VersionConflict => "version_conflict",
            Reason::AlreadyExists => "already_exists",
            Reason::KeyReused => "key_reused",
            Reason::Contended => "contended",
            Reason::Throttled => "throttled",
            Reason::Overloaded => "overloaded",
            Reason::Failed => "failed",
            Reason::Unknown => "unknown",
            Reason::Unfoldable => "unfoldable",
            Reason::Elsewhere { .. } => "redirected",
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { reason: self, detail: detail.into(), current_version: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: Reason,
    /// It never quotes a sensitive field.
    pub detail: String,
    pub current_version: Option<i64>,
}

pub(crate) const ACCEPTED: &str = "accepted";

pub(crate) fn outcome(answer: &Answer) -> &'static str {
    match answer {
        Ok(Receipt { is_repeat: true, .. }) => "repeated",
        Ok(_) => ACCEPTED,
        Err(refusal) => refusal.reason.name(),
    }
}
