//! Timers, deadlines, escalations and locks, on a clock that moves only when it is told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread::JoinHandle;

use foldline::{Patience, Plan};
use foldline_commands::saga::{Errand, Post, Runner, Share, events_of, open_sagas};
use foldline_commands::{Aggregates, Front, Logs, Meters, Ownership, Reason, Refusal};
use serde_json::{Value, json};

use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::sagas::{JOBS, tell};

const HOUR: i64 = 3_600_000_000;
const DAY: i64 = 24 * HOUR;
/// 2100-01-01, which no real clock has reached.
const START: i64 = 4_102_444_800_000_000;
/// A saga that ends at once, to see that the runner has looked at its timers.
const PROBE: &str = "[sagas.probe]\non = 'job.Opened'\nid = 'aggregate_id'\nwhen = \"payload.what = 'probe'\"\n\
    steps = [{ name = 'skip', when = 'false', wait = true }]\n\
    [sagas.s]\non = 'job.Opened'\nid = 'aggregate_id'\nwhen = \"payload.what <> 'probe'\"\n";

struct World {
    _project: Project,
    logs: Arc<Logs>,
    front: Arc<Front>,
    now: Arc<AtomicI64>,
    runner: Option<(Patience, JoinHandle<()>)>,
}

impl World {
    fn new(saga: &str) -> World {
        let project = Project::new(&format!("{JOBS}{PROBE}{saga}"));
        let plan = Plan::load(&project.path("pipeline.toml")).unwrap_or_else(|error| panic!("{error}"));
        let logs = Arc::new(Logs::open(&Arc::new(plan), true).unwrap());
        let writers = logs.writers(&Ownership::default()).unwrap();
        let front = Arc::new(Front::start(&logs, writers, &Meters::default(), &Patience::default()));
        let mut world = World { _project: project, logs, front, now: Arc::new(START.into()), runner: None };
        world.start();
        world
    }

    fn start(&mut self) {
        let (now, patience, post) =
            (self.now.clone(), Patience::endless(), Post::new(&self.logs, Some(self.front.clone())));
        let runner = Runner::new(post, Share::ALL, Arc::new(move || now.load(Ordering::SeqCst)), &patience).unwrap();
        self.runner = Some((patience, std::thread::spawn(move || runner.run())));
    }

    fn stop(&mut self) {
        if let Some((patience, thread)) = self.runner.take() {
            patience.stop();
            thread.join().unwrap();
        }
    }

