//! The files through which DuckDB and Athena find a commit's data. Names and paths stay text in them.

use std::fmt::Write;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::types;
use foldline_plan::files::{Location, segment};
use foldline_plan::table::Table;
use foldline_stores::manifest::{DataFile, FORMAT_VERSION, Manifest, TableEntry};

/// How a script that the sink may replace begins.
pub(super) const SIGNATURE: &str = "-- Written by Foldline";

fn heading(usage: &str) -> String {
    format!("{SIGNATURE}, format {FORMAT_VERSION}. Each commit replaces this file.\n-- {usage}\n")
}

pub(super) fn symlink_path(table: &str) -> String {
    format!("athena/{}/symlink.txt", segment(table))
}

pub(super) fn symlink(root: &Location, table: &TableEntry) -> String {
    table.files.iter().map(|file| format!("{}\n", root.join(&file.path))).collect()
}

/// DuckDB reads every path as a pattern.
fn pattern(location: &Location) -> String {
    location.to_string().replace('[', "[[]").replace('*', "[*]").replace('?', "[?]").replace('\'', "''")
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn duckdb(root: &Location, Manifest { tables, non_authoritative, .. }: &Manifest) -> String {
    let scan = |files: Vec<&DataFile>| {
        let files: Vec<_> = files.iter().map(|file| format!("  '{}'", pattern(&root.join(&file.path)))).collect();
        format!("read_parquet([\n{}\n], hive_partitioning = false)", files.join(",\n"))
    };
    let mut script = heading("duckdb -init duckdb.sql");
    script.extend(non_authoritative.iter().map(|caveat| format!("-- NOT AUTHORITATIVE: these tables are {caveat}.\n")));
    for table in tables {
        let rows = scan(table.files.iter().chain(table.changes.iter().flat_map(|changes| &changes.added)).collect());
        let removed: Vec<_> = table.changes.iter().flat_map(|changes| &changes.removed).collect();
        let query = if removed.is_empty() {
            format!("SELECT * FROM {rows}")
        } else {
            // Only rows that share their key with a removed one need to be compared whole.
            let key =
                table.key.iter().chain(table.columns.iter().map(|column| &column.name)).take(table.key.len().max(1));
            let same: Vec<_> =
                key.map(|name| format!("kept.{0} IS NOT DISTINCT FROM gone.{0}", quoted(name))).collect();
            let (removed, same) = (scan(removed), same.join(" AND "));
            format!(
                "WITH kept AS NOT MATERIALIZED (FROM {rows}), gone AS NOT MATERIALIZED (FROM {removed})\n\
                 FROM kept ANTI JOIN gone ON {same}\n\
                 UNION ALL (FROM kept SEMI JOIN gone ON {same} EXCEPT ALL FROM gone)"
            )
        };
        let _ = writeln!(script, "CREATE OR REPLACE VIEW {} AS {query};", quoted(&table.name));
    }
    script
}

fn hive_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn hive_type(data_type: &DataType) -> String {
    match data_type {
        DataType::Utf8 => "string".into(),
        DataType::Binary => "binary".into(),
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

fn hive_columns(fields: &[FieldRef]) -> String {
    let columns = fields.iter().map(|field| format!("  {} {}", hive_name(field.name()), hive_type(field.data_type())));
    columns.collect::<Vec<_>>().join(",\n")
}

fn hive_text(location: &Location) -> String {
    location.to_string().replace('\\', "\\\\").replace('\'', "\\'")
}

/// The scripts of a log's archive, each with its path.
pub fn of_archive(root: &Location, source: &str) -> [(&'static str, String); 2] {
    let name = format!("{}_archive", types::fold_case(source));
    let duckdb = format!(
        "{SIGNATURE}.\nCREATE OR REPLACE VIEW {} AS SELECT * FROM read_parquet('{}/date=*/*.parquet', hive_partitioning = true);\n",
        quoted(&name),
        pattern(root)
    );
    let athena = format!(
        "{SIGNATURE}.\nCREATE EXTERNAL TABLE IF NOT EXISTS {} (\n{}\n)\n\
         PARTITIONED BY (`date` string)\n\
         STORED AS PARQUET\n\
         LOCATION '{}/'\n\
         TBLPROPERTIES (\n  \
           'projection.enabled' = 'true',\n  \
           'projection.date.type' = 'date',\n  \
           'projection.date.format' = 'yyyy-MM-dd',\n  \
           'projection.date.range' = '1970-01-01,NOW+1YEARS'\n\
         );\n",
        hive_name(&name),
        hive_columns(foldline_stores::archive::schema().fields()),
        hive_text(root)
    );
    [("duckdb.sql", duckdb), ("athena.sql", athena)]
}

pub(super) fn athena<'a>(root: &Location, tables: impl Iterator<Item = &'a Table>) -> String {
    let mut script =
        heading("Run each statement once. When a table's columns change, drop it and run its statement again.");
    for table in tables {
        let location = hive_text(&root.join(&format!("athena/{}", segment(&table.name))));
        let _ = writeln!(
            script,
            "\nCREATE EXTERNAL TABLE IF NOT EXISTS {} (\n{}\n)\n\
             ROW FORMAT SERDE 'org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe'\n\
             STORED AS INPUTFORMAT 'org.apache.hadoop.hive.ql.io.SymlinkTextInputFormat'\n\
             OUTPUTFORMAT 'org.apache.hadoop.hive.ql.io.HiveIgnoreKeyTextOutputFormat'\n\
             LOCATION '{location}/';",
            hive_name(&table.name),
            hive_columns(&table.fields),
        );
    }
    script
}
