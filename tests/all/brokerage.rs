//! The brokerage example, its profiles and the live demo.

use serde_json::{Value, json};

use crate::support::assert_has;
use crate::support::project::{Project, Ran};
use crate::support::running::eventually;
use crate::support::service::Api;

const BROKERAGE: &str = include_str!("../../configs/brokerage.toml");

#[test]
fn its_own_tests_pass() {
    let project = Project::new(BROKERAGE);
    project.write("pipeline.test.toml", include_str!("../../configs/brokerage.test.toml"));
    project.run(&["test", "pipeline.toml"]).exits(0);
}

#[test]
fn a_profile_needs_only_its_own_variables() {
    let project = Project::new(BROKERAGE);
    let check = |profile, variables: &[(&str, &str)]| {
        Ran::of(project.command(&["check", "pipeline.toml", "--profile", profile]).envs(variables.iter().copied()))
    };
    let (postgres, kafka, http) =
        (("POSTGRES", "postgres://127.0.0.1:1/x"), ("KAFKA", "127.0.0.1:1"), "http://127.0.0.1:1");
    check("portfolio", &[postgres, kafka]).exits(0);
    check("read-heavy", &[postgres, ("VALKEY", "redis://127.0.0.1:1"), ("OPENSEARCH", http), ("DYNAMODB", http)])
        .exits(0);
    check("write-heavy", &[kafka]).exits(0);
    assert_has(&check("write-heavy", &[]).exits(1).error, &["KAFKA"]);
    assert_has(&check("write-hevy", &[]).exits(1).error, &["write-heavy"]);
}

#[test]
fn orders_that_race_through_two_processes_never_overspend() {
    let project = Project::new(BROKERAGE);
    let services = [project.serve(&[]), project.serve(&["--role", "command"])];
    let api = &services[0].1;
    api.post("/accounts/a/open", json!({"risk_limit": 10_000})).is(201);
    api.post("/accounts/a/cash", json!({"amount": 1001})).is(200);
    let order = json!({"instrument": "ACME", "side": "buy", "qty": 1, "price": 100}).to_string();
    let sent: Vec<_> =
        (0..60).map(|index| services[index % 2].1.begin("POST", "/accounts/a/orders", "", &order).unwrap()).collect();
    let mut statuses: Vec<_> = sent.into_iter().map(|stream| Api::finish(stream).unwrap().status).collect();
    statuses.sort();
    assert_eq!(statuses, [&[200; 10][..], &[422; 50]].concat());
    assert_eq!(api.get("/tables/accounts/a?min_version=12").is(200)["row"]["reserved"], 1001.0);
}

#[test]
fn generated_trading_agrees_through_a_kill_and_a_rebuild() {
    let project = Project::new(&format!(
        "{BROKERAGE}\n[sinks.lake]\ntype = 'parquet'\nurl = 'out'\ntables = ['books', 'portfolio', 'ledgers']"
    ));
    let trade = |api: &Api, options: &str| {
        let words =
            format!("gen brokerage http://{} --rate 500 --seconds 1 --accounts 20 --instruments 3 {options}", api.0);
        project.run(&words.split(' ').collect::<Vec<_>>()).exits(0).json()
    };
    let (running, api) = project.serve(&[]);
    let report = trade(&api, "--read-share 0.5");
    eventually("the fees", || {
        let cents = |row: &Value| row["row"]["balance"].as_f64().map(|balance| (balance * 100.0).round() as i64);
        (cents(&serde_json::from_str(&api.get("/tables/ledgers/USD/fees").text).unwrap())
            == report["fee_cents"].as_i64())
        .then_some(())
    });
    trade(&api, "--seed 2 --member-share 0.3 --book-share 1");
    drop(running);
    let (running, api) = project.serve(&[]);
    eventually("the last settlement", || {
        let is_open = |saga: &Value| saga["status"] != "completed";
        let open = project.on_data("sagas", &["--json"]).exits(0).json();
        let is_done = open["open"] == 0 && !api.all("/tables/settle_buy?limit=1000").iter().any(is_open);
        (is_done && api.all("/tables/foldline_breaks?limit=1000").is_empty()).then_some(())
    });
    running.stop(0);
    let tables = || ["books", "portfolio", "ledgers"].map(|table| project.live_table(table));
    project.on_data("replay", &[]).exits(0);
    let live = tables();
    assert!(
        project.on_data("replay", &["--rebuild", "--json"]).exits(0).json()["tables"]["books"] == 3 && tables() == live
    );
}

#[test]
fn the_live_demo_has_each_kind_of_finding() {
    let project = Project::empty();
    let running = project.spawn(&mut project.command(&["demo", "--live", "--dir", "demo", "--listen", "127.0.0.1:0"]));
    let api = Api(eventually("its address", || {
        Some(running.log().split_once("address=")?.1.split_whitespace().next()?.into())
    }));
    eventually("the findings", || {
        let status: Value = serde_json::from_str(&api.get("/status").text).ok()?;
        let has_break = status["breaks"].as_array()?.iter().any(|own| own["name"] == "custody" && own["count"] == 1);
        let counts = [&status["gaps"], &status["unresolved_rejects"], &status["counts"]["duplicates"]];
        (has_break && counts.iter().all(|count| count.as_u64() > Some(0))).then_some(())
    });
    assert_has(&running.stop(0).out, &["/console"]);
    assert_has(&project.run(&["demo", "--live", "--dir", "demo"]).exits(1).error, &["is not empty"]);
}

#[test]
fn completions_and_the_schema_are_printed() {
    let project = Project::empty();
    for shell in ["bash", "zsh", "fish"] {
        assert_has(&project.run(&["completions", shell]).exits(0).out, &["rollback", "profile"]);
    }
    let schema: Value = serde_json::from_str(&project.run(&["schema"]).exits(0).out).unwrap();
    assert!(schema.to_string().contains("commit_interval"));
}
