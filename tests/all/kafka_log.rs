//! What only a log in Kafka meets: partitions with writers of their own, and retention.

use serde_json::json;

use crate::support::assert_has;
use crate::support::bucket::setting;
use crate::support::kafka::Topic;
use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::service::{BANK, ORDERS, new_name, with_log};

fn on_topic(pipeline: &str, keys: &str) -> (Project, Topic) {
    let topic = Topic { brokers: setting("FOLDLINE_KAFKA"), name: new_name() };
    (
        Project::new(&with_log(pipeline, &format!("brokers = '{}'\ntopic = '{}'\n{keys}", topic.brokers, topic.name))),
        topic,
    )
}

#[test]
#[ignore = "needs Kafka"]
fn writers_share_the_partitions_redirect_and_take_over() {
    let (project, topic) = on_topic(ORDERS, "partitions = 2");
    let (_first, api) = project.serve(&["--partitions", "0"]);
    let (second, other) = project.serve(&["--partitions", "1", "--role", "command", "--data", "second"]);
    let order = |key: usize| json!({ "items": [{ "sku": "a", "qty": 1, "price_cents": 5 }], "idempotency_key": key.to_string() });
    let place = |api: &crate::support::service::Api, key| {
        eventually("a receipt", || api.post_anywhere("/orders", &order(key)).filter(|answer| answer.status != 503))
            .is(201)
    };
    let receipts: Vec<_> = (0..24).map(|key| place(&api, key)).collect();
    assert_eq!((0..24).map(|key| place(&other, key)).collect::<Vec<_>>(), receipts);
    assert!(
        (0..24).any(|key| api.post("/orders", order(key)).header("location").is_some_and(|url| url.contains(&other.0)))
    );
    let positions: String =
        receipts.iter().map(|own| format!("&min_position={}", own["position"].as_str().unwrap())).collect();
    assert_eq!(api.all(&format!("/tables/order_summary?limit=99{positions}")).len(), 24);
    api.post("/orders", json!({ "items": 1 })).fails(400, "invalid");

    drop(second);
    for (key, receipt) in receipts.iter().enumerate() {
        assert_eq!(
            eventually("the takeover", || Some(api.post("/orders", order(key))).filter(|own| own.status == 201))
                .is(201),
            *receipt
        );
    }
    assert_eq!((topic.messages().len(), api.all("/audit?outcome=invalid").len()), (24, 1));
    topic.grow_to(3);
    assert_has(
        &project.on_data("serve", &["--listen", "127.0.0.1:0"]).exits(1).error,
        &["has 3 partitions", "cannot change"],
    );
}

#[test]
#[ignore = "needs Kafka"]
fn an_aggregate_loads_after_retention_or_the_writer_refuses_to_start() {
    let (project, topic) = on_topic(&format!("{BANK}[service]\nsnapshot_every = 2"), "archive = 'archive'");
    let (running, api) = project.serve(&[]);
    let keyed = json!({ "amount": 10, "idempotency_key": "k" });
    let receipt = api.post("/accounts/a/moves", keyed.clone()).is(200);
    (0..3).for_each(|_| drop(api.move_by("a", 10).is(200)));
    running.stop(0);
    project.on_data("archive", &["--once"]).exits(0);
    topic.expire_before(0, -1);

    for (data, version) in [("data", 5), ("elsewhere", 6)] {
        let (running, api) = project.serve(&["--data", data]);
        assert_eq!(api.post("/accounts/a/moves", keyed.clone()).is(200), receipt);
        api.move_by("a", -41).fails(422, "refused");
        assert_eq!(api.move_by("a", -20).is(200)["version"], version);
        assert_eq!(api.account("a", version)["balance"], (6 - version) as f64 * 20.0);
        running.stop(0);
    }
    std::fs::remove_dir_all(project.path("archive")).unwrap();
    let refused = project.spawn(&mut project.serve_command(&["--role", "command", "--data", "empty"])).ends(1);
    assert_has(&refused.error, &["offsets 0 to", "commands need every event"]);
}

#[test]
#[ignore = "needs Kafka"]
fn an_audit_row_that_the_brokers_refuse_does_not_stop_the_commands() {
    let (project, topic) = on_topic(BANK, "");
    topic.beside(".audit.refused").create_with(1, &[("max.message.bytes", "4000")]);
    let (_running, api) = project.serve(&[]);
    let memo: String = (0..1000).map(|_| format!("{:x}", rand::random::<u64>())).collect();
    api.post("/accounts/a/moves", json!({ "amount": 0, "memo": memo })).fails(503, "failed");
    let audited = eventually("the row", || api.all("/audit?outcome=failed").pop());
    assert_eq!((api.move_by("a", 1).is(200)["version"].clone(), audited["stream_id"].clone()), (json!(1), json!("a")));
}
