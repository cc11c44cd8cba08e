//! A JSON message of Foldline's own, with the version of its format.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::FORMAT_VERSION;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    foldline_format: i64,
    #[serde(flatten)]
    body: T,
}

pub fn encode(body: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { foldline_format: FORMAT_VERSION, body }).expect("it has only text keys")
}

/// The error quotes nothing of the message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match serde_json::from_slice::<Versioned<T>>(bytes) {
        Ok(Versioned { foldline_format: ..=FORMAT_VERSION, body }) => Ok(body),
        Ok(newer) => Err(format!("it is in format {}, which is newer than this program", newer.foldline_format)),
        Err(_) => Err("it is not JSON with the members of one".into()),
    }
}
