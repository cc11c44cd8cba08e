//! A pipeline with every kind of state that a checkpoint must keep, and random deliveries for it.

use rand::RngExt;
use rand::rngs::StdRng;

/// The source's keys follow it.
pub const RULES: &str = r#"name = "ledger"
[aggregates.account]
from = ["log"]
state = { balance = "decimal(38,2) default 0", notes = "text[]", weight = "double default 0" }
events.Closed.delete = "state.balance > 20"
events."*" = {}
[aggregates.account.events.Moved]
fields = { amount = "decimal(38,2)", note = "text null" }
require = "state.balance + payload.amount >= -50"
set = { balance = "state.balance + payload.amount", notes = "[payload.note, 'x']", weight = "state.weight + 0.1" }
[views]
moves = "SELECT aggregate_id, version, payload.amount, payload.note FROM account_events WHERE event_type = 'Moved'"
by_note = "SELECT note, count(*) AS n, sum(amount) AS total, max(amount) AS most, min(aggregate_id) AS first FROM moves GROUP BY note"
kinds = "SELECT event_type, count(DISTINCT version) AS versions, sum(state.weight) AS weight FROM account_events GROUP BY 1"
ratios = "SELECT aggregate_id, 100 / (version - 2) AS ratio FROM account_events WHERE version < 4"
largest = "SELECT * FROM (SELECT note, amount, row_number() OVER (PARTITION BY note ORDER BY amount DESC) AS place FROM moves) WHERE place <= 2"
joined = "SELECT m.note, a.balance FROM moves m JOIN account a ON a.aggregate_id = m.aggregate_id WHERE m.version = 1"
mixed = "SELECT sum(x) AS total FROM (SELECT amount AS x FROM moves UNION ALL SELECT balance FROM account)"
[reconcile.summed]
expected = "SELECT aggregate_id, sum(amount) AS balance FROM moves GROUP BY 1"
actual = "SELECT aggregate_id, balance FROM account"
key = ["aggregate_id"]
[sources.log]
"#;

pub const TABLES: [&str; 12] = [
    "account",
    "moves",
    "by_note",
    "kinds",
    "ratios",
    "largest",
    "joined",
    "mixed",
    "foldline_gaps",
    "foldline_rejects",
    "foldline_breaks",
    "foldline_errors",
];

/// Each with its account's number. Some are repeated, late, lost, forked, poison or unreadable.
pub fn deliveries(random: &mut StdRng, accounts: usize, count: usize) -> Vec<(usize, String)> {
    let (mut versions, mut all) = (vec![0; accounts], Vec::<(usize, String)>::new());
    while all.len() < count {
        // The first account is long enough to outgrow its part of the inbox.
        let account = if random.random_ratio(1, 4) { 0 } else { random.random_range(0..accounts) };
        let fate = random.random_range(if account == 0 { 4..100 } else { 0..100 });
        versions[account] += 1;
        let (version, amount) = (versions[account], if fate == 0 { -900 } else { random.random_range(-5..30) });
        let event = |id: i64, kind: &str, payload: String| {
            let text = format!(
                r#"{{"aggregate_id":"a{account}","version":{version},"event_id":"e{id}","event_type":"{kind}","payload":{payload}}}"#
            );
            (account, text)
        };
        let moved =
            format!(r#"{{"amount":{amount}.25,"note":{}}}"#, ["null", "\"é\"", "\"b\""][random.random_range(0..3)]);
        let first = all.len();
        match fate {
            1 => {}
            2 => all.push(event(version, "Moved", r#"{"amount":"much"}"#.into())),
            3 => all.push(event(1, "Moved", moved)),
            4..8 => all.extend([event(version, "Moved", moved.clone()), event(-version, "Moved", moved)]),
            8..10 => all.extend([event(-version, "Moved", "{}".into()), event(version, "Moved", moved)]),
            10..14 => all.push(event(version, "Closed", "{}".into())),
            14..18 => all.extend([event(version, "Seen", "{}".into()), (account, format!("{{\"torn\": {account}"))]),
            _ => all.push(event(version, "Moved", moved)),
        }
        if first < all.len() && random.random_ratio(1, 6) {
            let earlier = random.random_range(first.saturating_sub(4 * accounts)..=first);
            all.swap(earlier, first);
        }
        if !all.is_empty() && random.random_ratio(1, 10) {
            all.push(all[random.random_range(0..all.len())].clone());
        }
    }
    all
}

pub fn lines(deliveries: &[(usize, String)]) -> String {
    deliveries.iter().map(|(_, text)| format!("{text}\n")).collect()
}
