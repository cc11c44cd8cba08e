//! A run from its start to its end: take over, restore, catch up, publish, and perhaps follow.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use foldline_operators::counts::Counts;
use foldline_plan::Plan;
use foldline_sources::{Connector, Piece};
use foldline_stores::Patience;
use foldline_stores::position::{Mark, distance};
use foldline_stores::series::{RecordError, token};

use crate::ages::Ages;
use crate::checkpoint::manifest::{Manifest, Reading, Shelf};
use crate::checkpoint::{Checkpoints, Folder};
use crate::commit::Committer;
use crate::gather::Gatherer;
use crate::health::Health;
use crate::intake::{Intake, Purpose, digest};
use crate::journal::{Journal, Step};
use crate::outlets::Outlet;
use crate::readers::{readers, still_possible};
use crate::references::ReferenceReader;
use crate::repairs::Repairs;
use crate::tally::Tally;
use crate::{Error, Summary, engine, follow, restore};

/// How far a run has come in catching up.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// In bytes of files and offsets of logs.
    Reading {
        done: u64,
        total: u64,
    },
    Publishing,
}

pub struct Run {
    plan: Arc<Plan>,
    workers: usize,
    follows: bool,
    is_rebuild: bool,
    health: Arc<Health>,
}

/// Reads the sources to their present end, and publishes the tables. With `checkpoints` set, it resumes.
/// Nothing is published unless every source was read whole and every sink holds its data.
pub fn replay(plan: Plan, workers: usize, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
    Run::replaying(plan, workers).execute(report)
}

/// What a run takes from its checkpoint.
#[derive(Default)]
struct Start {
    manifest: Manifest,
    journal: Journal,
    /// That shelf, merged.
    findings: Vec<u8>,
    /// For a rebuild, the steps to take again.
    earlier_steps: Option<Vec<Step>>,
    has_same_rules: bool,
}

impl Run {
    pub fn replaying(plan: Plan, workers: usize) -> Run {
        let health = Arc::new(Health::new(&plan.name, Patience::default()));
        Run { plan: Arc::new(plan), workers, follows: false, is_rebuild: false, health }
    }

    /// Goes on until its health's patience is told to stop.
    pub fn following(plan: Plan, workers: usize) -> Run {
        let health = Arc::new(Health::new(&plan.name, Patience::endless()));
        Run { plan: Arc::new(plan), workers, follows: true, is_rebuild: false, health }
    }

    /// Whether to make the tables anew from the sources and the repairs, in the order in which those were read.
    pub fn rebuilding(self, is_rebuild: bool) -> Run {
        Run { is_rebuild, ..self }
    }

