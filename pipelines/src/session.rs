//! One generation's run from its start to its end: take over, restore, catch up, publish, and perhaps follow.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use foldline_operators::counts::Counts;
use foldline_plan::Plan;
use foldline_plan::table::Reference;
use foldline_sources::Connector;
use foldline_stores::position::Mark;

use crate::ages::Ages;
use crate::catch_up::{Progress, catch_up};
use crate::cluster::Team;
use crate::commit::Committer;
use crate::engine::{self, Setup};
use crate::gather::Gatherer;
use crate::generation::{Generation, Rebuild};
use crate::guide::Guide;
use crate::intake::{Intake, Purpose, digest};
use crate::outlets::Outlet;
use crate::readers::{Reader, readers};
use crate::references::ReferenceReader;
use crate::repairs::Repairs;
use crate::role::Role;
use crate::start::Start;
use crate::tally::Tally;
use crate::{Error, Run, Summary, follow, restore};

/// A candidate has caught up once it needs no longer than this for what has come meanwhile. It looks for more as often.
const NEAR: Duration = Duration::from_secs(1);

/// What a run reads.
struct Input<'a> {
    connectors: Vec<Box<dyn Connector>>,
    ahead: Vec<Vec<Mark>>,
    references: Vec<ReferenceReader<'a>>,
    repairs: Option<Repairs>,
    guide: Option<Guide>,
    /// The files that a guide has read and that are no longer there.
    missing: HashSet<(String, String)>,
}

impl Run {
    fn connect(
        &self,
        plan: &Plan,
        reader: &Reader,
        is_anew: bool,
        is_shared: bool,
    ) -> Result<(Box<dyn Connector>, Vec<Mark>), Error> {
        let source = &plan.sources[reader.pass.source];
        let connect =
            || foldline_sources::connect(&plan.name, source, &reader.position, is_anew, &self.health.patience);
        let mut connector = self.supply.lock().take().map_or_else(connect, Ok)?;
        if is_shared {
            connector.defer();
        }
        let only = self.focus.as_ref().and_then(|(_, lens)| lens.only.as_ref());
        if let Some(id) = only.filter(|_| source.originals().is_some() || source.has_plain_ids()) {
            connector.narrow(&String::from_utf8_lossy(id));
        }
        let ahead = connector.ahead()?;
        Ok((connector, ahead))
    }

    fn catch_up(
        &self,
        intake: &mut Intake,
        input: &mut Input,
        report: &dyn Fn(Progress),
    ) -> Result<ControlFlow<()>, Error> {
        if let Some(guide) = &input.guide {
            let missing =
                guide.lead(intake.plan, &intake.readers, intake.repairs, &mut input.ahead, &mut intake.journal);
            for (source, file) in missing.into_iter().filter(|file| input.missing.insert(file.clone())) {
                tracing::warn!(source, file, "a file that was read before is no longer there");
            }
        }
        let (ahead, is_bound) =
            (std::mem::take(&mut input.ahead), input.guide.as_ref().is_some_and(|guide| guide.is_bound));
        catch_up(
            &self.health.patience,
            intake,
            &mut input.connectors,
            ahead,
            (input.repairs.as_ref(), is_bound),
            report,
        )
    }

    /// Takes a candidate from one commit of the serving generation to the next.
    fn keep_up(
        &self,
        generation: &Generation,
        intake: &mut Intake,
        input: &mut Input,
        report: &dyn Fn(Progress),
    ) -> Result<bool, Error> {
        let (mut took, patience) = (Duration::MAX, &self.health.patience);
        loop {
            let began = Instant::now();
            if self.catch_up(intake, input, report)?.is_break() {
                return Ok(false);
            }
            let Role::Candidate { rebuild: Rebuild { follows, .. }, serving: Some(serving) } = &self.role else {
                return Ok(true);
            };
            let is_near = began.elapsed() <= NEAR || began.elapsed() >= took;
            took = began.elapsed();
            if is_near
                && *follows
                && (intake.has_news || intake.is_unpublished)
                && intake.seal(Purpose::Publish, false).is_break()
            {
                return Ok(false);
            }
            if is_near && !(*follows && patience.sleep(NEAR)) || generation.all.serving_name()? == generation.name {
                return Ok(true);
            }
            input.guide = Guide::latest(serving, true)?.or(input.guide.take());
            input.ahead = input.connectors.iter_mut().map(|connector| connector.ahead()).collect::<Result<_, _>>()?;
        }
    }

