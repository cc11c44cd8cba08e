//! Reads the reference tables, and reads one again when its files change.
//!
//! They are not in checkpoints. A restart reads them anew, and their listings tell whether they are as they were.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldline_model::Row;
use foldline_plan::Plan;
use foldline_plan::table::Reference;
use foldline_sources::files::FilesSource;
use foldline_sources::{Chunk, Connector, Piece, SourceError};
use foldline_stores::Patience;
use foldline_stores::position::{Mark, SourceFile};

use crate::feed::{Feed, Target, Work};
use crate::shipping::Decoders;

pub(crate) struct ReferenceReader<'a> {
    pub index: usize,
    plan: &'a Arc<Plan>,
    patience: Patience,
    source: FilesSource,
    pub listing: Vec<SourceFile>,
    /// Where it may be read again: its rows, and those of the errors table.
    held: [HashMap<Row, isize>; 2],
}

impl<'a> ReferenceReader<'a> {
    pub fn open(plan: &'a Arc<Plan>, index: usize, patience: &Patience) -> Result<Self, SourceError> {
        let reference = &plan.references[index];
        let mut source = FilesSource::new(&reference.table.name, &reference.files, &reference.needs, patience);
        Ok(ReferenceReader {
            index,
            plan,
            patience: patience.clone(),
            listing: source.list_some()?,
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
        self.source.read(&marks, &mut |piece| {
            if let Piece::Chunk(chunk) = piece { take(chunk) } else { ControlFlow::Continue(()) }
        })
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

    /// Waits until the files have changed and then stayed the same for a while. `None` if the run stops.
    /// While they are missing or cannot be read, the table stays as it was, and that is a trouble.
    pub fn next_change(&mut self) -> Option<Work> {
        let Reference { table, files, needs } = &self.plan.references[self.index];
        let (subject, mut seen) = (format!("the table `{}`", table.name), None);
        while self.source.pause(false) {
            self.source = FilesSource::new(&table.name, files, needs, &self.patience);
            let outcome = self.source.list_some().and_then(|listing| match seen.replace(listing.clone()) {
                _ if listing == self.listing => Ok(None),
                Some(before) if before == listing => self.difference(listing).map(Some),
                _ => Ok(None),
            });
            match outcome {
                Err(error) => self.patience.note_trouble(&subject, &error),
                Ok(change) => {
                    self.patience.note_recovery(&subject);
                    if change.is_some() {
                        return change;
                    }
                }
            }
        }
        None
    }
}
