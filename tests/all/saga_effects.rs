//! What a saga sends to a provider, and what it makes of each kind of answer.

use std::collections::HashSet;

use serde_json::json;

use crate::support::assert_has;
use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::sagas::{Heard, Provider};
use crate::support::service::{Kind, on_each_log, with_log};

on_each_log!(a_compensation_that_keeps_failing_parks_the_saga_for_a_person);

const SAGA: &str = "[sagas.s]\non = 'job.Opened'\nid = 'aggregate_id'\n";
const RETRY: &str = "retry = { attempts = 3, first = '1ms' }\n";

fn call(name: &str, rest: &str) -> String {
    format!("[[sagas.s.steps]]\nname = '{name}'\ncall = 'p'\npath = '/{name}/{{saga_id}}'\n{RETRY}{rest}\n")
}

fn undo(name: &str) -> String {
    format!("compensate = {{ call = 'p', path = '/un{name}/{{saga_id}}', {} }}\n", RETRY.trim())
}

/// The status that ends the request's path, where that starts with `word`.
fn status_asked_for(heard: &Heard, word: &str) -> Option<(u16, String)> {
    Some((heard.line.split_once(word)?.1.parse().ok()?, String::new()))
}

#[test]
fn only_what_may_pass_is_tried_again_and_doubt_is_asked_about_first() {
    let provider = Provider::new(|heard| status_asked_for(heard, "POST /do/").unwrap_or((404, String::new())));
    let step = call("do", &format!("status = '/ask/{{saga_id}}'\nwatch = '1h'\ntimeout = '1h'\n{}", undo("do")));
    let project = Project::new(&provider.pipeline(&format!("{SAGA}{step}")));
    let (_running, api) = project.serve(&[]);
    let cases = [
        ("204", "POST"),
        ("401", "POST"),
        ("422", "POST"),
        ("429", "POST POST POST"),
        ("503", "POST POST POST"),
        ("500", "POST GET POST GET POST GET"),
        ("000", "POST GET POST GET POST GET"),
        ("501", "POST GET"),
        ("307", "POST GET"),
    ];
    for (status, methods) in cases {
        api.open(status, "x");
        let row = api.row_with("s", status, "status", if status == "204" { "completed" } else { "compensated" });
        let lines = provider.lines(status);
        assert_eq!(lines.iter().map(|line| line.split(' ').next().unwrap()).collect::<Vec<_>>().join(" "), methods);
        // Only what is in doubt is watched for.
        assert_eq!(row["due_at"].is_null(), !methods.contains("GET"), "{row}");
    }
    assert!(provider.lines("moved").is_empty() && provider.lines("undo").is_empty());
    let key = |own: Heard| own.headers.into_iter().find(|header| header.starts_with("idempotency-key: "));
    let mut keys: Vec<_> = provider.heard().into_iter().filter_map(key).collect();
    keys.dedup();
    assert_eq!(keys.len(), cases.len());
}

