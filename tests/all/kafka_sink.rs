//! The `kafka` sink against a real broker.

use rdkafka::Message;

use crate::support::assert_has;
use crate::support::kafka::Topic;
use crate::support::project::{Project, WALLETS, added};

const VIEWS: &str = r#"[views]
small = "SELECT aggregate_id, balance FROM wallet WHERE balance < 10"
sizes = "SELECT balance FROM wallet"
total = "SELECT sum(balance) AS total FROM wallet"
"#;

fn project(prefix: &Topic, more: &str) -> Project {
    let sink = format!(
        "checkpoints = 'state'\nsinks.out = {{ type = 'kafka', brokers = '{}', topic = '{}.{{table}}' }}\n",
        prefix.brokers, prefix.name
    );
    Project::new(&(sink + &WALLETS.replace("\"wallets\"", &format!("'{}'", prefix.name)) + more))
}

fn values(prefix: &Topic, table: &str) -> Vec<String> {
    prefix.beside(&format!(".{table}")).last_values().into_iter().map(|(key, value)| format!("{key} {value}")).collect()
}

#[test]
#[ignore = "needs Kafka"]
fn any_table_is_the_last_value_of_each_key() {
    let prefix = Topic::new(1);
    let project = project(&prefix, VIEWS);
    project.write("log/1.json", added("A", 1, "1") + &added("B", 1, "1") + &added("C", 2, "1")).replay(3);
    assert_eq!(values(&prefix, "sizes"), [r#"1.00 {"balance":1.00,"foldline_copies":2}"#]);
    assert_has(&values(&prefix, "foldline_gaps")[0], &[r#"["wallet","C"] {"aggregate":"wallet","#]);

    project.write("log/2.json", added("A", 2, "9007199254740992.01") + &added("C", 1, "1")).replay(0);
    assert_eq!(
        values(&prefix, "small"),
        [r#"B {"aggregate_id":"B","balance":1.00}"#, r#"C {"aggregate_id":"C","balance":2.00}"#]
    );
    assert_eq!(values(&prefix, "sizes")[0], r#"1.00 {"balance":1.00}"#);
    assert_eq!(
        (values(&prefix, "total"), values(&prefix, "foldline_gaps")),
        (vec![r#"[] {"total":9007199254740996.01}"#.into()], vec![])
    );
    assert_eq!(prefix.beside(".wallet").messages().len(), 4, "only what has changed is sent");
}

#[test]
#[ignore = "needs Kafka"]
fn a_rebuild_or_a_lost_topic_is_made_good_with_deletes() {
    let prefix = Topic::new(1);
    let project = project(&prefix, VIEWS);
    project.write("log/1.json", added("A", 1, "1") + &added("B", 1, "7")).replay(0);
    project.write("pipeline.toml", project.read("pipeline.toml").replace("< 10", "< 5"));
    project.operate("replay", &["--rebuild"]).exits(0);
    let sent = prefix.beside(".small").messages();
    assert_eq!(
        sent.iter().map(|message| (message.key().unwrap(), message.payload().is_some())).collect::<Vec<_>>(),
        [(&b"A"[..], true), (b"B", true), (b"B", false)]
    );

    prefix.beside(".wallet").delete();
    project.replay(0);
    assert_eq!(values(&prefix, "wallet").len(), 2);
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_of_someone_else_is_left_alone() {
    let prefix = Topic::new(1);
    let (project, taken) = (project(&prefix, ""), prefix.beside(".wallet"));
    taken.create(1);
    taken.send_records(&taken.producer(&[]), [taken.record(0, "theirs").key("A")]);
    assert_has(&project.write("log/1.json", added("B", 1, "1")).replay(1).error, &[&taken.name, "did not write"]);
    assert_eq!(taken.messages().len(), 1);
}

#[test]
#[ignore = "needs Kafka"]
fn a_huge_reject_does_not_stop_the_sink_and_a_null_key_is_its_own() {
    let prefix = Topic::new(1);
    let project = project(
        &prefix,
        "[views]\nnamed = \"SELECT nullif(aggregate_id, 'A') AS name, count(*) AS n FROM wallet GROUP BY 1\"",
    );
    let junk: String = (0..200_000).map(|_| format!("{:x}", rand::random::<u64>())).collect();
    project.write("log/1.json", added("A", 1, "1") + &added("[null]", 1, "1") + &junk + "\n").replay(3);
    assert_has(&values(&prefix, "foldline_rejects")[0], &[&format!("… ({} bytes", junk.len())]);
    assert_eq!(values(&prefix, "named"), [r#"[null] {"name":null,"n":1}"#, r#"\[null] {"name":"[null]","n":1}"#]);
    assert_has(&project.write("log/2.json", added(&junk, 1, "1")).replay(1).error, &[&junk[..20], "max.message.bytes"]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_that_is_replaced_during_a_run_is_noticed() {
    let prefix = Topic::new(1);
    let (project, topic) = (project(&prefix, "poll_interval = '20ms'"), prefix.beside(".wallet"));
    let running = project.write("log/1.json", added("A", 1, "1")).start();
    topic.delete();
    topic.create(1);
    project.put("log/2.json", added("B", 1, "1"));
    assert_has(&running.ends(1).error, &[&topic.name, "start again"]);
    project.replay(0);
    assert_eq!(topic.last_values().len(), 2);
}
