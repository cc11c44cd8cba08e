//! Takes calls, and hands each to the writer of its aggregate's partition.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldline_model::Arena;
use foldline_plan::Plan;
use foldline_plan::command::{Command, Creates, REFUSED};
use foldline_stores::Patience;
use foldline_stores::log::{self, Log, Metadata, Stream, audit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::answer::{self, Answer, Reason, Refusal};
use crate::input::{Reader, derived_id, digest_text, key_digest};
use crate::writer::Writer;
use crate::{Logs, Meters, upkeep};

/// In bytes: of an aggregate's id, an idempotency key, and the ids that trace a command.
const LONGEST_NAME: usize = 256;
/// A caller waits this long. A command that has not had its turn in most of that time is not carried out.
const PATIENCE: Duration = Duration::from_secs(10);
const QUEUED: Duration = Duration::from_secs(8);
/// A place in the queue stands for this many bytes of a body.
const PLACE_BYTES: usize = 4096;

/// Of the request in an audit row.
const AUDITED_BYTES: usize = 320 << 10;
pub(crate) const TOO_LARGE: &str = "\"[too large]\"";

/// A command as it arrives.
#[derive(Clone, Debug, Default)]
pub struct Call<'a> {
    /// Its position among the plan's.
    pub command: usize,
    pub aggregate_id: Option<&'a str>,
    pub actor: Option<&'a str>,
    pub correlation_id: Option<&'a str>,
    pub causation_id: Option<&'a str>,
    /// The body may give these two as well.
    pub idempotency_key: Option<&'a str>,
    pub expected_version: Option<i64>,
    pub body: &'a [u8],
    /// Whether it is to be refused for now, unless it is a repeat.
    pub is_throttled: bool,
    /// It is not decided after this time, in microseconds since 1970.
    pub not_after: Option<i64>,
    /// Whether its events' ids follow from its key, so that they set off the same operations after a restore.
    pub derives_ids: bool,
    /// If it has been refused already, and is only to be audited.
    pub refusal: Option<Refusal>,
}

/// What a sound call asks for.
pub(crate) struct Order {
    pub stream: Stream,
    /// Whether its id has just been drawn, so that there is nothing to load.
    pub is_new: bool,
    pub is_throttled: bool,
    pub not_after: Option<i64>,
    pub derives_ids: bool,
    pub fields: foldline_model::Row,
    pub expected_version: Option<i64>,
}

pub(crate) struct Job {
    pub command: usize,
    pub order: Result<Order, Refusal>,
    pub metadata: Metadata,
    aggregate_id: Option<String>,
    request: Option<String>,
    pub deadline: Instant,
    /// How often another writer has come first, and how often the log has failed.
    pub conflicts: u32,
    pub failures: u32,
    pub places: Option<OwnedSemaphorePermit>,
    reply: Option<oneshot::Sender<Answer>>,
}

impl Job {
    /// `events` is how many it has appended.
    pub fn audit_row(&self, plan: &Plan, answer: &Answer, events: usize, time: i64) -> audit::Row {
        let (command, receipt) = (&plan.service.commands[self.command], answer.as_ref().ok());
        let first = |repeat: &crate::Receipt| format!("the receipt is that of the command {}", repeat.command_id);
        let last_version = receipt.filter(|_| events > 0).map(|receipt| receipt.version);
        audit::Row {
            recorded_at: time,
            class: if receipt.is_some() { command.audit_class.clone() } else { REFUSED.into() },
            outcome: answer::outcome(answer).into(),
            command_id: self.metadata.command_id.clone(),
            command: command.name.clone(),
            stream_type: plan.aggregates[command.aggregate].stream.clone().unwrap_or_default(),
            stream_id: self.aggregate_id.clone(),
            actor: self.metadata.actor.clone(),
            correlation_id: self.metadata.correlation_id.clone(),
            causation_id: self.metadata.causation_id.clone(),
            request: self.request.clone(),
            detail: match answer {
                Ok(receipt) => receipt.is_repeat.then(|| first(receipt)),
                // A message can quote a character that PostgreSQL does not store.
                Err(refusal) => Some(refusal.detail.replace('\0', "\\0")),
            },
            first_version: last_version.map(|last| last + 1 - events as i64),
            last_version,
        }
    }

