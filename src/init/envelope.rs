//! Finds the envelope among the sample's columns: by their names, and then by whether their values can be meant.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use foldline_plan::authoring::spell;

use super::names;
use super::shape::{Kind, Shape};
use super::value::Value;
use crate::report::printable;

/// A column, and perhaps the members that lead into it.
pub type Path = Vec<String>;

/// What the user has said of the columns.
#[derive(clap::Args)]
pub struct Hints {
    /// The column with the aggregate's id, as in order_id or data.order_id [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    id: Option<String>,
    /// The column with the event's type [default: guessed]
    #[arg(long = "type", value_name = "COLUMN")]
    kind: Option<String>,
}

#[derive(Default)]
pub struct Envelope {
    /// Those that are not the column of their own name, each with its SQL.
    pub formulas: Vec<(&'static str, String)>,
    pub id: Path,
    pub event_type: Option<Path>,
    pub schema_version: Option<Path>,
    /// `None` is the record, without the columns that are `taken`.
    pub payload: Option<Path>,
    pub taken: Vec<Path>,
    /// `None` numbers events as they arrive.
    pub first_version: Option<i64>,
    pub has_time: bool,
    /// Whether the records are changes of rows, as Debezium writes them.
    pub is_change: bool,
    pub notes: Vec<String>,
}

/// The type of all events, where no column has one.
pub const ONLY_TYPE: &str = "Event";

struct Finder<'a> {
    /// Of all records, and the first of those.
    shape: &'a Shape,
    first: &'a [Value],
    found: Envelope,
}

pub fn sql(path: &[String]) -> String {
    path.iter().map(|name| spell::identifier(name)).collect::<Vec<_>>().join(".")
}

fn shown(path: &[String]) -> String {
    format!("`{}`", printable(&path.join(".")))
}

fn inside(parent: &[String], name: &str) -> Path {
    [parent, &[name.into()]].concat()
}

