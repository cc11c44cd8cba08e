//! `foldline serve`: starts the roles that a process has, and ends them in order.

mod access;
mod commands;
pub mod history;
mod lanes;
mod openapi;
mod projection;
mod reads;
mod routes;
mod rows;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldline::health::{self, Health, Status};
use foldline::{Patience, Plan};
use foldline_commands::relay::{KafkaPublisher, Relay};
use foldline_commands::saga::{Post, Runner, Share};
use foldline_commands::{Aggregates, Front, Logs, Meters, Ownership};
use foldline_pipelines::freshness::{Freshness, Reached};
use foldline_plan::purpose::Purpose;
use foldline_plan::source::Medium;
use foldline_stores::log::{self, Log, LogError, RESTORING};
use prometheus_client::metrics::counter::Counter;

pub use self::access::{Access, Caller};
pub use self::commands::{problem_of, read_body};
use self::lanes::Lanes;
pub use self::lanes::failed;
use self::routes::Routes;
pub use self::routes::log_failed;
use crate::arguments::{Role, Serving};
use crate::console::Console;
use crate::{CLEAN, Outcome, http, process};

/// How often the logs are asked for their ends, and the outbox and the checkpoints for their state.
const SAMPLE: Duration = Duration::from_millis(200);
const SURVEY: Duration = Duration::from_secs(1);

/// What is there once the log has answered.
struct Started {
    logs: Option<Arc<Logs>>,
    /// A runner has writers of its own, unless partitions have owners.
    front: Option<Arc<Front>>,
    runner: Option<Runner>,
    freshness: Freshness,
}

struct Service {
    plan: Arc<Plan>,
    routes: Routes,
    access: Access,
    lanes: Lanes,
    console: Arc<Console>,
    /// Whether it has the role `query` or `projector`.
    projects: bool,
    takes_commands: bool,
    started: OnceLock<Started>,
    meters: Meters,
    reads: Counter,
    patience: Patience,
}

impl Service {
    fn started(&self) -> Result<&Started, Box<http::Problem>> {
        let is_restoring = || self.patience.troubles().iter().any(|trouble| trouble.cause.starts_with(RESTORING));
        let why = || if is_restoring() { RESTORING } else { "the service is starting" };
        self.started.get().ok_or_else(|| http::Problem::unavailable("starting", why()))
    }

    /// Whether every role has started and the log takes commands. A read side that fails later does not count.
    fn is_up(&self) -> bool {
        self.started.get().is_some_and(|started| started.front.as_deref().is_none_or(Front::is_sound))
            && (!self.projects || self.lanes.current().projection.has_caught_up())
            && !self.patience.is_stopping()
    }

    fn status(&self) -> Status {
        let own = Health::new(&self.plan.name, self.patience.clone()).status();
        let mut status = self.lanes.current().projection.status().unwrap_or(Status { ready: true, ..own.clone() });
        // The projection's own troubles count only as far as it says.
        let ready = status.ready && own.troubles.is_empty() && self.is_up();
        let new: Vec<_> =
            own.troubles.into_iter().filter(|own| status.troubles.iter().all(|it| it.subject != own.subject)).collect();
        status.troubles.extend(new);
        Status { ready, ..status }
    }

    fn front(&self) -> Result<&Front, Box<http::Problem>> {
        self.started()?.front.as_deref().filter(|_| self.takes_commands).ok_or_else(|| routes::misdirected("command"))
    }

    fn register(&self, registry: &mut prometheus_client::registry::Registry) {
        self.meters.register(registry);
        registry.register("reads", "Reads of tables answered, with rows or with the lack of one", self.reads.clone());
        self.started.get().iter().flat_map(|started| &started.runner).for_each(|runner| runner.register(registry));
    }

    fn has_tables(&self) -> bool {
        self.lanes.current().tables.is_some()
    }

    /// How far the tables have come: this process's own, or else those of the last checkpoint.
    fn reached(&self) -> Option<Reached> {
        match &self.lanes.current().tables {
            Some(tables) => tables.read().map(|shown| shown.reached.clone()),
            None => Reached::committed(&self.plan).ok(),
        }
    }

    /// For how long the tables may have been behind.
    fn age(&self, started: &Started) -> Duration {
        let age = Duration::from_millis((health::now() - started.freshness.current_at()).max(0) as u64);
        // A checkpoint is up to one commit older than the tables, and is not looked at all the time.
        let unseen = self.plan.commit_interval.unwrap_or(SURVEY) + 2 * SURVEY;
        if self.has_tables() { age } else { age.saturating_sub(unseen) }
    }

    fn sample(&self, freshness: &Freshness) {
        let throttles = self.plan.service.commands.iter().any(|command| command.is_low_priority);
        let pause = if self.has_tables() { SAMPLE } else { SURVEY };
        while (self.has_tables() || throttles) && !self.patience.is_stopping() {
            freshness.sample();
            let lane = self.lanes.current();
            // Tables whose run has ended are behind their files too, which have no end to sample.
            if (!self.projects || lane.projection.is_following())
                && let Some(reached) = self.reached()
            {
                freshness.note(&reached);
                lane.generation.iter().for_each(|generation| lane.projection.watch_successor(generation));
            }
            self.patience.sleep(pause);
        }
    }

