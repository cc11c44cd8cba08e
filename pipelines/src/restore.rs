//! Puts a checkpoint back into the dataflow, and delivers again the records that it or a repair holds.

use std::ops::ControlFlow::{self, Continue};
use std::sync::Arc;

use foldline_model::evidence::{Evidence, Layout, Layouts};
use foldline_model::records::Records;
use foldline_operators::decode::Pass;
use foldline_operators::order::Again;
use foldline_operators::parcel::Delivery;
use foldline_operators::pile::Pile;
use foldline_operators::saved::{self, Kind};
use foldline_operators::saved_parked;
use foldline_plan::Plan;
use foldline_sources::{BATCH_ROWS, Chunk, SourceError};

use crate::Error;
use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Shelf};
use crate::feed::{Feed, Target, Work};

pub(crate) fn layouts(findings: &[u8]) -> Layouts {
    saved::entries(findings)
        .filter(|entry| entry.kind == Kind::Layout)
        .filter_map(|entry| Layout::load(entry.value))
        .collect()
}

/// `findings` is that shelf, merged, without the parked events.
pub(crate) fn restore(
    plan: &Arc<Plan>,
    folder: &Folder,
    manifest: &Manifest,
    findings: &[u8],
    feed: &Feed,
) -> Result<(), Error> {
    for part in folder.read_shelf(manifest, Shelf::State) {
        if feed.add(Work::Saved(part?)).is_break() {
            return Ok(());
        }
    }
    for kind in [Kind::Layout, Kind::Reject] {
        let _ = feed.add(Work::Saved(saved::select(findings, |own| own == kind).into()));
    }
    let (layouts, mut pile) = (layouts(findings), Pile::default());
    for file in (manifest.counts.parked > 0).then(|| folder.read_shelf(manifest, Shelf::Findings)).into_iter().flatten()
    {
        pile.push(&saved::select(&file?, |kind| kind == Kind::Parked), &feed.budget)?;
    }
    for part in pile.into_parts(true) {
        let mut parked = Vec::new();
        for entry in saved::entries(&part?.bytes) {
            let aggregate = plan.aggregates.iter().position(|aggregate| saved::root(&aggregate.name) == entry.root);
            let events = aggregate.and_then(|aggregate| saved_parked(entry, aggregate, &layouts));
            parked.extend(events.ok_or_else(|| folder.manifests.damaged("", "a parked event cannot be read"))?);
        }
        // Only the rivals for one version have an order among them.
        parked.sort_by_key(|again| (again.aggregate, again.rank, Arc::as_ptr(again.evidence.layout())));
        let _ = deliver_again(plan, parked, Delivery::Restored, feed);
    }
    Ok(())
}

/// A record without an `aggregate` of its own goes to all that read its source.
pub(crate) fn pass_for(plan: &Plan, aggregate: Option<usize>, evidence: &Evidence, delivery: Delivery) -> Option<Pass> {
    let source = plan.sources.iter().position(|source| source.name == evidence.source())?;
    let readers = (0..plan.aggregates.len()).filter(|&aggregate| plan.aggregates[aggregate].sources.contains(&source));
    Some(match aggregate {
        Some(aggregate) => Pass { source, aggregates: vec![aggregate], delivery },
        None => Pass { source, aggregates: readers.collect(), delivery: Delivery::First },
    })
}

pub(crate) fn originals(pieces: &[&Evidence]) -> Result<Records, SourceError> {
    Evidence::records(pieces)
        .map_err(|cause| SourceError::Unreadable { file: pieces[0].position(), cause: cause.to_string() })
}

/// In the order given.
pub(crate) fn deliver_again(plan: &Arc<Plan>, records: Vec<Again>, delivery: Delivery, feed: &Feed) -> ControlFlow<()> {
    let is_alike = |left: &Again, right: &Again| {
        (left.aggregate, left.version.is_some()) == (right.aggregate, right.version.is_some())
            && Arc::ptr_eq(left.evidence.layout(), right.evidence.layout())
    };
    for batch in records.chunk_by(is_alike).flat_map(|alike| alike.chunks(BATCH_ROWS)) {
        let Some(pass) = pass_for(plan, batch[0].aggregate, &batch[0].evidence, delivery) else { continue };
        let (source, versions) = (pass.source, batch.iter().filter_map(|again| again.version).collect());
        let originals = originals(&batch.iter().map(|again| &again.evidence).collect::<Vec<_>>());
        let plan = plan.clone();
        let expand = move || Ok(Records { versions, ..foldline_sources::expand(&plan.sources[source], originals?)? });
        feed.push(&Target::Events(pass), Chunk::new(std::iter::once_with(expand), 0))?;
    }
    Continue(())
}
