//! Gives everything that is read its place in source order, and cuts that order into ticks and epochs.
//!
//! An epoch ends only where every reader is at a mark, so the positions that go with it are exact.
//! The next one does not end before it has been committed, and reading waits if that takes long.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use foldline_operators::order::{Order, Reply, Task};
use foldline_plan::Plan;
use foldline_plan::table::Origin;
use foldline_sources::{BATCH_ROWS, Piece};
use foldline_stores::manifest::SourcePosition;
use foldline_stores::position::{Mark, Offsets, Position, SourceFile};
use foldline_stores::series::checksum;

use crate::checkpoint::manifest::Reading;
use crate::feed::{Feed, Target, Work};
use crate::freshness::Reached;
use crate::gather::Share;
use crate::health::Health;
use crate::journal::{Journal, Step};
use crate::readers::{self, Reader};
use crate::served::Tables;

const LIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Nobody sees the commits of a run that is catching up, so they only bound what a crash costs.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);
/// Reading waits for a commit that is this late.
const OVERDUE: Duration = Duration::from_secs(5);
/// Logs that go on taking turns would fill the journal, and make a rebuild crawl.
const NOTED_TURNS: usize = 1000;
/// While full batches keep coming, fewer ticks mean less work.
const BUSY_TICK: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// The epoch is what a checkpoint has restored.
    Restored,
    Save,
    Publish,
}

/// An epoch that has ended.
pub(crate) struct Sealed {
    pub purpose: Purpose,
    pub is_last: bool,
    pub replies: Receiver<Reply>,
    pub shares: Receiver<Share>,
    pub read: Reading,
    /// Entries of the journal.
    pub steps: Vec<u8>,
    pub sources: Vec<SourcePosition>,
    /// Dropped once the epoch has been dealt with.
    pub _receipt: Sender<()>,
}

pub(crate) struct Intake<'a> {
    pub plan: &'a Plan,
    pub feed: &'a Feed,
    pub readers: Vec<Reader>,
    pub journal: Journal,
    /// The number of the last repair.
    pub repairs: u64,
    pub listings: Vec<Vec<SourceFile>>,
    /// Whether anything has come since the last epoch ended.
    pub has_news: bool,
    /// Whether the sinks have yet to be given the tables as of the last epoch.
    pub is_unpublished: bool,
    pub tables: Option<&'a Tables>,
    /// Whether nothing can follow what is being read.
    pub is_reading_last: bool,
    health: &'a Health,
    saves: bool,
    epochs: Sender<Sealed>,
    receipt: Option<Receiver<()>>,
    noted_offsets: BTreeMap<String, Offsets>,
    /// For each aggregate, the log that last moved; and how often that has changed.
    last_logs: BTreeMap<usize, usize>,
    turns: usize,
    is_late: bool,
    epoch_began: Instant,
    /// When the first thing of the open tick came, and whether the last was a full batch.
    tick_began: Option<Instant>,
    is_busy: bool,
}

/// Of what the reference tables hold, and how they are read. A sink that is read back is no input of any table.
pub(crate) fn digest(plan: &Plan, listings: &[Vec<SourceFile>]) -> String {
    let tables = plan.references.iter().zip(listings).filter(|(own, _)| !own.is_read_back()).map(|(own, listing)| {
        (
            &own.table.name,
            match &own.origin {
                Origin::Files(files) => (
                    format!(
                        "{:?}",
                        (
                            files.format,
                            files.delimiter,
                            files.column_names.is_some(),
                            files.encoding.map(|own| own.name()),
                            files.notation
                        )
                    ),
                    listing,
                ),
                _ => (String::new(), listing),
            },
        )
    });
    checksum(&serde_json::to_vec(&tables.collect::<BTreeMap<_, _>>()).expect("listings have only text keys"))
}

