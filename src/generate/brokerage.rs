//! Customers and an outside venue for the brokerage example. The seed decides every order.
//!
//! Each order is due at a time that the rate alone decides, and is timed from then. A command that gets no answer is sent
//! again under its key, so the totals are exact through an outage.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use clap::Args;
use foldline_model::render::decimal;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::dice::Dice;
use super::load::{Client, Times, host};
use super::rate;

/// Each account trades so many instruments.
pub const HELD: u64 = 4;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// The service, as in http://127.0.0.1:8080
    #[arg(value_name = "URL", value_parser = host)]
    pub host: String,
    /// Orders a second. Fills and cancellations come on top
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub rate: u32,
    #[arg(long, default_value_t = 10)]
    pub seconds: u32,
    /// A service that has had a seed's orders takes them for repeats
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    pub accounts: u64,
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    pub instruments: u64,
    /// Requests that may be under way at once
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=8192))]
    pub connections: u16,
    /// Reads of a portfolio for each order
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub read_share: f64,
    /// The share of orders that other members send straight to the matcher
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub member_share: f64,
    /// The share of the customers' orders that go to the matcher, and not to the outside venue
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub book_share: f64,
    /// The share of the outside venue's orders that rest. It fills or cancels the others at once
    #[arg(long, default_value_t = 0.0, value_parser = rate, value_name = "SHARE")]
    pub rest_share: f64,
    /// The length of the memo in the members' orders
    #[arg(long, default_value_t = 0, value_name = "BYTES")]
    pub memo: u16,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub seconds: f64,
    /// Those that accounts have taken, and refused for their risk limit; and those of other members.
    pub orders: u64,
    pub refused: u64,
    pub member_orders: u64,
    /// With the fills and cancellations.
    pub commands: u64,
    pub reads: u64,
    /// Requests that had to be sent again.
    pub repeats: u64,
    /// What the outside venue's fills must have posted.
    pub fee_cents: i64,
    pub clearing_cents: i64,
    /// From the time at which an order was due until it was acknowledged.
    pub order_ms: Times,
    pub read_ms: Times,
    /// Until the matcher's table shows it, for one in a hundred of the members' orders and one in ten of the others.
    pub member_status_ms: Times,
    pub customer_status_ms: Times,
}

#[derive(Deserialize)]
struct Receipt {
    version: i64,
}

struct Market {
    settings: Settings,
    next: Cell<u64>,
    report: RefCell<Report>,
}

fn fee(cents: i64) -> i64 {
    let (whole, rest) = (cents / 1000, cents % 1000);
    whole + i64::from(rest > 500 || (rest == 500 && whole % 2 == 1))
}

