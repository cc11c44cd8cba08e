//! Reads, what they are as of, and the roles that serve them.

use rand::RngExt;
use serde_json::{Value, json};

use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::service::{Api, BANK, Kind, ORDERS, on_each_log};
use crate::support::{assert_has, for_each_seed, sorted};

on_each_log!(each_role_runs_alone_and_a_read_waits_for_its_write);

fn position(receipt: &Value) -> &str {
    receipt["position"].as_str().unwrap()
}

fn each_role_runs_alone_and_a_read_waits_for_its_write(kind: Kind) {
    let project = Project::new(&kind.keep(BANK));
    let (_commands, commands) = project.serve(&["--role", "command"]);
    let first = commands.move_by("a", 5).is(200);
    commands.get("/accounts/a").fails(421, "other_role");
    assert_eq!(commands.get("/accounts/a?fallback=log").is(200)["balance"], 5.0);
    assert!(commands.get("/staleness").is(200)["lag_events"].as_u64() > Some(0));

    let (projector, _) = project.serve(&["--role", "projector"]);
    eventually("the commit", || (commands.get("/staleness").is(200)["lag_events"] == 0).then_some(()));
    drop(projector);
    commands.move_by("a", 2).is(200);
    let (_queries, queries) = project.serve(&["--role", "query"]);
    queries.move_by("a", 1).fails(421, "other_role");
    assert_eq!(queries.get(&format!("/accounts/a?min_position={}", position(&first))).is(200)["balance"], 7.0);

    for wanted in ["min_version=3", "min_position=999", "min_version=3&fallback=log", "min_position=999&fallback=log"] {
        let pending = queries.get(&format!("/accounts/a?{wanted}&wait_ms=20")).is(202);
        assert!(pending["status"] == "pending" && pending["as_of_seq"].as_i64() >= Some(2), "{pending}");
    }
    for wrong in ["min_position=00000000-0-1", "min_position=soon", "min_versoin=1", "wait_ms=9000"] {
        queries.get(&format!("/accounts/a?{wrong}")).fails(400, "invalid");
    }
    for version in 3..20 {
        let receipt = commands.move_by("a", 1).is(200);
        assert_eq!(queries.all(&format!("/tables/account?min_position={}", position(&receipt)))[0]["version"], version);
    }
    assert_eq!(commands.get("/staleness").is(200)["projection_seq"].as_i64().map(|seq| seq <= 2), Some(true));
}

#[test]
fn one_projection_is_rebuilt_while_the_other_serves() {
    let project = Project::new(ORDERS);
    let (_commands, commands) = project.serve(&["--role", "command"]);
    let part = |table, more: &[&str]| project.serve(&[&["--role", "projector,query", "--table", table], more].concat());
    let ((summary, orders), (finance, days)) = (part("order_summary", &[]), part("finance_daily", &[]));
    let sell = |id: &str| {
        commands
            .post(
                &format!("/commands/order/place/{id}"),
                json!({ "items": [{ "sku": "a", "qty": 1, "price_cents": 50 }] }),
            )
            .is(201);
        commands.post(&format!("/orders/{id}/pay"), json!({ "amount_cents": 50 })).is(200)
    };
    let gross = |days: &Api, receipt: &Value| {
        let rows = days.all(&format!("/tables/finance_daily?min_position={}", position(receipt)));
        rows.iter().map(|row| row["gross_cents"].as_i64().unwrap()).sum::<i64>()
    };
    assert_eq!(gross(&days, &sell("a")), 50);
    days.get("/orders/a").fails(404, "no_route");
    eventually("both commits", || (commands.get("/staleness").is(200)["projection_seq"] == 2).then_some(()));
    finance.stop(0);

    project
        .write("pipeline.toml", ORDERS.replace("sum(payload.amount_cents), 0)", "sum(2 * payload.amount_cents), 0)"));
    let refused =
        project.spawn(&mut project.serve_command(&["--role", "projector", "--table", "finance_daily"])).ends(1);
    assert_has(&refused.error, &["views.finance_daily", "--rebuild"]);
    let second = sell("b");
    assert_eq!(orders.all(&format!("/tables/order_summary?min_position={}", position(&second))).len(), 2);
    assert_eq!(gross(&part("finance_daily", &["--rebuild"]).1, &second), 200);
    summary.stop(0);
    assert_eq!(part("order_summary", &[]).1.get("/orders/b").is(200)["status"], "paid");
}

