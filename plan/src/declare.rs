//! Column declarations: a type, then `null` or `default …` where the place allows one.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_sql::sqlparser::keywords::Keyword;
use datafusion_sql::sqlparser::parser::Parser;
use datafusion_sql::sqlparser::tokenizer::Token;
use foldline_model::Cell;
use foldline_model::limits::TYPE_DEPTH;
use foldline_model::types::{self, MAX_PRECISION, fold_case};

use crate::document::Entry;
use crate::mistake::Problem;
use crate::sql::{self, Formula, Namespace};

const TYPE_NAMES: [&str; 9] = ["boolean", "int", "bigint", "decimal", "double", "text", "date", "timestamp", "struct"];

pub(crate) struct Declared<'d> {
    pub entry: Entry<'d>,
    /// Nullable, at each level, only where `null` is written. Of type `Null` if the declaration is wrong.
    pub field: FieldRef,
    pub default: Option<Cell>,
}

impl Declared<'_> {
    /// The field with every part nullable.
    pub fn loosened(&self) -> FieldRef {
        loosen(&self.field)
    }

    /// Notes a mistake if there is a default.
    pub fn without_default(self) -> Self {
        if self.default.is_some() {
            let hint = "only state has defaults; declare it `null` and use coalesce() where it is read";
            self.entry
                .report(Problem::new(format!("`{}` cannot have a default", self.entry.name), hint).near("default"));
        }
        self
    }
}

pub(crate) fn loosen(field: &FieldRef) -> FieldRef {
    let loose = types::storable(field.data_type()).filter(|_| !field.data_type().is_null());
    types::field(field.name(), loose.unwrap_or(DataType::Null))
}

/// Reads a table of declarations.
pub(crate) fn columns(entries: Vec<Entry>) -> Vec<Declared> {
    let mut columns: Vec<Declared> = Vec::new();
    for entry in entries {
        let name = fold_case(entry.name);
        if name.is_empty() || columns.iter().any(|column| *column.field.name() == name) {
            entry.fail(
                format!("the name `{name}` is empty or declared twice"),
                "names match whatever their letter case",
            );
            continue;
        }
        let (field, default) =
            entry.parse(|text| declaration(&name, text)).unwrap_or((types::field(name, DataType::Null), None));
        columns.push(Declared { entry, field, default });
    }
    columns
}

fn declaration(name: &str, text: &str) -> Result<(FieldRef, Option<Cell>), Problem> {
    let mut parser = sql::parser(text)?;
    let field = field(name, &mut parser, 0)?;
    if parser.parse_keyword(Keyword::DEFAULT) {
        let value = Formula::parse_rest(parser)?.compile_as(&Namespace::default(), loosen(&field).data_type())?;
        let constant =
            value.as_literal().ok_or_else(|| Problem::new("the default is not a constant", "write a plain value"))?;
        return Ok((field, (!constant.is_null()).then(|| Cell::new(constant))));
    }
    match parser.next_token().token {
        Token::EOF => Ok((field, None)),
        other => Err(Problem::new(
            format!("unexpected `{other}` after the type"),
            "a type may be followed by `null` or `default VALUE`",
        )
        .near(other.to_string())),
    }
}

fn field(name: &str, parser: &mut Parser, mut depth: usize) -> Result<FieldRef, Problem> {
    let too_deep =
        || Problem::new(format!("the type is nested deeper than the limit of {TYPE_DEPTH} levels"), "flatten it");
    if depth > TYPE_DEPTH {
        return Err(too_deep());
    }
    let word = parser.next_token().to_string().to_lowercase();
    let mut data_type = match word.as_str() {
        "boolean" | "bool" => DataType::Boolean,
        "int" | "integer" => DataType::Int32,
        "bigint" => DataType::Int64,
        "double" => DataType::Float64,
        "text" | "varchar" => DataType::Utf8,
        "date" => DataType::Date32,
        "timestamp" => types::timestamp(),
        "decimal" | "numeric" => match parser.parse_optional_precision_scale() {
            Ok((Some(precision), scale))
                if (1..=MAX_PRECISION.into()).contains(&precision) && scale <= Some(precision) =>
            {
                DataType::Decimal128(precision as u8, scale.unwrap_or(0) as i8)
            }
            _ => {
                let hint = "write decimal(p,s): p digits in all, from 1 to 38, of which s follow the point";
                return Err(Problem::new("a decimal needs a valid precision and scale", hint).near(word));
            }
        },
        "struct" => {
            parser.expect_token(&Token::LParen)?;
            let mut fields: Vec<FieldRef> = Vec::new();
            while fields.is_empty() || parser.consume_token(&Token::Comma) {
                let name = fold_case(&parser.parse_identifier()?.value);
                if fields.iter().any(|field| *field.name() == name) {
                    return Err(Problem::new(format!("the struct has two fields named `{name}`"), "rename one"));
                }
                fields.push(field(&name, parser, depth + 1)?);
            }
            parser.expect_token(&Token::RParen)?;
            DataType::Struct(fields.into())
        }
        _ => return Err(Problem::unknown("type", &word, TYPE_NAMES)),
    };
    while parser.consume_token(&Token::LBracket) {
        parser.expect_token(&Token::RBracket)?;
        data_type = types::list_of(data_type);
        depth += 1;
        if depth > TYPE_DEPTH {
            return Err(too_deep());
        }
    }
    Ok(Arc::new(Field::new(name, data_type, parser.parse_keyword(Keyword::NULL))))
}

pub(crate) fn duration(text: &str) -> Result<std::time::Duration, Problem> {
    let (count, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let units = [("ms", 1), ("s", 1_000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let unit = units.iter().find(|known| known.0 == unit.trim());
    let milliseconds = unit.and_then(|unit| count.parse::<u64>().ok()?.checked_mul(unit.1));
    milliseconds.map(std::time::Duration::from_millis).ok_or_else(|| {
        Problem::new("this is not a duration", "write a whole number and ms, s, m, h or d, as in \"90m\"")
    })
}
