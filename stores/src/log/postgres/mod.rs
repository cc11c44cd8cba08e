//! A log in PostgreSQL.
//!
//! A number is drawn before its row commits, so a gap in `global_seq` may still be filled. Whoever draws a number
//! or inserts a row holds a lock on the sequence or the table until its transaction ends. A gap is therefore final
//! once all who held such a lock when it was seen have ended. No timeout takes part in this.

mod connect;
mod values;

use std::collections::HashMap;
use std::pin::pin;

use foldline_model::Datum;
use foldline_plan::log::Postgres as Place;
use futures::TryStreamExt;
use tokio_postgres::Statement;
use tokio_postgres::types::ToSql;

pub use self::connect::Connection;
use self::values::{Value, over_arrays};
use super::LogError;
use super::sql::{Found, NumberedRows, Rows, Sql, TABLES, number, text};

const APPEND_ONLY: &str = "
CREATE FUNCTION {foldline}() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
  IF tg_op = 'DELETE' AND tg_nargs = 1 THEN
    IF EXISTS (SELECT FROM {retention} WHERE class = old.class AND old.recorded_at < cutoff) THEN RETURN old; END IF;
  END IF;
  RAISE '% is append-only', tg_table_name;
END $body$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {events} EXECUTE FUNCTION {foldline}();
CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON {audit} EXECUTE FUNCTION {foldline}();
CREATE TRIGGER retention BEFORE DELETE ON {audit} FOR EACH ROW EXECUTE FUNCTION {foldline}('retention');";

/// The sequence that numbers the events, and how many numbers a session draws ahead.
const SEQUENCE: &str = "SELECT seqrelid::bigint, seqcache FROM pg_sequence WHERE seqrelid IN (
    SELECT pg_get_serial_sequence($1, 'global_seq')::regclass::oid
    UNION SELECT refobjid FROM pg_depend JOIN pg_attrdef ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
    JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum WHERE adrelid = to_regclass($1) AND attname = 'global_seq')";

