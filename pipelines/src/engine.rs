//! Runs a plan's dataflow on worker threads for as long as it is fed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldline_operators::counts::Counts;
use foldline_operators::{Tick, Update};
use foldline_plan::Plan;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::ProbeHandle;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Operator, Probe};

use crate::Error;
use crate::feed::Feed;
use crate::render::render;

/// Receives the changes that one worker computes.
pub trait Collector: Send + 'static {
    /// `output` is a position in the plan's outputs. One past the last stands for the differences
    /// that tolerances let through, and the next for entries of a checkpoint.
    fn collect(&mut self, output: usize, updates: &[Update]);

    /// All workers have collected all changes of earlier ticks. `None` is the end.
    fn reach(&mut self, _tick: Option<Tick>) {}
}

/// Runs `plan` on what `supply` pushes. Returns each worker's collector, and what became of the deliveries.
/// With `saves`, the workers can be asked for checkpoints.
pub fn run<C: Collector>(
    plan: &Arc<Plan>,
    workers: usize,
    saves: bool,
    new_collector: impl Fn(usize, &Arc<Feed>) -> C + Send + Sync + 'static,
    supply: impl FnOnce(&Feed) -> Result<(), Error>,
) -> Result<(Vec<C>, Counts), Error> {
    let feed = Arc::new(Feed::new(workers));
    let (shared_plan, shared_feed) = (plan.clone(), feed.clone());
    let threads = timely::execute(timely::Config::process(workers), move |worker| {
        let collector = Rc::new(RefCell::new(Some(new_collector(worker.index(), &shared_feed))));
        let probe = ProbeHandle::new();
        let counts = worker.dataflow(|scope| {
            let rendered = render(scope, &shared_plan, &shared_feed, saves);
            for (index, output) in rendered.outputs.into_iter().enumerate() {
                let collector = collector.clone();
                let collected =
                    output.inner.unary::<CapacityContainerBuilder<Vec<()>>, _, _, _>(Pipeline, "Collect", |_, _| {
                        move |input, _| {
                            input.for_each(|_, updates| {
                                collector
                                    .borrow_mut()
                                    .iter_mut()
                                    .for_each(|collector| collector.collect(index, updates));
                                *updates = Vec::new();
                            });
                        }
                    });
                collected.probe_with(&probe);
            }
            rendered.counts
        });
        let (mut reached, mut goes_on) = (Some(0), true);
        while goes_on {
            goes_on = worker.step_or_park(None);
            let frontier = probe.with_frontier(|frontier| frontier.first().copied()).filter(|_| goes_on);
            if std::mem::replace(&mut reached, frontier) != frontier {
                collector.borrow_mut().iter_mut().for_each(|collector| collector.reach(frontier));
            }
        }
        (collector.take(), counts.get())
    });
    let threads = threads.map_err(Error::Workers)?;
    feed.close(supply(&feed).err());

    let (mut collectors, mut total) = (Vec::new(), Counts::default());
    for outcome in threads.join() {
        let (collector, counts) = outcome.map_err(Error::Workers)?;
        collectors.extend(collector);
        total += counts;
    }
    feed.take_failure().map_or(Ok((collectors, total)), Err)
}

/// The names of the collections that a checkpoint must keep for the plan.
pub(crate) fn roots(plan: &Arc<Plan>) -> Vec<String> {
    let (plan, feed) = (plan.clone(), Arc::new(Feed::new(1)));
    feed.close(None);
    timely::execute_directly(move |worker| worker.dataflow(|scope| render(scope, &plan, &feed, true).roots))
}
