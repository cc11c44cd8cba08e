//! PostgreSQL: a schema for each generation, served through views. An epoch is one transaction with its cursor.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::pin::pin;

use arrow::datatypes::DataType;
use bytes::Bytes;
use foldline_model::row::Unpack;
use foldline_model::{Datum, render, types};
use foldline_plan::log::Postgres as Address;
use foldline_plan::table::Table;
use foldline_stores::log::postgres::Connection;
use futures::{SinkExt, TryStreamExt};

use super::{Catalog, Control, Driver, Fault, Pieces, Place};
use crate::Changes;

/// Changes find their rows through the key, whatever the planner believes of the tables. Nothing waits for ever.
const SETTINGS: &str = "SET idle_in_transaction_session_timeout = '30s'; SET lock_timeout = '10s';
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET client_min_messages = error";
const FOR_ALL_ROWS: &str =
    "SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_mergejoin = on";
/// The comment on the sink's views.
const MARK: &str = "Served by Foldline";
const COPY_BYTES: usize = 256 << 10;

pub(super) struct Postgres {
    connection: Connection,
    schema: String,
    in_transaction: bool,
}

pub(super) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn names(table: &Table, columns: impl IntoIterator<Item = usize>, each: impl Fn(&str) -> String) -> Vec<String> {
    columns.into_iter().map(|column| each(&quoted(table.fields[column].name()))).collect()
}

fn columns(table: &Table) -> String {
    names(table, 0..table.fields.len(), str::to_string).join(", ")
}

/// What its unique index is on.
fn key(table: &Table) -> String {
    if table.key.is_empty() { "(true)".into() } else { names(table, table.key.clone(), str::to_string).join(", ") }
}

/// That the rows `t` and `s` have the same key, which is NULL in just those columns. It can use the index.
fn same_key(table: &Table, nulls: &[bool]) -> String {
    let term = |(name, is_null): (String, &bool)| match is_null {
        true => format!("t.{name} IS NULL AND s.{name} IS NULL AND "),
        false => format!("t.{name} = s.{name} AND "),
    };
    names(table, table.key.clone(), str::to_string).into_iter().zip(nulls).map(term).collect::<String>() + "true"
}

/// The same for any key with a NULL. Arrays take two NULLs for equal, and can be hashed.
fn same_key_with_null(table: &Table) -> String {
    let each = |term: &dyn Fn(&str) -> String| names(table, table.key.clone(), term).concat();
    format!(
        "{}({}false)",
        each(&|name| format!("ARRAY[t.{name}] = ARRAY[s.{name}] AND ")),
        each(&|name| format!("s.{name} IS NULL OR "))
    )
}

fn column_type(data_type: &DataType) -> String {
    match types::storable(data_type).unwrap_or(DataType::Utf8) {
        _ if data_type.is_nested() => "jsonb",
        DataType::Boolean => "boolean",
        DataType::Int32 => "integer",
        DataType::Int64 => "bigint",
        DataType::Float64 => "double precision",
        DataType::Decimal128(precision, scale) => return format!("numeric({precision}, {scale})"),
        DataType::Date32 => "date",
        DataType::Timestamp(..) => "timestamptz",
        // Text sorts by its bytes, as it does in the pipeline.
        _ => "text COLLATE \"C\"",
    }
    .into()
}

/// PostgreSQL cannot store the character NUL, which becomes `␀0`. That symbol itself is doubled, so keys stay apart.
fn push_text(text: &str, out: &mut String) {
    if !text.bytes().any(|byte| byte < b' ' || byte == b'\\' || byte == "␀".as_bytes()[0]) {
        return out.push_str(text);
    }
    for letter in text.chars() {
        match letter {
            '\0' => out.push_str("␀0"),
            '␀' => out.push_str("␀␀"),
            '\\' | '\t' | '\n' | '\r' => out.extend(letter.escape_default()),
            _ => out.push(letter),
        }
    }
}

