//! The fence of a log in Kafka, and its salt: the last message of `TOPIC.restore`.
//!
//! A restore writes the fence and then takes each partition's transactional id. A writer takes that id and then reads
//! the fence. So a writer either sees the fence, or can commit nothing more.

use foldline_stores::log::restore::Progress;
use foldline_stores::log::{LogError, versioned};
use serde::{Deserialize, Serialize};

use super::scan::unreadable;
use super::topic::Topic;

/// How far back the last message is first looked for. Markers and aborted messages take offsets too.
const LAST_OFFSETS: i64 = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fence {
    /// The id of the events' topic. The message means nothing to a later topic of its name.
    pub log: String,
    pub salt: String,
    /// `None` once it has been lifted.
    pub progress: Option<Progress>,
}

impl Fence {
    /// That of a log which has never been restored.
    pub fn none(topic: &Topic) -> Fence {
        Fence { log: topic.id.clone(), salt: topic.id.clone(), progress: None }
    }

    /// With `waits`, it is read once the transactions that are open now have ended.
    pub fn read(topic: &Topic, waits: bool) -> Result<Fence, LogError> {
        let (name, mut last) = (topic.of_restore(), None::<Fence>);
        let Some(extent) = topic.extent(&name, waits)? else { return Ok(Fence::none(topic)) };
        let (mut end, mut window) = (extent.next[0], LAST_OFFSETS);
        while last.is_none() && end > extent.first[0] {
            let start = extent.first[0].max(end - window);
            topic.scan(&name, 0, start..end, &mut |offset, message| {
                let fence = versioned::decode(message.value().unwrap_or_default());
                last = Some(fence.map_err(|why| unreadable(&name, 0, offset, "the record of a restore", &why))?);
                Ok(true)
            })?;
            (end, window) = (start, window * 8);
        }
        if last.is_none() && extent.first[0] > 0 {
            return Err(LogError::Refused {
                message: format!("the messages of `{name}` have been deleted, and idempotency keys rest on the last"),
                hint: "restore the log into a new topic, and give none of its topics but that of the events a retention",
            });
        }
        Ok(last.filter(|fence| fence.log == topic.id).unwrap_or_else(|| Fence::none(topic)))
    }
}

/// The log's salt, unless it is being restored.
pub(super) fn admit(topic: &Topic) -> Result<String, LogError> {
    let look = |waits| match Fence::read(topic, waits)? {
        Fence { progress: Some(_), .. } => Err(LogError::Restoring),
        Fence { salt, .. } => Ok(salt),
    };
    // The first look spares waiting for the transaction that a killed restore has left open. A fence that has just
    // been lifted can still show in it, which the caller's next attempt mends.
    look(false).and_then(|_| look(true))
}
