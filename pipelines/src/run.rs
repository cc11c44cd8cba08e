//! A run from its start to its end: take over, restore, catch up, publish, and perhaps follow.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use foldline_operators::counts::Counts;
use foldline_plan::Plan;
use foldline_plan::files::Location;
use foldline_stores::Patience;

use crate::ages::Ages;
use crate::catch_up::{Progress, catch_up};
use crate::checkpoint::{Checkpoints, Folder};
use crate::commit::Committer;
use crate::gather::Gatherer;
use crate::health::Health;
use crate::intake::{Intake, Purpose, digest};
use crate::journal::Journal;
use crate::outlets::Outlet;
use crate::readers::{readers, still_possible};
use crate::references::ReferenceReader;
use crate::repairs::Repairs;
use crate::served::Tables;
use crate::start::{Start, look_on, take_over};
use crate::tally::Tally;
use crate::{Error, Summary, engine, follow, restore};

pub struct Run {
    plan: Arc<Plan>,
    workers: usize,
    follows: bool,
    is_rebuild: bool,
    /// False leaves the checkpoints and the sinks to another run.
    commits: bool,
    tables: Option<Arc<Tables>>,
    health: Arc<Health>,
}

/// Reads the sources to their present end, and publishes the tables. With `checkpoints` set, it resumes.
/// Nothing is published unless every source was read whole and every sink holds its data.
pub fn replay(plan: Plan, workers: usize, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
    Run::replaying(plan, workers).execute(report)
}

impl Run {
    fn new(plan: Arc<Plan>, workers: usize, patience: Patience) -> Run {
        let (follows, health) = (patience.is_endless(), Arc::new(Health::new(&plan.name, patience)));
        Run { plan, workers, follows, is_rebuild: false, commits: true, tables: None, health }
    }

    pub fn replaying(plan: Plan, workers: usize) -> Run {
        Run::new(plan.into(), workers, Patience::default())
    }

    /// Goes on until its health's patience is told to stop.
    pub fn following(plan: impl Into<Arc<Plan>>, workers: usize) -> Run {
        Run::new(plan.into(), workers, Patience::endless())
    }

    /// Keeps `tables` current. Unless it `commits`, it starts at another run's checkpoint and writes nothing.
    pub fn serving(self, tables: Option<Arc<Tables>>, commits: bool) -> Run {
        Run { tables, commits, ..self }
    }

    /// The checkpoints if the run makes any, their folder if it reads that, and what it takes from there.
    fn start(&self) -> Result<(Option<Checkpoints>, Option<Folder>, Start), Error> {
        let (plan, patience) = (&self.plan, &self.health.patience);
        // Otherwise a replay would undo the repairs that were made to a run's tables.
        let has_run = matches!(&plan.default_checkpoints, Location::Local(folder) if folder.join("manifests").exists());
        if !self.commits {
            let folder = Folder::open(plan, patience)?;
            look_on(plan, &folder).map(|start| (None, Some(folder), start))
        } else if self.follows || plan.checkpoints.is_some() || has_run {
            let (checkpoints, start) = take_over(plan, self.is_rebuild, patience)?;
            let folder = checkpoints.folder.clone();
            Ok((Some(checkpoints), Some(folder), start))
        } else {
            Ok((None, None, Start::default()))
        }
    }

    /// Whether to make the tables anew from the sources and the repairs, in the order in which those were read.
    pub fn rebuilding(self, is_rebuild: bool) -> Run {
        Run { is_rebuild, ..self }
    }

