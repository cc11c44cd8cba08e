//! A log in Kafka as a whole, for its archive and for verifying it.

use foldline_stores::archive::ArchivedLog;
use foldline_stores::log::LogError;
use foldline_stores::log::backup::{Content, Entry};

use super::fence;
use super::scan::unreadable;
use super::topic::Topic;

impl Topic {
    /// Fails while it is being restored.
    pub fn admit(&self) -> Result<(), LogError> {
        fence::admit(self).map(drop)
    }

    /// What its archive is to record, and the topics that it is to hold.
    pub fn to_archive(&self, has_commands: bool) -> Result<(ArchivedLog, Vec<String>), LogError> {
        let (id, salt, events) = (self.id.clone(), fence::admit(self)?, self.name().to_string());
        let mut names = vec![events.clone()];
        // A class that is new in the pipeline is archived from its first row on, whichever process starts first.
        for (class, _) in self.plan.service.audit.iter().filter(|_| has_commands) {
            self.ensure_audit(class)?;
            names.push(self.of_audit(class));
        }
        names.extend(self.audit_topics()?);
        names.sort();
        names.dedup();
        Ok((ArchivedLog { id, salt, events, ..ArchivedLog::default() }, names))
    }

    /// Gives `take` its events and then its audit rows, each with its topic, for as long as that says so. Returns the
    /// first offset that each partition of the events retains. With `waits`, open transactions are waited for.
    pub fn entries(&self, waits: bool, take: &mut dyn FnMut(&str, &Entry) -> bool) -> Result<Vec<i64>, LogError> {
        let (mut retained, mut goes_on) = (Vec::new(), true);
        for name in [self.name().to_string()].into_iter().chain(self.audit_topics()?) {
            let Some(extent) = self.extent(&name, waits)? else { continue };
            let is_event = name == self.name();
            for (partition, (&first, &end)) in extent.first.iter().zip(&extent.next).enumerate() {
                self.scan(&name, partition, first..if goes_on { end } else { first }, &mut |offset, message| {
                    let what = if is_event { "an event" } else { "an audit row" };
                    let content = Content::read(is_event, offset, message.value().unwrap_or_default())
                        .map_err(|why| unreadable(&name, partition, offset, what, &why))?;
                    let time = message.timestamp().unwrap_or(0).saturating_mul(1000);
                    goes_on = take(&name, &Entry { partition, offset, time, content });
                    Ok(goes_on)
                })?;
            }
            if is_event {
                retained = extent.first;
            }
        }
        Ok(retained)
    }
}
