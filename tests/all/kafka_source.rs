//! The `kafka` source against a real broker. Run them with `scripts/services cargo test --release -- --ignored`.

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use crate::repairs::with_wrong_upcaster;
use crate::support::assert_has;
use crate::support::bucket::{Bucket, setting};
use crate::support::kafka::{Broker, TIMEOUT, Topic};
use crate::support::project::{Project, Ran, added};

#[test]
#[ignore = "needs Kafka"]
fn a_late_commit_is_not_skipped_and_a_tombstone_is() {
    let topic = Topic::new(1);
    let (project, events) =
        (Project::new(&topic.wallets()), [added("A", 1, "1"), added("A", 3, "100"), added("B", 1, "5")]);
    let tombstone = BaseRecord::to(&topic.name).key("A");
    topic.send_records(
        &topic.producer(&[]),
        [topic.record(0, &events[0]), tombstone, topic.record(0, &events[1]), topic.record(0, &events[2])],
    );
    assert_eq!(project.start().stop(3).counts(), [4, 2, 0, 1, 0, 1]);
    assert!(project.table("wallet")[0] == "A|1|1.00" && project.table("foldline_gaps")[0].starts_with("wallet|A|2|1|"));

    let mut running = project.start();
    topic.send(0, &[added("A", 2, "10")]);
    assert_eq!(running.until_delivered(5)["latency_ms"]["count"], 1);
    running.stop(0);
    assert_eq!(project.table("wallet"), ["A|3|111.00", "B|1|5.00"]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_replay_ends_after_an_aborted_transaction_and_before_an_open_one() {
    let topic = Topic::new(1);
    let (project, producer) = (Project::new(&topic.wallets()), topic.producer(&[("transactional.id", &topic.name)]));
    producer.init_transactions(TIMEOUT).unwrap();
    let begin = |version, amount| {
        producer.begin_transaction().unwrap();
        topic.send_records(&producer, [topic.record(0, &added("A", version, amount))]);
    };
    begin(1, "1");
    producer.commit_transaction(TIMEOUT).unwrap();
    begin(2, "666");
    producer.abort_transaction(TIMEOUT).unwrap();
    begin(2, "10");
    assert_eq!(project.replay(0).counts(), [1, 1, 0, 0, 0, 0]);
    assert_eq!(project.operate("status", &["--json"]).json()["sources"][0]["events"], 0);
    crate::support::running::eventually("the open transaction in the status", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        project.run(&["replay", "pipeline.toml"]).exits(0);
        project.operate("status", &[]).out.contains("open transaction").then_some(())
    });
    producer.commit_transaction(TIMEOUT).unwrap();
    begin(3, "666");
    producer.abort_transaction(TIMEOUT).unwrap();
    crate::support::running::eventually("the markers", || {
        (project.replay(0).counts()[0] == 2 && project.manifest().sources[0].offsets[&topic.name].next == [8])
            .then_some(())
    });
    assert_eq!(project.table("wallet"), ["A|2|11.00"]);

    let (consumer, mut asked): (BaseConsumer, _) =
        (topic.config().set("group.id", "foldline.wallets").create().unwrap(), TopicPartitionList::new());
    asked.add_partition(&topic.name, 0);
    assert_eq!(
        consumer.committed_offsets(asked, TIMEOUT).unwrap().elements()[0].offset(),
        Offset::Offset(8),
        "lag monitors see no lag"
    );
}

#[test]
#[ignore = "needs Kafka"]
fn a_recreated_topic_is_refused_by_name() {
    let topic = Topic::new(1);
    let project = Project::new(&topic.wallets());
    let recreate = || {
        topic.delete();
        topic.create(1);
        topic.send(0, &["C", "D", "E", "F"].map(|wallet| added(wallet, 1, "1")));
    };
    topic.send(0, &[added("A", 1, "1"), added("B", 1, "1")]);
    project.replay(0);
    recreate();
    assert_has(&project.replay(1).error, &[&topic.name, "created again", "--rebuild"]);
    project.operate("replay", &["--rebuild"]).exits(0);
    assert_eq!(project.table("wallet").len(), 4);

    let running = project.start();
    recreate();
    topic.send(0, &[added("G", 1, "1")]);
    assert_has(&running.ends(1).error, &[&topic.name]);
    assert_eq!(project.table("wallet").len(), 4);
}

#[test]
#[ignore = "needs Kafka"]
fn no_partition_is_forgotten() {
    let topic = Topic::new(2);
    let project = Project::new(&topic.wallets());
    topic.send(0, &[added("A", 1, "1")]);
    for _ in 0..3 {
        project.start().stop(0);
    }
    topic.grow_to(3);
    (0..3).for_each(|partition| topic.send(partition, &[added(&format!("P{partition}"), 1, "1")]));
    let mut running = project.start();
    topic.grow_to(4);
    (0..4).for_each(|partition| topic.send(partition, &[added(&format!("Q{partition}"), 1, "1")]));
    running.until_delivered(8);
    assert_eq!(running.stop(0).counts(), [8, 8, 0, 0, 0, 0]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_redrive_upcasts_the_original_message_again() {
    let topic = Topic::new(1);
    let ([wrong, mended], events) = with_wrong_upcaster(&topic.wallets());
    let project = Project::new(&wrong);
    topic.send(0, &events);
    project.replay(3);
    assert_has(&project.table("foldline_rejects")[0], &[&format!("|{}/0:1|{}|", topic.name, events[1].trim_end())]);
    project.write("pipeline.toml", mended);
    for _ in 0..2 {
        project.operate("redrive", &[]).exits(0);
    }
    assert_eq!((project.replay(0).counts(), project.table("wallet")), ([3, 3, 0, 0, 0, 0], vec!["A|3|111.00".into()]));

    topic.send(0, &[added("B", 2, "1").replace("\"version\"", "\"schema_version\":2,\"version\"")]);
    project.replay(3);
    project.operate("skip", &["wallet", "B", "1", "--reason", "lost"]).exits(0);
    project.replay(0);
    topic.send(0, &[added("B", 1, "7").replace("\"version\"", "\"schema_version\":2,\"version\"")]);
    project.replay(3);
    project.assert_durable(3);
}

#[test]
#[ignore = "needs Kafka"]
fn the_envelope_reads_keys_headers_and_places_in_every_compression() {
    let topic = Topic::new(2);
    let envelope = r#"[sources.log.envelope]
aggregate_id = "key"
version = "offset + 1"
event_type = "headers['Type']"
occurred_at = "timestamp"
lane = "partition"
own = "value.key"
payload = "*"
[views]
seen = "SELECT version, occurred_at, lane, own FROM wallet_events"
"#;
    let project = Project::new(&(topic.wallets() + envelope));
    let headers = || {
        [("type", "no"), ("Type", "no"), ("Type", "Added")]
            .into_iter()
            .fold(OwnedHeaders::new(), |headers, (key, value)| headers.insert(Header { key, value: Some(value) }))
    };
    let value = format!(r#"{{"amount": 1, "key": "mine", "filler": "{}"}}"#, "x".repeat(2000));
    for compression in ["none", "gzip", "snappy", "lz4", "zstd"] {
        topic.send_records(
            &topic.producer(&[("compression.type", compression)]),
            [topic.record(1, &value).key("A").headers(headers()).timestamp(86_400_001)],
        );
    }
    topic.send_records(&topic.producer(&[]), [topic.record(1, "{\"amount\": 2").key("A").headers(headers())]);
    project.replay(3);
    assert_eq!(
        (project.table("wallet"), &*project.table("seen")[0]),
        (vec!["A|5|5.00".into()], "1|1970-01-02T00:00:00.001Z|1|mine")
    );

    let reject = project.operate("rejects", &["--json"]).exits(0).json();
    let raw = reject["raw"].as_str().unwrap();
    assert!(
        reject["reason"] == "poison" && raw.starts_with(r#"{"key":"A","headers":[{"name":"type","value":"no"}"#),
        "{reject}"
    );
    project
        .write("fix", raw.replace(": 2\"", ": 2}\""))
        .operate("redrive", &[reject["id"].as_str().unwrap(), "--record", "fix"])
        .exits(0);
    project.replay(0);
    assert_eq!(project.table("wallet"), ["A|6|7.00"]);
}

#[test]
#[ignore = "needs Kafka"]
fn tls_scram_and_iam_work_and_a_refusal_shows_no_secret() {
    let (topic, bucket) = (Topic::new(1), Bucket::new());
    topic.send(0, &[added("A", 1, "1")]);
    let scram = "security.protocol = 'SASL_SSL', sasl.username = 'foldline', sasl.password = '${SECRET}', sasl.mechanism = 'SCRAM-SHA-";
    for (listener, properties) in [
        ("TLS", "'security.protocol' = 'SSL'".to_string()),
        ("SCRAM", format!("{scram}256'")),
        ("SCRAM", format!("{scram}512'")),
        ("IAM", "'sasl.mechanism' = 'AWS_MSK_IAM'".into()),
    ] {
        let brokers = setting(&format!("FOLDLINE_KAFKA_{listener}"));
        let properties =
            format!("properties = {{ {properties}, 'ssl.ca.location' = '{}' }}\n", setting("FOLDLINE_KAFKA_CA"));
        let sink = format!(
            "sinks.out = {{ type = 'kafka', brokers = '{brokers}', tables = ['wallet'], topic = '{}.out', {} }}\n",
            topic.name,
            properties.trim_end()
        );
        let project = Project::new(
            &(sink + &topic.wallets().replace(&topic.brokers, &brokers) + &properties)
                .replace("\"wallets\"", &format!("'{}'", topic.name)),
        );
        let run = |command: &str, secret: &str| {
            let mut command = bucket.command(&project, &[command, "pipeline.toml"]);
            command.env("FOLDLINE_LOG", "trace").env("AWS_SESSION_TOKEN", "a/session+token=");
            Ran::of(command.env("SECRET", secret).env("AWS_SECRET_ACCESS_KEY", secret))
        };
        run("replay", "foldline-dummy").exits(0);
        assert_eq!((project.table("wallet"), topic.beside(".out").last_values().len()), (vec!["A|1|1.00".into()], 1));
        if listener != "TLS" {
            let error = run("run", "not-the-secret").exits(1).error;
            assert!(
                error.to_lowercase().contains("authentication")
                    && !error.contains("not-the-secret")
                    && !error.contains("session+token"),
                "{error}"
            );
        }
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_wrong_topic_or_envelope_is_named() {
    let topic = Topic::new(1);
    assert_has(
        &Project::new(&topic.beside("x").wallets()).operate("run", &[]).exits(1).error,
        &["there is no topic", &topic.name],
    );
    topic.send(0, &[added("A", 1, "1").replace("aggregate_id", "stream")]);
    assert_has(&Project::new(&topic.wallets()).replay(1).error, &["no column `aggregate_id`", "stream"]);
}

#[test]
#[ignore = "needs Kafka"]
fn an_outage_of_the_brokers_is_waited_out() {
    let broker = Broker::start();
    let topic = Topic::at(&broker.address(), 1);
    let sink = format!(
        "sinks.out = {{ type = 'kafka', brokers = '{}', tables = ['wallet'], topic = '{}.out' }}\n",
        topic.brokers, topic.name
    );
    let files = "[sources.more]\ntype = 'files'\nurl = 'more'\npoll_interval = '20ms'";
    let project = Project::new(&(sink + &topic.wallets().replace("[\"log\"]", "['log', 'more']") + files));
    topic.send(0, &[added("A", 1, "1")]);
    let mut running = project.start();

    broker.tell("kill");
    project.put("more/a.json", added("B", 1, "1"));
    assert_has(
        &running.until("the trouble", |status| status["ready"] == false)["troubles"].to_string(),
        &[&topic.brokers],
    );
    assert_eq!((running.get("/ready").unwrap().0, running.get("/health").unwrap().0), (503, 200));
    broker.tell("start");
    topic.send(0, &[added("A", 2, "1")]);
    running.until_delivered(3);
    assert_eq!(topic.beside(".out").last_values().len(), 2);

    // A run that is told to stop during an outage gives up, and the next one makes that good.
    broker.tell("kill");
    project.put("more/b.json", added("C", 1, "1"));
    running.until("the late commit", |status| status["troubles"].to_string().contains("the commit"));
    running.stop(1);
    broker.tell("start");
    assert_eq!((project.start().stop(0).counts(), topic.beside(".out").last_values().len()), ([4, 4, 0, 0, 0, 0], 3));
}

#[test]
#[ignore = "needs Kafka"]
fn a_rebuild_takes_two_sources_in_the_order_in_which_they_were_read() {
    let (first, second) = (Topic::new(1), Topic::new(1));
    let text = first.wallets().replace("[\"log\"]", "['old', 'log', 'other']").replace("50ms", "0ms");
    let project = Project::new(&format!(
        "{text}[sources.old]\ntype = 'files'\nurl = 'old'\n[sources.other]\n{}",
        second.source()
    ));
    second.send(0, &[format!("\u{feff}{}", added("A", 1, "5"))]);
    project.write("old/a.json", added("B", 1, "1")).replay(0);
    first.send(0, &[added("A", 1, "900")]);
    project.operate("replay", &["--rebuild"]).exits(3);
    assert_eq!(project.table("wallet")[0], "A|1|5.00", "what had not been read comes after what had");
    second.send(0, &[added("C", 1, "5")]);
    project.replay(3);
    first.send(0, &[added("C", 1, "900")]);
    project.replay(3);
    project.assert_durable(3);
    assert_eq!(project.table("wallet")[0], "A|1|5.00");

    first.delete();
    first.create(1);
    assert_has(&project.operate("replay", &["--rebuild"]).exits(0).error, &[&first.name, "not in the rebuild"]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_rebuild_stops_if_compaction_has_removed_events() {
    let topic = Topic::new(1).beside(".compacted");
    topic.create_with(1, &[("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")]);
    let (project, producer) = (Project::new(&(topic.wallets() + "versions = 'arrival'\n")), topic.producer(&[]));
    let event = added("A", 0, "1");
    topic.send_records(&producer, [0; 3].map(|_| topic.record(0, &event).key("A")));
    project.replay(0);
    crate::support::running::eventually("the compaction", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        topic.send_records(&producer, [BaseRecord::to(&topic.name).key("other")]);
        (rdkafka::Message::offset(&topic.messages()[0]) > 0).then_some(())
    });
    assert_has(&project.operate("replay", &["--rebuild"]).exits(1).error, &["2 of the messages", &topic.name]);
    assert_eq!(project.table("wallet"), ["A|3|3.00"]);
}

#[test]
#[ignore = "needs Kafka"]
fn messages_that_differ_only_in_a_header_are_rejects_of_their_own() {
    let topic = Topic::new(1);
    let project = Project::new(&(topic.wallets() + "envelope.event_id = \"headers['id']\""));
    let (value, id) = (added("A", 0, "1"), |id| OwnedHeaders::new().insert(Header { key: "id", value: Some(id) }));
    topic.send_records(&topic.producer(&[]), ["e1", "e2"].map(|name| topic.record(0, &value).headers(id(name))));
    project.replay(3);
    let last = project.operate("rejects", &["--json"]).exits(0).json();
    project.operate("dismiss", &[last["id"].as_str().unwrap(), "--reason", "test data"]).exits(0);
    project.replay(3);
    let left = project.operate("rejects", &["--json"]).exits(0).json();
    assert!(
        (&left["event_id"], &last["event_id"]) == (&"e1".into(), &"e2".into()) && left["id"] != last["id"],
        "{left}"
    );
}
