//! Calls of library functions, which work on Arrow arrays and fail a whole array at a time.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use crate::guard::guarded;
use crate::{Arena, Datum, columns};

pub trait Function: Debug + Send + Sync {
    fn argument_types(&self) -> &[DataType];
    /// One result for each of `rows`, or why one of them has none.
    fn call(&self, arguments: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef, String>;
}

#[derive(Clone, Debug)]
pub struct Call(pub Arc<dyn Function>);

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Call {
    pub(super) fn apply<'a>(&self, arguments: &[&[Datum<'a>]], rows: usize, arena: &'a Arena) -> &'a [Datum<'a>] {
        let results = arena.repeat(Datum::Null, rows);
        self.fill(arguments, 0..rows, results, arena);
        for argument in arguments.iter().rev() {
            results
                .iter_mut()
                .zip(*argument)
                .filter(|(_, value)| value.is_error())
                .for_each(|(result, value)| *result = *value);
        }
        results
    }

    /// Halves a range that fails until each error stands in its own row.
    fn fill<'a>(&self, arguments: &[&[Datum]], rows: Range<usize>, results: &mut [Datum<'a>], arena: &'a Arena) {
        match self.attempt(arguments, rows.clone()) {
            Ok(array) => {
                let values = columns::read(&array, 0..rows.len(), arena);
                for (result, value) in results[rows].iter_mut().zip(values) {
                    *result = match *value {
                        Datum::Null => Datum::Null,
                        Datum::Bool(value) => Datum::Bool(value),
                        Datum::Int(value) => Datum::Int(value),
                        Datum::Wide(value) => Datum::Wide(value),
                        Datum::Float(value) => Datum::Float(value),
                        Datum::Text(bytes) => Datum::Text(arena.bytes(bytes)),
                        Datum::Nested(bytes) => Datum::Nested(arena.bytes(bytes)),
                        Datum::Error(message) => arena.error(message),
                    };
                }
            }
            Err(message) if rows.len() <= 1 => results[rows].fill(arena.error(message)),
            Err(_) => {
                let middle = rows.start.midpoint(rows.end);
                self.fill(arguments, rows.start..middle, results, arena);
                self.fill(arguments, middle..rows.end, results, arena);
            }
        }
    }

    fn attempt(&self, arguments: &[&[Datum]], rows: Range<usize>) -> Result<ArrayRef, String> {
        let arrays = arguments.iter().zip(self.0.argument_types());
        let arrays = arrays.map(|(values, data_type)| columns::build(&values[rows.clone()], data_type));
        let arrays = arrays.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        let array = guarded(|| self.0.call(arrays, rows.len()))??;
        if array.len() == rows.len() { Ok(array) } else { Err("a function gave the wrong number of results".into()) }
    }
}
