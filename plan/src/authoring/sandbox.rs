//! The plan that a test runs: a pipeline's rules, with nothing of the places that it reads and writes.
//!
//! Sections and keys are kept by name, so one that is added to pipeline files stays out until it is listed here.

use std::path::Path;

use foldline_model::types::{self, fold_case};

use super::spell;
use crate::mistake::Mistakes;
use crate::relation::Input;
use crate::rules::Node;
use crate::source::{Source, standard_envelope};
use crate::{Options, Plan};

const SECTIONS: [&str; 9] =
    ["name", "sources", "aggregates", "views", "tables", "reconcile", "sagas", "reactions", "providers"];

/// The commands' log is embedded in `folder`. Every other source and reference table is a folder of JSON there.
pub struct Sandbox<'a> {
    pub folder: &'a Path,
    /// The URL under which each provider's position takes its calls.
    pub providers: &'a str,
    /// Those that are outputs beside the state tables, the views and the findings.
    pub tables: &'a [String],
}

/// These two give folders inside the sandbox's.
pub fn source_folder(source: usize) -> String {
    format!("sources/{source}")
}

pub fn reference_folder(reference: usize) -> String {
    format!("tables/{reference}")
}

fn text(key: &str, text: &str) -> (String, Node) {
    (key.into(), Node::Value(spell::string(text)))
}

/// Its records have the envelope's columns under their own names.
fn files(index: usize, source: &Source) -> Node {
    let added = source.envelope[standard_envelope().len()..].iter().map(|column| {
        let (name, data_type) = (column.field.name(), types::name(column.field.data_type()));
        text(name, &format!("CAST({} AS {data_type})", spell::identifier(name)))
    });
    let mut keys = vec![
        text("type", "files"),
        text("url", &source_folder(index)),
        ("first_version".into(), Node::Value(source.first_version.to_string())),
        ("envelope".into(), Node::Table(added.collect())),
    ];
    keys.extend(source.by_arrival.then(|| text("versions", "arrival")));
    Node::Table(keys)
}

impl Plan {
    /// Takes out the sinks that are read back, and the reconciliations that read them.
    fn drop_read_backs(&self, file: &mut Node) {
        let is_read_back =
            |input: &Input| matches!(input, Input::Reference(own) if self.references[*own].is_read_back());
        let tables = self.references.iter().filter(|own| own.is_read_back()).map(|own| own.table.name.clone());
        let reconciliations = self.reconciliations.iter().filter(|own| own.reads(&self.views).iter().any(is_read_back));
        let reconciliations: Vec<_> = reconciliations.map(|own| fold_case(&own.name)).collect();
        for (section, gone) in [("reconcile", reconciliations), ("tables", tables.collect())] {
            file.get(section).into_iter().for_each(|section| section.retain(|name| !gone.contains(&fold_case(name))));
        }
    }

    pub fn in_sandbox(&self, Sandbox { folder, providers, tables }: &Sandbox) -> Result<Plan, Mistakes> {
        let mut file = self.file();
        file.retain(|key| SECTIONS.contains(&key));
        self.drop_read_backs(&mut file);
        for (index, (_, source)) in file.get("sources").into_iter().flat_map(Node::entries).enumerate() {
            *source = match self.service.log == Some(index) {
                true => Node::Table(vec![text("type", "log")]),
                false => files(index, &self.sources[index]),
            };
        }
        for (index, (_, table)) in file.get("tables").into_iter().flat_map(Node::entries).enumerate() {
            table.retain(|key| key == "columns");
            table.set("url", Some(Node::text(&reference_folder(index))));
        }
        for (index, (_, provider)) in file.get("providers").into_iter().flat_map(Node::entries).enumerate() {
            *provider = Node::Table(vec![text("url", &format!("{providers}/{index}"))]);
        }
        let queries = tables.iter().map(|name| (name.clone(), Node::Table(Vec::new())));
        file.set("queries", Some(Node::Table(queries.collect())));
        let options = Options { data: Some(folder.join("data")), serves: true, ..Options::default() };
        let environment = |name: &str| std::env::var(name).ok();
        Plan::parse_with(&file.pairs().join("\n"), &folder.join("pipeline.toml"), &environment, &options)
    }
}
