//! JSON has no header, so a source's columns are the members that its first records have.

use foldline_model::json::member_names;
use foldline_plan::binding::{Needs, Requirement};

use crate::SourceError;

/// A member that none of a source's first records has is taken to be absent from the source.
const SURVEYED_RECORDS: usize = 100_000;
const LISTED_NAMES: usize = 1000;

pub(crate) struct Survey {
    source: String,
    needs: Needs,
    /// Where the first record was.
    place: Option<String>,
    names: Vec<String>,
    records: usize,
    is_satisfied: bool,
}

impl Survey {
    /// Only a source that is read from its start `is_due`.
    pub fn new(source: &str, needs: &Needs, is_due: bool) -> Survey {
        Survey {
            source: source.into(),
            needs: needs.clone(),
            place: None,
            names: Vec::new(),
            records: 0,
            is_satisfied: !is_due,
        }
    }

    /// A requirement none of whose columns has been seen, and one of those.
    fn unmet(&self) -> Option<(&Requirement, &String)> {
        let vital = self.needs.required.iter().filter(|requirement| requirement.vital);
        let mut unmet =
            vital.filter(|requirement| requirement.absent(&self.names).count() == requirement.columns.len());
        unmet.find_map(|requirement| Some((requirement, requirement.absent(&self.names).next()?)))
    }

    /// `given` are columns that all of the records have from elsewhere.
    pub fn observe<'a>(
        &mut self,
        place: &str,
        given: &[String],
        records: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), SourceError> {
        for record in records {
            if self.is_satisfied {
                break;
            }
            let Some(names) = member_names(record) else { continue };
            self.place.get_or_insert_with(|| place.into());
            for name in names.into_iter().chain(given.iter().cloned()) {
                let is_worth_noting =
                    self.names.len() < LISTED_NAMES || self.needs.columns.contains(&name.to_lowercase());
                if is_worth_noting && !self.names.contains(&name) {
                    self.names.push(name);
                }
            }
            self.is_satisfied = self.unmet().is_none();
            self.records += 1;
            if self.records == SURVEYED_RECORDS {
                self.conclude()?;
            }
        }
        Ok(())
    }

    pub fn is_satisfied(&self) -> bool {
        self.is_satisfied
    }

    /// Whether it has seen more than a stray message or two.
    pub fn is_telling(&self) -> bool {
        self.records >= 100
    }

    pub fn conclude(&self) -> Result<(), SourceError> {
        let (Some(place), Some((requirement, column))) = (&self.place, self.unmet()) else { return Ok(()) };
        Err(SourceError::Mismatch {
            name: self.source.clone(),
            file: place.clone(),
            problem: requirement.unmet(column, &self.names).into(),
        })
    }
}
