//! Runs a plan's dataflow on worker threads for as long as it is fed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldline_operators::Update;
use foldline_operators::counts::Counts;
use foldline_plan::Plan;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use crate::Error;
use crate::feed::Feed;
use crate::render::render;

/// Receives the changes that one worker computes.
pub trait Collector: Send + 'static {
    /// `output` is a position in the plan's outputs. One past the last stands for the differences
    /// that tolerances let through.
    fn collect(&mut self, output: usize, updates: &[Update]);

    /// Called on the worker's thread after its last change.
    fn finish(&mut self) {}
}

/// Runs `plan` on what `supply` pushes. Returns each worker's collector, and what became of the deliveries.
pub fn run<C: Collector>(
    plan: &Arc<Plan>,
    workers: usize,
    new_collector: impl Fn(&Plan) -> C + Send + Sync + 'static,
    supply: impl FnOnce(&Feed) -> Result<(), Error>,
) -> Result<(Vec<C>, Counts), Error> {
    let feed = Arc::new(Feed::new(workers));
    let (shared_plan, shared_feed) = (plan.clone(), feed.clone());
    let threads = timely::execute(timely::Config::process(workers), move |worker| {
        let collector = Rc::new(RefCell::new(Some(new_collector(&shared_plan))));
        let counts = worker.dataflow(|scope| {
            let (outputs, counts) = render(scope, &shared_plan, &shared_feed);
            for (index, output) in outputs.into_iter().enumerate() {
                let collector = collector.clone();
                output.inner.sink(Pipeline, "Collect", move |(input, _)| {
                    input.for_each(|_, updates| {
                        collector.borrow_mut().iter_mut().for_each(|collector| collector.collect(index, updates));
                        *updates = Vec::new();
                    });
                });
            }
            counts
        });
        while worker.step_or_park(None) {}
        let mut collector = collector.take();
        collector.iter_mut().for_each(Collector::finish);
        (collector, counts.get())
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