    fn send(&self, aggregate: &str, command: &str, id: &str, body: Value) -> Result<(), Refusal> {
        let [aggregate, command, id, actor, body] =
            [aggregate, command, id, "test", &body.to_string()].map(String::from);
        let errand = Errand { aggregate, command, id, actor, body, ..Errand::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(errand.carry_out(&self.logs.plan, &self.front))
    }

    fn open(&self, job: &str, what: &str) {
        self.send("job", "open", job, json!({ "what": what })).unwrap();
    }

    fn story(&self, saga: &str, id: &str) -> String {
        let events = events_of(&self.logs, saga, id).unwrap();
        tell(events.iter().map(|event| (event.event_type.as_str(), serde_json::from_str(&event.payload).unwrap())))
    }

    #[track_caller]
    fn comes_to(&self, id: &str, end: &str) {
        eventually(&format!("{end} of {id}"), || self.story("s", id).ends_with(end).then_some(()));
    }

    /// Sets the clock to a microsecond before `time`, sees that nothing happens to the saga, and then to `time`.
    #[track_caller]
    fn reach(&self, id: &str, time: i64) {
        let (before, probe) = (self.story("s", id), format!("{id}-{time}"));
        let due = open_sagas(&self.logs, |open| open.iter().find(|own| own.id == id).and_then(|own| own.due)).unwrap();
        assert_eq!(due, Some(START + time));
        self.now.store(START + time - 1, Ordering::SeqCst);
        self.open(&probe, "probe");
        eventually("the probe", || self.story("probe", &probe).ends_with("Completed").then_some(()));
        assert_eq!(self.story("s", id), before);
        self.now.store(START + time, Ordering::SeqCst);
    }

    fn state(&self, aggregate: &str, id: &str) -> Option<foldline_commands::State> {
        let index = self.logs.plan.aggregates.iter().position(|own| own.name == aggregate).unwrap();
        Some(self.logs.with(0, |log| Aggregates::new(&self.logs.plan).load(log, index, id)).unwrap())
            .filter(|own| own.exists)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.stop();
        self.front.stop();
    }
}

#[test]
fn timers_of_days_fire_on_the_microsecond_and_survive_restarts() {
    let mut world =
        World::new("steps = [{ name = 'cool', sleep = '3d' }, { name = 'date', until = \"TIMESTAMP '2100-02-01'\" }]");
    world.open("j", "x");
    world.comes_to("j", "StepStarted:cool");
    world.stop();
    world.start();
    world.reach("j", 3 * DAY);
    world.comes_to("j", "StepSucceeded:cool StepStarted:date");
    world.stop();
    world.now.store(START + 40 * DAY, Ordering::SeqCst);
    world.start();
    world.comes_to("j", "StepSucceeded:date Completed");
}

const APPROVAL: &str = r#"compensate = { command = "job.note", id = "aggregate_id", fields.note = "failure" }
[[sagas.s.steps]]
name = "approve"
wait = true
result = { yes = "boolean" }
require = "result.yes"
escalate_after = ["1d", "2d"]
timeout = "7d"
[reactions.remind]
on = "s.Escalated"
command = "job.note"
id = "state.subject"
fields.note = "'level ' || payload.level"
"#;

#[test]
fn a_wait_for_approval_escalates_and_then_times_out() {
    let world = World::new(APPROVAL);
    for job in ["yes", "no", "silent"] {
        world.open(job, "x");
        world.comes_to(job, "StepStarted:approve");
    }
    world.send("s", "approve", "no", json!({ "yes": false })).unwrap();
    world.comes_to("no", "StepFailed:approve CompensationStarted:trigger CompensationSucceeded:trigger Compensated");
    world.reach("silent", DAY);
    world.comes_to("silent", "StepStarted:approve Escalated:approve");
    world.send("s", "approve", "yes", json!({ "yes": true })).unwrap();
    world.comes_to("yes", "StepSucceeded:approve Completed");
    world.reach("silent", 2 * DAY);
    eventually("the reminders", || world.state("job", "silent").filter(|job| job.version == 3));
    world.reach("silent", 7 * DAY);
    world.comes_to("silent", "Compensated");
    let notes = "level 1 level 2 the step `approve`: no answer has come in time ";
    assert_eq!(world.state("job", "silent").unwrap().cells[0].get().as_bytes(), Some(notes.as_bytes()));
    assert_eq!(world.send("s", "approve", "silent", json!({ "yes": true })).unwrap_err().reason, Reason::Refused);
}

#[test]
fn the_deadline_turns_a_saga_back_only_before_its_pivot() {
    let steps = "steps = [{ name = 'first', wait = true, pivot = true }, { name = 'rest', sleep = '9h' }]";
    let world = World::new(&format!("deadline = '2h'\n{steps}"));
    for job in ["slow", "past"] {
        world.open(job, "x");
        world.comes_to(job, "StepStarted:first");
    }
    world.send("s", "first", "past", json!({})).unwrap();
    world.comes_to("past", "StepStarted:rest");
    assert_eq!(world.send("s", "first", "past", json!({})).unwrap_err().reason, Reason::Refused);
    world.reach("slow", 2 * HOUR);
    world.comes_to("slow", "StepFailed:first Compensated");
    world.reach("past", 9 * HOUR);
    world.comes_to("past", "Completed");
}

#[test]
fn a_lock_has_one_owner_until_it_is_released_or_expires() {
    let lock = "{ name = 'hold', lock = 'payload.what', expires = '5h', retry = { first = '2h', longest = '2h' } }";
    let world = World::new(&format!("steps = [{lock}, {{ name = 'work', wait = true }}]"));
    let owner = || {
        world
            .state("saga_locks", "door")
            .map(|lock| String::from_utf8_lossy(lock.cells[0].get().as_bytes().unwrap()).to_string())
    };
    world.open("first", "door");
    world.comes_to("first", "StepStarted:work");
    world.open("second", "door");
    world.comes_to("second", "AttemptFailed:hold");
    let due = open_sagas(&world.logs, |open| open.iter().find(|own| own.id == "second").unwrap().due.unwrap()).unwrap();
    assert!((HOUR..=2 * HOUR).contains(&(due - START)) && owner().as_deref() == Some("s/first"));

    world.send("s", "work", "first", json!({})).unwrap();
    world.comes_to("first", "CompensationSucceeded:hold Completed");
    assert_eq!(owner(), None);
    world.reach("second", due - START);
    world.comes_to("second", "StepStarted:work");
    assert_eq!(owner().as_deref(), Some("s/second"));
    world.reach("second", due - START + 5 * HOUR);
    world.comes_to("second", "StepFailed:work CompensationStarted:hold CompensationSucceeded:hold Compensated");
    assert_eq!(owner(), None);
}
