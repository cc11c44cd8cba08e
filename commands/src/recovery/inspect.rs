//! Checks an archive against its own manifests: checksums, counts, and offsets without holes or overlaps.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use foldline_stores::archive::{Archive, ArchiveFile, Commit, Message};
use foldline_stores::block_on;
use foldline_stores::series::RecordError;

use super::{Finding, RecoveryError, Report};

/// Gets each sound file, with its location and its messages.
pub type Take<'a> = &'a mut dyn FnMut(&ArchiveFile, &str, Vec<Message>, &mut Report) -> Result<(), RecoveryError>;

/// Damage is a finding. A store that does not answer is a failure.
fn if_sound<T>(outcome: Result<T, RecordError>, report: &mut Report) -> Result<Option<T>, RecordError> {
    match outcome {
        Err(RecordError::Damaged { location, cause, .. }) => {
            report.add(Finding::in_file("damaged", &location, cause));
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Whether the commit's ranges lead from where the one `before` it ended to where it says that it does.
fn check_ranges(before: &Commit, commit: &Commit, manifest: &str, report: &mut Report) {
    for (topic, at) in &commit.offsets {
        let is_events = commit.log.as_ref().map(|log| log.events == *topic);
        for (partition, (&first, &end)) in at.first.iter().zip(&at.next).enumerate() {
            let ended = before.offsets.get(topic).and_then(|before| before.next.get(partition).copied());
            // A log needs all its events, and another archive starts wherever its topic did.
            let mut next = ended.unwrap_or(if is_events == Some(true) { 0 } else { first });
            let own = commit.ranges.iter().filter(|range| range.topic == *topic && range.partition == partition);
            for (from, to) in own.map(|range| (range.from, range.to)).chain([(end, end)]) {
                let offsets = format!(
                    "offsets {} to {} of `{topic}`, partition {partition},",
                    from.min(next),
                    from.max(next) - 1
                );
                match from.cmp(&next) {
                    Ordering::Less => report.add(Finding::in_file("overlap", manifest, offsets + " are covered twice")),
                    // Audit rows can be purged before they are archived.
                    Ordering::Greater if is_events != Some(false) => {
                        report.add(Finding::in_file("hole", manifest, offsets + " are not in the archive"))
                    }
                    _ => {}
                }
                next = to;
            }
        }
    }
}

/// `places` are the partitions and offsets of all that the commit's files have of the topic.
fn check_counts(commit: &Commit, topic: &str, mut places: Vec<(usize, i64)>, manifest: &str, report: &mut Report) {
    let rows = places.len();
    places.sort_unstable();
    places.dedup();
    let mut within = 0;
    for range in commit.ranges.iter().filter(|range| range.topic == topic) {
        let before = |offset| places.partition_point(|place| *place < (range.partition, offset));
        let found = before(range.to).saturating_sub(before(range.from));
        if found as u64 != range.messages {
            let what = format!(
                "it counts {} messages of `{topic}`, partition {}, and its files have {found}",
                range.messages, range.partition
            );
            report.add(Finding::in_file("count", manifest, what));
        }
        within += found;
    }
    if within < rows {
        let what = format!("{} of its messages of `{topic}` repeat an offset, or lie in no range", rows - within);
        report.add(Finding::in_file("count", manifest, what));
    }
}

/// The last of the commits up to the number `last` whose manifest is sound.
pub(super) fn last_sound(archive: &Archive, last: u64) -> Result<Option<Commit>, RecordError> {
    let mut commits = (1..=last).rev().map(|number| if_sound(block_on(archive.commit(number)), &mut Report::default()));
    commits.find_map(Result::transpose).transpose()
}

/// Reads the commits up to the number `last`, a file at a time. An archiver may be adding later ones.
pub fn inspect(archive: &Archive, last: u64, report: &mut Report, take: Take) -> Result<(), RecoveryError> {
    let location = |path: &str| archive.0.store.location(path).to_string();
    // In this order, since a file moves into place after its commit.
    let mut strays = block_on(archive.files_in_place())?;
    let later = last + 1..=block_on(archive.last(last))?;
    strays.retain(|_, number| !later.contains(number));
    if last == 0 {
        report.add(Finding::in_file("no_archive", &location(""), "it holds no commit; is `foldline archive` running?"));
    }
    let (mut before, mut unread, mut files, mut messages) = (Some(Commit::default()), BTreeSet::new(), 0, 0);
    for number in 1..=last {
        let (commit, manifest) =
            (if_sound(block_on(archive.commit(number)), report)?, location(&archive.0.path(number)));
        let Some(commit) = commit else {
            unread.insert(number);
            before = None;
            continue;
        };
        before.iter().for_each(|before| check_ranges(before, &commit, &manifest, report));
        // `None` for a topic with a file that cannot be read.
        let mut places: BTreeMap<_, _> = commit.ranges.iter().map(|range| (&range.topic, Some(Vec::new()))).collect();
        for file in &commit.files {
            strays.remove(&file.path);
            let places = places.entry(&file.topic).or_insert(Some(Vec::new()));
            let Some(own) = if_sound(archive.messages(file), report)? else {
                *places = None;
                continue;
            };
            places.iter_mut().for_each(|places| places.extend(own.iter().map(|own| (own.partition, own.offset))));
            (files, messages) = (files + 1, messages + own.len());
            take(file, &location(&file.path), own, report)?;
        }
        for (topic, places) in places {
            places.into_iter().for_each(|places| check_counts(&commit, topic, places, &manifest, report));
        }
        before = Some(commit);
    }
    for (path, number) in strays.into_iter().filter(|(_, number)| !unread.contains(number)) {
        let why =
            if number > last { format!("the manifest {number} is missing") } else { "no manifest lists it".into() };
        report.add(Finding::in_file("stray", &location(&path), why));
    }
    report.checked.push(format!("the archive {} (commits {last}, files {files}, messages {messages})", location("")));
    Ok(())
}
