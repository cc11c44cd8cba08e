//! Loads an archive into a log in Kafka. Its messages keep their timestamps, by which audit rows are purged, and get
//! new offsets.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldline_stores::archive::ArchivedLog;
use foldline_stores::kafka::{Courier, Letter};
use foldline_stores::log::backup::{Content, Entry};
use foldline_stores::log::restore::{Progress, Target, not_empty, overtaken};
use foldline_stores::log::{LogError, versioned};

use super::fence::Fence;
use super::topic::Topic;

pub(crate) struct TopicRestore {
    topic: Arc<Topic>,
    courier: Courier,
    salt: String,
    /// The audit classes whose topics are known to be there.
    classes: BTreeSet<String>,
}

fn require_empty(topic: &Topic) -> Result<(), LogError> {
    let mut used = None;
    let retained = topic.entries(true, &mut |name, _| {
        used = Some(name.to_string());
        false
    })?;
    let used = used.or_else(|| retained.iter().any(|first| *first > 0).then(|| topic.name().into()));
    used.map_or(Ok(()), |name| Err(not_empty(&format!("the topic `{name}`"))))
}

impl TopicRestore {
    /// Fences an empty log, or takes over the unfinished restore in it.
    pub fn begin(topic: Arc<Topic>, archived: &ArchivedLog) -> Result<(TopicRestore, Progress), LogError> {
        let id = format!("foldline.log.{}.restore", topic.name());
        let settings = [("transactional.id", &*id), ("transaction.timeout.ms", "30000")];
        let courier = Courier::connect(&topic.topics.connection, &settings)?;
        let restore = TopicRestore { topic, courier, salt: archived.salt.clone(), classes: BTreeSet::new() };
        let topic = &*restore.topic;
        let progress = match Fence::read(topic, true)?.progress {
            Some(progress) => progress.resume(archived)?,
            None => {
                require_empty(topic)?;
                let progress = Progress::at_start(archived);
                restore.commit(&[], restore.fence(Some(&progress))).map(|()| progress)?
            }
        };
        if progress.commit == 0 {
            (0..topic.partitions).try_for_each(|partition| topic.courier(partition).map(drop))?;
            // A command that came just before the fence makes it the log of that command.
            match require_empty(topic) {
                Err(refusal @ LogError::Refused { .. }) => restore.commit(&[], Fence::none(topic)).and(Err(refusal))?,
                other => other?,
            }
        }
        Ok((restore, progress))
    }

    fn fence(&self, progress: Option<&Progress>) -> Fence {
        Fence { log: self.topic.id.clone(), salt: self.salt.clone(), progress: progress.cloned() }
    }

    fn commit(&self, entries: &[Entry], fence: Fence) -> Result<(), LogError> {
        let place = |entry: &Entry| match &entry.content {
            Content::Event(event) => {
                (self.topic.name().into(), crate::logs::partition(&event.stream.id, self.topic.partitions))
            }
            Content::Audit(row) => (self.topic.of_audit(&row.class), 0),
        };
        let (places, own): (Vec<(String, _)>, _) = (entries.iter().map(place).collect(), self.topic.of_restore());
        let mut letters = Vec::with_capacity(entries.len() + 1);
        for (Entry { content, .. }, (topic, partition)) in entries.iter().zip(&places) {
            letters.push(Letter { topic, partition: Some(*partition), key: content.key(), value: content.value()? });
        }
        letters.push(Letter { topic: &own, partition: Some(0), key: "", value: versioned::encode(fence) });
        let times: Vec<_> = entries.iter().map(|entry| entry.time / 1000).collect();
        let outcome = self.courier.commit_dated(&letters, &times);
        outcome.map(drop).map_err(|error| if self.courier.is_fenced() { overtaken() } else { error.into() })
    }
}

impl Target for TopicRestore {
    fn load(&mut self, entries: Vec<Entry>, progress: &Progress) -> Result<(), LogError> {
        for entry in &entries {
            if let Content::Audit(row) = &entry.content
                && !self.classes.contains(&row.class)
            {
                self.topic.ensure_audit(&row.class)?;
                self.classes.insert(row.class.clone());
            }
        }
        self.commit(&entries, self.fence(Some(progress)))
    }

    fn forget(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        let name = self.topic.of_audit(class);
        if self.topic.extent(&name, false)?.is_some_and(|extent| extent.first != extent.next) {
            self.topic.client.delete_before(&name, cutoff / 1000)?;
        }
        Ok(())
    }

    fn lift(&mut self, _: Option<i64>) -> Result<u64, LogError> {
        self.commit(&[], self.fence(None))?;
        // The brokers finish a transaction after they have confirmed it, and only then do others see that it is lifted.
        drop(Fence::read(&self.topic, true));
        Ok(0)
    }
}
