//! A table's changes as keyed JSON documents, so that the last value of each key is the table.

use std::collections::{BTreeMap, HashMap};

use foldline_model::row::Unpack;
use foldline_model::{Datum, Row, render};
use foldline_plan::sink::Findings;
use foldline_plan::table::Table;
use xxhash_rust::xxh3::xxh3_64;

use crate::Changes;

/// A member of a value whose key more than one row has.
const COPIES: &str = "foldline_copies";
const NULL_KEY: &str = "[null]";
/// Findings quote bad records, and one that is too large for a message must not stop the pipeline.
const FINDING_TEXT_BYTES: usize = 32 << 10;

/// The start of a long text, and a hash that keeps it apart from others.
fn cut(text: &str) -> String {
    format!(
        "{}… ({} bytes, {:016x})",
        &text[..text.floor_char_boundary(FINDING_TEXT_BYTES)],
        text.len(),
        xxh3_64(text.as_bytes())
    )
}

pub(crate) struct Encoder {
    pub table: Table,
    /// Without a key of its own, a table's rows are their own keys.
    key: Vec<usize>,
    /// What comes before each column's value.
    members: Vec<String>,
    /// Longer texts are cut.
    text_bytes: usize,
    /// All rows by their keys, unless keys are known to be unique.
    rows: Option<HashMap<Row, BTreeMap<Row, isize>>>,
}

impl Encoder {
    pub fn new(table: Table) -> Encoder {
        let key = if table.key.is_empty() && !table.is_unique {
            (0..table.fields.len()).collect()
        } else {
            table.key.clone()
        };
        let member = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
            format!("{}{}:", if index == 0 { '{' } else { ',' }, serde_json::Value::from(field.name().as_str()))
        };
        Encoder {
            key,
            text_bytes: if Findings::ALL.iter().any(|kind| kind.table().name == table.name) {
                FINDING_TEXT_BYTES
            } else {
                usize::MAX
            },
            members: table.fields.iter().enumerate().map(member).collect(),
            rows: (!table.is_unique).then(HashMap::new),
            table,
        }
    }

    pub fn observes(&self) -> bool {
        self.rows.is_some()
    }

    fn key_of(&self, row: &[u8]) -> Row {
        Row::pack(self.key.iter().filter_map(|&column| Unpack::new(row).nth(column)))
    }

    pub fn observe(&mut self, changes: &Changes) {
        let Some(mut rows) = self.rows.take() else { return };
        for (row, copies) in changes.iter() {
            let (key, row) = (self.key_of(row), Row::new(row));
            let same = rows.entry(key.clone()).or_default();
            let left = same.remove(&row).unwrap_or(0) + copies;
            same.extend((left != 0).then_some((row, left)));
            if same.is_empty() {
                rows.remove(&key);
            }
        }
        self.rows = Some(rows);
    }

    /// Hands over each changed key once, with its value now or `None` if it has gone.
    pub fn encode<E>(
        &self,
        changes: &Changes,
        mut send: impl FnMut(&str, Option<&str>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut value, mut changes) =
            (String::new(), changes.iter().map(|(row, copies)| (self.key_of(row), row, copies)).peekable());
        while let Some((key, row, copies)) = changes.next() {
            let mut now = (copies > 0).then_some((row, 1));
            while let Some((_, row, copies)) = changes.next_if(|next| next.0 == key) {
                now = now.or((copies > 0).then_some((row, 1)));
            }
            if let Some(rows) = &self.rows {
                now = rows.get(&key).and_then(|same| Some((&same.first_key_value()?.0[..], same.values().sum())));
            }
            let types = self.key.iter().map(|&column| self.table.fields[column].data_type());
            let text = match render::key(key.iter().zip(types)) {
                None => if self.key.is_empty() { "[]" } else { NULL_KEY }.into(),
                Some(text) if self.key.len() == 1 && text.trim_start_matches('\\') == NULL_KEY => format!("\\{text}"),
                Some(text) if text.len() > self.text_bytes => cut(&text),
                Some(text) => text,
            };
            let Some((row, copies)) = now else {
                send(&text, None)?;
                continue;
            };
            value.clear();
            for ((member, field), datum) in self.members.iter().zip(&self.table.fields).zip(Unpack::new(row)) {
                value.push_str(member);
                let short = datum
                    .as_bytes()
                    .filter(|text| text.len() > self.text_bytes)
                    .map(|text| cut(&String::from_utf8_lossy(text)));
                render::json(short.as_deref().map_or(datum, Datum::text), field.data_type(), &mut value);
            }
            if copies > 1 {
                value.push_str(&format!(",\"{COPIES}\":{copies}"));
            }
            value.push('}');
            send(&text, Some(&value))?;
        }
        Ok(())
    }
}
