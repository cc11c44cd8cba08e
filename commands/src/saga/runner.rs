//! One thread follows the log and watches the timers. Another runs a driver for each saga that is due.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use foldline_plan::Plan;
use foldline_stores::Patience;
use foldline_stores::log::{LogError, tail};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::runtime::{Handle, Runtime};

use super::agenda::{Agenda, Share};
use super::calls::Line;
use super::driver::Driver;
use super::machine::after;
use super::meters::Meters;
use super::post::Post;
use super::script::Script;
use super::tail::Tail;

/// Between two looks at the log for what other processes have appended. It doubles while there is nothing.
const POLLS: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(200)];
/// Before a saga is taken again whose events could not be read or recorded.
const SETBACK: Duration = Duration::from_secs(1);
/// For how long a runner that stops waits for the answers to its calls.
const LAST_ANSWERS: Duration = Duration::from_secs(3);
const READING: &str = "reading the log for sagas";
const RECORDING: &str = "recording sagas";

/// Gives microseconds since 1970. All timers go by it.
pub type Clock = Arc<dyn Fn() -> i64 + Send + Sync>;

pub(super) struct Shared {
    pub plan: Arc<Plan>,
    pub post: Post,
    pub scripts: Vec<Script>,
    pub lines: Vec<Line>,
    pub meters: Meters,
    pub clock: Clock,
    pub patience: Patience,
    agenda: Mutex<Agenda>,
    drivers: AtomicUsize,
    handle: Handle,
}

impl Shared {
    fn dispatch(self: &Arc<Shared>) {
        if self.patience.is_stopping() {
            return;
        }
        let (mut agenda, now) = (self.agenda.lock(), (self.clock)());
        for (index, saga) in self.plan.service.sagas.iter().enumerate() {
            while let Some((id, start)) = agenda.take(index, saga.concurrency, now) {
                let shared = self.clone();
                self.drivers.fetch_add(1, Ordering::Relaxed);
                self.handle.spawn(async move {
                    let standing = Driver { shared: &shared, index, id: &id, start }.drive().await;
                    let name = &shared.plan.service.sagas[index].name;
                    match &standing {
                        Ok(_) => shared.patience.note_recovery(RECORDING),
                        Err(why) => shared.patience.note_trouble(RECORDING, &format!("{name} {id:?}: {why}")),
                    }
                    let next = after((shared.clock)(), if standing.is_ok() { Duration::ZERO } else { SETBACK });
                    shared.agenda.lock().hand_back(index, &id, standing.ok(), next);
                    shared.drivers.fetch_sub(1, Ordering::Relaxed);
                    shared.dispatch();
                });
            }
        }
    }

    fn raise_alarms(&self, raised: &mut [usize]) {
        for (index, (saga, raised)) in self.plan.service.sagas.iter().zip(raised).enumerate() {
            let parked = self.agenda.lock().parked(index);
            if std::mem::replace(raised, parked) != parked {
                let subject = format!("the {} {}", if saga.is_reaction { "reaction" } else { "saga" }, saga.name);
                match parked {
                    0 => self.patience.note_recovery(&subject),
                    _ => self.patience.note_trouble(&subject, &format!("{parked} parked; see `foldline sagas`")),
                }
            }
        }
    }
}

pub struct Runner {
    shared: Arc<Shared>,
    share: Share,
    runtime: Mutex<Option<Runtime>>,
}

impl Runner {
    pub fn new(post: Post, share: Share, clock: Clock, patience: &Patience) -> Result<Runner, String> {
        let (plan, mut builder) = (post.logs.plan.clone(), tokio::runtime::Builder::new_multi_thread());
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        builder.worker_threads(threads).max_blocking_threads(4).thread_name("foldline-saga").enable_all();
        let runtime = builder.build().map_err(|error| error.to_string())?;
        let shared = Shared {
            scripts: plan.service.sagas.iter().map(Script::new).collect(),
            lines: plan.service.providers.iter().map(Line::new).collect::<Result<_, _>>()?,
            meters: Meters::new(&plan),
            agenda: Mutex::new(Agenda::new(&plan, 0)),
            drivers: AtomicUsize::new(0),
            handle: runtime.handle().clone(),
            patience: patience.clone(),
            plan,
            post,
            clock,
        };
        Ok(Runner { shared: Arc::new(shared), share, runtime: Mutex::new(Some(runtime)) })
    }

    pub fn register(&self, registry: &mut Registry) {
        self.shared.meters.register(&self.shared.plan, &self.shared.agenda.lock(), registry);
    }

    /// Returns when it is told to stop, or when the log has lost events that the agenda has.
    fn follow(&self, raised: &mut [usize]) -> Result<(), LogError> {
        let Shared { plan, post, clock, patience, agenda, .. } = &*self.shared;
        let (mut tail, saved) = Tail::open(&post.logs)?;
        *agenda.lock() = saved;
        let (mut heard, mut poll, mut is_active) = (0, POLLS[0], false);
        while !patience.is_stopping() {
            let count = match tail.read(agenda, &**clock) {
                Ok(count) => count,
                Err(error) => {
                    patience.note_trouble(READING, &error);
                    patience.sleep(POLLS[1]);
                    match patience.retry(READING, LogError::may_pass, || tail.recover(agenda))? {
                        true => continue,
                        false => return Ok(()),
                    }
                }
            };
            tail.save(agenda, false);
            if !tail.has_caught_up {
                continue;
            }
            if !std::mem::replace(&mut is_active, true) {
                agenda.lock().activate(self.share, clock());
                patience.note_recovery(READING);
                tracing::info!(open = agenda.lock().len(), "running sagas");
            }
            self.shared.dispatch();
            self.shared.raise_alarms(raised);
            poll = if count > 0 { POLLS[0] } else { (2 * poll).min(POLLS[1]) };
            let due = agenda.lock().next_due(plan).map(|due| Duration::from_micros((due - clock()).max(0) as u64));
            if count == 0 {
                tail::listen(&mut heard, due.map_or(poll, |due| due.min(poll)));
            }
        }
        let stopped = Instant::now();
        while self.shared.drivers.load(Ordering::Relaxed) > 0 && stopped.elapsed() < LAST_ANSWERS {
            std::thread::sleep(POLLS[0]);
        }
        tail.save(agenda, true);
        Ok(())
    }

    /// Works until its patience is told to stop. Its writers must outlive that.
    pub fn run(&self) {
        let (patience, mut raised) = (&self.shared.patience, vec![0; self.shared.scripts.len()]);
        while !patience.is_stopping() {
            if let Err(error) = self.follow(&mut raised) {
                patience.note_trouble(READING, &error);
                patience.sleep(SETBACK);
            }
        }
        self.runtime.lock().take().into_iter().for_each(Runtime::shutdown_background);
    }
}
