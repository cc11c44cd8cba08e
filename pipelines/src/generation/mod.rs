//! Generations: builds of a pipeline's tables side by side, of which one serves.
//!
//! Invariants:
//! - Creating the next switch is the only way to change which one serves. Each run that serves looks for that.
//! - A candidate takes only steps that the serving generation has committed, so it is never ahead of it.
//! - A generation keeps the rules that it was built with, so any process can run any of them.

mod candidate;
mod compare;
mod evidence;
mod gate;
mod obstacles;
mod switch;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldline_operators::counts::Counts;
use foldline_plan::files::Location;
use foldline_plan::{Options, Plan};
use foldline_stores::series::{RecordError, Series};
use foldline_stores::{Patience, block_on};
use serde::{Deserialize, Serialize};

pub use self::candidate::Rebuild;
pub use self::compare::{Measure, TableReport};
pub use self::gate::Diff;
pub use self::obstacles::Obstacle;
use crate::Error;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::{FIRST_GENERATION, Folder, GENERATIONS};
use crate::health::Findings;

/// A promotion or a rollback. This is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Switch {
    token: String,
    pub from: String,
    pub to: String,
    /// In milliseconds since 1970.
    pub at: i64,
    /// For a promotion: the folder of its evidence, from the checkpoints' own, and what was accepted.
    pub evidence: Option<String>,
    pub accepted: Vec<String>,
    /// The last writer of `to` before it. A later one has taken the generation over to serve it.
    writer: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Serving,
    /// It has not caught up yet.
    Building,
    Candidate,
    Retired,
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub name: String,
    pub standing: Standing,
    /// These are as of its last commit.
    pub committed_at: i64,
    pub counts: Counts,
    pub findings: Findings,
    pub bytes: u64,
}

/// Those of one pipeline, as a process with that pipeline's file sees them.
#[derive(Clone)]
pub struct Generations {
    plan: Arc<Plan>,
    root: Folder,
}

#[derive(Clone)]
pub struct Generation {
    pub name: String,
    pub plan: Arc<Plan>,
    pub(crate) folder: Folder,
    /// The last switch and its number, if that has made it serve.
    pub(crate) switch: Option<(u64, Switch)>,
    pub(crate) all: Generations,
}

fn switches(root: &Folder) -> Series {
    root.series("switches")
}

fn name_after(switch: Option<&(u64, Switch)>) -> String {
    switch.map_or(FIRST_GENERATION, |(_, switch)| &switch.to).into()
}

pub(crate) fn serving_folder(root: &Folder) -> Result<Folder, Error> {
    Ok(root.of(&name_after(block_on(switches(root).latest())?.as_ref()))?)
}

impl Generation {
    /// Whether no switch has come since it was looked up as the one that serves.
    pub fn is_serving(&self) -> Result<bool, Error> {
        Ok(block_on(switches(&self.all.root).numbers(self.switch.as_ref().map_or(0, |switch| switch.0)))?.is_empty())
    }

    pub(crate) fn verify_serving(&self) -> Result<(), Error> {
        if self.is_serving()? { Ok(()) } else { Err(Error::Retired) }
    }

    /// The number of its last manifest, and how many deliveries that has.
    pub fn last_commit(&self) -> Option<(u64, u64)> {
        self.folder.latest().ok()?.map(|(number, manifest)| (number, manifest.counts.deliveries))
    }
}

impl Generations {
    /// Makes no request.
    pub fn open(plan: &Arc<Plan>, patience: &Patience) -> Result<Generations, Error> {
        Ok(Generations { plan: plan.clone(), root: Folder::root(plan, patience)? })
    }

    /// Whether a replay makes checkpoints. It goes on with those of a run, or it would undo their repairs.
    pub(crate) fn are_kept(&self) -> bool {
        let has_run = |folder: &std::path::Path| ["manifests", "switches"].iter().any(|own| folder.join(own).exists());
        self.plan.checkpoints.is_some()
            || matches!(&self.plan.default_checkpoints, Location::Local(folder) if has_run(folder))
    }

    pub fn serving_name(&self) -> Result<String, Error> {
        Ok(name_after(block_on(switches(&self.root).latest())?.as_ref()))
    }

    pub(crate) fn verify_not_serving(&self, name: &str) -> Result<(), Error> {
        let refusal = || {
            Error::refused(
                format!("{name} is the generation that serves"),
                "name another; `foldline generations` lists them",
            )
        };
        if self.serving_name()? == name { Err(refusal()) } else { Ok(()) }
    }

    /// The one that serves, with these rules whatever its own are.
    pub fn serving_as(&self, plan: &Arc<Plan>) -> Result<Generation, Error> {
        let switch = block_on(switches(&self.root).latest())?;
        let name = name_after(switch.as_ref());
        Ok(Generation { folder: self.root.of(&name)?, name, plan: plan.clone(), switch, all: self.clone() })
    }

