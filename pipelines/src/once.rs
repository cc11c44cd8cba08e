//! A plan's tables as of the present end of its sources, in memory. Only its sinks are written, and no checkpoint.

use std::sync::Arc;

use foldline_model::Row;
use foldline_plan::Plan;
use foldline_sinks::Delta;
use foldline_stores::Patience;

use crate::outlets::Capture;
use crate::role::Role;
use crate::{Error, Means, Run};

/// The rows of each of the plan's outputs, in the order of its key.
pub fn tables(plan: &Arc<Plan>, means: Means) -> Result<Vec<Vec<Row>>, Error> {
    let capture = Capture::default();
    let run = Run::new(plan.clone(), means, Role::Apart { is_guided: false }, Patience::default());
    Run { capture: Some(capture.clone()), ..run }.execute(&|_| {})?;
    let rows = |table: &Delta| {
        let whole = table.whole()?;
        Ok(whole.iter().flat_map(|(row, copies)| std::iter::repeat_n(Row::new(row), copies as usize)).collect())
    };
    capture.take().0.iter().map(rows).collect()
}
