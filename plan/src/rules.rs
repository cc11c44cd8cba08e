//! A pipeline file as a generation keeps it, and the other plans that follow from a plan's file.
//!
//! What is kept has no comments, nothing from the environment, and none of the keys that can hold a secret.
//! A process that plans it takes those from its own file.

use toml::de::{DeTable, DeValue};

use crate::mistake::Mistakes;
use crate::relation::Input;
use crate::{Options, Plan};

#[derive(Clone)]
pub(crate) enum Node {
    Table(Vec<(String, Node)>),
    /// In TOML.
    Value(String),
}

impl Node {
    fn parse(text: &str, profile: Option<&str>) -> Node {
        fn of(value: &toml::Spanned<DeValue>, text: &str) -> Node {
            match value.get_ref() {
                DeValue::Table(table) => {
                    Node::Table(table.iter().map(|(key, own)| (key.get_ref().to_string(), of(own, text))).collect())
                }
                DeValue::Array(items) => Node::Value(format!(
                    "[{}]",
                    items.iter().map(|own| of(own, text).spell()).collect::<Vec<_>>().join(", ")
                )),
                DeValue::String(string) => Node::text(string),
                // A number keeps its digits.
                _ => Node::Value(text[value.span()].into()),
            }
        }
        let mut table = DeTable::parse_recoverable(text).0.into_inner();
        // The file has been planned with it.
        let _ = crate::profile::apply(&mut table, profile);
        of(&toml::Spanned::new(0..0, DeValue::Table(table)), text)
    }

    pub fn text(text: &str) -> Node {
        Node::Value(serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f"))
    }

    pub fn pairs(&self) -> Vec<String> {
        let Node::Table(entries) = self else { return Vec::new() };
        entries.iter().map(|(key, value)| format!("{} = {}", Node::text(key).spell(), value.spell())).collect()
    }

    pub fn spell(&self) -> String {
        if let Node::Value(text) = self { text.clone() } else { format!("{{ {} }}", self.pairs().join(", ")) }
    }

    pub fn get(&mut self, key: &str) -> Option<&mut Node> {
        self.entries().find(|entry| entry.0 == key).map(|entry| &mut entry.1)
    }

    pub fn entries(&mut self) -> impl Iterator<Item = &mut (String, Node)> {
        if let Node::Table(entries) = self { entries.iter_mut() } else { [].iter_mut() }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        if let Node::Table(entries) = self {
            entries.retain(|entry| is_kept(&entry.0));
        }
    }

    pub fn set(&mut self, key: &str, value: Option<Node>) {
        self.retain(|other| other != key);
        if let (Node::Table(entries), Some(value)) = (self, value) {
            entries.push((key.into(), value));
        }
    }

    /// Replaces the keys that can hold a secret with those of `own`.
    fn graft(mut self, mut own: Node) -> String {
        for key in ["checkpoints", "service", "outbox"] {
            self.set(key, own.get(key).cloned());
        }
        // Only the plan of a process's own file makes calls, so a provider needs just its name.
        for (_, provider) in self.get("providers").into_iter().flat_map(Node::entries) {
            *provider = Node::Table(vec![("url".into(), Node::text("http://provider.invalid"))]);
        }
        for section in ["sources", "sinks", "tables"] {
            for (name, entry) in self.get(section).into_iter().flat_map(Node::entries) {
                let is_file =
                    entry.get("type").is_none_or(|kind| ["\"files\"", "\"parquet\""].contains(&&*kind.spell()));
                for key in ["properties", "url", "headers"].into_iter().filter(|_| !is_file) {
                    entry.set(key, own.get(section).and_then(|own| own.get(name)?.get(key)).cloned());
                }
            }
        }
        self.pairs().join("\n")
    }
}

impl Plan {
    pub(crate) fn file(&self) -> Node {
        Node::parse(&self.origin.1, self.options.profile.as_deref())
    }

    /// What a generation keeps of the file.
    pub fn rules(&self) -> String {
        self.file().graft(Node::Table(Vec::new()))
    }

    fn replan(&self, text: &str, options: &Options) -> Result<Plan, Mistakes> {
        Plan::parse_with(text, &self.origin.0, &|name| std::env::var(name).ok(), options)
    }

    pub fn with_options(&self, options: &Options) -> Result<Plan, Mistakes> {
        self.replan(&self.origin.1, options)
    }

    /// The plan of what a generation has kept.
    pub fn with_rules(&self, rules: &str, options: &Options) -> Result<Plan, Mistakes> {
        // Kept rules have their profile in them.
        let profile = options.profile.iter().map(|name| format!("\nprofiles.{} = {{}}", Node::text(name).spell()));
        self.replan(&(Node::parse(rules, None).graft(self.file()) + &profile.collect::<String>()), options)
    }

    /// A plan that only puts each aggregate's events in order, so that its findings are those of the sources alone.
    pub fn without_rules(&self) -> Result<Plan, Mistakes> {
        let mut file = self.file();
        file.retain(|key| ["name", "sources", "aggregates"].contains(&key));
        if let Some(Node::Table(entries)) = file.get("aggregates") {
            // Those of sagas and locks come after the declared ones.
            for aggregate in &self.aggregates[entries.len()..] {
                let log = Node::text(&self.sources[aggregate.sources[0]].name.replace("${", "$${"));
                let from = Node::Value(format!("[{}]", log.spell()));
                entries.push((aggregate.name.clone(), Node::Table(vec![("from".into(), from)])));
            }
        }
        for ((_, entry), aggregate) in file.get("aggregates").into_iter().flat_map(Node::entries).zip(&self.aggregates)
        {
            entry.retain(|key| ["from", "where"].contains(&key));
            entry.set("stream", aggregate.stream.as_deref().map(|stream| Node::text(&stream.replace("${", "$${"))));
            entry.set("events", Some(Node::Table(vec![("*".into(), Node::Table(Vec::new()))])));
        }
        self.replan(&file.pairs().join("\n"), &Options { data: Some(self.data.clone()), ..Options::default() })
    }

    /// The sections on which the rows of a view, a reconciliation or an output of this name depend, beside the aggregates.
    pub fn sections_behind(&self, name: &str) -> Vec<String> {
        let (mut reads, mut sections) = (Vec::new(), vec![format!("views.{name}"), format!("reconcile.{name}")]);
        self.views
            .iter()
            .filter(|view| view.table.name == name)
            .for_each(|view| view.relation.add_reads(&self.views, &mut reads));
        reads.extend(
            self.reconciliations.iter().filter(|each| each.name == name).flat_map(|each| each.reads(&self.views)),
        );
        let view = |input: Input| {
            if let Input::View(view) = input { Some(format!("views.{}", self.views[view].table.name)) } else { None }
        };
        sections.extend(reads.into_iter().filter_map(view));
        sections
    }
}
