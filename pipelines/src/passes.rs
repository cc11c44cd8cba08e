//! The order in which sources are read.

use foldline_operators::decode::Pass;
use foldline_operators::parcel::Delivery;
use foldline_plan::Plan;

/// Gives each aggregate its sources in the order of its `from`. A source is read more than once
/// only if two aggregates disagree about that order.
pub fn passes(plan: &Plan) -> Vec<Pass> {
    let mut unread: Vec<&[usize]> = plan.aggregates.iter().map(|aggregate| &aggregate.sources[..]).collect();
    let mut passes: Vec<Pass> = Vec::new();
    loop {
        let mut next = unread.iter().filter_map(|sources| sources.first().copied());
        let suits_all =
            |source: &usize| unread.iter().all(|sources| !sources.iter().skip(1).any(|later| later == source));
        let Some(source) = next.clone().find(suits_all).or_else(|| next.next()) else { return passes };
        let aggregates: Vec<_> =
            (0..unread.len()).filter(|&aggregate| unread[aggregate].first() == Some(&source)).collect();
        aggregates.iter().for_each(|&aggregate| unread[aggregate] = &unread[aggregate][1..]);
        let delivery = if passes.iter().all(|pass| pass.source != source) { Delivery::First } else { Delivery::Later };
        passes.push(Pass { source, aggregates, delivery });
    }
}
