//! Turns the records of a reference table into its rows.

use arrow::datatypes::Schema;
use foldline_model::expr::Frame;
use foldline_model::records::{Flaw, Records};
use foldline_model::{Arena, Expr, Row, columns};
use foldline_plan::binding::Leaves;
use foldline_plan::mistake::Problem;
use foldline_plan::table::{Reference, Table};

use crate::findings;

pub struct ReferenceDecoder {
    table: Table,
    leaves: Leaves,
    columns: Vec<Expr>,
}

impl ReferenceDecoder {
    pub fn new(reference: &Reference, schema: &Schema) -> Result<Self, Problem> {
        let (leaves, columns) = reference.bind(schema)?;
        Ok(ReferenceDecoder { table: reference.table.clone(), leaves, columns })
    }

    /// The table's rows, and a row of the errors table for each record that does not fit it.
    pub fn decode(&self, records: &Records) -> (Vec<Row>, Vec<Row>) {
        let (arena, arrays, count) = (Arena::default(), self.leaves.arrays(&records.batch), records.batch.num_rows());
        let frame =
            Frame::new(arrays.iter().map(|array| columns::read(array, 0..count, &arena)).collect(), count, &arena);
        let values = frame.evaluate(&self.columns);
        let (mut rows, mut errors, mut buffer) = (Vec::with_capacity(count), Vec::new(), Vec::new());
        let mut flaws = records.flaws.iter().peekable();
        for row in 0..count {
            let fault = match flaws.next_if(|(flawed, _)| *flawed as usize == row) {
                Some((_, Flaw::Tombstone)) => continue,
                Some((_, Flaw::Unreadable(detail))) => Some(detail.clone()),
                None => values.iter().zip(&self.table.fields).find_map(|(column, field)| {
                    column[row].as_error().map(|message| format!("{}: {message}", field.name()))
                }),
            };
            match fault {
                Some(detail) => errors.push(findings::error(
                    &self.table.name,
                    &detail,
                    Some(&records.origin_of(row).1.place(records.position(row))),
                )),
                None => rows.push(Row::pack_with(&mut buffer, values.iter().map(|column| column[row]))),
            }
        }
        (rows, errors)
    }
}
