//! The embedded log's database.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use foldline_model::Datum;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::LogError;
use super::sql::{Found, NumberedRows, Rows, Sql, TABLES, number, text};

/// Another writer's commit takes about this long. It is waited for this often.
const BUSY_PAUSE: Duration = Duration::from_micros(200);
const BUSY_PAUSES: i32 = 20_000;
const WIDEST_ROW: usize = 16;

const APPEND_ONLY: &str = "
CREATE TRIGGER events_stay BEFORE UPDATE ON events BEGIN SELECT raise(ABORT, 'events is append-only'); END;
CREATE TRIGGER events_remain BEFORE DELETE ON events BEGIN SELECT raise(ABORT, 'events is append-only'); END;
CREATE TRIGGER audit_stays BEFORE UPDATE ON audit BEGIN SELECT raise(ABORT, 'audit is append-only'); END;
CREATE TRIGGER audit_remains BEFORE DELETE ON audit
  WHEN NOT EXISTS (SELECT 1 FROM retention WHERE class = old.class AND old.recorded_at < cutoff)
  BEGIN SELECT raise(ABORT, 'audit is append-only'); END;";

pub(super) struct Sqlite {
    path: PathBuf,
    is_durable: bool,
    connection: Connection,
    statements: HashMap<&'static str, String>,
}

fn failed(path: &Path, error: rusqlite::Error) -> LogError {
    use ErrorCode::*;
    let may_pass =
        matches!(error.sqlite_error_code(), Some(DatabaseBusy | DatabaseLocked | DiskFull | SystemIoFailure));
    LogError::Failed { log: path.display().to_string(), cause: error.to_string(), may_pass }
}

fn translate(statement: &str) -> String {
    TABLES.iter().fold(statement.replace('$', "?"), |text, table| text.replace(&format!("{{{table}}}"), table))
}

impl Sqlite {
    /// Creates the file if need be. Unless it `is_durable`, a power cut can take its last commits.
    pub fn open(path: &Path, is_durable: bool) -> Result<Sqlite, LogError> {
        let open = || {
            let flags =
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let mut connection = Connection::open_with_flags(path, flags)?;
            connection.busy_handler(Some(|pauses| {
                std::thread::sleep(BUSY_PAUSE);
                pauses < BUSY_PAUSES
            }))?;
            connection.set_prepared_statement_cache_capacity(64);
            connection.execute_batch(&format!(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = {}; PRAGMA fullfsync = ON; PRAGMA cache_size = -32768;
                 PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = 67108864; PRAGMA temp_store = MEMORY;
                 PRAGMA secure_delete = FAST",
                if is_durable { "FULL" } else { "NORMAL" }
            ))?;
            Ok(connection)
        };
        let connection = open().map_err(|error| failed(path, error))?;
        Ok(Sqlite { path: path.into(), is_durable, connection, statements: HashMap::new() })
    }

    fn try_each(
        &mut self,
        sql: &'static str,
        runs: &mut dyn Iterator<Item = &[Datum]>,
        take: NumberedRows,
    ) -> rusqlite::Result<()> {
        let mut statement =
            self.connection.prepare_cached(self.statements.entry(sql).or_insert_with(|| translate(sql)))?;
        let width = statement.column_count();
        for (run, values) in runs.enumerate() {
            for (index, value) in values.iter().enumerate() {
                let value = match *value {
                    Datum::Int(number) => ValueRef::Integer(number),
                    Datum::Text(text) => ValueRef::Text(text),
                    _ => ValueRef::Null,
                };
                statement.raw_bind_parameter(index + 1, value)?;
            }
            let mut rows = statement.raw_query();
            while let Some(row) = rows.next()? {
                let mut columns = [Datum::Null; WIDEST_ROW];
                for (index, column) in columns[..width].iter_mut().enumerate() {
                    *column = match row.get_ref(index)? {
                        ValueRef::Integer(number) => Datum::Int(number),
                        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Datum::Text(bytes),
                        ValueRef::Null | ValueRef::Real(_) => Datum::Null,
                    };
                }
                take(run, &columns[..width]);
            }
        }
        Ok(())
    }
}

impl Sql for Sqlite {
    fn run(&mut self, statement: &'static str, values: &[Datum], take: Rows) -> Result<u64, LogError> {
        let outcome = self.try_each(statement, &mut [values].into_iter(), &mut |_, row| take(row));
        outcome.map(|()| self.connection.changes()).map_err(|error| failed(&self.path, error))
    }

    fn run_each(
        &mut self,
        statement: &'static str,
        width: usize,
        values: &[Datum],
        take: NumberedRows,
    ) -> Result<(), LogError> {
        match values {
            [] => Ok(()),
            _ => self.try_each(statement, &mut values.chunks(width), take).map_err(|error| failed(&self.path, error)),
        }
    }

    fn script(&mut self, statements: &str) -> Result<(), LogError> {
        self.connection.execute_batch(statements).map_err(|error| failed(&self.path, error))
    }

    fn begin(&mut self) -> Result<(), LogError> {
        self.execute("BEGIN IMMEDIATE", &[]).map(drop)
    }

    fn reconnect(&mut self) -> Result<(), LogError> {
        if !self.connection.is_autocommit() {
            self.script("ROLLBACK")?;
        }
        Sqlite::open(&self.path, self.is_durable).map(|fresh| *self = fresh)
    }

    fn find(&mut self) -> Result<Found, LogError> {
        let mut found = Found::Nothing;
        self.run("SELECT count(*), sum(name = 'foldline') FROM sqlite_schema", &[], &mut |row| match row {
            [_, own] if number(*own) > 0 => found = Found::Own,
            [all, _] if number(*all) > 0 => found = Found::Foreign(String::new()),
            _ => {}
        })?;
        Ok(found)
    }

    fn create(&mut self, definitions: &str) -> Result<(), LogError> {
        let types = [("{time}", "INTEGER"), ("{json}", "TEXT"), ("{serial}", "INTEGER"), ("{name}", "events")];
        let definitions = types.iter().fold(translate(definitions), |text, (name, own)| text.replace(name, own));
        // Only a key of exactly this type is the row's own number, which spares an index.
        self.script(&(definitions.replace("BIGINT PRIMARY KEY", "INTEGER PRIMARY KEY") + APPEND_ONLY))
    }

    fn next_numbers(&mut self, count: usize) -> Result<Vec<i64>, LogError> {
        Ok((self.head()? + 1..).take(count).collect())
    }

    fn flaws(&mut self) -> Result<Vec<String>, LogError> {
        let mut flaws = Vec::new();
        self.run("PRAGMA integrity_check", &[], &mut |row| flaws.push(text(row[0])))?;
        flaws.retain(|flaw| flaw != "ok");
        Ok(flaws)
    }

    fn settled(&mut self) -> Result<i64, LogError> {
        self.head()
    }
}
