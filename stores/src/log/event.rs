//! An event as a log keeps it: a row in a table, or a JSON message.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{FORMAT_VERSION, as_time};

/// The events of one aggregate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub kind: Arc<str>,
    pub id: Arc<str>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub command_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub causation_id: Option<String>,
    /// On the last event of a command that had a key: digests of that key with its stream, and of the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_digest: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<Trigger>,
}

/// A saga or a reaction that an event sets off. It commits with the event, so none is missed, and no older event has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trigger {
    pub name: String,
    /// The saga's id, unless that is the event's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// A JSON object of the values that its steps read.
    pub input: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Its place in its partition, from 1.
    pub seq: i64,
    pub stream: Stream,
    pub version: i64,
    pub id: String,
    pub event_type: String,
    pub schema_version: i64,
    pub occurred_at: i64,
    /// JSON.
    pub payload: String,
    pub metadata: Metadata,
}

/// The members are those that a source reads by default.
#[derive(Serialize, Deserialize)]
struct Message<'a> {
    foldline_format: i64,
    event_id: Cow<'a, str>,
    stream_type: Cow<'a, str>,
    aggregate_id: Cow<'a, str>,
    version: i64,
    event_type: Cow<'a, str>,
    schema_version: i64,
    #[serde(with = "as_time")]
    occurred_at: i64,
    #[serde(borrow)]
    payload: &'a RawValue,
}

impl Event {
    pub fn to_message(&self) -> serde_json::Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            message: Message<'a>,
            #[serde(flatten)]
            metadata: &'a Metadata,
        }
        let message = Message {
            foldline_format: FORMAT_VERSION,
            event_id: Cow::Borrowed(&self.id),
            stream_type: Cow::Borrowed(&self.stream.kind),
            aggregate_id: Cow::Borrowed(&self.stream.id),
            version: self.version,
            event_type: Cow::Borrowed(&self.event_type),
            schema_version: self.schema_version,
            occurred_at: self.occurred_at,
            payload: serde_json::from_str(&self.payload)?,
        };
        serde_json::to_vec(&Whole { message, metadata: &self.metadata })
    }

    pub fn from_message(seq: i64, bytes: &[u8]) -> Result<Event, String> {
        let message: Message = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if message.foldline_format > FORMAT_VERSION {
            return Err(format!("it is in format {}, which is newer than this program", message.foldline_format));
        }
        Ok(Event {
            seq,
            stream: Stream { kind: message.stream_type.into(), id: message.aggregate_id.into() },
            version: message.version,
            id: message.event_id.into(),
            event_type: message.event_type.into(),
            schema_version: message.schema_version,
            occurred_at: message.occurred_at,
            payload: message.payload.get().into(),
            metadata: serde_json::from_slice(bytes).map_err(|error| error.to_string())?,
        })
    }
}
