//! One reader for each pass over a source: where it starts, and what it has ahead.

use foldline_operators::decode::Pass;
use foldline_plan::Plan;
use foldline_plan::source::Medium;

use foldline_stores::manifest::SourcePosition;
use foldline_stores::position::{Mark, Position};

use crate::checkpoint::manifest::Reading;
use crate::journal::{Journal, Step};
use crate::passes;

pub(crate) struct Reader {
    /// The source's name, with a number after it for a further pass.
    pub name: String,
    pub pass: Pass,
    pub position: Position,
}

/// With the positions that a checkpoint gives them.
pub(crate) fn readers(plan: &Plan, read: &Reading, journal: &Journal) -> Vec<Reader> {
    let mut readers: Vec<Reader> = Vec::new();
    for pass in passes(plan) {
        let name = match (
            readers.iter().filter(|reader| reader.pass.source == pass.source).count(),
            &plan.sources[pass.source].name,
        ) {
            (0, name) => name.clone(),
            (earlier, name) => format!("{name} (pass {})", earlier + 1),
        };
        let own = |step: &Step| {
            if let Step::File { reader, file } = step
                && *reader == name
            {
                Some(file.clone())
            } else {
                None
            }
        };
        let files = journal.steps[..journal.taken].iter().filter_map(own).collect();
        let position = Position {
            files,
            offsets: read.offsets.get(&name).cloned().unwrap_or_default(),
            bucket: read.buckets.get(&name).cloned(),
        };
        readers.push(Reader { name, pass, position });
    }
    readers
}

pub(crate) fn describe(name: &str, url: String, Position { files, offsets, .. }: &Position) -> SourcePosition {
    let last = files[files.len().saturating_sub(SourcePosition::FILES)..].into();
    SourcePosition { name: name.into(), url, file_count: files.len() as u64, files: last, offsets: offsets.clone() }
}

impl Reader {
    pub fn describe(&self, plan: &Plan) -> SourcePosition {
        let url = match &plan.sources[self.pass.source].medium {
            Medium::Files(files) => files.location.to_string(),
            Medium::Table(database) => database.to_string(),
            Medium::Kafka(topics) => format!("kafka://{}", topics.connection.brokers),
        };
        describe(&self.name, url, &self.position)
    }

    /// For a rebuild: drops the topics that are no longer read, or are not the ones that were.
    pub fn forget_lost_topics(&mut self, ahead: &[Mark]) {
        let [Mark::Offsets(ends)] = ahead else { return self.position.offsets.clear() };
        for (topic, _) in
            self.position.offsets.extract_if(.., |topic, at| ends.get(topic).is_none_or(|end| end.id != at.id))
        {
            tracing::warn!(
                source = self.name,
                topic,
                "the messages that were read of this topic are not in the rebuild"
            );
        }
    }
}
