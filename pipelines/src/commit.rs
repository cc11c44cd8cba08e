//! Commits each epoch, and then publishes it.
//!
//! A sink is given only what has been committed. The commit also holds the epoch's changes to the
//! tables, so a run that dies between the two steps leaves the next one what it needs to finish them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use foldline_model::budget::{Budget, Share};
use foldline_operators::Tick;
use foldline_operators::counts::Counts;
use foldline_operators::order::Reply;
use foldline_operators::pile::Pile;
use foldline_operators::saved::{self, Entry, KEY_GROUPS, Kind, Part};
use foldline_plan::Plan;
use foldline_sinks::{Changes, Delta, Spool};
use foldline_sources::Watch;
use foldline_stores::{block_on, give_way};

use crate::Error;
use crate::checkpoint::Checkpoints;
use crate::checkpoint::manifest::{Manifest, Published, SavedChanges, Shelf};
use crate::feed::Feed;
use crate::gather::keys;
use crate::generation::Generation;
use crate::health::{self, Health};
use crate::intake::{Purpose, Sealed};
use crate::outlets::{Outlet, Publication, VerifyOwner};
use crate::tally::Tally;

/// More changes than this are not kept in a checkpoint.
const SAVED_CHANGES_BYTES: usize = 64 << 20;
/// How often an idle run does its housekeeping, and finds out whether it has been fenced.
const IDLE: Duration = Duration::from_secs(1);

pub(crate) struct Committer<'a> {
    pub plan: &'a Plan,
    pub health: &'a Health,
    pub checkpoints: Option<Checkpoints>,
    /// The last commit. Until the first of a generation, what that will build on.
    pub manifest: Manifest,
    /// The counts that the workers do not have.
    pub earlier_counts: Counts,
    pub outlets: Vec<Outlet>,
    /// Each with the name of its reader.
    pub watches: Vec<(String, Arc<dyn Watch>)>,
    pub tally: Tally,
    /// The generation, if it commits the one that serves, and whether another has taken that place since.
    pub serving: Option<&'a Generation>,
    pub is_retired: bool,
    pub ends_when_retired: bool,
    pub has_clock: bool,
    pub budget: Arc<Budget>,
    pub threads: usize,
    /// For each output, its changes since the last publication.
    pub unpublished: Vec<Spool>,
    /// The tables as a checkpoint restored them, while a sink needs them whole.
    pub restored: Vec<Delta>,
}