/// A line for COPY, without its end.
fn push_row(table: &Table, row: &[u8], out: &mut String) {
    for (index, (datum, field)) in Unpack::new(row).zip(&table.fields).enumerate() {
        out.push_str(if index > 0 { "\t" } else { "" });
        match (datum, field.data_type()) {
            (Datum::Int(number), DataType::Int32 | DataType::Int64) => _ = write!(out, "{number}"),
            (Datum::Text(bytes), DataType::Utf8) if let Ok(text) = std::str::from_utf8(bytes) => push_text(text, out),
            (_, data_type) => match render::text(datum, data_type) {
                None => out.push_str("\\N"),
                Some(json) if data_type.is_nested() => {
                    let parts: Vec<_> = json.split(r"\\").map(|part| part.replace(r"\u0000", "\0")).collect();
                    push_text(&parts.join(r"\\"), out);
                }
                Some(text) => push_text(&text, out),
            },
        }
    }
}

/// For each key, the row that it has now, or the one that has gone and `true`.
fn outcomes<'a>(table: &'a Table, changes: &'a Changes) -> impl Iterator<Item = (&'a [u8], bool)> {
    let same =
        |left, right| table.key.iter().all(|&column| Unpack::new(left).nth(column) == Unpack::new(right).nth(column));
    let mut changes = changes.iter().peekable();
    std::iter::from_fn(move || {
        let mut first = changes.next()?;
        while let Some(other) = changes.next_if(|next| (first.1 < 0 || next.1 < 0) && same(first.0, next.0)) {
            first = if other.1 > 0 { other } else { first };
        }
        Some((first.0, first.1 < 0))
    })
}

impl Postgres {
    pub fn connect(address: &Address, schema: &str) -> Result<Postgres, Fault> {
        let store = Postgres { connection: Connection::open(address)?, schema: schema.into(), in_transaction: false };
        store.run(SETTINGS).map(|()| store)
    }

    fn run(&self, statements: &str) -> Result<(), Fault> {
        Ok(self.connection.wait_long(self.connection.client.batch_execute(statements))?)
    }

    /// The first value of the first row.
    fn text(&self, query: &str, parameters: &[&str]) -> Result<Option<String>, Fault> {
        let client = &self.connection.client;
        Ok(self.connection.wait(async {
            let row = pin!(client.query_raw(query, parameters).await?).try_next().await?;
            row.map_or(Ok(None), |row| row.try_get(0))
        })?)
    }

    fn exists(&self, relation: &str) -> Result<bool, Fault> {
        Ok(self.text("SELECT to_regclass($1)::text", &[relation])?.is_some())
    }

    fn served(&self, table: &str) -> String {
        format!("{}.{}", quoted(&self.schema), quoted(table))
    }

    fn space(&self, space: &str) -> String {
        quoted(&format!("{}_{space}", self.schema))
    }

    fn table(&self, space: &str, table: &str) -> String {
        format!("{}.{}", self.space(space), quoted(table))
    }

