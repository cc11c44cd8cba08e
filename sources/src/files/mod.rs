//! The `files` source: Parquet, JSON and CSV on disk or in an object store.
//!
//! Files that are found together are read in the order of their paths, by ranged requests that run
//! ahead of the decoding. A file is known by its path, so one that appears late is read whatever its
//! name or time.

mod csv;
mod framing;
mod input;
mod listing;
mod parquet;
mod partition;
mod split;
mod text;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arrow::array::AsArray;
use foldline_model::records::{Form, Records};
use foldline_plan::binding::Needs;
use foldline_plan::files::Files;
use foldline_stores::position::{Mark, SourceFile};
use foldline_stores::{File, Patience, ReadAhead, Store};
use futures::FutureExt;

use self::input::{Fetched, Input, Request, identify};
use crate::cells::survey::Survey;
use crate::{Connector, Piece, SourceError, Take};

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
        }
    }

    pub(crate) fn after(self, read: &[SourceFile], is_read_once: bool, is_rebuild: bool) -> FilesSource {
        FilesSource {
            read: read.iter().map(|file| (file.path.clone(), file.clone())).collect(),
            is_read_once,
            is_rebuild,
            ..self
        }
    }

    /// All of the files that are there now.
    pub fn list(&mut self) -> Result<Vec<SourceFile>, SourceError> {
        let started = Instant::now();
        let (store, listed) = listing::list(&self.files, &self.patience)?;
        self.listing_time = started.elapsed();
        let files: Vec<_> = listed.iter().map(|file| identify(&store, file)).collect();
        self.listed =
            files.iter().zip(listed).map(|(known, file)| (known.path.clone(), (store.clone(), file))).collect();
        Ok(files)
    }

    /// As [`FilesSource::list`], for a source that must have something to read.
    pub fn list_some(&mut self) -> Result<Vec<SourceFile>, SourceError> {
        let files = self.list()?;
        match files.first().map(|first| &self.listed[&first.path]) {
            None => Err(SourceError::NoFiles { name: self.name.clone(), location: self.files.location.to_string() }),
            Some((store, first)) if files.iter().all(|file| file.bytes == 0) => Err(SourceError::Unreadable {
                file: store.location(&first.path).to_string(),
                cause: "it is empty".into(),
            }),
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
                .filter(|read| !self.listed.contains_key(&read.path))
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
        let is_whole =
            |file: &&SourceFile| file.bytes > 0 && (!self.listed[&file.path].0.is_local() || seen.contains(*file));
        let marks = unread.iter().filter(is_whole).cloned().map(Mark::File).collect();
        *seen = unread.into_iter().collect();
        Ok(marks)
    }

    /// Parses the original columns of records of this source.
    pub(crate) fn expand(&self, records: Records) -> Result<Records, SourceError> {
        if records.origin.form == Form::Columns {
            return Ok(records);
        }
        let file = File { path: records.origin.file.clone(), bytes: 0, etag: None, modified: SystemTime::UNIX_EPOCH };
        let input = Input::new(
            &self.name,
            &self.files,
            &self.needs,
            &Store::open(&self.files.location, &self.patience)?,
            file,
        )?;
        let input = Arc::new(Input { origin: records.origin.clone(), ..input });
        let reader = text::Reader::new(&input, &self.files, || &records.origin.header)?;
        reader.records(records.batch.column(0).as_binary().clone(), records.positions, |_| None)
    }
}

impl Connector for FilesSource {
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError> {
        let listed = if self.read.is_empty() && !self.patience.is_endless() { self.list_some()? } else { self.list()? };
        let unread = self.unread(listed)?;
        let is_fresh = |file: &SourceFile| {
            let (store, file) = &self.listed[&file.path];
            store.is_local() && !file.modified.elapsed().is_ok_and(|age| age >= self.files.poll_interval)
        };
        if !(self.patience.is_endless() && unread.iter().any(is_fresh)) {
            return Ok(unread.into_iter().map(Mark::File).collect());
        }
        let mut seen = unread.into_iter().collect();
        loop {
            let (goes_on, marks) = (self.pause(true), self.whole(&mut seen)?);
            if !(self.is_rebuild && goes_on) || marks.len() == seen.iter().filter(|file| file.bytes > 0).count() {
                return Ok(marks);
            }
            tracing::info!(source = self.name, "the rebuild waits for files that are being written");
        }
    }

    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError> {
        let mut inputs = Vec::new();
        for mark in marks {
            let Mark::File(wanted) = mark else { continue };
            match self.listed.get(&wanted.path) {
                Some((store, file)) => {
                    inputs.push(Arc::new(Input::new(&self.name, &self.files, &self.needs, store, file.clone())?))
                }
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
                    text::read(&input, &self.files, rest, &mut survey, &mut |chunk| take(Piece::Chunk(chunk)))?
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
                break;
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
}
