//! Keeps an agenda up with the log, and saves it now and then so that a start need not read the whole log.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use foldline_model::Arena;
use foldline_stores::log::{self, Log, LogError};
use foldline_stores::series::checksum;
use parking_lot::Mutex;

use super::agenda::{Agenda, Open, Standing};
use super::driver::events_of;
use super::machine::{Machine, Move};
use super::progress::Progress;
use super::script::{Script, Values};
use crate::Logs;

/// A file of another format is passed over, since the log has all that it had.
const FORMAT: u32 = 1;
/// It is saved after this many events, or four for each open saga if that is more.
const SAVE_EVENTS: usize = 100_000;

pub(super) struct Tail {
    logs: Arc<Logs>,
    readers: Vec<Box<dyn Log>>,
    path: PathBuf,
    unsaved: usize,
    opened: i64,
    /// Whether it has read all that the log had when it was opened.
    pub has_caught_up: bool,
}

impl Tail {
    /// Gives the saved agenda if the log goes on from it, and otherwise an empty one.
    pub fn open(logs: &Arc<Logs>) -> Result<(Tail, Agenda), LogError> {
        let readers = (0..logs.partitions()).map(|partition| logs.reader(partition)).collect::<Result<Vec<_>, _>>()?;
        let path = logs.plan.data.join("sagas.agenda");
        let mut tail = Tail { logs: logs.clone(), readers, path, unsaved: 0, opened: log::now(), has_caught_up: false };
        let agenda = match tail.load() {
            Some(saved) if tail.continues(&saved)? => saved,
            _ => Agenda::new(&logs.plan, logs.partitions()),
        };
        Ok((tail, agenda))
    }

    /// All that an agenda rests on beside the events. Triggers of sagas that a plan lacks are not in its agenda.
    fn heading(&self, body: &[u8]) -> String {
        let sagas = self.logs.plan.service.sagas.iter();
        let sagas: Vec<_> = sagas.map(|own| (&own.name, own.is_reaction.then(|| own.steps[0].does()))).collect();
        let sagas = checksum(serde_json::json!(sagas).to_string().as_bytes());
        format!("foldline agenda {FORMAT} {} {sagas} {}", self.readers[0].id(), checksum(body))
    }

    fn load(&self) -> Option<Agenda> {
        let bytes = std::fs::read(&self.path).ok()?;
        let (heading, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')? + 1);
        (heading.trim_ascii_end() == self.heading(body).as_bytes()).then(|| bincode::deserialize(body).ok())?
    }

    fn continues(&mut self, agenda: &Agenda) -> Result<bool, LogError> {
        for (reader, (seq, id)) in self.readers.iter_mut().zip(&agenda.cursors).filter(|own| own.1.0 > 0) {
            if reader.events_after(seq - 1)?.first().is_none_or(|first| first.id != *id) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// After an error. Says whether the log still has all that the agenda has.
    pub fn recover(&mut self, agenda: &Mutex<Agenda>) -> Result<bool, LogError> {
        self.readers.iter_mut().try_for_each(|reader| reader.recover())?;
        let mut places = Agenda::new(&self.logs.plan, 0);
        places.cursors.clone_from(&agenda.lock().cursors);
        self.continues(&places)
    }

    /// Reads a page of each partition, and counts the events.
    pub fn read(&mut self, agenda: &Mutex<Agenda>, clock: &dyn Fn() -> i64) -> Result<usize, LogError> {
        let (mut count, mut is_behind) = (0, false);
        for (partition, reader) in self.readers.iter_mut().enumerate() {
            let after = agenda.lock().cursors[partition].0;
            let events = reader.events_after(after)?;
            let Some(last) = events.last() else { continue };
            is_behind |= last.occurred_at < self.opened;
            let (mut agenda, now) = (agenda.lock(), clock());
            (agenda.cursors[partition], count) = ((last.seq, last.id.clone()), count + events.len());
            events.into_iter().for_each(|event| agenda.note(&self.logs.plan, event, now));
        }
        self.unsaved += count;
        self.has_caught_up |= !is_behind;
        Ok(count)
    }

    /// Unless it `is_last`, only if enough has been read since it was last saved.
    pub fn save(&mut self, agenda: &Mutex<Agenda>, is_last: bool) {
        if self.unsaved < if is_last { 1 } else { SAVE_EVENTS.max(4 * agenda.lock().len()) } {
            return;
        }
        self.unsaved = 0;
        let body = bincode::serialize(&*agenda.lock()).expect("memory takes any agenda");
        let write = || {
            std::fs::create_dir_all(&self.logs.plan.data)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.logs.plan.data)?;
            writeln!(file, "{}", self.heading(&body)).and_then(|()| file.write_all(&body))?;
            file.persist(&self.path).map_err(std::io::Error::from)
        };
        if let Err(error) = write() {
            tracing::warn!(cause = %error, "the agenda of the sagas was not saved, so the next start reads more of the log");
        }
    }
}

/// Gives `take` the sagas that are open as the log stands now, the oldest first.
pub fn open_sagas<T>(logs: &Arc<Logs>, take: impl FnOnce(Vec<Open>) -> T) -> Result<T, LogError> {
    let (mut tail, agenda) = Tail::open(logs)?;
    let agenda = Mutex::new(agenda);
    while !tail.has_caught_up {
        tail.read(&agenda, &log::now)?;
    }
    let mut agenda = agenda.into_inner();
    for (index, saga) in logs.plan.service.sagas.iter().enumerate() {
        let script = Script::new(saga);
        for id in agenda.unsure(index) {
            let progress = Progress::of(&events_of(logs, &saga.name, &id)?).unwrap_or_default();
            let arena = Arena::default();
            if progress.status.has_ended()
                && let Move::Rest(due) = Machine::new(Values::new(saga, &script, &id, &progress, &arena), 0).next()
            {
                agenda.hand_back(index, &id, Some(Standing::of(progress, due)), 0);
            }
        }
    }
    let mut open: Vec<_> = agenda.open().collect();
    open.sort_unstable_by_key(|own| (own.since, own.saga, own.id));
    Ok(take(open))
}