impl<'a> Intake<'a> {
    pub fn new(plan: &'a Plan, feed: &'a Feed, health: &'a Health, saves: bool, epochs: Sender<Sealed>) -> Intake<'a> {
        Intake {
            plan,
            feed,
            readers: Vec::new(),
            journal: Journal::default(),
            repairs: 0,
            listings: Vec::new(),
            has_news: false,
            is_unpublished: true,
            tables: None,
            is_reading_last: false,
            health,
            saves,
            epochs,
            receipt: None,
            noted_offsets: BTreeMap::new(),
            last_logs: BTreeMap::new(),
            turns: 0,
            is_late: false,
            epoch_began: Instant::now(),
            tick_began: None,
            is_busy: false,
        }
    }

    pub fn add(&mut self, work: Work) -> ControlFlow<()> {
        self.has_news = true;
        self.tick_began.get_or_insert_with(Instant::now);
        self.feed.add(work)
    }

    fn offsets(&self) -> BTreeMap<String, Offsets> {
        let logs = self.readers.iter().filter(|reader| !reader.position.offsets.is_empty());
        logs.map(|reader| (reader.name.clone(), reader.position.offsets.clone())).collect()
    }

    fn note_end(&self) {
        self.tables.iter().for_each(|tables| tables.note_end(self.feed.tick(), Reached::of(self.plan, self.offsets())));
    }

    fn note_offsets(&mut self) {
        let offsets = self.offsets();
        if !self.journal.is_retaking() && offsets != self.noted_offsets {
            self.journal.note(Step::Offsets(offsets.clone()));
        }
        self.noted_offsets = offsets;
    }

    /// Notes a file or a repair, after how far the logs had come before it.
    pub fn note(&mut self, step: Step) {
        self.note_offsets();
        self.journal.note(step);
        self.has_news = true;
    }

    /// Notes where one log takes over from another that feeds the same aggregate.
    fn note_turn(&mut self, reader: usize) {
        let mut is_turn = false;
        for &aggregate in &self.readers[reader].pass.aggregates {
            is_turn |= self
                .last_logs
                .insert(aggregate, reader)
                .map_or(self.plan.aggregates[aggregate].sources.len() > 1, |last| last != reader);
        }
        if is_turn && self.turns < NOTED_TURNS {
            self.turns += 1;
            self.note_offsets();
        }
    }

    pub fn accept(&mut self, reader: usize, piece: Piece) -> ControlFlow<()> {
        match piece {
            Piece::Chunk(mut chunk) => {
                self.is_busy = chunk.size >= BATCH_ROWS as u64;
                self.health.arrive(reader, self.feed.tick(), std::mem::take(&mut chunk.times));
                self.add(Work::Records(Target::Events(self.readers[reader].pass.clone()), chunk))
            }
            Piece::Lost { .. } => Continue(()),
            Piece::Passed(mark) => {
                self.reach(reader, mark);
                Continue(())
            }
            Piece::Reached(mark) => {
                self.reach(reader, mark);
                self.keep_time()
            }
            Piece::Between { position, is_final } => {
                self.add(Work::Order(Order {
                    task: Task::Retire { is_final: is_final && self.is_reading_last },
                    reply: None,
                }))?;
                self.readers[reader].position.bucket.clone_from(&position);
                if position.is_some() { self.keep_time() } else { Continue(()) }
            }
        }
    }

    fn reach(&mut self, reader: usize, mark: Mark) {
        match &mark {
            Mark::File(file) => self.note(Step::File { reader: self.readers[reader].name.clone(), file: file.clone() }),
            Mark::Offsets(offsets) => {
                if *offsets != self.readers[reader].position.offsets {
                    self.has_news = true;
                    self.tick_began.get_or_insert_with(Instant::now);
                    self.note_turn(reader);
                }
                self.health.reach(reader, offsets);
            }
        }
        self.readers[reader].position.advance(mark);
    }

    /// Ends the tick or the epoch if it is time to. Every reader must be at a mark.
    pub fn keep_time(&mut self) -> ControlFlow<()> {
        let is_following = self.health.is_following();
        let interval =
            self.plan.commit_interval.unwrap_or(if is_following { LIVE_INTERVAL } else { CATCH_UP_INTERVAL });
        let is_due = self.saves
            && (self.has_news || (is_following && self.health.is_alarm_due()))
            && self.epoch_began.elapsed() >= interval;
        let is_free = self.receipt.as_ref().is_none_or(|receipt| receipt.try_recv() != Err(mpsc::TryRecvError::Empty));
        let is_late = is_following && !is_free && self.epoch_began.elapsed() >= OVERDUE;
        match (std::mem::replace(&mut self.is_late, is_late), is_late) {
            (false, true) => {
                self.health.patience.note_trouble("the commit", &"a store or a sink has not answered for five seconds")
            }
            (true, false) => self.health.patience.note_recovery("the commit"),
            _ => {}
        }
        if is_following && self.tick_began.is_some_and(|began| !self.is_busy || began.elapsed() >= BUSY_TICK) {
            self.tick_began = None;
            self.note_end();
            self.feed.advance();
        }
        if is_due && (is_free || self.epoch_began.elapsed() >= interval + OVERDUE) {
            return self.seal(if is_following { Purpose::Publish } else { Purpose::Save }, false);
        }
        if self.feed.has_failed() { Break(()) } else { Continue(()) }
    }

    /// Waits until the last epoch that has ended has been dealt with.
    pub fn wait(&mut self) -> ControlFlow<()> {
        self.receipt.take().map(|receipt| receipt.recv());
        if self.feed.has_failed() { Break(()) } else { Continue(()) }
    }

    pub fn seal(&mut self, purpose: Purpose, is_last: bool) -> ControlFlow<()> {
        self.wait()?;
        let saves = self.saves && purpose != Purpose::Restored;
        let ((reply, replies), (share, shares), (_receipt, receipt)) =
            (mpsc::sync_channel(2), mpsc::channel(), mpsc::channel());
        self.feed.add(Work::Order(Order { task: Task::Seal { saves, is_last }, reply: Some(reply) }))?;
        self.note_end();
        self.feed.seal(share);
        let references = self.plan.references.iter().zip(&self.listings).map(|(reference, listing)| {
            let position = Position { files: listing.clone(), ..Position::default() };
            readers::describe(&reference.table.name, reference.origin.to_string(), &position)
        });
        let sealed = Sealed {
            purpose,
            is_last,
            replies,
            shares,
            read: Reading {
                offsets: self.offsets(),
                buckets: self
                    .readers
                    .iter()
                    .filter_map(|own| Some((own.name.clone(), own.position.bucket.clone()?)))
                    .collect(),
                steps_taken: self.journal.taken,
                repairs: self.repairs,
                references: digest(self.plan, &self.listings),
            },
            steps: if saves { self.journal.take_unsaved() } else { Vec::new() },
            sources: self.readers.iter().map(|reader| reader.describe(self.plan)).chain(references).collect(),
            _receipt,
        };
        self.is_unpublished = if purpose == Purpose::Restored { self.is_unpublished } else { purpose == Purpose::Save };
        (self.has_news, self.tick_began, self.epoch_began, self.receipt) = (false, None, Instant::now(), Some(receipt));
        self.epochs.send(sealed).map_or(Break(()), Continue)
    }
}
