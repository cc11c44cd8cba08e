//! A database that a sink keeps rows in, by their keys. Its address and its headers may be secrets.

use std::fmt;

use url::Url;

use crate::document::{Entry, Section};
use crate::log::Postgres;
use crate::mistake::Problem;
use crate::saga::Provider;
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Postgres,
    Valkey,
    OpenSearch,
    DynamoDb,
}

#[derive(Clone)]
pub enum Server {
    Postgres(Postgres),
    Valkey {
        url: String,
    },
    OpenSearch(Provider),
    /// Without a URL, it is that of the region in the environment.
    DynamoDb {
        url: Option<Url>,
    },
}

#[derive(Clone)]
pub struct ReadStore {
    pub server: Server,
    /// Starts the name of all that the sink makes. In PostgreSQL it is a schema.
    pub prefix: String,
    pub sink: String,
    pub is_low_priority: bool,
}

impl fmt::Debug for ReadStore {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let server = match self.server {
            Server::Postgres(_) => "PostgreSQL",
            Server::Valkey { .. } => "Valkey",
            Server::OpenSearch(_) => "OpenSearch",
            Server::DynamoDb { .. } => "DynamoDB",
        };
        write!(out, "`{}` in {server}", self.prefix)
    }
}

/// The sinks' own, and those of PostgreSQL's system columns.
const RESERVED: [&str; 8] = ["foldline_key", "foldline_sink", "xmin", "xmax", "cmin", "cmax", "ctid", "tableoid"];

/// Every store takes such a name as it is.
fn is_word(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
    is_plain && name.starts_with(|first: char| first.is_ascii_lowercase())
}

fn valkey_url(url: &str) -> Result<String, Problem> {
    let is_known = |url: &Url| ["redis", "rediss", "valkey", "valkeys"].contains(&url.scheme()) && url.has_host();
    let hint = "write redis://USER:${PASSWORD}@HOST:PORT/DATABASE, or rediss:// for TLS";
    Url::parse(url.trim())
        .ok()
        .filter(is_known)
        .map(String::from)
        .ok_or_else(|| Problem::new("this is not the URL of a Valkey or Redis server", hint))
}

impl Kind {
    pub const NAMED: [(&str, Kind); 5] = [
        ("postgres", Kind::Postgres),
        ("valkey", Kind::Valkey),
        ("redis", Kind::Valkey),
        ("opensearch", Kind::OpenSearch),
        ("dynamodb", Kind::DynamoDb),
    ];

    pub fn keys(self) -> &'static [&'static str] {
        match self {
            Kind::Postgres => &["url", "schema", "ca", "priority"],
            Kind::OpenSearch => &["url", "prefix", "headers", "priority"],
            Kind::Valkey | Kind::DynamoDb => &["url", "prefix", "priority"],
        }
    }
}

impl ReadStore {
    pub(crate) fn read(kind: Kind, section: &Section, pipeline: &str) -> ReadStore {
        let key = if kind == Kind::Postgres { "schema" } else { "prefix" };
        let usual = || pipeline.to_ascii_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let prefix = section.get(key).and_then(Entry::string).unwrap_or_else(usual);
        if !is_word(&prefix) || !(3..=40).contains(&prefix.len()) {
            let hint = format!("set `{key}` to 3 to 40 small letters, digits and _, with a letter first");
            section.get(key).unwrap_or(section.entry).fail(format!("{prefix:?} cannot be the sink's {key}"), hint);
        }
        let server = match kind {
            Kind::Postgres => {
                Server::Postgres(Postgres { schema: Some(prefix.clone()), ..Postgres::read(section, "foldline_sink") })
            }
            Kind::Valkey => {
                let url =
                    section.require("url", "url = \"redis://127.0.0.1:6379\"").and_then(|own| own.parse(valkey_url));
                Server::Valkey { url: url.unwrap_or_default() }
            }
            Kind::OpenSearch => Server::OpenSearch(Provider::of(section)),
            Kind::DynamoDb => Server::DynamoDb { url: section.get("url").map(|_| Provider::of(section).url) },
        };
        let priority = section.get("priority").and_then(|entry| entry.choice(&[("normal", false), ("low", true)]));
        ReadStore { server, prefix, sink: section.entry.name.into(), is_low_priority: priority == Some(true) }
    }
}

/// Notes a mistake at `entry` unless a store can keep the table.
pub(crate) fn check_table(entry: Entry, Table { name, fields, is_unique, .. }: &Table) {
    if !is_unique {
        let hint =
            "a store keeps one row for each key; have the view GROUP BY it, or select it from a table that has one";
        entry.fail(format!("`{name}` has no key that is known to tell its rows apart"), hint);
    }
    let names = [name].into_iter().chain(fields.iter().map(|field| field.name()));
    for odd in names.filter(|own| !is_word(own) || own.len() > 63 || RESERVED.contains(&own.as_str())) {
        let hint = "use up to 63 small letters, digits and _, with a letter first; rename a column with AS";
        entry.fail(format!("a store cannot take the name {odd:?}, in `{name}`"), hint);
    }
}
