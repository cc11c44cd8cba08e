//! Checks a repair against the last commit, and records it.

use std::collections::HashMap;

use foldline_model::Datum;
use foldline_operators::decode::Decoder;
use foldline_operators::parcel::Delivery;
use foldline_stores::block_on;
use foldline_stores::series::token;

use crate::inspect::{Inspection, Reject};
use crate::repairs::{Decision, Repair, Repairs, Version};
use crate::{Error, health, restore};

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

    /// Decodes the record as a run would.
    fn check_correction(&self, reject: &Reject, record: &str) -> Result<(), String> {
        let evidence = reject.evidence.as_ref().ok_or("the reject has no record")?.corrected(record.as_bytes(), 0)?;
        let aggregate =
            self.plan.aggregates.iter().position(|aggregate| reject.aggregate.as_ref() == Some(&aggregate.name));
        let pass = restore::pass_for(&self.plan, aggregate, &evidence, Delivery::Again).ok_or("its source is gone")?;
        let records = restore::originals(&[&evidence])
            .and_then(|originals| foldline_sources::expand(&self.plan.sources[pass.source], originals));
        let records = records.map_err(|error| error.to_string())?;
        let id = Decoder::new(self.plan.clone(), pass, records.batch.schema_ref())
            .map_err(|problem| problem.message)?
            .preview(records)?;
        let is_numbered =
            |aggregate: usize| self.plan.aggregates[aggregate].by_arrival && reject.reason != "unreadable";
        match aggregate.is_some_and(is_numbered) && reject.aggregate_id != Some(id) {
            true => Err("it was numbered on arrival in its aggregate, so its aggregate_id cannot change".into()),
            false => Ok(()),
        }
    }

    /// Records a repair whose subject is open as of the last commit, and returns its number.
    pub fn record(&self, repair: Repair, reason: &str) -> Result<u64, Error> {
        let rejects: HashMap<_, _> = self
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
            Repair::Correct { reject, record } => self.check_correction(open(reject)?, record).map_err(|fault| {
                let hint = "start from what `foldline rejects CONFIG ID --raw` prints";
                Error::refused(format!("the corrected record cannot be delivered: {fault}"), hint)
            })?,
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
