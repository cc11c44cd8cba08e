//! The record in which a read store says who may write to it, and what it holds.

use std::collections::BTreeMap;

use foldline_model::types;
use foldline_plan::table::Table;
use foldline_stores::manifest::{Cursor, Stamp};
use foldline_stores::series::checksum;
use serde::{Deserialize, Serialize};

use super::Fault;

/// Covers the record, and the names and layout of the tables.
const FORMAT_VERSION: u32 = 1;

/// The tables of one generation, with one set of columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Space {
    pub generation: String,
    /// All changes up to this epoch are there. `None` while the tables are being brought in line.
    pub epoch: Option<u64>,
    pub tables: Vec<String>,
}

impl Space {
    pub fn name(generation: &str, tables: &[Table]) -> String {
        let shape = |table: &Table| {
            let columns = table.fields.iter().map(|field| (field.name(), types::name(field.data_type())));
            serde_json::json!([table.name, table.key, columns.collect::<Vec<_>>()])
        };
        let all = serde_json::json!([generation, tables.iter().map(shape).collect::<Vec<_>>()]);
        checksum(all.to_string().as_bytes())[..10].into()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Control {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub sink: String,
    pub writer: String,
    /// Grows with each swap. It starts at the time in microseconds, so it also grows where a record was lost.
    pub turn: u64,
    pub serving: Option<String>,
    /// It served before, and is kept for a rollback.
    pub previous: Option<String>,
    pub spaces: BTreeMap<String, Space>,
    /// As the store has it.
    #[serde(skip)]
    pub text: String,
}

impl Control {
    pub fn new(pipeline: &str, sink: &str) -> Control {
        Control {
            stamp: Stamp { foldline_format: FORMAT_VERSION, pipeline: pipeline.into() },
            sink: sink.into(),
            writer: String::new(),
            turn: chrono::Utc::now().timestamp_micros() as u64,
            serving: None,
            previous: None,
            spaces: BTreeMap::new(),
            text: String::new(),
        }
    }

    pub fn parse(text: String) -> Result<Control, Fault> {
        let foreign = |_| Fault::Taken("its control record was not written by Foldline".into());
        match serde_json::from_str::<Stamp>(&text).map_err(foreign)?.foldline_format {
            ..=FORMAT_VERSION => {
                serde_json::from_str(&text).map(|control| Control { text, ..control }).map_err(foreign)
            }
            newer => Err(Fault::NewerFormat(newer)),
        }
    }

    /// The record that a store has, unless it is another sink's.
    pub fn own(text: Option<String>, pipeline: &str, sink: &str) -> Result<Option<Control>, Fault> {
        match text.map(Control::parse).transpose()? {
            Some(other) if other.stamp.pipeline != pipeline || other.sink != sink => Err(Fault::Taken(format!(
                "it belongs to the sink `{}` of the pipeline `{}`",
                other.sink, other.stamp.pipeline
            ))),
            control => Ok(control),
        }
    }

    pub fn next(&self, change: impl FnOnce(&mut Control)) -> Control {
        let mut next = Control { turn: self.turn + 1, ..self.clone() };
        change(&mut next);
        Control { text: serde_json::to_string(&next).expect("it has only text keys"), ..next }
    }

    pub fn served(&self) -> Option<(&str, &Space)> {
        self.spaces.get_key_value(self.serving.as_ref()?).map(|(name, space)| (&name[..], space))
    }

    /// Each served table's space and name.
    pub fn served_tables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.served().into_iter().flat_map(|(name, space)| space.tables.iter().map(move |table| (name, &table[..])))
    }

    pub fn cursor(&self) -> Option<Cursor> {
        let (_, Space { generation, epoch, .. }) = self.served()?;
        Some(Cursor { generation: generation.clone(), epoch: (*epoch)? })
    }
}
