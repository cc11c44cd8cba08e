//! Verifies a source's archive and its log, whichever of them it has. Both may be written meanwhile.

use std::sync::Arc;

use foldline_plan::Plan;
use foldline_plan::source::Source;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::log::RESTORING;
use foldline_stores::{Patience, Store, block_on};

use super::compare::Agreement;
use super::inspect::{inspect, last_sound};
use super::kept::Kept;
use super::survey::Survey;
use super::{Finding, RecoveryError, Report};

/// Gives the last sound commit, if it is the archive of a log.
fn read_archive(archive: &Archive, survey: &mut Survey, report: &mut Report) -> Result<Option<Commit>, RecoveryError> {
    let last = block_on(archive.last(0))?;
    let commit = last_sound(archive, last)?;
    match commit.as_ref().and_then(|commit| commit.log.as_ref()) {
        Some(log) => survey.read_archive(archive, last, &log.events, report).map(|()| commit),
        None => inspect(archive, last, report, &mut |_, _, _, _| Ok(())).map(|()| None),
    }
}

/// Says how the log is to agree with the archive whose last commit is `archived`, if at all.
fn read_log(
    plan: &Arc<Plan>,
    source: &Source,
    archived: Option<Commit>,
    survey: &mut Survey,
    report: &mut Report,
) -> Result<Option<Agreement>, RecoveryError> {
    let Some(mut log) = Kept::open(plan, source)? else { return Ok(None) };
    if log.is_restoring()? {
        report.add(Finding::new("restoring", RESTORING));
        return Ok(None);
    }
    let is_own = |commit: &Commit| commit.log.as_ref().is_some_and(|archived| archived.id == log.id());
    if archived.as_ref().is_some_and(|commit| !is_own(commit)) {
        report.add(Finding::new("other_log", "the archive is that of another log, so this one has no backup"));
    }
    let archived = archived.filter(is_own);
    survey.read_log(&mut log, Some(archived.as_ref().unwrap_or(&Commit::default())), report)?;
    Ok(archived.map(|_| Agreement::InPlace))
}

/// The report on a source that has neither an archive nor a log of Foldline's own is empty.
pub fn verify(plan: &Arc<Plan>, source: &Source, patience: &Patience) -> Result<Report, RecoveryError> {
    let (mut report, mut survey) = (Report::new(&source.name), Survey::new(plan)?);
    let store = source.archive.as_ref().map(|archive| Store::open(&archive.location, patience)).transpose()?;
    // The archive comes first, so the log has all that it has.
    let archived = store.map(|store| read_archive(&Archive::new(store), &mut survey, &mut report)).transpose()?;
    let agreement = match read_log(plan, source, archived.flatten(), &mut survey, &mut report) {
        Err(RecoveryError::Log(error)) => {
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            report.add(Finding::new("unreachable", format!("the log was not reachable, or not readable: {cause}")));
            None
        }
        other => other?,
    };
    survey.conclude(agreement, &mut report).map(|()| report)
}
