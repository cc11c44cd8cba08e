//! Any text as a word of a pipeline file, so that it stays text.

use datafusion_sql::sqlparser::keywords::ALL_KEYWORDS;

use crate::rules::Node;

/// A TOML string that reads nothing from the environment.
pub fn string(text: &str) -> String {
    let text = text.replace("${", "$${");
    match text.contains('"') && !text.contains(|letter: char| letter == '\'' || letter.is_control()) {
        true => format!("'{text}'"),
        false => Node::text(&text).spell(),
    }
}

fn is_word(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// A TOML key.
pub fn key(name: &str) -> String {
    if is_word(name) { name.into() } else { Node::text(name).spell() }
}

/// A name in SQL.
pub fn identifier(name: &str) -> String {
    match is_word(name) && !ALL_KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(name)) {
        true => name.into(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}