    pub fn answer(&mut self, answer: Answer, meters: &Meters) {
        meters.count(answer::outcome(&answer));
        meters.retried.inc_by(u64::from(self.conflicts > 0 && answer.is_ok()));
        self.places = None;
        // A caller that has gone learns the outcome by sending the same key again.
        let _ = self.reply.take().map(|reply| reply.send(answer));
    }
}

struct Queue {
    /// `None` asks the writer to end.
    jobs: mpsc::Sender<Option<Job>>,
    places: Arc<Semaphore>,
}

pub struct Front {
    plan: Arc<Plan>,
    readers: Vec<Reader>,
    /// The `stream_type` of each command.
    kinds: Vec<Arc<str>>,
    salt: String,
    queues: Vec<Queue>,
    threads: parking_lot::Mutex<Vec<JoinHandle<()>>>,
    meters: Meters,
    broken: Arc<AtomicUsize>,
}

pub(crate) fn check_name<'a>(what: &str, name: &'a str) -> Result<&'a str, Refusal> {
    match (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        true => Ok(name),
        false => {
            Err(Reason::Invalid
                .because(format!("{what} must have 1 to {LONGEST_NAME} bytes, and no control character")))
        }
    }
}

/// A value that may be given in a header and in the body.
fn either<T: PartialEq>(what: &str, header: Option<T>, body: Option<T>) -> Result<Option<T>, Refusal> {
    match (header, body) {
        (Some(header), Some(body)) if header != body => {
            Err(Reason::Invalid.because(format!("the header and the body give different {what}")))
        }
        (header, body) => Ok(header.or(body)),
    }
}

impl Front {
    /// `writers` has one log for each partition. The upkeep goes on until `patience` is told to stop.
    pub fn start(logs: &Arc<Logs>, writers: Vec<Box<dyn Log>>, meters: &Meters, patience: &Patience) -> Front {
        let (plan, salt, broken) = (&logs.plan, writers[0].salt().to_string(), Arc::default());
        let snapshots = upkeep::start(logs, patience);
        let (mut queues, mut threads) = (Vec::new(), Vec::new());
        for (partition, log) in writers.into_iter().enumerate() {
            let (jobs, queued) = mpsc::channel();
            let writer = Writer::new(plan, log, partition, snapshots.clone(), meters, patience, &broken);
            let thread =
                std::thread::Builder::new().name("foldline-writer".into()).spawn(move || writer.serve(&queued));
            threads.push(thread.expect("a thread starts"));
            queues.push(Queue { jobs, places: Arc::new(Semaphore::new(plan.service.queue)) });
        }
        let kind = |command: &Command| plan.aggregates[command.aggregate].stream.as_deref().unwrap_or_default().into();
        Front {
            plan: plan.clone(),
            readers: plan.service.commands.iter().map(Reader::new).collect(),
            kinds: plan.service.commands.iter().map(kind).collect(),
            salt,
            queues,
            threads: threads.into(),
            meters: meters.clone(),
            broken,
        }
    }

    /// Whether no writer has lost its log.
    pub fn is_sound(&self) -> bool {
        self.broken.load(Ordering::Relaxed) == 0
    }

