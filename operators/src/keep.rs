//! Saves what a view makes of applied events, which a restart does not see again, and brings it back.
//!
//! Everything else in the dataflow follows from the aggregates' states and the reference tables.

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::{AsCollection, VecCollection};
use foldline_model::Row;
use timely::dataflow::operators::vec::Map;

use crate::saved::{self, Entry, Kind};
use crate::{Rows, Tick};

/// A difference that can be saved.
pub(crate) trait Saved: Clone + Sized + 'static {
    const KIND: Kind;
    fn stored(&self) -> Vec<u8>;
    fn load(stored: &[u8]) -> Self;
}

impl Saved for isize {
    const KIND: Kind = Kind::Row;

    fn stored(&self) -> Vec<u8> {
        (*self as i64).to_le_bytes().into()
    }

    fn load(stored: &[u8]) -> isize {
        saved::copies(stored) as isize
    }
}

/// The rows of both collections are the bytes of entries.
pub struct Vault<'scope> {
    pub restored: Rows<'scope>,
    pub saved: RefCell<Vec<Rows<'scope>>>,
    /// The name of each collection that is kept.
    pub roots: RefCell<Vec<String>>,
}

/// Keeps collections that follow from one scan of applied events, or from several.
#[derive(Clone)]
pub struct Keeper<'scope> {
    pub vault: Rc<Vault<'scope>>,
    /// Names the columns and their types, so that entries never meet an operator that would misread them.
    pub name: String,
}

impl<'scope> Keeper<'scope> {
    pub(crate) fn keep<R: Saved>(
        &self,
        reader: &str,
        part: &str,
        rows: VecCollection<'scope, Tick, Row, R>,
    ) -> VecCollection<'scope, Tick, Row, R> {
        let (stem, mut roots) = (format!("{reader}: {part} of {} #", self.name), self.vault.roots.borrow_mut());
        let name = format!("{stem}{}", roots.iter().filter(|root| root.starts_with(&stem)).count());
        let root = saved::root(&name);
        roots.push(name);
        let entry = move |(row, tick, difference): (Row, Tick, R)| {
            (Row::new(&Entry::new(R::KIND, root, &row, &difference.stored()).to_vec()), tick, 1)
        };
        self.vault.saved.borrow_mut().push(rows.inner.clone().map(entry).as_collection());
        let own = move |(bytes, tick, _): (Row, Tick, isize)| {
            let entry = saved::entries(&bytes).next().filter(|entry| entry.root == root && entry.kind == R::KIND)?;
            Some((Row::new(entry.key), tick, R::load(entry.value)))
        };
        rows.concat(self.vault.restored.inner.clone().flat_map(own).as_collection())
    }
}
