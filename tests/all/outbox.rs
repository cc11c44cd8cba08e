//! The relay: order, leases, outages and dead letters.

use std::sync::{Arc, Mutex};

use foldline::{Patience, Plan};
use foldline_commands::relay::{Publisher, Relay, Setback};
use foldline_commands::{Logs, Meters};
use foldline_stores::log::{Event, LogError};
use rdkafka::Message;
use serde_json::{Value, json};

use crate::support::kafka::{Broker, Topic};
use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::service::{BANK, Kind, with_log};
use crate::support::{assert_has, sorted};

fn with_outbox(kind: Kind, brokers: &str, topic: &str) -> String {
    format!("{}[outbox]\nbrokers = '{brokers}'\ntopic = '{topic}'\nattempts = 2\nlease = '500ms'\n", kind.keep(BANK))
}

/// A broker cannot be made to fail exactly once. Each of `setbacks` meets the next batch that has `a`'s first event.
struct Flaky {
    setbacks: Vec<Setback>,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Publisher for Flaky {
    fn publish(&mut self, events: &[&Event]) -> Result<(), Setback> {
        let names = events.iter().map(|event| format!("{}{}", event.stream.id, event.version));
        let setback = self.setbacks.pop_if(|_| names.clone().any(|name| name == "a1"));
        self.seen.lock().unwrap().extend(names.filter(|name| setback.is_none() || !name.starts_with('a')));
        setback.map_or(Ok(()), Err)
    }
}

#[test]
fn an_event_that_fails_once_is_still_seen_before_the_next_of_its_aggregate() {
    let outage = || Setback::Outage(LogError::Failed { log: "Kafka".into(), cause: "down".into(), may_pass: true });
    let refusal = || Setback::Refused("not now".into());
    for setbacks in [vec![outage()], vec![refusal()], vec![refusal(), refusal()], (0..9).map(|_| outage()).collect()] {
        let project = Project::new(&with_outbox(Kind::Embedded, "127.0.0.1:1", "unused"));
        let (_running, api) = project.serve(&["--role", "command"]);
        ["a", "a", "b"].iter().for_each(|account| drop(api.move_by(account, 1).is(200)));
        let options = foldline_plan::Options { data: Some(project.path("data")), ..Default::default() };
        let plan = Arc::new(Plan::load_with(&project.path("pipeline.toml"), &options).unwrap());
        let (logs, seen) = (Logs::open(&plan, false).unwrap(), Arc::default());
        let (flaky, outbox) = (Flaky { setbacks, seen: Arc::clone(&seen) }, plan.service.outbox.as_ref().unwrap());
        let mut relay = Relay::new(logs.table().unwrap(), flaky, outbox, &Meters::default(), &Patience::default());
        while relay.round().is_err() {
            assert_eq!(logs.table().unwrap().backlog().unwrap().events, 3);
        }
        let mut seen = seen.lock().unwrap().clone();
        assert!(seen.contains(&"b1".into()));
        seen.retain(|name| name != "b1");
        assert_eq!((seen, logs.table().unwrap().backlog().unwrap().events), (vec!["a1".into(), "a2".into()], 0));
    }
}

/// The events in the order in which they are first seen. One that comes again must be the same.
fn first_seen(topic: &Topic) -> Vec<String> {
    let mut seen: Vec<(String, Value)> = Vec::new();
    for message in topic.messages() {
        let event: Value = serde_json::from_slice(message.payload().unwrap()).unwrap();
        let name = format!("{}{}", std::str::from_utf8(message.key().unwrap()).unwrap(), event["version"]);
        match seen.iter().find(|earlier| earlier.0 == name) {
            Some((_, earlier)) => assert_eq!(*earlier, event),
            None => seen.push((name, event)),
        }
    }
    seen.into_iter().map(|own| own.0).collect()
}

fn until_backlog(project: &Project, wanted: [i64; 3]) -> Value {
    let is_wanted =
        |state: &Value| json!(["events", "dead", "held"].map(|name| &state["backlog"][name])) == json!(wanted);
    eventually("the backlog", || Some(project.on_data("outbox", &["--json"]).json()).filter(is_wanted))
}

#[test]
#[ignore = "needs Kafka and PostgreSQL"]
fn what_was_committed_before_a_kill_is_dispatched_and_a_replay_changes_nothing() {
    for kind in [Kind::Embedded, Kind::Postgres] {
        let topic = Topic::new(1);
        let project = Project::new(&with_outbox(kind, &topic.brokers, &topic.name));
        let (commands, api) = project.serve(&["--role", "command"]);
        ["a", "a", "b"].iter().for_each(|account| drop(api.move_by(account, 1).is(200)));
        eventually("the metric", || {
            (api.metric("outbox_backlog") == 3.0 && api.metric("outbox_oldest_seconds") > 0.0).then_some(())
        });
        drop(commands);

        let (first, _) = project.serve(&["--role", "relay"]);
        until_backlog(&project, [0, 0, 0]);
        let (_second, api) = project.serve(&["--role", "command,relay"]);
        api.move_by("a", 1).is(200);
        until_backlog(&project, [0, 0, 0]);
        drop(first);
        api.move_by("b", 1).is(200);
        until_backlog(&project, [0, 0, 0]);
        assert!(api.metric("outbox_published_total") >= 1.0);
        assert_has(&project.on_data("outbox", &["--from", "1"]).exits(0).out, &["5 events"]);
        until_backlog(&project, [0, 0, 0]);
        assert_eq!(first_seen(&topic), ["a1", "a2", "b1", "a3", "b2"]);

        let rules =
            &BANK[BANK.find("[aggregates.account]").unwrap()..BANK.find("[aggregates.account.commands").unwrap()];
        let reader = Project::new(&format!(
            "name = 'reader'\nsinks.lake = {{ type = 'parquet', url = 'out' }}\n{rules}[sources.log]\n{}",
            topic.source()
        ));
        let [deliveries, applied, duplicates, ..] = reader.replay(0).counts();
        assert!(deliveries >= 10 && (applied, duplicates) == (5, deliveries - 5));
        assert_eq!(sorted(reader.table("account")), ["a|3|3.00|3", "b|2|2.00|2"]);
    }
}

#[test]
#[ignore = "needs Kafka and PostgreSQL"]
fn a_dead_letter_holds_its_own_aggregate_alone_until_an_operator_decides() {
    for kind in [Kind::Embedded, Kind::Postgres] {
        let (roomy, narrow) = (Topic::new(1), Topic::new(1).beside(".narrow"));
        narrow.create_with(1, &[("max.message.bytes", "4000")]);
        let text = with_outbox(kind, &narrow.brokers, &narrow.name);
        let project = Project::new(&text);
        let (_commands, api) = project.serve(&["--role", "command"]);
        for (account, size) in [("a", 1), ("a", 1000), ("b", 1), ("a", 1), ("c", 1000), ("c", 1), ("b", 1)] {
            let memo: String = (0..size).map(|_| format!("{:x}", rand::random::<u64>())).collect();
            api.post(&format!("/accounts/{account}/moves"), json!({ "amount": 1, "memo": memo })).is(200);
        }
        let (relay, _) = project.serve(&["--role", "relay"]);
        let letters = until_backlog(&project, [4, 2, 2])["dead_letters"].clone();
        assert_eq!(first_seen(&narrow), ["a1", "b1", "b2"]);
        assert_has(&project.on_data("outbox", &[]).exits(3).out, &["account a version 2", "too large"]);
        eventually("the alarm", || {
            (api.metric("outbox_dead_letters") == 2.0 && api.get("/ready").status == 503).then_some(())
        });

        project.on_data("outbox", &["--discard", "1"]).exits(1);
        project.on_data("outbox", &["--discard", &letters[1]["seq"].to_string()]).exits(0);
        until_backlog(&project, [2, 1, 1]);
        assert_eq!(first_seen(&narrow), ["a1", "b1", "b2", "c2"]);
        relay.stop(0);
        project.write("pipeline.toml", text.replace(&narrow.name, &roomy.name));
        let _relay = project.serve(&["--role", "relay"]);
        project.on_data("outbox", &["--replay"]).exits(0);
        until_backlog(&project, [0, 0, 0]);
        assert_eq!(first_seen(&roomy), ["a2", "a3"]);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn an_outage_of_the_brokers_is_no_poison_and_doubles_no_command() {
    let broker = Broker::start();
    let topic = Topic::at(&broker.address(), 1);
    let relayed = Project::new(&with_outbox(Kind::Embedded, &topic.brokers, &topic.name));
    let direct = Project::new(&with_log(BANK, &format!("brokers = '{}'\ntopic = 'log'", topic.brokers)));
    let ((mut relay, api), (_writer, on_kafka)) = (relayed.serve(&[]), direct.serve(&[]));
    [&api, &on_kafka].iter().for_each(|api| drop(api.move_by("a", 1).is(200)));
    until_backlog(&relayed, [0, 0, 0]);

    broker.tell("kill");
    ["a", "b", "a"].iter().for_each(|account| drop(api.move_by(account, 1).is(200)));
    let keyed = || on_kafka.post("/accounts/a/moves", json!({ "amount": 1, "idempotency_key": "k" }));
    assert!([503, 504].contains(&keyed().status));
    relay.until("the trouble", |status| status["troubles"].to_string().contains("the outbox"));
    until_backlog(&relayed, [3, 0, 0]);
    eventually("ill health", || (on_kafka.get("/health").status == 503).then_some(()));

    broker.tell("start");
    until_backlog(&relayed, [0, 0, 0]);
    assert_eq!(first_seen(&topic), ["a1", "a2", "b1", "a3"]);
    assert_eq!(eventually("a receipt", || Some(keyed()).filter(|answer| answer.status == 200)).is(200)["version"], 2);
    assert_eq!(on_kafka.account("a", 2)["moves"], 2);
}
