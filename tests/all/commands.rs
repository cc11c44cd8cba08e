//! Commands, as a client sends them.

use serde_json::{Value, json};

use crate::support::project::{Project, Ran, parquet_rows};
use crate::support::running::eventually;
use crate::support::service::{Api, BANK, Kind, ORDERS, on_each_log};
use crate::support::{assert_has, sorted};

on_each_log!(the_example_serves_orders, one_id_has_one_meaning_also_after_a_restart);

fn order() -> Value {
    json!({ "items": [{ "sku": "tea", "qty": 2, "price_cents": 450 }, { "sku": "pot", "qty": 1, "price_cents": 3000 }] })
}

fn the_example_serves_orders(kind: Kind) {
    let project = Project::new(&kind.keep(ORDERS));
    let (running, api) = project.serve(&[]);
    let placed = api.post("/orders", order()).is(201);
    let path = format!("/orders/{}", placed["order_id"].as_str().unwrap());
    let send = |action: &str, body| api.post(&format!("{path}/{action}"), body);
    let item = json!({ "sku": "cup", "qty": 4, "price_cents": 25 });
    assert_eq!((&placed["version"], &send("items", item.clone()).is(200)["version"]), (&json!(1), &json!(2)));

    assert_eq!(send("pay", json!({ "amount_cents": 1 })).fails(422, "refused"), "the amount is not the order's total");
    assert_eq!(send("pay", json!({ "amount_cents": 4000, "expected_version": 1 })).is(409)["current_version"], 2);
    api.send("POST", &format!("{path}/cancel"), "If-Match: \"3\"\r\n", "").unwrap().fails(409, "version_conflict");
    api.post("/orders/nothing/cancel", json!({})).fails(404, "not_found");
    api.post("/orders", json!({ "items": [] })).fails(422, "refused");
    send("pay", json!({ "amount_cents": 4000, "idempotency_key": "k", "expected_version": 2 })).is(200);
    send("items", item).fails(422, "refused");
    let row =
        eventually("the payment", || Some(api.get(&format!("{path}?min_version=3"))).filter(|row| row.status != 202));
    assert_eq!(row.header("etag"), Some("\"3\""));
    let row = row.is(200);
    assert_eq!(
        json!([row["order_id"], row["status"], row["total_cents"], row["item_count"]]),
        json!([placed["order_id"], "paid", 4000, 7])
    );

    let position = send("cancel", json!({})).is(200)["position"].as_str().unwrap().to_string();
    let days = api.all(&format!("/tables/finance_daily?min_position={position}"));
    let total = |column: &str| {
        let of_day = |day: &Value| {
            api.get(&format!("/finance/daily/{}", day["day"].as_str().unwrap())).is(200)[column].as_i64().unwrap()
        };
        days.iter().map(of_day).sum::<i64>()
    };
    assert_eq!([total("gross_cents"), total("refunds_cents")], [4000, 4000]);
    assert_eq!(api.get("/finance/daily/1999-12-31").is(200)["gross_cents"], 0);
    api.get("/finance/daily/yesterday").fails(400, "invalid");
    api.get("/orders/nothing").fails(404, "not_found");
    let lag = eventually("no lag", || Some(api.get("/staleness").is(200)).filter(|lag| lag["lag_events"] == 0));
    assert!(
        lag["write_head_seq"] == lag["projection_seq"]
            && lag["write_head_seq"].as_i64() >= Some(4)
            && lag["lag_ms"] == 0
    );
    running.stop(0);
    assert_eq!(project.on_data("replay", &["--json", "--rebuild"]).exits(0).counts(), [4, 4, 0, 0, 0, 0]);
}

fn one_id_has_one_meaning_also_after_a_restart(kind: Kind) {
    let project = Project::new(&kind.keep(ORDERS));
    let (running, api) = project.serve(&[]);
    let place = |api: &Api, body: &str| api.send("POST", "/orders", "Idempotency-Key: x\r\n", body).unwrap();
    let body = r#"{"customer_id": "c", "items": [{"sku": "tea", "qty": 2, "price_cents": 450}]}"#;
    let placed: Vec<_> = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| place(&api, body).is(201))).map(|own| own.join().unwrap())
    })
    .into();
    assert!(placed.iter().all(|receipt| *receipt == placed[0]));
    let path = format!("/orders/{}", placed[0]["order_id"].as_str().unwrap());
    let pay =
        |api: &Api, cents| api.post(&format!("{path}/pay"), json!({ "amount_cents": cents, "idempotency_key": "y" }));
    pay(&api, 1).fails(422, "refused");
    let paid = pay(&api, 900).is(200);
    api.post(&format!("{path}/cancel"), json!({})).is(200);
    drop(running);

    let (_running, api) = project.serve(&[]);
    let again =
        place(&api, r#" {"items":[{"price_cents":450.0,"QTY":"2","sku":"tea"}],"currency":null,"customer_id":"c"}"#);
    assert_eq!(
        (again.is(201), again.header("idempotent-replayed"), pay(&api, 900).is(200)),
        (placed[0].clone(), Some("true"), paid)
    );
    place(&api, &body.replace("450", "451")).fails(409, "key_reused");
    pay(&api, 901).fails(409, "key_reused");
    api.post(&format!("{path}/cancel"), json!({ "idempotency_key": "y" })).fails(409, "key_reused");
    assert_eq!(api.all("/audit?outcome=accepted").len(), 3);
}