    pub fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    fn take_over(&self) -> Result<(Checkpoints, Start), Error> {
        let (plan, roots) = (&self.plan, engine::roots(&self.plan));
        let folder = Folder::open(plan, &self.health.patience)?;
        let conflicts = |manifest: &Manifest| {
            let mut sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
            let lacking = roots.iter().filter(|root| sections.is_empty() && !manifest.roots.contains(root));
            let lacking: Vec<_> = lacking
                .map(|root| format!("what `{}` needs of past events", root.split(':').next().unwrap_or(root)))
                .collect();
            sections.extend(lacking);
            sections.dedup();
            sections
        };
        let mut checkpoints = Checkpoints::take_over(folder.clone(), &plan.name, self.is_rebuild, |manifest| {
            match conflicts(manifest) {
                sections if sections.is_empty() || self.is_rebuild || manifest.counts.deliveries == 0 => Ok(()),
                sections => Err(Error::OtherRules { location: folder.location(), sections }),
            }
        })?;

        let last = checkpoints.manifest.clone();
        let journal =
            folder.read_merged(&last, Shelf::Steps).map(|entries| Journal::load(&entries, last.read.steps_taken));
        let mut start = if self.is_rebuild || last.epoch == 0 || !conflicts(&last).is_empty() {
            checkpoints.start_afresh();
            let steps = match journal {
                Err(error @ RecordError::Damaged { .. }) => {
                    tracing::warn!(cause = %error, "the order in which files were read is lost, so they are read by their paths");
                    Vec::new()
                }
                journal => journal?.steps,
            };
            let mut offsets = last.read.offsets;
            offsets
                .values_mut()
                .flat_map(|topics| topics.values_mut())
                .for_each(|topic| topic.next = topic.first.clone());
            let manifest = Manifest {
                generation: token(),
                read: Reading { offsets, ..Reading::default() },
                ..Manifest::default()
            };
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

    pub fn execute(self, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
        let (started, plan, health, patience) = (Instant::now(), &self.plan, &*self.health, &self.health.patience);
        let saves = self.follows || plan.checkpoints.is_some();
        let outlets = Outlet::open_all(plan, patience)?;
        let references = plan
            .references
            .iter()
            .enumerate()
            .map(|(index, reference)| ReferenceReader::open(index, reference, patience));
        let mut references = references.collect::<Result<Vec<_>, _>>()?;
        let (checkpoints, start) = saves.then(|| self.take_over()).transpose()?.unzip();
        let Start { manifest, mut journal, findings, earlier_steps, has_same_rules } = start.unwrap_or_default();
        let folder = checkpoints.as_ref().map(|checkpoints| checkpoints.folder.clone());

        let readers = readers(plan, &manifest.read, &journal);
        let connected = readers.iter().map(|reader| reader.connect(plan, earlier_steps.is_some(), patience));
        let (mut connectors, ahead): (Vec<_>, Vec<_>) = connected.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        readers.iter().for_each(|reader| health.add_reader(&reader.name, &reader.position.offsets));
        if let Some(steps) = earlier_steps {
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
        let is_exact = has_same_rules && manifest.read.references == digest(&listings);
        if saves {
            committer.take_over_sinks(is_exact)?;
        }
        let is_published =
            is_exact && manifest.published.as_ref().is_some_and(|published| published.epoch == manifest.epoch);
        let is_unpublished = !is_published || committer.outlets.iter().any(|outlet| outlet.needs_whole);

        let (shared_plan, shared_health, unwanted) = (plan.clone(), self.health.clone(), committer.unwanted());
        let gatherer = move |worker, feed: &_| Gatherer::new(&shared_plan, feed, worker, &shared_health, &unwanted);
        engine::run(plan, self.workers, saves, gatherer, |feed| {
            let (epochs, sealed) = mpsc::channel();
            let committer = &mut committer;
            std::thread::scope(|scope| {
                scope.spawn(move || committer.serve(&sealed, feed).unwrap_or_else(|error| feed.close(Some(error))));
                if self.follows {
                    follow::watch_logs(scope, &watches, feed, health);
                }
                let mut intake = Intake::new(plan, feed, health, saves, epochs);
                (intake.readers, intake.journal, intake.listings) = (readers, journal, listings);
                (intake.repairs, intake.is_unpublished) = (manifest.read.repairs, is_unpublished);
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
                        self.catch_up(&mut intake, &mut connectors, ahead, repairs.as_ref(), report)?.is_continue();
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
        Ok(Summary::new(plan, committer.manifest.counts, &committer.tally, started.elapsed()))
    }

    /// Takes the steps that a rebuild has left, reads each source to its end, and applies the repairs that wait.
    fn catch_up(
        &self,
        intake: &mut Intake,
        connectors: &mut [Box<dyn Connector>],
        mut ahead: Vec<Vec<Mark>>,
        repairs: Option<&Repairs>,
        report: &dyn Fn(Progress),
    ) -> Result<ControlFlow<()>, Error> {
        let size = |(reader, mark): (usize, &Mark)| match mark {
            Mark::File(file) => file.bytes,
            Mark::Offsets(ends) => distance(&intake.readers[reader].position.offsets, ends),
        };
        let total = ahead
            .iter()
            .enumerate()
            .flat_map(|(reader, marks)| marks.iter().map(move |mark| (reader, mark)))
            .map(size)
            .sum();
        let (mut done, patience) = (0, &self.health.patience);
        let is_over = |intake: &Intake| patience.is_stopping() || intake.feed.has_failed();
        let mut read = |intake: &mut Intake, reader: usize, marks: &[Mark]| {
            connectors[reader].read(marks, &mut |piece| {
                let is_mark = matches!(piece, Piece::Reached(_));
                if let Piece::Chunk(chunk) = &piece {
                    done += chunk.size;
                    report(Progress::Reading { done, total });
                }
                intake.accept(reader, piece)?;
                if is_mark && patience.is_stopping() { Break(()) } else { Continue(()) }
            })
        };

        let was_retaking = intake.journal.is_retaking();
        while let Some(step) = intake.journal.steps.get(intake.journal.taken).cloned().filter(|_| !is_over(intake)) {
            let find = |intake: &Intake, name: &String| intake.readers.iter().position(|reader| reader.name == *name);
            match &step {
                Step::File { reader: name, .. } if let Some(reader) = find(intake, name) => {
                    let own = intake.journal.steps[intake.journal.taken..].iter().map_while(|step| match step {
                        Step::File { reader, file } if reader == name => Some(Mark::File(file.clone())),
                        _ => None,
                    });
                    let marks: Vec<_> = own.collect();
                    read(intake, reader, &marks)?;
                }
                Step::Repair(number) if let Some(repairs) = repairs => repairs.apply(repairs.expect(*number)?, intake),
                _ => {
                    for reader in 0..intake.readers.len() {
                        if let Step::Offsets(offsets) = &step
                            && let Some(offsets) =
                                offsets.get(&intake.readers[reader].name).filter(|_| !is_over(intake))
                        {
                            read(intake, reader, &[Mark::Offsets(offsets.clone())])?;
                        }
                    }
                    intake.journal.taken += usize::from(!is_over(intake));
                }
            }
        }
        for (reader, marks) in ahead.iter_mut().enumerate().take_while(|_| !patience.is_stopping()) {
            if was_retaking {
                let taken: std::collections::HashSet<_> = intake.readers[reader].position.files.iter().collect();
                marks.retain(|mark| !matches!(mark, Mark::File(file) if taken.contains(file)));
            }
            if !is_over(intake) {
                read(intake, reader, marks)?;
            }
        }
        while let Some(repairs) = repairs.filter(|_| !is_over(intake))
            && let Some(decision) = repairs.get(intake.repairs + 1)?
        {
            repairs.apply(decision, intake);
        }
        Ok(if is_over(intake) { Break(()) } else { Continue(()) })
    }
}
