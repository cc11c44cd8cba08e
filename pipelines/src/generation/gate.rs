//! Brings a candidate to exactly one commit of the serving generation, and compares the two. It changes neither.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldline_model::budget::Budget;
use foldline_operators::counts::Counts;
use foldline_plan::files::Location;
use foldline_plan::purpose::Purpose;
use foldline_plan::sink::Findings;
use foldline_plan::{Options, Plan};
use foldline_sinks::{Delta, Spool};
use foldline_stores::Patience;
use serde::Serialize;

use super::compare::Comparison;
use super::obstacles::Obstacles;
use super::{Generation, Generations, Obstacle, Standing, TableReport, evidence};
use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Reading};
use crate::guide::Guide;
use crate::intake::digest;
use crate::journal::Step;
use crate::outlets::Capture;
use crate::references::ReferenceReader;
use crate::role::Role;
use crate::{Error, Means, Progress, Run, engine, start};

/// A running pipeline commits a reference table that has changed within about this many seconds.
const ATTEMPTS: u32 = 5;
/// How many obstacles of each kind a summary names.
const NAMED: usize = 10;

#[derive(Debug, Serialize)]
pub struct Diff {
    pub serving: String,
    pub candidate: String,
    /// The serving generation's commit at which they were compared.
    pub epoch: u64,
    /// The serving generation's, and the candidate's.
    pub counts: [Counts; 2],
    pub tables: Vec<TableReport>,
    pub obstacles: Vec<Obstacle>,
    pub evidence: String,
}

/// One generation's tables at the commit.
struct Side {
    plan: Arc<Plan>,
    tables: Vec<Delta>,
    counts: Counts,
    read: Reading,
    steps: Vec<Step>,
}

fn references(plan: &Arc<Plan>) -> Result<String, Error> {
    let listings = (0..plan.references.len())
        .map(|index| Ok(ReferenceReader::open(plan, index, &Patience::default(), &Patience::default())?.listing));
    Ok(digest(plan, &listings.collect::<Result<Vec<_>, Error>>()?))
}

impl Generations {
    fn compared_plan(&self, manifest: &Manifest) -> Result<Arc<Plan>, Error> {
        let plan = self.plan_of(
            manifest,
            &Options { serves: manifest.serves, purpose: Purpose::Comparison, ..self.plan.options.clone() },
        )?;
        match start::conflicts(&plan, &engine::roots(&plan), manifest) {
            sections if sections.is_empty() => Ok(plan),
            sections => Err(Error::refused(
                format!(
                    "a generation was built with other rules than this process makes of them, in {}",
                    sections.join(", ")
                ),
                "give it the environment that the generation was built with",
            )),
        }
    }

    fn side(
        &self,
        plan: Arc<Plan>,
        (manifest, folder): (Manifest, Folder),
        guide: Option<Guide>,
        means: &Means,
        report: &dyn Fn(Progress),
    ) -> Result<Side, Error> {
        let generation = Generation {
            name: String::new(),
            plan: plan.clone(),
            folder: folder.clone(),
            switch: None,
            all: self.clone(),
        };
        let (role, capture) = (Role::Pinned(Box::new((manifest, folder, guide))), Capture::default());
        let run = Run::new(plan.clone(), Means { cluster: None, ..means.clone() }, role, Patience::default());
        let summary = Run { generation: Some(generation), capture: Some(capture.clone()), ..run }.execute(report)?;
        let (tables, read, steps) = capture.take();
        Ok(Side { plan, tables, counts: summary.counts, read, steps })
    }

    /// The last candidate that has the file's rules, or else the last of all.
    pub(super) fn choose(&self, name: Option<&str>) -> Result<String, Error> {
        let (listed, manifests) = (self.list()?, self.manifests()?);
        let open = listed
            .iter()
            .rev()
            .filter(|own| matches!(own.standing, Standing::Building | Standing::Candidate))
            .map(|own| &*own.name);
        let has_rules = |name: &&str| {
            manifests.iter().any(|(own, manifest)| own == name && manifest.fingerprint == self.plan.fingerprint)
        };
        let name = name.or(open.clone().find(has_rules)).or(open.clone().next());
        let name = name.ok_or_else(|| Error::refused("there is no candidate", "build one with `foldline rebuild`"))?;
        self.verify_not_serving(name).map(|()| name.into())
    }

