//! Chooses the generation that a rebuild works on, and starts it from the serving one's checkpoint where that is asked for.

use std::sync::Arc;

use foldline_model::budget::Budget;
use foldline_operators::saved::Part;
use foldline_plan::{Options, Plan};
use foldline_stores::series::token;
use foldline_stores::{Patience, block_on};

use super::{Generation, Generations, Standing, check_name};
use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Shelves};
use crate::role::Role;
use crate::start::{keeper, lacking};
use crate::{Error, Means, Run, engine, health};

#[derive(Clone, Debug, Default)]
pub struct Rebuild {
    /// By default that of a candidate with the same rules, or else a new one.
    pub name: Option<String>,
    pub from_checkpoint: bool,
    /// Whether to stay just behind the serving generation until it is told to stop, or is promoted.
    pub follows: bool,
    /// The most deliveries a second.
    pub rate: Option<u64>,
}

/// The sections that keep a plan from starting at a checkpoint. Views may change as long as they keep no past events.
fn objections(plan: &Plan, roots: &[String], manifest: &Manifest) -> Vec<String> {
    let mut sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
    let kept: Vec<_> =
        roots.iter().flat_map(|root| plan.sections_behind(keeper(root))).map(|own| own.to_lowercase()).collect();
    sections.retain(|own| {
        own.starts_with("sources.") || own.starts_with("aggregates.") || kept.contains(&own.to_lowercase())
    });
    if sections.is_empty() {
        sections.extend(roots.iter().filter(|root| !manifest.roots.contains(root)).map(|root| lacking(root)));
    }
    sections.dedup();
    sections
}

fn seed(plan: &Arc<Plan>, serving: &Folder, folder: &Folder, budget: &Budget) -> Result<(), Error> {
    let ((manifest, pinned), roots) =
        (serving.pin(budget)?.ok_or_else(|| Error::no_checkpoint(serving))?, engine::roots(plan));
    if let sections @ [_, ..] = &objections(plan, &roots, &manifest)[..] {
        let message = format!("the checkpoint that serves was made with other rules, in {}", sections.join(", "));
        return Err(Error::refused(message, "leave out --from-checkpoint, to start from the first event"));
    }
    let mut shelves = Shelves::default();
    for (layers, copies) in manifest.shelves.iter().zip(&mut shelves) {
        for layer in layers {
            let copy = |(file, bytes): (&crate::checkpoint::manifest::PartFile, Result<bytes::Bytes, _>)| {
                Ok::<_, Error>(block_on(folder.write(Part { groups: file.groups.clone(), bytes: Vec::from(bytes?) }))?)
            };
            copies.push(layer.iter().zip(pinned.read_files(layer.iter())).map(copy).collect::<Result<_, _>>()?);
        }
    }
    let manifest = Manifest {
        token: token(),
        generation: token(),
        begun_at: health::now(),
        published: None,
        shelves,
        ..manifest.made_with(plan, roots)
    };
    // If the number is taken, the generation has been begun meanwhile, and goes on from there.
    Ok(block_on(folder.manifests.append(1, &manifest)).map(drop)?)
}

impl Generations {
    /// The folder that serves these tables, and whether it serves others too.
    pub(super) fn baseline(&self) -> Result<(Generations, Generation), Error> {
        let own = self.serving_as(&self.plan)?;
        if self.plan.options.tables.is_empty() || own.folder.latest()?.is_some() {
            return Ok((self.clone(), own));
        }
        let whole = Arc::new(self.plan.with_options(&Options { tables: Vec::new(), ..self.plan.options.clone() })?);
        let all = Generations::open(&whole, &Patience::default())?;
        all.serving_as(&whole).map(|serving| (all, serving))
    }

    fn free_name(&self) -> Result<String, Error> {
        let used = self.names()?.into_iter().chain(self.switches()?.into_iter().map(|switch| switch.to));
        Ok(format!(
            "g{}",
            used.filter_map(|name| name.strip_prefix('g')?.parse::<u32>().ok()).max().map_or(1, u64::from) + 1
        ))
    }

    /// The generation that `rebuild` is to build or go on with.
    pub(crate) fn candidate(&self, rebuild: &Rebuild, budget: &Budget) -> Result<(Generation, Folder), Error> {
        let serving = self.baseline()?.1.folder;
        let (_, last) =
            serving.latest()?.filter(|(_, last)| last.epoch > 0).ok_or_else(|| Error::no_checkpoint(&serving))?;
        let plan = Arc::new(self.plan.with_options(&Options { serves: last.serves, ..self.plan.options.clone() })?);
        let (listed, manifests) = (self.list()?, self.manifests()?);
        let is_open = |name: &String| {
            listed
                .iter()
                .any(|own| own.name == *name && matches!(own.standing, Standing::Building | Standing::Candidate))
        };
        let same = manifests
            .iter()
            .rfind(|(name, own)| is_open(name) && (own.fingerprint == plan.fingerprint || own.epoch == 0));
        let name = rebuild.name.clone().or(same.map(|same| same.0.clone())).map_or_else(|| self.free_name(), Ok)?;
        let folder = self.root.of(check_name(&name)?)?.with_repairs_of(&serving);
        self.verify_not_serving(&name)?;
        // A rollback goes by the name, and would make other tables serve that nothing has compared.
        if self.switches()?.iter().any(|switch| switch.from == name)
            && !manifests.iter().any(|(own, last)| *own == name && last.fingerprint == plan.fingerprint)
        {
            let message = format!("{name} is the name of a generation that has served");
            return Err(Error::refused(message, "choose another, or leave out --name"));
        }
        if rebuild.from_checkpoint && folder.latest()?.is_none_or(|(_, own)| own.epoch == 0) {
            self.prune(&name).or_else(|error| if folder.latest()?.is_none() { Ok(()) } else { Err(error) })?;
            seed(&plan, &serving, &folder, budget)?;
        }
        Ok((Generation { name, plan, folder, switch: None, all: self.clone() }, serving))
    }
}

impl Run {
    /// Builds a generation beside the one that serves. It writes no sink, and tells no source how far it has come.
    pub fn building(plan: impl Into<Arc<Plan>>, means: impl Into<Means>, rebuild: Rebuild) -> Run {
        let patience = if rebuild.follows { Patience::endless() } else { Patience::default() };
        Run {
            rate: rebuild.rate,
            ..Run::new(plan.into(), means.into(), Role::Candidate { rebuild, serving: None }, patience)
        }
    }
}
