//! JSON records as cells: each wanted member as its text.

use std::sync::Arc;

use foldline_model::json::{Malformed, Members, member_names};
use foldline_model::records::Flaw;
use foldline_model::{Arena, Datum};
use foldline_plan::binding::{Needs, Requirement};

use super::Input;
use super::split::Framing;
use super::text::{Cells, Parser};
use crate::SourceError;

/// How much of a file decides its framing.
pub(super) const START_BYTES: u64 = 64 << 10;
/// A member that none of a source's first records has is taken to be absent from the source.
const SURVEYED_RECORDS: usize = 100_000;

/// Lines, where one bad record cannot swallow the next, unless the file plainly opens an array or a longer object.
pub(super) fn framing(start: &[u8]) -> Framing {
    let text = start.trim_ascii_start();
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<serde::de::IgnoredAny>();
    let first = values.next();
    let (value, rest) = text.split_at(values.byte_offset());
    let is_objects = match (text, first) {
        ([b'[', ..], Some(Ok(_))) if !rest.trim_ascii().is_empty() => value.contains(&b'\n'),
        ([b'[', items @ ..], _) => matches!(items.trim_ascii_start(), [b'{' | b']' | b'n', ..]),
        ([b'{', ..], Some(Ok(_))) => value.contains(&b'\n') || rest.iter().find(|byte| **byte != b' ') == Some(&b'{'),
        ([b'{', members @ ..], Some(Err(error))) => {
            error.is_eof()
                && members.contains(&b'\n')
                && (start.len() as u64 == START_BYTES || matches!(members, [b'\n' | b'\r', b' ' | b'\t' | b'\n', ..]))
        }
        _ => false,
    };
    if is_objects { Framing::Objects } else { Framing::Lines }
}

pub(super) struct Json {
    names: Vec<String>,
    members: Members,
}

impl Json {
    pub fn new(needs: &Needs) -> Json {
        Json { names: needs.columns.clone(), members: Members::as_text(&needs.columns) }
    }
}

impl Parser for Json {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn parse(&self, records: &mut dyn Iterator<Item = &[u8]>, batch: &mut Cells) {
        let arena = Arena::default();
        let mut values = vec![Datum::Null; self.names.len()];
        for record in records {
            let outcome = self.members.read(record, &mut values, &arena);
            match (outcome, values.iter().zip(&self.names).find_map(|(value, name)| Some((name, value.as_error()?)))) {
                (Err(malformed), _) => batch.push_flaw(Flaw::Unreadable(malformed.to_string())),
                (_, Some((name, message))) => batch.push_flaw(Flaw::Unreadable(format!("{name}: {message}"))),
                _ if record.trim_ascii() == b"null" => batch.push_flaw(Flaw::Tombstone),
                _ => batch.push(values.iter().map(|value| value.as_bytes())),
            }
        }
    }

    fn is_cut_short(&self, record: &[u8]) -> bool {
        Members::as_text(&[]).read(record, &mut [], &Arena::default()) == Err(Malformed::EndsEarly)
    }
}

/// JSON has no header, so a source's columns are the members that its first records have.
#[derive(Default)]
pub(super) struct Survey {
    first_file: Option<Arc<Input>>,
    names: Vec<String>,
    records: usize,
    is_satisfied: bool,
}

impl Survey {
    /// A requirement none of whose columns has been seen, and one of those.
    fn unmet<'a>(&'a self, needs: &'a Needs) -> Option<(&'a Requirement, &'a String)> {
        let vital = needs.required.iter().filter(|requirement| requirement.vital);
        let mut unmet =
            vital.filter(|requirement| requirement.absent(&self.names).count() == requirement.columns.len());
        unmet.find_map(|requirement| Some((requirement, requirement.absent(&self.names).next()?)))
    }

    pub fn observe<'a>(
        &mut self,
        input: &Arc<Input>,
        records: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), SourceError> {
        const LISTED_NAMES: usize = 1000;
        for record in records {
            if self.is_satisfied {
                break;
            }
            let Some(names) = member_names(record) else { continue };
            self.first_file.get_or_insert_with(|| input.clone());
            let known = self.names.len();
            for name in names.into_iter().chain(input.partitions.names().cloned()) {
                let is_worth_noting =
                    self.names.len() < LISTED_NAMES || input.needs.columns.contains(&name.to_lowercase());
                if is_worth_noting && !self.names.contains(&name) {
                    self.names.push(name);
                }
            }
            self.is_satisfied = self.names.len() > known && self.unmet(&input.needs).is_none();
            self.records += 1;
            if self.records == SURVEYED_RECORDS {
                self.conclude()?;
            }
        }
        Ok(())
    }

    pub fn conclude(&self) -> Result<(), SourceError> {
        let Some(input) = &self.first_file else { return Ok(()) };
        self.unmet(&input.needs)
            .map_or(Ok(()), |(requirement, column)| Err(input.mismatch(requirement.unmet(column, &self.names))))
    }
}
