//! Counts the rows that each view and reconciliation keeps in its arrangements, which cannot spill.

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::logging::{DifferentialEvent, DifferentialEventBuilder};
use foldline_model::budget::{Budget, Holder};
use timely::worker::Worker;

/// About what a kept row takes.
const ROW_BYTES: isize = 160;

/// Each holder, with the id of its first operator.
#[derive(Clone, Default)]
pub(crate) struct Meter(Rc<RefCell<Vec<(usize, Holder)>>>);

impl Meter {
    /// Before any operator is built.
    pub fn install(worker: &Worker) -> Meter {
        let meter = Meter::default();
        let own = meter.clone();
        if let Some(mut register) = worker.log_register() {
            register.insert::<DifferentialEventBuilder, _>("differential/arrange", move |_, events| {
                events.iter().flatten().for_each(|(_, event)| own.note(event));
            });
        }
        meter
    }

    /// The operators that are built from now on are this one's.
    pub fn begin(&self, worker: &Worker, budget: &Budget, name: &str) -> Holder {
        self.0.borrow_mut().push_mut((worker.peek_identifier(), budget.holder(name))).1.clone()
    }

    fn note(&self, event: &DifferentialEvent) {
        let (operator, rows) = match event {
            DifferentialEvent::Batch(batch) => (batch.operator, batch.length as isize),
            DifferentialEvent::Batcher(batcher) => (batcher.operator, batcher.records_diff),
            DifferentialEvent::Merge(merge) if let Some(length) = merge.complete => {
                (merge.operator, length as isize - (merge.length1 + merge.length2) as isize)
            }
            _ => return,
        };
        self.0.borrow().iter().rfind(|own| own.0 <= operator).inspect(|own| own.1.add(rows * ROW_BYTES));
    }
}
