//! The `files` source: Parquet, JSON and CSV on disk or in an object store.
//!
//! Files that are found together are read in the order of their paths, by ranged requests that run
//! ahead of the decoding. A file is known by its path, so one that appears late is read whatever its
//! name or time.

mod avro;
mod cover;
mod csv;
mod framing;
mod header;
mod input;
mod listing;
mod parquet;
mod partition;
mod split;
mod text;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arrow::array::AsArray;
use foldline_model::records::{Flaw, Form, Records};
use foldline_plan::binding::Needs;
use foldline_plan::files::Files;
use foldline_plan::files::Format;
use foldline_plan::source::{Medium, Source};
use foldline_stores::position::{Mark, Position, SourceFile};
use foldline_stores::{File, Patience, ReadAhead, Store};
use futures::FutureExt;
use futures::future::BoxFuture;

use self::cover::{Cover, Stretch};
pub(crate) use self::input::Request;
use self::input::{Fetched, Input, identify};
use crate::cells::survey::Survey;
use crate::compacted::{Compacted, Expand};
use crate::{Chunk, Connector, Piece, SourceError, Take, Ticket};

const LISTING_DUTY: u32 = 40;
const LONGEST_REST: Duration = Duration::from_secs(30);

pub struct FilesSource {
    name: String,
    files: Files,
    needs: Arc<Needs>,
    patience: Patience,
    /// Whether reading a file a second time could count its events twice.
    is_read_once: bool,
    /// Whether what lies ahead must have every file, since an earlier run's steps name them.
    is_rebuild: bool,
    read: HashMap<String, SourceFile>,
    /// The last listing, by the names that positions use.
    listed: HashMap<String, (Store, File)>,
    listing_time: Duration,
    /// A reference table has none.
    compacted: Option<Compacted>,
    cover: Cover,
    is_deferred: bool,
    /// For tickets.
    store: Option<Store>,
}

/// Whether a flaw is one that parsing the record's text again would not show.
pub fn is_damage(detail: &str) -> bool {
    [split::Damage::Oversized, split::Damage::StrayQuote].iter().any(|damage| damage.to_string() == detail)
}

/// What the texts of two files must share to be parsed alike.
pub fn dialect(source: &Source, path: &str) -> String {
    let Medium::Files(files) = &source.medium else { return String::new() };
    format!("{:?} {}", files.format.or(listing::kind(path).0), header::usual_delimiter(files, path))
}

/// A flaw that the records have already is their damage.
pub(crate) fn expander(name: &str, files: &Files, needs: &Needs) -> Result<Expand, SourceError> {
    let (name, files, needs) = (name.to_string(), files.clone(), Arc::new(needs.clone()));
    let store = Store::open(&files.location, &Patience::default())?;
    Ok(Arc::new(move |records: Records| {
        if records.origin.form == Form::Columns {
            return Ok(records);
        }
        let file = File { path: records.origin.file.clone(), bytes: 0, etag: None, modified: SystemTime::UNIX_EPOCH };
        let input =
            Arc::new(Input { origin: records.origin.clone(), ..Input::new(&name, &files, &needs, &store, file)? });
        let reader = text::Reader::new(&input, &files, || &records.origin.header)?;
        let damage =
            |row: usize| match &records.flaws[records.flaws.binary_search_by_key(&(row as u32), |flaw| flaw.0).ok()?].1
            {
                Flaw::Unreadable(damage) => Some(damage.clone()),
                Flaw::Tombstone => None,
            };
        reader.records(records.batch.column(0).as_binary().clone(), records.positions, damage)
    }))
}

impl FilesSource {
    pub fn new(name: &str, files: &Files, needs: &Needs, patience: &Patience) -> FilesSource {
        FilesSource {
            name: name.into(),
            files: files.clone(),
            needs: Arc::new(needs.clone()),
            patience: patience.clone(),
            is_read_once: false,
            is_rebuild: false,
            read: HashMap::new(),
            listed: HashMap::new(),
            listing_time: Duration::ZERO,
            compacted: None,
            cover: Cover::default(),
            is_deferred: false,
            store: None,
        }
    }

