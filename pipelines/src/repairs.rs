//! Operators' decisions, as input: recorded beside the checkpoints, and applied at one point of source order.

use std::sync::{Arc, mpsc};

use foldline_model::Datum;
use foldline_operators::order::{Order, Reply, Task};
pub use foldline_operators::order::{Repair, Version};
use foldline_operators::parcel::Delivery;
use foldline_plan::Plan;
use foldline_stores::block_on;
use foldline_stores::series::{Series, token};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Folder;
use crate::feed::Work;
use crate::inspect::Inspection;
use crate::intake::Intake;
use crate::journal::Step;
use crate::restore::deliver_again;
use crate::{Error, health};

/// A stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub number: u64,
    token: String,
    /// In milliseconds since 1970.
    pub recorded_at: i64,
    pub reason: String,
    pub repair: Repair,
}

pub(crate) struct Repairs {
    plan: Arc<Plan>,
    series: Series,
}

impl Repairs {
    pub fn new(plan: &Arc<Plan>, folder: &Folder) -> Repairs {
        Repairs { plan: plan.clone(), series: folder.repairs() }
    }

    pub fn get(&self, number: u64) -> Result<Option<Decision>, Error> {
        Ok(block_on(self.series.read(number))?)
    }

    pub fn expect(&self, number: u64) -> Result<Decision, Error> {
        Ok(self.get(number)?.ok_or_else(|| self.series.damaged(&self.series.path(number), "it is missing"))?)
    }

    /// Waits until the workers have come to it, since they hold the records that it may deliver again.
    pub fn apply(&self, Decision { number, reason, repair, .. }: Decision, intake: &mut Intake) {
        let ((reply, replies), is_new) = (mpsc::sync_channel(0), !intake.journal.is_retaking());
        intake.note(Step::Repair(number));
        intake.repairs = number;
        let _ = intake.add(Work::Order(Order { task: Task::Repair { number, repair, reason }, reply: Some(reply) }));
        let (mut subjects, mut records) = (0, Vec::new());
        for reply in replies {
            if let Reply::Repaired { found, again } = reply {
                subjects += found;
                records.extend(again);
            }
        }
        match subjects {
            0 if is_new => tracing::warn!(number, "a repair changed nothing: what it names is no longer open"),
            _ if is_new => tracing::info!(number, subjects, "applied a repair"),
            _ => {}
        }
        records.sort_by_key(|again| (again.aggregate, again.rank));
        let _ = deliver_again(&self.plan, records, Delivery::Again, intake.feed);
    }
}

impl Inspection {
    /// The repairs that no commit holds yet.
    pub fn pending_repairs(&self) -> Result<Vec<Decision>, Error> {
        let repairs = Repairs::new(&self.plan, &self.folder);
        (self.manifest.read.repairs + 1..).map_while(|number| repairs.get(number).transpose()).collect()
    }

    fn check_version(&self, subject: &Version, is_skip: bool) -> Result<(), Error> {
        let Version { aggregate, aggregate_id, version } = subject;
        if self.plan.aggregates.iter().all(|known| known.name != *aggregate) {
            let names: Vec<_> = self.plan.aggregates.iter().map(|known| known.name.as_str()).collect();
            return Err(Error::refused(
                format!("there is no aggregate `{aggregate}`"),
                format!("choose from: {}", names.join(", ")),
            ));
        }
        let hint = "foldline_gaps lists the aggregates that wait, as of the last commit";
        if !is_skip {
            let is_parked = self.is_parked(aggregate, &[Datum::text(aggregate_id), Datum::Int(*version)]);
            return if is_parked {
                Ok(())
            } else {
                Err(Error::refused(
                    format!("{aggregate} {aggregate_id:?} has nothing parked at version {version}"),
                    hint,
                ))
            };
        }
        let gap = self.gaps().into_iter().find(|gap| (&gap.aggregate, &gap.aggregate_id) == (aggregate, aggregate_id));
        let mut missing = gap
            .ok_or_else(|| Error::refused(format!("{aggregate} {aggregate_id:?} has no gap"), hint))?
            .missing_version;
        for decision in self.pending_repairs()? {
            missing += i64::from(
                matches!(decision.repair, Repair::Skip(skipped) if skipped == Version { version: missing, ..subject.clone() }),
            );
        }
        match missing == *version {
            true => Ok(()),
            false => Err(Error::refused(
                format!("{aggregate} {aggregate_id:?} waits for version {missing}, not {version}"),
                "versions are skipped one at a time, in their order",
            )),
        }
    }

    /// Records a repair whose subject is open as of the last commit, and returns its number.
    pub fn record(&self, repair: Repair, reason: &str) -> Result<u64, Error> {
        let rejects: std::collections::HashMap<_, _> = self
            .rejects()
            .into_iter()
            .filter(|reject| !reject.resolved)
            .map(|reject| (reject.id.clone(), reject))
            .collect();
        let open = |id: &String| {
            rejects.get(id).ok_or_else(|| {
                Error::refused(
                    format!("there is no unresolved reject {id:?}"),
                    "`foldline rejects` lists them, with their ids",
                )
            })
        };
        match &repair {
            Repair::Redrive { rejects } => {
                for reject in rejects.iter().map(open) {
                    let reject = reject?;
                    if reject.reason != "poison" {
                        let message = format!(
                            "{} is rejected as {}, which no change of rules can mend",
                            reject.id, reject.reason
                        );
                        return Err(Error::refused(message, "deliver a corrected record with --record, or dismiss it"));
                    }
                }
            }
            Repair::Correct { reject, record } => {
                let fault =
                    open(reject)?.evidence.as_ref().and_then(|evidence| evidence.corrected(record.as_bytes(), 0).err());
                let hint = "start from what `foldline rejects CONFIG ID --raw` prints";
                fault.map_or(Ok(()), |fault| {
                    Err(Error::refused(format!("the corrected record cannot be read: {fault}"), hint))
                })?;
            }
            Repair::Dismiss { rejects } => rejects.iter().try_for_each(|id| open(id).map(drop))?,
            Repair::Skip(subject) => self.check_version(subject, true)?,
            Repair::DismissParked(subject) => self.check_version(subject, false)?,
        }
        let series = self.folder.repairs();
        let mut decision =
            Decision { number: 0, token: token(), recorded_at: health::now(), reason: reason.into(), repair };
        loop {
            decision.number = block_on(series.numbers(0))?.pop().unwrap_or(0) + 1;
            if block_on(series.create(decision.number, &decision))? {
                return Ok(decision.number);
            }
        }
    }
}
