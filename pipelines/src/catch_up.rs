//! Brings a run to the ends that its sources had when it started.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Break, Continue};

use foldline_sources::{Connector, Piece};
use foldline_stores::Patience;
use foldline_stores::position::{Mark, distance};

use crate::Error;
use crate::intake::Intake;
use crate::journal::Step;
use crate::repairs::Repairs;

/// How far a run has come in catching up.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// In bytes of files and offsets of logs.
    Reading {
        done: u64,
        total: u64,
    },
    Publishing,
}

pub(crate) struct Tracker<'a> {
    done: u64,
    total: u64,
    report: &'a dyn Fn(Progress),
}

impl<'a> Tracker<'a> {
    pub fn new(total: u64, report: &'a dyn Fn(Progress)) -> Tracker<'a> {
        Tracker { done: 0, total, report }
    }

    pub fn add(&mut self, size: u64) {
        self.done += size;
        (self.report)(Progress::Reading { done: self.done, total: self.total });
    }
}

/// Takes the steps that a rebuild has left, reads each source to its end, and applies the repairs that
/// wait, unless it `is_bound` to those among the steps.
pub(crate) fn catch_up(
    patience: &Patience,
    intake: &mut Intake,
    connectors: &mut [Box<dyn Connector>],
    mut ahead: Vec<Vec<Mark>>,
    (repairs, is_bound): (Option<&Repairs>, bool),
    report: &dyn Fn(Progress),
) -> Result<ControlFlow<()>, Error> {
    let size = |(reader, mark): (usize, &Mark)| match mark {
        Mark::File(file) => file.bytes,
        Mark::Offsets(ends) => distance(&intake.readers[reader].position.offsets, ends),
    };
    let total = ahead
        .iter()
        .enumerate()
        .flat_map(|(reader, marks)| marks.iter().map(move |mark| (reader, mark)))
        .map(size)
        .sum();
    let mut progress = Tracker::new(total, report);
    let is_over = |intake: &Intake| patience.is_stopping() || intake.feed.has_failed();
    let mut read = |intake: &mut Intake, reader: usize, marks: &[Mark]| {
        connectors[reader].read(marks, &mut |piece| {
            let is_mark = piece.is_mark();
            if let Piece::Chunk(chunk) = &piece {
                progress.add(chunk.size);
            }
            intake.accept(reader, piece)?;
            if is_mark && patience.is_stopping() { Break(()) } else { Continue(()) }
        })
    };

    let was_retaking = intake.journal.is_retaking();
    while let Some(step) = intake.journal.steps.get(intake.journal.taken).cloned().filter(|_| !is_over(intake)) {
        let find = |intake: &Intake, name: &String| intake.readers.iter().position(|reader| reader.name == *name);
        match &step {
            Step::File { reader: name, .. } if let Some(reader) = find(intake, name) => {
                let own = intake.journal.steps[intake.journal.taken..].iter().map_while(|step| match step {
                    Step::File { reader, file } if reader == name => Some(Mark::File(file.clone())),
                    _ => None,
                });
                let marks: Vec<_> = own.collect();
                read(intake, reader, &marks)?;
            }
            Step::Repair(number) if let Some(repairs) = repairs => repairs.apply(repairs.expect(*number)?, intake),
            _ => {
                for reader in 0..intake.readers.len() {
                    if let Step::Offsets(offsets) = &step
                        && let Some(offsets) = offsets.get(&intake.readers[reader].name).filter(|_| !is_over(intake))
                    {
                        read(intake, reader, &[Mark::Offsets(offsets.clone())])?;
                    }
                }
                intake.journal.taken += usize::from(!is_over(intake));
            }
        }
    }
    for (reader, marks) in ahead.iter_mut().enumerate().take_while(|_| !patience.is_stopping()) {
        if was_retaking {
            let taken: HashSet<_> = intake.readers[reader].position.files.iter().collect();
            marks.retain(|mark| !matches!(mark, Mark::File(file) if taken.contains(file)));
        }
        if !is_over(intake) {
            intake.is_reading_last = repairs.is_none() && reader + 1 == intake.readers.len();
            read(intake, reader, marks)?;
        }
    }
    while let Some(repairs) = repairs.filter(|_| !is_bound && !is_over(intake))
        && let Some(decision) = repairs.get(intake.repairs + 1)?
    {
        repairs.apply(decision, intake);
    }
    Ok(if is_over(intake) { Break(()) } else { Continue(()) })
}