    /// `None` unless the source is files. With `is_whole`, records come with all their columns.
    pub fn of(source: &Source, is_whole: bool, patience: &Patience) -> Result<Option<FilesSource>, SourceError> {
        let Medium::Files(files) = &source.medium else { return Ok(None) };
        let needs = Needs { whole_record: is_whole || source.needs.whole_record, ..source.needs.clone() };
        let compacted = Some(Compacted::new(source, files.root().0, is_whole, patience)?);
        Ok(Some(FilesSource { compacted, ..FilesSource::new(&source.name, files, &needs, patience) }))
    }

    pub(crate) fn after(mut self, from: &Position, is_read_once: bool, is_rebuild: bool) -> FilesSource {
        self.compacted.iter_mut().for_each(|compacted| compacted.from.clone_from(&from.bucket));
        FilesSource {
            read: from.files.iter().map(|file| (file.path.clone(), file.clone())).collect(),
            is_read_once,
            is_rebuild,
            ..self
        }
    }

    /// All of the files that are there now, or that a compacted archive has, in source order.
    pub fn list(&mut self) -> Result<Vec<SourceFile>, SourceError> {
        let started = Instant::now();
        let (store, listed, is_compacted) = listing::list(&self.files, self.compacted.is_some(), &self.patience)?;
        self.listing_time = started.elapsed();
        let mut files: Vec<_> = listed.iter().map(|file| identify(&store, file)).collect();
        self.listed =
            files.iter().zip(listed).map(|(known, file)| (known.path.clone(), (store.clone(), file))).collect();
        self.cover = Cover::default();
        // After the listing, so that no file is missed that has been compacted and removed meanwhile.
        if let Some(compacted) = self.compacted.as_mut().filter(|_| is_compacted) {
            compacted.refresh()?;
            let glob = self.files.root().1;
            (self.cover, files) = Cover::of(compacted, files, &|path| Files::wants(glob, path.as_ref()))?;
        }
        Ok(files)
    }

    /// As of the last listing.
    pub fn is_present(&self, file: &SourceFile) -> bool {
        self.listed.get(&file.path).is_some_and(|(store, listed)| identify(store, listed) == *file)
    }

    /// Whether the source's url names one file.
    pub fn is_one_file(&self) -> bool {
        self.listed.values().any(|(_, file)| file.path.is_empty())
    }

    pub fn compacted(&mut self) -> &mut Compacted {
        self.compacted.as_mut().expect("it is a source's")
    }

    /// Fails unless the compacted archive has just the source's files.
    pub fn verify_compacted(&mut self) -> Result<(), SourceError> {
        let (files, compacted) = (self.list_some()?, self.compacted.as_ref().expect("it is a source's"));
        let is_all = compacted.layers().map(|layer| layer.files.len()).sum::<usize>() == files.len();
        match files.iter().find(|file| !self.cover.has(file)) {
            None if is_all => Ok(()),
            None => {
                Err(compacted
                    .refusal("it has files that the source's url leaves out", "let the url name the whole folder"))
            }
            Some(file) => Err(compacted.refusal(
                format!("it lacks {}, and commands look aggregates up in it", file.path),
                "run `foldline compact`",
            )),
        }
    }

    /// As [`FilesSource::list`], for a source that must have something to read.
    pub fn list_some(&mut self) -> Result<Vec<SourceFile>, SourceError> {
        let files = self.list()?;
        match files.first() {
            None => Err(SourceError::NoFiles { name: self.name.clone(), location: self.files.location.to_string() }),
            Some(first)
                if let Some((store, first)) =
                    self.listed.get(&first.path).filter(|_| files.iter().all(|file| file.bytes == 0)) =>
            {
                Err(SourceError::Unreadable {
                    file: store.location(&first.path).to_string(),
                    cause: "it is empty".into(),
                })
            }
            _ => Ok(files),
        }
    }

    /// Waits until the next listing is due. Returns false if the run stops.
    /// Unless a file is about to be read, listings take only a small part of the time.
    pub fn pause(&self, is_expecting: bool) -> bool {
        let rest = if is_expecting { Duration::ZERO } else { (self.listing_time * LISTING_DUTY).min(LONGEST_REST) };
        self.patience.sleep(self.files.poll_interval.max(rest))
    }