impl Market {
    /// Gives the status, which is one of `expected`, and for a command that was taken its version.
    async fn ask(
        &self,
        client: &mut Client,
        path: &str,
        body: Option<&str>,
        expected: &[u16],
    ) -> Result<(u16, i64), String> {
        let began = Instant::now();
        loop {
            match client.send(&self.settings.host, path, body).await {
                Ok((status, answer)) if expected.contains(&status) => {
                    let receipt = body.and_then(|_| serde_json::from_slice::<Receipt>(answer).ok());
                    return Ok((status, receipt.map_or(0, |receipt| receipt.version)));
                }
                // A service that has never answered is not waited for.
                Ok((429 | 503 | 504, _)) if began.elapsed() < PATIENCE => {}
                Err(_) if began.elapsed() < PATIENCE && self.report.borrow().commands > 0 => {}
                Ok((status, answer)) => return Err(format!("{path}: {status} {}", String::from_utf8_lossy(answer))),
                Err(error) => return Err(error.to_string()),
            }
            self.report.borrow_mut().repeats += 1;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn command(
        &self,
        client: &mut Client,
        path: &str,
        key: &str,
        fields: &str,
        expected: &[u16],
    ) -> Result<(u16, i64), String> {
        let answer =
            self.ask(client, path, Some(&format!(r#"{{{fields},"idempotency_key":"{key}"}}"#)), expected).await?;
        self.report.borrow_mut().commands += 1;
        Ok(answer)
    }

    fn instrument(&self, account: u64, nth: u64) -> String {
        format!("I{:03}", (account + nth * 7) % self.settings.instruments)
    }

    async fn open(&self, client: &mut Client, account: u64) -> Result<(), String> {
        let path = |rest| format!("/accounts/a{account}/{rest}");
        self.command(client, &path("open"), "open", r#""risk_limit":50000000"#, &[201]).await?;
        self.command(client, &path("cash"), "cash", r#""amount":1000000000"#, &[200]).await?;
        for nth in 0..HELD {
            let instrument = self.instrument(account, nth);
            let fields = format!(r#""instrument":"{instrument}","qty":1000000,"cost":100000000"#);
            self.command(client, &path("shares"), &instrument, &fields, &[200]).await?;
        }
        Ok(())
    }

    async fn await_status(&self, client: &mut Client, order: &str, due: Instant) -> Result<Duration, String> {
        while self.ask(client, &format!("/tables/book_orders/{order}"), None, &[200, 404]).await?.0 == 404 {
            if due.elapsed() > PATIENCE {
                return Err(format!("the order {order} has not reached the book"));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(due.elapsed())
    }

    async fn trade(&self, client: &mut Client, number: u64, due: Instant) -> Result<(), String> {
        let Settings { seed, accounts, read_share, member_share, book_share, rest_share, memo, .. } = self.settings;
        let (mut dice, key) = (Dice::new(seed, &number.to_string()), format!("s{seed}n{number}"));
        let (account, side, qty) = (dice.below(accounts), dice.pick(&["buy", "sell"]), 1 + dice.below(100) as i64);
        // Every buy crosses every sell, so a book holds only the excess of one side.
        let cents = 10_000 + dice.below(5) as i64 * if side == "buy" { 5 } else { -5 };
        let instrument = self.instrument(account, dice.below(HELD));
        if dice.chance(read_share) {
            self.ask(client, &format!("/portfolios/a{}", dice.below(accounts)), None, &[200]).await?;
            let mut report = self.report.borrow_mut();
            report.reads += 1;
            report.read_ms.add(due.elapsed());
        }
        if dice.chance(member_share) {
            let fields = format!(
                r#""order_id":"{key}","side":"{side}","cents":{cents},"qty":{qty},"memo":"{}""#,
                dice.text(memo.into())
            );
            self.command(client, &format!("/books/{instrument}.USD/orders"), &key, &fields, &[200]).await?;
            self.report.borrow_mut().member_orders += 1;
            self.report.borrow_mut().order_ms.add(due.elapsed());
            if dice.chance(0.01) {
                let took = self.await_status(client, &key, due).await?;
                self.report.borrow_mut().member_status_ms.add(took);
            }
            return Ok(());
        }
        let (is_reckless, is_in_book) = (side == "buy" && dice.chance(0.005), dice.chance(book_share));
        let (path, venue) =
            (|rest| format!("/accounts/a{account}/{rest}"), if is_in_book { "book" } else { "outside" });
        let (asked, price) = (if is_reckless { 1_000_000 } else { qty }, decimal(cents.into(), 2));
        let fields =
            format!(r#""venue":"{venue}","instrument":"{instrument}","side":"{side}","qty":{asked},"price":{price}"#);
        let (_, version) =
            self.command(client, &path("orders"), &key, &fields, &[if is_reckless { 422 } else { 200 }]).await?;
        {
            let report = &mut *self.report.borrow_mut();
            *if is_reckless { &mut report.refused } else { &mut report.orders } += 1;
            report.order_ms.add(due.elapsed());
        }
        let order = format!("a{account}-{version}");
        if is_in_book && !is_reckless && dice.chance(0.1) {
            let took = self.await_status(client, &order, due).await?;
            self.report.borrow_mut().customer_status_ms.add(took);
        }
        if is_reckless || dice.chance(if is_in_book { 0.9 } else { rest_share }) {
            return Ok(());
        }
        let filled = if is_in_book { 0 } else { dice.pick(&[qty, qty, qty, qty, qty, qty, qty, qty, qty / 2, 0]) };
        if filled > 0 {
            let fields = format!(r#""order_id":"{order}","fill_id":"{key}f","qty":{filled},"price":{price}"#);
            self.command(client, &path("fills"), &format!("{key}f"), &fields, &[200]).await?;
            let mut report = self.report.borrow_mut();
            report.fee_cents += fee(filled * cents);
            report.clearing_cents += filled * cents * if side == "buy" { 1 } else { -1 };
        }
        if filled < qty {
            let expected: &[u16] = if is_in_book { &[200, 422] } else { &[200] };
            self.command(
                client,
                &path("cancellations"),
                &format!("{key}c"),
                &format!(r#""order_id":"{order}""#),
                expected,
            )
            .await?;
        }
        Ok(())
    }

    /// Opens the accounts, or from `start` on trades.
    async fn work(self: Rc<Self>, mut client: Client, start: Option<Instant>) -> Result<Client, String> {
        let Settings { rate, seconds, accounts, .. } = self.settings;
        loop {
            let number = self.next.replace(self.next.get() + 1);
            match start {
                None if number < accounts => self.open(&mut client, number).await?,
                Some(start) if number < u64::from(rate) * u64::from(seconds) => {
                    let due = start + Duration::from_secs_f64(number as f64 / f64::from(rate));
                    if due > Instant::now() {
                        tokio::time::sleep_until(due).await;
                    }
                    self.trade(&mut client, number, due).await?;
                }
                _ => return Ok(client),
            }
        }
    }

    async fn all(self: &Rc<Self>, clients: Vec<Client>, start: Option<Instant>) -> Result<Vec<Client>, String> {
        self.next.set(0);
        let tasks: tokio::task::JoinSet<_> = clients.into_iter().fold(Default::default(), |mut tasks, client| {
            tasks.spawn_local(self.clone().work(client, start));
            tasks
        });
        tasks.join_all().await.into_iter().collect()
    }
}

pub fn run(settings: Settings, token: Option<&str>) -> Result<Report, String> {
    let clients = (0..settings.connections).map(|_| Client::new(token)).collect();
    let market = Rc::new(Market { settings, next: Cell::new(0), report: RefCell::default() });
    let drive = async {
        let clients = market.all(clients, None).await?;
        let (start, opened) = (Instant::now(), market.report.borrow().commands);
        market.all(clients, Some(start)).await?;
        let report = market.report.take();
        Ok(Report { seconds: start.elapsed().as_secs_f64(), commands: report.commands - opened, ..report })
    };
    super::load::on_one_thread(drive).map_err(|cause: String| {
        format!("{} has failed: {cause}\n  hint: it must serve the example's brokerage", market.settings.host)
    })
}
