//! What a run is for, and so where it starts.

use std::sync::Arc;

use foldline_model::budget::Budget;

use crate::Error;
use crate::checkpoint::Folder;
use crate::checkpoint::manifest::Manifest;
use crate::generation::{Generation, Rebuild};
use crate::guide::Guide;
use crate::start::Start;

pub(crate) enum Role {
    /// Commits the generation that serves, and writes the sinks.
    Projector {
        is_rebuild: bool,
        /// The number of the only writer that it may take over from.
        only_from: Option<u64>,
    },
    /// Starts at another run's checkpoint, and writes nothing.
    Onlooker,
    /// Commits another generation, and takes just the steps that the one in this folder has committed.
    /// The folder is found as the run starts.
    Candidate { rebuild: Rebuild, serving: Option<Box<Folder>> },
    /// Restores one commit, goes on to where the guide has come, and writes nothing.
    Pinned(Box<(Manifest, Folder, Option<Guide>)>),
    /// Starts at the beginning, and commits nothing. If it `is_guided`, it keeps to the order and the repairs
    /// of the generation that serves.
    Apart { is_guided: bool },
}

impl Role {
    /// The command that has it.
    pub fn name(&self, follows: bool) -> &'static str {
        match self {
            Role::Candidate { .. } => "rebuild",
            _ if follows => "run",
            _ => "replay",
        }
    }

    pub fn has_sinks(&self) -> bool {
        matches!(self, Role::Projector { .. } | Role::Apart { .. })
    }

    pub fn start(&self, generation: &Generation, follows: bool, budget: &Arc<Budget>) -> Result<Start, Error> {
        let (plan, folder, has_checkpoints) = (&generation.plan, &generation.folder, generation.all.are_kept());
        match self {
            Role::Projector { .. } if !follows && !has_checkpoints => Ok(Start::default()),
            Role::Projector { is_rebuild, only_from } => {
                let check = |last: &Manifest| match only_from {
                    Some(writer) if *writer != last.writer => Err(Error::Fenced(folder.location())),
                    _ => Ok(()),
                };
                let mut start = Start::take_over(plan, folder, (*is_rebuild, None), budget, check)?;
                // What the last generation read before the switch is taken in the same order.
                if let Some((number, switch)) =
                    generation.switch.as_ref().filter(|switch| switch.0 > start.manifest.switch)
                {
                    start.manifest.switch = *number;
                    if start.guide.is_none() {
                        start.guide = Guide::latest(&folder.of(&switch.from)?, false)?;
                    }
                }
                Ok(start)
            }
            Role::Onlooker => Start::look_on(plan, folder, budget),
            Role::Candidate { serving, .. } => {
                let check = |_: &Manifest| generation.all.verify_not_serving(&generation.name);
                Start::take_over(
                    plan,
                    folder,
                    (false, Guide::latest(serving.as_ref().expect("it has been found"), true)?),
                    budget,
                    check,
                )
            }
            Role::Pinned(pinned) => {
                let (manifest, folder, guide) = (**pinned).clone();
                Ok(Start { guide, ..Start::at(folder, manifest)? })
            }
            Role::Apart { is_guided } => {
                Ok(Start::afresh(if *is_guided && has_checkpoints { Guide::latest(folder, false)? } else { None }))
            }
        }
    }
}
