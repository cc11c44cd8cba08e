//! Promotes, rolls back and prunes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use foldline_sources::connect;
use foldline_stores::position::Mark;
use foldline_stores::series::token;
use foldline_stores::{Patience, block_on};

use super::obstacles::Obstacles;
use super::{Diff, Generations, Obstacle, Standing, Switch, check_name, switches, unknown};
use crate::checkpoint::PARTS;
use crate::guide::Guide;
use crate::journal::{Journal, Step};
use crate::readers::{Reader, readers};
use crate::role::Role;
use crate::{Error, Means, Progress, Run, Summary, health};

/// A running pipeline takes a generation over within this time of its switch, unless it is catching up.
const HANDOVER: Duration = Duration::from_secs(3);

/// The generation that served before the last promotion that has not been rolled back.
fn rollback_target(switches: &[Switch]) -> Option<&String> {
    let mut earlier = Vec::new();
    switches
        .iter()
        .for_each(|switch| if switch.evidence.is_some() { earlier.push(&switch.from) } else { _ = earlier.pop() });
    earlier.pop()
}

impl Generations {
    /// `last` is the number of the switch that made `from` serve.
    fn switch(
        &self,
        last: u64,
        from: String,
        to: String,
        evidence: Option<String>,
        accepted: Vec<String>,
    ) -> Result<(), Error> {
        let writer = self.root.of(&to)?.latest()?.ok_or_else(|| unknown(&to))?.1.writer;
        let switch = Switch { token: token(), from, to, at: health::now(), evidence, accepted, writer };
        match block_on(switches(&self.root).create(last + 1, &switch))? {
            true => Ok(()),
            false => Err(Error::refused(
                "another generation has come to serve meanwhile",
                "see `foldline generations`, and try again",
            )),
        }
    }

    fn last_switch(&self) -> Result<u64, Error> {
        Ok(block_on(switches(&self.root).numbers(0))?.pop().unwrap_or(0))
    }

    /// Compares the candidate, and makes it serve if the comparison [`Diff::is_clear`].
    pub fn promote(
        &self,
        name: Option<&str>,
        accepted: &[String],
        means: &Means,
        report: &dyn Fn(Progress),
    ) -> Result<Diff, Error> {
        if self.baseline()?.0.plan.options.tables != self.plan.options.tables {
            let hint = "rebuild without --table, or give these tables a projector of their own with the same --table";
            return Err(Error::refused(
                "these tables are served together with others, which the candidate lacks",
                hint,
            ));
        }
        let (last, name) = (self.last_switch()?, self.choose(name)?);
        let (build, evidence) = (
            self.built(&name)?.1,
            format!("evidence/{}-{name}-{}", chrono::Utc::now().format("%Y%m%dT%H%M%SZ"), &token()[..4]),
        );
        let diff = self.diff(Some(&name), accepted, Some(self.root.root.location(&evidence)), means, report)?;
        if diff.is_clear() {
            let now = self.built(&name)?.1;
            if (now.generation, now.fingerprint) != (build.generation, build.fingerprint) {
                return Err(Error::refused(
                    format!("{name} has been built anew while it was compared"),
                    "promote it again",
                ));
            }
            self.switch(last, diff.serving.clone(), name, Some(evidence), accepted.into())?;
        }
        Ok(diff)
    }

    /// The files that `from` has read, and that `to` has not and can no longer read as they were.
    fn lost_files(&self, from: &str, to: &str) -> Result<Obstacles, Error> {
        let (mut lost, guide) = (Obstacles::default(), |name| Guide::latest(&self.root.of(name)?, true));
        let (Some(serving), Some(own)) = (guide(from)?, guide(to)?) else { return Ok(lost) };
        let (plan, mut journal) = (self.plan_of(&own.manifest, &self.plan.options)?, Journal::default());
        own.steps.into_iter().for_each(|step| journal.note(step));
        for Reader { name, pass, position } in readers(&plan, &own.manifest.read, &journal) {
            let mut wanted: HashSet<_> = (serving.steps.iter())
                .filter_map(|step| match step {
                    Step::File { reader, file } if *reader == name => Some(file),
                    _ => None,
                })
                .collect();
            position.files.iter().for_each(|file| _ = wanted.remove(file));
            if !wanted.is_empty() {
                let source = &plan.sources[pass.source];
                for mark in connect(&plan.name, source, &position, false, &Patience::default())?.ahead()? {
                    if let Mark::File(file) = mark {
                        wanted.remove(&file);
                    }
                }
            }
            wanted.into_iter().for_each(|file| lost.add(format!("input:{name}/{}", file.path), String::new()));
        }
        Ok(lost)
    }