#[test]
fn served_tables_equal_those_of_a_replay_through_restarts() {
    let views = r#"
[views]
sizes = "SELECT moves, balance > 20 AS is_rich, count(*) AS accounts FROM account GROUP BY moves, is_rich"
bare = "SELECT moves FROM account"
total = "SELECT count(*) AS accounts FROM account"
amounts = { sql = "SELECT aggregate_id, CAST(payload.amount AS INT) AS amount FROM account_events", key = ["aggregate_id"] }
[sinks.lake]
type = "parquet"
url = "out"
tables = ["sizes", "bare", "total", "amounts"]
"#;
    for_each_seed(2, |_, random| {
        let project = Project::new(&format!("{BANK}{views}"));
        let (mut serving, mut last) = (project.serve(&[]), Value::Null);
        for step in 0..150 {
            let account = format!("a{}", random.random_range(0..12));
            let answer = match random.random_range(0..10) {
                0 => serving.1.post(&format!("/commands/account/close/{account}"), json!({})),
                _ => serving.1.move_by(&account, random.random_range(-3..9)),
            };
            last = if answer.status == 200 { answer.is(200) } else { last };
            if step % 60 == 59 {
                drop(serving);
                serving = project.serve(&[]);
            }
        }
        let (running, api) = serving;
        let tables = [
            ("sizes", &["moves", "is_rich", "accounts"][..]),
            ("bare", &["moves"]),
            ("total", &["accounts"]),
            ("amounts", &["aggregate_id", "amount"]),
        ];
        let served = tables.map(|(table, columns)| {
            let line = |row: &Value| {
                columns
                    .iter()
                    .map(|name| row[name].to_string().replace('"', "").replace("null", "NULL"))
                    .collect::<Vec<_>>()
                    .join("|")
            };
            sorted(
                api.all(&format!("/tables/{table}?limit=3&min_position={}", position(&last)))
                    .iter()
                    .map(line)
                    .collect(),
            )
        });
        let of_one = served[3].iter().filter(|line| line.starts_with("a1|")).count();
        assert_eq!(api.all("/tables/amounts/a1?limit=2").len(), of_one);
        let size = &api.all("/tables/sizes?limit=100")[0];
        assert_eq!(api.get(&format!("/tables/sizes/{}/{}", size["moves"], size["is_rich"])).is(200)["row"], *size);
        running.stop(0);
        project.on_data("replay", &["--rebuild"]).exits(0);
        assert_eq!(served, tables.map(|(table, _)| sorted(project.table(table))));
    });
}

#[test]
fn a_table_can_refuse_reads_while_it_has_a_break() {
    let limit = "refuse = 'break'\n[reconcile.limit]\nactual = 'SELECT aggregate_id FROM account WHERE balance > 100'";
    let project = Project::new(&format!("{BANK}{limit}"));
    let (_running, api) = project.serve(&[]);
    let after = |amount| {
        let path = format!("/accounts/b?min_position={}", position(&api.move_by("a", amount).is(200)));
        eventually("the move", || Some(api.get(&path)).filter(|answer| answer.status != 202))
    };
    api.move_by("b", 1).is(200);
    assert_has(&after(101).fails(503, "break"), &["`limit`"]);
    api.get("/accounts/b?min_position=999&wait_ms=0&fallback=log").fails(503, "break");
    assert_eq!(api.all("/tables/foldline_breaks?limit=9").len(), 1);
    after(-1).is(200);
}

#[test]
fn commands_go_on_while_the_read_side_is_down_and_its_answers_say_so() {
    let more = "[queries.total]\nrefuse = 'stale'\n[views]\ntotal = 'SELECT count(*) AS accounts FROM account'\n\
        [service]\nstale_after = '1500ms'\nthrottle_after = '1500ms'";
    let project = Project::new(&format!("{BANK}{more}"));
    let (mut running, api) = project.serve(&[]);
    api.move_by("a", 1).is(200);
    let keyed = || api.post("/commands/account/tip/a", json!({ "idempotency_key": "k" }));
    let receipt = eventually("a tip", || Some(keyed()).filter(|answer| answer.status != 429)).is(200);
    running.until_delivered(2);
    let tip = || api.post("/commands/account/tip/b", json!({}));
    eventually("a fresh answer", || (api.get("/tables/total").status == 200 && tip().status == 404).then_some(()));

    // No checkpoint can be written or read any more.
    std::fs::rename(project.path("data/manifests"), project.path("aside")).unwrap();
    project.write("data/manifests", "");
    let mut version = 1;
    eventually("staleness", || {
        version = api.move_by("a", 1).is(200)["version"].as_i64().unwrap();
        (api.get("/accounts/a").is(200)["stale"] == true).then_some(())
    });
    api.get("/tables/total").fails(503, "stale");
    assert_eq!(keyed().is(200), receipt);
    assert_eq!(
        (tip().fails(429, "throttled").is_empty(), api.get("/health").status, api.get("/ready").status),
        (false, 200, 503)
    );
    let from_log = api.get(&format!("/accounts/a?min_version={version}&fallback=log&wait_ms=0")).is(200);
    assert_eq!(
        json!([from_log["version"], from_log["as_of_seq"], from_log["stale"]]),
        json!([version, version, false])
    );
    let lag = api.get("/staleness").is(200);
    assert!(lag["lag_events"].as_u64() > Some(0) && lag["lag_ms"].as_u64() > Some(0), "{lag}");

    std::fs::remove_file(project.path("data/manifests")).unwrap();
    std::fs::rename(project.path("aside"), project.path("data/manifests")).unwrap();
    assert_eq!(api.account("a", version)["moves"], version);
    eventually("a fresh answer", || (api.get("/tables/total").status == 200).then_some(()));
}