#[test]
fn values_stay_values_and_secrets_stay_out_of_the_log() {
    let provider =
        Provider::new(|_| (200, r#"{"ref": "a/b", "fee": 9007199254740993.01, "token": "hush-hush"}"#.into()));
    let first = r#"[[sagas.s.steps]]
name = "first"
call = "p"
path = "/things/{payload.what}?q={payload.what}"
headers.X-What = "payload.what"
body = { What = "payload.what", amount = "payload.amount" }
result = { ref = "text", fee = "decimal(38,2)" }
[[sagas.s.steps]]
name = "second"
call = "p"
method = "put"
path = "/refs/{first.ref}"
body.total = "first.fee + payload.amount"
"#;
    let project = Project::new(&provider.pipeline(&format!("{SAGA}{first}")));
    let (running, api) = project.serve(&[]);
    api.post("/commands/job/open/j", json!({ "what": "../a?b#c&é\r\nX: 1%", "amount": "0.01" })).is(200);
    api.row_with("s", "j", "status", "completed");
    let (heard, escaped) = (provider.heard(), "..%2Fa%3Fb%23c%26%C3%A9%0D%0AX%3A%201%25");
    assert_eq!(heard[0].line, format!("POST /things/{escaped}?q={escaped}"));
    assert_has(
        &heard[0].headers.join("\n"),
        &["x-what: ../a?b#c&%C3%A9%0D%0AX: 1%25", "authorization: Bearer hush-hush"],
    );
    assert_eq!(heard[0].body, r#"{"What":"../a?b#c&é\r\nX: 1%","amount":0.01}"#);
    assert_eq!([&heard[1].line, &heard[1].body], ["PUT /refs/a%2Fb", r#"{"total":9007199254740993.02}"#]);

    api.open("dots", "..");
    assert_has(
        api.row_with("s", "dots", "status", "compensated")["reason"].as_str().unwrap(),
        &["cannot be a part of a path"],
    );
    assert_eq!(provider.heard().len(), 2);
    api.post("/commands/job/open/large", json!({ "what": "x".repeat(70_000) })).fails(422, "refused");
    let error = running.stop(0).error;
    for file in project.files("data") {
        let bytes = std::fs::read(project.path("data").join(&file)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("hush-hush") && !error.contains("hush-hush"), "{file}");
    }
}

fn a_compensation_that_keeps_failing_parks_the_saga_for_a_person(kind: Kind) {
    let fail = |heard: &Heard| match () {
        _ if heard.line.contains("/c/") => (422, String::new()),
        _ if heard.line.contains("/unb/") => (503, String::new()),
        _ => (200, String::new()),
    };
    let (provider, steps) =
        (Provider::new(fail), [call("a", &undo("a")), call("b", &undo("b")), call("c", "")].concat());
    let project = Project::new(&kind.keep(&provider.pipeline(&format!("{SAGA}{steps}"))));
    let (running, api) = project.serve(&[]);
    for job in ["again", "done", "closed"] {
        api.open(job, "x");
        assert_eq!(api.row_with("s", job, "status", "parked")["reason"], "the compensation of `b`: `p` answered 503");
    }
    eventually("the alarm", || Some(()).filter(|()| api.get("/ready").text.contains("the saga s")));
    eventually("the metric", || Some(()).filter(|()| api.metric("sagas_stuck") == 3.0));
    assert!(api.metric("sagas_in_flight") == 3.0 && api.metric("saga_step_oldest_seconds") > 0.0);
    api.get("/health").is(200);
    assert_has(
        &project.on_data("sagas", &[]).exits(3).out,
        &["3 are open, 3 parked", "s done  parked at b", "answered 503"],
    );
    assert!(provider.lines("/una/").is_empty());

    let resolve =
        |job, outcome| project.on_data("sagas", &["resolve", "s", job, "--as", outcome, "--reason", "by phone"]);
    assert_has(&resolve("done", "failed").exits(1).error, &["cannot be turned back"]);
    resolve("done", "succeeded").exits(0);
    resolve("closed", "closed").exits(0);
    assert_has(&resolve("closed", "closed").exits(1).error, &["it is not parked"]);
    provider.answer_with(|_| (200, String::new()));
    assert_eq!(project.on_data("sagas", &["retry", "s", "--json"]).exits(0).json(), json!({ "retried": ["again"] }));
    for (job, status, calls) in [
        ("again", "compensated", "a b c unb unb unb unb una"),
        ("done", "compensated", "a b c unb unb unb una"),
        ("closed", "resolved", "a b c unb unb unb"),
    ] {
        api.row_with("s", job, "status", status);
        let lines = provider.lines(job);
        assert_eq!(lines.iter().map(|line| line.split('/').nth(1).unwrap()).collect::<Vec<_>>().join(" "), calls);
    }
    eventually("the alarm's end", || Some(()).filter(|()| api.get("/ready").status == 200));
    running.stop(0);
}

#[test]
fn past_the_pivot_it_only_goes_forward_and_a_pivot_in_doubt_is_not_turned_back() {
    let provider = Provider::new(|heard| match heard.line.as_str() {
        "POST /c/past" => (422, String::new()),
        line if line.starts_with("POST /b/doubt") => (0, String::new()),
        _ => (200, String::new()),
    });
    let steps = [call("a", &undo("a")), call("b", "pivot = true"), call("c", "")].concat();
    let tokens =
        "[[service.tokens]]\nactor = 'clerk'\ntoken = 'clerk-0123456789abcdef'\nscopes = ['read', 'command']\n";
    let project = Project::new(&provider.pipeline(&format!("{SAGA}{steps}")));
    let (running, api) = project.serve(&[]);
    for job in ["past", "doubt", "doubt2"] {
        api.open(job, "x");
        assert_eq!(api.row_with("s", job, "status", "parked")["is_reversible"], job != "past");
    }
    assert_has(api.row_with("s", "doubt", "step", "b")["reason"].as_str().unwrap(), &["may have taken effect"]);
    assert!(provider.lines("/una/").is_empty());
    let resolve = |job, outcome| {
        api.post(&format!("/commands/s/resolve/{job}"), json!({ "outcome": outcome, "reason": "asked" }))
    };
    resolve("past", "failed").fails(422, "refused");
    resolve("doubt", "failed").is(200);
    api.row_with("s", "doubt", "status", "compensated");
    assert_eq!(provider.lines("/una/"), ["POST /una/doubt"]);

    // The provider's word settles a doubt, unless it comes after the turn.
    api.post("/commands/s/b/doubt2", json!({})).is(200);
    api.row_with("s", "doubt2", "status", "completed");
    api.post("/commands/s/b/doubt", json!({})).is(200);
    assert_has(
        api.row_with("s", "doubt", "status", "parked")["reason"].as_str().unwrap(),
        &["its pivot has succeeded"],
    );
    running.stop(0);

    project.write("pipeline.toml", project.read("pipeline.toml") + tokens);
    let (_running, api) = project.serve(&[]);
    let clerk = "Authorization: Bearer clerk-0123456789abcdef\r\n";
    api.send("POST", "/commands/s/retry/past", clerk, "").unwrap().fails(403, "denied");
}

#[test]
fn a_runner_that_is_killed_during_a_call_leaves_it_in_doubt_and_not_repeated() {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let provider = Provider::new(move |heard| {
        let _ = heard.line.starts_with("POST").then(|| released.recv());
        (200, String::new())
    });
    let project = Project::new(&provider.pipeline(&format!("{SAGA}{}", call("do", "status = '/ask'\ntimeout = '3s'"))));
    let (running, api) = project.serve(&[]);
    api.open("j", "x");
    eventually("the call", || provider.heard().pop());
    drop((running, release));
    let (_running, api) = project.serve(&[]);
    api.row_with("s", "j", "status", "completed");
    assert_eq!(provider.lines("/do/"), ["POST /do/j"]);
    assert_has(&project.story("s", "j"), &["StepStarted:do OutcomeUnknown:do", "StepSucceeded:do Completed"]);
}

#[test]
fn no_refusal_hides_a_doubt_and_no_answer_passes_for_a_refund() {
    let mut is_first = true;
    let provider = Provider::new(move |heard| {
        let key = heard.headers.iter().find_map(|header| header.strip_prefix("idempotency-key: ")).unwrap_or_default();
        match heard.line.as_str() {
            "POST /b/j" => (if std::mem::take(&mut is_first) { 0 } else { 409 }, String::new()),
            "GET /ask" => (404, String::new()),
            _ => (200, json!({ "key": key, "state": "failed" }).to_string()),
        }
    });
    let refund = "compensate = { call = 'p', result.state = 'text', require = \"result.state = 'done'\" }";
    let steps = [
        call("a", &format!("result.key = 'text'\nrequire = 'result.key = operation_id'\n{refund}")),
        call("b", &format!("status = '/ask'\nmay_be_refused = true\n{}", undo("b"))),
    ];
    let broken =
        "[reactions.r]\non = 's.StepFailed'\nwhen = 'CAST(payload.reason AS INT) > 0'\ncall = 'p'\npath = '/r'\n";
    let told = "[reactions.told]\non = 's.CompensationSucceeded'\ncommand = 'job.note'\nid = 'state.subject'\nfields.note = 'payload.step'\n";
    let project = Project::new(&provider.pipeline(&format!("{SAGA}{}{broken}{told}", steps.concat())));
    let (_running, api) = project.serve(&[]);
    api.open("j", "x");
    let row = api.row_with("s", "j", "status", "parked");
    assert_eq!(row["failure"], "the step `b`: `p` answered 409");
    assert_eq!(row["reason"], "the compensation of `a`: the answer does not meet `require`");
    api.post("/commands/s/resolve/j", json!({ "outcome": "succeeded", "reason": "by hand" })).is(200);
    assert!(!api.row_with("s", "j", "status", "compensated")["due_at"].is_null());
    api.row_with("job", "j", "notes", "a ");

    let parked =
        eventually("the dead letter", || api.all("/tables/r?limit=1").pop().filter(|row| row["status"] == "parked"));
    assert_has(parked["reason"].as_str().unwrap(), &["its trigger cannot be read"]);
    assert!(provider.lines("/r").is_empty());
}

#[test]
fn a_person_gives_the_result_and_a_restored_log_repeats_the_same_keys() {
    let provider = Provider::new(|_| (200, "{}".into()));
    let note = "[[sagas.s.steps]]\nname = 'note'\ncommand = 'job.note'\nid = 'aggregate_id'\nfields.note = 'pay.ref'\n";
    let hook = |name, on| format!("[reactions.{name}]\non = '{on}'\ncall = 'p'\npath = '/hook/{name}'\n");
    let rest = [
        SAGA,
        &call("pay", "result.ref = 'text'\npivot = true"),
        note,
        &hook("x", "s.Completed"),
        &hook("y", "job.Noted"),
    ];
    let project = Project::new(&with_log(&provider.pipeline(&rest.concat()), "archive = 'archive'"));
    let (running, api) = project.serve(&[]);
    api.open("j", "x");
    api.row_with("s", "j", "status", "parked");
    running.stop(0);
    project.on_data("archive", &["--once"]).exits(0);
    project.run(&["restore", "pipeline.toml", "--data", "restored"]).exits(0);

    for (data, hooks) in [("data", 2), ("restored", 4)] {
        let (running, api) = project.serve(&["--data", data]);
        let resolve = |result: &[&str]| {
            let words = [
                "sagas",
                "pipeline.toml",
                "--data",
                data,
                "resolve",
                "s",
                "j",
                "--as",
                "succeeded",
                "--reason",
                "seen",
            ];
            project.run(&[&words, result].concat())
        };
        assert_has(&resolve(&[]).exits(1).error, &["the step has a result"]);
        resolve(&["--result", "{}"]).exits(0);
        api.row_with("s", "j", "reason", "the step `pay`: it was resolved, but the answer has no valid `ref`");
        resolve(&["--result", r#"{"ref": "R1"}"#]).exits(0);
        api.row_with("job", "j", "notes", "R1 ");
        eventually("the hooks", || (provider.lines("/hook/").len() == hooks).then_some(()));
        running.stop(0);
    }
    let hooks = provider.heard().into_iter().filter(|own| own.line.contains("/hook/")).flat_map(|own| own.headers);
    assert_eq!(hooks.filter(|header| header.starts_with("idempotency-key")).collect::<HashSet<_>>().len(), 2);
}
