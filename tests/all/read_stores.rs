//! Sinks to PostgreSQL, Valkey, OpenSearch and DynamoDB, and tables that are read from databases.

use std::collections::BTreeMap;
use std::process::Command;

use rand::RngExt;
use serde_json::{Value, json};

use crate::support::bucket::Bucket;
use crate::support::project::{Project, Ran};
use crate::support::running::{Running, eventually};
use crate::support::stores::{Server, Store, on_each_store};
use crate::support::{assert_has, for_each_seed};

const WALLETS: &str = r#"name = "wallets"
checkpoints = "checkpoints"
commit_interval = "20ms"
sources.log = { type = "files", url = "log", poll_interval = "20ms" }
[aggregates.wallet]
from = ["log"]
state = { balance = "bigint default 0" }
events.Set = { fields = { amount = "bigint" }, set.balance = "payload.amount", delete = "payload.amount = 0" }
"#;
const READ_BACK: &str = r#"
[tables]
served = { sink = "store", table = "wallet", poll_interval = "100ms" }
[reconcile]
served = { expected = "SELECT * FROM wallet", actual = "SELECT * FROM served", key = ["aggregate_id"] }
"#;

/// A project with its log, and the balances that this gives.
struct Wallets {
    project: Project,
    versions: BTreeMap<String, i64>,
    balances: BTreeMap<String, i64>,
    files: usize,
}

fn pipeline(store: &Store, rest: &str) -> String {
    format!("{WALLETS}[sinks]\nstore = {}\n{rest}", store.sink("tables = ['wallet']"))
}

/// With the dummy keys that DynamoDB needs.
fn keyed(command: Command) -> Command {
    Bucket::new().with_keys(command)
}

fn ask(project: &Project, args: &[&str]) -> Ran {
    Ran::of(&mut keyed(project.command(args)))
}

impl Wallets {
    fn new(pipeline: &str) -> Wallets {
        let mut wallets =
            Wallets { project: Project::new(pipeline), versions: [].into(), balances: [].into(), files: 0 };
        wallets.set([("a", 1), ("b", 2)]);
        wallets
    }

    fn set(&mut self, amounts: impl IntoIterator<Item = (impl Into<String>, i64)>) {
        let mut lines = String::new();
        for (id, amount) in amounts.into_iter().map(|(id, amount)| (id.into(), amount)) {
            let version = self.versions.entry(id.clone()).and_modify(|version| *version += 1).or_insert(1);
            lines += &format!(
                "{}\n",
                json!({"aggregate_id": id, "version": version, "event_type": "Set", "payload": {"amount": amount}})
            );
            self.balances.insert(id, amount);
        }
        self.balances.retain(|_, balance| *balance != 0);
        self.files += 1;
        self.project.write("log/.next", lines);
        std::fs::rename(self.project.path("log/.next"), self.project.path(&format!("log/{:04}.json", self.files)))
            .unwrap();
    }

    fn replay(&self) -> Ran {
        ask(&self.project, &["replay", "pipeline.toml", "--json"])
    }

    fn start(&self) -> Running {
        let mut running = self.project.spawn(&mut keyed(self.project.run_command(&[])));
        running.until("readiness", |status| status["ready"] == true);
        running
    }

    #[track_caller]
    fn reach(&self, store: &Store) {
        eventually("the balances", || (store.balances() == self.balances).then_some(()));
    }
}

on_each_store!(
    follows_changes_through_kills,
    keeps_awkward_values_and_keys,
    switches_between_generations,
    shuts_out_an_earlier_writer,
    shows_a_row_that_was_altered_and_refills_a_lost_table,
    is_left_to_its_own_sink,
);

fn follows_changes_through_kills(store: &Store) {
    let wallets = std::cell::RefCell::new(Wallets::new(&pipeline(store, "")));
    for_each_seed(3, |_, random| {
        let wallets = &mut *wallets.borrow_mut();
        let mut running = wallets.start();
        for round in 0..30 {
            // Few values, so that a row often returns to one that it has had.
            wallets.set(
                (0..random.random_range(1..150))
                    .map(|_| (format!("w{}", random.random_range(0..200)), random.random_range(0..3))),
            );
            std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..40)));
            if round % 12 == 11 {
                drop(running);
                running = wallets.start();
            }
        }
        wallets.reach(store);
    });
}

