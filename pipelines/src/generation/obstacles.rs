//! What stands in the way of a promotion, each with the name by which a user can accept it.

use std::collections::{BTreeMap, HashMap, HashSet};

use foldline_model::row::Unpack;
use foldline_model::{Datum, render};
use foldline_plan::sink::Findings;
use foldline_sinks::Delta;
use foldline_stores::position::distance;
use serde::Serialize;

use crate::checkpoint::manifest::Reading;
use crate::journal::Step;

#[derive(Clone, Debug, Serialize)]
pub struct Obstacle {
    pub name: String,
    pub detail: String,
    pub is_accepted: bool,
}

/// By their names.
#[derive(Default)]
pub(super) struct Obstacles(BTreeMap<String, String>);

/// The columns of a finding that name it, that make it the same as another, and that describe it.
fn columns(kind: Findings) -> (&'static str, &'static [usize], &'static [usize], &'static [usize]) {
    match kind {
        Findings::Gaps => ("gap", &[0, 1], &[0, 1, 2], &[2, 3]),
        Findings::Rejects => ("reject", &[10], &[0, 10], &[0, 4, 8, 1]),
        Findings::Breaks => ("break", &[0, 1], &[0, 1, 2, 3, 4, 5], &[2, 3, 4, 5]),
        Findings::Errors => ("error", &[0], &[0, 1, 2], &[2, 1]),
    }
}

impl Obstacles {
    pub fn add(&mut self, name: String, detail: String) {
        self.0.entry(name).or_insert(detail);
    }

    /// The candidate's open findings. Those that the serving generation does not have are new.
    pub fn add_findings(&mut self, kind: Findings, [serving, candidate]: [&Delta; 2]) -> std::io::Result<()> {
        let ((word, naming, identifying, describing), fields) = (columns(kind), kind.table().fields);
        let text = |row: &[u8], column: usize| {
            render::text(Unpack::new(row).nth(column).unwrap_or(Datum::Null), fields[column].data_type())
        };
        let is_open = |row: &&[u8]| {
            kind != Findings::Rejects || !Unpack::new(row).nth(2).is_some_and(|resolved| resolved.is_true())
        };
        let identity = |row: &[u8]| identifying.iter().map(|&column| text(row, column)).collect::<Vec<_>>();
        let known: HashSet<_> = serving.whole()?.iter().map(|own| own.0).filter(is_open).map(identity).collect();
        for row in candidate.whole()?.iter().map(|own| own.0).filter(is_open) {
            let name: Vec<_> = naming.iter().map(|&column| text(row, column).unwrap_or_default()).collect();
            let detail = describing
                .iter()
                .filter_map(|&column| Some(format!("{}: {}", fields[column].name(), text(row, column)?)));
            let age = if known.contains(&identity(row)) { "" } else { "new-" };
            self.add(format!("{age}{word}:{}", name.join("/")), detail.collect::<Vec<_>>().join(", "));
        }
        Ok(())
    }

    /// Where the candidate has not read just what the serving generation has.
    pub fn add_inputs(&mut self, steps: [&[Step]; 2], [serving, candidate]: [&Reading; 2]) {
        let [before, after] = steps.map(|steps| {
            let files = steps.iter().filter_map(|step| {
                if let Step::File { reader, file } = step { Some(((reader, &file.path), file)) } else { None }
            });
            files.collect::<HashMap<_, _>>()
        });
        for (key @ (reader, path), _) in before.iter().chain(&after) {
            let detail = match (before.get(key), after.get(key)) {
                (Some(_), None) => "the candidate has not read this file",
                (None, Some(_)) => "only the candidate has read this file",
                (before, after) if before != after => "the file has changed since the serving generation read it",
                _ => continue,
            };
            self.add(format!("input:{reader}/{path}"), detail.into());
        }
        for reader in serving.offsets.keys().chain(candidate.offsets.keys()) {
            let [before, after] =
                [serving, candidate].map(|read| read.offsets.get(reader).cloned().unwrap_or_default());
            let counted = |offsets: &foldline_stores::position::Offsets| {
                offsets.values().map(|topic| (topic.id.clone(), topic.messages.iter().sum::<u64>())).collect::<Vec<_>>()
            };
            if distance(&before, &after) + distance(&after, &before) > 0 || counted(&before) != counted(&after) {
                let [before, after] =
                    [&before, &after].map(|offsets| counted(offsets).iter().map(|topic| topic.1).sum::<u64>());
                self.add(
                    format!("input:{reader}"),
                    format!("the candidate has not read the same messages: {after}, against {before}"),
                );
            }
        }
        if serving.repairs != candidate.repairs {
            self.add(
                "input:repairs".into(),
                format!("the candidate has {}, against {}", candidate.repairs, serving.repairs),
            );
        }
    }

    /// A name in `accepted` that ends with `*` stands for all that start with the rest of it.
    pub fn judged(self, accepted: &[String]) -> Vec<Obstacle> {
        let (exact, starts): (HashSet<_>, Vec<_>) =
            (accepted.iter().collect(), accepted.iter().filter_map(|name| name.strip_suffix('*')).collect());
        let judge = |(name, detail): (String, String)| Obstacle {
            is_accepted: exact.contains(&name) || starts.iter().any(|start| name.starts_with(start)),
            name,
            detail,
        };
        self.0.into_iter().map(judge).collect()
    }
}
