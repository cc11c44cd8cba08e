//! The plan as a graph. It has names and kinds, and no address or credential.

use std::collections::BTreeSet;

use foldline::{Plan, health};
use foldline_model::types;
use foldline_plan::read_store::Server;
use foldline_plan::relation::{Input, Relation, Step};
use foldline_plan::saga::{Saga, Work};
use foldline_plan::sink::{Content, Destination, Output};
use foldline_plan::source::{Medium, Source};
use foldline_plan::tap::Tap;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Console, reply};
use crate::http::Reply;

#[derive(Serialize)]
struct Node<'a> {
    kind: &'static str,
    name: &'a str,
    detail: &'a str,
    /// The table that has its rows, if that is served or written.
    table: Option<&'a str>,
}

/// The nodes start with the aggregates, so each has its position in the plan.
#[derive(Serialize)]
struct Graph<'a> {
    nodes: Vec<Node<'a>>,
    /// Where data goes, and where sagas send commands.
    edges: BTreeSet<(usize, usize)>,
    commands: BTreeSet<(usize, usize)>,
    #[serde(skip)]
    plan: &'a Plan,
}

fn medium(source: &Source) -> &'static str {
    match source.medium {
        _ if source.is_log => "log",
        Medium::Files(_) => "files",
        Medium::Kafka(_) => "Kafka",
        Medium::Table(_) => "table",
    }
}

fn destination(destination: &Destination) -> &'static str {
    match destination {
        Destination::Parquet(_) => "Parquet",
        Destination::Kafka { .. } => "Kafka",
        Destination::Store(store) => match store.server {
            Server::Postgres(_) => "PostgreSQL",
            Server::Valkey { .. } => "Valkey",
            Server::OpenSearch(_) => "OpenSearch",
            Server::DynamoDb { .. } => "DynamoDB",
        },
    }
}

impl<'a> Graph<'a> {
    /// Adds it if it is new.
    fn node(&mut self, kind: &'static str, name: &'a str, detail: &'a str) -> usize {
        self.nodes.iter().position(|own| (own.kind, own.name, own.detail) == (kind, name, detail)).unwrap_or_else(
            || {
                self.nodes.push(Node { kind, name, detail, table: None });
                self.nodes.len() - 1
            },
        )
    }

    /// The node that a step reads, if it reads one.
    fn origin(&mut self, step: &Step) -> Option<usize> {
        let plan = self.plan;
        match *step {
            Step::Scan { input: Input::View(view), .. } => Some(self.node("view", &plan.views[view].table.name, "")),
            Step::Scan { input: Input::Reference(reference), .. } => {
                Some(self.node("reference", &plan.references[reference].table.name, ""))
            }
            Step::Tap(tap) => match plan.taps[tap] {
                Tap::State { aggregate, .. } => Some(aggregate),
                Tap::Children { aggregate, list, .. } => {
                    let name = &plan.aggregates[aggregate].children.iter().find(|child| child.column == list)?.name;
                    // Those of two aggregates may have one name.
                    let node = self.node("children", name, &plan.aggregates[aggregate].name);
                    self.edges.insert((aggregate, node));
                    Some(node)
                }
                Tap::Events(_) => plan.aggregates.iter().position(|aggregate| {
                    aggregate.events.iter().flat_map(|event| &event.taps).any(|own| own.0 == tap)
                }),
            },
            _ => None,
        }
    }

    fn connect(&mut self, relation: &Relation, to: usize) {
        let from = self.origin(&relation.step);
        self.edges.extend(from.map(|from| (from, to)));
        relation.inputs.iter().for_each(|input| self.connect(input, to));
    }

    fn add_saga(&mut self, saga: &Saga) {
        let plan = self.plan;
        self.edges.insert((saga.trigger.aggregate, saga.aggregate));
        for action in saga.steps.iter().flat_map(|step| step.action().into_iter().chain(&step.compensation)) {
            _ = match &action.work {
                Work::Command { command, .. } => {
                    self.commands.insert((saga.aggregate, plan.service.commands[*command].aggregate))
                }
                Work::Call(call) => {
                    let provider = self.node("provider", &plan.service.providers[call.provider].name, "");
                    self.commands.insert((saga.aggregate, provider))
                }
            };
        }
    }

    /// Only a table of events is a node apart from what it shows. The findings have none.
    fn add_output(&mut self, Output { table, content }: &'a Output) -> Option<usize> {
        let Content::Relation(relation) = content else { return None };
        let mut leaf = relation;
        while let Some(input) = leaf.inputs.first() {
            leaf = input;
        }
        let node = match leaf.step {
            Step::Tap(tap) if matches!(self.plan.taps[tap], Tap::Events(_)) => {
                let node = self.node("table", &table.name, "");
                self.connect(relation, node);
                node
            }
            _ => self.origin(&leaf.step)?,
        };
        self.nodes[node].table = Some(&table.name);
        Some(node)
    }

    fn of(plan: &'a Plan) -> Graph<'a> {
        let mut graph = Graph { nodes: Vec::new(), edges: BTreeSet::new(), commands: BTreeSet::new(), plan };
        let saga_of = |aggregate| plan.service.sagas.iter().find(|saga| saga.aggregate == aggregate);
        for (index, aggregate) in plan.aggregates.iter().enumerate() {
            let kind = saga_of(index).map_or("aggregate", |saga| if saga.is_reaction { "reaction" } else { "saga" });
            graph.node(kind, &aggregate.name, "");
        }
        for (index, aggregate) in plan.aggregates.iter().enumerate().filter(|own| saga_of(own.0).is_none()) {
            for source in aggregate.sources.iter().map(|&source| &plan.sources[source]) {
                let from = graph.node("source", &source.name, medium(source));
                graph.edges.insert((from, index));
            }
        }
        plan.service.sagas.iter().for_each(|saga| graph.add_saga(saga));
        for view in plan.views.iter().filter(|view| !view.is_idle) {
            let node = graph.node("view", &view.table.name, "");
            graph.connect(&view.relation, node);
        }
        for each in &plan.reconciliations {
            let node = graph.node("reconciliation", &each.name, "");
            each.expected.iter().chain([&each.actual]).for_each(|side| graph.connect(side, node));
        }
        let outputs: Vec<_> = plan.outputs.iter().map(|output| graph.add_output(output)).collect();
        for sink in &plan.sinks {
            let node = graph.node("sink", &sink.name, destination(&sink.destination));
            graph.edges.extend(sink.outputs.iter().filter_map(|&output| Some((outputs[output]?, node))));
        }
        graph
    }
}

fn served(plan: &Plan) -> Value {
    let tables = plan.served.iter().map(|served| &plan.outputs[served.output].table).map(|table| {
        let columns =
            table.fields.iter().map(|own| json!({ "name": own.name(), "type": types::name(own.data_type()) }));
        json!({ "name": table.name, "columns": columns.collect::<Value>(), "key": table.key })
    });
    tables.collect()
}

/// While the checkpoints cannot be read, it has the rules of the process's own file.
pub(super) fn show(console: &Console, input: &super::Input) -> Reply {
    let ([], serving) = (input.parameters([])?, console.serving().ok());
    let plan = serving.as_ref().map_or(&console.plan, |own| &own.plan);
    reply(json!({
        "pipeline": plan.name,
        "generation": serving.as_ref().map(|own| &own.name),
        "now": health::now(),
        "graph": Graph::of(plan),
        "tables": console.has_tables.then(|| served(plan)),
    }))
}
