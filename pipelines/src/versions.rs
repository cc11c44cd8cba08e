//! Whether the sources hold every version of every aggregate, and each just once, whatever the rules make of them.

use foldline_model::render;
use foldline_model::row::Unpack;
use foldline_plan::Plan;
use foldline_plan::sink::Findings;
use foldline_stores::Patience;

use crate::outlets::Capture;
use crate::role::Role;
use crate::{Counts, Error, Means, Progress, Run};

/// A word and a sentence.
type Finding = (&'static str, String);

/// Gives what became of the deliveries, and a finding for each gap and each record that cannot take its version.
pub fn check(plan: &Plan, means: Means, report: &dyn Fn(Progress)) -> Result<(Counts, Vec<Finding>), Error> {
    let (run, capture) = (
        Run::new(plan.without_rules()?.into(), means, Role::Apart { is_guided: false }, Patience::default()),
        Capture::default(),
    );
    let summary = Run { capture: Some(capture.clone()), ..run }.execute(report)?;
    let (tables, mut findings) = (capture.take().0, Vec::new());
    for kind in [Findings::Gaps, Findings::Rejects] {
        let fields = kind.table().fields;
        for (row, _) in tables[kind as usize].whole()?.iter() {
            let texts: Vec<_> = Unpack::new(row)
                .zip(&fields)
                .map(|(value, field)| render::text(value, field.data_type()).unwrap_or_default())
                .collect();
            findings.push(match kind {
                Findings::Gaps => ("gap", format!("{} {} lacks version {}", texts[0], texts[1], texts[2])),
                _ => (
                    "reject",
                    format!("the record at {} of `{}` is rejected as {}: {}", texts[8], texts[7], texts[0], texts[1]),
                ),
            });
        }
    }
    Ok((summary.counts, findings))
}
