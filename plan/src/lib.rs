//! Turns a pipeline file and its SQL into a checked [`Plan`].
//!
//! A plan is data. Building one touches neither the network nor the sources, and reports every
//! mistake in the file at once. DataFusion parses and types the SQL, and does not leave this crate.

pub mod aggregate;
pub mod authoring;
pub mod binding;
pub mod child;
pub mod command;
pub mod copies;
mod declare;
mod document;
pub mod files;
pub mod fingerprint;
pub mod kafka;
pub mod log;
pub mod mistake;
mod native;
mod optimize;
mod places;
mod profile;
pub mod purpose;
pub mod read_store;
pub mod reconcile;
pub mod relation;
pub mod route;
mod rule;
mod rules;
pub mod saga;
pub mod served;
pub mod service;
pub mod sink;
pub mod source;
mod sql;
pub mod table;
pub mod tap;
mod view;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use foldline_model::limits::PIPELINE_BYTES;
use foldline_model::types::fold_case;

use crate::aggregate::Aggregate;
use crate::document::{Document, Entry};
use crate::files::Location;
use crate::fingerprint::Fingerprint;
use crate::mistake::Mistakes;
use crate::purpose::{Cut, Purpose};
use crate::reconcile::Reconciliation;
use crate::served::{Known, Served};
use crate::service::Service;
use crate::sink::{Output, Sink};
use crate::source::Source;
use crate::sql::Catalog;
use crate::table::{Reference, View};
use crate::tap::Tap;

#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub checkpoints: Option<Location>,
    /// Where a pipeline that follows its sources keeps its checkpoints if the file names no place.
    pub default_checkpoints: Location,
    /// The folder of the embedded log, and of whatever else the file names no place for.
    pub data: PathBuf,
    pub commit_interval: Option<Duration>,
    pub fingerprint: Fingerprint,
    pub sources: Vec<Source>,
    pub aggregates: Vec<Aggregate>,
    pub references: Vec<Reference>,
    /// Each view comes after those that it reads.
    pub views: Vec<View>,
    pub reconciliations: Vec<Reconciliation>,
    /// The streams that leave the fold.
    pub taps: Vec<Tap>,
    /// The tables that are collected: those that a sink writes or that are served, and the findings.
    pub outputs: Vec<Output>,
    pub sinks: Vec<Sink>,
    pub service: Service,
    /// The findings come first.
    pub served: Vec<Served>,
    /// What the tables are as of, if not the present.
    pub cut: Option<Cut>,
    pub options: Options,
    /// The file that it was read from, and its text.
    origin: (PathBuf, String),
}

/// Inside the checkpoints, it has those of the plans that compute just some tables.
pub const TABLES_FOLDER: &str = "tables";

/// What the command line adds to a pipeline file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// By default `.foldline/NAME`, beside the file.
    pub data: Option<PathBuf>,
    /// If there are any, the plan computes just these, and has checkpoints of its own.
    pub tables: Vec<String>,
    /// The section of `[profiles]` that is laid over the file.
    pub profile: Option<String>,
    pub serves: bool,
    pub purpose: Purpose,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("{} is larger than the limit of {} MiB for a pipeline file", .0.display(), PIPELINE_BYTES >> 20)]
    TooLarge(PathBuf),
    #[error(transparent)]
    Mistakes(#[from] Mistakes),
}

/// Gives the value of an environment variable.
pub type Environment<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

impl Plan {
    /// Reads a pipeline file, with the process's environment.
    pub fn load(path: &Path) -> Result<Plan, LoadError> {
        Plan::load_with(path, &Options::default())
    }

    pub fn load_with(path: &Path, options: &Options) -> Result<Plan, LoadError> {
        let failed = |cause| LoadError::Read { path: path.into(), cause };
        let file = std::fs::File::open(path).map_err(failed)?;
        let mut text = String::new();
        let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
        decoded.take(PIPELINE_BYTES as u64 + 1).read_to_string(&mut text).map_err(failed)?;
        if text.len() > PIPELINE_BYTES {
            return Err(LoadError::TooLarge(path.into()));
        }
        Ok(Plan::parse_with(&text, path, &|name| std::env::var(name).ok(), options)?)
    }

    /// Plans `text` as if it were the file at `path`.
    pub fn parse(text: &str, path: &Path, environment: Environment) -> Result<Plan, Mistakes> {
        Plan::parse_with(text, path, environment, &Options::default())
    }

    fn parse_with(text: &str, path: &Path, environment: Environment, options: &Options) -> Result<Plan, Mistakes> {
        let read = |root: Entry| Plan { origin: (path.into(), text.into()), ..Plan::read(root, options) };
        sql::with_deep_stack(|| Document::read(text, path, options.profile.as_deref(), environment, read))
    }