    pub fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    pub fn execute(self, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
        let (started, plan, health, patience) = (Instant::now(), &self.plan, &*self.health, &self.health.patience);
        self.tables.iter().for_each(|tables| tables.begin());
        let outlets = if self.commits { Outlet::open_all(plan, patience)? } else { Vec::new() };
        let references = (0..plan.references.len()).map(|index| ReferenceReader::open(plan, index, patience));
        let mut references = references.collect::<Result<Vec<_>, _>>()?;
        let (checkpoints, folder, start) = self.start()?;
        let (Start { manifest, mut journal, findings, earlier_steps, has_same_rules }, saves) =
            (start, folder.is_some());

        let mut readers = readers(plan, &manifest.read, &journal);
        let connected = readers.iter().map(|reader| reader.connect(plan, earlier_steps.is_some(), patience));
        let (mut connectors, ahead): (Vec<_>, Vec<_>) = connected.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        readers.iter().for_each(|reader| health.add_reader(&reader.name, &reader.position.offsets));
        if let Some(steps) = earlier_steps {
            readers.iter_mut().zip(&ahead).for_each(|(reader, ahead)| reader.forget_lost_topics(ahead));
            journal = Journal::to_retake(still_possible(steps, &readers, &ahead));
        }
        let watches: Vec<_> = connectors.iter().map(|connector| connector.watch()).collect();
        let listings: Vec<_> = references.iter().map(|reference| reference.listing.clone()).collect();

        // Parked events and rejects count themselves as they are restored.
        let Counts { deliveries, parked, rejected, .. } = manifest.counts;
        let mut committer = Committer {
            plan,
            health,
            checkpoints,
            earlier_counts: Counts {
                deliveries: deliveries - parked - rejected,
                parked: 0,
                rejected: 0,
                ..manifest.counts
            },
            manifest: manifest.clone(),
            outlets,
            watches: readers
                .iter()
                .zip(&watches)
                .filter_map(|(reader, watch)| Some((reader.name.clone(), watch.clone()?)))
                .collect(),
            tally: Tally::new(plan, Ages::new(plan, saves.then_some(&findings))),
            has_clock: self.follows,
            threads: self.workers,
            unpublished: Vec::new(),
            restored: Vec::new(),
        };
        let is_exact = has_same_rules && manifest.read.references == digest(plan, &listings);
        let published = manifest.published.as_ref().filter(|published| is_exact && published.epoch == manifest.epoch);
        if saves {
            committer.take_over_sinks(published)?;
        }
        let is_unpublished = published.is_none() || committer.outlets.iter().any(|outlet| outlet.needs_whole);

        let (shared, wanted_from) = ((plan.clone(), self.health.clone(), self.tables.clone()), committer.wanted_from());
        let gatherer =
            move |worker, feed: &_| Gatherer::new(&shared.0, feed, worker, &shared.1, &wanted_from, &shared.2);
        engine::run(plan, self.workers, saves, gatherer, |feed| {
            let (epochs, sealed) = mpsc::channel();
            let committer = &mut committer;
            std::thread::scope(|scope| {
                scope.spawn(move || committer.serve(&sealed, feed).unwrap_or_else(|error| feed.close(Some(error))));
                if self.follows {
                    follow::watch_logs(scope, &watches, feed, health, self.commits);
                }
                let mut intake = Intake::new(plan, feed, health, saves, epochs);
                (intake.readers, intake.journal, intake.listings) = (readers, journal, listings);
                (intake.repairs, intake.is_unpublished) = (manifest.read.repairs, is_unpublished);
                intake.tables = self.tables.as_deref();
                let repairs = folder.as_ref().map(|folder| Repairs::new(plan, folder));
                let outcome = (|| {
                    for reference in &mut references {
                        match self.follows {
                            true => drop(feed.add(reference.difference(reference.listing.clone())?)),
                            false => reference.read_once(feed)?,
                        }
                    }
                    if let Some(folder) = folder.as_ref().filter(|_| manifest.epoch > 0) {
                        restore::restore(plan, folder, &manifest, &findings, feed)?;
                        let _ = intake.seal(Purpose::Restored, false);
                    }
                    drop(findings);
                    let has_caught_up =
                        catch_up(patience, &mut intake, &mut connectors, ahead, repairs.as_ref(), report)?
                            .is_continue();
                    report(Progress::Publishing);
                    if let Some(repairs) = repairs.as_ref().filter(|_| self.follows && has_caught_up) {
                        intake = follow::follow(intake, &mut connectors, &mut references, repairs, health);
                    }
                    // The tables of a generation that has never caught up are not shown.
                    let purpose =
                        if has_caught_up || manifest.published.is_some() { Purpose::Publish } else { Purpose::Save };
                    if intake.has_news || (intake.is_unpublished && purpose == Purpose::Publish) {
                        let _ = intake.seal(purpose, true);
                    }
                    Ok(())
                })();
                feed.close(outcome.err());
                if self.follows {
                    patience.stop();
                }
            });
            Ok(())
        })?;
        Ok(Summary::new(plan, [manifest.counts, committer.manifest.counts], &committer.tally, started.elapsed()))
    }
}
