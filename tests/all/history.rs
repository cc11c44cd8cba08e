//! One aggregate's past, and whole tables as of a point in it.

use serde_json::{Value, json};

use crate::support::ledger::{RULES, deliveries, lines};
use crate::support::project::{Project, WALLETS, added, files_of, parquet_rows};
use crate::support::service::{BANK, Kind, on_each_log};
use crate::support::{assert_has, for_each_seed};

on_each_log!(a_service_pages_through_a_history);

fn wallets() -> String {
    format!("checkpoints = 'state'\n{WALLETS}[views]\ntotal = 'SELECT sum(balance) AS total FROM wallet'\n")
}

/// A's second event is recorded late, and its third is dated back. The times are days of January.
fn dated() -> Project {
    let event = |(wallet, version, amount, occurred, recorded): (&str, i64, &str, u8, u8)| {
        let times = format!(
            r#""occurred_at":"2026-01-0{occurred}T00:00:00Z","recorded_at":"2026-01-0{recorded}T00:00:00Z","payload""#
        );
        added(wallet, version, amount).replace("\"payload\"", &times)
    };
    let events = [("A", 1, "1", 1, 1), ("B", 1, "5", 3, 3), ("A", 2, "10", 4, 6), ("A", 3, "100", 2, 7)];
    let project = Project::new(&wallets());
    project.write("log/1.json", events.map(event).concat()).replay(0);
    project
}

/// Each event's version, and the balance after it.
fn balances(history: &Value) -> Vec<(i64, f64)> {
    let each = |event: &Value| (event["version"].as_i64().unwrap(), event["state"]["balance"].as_f64().unwrap());
    history["events"].as_array().unwrap().iter().map(each).collect()
}

impl Project {
    #[track_caller]
    fn history(&self, args: &[&str], code: i32) -> Value {
        self.operate("history", &[args, &["--json"]].concat()).exits(code).json()
    }

    fn trial(&self, table: &str) -> Vec<String> {
        let files = files_of(&self.read("trial/duckdb.sql"), table);
        files.iter().flat_map(|path| parquet_rows(std::fs::read(path).unwrap())).collect()
    }
}

#[test]
fn a_history_is_cut_by_version_and_by_either_clock() {
    let project = dated();
    let state = project.contents("state");
    let of_a = |args: &[&str]| balances(&project.history(&[&["wallet", "A"], args].concat(), 0));
    assert_eq!(of_a(&[]), [(1, 1.0), (2, 11.0), (3, 111.0)]);
    assert_eq!(of_a(&["--as-of", "2"]), [(1, 1.0), (2, 11.0)]);
    assert_eq!(of_a(&["--as-of", "0"]), []);
    assert_eq!(of_a(&["--as-of", "2026-01-05", "--by", "recorded"]), [(1, 1.0)]);
    assert_eq!(of_a(&["--as-of", "2026-01-06T00:00:00Z", "--by", "recorded"]), [(1, 1.0), (2, 11.0)]);
    assert_eq!(of_a(&["--as-of", "2026-01-02T01:00:00+01:00"]), [(1, 1.0), (3, 101.0)]);
    assert_eq!(of_a(&["--as-of", "2026-01-02T00:59:59+01:00"]), [(1, 1.0)]);
    assert_has(&project.operate("history", &["wallet", "B"]).exits(0).out, &["1  Added  2026-01-03", "5.00"]);
    for (args, why) in [
        (&["wallet", "Z"][..], "has no event"),
        (&["purse", "A"], "there are: wallet"),
        (&["wallet", "A", "--as-of", "soon"], "neither a version nor a time"),
        (&["wallet", "A", "--as-of", "2", "--by", "recorded"], "a number is a version"),
    ] {
        assert_has(&project.operate("history", args).exits(1).error, &[why]);
    }
    assert_eq!(project.contents("state"), state);
}

#[test]
fn a_history_shows_gaps_follows_repairs_and_needs_the_time_that_it_is_cut_by() {
    let project = Project::new(&wallets());
    project.write("log/1.json", added("A", 1, "1") + &added("A", 3, "100") + &added("B", 1, "5")).replay(3);
    let stuck = project.history(&["wallet", "A"], 3);
    assert_eq!((balances(&stuck), stuck["gap"].is_object()), (vec![(1, 1.0)], true));
    assert_eq!(project.history(&["wallet", "B"], 0)["gap"], Value::Null);
    project.operate("skip", &["wallet", "A", "2", "--reason", "lost"]).exits(0);
    project.replay(0);
    assert_eq!(balances(&project.history(&["wallet", "A"], 0)), [(1, 1.0), (3, 101.0)]);
    assert_eq!(balances(&project.history(&["wallet", "A", "--as-of", "2"], 0)), [(1, 1.0)]);
    for (clock, column) in [("business", "occurred_at"), ("recorded", "recorded_at")] {
        let ran = project.operate("history", &["wallet", "B", "--as-of", "2026-01-01", "--by", clock]);
        assert_ne!(ran.code, 0);
        assert_has(&(ran.out + &ran.error), &[column]);
    }
}

