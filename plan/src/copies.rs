//! What a compacted archive depends on of the rules that it was made with. This is part of a stored format.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::FieldRef;
use foldline_model::types;
use serde::{Deserialize, Serialize};

use crate::Plan;
use crate::aggregate::Aggregate;
use crate::declare::loosen;
use crate::document::Entry;
use crate::fingerprint::digest;
use crate::source::envelope::EVENT_ID;

/// A batch of typed copies has this column, in the place of the event ids, and this key in its schema's metadata.
pub const EVENT_HASH: &str = " event hash";

/// How such a batch names the copy of a payload's field. It names an envelope's columns as the envelope does.
pub fn name_of(field: &FieldRef) -> String {
    format!("payload.{} {}", field.name(), types::name(field.data_type()))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    /// A digest of what decides a record's aggregate and version, and so its place in the archive.
    pub order: String,
    /// A digest of all that turns a record into an envelope.
    envelope: String,
    /// The envelope's columns, and for each rule the payload's fields.
    columns: BTreeSet<String>,
    fields: BTreeMap<String, BTreeSet<String>>,
    /// Whether anything reads the event ids themselves.
    #[serde(skip)]
    pub reads_ids: bool,
}

impl Copies {
    pub(crate) fn of(entry: Entry, plan: &Plan, index: usize) -> Copies {
        let (source, mut fields) = (&plan.sources[index], BTreeMap::<_, BTreeSet<_>>::new());
        for aggregate in plan.readers_of(index) {
            let declared: BTreeSet<_> = aggregate.events.iter().filter_map(|event| event.name.as_ref()).collect();
            for event in &aggregate.events {
                let rule =
                    format!("{} {}", aggregate.name, event.name.clone().unwrap_or(format!("* but {declared:?}")));
                fields.entry(rule).or_default().extend(event.read.iter().map(name_of));
            }
        }
        let reading = digest(entry, &["filter", "versions", "format", "delimiter", "columns"]);
        let place =
            entry.get("envelope").map(|own| digest(own, &["aggregate_id", "version"])).unwrap_or(digest(entry, &[]));
        let reads_id = |aggregate: &Aggregate| {
            let mut exprs = aggregate.events.iter().flat_map(|event| event.fold_exprs());
            aggregate.envelope_read().any(|column| column == EVENT_ID)
                || exprs.any(|expr| expr.columns().contains(&EVENT_ID))
        };
        Copies {
            order: format!("{reading} {place}"),
            envelope: format!(
                "{} {} {}",
                digest(entry, &["envelope"]),
                source.first_version,
                source.needs_schema_version
            ),
            columns: source.envelope_read().map(|column| source.envelope[column].field.name().clone()).collect(),
            fields,
            reads_ids: plan.readers_of(index).any(reads_id),
        }
    }

    /// Whether copies that were made as `stored` says give these rules all that they read.
    pub fn are_in(&self, stored: &Copies) -> bool {
        let is_copied = |(rule, fields): (&String, &BTreeSet<String>)| {
            fields.is_empty() || stored.fields.get(rule).is_some_and(|stored| fields.is_subset(stored))
        };
        (&self.order, &self.envelope) == (&stored.order, &stored.envelope)
            && self.columns.is_subset(&stored.columns)
            && self.fields.iter().all(is_copied)
    }

    /// Whether a batch of copies needs the column of this name.
    pub fn reads(&self, name: &str) -> bool {
        match name {
            EVENT_HASH => true,
            "event_id" => self.reads_ids,
            _ => self.columns.contains(name) || self.fields.values().any(|fields| fields.contains(name)),
        }
    }
}

impl Plan {
    pub fn readers_of(&self, source: usize) -> impl Iterator<Item = &Aggregate> {
        self.aggregates.iter().filter(move |aggregate| aggregate.sources.contains(&source))
    }

    /// The payload's fields that the rules read of a source, as a batch of copies has them.
    pub fn copied_fields(&self, source: usize) -> Vec<FieldRef> {
        let read = self.readers_of(source).flat_map(|aggregate| &aggregate.events).flat_map(|event| &event.read);
        let named: BTreeMap<_, _> = read.map(|field| (name_of(field), loosen(field).data_type().clone())).collect();
        named.into_iter().map(|(name, data_type)| types::field(name, data_type)).collect()
    }
}