    /// Starts a transaction in which the control record is `control`, unless one is open.
    fn begin(&mut self, control: &Control) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.run("BEGIN")?;
            let query = format!("SELECT record FROM {} WHERE record = $1 FOR UPDATE", self.served("foldline_sink"));
            self.text(&query, &[&control.text])?.ok_or(Fault::Fenced)?;
        }
        Ok(())
    }

    /// Of the keys that have gone, gives which columns are NULL. With `flags`, each line ends with whether its has.
    fn copy(&self, into: &str, table: &Table, pieces: Pieces, flags: bool) -> Result<BTreeSet<Vec<bool>>, Fault> {
        let (connection, mut lines, mut seen) = (&self.connection, String::new(), BTreeSet::new());
        let mut sink =
            pin!(connection.wait(connection.client.copy_in::<_, Bytes>(&format!("COPY {into} FROM STDIN")))?);
        for piece in pieces {
            for (row, is_gone) in outcomes(table, &*piece?) {
                seen.extend(is_gone.then(|| {
                    table.key.iter().map(|&column| Unpack::new(row).nth(column) == Some(Datum::Null)).collect()
                }));
                push_row(table, row, &mut lines);
                lines.push_str(if !flags { "\n" } else { ["\tf\n", "\tt\n"][usize::from(is_gone)] });
                if lines.len() >= COPY_BYTES {
                    connection.wait(sink.send(std::mem::take(&mut lines).into()))?;
                }
            }
        }
        connection.wait_long(async { sink.feed(lines.into()).await.and(sink.finish().await) })?;
        Ok(seen)
    }

    /// From the temporary table of the same name.
    fn upsert(&self, Place { space, table, .. }: Place, only: &str) -> String {
        let (all, name) = (columns(table), &table.name);
        let set = names(table, 0..table.fields.len(), |name| format!("{name} = excluded.{name}")).join(", ");
        let rows = format!("SELECT {all} FROM pg_temp.{} s WHERE NOT foldline_sink AND {only}", quoted(name));
        format!("INSERT INTO {} {rows} ON CONFLICT ({}) DO UPDATE SET {set};", self.table(space, name), key(table))
    }

    fn index(&self, Place { space, table, .. }: Place) -> String {
        // No table's name starts with a digit.
        let name = quoted(&format!("0{}", &foldline_stores::series::checksum(table.name.as_bytes())[..16]));
        format!(
            "CREATE UNIQUE INDEX IF NOT EXISTS {name} ON {} ({}) NULLS NOT DISTINCT",
            self.table(space, &table.name),
            key(table)
        )
    }
}

impl Catalog for Postgres {
    fn control(&mut self) -> Result<Option<String>, Fault> {
        let table = self.served("foldline_sink");
        if self.exists(&table)? { self.text(&format!("SELECT record FROM {table}"), &[]) } else { Ok(None) }
    }

    fn swap(&mut self, old: Option<&Control>, new: &Control) -> Result<(), Fault> {
        let table = self.served("foldline_sink");
        let swapped = match old {
            Some(old) => self.text(
                &format!("UPDATE {table} SET record = $1 WHERE record = $2 RETURNING ''"),
                &[&new.text, &old.text],
            ),
            None => {
                let columns = "only_row boolean PRIMARY KEY DEFAULT true, record text NOT NULL";
                self.run(&format!(
                    "CREATE SCHEMA IF NOT EXISTS {}; CREATE TABLE IF NOT EXISTS {table} ({columns})",
                    quoted(&self.schema)
                ))?;
                self.text(
                    &format!("INSERT INTO {table} (record) VALUES ($1) ON CONFLICT DO NOTHING RETURNING ''"),
                    &[&new.text],
                )
            }
        };
        swapped?.ok_or(Fault::Fenced)?;
        if std::mem::take(&mut self.in_transaction) { self.run("COMMIT") } else { Ok(()) }
    }

    fn open(&mut self, Place { control, space, table }: Place) -> Result<(), Fault> {
        let (served, own) = (self.served(&table.name), self.table(space, &table.name));
        let mark = self.text("SELECT obj_description(to_regclass($1), 'pg_class')", &[&served])?;
        if self.exists(&served)?
            && mark.as_deref() != Some(MARK)
            && control.served_tables().all(|served| served.1 != table.name)
        {
            return Err(Fault::Taken(format!("{served} was not made by this sink, so it is left alone")));
        }
        self.begin(control)?;
        let columns =
            table.fields.iter().map(|field| format!("{} {}", quoted(field.name()), column_type(field.data_type())));
        let columns = columns.collect::<Vec<_>>().join(", ");
        // The room in each page lets most updates leave the index alone.
        self.run(&format!(
            "CREATE SCHEMA IF NOT EXISTS {}; CREATE TABLE IF NOT EXISTS {own} ({columns}) WITH (fillfactor = 80);
            CREATE TEMPORARY TABLE {} ({columns}, foldline_sink boolean) ON COMMIT DELETE ROWS",
            self.space(space),
            quoted(&table.name),
        ))
    }