    /// A file that has changed is read again, and sequencing drops the events that it had before.
    fn unread(&self, mut files: Vec<SourceFile>) -> Result<Vec<SourceFile>, SourceError> {
        files.retain(|file| self.read.get(&file.path) != Some(file));
        if self.is_read_once && !files.is_empty() {
            let mut gone = HashMap::<u64, Vec<&SourceFile>>::new();
            self.read
                .values()
                .filter(|read| !self.listed.contains_key(&read.path) && !self.cover.has(read))
                .for_each(|read| gone.entry(read.bytes).or_default().push(read));
            let has_moved = |file: &SourceFile| {
                let is_same = |read: &&SourceFile| {
                    read.etag == file.etag
                        || Path::new(&read.path).ends_with(&file.path)
                        || Path::new(&file.path).ends_with(&read.path)
                };
                gone.get(&file.bytes).is_some_and(|gone| gone.iter().any(is_same))
            };
            if let Some(file) = files.iter().find(|file| self.read.contains_key(&file.path) || has_moved(file)) {
                return Err(SourceError::Changed { name: self.name.clone(), file: file.path.clone() });
            }
        }
        Ok(files)
    }

    /// The unread files that are whole. On disk a file can be seen while it is written, so it must be as it was `seen` before.
    fn whole(&mut self, seen: &mut HashSet<SourceFile>) -> Result<Vec<Mark>, SourceError> {
        let listed = self.list()?;
        let unread = self.unread(listed)?;
        let is_whole = |file: &&SourceFile| {
            self.cover.has(file) || (file.bytes > 0 && (!self.listed[&file.path].0.is_local() || seen.contains(*file)))
        };
        let marks = unread.iter().filter(is_whole).cloned().map(Mark::File).collect();
        *seen = unread.into_iter().collect();
        Ok(marks)
    }

