//! Rows as JSON, and pages of them.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldline_model::row::Unpack;
use foldline_model::{Datum, render};
use foldline_pipelines::served::Shown;
use foldline_plan::served::Served;
use foldline_plan::table::Table;
use foldline_stores::log::as_time;

use crate::http::PAGE_BYTES;

/// What an answer is as of.
pub(super) struct AsOf {
    pub seq: i64,
    /// In milliseconds since 1970.
    pub time: i64,
    pub is_stale: bool,
}

impl AsOf {
    pub fn time_text(&self) -> String {
        as_time::text(self.time * 1000)
    }

    /// Ends an object that has been begun.
    pub fn finish(&self, mut body: String) -> String {
        body.push_str(if body.ends_with('{') { "" } else { "," });
        let _ = write!(body, r#""as_of_seq":{},"as_of":"{}","stale":{}}}"#, self.seq, self.time_text(), self.is_stale);
        body
    }
}

/// A row's key, and how many of its copies have been given.
#[derive(Default)]
pub(super) struct Cursor(Vec<u8>, usize);

impl Cursor {
    pub fn parse(text: &str) -> Option<Cursor> {
        let (key, copies) = text.split_once('.')?;
        Some(Cursor(URL_SAFE_NO_PAD.decode(key).ok()?, copies.parse().ok()?))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub table: &'a Table,
    pub served: &'a Served,
    /// Whether the columns are those of the table's own route.
    pub is_own: bool,
}

impl Shape<'_> {
    fn write(&self, row: &[Datum], out: &mut String) {
        let fields = &self.table.fields;
        if self.is_own {
            let columns = self.served.columns.iter().filter(|own| own.1 < row.len());
            render::object(columns.map(|(name, column)| (name, row[*column], fields[*column].data_type())), out);
        } else {
            render::object(fields.iter().zip(row).map(|(field, value)| (field.name(), *value, field.data_type())), out);
        }
    }

    /// These two begin an object.
    pub fn one(&self, row: &[Datum]) -> String {
        let mut body = String::with_capacity(320);
        body.push_str(if self.is_own { "" } else { r#"{"row":"# });
        self.write(row, &mut body);
        body.truncate(body.len() - usize::from(self.is_own));
        body
    }

    pub fn page(&self, shown: &Shown, prefix: &[u8], Cursor(from, given): &Cursor, limit: usize) -> String {
        let (mut body, mut next) = (String::from(r#"{"rows":["#), "null".to_string());
        let rows = shown.rows(self.served.output, prefix, from);
        let copies = rows.flat_map(|(key, row, copies)| {
            (if key == from { *given } else { 0 }..copies).map(move |copy| (key, row, copy))
        });
        for (index, (key, row, copy)) in copies.enumerate() {
            if index == limit || body.len() > PAGE_BYTES {
                next = format!("\"{}.{copy}\"", URL_SAFE_NO_PAD.encode(key));
                break;
            }
            body.push_str(if index > 0 { "," } else { "" });
            self.write(&Unpack::new(row).collect::<Vec<_>>(), &mut body);
        }
        body + r#"],"next":"# + &next
    }
}
