//! The events that a test starts from, with what it leaves out of their envelopes filled in.

use std::collections::HashMap;

use arrow::datatypes::FieldRef;
use foldline_model::Datum;

use super::Pattern;
use crate::Plan;
use crate::aggregate::Aggregate;
use crate::document::{Entry, Section};
use crate::mistake::Problem;

const KEYS: [&str; 5] = ["aggregate", "source", "id", "type", "payload"];
/// The envelope's columns that `id` and `type` give.
const NAMED: [&str; 2] = ["aggregate_id", "event_type"];
/// 2026-01-01T00:00:00Z, in microseconds.
const OCCURRED_AT: i64 = 1_767_225_600_000_000;

#[derive(Debug)]
pub struct Given {
    /// Its position in the plan.
    pub source: usize,
    /// In JSON: the envelope's columns, and `payload`.
    pub record: String,
}

pub(super) struct Reader<'a> {
    plan: &'a Plan,
    /// The highest version so far, by stream and id.
    versions: HashMap<(&'a str, String), i64>,
}

impl<'a> Reader<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Reader { plan, versions: HashMap::new() }
    }

    /// The one that is named, or else the only one that declares the type, or else the only one.
    fn aggregate(&self, entry: Entry, event_type: &str) -> Option<&'a Aggregate> {
        let all = &self.plan.aggregates;
        if let Some(named) = entry.get("aggregate") {
            let unknown = |name: &str| Problem::unknown("aggregate", name, all.iter().map(|own| &own.name));
            return named.parse(|name| all.iter().find(|own| own.name == name).ok_or_else(|| unknown(name)));
        }
        let declares = |own: &&Aggregate| own.events.iter().any(|event| event.name.as_deref() == Some(event_type));
        let problem = match (&all.iter().filter(declares).collect::<Vec<_>>()[..], &all[..]) {
            (&[only], _) | (_, [only]) => return Some(only),
            ([], _) => {
                let types = all.iter().flat_map(|own| &own.events).flat_map(|event| &event.name);
                let problem = Problem::unknown("event", event_type, types);
                Problem::new(problem.message, format!("name its `aggregate` if that is meant; else {}", problem.hint))
            }
            _ => Problem::new(format!("several aggregates declare `{event_type}`"), "add aggregate = \"NAME\""),
        };
        entry.get("type")?.check(Err(problem))
    }

    fn source(&self, entry: Entry, aggregate: &Aggregate) -> Option<usize> {
        let Some(named) = entry.get("source") else { return aggregate.sources.last().copied() };
        let own = aggregate.sources.iter().map(|&source| (source, &self.plan.sources[source].name));
        named.parse(|name| {
            let found = own.clone().find(|own| own.1 == name).map(|own| own.0);
            found.ok_or_else(|| Problem::unknown("source", name, own.map(|own| own.1)))
        })
    }

    /// The version that it has, or that it is given.
    fn version(&mut self, section: &Section, aggregate: &'a Aggregate, id: &str, is_log: bool) -> Option<i64> {
        let key = (aggregate.stream.as_deref().unwrap_or(&aggregate.name), id.to_string());
        let highest = self.versions.entry(key).or_insert(aggregate.first_version - 1);
        let next = highest.saturating_add(1);
        let version = section.get("version").map_or(Some(next), Entry::integer)?;
        match section.get("version") {
            Some(given) if aggregate.by_arrival => {
                given.fail("this source numbers its events as they arrive", "remove `version`")
            }
            Some(given) if is_log && version != next => given.fail(
                format!("the next version is {next}, and the log that commands write has no gap or repeat"),
                "remove `version`",
            ),
            _ => {}
        }
        *highest = version.max(*highest);
        Some(version)
    }

    pub fn read(&mut self, entry: Entry) -> Option<Given> {
        let kind = entry.get("type");
        if kind.is_none() && entry.is_table() {
            entry.fail("`type` is missing", "add it, as in type = \"EVENT_TYPE\"");
        }
        let event_type = kind?.string()?;
        let aggregate = self.aggregate(entry, &event_type)?;
        let source = self.source(entry, aggregate)?;
        let is_log = self.plan.sources[source].is_log;
        let is_kept = |field: &FieldRef| !(is_log && ["recorded_at", "producer"].contains(&field.name().as_str()));
        let columns: Vec<_> =
            self.plan.sources[source].envelope.iter().map(|column| column.field.clone()).filter(is_kept).collect();
        let names = columns.iter().map(|field| field.name().as_str());
        let names: Vec<_> = names.filter(|name| !NAMED.contains(name) && !KEYS.contains(name)).collect();
        let section = entry.section(&[&KEYS[..], &names].concat());
        let id = section.require("id", "id = \"o1\"")?.scalar()?;
        let version = self.version(&section, aggregate, &id, is_log)?;

        let mut envelope = Pattern::read(names.iter().filter_map(|name| section.get(name)).collect(), &columns);
        let rule = |name: Option<&str>| aggregate.events.iter().find(|event| event.name.as_deref() == name);
        let schema = rule(Some(&event_type)).or(rule(None)).and_then(|rule| rule.schema).unwrap_or(1);
        let stream = aggregate.stream.as_deref().unwrap_or(&aggregate.name);
        // The same event, given twice at one version, is a duplicate.
        let event_id = format!("{stream}/{id}/{version}");
        for (name, value) in [
            ("aggregate_id", Datum::text(&id)),
            ("event_type", Datum::text(&event_type)),
            ("version", Datum::Int(version)),
            ("event_id", Datum::text(&event_id)),
            ("schema_version", Datum::Int(schema)),
            ("occurred_at", Datum::Int(OCCURRED_AT)),
            ("stream_type", Datum::text(stream)),
        ] {
            envelope.fill(&columns, name, value);
        }
        let payload = section.get("payload").filter(|own| !own.entries().is_empty()).map_or("{}".into(), Entry::json);
        Some(Given { source, record: format!("{{\"payload\":{payload},{}", &envelope.filled(&columns)[1..]) })
    }
}