#[test]
fn a_history_ends_in_the_row_of_the_table() {
    for_each_seed(2, |_, random| {
        let sink = "checkpoints = 'state'\nsinks.lake = { type = 'parquet', url = 'out' }";
        let project = Project::new(&format!("{sink}\n{RULES}type = 'files'\nurl = 'log'\n"));
        // Files come against the order of their paths, which decides forks.
        for (index, some) in deliveries(random, 8, 300).chunks(110).enumerate() {
            project.write(&format!("log/{}.json", 9 - index), lines(some)).replay(3);
        }
        for row in project.table("account") {
            let row: Vec<_> = row.split('|').collect();
            let history = project.operate("history", &["account", row[0], "--json"]).json();
            assert_eq!(balances(&history).pop(), Some((row[1].parse().unwrap(), row[2].parse().unwrap())), "{row:?}");
        }
    });
}

#[test]
fn tables_of_the_past_go_to_a_place_of_their_own() {
    let project = dated();
    let before = ["state", "out"].map(|folder| project.contents(folder));
    for (args, rows, total) in [
        (&["--as-of", "2"][..], &["A|2|11.00", "B|1|5.00"][..], "16.00"),
        (&["--as-of", "2026-01-02"], &["A|3|101.00"], "101.00"),
        (&["--as-of", "2026-01-05", "--by", "recorded"], &["A|1|1.00", "B|1|5.00"], "6.00"),
    ] {
        project.operate("replay", &[args, &["--into", "trial"]].concat()).exits(0);
        assert_eq!(project.trial("wallet"), rows);
        assert_eq!(project.trial("total"), [total]);
    }
    assert_has(&project.read("trial/manifest.json"), &["non_authoritative", "recorded time 2026-01-05"]);
    assert_has(&project.read("trial/duckdb.sql"), &["NOT AUTHORITATIVE"]);

    project.write("pipeline.toml", wallets().replace("+ payload", "+ 2 * payload"));
    project.operate("replay", &["--into", "trial"]).exits(0);
    assert_eq!(project.trial("total"), ["232.00"]);
    project.operate("replay", &["--as-of", "2"]).exits(2);
    for taken in ["out", "out/past", "log/past", "state"] {
        project.operate("replay", &["--as-of", "2", "--into", taken]).exits(1);
    }
    assert_eq!((["state", "out"].map(|folder| project.contents(folder)), project.files("log").len()), (before, 1));
}

fn a_service_pages_through_a_history(kind: Kind) {
    let project = Project::new(&kind.keep(BANK));
    let (_running, api) = project.serve(&[]);
    for (account, amount) in [("a%2Fb", 1), ("other", 5), ("a%2Fb", 10), ("a%2Fb", 100)] {
        api.move_by(account, amount).is(200);
        std::thread::sleep(std::time::Duration::from_millis(3));
    }
    api.account("other", 1);
    let get = |query: &str| api.get(&format!("/history/account/a%2Fb?{query}"));
    let (first, last) = (get("limit=2").is(200), get("limit=2&after=2").is(200));
    assert_eq!((balances(&first), &first["next"]), (vec![(1, 1.0), (2, 11.0)], &json!(2)));
    assert_eq!((balances(&last), &last["next"]), (vec![(3, 111.0)], &Value::Null));
    assert_eq!(balances(&get("as_of=1").is(200)), [(1, 1.0)]);
    for (clock, column) in [("business", "occurred_at"), ("recorded", "recorded_at")] {
        let time = first["events"][1][column].as_str().or(first["events"][1]["occurred_at"].as_str()).unwrap();
        assert_eq!(balances(&get(&format!("as_of={time}&by={clock}")).is(200)), balances(&first), "{clock}");
        assert_eq!(balances(&get(&format!("as_of=2001-01-01&by={clock}")).is(200)), []);
    }
    for wrong in ["as_of=soon", "as_of=1&by=recorded", "by=moon", "by=recorded", "limit=0", "asof=1"] {
        get(wrong).fails(400, "invalid");
    }
    api.get("/history/account/nobody").fails(404, "not_found");
    api.get("/history/purse/a").fails(404, "not_found");
    assert_eq!(balances(&project.history(&["account", "a/b", "--data", "data"], 0)).len(), 3);
}
