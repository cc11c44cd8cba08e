//! The row groups of a source's Parquet file, as chunks.

use std::sync::Arc;

use foldline_model::records::Positions;
use futures::FutureExt;
use parquet::arrow::ProjectionMask;

use super::{Fetched, Input, Request};
use crate::ranged::Ranged;
use crate::{Chunk, SourceError, Ticket};

/// One request for each row group, or just for the `only` one. Where the input is deferred, each gives a ticket.
pub(super) async fn requests(input: Arc<Input>, only: Option<usize>) -> Result<Vec<Request<Fetched>>, SourceError> {
    let Some(file) = Ranged::open(&input.store, &input.file, None).await? else { return Ok(Vec::new()) };
    let names: Vec<_> = file.metadata.schema().fields().iter().map(|field| field.name().clone()).collect();
    let selected = input.select(&names)?;
    let mask = match input.needs.whole_record {
        true => ProjectionMask::all(),
        false => ProjectionMask::roots(file.metadata.parquet_schema(), selected),
    };
    let (groups, mut next_row, mut requests) = (file.groups(), 1u64, Vec::new());
    let share = input.file.bytes / groups.len() as u64;
    for (group, rows) in groups.into_iter().enumerate() {
        let mut row = next_row;
        next_row = row.saturating_add(rows);
        if rows == 0 || only.is_some_and(|only| only != group) {
            continue;
        }
        let (bytes, input, file, mask) = (file.bytes(group, &mask)?, input.clone(), file.clone(), mask.clone());
        let request = async move {
            if input.is_deferred {
                let ticket = Ticket {
                    layer: None,
                    path: input.file.path.clone(),
                    bytes: input.file.bytes,
                    etag: input.file.etag.clone(),
                    group,
                };
                return Ok(Fetched::RowGroup(Chunk::deferred(ticket, share)));
            }
            let records = file.read(group, mask).await?.map(move |batch| {
                let batch = batch?;
                let first = row;
                row += batch.num_rows() as u64;
                input.records(batch, Positions::From(first))
            });
            Ok(Fetched::RowGroup(Chunk::new(records, share)))
        };
        requests.push((bytes, request.boxed()));
    }
    Ok(requests)
}