    fn read(root: Entry, options: &Options) -> Plan {
        let root = root.section(&[
            "name",
            "checkpoints",
            "commit_interval",
            "sources",
            "aggregates",
            "views",
            "tables",
            "reconcile",
            "sinks",
            "queries",
            "service",
            "outbox",
            "audit",
            "sagas",
            "reactions",
            "providers",
        ]);
        let name = root.require("name", "name = \"my_pipeline\"").and_then(Entry::string).unwrap_or_default();
        let data = options.data.as_ref().map(|data| std::path::absolute(data).unwrap_or(data.clone()));
        let data = data.unwrap_or_else(|| root.entry.folder().join(".foldline").join(files::segment(&name)));
        let mut chosen: Vec<_> = options.tables.iter().map(|table| fold_case(table)).collect();
        chosen.sort();
        chosen.dedup();
        let own = |location: Location| match &chosen[..] {
            [] => location,
            _ => location.join(&format!("{TABLES_FOLDER}/{}", files::segment(&chosen.join("-")))),
        };
        let checkpoints = root.get("checkpoints").and_then(Location::read).map(own);
        let default_checkpoints = own(Location::Local(data.clone()));
        let commit_interval = root.get("commit_interval").and_then(|entry| entry.parse(declare::duration));
        let mut catalog = Catalog::default();

        let source_entries = root.entries("sources");
        let mut sources: Vec<_> = source_entries.iter().map(|entry| Source::read(*entry, &data)).collect();
        if root.entries("aggregates").is_empty() && root.entries("tables").is_empty() {
            root.entry
                .fail("the pipeline has no aggregate", "declare one, as in [aggregates.NAME] with from = [\"SOURCE\"]");
        }
        let aggregates = root.entries("aggregates").into_iter().enumerate();
        let mut aggregates: Vec<_> =
            aggregates.map(|(index, entry)| Aggregate::read(entry, index, &sources, &mut catalog)).collect();
        let maker = saga::streams::Maker { sources: &sources, aggregates: &mut aggregates, catalog: &mut catalog };
        let (sagas, their_commands) = maker.make(&root);
        let (read_back, references): (Vec<_>, Vec<_>) =
            root.entries("tables").into_iter().partition(|entry| entry.get("sink").is_some());
        let references = references.into_iter().enumerate();
        let mut references: Vec<_> =
            references.map(|(index, entry)| Reference::read(entry, index, &mut catalog)).collect();
        let mut views = view::read_all(&root.entries("views"), &aggregates, &mut catalog);
        for entry in read_back {
            references.extend(Reference::read_back(entry, references.len(), (&root, &name), &aggregates, &mut catalog));
        }
        let reconciliations = root.entries("reconcile").into_iter();
        let mut reconciliations: Vec<_> =
            reconciliations.filter_map(|entry| Reconciliation::read(entry, &aggregates, &catalog)).collect();
        let mut sinks = root.entries("sinks");
        for name in &chosen {
            if let Err(problem) = catalog.find(name) {
                root.entry.fail(format!("--table names the {}", problem.message), problem.hint);
            }
        }
        if !chosen.is_empty() {
            let inputs = chosen.iter().filter_map(|name| Some(catalog.find(name).ok()??.input));
            view::keep_only(&inputs.collect::<Vec<_>>(), &mut views, &mut reconciliations);
            sinks.retain(|entry| sink::keeps_to(*entry, &chosen));
        }
        let (mut sinks, mut outputs) = sink::read_all(&sinks, &name, &aggregates, &catalog);
        let (mut service, unserved) = (Service::read(&root, &aggregates, &sources), outputs.len());
        service.commands.extend(their_commands);
        (service.sagas, service.providers) = saga::read_all(&root, &sagas, &aggregates, &service.commands);
        service.check_runners(&root, &sources);
        let known =
            Known { aggregates: &aggregates, views: &views, reconciliations: &reconciliations, catalog: &catalog };
        let mut served = served::read_all(&root, &chosen, &known, &mut outputs);
        // A file that is meant to be served has one plan, and so one checkpoint, whichever command runs it.
        // Chosen tables are kept even if no sink has them, so that a comparison sees them.
        if !options.serves && chosen.is_empty() && service.log.is_none() && root.get("queries").is_none() {
            served.clear();
            outputs.truncate(unserved);
        }

        let parts = purpose::Parts {
            references: &references,
            views: &mut views,
            reconciliations: &mut reconciliations,
            outputs: &mut outputs,
            sinks: &mut sinks,
            served: &mut served,
        };
        options.purpose.shape(root.entry, &aggregates, &catalog, parts);
        let relations = (views.iter_mut().filter(|view| !view.is_idle).map(|view| &mut view.relation))
            .chain(reconciliations.iter_mut().flat_map(Reconciliation::relations))
            .chain(outputs.iter_mut().filter_map(Output::relation));
        let taps = tap::attach(relations, &mut aggregates);
        let all_found = aggregates.iter().all(|aggregate| aggregate.has_all_sources);
        for (index, source) in sources.iter_mut().enumerate() {
            if all_found
                && !aggregates.is_empty()
                && !aggregates.iter().any(|aggregate| aggregate.sources.contains(&index))
            {
                source_entries[index].fail(
                    format!("no aggregate reads `{}`", source.name),
                    "list it in an aggregate's `from`, or remove it",
                );
            }
            source.envelope[source::envelope::RECORDED_AT].used |=
                matches!(options.purpose.cut(), Some(Cut::Recorded(_)));
            source.serve(aggregates.iter().filter(|aggregate| aggregate.sources.contains(&index)));
        }
        let mut plan = Plan {
            name,
            checkpoints,
            default_checkpoints,
            commit_interval,
            fingerprint: Fingerprint::default(),
            sources,
            aggregates,
            references,
            views,
            reconciliations,
            taps,
            outputs,
            sinks,
            data,
            service,
            served,
            cut: options.purpose.cut(),
            options: options.clone(),
            origin: Default::default(),
        };
        places::keep_apart(&root, &plan);
        if !root.entry.has_mistakes() {
            plan.fingerprint = Fingerprint::read(&root, &plan);
            source_entries
                .into_iter()
                .enumerate()
                .for_each(|(index, entry)| plan.sources[index].copies = copies::Copies::of(entry, &plan, index));
        }
        plan
    }
}
