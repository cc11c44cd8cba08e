//! Reads the reference tables, and reads one again when it changes.
//!
//! They are not in checkpoints. A restart reads them anew, and their listings tell whether they are as they were.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldline_model::Row;
use foldline_plan::Plan;
use foldline_plan::purpose::Purpose;
use foldline_plan::table::Origin;
use foldline_sources::files::FilesSource;
use foldline_sources::{Chunk, Connector, Piece, SourceError};
use foldline_stores::Patience;
use foldline_stores::position::{Mark, SourceFile};

use crate::Error;
use crate::feed::{Feed, Target, Work};
use crate::shipping::Decoders;
use crate::snapshot::Snapshot;

enum Source {
    Files(Box<FilesSource>),
    /// What the listing stands for, until it has been read.
    Database(Snapshot),
}

pub(crate) struct ReferenceReader<'a> {
    pub index: usize,
    plan: &'a Arc<Plan>,
    patience: Patience,
    /// Where its failures are noted.
    troubles: Patience,
    source: Source,
    pub listing: Vec<SourceFile>,
    /// Where it may be read again: its rows, and those of the errors table.
    held: [HashMap<Row, isize>; 2],
}

impl<'a> ReferenceReader<'a> {
    /// `aside` is for the read stores, without which a run that follows goes on.
    pub fn open(plan: &'a Arc<Plan>, index: usize, patience: &Patience, aside: &Patience) -> Result<Self, Error> {
        let reference = &plan.references[index];
        let subject = format!("the table `{}`", reference.table.name);
        let database = |snapshot: Snapshot| (snapshot.listing(reference), Source::Database(snapshot));
        let (listing, source) = match &reference.origin {
            Origin::Files(files) => {
                let mut source = FilesSource::new(&reference.table.name, files, &reference.needs, patience);
                (source.list_some()?, Source::Files(source.into()))
            }
            Origin::Postgres(..) => {
                let may_pass =
                    |error: &Error| matches!(error, Error::Source(SourceError::Log(error)) if error.may_pass());
                database(patience.retry(&subject, may_pass, || Snapshot::take(reference))?)
            }
            Origin::Sink(..) if plan.options.purpose != Purpose::Current => database(Snapshot::default()),
            Origin::Sink(..) => database(match Snapshot::take(reference) {
                Err(error) if aside.is_endless() => {
                    aside.note_trouble(&subject, &error);
                    Snapshot::default()
                }
                outcome => outcome?,
            }),
        };
        let troubles = if reference.is_read_back() { aside } else { patience }.clone();
        Ok(ReferenceReader {
            index,
            plan,
            patience: patience.clone(),
            troubles,
            listing,
            source,
            held: Default::default(),
        })
    }

    fn read(
        &mut self,
        listing: &[SourceFile],
        take: &mut dyn FnMut(Chunk) -> ControlFlow<()>,
    ) -> Result<(), SourceError> {
        let marks: Vec<_> = listing.iter().cloned().map(Mark::File).collect();
        match &mut self.source {
            Source::Files(source) => source.read(&marks, &mut |piece| {
                if let Piece::Chunk(chunk) = piece { take(chunk) } else { ControlFlow::Continue(()) }
            }),
            Source::Database(snapshot) => {
                let _ = std::mem::take(snapshot).chunks(&self.plan.references[self.index]).try_for_each(take);
                Ok(())
            }
        }
    }

    /// Leaves the decoding to the workers, and so keeps nothing for [`ReferenceReader::next_change`].
    pub fn read_once(&mut self, feed: &Feed) -> Result<(), SourceError> {
        let target = Target::Reference(self.index);
        self.read(&self.listing.clone(), &mut |chunk| feed.push(&target, chunk))
    }

    /// How the files of `listing` differ from what was read before. After an error, nothing has changed.
    pub fn difference(&mut self, listing: Vec<SourceFile>) -> Result<Work, SourceError> {
        let (index, mut decoders) = (self.index, Decoders::new(self.plan, &Default::default()));
        let mut now = <[HashMap<Row, isize>; 2]>::default();
        let mut decode = |chunk: Chunk| {
            for records in chunk.batches {
                for (now, rows) in now.iter_mut().zip(decoders.reference(index, &records?)?) {
                    rows.into_iter().for_each(|row| *now.entry(row).or_default() += 1);
                }
            }
            Ok(())
        };
        let mut outcome: Result<(), SourceError> = Ok(());
        self.read(&listing, &mut |chunk| {
            outcome = decode(chunk);
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome?;
        let [rows, errors] = [0, 1].map(|table| {
            let mut before = std::mem::replace(&mut self.held[table], std::mem::take(&mut now[table]));
            let changed = self.held[table].iter().map(|(row, copies)| (row, copies - before.remove(row).unwrap_or(0)));
            let mut changes: Vec<_> =
                changed.filter(|change| change.1 != 0).map(|(row, copies)| (row.clone(), copies)).collect();
            changes.extend(before.into_iter().map(|(row, copies)| (row, -copies)));
            changes
        });
        self.listing = listing;
        Ok(Work::Reference { index: self.index, rows, errors })
    }

    /// The listing, if it differs. Files must also be as they were `seen` at the last look.
    fn look(&mut self, seen: &mut Option<Vec<SourceFile>>) -> Result<Option<Vec<SourceFile>>, Error> {
        let reference = &self.plan.references[self.index];
        let listing = if let Origin::Files(files) = &reference.origin {
            let mut source = FilesSource::new(&reference.table.name, files, &reference.needs, &self.patience);
            let listing = source.list_some();
            self.source = Source::Files(source.into());
            Some(listing?).filter(|listing| seen.replace(listing.clone()).as_ref() == Some(listing))
        } else {
            let snapshot = Snapshot::take(reference)?;
            let listing = snapshot.listing(reference);
            self.source = Source::Database(if listing == self.listing { Snapshot::default() } else { snapshot });
            Some(listing)
        };
        Ok(listing.filter(|listing| *listing != self.listing))
    }

    fn pause(&self) -> bool {
        match (&self.source, &self.plan.references[self.index].origin) {
            (Source::Files(source), _) => source.pause(false),
            (_, Origin::Postgres(_, interval)) => self.patience.sleep(*interval),
            (_, Origin::Sink(.., interval)) => {
                self.plan.options.purpose == Purpose::Current && self.patience.sleep(*interval)
            }
            (_, Origin::Files(_)) => false,
        }
    }

    /// Waits until the table has changed. `None` if the run stops.
    /// While it is missing or cannot be read, it stays as it was, and that is a trouble.
    pub fn next_change(&mut self) -> Option<Work> {
        let (subject, mut seen) = (format!("the table `{}`", self.plan.references[self.index].table.name), None);
        while self.pause() {
            match self.look(&mut seen).and_then(|listing| Ok(listing.map(|own| self.difference(own)).transpose()?)) {
                Err(error) => self.troubles.note_trouble(&subject, &error),
                Ok(change) => {
                    self.troubles.note_recovery(&subject);
                    if change.is_some() {
                        return change;
                    }
                }
            }
        }
        None
    }
}