    /// Makes the generation serve that did before the last promotion that stands, and gives its name.
    pub fn roll_back(&self, accepted: &[String]) -> Result<String, Error> {
        let all = self.switches()?;
        let (Some(to), Some(last)) = (rollback_target(&all), all.last()) else {
            return Err(Error::refused(
                "there is no promotion to roll back",
                "`foldline promote` goes forward, also to a generation that has served",
            ));
        };
        if self.root.of(to)?.latest()?.is_none() {
            return Err(Error::refused(
                format!("{to}, which served before, has been pruned"),
                "rebuild with its pipeline file, and promote that",
            ));
        }
        let mut lost = self.lost_files(&last.to, to)?.judged(accepted);
        lost.retain(|file| !file.is_accepted);
        if let [Obstacle { name, .. }, others @ ..] = &lost[..] {
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            return Err(Error::refused(
                format!("{to} would lack what {} has read from files that are gone or changed: {name}{more}", last.to),
                "put back what can be, and name each with --accept; one that is there is read as it is now",
            ));
        }
        self.switch(all.len() as u64, last.to.clone(), to.clone(), None, Vec::new()).map(|()| to.clone())
    }

    /// After a switch: catches the generation up and writes the sinks, unless a running pipeline takes it over.
    pub fn publish(&self, means: &Means, report: &dyn Fn(Progress)) -> Result<Option<Summary>, Error> {
        let (generation, started) = (self.successor()?, Instant::now());
        let (_, Switch { writer, .. }) =
            generation.switch.clone().ok_or_else(|| unknown("that has been switched to"))?;
        let last = || generation.folder.latest().map(|last| last.unwrap_or_default().1);
        let first = last()?;
        while last()?.writer == writer {
            if started.elapsed() > HANDOVER {
                let plan = self
                    .plan_of(&first, &foldline_plan::Options { serves: first.serves, ..self.plan.options.clone() })?;
                let role = Role::Projector { is_rebuild: false, only_from: Some(writer) };
                let run = Run::new(plan.clone(), means.clone(), role, Patience::default());
                return match (Run { generation: Some(super::Generation { plan, ..generation }), ..run }).execute(report)
                {
                    Err(Error::Fenced(_)) => Ok(None),
                    outcome => outcome.map(Some),
                };
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(None)
    }

    /// Deletes a generation's checkpoint. The evidence of its promotion stays.
    pub fn prune(&self, name: &str) -> Result<(), Error> {
        self.verify_not_serving(check_name(name)?)?;
        let manifests = self.root.of(name)?.manifests;
        // The manifests first, so that none names a file that has gone.
        let mut files = 0;
        for (store, folder) in [
            (&manifests.store, manifests.folder),
            (&manifests.store, PARTS),
            (&self.root.root, &*format!("diffs/{name}")),
        ] {
            let paths: Vec<_> = block_on(store.list(folder))?.into_iter().map(|file| file.path).collect();
            files += paths.len();
            block_on(store.delete_all(paths))?;
        }
        if files == 0 { Err(unknown(name)) } else { Ok(()) }
    }

    /// Prunes those that have served, but for the one that a rollback would go to. Gives their names.
    pub fn prune_retired(&self) -> Result<Vec<String>, Error> {
        let kept = rollback_target(&self.switches()?).cloned();
        let names = self
            .list()?
            .into_iter()
            .filter(|own| own.standing == Standing::Retired && Some(&own.name) != kept.as_ref());
        names.map(|own| self.prune(&own.name).map(|()| own.name)).collect()
    }
}
