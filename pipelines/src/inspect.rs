//! Reads a pipeline's last commit without disturbing whoever writes it.

use std::sync::Arc;

use foldline_model::evidence::Evidence;
use foldline_model::{Datum, Row, render};
use foldline_operators::SavedReject;
use foldline_operators::saved::{self, Kind};
use foldline_plan::Plan;
use foldline_plan::source::Medium;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::position::{Mark, distance};
use foldline_stores::series::RecordError;
use foldline_stores::{Patience, Store, block_on};
use serde::Serialize;

use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Shelf};
use crate::health::{self, Lag, Status, Trouble};
use crate::journal::Journal;
use crate::readers::{Reader, readers};
use crate::{Error, ages, restore};

/// A sink or an archive that is less than this far behind is just being written.
const LEEWAY_MILLISECONDS: i64 = 10_000;

#[derive(Serialize)]
pub struct Reject {
    pub id: String,
    pub reason: String,
    pub detail: String,
    pub resolved: bool,
    pub resolution: Option<String>,
    pub aggregate: Option<String>,
    pub aggregate_id: Option<String>,
    pub version: Option<i64>,
    pub event_id: Option<String>,
    pub source: String,
    pub position: String,
    pub raw: String,
    #[serde(skip)]
    pub(crate) evidence: Option<Evidence>,
}

#[derive(Debug, Serialize)]
pub struct Gap {
    pub aggregate: String,
    pub aggregate_id: String,
    pub missing_version: i64,
    /// In milliseconds since 1970.
    pub since: Option<i64>,
}

pub struct Inspection {
    pub(crate) plan: Arc<Plan>,
    pub(crate) folder: Folder,
    pub(crate) manifest: Manifest,
    findings: Vec<u8>,
    journal: Journal,
}

fn text(row: &Row, column: usize) -> Option<String> {
    row.get(column).as_bytes().map(render::escape_invalid)
}

fn number(row: &Row, column: usize) -> Option<i64> {
    row.get(column).as_exact().map(|number| number as i64)
}

impl Inspection {
    pub fn open(plan: Plan) -> Result<Inspection, Error> {
        let (folder, mut tried) = (Folder::open(&plan, &Patience::default())?, None);
        loop {
            let Some((number, manifest)) = folder.latest()?.filter(|(_, manifest)| manifest.epoch > 0) else {
                let hint = "start the pipeline with `foldline run`, or set `checkpoints` and replay it";
                return Err(Error::refused(format!("there is no checkpoint in {}", folder.location()), hint));
            };
            match folder
                .read_merged(&manifest, Shelf::Findings)
                .and_then(|findings| Ok((findings, folder.read_merged(&manifest, Shelf::Steps)?)))
            {
                // The writer may have merged a file away in the meantime.
                Err(RecordError::Damaged { .. }) if tried.replace(number) != Some(number) => {}
                shelves => {
                    let (findings, steps) = shelves?;
                    let journal = Journal::load(&steps, manifest.read.steps_taken);
                    return Ok(Inspection { plan: plan.into(), folder, manifest, findings, journal });
                }
            }
        }
    }

    /// By aggregate and version.
    pub fn rejects(&self) -> Vec<Reject> {
        let layouts = restore::layouts(&self.findings);
        let saved = saved::entries(&self.findings)
            .filter(|entry| entry.kind == Kind::Reject)
            .filter_map(|entry| SavedReject::load(entry.value));
        let reject = |SavedReject { row, evidence, .. }: SavedReject| {
            let [reason, detail, source, position, raw, id] =
                [0, 1, 7, 8, 9, 10].map(|column| text(&row, column).unwrap_or_default());
            let [aggregate, aggregate_id, event_id, resolution] = [3, 4, 6, 11].map(|column| text(&row, column));
            let (resolved, version, evidence) =
                (row.get(2).is_true(), number(&row, 5), Evidence::load(evidence, &layouts));
            Reject {
                id,
                reason,
                detail,
                resolved,
                resolution,
                aggregate,
                aggregate_id,
                version,
                event_id,
                source,
                position,
                raw,
                evidence,
            }
        };
        let mut rejects: Vec<_> = saved.map(reject).collect();
        rejects.sort_by_cached_key(|reject| {
            (reject.aggregate.clone(), reject.aggregate_id.clone(), reject.version, reject.position.clone())
        });
        rejects
    }

    /// The oldest first.
    pub fn gaps(&self) -> Vec<Gap> {
        let gap = |(identity, (since, _)): (Row, (Option<i64>, bool))| {
            let (aggregate, aggregate_id, missing_version) =
                (text(&identity, 1)?, text(&identity, 2)?, number(&identity, 3)?);
            (number(&identity, 0)? == ages::GAP).then_some(Gap {
                aggregate,
                aggregate_id,
                missing_version,
                since: since.map(|since| since / 1000),
            })
        };
        let mut gaps: Vec<_> = ages::load(&self.findings).filter_map(gap).collect();
        gaps.sort_by(|left, right| (left.since, &left.aggregate_id).cmp(&(right.since, &right.aggregate_id)));
        gaps
    }