#[test]
fn malformed_input_is_named_and_appends_nothing() {
    let project = Project::new(ORDERS);
    let (_running, api) = project.serve(&[]);
    let item = |members: &str| format!(r#"{{"items": [{{"sku": "a", "price_cents": 1, {members}}}]}}"#);
    for (headers, body, words) in [
        ("", "{\"items\": ".to_string(), "not JSON"),
        ("", "[]".into(), "a JSON object"),
        ("", String::new(), "items is missing"),
        ("", r#"{"items": {}}"#.into(), "items must be an array"),
        ("", r#"{"items": [null]}"#.into(), "items[0] must be an object"),
        ("", r#"{"items": [], "expectedVersion": 1}"#.into(), "\"expectedVersion\" is not a field"),
        ("", r#"{"items": [], "customer_id": 7}"#.into(), "customer_id must be a string"),
        ("", item(r#""qty": null"#), "items[0].qty is missing"),
        ("", item(r#""qty": 1.5"#), "qty"),
        ("", item(r#""qty": 9223372036854775808"#), "qty"),
        ("", item(r#""qty": 1, "qty": 2"#), "twice"),
        ("", "[".repeat(10_000), "recursion limit"),
        ("If-Match: soon\r\n", item(r#""qty": 1"#), "If-Match"),
        ("If-Match: 1\r\n", r#"{"items": [], "expected_version": 2}"#.into(), "different expected versions"),
        ("Idempotency-Key: a\r\n", r#"{"items": [], "idempotency_key": "b"}"#.into(), "different idempotency keys"),
        ("", r#"{"items": [], "idempotency_key": ""}"#.into(), "1 to 256 bytes"),
    ] {
        assert_has(&api.send("POST", "/orders", headers, &body).unwrap().fails(400, "invalid"), &[words]);
    }
    api.post("/commands/order/place/a%00b", order()).fails(400, "invalid");
    api.post("/orders", json!({ "items": [], "customer_id": "x".repeat(300_000) })).fails(413, "too_large");
    let overflow = json!({ "items": [{ "sku": "a", "qty": i64::MAX, "price_cents": 2 }] });
    assert_has(&api.post("/orders", overflow).fails(422, "refused"), &["OrderPlaced", "total_cents"]);
    assert_eq!(api.get("/orders").header("allow"), Some("POST"));
    assert_eq!(api.get("/staleness").is(200)["write_head_seq"], 0);
    assert_eq!(api.all("/audit?class=refused").len(), 19);

    api.send("POST", "/commands/order/place/a%2Fb%20%C3%A9", "", &format!("\u{feff}{}\r\n", order())).unwrap().is(201);
    assert_eq!(api.post("/commands/order/place/a%2Fb%20%C3%A9", order()).is(409)["current_version"], 1);
    assert_eq!(api.get("/orders/a%2Fb%20%C3%A9?min_version=1&fallback=log").is(200)["order_id"], "a/b é");
}

#[test]
fn a_command_is_exact_cannot_write_poison_and_may_emit_several_events() {
    let project = Project::new(BANK);
    let (_running, api) = project.serve(&[]);
    for amount in ["9007199254740993.01", "0.01"] {
        api.send("POST", "/accounts/a/moves", "", &format!("{{\"amount\": {amount}}}")).unwrap().is(200);
    }
    api.account("a", 2);
    assert_has(&api.get("/accounts/a").text, &["\"balance\":9007199254740993.02,"]);
    api.send("POST", "/accounts/a/moves", "", r#"{"amount": 0.001}"#).unwrap().fails(400, "invalid");
    api.send("POST", "/accounts/a/moves", "If-None-Match: *\r\n", r#"{"amount": 1}"#)
        .unwrap()
        .fails(409, "version_conflict");
    assert_has(&api.move_by("b", -1).fails(422, "refused"), &["the rule of Moved"]);

    assert_eq!(api.post("/commands/account/close/a", json!({})).is(200)["version"], 4);
    eventually("the deletion", || {
        Some(api.get("/accounts/a?min_version=4&wait_ms=50")).filter(|row| row.status != 202)
    })
    .fails(404, "not_found");
    api.post("/commands/account/close/a", json!({})).fails(404, "not_found");
    assert_eq!(api.move_by("a", 5).is(200)["version"], 5);
    assert_eq!(api.account("a", 5)["moves"], 1);
    assert_eq!(api.all("/tables/foldline_rejects?limit=1"), [] as [Value; 0]);
}

#[test]
fn a_snapshot_does_not_outlive_its_fold_nor_count_when_damaged() {
    for mode in ["inline", "background"] {
        let text = format!("{BANK}[service]\nsnapshot_every = 1\nsnapshots = '{mode}'");
        let project = Project::new(&text);
        let snapshot = |version: i64| {
            let look =
                || project.sqlite().query_row("SELECT 1 FROM snapshots WHERE version = ?", [version], |_| Ok(())).ok();
            eventually("the snapshot", look)
        };
        let move_alone = |amount, version| {
            let (_running, api) = project.serve(&["--role", "command"]);
            assert_eq!(api.move_by("a", amount).is(200)["version"], version);
            snapshot(version);
            api.get("/accounts/a?fallback=log").is(200)["balance"].as_f64().unwrap()
        };
        assert_eq!(move_alone(10, 1), 10.0);
        project.write(
            "pipeline.toml",
            text.replace("balance = \"state.balance + payload", "balance = \"state.balance + 2 * payload"),
        );
        assert_eq!(move_alone(1, 2), 22.0);
        project
            .sqlite()
            .execute("UPDATE snapshots SET state = substr(state, 1, 36) || 'Z' || substr(state, 38)", [])
            .unwrap();
        assert_eq!(move_alone(1, 3), 24.0);
        // A sound snapshot is used: the events before it are not read again.
        project.sqlite().execute_batch("DROP TRIGGER events_stay; UPDATE events SET payload = '{}'").unwrap();
        assert_eq!(move_alone(1, 4), 26.0);
        project.sqlite().execute("DELETE FROM snapshots", []).unwrap();
        let (_running, api) = project.serve(&["--role", "command"]);
        assert_has(&api.move_by("a", 1).fails(500, "unfoldable"), &["version 1"]);
        api.move_by("b", 1).is(200);
    }
}

#[test]
fn a_full_queue_is_refused_at_once() {
    let project = Project::new(&format!("{BANK}[service]\nqueue = 2"));
    let ((_running, api), lock) = (project.serve(&["--role", "command"]), project.sqlite());
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let sent: Vec<_> =
        (0..3).map(|_| api.begin("POST", "/accounts/a/moves", "", r#"{"amount": 1}"#).unwrap()).collect();
    eventually("the refusal", || api.get("/metrics").text.contains("overloaded").then_some(()));
    drop(lock);
    let mut answers: Vec<_> = sent.into_iter().map(|stream| Api::finish(stream).unwrap()).collect();
    answers.sort_by_key(|answer| answer.status);
    assert_eq!((answers[1].status, answers[2].header("retry-after")), (200, Some("1")));
    answers[2].fails(429, "overloaded");
}

#[test]
fn every_outcome_is_audited_without_secrets_and_only_retention_purges() {
    let text =
        format!("{BANK}[[service.tokens]]\nactor = 'teller'\ntoken = '0123456789abcdef'\nscopes = ['command']\n");
    let project = Project::new(&text);
    let (running, api) = project.serve(&[]);
    let headers = "Authorization: Bearer 0123456789abcdef\r\nX-Correlation-Id: flow\r\nX-Causation-Id: cause\r\n";
    let send = |path: &str, body: &str| api.send("POST", path, headers, body).unwrap();
    let first = send("/accounts/a/moves", r#"{"amount": 5, "pin": 493817265}"#).is(200);
    send("/accounts/a/moves", r#"{"amount": 0, "pin": 493817265}"#).fails(422, "refused");
    assert!(!send("/accounts/a/moves", r#"{"amount": 5, "pin": "x493817265"}"#).fails(400, "invalid").contains("4938"));
    send("/commands/account/close/a", "").is(200);
    let log = running.stop(0).error;
    let stored = project
        .files("data")
        .iter()
        .flat_map(|file| std::fs::read(project.path("data").join(file)).unwrap())
        .collect::<Vec<_>>();
    assert!(!format!("{log}{}", String::from_utf8_lossy(&stored)).contains("493817265"));

    let rows =
        |ran: Ran| ran.exits(0).out.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let all = rows(project.on_data("audit", &["--json"]));
    let brief = |row: &Value| json!([row["class"], row["outcome"], row["first_version"], row["last_version"]]);
    let expected = json!([
        ["accepted", "accepted", 1, 1],
        ["refused", "refused", null, null],
        ["refused", "invalid", null, null],
        ["closings", "accepted", 2, 3]
    ]);
    assert_eq!(all.iter().map(brief).collect::<Value>(), expected);
    let links = ["command_id", "actor", "correlation_id", "causation_id"];
    assert_eq!(json!(links.map(|name| &all[0][name])), json!([first["command_id"], "teller", "flow", "cause"]));
    assert_eq!(all[0]["request"], json!({ "amount": 5.0, "pin": "[redacted]" }));
    let metadata: String =
        project.sqlite().query_row("SELECT metadata FROM events WHERE version = 1", [], |row| row.get(0)).unwrap();
    assert!(links.iter().all(|name| serde_json::from_str::<Value>(&metadata).unwrap()[name] == all[0][name]));

    project.on_data("audit", &["class=refused", "since=2020-01-01", "--export", "audit.parquet"]).exits(0);
    assert_eq!(parquet_rows(std::fs::read(project.path("audit.parquet")).unwrap()).len(), 2);
    project.on_data("audit", &["--export", "audit.parquet"]).exits(1);
    assert_has(&project.on_data("audit", &["colour=red"]).exits(1).error, &["stream_id"]);
    for statement in
        ["DELETE FROM audit", "UPDATE audit SET actor = 'x'", "DELETE FROM events", "UPDATE events SET version = 9"]
    {
        assert_has(&project.sqlite().execute(statement, []).unwrap_err().to_string(), &["append-only"]);
    }
    project.write("pipeline.toml", text + "[audit.retention]\nrefused = '1ms'\nclosings = '7d'");
    let _serving = project.serve(&[]);
    let classes = || {
        sorted(
            rows(project.on_data("audit", &["--json"]))
                .iter()
                .map(|row| row["class"].as_str().unwrap().into())
                .collect(),
        )
    };
    eventually("the purge", || (classes() == ["accepted", "closings", "purges"]).then_some(()));
}

#[test]
fn it_is_safe_by_default() {
    let project = Project::new(BANK);
    assert_has(
        &project.on_data("serve", &["--listen", "0.0.0.0:0"]).exits(1).error,
        &["not a loopback address", "tokens"],
    );
    let (running, api) = project.serve(&[]);
    let post = |api: &Api, headers: &str| api.send("POST", "/accounts/a/moves", headers, r#"{"amount": 1}"#).unwrap();
    for foreign in [
        "Origin: https://example.org\r\n",
        "Origin: null\r\n",
        "Sec-Fetch-Site: same-site\r\n",
        "Host: example.org\r\n",
    ] {
        post(&api, foreign).fails(403, "denied");
    }
    api.send("GET", "/tables/account", "Host: example.org:80\r\n", "").unwrap().fails(403, "denied");
    assert_eq!(post(&api, &format!("Origin: http://{}\r\n", api.0)).is(200)["version"], 1);
    drop(running);

    let token = |scope: &str| {
        format!("[[service.tokens]]\nactor = '{scope}'\ntoken = 'a-token-that-may-{scope}'\nscopes = '{scope}'\n")
    };
    project.write("pipeline.toml", BANK.to_string() + &["read", "command", "admin"].map(token).concat());
    let (running, api) = project.serve(&[]);
    let statuses = ["nothing", "read", "command", "admin"].map(|scope| {
        let header = format!("Authorization: bearer a-token-that-may-{scope}\r\n");
        let get = |path| api.send("GET", path, &header, "").unwrap().status;
        [
            post(&api, &header).status,
            get("/accounts/a"),
            get("/metrics"),
            get("/audit"),
            get("/tables/foldline_rejects"),
        ]
    });
    assert_eq!(statuses, [[401; 5], [403, 200, 200, 403, 403], [200, 403, 403, 403, 403], [200; 5]]);
    assert_eq!(post(&api, "").header("www-authenticate"), Some("Bearer"));
    assert!(!running.stop(0).error.contains("a-token"));
    assert_has(&project.on_data("audit", &["outcome=denied"]).exits(0).out, &["by read"]);
}

#[test]
fn mistakes_in_commands_and_routes_are_named() {
    for (old, new, words) in [
        ("emit = \"Moved\"", "emit = \"Move\"", "did you mean `Moved`?"),
        ("command.amount <> 0", "command.amout <> 0", "amout"),
        (", payload.amount = \"0.01\"", "", "nothing gives the event's field `amount`"),
        ("sensitive = [\"pin\"]", "sensitive = [\"pan\"]", "unknown column `pan`"),
        ("/accounts/{id}/moves", "/accounts/moves", "needs one parameter"),
        ("/accounts/{id}/moves", "/tables/{id}", "would hide"),
        ("route = \"/accounts/{id}\"", "route = \"/accounts/{id}/{day}\"", "first columns of the table's key"),
        ("route = \"/accounts/{id}\"", "refuse = \"break\"", "no reconciliation reads"),
        ("type = \"log\"", "type = \"files\"\nurl = \"events\"", "of type \"log\""),
        ("type = \"log\"", "type = \"log\"\nfilter = \"true\"", "cannot be set where commands write"),
        ("type = \"log\"", "type = \"log\"\nurl = \"mysql://me:hunter2-secret@host\"", "not a PostgreSQL URL"),
        ("[queries.account]", "[audit.retention]\nclosing = \"1d\"\n[queries.account]", "did you mean `closings`?"),
        (
            "[queries.account]",
            "[service]\ntokens = { actor = 'a', token = 'hunter2-secret', scopes = 'read' }\n[queries.account]",
            "at least 16",
        ),
        ("[queries.account]", "[queries.acount]", "did you mean `account`?"),
    ] {
        let error = Project::new(&BANK.replace(old, new)).run(&["check", "pipeline.toml"]).exits(1).error;
        assert_has(&error, &[words]);
        assert!(!error.contains("hunter2"));
    }
    assert_has(&Project::new(BANK).on_data("replay", &[]).exits(1).error, &["there is no log"]);
}

#[test]
fn a_load_is_the_same_for_a_seed_and_its_totals_are_the_service_s() {
    let run = |seed: &str| {
        let project = Project::new(ORDERS);
        let (_running, api) = project.serve(&[]);
        let options = [
            "--rate",
            "0",
            "--commands",
            "1500",
            "--orders",
            "20",
            "--hot-share",
            "0.2",
            "--stale-share",
            "0.05",
            "--json",
        ];
        let report = project
            .run(&[&["load", &format!("http://{}", api.0), "--seed", seed], &options[..]].concat())
            .exits(0)
            .json();
        assert!(report["stale"].as_u64() > Some(0) && report["command_ms"]["count"] == 1500);
        let table =
            |name: &str| api.all(&format!("/tables/{name}?min_position={}", report["position"].as_str().unwrap()));
        let sum = |rows: &[Value], column: &str| rows.iter().map(|row| row[column].as_i64().unwrap()).sum::<i64>();
        let orders = table("order_summary");
        assert_eq!(
            json!([sum(&orders, "version"), sum(&table("finance_daily"), "gross_cents")]),
            json!([report["accepted"], report["paid_cents"]])
        );
        sorted(
            orders.iter().map(|row| json!([row["version"], row["status"], row["total_cents"]]).to_string()).collect(),
        )
    };
    let first = run("1");
    assert!(first == run("1") && first != run("2"));
}

/// `FOLDLINE_WRITE_FIXTURES=1` makes the file of a new format. That of a released one must never change.
#[test]
fn logs_of_every_format_still_open() {
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/log-1.sqlite");
    let text = format!("{BANK}[service]\nsnapshot_every = 1");
    let keyed = |api: &Api| api.post("/accounts/a/moves", json!({ "amount": 7, "memo": "é", "idempotency_key": "k" }));
    if std::env::var_os("FOLDLINE_WRITE_FIXTURES").is_some() {
        let project = Project::new(&text);
        keyed(&project.serve(&[]).1).is(200);
        project.sqlite().execute("VACUUM INTO ?", [fixture.to_str()]).unwrap();
    }
    // A wider type does not make a request another one.
    let project = Project::new(&text.replace("decimal(38,2)", "decimal(38,4)"));
    project.write("data/log.sqlite", std::fs::read(fixture).unwrap());
    let (running, api) = project.serve(&[]);
    assert_eq!(keyed(&api).header("idempotent-replayed"), Some("true"));
    assert_eq!(
        (api.move_by("a", -7).is(200)["version"].clone(), api.account("a", 2)["balance"].clone()),
        (json!(2), json!(0.0))
    );
    assert_eq!(api.all("/audit?stream_id=a").len(), 3);
    drop(running);
    project.sqlite().execute("UPDATE foldline SET value = '2' WHERE name = 'format'", []).unwrap();
    assert_has(&project.on_data("serve", &["--listen", "127.0.0.1:0"]).exits(1).error, &["newer than this program"]);
}
