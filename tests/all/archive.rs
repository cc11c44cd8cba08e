//! `foldline archive`, and sources that start in an archive.

use std::time::Duration;

use rand::RngExt;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::support::bucket::{Bucket, duckdb};
use crate::support::kafka::Topic;
use crate::support::project::{Project, Ran, added};
use crate::support::running::eventually;
use crate::support::{assert_has, for_each_seed};

const DAY: i64 = 86_400_000;

fn wallet(name: &str) -> String {
    added(name, 1, "1")
}

#[test]
#[ignore = "needs Kafka, MinIO and DuckDB"]
fn a_source_starts_in_its_archive_and_hands_over_at_its_offsets() {
    let (topic, bucket) = (Topic::new(2), Bucket::new());
    // Numbered on arrival, an event that came twice or out of order would show.
    let text = topic.wallets().replace("+ payload.amount", "* 10 + payload.amount")
        + &format!("archive = '{}'\nversions = 'arrival'\n", bucket.url);
    let (project, digits) = (Project::new(&text), ["1", "2", "3", "4", "5"].map(|digit| added("A", 0, digit)));
    let run = |args: &[&str], code| Ran::of(&mut bucket.command(&project, args)).exits(code);
    let (producer, headers) =
        (topic.producer(&[]), OwnedHeaders::new().insert(Header { key: "h", value: Some(&[0xffu8][..]) }));
    let first = [
        topic.record(0, &digits[0]).timestamp(2 * DAY),
        topic.record(0, &digits[1]).timestamp(DAY),
        topic.record(0, &digits[2]).timestamp(2 * DAY),
    ];
    topic.send_records(
        &producer,
        first.into_iter().chain([BaseRecord::to(&topic.name).partition(1).key("k").headers(headers).timestamp(DAY)]),
    );
    assert_eq!(run(&["archive", "pipeline.toml", "--once", "--json"], 0).json()["sources"][0]["messages"], 4);
    topic.send(0, &digits[3..4]);
    for added in [1, 0] {
        assert_eq!(run(&["archive", "pipeline.toml", "--once", "--json"], 0).json()["sources"][0]["messages"], added);
    }
    topic.send(0, &digits[4..]);
    topic.expire_before(0, 3);

    assert_eq!(run(&["replay", "pipeline.toml", "--json"], 0).counts(), [6, 5, 0, 0, 0, 1]);
    assert_eq!(project.table("wallet"), ["A|5|12345.00"]);
    project.write("archive.sql", bucket.script("duckdb.sql"));
    let query = r#"SELECT date, "partition", "offset", key, hex(headers[1].value), decode(value) LIKE '%"amount":2%' FROM log_archive WHERE date < '1970-01-03' ORDER BY 2"#;
    assert_eq!(
        duckdb(&project.path("archive.sql"), query),
        "1970-01-02|0|1|NULL|NULL|true\n1970-01-02|1|0|k|FF|NULL\n"
    );
    assert_has(
        &String::from_utf8(bucket.read("athena.sql")).unwrap(),
        &["`offset` bigint", "`value` binary", "projection.enabled"],
    );

    bucket.write("date=1970-01-02/000000000001-0.parquet", "spoilt".into());
    assert_has(&run(&["replay", "pipeline.toml", "--rebuild"], 1).error, &["000000000001-0.parquet is damaged"]);
}

#[test]
#[ignore = "needs Kafka"]
fn what_retention_has_deleted_comes_from_the_archive_or_is_named() {
    let topic = Topic::new(1);
    let (text, archived) = (topic.wallets(), topic.wallets() + "archive = 'archive'\n");
    let project = Project::new(&archived);
    topic.send(0, &[wallet("A")]);
    project.replay(0);
    topic.send(0, &[wallet("B"), wallet("C"), wallet("D")]);
    project.operate("archive", &["--once"]).exits(0);
    topic.expire_before(0, 3);
    assert_has(&project.write("pipeline.toml", &text).replay(1).error, &["offsets 1 to 2", &topic.name, "partition 0"]);
    assert_has(&project.operate("replay", &["--rebuild"]).exits(1).error, &["offsets 0 to 2"]);
    assert_eq!(project.write("pipeline.toml", &archived).replay(0).counts(), [4, 4, 0, 0, 0, 0]);
    assert_eq!(project.manifest().sources[0].offsets[&topic.name].messages, [4]);
    project.assert_durable(0);

    // The archiver has fallen behind too, and is told to go on. Its hole then stops a reader that is not.
    topic.send(0, &[wallet("E"), wallet("F")]);
    topic.expire_before(0, 5);
    assert_has(&project.operate("archive", &["--once"]).exits(1).error, &["offsets 4 to 4"]);
    project.write("pipeline.toml", archived.clone() + "accept_expired = true").operate("archive", &["--once"]).exits(0);
    assert_has(&project.write("pipeline.toml", &archived).replay(1).error, &["offsets 4 to 4"]);
    assert_eq!(
        project.write("pipeline.toml", archived + "accept_expired = true").replay(0).counts(),
        [5, 5, 0, 0, 0, 0]
    );
}