impl<'a> Finder<'a> {
    fn at(&self, path: &[String]) -> Option<&'a Shape> {
        path.iter().try_fold(self.shape, |shape, name| shape.member(name))
    }

    fn is_usual(&self, count: u64) -> bool {
        2 * count > self.shape.objects
    }

    fn is_name(&self, shape: &Shape) -> bool {
        matches!(shape.kind, Kind::Text | Kind::Number) && self.is_usual(shape.count - shape.objects)
    }

    /// The members of the object at `parent` that nothing has taken.
    fn members(&self, parent: &[String]) -> Vec<(Path, &'a Shape)> {
        let members = self.at(parent).into_iter().flat_map(|shape| &shape.members);
        let all = members.map(|(name, shape)| (inside(parent, name), shape));
        all.filter(|own| !self.found.taken.contains(&own.0) && own.1.is_readable()).collect()
    }

    /// The columns that have one of `names`, the likeliest first, and then such members of the metadata.
    fn named(&self, names: &str) -> Vec<(Path, &'a Shape)> {
        let within = |parent: &[String], names: &str| {
            let members = self.members(parent);
            let having = |name| members.iter().filter(move |own| names::plain(&own.0[parent.len()]) == name).cloned();
            names.split_whitespace().flat_map(having).collect::<Vec<_>>()
        };
        let metadata = within(&[], names::METADATA);
        within(&[], names).into_iter().chain(metadata.iter().flat_map(|own| within(&own.0, names))).collect()
    }

    fn find(&self, names: &str, fits: impl Fn(&Path, &Shape) -> bool) -> Option<Path> {
        self.named(names).into_iter().find(|own| fits(&own.0, own.1)).map(|own| own.0)
    }

    fn take_as(&mut self, column: &'static str, path: &Path, formula: String) {
        if *path != [column] || formula != sql(path) {
            self.found.formulas.push((column, formula));
        }
        self.found.taken.push(path.clone());
    }

    /// Without a `path`, a column of that name must not be read for it.
    fn take(&mut self, column: &'static str, path: Option<Path>) -> Option<Path> {
        match &path {
            Some(path) => self.take_as(column, path, sql(path)),
            None => self.found.formulas.extend(self.shape.member(column).map(|_| (column, "NULL".into()))),
        }
        path
    }

    fn columns(&self) -> String {
        self.shape.members.iter().map(|own| printable(&own.0)).collect::<Vec<_>>().join(", ")
    }

    fn given(&self, name: &str) -> Result<Path, String> {
        let name = name.trim().to_lowercase();
        let paths = [vec![name.clone()], name.split('.').map(String::from).collect()];
        let path = paths.into_iter().find(|path| self.at(path).is_some_and(|own| own.scalar_type(&name).is_some()));
        path.ok_or_else(|| format!("no column `{name}` has plain values; the columns are: {}", self.columns()))
    }

    /// Whether each value belongs to one record, which may have been delivered again.
    fn tells_apart(&self, path: &Path, same: impl Fn(&Value) -> u64) -> bool {
        let pairs: HashSet<_> = self.first.iter().map(|record| (record.at(path).text(), same(record))).collect();
        10 * pairs.iter().map(|pair| pair.0).collect::<HashSet<_>>().len() > 9 * pairs.len()
    }

    /// Of the columns that are named like an id, the first whose values come again; or else the first.
    fn likely_id(&self) -> Option<Path> {
        let payload = self.found.payload.iter().flat_map(|payload| self.members(payload));
        let mut all: Vec<_> = self.members(&[]).into_iter().chain(payload).collect();
        all.retain(|(path, shape)| {
            let name = names::plain(&path[path.len() - 1]);
            let is_traced = [names::CORRELATION_ID, names::CAUSATION_ID, "eventid"].contains(&name.as_str());
            names::is_code(&name)
                && ["id", "key"].iter().any(|end| name.ends_with(end))
                && !is_traced
                && self.is_name(shape)
        });
        let hasher = RandomState::new();
        all.sort_by_cached_key(|own| (self.tells_apart(&own.0, |record| hasher.hash_one(record)), !own.1.count));
        all.into_iter().next().map(|own| own.0)
    }

    /// The first version, if the column counts each aggregate's events one by one.
    fn first_version(&self, path: &Path, content: impl Fn(&Value) -> u64) -> Option<i64> {
        let mut streams = HashMap::<_, BTreeSet<(i64, u64)>>::new();
        for record in self.first {
            let version = record.at(path).integer();
            let stream = streams.entry(record.at(&self.found.id).text()).or_default();
            stream.extend(version.map(|version| (version, content(record))));
        }
        let steps = streams.values().flat_map(|own| own.iter().zip(own.iter().skip(1)));
        let steps: Vec<_> = steps.map(|(before, after)| after.0.checked_sub(before.0) == Some(1)).collect();
        let firsts: Vec<_> = streams.values().filter_map(|own| Some(own.first()?.0)).collect();
        let starting = |version| firsts.iter().filter(|first| **first == version).count();
        let counts = match steps.len() {
            0 => 2 * (starting(0) + starting(1)) > firsts.len() || *path == ["version"],
            all => 2 * steps.iter().filter(|is_one| **is_one).count() >= all,
        };
        (counts && !firsts.is_empty()).then(|| i64::from(starting(0) == 0))
    }

    fn find_order(&mut self) {
        let (hasher, event_type) = (RandomState::new(), self.found.event_type.clone().unwrap_or_default());
        let (id, payload) = (self.found.id.clone(), self.found.payload.clone().unwrap_or_default());
        let content = |record: &Value| hasher.hash_one([record.at(&id), record.at(&event_type), record.at(&payload)]);
        let event_id = self.find(names::EVENT_ID, |path, own| self.is_name(own) && self.tells_apart(path, content));
        let has_ids = self.take("event_id", event_id).is_some();

        let versions = self.named(names::VERSION).into_iter().filter(|own| self.is_usual(own.1.count));
        let versions: Vec<_> = versions.map(|own| (self.first_version(&own.0, content), own.0)).collect();
        if let Some((first, path)) = versions.iter().find(|own| own.0.is_some()) {
            self.found.first_version = *first;
            self.take("version", Some(path.clone()));
            return;
        }
        self.found.notes.push(match versions.first() {
            Some((_, path)) => {
                format!("{} does not count each aggregate's events one by one, so it is no version.", shown(path))
            }
            None => "No column looks like a version.".into(),
        });
        self.found.notes.push("Events are numbered as they arrive, so the files must have them in their order.".into());
        if !has_ids {
            self.found.notes.push("They have no ids either, so one that is delivered twice counts twice.".into());
        }
    }

    fn find_time(&mut self, column: &'static str, names: &str) -> bool {
        let unit = |own: &Shape| {
            let units = [(9..=10, "seconds"), (12..=13, "millis"), (15..=16, "micros")];
            units.into_iter().find(|unit| own.is_whole() && unit.0.contains(&own.digits)).map(|unit| unit.1)
        };
        let all = self.named(names);
        let found = all.iter().find(|own| matches!(own.1.kind, Kind::Date | Kind::Time) || unit(own.1).is_some());
        match found.map(|own| (&own.0, unit(own.1))) {
            Some((path, Some(unit))) => {
                self.found.notes.push(format!("{} is taken for {unit} since 1970.", shown(path)));
                self.take_as(column, path, format!("to_timestamp_{unit}(CAST({} AS BIGINT))", sql(path)));
            }
            found => drop(self.take(column, found.map(|own| own.0.clone()))),
        }
        if let (None, Some((path, own))) = (found, all.iter().find(|own| own.1.count > 0)) {
            let example = own.example.as_deref().map(|text| format!(", as in {:?}", printable(text)));
            self.found.notes.push(format!(
                "{} is not ISO 8601{}: set {column} with to_timestamp(COLUMN, FORMAT) in the envelope.",
                shown(path),
                example.unwrap_or_default()
            ));
        }
        found.is_some()
    }

    fn find_schema(&mut self) {
        let is_schema = |record: &Value, path: &Path| {
            let value = record.at(path);
            matches!(value, Value::Null) || value.integer().is_some_and(|number| (1..100).contains(&number))
        };
        let fits = |path: &Path, own: &Shape| own.count > 0 && self.first.iter().all(|record| is_schema(record, path));
        self.found.schema_version = match self.find(names::SCHEMA_VERSION, fits) {
            Some(path) if self.at(&path).is_some_and(|own| own.count < self.shape.objects) => {
                self.take_as("schema_version", &path, format!("coalesce(CAST({} AS BIGINT), 1)", sql(&path)));
                Some(path)
            }
            path => self.take("schema_version", path),
        };
    }

    /// Debezium's events, with a schema around them or without.
    fn find_changes(&mut self, hints: &Hints) -> Result<bool, String> {
        let has_changes =
            |parent: &Path| ["before", "after", "op"].iter().all(|own| self.at(&inside(parent, own)).is_some());
        let Some(parent) = [vec![], vec!["payload".to_string()]].into_iter().find(has_changes) else {
            return Ok(false);
        };
        let [before, after, op, time] = ["before", "after", "op", "ts_ms"].map(|name| inside(&parent, name));
        let columns = self.members(&after);
        let key = columns.iter().find(|own| own.0[after.len()] == "id").or(columns.first()).map(|own| own.0.clone());
        let given = hints.id.as_ref().map(|name| self.given(name)).transpose()?;
        let Some(id) = given.or(key).filter(|id| id.starts_with(&after) && hints.kind.is_none()) else {
            return Ok(false);
        };
        let old = [&before, &id[after.len()..]].concat();
        self.take_as("aggregate_id", &id, format!("coalesce({}, {})", sql(&id), sql(&old)));
        self.found.event_type = self.take("event_type", Some(op));
        self.found.payload = self.take("payload", Some(after));
        self.found.has_time = self.at(&time).is_some_and(Shape::is_whole);
        if self.found.has_time {
            self.take_as("occurred_at", &time, format!("to_timestamp_millis(CAST({} AS BIGINT))", sql(&time)));
        }
        self.found.notes.push(format!("These look like Debezium's changes of rows, whose key is {}.", shown(&id)));
        (self.found.id, self.found.is_change) = (id, true);
        Ok(true)
    }

    fn find_events(&mut self, hints: &Hints) -> Result<(), String> {
        let [id, event_type] =
            [&hints.id, &hints.kind].map(|name| name.as_ref().map(|name| self.given(name)).transpose());
        let (id, event_type) = (id?, event_type?);
        self.found.taken.extend(id.iter().chain(&event_type).cloned());
        let payload = self.find(names::PAYLOAD, |_, own| 2 * own.objects > own.count);
        match &payload {
            Some(path) => self.take_as("payload", path, sql(path)),
            None => self.found.formulas.push(("payload", "*".into())),
        }
        self.found.payload = payload;

        let named = id.or_else(|| self.find(names::AGGREGATE_ID, |_, own| self.is_name(own)));
        let Some(id) = named.clone().or_else(|| self.likely_id()) else {
            let hint = "name it with --id COLUMN; a CSV file must start with its header";
            return Err(format!(
                "no column looks like an aggregate's id; the columns are: {}\n  hint: {hint}",
                self.columns()
            ));
        };
        if named.is_none() {
            self.found.notes.push(format!("{} is only a guess at the aggregate's id; --id names another.", shown(&id)));
        }
        self.take_as("aggregate_id", &id, sql(&id));
        self.found.id = id;

        self.found.event_type = event_type.or_else(|| self.find(names::EVENT_TYPE, |_, own| self.is_name(own)));
        match self.found.event_type.clone() {
            Some(path) => self.take_as("event_type", &path, sql(&path)),
            None => {
                self.found.formulas.push(("event_type", format!("'{ONLY_TYPE}'")));
                self.found.notes.push("No column looks like an event's type; --type names one.".into());
            }
        }
        self.find_order();
        self.find_schema();
        self.found.has_time = self.find_time("occurred_at", names::OCCURRED_AT);
        self.find_time("recorded_at", names::RECORDED_AT);
        for (column, names) in [("correlation_id", names::CORRELATION_ID), ("causation_id", names::CAUSATION_ID)] {
            self.find(names, |_, _| true).into_iter().for_each(|path| self.take_as(column, &path, sql(&path)));
        }
        let unread = self.members(&[]).into_iter().filter(|_| self.found.payload.is_some());
        let unread: Vec<_> = unread.map(|own| shown(&own.0)).collect();
        if !unread.is_empty() {
            self.found
                .notes
                .push(format!("Rules can read these too once the envelope names them: {}.", unread.join(", ")));
        }
        Ok(())
    }
}

/// `shape` is that of all records, and `first` has the first of them.
pub fn find(shape: &Shape, first: &[Value], hints: &Hints) -> Result<Envelope, String> {
    let mut finder = Finder { shape, first, found: Envelope::default() };
    if !finder.find_changes(hints)? {
        finder.find_events(hints)?;
    }
    Ok(finder.found)
}
