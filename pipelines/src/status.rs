//! What is behind or stuck, by the last commit and by what the sources and sinks say now.

use foldline_plan::source::Medium;
use foldline_sources::SourceError;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::kafka::{Client, TIMEOUT};
use foldline_stores::position::{Mark, distance};
use foldline_stores::{Patience, Store, block_on};

use crate::Error;
use crate::health::{self, Lag, Status, Trouble};
use crate::inspect::Inspection;
use crate::readers::{Reader, readers};
use crate::references::ReferenceReader;

/// A sink or an archive that is less than this far behind is just being written.
const LEEWAY_MILLISECONDS: i64 = 10_000;

impl Inspection {
    /// Whether the last commit is too old for another to be just under way.
    fn is_quiet(&self) -> bool {
        let interval = self.plan.commit_interval.unwrap_or_default().as_millis() as i64;
        health::now() - self.manifest.committed_at > LEEWAY_MILLISECONDS + interval
    }

    /// How far the reader is behind its source, and the source's archive behind that.
    fn lag(&self, reader: &Reader, troubles: &mut Vec<Trouble>) -> Result<Lag, Error> {
        let mut lag = Lag { name: reader.name.clone(), ..Lag::default() };
        let source = &self.plan.sources[reader.pass.source];
        for mark in foldline_sources::connect(&self.plan.name, source, &reader.position, false, &Patience::default())?
            .ahead()?
        {
            let Mark::Offsets(ends) = mark else {
                lag.files += 1;
                continue;
            };
            lag.events = distance(&reader.position.offsets, &ends);
            let Medium::Kafka(topics) = &source.medium else { continue };
            let all = Client::connect(&topics.connection.uncommitted(), None)
                .and_then(|client| client.extent(&topics.names, TIMEOUT));
            if let held @ 1.. = distance(&ends, &all.map_err(SourceError::from)?)
                && lag.events == 0
                && self.is_quiet()
            {
                let cause = format!("{held} offsets wait behind a producer's open transaction");
                troubles.push(Trouble {
                    subject: format!("the source `{}`", reader.name),
                    since: Some(self.manifest.committed_at),
                    cause,
                });
            }
            let Some(location) = &topics.archive else { continue };
            let last: Option<(_, Commit)> =
                block_on(Archive::new(Store::open(location, &Patience::default())?).0.latest())?;
            let last = last.unwrap_or_default().1;
            let since = chrono::DateTime::parse_from_rfc3339(&last.written_at).ok().map(|time| time.timestamp_millis());
            let is_late = since.is_none_or(|since| {
                health::now() - since > 2 * topics.archive_interval.as_millis() as i64 + LEEWAY_MILLISECONDS
            });
            if let behind @ 1.. = distance(&last.offsets, &ends)
                && is_late
            {
                let cause = format!("it lacks {behind} offsets; is `foldline archive` running?");
                troubles.push(Trouble { subject: format!("the archive of `{}`", reader.name), since, cause });
            }
        }
        Ok(Lag { since: (lag.events + lag.files > 0).then_some(self.manifest.committed_at), ..lag })
    }

    /// Asks the sources and the sinks, too.
    pub fn status(&self) -> Status {
        let (plan, manifest, mut troubles) = (&self.plan, &self.manifest, Vec::new());
        let (since, is_quiet) = (Some(manifest.committed_at), self.is_quiet());
        let mut sources = Vec::new();
        for reader in readers(plan, &manifest.read, &self.journal) {
            match self.lag(&reader, &mut troubles) {
                Ok(lag) => sources.push(lag),
                Err(error) => troubles.push(Trouble {
                    subject: format!("the source `{}`", reader.name),
                    since: None,
                    cause: error.to_string(),
                }),
            }
        }
        let mut note = |subject: String, since, cause: String| troubles.push(Trouble { subject, since, cause });
        for (index, reference) in plan.references.iter().enumerate() {
            if let Err(error) = ReferenceReader::open(plan, index, &Patience::default(), &Patience::default()) {
                note(format!("the table `{}`", reference.table.name), None, error.to_string());
            }
        }
        let sections = plan.fingerprint.conflicts(&manifest.fingerprint, &manifest.usage);
        if !sections.is_empty() {
            note(
                "the rules".into(),
                None,
                Error::OtherRules { location: self.folder.location(), sections }.to_string(),
            );
        }
        match self.pending_repairs().as_deref() {
            Ok([]) => {}
            Ok(pending) => {
                note("repairs".into(), Some(pending[0].recorded_at), format!("{} not applied yet", pending.len()))
            }
            Err(error) => note("repairs".into(), None, error.to_string()),
        }
        let published = manifest.published.as_ref().map(|published| published.epoch);
        if published != Some(manifest.epoch) {
            note("the tables".into(), since, "the run had not caught up, and has not published its last commit".into());
        }
        for sink in &plan.sinks {
            let cause = match foldline_sinks::connect(plan, sink, &Patience::default(), &Default::default())
                .and_then(|mut sink| sink.cursor())
            {
                Err(error) => error.to_string(),
                Ok(Some(cursor)) if cursor.generation == manifest.generation => match published {
                    Some(epoch) if cursor.epoch + u64::from(!is_quiet) < epoch => {
                        format!("it holds epoch {}, and {epoch} is committed", cursor.epoch)
                    }
                    _ => continue,
                },
                Ok(_) => "it does not hold these tables yet".into(),
            };
            note(format!("the sink `{}`", sink.name), None, cause);
        }
        Status {
            pipeline: plan.name.clone(),
            ready: troubles.is_empty() && !(is_quiet && sources.iter().any(|lag| lag.since.is_some())),
            epoch: manifest.epoch,
            committed_at: since,
            counts: manifest.counts,
            findings: manifest.published.as_ref().map(|published| published.findings.clone()).unwrap_or_default(),
            sources,
            troubles,
            ..Status::default()
        }
    }
}
