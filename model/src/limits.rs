//! The limits that the manual states. Input past one is refused at once.

/// Bytes in one record of a text file, and in one payload.
pub const RECORD_BYTES: usize = 16 << 20;
/// Levels of objects and arrays in JSON.
pub const JSON_DEPTH: usize = 128;
/// Levels of operators, calls and subqueries in SQL.
pub const EXPRESSION_DEPTH: usize = 128;
/// Words and symbols in one SQL text, and operations in one compiled expression.
pub const EXPRESSION_SIZE: usize = 20_000;
/// Scans, joins, groupings and other steps in one view, with its CTEs written out.
pub const VIEW_STEPS: usize = 500;
/// Levels of structs and lists in a declared type.
pub const TYPE_DEPTH: usize = 16;
/// The highest `schema` of an event.
pub const SCHEMA_VERSION: i64 = 1000;
/// Bytes in a pipeline file.
pub const PIPELINE_BYTES: usize = 4 << 20;
/// Worker threads in one process.
pub const WORKERS: usize = 256;
/// Of one kind, in one aggregate. Each change copies them.
pub const CHILD_ROWS: usize = 10_000;
