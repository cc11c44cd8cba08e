//! A temporary folder in which the real program is run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use arrow::array::{ArrayRef, RecordBatch};
use bytes::Bytes;
use foldline_model::{Arena, columns};
use foldline_stores::manifest::{DataFile, Manifest};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::properties::WriterProperties;
use serde_json::Value;
use tempfile::TempDir;

use super::{line, sorted};

/// A wallet's balance from the files in `log`. Keys of the source may follow it.
pub const WALLETS: &str = r#"name = "wallets"
sinks.lake = { type = "parquet", url = "out" }
[aggregates.wallet]
from = ["log"]
state = { balance = "decimal(38,2) default 0" }
events.Added = { fields = { amount = "decimal(38,2)" }, set.balance = "state.balance + payload.amount" }
[sources.log]
type = "files"
url = "log"
"#;

pub fn added(wallet: &str, version: i64, amount: &str) -> String {
    format!(r#"{{"aggregate_id":"{wallet}","version":{version},"event_type":"Added","payload":{{"amount":{amount}}}}}"#)
        + "\n"
}

pub fn parquet(columns: Vec<(&str, ArrayRef)>, properties: Option<WriterProperties>) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), properties).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

pub fn parquet_rows(bytes: impl Into<Bytes>) -> Vec<String> {
    let mut rows = Vec::new();
    for batch in ParquetRecordBatchReaderBuilder::try_new(bytes.into()).unwrap().build().unwrap() {
        let (batch, arena) = (batch.unwrap(), Arena::default());
        let values: Vec<_> = batch
            .columns()
            .iter()
            .map(|array| (columns::read(array, 0..batch.num_rows(), &arena), array.data_type()))
            .collect();
        rows.extend(
            (0..batch.num_rows()).map(|row| line(values.iter().map(|(column, data_type)| (column[row], *data_type)))),
        );
    }
    rows
}

/// The files that a `duckdb.sql` names for a table.
pub fn files_of(script: &str, table: &str) -> Vec<String> {
    let view = script.split_once(&format!("VIEW \"{table}\" ")).unwrap_or_else(|| panic!("no {table} in {script}")).1;
    let paths = view.lines().skip(1).map_while(|line| line.strip_prefix("  '"));
    paths.map(|path| path.trim_end_matches([',', '\'']).into()).collect()
}

/// A table's rows with its appended changes, sorted. `read` gives the bytes at a path from the sink's folder.
pub fn live_rows(manifest: &Manifest, table: &str, read: impl Fn(&str) -> Vec<u8>) -> Vec<String> {
    let (entry, mut copies) =
        (manifest.tables.iter().find(|entry| entry.name == table).unwrap(), BTreeMap::<String, isize>::new());
    let mut count = |files: &[DataFile], sign| {
        files
            .iter()
            .flat_map(|file| parquet_rows(read(&file.path)))
            .for_each(|row| *copies.entry(row).or_default() += sign)
    };
    count(&entry.files, 1);
    for changes in &entry.changes {
        count(&changes.added, 1);
        count(&changes.removed, -1);
    }
    let rows: Vec<_> = copies.into_iter().flat_map(|(row, copies)| vec![row; copies.try_into().unwrap()]).collect();
    assert_eq!(rows.len() as u64, entry.rows);
    rows
}

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub error: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Ran {
        let output = command.output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { code: output.status.code().unwrap_or(-1), out, error }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, code, "{}{}", self.out, self.error);
        assert!(!self.error.contains("fault in Foldline"), "{}", self.error);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(self.out.lines().last().unwrap()).unwrap()
    }

    /// Deliveries, applied, duplicates, parked, rejected and skipped.
    pub fn counts(&self) -> [u64; 6] {
        ["deliveries", "applied", "duplicates", "parked", "rejected", "skipped"]
            .map(|name| self.json()[name].as_u64().unwrap())
    }
}

pub struct Project(TempDir);

impl Project {
    pub fn empty() -> Project {
        Project(TempDir::new().unwrap())
    }

    pub fn new(pipeline: &str) -> Project {
        let project = Project::empty();
        project.write("pipeline.toml", pipeline);
        project
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> &Project {
        std::fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        std::fs::write(self.path(path), bytes).unwrap();
        self
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.path(path)).unwrap()
    }

    /// Every file under a folder, from that folder.
    pub fn files(&self, folder: &str) -> Vec<String> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            path.read_dir().map_or_else(
                |_| vec![path.into()],
                |entries| entries.flat_map(|entry| walk(&entry.unwrap().path())).collect(),
            )
        }
        sorted(
            walk(&self.path(folder))
                .iter()
                .map(|path| path.strip_prefix(self.path(folder)).unwrap().display().to_string())
                .collect(),
        )
    }

    /// The program, with nothing of the caller's environment.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_foldline"));
        command.args(args).current_dir(self.0.path()).env_clear();
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    #[track_caller]
    pub fn replay(&self, code: i32) -> Ran {
        self.run(&["replay", "pipeline.toml", "--json"]).exits(code)
    }

    pub fn manifest(&self) -> Manifest {
        serde_json::from_str(&self.read("out/manifest.json")).unwrap()
    }

    pub fn live_table(&self, name: &str) -> Vec<String> {
        live_rows(&self.manifest(), name, |path| std::fs::read(self.path("out").join(path)).unwrap())
    }

    /// A compacted table's rows as `out/duckdb.sql` shows them, in the order of its files.
    pub fn table(&self, name: &str) -> Vec<String> {
        files_of(&self.read("out/duckdb.sql"), name)
            .iter()
            .flat_map(|path| parquet_rows(std::fs::read(path).unwrap()))
            .collect()
    }
}
