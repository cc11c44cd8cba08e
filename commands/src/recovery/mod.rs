//! Verifies archives and logs, and restores a log from its archive.
//!
//! ```text
//! archive ─ manifests, files, offsets ─┬─ census on disk ─ versions, agreement ─ report
//! log ──────────────────────────────────┘
//! ```
//!
//! A restore ends with the same verification, and lifts its fence only if that finds nothing.

mod compare;
mod inspect;
mod kept;
mod report;
mod restore;
mod survey;
mod verify;

use foldline_stores::StoreError;
use foldline_stores::census::CensusError;
use foldline_stores::log::LogError;
use foldline_stores::series::RecordError;

pub use self::inspect::inspect;
pub use self::kept::topics_to_archive;
pub use self::report::{Finding, Report, Totals};
pub use self::restore::{Restored, restore};
pub use self::verify::verify;

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Census(#[from] CensusError),
    #[error("{message}\n  hint: {hint}")]
    Refused { message: String, hint: &'static str },
    #[error(
        "what was restored does not verify, so the log stays fenced:\n{}\n  hint: mend the archive from a copy, and run the restore again",
        .0.lines().join("\n")
    )]
    Unsound(Box<Report>),
}
