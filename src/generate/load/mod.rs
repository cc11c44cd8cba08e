//! A load on the example's orders service.
//!
//! Each request is due at a time that the rate alone decides, and is timed from then. One that must wait for a
//! connection, or for the last command to its order, is late, and its time says so. The seed decides all requests.

mod client;
mod settings;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

pub(super) use self::client::Client;
pub(super) use self::settings::host;
pub use self::settings::{HotOrder, Probe, Report, Settings, Times};
use super::dice::Dice;

/// Of the commands to an open order, this share closes it; and of those, this share pays.
const CLOSES: f64 = 1.0 / 6.0;
const PAYS: f64 = 0.9;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer<'a> {
    order_id: &'a str,
    version: i64,
    position: &'a str,
}

/// One request, as the dice have it.
struct Step {
    number: u64,
    /// Among the open orders. `None` is the hot one.
    slot: Option<usize>,
    is_read: bool,
    is_stale: bool,
    is_probed: bool,
    /// Whether it pays, if it closes its order.
    closes: Option<bool>,
    item: [i64; 3],
}

#[derive(Default)]
struct Order {
    is_open: bool,
    total_cents: i64,
}

struct Load {
    settings: Settings,
    /// With the number of the next step.
    dice: RefCell<(Dice, u64)>,
    orders: Vec<Mutex<Order>>,
    /// The path of each slot's last order, and then of the hot one.
    paths: RefCell<Vec<String>>,
    report: RefCell<Report>,
    /// The ids that are left, from the last, and the dice that decide when one is taken.
    old_orders: RefCell<(Vec<String>, Dice)>,
}

impl Load {
    fn step(&self, number: u64, dice: &mut Dice) -> Step {
        let Settings { orders, hot_share, stale_share, read_share, probe_share, .. } = self.settings;
        let [is_read, is_hot, is_stale, is_probed, closes, pays] =
            [read_share, hot_share, stale_share, probe_share, CLOSES, PAYS].map(|share| dice.chance(share));
        let slot = if is_read { dice.below(orders.into()) } else { number % u64::from(orders) } as usize;
        let item = [dice.below(40_000), 1 + dice.below(5), 50 + dice.below(15_000)].map(|number| number as i64);
        Step {
            number,
            slot: (!is_hot).then_some(slot),
            is_read,
            is_stale,
            is_probed,
            closes: closes.then_some(pays),
            item,
        }
    }

    fn host(&self, step: &Step) -> &str {
        // An order's next command goes to the next host, whatever the number of orders.
        let (orders, hosts) = (u64::from(self.settings.orders), &self.settings.hosts);
        &hosts[(step.number / orders + step.number % orders) as usize % hosts.len()]
    }

