//! The `kafka` source: committed messages in the order of their offsets, from the archive where it has them.
//!
//! Invariants:
//! - `at` is never past a message that has not been handed over, unless `accept_expired` let it go.
//! - A gap between offsets means nothing: markers, aborted and compacted messages leave such gaps.
//!   A loss shows in a partition's first retained offset, or in fewer messages than an earlier run counted.

mod archive;
mod batch;
mod consume;
mod expand;
mod registry;
mod watch;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldline_model::records::{Form, Origin, Records};
use foldline_plan::kafka::Topics;
use foldline_plan::source::Source;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::kafka::{Client, KafkaError, TIMEOUT};
use foldline_stores::position::{Mark, Offsets, Position, TopicPosition, distance};
use foldline_stores::{Patience, Store, block_on};

pub(crate) use self::expand::Expander;
use self::watch::{KafkaWatch, replaced};
use crate::cells::survey::Survey;
use crate::compacted::Compacted;
use crate::{Chunk, Connector, Piece, SourceError, Take, Watch};

pub struct KafkaSource {
    topics: Topics,
    watch: Arc<KafkaWatch>,
    patience: Patience,
    archive: Option<Archive>,
    compacted: Option<Compacted>,
    /// One for each topic.
    origins: Vec<Arc<Origin>>,
    /// Without one, records have just their original columns.
    expander: Option<Arc<Expander>>,
    survey: Option<Survey>,
    is_rebuild: bool,
    at: Offsets,
}

/// What the brokers and the archive hold now.
struct Sight {
    retained: Offsets,
    /// The archive's last commit, with its number.
    archived: Option<(u64, Commit)>,
}

impl KafkaSource {
    /// Gives messages whole and unparsed, and shows its progress in `group` whatever the properties say.
    pub fn for_archive(
        name: &str,
        topics: &Topics,
        group: &str,
        from: Offsets,
        patience: &Patience,
    ) -> Result<KafkaSource, SourceError> {
        let mut topics = Topics { archive: None, ..topics.clone() };
        topics.connection.properties.retain(|property| property.0 != "group.id");
        KafkaSource::connect(name, &topics, group, from, patience)
    }

    /// Gives messages whole and unparsed, from the archive too.
    pub fn unparsed(name: &str, topics: &Topics, from: Offsets) -> Result<KafkaSource, SourceError> {
        KafkaSource::connect(name, topics, "", from, &Patience::default())
    }

    /// `group` is the consumer group that shows progress, unless a property names one.
    pub(crate) fn connect(
        name: &str,
        topics: &Topics,
        group: &str,
        from: Offsets,
        patience: &Patience,
    ) -> Result<KafkaSource, SourceError> {
        let group = topics.connection.property("group.id").unwrap_or(group);
        let form = Form::Message { shows_all: true };
        let origin =
            |topic: &String| Arc::new(Origin { source: name.into(), file: topic.clone(), form, ..Origin::default() });
        Ok(KafkaSource {
            watch: Arc::new(KafkaWatch::new(Client::connect(&topics.connection, None)?, topics, group, patience)),
            topics: topics.clone(),
            patience: patience.clone(),
            archive: topics
                .archive
                .as_ref()
                .map(|location| Store::open(location, patience))
                .transpose()?
                .map(Archive::new),
            origins: topics.names.iter().map(origin).collect(),
            compacted: None,
            expander: None,
            survey: None,
            is_rebuild: false,
            at: from,
        })
    }

    pub(crate) fn parsing(
        mut self,
        source: &Source,
        from: &Position,
        is_rebuild: bool,
    ) -> Result<KafkaSource, SourceError> {
        let (needs, compacted) =
            (&source.needs, source.originals().map(|archive| Compacted::new(source, archive, false, &self.patience)));
        self.compacted = compacted.transpose()?;
        self.compacted.iter_mut().for_each(|compacted| compacted.from.clone_from(&from.bucket));
        let expander = Expander::new(source, &self.patience);
        let form = expander.form();
        self.origins.iter_mut().for_each(|origin| Arc::make_mut(origin).form = form);
        let is_unread = self.at.values().all(|topic| topic.first == topic.next);
        let survey = Survey::new(&self.origins[0].source, needs, is_unread);
        Ok(KafkaSource { expander: Some(expander.into()), survey: Some(survey), is_rebuild, ..self })
    }