fn keeps_awkward_values_and_keys(store: &Store) {
    let fields = "note = 'text null', money = 'decimal(38,4) null', rate = 'double null', at = 'timestamp null', day = 'date null', is_on = 'boolean null', lines = 'struct(sku text null, price decimal(9,2) null)[] null'";
    let set = ["note", "money", "rate", "at", "day", "is_on", "lines"]
        .map(|name| format!("{name} = 'payload.{name}'"))
        .join(", ");
    let check = |table: &str, key: &str| {
        format!(
            "tables.{table}_back = {{ sink = 'store', table = '{table}' }}\nreconcile.{table} = {{ expected = 'SELECT * FROM {table}', actual = 'SELECT * FROM {table}_back', key = {key} }}\n"
        )
    };
    let project = Project::new(&format!(
        "name = 'values'\nsources.log = {{ type = 'files', url = 'log' }}\nsinks.store = {}\n{}{}{}
        [aggregates.thing]\nfrom = ['log']\nstate = {{ {} }}\nevents.Set = {{ fields = {{ {fields} }}, set = {{ {set} }} }}
        [views]\nnotes = 'SELECT note, is_on, count(*) AS things FROM thing GROUP BY note, is_on'\ntotal = 'SELECT count(*) AS things FROM thing'",
        store.sink("tables = ['thing', 'notes', 'total']"),
        check("thing", "['aggregate_id']"),
        check("notes", "['note', 'is_on']"),
        check("total", "['things']"),
        fields.replace(" null'", "'"),
    ));
    let long = "é".repeat(600);
    let payloads = [
        r#"{"note": "a\t\"b\"\\N\r\n'); DROP TABLE thing; --", "money": 1234567890123456789012345678901234.5000, "rate": 1e300, "at": "2027-01-02T03:04:05.000678Z", "day": "1999-12-31", "is_on": true, "lines": [{"sku": "\\u0000", "price": 1.10}, {}]}"#,
        r#"{"note": "", "money": -0.0001, "rate": 0.1, "is_on": false, "lines": []}"#,
        r#"{"note": "null", "money": 100, "rate": -2}"#,
        "{}",
    ];
    let ids = ["a/b?c#d", "foldline:1", &long, "[null]"];
    for version in 1..=2 {
        let line = |(index, id): (usize, &&str)| {
            format!(
                r#"{{"aggregate_id":"{id}","version":{version},"event_type":"Set","payload":{}}}"#,
                payloads[index * version % 4]
            ) + "\n"
        };
        project.write(&format!("log/{version}.json"), ids.iter().enumerate().map(line).collect::<String>());
        // A replay reads the store before it writes to it.
        ask(&project, &["replay", "pipeline.toml"]).exits(3);
        ask(&project, &["replay", "pipeline.toml"]).exits(0);
        assert_eq!(["thing", "notes", "total"].map(|table| store.rows(table).len()), [4, 4 / version, 1]);
    }
}

#[test]
#[ignore = "needs scripts/services"]
fn keys_with_null_come_and_go_in_postgresql() {
    let store = Store::shared("postgres");
    let view = "[views]\nodd = 'SELECT aggregate_id, nullif(balance, 1) AS other FROM wallet GROUP BY 1, 2'";
    let mut wallets = Wallets::new(&pipeline(&store, view).replace("['wallet']", "['odd', 'wallet']"));
    let running = wallets.start();
    let check = |wallets: &Wallets, expected: &str| {
        wallets.reach(&store);
        assert_eq!(store.sql(&format!("SELECT * FROM {}.odd ORDER BY 1", store.prefix)), expected);
    };
    check(&wallets, "a|\nb|2");
    wallets.set([("a", 3), ("b", 1), ("c", 1)]);
    check(&wallets, "a|3\nb|\nc|");
    drop(running);
    wallets.set([("b", 0)]);
    wallets.replay().exits(0);
    check(&wallets, "a|3\nc|");
}

fn switches_between_generations(store: &Store) {
    let mut wallets = Wallets::new(&pipeline(store, ""));
    let _running = wallets.start();
    wallets.reach(store);
    let promote = |wallets: &Wallets, factor: i64| {
        let rule = format!("set.balance = \"payload.amount * {factor}\"");
        wallets.project.write("new.toml", pipeline(store, "").replace("set.balance = \"payload.amount\"", &rule));
        let before = store.balances();
        ask(&wallets.project, &["rebuild", "new.toml"]).exits(0);
        assert_eq!(store.balances(), before);
        ask(&wallets.project, &["promote", "new.toml", "--accept", "changed:wallet.balance"]).exits(0);
        eventually("the new rows", || (store.balances().get("b") == Some(&(2 * factor))).then_some(()));
    };
    promote(&wallets, 10);
    wallets.set([("a", 0), ("c", 3)]);
    eventually("the new rules", || (store.balances().get("c") == Some(&30)).then_some(()));
    ask(&wallets.project, &["rollback", "new.toml"]).exits(0);
    wallets.reach(store);
    promote(&wallets, 100);
    eventually("the end of the oldest", || (store.generations() == 2).then_some(()));
}

