//! Choreography.

use serde_json::json;

use crate::support::assert_has;
use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::sagas::{Market, Provider};
use crate::support::service::{Kind, on_each_log};

on_each_log!(reactions_keep_each_aggregates_order_behind_a_dead_letter);

const HOOKS: &str = r#"
[reactions.opened]
on = "job.Opened"
call = "p"
path = "/{aggregate_id}/{version}"
retry = { attempts = 2, first = "1ms" }
[reactions.noted]
on = "job.Noted"
when = "payload.note <> 'quiet'"
call = "p"
path = "/{aggregate_id}/{version}"
[reactions.echo]
on = "job.Opened"
when = "payload.what = 'echo'"
command = "job.note"
id = "aggregate_id"
fields.note = "'echoed'"
"#;

fn reactions_keep_each_aggregates_order_behind_a_dead_letter(kind: Kind) {
    let provider = Provider::new(|heard| (if heard.line == "POST /a/1" { 503 } else { 202 }, String::new()));
    let project = Project::new(&kind.keep(&provider.pipeline(HOOKS)));
    let (running, api) = project.serve(&[]);
    for job in ["a", "b"] {
        api.open(job, "echo");
        // Another target is not held up.
        api.row_with("job", job, "notes", "echoed ");
        for note in ["x", "quiet", "y"] {
            api.post(&format!("/commands/job/note/{job}"), json!({ "note": note })).is(200);
        }
    }
    let listed = || project.on_data("sagas", &["--json"]).json();
    let open =
        eventually("the dead letter", || Some(listed()).filter(|own| own["open"] == 4 && own["counts"]["parked"] == 1));
    assert_eq!(json!([open["sagas"][0]["saga"], open["sagas"][1]["status"]]), json!(["opened", "held"]));
    assert_eq!(provider.lines("/b/"), ["POST /b/1", "POST /b/2", "POST /b/3", "POST /b/5"]);
    running.stop(0);

    provider.answer_with(|_| (200, String::new()));
    let (_running, api) = project.serve(&[]);
    eventually("the alarm", || Some(()).filter(|()| api.get("/ready").text.contains("the reaction opened")));
    assert_eq!(provider.lines("/a/"), ["POST /a/1"; 2]);
    project.on_data("sagas", &["retry", "opened"]).exits(0);
    eventually("the end", || Some(listed()).filter(|own| own["open"] == 0));
    assert_eq!(provider.lines("/a/")[2..], ["POST /a/1", "POST /a/2", "POST /a/3", "POST /a/5"]);
    assert_has(
        &project.story("opened", open["sagas"][0]["id"].as_str().unwrap()),
        &["Parked:send Resumed StepStarted:send"],
    );
}

#[test]
fn the_marketplace_comes_to_the_same_ends_by_choreography() {
    let pipeline = include_str!("../../configs/marketplace-choreography.toml");
    let market = Market::new(Kind::Embedded, pipeline, "20s", &[]);
    let (running, api) = market.project.serve(&[]);
    api.post("/stock/tea", json!({ "qty": 10 })).is(200);
    for (order, qty, cents, status) in
        [("good", 2, 900, "confirmed"), ("greedy", 11, 900, "cancelled"), ("poor", 3, 100_001, "cancelled")]
    {
        api.place(order, qty, cents);
        api.row_with("orders", order, "status", status);
    }
    running.stop(0);

    // The customer cancels after the charge was set off.
    let whole = market.project.read("pipeline.toml");
    market.project.write("pipeline.toml", whole.replace("\"/charges\"", "\"/nowhere\""));
    let (running, api) = market.project.serve(&[]);
    api.place("fickle", 1, 900);
    eventually("the dead letter", || Some(()).filter(|()| market.project.on_data("sagas", &[]).code == 3));
    api.post("/orders/fickle/cancel", json!({})).is(200);
    running.stop(0);
    market.project.write("pipeline.toml", whole);
    let (running, api) = market.project.serve(&[]);
    market.project.on_data("sagas", &["retry", "charge"]).exits(0);
    eventually("the end", || Some(()).filter(|()| market.project.on_data("sagas", &["--json"]).json()["open"] == 0));
    assert_eq!(market.records("fickle"), ["captured", "refunded"]);
    api.row_with("stock", "tea", "available", 8);
    running.stop(0);
    market.project.on_data("replay", &["--rebuild"]).exits(0);
}