    fn read<'a>(
        &self,
        generation: &Generation,
        start: Start,
        mut intake: Intake<'a>,
        mut input: Input<'a>,
        report: &dyn Fn(Progress),
    ) -> Result<(), Error> {
        let (feed, Start { folder, manifest, findings, .. }) = (intake.feed, start);
        for reference in &mut input.references {
            match self.follows {
                true => drop(feed.add(reference.difference(reference.listing.clone())?)),
                false => reference.read_once(feed)?,
            }
        }
        if let Some(folder) = folder.filter(|_| manifest.epoch > 0) {
            restore::restore(&generation.plan, &folder, &manifest, &findings, feed)?;
            let _ = intake.seal(Purpose::Restored, false);
        }
        drop(findings);
        let has_caught_up = self.keep_up(generation, &mut intake, &mut input, report)?;
        report(Progress::Publishing);
        if let Some(repairs) = input.repairs.as_ref().filter(|_| self.follows && has_caught_up) {
            intake = follow::follow(intake, &mut input.connectors, &mut input.references, repairs, &self.health);
        }
        self.capture.iter().for_each(|capture| capture.note_steps(&intake.journal.steps[..intake.journal.taken]));
        // The tables of a generation that has never caught up are not shown.
        let purpose = if has_caught_up || manifest.published.is_some() { Purpose::Publish } else { Purpose::Save };
        if intake.has_news || (intake.is_unpublished && purpose == Purpose::Publish) {
            let _ = intake.seal(purpose, true);
        }
        Ok(())
    }

    /// Also says whether another generation has come to serve.
    pub(crate) fn session(
        &self,
        generation: &Generation,
        team: &Option<Arc<Team>>,
        report: &dyn Fn(Progress),
    ) -> Result<(Summary, bool), Error> {
        let plan = &generation.plan;
        let (started, health, patience, budget) =
            (Instant::now(), &*self.health, &self.health.patience, self.means.budget(plan)?);
        self.tables.iter().for_each(|tables| tables.begin());
        let mut outlets = if self.role.has_sinks() { Outlet::open_all(plan, health)? } else { Vec::new() };
        outlets.extend(self.capture.iter().map(|capture| capture.outlet(plan)));
        let references = (0..plan.references.len())
            .filter(|_| self.focus.is_none())
            .map(|index| ReferenceReader::open(plan, index, patience, &health.board.patience));
        let references = references.collect::<Result<Vec<_>, _>>()?;
        let mut start = self.role.start(generation, self.follows, &budget)?;
        let (manifest, saves) = (start.manifest.clone(), start.folder.is_some());

        let mut readers = readers(plan, &manifest.read, &start.journal);
        let is_still = matches!(self.role, Role::Pinned(_)) && start.guide.is_none();
        readers.retain(|reader| {
            !is_still && self.focus.as_ref().is_none_or(|focus| reader.pass.aggregates.contains(&focus.0))
        });
        let is_anew = manifest.epoch == 0 && start.guide.is_some();
        let connected = readers.iter().map(|reader| self.connect(plan, reader, is_anew, team.is_some()));
        let (connectors, ahead): (Vec<_>, Vec<_>) = connected.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        readers.iter().for_each(|reader| health.add_reader(&reader.name, &reader.position.offsets));
        if is_anew {
            readers.iter_mut().zip(&ahead).for_each(|(reader, ahead)| reader.forget_lost_topics(ahead));
        }
        let watches: Vec<_> = connectors.iter().map(|connector| connector.watch()).collect();
        let listings: Vec<_> = references.iter().map(|reference| reference.listing.clone()).collect();
        let has_repairs = (saves && !is_still) || (start.guide.is_some() && generation.folder.has_repairs()?);
        let repairs = has_repairs.then(|| {
            Repairs::new(plan, &generation.folder).until(self.focus.as_ref().map_or(plan.cut, |focus| focus.1.cut))
        });

        let mut setup = Setup {
            rate: self.rate,
            team: team.clone(),
            patience: patience.clone(),
            ..Setup::new(plan, self.means.workers, saves, budget.clone())
        };
        self.focus.iter().for_each(|(_, lens)| setup.lens = lens.clone());
        let writer = start
            .checkpoints
            .as_ref()
            .map(|own| (generation.name.clone(), own.manifest.writer, own.manifest.token.clone()));
        team.iter().try_for_each(|team| team.brief(plan, saves, self.rate, writer.clone()))?;

        // Parked events and rejects count themselves as they are restored.
        let Counts { deliveries, parked, rejected, .. } = manifest.counts;
        let is_projector = matches!(self.role, Role::Projector { .. });
        let mut committer = Committer {
            plan,
            health,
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
            tally: Tally::new(plan, Ages::new(plan, saves.then_some(&start.findings))),
            serving: (is_projector && start.checkpoints.is_some()).then_some(generation),
            checkpoints: start.checkpoints.take(),
            is_retired: false,
            ends_when_retired: self.generation.is_none() && self.follows,
            has_clock: self.follows,
            threads: self.means.workers,
            budget,
            unpublished: Vec::new(),
            restored: Vec::new(),
        };
        let is_exact = start.has_same_rules
            && !plan.references.iter().any(Reference::is_read_back)
            && manifest.read.references == digest(plan, &listings);
        let published = manifest.published.as_ref().filter(|published| is_exact && published.epoch == manifest.epoch);
        if saves {
            committer.take_over_sinks(published)?;
        }
        let is_unpublished = published.is_none() || committer.outlets.iter().any(|outlet| outlet.needs_whole);

        let (shared, wanted_from) = ((plan.clone(), self.health.clone(), self.tables.clone()), committer.wanted_from());
        let gatherer =
            move |worker, feed: &_| Gatherer::new(&shared.0, feed, worker, &shared.1, &wanted_from, &shared.2);
        engine::run(plan, setup, gatherer, |feed| {
            let ((epochs, sealed), (ending, ended), committer) = (mpsc::channel(), mpsc::channel(), &mut committer);
            std::thread::scope(|scope| {
                scope.spawn(move || self.means.watch(feed, &ended));
                scope.spawn(move || {
                    drop((committer.serve(&sealed, feed).map_err(|error| feed.close(Some(error))), ending))
                });
                if self.follows {
                    follow::watch_logs(scope, &watches, feed, health, is_projector);
                }
                let mut intake = Intake::new(plan, feed, health, saves, epochs);
                (intake.readers, intake.journal, intake.listings) =
                    (readers, std::mem::take(&mut start.journal), listings);
                (intake.repairs, intake.is_unpublished, intake.tables) =
                    (manifest.read.repairs, is_unpublished, self.tables.as_deref());
                let input = Input {
                    connectors,
                    ahead,
                    references,
                    repairs,
                    guide: start.guide.take(),
                    missing: HashSet::new(),
                };
                feed.close(self.read(generation, start, intake, input, report).err());
                if self.follows {
                    patience.wind_down();
                }
            });
            Ok(())
        })?;
        let summary =
            Summary::new(plan, [manifest.counts, committer.manifest.counts], &committer.tally, started.elapsed());
        self.capture.iter().for_each(|capture| capture.note_read(&committer.manifest.read));
        Ok((
            Summary {
                generation: saves.then(|| generation.name.clone()),
                has_caught_up: committer.manifest.published.is_some(),
                ..summary
            },
            committer.is_retired,
        ))
    }
}
