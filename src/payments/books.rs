//! The payment service's own records: one line of JSON for each charge and refund, synced before anyone is told.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const HEADING: &str = r#"{"format":1,"kind":"opened","operation_id":"","order_id":"","amount_cents":0,"status":""}"#;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub kind: String,
    pub operation_id: String,
    pub order_id: String,
    pub amount_cents: i64,
    pub status: String,
}

#[derive(Default)]
struct Open {
    /// The first record of each operation, with the number of its line.
    records: HashMap<String, (u64, Record)>,
    lines: u64,
    unwritten: Vec<u8>,
}

pub struct Books {
    open: Mutex<Open>,
    added: Condvar,
    /// How many lines are on disk.
    synced: watch::Sender<u64>,
}

impl Open {
    fn index(&mut self, record: Record) {
        self.lines += 1;
        self.records.entry(record.operation_id.clone()).or_insert((self.lines, record));
    }
}

impl Books {
    pub fn open(path: &Path) -> Result<Arc<Books>, Box<dyn std::error::Error>> {
        let (mut file, mut text) = (File::options().read(true).append(true).create(true).open(path)?, Vec::new());
        file.try_lock().map_err(|_| "another process has these records")?;
        file.read_to_end(&mut text)?;
        // Nobody was told of a line that a crash has cut short.
        text.truncate(text.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        if !text.is_empty() && !text.starts_with(HEADING.as_bytes()) {
            return Err("it is not in the format of this program".into());
        }
        file.set_len(text.len() as u64)?;
        if text.is_empty() {
            writeln!(file, "{HEADING}")?;
        }
        file.sync_all()?;
        let mut open = Open::default();
        for record in serde_json::Deserializer::from_slice(&text).into_iter().skip(1) {
            open.index(record?);
        }
        let books =
            Arc::new(Books { synced: watch::Sender::new(open.lines), open: open.into(), added: Condvar::new() });
        let shared = books.clone();
        std::thread::spawn(move || shared.write(file));
        Ok(books)
    }

    fn write(&self, mut file: File) {
        loop {
            let mut open = self.open.lock();
            self.added.wait_while(&mut open, |open| open.unwritten.is_empty());
            let (bytes, lines) = (std::mem::take(&mut open.unwritten), open.lines);
            drop(open);
            if let Err(error) = file.write_all(&bytes).and_then(|()| file.sync_data()) {
                crate::report::note(format!("error: the records cannot be written: {error}"));
                crate::process::end(crate::FAILED);
            }
            self.synced.send_replace(lines);
        }
    }

    async fn once_synced(&self, (line, record): (u64, Record)) -> Record {
        drop(self.synced.subscribe().wait_for(|synced| *synced >= line).await);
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
            open.records.get(&record.operation_id).filter(|_| deduplicates).cloned().unwrap_or_else(|| {
                serde_json::to_writer(&mut open.unwritten, &record).expect("memory takes any record");
                open.unwritten.push(b'\n');
                open.index(record.clone());
                self.added.notify_one();
                (open.lines, record)
            })
        };
        self.once_synced(stored).await
    }
}
