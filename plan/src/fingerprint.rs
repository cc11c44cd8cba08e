//! Digests of a pipeline's rules, by which a checkpoint tells whether it was made with them.
//!
//! They are taken from the file's words, so they do not depend on how a release compiles those.
//! Comments, layout, letter case in SQL, and where data is read from or written to play no part.

use std::collections::{BTreeMap, BTreeSet};

use foldline_model::types::fold_case;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::document::{Entry, Section};
use crate::sql;

/// Tables whose order of keys shapes what is stored.
const ORDERED: [&str; 5] = ["state", "fields", "columns", "key", "children"];
/// Keys whose strings are not SQL.
const VERBATIM: [&str; 4] = ["from", "delimiter", "table", "fold"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Everything but the rules of events, by the name of its section.
    sections: BTreeMap<String, String>,
    /// By aggregate and type of event.
    events: BTreeMap<String, BTreeMap<String, EventPrint>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct EventPrint {
    rule: String,
    schema: Option<i64>,
    upcasts: BTreeMap<i64, String>,
}

/// The rules that applied events have gone through, by aggregate and type of event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage(pub BTreeMap<String, BTreeMap<String, Used>>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Used {
    /// The lowest and the highest.
    pub schemas: (i64, i64),
    /// For the rule `*`: the types that it took. `*` among them stands for any.
    pub types: BTreeSet<String>,
}

impl Used {
    /// How many types are remembered by name.
    pub const TYPES: usize = 1000;
}

impl Usage {
    pub fn add(&mut self, other: Usage) {
        for (aggregate, events) in other.0 {
            let known = self.0.entry(aggregate).or_default();
            for (event, used) in events {
                let known = known.entry(event).or_insert_with(|| used.clone());
                known.schemas = (known.schemas.0.min(used.schemas.0), known.schemas.1.max(used.schemas.1));
                known.types.extend(used.types);
                if known.types.len() > Used::TYPES {
                    known.types = ["*".into()].into();
                }
            }
        }
    }
}

fn spell(entry: Entry) -> String {
    if entry.is_table() {
        let mut parts: Vec<_> = entry
            .entries()
            .into_iter()
            .map(|entry| format!("{:?}={}", entry.name.to_lowercase(), spell(entry)))
            .collect();
        if !ORDERED.contains(&entry.name) {
            parts.sort();
        }
        format!("{{{}}}", parts.join(","))
    } else if entry.is_list() {
        format!("[{}]", entry.list().into_iter().map(spell).collect::<Vec<_>>().join(","))
    } else {
        let text = entry.scalar().unwrap_or_default();
        format!("{:?}", sql::words(&text).filter(|_| !VERBATIM.contains(&entry.name)).unwrap_or(text))
    }
}

fn hash(text: &str) -> String {
    format!("{:032x}", xxh3_128(text.as_bytes()))
}

/// Of those of a table's `keys` that are given and not empty.
pub(crate) fn digest(entry: Entry, keys: &[&str]) -> String {
    let given = keys.iter().filter_map(|key| Some((key, spell(entry.get(key)?))));
    hash(&given.filter(|(_, text)| text != "{}").map(|(key, text)| format!("{key}={text};")).collect::<String>())
}

