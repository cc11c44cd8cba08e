//! Brings a read store to the last epoch, through its failures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldline_model::budget::Budget;
use foldline_stores::series::token;

use super::backlog::Backlog;
use super::control::Space;
use super::detached::{Batch, Permit, Shared};
use super::{Control, Driver, Fault, Pace, Place};

/// How often it looks whether the store still has its tables.
const CHECK: Duration = Duration::from_secs(2);
const AFTER_REFUSAL: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;
const BEAT: Duration = Duration::from_millis(50);

pub(super) struct Writer {
    shared: Arc<Shared>,
    budget: Arc<Budget>,
    generation: String,
    space: String,
    /// Starts the token of each of its attempts.
    identity: String,
    /// The epoch that the store was last seen to hold, and then the number of rows in each table.
    held: Option<(u64, Vec<i64>)>,
    /// The store may have a part of it, so it is repeated as it is. Added to later ones, some changes would cancel.
    doubtful: Option<Batch>,
    /// The control record of its last cut-over, which tells what is its own if the store loses that.
    served: Option<Control>,
    /// How often the doubtful batch has been sent.
    attempts: u32,
    /// In a row, of any kind.
    failures: u32,
}

/// The store, while this is its writer.
struct Tenure {
    driver: Box<dyn Driver>,
    control: Control,
}

impl Tenure {
    fn swap(&mut self, change: impl FnOnce(&mut Control)) -> Result<(), Fault> {
        let next = self.control.next(change);
        self.driver.swap(Some(&self.control), &next).map(|()| self.control = next)
    }
}

impl Writer {
    pub fn new(shared: Arc<Shared>, generation: String, budget: Arc<Budget>) -> Writer {
        let space = Space::name(&generation, &shared.tables);
        Writer {
            shared,
            budget,
            generation,
            space,
            identity: token(),
            held: None,
            doubtful: None,
            served: None,
            attempts: 0,
            failures: 0,
        }
    }

    fn ensure_open(&self) -> Result<(), Fault> {
        if self.shared.signals.lock().is_closed { Err(Fault::Fenced) } else { Ok(()) }
    }

    fn note(&self, change: impl FnOnce(&mut Pace)) {
        if self.ensure_open().is_ok() {
            self.shared.board.note(&self.shared.store.sink, change);
        }
    }

    pub fn run(mut self) {
        loop {
            let Err(fault) = self.work();
            if self.ensure_open().is_err() {
                return;
            }
            self.failures += 1;
            self.note(|pace| pace.is_failing = true);
            let patience = &self.shared.board.patience;
            let Some(mut pause) = patience.pause(&self.shared.subject(), self.failures, &fault) else {
                return self.shared.signals.lock().failure = Some(fault);
            };
            if matches!(fault, Fault::Refused(_)) && patience.is_endless() {
                (self.held, pause) = (None, AFTER_REFUSAL);
            }
            std::thread::sleep(pause);
        }
    }

    fn in_space(&self, epoch: Option<u64>) -> impl FnOnce(&mut Control) + use<> {
        let tables = self.shared.tables.iter().map(|table| table.name.clone()).collect();
        let (name, space) = (self.space.clone(), Space { generation: self.generation.clone(), epoch, tables });
        move |control| drop(control.spaces.insert(name, space))
    }