impl Committer<'_> {
    /// Gives `work` the sinks and the means to check that the run may still write to them.
    fn with_outlets(
        &mut self,
        mut work: impl FnMut(&mut Outlet, Option<VerifyOwner>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let serving = self.serving;
        let verify = self.checkpoints.as_ref().map(|checkpoints| {
            move || checkpoints.verify_owner().and_then(|()| serving.map_or(Ok(()), Generation::verify_serving))
        });
        let outcome = self
            .outlets
            .iter_mut()
            .try_for_each(|outlet| work(outlet, verify.as_ref().map(|verify| verify as VerifyOwner)));
        self.unless_retired(outcome)
    }

    /// A generation that no longer serves leaves the sinks to the one that does.
    fn unless_retired(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        let Err(Error::Retired) = outcome else { return outcome };
        (self.is_retired, self.serving) = (true, None);
        self.outlets.clear();
        self.ends_when_retired.then(|| self.health.patience.wind_down());
        Ok(())
    }

    /// Takes over the sinks, and finds those that can go on from the checkpoint.
    /// That needs its last commit to be `published`, with the tables that a restore gives now.
    pub fn take_over_sinks(&mut self, published: Option<&Published>) -> Result<(), Error> {
        let (plan, manifest) = (self.plan, self.manifest.clone());
        self.with_outlets(|outlet, verify| {
            outlet.take_over(verify)?;
            let holds = |epoch| outlet.cursor == Some(manifest.cursor(epoch));
            let can_catch_up = |changes: &SavedChanges| {
                holds(changes.after)
                    && outlet.outputs.iter().all(|&output| changes.tables.contains(&plan.outputs[output].table.name))
            };
            outlet.needs_whole = !published.is_some_and(|published| {
                holds(published.epoch) || published.changes.as_ref().is_some_and(can_catch_up)
            });
            Ok(())
        })
    }

    /// For each output, the first tick whose rows the commits need. A checkpoint is restored in tick 0.
    pub fn wanted_from(&self) -> Vec<Tick> {
        let first = |output: usize| {
            let of_outlet = |outlet: &Outlet| {
                let own = outlet.outputs.iter().position(|own| *own == output)?;
                Some(Tick::from(self.manifest.epoch > 0 && !outlet.needs_whole && !outlet.connector.observes(own)))
            };
            let is_finding = output < foldline_plan::sink::Findings::ALL.len();
            if is_finding { 0 } else { self.outlets.iter().filter_map(of_outlet).min().unwrap_or(Tick::MAX) }
        };
        (0..self.plan.outputs.len()).map(first).collect()
    }

    /// Works until the last epoch has been published.
    pub fn serve(&mut self, epochs: &Receiver<Sealed>, feed: &Feed) -> Result<(), Error> {
        // A merge would delete files that are being restored.
        let (mut has_begun, mut looked) = (false, Instant::now());
        loop {
            match epochs.recv_timeout(IDLE) {
                Ok(sealed) => {
                    has_begun = true;
                    self.health.is_following().then(give_way);
                    // The reader waits for the receipt, and must find the failure by then.
                    self.take(&sealed, feed).unwrap_or_else(|error| feed.close(Some(error)));
                }
                Err(RecvTimeoutError::Timeout) => self.checkpoints.iter().try_for_each(Checkpoints::verify_owner)?,
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if feed.has_failed() {
                return Ok(());
            }
            if let Some(serving) = self.serving.filter(|_| looked.elapsed() >= IDLE / 2) {
                looked = Instant::now();
                self.unless_retired(serving.verify_serving())?;
            }
            if has_begun {
                self.maintain(false)?;
            }
        }
        if feed.has_failed() { Ok(()) } else { self.maintain(true) }
    }

    fn maintain(&mut self, is_last: bool) -> Result<(), Error> {
        // A run that has been told to stop does not wait for merges.
        self.checkpoints.iter_mut().try_for_each(|checkpoints| checkpoints.maintain(is_last && !self.has_clock))?;
        self.with_outlets(|outlet, verify| outlet.maintain(is_last, verify))?;
        if let Some(checkpoints) = self.checkpoints.take_if(|_| is_last) {
            for (name, watch) in self.watches.iter().filter(|_| self.serving.is_some()) {
                checkpoints.manifest.read.offsets.get(name).into_iter().for_each(|offsets| watch.acknowledge(offsets));
            }
            checkpoints.close();
        }
        Ok(())
    }

    fn add(&mut self, shelf: Shelf, entries: &[u8], mut pile: Pile) -> Result<(), Error> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(()) };
        pile.push(entries, &self.budget)?;
        pile.into_parts(false).try_for_each(|part| checkpoints.add(shelf, part?))
    }

    fn take(&mut self, sealed: &Sealed, feed: &Feed) -> Result<(), Error> {
        let (started, mut counts, mut answers, mut kept) = (Instant::now(), self.earlier_counts, 0, Pile::default());
        let shelf = |are_findings| if are_findings { Shelf::Findings } else { Shelf::State };
        for reply in &sealed.replies {
            match (reply, &mut self.checkpoints) {
                (Reply::Entries { are_findings, part }, Some(checkpoints)) => {
                    checkpoints.add(shelf(are_findings), part)?
                }
                (Reply::Stored { are_findings, file }, Some(checkpoints)) => checkpoints.adopt(
                    shelf(are_findings),
                    serde_json::from_str(&file).map_err(|error| Error::Workers(error.to_string()))?,
                ),
                (Reply::Sealed { counts: own, usage }, _) => {
                    counts += own;
                    answers += 1;
                    self.manifest.usage.add(usage);
                }
                _ => {}
            }
        }
        self.unpublished.extend(keys(self.plan).skip(self.unpublished.len()).map(Spool::new));
        for share in &sealed.shares {
            self.tally.rows.iter_mut().zip(share.growth).for_each(|(rows, growth)| *rows += growth);
            self.tally.changes.iter_mut().zip(share.changes).for_each(|(all, changes)| *all += changes);
            self.unpublished.iter_mut().zip(share.runs).for_each(|(spool, run)| spool.append(run));
            kept.absorb(share.kept, &self.budget)?;
        }
        // After a failure the workers hand over whatever they have.
        if feed.has_failed() || answers < feed.setup.peers() {
            return Err(Error::Workers("one has not answered".into()));
        }
        self.manifest.counts = counts;
        self.health.note_tables(self.tally.activity(self.plan));
        let changes = self.changes(sealed.purpose)?;
        if sealed.purpose == Purpose::Restored {
            return self.resume(changes, sealed);
        }
        let ages = self.tally.ages.take_unsaved();
        self.add(Shelf::State, &[], kept)?;
        self.add(Shelf::Findings, &ages, Pile::default())?;
        self.add(Shelf::Steps, &sealed.steps, Pile::default())?;
        self.checkpoints.iter_mut().for_each(Checkpoints::flush);
        self.manifest.epoch += 1;
        self.manifest.read = sealed.read.clone();
        match sealed.purpose {
            Purpose::Publish => self.publish(&changes, sealed)?,
            _ => self.commit()?,
        }
        self.health.note_commit(&self.manifest, Some(started.elapsed()));
        Ok(())
    }

    /// The changes to each output's table since the last publication, unless they are to wait for a later one.
    fn changes(&mut self, purpose: Purpose) -> Result<Vec<Delta>, Error> {
        if purpose == Purpose::Save {
            Spool::keep_within(&mut self.unpublished, self.budget.share(Share::Rows), &self.budget)?;
            return Ok(Vec::new());
        }
        let changes = self.unpublished.drain(..).map(Spool::finish).collect();
        let now = (self.has_clock && purpose == Purpose::Publish).then(|| health::now() * 1000);
        let changes = self.tally.update(self.plan, changes, now)?;
        self.outlets.iter_mut().try_for_each(|outlet| outlet.observe(&changes, &self.budget))?;
        self.health.note_findings(self.tally.findings(), self.tally.ages.next_change());
        Ok(changes)
    }

    fn commit(&mut self) -> Result<(), Error> {
        for (name, watch) in &self.watches {
            self.manifest.read.offsets.get(name).into_iter().try_for_each(|offsets| watch.verify(offsets))?;
        }
        self.manifest.committed_at = health::now();
        self.checkpoints.iter_mut().try_for_each(|checkpoints| checkpoints.commit(self.manifest.clone()))
    }

    fn publication<'a>(
        &self,
        changes: &'a [Delta],
        wholes: &'a [Delta],
        sealed: &'a Sealed,
        budget: &'a Arc<Budget>,
    ) -> Publication<'a> {
        Publication {
            cursor: self.checkpoints.as_ref().map(|_| self.manifest.cursor(self.manifest.epoch)),
            changes,
            wholes,
            is_last: sealed.is_last,
            sources: &sealed.sources,
            counts: serde_json::to_value(self.manifest.counts).unwrap_or_default(),
            threads: self.threads,
            budget,
        }
    }

    /// The changes that sinks are about to be given, as entries, with the names of their tables.
    fn to_save(&self, changes: &[Delta]) -> Option<(Vec<String>, Part)> {
        let is_given =
            |output: &usize| self.outlets.iter().any(|outlet| !outlet.needs_whole && outlet.outputs.contains(output));
        let (mut tables, mut bytes) = (Vec::new(), Vec::new());
        for output in (0..changes.len()).filter(is_given) {
            let root = saved::root(tables.push_mut(self.plan.outputs[output].table.name.clone()));
            for (row, copies) in changes[output].held()?.iter() {
                Entry { kind: Kind::Row, group: 0, root, key: row, value: &(copies as i32).to_le_bytes(), log: &[] }
                    .write(&mut bytes);
                if bytes.len() > SAVED_CHANGES_BYTES {
                    return None;
                }
            }
        }
        (!tables.is_empty()).then_some((tables, Part { groups: 0..KEY_GROUPS, bytes }))
    }

    fn publish(&mut self, changes: &[Delta], sealed: &Sealed) -> Result<(), Error> {
        let saving = self.checkpoints.as_ref().and_then(|checkpoints| {
            let (after, (tables, part)) = (self.manifest.published.as_ref()?.epoch, self.to_save(changes)?);
            Some((after, tables, checkpoints.upload(part)))
        });
        let wholes: Vec<_> = std::mem::take(&mut self.restored)
            .into_iter()
            .zip(changes)
            .map(|(restored, changes)| restored.and(changes))
            .collect();
        let budget = self.budget.clone();
        let publication = self.publication(changes, &wholes, sealed, &budget);
        self.with_outlets(|outlet, verify| outlet.stage(&publication, verify))?;
        let saved = saving
            .map(|(after, tables, upload)| upload.wait().map(|file| SavedChanges { after, tables, file }))
            .transpose()?;
        self.manifest.published =
            Some(Published { epoch: self.manifest.epoch, findings: self.tally.findings(), changes: saved });
        self.commit()?;
        self.with_outlets(|outlet, verify| outlet.switch(&publication, verify))
    }

    /// Gives the sinks that lack just the checkpoint's last changes those.
    fn resume(&mut self, restored: Vec<Delta>, sealed: &Sealed) -> Result<(), Error> {
        self.health.note_commit(&self.manifest, None);
        if self.outlets.iter().any(|outlet| outlet.needs_whole) {
            self.restored = restored;
        }
        let cursor = Some(self.manifest.cursor(self.manifest.epoch));
        let is_behind = |outlet: &Outlet| !outlet.needs_whole && outlet.cursor != cursor;
        let saved = self.manifest.published.as_ref().and_then(|published| published.changes.as_ref());
        let Some((checkpoints, saved)) =
            self.checkpoints.as_ref().zip(saved).filter(|_| self.outlets.iter().any(is_behind))
        else {
            return Ok(());
        };
        let entries = block_on(checkpoints.folder.read(&saved.file))?;
        let load = |output: &foldline_plan::sink::Output| {
            let root = saved::root(&output.table.name);
            let own = saved::entries(&entries).filter(|entry| entry.root == root);
            let rows = own.map(|entry| (entry.key, entry.value.try_into().map_or(0, i32::from_le_bytes) as isize));
            Delta::of(&output.table.key, Changes::of(&output.table.key, rows))
        };
        let changes: Vec<_> = self.plan.outputs.iter().map(load).collect();
        let budget = self.budget.clone();
        let publication = self.publication(&changes, &[], sealed, &budget);
        self.with_outlets(|outlet, verify| match is_behind(outlet) {
            true => outlet.stage(&publication, verify).and_then(|()| outlet.switch(&publication, verify)),
            false => Ok(()),
        })
    }
}
