//! Writes what has been found as a pipeline file.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use foldline_model::types::{self, MAX_PRECISION};
use foldline_plan::authoring::spell::{identifier, key, string};

use super::envelope::Envelope;
use super::events::{EventType, Events};
use super::names;
use super::shape::{Kind, Shape};
use crate::report::{count, printable};

/// Fields beyond these are declared, and kept out of the state.
const STATE_COLUMNS: usize = 60;
const LAST_EVENT: &str = "last_event";
const LAST_AT: &str = "last_event_at";
/// The event with which Debezium deletes a row.
const DELETE: &str = "d";

pub struct Draft<'a> {
    pub name: &'a str,
    /// The source's keys that say where its files are and how they are read.
    pub source: &'a str,
    pub envelope: &'a Envelope,
    pub events: &'a Events,
}

/// A column of the state that a field feeds.
struct Column<'a> {
    name: String,
    field: &'a str,
    declared: String,
    /// The type of event whose amounts it adds up. Without one it has the field's latest value.
    sums: Option<&'a str>,
}

/// Those that it has had a value for.
fn fields(event: &EventType) -> impl Iterator<Item = &(String, Shape)> {
    event.payload.members.iter().filter(|own| own.1.count > 0)
}

/// What a reader should know about a field's type.
fn doubt(name: &str, shape: &Shape) -> Option<String> {
    let example = shape.example.as_deref().map(printable).filter(|_| shape.kind == Kind::Text);
    let is_figures = |text: &String| {
        text.contains(|own: char| own.is_ascii_digit())
            && text.contains([',', '.', '/'])
            && text.chars().filter(|own| own.is_alphabetic()).count() <= 3 * usize::from(names::is_amount(name))
    };
    match example {
        _ if shape.scalar_type(name) == Some(DataType::Float64) => {
            Some("too many digits for a decimal; round() it".into())
        }
        Some(text) if is_figures(&text) || shape.digits > 0 => Some(format!("{text:?} is no plain number or ISO time")),
        _ => None,
    }
}

impl<'a> Draft<'a> {
    /// After the column with its id, as `order` is for `order_id`.
    fn aggregate(&self) -> String {
        let column = self.envelope.id.last().map(|name| names::snake(name)).unwrap_or_default();
        let stem = column.strip_suffix("id").unwrap_or_default().trim_end_matches('_');
        let is_general = stem.is_empty() || ["aggregate", "stream", "uu"].iter().any(|own| stem.ends_with(own));
        if is_general || !stem.starts_with(char::is_alphabetic) { "entity" } else { stem }.into()
    }