fn shuts_out_an_earlier_writer(store: &Store) {
    let mut wallets = Wallets::new(&pipeline(store, ""));
    let earlier = wallets.start();
    wallets.reach(store);
    wallets.set((0..3000).map(|index| (format!("w{}", index % 150), 5)));
    std::thread::sleep(std::time::Duration::from_millis(70));
    earlier.signal("STOP");
    wallets.set((0..150).map(|index| (format!("w{index}"), index % 2)));
    let later = wallets.start();
    wallets.reach(store);
    earlier.signal("CONT");
    earlier.ends(1);
    assert_eq!(store.balances(), wallets.balances);
    wallets.set([("a", 7)]);
    wallets.reach(store);
    later.stop(0);
}

fn shows_a_row_that_was_altered_and_refills_a_lost_table(store: &Store) {
    let wallets = Wallets::new(&pipeline(store, READ_BACK));
    let mut running = wallets.start();
    wallets.reach(store);
    running.until("agreement", |status| status["breaks"][0]["count"] == 0);
    store.alter("b", 99);
    running.until("the break", |status| status["breaks"][0]["count"] == 1);
    drop(running);
    let mut running = wallets.start();
    wallets.reach(store);
    store.lose_table();
    wallets.reach(store);
    running.until("agreement", |status| status["breaks"][0]["count"] == 0 && status["troubles"] == json!([]));
    if store.kind == "valkey" {
        store.redis::<()>(&["DEL", &format!("{}:foldline_sink", store.prefix)]);
        store.alter("b", 99);
        wallets.reach(store);
    }
    drop(running);
    store.lose_table();
    wallets.replay().exits(3);
    assert_eq!(store.balances(), wallets.balances);
}

fn is_left_to_its_own_sink(store: &Store) {
    let wallets = Wallets::new(&pipeline(store, ""));
    wallets.replay().exits(0);
    assert_eq!(store.balances(), wallets.balances);
    let mut other = Wallets::new(&pipeline(store, "").replace("\"wallets\"", "\"other\""));
    other.set([("a", 9)]);
    assert_has(&other.replay().exits(1).error, &["belongs to the sink `store` of the pipeline `wallets`"]);
    assert_eq!(store.balances(), wallets.balances);
}

#[test]
#[ignore = "needs scripts/services"]
fn what_has_the_name_of_a_table_already_is_left_alone() {
    let [postgres, valkey, opensearch] = ["postgres", "valkey", "opensearch"].map(Store::shared);
    postgres.sql(&format!(
        "CREATE SCHEMA {0}; CREATE VIEW {0}.wallet AS SELECT 'x' AS aggregate_id, 5 AS balance",
        postgres.prefix
    ));
    valkey.alter("x", 5);
    opensearch.alter("x", 5);
    for store in [postgres, valkey, opensearch] {
        assert_has(&Wallets::new(&pipeline(&store, "")).replay().exits(1).error, &["left alone"]);
        assert_eq!(store.balances(), [("x".into(), 5)].into());
    }
}

fn sink<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["sinks"].as_array().unwrap().iter().find(|sink| sink["name"] == name).unwrap()
}

#[test]
#[ignore = "needs scripts/services"]
fn a_dead_store_falls_behind_alone_and_catches_up() {
    for kind in ["postgres", "valkey", "dynamodb"] {
        let ((server, store), other) = (Server::start(kind), Store::shared("valkey"));
        let mut wallets = Wallets::new(&pipeline(&store, &format!("other = {}", other.sink("tables = ['wallet']"))));
        server.tell("kill");
        let mut running = wallets.start();
        for amount in [0, 4] {
            // More epochs than a backlog keeps apart.
            for round in 0..20 {
                wallets.set([("a", amount), ("b", round + 1)]);
                wallets.reach(&other);
            }
            let status = running.until("the trouble", |status| status["troubles"][0]["subject"] == "the sink `store`");
            assert!(status["ready"] == true && sink(&status, "store")["since"].is_i64());
            server.tell("start");
            wallets.reach(&store);
            running.until("the recovery", |status| {
                status["troubles"] == json!([]) && sink(status, "store")["since"].is_null()
            });
            server.tell("kill");
        }
        wallets.set([("c", 1)]);
        wallets.reach(&other);
        let stopped = running.stop(0);
        assert!(
            !stopped.error.contains("foldline-dummy") && !wallets.replay().exits(1).error.contains("foldline-dummy")
        );
    }
}