    /// Work on the records is left to whoever iterates over the chunk.
    fn chunk(&self, batches: impl Iterator<Item = Result<Records, SourceError>> + Send + 'static, size: u64) -> Chunk {
        let expander = self.expander.clone();
        let expand = move |records: Result<Records, SourceError>| match &expander {
            Some(expander) => expander.expand(records?),
            None => records,
        };
        Chunk::new(batches.map(expand), size)
    }

    fn reached(&self) -> Piece {
        Piece::Reached(Mark::Offsets(self.at.clone()))
    }

    /// Gives new topics and partitions a position, and makes sure that each position can be read on from.
    fn look(&mut self) -> Result<Sight, SourceError> {
        self.watch.has_changed.store(false, Ordering::Release);
        let extent = || self.watch.client.extent(&self.topics.names, TIMEOUT);
        let retained = self.patience.retry(&self.watch.subject, KafkaError::may_pass, extent)?;
        let archived =
            self.archive.as_ref().map(|archive| block_on(archive.0.latest::<Commit>())).transpose()?.flatten();
        for (topic, now) in &retained {
            let stored = archived.as_ref().and_then(|(_, commit)| commit.offsets.get(topic));
            if stored.is_some_and(|stored| stored.id != now.id) {
                let hint = "give it a new `archive`; the old one can be read as a files source";
                return Err(SourceError::Replaced {
                    topic: topic.clone(),
                    holder: "its archive holds",
                    cause: "it has another id".into(),
                    hint,
                });
            }
            if self.at.get(topic).is_none_or(|at| self.is_rebuild && at.id != now.id) {
                self.at.insert(
                    topic.clone(),
                    TopicPosition::at_start(now.id.clone(), stored.unwrap_or(now).first.clone()),
                );
            }
            let Some(at) = self.at.get_mut(topic) else { continue };
            if let Some(error) = replaced(topic, at, &now.id, Some(&now.next)) {
                return Err(error);
            }
            // A partition that was added later is read from its very start.
            at.first.resize(now.next.len(), 0);
            at.next.resize(now.next.len(), 0);
            at.messages.resize(now.next.len(), 0);
            for (partition, (&next, &first)) in at.next.iter().zip(&now.first).enumerate() {
                let archived = stored.and_then(|stored| Some(*stored.first.get(partition)?..stored.next[partition]));
                let reach = archived.filter(|archived| archived.contains(&next)).map_or(next, |archived| archived.end);
                if reach < first && !self.topics.accept_expired {
                    return Err(SourceError::Expired { topic: topic.clone(), partition, offsets: reach..first });
                }
            }
        }
        self.is_rebuild = false;
        self.watch.expect(&self.at);
        Ok(Sight { retained, archived })
    }

    /// Moves a partition's position over offsets that nothing holds any more.
    fn pass_over(&mut self, topic: &str, partition: usize, to: i64, take: Take) -> Result<(), SourceError> {
        let Some(next) = self.at.get_mut(topic).map(|at| &mut at.next[partition]).filter(|next| **next < to) else {
            return Ok(());
        };
        if !self.topics.accept_expired {
            return Err(SourceError::Expired { topic: topic.into(), partition, offsets: *next..to });
        }
        tracing::warn!(
            topic,
            partition,
            from = *next,
            to = to - 1,
            "passing over offsets that neither the topic nor an archive holds"
        );
        *next = to;
        let _ = take(Piece::Lost { topic: topic.into(), partition, to });
        Ok(())
    }

    /// The offsets of a partition that are still to be read. Without `until`, they have no end.
    fn wanted(&self, topic: &str, partition: usize, until: Option<&Offsets>) -> Range<i64> {
        let Some(at) = self
            .at
            .get(topic)
            .filter(|at| partition < at.next.len() && self.topics.names.iter().any(|name| name == topic))
        else {
            return 0..0;
        };
        let end = |until: &Offsets| until.get(topic).filter(|until| until.id == at.id)?.next.get(partition).copied();
        at.next[partition]..until.map_or(i64::MAX, |until| end(until).unwrap_or(0))
    }

