//! The files through which DuckDB and Athena find a commit's data. Names and paths stay text in them.

use std::fmt::Write;

use arrow::datatypes::DataType;
use foldline_model::types;
use foldline_plan::files::Location;
use foldline_plan::table::Table;
use foldline_stores::manifest::{FORMAT_VERSION, TableEntry};

/// How a script that the sink may replace begins.
pub(super) const SIGNATURE: &str = "-- Written by Foldline";

fn heading(usage: &str) -> String {
    format!("{SIGNATURE}, format {FORMAT_VERSION}. Each commit replaces this file.\n-- {usage}\n")
}

/// A table's name as a path segment that means the same to every store and reader.
pub(super) fn folder(table: &str) -> String {
    let is_plain = |(position, byte): (usize, u8)| {
        byte.is_ascii_lowercase() || byte.is_ascii_digit() || (byte == b'_' && position > 0)
    };
    table
        .bytes()
        .enumerate()
        .map(|each| if is_plain(each) { char::from(each.1).to_string() } else { format!("-{:02x}", each.1) })
        .collect()
}

pub(super) fn symlink_path(table: &str) -> String {
    format!("athena/{}/symlink.txt", folder(table))
}

pub(super) fn symlink(root: &Location, table: &TableEntry) -> String {
    table.files.iter().map(|file| format!("{}\n", root.join(&file.path))).collect()
}

pub(super) fn duckdb(root: &Location, tables: &[TableEntry]) -> String {
    // DuckDB reads every path as a pattern.
    let literal = |path: &str| {
        let path = root.join(path).to_string().replace('[', "[[]").replace('*', "[*]").replace('?', "[?]");
        format!("  '{}'", path.replace('\'', "''"))
    };
    let mut script = heading("duckdb -init duckdb.sql");
    for table in tables {
        let files: Vec<_> = table.files.iter().map(|file| literal(&file.path)).collect();
        let (name, files) = (table.name.replace('"', "\"\""), files.join(",\n"));
        let _ = writeln!(
            script,
            "CREATE OR REPLACE VIEW \"{name}\" AS SELECT * FROM read_parquet([\n{files}\n], hive_partitioning = false);"
        );
    }
    script
}

fn hive_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn hive_type(data_type: &DataType) -> String {
    match data_type {
        DataType::Utf8 => "string".into(),
        DataType::List(item) => format!("array<{}>", hive_type(item.data_type())),
        DataType::Struct(fields) => {
            let fields: Vec<_> = fields
                .iter()
                .map(|field| format!("{}:{}", hive_name(field.name()), hive_type(field.data_type())))
                .collect();
            format!("struct<{}>", fields.join(","))
        }
        other => types::name(other),
    }
}

pub(super) fn athena<'a>(root: &Location, tables: impl Iterator<Item = &'a Table>) -> String {
    let mut script =
        heading("Run each statement once. When a table's columns change, drop it and run its statement again.");
    for table in tables {
        let columns: Vec<_> = table
            .fields
            .iter()
            .map(|field| format!("  {} {}", hive_name(field.name()), hive_type(field.data_type())))
            .collect();
        let location = root
            .join(&format!("athena/{}", folder(&table.name)))
            .to_string()
            .replace('\\', "\\\\")
            .replace('\'', "\\'");
        let _ = writeln!(
            script,
            "\nCREATE EXTERNAL TABLE IF NOT EXISTS {} (\n{}\n)\n\
             ROW FORMAT SERDE 'org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe'\n\
             STORED AS INPUTFORMAT 'org.apache.hadoop.hive.ql.io.SymlinkTextInputFormat'\n\
             OUTPUTFORMAT 'org.apache.hadoop.hive.ql.io.HiveIgnoreKeyTextOutputFormat'\n\
             LOCATION '{location}/';",
            hive_name(&table.name),
            columns.join(",\n"),
        );
    }
    script
}