    fn is_intact(&mut self, Place { space, table, .. }: Place, rows: Option<i64>) -> Result<bool, Fault> {
        let has_rows = format!("SELECT '' FROM {} LIMIT 1", self.table(space, &table.name));
        let is_there = self.exists(&self.table(space, &table.name))? && self.exists(&self.served(&table.name))?;
        Ok(is_there && (rows.is_none_or(|rows| rows == 0) || self.text(&has_rows, &[])?.is_some()))
    }

    fn cut_over(&mut self, old: &Control, new: &Control) -> Result<(), Fault> {
        self.begin(old)?;
        for (_, table) in old.served_tables().filter(|before| new.served_tables().all(|now| now.1 != before.1)) {
            self.run(&format!("DROP VIEW IF EXISTS {}", self.served(table)))?;
        }
        for (space, table) in new.served_tables() {
            let (view, rows) = (self.served(table), self.table(space, table));
            // Replacing a view keeps its grants and what depends on it, and works while its columns stay.
            if old.serving != new.serving || !self.exists(&view)? {
                self.run(&format!(
                    "DO $$ BEGIN CREATE OR REPLACE VIEW {view} AS TABLE {rows};
                    EXCEPTION WHEN invalid_table_definition THEN DROP VIEW {view}; CREATE VIEW {view} AS TABLE {rows};
                    END $$; COMMENT ON VIEW {view} IS '{MARK}'"
                ))?;
            }
        }
        self.swap(Some(old), new)
    }

    fn remove(&mut self, control: &Control, space: &str, table: &str) -> Result<(), Fault> {
        self.begin(control)?;
        let is_last = control.spaces.get(space).and_then(|space| space.tables.last()).is_some_and(|last| last == table);
        self.run(&format!("DROP TABLE IF EXISTS {}", self.table(space, table)))?;
        if is_last { self.run(&format!("DROP SCHEMA IF EXISTS {}", self.space(space))) } else { Ok(()) }
    }
}

impl Driver for Postgres {
    fn write(&mut self, at: Place, changes: Pieces) -> Result<(), Fault> {
        let Some(first) = changes.next() else { return Ok(()) };
        self.begin(at.control)?;
        let (own, given) = (self.table(at.space, &at.table.name), format!("pg_temp.{}", quoted(&at.table.name)));
        let gone = self.copy(&given, at.table, &mut std::iter::once(first).chain(changes), true)?;
        let delete = |nulls: Vec<bool>| {
            format!("DELETE FROM {own} t USING {given} s WHERE s.foldline_sink AND {};", same_key(at.table, &nulls))
        };
        self.run(&gone.into_iter().map(delete).chain([self.upsert(at, "true")]).collect::<String>())
    }

    fn replace(&mut self, at: Place, rows: Pieces) -> Result<(), Fault> {
        self.begin(at.control)?;
        self.run(FOR_ALL_ROWS)?;
        let (own, given) = (self.table(at.space, &at.table.name), format!("pg_temp.{}", quoted(&at.table.name)));
        // An index is made faster than it is filled.
        if self.text(&format!("SELECT '' FROM {own} LIMIT 1"), &[])?.is_none() {
            self.copy(&own, at.table, rows, false)?;
            return self.run(&self.index(at));
        }
        self.copy(&given, at.table, rows, true)?;
        let [same, same_null] = [same_key(at.table, &vec![false; at.table.key.len()]), same_key_with_null(at.table)];
        let [old, new] = ["t", "s"]
            .map(|side| names(at.table, 0..at.table.fields.len(), |name| format!("{side}.{name}")).join(", "));
        self.run(&format!(
            "ANALYZE {given}; DELETE FROM {own} t WHERE NOT EXISTS (SELECT FROM {given} s WHERE {same})
                AND NOT EXISTS (SELECT FROM {given} s WHERE {same_null}); {}; {}",
            self.index(at),
            self.upsert(
                at,
                &format!("NOT EXISTS (SELECT FROM {own} t WHERE {same} AND ({old}) IS NOT DISTINCT FROM ({new}))")
            ),
        ))
    }

    fn read(&mut self, at: Place, each: &mut dyn FnMut(&str)) -> Result<(), Fault> {
        Ok(self.connection.read_table(&self.served(&at.table.name), "*", each)?)
    }
}
