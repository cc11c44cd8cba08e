//! Orders that are generated as the engine asks for them, for sizes that no disk at hand can store.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use foldline_model::records::{Origin, Positions, Records};
use foldline_sources::{BATCH_ROWS, Chunk, Connector, Piece, SourceError, Take};
use foldline_stores::position::{Mark, SourceFile};
use parking_lot::Mutex;
use serde::Serialize;

use super::broker::Broker;
use super::shop::{Event, Shop};
use super::{PIPELINE, Planted, Settings};

/// Each chunk is a shop of its own with this many orders, so that any worker can generate it.
const CHUNK_ORDERS: u64 = 12_000;

/// What the table `totals` must come to.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Totals {
    pub orders: i128,
    pub events: i128,
    pub total_cents: i128,
    pub paid_cents: i128,
}

pub struct Stream {
    pub orders: u64,
    pub seed: u64,
    /// So far, with the duplicates that have been delivered.
    pub expected: Arc<Mutex<(Totals, u64)>>,
}

/// The example's rules, with a view of the totals in the place of the authority, and no sink for the orders.
pub fn pipeline() -> String {
    let rules = PIPELINE.split("# What the billing system says").next().unwrap_or(PIPELINE);
    let sums =
        "count(*) AS orders, sum(version) AS events, sum(total_cents) AS total_cents, sum(paid_cents) AS paid_cents";
    format!(
        "{rules}totals = \"SELECT {sums} FROM order_summary\"\n\n[sinks.lake]\ntype = \"parquet\"\nurl = \"out\"\ntables = [\"totals\", \"finance_daily\"]\n"
    )
}

fn batch(events: &[Event]) -> Result<RecordBatch, arrow::error::ArrowError> {
    let text = |text: fn(&Event) -> &[u8]| {
        let mut column = BinaryBuilder::with_capacity(events.len(), events.len() * 64);
        events.iter().for_each(|event| column.append_value(text(event)));
        StringArray::try_from_binary(column.finish()).map(|column| Arc::new(column) as ArrayRef)
    };
    let numbers = |number: fn(&Event) -> i64| Arc::new(events.iter().map(number).collect::<Int64Array>()) as ArrayRef;
    RecordBatch::try_from_iter([
        ("event_id", text(|event| &event.id)?),
        ("aggregate_id", text(|event| &event.order_id)?),
        ("version", numbers(|event| event.version)),
        ("event_type", text(|event| event.event_type.as_bytes())?),
        ("schema_version", numbers(|event| event.schema_version)),
        (
            "occurred_at",
            Arc::new(
                TimestampMicrosecondArray::from_iter_values(events.iter().map(|event| event.occurred_at))
                    .with_timezone("UTC"),
            ),
        ),
        ("payload", text(|event| event.payload.as_bytes())?),
    ])
}

impl Stream {
    fn chunk(&self, number: u64) -> Chunk {
        let orders = CHUNK_ORDERS.min(self.orders - number * CHUNK_ORDERS);
        let settings =
            Settings { orders, seed: self.seed.rotate_left(40) ^ number, house_accounts: 0, ..Settings::default() };
        let (mut shop, mut broker, mut planted) =
            (Shop::new(&settings), Some(Broker::new(&settings)), Planted::default());
        let origin = Arc::new(Origin { source: "archive".into(), file: format!("shop {number}"), ..Origin::default() });
        let (expected, mut totals, mut next_row) = (self.expected.clone(), Totals::default(), 1);
        let batches = std::iter::from_fn(move || {
            let (open, mut events) = (broker.as_mut()?, Vec::with_capacity(BATCH_ROWS + 64));
            while events.len() < BATCH_ROWS
                && let Some((event, closed)) = shop.next_event()
            {
                if let Some(closed) = closed {
                    totals.total_cents += i128::from(closed.total_cents);
                    totals.paid_cents += i128::from(closed.paid_cents);
                }
                open.publish(event, &mut planted);
                events.extend(std::iter::from_fn(|| open.next_due()));
            }
            if events.len() < BATCH_ROWS {
                events.extend(broker.take()?.drain());
                let (all, duplicates) = &mut *expected.lock();
                (all.orders, all.events) = (all.orders + i128::from(orders), all.events + i128::from(planted.events));
                (all.total_cents, all.paid_cents) =
                    (all.total_cents + totals.total_cents, all.paid_cents + totals.paid_cents);
                *duplicates += planted.duplicates;
            }
            let first = Positions::From(next_row);
            next_row += events.len() as u64;
            let unreadable = |cause: arrow::error::ArrowError| SourceError::Unreadable {
                file: origin.file.clone(),
                cause: cause.to_string(),
            };
            Some(batch(&events).map(|batch| Records::new(origin.clone(), batch, first)).map_err(unreadable))
        });
        Chunk::new(batches, orders)
    }
}

impl Connector for Stream {
    fn ahead(&mut self) -> Result<Vec<Mark>, SourceError> {
        Ok(vec![Mark::File(SourceFile {
            path: format!("generated with the seed {}", self.seed),
            bytes: self.orders,
            etag: None,
        })])
    }

    fn read(&mut self, marks: &[Mark], take: Take) -> Result<(), SourceError> {
        let chunks = (0..self.orders.div_ceil(CHUNK_ORDERS)).map(|number| Piece::Chunk(self.chunk(number)));
        let _ = chunks.chain(marks.iter().cloned().map(Piece::Reached)).try_for_each(take);
        Ok(())
    }

    fn follow(&mut self, _: Take) -> Result<(), SourceError> {
        Ok(())
    }
}
