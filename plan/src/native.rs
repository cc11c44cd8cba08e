//! Finds the rules in Rust that a pipeline file names.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::native::{self, Code, Registered};
use foldline_model::{Arena, Cell};

use crate::aggregate::Aggregate;
use crate::declare::loosen;
use crate::document::Entry;
use crate::mistake::Problem;

pub(crate) fn struct_of(fields: &[FieldRef]) -> DataType {
    DataType::Struct(fields.iter().map(loosen).collect())
}

/// The entry's key says which kind it is. `state` is what the rule sees of the aggregate's.
pub(crate) fn find(entry: Entry, aggregate: &Aggregate, state: &DataType) -> Option<Registered> {
    let (mut all, is_fold) = (native::registered(), entry.name == "fold");
    all.retain(|own| matches!(own.code, Code::Fold(_)) == is_fold);
    entry.parse(|name| {
        let Some(found) = all.iter().find(|own| own.name == name) else {
            let known = all.iter().map(|own| own.name.as_str()).collect::<Vec<_>>().join(", ");
            let hint = format!(
                "write NAME@VERSION, and run the file with the program that registers it; this one has: [{known}]"
            );
            return Err(Problem::new(
                format!("this program has no {} `{name}`", if is_fold { "fold" } else { "decider" }),
                hint,
            ));
        };
        let arena = Arena::default();
        let initial = arena.nested(aggregate.state.initial.iter().map(Cell::get));
        let hint = "declare a column for each of its fields; one that starts as NULL must be an Option or a Vec there";
        let misfit = |why| Problem::new(format!("`{name}` cannot read the state before the first event: {why}"), hint);
        (found.verify)((initial, state)).map(|()| found.clone()).map_err(misfit)
    })
}