    /// Fails if an earlier run, which read up to `until`, met more messages on the way.
    fn verify_counts(&self, until: &Offsets) -> Result<(), SourceError> {
        for (topic, then) in
            until.iter().filter(|(topic, _)| self.topics.names.contains(topic) && !self.topics.accept_expired)
        {
            let Some(now) = self.at.get(topic).filter(|now| now.id == then.id) else { continue };
            if let Some((partition, (then, now))) =
                then.messages.iter().zip(&now.messages).enumerate().find(|(_, (then, now))| now < then)
            {
                return Err(SourceError::Compacted { topic: topic.clone(), partition, lacking: then - now });
            }
        }
        Ok(())
    }

    /// Reads the layer of the compacted archive that starts where it is, if there is one that ends by `until`.
    fn read_layer(&mut self, until: Option<&Offsets>, take: Take) -> Result<Option<ControlFlow<()>>, SourceError> {
        let Some(compacted) = &mut self.compacted else { return Ok(None) };
        compacted.refresh()?;
        let is_next = |[from, to]: &[Offsets; 2]| {
            let is_same = |(topic, at): (&String, &TopicPosition)| {
                to.get(topic).is_some_and(|to| {
                    to.id == at.id && to.first.iter().zip(&at.first).all(|(left, right)| left == right)
                })
            };
            self.at.len() == to.len()
                && self.at.iter().all(is_same)
                && distance(from, &self.at) + distance(&self.at, from) == 0
                && until
                    .is_none_or(|until| to.keys().all(|topic| until.contains_key(topic)) && distance(until, to) == 0)
        };
        let next = compacted
            .layers()
            .enumerate()
            .find(|(_, layer)| is_next(&layer.offsets))
            .map(|(index, layer)| (index, layer.offsets[1].clone()));
        compacted.verify_resumable(next.as_ref().map(|next| next.0))?;
        let Some((index, to)) = next else { return Ok(None) };
        let is_last = until.is_some_and(|until| distance(&to, until) == 0);
        if compacted.read(index, None, distance(&self.at, &to), is_last, take)?.is_break() {
            return Ok(Some(ControlFlow::Break(())));
        }
        self.at = to;
        Ok(Some(take(self.reached())))
    }

    fn read_until(&mut self, until: Option<&Offsets>, take: Take) -> Result<ControlFlow<()>, SourceError> {
        loop {
            let Sight { retained, archived } = self.look()?;
            match self.read_layer(until, take)? {
                Some(ControlFlow::Continue(())) => continue,
                Some(flow) => return Ok(flow),
                None => {}
            }
            if let (Some(archive), Some((last, commit))) = (self.archive.clone(), archived)
                && self.read_archive(&archive, (last, &commit.offsets), until, take)?.is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
            for (topic, now) in &retained {
                for (partition, &first) in now.first.iter().enumerate() {
                    self.pass_over(topic, partition, first.min(self.wanted(topic, partition, until).end), take)?;
                }
            }
            if take(self.reached()).is_break() {
                return Ok(ControlFlow::Break(()));
            }
            if let Some(flow) = self.consume(until, take)? {
                return Ok(flow);
            }
        }
    }
}

impl Connector for KafkaSource {
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError> {
        let mut ends = self.look()?.retained;
        ends.iter_mut().for_each(|(topic, end)| end.first.clone_from(&self.at[topic].first));
        Ok(vec![Mark::Offsets(ends)])
    }

    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError> {
        for mark in marks {
            let Mark::Offsets(until) = mark else { continue };
            if self.read_until(Some(until), take)?.is_break() {
                return Ok(());
            }
            self.verify_counts(until)?;
        }
        self.survey
            .iter()
            .filter(|survey| survey.is_telling() || !self.patience.is_endless())
            .try_for_each(Survey::conclude)
    }

    fn follow(&mut self, take: Take) -> Result<(), SourceError> {
        self.read_until(None, take).map(drop)
    }

    fn watch(&self) -> Option<Arc<dyn Watch>> {
        Some(self.watch.clone())
    }

    fn defer(&mut self) {
        self.compacted.iter_mut().for_each(|compacted| compacted.is_deferred = true);
    }

    fn narrow(&mut self, aggregate_id: &str) {
        self.compacted.iter_mut().for_each(|compacted| compacted.only = Some(aggregate_id.into()));
    }
}