    /// `place` is an aggregate id and a version.
    pub(crate) fn is_parked(&self, aggregate: &str, place: &[Datum; 2]) -> bool {
        let (root, key) = (saved::root(aggregate), Row::pack(*place));
        saved::entries(&self.findings)
            .any(|entry| (entry.kind, entry.root, entry.key) == (Kind::Parked, root, &key[..]))
    }

    /// How far the reader is behind its source, and the source's archive behind that.
    fn lag(&self, reader: &Reader, troubles: &mut Vec<Trouble>) -> Result<Lag, Error> {
        let mut lag = Lag { name: reader.name.clone(), ..Lag::default() };
        for mark in reader.connect(&self.plan, false, &Patience::default())?.1 {
            let Mark::Offsets(ends) = mark else {
                lag.files += 1;
                continue;
            };
            lag.events = distance(&reader.position.offsets, &ends);
            let Medium::Kafka(topics) = &self.plan.sources[reader.pass.source].medium else { continue };
            let Some(location) = &topics.archive else { continue };
            let last: Option<(_, Commit)> =
                block_on(Archive::new(Store::open(location, &Patience::default())?).0.latest())?;
            let last = last.unwrap_or_default().1;
            let since = chrono::DateTime::parse_from_rfc3339(&last.written_at).ok().map(|time| time.timestamp_millis());
            let is_late = since.is_none_or(|since| {
                health::now() - since > 2 * topics.archive_interval.as_millis() as i64 + LEEWAY_MILLISECONDS
            });
            if let behind @ 1.. = distance(&last.offsets, &ends)
                && is_late
            {
                let cause = format!("it lacks {behind} offsets; is `foldline archive` running?");
                troubles.push(Trouble { subject: format!("the archive of `{}`", reader.name), since, cause });
            }
        }
        Ok(Lag { since: (lag.events + lag.files > 0).then_some(self.manifest.committed_at), ..lag })
    }

    /// Asks the sources and the sinks, too.
    pub fn status(&self) -> Status {
        let (plan, manifest, mut troubles) = (&self.plan, &self.manifest, Vec::new());
        let (since, is_quiet) =
            (Some(manifest.committed_at), health::now() - manifest.committed_at > LEEWAY_MILLISECONDS);
        let mut sources = Vec::new();
        for reader in readers(plan, &manifest.read, &self.journal) {
            match self.lag(&reader, &mut troubles) {
                Ok(lag) => sources.push(lag),
                Err(error) => troubles.push(Trouble {
                    subject: format!("the source `{}`", reader.name),
                    since: None,
                    cause: error.to_string(),
                }),
            }
        }
        let mut note = |subject: String, since, cause: String| troubles.push(Trouble { subject, since, cause });
        let sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
        if !sections.is_empty() {
            note(
                "the rules".into(),
                None,
                Error::OtherRules { location: self.folder.location(), sections }.to_string(),
            );
        }
        match self.pending_repairs().as_deref() {
            Ok([]) => {}
            Ok(pending) => {
                note("repairs".into(), Some(pending[0].recorded_at), format!("{} not applied yet", pending.len()))
            }
            Err(error) => note("repairs".into(), None, error.to_string()),
        }
        let published = manifest.published.as_ref().map(|published| published.epoch);
        if published != Some(manifest.epoch) {
            note("the tables".into(), since, "the run had not caught up, and has not published its last commit".into());
        }
        for sink in &plan.sinks {
            let cause =
                match foldline_sinks::connect(plan, sink, &Patience::default()).and_then(|mut sink| sink.cursor()) {
                    Err(error) => error.to_string(),
                    Ok(Some(cursor)) if cursor.generation == manifest.generation => match published {
                        Some(epoch) if cursor.epoch + u64::from(!is_quiet) < epoch => {
                            format!("it holds epoch {}, and {epoch} is committed", cursor.epoch)
                        }
                        _ => continue,
                    },
                    Ok(_) => "it does not hold these tables yet".into(),
                };
            note(format!("the sink `{}`", sink.name), None, cause);
        }
        Status {
            pipeline: plan.name.clone(),
            ready: troubles.is_empty() && !(is_quiet && sources.iter().any(|lag| lag.since.is_some())),
            epoch: manifest.epoch,
            committed_at: since,
            counts: manifest.counts,
            findings: manifest.published.as_ref().map(|published| published.findings.clone()).unwrap_or_default(),
            sources,
            troubles,
            ..Status::default()
        }
    }
}
