//! Datums as PostgreSQL's binary values.

use bytes::{BufMut, BytesMut};
use foldline_model::Datum;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

/// PostgreSQL counts time from the year 2000.
const EPOCH_MICROSECONDS: i64 = 946_684_800_000_000;

type Fault = Box<dyn std::error::Error + Sync + Send>;

#[derive(Debug)]
pub(super) struct Value<'a>(pub Datum<'a>);

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Fault> {
        match self.0 {
            Datum::Int(time) if *kind == Type::TIMESTAMPTZ => out.put_i64(time.saturating_sub(EPOCH_MICROSECONDS)),
            Datum::Int(number) => return number.to_sql_checked(kind, out),
            Datum::Text(bytes) => out.put_slice(bytes),
            _ => return Ok(IsNull::Yes),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> Result<Self, Fault> {
        Ok(Value(match *kind {
            Type::INT2 => Datum::Int(i16::from_sql(kind, raw)?.into()),
            Type::INT4 => Datum::Int(i32::from_sql(kind, raw)?.into()),
            Type::INT8 => Datum::Int(i64::from_sql(kind, raw)?),
            Type::TIMESTAMP | Type::TIMESTAMPTZ => {
                Datum::Int(i64::from_sql(kind, raw)?.saturating_add(EPOCH_MICROSECONDS))
            }
            Type::TEXT | Type::VARCHAR | Type::JSON | Type::BYTEA => Datum::Text(raw),
            Type::JSONB => Datum::Text(raw.strip_prefix(&[1]).ok_or("an unknown form of jsonb")?),
            _ => return Err(format!("a column of type {kind} cannot be read here").into()),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, Fault> {
        Ok(Value(Datum::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// Turns a statement over single values of `types` into one over arrays of them. A query's rows start with their run.
pub(super) fn over_arrays(statement: &str, types: &[Type]) -> String {
    let list = |each: &dyn Fn(usize) -> String| (1..=types.len()).map(each).collect::<Vec<_>>().join(", ");
    let arrays = list(&|number| format!("${number}::{}[]", types[number - 1].name()));
    let given = format!("unnest({arrays}) WITH ORDINALITY AS given({}, run)", list(&|number| format!("p{number}")));
    let statement = statement.replace('$', "given.p");
    match statement.split_once("VALUES (").and_then(|(head, rest)| Some((head, rest.split_once(')')?))) {
        Some((head, (values, tail))) => format!("{head}SELECT {values} FROM {given}{tail}"),
        None if statement.starts_with("DELETE") => statement.replace(" WHERE ", &format!(" USING {given} WHERE ")),
        None if statement.starts_with("UPDATE") => statement.replace(" WHERE ", &format!(" FROM {given} WHERE ")),
        None => format!("SELECT given.run, found.* FROM {given}, LATERAL ({statement}) AS found"),
    }
}
