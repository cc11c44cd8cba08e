//! Values that a test names, each in the type of its column.

use std::fmt;

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::json::{Members, Shape};
use foldline_model::types::{self, fold_case};
use foldline_model::{Arena, Cell, Datum, render};

use crate::document::Entry;
use crate::mistake::Problem;

/// Some members of an object. It says nothing about the others, nor about the fields that it leaves out of a struct.
#[derive(Clone, Debug, Default)]
pub struct Pattern {
    pub fields: Vec<FieldRef>,
    values: Vec<Cell>,
}

/// The field that `entry` names, with just the parts that it names in turn.
fn named(entry: Entry, known: &[FieldRef]) -> Option<FieldRef> {
    let Some(field) = known.iter().find(|field| *field.name() == fold_case(entry.name)) else {
        let problem = Problem::unknown("column or field", entry.name, known.iter().map(|field| field.name()));
        entry.fail(problem.message, problem.hint);
        return None;
    };
    let data_type = match field.data_type() {
        DataType::Struct(parts) if entry.is_table() && !entry.entries().is_empty() => {
            DataType::Struct(entry.entries().into_iter().filter_map(|own| named(own, parts)).collect())
        }
        other => other.clone(),
    };
    Some(types::field(field.name(), data_type))
}

impl Pattern {
    pub(super) fn read(entries: Vec<Entry>, known: &[FieldRef]) -> Pattern {
        let (mut pattern, arena) = (Pattern::default(), Arena::default());
        for entry in entries {
            let (Some(field), json) = (named(entry, known), entry.json()) else { continue };
            let value = Shape::of(field.data_type()).map_or(Datum::Null, |shape| shape.parse(json.as_bytes(), &arena));
            if pattern.fields.iter().any(|other| other.name() == field.name()) {
                entry.fail(format!("`{}` is given twice", entry.name), "names match whatever their letter case");
            } else if let Some(why) = value.as_error() {
                let hint = format!("its type is {}, and {{}} stands for NULL", types::name(field.data_type()));
                entry.report(Problem::new(format!("{}: {why}", entry.name), hint));
            } else {
                pattern.values.push(Cell::new(value));
                pattern.fields.push(field);
            }
        }
        pattern
    }

    /// The members of the JSON `object` that it names, as JSON. The text is its own if the object matches.
    pub fn view(&self, object: &str) -> String {
        let (arena, mut values) = (Arena::default(), vec![Datum::Null; self.fields.len()]);
        match Members::of(&self.fields).map(|members| members.read(object.as_bytes(), &mut values, &arena)) {
            Some(Ok(())) if !values.iter().any(Datum::is_error) => self.json(values.into_iter()),
            _ => object.into(),
        }
    }

    pub fn matches(&self, object: &str) -> bool {
        self.fields.is_empty() || self.view(object) == self.to_string()
    }

    /// As a JSON object with all of the `known` members.
    pub(super) fn filled(&self, known: &[FieldRef]) -> String {
        let member = |field: &FieldRef| match self.fields.iter().position(|own| own.name() == field.name()) {
            Some(own) => (self.fields[own].clone(), self.values[own].clone()),
            None => (field.clone(), Cell::Null),
        };
        let (fields, values) = known.iter().map(member).unzip();
        Pattern { fields, values }.to_string()
    }

    fn json<'a>(&'a self, values: impl Iterator<Item = Datum<'a>>) -> String {
        let (members, mut text) = (self.fields.iter().zip(values), String::new());
        render::object(members.map(|(field, value)| (field.name(), value, field.data_type())), &mut text);
        text
    }

    pub(super) fn get(&self, name: &str) -> Option<Datum<'_>> {
        let own = self.fields.iter().position(|field| field.name() == name)?;
        Some(self.values[own].get())
    }

    /// Gives a member a value, unless it has one.
    pub(super) fn fill(&mut self, known: &[FieldRef], name: &str, value: Datum) {
        if let Some(field) = known.iter().find(|field| field.name() == name).filter(|_| self.get(name).is_none()) {
            self.fields.push(field.clone());
            self.values.push(Cell::new(value));
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.json(self.values.iter().map(Cell::get)))
    }
}
