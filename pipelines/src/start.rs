//! Decides where a run starts: at its checkpoint, or at the beginning of a new generation.

use std::sync::Arc;

use foldline_plan::Plan;
use foldline_stores::Patience;
use foldline_stores::position::TopicPosition;
use foldline_stores::series::{RecordError, token};

use crate::checkpoint::manifest::{Manifest, Reading, Shelf};
use crate::checkpoint::{Checkpoints, Folder};
use crate::journal::{Journal, Step};
use crate::{Error, engine};

/// What a run takes from its checkpoint.
#[derive(Default)]
pub(crate) struct Start {
    pub manifest: Manifest,
    pub journal: Journal,
    /// That shelf, merged.
    pub findings: Vec<u8>,
    /// For a rebuild, the steps to take again.
    pub earlier_steps: Option<Vec<Step>>,
    pub has_same_rules: bool,
}

/// The sections in which the plan differs from what a checkpoint was made with.
fn conflicts(plan: &Plan, roots: &[String], manifest: &Manifest) -> Vec<String> {
    let mut sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
    if sections.is_empty() {
        let lacking = roots.iter().filter(|root| !manifest.roots.contains(root));
        sections.extend(
            lacking.map(|root| format!("what `{}` needs of past events", root.split(':').next().unwrap_or(root))),
        );
    }
    sections.dedup();
    sections
}

/// For a run that commits nothing: the last checkpoint if it fits the plan, and otherwise the beginning.
pub(crate) fn look_on(plan: &Arc<Plan>, folder: &Folder) -> Result<Start, Error> {
    let fits = |last: &Manifest| last.epoch > 0 && conflicts(plan, &engine::roots(plan), last).is_empty();
    let Some((_, manifest)) = folder.latest()?.filter(|(_, last)| fits(last)) else { return Ok(Start::default()) };
    let journal = Journal::load(&folder.read_merged(&manifest, Shelf::Steps)?, manifest.read.steps_taken);
    Ok(Start { findings: folder.read_merged(&manifest, Shelf::Findings)?, manifest, journal, ..Start::default() })
}

/// Takes the checkpoints over, unless they were made with other rules.
pub(crate) fn take_over(
    plan: &Arc<Plan>,
    is_rebuild: bool,
    patience: &Patience,
) -> Result<(Checkpoints, Start), Error> {
    let roots = engine::roots(plan);
    let folder = Folder::open(plan, patience)?;
    let conflicts = |manifest: &Manifest| conflicts(plan, &roots, manifest);
    let mut checkpoints =
        Checkpoints::take_over(folder.clone(), &plan.name, is_rebuild, |manifest| match conflicts(manifest) {
            sections if sections.is_empty() || is_rebuild || manifest.counts.deliveries == 0 => Ok(()),
            sections => Err(Error::OtherRules { location: folder.location(), sections }),
        })?;

    let last = checkpoints.manifest.clone();
    let journal = folder.read_merged(&last, Shelf::Steps).map(|entries| Journal::load(&entries, last.read.steps_taken));
    let mut start = if is_rebuild || last.epoch == 0 || !conflicts(&last).is_empty() {
        checkpoints.start_afresh();
        let steps = match journal {
            Err(error @ RecordError::Damaged { .. }) => {
                tracing::warn!(cause = %error, "the order in which files were read is lost, so they are read by their paths");
                Vec::new()
            }
            journal => journal?.into_steps(&last.read.offsets),
        };
        let mut offsets = last.read.offsets;
        offsets.values_mut().flat_map(|topics| topics.values_mut()).for_each(TopicPosition::rewind);
        let manifest =
            Manifest { generation: token(), read: Reading { offsets, ..Reading::default() }, ..Manifest::default() };
        Start { manifest, earlier_steps: Some(steps), ..Start::default() }
    } else {
        let (findings, has_same_rules) =
            (folder.read_merged(&last, Shelf::Findings)?, last.fingerprint == plan.fingerprint);
        Start { manifest: last, journal: journal?, findings, earlier_steps: None, has_same_rules }
    };
    start.manifest =
        Manifest { pipeline: plan.name.clone(), fingerprint: plan.fingerprint.clone(), roots, ..start.manifest };
    Ok((checkpoints, start))
}
