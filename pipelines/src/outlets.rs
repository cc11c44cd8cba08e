//! Brings each sink from the epoch that it holds to the one that has been committed, exactly once.

use std::sync::Arc;

use foldline_model::budget::Budget;
use foldline_plan::Plan;
use foldline_sinks::{Connector, Delta, Epoch, SinkError};
use foldline_stores::Patience;
use foldline_stores::manifest::{Cursor, SourcePosition};
use parking_lot::Mutex;

use crate::Error;
use crate::checkpoint::manifest::Reading;
use crate::health::Health;
use crate::journal::Step;

/// An epoch as all sinks share it. Its tables are by their positions in the plan's outputs.
pub(crate) struct Publication<'a> {
    pub cursor: Option<Cursor>,
    pub changes: &'a [Delta],
    /// For the sinks that need them. Empty if they are just the changes.
    pub wholes: &'a [Delta],
    pub is_last: bool,
    pub sources: &'a [SourcePosition],
    pub counts: serde_json::Value,
    pub threads: usize,
    pub budget: &'a Arc<Budget>,
}

/// Fails if this run has been fenced.
pub(crate) type VerifyOwner<'a> = &'a dyn Fn() -> Result<(), Error>;

pub(crate) struct Outlet {
    name: String,
    pub outputs: Vec<usize>,
    pub connector: Box<dyn Connector>,
    pub cursor: Option<Cursor>,
    /// Whether changes are of no use to it.
    pub needs_whole: bool,
    is_taken_over: bool,
    patience: Patience,
}

impl Outlet {
    fn new(name: &str, outputs: Vec<usize>, connector: Box<dyn Connector>, patience: &Patience) -> Outlet {
        Outlet {
            name: name.into(),
            outputs,
            connector,
            cursor: None,
            needs_whole: true,
            is_taken_over: false,
            patience: patience.clone(),
        }
    }

    pub fn open_all(plan: &Plan, Health { patience, board, .. }: &Health) -> Result<Vec<Outlet>, Error> {
        let open = |sink: &foldline_plan::sink::Sink| {
            Ok(Outlet::new(
                &sink.name,
                sink.outputs.clone(),
                foldline_sinks::connect(plan, sink, patience, board)?,
                patience,
            ))
        };
        plan.sinks.iter().map(open).collect()
    }

    /// Does `work` as the sink's only writer. After a failure it takes over again, which tells what came of the last attempt.
    fn persist(
        &mut self,
        verify: Option<VerifyOwner>,
        mut work: impl FnMut(&mut Outlet, bool) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (patience, subject) = (self.patience.clone(), format!("the sink `{}`", self.name));
        // A run that has been fenced can take the sink for a moment before it finds out.
        let may_pass = |error: &Error| match error {
            Error::Sink(error) => error.may_pass() || (verify.is_some() && matches!(error, SinkError::Superseded(_))),
            _ => false,
        };
        patience.retry(&subject, may_pass, || {
            let is_new = !self.is_taken_over;
            if is_new {
                verify.iter().try_for_each(|verify| verify())?;
                self.cursor = self.connector.take_over()?;
                verify.iter().try_for_each(|verify| verify())?;
            }
            let outcome = work(self, is_new);
            self.is_taken_over = outcome.is_ok();
            // Whatever fails under a later writer's hands is no damage.
            outcome.or_else(|error| verify.iter().try_for_each(|verify| verify()).and(Err(error)))
        })
    }

    pub fn take_over(&mut self, verify: Option<VerifyOwner>) -> Result<(), Error> {
        self.persist(verify, |_, _| Ok(()))
    }

    fn epoch<'a>(&self, publication: &Publication<'a>) -> Epoch<'a> {
        let Publication { changes, wholes, is_last, sources, threads, budget, .. } = *publication;
        let table = |&output: &usize| wholes.get(output).filter(|_| self.needs_whole).unwrap_or(&changes[output]);
        let (cursor, counts) = (publication.cursor.clone(), publication.counts.clone());
        Epoch {
            cursor,
            tables: self.outputs.iter().map(table).collect(),
            is_whole: self.needs_whole,
            is_last,
            sources,
            counts,
            threads,
            budget,
        }
    }

    pub fn observe(&mut self, changes: &[Delta], budget: &Budget) -> std::io::Result<()> {
        for (table, &output) in self.outputs.iter().enumerate() {
            for piece in self.connector.observes(table).then(|| changes[output].pieces(budget)).into_iter().flatten() {
                self.connector.observe(table, &*piece?);
            }
        }
        Ok(())
    }

    /// Fails unless the sink holds what `expected` says, or nothing of what it holds is needed.
    fn expect(&self, expected: &Option<Cursor>) -> Result<(), Error> {
        if self.needs_whole || self.cursor == *expected { Ok(()) } else { Err(Error::SinkMoved(self.name.clone())) }
    }

    pub fn stage(&mut self, publication: &Publication, verify: Option<VerifyOwner>) -> Result<(), Error> {
        let (epoch, before) = (self.epoch(publication), self.cursor.clone());
        self.persist(verify, |outlet, _| outlet.expect(&before).and_then(|()| Ok(outlet.connector.stage(&epoch)?)))
    }

    pub fn switch(&mut self, publication: &Publication, verify: Option<VerifyOwner>) -> Result<(), Error> {
        let (epoch, before) = (self.epoch(publication), self.cursor.clone());
        self.persist(verify, |outlet, is_new| {
            if is_new && epoch.cursor.is_some() && outlet.cursor == epoch.cursor {
                return Ok(());
            }
            if is_new {
                outlet.expect(&before)?;
                outlet.connector.stage(&epoch)?;
            }
            Ok(outlet.connector.switch(&epoch)?)
        })?;
        (self.cursor, self.needs_whole) = (epoch.cursor, false);
        Ok(())
    }

    pub fn maintain(&mut self, is_last: bool, verify: Option<VerifyOwner>) -> Result<(), Error> {
        while self.connector.asks_to_take_over(is_last)? {
            verify.iter().try_for_each(|verify| verify())?;
            self.connector.permit();
        }
        let before = self.cursor.clone();
        match self.needs_whole {
            true => Ok(()),
            false => self.persist(verify, |outlet, _| {
                outlet.expect(&before).and_then(|()| Ok(outlet.connector.maintain(is_last)?))
            }),
        }
    }
}

type Captured = (Vec<Delta>, Reading, Vec<Step>);

/// Keeps all of a run's tables for its caller, and how far the run has read.
#[derive(Clone, Default)]
pub(crate) struct Capture(Arc<Mutex<Captured>>);

impl Capture {
    pub fn outlet(&self, plan: &Plan) -> Outlet {
        Outlet::new("", (0..plan.outputs.len()).collect(), Box::new(self.clone()), &Patience::default())
    }

    pub fn note_read(&self, read: &Reading) {
        self.0.lock().1 = read.clone();
    }

    pub fn note_steps(&self, steps: &[Step]) {
        self.0.lock().2 = steps.into();
    }

    pub fn take(&self) -> Captured {
        std::mem::take(&mut self.0.lock())
    }
}

impl Connector for Capture {
    fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        Ok(None)
    }

    fn take_over(&mut self) -> Result<Option<Cursor>, SinkError> {
        Ok(None)
    }

    fn switch(&mut self, epoch: &Epoch) -> Result<(), SinkError> {
        self.0.lock().0 = epoch.tables.iter().copied().cloned().collect();
        Ok(())
    }
}
