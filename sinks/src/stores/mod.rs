//! Sinks to read stores, which keep each row under its key.
//!
//! They follow the commits on threads of their own. A control record in the store names the only writer, and the
//! epoch that each generation's tables hold. Every write is conditional on it.

mod backlog;
mod board;
mod control;
mod detached;
mod dynamodb;
mod http;
mod keyed;
mod opensearch;
mod postgres;
mod valkey;
mod writer;

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use foldline_model::types::fold_case;
use foldline_plan::log::Postgres;
use foldline_plan::read_store::{ReadStore, Server};
use foldline_plan::table::Table;
use foldline_stores::log::LogError;
use foldline_stores::log::postgres::Connection;

pub use self::board::{Board, Pace};
use self::control::Control;
pub(crate) use self::detached::Detached;
use crate::{Changes, SinkError};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Failed(String),
    /// The same rows would be refused again.
    #[error("it refuses a row, and stays behind until that has changed: {0}")]
    Refused(String),
    #[error("another process has taken it over, or it has lost what it held")]
    Fenced,
    #[error("{0}\n  hint: give the sink another `schema` or `prefix`")]
    Taken(String),
    #[error("it is in format {0}, which is newer than this program\n  hint: upgrade Foldline")]
    NewerFormat(u32),
    #[error(transparent)]
    Spill(#[from] std::io::Error),
}

impl Fault {
    fn at(self, store: &ReadStore) -> SinkError {
        SinkError::ReadStore { store: format!("{store:?}"), fault: self }
    }
}

impl From<LogError> for Fault {
    fn from(error: LogError) -> Fault {
        match error {
            LogError::Unstorable { cause, .. } => Fault::Refused(cause),
            LogError::Failed { cause, .. } if cause.starts_with("permission denied") => Fault::Failed(format!(
                "{cause}\n  hint: its role needs CREATE and TEMPORARY on the database, and must own the sink's schema"
            )),
            LogError::Failed { cause, .. } => Fault::Failed(cause),
            other => Fault::Failed(other.to_string()),
        }
    }
}

/// One table of one generation, and the control record on which writing to it depends.
#[derive(Clone, Copy)]
struct Place<'a> {
    control: &'a Control,
    space: &'a str,
    table: &'a Table,
}

/// Sorted changes, with those of one key in one piece.
type Pieces<'a> = &'a mut dyn Iterator<Item = Result<Arc<Changes>, Fault>>;

/// What every store does with its control record and its tables. It is not used again after a failure.
trait Catalog: Send {
    /// The text of the control record. Changes nothing.
    fn control(&mut self) -> Result<Option<String>, Fault>;

    /// Replaces the control record, unless it is no longer `old`.
    fn swap(&mut self, old: Option<&Control>, new: &Control) -> Result<(), Fault>;

    /// Makes the table if it is missing, and opens it to the record's writer alone.
    fn open(&mut self, at: Place) -> Result<(), Fault>;

    /// Whether the table is there, with that many rows where counting them is cheap.
    fn is_intact(&mut self, at: Place, rows: Option<i64>) -> Result<bool, Fault>;

    /// A swap that also has readers see the tables that `new` serves, and no others.
    fn cut_over(&mut self, old: &Control, new: &Control) -> Result<(), Fault> {
        self.swap(Some(old), new)
    }

    /// Deletes a table that is not served, if it is there.
    fn remove(&mut self, control: &Control, space: &str, table: &str) -> Result<(), Fault>;
}

trait Driver: Catalog {
    /// The next swap makes the changes count.
    fn write(&mut self, at: Place, changes: Pieces) -> Result<(), Fault>;

    /// The same for all of the table's rows. Only what differs is written.
    fn replace(&mut self, at: Place, rows: Pieces) -> Result<(), Fault>;

    /// Hands over each row once, as a JSON object.
    fn read(&mut self, at: Place, each: &mut dyn FnMut(&str)) -> Result<(), Fault>;
}

fn connect(ReadStore { server, prefix, .. }: &ReadStore) -> Result<Box<dyn Driver>, Fault> {
    Ok(match server {
        Server::Postgres(place) => Box::new(postgres::Postgres::connect(place, prefix)?),
        Server::Valkey { url } => Box::new(valkey::Valkey::connect(url, prefix)?),
        Server::OpenSearch(provider) => Box::new(opensearch::OpenSearch::connect(provider, prefix)?),
        Server::DynamoDb { url } => Box::new(dynamodb::DynamoDb::connect(url.as_ref(), prefix)?),
    })
}

/// Hands over the rows that a store serves of a table, as JSON objects. One that is not there has none.
pub fn read_back(store: &ReadStore, table: &Table, each: &mut dyn FnMut(&str)) -> Result<(), SinkError> {
    let mut read = || {
        let mut driver = connect(store)?;
        let Some(control) = driver.control()?.map(Control::parse).transpose()? else { return Ok(()) };
        match control.served().filter(|(_, space)| space.tables.contains(&table.name)) {
            Some((space, _))
                if let at = (Place { control: &control, space, table })
                    && driver.is_intact(at, None)? =>
            {
                driver.read(at, each)
            }
            _ => Ok(()),
        }
    };
    read().map_err(|fault| fault.at(store))
}

/// Hands over one snapshot of the columns that `table` has, as JSON objects.
pub fn read_postgres(place: &Postgres, table: &Table, each: &mut dyn FnMut(&str)) -> Result<(), LogError> {
    let name: Vec<_> = place.schema.iter().chain([&place.table]).map(|part| postgres::quoted(part)).collect();
    let (connection, name) = (Connection::open_to_read(place)?, name.join("."));
    let all = connection.wait(connection.client.prepare(&format!("SELECT * FROM {name}")))?;
    let column = |field: &FieldRef| {
        let mut own = all.columns().iter().map(|own| own.name()).filter(|own| fold_case(own) == *field.name());
        postgres::quoted(own.next().filter(|_| own.next().is_none()).unwrap_or(field.name()))
    };
    connection.read_table(&name, &table.fields.iter().map(column).collect::<Vec<_>>().join(", "), each)
}
