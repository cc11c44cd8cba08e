//! What a plan is made for, where that is not keeping its tables current.

use std::fmt;
use std::time::Duration;

use foldline_model::{Datum, Expr};

use crate::Plan;
use crate::aggregate::Aggregate;
use crate::document::Entry;
use crate::files::{Files, Location};
use crate::reconcile::Reconciliation;
use crate::relation::{Input, Relation, Step};
use crate::served::Served;
use crate::sink::{self, Content, Destination, Findings, Folder, Output, Sink};
use crate::source::Medium;
use crate::source::envelope::{AGGREGATE_ID, VERSION};
use crate::sql::Catalog;
use crate::table::{Origin, Reference, Table, View};

/// A point in the past. Times are in microseconds since 1970, and events at the point count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Version(i64),
    /// What was known by then: only the deliveries with such a `recorded_at` are seen.
    Recorded(i64),
    /// What had happened by then, as it is known now: events with a later `occurred_at` change no state.
    Business(i64),
}

impl Cut {
    pub fn last_version(cut: Option<Cut>) -> i64 {
        if let Some(Cut::Version(version)) = cut { version } else { i64::MAX }
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let time = |time: i64| foldline_model::render::text(Datum::Int(time), &foldline_model::types::timestamp());
        match *self {
            Cut::Version(version) => write!(out, "version {version}"),
            Cut::Recorded(at) => write!(out, "the recorded time {}", time(at).unwrap_or_default()),
            Cut::Business(at) => write!(out, "the business time {}", time(at).unwrap_or_default()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Current,
    /// Every state table is an output too, and there is no sink.
    Comparison,
    /// The only outputs beside the findings are one for each aggregate, with all columns of its applied events.
    History,
    /// The tables go to one folder, and to no sink of the file's.
    Trial { into: Location, cut: Option<Cut> },
}

/// What a purpose may change of a plan.
pub(crate) struct Parts<'a> {
    pub references: &'a [Reference],
    pub views: &'a mut [View],
    pub reconciliations: &'a mut Vec<Reconciliation>,
    pub outputs: &'a mut Vec<Output>,
    pub sinks: &'a mut Vec<Sink>,
    pub served: &'a mut Vec<Served>,
}

impl Purpose {
    pub fn cut(&self) -> Option<Cut> {
        if let Purpose::Trial { cut, .. } = self { *cut } else { None }
    }

    pub(crate) fn shape(&self, root: Entry, aggregates: &[Aggregate], catalog: &Catalog, parts: Parts) {
        let Parts { references, views, reconciliations, outputs, sinks, served } = parts;
        // What a sink serves now says nothing about other tables than the present ones.
        let is_read_back = |input: &Input| matches!(input, Input::Reference(own) if references[*own].is_read_back());
        for each in reconciliations
            .iter_mut()
            .filter(|each| *self != Purpose::Current && each.reads(views).iter().any(is_read_back))
        {
            each.relations().for_each(|side| *side = side.clone().filter(vec![Expr::literal(Datum::Bool(false))]));
        }
        let mut add_tables = |is_chosen: &dyn Fn(Input) -> bool| {
            catalog.names_of(is_chosen).for_each(|name| _ = sink::output(root, name, aggregates, catalog, outputs));
        };
        match self {
            Purpose::Current => return,
            Purpose::Comparison => {
                add_tables(&Input::is_state);
                sinks.clear();
            }
            Purpose::History => {
                views.iter_mut().for_each(|view| view.is_idle = true);
                reconciliations.clear();
                outputs.truncate(Findings::ALL.len());
                outputs.extend(aggregates.iter().enumerate().map(history));
                sinks.clear();
            }
            Purpose::Trial { into, cut } => {
                add_tables(&|input| input.is_state() || matches!(input, Input::View(view) if !views[view].is_idle));
                // Reference tables have no past, so all that has changed since would be a break.
                reconciliations.retain(|each| {
                    cut.is_none() || !each.reads(views).iter().any(|input| matches!(input, Input::Reference(_)))
                });
                let folder = Folder { location: into.clone(), grace: Duration::ZERO, compact_interval: Duration::ZERO };
                *sinks = vec![Sink {
                    name: "--into".into(),
                    outputs: (0..outputs.len()).collect(),
                    destination: Destination::Parquet(folder),
                }];
            }
        }
        served.clear();
    }
}

impl Plan {
    /// Refuses a place for a trial's tables or a comparison's evidence in which the pipeline reads or keeps its own.
    pub fn check_unused(&self, place: &Location) -> Result<(), String> {
        let checkpoints = self.checkpoints.as_ref().unwrap_or(&self.default_checkpoints);
        let mut used = vec![(checkpoints, "the checkpoints".to_string())];
        let is_hidden = |path: String| path.split('/').any(|segment| segment.starts_with(['_', '.']));
        let reads = |files: &Files| files.location.path_to(place).is_some_and(|path| !is_hidden(path));
        for source in &self.sources {
            let archive = source.archive.iter().map(|archive| &archive.location);
            used.extend(archive.map(|location| (location, format!("the archive of `{}`", source.name))));
            if let Medium::Files(files) = &source.medium
                && reads(files)
            {
                used.push((place, format!("the source `{}`", source.name)));
            }
        }
        let references =
            self.references.iter().filter(|own| matches!(&own.origin, Origin::Files(files) if reads(files)));
        used.extend(references.map(|reference| (place, format!("the table `{}`", reference.table.name))));
        for sink in &self.sinks {
            if let Destination::Parquet(folder) = &sink.destination {
                used.push((&folder.location, format!("the sink `{}`", sink.name)));
            }
        }
        match used.into_iter().find(|(location, _)| location.path_to(place).is_some()) {
            Some((_, user)) => Err(format!("{place} is in the folder of {user}\n  hint: name a folder outside it")),
            None => Ok(()),
        }
    }
}

fn history((index, aggregate): (usize, &Aggregate)) -> Output {
    let fields = aggregate.event_fields().concat();
    let step = Step::Scan {
        input: Input::Events(index),
        columns: (0..fields.len()).collect(),
        key: Vec::new(),
        skipped_events: Vec::new(),
    };
    let relation =
        Relation { step, inputs: Vec::new(), types: fields.iter().map(|field| field.data_type().clone()).collect() };
    let table =
        Table { name: format!("{}_events", aggregate.name), fields, key: vec![AGGREGATE_ID, VERSION], is_unique: true };
    Output { table, content: Content::Relation(relation) }
}
