//! Values in Confluent's wire format as JSON, by the schemas of a registry.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, BinaryArray, StructArray};
use foldline_model::{Arena, columns, render};
use foldline_plan::saga::Provider;
use foldline_stores::{Patience, http};
use parking_lot::Mutex;
use serde_json::Value;

use crate::SourceError;
use crate::avro::Datums;

/// The registry's own code for a schema that it does not have. A wrong URL gives a 404 too.
const NO_SCHEMA: u64 = 40403;

/// A schema, or why messages with its id cannot be read.
type Found = Result<Arc<str>, String>;

/// Values as JSON, and why those in some rows are not.
pub(super) type Decoded = (BinaryArray, Vec<(usize, String)>);

pub(super) struct Registry {
    place: Provider,
    client: OnceLock<Result<reqwest::Client, String>>,
    schemas: Mutex<HashMap<u32, Arc<str>>>,
    patience: Patience,
}

/// Each as JSON, unless one of them is not a record of this schema.
fn decode(schema: &str, bodies: &[&[u8]]) -> Result<Vec<String>, String> {
    let mut datums = Datums::new(schema, bodies.len(), None)?;
    for body in bodies {
        if !datums.take(body, 1)?.is_empty() {
            return Err("it has more bytes than its schema reads".into());
        }
    }
    let (records, arena) = (StructArray::from(datums.flush()?), Arena::default());
    let json = |record: &foldline_model::Datum| {
        let mut text = String::new();
        render::json(*record, records.data_type(), &mut text);
        record.as_error().map_or(Ok(text), |why| Err(why.to_string()))
    };
    columns::read(&records, 0..bodies.len(), &arena).iter().map(json).collect()
}

impl Registry {
    pub fn new(place: &Provider, patience: &Patience) -> Registry {
        Registry {
            place: place.clone(),
            client: OnceLock::new(),
            schemas: Mutex::default(),
            patience: patience.clone(),
        }
    }

    fn fetch(&self, id: u32) -> Result<Found, String> {
        let Provider { url, headers, .. } = &self.place;
        let client = self.client.get_or_init(|| http::client_for(url, headers)).clone()?;
        // `resolved` writes out the schemas that one refers to.
        let path = format!("{}/schemas/ids/{id}?format=resolved", url.as_str().trim_end_matches('/'));
        let (status, body) = http::exchange(client.get(path))?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (answer["schema"].as_str(), answer["schemaType"].as_str()) {
            (Some(schema), None | Some("AVRO")) => {
                let known = Datums::new(schema, 1, None).map(|_| schema.into());
                Ok(known.map_err(|cause| format!("the schema {id} cannot be used: {cause}")))
            }
            (Some(_), Some(kind)) => Ok(Err(format!("the schema {id} is {kind}, and only Avro is read"))),
            _ if answer["error_code"] == NO_SCHEMA => Ok(Err(format!("the registry has no schema {id}"))),
            _ => Err(format!("it answers {status}")),
        }
    }

    fn schema(&self, id: u32) -> Result<Found, SourceError> {
        if let Some(known) = self.schemas.lock().get(&id) {
            return Ok(Ok(known.clone()));
        }
        let found =
            self.patience.retry("the schema registry", |_| true, || self.fetch(id)).map_err(SourceError::Registry)?;
        Ok(found.inspect(|schema| drop(self.schemas.lock().insert(id, schema.clone()))))
    }

    /// What has no such frame stays as it is.
    pub fn to_json(&self, values: &BinaryArray) -> Result<Decoded, SourceError> {
        let mut rows = HashMap::<u32, Vec<usize>>::new();
        for (row, value) in values.iter().enumerate() {
            if let Some(&[0, a, b, c, d, ..]) = value {
                rows.entry(u32::from_be_bytes([a, b, c, d])).or_default().push(row);
            }
        }
        let (mut texts, mut failures) = (vec![None; values.len()], Vec::new());
        for (id, rows) in rows {
            let (schema, bodies): (_, Vec<_>) =
                (self.schema(id)?, rows.iter().map(|&row| &values.value(row)[5..]).collect());
            let read =
                |bodies: &[&[u8]]| decode(&schema.clone()?, bodies).map_err(|cause| format!("schema {id}: {cause}"));
            let mut all = read(&bodies).into_iter().flatten();
            for (row, body) in rows.into_iter().zip(bodies.chunks(1)) {
                match all.next().map_or_else(|| read(body).map(|one| one.concat()), Ok) {
                    Ok(text) => texts[row] = Some(text),
                    Err(why) => failures.push((row, why)),
                }
            }
        }
        let json = values.iter().zip(&texts).map(|(value, text)| text.as_ref().map(String::as_bytes).or(value));
        Ok((json.collect(), failures))
    }
}