#[test]
#[ignore = "needs Kafka"]
fn a_running_pipeline_goes_back_to_the_archive() {
    let topic = Topic::new(1);
    let project = Project::new(&(topic.wallets() + "archive = 'archive'\n"));
    let mut running = project.start();
    running.signal("STOP");
    // The request that was under way when it stalled must come back empty.
    std::thread::sleep(Duration::from_secs(2));
    topic.send(0, &[wallet("A"), wallet("B"), wallet("C")]);
    project.operate("archive", &["--once"]).exits(0);
    topic.expire_before(0, 2);
    topic.send(0, &[wallet("D")]);
    running.signal("CONT");
    running.until_delivered(4);
    assert_eq!(running.stop(0).counts(), [4, 4, 0, 0, 0, 0]);
}

#[test]
#[ignore = "needs Kafka"]
fn another_tools_archive_overlaps_the_topic_and_its_hole_is_a_gap() {
    let topic = Topic::new(1);
    let project = Project::new(
        &(topic.wallets().replace("[\"log\"]", "['old', 'log']") + "[sources.old]\ntype = 'files'\nurl = 'old'"),
    );
    project.write("old/a.json", added("A", 1, "1") + &added("A", 3, "1") + &added("B", 1, "1") + &added("B", 2, "1"));
    topic.send(0, &[added("B", 1, "1"), added("B", 2, "1"), added("B", 3, "1"), added("A", 4, "1")]);
    topic.expire_before(0, 1);
    assert_eq!(project.replay(3).counts(), [7, 4, 1, 2, 0, 0]);
    assert_eq!(
        [project.table("wallet"), project.table("foldline_gaps")],
        [vec!["A|1|1.00", "B|3|3.00"], vec!["wallet|A|2|2|NULL"]]
    );
}

#[test]
#[ignore = "needs Kafka and DuckDB"]
fn an_archiver_that_is_killed_at_any_moment_keeps_each_message_once() {
    let topic = Topic::new(3);
    let (project, producer) =
        (Project::new(&(topic.wallets() + "archive = 'archive'\narchive_interval = '5ms'\n")), topic.producer(&[]));
    let count = || {
        duckdb(
            &project.path("archive/duckdb.sql"),
            r#"SELECT count(*), count(DISTINCT ("partition", "offset")) FROM log_archive"#,
        )
    };
    let (value, sent) = (wallet("A"), std::cell::Cell::new(0));
    for_each_seed(25, |_, random| {
        let _running = project.spawn(&mut project.command(&["archive", "pipeline.toml"]));
        let commits = || project.path("archive/_manifest").read_dir().map_or(0, Iterator::count);
        let before = commits();
        topic.send_records(&producer, [topic.record(0, &value)]);
        sent.set(sent.get() + 1);
        eventually("a commit", || (commits() > before).then_some(()));
        for _ in 0..random.random_range(1..6) {
            topic.send_records(
                &producer,
                (0..200).map(|turn| topic.record(turn % 3, &value).timestamp(random.random_range(1..4) * DAY)),
            );
            sent.set(sent.get() + 200);
        }
    });
    project.operate("archive", &["--once"]).exits(0);
    assert_eq!(count(), format!("{0}|{0}\n", sent.get()));
    assert!(project.files("archive").iter().all(|path| !path.starts_with("_staging/")));
    (0..3).for_each(|partition| topic.expire_before(partition, -1));
    assert_eq!(project.replay(0).counts()[0], sent.get());
}

#[test]
#[ignore = "needs Kafka, MinIO and DuckDB"]
fn the_example_pipeline_archives_and_follows() {
    let (topic, bucket) = (Topic::new(2), Bucket::new());
    let project = Project::new(include_str!("../../configs/wallets.toml"));
    let start = |command: std::process::Command| {
        let settings = [("LAKE", &bucket.url), ("BROKERS", &topic.brokers), ("TOPIC", &topic.name)];
        project.spawn(bucket.with_keys(command).envs(settings))
    };
    let (archiver, mut running) =
        (start(project.command(&["archive", "pipeline.toml"])), start(project.run_command(&[])));
    running.until_delivered(0);
    topic.send(1, &[added("w1", 1, "100").replace("Added", "Deposited")]);
    running.until_delivered(1);
    assert_eq!(topic.beside(".holdings").last_values()["[]"], r#"{"wallets":1,"total":100.00}"#);
    std::thread::sleep(Duration::from_secs(1));
    running.stop(0);
    archiver.stop(0);
    start(project.command(&["archive", "pipeline.toml", "--once"])).ends(0);
    project
        .write("both.sql", bucket.script("wallets/tables/duckdb.sql") + &bucket.script("wallets/archive/duckdb.sql"));
    assert_eq!(
        duckdb(&project.path("both.sql"), "SELECT total, (SELECT count(*) FROM log_archive) FROM holdings"),
        "100.00|1\n"
    );
}
