//! What really happens to the orders, in the order in which it happens.

use super::Settings;
use super::dice::{Dice, Uuid};

/// Orders that are open at one time.
pub(super) const OPEN_ORDERS: u64 = 8192;
/// 2026-01-01T00:00:00Z.
const START_MICROSECONDS: i64 = 1_767_225_600_000_000;
const YEAR_MICROSECONDS: i64 = 365 * 86_400_000_000;
const LONGEST_ORDER: f64 = 5000.0;

#[derive(Clone)]
pub(super) struct Event {
    pub id: Uuid,
    pub order_id: Uuid,
    pub version: i64,
    pub event_type: &'static str,
    pub schema_version: i64,
    pub occurred_at: i64,
    pub payload: String,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub total_cents: i64,
    pub paid_cents: i64,
}

struct Order {
    id: Uuid,
    version: i64,
    events: i64,
    /// The types of its last events. Those between the first and these add items.
    ending: &'static [&'static str],
    totals: Totals,
}

impl Order {
    fn item(&mut self, dice: &mut Dice) -> String {
        let (sku, qty, price_cents) = (dice.below(40_000), 1 + dice.below(5) as i64, 50 + dice.below(15_000) as i64);
        self.totals.total_cents += qty * price_cents;
        format!(r#"{{"sku":"P{sku:05}","qty":{qty},"price_cents":{price_cents}}}"#)
    }

    fn step(&mut self, dice: &mut Dice, occurred_at: i64) -> Event {
        self.version += 1;
        let last = self.ending.iter().rev().nth((self.events - self.version) as usize).copied();
        let event_type = if self.version == 1 { "OrderPlaced" } else { last.unwrap_or("ItemAdded") };
        let schema_version = if self.version == 1 && dice.chance(0.7) { 2 } else { 1 };
        let payload = match event_type {
            "OrderPlaced" => {
                let items: Vec<_> = (0..=dice.below(3)).map(|_| self.item(dice)).collect();
                let currency = if schema_version == 2 {
                    format!(r#""currency":"{}","#, dice.pick(&["EUR", "GBP", "USD"]))
                } else {
                    String::new()
                };
                format!(r#"{{"customer_id":"C{:06}",{currency}"items":[{}]}}"#, dice.below(500_000), items.join(","))
            }
            "ItemAdded" => self.item(dice),
            "OrderPaid" | "OrderRefunded" => {
                let Totals { total_cents, paid_cents } = &mut self.totals;
                let change =
                    if event_type == "OrderPaid" { *total_cents } else { -1 - dice.below(*paid_cents as u64) as i64 };
                *paid_cents += change;
                format!(r#"{{"amount_cents":{}}}"#, change.abs())
            }
            "OrderShipped" => format!(r#"{{"service":"{}"}}"#, dice.pick(&["express", "freight", "post"])),
            _ => format!(r#"{{"reason":"{}"}}"#, dice.pick(&["changed mind", "out of stock"])),
        };
        Event {
            id: dice.uuid(),
            order_id: self.id,
            version: self.version,
            event_type,
            schema_version,
            occurred_at,
            payload,
        }
    }
}

pub(super) struct Shop {
    dice: Dice,
    unplaced: u64,
    open: Vec<Order>,
    houses: Vec<Order>,
    /// The share of events that belong to house accounts, which spreads them over the whole archive.
    house_share: f64,
    clock: i64,
    microseconds_an_event: i64,
}

impl Shop {
    pub fn new(settings: &Settings) -> Shop {
        let mut dice = Dice::new(settings.seed, "shop");
        let events = settings.house_events.unwrap_or((settings.orders / 100).max(10_000));
        let house =
            |_| Order { id: dice.uuid(), version: 0, events: events as i64, ending: &[], totals: Totals::default() };
        let house_events = events * settings.house_accounts;
        let expected = (10 * settings.orders + house_events).max(1);
        Shop {
            houses: (0..settings.house_accounts).map(house).collect(),
            dice,
            unplaced: settings.orders,
            open: Vec::new(),
            house_share: house_events as f64 / expected as f64,
            clock: START_MICROSECONDS,
            microseconds_an_event: (YEAR_MICROSECONDS / expected as i64).max(1),
        }
    }

    fn place(&mut self) -> Order {
        let ending: &[&str] = match self.dice.below(100) {
            0..8 => &["OrderCancelled"],
            8..13 => &["OrderPaid", "OrderRefunded"],
            _ => &["OrderPaid", "OrderShipped"],
        };
        // Zipf's law with exponent one half: the order of rank r has about 1/√r of the longest one's items.
        let items = (3.8 / self.dice.fraction().sqrt()).min(LONGEST_ORDER) as i64;
        Order {
            id: self.dice.uuid(),
            version: 0,
            events: 1 + items + ending.len() as i64,
            ending,
            totals: Totals::default(),
        }
    }

    /// The next event, and its order's totals if it is that order's last.
    pub fn next_event(&mut self) -> Option<(Event, Option<Totals>)> {
        if self.unplaced > 0 && (self.open.len() as u64) < OPEN_ORDERS {
            let order = self.place();
            self.open.push(order);
            self.unplaced -= 1;
        }
        let is_house = self.open.is_empty() || (!self.houses.is_empty() && self.dice.chance(self.house_share));
        let orders = if is_house { &mut self.houses } else { &mut self.open };
        let position = self.dice.below(orders.len() as u64) as usize;
        self.clock += self.microseconds_an_event;
        let order = orders.get_mut(position)?;
        let event = order.step(&mut self.dice, self.clock);
        Some((event, (order.version == order.events).then(|| orders.swap_remove(position).totals)))
    }
}