    /// Fills in what `job` is to record of the call, as far as that is sound.
    fn read(&self, call: &Call, job: &mut Job) -> Result<Order, Refusal> {
        let (command, kind) = (&self.plan.service.commands[call.command], &self.kinds[call.command]);
        let named = |what, name: Option<&str>| name.map(|name| check_name(what, name).map(str::to_string)).transpose();
        let sound = (|| {
            job.aggregate_id = named("an aggregate's id", call.aggregate_id)?;
            job.metadata.correlation_id = named("a correlation id", call.correlation_id)?;
            job.metadata.causation_id = named("a causation id", call.causation_id)?;
            let mut input = self.readers[call.command]
                .read(command, call.body, &Arena::default())
                .map_err(|why| Reason::Invalid.because(why))?;
            let key = either("idempotency keys", call.idempotency_key, input.idempotency_key.as_deref())?;
            let key = named("an idempotency key", key)?;
            job.metadata.request_digest =
                key.as_ref().map(|key| digest_text(&[key, &command.name, &input.meaning(command)]));
            let request = std::mem::take(&mut input.redacted);
            job.request = Some(if request.len() > AUDITED_BYTES { TOO_LARGE.into() } else { request });
            Ok((input, key))
        })();
        let (input, key) = call.refusal.clone().map_or(sound, Err)?;
        let expected_version = either("expected versions", call.expected_version, input.expected_version)?;
        if expected_version.is_some_and(|version| version < 0) {
            return Err(Reason::Invalid.because("an expected version is 0 or more"));
        }
        if call.aggregate_id.is_none() && command.creates != Creates::Always {
            return Err(Reason::Invalid.because("the command needs an aggregate's id"));
        }
        // The same key leads to the same stream, and so to its receipt, through any process.
        let id = job.aggregate_id.get_or_insert_with(|| match &key {
            Some(key) => derived_id(&[&self.salt, kind, call.actor.unwrap_or_default(), key]),
            None => log::new_id(log::now()),
        });
        job.metadata.idempotency_key = key.as_ref().map(|key| key_digest(kind, id, key));
        let (stream, is_new) =
            (Stream { kind: kind.clone(), id: id.as_str().into() }, call.aggregate_id.is_none() && key.is_none());
        let Call { is_throttled, not_after, derives_ids, .. } = *call;
        Ok(Order { stream, is_new, is_throttled, not_after, derives_ids, fields: input.fields, expected_version })
    }

    /// The answer comes once the command, or the record of its refusal, is in the log.
    pub fn submit(&self, call: &Call) -> impl Future<Output = Answer> + use<> {
        let (reply, answer) = oneshot::channel();
        let mut job = Job {
            command: call.command,
            order: Err(Reason::Invalid.because("")),
            metadata: Metadata {
                command_id: log::new_id(log::now()),
                actor: call.actor.map(str::to_string),
                ..Metadata::default()
            },
            aggregate_id: None,
            request: None,
            deadline: Instant::now() + QUEUED,
            conflicts: 0,
            failures: 0,
            places: None,
            reply: Some(reply),
        };
        job.order = self.read(call, &mut job);
        let queue =
            &self.queues[crate::logs::partition(job.aggregate_id.as_deref().unwrap_or_default(), self.queues.len())];
        let places = (1 + call.body.len() / PLACE_BYTES).min(self.plan.service.queue);
        job.places = queue.places.clone().try_acquire_many_owned(places as u32).ok();
        if job.places.is_none() {
            job.answer(Err(Reason::Overloaded.because("too many commands are waiting")), &self.meters);
        } else if let Err(mpsc::SendError(Some(mut job))) = queue.jobs.send(Some(job)) {
            job.answer(Err(Reason::Failed.because("the service is stopping")), &self.meters);
        }
        async move {
            let unknown =
                "the log has not said whether the command took effect; send it again with the same idempotency key";
            let answer = tokio::time::timeout(PATIENCE, answer).await.ok().and_then(Result::ok);
            answer.unwrap_or_else(|| Err(Reason::Unknown.because(unknown)))
        }
    }

    /// Waits until the commands that have been taken are answered.
    pub fn stop(&self) {
        self.queues.iter().for_each(|queue| drop(queue.jobs.send(None)));
        self.threads.lock().drain(..).for_each(|thread| drop(thread.join()));
    }
}
