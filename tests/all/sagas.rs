//! The marketplace's saga, against its payment service in another process.

use serde_json::json;

use crate::support::assert_has;
use crate::support::project::Project;
use crate::support::running::{Running, eventually};
use crate::support::sagas::{JOBS, MARKETPLACE, Market};
use crate::support::service::{Api, Kind, on_each_log};

on_each_log!(orders_are_confirmed_or_undone_and_a_rebuild_calls_nobody, runners_apart_from_the_commands_share_the_work);

fn stock(api: &Api, qty: i64) {
    api.post("/stock/tea", json!({ "qty": qty })).is(200);
}

fn orders_are_confirmed_or_undone_and_a_rebuild_calls_nobody(kind: Kind) {
    let market = Market::new(kind, MARKETPLACE, "20s", &[]);
    let (project, (running, api)) = (&market.project, market.project.serve(&[]));
    stock(&api, 10);
    api.place("good", 2, 900);
    api.place("greedy", 11, 900);
    api.place("poor", 3, 100_001);
    api.row_with("checkout", "good", "status", "completed");
    assert_eq!(
        api.row_with("orders", "greedy", "status", "cancelled")["reason"],
        "the step `reserve`: there is not enough stock"
    );
    ["greedy", "poor"].into_iter().for_each(|order| drop(api.row_with("checkout", order, "status", "compensated")));
    api.row_with("stock", "tea", "available", 8);
    assert_eq!(["good", "greedy", "poor"].map(|order| market.records(order).join(" ")), ["captured", "", "declined"]);
    assert_eq!(
        project.story("checkout", "good"),
        "Started StepStarted:reserve StepSucceeded:reserve StepStarted:charge StepSucceeded:charge \
         StepStarted:confirm StepSucceeded:confirm Completed"
    );
    assert_has(
        &project.story("checkout", "poor"),
        &["StepFailed:charge CompensationStarted:reserve CompensationSucceeded:reserve CompensationStarted:trigger \
           CompensationSucceeded:trigger Compensated"],
    );
    assert_eq!(api.get("/history/checkout/good").is(200)["events"][7]["state"]["status"], "completed");
    assert_eq!(api.all("/audit?stream_id=good&command=confirm")[0]["actor"], "saga:checkout");
    api.post("/commands/checkout/record/good", json!([])).fails(404, "no_route");
    api.post("/commands", json!({})).fails(404, "no_route");
    running.stop(0);

    // An order whose saga has not begun is work that only a live runner may do.
    let (running, api) = project.serve(&["--role", "command"]);
    api.place("waiting", 1, 100);
    running.stop(0);
    let requests = market.payments.get("/requests").text;
    assert_eq!(project.on_data("replay", &["--json", "--rebuild"]).exits(0).json()["breaks"], 0);
    project.on_data("rebuild", &[]).exits(0);
    project.on_data("replay", &["--into", "past", "--as-of", "2100-01-01T00:00:00Z"]).exits(0);
    project.on_data("verify", &[]).exits(0);
    project.on_data("history", &["checkout", "poor"]).exits(0);
    assert_eq!(project.on_data("sagas", &["--json"]).exits(0).json()["sagas"][0]["id"], "waiting");
    assert_eq!(market.payments.get("/requests").text, requests);
    let (_running, api) = project.serve(&[]);
    api.row_with("orders", "waiting", "status", "confirmed");
}

fn runners_apart_from_the_commands_share_the_work(kind: Kind) {
    const ORDERS: usize = 24;
    let market = Market::new(kind, MARKETPLACE, "20s", &["--no-deduplication"]);
    let (_commands, api) = market.project.serve(&["--role", "command,query"]);
    stock(&api, 1000);
    let runner = |share| market.project.serve(&["--role", "saga", "--share", share]);
    let mut runners = vec![runner("0/2"), runner("1/2")];
    runners[0].1.post("/stock/tea", json!({ "qty": 1 })).fails(421, "other_role");
    let place = |round: usize| {
        let orders: Vec<_> = (0..ORDERS).map(|order| format!("o{round}-{order}")).collect();
        orders.iter().for_each(|order| api.place(order, 1, 100));
        for order in &orders {
            api.row_with("checkout", order, "status", "completed");
            assert_eq!(market.records(order), ["captured"]);
        }
    };
    place(0);
    assert!(runners.iter().all(|runner| runner.1.metric("sagas_started_total") > 0.0));
    // It races both of the others.
    runners.push(runner("0/1"));
    place(1);
    runners.truncate(1);
    place(2);
    api.row_with("stock", "tea", "available", 1000 - 3 * ORDERS);
}