    fn state(&self) -> Vec<Column<'a>> {
        let (events, mut columns) = (self.events, Vec::new());
        for event in events.types.iter().filter(|_| !self.envelope.is_change) {
            for (field, _) in fields(event).filter(|own| names::adds_up(&own.0)) {
                let data_type = match events.shared_type(field) {
                    Some(DataType::Decimal128(_, places)) => DataType::Decimal128(MAX_PRECISION, places),
                    Some(types::BIGINT) => types::BIGINT,
                    _ => continue,
                };
                let (name, declared) = (format!("{} {field}", event.name), types::name(&data_type) + " default 0");
                columns.push(Column { name, field, declared, sums: Some(&event.name) });
            }
        }
        let summed: HashSet<_> = columns.iter().map(|column| column.field).collect();
        for (field, _) in events.all.members.iter().filter(|own| own.1.count > 0 && !summed.contains(own.0.as_str())) {
            let declared = events.shared_type(field).map(|data_type| types::name(&data_type));
            columns.extend(declared.map(|declared| Column { name: field.clone(), field, declared, sums: None }));
        }
        columns.truncate(STATE_COLUMNS);
        let mut used: HashSet<_> = ["", "aggregate_id", "version", LAST_EVENT, LAST_AT].map(String::from).into();
        for column in &mut columns {
            let name = names::snake(&column.name);
            let mut choices = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
            column.name = choices.find(|name| used.insert(name.clone())).unwrap_or_default();
        }
        columns
    }

    fn rule(&self, aggregate: &str, event: &EventType, state: &[Column], lines: &mut Vec<String>) {
        lines.push(format!("\n# {} in the sample.", count(event.payload.objects, "event", "events")));
        if event.schema > 1 {
            lines.push("# Fields are those of all its schemas together; upcast.N would turn one into the next.".into());
        }
        lines.push(format!("[aggregates.{aggregate}.events.{}]", key(&event.name)));
        if self.envelope.is_change && event.name == DELETE {
            return lines.push("delete = \"true\"".into());
        }
        lines.extend((event.schema > 1).then(|| format!("schema = {}", event.schema)));
        if event.payload.is_map {
            lines.push("# It has more fields than these.".into());
        }
        for (name, shape) in fields(event) {
            let declared = self.events.shared_type(name).map_or_else(|| shape.declared(name), |own| types::name(&own));
            let declared = string(&(declared + shape.null_among(event.payload.objects)));
            let doubt = doubt(name, shape).map(|doubt| format!("  # {doubt}")).unwrap_or_default();
            lines.push(match shape.is_readable() {
                true => format!("fields.{} = {declared}{doubt}", key(name)),
                false => format!(
                    "# {:?} is left out: it is not UTF-8, or its name is blank, padded or given twice.",
                    printable(name)
                ),
            });
        }
        lines.push(format!("set.{LAST_EVENT} = \"event_type\""));
        lines.extend(self.envelope.has_time.then(|| format!("set.{LAST_AT} = \"occurred_at\"")));
        for Column { name, field, sums, .. } in state.iter().filter(|own| own.sums.is_none_or(|own| own == event.name))
        {
            let Some((_, shape)) = fields(event).find(|own| own.0 == *field) else { continue };
            let (old, new) = (format!("state.{}", identifier(name)), format!("payload.{}", identifier(field)));
            let value = match (sums, shape.count < event.payload.objects && !self.envelope.is_change) {
                (Some(_), true) => format!("{old} + coalesce({new}, 0)"),
                (Some(_), false) => format!("{old} + {new}"),
                (None, true) => format!("coalesce({new}, {old})"),
                (None, false) => new,
            };
            lines.push(format!("set.{} = {}", key(name), string(&value)));
        }
    }

    pub fn text(&self) -> String {
        let (Draft { name, source, envelope, events }, stem, state) = (self, self.aggregate(), self.state());
        let (aggregate, sample) = (key(&stem), count(events.all.objects, "event", "events"));
        let mut lines = vec![
            format!("# Drafted by `foldline init` from {sample}. The types fit those: a field that none of them"),
            "# lacks is required, and a decimal has the places that were seen. Later events may differ.".into(),
            format!("name = {}\n", string(name)),
        ];
        lines.extend(envelope.notes.iter().map(|note| format!("# {note}")));
        lines.push(format!("[sources.events]\n{source}"));
        match envelope.first_version {
            None => lines.push("versions = \"arrival\"".into()),
            Some(1) => {}
            Some(first) => lines.push(format!("first_version = {first}")),
        }
        if !envelope.formulas.is_empty() {
            lines.push("\n# Guessed from the columns' names and values.\n[sources.events.envelope]".into());
            lines.extend(envelope.formulas.iter().map(|(column, formula)| format!("{column} = {}", string(formula))));
        }

        let table = string(&format!("{stem}_summary"));
        lines.push(format!("\n[aggregates.{aggregate}]\nfrom = [\"events\"]\ntable = {table}"));
        lines.push(
            "\n# A proposal: the sum of each event's amounts, and the latest value of each other plain field.".into(),
        );
        lines.push(format!("[aggregates.{aggregate}.state]\n{LAST_EVENT} = \"text\""));
        lines.extend(envelope.has_time.then(|| format!("{LAST_AT} = \"timestamp\"")));
        lines.extend(state.iter().map(|column| format!("{} = {}", key(&column.name), string(&column.declared))));
        events.types.iter().for_each(|event| self.rule(&aggregate, event, &state, &mut lines));
        if events.types.iter().all(|event| event.name != "*") {
            lines.push(format!(
                "\n# Any other type is poison. This would pass them over:\n# [aggregates.{aggregate}.events.\"*\"]"
            ));
        }

        let applied = identifier(&format!("{stem}_events"));
        let counts = format!("SELECT event_type, count(*) AS events FROM {applied} GROUP BY event_type");
        lines.push(format!("\n[views]\nevent_counts = {}", string(&counts)));
        lines.push(format!("\n[sinks.lake]\ntype = \"parquet\"\nurl = {}\n", string(&format!("{name}-tables"))));
        lines.join("\n")
    }
}