#[test]
fn a_pipeline_of_files_is_served_too() {
    use crate::support::project::{WALLETS, added};
    let project = Project::new(&format!("{WALLETS}poll_interval = '20ms'"));
    project.write("log/1.json", added("A", 1, "1.50"));
    let (_running, api) = project.serve(&[]);
    project.put("log/2.json", added("A", 2, "1"));
    let row =
        eventually("the file", || Some(api.get("/tables/wallet/A?min_version=2")).filter(|row| row.status != 202))
            .is(200);
    assert_eq!(row["row"], json!({ "aggregate_id": "A", "version": 2, "balance": 2.5 }));
}

#[test]
fn openapi_describes_every_route_and_the_alarms_have_their_metrics() {
    let project = Project::new(ORDERS);
    let (_running, api) = project.serve(&[]);
    let paths = &api.get("/openapi.json").is(200)["paths"];
    let body = &paths["/orders"]["post"]["requestBody"]["content"]["application/json"]["schema"];
    assert_eq!(
        json!([body["required"], body["properties"]["items"]["items"]["required"]]),
        json!([["items"], ["sku", "qty", "price_cents"]])
    );
    let listed = [
        "/orders/{id}/pay",
        "/commands/order/cancel/{id}",
        "/finance/daily/{day}",
        "/tables/order_summary/{key1}",
        "/staleness",
    ];
    assert!(listed.iter().all(|path| paths[path].is_object()));
    for (path, methods) in paths.as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let answer = api.send(&method.to_uppercase(), &path.replace(['{', '}'], ""), "", "").unwrap();
            assert!(answer.status < 500 && !answer.text.contains("no_route"), "{path}: {answer:?}");
        }
    }
    let names = [
        "commands_total",
        "append_seconds_bucket",
        "conflicts_total",
        "outbox_backlog",
        "outbox_oldest_seconds",
        "outbox_dead_letters",
    ];
    assert_has(&api.get("/metrics").text, &names);
}

#[test]
fn a_log_that_has_gone_back_and_grown_again_is_refused_until_a_rebuild() {
    let project = Project::new(BANK);
    let serve_and_move = |args: &[&str], amounts: &[i64]| {
        let (running, api) = project.serve(args);
        let receipts: Vec<_> = amounts.iter().map(|amount| api.move_by("a", *amount).is(200)).collect();
        args.is_empty().then(|| api.account("a", receipts[amounts.len() - 1]["version"].as_i64().unwrap()));
        running.stop(0);
    };
    serve_and_move(&[], &[1]);
    project.sqlite().execute("VACUUM INTO ?", [project.path("backup").to_str()]).unwrap();
    serve_and_move(&[], &[10]);
    std::fs::remove_file(project.path("data/log.sqlite-wal")).ok();
    std::fs::rename(project.path("backup"), project.path("data/log.sqlite")).unwrap();
    serve_and_move(&["--role", "command"], &[100, 1000]);
    assert_has(&project.spawn(&mut project.serve_command(&[])).ends(1).error, &["no longer has event 2", "--rebuild"]);
    assert_eq!(project.serve(&["--rebuild"]).1.account("a", 3)["balance"], 1101.0);
}

#[test]
fn a_row_that_cannot_be_computed_is_not_the_default() {
    let project = Project::new(&format!("{ORDERS}[queries.order_events]"));
    let (running, api) = project.serve(&[]);
    let sell = |id: &str| {
        let items = json!([{ "sku": "a", "qty": 1, "price_cents": i64::MAX }]);
        api.post(&format!("/commands/order/place/{id}"), json!({ "items": items })).is(201);
        api.post(&format!("/orders/{id}/pay"), json!({ "amount_cents": i64::MAX })).is(200)
    };
    let last = ["a", "b", "c"].map(sell);
    let errors = api.all(&format!("/tables/foldline_errors?min_position={}", position(&last[2])));
    api.get(&format!("/finance/daily/{}", errors[0]["key"].as_str().unwrap())).fails(500, "uncomputable");
    api.get("/finance/daily/1999-12-31").is(200);
    running.stop(0);
    project.on_data("replay", &[]).exits(3);
}

#[test]
fn a_fenced_projector_commits_again_when_its_successor_has_gone() {
    let project = Project::new(BANK);
    let (first, api) = project.serve(&[]);
    drop(project.serve(&["--role", "projector"]));
    api.move_by("a", 1).is(200);
    eventually("the commit", || {
        (project.on_data("status", &["--json"]).json()["counts"]["applied"] == 1).then_some(())
    });
    assert_has(&first.log(), &["has taken the checkpoints over", "taking the checkpoints back"]);
    assert_eq!(api.account("a", 1)["moves"], 1);
}
