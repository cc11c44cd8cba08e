//! Evidence for the deliveries of one batch, which may hold only typed copies of its records.

use std::cell::OnceCell;
use std::sync::Arc;

use arrow::array::ArrayRef;
use foldline_model::budget::Budget;
use foldline_model::evidence::{Evidence, Witness};
use foldline_model::records::Records;
use foldline_model::row::Unpack;
use foldline_model::{Arena, Row, columns};

use crate::parcel::Head;

/// The records and their event ids, once they have been read.
type Fetched = OnceCell<Option<(Arc<Records>, ArrayRef)>>;

pub(super) struct Testimony<'a> {
    records: &'a Records,
    fetched: &'a Fetched,
    arena: &'a Arena,
    budget: &'a Budget,
    witness: OnceCell<Witness<'a>>,
}

impl<'a> Testimony<'a> {
    pub fn new(records: &'a Records, fetched: &'a Fetched, arena: &'a Arena, budget: &'a Budget) -> Self {
        Testimony { records, fetched, arena, budget, witness: OnceCell::new() }
    }

    /// With the delivery's body attached.
    pub fn evidence(&self, head: &Head, body: &[u8]) -> Evidence {
        let (row, fetch) =
            (head.row as usize, || self.records.originals.as_ref().and_then(|fetch| self.budget.check(fetch())));
        let originals = self.fetched.get_or_init(fetch).as_ref();
        let witness =
            self.witness.get_or_init(|| Witness::new(originals.map_or(self.records, |own| &own.0), self.arena));
        let Some((_, ids)) = originals else { return witness.evidence(row, body) };
        let mut rest = Unpack::new(body);
        let names = Row::pack(rest.by_ref().take(1).chain([columns::read(ids, row..row + 1, self.arena)[0]]));
        rest.next();
        witness.evidence(row, &Row::concat(&names, rest.rest()))
    }
}
