//! Feeds an archiver from Kafka: a source's topics or, for a log, those of its events and its audit rows.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use foldline_commands::recovery::topics_to_archive;
use foldline_plan::Plan;
use foldline_plan::kafka::Topics;
use foldline_plan::log::Archiving;
use foldline_plan::source::Source;
use foldline_sources::Connector;
use foldline_sources::kafka::KafkaSource;
use foldline_stores::Patience;
use foldline_stores::log::LogError;
use parking_lot::Mutex;

use super::Archived;
use super::archiver::Archiver;
use crate::Error;

const POLL: Duration = Duration::from_secs(1);

pub(super) fn copy(
    plan: &Arc<Plan>,
    source: &Source,
    topics: &Topics,
    archiving: &Archiving,
    patience: &Patience,
) -> Result<Archived, Error> {
    let (log, names) =
        patience.retry("the log", LogError::may_pass, || topics_to_archive(plan, source, topics))?.unzip();
    // Audit rows may be purged unread. The archiver itself refuses to pass over a log's events.
    let topics = names.map_or(topics.clone(), |names| Topics { names, accept_expired: true, ..topics.clone() });
    let mut archiver = Archiver::open(&source.name, archiving, log, patience)?;
    let group = format!("foldline.{}.archive", plan.name);
    let mut source = KafkaSource::for_archive(&source.name, &topics, &group, archiver.at.clone(), patience)?;
    archiver.watch = source.watch();
    let (watch, archiver) = (source.watch(), Mutex::new(Ok(archiver)));
    // One that has failed gives way to its error, so nothing is committed after that.
    let with_archiver = |work: &mut dyn FnMut(&mut Archiver) -> Result<(), Error>| {
        let mut archiver = archiver.lock();
        match archiver.as_mut().map(work) {
            Ok(Ok(())) => return Continue(()),
            Ok(Err(error)) => *archiver = Err(error),
            Err(_) => {}
        }
        patience.stop();
        Break(())
    };
    let mut take = |piece| {
        let mut piece = Some(piece);
        with_archiver(&mut |archiver| piece.take().map_or(Ok(()), |piece| archiver.accept(piece)))
    };
    let outcome = std::thread::scope(|scope| {
        if !patience.is_endless() {
            return source.ahead().and_then(|ends| source.read(&ends, &mut take));
        }
        scope.spawn(|| {
            while patience.sleep(POLL.min(archiving.interval).max(POLL / 20)) {
                watch.iter().for_each(|watch| drop(watch.ends()));
                let _ = with_archiver(&mut Archiver::commit_if_due);
            }
        });
        source.follow(&mut take).inspect_err(|_| patience.stop())
    });
    // What has been read is sound, whatever stopped the reading.
    let _ = with_archiver(&mut Archiver::commit);
    let archiver = archiver.into_inner()?;
    outcome?;
    Ok(archiver.done)
}