/// The transactions that may be adding events, and whether each is prepared, which gives it a new name.
/// Where the table has no sequence of its own, any may be the one.
const WRITERS: &str = "SELECT virtualtransaction, (pid IS NULL)::int FROM pg_locks WHERE mode = 'RowExclusiveLock'
    AND (relation::bigint IN (to_regclass($1)::bigint, $2) OR ($2 = 0 AND relation IN (SELECT seqrelid FROM pg_sequence)))
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub(super) struct Postgres {
    place: Place,
    connection: Connection,
    /// By their text, and whether they take arrays.
    statements: HashMap<(&'static str, bool), Statement>,
    sequence: i64,
    settled: i64,
    /// The number that is settled once these transactions have ended.
    awaited: Option<(i64, Vec<(String, bool)>)>,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Postgres {
    pub fn open(place: &Place) -> Result<Postgres, LogError> {
        let connection = Connection::open(place)?;
        Ok(Postgres {
            place: place.clone(),
            connection,
            statements: HashMap::new(),
            sequence: 0,
            settled: 0,
            awaited: None,
        })
    }

    fn table(&self, table: &str) -> String {
        let name = if table == TABLES[0] { self.place.table.clone() } else { format!("{}_{table}", self.place.table) };
        self.place.schema.iter().chain([&name]).map(|name| quoted(name)).collect::<Vec<_>>().join(".")
    }

    fn translate(&self, statement: &str) -> String {
        TABLES.iter().fold(statement.into(), |text, table| text.replace(&format!("{{{table}}}"), &self.table(table)))
    }

    fn prepare(&mut self, statement: &'static str, takes_arrays: bool) -> Result<Statement, LogError> {
        if let Some(prepared) = self.statements.get(&(statement, takes_arrays)) {
            return Ok(prepared.clone());
        }
        let text = if takes_arrays {
            over_arrays(statement, self.prepare(statement, false)?.params())
        } else {
            statement.into()
        };
        let prepared = self.connection.wait(self.connection.client.prepare(&self.translate(&text)))?;
        self.statements.insert((statement, takes_arrays), prepared.clone());
        Ok(prepared)
    }

    fn query(&self, statement: &Statement, values: &[impl ToSql], take: Rows) -> Result<u64, LogError> {
        self.connection.wait(async {
            let mut rows = pin!(self.connection.client.query_raw(statement, values).await?);
            while let Some(row) = rows.try_next().await? {
                let columns = (0..row.len()).map(|index| row.try_get(index).map(|Value(value)| value));
                take(&columns.collect::<Result<Vec<_>, _>>()?);
            }
            Ok(rows.rows_affected().unwrap_or(0))
        })
    }

    fn writers(&mut self) -> Result<Vec<(String, bool)>, LogError> {
        let (mut writers, table) = (Vec::new(), self.table("events"));
        let values = [Datum::text(&table), Datum::Int(self.sequence)];
        self.run(WRITERS, &values, &mut |row| writers.push((text(row[0]), number(row[1]) == 1)))?;
        Ok(writers)
    }

    fn find_sequence(&mut self) -> Result<(), LogError> {
        let (mut found, table) = ((0, 1), self.table("events"));
        self.run(SEQUENCE, &[Datum::text(&table)], &mut |row| found = (number(row[0]), number(row[1])))?;
        self.sequence = found.0;
        let message =
            format!("the sequence of {:?} has CACHE {}, so a low number can appear at any time", self.place, found.1);
        if found.1 > 1 { Err(LogError::Refused { message, hint: "ALTER SEQUENCE … CACHE 1" }) } else { Ok(()) }
    }
}

impl Sql for Postgres {
    fn run(&mut self, statement: &'static str, values: &[Datum], take: Rows) -> Result<u64, LogError> {
        let statement = self.prepare(statement, false)?;
        self.query(&statement, &values.iter().copied().map(Value).collect::<Vec<_>>(), take)
    }

    fn run_each(
        &mut self,
        statement: &'static str,
        width: usize,
        values: &[Datum],
        take: NumberedRows,
    ) -> Result<(), LogError> {
        if values.is_empty() {
            return Ok(());
        }
        let array = |first| values[first..].iter().step_by(width).copied().map(Value).collect::<Vec<_>>();
        let (statement, arrays) = (self.prepare(statement, true)?, (0..width).map(array).collect::<Vec<_>>());
        self.query(&statement, &arrays, &mut |row| take(number(row[0]) as usize - 1, &row[1..])).map(drop)
    }

    fn script(&mut self, statements: &str) -> Result<(), LogError> {
        self.connection.wait(self.connection.client.batch_execute(statements))
    }

    fn begin(&mut self) -> Result<(), LogError> {
        // The schema takes no part, as two URLs can reach one table with and without naming it.
        let lock = xxhash_rust::xxh3::xxh3_64(format!("foldline {}", self.place.table).as_bytes()) >> 1;
        self.script(&format!("BEGIN; SELECT pg_advisory_xact_lock({lock})"))
    }

    fn reconnect(&mut self) -> Result<(), LogError> {
        const END: &str = "SELECT pg_terminate_backend(pid, 3000) FROM pg_stat_activity WHERE application_name = $1";
        let fresh = Connection::open(&self.place)?;
        // The session that is looked for may still be ending the first time.
        for _ in 0..2 {
            if fresh.wait(fresh.client.execute(END, &[&self.connection.name]))? == 0 {
                (self.connection, self.settled, self.awaited) = (fresh, 0, None);
                self.statements.clear();
                return Ok(());
            }
        }
        Err(LogError::Failed {
            log: format!("{:?}", self.place),
            cause: "an earlier session has not ended".into(),
            may_pass: true,
        })
    }

    fn find(&mut self) -> Result<Found, LogError> {
        const FIND: &str =
            "SELECT oid::text, relkind::text, to_regclass($2)::text FROM pg_class WHERE oid = to_regclass($1)";
        let (mut found, mut is_table, tables) = (Found::Nothing, true, [self.table("events"), self.table("foldline")]);
        self.run(FIND, &tables.each_ref().map(|table| Datum::text(table)), &mut |row| {
            found = if row[2].is_null() { Found::Foreign(text(row[0])) } else { Found::Own };
            is_table = matches!(row[1], Datum::Text(b"r" | b"p"));
        })?;
        if !is_table {
            let message = format!("{:?} is not a table, so its writers cannot be waited for", self.place);
            return Err(LogError::Refused { message, hint: "name the table that the events are inserted into" });
        }
        if found != Found::Nothing {
            self.find_sequence()?;
        }
        Ok(found)
    }

    fn create(&mut self, definitions: &str) -> Result<(), LogError> {
        if self.execute("SELECT 1 WHERE current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII')", &[])? == 0 {
            let message = format!("the database of {:?} cannot store every text", self.place);
            return Err(LogError::Refused { message, hint: "use one that was created with ENCODING 'UTF8'" });
        }
        if let Some(schema) = self.place.schema.as_deref().map(quoted) {
            // Even with IF NOT EXISTS, creating needs a right that the schema's user may lack.
            let missing = self.execute("SELECT 1 WHERE to_regnamespace($1) IS NULL", &[Datum::text(&schema)])?;
            (missing > 0).then(|| self.script(&format!("CREATE SCHEMA {schema}"))).transpose()?;
        }
        let name = self.place.table.replace('"', "\"\"");
        let serial = "BIGINT GENERATED BY DEFAULT AS IDENTITY";
        let types = [("{time}", "TIMESTAMPTZ"), ("{json}", "JSON"), ("{serial}", serial), ("{name}", &name)];
        let definitions = types.iter().fold(definitions.to_string(), |text, (name, own)| text.replace(name, own));
        self.script(&self.translate(&(definitions + APPEND_ONLY)))?;
        self.find_sequence()
    }

    fn next_numbers(&mut self, count: usize) -> Result<Vec<i64>, LogError> {
        const DRAW: &str = "SELECT nextval($1::bigint::oid) FROM generate_series(1, $2::bigint)";
        let (mut numbers, values) = (Vec::with_capacity(count), [self.sequence, count as i64].map(Datum::Int));
        self.run(DRAW, &values, &mut |row| numbers.push(number(row[0]))).map(|_| numbers)
    }

    fn number_after(&mut self, table: &str, column: &str, last: i64) -> Result<(), LogError> {
        const SET: &str = "SELECT setval(pg_get_serial_sequence($1, $2), $3::bigint + 1, false)";
        let table = self.table(table);
        self.execute(SET, &[Datum::text(&table), Datum::text(column), Datum::Int(last)]).map(drop)
    }

    fn settled(&mut self) -> Result<i64, LogError> {
        let (head, writers) = match self.awaited.clone() {
            // In this order: whoever holds a lower number drew it before the head was read.
            None => (self.head()?, self.writers()?),
            Some((head, before)) => {
                let mut now = self.writers()?;
                let may_be_prepared = before.iter().any(|writer| !writer.1 && !now.contains(writer));
                now.retain(|writer| before.contains(writer) || (writer.1 && may_be_prepared));
                (head, now)
            }
        };
        self.settled = if writers.is_empty() { head } else { self.settled };
        self.awaited = (!writers.is_empty()).then_some((head, writers));
        Ok(self.settled)
    }
}
