//! JSON records as cells: each wanted member as its text.

use foldline_model::json::{Malformed, Members};
use foldline_model::records::Flaw;
use foldline_model::{Arena, Datum};

use super::{Cells, Parser};

pub(crate) struct Json {
    names: Vec<String>,
    members: Members,
}

impl Json {
    pub fn new(names: &[String]) -> Json {
        Json { names: names.into(), members: Members::as_text(names) }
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
