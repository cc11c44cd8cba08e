//! The dataflow's decoding, sequencing and fold on the caller's thread, for one aggregate at a time.

use std::sync::Arc;

use foldline_model::Cell;
use foldline_model::budget::Budget;
use foldline_model::records::Records;
use foldline_plan::Plan;
use foldline_plan::mistake::Problem;

use crate::decode::{Decoder, Pass};
use crate::desk::Desk;

/// An aggregate after all that has been delivered.
#[derive(Clone, Debug)]
pub struct Standing {
    /// The version that it waits for.
    pub next: i64,
    /// Its state, unless it has no row.
    pub cells: Option<Vec<Cell>>,
    pub parked: u32,
    pub has_poison: bool,
}

pub struct Solo {
    plan: Arc<Plan>,
    desk: Desk,

    decoders: Vec<(Pass, arrow::datatypes::SchemaRef, Decoder)>,
}

impl Solo {
    pub fn new(plan: &Arc<Plan>) -> Solo {
        Solo { plan: plan.clone(), desk: Desk::new(plan, false, None, &Budget::unlimited()), decoders: Vec::new() }
    }

    /// Forgets all that has been delivered.
    pub fn reset(&mut self) {
        self.desk.reset();
    }

    pub fn deliver(&mut self, pass: &Pass, records: Records) -> Result<(), Problem> {
        let schema = records.batch.schema();
        let decoder = match self.decoders.iter().position(|known| known.0 == *pass && known.1 == schema) {
            Some(known) => &mut self.decoders[known].2,
            None => {
                let decoder = Decoder::new(self.plan.clone(), pass.clone(), &schema)?;
                &mut self.decoders.push_mut((pass.clone(), schema, decoder)).2
            }
        };

        decoder.decode(&Arc::new(records), 1).into_iter().for_each(|contents| self.desk.fold(contents));
        Ok(())
    }

    pub fn standing(&mut self, aggregate: usize, id: &str) -> Standing {
        self.desk.standing(aggregate, id)
    }
}