    fn sides(
        &self,
        candidate: &str,
        means: &Means,
        budget: &Budget,
        report: &dyn Fn(Progress),
    ) -> Result<(String, u64, [Side; 2]), Error> {
        let (all, serving) = self.baseline()?;
        let folder = self.built(candidate)?.0.with_repairs_of(&serving.folder);
        for attempt in 1.. {
            // The candidate first, so that it cannot be past the commit.
            let own = folder.pin(budget)?.ok_or_else(|| Error::no_checkpoint(&folder))?;
            let (manifest, pinned) =
                serving.folder.pin(budget)?.ok_or_else(|| Error::no_checkpoint(&serving.folder))?;
            let (plans, guide) = (
                [all.compared_plan(&manifest)?, self.compared_plan(&own.0)?],
                Guide::of(&pinned, manifest.clone(), true)?,
            );
            let is_current = || Ok::<_, Error>(references(&plans[0])? == manifest.read.references);
            if manifest.read.buckets.is_empty() && is_current()? {
                let before = all.side(plans[0].clone(), (manifest.clone(), pinned), None, means, report)?;
                let after = self.side(plans[1].clone(), own, Some(guide), means, report)?;
                if is_current()? {
                    return Ok((serving.name, manifest.epoch, [Side { read: manifest.read, ..before }, after]));
                }
            }
            if attempt == ATTEMPTS {
                break;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        let message = "the serving generation's last commit is inside a compacted archive, or has other reference data than is there now";
        Err(Error::refused(message, "let it catch up, with `foldline run` or `foldline replay`"))
    }

    /// Writes the evidence `into` a folder, by default one beside the checkpoints.
    pub fn diff(
        &self,
        name: Option<&str>,
        accepted: &[String],
        into: Option<Location>,
        means: &Means,
        report: &dyn Fn(Progress),
    ) -> Result<Diff, Error> {
        let (candidate, budget) = (self.choose(name)?, means.budget(&self.plan)?);
        let (serving, epoch, sides) = self.sides(&candidate, means, &budget, report)?;
        let (mut obstacles, mut differences) = (Obstacles::default(), Spool::new(&[0, 1, 2]));
        obstacles.add_inputs([&sides[0].steps, &sides[1].steps], [&sides[0].read, &sides[1].read]);
        Findings::ALL
            .into_iter()
            .try_for_each(|kind| obstacles.add_findings(kind, [0, 1].map(|side| &sides[side].tables[kind as usize])))?;
        let of_candidate = |side: &&Side| self.plan.options.tables.is_empty() || std::ptr::eq(*side, &sides[1]);
        let names: BTreeSet<_> = sides
            .iter()
            .filter(of_candidate)
            .flat_map(|side| &side.plan.outputs[Findings::ALL.len()..])
            .map(|output| &output.table.name)
            .collect();
        let mut comparison = Comparison { budget: &budget, obstacles: &mut obstacles, differences: &mut differences };
        let compare = |name: &String| {
            let both = sides.each_ref().map(|side| {
                side.plan.outputs.iter().map(|output| &output.table).zip(&side.tables).find(|own| own.0.name == *name)
            });
            comparison.compare(name, both)
        };
        let tables = names.into_iter().map(compare).collect::<Result<_, _>>()?;
        let location = into.unwrap_or_else(|| self.root.root.location(&format!("diffs/{candidate}")));
        let counts = sides.each_ref().map(|side| side.counts);
        let diff = Diff {
            serving,
            candidate,
            epoch,
            counts,
            tables,
            obstacles: obstacles.judged(accepted),
            evidence: location.to_string(),
        };
        evidence::write(&self.plan.name, &diff, differences, &location, &budget).map(|()| diff)
    }
}

impl Diff {
    pub fn is_clear(&self) -> bool {
        self.obstacles.iter().all(|obstacle| obstacle.is_accepted)
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Diff { serving, candidate, epoch, counts: [before, after], .. } = self;
        let plain = |text: &str| text.chars().take(300).filter(|letter| !letter.is_control()).collect::<String>();
        writeln!(out, "{candidate} against {serving}, at its epoch {epoch}")?;
        writeln!(
            out,
            "  {} deliveries and {} applied, against {} and {}",
            after.deliveries, after.applied, before.deliveries, before.applied
        )?;
        for TableReport { name, measures, missing, extra, changed, identical_columns } in &self.tables {
            writeln!(out, "{name}: {missing} rows missing, {extra} extra, {changed} changed")?;
            for measure in measures {
                match (&measure.serving, &measure.candidate) {
                    (Some(before), Some(after)) if before == after => {
                        writeln!(out, "  {}: {before} in both", measure.name)?
                    }
                    (before, after) => writeln!(
                        out,
                        "  {}: {}, against {}",
                        measure.name,
                        after.as_deref().unwrap_or("none"),
                        before.as_deref().unwrap_or("none")
                    )?,
                }
            }
            if !identical_columns.is_empty() {
                writeln!(
                    out,
                    "  identical{}: {}",
                    if missing + extra > 0 { " in the rows that both have" } else { "" },
                    identical_columns.join(", ")
                )?;
            }
        }
        for (is_accepted, heading) in [(true, "Accepted"), (false, "Not accepted")] {
            let own: Vec<_> = self.obstacles.iter().filter(|obstacle| obstacle.is_accepted == is_accepted).collect();
            (!own.is_empty()).then(|| writeln!(out, "{heading}:")).transpose()?;
            for alike in own.chunk_by(|left, right| left.name.split(':').next() == right.name.split(':').next()) {
                alike
                    .iter()
                    .take(NAMED)
                    .try_for_each(|own| writeln!(out, "  {}  {}", plain(&own.name), plain(&own.detail)))?;
                (alike.len() > NAMED)
                    .then(|| writeln!(out, "  and {} more of this kind", alike.len() - NAMED))
                    .transpose()?;
            }
        }
        write!(out, "The evidence is in {}", self.evidence)
    }
}
