//! Judges a census: versions without gaps or repeats, in a log and in its archive, and the same entries in both.

use std::collections::BTreeMap;

use foldline_stores::census::Sighting;

use super::{Finding, Report};

/// What is expected of a log and an archive.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Agreement {
    /// The same entries at the same places, as far as the archive reaches.
    InPlace,
    /// The same entries at any place. A service that waits for the fence may have added audit rows.
    Renumbered,
}

pub(super) struct Comparison {
    files: Vec<String>,
    purged: BTreeMap<String, i64>,
    /// `None` if the log has not been read whole.
    retained: Option<Vec<i64>>,
    /// The stream types that need not begin at version 1.
    older: Vec<String>,
    agreement: Option<Agreement>,
    /// The last event that was seen of each.
    last_archived: Option<Sighting>,
    last_logged: Option<Sighting>,
}

impl Comparison {
    pub fn new(
        files: Vec<String>,
        purged: BTreeMap<String, i64>,
        retained: Option<Vec<i64>>,
        older: Vec<String>,
        agreement: Option<Agreement>,
    ) -> Comparison {
        Comparison { files, purged, retained, older, agreement, last_archived: None, last_logged: None }
    }

    fn finding(&self, kind: &'static str, seen: &Sighting, what: &str) -> Finding {
        match seen.file.map(|file| &self.files[file as usize]) {
            Some(file) => Finding { file: Some(file.clone()), ..Finding::new(kind, format!("{what}; see {file}")) },
            None => Finding::new(kind, what),
        }
    }

    /// `same` are what one `holder` has of a version, and `last` is the event that it had before.
    fn follow(&self, holder: &str, last: &Option<Sighting>, same: &[&Sighting], report: &mut Report) {
        let Some(seen) = same.first() else { return };
        let last = last.as_ref().filter(|last| last.is_of_stream(seen));
        let first = if self.older.contains(&seen.kind) { seen.version } else { 1 };
        let next = last.map_or(first, |last| last.version.saturating_add(1));
        let mut add = |kind, seen: &Sighting, version, what: String| {
            report.add(self.finding(kind, seen, &what).at_version(&seen.kind, &seen.name, version))
        };
        if seen.version != next {
            add("gap", seen, next, format!("{holder} lacks it, and goes on at version {}", seen.version));
        } else if last.is_some_and(|last| last.partition != seen.partition || last.offset > seen.offset) {
            add("order", seen, seen.version, format!("in {holder} it does not come after the version before it"));
        }
        if let Some(again) = same.get(1) {
            add("repeat", again, seen.version, format!("{holder} has it {} times", same.len()));
        }
    }

    fn judge_event(&mut self, archived: &[&Sighting], logged: &[&Sighting], report: &mut Report) {
        self.follow("the archive", &self.last_archived, archived, report);
        self.last_archived = archived.first().map(|seen| Sighting::clone(seen)).or(self.last_archived.take());
        let Some(retained) = &self.retained else { return };
        // What retention has deleted from the log, its readers take from the archive.
        let is_expired = |seen: &&Sighting| {
            self.agreement == Some(Agreement::InPlace)
                && retained.get(seen.partition as usize).is_some_and(|first| seen.offset < *first)
        };
        let logged =
            if logged.is_empty() && archived.first().is_some_and(is_expired) { &archived[..1] } else { logged };
        self.follow("the log", &self.last_logged, logged, report);
        self.last_logged = logged.first().map(|seen| Sighting::clone(seen)).or(self.last_logged.take());

        let Some(agreement) = self.agreement else { return };
        let (seen, what) = match (archived.first(), logged.first()) {
            (Some(seen), None) => (seen, "the archive has it, and the log does not"),
            (None, Some(seen)) if seen.is_covered => (seen, "the log has it, and the archive does not"),
            (Some(seen), Some(own)) if seen.digest != own.digest => {
                (seen, "the log and the archive have different events")
            }
            (Some(seen), Some(own))
                if agreement == Agreement::InPlace && (seen.partition, seen.offset) != (own.partition, own.offset) =>
            {
                (seen, "the log and the archive have it at different places")
            }
            _ => return,
        };
        report.add(self.finding("differs", seen, what).at_version(&seen.kind, &seen.name, seen.version));
    }

    fn judge_audit(&self, seen: &Sighting, archived: usize, logged: usize, report: &mut Report) {
        let is_excused = self.purged.get(&seen.kind).is_some_and(|cutoff| seen.time < *cutoff)
            || self.agreement.is_none_or(|agreement| agreement == Agreement::Renumbered && archived == 0);
        if archived != logged && !is_excused {
            let what = format!(
                "an audit row of the command {}, in the class {}: the archive has {archived}, and the log {logged}",
                seen.name, seen.kind
            );
            report.add(self.finding("differs", seen, &what));
        }
    }

    /// `same` are all sightings of one version of a stream, or of one audit row.
    pub fn judge(&mut self, same: &[Sighting], report: &mut Report) {
        let (archived, logged): (Vec<_>, Vec<_>) = same.iter().partition(|seen| seen.file.is_some());
        if same[0].is_event {
            self.judge_event(&archived, &logged, report);
        } else {
            self.judge_audit(&same[0], archived.len(), logged.iter().filter(|seen| seen.is_covered).count(), report);
        }
    }
}