    /// A run that has lost the pipeline gets no permit. One that loses it later finds the record changed, or has it
    /// changed by its successor.
    fn take_over(&mut self) -> Result<Tenure, Fault> {
        let Shared { pipeline, store, signals, .. } = &*self.shared;
        let mut driver = super::connect(store)?;
        let found = Control::own(driver.control()?, pipeline, &store.sink)?;
        if !found.as_ref().is_some_and(|found| found.writer.starts_with(&self.identity)) {
            (self.held, signals.lock().permit) = (None, Permit::Asked);
            while signals.lock().permit != Permit::Given {
                self.ensure_open()?;
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        let (writer, new) = (format!("{}{}", self.identity, token()), Control::new(pipeline, &store.sink));
        let control = found
            .clone()
            .unwrap_or_else(|| self.served.clone().map_or(new.clone(), |old| Control { turn: new.turn, ..old }))
            .next(|own| own.writer = writer);
        driver.swap(found.as_ref(), &control)?;
        Ok(Tenure { driver, control })
    }

    /// With `counts`, the tables must have the rows that were written.
    fn is_intact(&self, Tenure { driver, control }: &mut Tenure, counts: bool) -> Result<bool, Fault> {
        let Some((_, rows)) = &self.held else { return Ok(false) };
        for (table, rows) in self.shared.tables.iter().zip(rows) {
            if !driver.is_intact(Place { control, space: &self.space, table }, counts.then_some(*rows))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Says by how many rows each table has grown.
    fn send(&self, Tenure { driver, control }: &mut Tenure, batch: &Batch, is_whole: bool) -> Result<Vec<i64>, Fault> {
        let mut growths = vec![0; batch.tables.len()];
        for ((table, delta), growth) in self.shared.tables.iter().zip(&batch.tables).zip(&mut growths) {
            let mut pieces = delta.pieces(&self.budget).map(|piece| {
                let piece = self.ensure_open().and(Ok(piece?))?;
                *growth += piece.iter().map(|change| change.1 as i64).sum::<i64>();
                Ok(piece)
            });
            let at = Place { control, space: &self.space, table };
            if is_whole { driver.replace(at, &mut pieces) } else { driver.write(at, &mut pieces) }?;
        }
        Ok(growths)
    }

    /// Makes the generation's tables what they should be, whatever they hold, and has them served.
    fn align(&mut self, tenure: &mut Tenure) -> Result<(), Fault> {
        let batch = {
            let state = &mut *self.shared.state.lock();
            state.unwritten.iter_mut().for_each(|backlog| drop(backlog.take()));
            state.since = None;
            Batch { epoch: state.epoch.unwrap_or(0), tables: state.wholes.iter().map(Backlog::sum).collect() }
        };
        let rows = self.send(tenure, &batch, true)?;
        let next = tenure.control.next(|control| {
            self.in_space(Some(batch.epoch))(control);
            let before = control.serving.replace(self.space.clone());
            control.previous = before.filter(|before| *before != self.space).or(control.previous.take());
        });
        tenure.driver.cut_over(&tenure.control, &next)?;
        tenure.control = self.served.insert(next).clone();
        self.held = Some((batch.epoch, rows));
        // After a failure it goes on without this, until the next start.
        self.tidy(tenure)
    }

    fn tidy(&self, tenure: &mut Tenure) -> Result<(), Fault> {
        let Control { serving, previous, spaces, .. } = tenure.control.clone();
        for (name, space) in
            spaces.iter().filter(|(name, _)| ![serving.as_ref(), previous.as_ref()].contains(&Some(name)))
        {
            space.tables.iter().try_for_each(|table| tenure.driver.remove(&tenure.control, name, table))?;
            tenure.swap(|control| drop(control.spaces.remove(name)))?;
        }
        Ok(())
    }

    /// Waits a moment for changes.
    fn next_batch(&self) -> Option<Batch> {
        let Shared { state, news, board, store, signals, .. } = &*self.shared;
        let (is_last, mut state) = ({ signals.lock().is_last }, state.lock());
        if state.since.is_none_or(|since| !is_last && board.sheds(&store.sink, since)) {
            news.wait_for(&mut state, BEAT);
            return None;
        }
        state.since = None;
        Some(Batch { epoch: state.epoch?, tables: state.unwritten.iter_mut().map(Backlog::take).collect() })
    }

    fn note_written(&mut self) {
        let mut state = self.shared.state.lock();
        state.written = self.held.as_ref().map(|held| held.0);
        self.note(|pace| {
            (pace.since, pace.is_failing, pace.is_shed) = (state.since, false, pace.is_shed && state.since.is_some())
        });
        if std::mem::take(&mut self.failures) > 0 {
            self.shared.board.patience.note_recovery(&self.shared.subject());
        }
    }

    fn work(&mut self) -> Result<std::convert::Infallible, Fault> {
        while self.shared.state.lock().epoch.is_none() {
            self.ensure_open()?;
            std::thread::sleep(Duration::from_millis(2));
        }
        let mut tenure = self.take_over()?;
        let stored = tenure.control.spaces.get(&self.space).and_then(|space| space.epoch);
        let known = [self.held.as_ref().map(|held| held.0), self.doubtful.as_ref().map(|batch| batch.epoch)];
        // The store answers, and yet does not take these changes. Later ones may have mended that.
        let is_stuck = self.doubtful.is_some() && self.attempts >= ATTEMPTS;
        if is_stuck
            || stored.is_none()
            || !known.contains(&stored)
            || !self.is_intact(&mut tenure, self.doubtful.is_none())?
        {
            (self.held, self.doubtful) = (None, None);
            tenure.swap(self.in_space(None))?;
        }
        for table in &self.shared.tables {
            tenure.driver.open(Place { control: &tenure.control, space: &self.space, table })?;
        }
        // Opening may have shut out a later writer, who must find this one gone when it opens them again.
        tenure.swap(|_| {})?;
        if self.held.is_none() {
            self.align(&mut tenure)?;
        }
        let mut checked = Instant::now();
        loop {
            self.ensure_open()?;
            if let Some(batch) = &self.doubtful {
                self.attempts += 1;
                let (growths, epoch) = (self.send(&mut tenure, batch, false)?, batch.epoch);
                tenure.swap(self.in_space(Some(epoch)))?;
                let rows = self.held.iter().flat_map(|held| &held.1).zip(growths).map(|(rows, growth)| rows + growth);
                (self.held, self.doubtful) = (Some((epoch, rows.collect())), None);
            }
            if checked.elapsed() >= CHECK {
                checked = Instant::now();
                if tenure.driver.control()?.as_ref() != Some(&tenure.control.text)
                    || !self.is_intact(&mut tenure, true)?
                {
                    return Err(Fault::Fenced);
                }
            }
            self.note_written();
            (self.doubtful, self.attempts) = (self.next_batch(), 0);
        }
    }
}
