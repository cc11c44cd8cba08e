//! What a log asks of a SQL database. Statements are written once, with `$1` for a value and `{events}` for a table.

use foldline_model::Datum;

use super::LogError;

pub(super) type Rows<'a> = &'a mut dyn FnMut(&[Datum]);
/// Also gets the number of the run that gave the row.
pub(super) type NumberedRows<'a> = &'a mut dyn FnMut(usize, &[Datum]);

pub(super) const TABLES: [&str; 6] = ["events", "outbox", "audit", "snapshots", "retention", "foldline"];

/// Whose table the events are in.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Found {
    Nothing,
    Own,
    /// Another program's, with something that tells it from a later one of its name.
    Foreign(String),
}

/// Times are microseconds since 1970.
pub(super) trait Sql: Send {
    /// Gives the number of rows that it changed.
    fn run(&mut self, statement: &'static str, values: &[Datum], take: Rows) -> Result<u64, LogError>;

    /// Runs the statement once for each `width` values.
    fn run_each(
        &mut self,
        statement: &'static str,
        width: usize,
        values: &[Datum],
        take: NumberedRows,
    ) -> Result<(), LogError>;

    fn script(&mut self, statements: &str) -> Result<(), LogError>;

    /// Begins a transaction that no other of Foldline's runs beside.
    fn begin(&mut self) -> Result<(), LogError>;

    /// Drops the connection for a new one. Whatever the old one had not committed by then, it never will.
    fn reconnect(&mut self) -> Result<(), LogError>;

    fn find(&mut self) -> Result<Found, LogError>;

    /// Creates the tables, from `definitions` in which `{time}`, `{json}` and `{serial}` stand for types.
    fn create(&mut self, definitions: &str) -> Result<(), LogError>;

    /// Numbers for the next events, inside a transaction.
    fn next_numbers(&mut self, count: usize) -> Result<Vec<i64>, LogError>;

    /// A number up to which no further event can appear. Asking again raises it, once open transactions have ended.
    fn settled(&mut self) -> Result<i64, LogError>;

    /// After rows were inserted with their numbers: sees to it that those drawn from now on are above `last`.
    fn number_after(&mut self, _table: &str, _column: &str, _last: i64) -> Result<(), LogError> {
        Ok(())
    }

    /// What the database finds wrong with its own files, if it can look.
    fn flaws(&mut self) -> Result<Vec<String>, LogError> {
        Ok(Vec::new())
    }

    fn execute(&mut self, statement: &'static str, values: &[Datum]) -> Result<u64, LogError> {
        self.run(statement, values, &mut |_| {})
    }

    /// The number of the last event, or 0.
    fn head(&mut self) -> Result<i64, LogError> {
        let mut head = 0;
        self.run("SELECT max(global_seq) FROM {events}", &[], &mut |row| head = number(row[0]))?;
        Ok(head)
    }
}

pub(super) fn number(value: Datum) -> i64 {
    if let Datum::Int(number) = value { number } else { 0 }
}

pub(super) fn optional_text(value: Datum) -> Option<String> {
    value.as_bytes().map(|bytes| String::from_utf8_lossy(bytes).into())
}

pub(super) fn text(value: Datum) -> String {
    optional_text(value).unwrap_or_default()
}