    fn survey_outbox(&self, logs: &Logs) {
        let (mut log, mut pause) = (None, Duration::ZERO);
        while self.patience.sleep(pause) {
            let began = std::time::Instant::now();
            log = log.or_else(|| logs.table().ok());
            let backlog = log.as_mut().and_then(|log| log.backlog().ok());
            backlog.iter().for_each(|backlog| self.meters.note_backlog(backlog));
            match backlog.map(|backlog| backlog.dead) {
                Some(0) => self.patience.note_recovery("the dead-letter queue"),
                Some(dead) => self
                    .patience
                    .note_trouble("the dead-letter queue", &format!("it holds {dead}; see `foldline outbox`")),
                None => log = None,
            }
            // Counting a long backlog takes a while.
            pause = SURVEY.max(20 * began.elapsed());
        }
    }

    /// With a `share`, it runs sagas.
    fn start(&self, share: Option<Share>, ownership: &Ownership) -> Result<Started, Box<dyn std::error::Error>> {
        let patience = &self.patience;
        let open = || Logs::open(&self.plan, true).map(Arc::new);
        let logs = self.plan.service.log.map(|_| patience.retry("the log", LogError::may_pass, open)).transpose()?;
        let start = |logs: &Arc<Logs>| {
            Aggregates::new(&self.plan).verify_archives()?;
            let writers: Vec<Box<dyn Log>> =
                patience.retry("the log", LogError::may_pass, || logs.writers(ownership))?;
            Ok::<_, LogError>(Arc::new(Front::start(logs, writers, &self.meters, patience)))
        };
        let freshness = Freshness::connect(&self.plan, patience)?;
        let writes = |logs: &&Arc<Logs>| self.takes_commands || (share.is_some() && !logs.has_owners());
        let front = logs.as_ref().filter(writes).map(start).transpose()?;
        let runner = |(logs, share)| Runner::new(Post::new(logs, front.clone()), share, Arc::new(log::now), patience);
        Ok(Started { runner: logs.as_ref().zip(share).map(runner).transpose()?, front, logs, freshness })
    }
}

/// `listening` is told the address.
pub fn run(serving: Serving, listening: impl FnOnce(std::net::SocketAddr)) -> Outcome {
    let Serving { running, listen, roles, partitions, advertise, share, allow_unauthenticated } = serving;
    process::log_to_standard_error(running.json);
    let plan = Arc::new(running.file.load_as(true, Purpose::Current)?);
    let has = |role| roles.is_empty() || roles.contains(&role);
    if roles.contains(&Role::Command) && plan.service.commands.is_empty() {
        return Err(
            "the role `command` needs commands\n  hint: declare one, as in [aggregates.NAME.commands.NAME]".into()
        );
    }
    if roles == [Role::Relay] && plan.service.outbox.is_none() {
        return Err("the role `relay` needs an outbox\n  hint: add [outbox] with `brokers` and `topic`".into());
    }
    if roles == [Role::Saga] && plan.service.sagas.is_empty() {
        return Err("the role `saga` needs a saga or a reaction\n  hint: declare one, as in [sagas.NAME]".into());
    }

    let patience = Patience::endless();
    let service = Arc::new(Service {
        routes: Routes::new(&plan)?,
        access: Access::new(&plan, listen, allow_unauthenticated)?,
        lanes: Lanes::new(&plan, has(Role::Query), running.machine.means(), &patience)?,
        console: Console::new(&plan, &running.machine.means(), has(Role::Query))?,
        projects: has(Role::Query) || has(Role::Projector),
        takes_commands: has(Role::Command),
        started: OnceLock::new(),
        meters: Meters::default(),
        reads: Counter::default(),
        patience,
        plan,
    });
    let (shared, patience) = (service.clone(), &service.patience);
    process::stop_on_signal(patience.clone())?;
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let address = http::listen(listen, threads, move |request| routes::handle(shared.clone(), request))?;
    listening(address);
    let own = (!address.ip().is_unspecified()).then(|| format!("http://{address}"));
    let url = advertise.or(own).unwrap_or_default();
    let log = service.plan.service.log.map(|log| &service.plan.sources[log].medium);
    if url.is_empty() && has(Role::Command) && matches!(log, Some(Medium::Kafka(_))) {
        tracing::warn!("without --advertise, other processes cannot redirect commands to this one");
    }
    let share = (has(Role::Saga) && !service.plan.service.sagas.is_empty()).then_some(share);
    let started = service.start(share, &Ownership { url, partitions })?;
    let started = service.started.get_or_init(|| started);

    let outbox = service.plan.service.outbox.as_ref().zip(started.logs.as_ref());
    let relay = outbox.filter(|_| has(Role::Relay)).map(|(outbox, logs)| {
        logs.table().map(|log| Relay::new(log, KafkaPublisher::new(outbox), outbox, &service.meters, patience))
    });
    let relay = relay.transpose()?;
    let ending = Patience::default();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| service.sample(&started.freshness));
        outbox.map(|(_, logs)| scope.spawn(|| service.survey_outbox(logs)));
        relay.map(|relay| scope.spawn(|| relay.run()));
        let running_sagas = started.runner.as_ref().map(|runner| scope.spawn(|| runner.run()));
        // The projection outlives the commands, so that its last commit has all of them.
        let work = || service.lanes.keep(has(Role::Projector), running.rebuild, patience, &ending);
        let projecting = service.projects.then(|| scope.spawn(move || work().inspect_err(|_| patience.stop())));
        while patience.sleep(Duration::from_secs(3600)) {}
        drop(running_sagas.map(|thread| thread.join()));
        started.front.iter().for_each(|front| front.stop());
        ending.stop();
        projecting.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).transpose()
    });
    // The last answers are still on their way out.
    std::thread::sleep(Duration::from_millis(50));
    Ok(outcome.map(|_| CLEAN)?)
}
