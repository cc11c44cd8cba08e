//! Gives messages the columns that an envelope reads: members of the value, and attributes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch};
use arrow::datatypes::Schema;
use foldline_model::json::member_names;
use foldline_model::records::{Flaw, Form, Records};
use foldline_model::types;
use foldline_plan::kafka::{Attribute, DECODED};
use foldline_plan::source::{Medium, Source};
use foldline_stores::Patience;

use super::registry::{Decoded, Registry};
use crate::SourceError;
use crate::cells::json::Json;
use crate::cells::{self, Cells, Parser};

pub(crate) struct Expander {
    members: Json,
    registry: Option<Registry>,
    attributes: Vec<Attribute>,
    /// Whether a value that is no JSON object still has an envelope, and so is left to its rule.
    is_envelope_apart: bool,
}

impl Expander {
    pub fn new(Source { needs, medium, .. }: &Source, patience: &Patience) -> Expander {
        let registry = if let Medium::Kafka(topics) = medium { topics.registry.as_ref() } else { None };
        let members: Vec<_> =
            needs.columns.iter().filter(|name| Attribute::of_column(name).is_none()).cloned().collect();
        Expander {
            members: Json::new(&members),
            registry: registry.map(|place| Registry::new(place, patience)),
            attributes: needs.columns.iter().filter_map(|name| Attribute::of_column(name)).collect(),
            is_envelope_apart: needs.whole_record && needs.required.iter().all(|requirement| !requirement.vital),
        }
    }

    pub fn form(&self) -> Form {
        Form::Message {
            shows_all: self
                .attributes
                .iter()
                .any(|attribute| matches!(attribute, Attribute::Key | Attribute::Header(_))),
        }
    }

    fn attribute(records: &Records, attribute: &Attribute) -> ArrayRef {
        let (rows, positions) = (0..records.batch.num_rows(), |row| records.position(row));
        match attribute {
            Attribute::Topic => Arc::new(BinaryArray::from_iter_values(rows.map(|row| &records.origin_of(row).1.file))),
            Attribute::Partition => {
                Arc::new(rows.map(|row| i64::from(positions(row).partition)).collect::<Int64Array>())
            }
            Attribute::Offset => Arc::new(rows.map(|row| positions(row).number as i64).collect::<Int64Array>()),
            Attribute::Timestamp => records.batch.column(0).clone(),
            Attribute::Key => records.batch.column(1).clone(),
            // Of several headers with one name the last counts, as in Kafka's own clients.
            Attribute::Header(name) => {
                let headers = records.batch.column(2).as_list::<i32>();
                let (parts, offsets) = (headers.values().as_struct(), headers.offsets());
                let (names, values) = (parts.column(0).as_string::<i32>(), parts.column(1).as_binary::<i32>());
                let value = |row: usize| {
                    let own = (offsets[row] as usize..offsets[row + 1] as usize)
                        .rfind(|&index| names.value(index) == name)?;
                    values.is_valid(own).then(|| values.value(own))
                };
                Arc::new(rows.map(value).collect::<BinaryArray>())
            }
        }
    }

    /// `None` without a registry.
    pub(super) fn decode(&self, sent: &BinaryArray) -> Result<Option<Decoded>, SourceError> {
        self.registry.as_ref().map(|registry| registry.to_json(sent)).transpose()
    }

    pub fn expand(&self, records: Records) -> Result<Records, SourceError> {
        let sent = records.batch.column(3).as_binary::<i32>();
        let (decoded, failures) = self.decode(sent)?.unzip();
        let values = decoded.as_ref().unwrap_or(sent);
        let bytes = values.value_offsets()[values.len()] - values.value_offsets()[0];
        let mut cells = Cells::new(&self.members, values.len(), bytes as usize);
        self.members.parse(&mut values.iter().map(|value| value.unwrap_or(b"null")), &mut cells);
        let (mut columns, mut flaws) = cells.finish();
        let mut failures: std::collections::HashMap<_, _> = failures.into_iter().flatten().collect();
        for (row, flaw) in flaws.iter_mut().filter(|(row, _)| values.value(*row as usize).starts_with(&[0])) {
            let lacking = || "it is not JSON; for Avro in Confluent's wire format, give the source a `registry`".into();
            *flaw = Flaw::Unreadable(failures.remove(&(*row as usize)).unwrap_or_else(lacking));
        }
        if self.is_envelope_apart {
            let is_other = |value: &[u8]| member_names(value).is_none();
            flaws.retain(|(row, flaw)| matches!(flaw, Flaw::Tombstone) || !is_other(values.value(*row as usize)));
        }

        let mut fields: Vec<_> = cells::fields(&self.members).collect();
        for attribute in &self.attributes {
            let column = columns.push_mut(Expander::attribute(&records, attribute));
            fields.push(types::field(attribute.column(), column.data_type().clone()));
        }
        if let Some(decoded) = decoded {
            fields.push(types::field(DECODED, decoded.data_type().clone()));
            columns.push(Arc::new(decoded));
        }
        fields.extend(records.batch.schema_ref().fields().iter().cloned());
        columns.extend_from_slice(records.batch.columns());
        let unreadable = |error: arrow::error::ArrowError| SourceError::Unreadable {
            file: records.origin.file.clone(),
            cause: error.to_string(),
        };
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).map_err(unreadable)?;
        Ok(Records { batch, flaws, ..records })
    }
}
