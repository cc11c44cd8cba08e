//! What a test expected, beside what came.

use std::fmt;

use foldline_model::{Row, render};
use foldline_plan::authoring::Pattern;
use foldline_plan::table::Table;
use serde::Serialize;

#[derive(Serialize)]
pub struct Failure {
    pub subject: String,
    pub expected: Vec<String>,
    pub actual: Vec<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "  {}", self.subject)?;
        for (label, lines) in [("expected", &self.expected), ("actual", &self.actual)] {
            let lines: Vec<_> = lines.iter().map(|line| line.replace(char::is_control, "")).collect();
            let text = if lines.is_empty() { "nothing".into() } else { lines.join("\n              ") };
            write!(out, "\n    {label:<8}  {text}")?;
        }
        Ok(())
    }
}

/// Finds a row for a pattern, if need be by finding another for the pattern that has it.
fn assign(pattern: usize, fits: &[Vec<usize>], owners: &mut [Option<usize>], tried: &mut [bool]) -> bool {
    fits[pattern].iter().any(|&row| {
        let is_free = !std::mem::replace(&mut tried[row], true)
            && owners[row].is_none_or(|owner| assign(owner, fits, owners, tried));
        if is_free {
            owners[row] = Some(pattern);
        }
        is_free
    })
}

/// Each pattern needs a row of its own, and each row a pattern. A failure has those that are left over.
pub fn rows(table: &Table, patterns: &[Pattern], rows: &[Row]) -> Option<Failure> {
    let object = |row: &Row, is_shown: &dyn Fn(usize) -> bool| {
        let (members, mut text) = (table.fields.iter().zip(row.iter()).enumerate(), String::new());
        let shown = members.filter(|member| is_shown(member.0));
        render::object(shown.map(|(_, (field, value))| (field.name(), value, field.data_type())), &mut text);
        text
    };
    let objects: Vec<_> = rows.iter().map(|row| object(row, &|_| true)).collect();
    let fitting = |pattern: &Pattern| (0..rows.len()).filter(|&row| pattern.matches(&objects[row])).collect();
    let (fits, mut owners): (Vec<_>, _) = (patterns.iter().map(fitting).collect(), vec![None; rows.len()]);
    let unmet = (0..patterns.len()).filter(|&own| !assign(own, &fits, &mut owners, &mut vec![false; rows.len()]));
    let expected: Vec<_> = unmet.map(|own| patterns[own].to_string()).collect();

    let named: Vec<_> = patterns.iter().flat_map(|pattern| &pattern.fields).map(|field| field.name()).collect();
    let show = |row: &Row| match named.is_empty() {
        true => object(row, &|column| !row.get(column).is_null()),
        false => object(row, &|column| table.key.contains(&column) || named.contains(&table.fields[column].name())),
    };
    let actual: Vec<_> = rows.iter().zip(&owners).filter(|own| own.1.is_none()).map(|own| show(own.0)).collect();
    let subject = match owners.iter().flatten().count() {
        0 => table.name.clone(),
        matched => format!("{}, beside {matched} as expected", table.name),
    };
    (!expected.is_empty() || !actual.is_empty()).then_some(Failure { subject, expected, actual })
}
