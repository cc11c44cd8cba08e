//! Runs a plan's dataflow on worker threads for as long as it is fed.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldline_model::budget::Budget;
use foldline_operators::counts::Counts;
use foldline_operators::decode::Lens;
use foldline_operators::{Tick, Update};
use foldline_plan::Plan;
use foldline_stores::Patience;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::ProbeHandle;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Exchange, Operator, Probe};

use crate::Error;
use crate::checkpoint::Folder;
use crate::cluster::Team;
use crate::feed::Feed;
use crate::meter::Meter;
use crate::render::render;

/// Receives the changes that one worker computes. In a cluster, those of the first process receive all.
pub trait Collector: Send + 'static {
    /// `output` is a position in the plan's outputs. One past the last stands for the differences
    /// that tolerances let through, and the next for entries of a checkpoint.
    fn collect(&mut self, output: usize, updates: &[Update]);

    /// All workers have collected all changes of earlier ticks. `None` is the end.
    fn reach(&mut self, _tick: Option<Tick>) {}
}

pub struct Setup {
    /// In this process.
    pub(crate) workers: usize,
    /// Whether the workers can be asked for checkpoints.
    pub(crate) saves: bool,
    pub(crate) budget: Arc<Budget>,
    pub(crate) lens: Lens,
    /// The most records that all processes together decode in a second.
    pub(crate) rate: Option<u64>,
    pub(crate) patience: Patience,
    pub(crate) team: Option<Arc<Team>>,
    /// Where a process other than the first stores its parts of a checkpoint.
    pub(crate) parts: Option<Folder>,
}

impl Setup {
    pub fn new(plan: &Plan, workers: usize, saves: bool, budget: Arc<Budget>) -> Setup {
        let lens = Lens { only: None, cut: plan.cut };
        Setup { workers, saves, budget, lens, rate: None, patience: Patience::default(), team: None, parts: None }
    }

    /// The workers of all processes.
    pub(crate) fn peers(&self) -> usize {
        self.workers * self.team.as_ref().map_or(1, |team| team.cluster.hosts.len())
    }

    /// Those of this one.
    pub(crate) fn local(&self) -> Range<usize> {
        let first = self.workers * self.team.as_ref().map_or(0, |team| team.cluster.process);
        first..first + self.workers
    }
}

/// Runs `plan` on what `supply` pushes. Returns each worker's collector, and what became of its deliveries.
pub fn run<C: Collector>(
    plan: &Arc<Plan>,
    setup: Setup,
    new_collector: impl Fn(usize, &Arc<Feed>) -> C + Send + Sync + 'static,
    supply: impl FnOnce(&Feed) -> Result<(), Error>,
) -> Result<(Vec<C>, Counts), Error> {
    let (workers, feed) = (setup.workers, Arc::new(Feed::new(setup)));
    let allocators = feed
        .setup
        .team
        .as_ref()
        .map_or_else(|| timely::CommunicationConfig::Process(workers).try_build(), Team::allocators);
    let (allocators, guard) = allocators.map_err(Error::Workers)?;
    let (plan, shared, running) = (plan.clone(), feed.clone(), AtomicUsize::new(workers));
    let threads = timely::execute::execute_from(allocators, guard, timely::WorkerConfig::default(), move |worker| {
        let (feed, index, meter) = (&shared, worker.index(), Meter::install(worker));
        let collector = Rc::new(RefCell::new(Some(new_collector(index, feed))));
        let probe = ProbeHandle::new();
        let counts = worker.dataflow(|scope| {
            let rendered = render(scope, &plan, feed, &meter);
            for (output, rows) in rendered.outputs.into_iter().enumerate() {
                let rows = if feed.setup.team.is_some() {
                    rows.inner.exchange(move |_| (index % workers) as u64)
                } else {
                    rows.inner
                };
                let collector = collector.clone();
                let collected =
                    rows.unary::<CapacityContainerBuilder<Vec<()>>, _, _, _>(Pipeline, "Collect", |_, _| {
                        move |input, _| {
                            input.for_each(|_, updates| {
                                collector
                                    .borrow_mut()
                                    .iter_mut()
                                    .for_each(|collector| collector.collect(output, updates));
                                *updates = Vec::new();
                            });
                        }
                    });
                collected.probe_with(&probe);
            }
            rendered.counts
        });
        let mut reached = Some(0);
        while reached.is_some() || worker.has_dataflows() {
            // What is left to compute after a failure may be just what there is no memory for.
            if feed.has_failed() {
                feed.close(None);
                worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
                break;
            }
            let goes_on = worker.step_or_park(None);
            let frontier = probe.with_frontier(|frontier| frontier.first().copied()).filter(|_| goes_on);
            if std::mem::replace(&mut reached, frontier) != frontier {
                collector.borrow_mut().iter_mut().for_each(|collector| collector.reach(frontier));
            }
        }
        if let (1, Some(team)) = (running.fetch_sub(1, Ordering::AcqRel), &feed.setup.team) {
            team.has_finished.get_or_init(|| ());
        }
        (collector.take().filter(|_| !feed.has_failed()), counts.get())
    });
    let threads = threads.map_err(Error::Workers)?;
    feed.close(supply(&feed).err());
    let (mut collectors, mut total) = (Vec::new(), Counts::default());
    for outcome in threads.join() {
        let (collector, counts) = outcome.map_err(Error::Workers)?;
        collectors.extend(collector);
        total += counts;
    }
    feed.close(None);
    feed.take_failure().map_or(Ok((collectors, total)), Err)
}

/// The names of the collections that a checkpoint must keep for the plan.
pub(crate) fn roots(plan: &Arc<Plan>) -> Vec<String> {
    let (plan, feed) = (plan.clone(), Arc::new(Feed::new(Setup::new(plan, 1, true, Budget::unlimited()))));
    feed.close(None);
    timely::execute_directly(move |worker| {
        worker.dataflow(|scope| render(scope, &plan, &feed, &Meter::default()).roots)
    })
}