/// The charge is carried out only after the saga has given it up and cancelled the order.
fn charge_late(watch: &str) -> (Market, Running, Api) {
    let text = MARKETPLACE.replace("attempts = 6, first = \"250ms\" }", &format!("attempts = 1 }}\nwatch = '{watch}'"));
    let market = Market::new(Kind::Embedded, &text, "500ms", &["--hang", "1"]);
    let (running, api) = market.project.serve(&[]);
    stock(&api, 10);
    api.place("late", 4, 900);
    api.row_with("checkout", "late", "status", "compensated");
    api.row_with("stock", "tea", "available", 10);
    (market, running, api)
}

fn land_the_charge(market: &Market) {
    let shown = market.project.on_data("sagas", &["--json", "show", "checkout", "late"]).json();
    let is_intent = |own: &&serde_json::Value| own["event_type"] == "StepStarted" && own["payload"]["step"] == "charge";
    let intent = shown["events"].as_array().unwrap().iter().find(is_intent).unwrap();
    let key = format!("Idempotency-Key: {}\r\n", intent["payload"]["operation_id"].as_str().unwrap());
    market.switch(json!({}));
    market.payments.send("POST", "/charges", &key, r#"{"order_id":"late","amount_cents":900}"#).unwrap().is(200);
}

fn assert_one_refund_and_one_release(market: &Market, api: &Api) {
    let is_over = |story: &String| story.contains("CompensationSucceeded:charge CompensatedAgain");
    let story = eventually("the refund", || Some(market.project.story("checkout", "late")).filter(is_over));
    assert_has(&story, &["OutcomeUnknown:charge AttemptFailed:charge StepFailed:charge", "SucceededLate:charge"]);
    eventually("the end", || Some(()).filter(|()| market.project.on_data("sagas", &["--json"]).json()["open"] == 0));
    assert_eq!(market.records("late"), ["captured", "refunded"]);
    assert_eq!(api.all("/audit?command=release").len(), 1);
    api.row_with("orders", "late", "status", "cancelled");
    api.row_with("stock", "tea", "available", 10);
}

#[test]
fn a_charge_that_times_out_then_succeeds_and_says_so_twice_is_refunded_once() {
    // By the time that the charge lands, the saga no longer looks for it.
    let (market, running, api) = charge_late("1ms");
    eventually("the last look", || market.project.story("checkout", "late").ends_with("Watched:charge").then_some(()));
    land_the_charge(&market);
    for _ in 0..2 {
        api.post("/commands/checkout/charge/late", json!({ "status": "captured" })).is(200);
    }
    assert_one_refund_and_one_release(&market, &api);
    running.stop(0);
    market.project.on_data("replay", &["--rebuild"]).exits(0);
}

#[test]
fn a_late_charge_that_nobody_reports_is_found_also_after_a_restart() {
    let (market, running, _) = charge_late("1h");
    drop(running);
    land_the_charge(&market);
    let (_running, api) = market.project.serve(&[]);
    assert_one_refund_and_one_release(&market, &api);
}

#[test]
fn a_lost_reply_is_looked_up_and_without_that_the_double_charge_is_a_break() {
    let market = Market::new(Kind::Embedded, MARKETPLACE, "1s", &["--lose-reply", "1", "--no-deduplication"]);
    let (running, api) = market.project.serve(&[]);
    stock(&api, 10);
    api.place("asked", 1, 900);
    api.row_with("checkout", "asked", "status", "completed");
    assert_has(
        &market.project.story("checkout", "asked"),
        &["StepStarted:charge OutcomeUnknown:charge", "StepSucceeded:charge"],
    );
    assert_eq!(market.records("asked"), ["captured"]);

    market.switch(json!({ "garble": 1, "no_deduplication": true, "no_look_up": true }));
    api.place("twice", 1, 900);
    api.row_with("checkout", "twice", "status", "compensated");
    assert_eq!(market.records("twice"), ["captured"; 6]);
    assert!(api.metric("saga_retries_total") == 5.0 && api.metric("saga_ambiguous_outcomes_total") >= 7.0);
    drop(running);
    market.project.on_data("replay", &["--rebuild"]).exits(3);
    let breaks = market.project.table("foldline_breaks").join("\n");
    assert_has(&breaks, &["double_charges|twice|", "money|twice|unexpected"]);
    assert!(!breaks.contains("asked"), "{breaks}");
}

const NOTE: &str =
    "[[sagas.s.steps]]\nname = 'NAME'\ncommand = 'job.note'\nid = 'aggregate_id'\nfields.note = \"'NAME'\"\n";
const GATE: &str = "[sagas.s]\non = 'job.Opened'\nid = 'aggregate_id'\n[[sagas.s.steps]]\nname = 'go'\nwait = true\n";

fn steps(names: &[&str]) -> String {
    names.iter().fold(format!("{JOBS}{GATE}"), |text, name| text + &NOTE.replace("NAME", name))
}

#[test]
fn sagas_in_flight_keep_their_steps_and_older_events_start_none() {
    let project = Project::new(JOBS);
    let (running, api) = project.serve(&["--role", "command"]);
    api.open("ancient", "x");
    running.stop(0);
    project.write("pipeline.toml", steps(&["a", "b"]));
    let (running, api) = project.serve(&[]);
    for job in ["first", "second", "third"] {
        api.open(job, "x");
        api.row_with("s", job, "status", "waiting");
    }
    running.stop(0);
    let finish = |api: &Api, job: &str, notes: &str| {
        api.post(&format!("/commands/s/go/{job}"), json!({})).is(200);
        api.row_with("s", job, "status", "completed");
        api.row_with("job", job, "notes", notes);
    };

    // No rebuild is asked for.
    project.write("pipeline.toml", steps(&["c", "b", "a"]) + "retired = true\n");
    let (running, api) = project.serve(&[]);
    finish(&api, "first", "a b ");
    api.open("new", "x");
    api.row_with("s", "new", "status", "waiting");
    finish(&api, "new", "c b ");
    running.stop(0);

    let changes = [
        ("second", steps(&["b"]), "it does not fit the step `a`: the pipeline file no longer has it"),
        ("third", steps(&["a", "b"]).replace("\"'b'\"", "'payload.what'"), "`b`: it has not stored `payload.what`"),
    ];
    for (job, pipeline, reason) in changes {
        project.write("pipeline.toml", pipeline);
        let (running, api) = project.serve(&[]);
        api.post(&format!("/commands/s/go/{job}"), json!({})).is(200);
        assert_has(api.row_with("s", job, "status", "parked")["reason"].as_str().unwrap(), &[reason]);
        api.row_with("job", job, "notes", "");
        running.stop(0);
    }
    project.write("pipeline.toml", steps(&["a", "b"]));
    project.write("data/sagas.agenda", "damaged\n");
    let (_running, api) = project.serve(&[]);
    ["second", "third"].into_iter().for_each(|job| drop(api.row_with("job", job, "notes", "a b ")));
    api.get("/tables/s/ancient").fails(404, "not_found");
}

#[test]
fn mistakes_in_sagas_are_named() {
    let step = |rest: &str| format!("{GATE}[[sagas.s.steps]]\nname = 'x'\n{rest}\n");
    let (note, call) = ("command = 'job.note'\nid = 'saga_id'\nfields.note = 'failure'", "call = 'p'");
    for (text, words) in [
        (GATE.replace("job.Opened", "job.Opend"), "did you mean `Opened`?"),
        (GATE.replace("job.Opened", "Opened"), "needs an aggregate's name in front"),
        (GATE.replace("job.Opened", "s.Started"), "set itself off"),
        (GATE.replace("sagas.s", "sagas.job"), "the name `job` is taken"),
        (GATE.replace("'go'", "'retry'"), "the name `retry` is taken"),
        (GATE.replace("'go'", "\"g'o\""), "cannot name a saga, a reaction or a step"),
        (step(""), "neither sends a command nor calls a provider"),
        (step("command = 'job.note'\nid = 'saga_id'"), "the command needs the field `note`"),
        (step("command = 's.record'\nid = 'saga_id'"), "unknown command `record`"),
        (step(&format!("{note}\npath = '/x'")), "unknown key `path`"),
        (step(&format!("{note}\npivot = true\ncompensate.{call}")), "from the pivot on, no step is compensated"),
        (step("call = 'q'"), "unknown provider `q`"),
        (step(&format!("{call}\npath = '/a/{{payload.wat}}'")), "did you mean `what`?"),
        (step(&format!("{call}\npath = '/a/{{saga_id'")), "has no closing"),
        (step(&format!("{call}\nheaders.Idempotency-Key = 'saga_id'")), "sets the header Idempotency-Key itself"),
        (step(&format!("{call}\nbody.n = 'x.n'\nresult.n = 'int'")), "unknown"),
        (step("sleep = '0s'"), "from 1ms to 3650d"),
        (step("lock = 'saga_id'"), "`expires` is missing"),
        ("[providers.q]\nurl = 'https://me:hush-hush@example.com'".into(), "no user or password"),
        ("[reactions.r]\non = 'job.Noted'\ncall = 'p'\ncompensate.call = 'p'".into(), "unknown key `compensate`"),
        ("[sagas]\ns = 3".into(), "must be a table"),
    ] {
        let project = Project::new(&format!("{JOBS}[providers.p]\nurl = 'http://127.0.0.1:1'\n{text}"));
        let error = project.run(&["check", "pipeline.toml"]).exits(1).error;
        assert_has(&error, &[words]);
        assert!(!error.contains("hush-hush"), "{error}");
    }
}
