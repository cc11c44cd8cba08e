//! The order in which things were read, which a rebuild follows.
//!
//! Logs are noted only by how far they had come when a file, a repair or another log came between their messages.

use std::collections::BTreeMap;

use foldline_operators::saved::{self, Entry, Kind};
use foldline_stores::position::{Offsets, SourceFile};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    File {
        reader: String,
        file: SourceFile,
    },
    /// By the name of the reader.
    Offsets(BTreeMap<String, Offsets>),
    Repair(u64),
}

#[derive(Default)]
pub(crate) struct Journal {
    pub steps: Vec<Step>,
    /// The steps after these are left from before a rebuild, and are still to be taken again.
    pub taken: usize,
    /// The steps that the last checkpoint lacks, or has otherwise.
    unsaved: Vec<usize>,
}

impl Journal {
    pub fn load(entries: &[u8], taken: usize) -> Journal {
        let mut entries: Vec<_> = saved::entries(entries).collect();
        entries.sort_unstable_by_key(|entry| entry.key);
        let steps = entries
            .iter()
            .map(|entry| serde_json::from_slice(entry.value).expect("its checksum and format have been verified"));
        Journal { steps: steps.collect(), taken, unsaved: Vec::new() }
    }

    /// Puts `steps` in the place of those that have not been taken.
    pub fn retake(&mut self, steps: Vec<Step>) {
        if self.steps[self.taken..] != steps {
            self.unsaved.extend(self.taken..self.steps.len().max(self.taken + steps.len()));
            self.steps.splice(self.taken.., steps);
        }
    }

    /// For a rebuild: all steps, and then the `offsets` that the logs have reached since.
    pub fn into_steps(mut self, offsets: &BTreeMap<String, Offsets>) -> Vec<Step> {
        let last = Step::Offsets(offsets.clone());
        if !offsets.is_empty() && !self.is_retaking() && !self.steps.contains(&last) {
            self.steps.push(last);
        }
        self.steps
    }

    pub fn is_retaking(&self) -> bool {
        self.taken < self.steps.len()
    }

    /// Notes a step, in the place of the one that it takes again if there is one.
    pub fn note(&mut self, step: Step) {
        if self.steps.get(self.taken) != Some(&step) {
            self.steps.splice(self.taken..self.steps.len().min(self.taken + 1), [step]);
            self.unsaved.push(self.taken);
        }
        self.taken += 1;
    }

    pub fn take_unsaved(&mut self) -> Vec<u8> {
        let mut entries = Vec::new();
        for index in std::mem::take(&mut self.unsaved) {
            let value = self
                .steps
                .get(index)
                .map(|step| serde_json::to_vec(step).expect("steps have only text keys"))
                .unwrap_or_default();
            Entry::new(Kind::Step, 0, &(index as u64).to_be_bytes(), &value).write(&mut entries);
        }
        entries
    }
}
