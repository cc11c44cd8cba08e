//! The order in which another run read its input, as the steps that this one is to take.

use std::collections::{HashMap, HashSet};

use foldline_plan::Plan;
use foldline_stores::position::{Mark, Offsets, TopicPosition, distance};
use foldline_stores::series::RecordError;

use crate::Error;
use crate::checkpoint::Folder;
use crate::checkpoint::manifest::{Manifest, Reading, Shelf};
use crate::journal::{Journal, Step};
use crate::readers::Reader;

#[derive(Clone)]
pub(crate) struct Guide {
    pub manifest: Manifest,
    pub steps: Vec<Step>,
    /// Whether the run is to stop exactly where the other had come.
    pub is_bound: bool,
}

impl Guide {
    pub fn of(folder: &Folder, manifest: Manifest, is_bound: bool) -> Result<Guide, RecordError> {
        let mut journal =
            Journal::load(&folder.read_merged(&manifest, Shelf::Steps, |_| true)?, manifest.read.steps_taken);
        journal.steps.truncate(if is_bound { journal.taken } else { usize::MAX });
        let steps = if is_bound { journal.steps } else { journal.into_steps(&manifest.read.offsets) };
        Ok(Guide { manifest, steps, is_bound })
    }

    /// Of the folder's last commit.
    pub fn latest(folder: &Folder, is_bound: bool) -> Result<Option<Guide>, Error> {
        folder.with_latest(|manifest| Guide::of(folder, manifest, is_bound))
    }

    /// Where a run starts that reads all of it again.
    pub fn beginning(&self) -> Reading {
        let mut offsets = self.manifest.read.offsets.clone();
        offsets.values_mut().flat_map(|topics| topics.values_mut()).for_each(TopicPosition::rewind);
        Reading { offsets, ..Reading::default() }
    }

    /// Makes the steps that the readers have yet to take the rest of the journal: of the files, those that are still
    /// there, each once and as it is now. Gives the readers and paths of the others.
    pub fn lead(
        &self,
        plan: &Plan,
        readers: &[Reader],
        repairs: u64,
        ahead: &mut [Vec<Mark>],
        journal: &mut Journal,
    ) -> Vec<(String, String)> {
        let (mut unread, mut seen, mut missing) = (HashMap::new(), HashSet::new(), Vec::new());
        for (reader, marks) in readers.iter().zip(&*ahead) {
            unread.extend(marks.iter().filter_map(|mark| {
                if let Mark::File(file) = mark { Some(((&reader.name, &file.path), file)) } else { None }
            }));
            seen.extend(
                reader
                    .position
                    .files
                    .iter()
                    .map(|file| (&reader.name, &file.path))
                    .filter(|key| !unread.contains_key(key)),
            );
        }
        let is_ahead = |name: &String, offsets: &Offsets| {
            readers.iter().any(|reader| reader.name == *name && distance(&reader.position.offsets, offsets) > 0)
        };
        let steps = self.steps.iter().filter_map(|step| match step {
            Step::Repair(number) => (*number > repairs).then(|| step.clone()),
            Step::Offsets(all) => all.iter().any(|(name, offsets)| is_ahead(name, offsets)).then(|| step.clone()),
            Step::File { reader, file }
                if readers.iter().any(|own| own.name == *reader) && seen.insert((reader, &file.path)) =>
            {
                let now = unread.get(&(reader, &file.path));
                missing.extend(now.is_none().then(|| (reader.clone(), file.path.clone())));
                Some(Step::File { reader: reader.clone(), file: (*now?).clone() })
            }
            Step::File { .. } => None,
        });
        journal.retake(steps.collect());
        if self.is_bound {
            let seen: HashSet<_> = seen.into_iter().map(|(reader, path)| (reader.clone(), path.clone())).collect();
            // A source that is new is read to its end.
            let known = readers
                .iter()
                .zip(ahead)
                .filter(|(reader, _)| self.manifest.fingerprint.has_source(&plan.sources[reader.pass.source].name));
            for (reader, marks) in known {
                marks.retain(
                    |mark| matches!(mark, Mark::File(file) if seen.contains(&(reader.name.clone(), file.path.clone()))),
                );
                marks.extend(self.manifest.read.offsets.get(&reader.name).cloned().map(Mark::Offsets));
            }
        }
        missing
    }
}
