//! Decides where a run starts: at a checkpoint, or at the beginning.

use std::sync::Arc;

use foldline_model::budget::Budget;
use foldline_operators::saved::Kind;
use foldline_plan::Plan;
use foldline_stores::series::{RecordError, token};

use crate::checkpoint::manifest::{Manifest, Shelf};
use crate::checkpoint::{Checkpoints, Folder};
use crate::guide::Guide;
use crate::journal::Journal;
use crate::{Error, engine};

#[derive(Default)]
pub(crate) struct Start {
    /// If the run commits.
    pub checkpoints: Option<Checkpoints>,
    /// Where the manifest's files are, if the run commits or restores.
    pub folder: Option<Folder>,
    pub manifest: Manifest,
    pub journal: Journal,
    /// That shelf, merged, without the parked events.
    pub findings: Vec<u8>,
    pub guide: Option<Guide>,
    pub has_same_rules: bool,
}

/// The sections in which the plan differs from what a checkpoint was made with.
pub(crate) fn conflicts(plan: &Plan, roots: &[String], manifest: &Manifest) -> Vec<String> {
    let mut sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
    if sections.is_empty() {
        sections.extend(roots.iter().filter(|root| !manifest.roots.contains(root)).map(|root| lacking(root)));
    }
    sections.dedup();
    sections
}

/// The view, reconciliation or table that keeps a collection of past events.
pub(crate) fn keeper(root: &str) -> &str {
    root.split(':').next().unwrap_or(root)
}

pub(crate) fn lacking(root: &str) -> String {
    format!("what `{}` needs of past events", keeper(root))
}

impl Start {
    pub fn at(folder: Folder, manifest: Manifest) -> Result<Start, Error> {
        let journal = Journal::load(&folder.read_merged(&manifest, Shelf::Steps, |_| true)?, manifest.read.steps_taken);
        let findings = folder.read_merged(&manifest, Shelf::Findings, |kind| kind != Kind::Parked)?;
        Ok(Start { folder: Some(folder), manifest, journal, findings, ..Start::default() })
    }

    pub fn afresh(guide: Option<Guide>) -> Start {
        let read = guide.as_ref().map(Guide::beginning).unwrap_or_default();
        Start {
            manifest: Manifest { generation: token(), begun_at: crate::health::now(), read, ..Manifest::default() },
            guide,
            ..Start::default()
        }
    }

    /// For a run that commits nothing: the last checkpoint if it fits the plan, and otherwise the beginning.
    pub fn look_on(plan: &Arc<Plan>, folder: &Folder, budget: &Budget) -> Result<Start, Error> {
        match folder.pin(budget)?.filter(|(last, _)| conflicts(plan, &engine::roots(plan), last).is_empty()) {
            Some((manifest, pinned)) => Start::at(pinned, manifest),
            None => Ok(Start { folder: Some(folder.clone()), ..Start::default() }),
        }
    }

    /// Takes the checkpoints over, unless they were made with other rules or `check` refuses them.
    /// Where they have nothing to go on from, the run follows `guide`, or else their own order.
    pub fn take_over(
        plan: &Arc<Plan>,
        folder: &Folder,
        (is_rebuild, guide): (bool, Option<Guide>),
        budget: &Arc<Budget>,
        check: impl Fn(&Manifest) -> Result<(), Error>,
    ) -> Result<Start, Error> {
        let roots = engine::roots(plan);
        let conflicts = |manifest: &Manifest| conflicts(plan, &roots, manifest);
        let mut checkpoints =
            Checkpoints::take_over(folder.clone(), is_rebuild, budget, |manifest| match conflicts(manifest) {
                sections if sections.is_empty() || is_rebuild || manifest.counts.deliveries == 0 => check(manifest),
                sections => Err(Error::OtherRules { location: folder.location(), sections }),
            })?;
        let (last, folder) = (checkpoints.manifest.clone(), checkpoints.folder.clone());
        let mut start = if is_rebuild || last.epoch == 0 || !conflicts(&last).is_empty() {
            checkpoints.start_afresh();
            let own = || match Guide::of(&folder, last.clone(), false) {
                Err(error @ RecordError::Damaged { .. }) => {
                    tracing::warn!(cause = %error, "the order in which files were read is lost, so they are read by their paths");
                    Ok(Guide { manifest: last.clone(), steps: Vec::new(), is_bound: false })
                }
                guide => guide,
            };
            Start { folder: Some(folder.clone()), ..Start::afresh(Some(guide.map_or_else(own, Ok)?)) }
        } else {
            Start { has_same_rules: last.fingerprint == plan.fingerprint, guide, ..Start::at(folder, last.clone())? }
        };
        start.manifest = Manifest { switch: last.switch, ..start.manifest.made_with(plan, roots.clone()) };
        Ok(Start { checkpoints: Some(checkpoints), ..start })
    }
}