impl Fingerprint {
    /// `plan` has been read from `root` without a mistake.
    pub(crate) fn read(root: &Section, plan: &crate::Plan) -> Fingerprint {
        let mut print = Fingerprint::default();
        let mut add =
            |kind: &str, entry: Entry, digest| print.sections.insert(format!("{kind}.{}", entry.name), digest);
        for (entry, source) in root.entries("sources").into_iter().zip(&plan.sources) {
            // A rejected record keeps only the columns that were read.
            let read = source.envelope.iter().filter(|column| column.used && column.formula.is_none());
            let read: Vec<_> = read.map(|column| column.field.name().as_str()).collect();
            let keys = digest(
                entry,
                &[
                    "type",
                    "filter",
                    "envelope",
                    "format",
                    "delimiter",
                    "columns",
                    "encoding",
                    "decimal",
                    "dates",
                    "epoch",
                ],
            );
            add("sources", entry, hash(&format!("{keys} {} {}", source.first_version, read.join(" "))));
        }
        let is_idle =
            |entry: &Entry| plan.views.iter().any(|view| view.is_idle && view.table.name == fold_case(entry.name));
        for entry in root.entries("views").into_iter().filter(|entry| !is_idle(entry)) {
            let (sql, key) = if entry.is_table() { (entry.get("sql"), entry.get("key")) } else { (Some(entry), None) };
            add("views", entry, hash(&sql.into_iter().chain(key).map(spell).collect::<String>()));
        }
        root.entries("tables")
            .into_iter()
            .for_each(|entry| drop(add("tables", entry, digest(entry, &["columns", "sink", "table"]))));
        for entry in root.entries("reconcile") {
            if plan.reconciliations.iter().any(|each| each.name == entry.name) {
                add("reconcile", entry, digest(entry, &["expected", "actual", "key", "tolerance"]));
            }
        }
        for (entry, aggregate) in root.entries("aggregates").into_iter().zip(&plan.aggregates) {
            let stream = aggregate.stream.as_deref().unwrap_or_default();
            add("aggregates", entry, digest(entry, &["from", "table", "where", "state", "children", "fold"]) + stream);
        }
        for (entry, aggregate) in root.entries("aggregates").into_iter().zip(&plan.aggregates) {
            let events = entry.get("events").into_iter().flat_map(Entry::entries);
            let events = events.zip(&aggregate.events).map(|(entry, event)| {
                let upcasts = entry.get("upcast").into_iter().flat_map(Entry::entries);
                let upcasts = upcasts.filter_map(|upcast| Some((upcast.name.parse().ok()?, hash(&spell(upcast)))));
                let rule = digest(entry, &["fields", "require", "set", "delete"]);
                (entry.name.into(), EventPrint { rule, schema: event.schema, upcasts: upcasts.collect() })
            });
            print.events.insert(entry.name.into(), events.collect());
        }
        for aggregate in &plan.aggregates[root.entries("aggregates").len()..] {
            print.sections.insert(format!("aggregates.{}", aggregate.name), crate::saga::streams::RULES.into());
        }
        print
    }

    pub fn has_source(&self, name: &str) -> bool {
        self.sections.contains_key(&format!("sources.{name}"))
    }

    /// Of everything that one aggregate's state depends on.
    pub fn of_aggregate(&self, name: &str) -> String {
        hash(&serde_json::json!([self.sections.get(&format!("aggregates.{name}")), self.events.get(name)]).to_string())
    }

    /// The sections in which these rules differ from `earlier` in a way that the events applied so far would show.
    pub fn conflicts(&self, earlier: &Fingerprint, usage: &Usage) -> Vec<String> {
        let names: BTreeSet<_> = self.sections.keys().chain(earlier.sections.keys()).collect();
        let mut conflicts: Vec<_> =
            names.into_iter().filter(|name| self.sections.get(*name) != earlier.sections.get(*name)).cloned().collect();
        for (aggregate, events) in &usage.0 {
            let (Some(now), Some(then)) = (self.events.get(aggregate), earlier.events.get(aggregate)) else { continue };
            let section = |event: &String| format!("aggregates.{aggregate}.events.{event}");
            for (event, Used { schemas: (lowest, highest), types }) in events {
                let is_same = now.get(event).zip(then.get(event)).is_some_and(|(now, then)| {
                    now.rule == then.rule
                        && now.upcasts.range(lowest..).eq(then.upcasts.range(lowest..))
                        && now.schema.is_none_or(|schema| schema >= *highest && then.schema.is_some())
                });
                conflicts.extend((!is_same).then(|| section(event)));
                let is_taken_over =
                    |name: &&String| !then.contains_key(*name) && (types.contains(*name) || types.contains("*"));
                conflicts.extend(now.keys().filter(is_taken_over).map(section));
            }
        }
        conflicts
    }
}
