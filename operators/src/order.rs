//! What every worker's fold is told at one point of source order, and what it answers.

use std::sync::mpsc::SyncSender;

use foldline_model::evidence::Evidence;
use foldline_plan::fingerprint::Usage;
use serde::{Deserialize, Serialize};

use crate::counts::Counts;
use crate::saved::Part;

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub task: Task,
    /// Dropped once the worker has answered. A worker of another process gets none, and sends [`Note`]s.
    #[serde(skip)]
    pub reply: Option<SyncSender<Reply>>,
}

/// What a worker of a cluster tells the first.
#[derive(Clone, Serialize, Deserialize)]
pub enum Note {
    /// The worker has folded all chunks before this one.
    Folded { worker: usize, chunks: u64 },
    /// To the order that was this chunk.
    Reply(u64, Reply),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    /// Ends an epoch. Nothing follows it in its tick.
    Seal {
        saves: bool,
        is_last: bool,
    },
    Repair {
        number: u64,
        repair: Repair,
        reason: String,
    },
    /// No delivery is expected soon for the aggregates in memory or, if `is_final`, ever.
    Retire {
        is_final: bool,
    },
}

/// An operator's decision. One whose subject is not there does nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    /// Takes back the verdicts on poison, which is then delivered again.
    Redrive {
        rejects: Vec<String>,
    },
    /// Resolves a reject, and has `record` delivered in its place.
    Correct {
        reject: String,
        record: String,
    },
    Dismiss {
        rejects: Vec<String>,
    },
    /// Passes the version that an aggregate waits for.
    Skip(Version),
    /// Turns the events parked at a version into resolved rejects.
    DismissParked(Version),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub aggregate: String,
    pub aggregate_id: String,
    pub version: i64,
}

/// A record to deliver again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Again {
    /// `None` if no aggregate is known to be its own.
    pub aggregate: Option<usize>,
    /// `None` if it had not reached a fold.
    pub version: Option<i64>,
    /// Orders the rivals for one version.
    pub rank: u64,
    pub evidence: Evidence,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Reply {
    /// Aggregates, or else parked events and rejects, that have changed since the last seal.
    Entries {
        are_findings: bool,
        part: Part,
    },
    /// The same, from a process that has stored them itself: the checkpoint's description of the file.
    Stored {
        are_findings: bool,
        file: String,
    },
    Sealed {
        counts: Counts,
        usage: Usage,
    },
    Repaired {
        found: usize,
        again: Vec<Again>,
    },
}