    fn read_originals(&mut self, files: &[&SourceFile], take: Take) -> Result<ControlFlow<()>, SourceError> {
        let mut inputs = Vec::new();
        for wanted in files {
            match self.listed.get(&wanted.path) {
                Some((store, file)) => inputs.push(Arc::new(Input {
                    is_deferred: self.is_deferred,
                    ..Input::new(&self.name, &self.files, &self.needs, store, file.clone())?
                })),
                None => return Err(SourceError::Gone { name: self.name.clone(), file: wanted.path.clone() }),
            }
        }
        let requests = |input: &Arc<Input>| {
            let end = Fetched::End(identify(&input.store, &input.file));
            let end: Request<Fetched> = (0, async { Ok(end) }.boxed());
            (0, input::requests(input.clone()).map(|requests| Ok(requests?.into_iter().chain([end]).collect())).boxed())
        };
        let files = ReadAhead::new(inputs.iter().map(requests));
        let failed = |error: SourceError| vec![(0, async { Err(error) }.boxed())];
        let mut pieces = ReadAhead::new(files.flat_map(|requests: Result<Vec<_>, _>| requests.unwrap_or_else(failed)));
        let mut survey = Survey::new(&self.name, &self.needs, self.read.is_empty());
        while let Some(piece) = pieces.next() {
            let flow = match piece? {
                Fetched::RowGroup(chunk) => take(Piece::Chunk(chunk)),
                Fetched::Text(input, bytes, is_last) => {
                    let rest = text::Pieces { bytes, is_last, later: &mut pieces };
                    let take = &mut |chunk| take(Piece::Chunk(chunk));
                    match input.format {
                        Format::Avro => avro::read(&input, rest, take)?,
                        _ => text::read(&input, &self.files, rest, &mut survey, take)?,
                    }
                }
                Fetched::End(file) => {
                    if inputs.last().is_some_and(|last| last.origin.file == file.path) {
                        survey.conclude()?;
                    }
                    self.read.insert(file.path.clone(), file.clone());
                    take(Piece::Reached(Mark::File(file)))
                }
            };
            if flow.is_break() {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    pub(crate) fn redeem(
        &mut self,
        ticket: &Ticket,
    ) -> Result<BoxFuture<'static, Result<Chunk, SourceError>>, SourceError> {
        let store = self.store.take().map_or_else(|| Store::open(self.files.root().0, &self.patience), Ok)?;
        let input =
            Arc::new(Input::new(&self.name, &self.files, &self.needs, self.store.insert(store), ticket.file())?);
        let group = ticket.group;
        Ok(async move {
            let request = parquet::requests(input.clone(), Some(group)).await?.pop();
            match request
                .ok_or_else(|| input.unreadable("it lacks a row group that another process has seen"))?
                .1
                .await?
            {
                Fetched::RowGroup(chunk) => Ok(chunk),
                _ => unreachable!("a Parquet file has row groups"),
            }
        }
        .boxed())
    }
}

impl Connector for FilesSource {
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError> {
        let listed = if self.read.is_empty() && !self.patience.is_endless() { self.list_some()? } else { self.list()? };
        let unread = self.unread(listed)?;
        let is_fresh = |file: &SourceFile| {
            let Some((store, file)) = self.listed.get(&file.path).filter(|_| !self.cover.has(file)) else {
                return false;
            };
            store.is_local() && !file.modified.elapsed().is_ok_and(|age| age >= self.files.poll_interval)
        };
        if !(self.patience.is_endless() && unread.iter().any(is_fresh)) {
            return Ok(unread.into_iter().map(Mark::File).collect());
        }
        // Files that come later are not waited for, since they may never stop coming.
        let awaited: HashSet<_> = unread.iter().map(|file| file.path.clone()).collect();
        let is_awaited = |file: &SourceFile| file.bytes > 0 && awaited.contains(&file.path);
        let mut seen = unread.into_iter().collect();
        loop {
            let (goes_on, marks) = (self.pause(true), self.whole(&mut seen)?);
            let whole = marks.iter().filter(|mark| matches!(mark, Mark::File(file) if is_awaited(file))).count();
            if !(self.is_rebuild && goes_on) || whole == seen.iter().filter(|file| is_awaited(file)).count() {
                return Ok(marks);
            }
            tracing::info!(source = self.name, "the rebuild waits for files that are being written");
        }
    }

    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError> {
        let files: Vec<_> =
            marks.iter().filter_map(|mark| if let Mark::File(file) = mark { Some(file) } else { None }).collect();
        let (mut rest, mut flow) = (&files[..], ControlFlow::Continue(()));
        while !rest.is_empty() && flow.is_continue() {
            let is_narrow = self.compacted.as_ref().is_some_and(|compacted| compacted.only.is_some());
            let stretch = self.cover.first(self.compacted.as_ref(), rest, &|file| is_narrow || !self.is_present(file));
            let (Stretch::Originals(count) | Stretch::Layer(_, count, _)) = stretch;
            let whole = if let Stretch::Layer(index, _, None) = stretch { Some(index) } else { None };
            self.compacted.iter().try_for_each(|compacted| compacted.verify_resumable(whole))?;
            let own;
            (own, rest) = rest.split_at(count);
            let (Stretch::Layer(index, _, wanted), Some(compacted)) = (stretch, &mut self.compacted) else {
                flow = self.read_originals(own, take)?;
                continue;
            };
            flow = compacted.read(index, wanted, own.iter().map(|file| file.bytes).sum(), rest.is_empty(), take)?;
            for (position, file) in own.iter().enumerate() {
                if flow.is_continue() {
                    self.read.insert(file.path.clone(), SourceFile::clone(file));
                    let piece = if position + 1 < count { Piece::Passed } else { Piece::Reached };
                    flow = take(piece(Mark::File(SourceFile::clone(file))));
                }
            }
        }
        Ok(())
    }

    fn follow(&mut self, take: Take) -> Result<(), SourceError> {
        let mut seen = HashSet::new();
        while self.pause(seen.iter().any(|file: &SourceFile| file.bytes > 0)) {
            let marks = self.whole(&mut seen)?;
            self.read(&marks, take)?;
        }
        Ok(())
    }

    fn defer(&mut self) {
        self.is_deferred = true;
        self.compacted.iter_mut().for_each(|compacted| compacted.is_deferred = true);
    }

    fn narrow(&mut self, aggregate_id: &str) {
        self.compacted.iter_mut().for_each(|compacted| compacted.only = Some(aggregate_id.into()));
    }
}
