//! The planner's errors, in the words of a pipeline's author.

use arrow::datatypes::DataType;
use datafusion_common::{DataFusionError, SchemaError};
use datafusion_sql::sqlparser::parser::ParserError;
use foldline_model::limits::{EXPRESSION_DEPTH, EXPRESSION_SIZE, VIEW_STEPS};
use foldline_model::types;

use crate::mistake::{Place, Problem};

pub(crate) fn unsupported(what: &str) -> Problem {
    Problem::new(
        format!("{what} is not supported"),
        "docs/sql.md lists what is; DuckDB or Athena can do the rest over the output",
    )
}

pub(super) fn too_deep() -> Problem {
    Problem::new(
        format!("the SQL is nested deeper than the limit of {EXPRESSION_DEPTH} levels"),
        "split it up; IN (…) takes a long list",
    )
}

pub(super) fn too_large() -> Problem {
    Problem::new(
        format!("the SQL is larger than the limit of {EXPRESSION_SIZE} terms"),
        "move long lists into a reference table",
    )
}

pub(super) fn too_many_steps() -> Problem {
    Problem::new(format!("the query has more than the limit of {VIEW_STEPS} steps"), "make views of its parts")
}

pub(super) fn unordered_intervals() -> Problem {
    Problem {
        hint: "take their seconds with date_part('epoch', x) first".into(),
        ..unsupported("the least or greatest of intervals")
    }
}

pub(super) fn cannot_convert(from: &DataType, to: &DataType) -> Problem {
    let hint = match to {
        DataType::Timestamp(..) | DataType::Date32 if from.is_numeric() => {
            "say the number's unit with to_timestamp_seconds, to_timestamp_millis or to_timestamp_micros"
        }
        DataType::Boolean => "compare it with something",
        _ => "CAST the value, or declare another type",
    };
    Problem::new(format!("a value of type {} cannot become {}", types::name(from), types::name(to)), hint)
}

/// The first line of an error, without the prefixes that name the library's layers.
pub(super) fn describe(error: &DataFusionError) -> String {
    let message = match error.find_root() {
        DataFusionError::ArrowError(error, _) => error.to_string(),
        other => other.message().into_owned(),
    };
    message.lines().next().unwrap_or_default().replace("Error during planning: ", "").replace("Execution error: ", "")
}

impl From<ParserError> for Problem {
    fn from(error: ParserError) -> Problem {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return too_deep();
        };
        let (message, position) = message.rsplit_once(" at Line: ").unwrap_or((&message, ""));
        let position =
            position.split_once(", Column: ").and_then(|(line, column)| line.parse().ok().zip(column.parse().ok()));
        let place = position.map_or(Place::Start, |(line, column)| Place::At { line, column });
        let hint =
            "in SQL, text goes in single quotes, and a name with spaces or a keyword's spelling in double quotes";
        Problem { place, ..Problem::new(format!("syntax error: {message}"), hint) }
    }
}

impl From<DataFusionError> for Problem {
    fn from(error: DataFusionError) -> Problem {
        if let Some(first) = error.iter().next().filter(|_| matches!(error, DataFusionError::Collection(_))) {
            return translate(first);
        }
        translate(&error)
    }
}

fn translate(error: &DataFusionError) -> Problem {
    let mut cause: &(dyn std::error::Error + 'static) = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    if let Some(problem) = cause.downcast_ref::<Problem>() {
        return problem.clone();
    }
    let message = describe(error);
    match error.find_root() {
        DataFusionError::SchemaError(error, _) => match &**error {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let mut names: Vec<_> = valid_fields.iter().map(|column| &column.name).collect();
                names.dedup();
                match field
                    .relation
                    .as_ref()
                    .filter(|table| valid_fields.iter().all(|column| column.relation.as_ref() != Some(table)))
                {
                    Some(table) => Problem::unknown(
                        "name",
                        table.table(),
                        valid_fields
                            .iter()
                            .map(|column| column.relation.as_ref().map_or(&*column.name, |table| table.table()))
                            .collect::<std::collections::BTreeSet<_>>(),
                    ),
                    None => Problem::unknown("column", &field.name, names),
                }
            }
            SchemaError::AmbiguousReference { field } => Problem::new(
                format!("`{}` could be a column of two tables", field.name),
                "put its table's name before it",
            )
            .near(&field.name),
            _ => Problem::new(message, "rename one with AS"),
        },
        DataFusionError::NotImplemented(_) => {
            Problem { message: format!("not supported: {message}"), ..unsupported("") }
        }
        _ if let Some(name) = message.strip_prefix("Invalid function '").and_then(|rest| rest.split('\'').next()) => {
            super::catalog::check_scalar_function(name)
                .err()
                .unwrap_or_else(|| unsupported(&format!("{name}() in this place")).near(name))
        }
        _ if message.contains("unique expression names") => {
            Problem::new("two columns have the same name", "rename one with AS")
        }
        _ if message.contains("GROUP BY") => {
            Problem::new(message, "group by the column, or put it inside an aggregate function")
        }
        _ if !message.to_lowercase().contains("coerc") && !message.contains("type") => {
            Problem { message, ..unsupported("") }
        }
        _ => Problem::new(
            message,
            "check the types of the values, and CAST where they differ; values of CSV and JSON records are text",
        ),
    }
}