    /// Counts what is not a success, and gives what is.
    fn judge<'a>(&self, answer: std::io::Result<(u16, &'a [u8])>, is_stale: bool) -> Result<&'a [u8], String> {
        let report = &mut *self.report.borrow_mut();
        *match answer {
            Ok((200 | 201, body)) if !is_stale => return Ok(body),
            Ok((409, _)) if is_stale => &mut report.stale,
            Ok((409, _)) => &mut report.conflicts,
            Ok((429, _)) => &mut report.overloaded,
            Ok((500.., _)) | Err(_) => &mut report.errors,
            Ok(_) => &mut report.unexpected,
        } += 1;
        Err(answer.map_or_else(
            |error| error.to_string(),
            |(status, body)| format!("{status} {}", String::from_utf8_lossy(body)),
        ))
    }

    /// Sends the order's next command. It is timed if it has a time at which it is `due`.
    async fn command(
        &self,
        client: &mut Client,
        step: &Step,
        order: &mut Order,
        due: Option<Instant>,
    ) -> Result<(), String> {
        let (slot, [sku, qty, price]) = (step.slot.unwrap_or(self.orders.len()), step.item);
        let (item, is_stale) =
            (format!(r#""sku":"P{sku:05}","qty":{qty},"price_cents":{price}"#), step.is_stale && order.is_open);
        let closes = step.closes.filter(|_| order.is_open && step.slot.is_some() && !is_stale);
        let (action, body) = match closes {
            _ if !order.is_open => ("", format!(r#"{{"customer_id":"C{sku:06}","items":[{{{item}}}]}}"#)),
            _ if is_stale => ("/items", format!(r#"{{{item},"expected_version":0}}"#)),
            Some(true) => {
                ("/pay", format!(r#"{{"amount_cents":{},"idempotency_key":"pay-{}"}}"#, order.total_cents, step.number))
            }
            Some(false) => ("/cancel", "{}".into()),
            None => ("/items", format!("{{{item}}}")),
        };
        let path = if order.is_open { [&self.paths.borrow()[slot], action].concat() } else { "/orders".into() };
        let answer = client.send(self.host(step), &path, Some(&body)).await;
        let acknowledged = Instant::now();
        if let Some(due) = due {
            let mut report = self.report.borrow_mut();
            report.commands += u64::from(answer.is_ok());
            report.command_ms.add(acknowledged - due);
        }
        // After an unknown outcome the order's total is unknown too, so its slot gets a new one.
        order.is_open &= matches!(answer, Ok((..500, _)));
        let version = {
            let answer: Answer =
                serde_json::from_slice(self.judge(answer, is_stale)?).map_err(|error| error.to_string())?;
            let report = &mut *self.report.borrow_mut();
            report.accepted += 1;
            if action.is_empty() {
                self.paths.borrow_mut()[slot] = format!("/orders/{}", answer.order_id);
                *order = Order { is_open: true, total_cents: 0 };
            }
            report.paid_cents += if closes == Some(true) { order.total_cents } else { 0 };
            *order = Order { is_open: closes.is_none(), total_cents: order.total_cents + qty * price };
            if step.slot.is_none() {
                let HotOrder { id, version, total_cents } = &mut report.hot_order;
                (*version, *total_cents) = (answer.version.max(*version), *total_cents + qty * price);
                answer.order_id.clone_into(id);
                answer.position.clone_into(&mut report.position);
            }
            answer.version
        };
        if let Some(probe) = self.settings.probe.filter(|_| step.is_probed && due.is_some()) {
            let query = if probe == Probe::MinVersion { format!("?min_version={version}") } else { String::new() };
            let path = [&self.paths.borrow()[slot], &*query].concat();
            let seen = match client.send(self.host(step), &path, None).await {
                Ok((202 | 404, _)) => 0,
                answer => serde_json::from_slice::<Answer>(self.judge(answer, false)?).unwrap_or_default().version,
            };
            let mut report = self.report.borrow_mut();
            (report.probes, report.stale_probes) = (report.probes + 1, report.stale_probes + u64::from(seen < version));
            report.probe_ms.add(acknowledged.elapsed());
        }
        Ok(())
    }

    async fn read(&self, client: &mut Client, step: &Step, path: String, due: Instant) {
        let answer = client.send(self.host(step), &path, None).await;
        // An order that has just been placed need not be there yet.
        let is_answered = matches!(answer, Ok((404, _))) || self.judge(answer, false).is_ok();
        let mut report = self.report.borrow_mut();
        report.reads += u64::from(is_answered);
        report.read_ms.add(due.elapsed());
    }

    fn next_old_order(&self, step: &Step) -> Option<String> {
        let (ids, dice) = &mut *self.old_orders.borrow_mut();
        ids.pop_if(|_| !step.is_read && dice.chance(self.settings.old_share))
    }

    async fn cancel_old(&self, client: &mut Client, step: &Step, id: &str, due: Instant) {
        tokio::time::sleep_until(due).await;
        let answer = client
            .send(self.host(step), &format!("/orders/{}/cancel", utf8_percent_encode(id, NON_ALPHANUMERIC)), Some("{}"))
            .await;
        let [is_answered, is_accepted] = [answer.is_ok(), self.judge(answer, false).is_ok()].map(u64::from);
        let report = &mut *self.report.borrow_mut();
        (report.commands, report.accepted, report.old_accepted) =
            (report.commands + is_answered, report.accepted + is_accepted, report.old_accepted + is_accepted);
        report.command_ms.add(due.elapsed());
    }

    /// One connection's share of the requests.
    async fn work(&self, client: &mut Client, start: Instant) {
        let Settings { rate, seconds, commands, .. } = self.settings;
        loop {
            let step = {
                let (dice, number) = &mut *self.dice.borrow_mut();
                *number += 1;
                self.step(*number - 1, dice)
            };
            let due = if rate == 0 {
                Instant::now()
            } else {
                start + Duration::from_secs_f64(step.number as f64 / f64::from(rate))
            };
            if commands.map_or(due >= start + Duration::from_secs(seconds.into()), |commands| step.number >= commands) {
                return;
            }
            if let Some(id) = self.next_old_order(&step) {
                self.cancel_old(client, &step, &id, due).await;
                continue;
            }
            let known = step.is_read.then(|| self.paths.borrow()[step.slot.unwrap_or(self.orders.len())].clone());
            let known = known.filter(|path| !path.is_empty());
            let mut order = match step.slot.filter(|_| known.is_none()) {
                Some(slot) => Some(self.orders[slot].lock().await),
                None => None,
            };
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            match (known, &mut Order { is_open: true, total_cents: 0 }) {
                (Some(path), _) => self.read(client, &step, path, due).await,
                (None, hot) => drop(self.command(client, &step, order.as_deref_mut().unwrap_or(hot), Some(due)).await),
            }
        }
    }

    /// Adds an item to an order, or places it, outside the timing.
    async fn set_up(&self, client: &mut Client, slot: Option<usize>, is_open: bool) -> Result<Order, String> {
        let (number, mut order) = (slot.unwrap_or(0) as u64, Order { is_open, total_cents: 0 });
        let step = Step {
            slot,
            is_stale: false,
            closes: None,
            ..self.step(number, &mut Dice::new(self.settings.seed ^ number, "set-up"))
        };
        self.command(client, &step, &mut order, None).await.map(|()| order)
    }
}

async fn drive(load: Rc<Load>, token: Option<&str>) -> Result<(), String> {
    let (settings, connections) = (&load.settings, usize::from(load.settings.connections));
    let new_client = || Client::new(token);
    match &settings.hot_order {
        Some(id) => {
            load.paths.borrow_mut()[load.orders.len()] =
                format!("/orders/{}", utf8_percent_encode(id, NON_ALPHANUMERIC))
        }
        None => _ = load.set_up(&mut new_client(), None, false).await?,
    }
    let preload = |first: usize| {
        let (load, mut client) = (load.clone(), new_client());
        tokio::task::spawn_local(async move {
            for slot in (first..load.orders.len()).step_by(connections).filter(|_| load.settings.preload) {
                *load.orders[slot].lock().await = load.set_up(&mut client, Some(slot), false).await?;
            }
            Ok::<_, String>(client)
        })
    };
    let mut clients = Vec::new();
    for task in (0..connections).map(preload).collect::<Vec<_>>() {
        clients.push(task.await.map_err(|error| error.to_string())??);
    }
    let start = Instant::now();
    let work = |mut client| {
        let load = load.clone();
        tokio::task::spawn_local(async move { load.work(&mut client, start).await })
    };
    for task in clients.into_iter().map(work).collect::<Vec<_>>() {
        task.await.map_err(|error| error.to_string())?;
    }
    load.report.borrow_mut().seconds = start.elapsed().as_secs_f64();
    // Its position is after all others in its partition. If it fails, that has been counted.
    drop(load.set_up(&mut new_client(), None, true).await);
    Ok(())
}

pub(super) fn on_one_thread<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    tokio::task::LocalSet::new().block_on(&runtime.map_err(|error| error.to_string())?, work)
}

/// Fails if the service does not take the commands that come before the clock starts.
pub fn run(settings: Settings, token: Option<&str>) -> Result<Report, String> {
    let orders = settings.orders as usize;
    let ids = settings.old_orders.as_deref().map(crate::list::read).transpose()?;
    let ids = ids.into_iter().flatten().rev().collect();
    let load = Rc::new(Load {
        old_orders: RefCell::new((ids, Dice::new(settings.seed, "old orders"))),
        dice: RefCell::new((Dice::new(settings.seed, "load"), 0)),
        orders: (0..orders).map(|_| Mutex::default()).collect(),
        paths: RefCell::new(vec![String::new(); orders + 1]),
        report: RefCell::default(),
        settings,
    });
    on_one_thread(drive(load.clone(), token)).map_err(|cause| {
        format!("{} did not take an order: {cause}\n  hint: it must serve the example's orders", load.settings.hosts[0])
    })?;
    let report = load.report.take();
    let [commands_per_second, reads_per_second] =
        [report.commands, report.reads].map(|count| count as f64 / report.seconds);
    Ok(Report { commands_per_second, reads_per_second, ..report })
}
