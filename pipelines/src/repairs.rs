//! Operators' decisions, as input: recorded beside the checkpoints, and applied at one point of source order.

use std::sync::{Arc, mpsc};

use foldline_operators::order::{Order, Reply, Task};
pub use foldline_operators::order::{Repair, Version};
use foldline_operators::parcel::Delivery;
use foldline_plan::Plan;
use foldline_plan::purpose::Cut;
use foldline_stores::block_on;
use foldline_stores::series::Series;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::checkpoint::Folder;
use crate::feed::Work;
use crate::intake::Intake;
use crate::journal::Step;
use crate::restore::deliver_again;

/// A stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub number: u64,
    pub(crate) token: String,
    /// In milliseconds since 1970.
    pub recorded_at: i64,
    pub reason: String,
    pub repair: Repair,
}

pub(crate) struct Repairs {
    plan: Arc<Plan>,
    series: Series,
    /// Those that were recorded after this time, in microseconds, do nothing.
    until: i64,
}

impl Repairs {
    pub fn new(plan: &Arc<Plan>, folder: &Folder) -> Repairs {
        Repairs { plan: plan.clone(), series: folder.repairs(), until: i64::MAX }
    }

    pub fn until(self, cut: Option<Cut>) -> Repairs {
        Repairs { until: if let Some(Cut::Recorded(time)) = cut { time } else { i64::MAX }, ..self }
    }

    pub fn get(&self, number: u64) -> Result<Option<Decision>, Error> {
        Ok(block_on(self.series.read(number))?)
    }

    pub fn expect(&self, number: u64) -> Result<Decision, Error> {
        Ok(self.get(number)?.ok_or_else(|| self.series.damaged(&self.series.path(number), "it is missing"))?)
    }

    /// Waits until the workers have come to it, since they hold the records that it may deliver again.
    pub fn apply(&self, Decision { number, reason, repair, recorded_at, .. }: Decision, intake: &mut Intake) {
        let ((reply, replies), is_new) = (mpsc::sync_channel(0), !intake.journal.is_retaking());
        // A rebuild by mended rules has no poison left to redrive.
        let lens = &intake.feed.setup.lens;
        let is_needed =
            (is_new || !matches!(repair, Repair::Redrive { .. })) && lens.only.is_none() && lens.cut.is_none();
        intake.note(Step::Repair(number));
        intake.repairs = number;
        if recorded_at * 1000 > self.until {
            return;
        }
        let _ = intake.add(Work::Order(Order { task: Task::Repair { number, repair, reason }, reply: Some(reply) }));
        let (mut subjects, mut records) = (0, Vec::new());
        for reply in replies {
            if let Reply::Repaired { found, again } = reply {
                subjects += found;
                records.extend(again);
            }
        }
        match subjects {
            0 if is_needed => tracing::warn!(number, "a repair changed nothing: what it names is not open"),
            _ if is_new && is_needed => tracing::info!(number, subjects, "applied a repair"),
            _ => {}
        }
        records.sort_by_key(|again| (again.aggregate, again.rank));
        let _ = deliver_again(&self.plan, records, Delivery::Again, intake.feed);
    }
}
