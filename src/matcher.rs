//! The price-time matcher of `configs/brokerage.toml`. It uses only [`foldline::rules`].
//!
//! A book is an aggregate, so its orders are decided one at a time, and books do not wait for one another.

use foldline::rules::{Decider, Envelope, Fold};
use serde::{Deserialize, Serialize};

/// How many orders may rest on one side.
const DEPTH: usize = 1000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Buy,
    Sell,
}

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    order_id: String,
    account: Option<String>,
    cents: i64,
    qty: i64,
}

/// On each side, the best price comes first, and of equal ones the oldest.
#[derive(Serialize, Deserialize)]
pub struct Book {
    bids: Vec<Order>,
    asks: Vec<Order>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submit {
    order_id: String,
    account: Option<String>,
    side: Side,
    cents: i64,
    qty: i64,
    memo: Option<String>,
}

#[derive(Deserialize)]
pub struct Withdraw {
    order_id: String,
    account: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Accepted(Submit),
    Matched {
        fill_id: String,
        buy_order: String,
        buyer: Option<String>,
        sell_order: String,
        seller: Option<String>,
        cents: i64,
        qty: i64,
        memo: Option<String>,
    },
    Withdrawn {
        order_id: String,
        account: Option<String>,
        qty: i64,
        reason: String,
    },
}

impl Submit {
    fn order(&self) -> Order {
        Order { order_id: self.order_id.clone(), account: self.account.clone(), cents: self.cents, qty: self.qty }
    }
}

impl Book {
    fn find(&self, id: &str) -> Option<&Order> {
        self.bids.iter().chain(&self.asks).find(|order| order.order_id == id)
    }
}

/// Takes `qty` from an order, if it is on this side.
fn take(side: &mut Vec<Order>, id: &str, qty: i64) -> Result<(), String> {
    let place = side.iter().position(|order| order.order_id == id && order.qty >= qty);
    let place = place.ok_or_else(|| format!("the order {id} is not open for {qty}"))?;
    side[place].qty -= qty;
    if side[place].qty == 0 {
        side.remove(place);
    }
    Ok(())
}

impl Fold for Book {
    type State = Book;
    type Event = Event;

    fn apply(Book { bids, asks }: &mut Book, event: Event, _: Envelope) -> Result<(), String> {
        match event {
            Event::Accepted(new) if new.side == Side::Buy => {
                bids.insert(bids.partition_point(|own| own.cents >= new.cents), new.order())
            }
            Event::Accepted(new) => asks.insert(asks.partition_point(|own| own.cents <= new.cents), new.order()),
            Event::Matched { buy_order, sell_order, qty, .. } => {
                take(bids, &buy_order, qty).and(take(asks, &sell_order, qty))?
            }
            Event::Withdrawn { order_id, qty, .. } => {
                take(bids, &order_id, qty).or_else(|_| take(asks, &order_id, qty))?
            }
        }
        Ok(())
    }
}

impl Decider for Submit {
    type State = Book;
    type Command = Submit;
    type Event = Event;

    fn decide(book: Book, new: Submit, envelope: Envelope) -> Result<Vec<Event>, String> {
        // So every match is an amount that an account can post.
        if !(1..=100_000_000).contains(&new.cents) || !(1..=1_000_000).contains(&new.qty) {
            return Err("qty and price are above 0, and at most a million".into());
        }
        if book.find(&new.order_id).is_some() {
            return Err("the book has an order with this id".into());
        }
        let (mut own, mut events, buys) = (new.order(), vec![Event::Accepted(new.clone())], new.side == Side::Buy);
        let (same, other) = if buys { (book.bids, book.asks) } else { (book.asks, book.bids) };
        for resting in other {
            let (qty, (bid, ask)) = (own.qty.min(resting.qty), if buys { (&own, &resting) } else { (&resting, &own) });
            if qty == 0 || bid.cents < ask.cents {
                break;
            }
            events.push(Event::Matched {
                // The event's own version, so the same orders give the same ids.
                fill_id: format!("{}-{}", envelope.aggregate_id, envelope.version + 1 + events.len() as i64),
                buy_order: bid.order_id.clone(),
                buyer: bid.account.clone(),
                sell_order: ask.order_id.clone(),
                seller: ask.account.clone(),
                cents: resting.cents,
                qty,
                memo: new.memo.clone(),
            });
            own.qty -= qty;
        }
        if own.qty > 0 && same.len() >= DEPTH {
            events.push(own.withdrawn("the book is full"));
        }
        Ok(events)
    }
}

impl Order {
    fn withdrawn(self, reason: &str) -> Event {
        Event::Withdrawn { order_id: self.order_id, account: self.account, qty: self.qty, reason: reason.into() }
    }
}

impl Decider for Withdraw {
    type State = Book;
    type Command = Withdraw;
    type Event = Event;

    fn decide(book: Book, Withdraw { order_id, account }: Withdraw, _: Envelope) -> Result<Vec<Event>, String> {
        let order =
            book.find(&order_id).filter(|order| order.account == account).ok_or("the order is not in the book")?;
        Ok(vec![order.clone().withdrawn("its owner has asked")])
    }
}
