//! JSON records as cells: each wanted member as its text.

use foldline_model::json::{Malformed, Members, member_names};
use foldline_model::records::Flaw;
use foldline_model::{Arena, Datum};

use super::{Cells, Parser};

pub(crate) struct Json {
    names: Vec<String>,
}

impl Json {
    pub fn new(names: &[String]) -> Json {
        Json { names: names.into() }
    }

    /// The positions of the names in the order in which a record has them. Members are read fastest in that.
    fn order_in(&self, record: &[u8]) -> Vec<usize> {
        let (written, mut order): (_, Vec<_>) =
            (member_names(record).unwrap_or_default(), (0..self.names.len()).collect());
        order.sort_by_cached_key(|&index| {
            written.iter().position(|name| name.eq_ignore_ascii_case(&self.names[index])).unwrap_or(usize::MAX)
        });
        order
    }
}

impl Parser for Json {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn gives_text(&self) -> bool {
        true
    }

    fn parse(&self, records: &mut dyn Iterator<Item = &[u8]>, batch: &mut Cells) {
        let (arena, mut records) = (Arena::default(), records.peekable());
        let order = self.order_in(records.peek().copied().unwrap_or_default());
        let names: Vec<_> = order.iter().map(|&index| self.names[index].clone()).collect();
        let places: Vec<_> =
            (0..order.len()).filter_map(|index| order.iter().position(|other| *other == index)).collect();
        let (members, mut values) = (Members::as_text(&names), vec![Datum::Null; names.len()]);
        for record in records {
            let outcome = members.read(record, &mut values, &arena);
            match (outcome, places.iter().find_map(|&place| Some((&names[place], values[place].as_error()?)))) {
                (Err(malformed), _) => batch.push_flaw(Flaw::Unreadable(malformed.to_string())),
                (_, Some((name, message))) => batch.push_flaw(Flaw::Unreadable(format!("{name}: {message}"))),
                _ if record.trim_ascii() == b"null" => batch.push_flaw(Flaw::Tombstone),
                _ => batch.push(places.iter().map(|&place| values[place].as_bytes())),
            }
        }
    }

    fn is_cut_short(&self, record: &[u8]) -> bool {
        Members::as_text(&[]).read(record, &mut [], &Arena::default()) == Err(Malformed::EndsEarly)
    }
}
