//! Takes each epoch without waiting for the store, and keeps it until the writer has come that far.
//!
//! It also keeps the whole tables, so that a store which has lost its rows gets them again without a restart.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use foldline_model::budget::Budget;
use foldline_plan::read_store::ReadStore;
use foldline_plan::table::Table;
use foldline_stores::in_background;
use foldline_stores::manifest::Cursor;
use parking_lot::{Condvar, Mutex};

use super::backlog::Backlog;
use super::writer::Writer;
use super::{Board, Control, Fault};
use crate::{Connector, Delta, Epoch, SinkError};

/// How long a run that has been told to stop waits for the store.
const FAREWELL: Duration = Duration::from_secs(5);

/// The changes of one or more epochs, or the whole tables.
pub(super) struct Batch {
    pub epoch: u64,
    pub tables: Vec<Delta>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Permit {
    #[default]
    Unasked,
    Asked,
    Given,
}

#[derive(Default)]
pub(super) struct State {
    /// The last epoch in the backlogs, and the last that the store is known to hold.
    pub epoch: Option<u64>,
    pub written: Option<u64>,
    pub wholes: Vec<Backlog>,
    pub unwritten: Vec<Backlog>,
    /// When the first epoch was committed that the writer has not taken.
    pub since: Option<SystemTime>,
}

/// Apart from the backlogs, whose lock may be held for long.
#[derive(Default)]
pub(super) struct Signals {
    pub permit: Permit,
    pub is_last: bool,
    pub is_closed: bool,
    pub failure: Option<Fault>,
}

pub(super) struct Shared {
    pub pipeline: String,
    pub store: ReadStore,
    pub tables: Vec<Table>,
    pub board: Arc<Board>,
    pub state: Mutex<State>,
    pub news: Condvar,
    pub signals: Mutex<Signals>,
}

impl Shared {
    pub fn subject(&self) -> String {
        format!("the sink `{}`", self.store.sink)
    }

    fn keep(&self, batch: &Batch, time: SystemTime, budget: &Budget) -> std::io::Result<()> {
        let state = &mut *self.state.lock();
        for (index, delta) in batch.tables.iter().enumerate() {
            state.wholes[index].add(delta, budget)?;
            // The writer starts with the whole tables.
            state.epoch.iter().try_for_each(|_| state.unwritten[index].add(delta, budget))?;
        }
        (state.epoch, state.since) = (Some(batch.epoch), state.since.or(Some(time)));
        self.board.note(&self.store.sink, |pace| pace.since = pace.since.or(Some(time)));
        self.news.notify_all();
        Ok(())
    }
}

pub(crate) struct Detached {
    shared: Arc<Shared>,
    epochs: Option<mpsc::Sender<(Batch, SystemTime)>>,
    last: Option<u64>,
    stopping_since: Option<Instant>,
}

impl Detached {
    pub fn open(pipeline: &str, store: &ReadStore, tables: Vec<Table>, board: &Arc<Board>) -> Result<Self, SinkError> {
        let backlogs = || tables.iter().map(|table| Backlog::new(&table.key)).collect();
        let shared = Shared {
            pipeline: pipeline.into(),
            store: store.clone(),
            board: board.clone(),
            state: Mutex::new(State { wholes: backlogs(), unwritten: backlogs(), ..State::default() }),
            news: Condvar::new(),
            signals: Mutex::default(),
            tables,
        };
        let mut sink = Detached { shared: shared.into(), epochs: None, last: None, stopping_since: None };
        // A run that follows must start without its stores.
        if !board.patience.is_endless() {
            sink.cursor()?;
        }
        board.note(&store.sink, |pace| pace.is_low_priority = store.is_low_priority);
        Ok(sink)
    }

    fn start(shared: &Arc<Shared>, epoch: &Epoch) -> mpsc::Sender<(Batch, SystemTime)> {
        let generation = epoch.cursor.as_ref().map(|cursor| cursor.generation.clone()).unwrap_or_default();
        let writer = Writer::new(shared.clone(), generation, epoch.budget.clone());
        let ((epochs, given), shared, budget) = (mpsc::channel(), shared.clone(), epoch.budget.clone());
        in_background("store", move || writer.run());
        in_background("backlog", move || {
            if let Err(error) = given.iter().try_for_each(|(batch, time)| shared.keep(&batch, time, &budget)) {
                shared.signals.lock().failure = Some(error.into());
            }
        });
        epochs
    }
}

impl Connector for Detached {
    fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        let Shared { pipeline, store, .. } = &*self.shared;
        let control =
            super::connect(store).and_then(|mut driver| Control::own(driver.control()?, pipeline, &store.sink));
        Ok(control.map_err(|fault| fault.at(store))?.and_then(|control| control.cursor()))
    }

    /// It starts with nothing, and so is first given the whole tables.
    fn take_over(&mut self) -> Result<Option<Cursor>, SinkError> {
        Ok(None)
    }

    fn switch(&mut self, epoch: &Epoch) -> Result<(), SinkError> {
        let number = epoch.cursor.as_ref().map_or(0, |cursor| cursor.epoch);
        let batch = Batch { epoch: number, tables: epoch.tables.iter().copied().cloned().collect() };
        // A keeper that has gone has left its failure.
        let _ =
            self.epochs.get_or_insert_with(|| Detached::start(&self.shared, epoch)).send((batch, SystemTime::now()));
        self.last = Some(number);
        Ok(())
    }

    fn asks_to_take_over(&mut self, is_last: bool) -> Result<bool, SinkError> {
        loop {
            let mut signals = self.shared.signals.lock();
            signals.is_last = is_last;
            if let Some(fault) = signals.failure.take() {
                return Err(fault.at(&self.shared.store));
            }
            if signals.permit == Permit::Asked || !is_last {
                return Ok(signals.permit == Permit::Asked);
            }
            drop(signals);
            if self.shared.state.lock().written == self.last {
                return Ok(false);
            }
            let waited = self.stopping_since.get_or_insert_with(Instant::now).elapsed();
            if self.shared.board.patience.is_endless() && waited >= FAREWELL {
                tracing::warn!(sink = self.shared.store.sink, "it is behind, and catches up in the next run");
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn permit(&mut self) {
        self.shared.signals.lock().permit = Permit::Given;
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        self.shared.signals.lock().is_closed = true;
        self.shared.board.forget(&self.shared.store.sink);
        self.shared.board.patience.note_recovery(&self.shared.subject());
    }
}
