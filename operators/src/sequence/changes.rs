//! What the fold has produced and not yet sent on.

use foldline_model::budget::{Budget, Holder};
use foldline_model::expr::Scope;
use foldline_model::{Expr, Row};

use crate::counts::Counts;
use crate::{MESSAGE_ROWS, Tick, Update};

pub(crate) struct Changes {
    pub tick: Tick,
    pub counts: Counts,
    /// The messages for each of the plan's taps, then for the gaps and the rejects.
    pub ports: Vec<Vec<Vec<Update>>>,
    buffer: Vec<u8>,
    /// Of the gaps, and of the rejects.
    holders: [Holder; 2],
}

/// About what a run keeps in all for the row of a finding.
fn held_bytes(row: &Row) -> isize {
    3 * row.len() as isize + 512
}

impl Changes {
    pub fn new(taps: usize, budget: &Budget) -> Changes {
        let holders = ["the gaps", "the rejects"].map(|name| budget.holder(name));
        Changes { tick: 0, counts: Counts::default(), ports: vec![Vec::new(); taps + 2], buffer: Vec::new(), holders }
    }

    #[inline]
    fn push(&mut self, port: usize, row: Row, copies: isize) {
        let messages = &mut self.ports[port];
        match messages.last_mut().filter(|message| message.len() < MESSAGE_ROWS) {
            Some(message) => message.push((row, self.tick, copies)),
            None => {
                let mut message = Vec::with_capacity(if messages.is_empty() { MESSAGE_ROWS / 8 } else { MESSAGE_ROWS });
                message.push((row, self.tick, copies));
                messages.push(message);
            }
        }
    }

    #[inline]
    pub fn tap(&mut self, tap: usize, columns: &[Expr], scope: &Scope, copies: isize) {
        self.buffer.clear();
        columns.iter().for_each(|column| column.evaluate(scope).pack(&mut self.buffer));
        self.push(tap, Row::new(&self.buffer), copies);
    }

    pub fn gap(&mut self, row: Row, copies: isize) {
        self.holders[0].add(copies * held_bytes(&row));
        self.push(self.ports.len() - 2, row, copies);
    }

    pub fn reject(&mut self, row: Row, copies: isize) {
        self.holders[1].add(copies * held_bytes(&row));
        self.push(self.ports.len() - 1, row, copies);
    }
}
