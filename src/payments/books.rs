//! The payment service's own records: one line of JSON for each charge and refund, synced before anyone is told.
//!
//! Lines are added to a hidden file, which gets a name within a second and then never changes, so others can follow the folder.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldline_stores::log::{as_time, now};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const FORMAT: u32 = 1;
const HIDDEN: &str = ".open";
const HIDDEN_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// [`Books::add`] fills these three in.
    pub format: u32,
    pub number: u64,
    pub occurred_at: String,
    pub kind: String,
    pub operation_id: String,
    pub order_id: String,
    pub amount_cents: i64,
    pub status: String,
}

#[derive(Default)]
struct Open {
    /// The first record of each operation.
    records: HashMap<String, Record>,
    last: u64,
    unwritten: Vec<u8>,
}

pub struct Books {
    folder: PathBuf,
    open: Mutex<Open>,
    added: Condvar,
    /// The number of the last record that is on disk.
    synced: watch::Sender<u64>,
}

impl Open {
    fn index(&mut self, record: Record) {
        self.last = self.last.max(record.number);
        self.records.entry(record.operation_id.clone()).or_insert(record);
    }

    fn add(&mut self, record: Record) -> Record {
        let record = Record { format: FORMAT, number: self.last + 1, occurred_at: as_time::text(now()), ..record };
        serde_json::to_writer(&mut self.unwritten, &record).expect("memory takes any record");
        self.unwritten.push(b'\n');
        self.index(record.clone());
        record
    }

    fn read(&mut self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let mut text = std::fs::read(path)?;
        // Nobody was told of a line that a crash has cut short.
        text.truncate(text.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        if path.ends_with(HIDDEN) {
            File::options().write(true).open(path)?.set_len(text.len() as u64)?;
        }
        for record in serde_json::Deserializer::from_slice(&text).into_iter::<Record>() {
            self.index(Some(record?).filter(|own| own.format == FORMAT).ok_or("it has records in a newer format")?);
        }
        Ok(())
    }
}

impl Books {
    pub fn open(folder: &Path) -> Result<Arc<Books>, Box<dyn std::error::Error>> {
        std::fs::create_dir_all(folder)?;
        let (lock, mut open) = (File::open(folder)?, Open::default());
        lock.try_lock().map_err(|_| "another process has these records")?;
        let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.ends_with(HIDDEN) || path.extension().is_some_and(|own| own == "json"));
        paths.sort_by_key(|path| (path.ends_with(HIDDEN), path.clone()));
        paths.iter().try_for_each(|path| open.read(path))?;
        // So the folder is never empty, and what a crash has left hidden is shown.
        open.add(Record { kind: "opened".into(), ..Record::default() });
        let books =
            Books { folder: folder.into(), open: open.into(), added: Condvar::new(), synced: watch::Sender::new(0) };
        books.write_file(&lock, Duration::ZERO)?;
        let books = Arc::new(books);
        let shared = books.clone();
        std::thread::spawn(move || {
            loop {
                if let Err(error) = shared.write_file(&lock, HIDDEN_FOR) {
                    crate::report::note(format!("error: the records cannot be written: {error}"));
                    crate::process::end(crate::FAILED);
                }
            }
        });
        Ok(books)
    }

    /// Writes the next record and those that come within `time` of it, and then gives the file its name.
    fn write_file(&self, folder: &File, time: Duration) -> io::Result<()> {
        let is_idle = |open: &mut Open| open.unwritten.is_empty();
        self.added.wait_while(&mut self.open.lock(), is_idle);
        let (path, end) = (self.folder.join(HIDDEN), Instant::now() + time);
        let mut file = File::options().append(true).create(true).open(&path)?;
        folder.sync_all()?;
        loop {
            let mut open = self.open.lock();
            self.added.wait_while_until(&mut open, is_idle, end);
            let (bytes, last) = (std::mem::take(&mut open.unwritten), open.last);
            drop(open);
            file.write_all(&bytes).and_then(|()| file.sync_data())?;
            self.synced.send_replace(last);
            if Instant::now() >= end {
                return std::fs::rename(path, self.folder.join(format!("{last:012}.json")));
            }
        }
    }

    async fn once_synced(&self, record: Record) -> Record {
        drop(self.synced.subscribe().wait_for(|synced| *synced >= record.number).await);
        record
    }

    pub async fn find(&self, operation_id: &str) -> Option<Record> {
        let found = self.open.lock().records.get(operation_id).cloned()?;
        Some(self.once_synced(found).await)
    }

    /// If it `deduplicates`, an operation that it has already gets its first record.
    pub async fn add(&self, record: Record, deduplicates: bool) -> Record {
        let stored = {
            let mut open = self.open.lock();
            open.records.get(&record.operation_id).filter(|_| deduplicates).cloned().unwrap_or_else(|| open.add(record))
        };
        self.added.notify_one();
        self.once_synced(stored).await
    }
}