#[test]
#[ignore = "needs scripts/services"]
fn a_store_of_low_priority_makes_way_for_a_slow_one() {
    let ((_server, slow), low) = (Server::start("valkey"), Store::shared("valkey"));
    let mut wallets =
        Wallets::new(&pipeline(&slow, &format!("low = {}", low.sink("tables = ['wallet'], priority = 'low'"))));
    let mut running = wallets.start();
    wallets.reach(&slow);
    slow.redis::<()>(&["CLIENT", "PAUSE", "60000", "WRITE"]);
    eventually("the shedding", || {
        wallets.set([("a", wallets.files as i64)]);
        Some(running.until("a status", |_| true)).filter(|status| sink(status, "low")["is_shed"] == true)
    });
    slow.redis::<()>(&["CLIENT", "UNPAUSE"]);
    wallets.reach(&slow);
    wallets.reach(&low);
}

#[test]
#[ignore = "needs scripts/services"]
fn a_batch_that_partly_fails_is_finished_once_its_row_has_changed() {
    let store = Store::shared("opensearch");
    let mut wallets = Wallets::new(&pipeline(&store, ""));
    let mut running = wallets.start();
    wallets.reach(&store);
    let pipeline = json!({"processors": [{"fail": {"if": "ctx.balance == 13", "message": "unlucky"}}]});
    store.opensearch("PUT", &format!("/_ingest/pipeline/{}", store.prefix), &pipeline.to_string());
    let setting = json!({"index.default_pipeline": store.prefix}).to_string();
    assert_eq!(store.opensearch("PUT", &format!("/{}-wallet/_settings", store.prefix), &setting)["acknowledged"], true);
    wallets.set([("a", 13), ("b", 0), ("c", 3)]);
    running.until("the trouble", |status| status["troubles"][0]["subject"] == "the sink `store`");
    assert_eq!(store.balances(), [("a".into(), 1), ("c".into(), 3)].into());
    wallets.set([("a", 14), ("b", 2), ("c", 0)]);
    wallets.reach(&store);
}

#[test]
#[ignore = "needs scripts/services"]
fn a_table_in_postgresql_is_a_reference() {
    let store = Store::shared("postgres");
    let (schema, url) = (&store.prefix, &store.url);
    store.sql(&format!(r#"CREATE SCHEMA {schema}; CREATE TABLE {schema}."The Bank" AS VALUES ('a', 1.0, 0), ('b', 2, 0); ALTER TABLE {schema}."The Bank" RENAME column1 TO "Id""#));
    let rest = format!(
        "[tables]\nbank = {{ type = 'postgres', url = '{url}', schema = '{schema}', table = 'The Bank', poll_interval = '50ms', columns = {{ id = 'text', column2 = 'bigint' }} }}
        [reconcile]\nbank = {{ expected = 'SELECT id, column2 AS balance FROM bank', actual = 'SELECT aggregate_id AS id, balance FROM wallet', key = ['id'] }}"
    );
    let wallets = Wallets::new(&format!("{WALLETS}{rest}"));
    wallets.replay().exits(0);
    let mut running = wallets.start();
    store.sql(&format!(r#"UPDATE {schema}."The Bank" SET column2 = 2.5 WHERE "Id" = 'b'"#));
    running.until("the break", |status| status["breaks"][0]["count"] == 1 && status["errors"] == 1);
    drop(running);
    store.sql(&format!(r#"ALTER TABLE {schema}."The Bank" DROP column2"#));
    assert_has(&wallets.replay().exits(1).error, &["The Bank", "column2"]);
}

#[test]
fn what_a_store_cannot_keep_is_a_mistake() {
    let check = |rest: &str| Project::new(&format!("{WALLETS}{rest}")).run(&["check", "pipeline.toml"]).exits(1).error;
    let sink = "[sinks]\nstore = { type = 'valkey', url = 'redis://127.0.0.1:1', tables = ['wallet', 'other'] }\n";
    assert_has(&check(&format!("{sink}[views]\nother = 'SELECT balance FROM wallet'")), &["`other` has no key"]);
    assert_has(
        &check(&format!("{sink}[views]\nother = 'SELECT aggregate_id AS \"a b\" FROM wallet'")),
        &["cannot take the name"],
    );
    let wrong = check(&sink.replace("redis://", "http://user:secret@"));
    assert!(wrong.contains("not the URL of a Valkey") && !wrong.contains("secret"), "{wrong}");
    assert_has(&check(&format!("{sink}[views]\nother = 'SELECT * FROM served'{READ_BACK}")), &["served"]);
}
