//! The tables that `foldline serve` keeps in memory, and how each answers.

use foldline_model::Cell;
use foldline_model::types::fold_case;

use crate::aggregate::Aggregate;
use crate::document::{Entry, Section};
use crate::reconcile::Reconciliation;
use crate::relation::Input;
use crate::route::{Route, Routes};
use crate::sink::{self, Findings, Output};
use crate::sql::{Catalog, Formula, Namespace};
use crate::table::{Table, View};
use crate::view::find_column;

/// The members with which an answer says what it is as of.
const AS_OF: [&str; 3] = ["as_of_seq", "as_of", "stale"];

#[derive(Debug, Default)]
pub struct Served {
    /// Its position in the plan's outputs.
    pub output: usize,
    /// The aggregate whose state table it is.
    pub aggregate: Option<usize>,
    /// Its parameters are the first columns of the key.
    pub route: Option<Route>,
    /// What the route shows: each name, and its column.
    pub columns: Vec<(String, usize)>,
    /// What the route shows for a key without a row, by column.
    pub default: Option<Vec<Cell>>,
    pub refuses_when_stale: bool,
    /// The reconciliations whose breaks make it refuse reads.
    pub refuses_on_breaks_of: Vec<String>,
}

/// What a plan has read before its served tables.
pub(crate) struct Known<'a> {
    pub aggregates: &'a [Aggregate],
    pub views: &'a [View],
    pub reconciliations: &'a [Reconciliation],
    pub catalog: &'a Catalog,
}

impl Served {
    fn read_route(&mut self, section: &Section, table: &Table, routes: &mut Routes) {
        let Some(entry) = section.get("route") else {
            for stray in ["columns", "default"].into_iter().filter_map(|key| section.get(key)) {
                stray.fail(format!("`{}` shapes the answers of a route", stray.name), "add `route`, or remove it");
            }
            return;
        };
        self.route = routes.read(entry);
        let key: Vec<_> = table.key.iter().map(|&column| table.fields[column].name().as_str()).collect();
        let parameters = self.route.as_ref().map_or(&[][..], |route| &route.parameters);
        let is_key = |(name, column): (&String, &&str)| key.len() == 1 || fold_case(name) == **column;
        if parameters.len() > key.len() || !parameters.iter().zip(&key).all(is_key) {
            let hint = format!("its key is: [{}]; a view names one with key = […]", key.join(", "));
            entry.fail("the route's parameters must be the first columns of the table's key, in order", hint);
        }
        let shown = |own: Entry| Some((own.name.to_string(), own.parse(|name| find_column(name, &table.fields))?));
        self.columns = match section.get("columns") {
            Some(columns) => columns.entries().into_iter().filter_map(shown).collect(),
            None => table.fields.iter().map(|field| field.name().clone()).zip(0..).collect(),
        };
        for (name, _) in self.columns.iter().filter(|(name, _)| AS_OF.contains(&name.as_str())) {
            entry.fail(format!("every answer has `{name}` already"), "show the column under another name in `columns`");
        }
        let Some(default) = section.get("default") else { return };
        if !table.names_one_row(parameters.len()) {
            default.fail("only a route that names one row has a default", "give it a grouped view's whole key");
        }
        let row = self.default.insert(vec![Cell::Null; table.fields.len()]);
        for own in default.entries() {
            let Some((column, text)) = own.check(find_column(own.name, &table.fields)).zip(own.scalar()) else {
                continue;
            };
            let target = table.fields[column].data_type();
            let value = own.check(Formula::parse(&text).and_then(|own| own.compile_as(&Namespace::default(), target)));
            row[column] = value.as_ref().and_then(|value| value.as_literal()).map(Cell::new).unwrap_or_default();
        }
    }

    fn read_refusals(&mut self, entry: Entry, input: Option<Input>, known: &Known) {
        for own in entry.one_or_more() {
            match own.choice(&[("stale", true), ("break", false)]) {
                Some(true) => self.refuses_when_stale = true,
                Some(false) => {
                    let reads = |each: &&Reconciliation| input.is_some_and(|it| each.reads(known.views).contains(&it));
                    self.refuses_on_breaks_of =
                        known.reconciliations.iter().filter(reads).map(|each| each.name.clone()).collect();
                    if self.refuses_on_breaks_of.is_empty() {
                        own.fail("no reconciliation reads this table", "add one, or remove \"break\"");
                    }
                }
                None => {}
            }
        }
    }
}

/// The findings, and then the tables that are `chosen`. If none are: all state tables and views, and what has a query.
pub(crate) fn read_all(root: &Section, chosen: &[String], known: &Known, outputs: &mut Vec<Output>) -> Vec<Served> {
    let queries = root.entries("queries");
    let mut names: Vec<_> = Findings::ALL.iter().map(|kind| kind.table().name).collect();
    names.extend(chosen.iter().filter(|name| known.catalog.has(name)).cloned());
    if chosen.is_empty() {
        names.extend(known.catalog.names_of(Input::is_usual).cloned());
        names.extend(queries.iter().map(|entry| fold_case(entry.name)));
    }
    let (mut all, mut routes) = (Vec::<Served>::new(), Routes::default());
    for name in &names {
        let entry = queries.iter().copied().find(|entry| fold_case(entry.name) == *name);
        let output = sink::output(entry.unwrap_or(root.entry), name, known.aggregates, known.catalog, outputs);
        let Some(output) = output.filter(|output| all.iter().all(|own| own.output != *output)) else { continue };
        let input = known.catalog.find(name).ok().flatten().map(|listing| listing.input);
        let aggregate = if let Some(Input::State(aggregate)) = input { Some(aggregate) } else { None };
        let served = all.push_mut(Served { output, aggregate, ..Served::default() });
        let Some(section) = entry.map(|entry| entry.section(&["route", "columns", "default", "refuse"])) else {
            continue;
        };
        served.read_route(&section, &outputs[output].table, &mut routes);
        section.get("refuse").into_iter().for_each(|entry| served.read_refusals(entry, input, known));
    }
    all
}
