//! The work beside the writers: snapshots that are taken in the background, and the audit trail's retention.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use foldline_stores::Patience;
use foldline_stores::log::{self, Group, Snapshot};

use crate::Logs;

const WAITING_SNAPSHOTS: usize = 1024;
/// The longest and the shortest time between purges. Within them it is a tenth of the shortest retention.
const PURGES: [Duration; 2] = [Duration::from_secs(3600), Duration::from_secs(1)];

fn store_snapshots(logs: &Logs, waiting: &Receiver<(usize, Snapshot)>) {
    while let Ok(first) = waiting.recv() {
        let mut latest = BTreeMap::<_, HashMap<_, _>>::new();
        for (partition, snapshot) in [first].into_iter().chain(waiting.try_iter().take(WAITING_SNAPSHOTS)) {
            latest.entry(partition).or_default().insert(snapshot.stream.clone(), snapshot);
        }
        for (partition, snapshots) in latest {
            let mut group = Group { snapshots: snapshots.into_values().collect(), ..Group::default() };
            if let Err(error) = logs.with(partition, |log| log.append(&mut group)) {
                tracing::warn!(cause = %error, "snapshots were not stored");
            }
        }
    }
}

fn purge(logs: &Logs, patience: &Patience) {
    let policies: Vec<_> = logs.plan.service.audit.iter().filter_map(|(class, kept)| Some((class, (*kept)?))).collect();
    let Some(shortest) = policies.iter().map(|policy| policy.1).min() else { return };
    let mut pause = PURGES[1];
    while patience.sleep(pause) {
        for (class, kept) in &policies {
            let (cutoff, subject) = (
                (log::now() - kept.as_micros().min(1 << 62) as i64).max(0),
                format!("purging the audit class {class}"),
            );
            match logs.with(0, |log| log.purge(class, cutoff)) {
                Ok(()) => patience.note_recovery(&subject),
                Err(error) => patience.note_trouble(&subject, &error),
            }
        }
        pause = (shortest / 10).clamp(PURGES[1], PURGES[0]);
    }
}

/// Gives the queue for snapshots, each with its partition.
pub(crate) fn start(logs: &Arc<Logs>, patience: &Patience) -> SyncSender<(usize, Snapshot)> {
    // Neither thread gives way to others, since it would do so while it holds the log's lock.
    let ((snapshots, waiting), [first, second], patience) =
        (mpsc::sync_channel(WAITING_SNAPSHOTS), [logs.clone(), logs.clone()], patience.clone());
    std::thread::spawn(move || store_snapshots(&first, &waiting));
    std::thread::spawn(move || purge(&second, &patience));
    snapshots
}
