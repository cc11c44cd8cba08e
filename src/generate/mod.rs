//! An archive of order events as a broker would deliver them, with chosen faults.
//!
//! The same settings give the same files. Memory does not grow with the number of orders: only a
//! fixed number are open at a time, and a delivery is held back for a bounded while.

mod broker;
pub mod brokerage;
pub(crate) mod dice;
mod files;
pub mod load;
mod shop;
pub mod stream;

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use clap::{Args, Command, FromArgMatches};
use foldline_model::Datum;
use foldline_model::types::{self, BIGINT, TEXT};
use foldline_plan::files::Location;
use foldline_stores::{Store, StoreError};
use serde::Serialize;

use self::broker::Broker;
use self::files::{Parts, create};
use self::shop::{Event, Shop};

pub const PIPELINE_FILE: &str = "orders.toml";
pub const MAX_COUNT: u64 = 1 << 40;
const PIPELINE: &str = include_str!("../../configs/orders-archive.toml");

#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// How many orders, of about ten events each, besides the house accounts
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(..=MAX_COUNT))]
    pub orders: u64,
    /// The same seed and settings give the same files
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Orders that stay open all along
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(..=1000))]
    pub house_accounts: u64,
    /// Events of each house account [default: one for every 100 orders, and at least 10000]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=MAX_COUNT))]
    pub house_events: Option<u64>,
    /// The share of events that are delivered twice
    #[arg(long, alias = "duplicate", default_value_t = 0.01, value_name = "RATE", value_parser = rate)]
    pub duplicates: f64,
    /// The share that arrive after later ones
    #[arg(long, default_value_t = 0.01, value_name = "RATE", value_parser = rate)]
    pub late: f64,
    /// The share that never arrive
    #[arg(long, default_value_t = 0.0, value_name = "RATE", value_parser = rate)]
    pub lost: f64,
    /// The share that are followed by another event with the same version
    #[arg(long, default_value_t = 0.0, value_name = "RATE", value_parser = rate)]
    pub forked: f64,
    /// The share whose payload is cut short
    #[arg(long, default_value_t = 0.0, value_name = "RATE", value_parser = rate)]
    pub malformed: f64,
    /// How many orders the authority has wrong by a cent
    #[arg(long, default_value_t = 0)]
    pub breaks: u64,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.0..=1.0).contains(rate)).ok_or("a rate is a number from 0 to 1")
}

/// The command line's defaults.
impl Default for Settings {
    fn default() -> Self {
        let matches = Settings::augment_args(Command::new("")).get_matches_from([""]);
        Settings::from_arg_matches(&matches).expect("every setting has a default")
    }
}

/// What was generated.
#[derive(Debug, Default, Serialize)]
pub struct Planted {
    /// With the house accounts.
    pub orders: u64,
    /// That happened, whether or not they were delivered.
    pub events: u64,
    pub deliveries: u64,
    pub duplicates: u64,
    pub late: u64,
    pub lost: u64,
    pub forked: u64,
    pub malformed: u64,
    pub breaks: u64,
    /// The first order that the authority has wrong.
    pub first_break: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum GenerateError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot encode a file: {0}")]
    Encode(#[from] parquet::errors::ParquetError),
    #[error("{0} is there already, and is not what these settings give\n  hint: choose an empty folder")]
    InTheWay(Location),
}

/// Writes `events/`, `authority/` and the pipeline file under `location`. It overwrites nothing.
pub fn orders(settings: &Settings, location: &Location) -> Result<Planted, GenerateError> {
    let store = Store::open(location, &Default::default())?;
    let schema = |columns: &[(&str, DataType)]| {
        Arc::new(Schema::new(
            columns.iter().map(|(name, data_type)| types::field(*name, data_type.clone())).collect::<Vec<_>>(),
        ))
    };
    let envelope = [
        ("event_id", TEXT),
        ("aggregate_id", TEXT),
        ("version", BIGINT),
        ("event_type", TEXT),
        ("schema_version", DataType::Int32),
        ("occurred_at", types::timestamp()),
        ("payload", TEXT),
    ];
    let mut events = Parts::new(&store, "events", schema(&envelope))?;
    let mut authority = Parts::new(
        &store,
        "authority",
        schema(&[("order_id", TEXT), ("total_cents", BIGINT), ("paid_cents", BIGINT)]),
    )?;
    let mut deliver = |event: Event| {
        let [version, schema_version, occurred_at] =
            [event.version, event.schema_version, event.occurred_at].map(Datum::Int);
        let (id, order_id) = (Datum::Text(&event.id), Datum::Text(&event.order_id));
        events.push([
            id,
            order_id,
            version,
            Datum::text(event.event_type),
            schema_version,
            occurred_at,
            Datum::text(&event.payload),
        ])
    };

    let (mut shop, mut broker, mut planted) = (Shop::new(settings), Broker::new(settings), Planted::default());
    let all_orders = u128::from(settings.orders + settings.house_accounts);
    while let Some((event, closed)) = shop.next_event() {
        if let Some(totals) = closed {
            planted.orders += 1;
            // Spreads the breaks evenly, each in the middle of its share of the orders.
            let is_wrong = u128::from(planted.breaks)
                < (u128::from(planted.orders) * u128::from(settings.breaks) + all_orders / 2) / all_orders;
            if is_wrong {
                planted.breaks += 1;
                planted.first_break.get_or_insert_with(|| String::from_utf8_lossy(&event.order_id).into());
            }
            authority.push([
                Datum::Text(&event.order_id),
                Datum::Int(totals.total_cents + i64::from(is_wrong)),
                Datum::Int(totals.paid_cents),
            ])?;
        }
        broker.publish(event, &mut planted);
        std::iter::from_fn(|| broker.next_due()).try_for_each(&mut deliver)?;
    }
    broker.drain().try_for_each(deliver)?;
    events.finish()?;
    authority.finish()?;
    create(&store, PIPELINE_FILE, PIPELINE.into())?;
    Ok(planted)
}