    /// The one that serves. It has the rules that it keeps if the file has those of another generation, and
    /// otherwise the file's, which its checkpoint may refuse.
    pub fn serving(&self) -> Result<Generation, Error> {
        let generation = self.serving_as(&self.plan)?;
        let differs = |(_, last): &(u64, Manifest)| last.fingerprint != self.plan.fingerprint && !last.rules.is_empty();
        let Some((_, manifest)) = generation.folder.latest()?.filter(differs) else { return Ok(generation) };
        match self.manifests()?.iter().any(|(_, other)| other.fingerprint == self.plan.fingerprint) {
            true => Ok(Generation { plan: self.plan_of(&manifest, &self.plan.options)?, ..generation }),
            false => Ok(generation),
        }
    }

    /// The one that serves, for a process that follows a switch.
    pub fn successor(&self) -> Result<Generation, Error> {
        let generation = self.serving_as(&self.plan)?;
        let plan = generation.folder.latest()?.map(|(_, manifest)| self.plan_of(&manifest, &self.plan.options));
        Ok(Generation { plan: plan.transpose()?.unwrap_or(generation.plan), ..generation })
    }

    /// One that has caught up, with its own rules.
    pub fn named(&self, name: &str) -> Result<Generation, Error> {
        let (folder, manifest) = self.built(name)?;
        Ok(Generation {
            name: name.into(),
            plan: self.plan_of(&manifest, &self.plan.options)?,
            folder,
            switch: None,
            all: self.clone(),
        })
    }

    fn built(&self, name: &str) -> Result<(Folder, Manifest), Error> {
        let folder = self.root.of(check_name(name)?)?;
        match folder.latest()? {
            Some((_, manifest)) if manifest.published.is_some() => Ok((folder, manifest)),
            Some(_) => Err(Error::refused(format!("{name} has not caught up yet"), "let `foldline rebuild` finish")),
            None => Err(unknown(name)),
        }
    }

    fn plan_of(&self, manifest: &Manifest, options: &Options) -> Result<Arc<Plan>, Error> {
        Ok(Arc::new(match manifest.fingerprint == self.plan.fingerprint || manifest.rules.is_empty() {
            true if *options == self.plan.options => return Ok(self.plan.clone()),
            true => self.plan.with_options(options)?,
            false => self.plan.with_rules(&manifest.rules, options)?,
        }))
    }

    fn names(&self) -> Result<BTreeSet<String>, Error> {
        let files = block_on(self.root.root.list(GENERATIONS))?;
        let names = files.iter().filter_map(|file| file.path.split('/').nth(1)).map(String::from);
        Ok(names.chain([FIRST_GENERATION.into()]).collect())
    }

    /// The last manifest of each, from the one that was begun first. One that is damaged is left out.
    fn manifests(&self) -> Result<Vec<(String, Manifest)>, Error> {
        let mut manifests = Vec::new();
        for name in self.names()? {
            match self.root.of(&name)?.latest() {
                Err(Error::Record(RecordError::Damaged { .. })) => {}
                latest => manifests.extend(latest?.map(|(_, manifest)| (name, manifest))),
            }
        }
        manifests.sort_by_key(|(_, manifest)| (manifest.epoch == 0, manifest.begun_at));
        Ok(manifests)
    }

    /// Every switch, from the first.
    pub fn switches(&self) -> Result<Vec<Switch>, Error> {
        let series = switches(&self.root);
        let all = block_on(foldline_stores::at_once(
            block_on(series.numbers(0))?.into_iter().map(|number| series.read(number)),
        ))?;
        Ok(all.into_iter().flatten().collect())
    }

    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        let (switches, serving) = (self.switches()?, self.serving_name()?);
        let listed = |(name, manifest): (String, Manifest)| Listed {
            standing: match &manifest.published {
                _ if name == serving => Standing::Serving,
                _ if switches.iter().any(|switch| switch.from == name) => Standing::Retired,
                None => Standing::Building,
                Some(_) => Standing::Candidate,
            },
            name,
            committed_at: manifest.committed_at,
            counts: manifest.counts,
            bytes: manifest.files().map(|file| file.bytes).sum(),
            findings: manifest.published.map(|published| published.findings).unwrap_or_default(),
        };
        Ok(self.manifests()?.into_iter().map(listed).collect())
    }
}

fn unknown(name: &str) -> Error {
    Error::refused(
        format!("there is no generation {name}"),
        "`foldline generations` lists them, and `foldline rebuild` builds one",
    )
}

fn check_name(name: &str) -> Result<&str, Error> {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || matches!(letter, '-' | '_');
    match (1..=64).contains(&name.len())
        && name.chars().all(is_plain)
        && name.starts_with(|letter: char| letter.is_ascii_alphanumeric())
    {
        true => Ok(name),
        false => Err(Error::refused(
            "that is no name for a generation",
            "use up to 64 small letters, digits, - and _, as in g2",
        )),
    }
}
