//! Runs that are killed, or whose store fails, against one that nothing disturbs.
//!
//! `FOLDLINE_TEST_ROUNDS=10` makes it 200 kills for each test that has any.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldline_stores::manifest::Manifest;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::bucket::{Bucket, duckdb};
use crate::support::kafka::Topic;
use crate::support::project::{Project, Ran, live_rows};
use crate::support::proxy::{self, Proxy};
use crate::support::{ledger, rounds, sorted};

const ACCOUNTS: usize = 6000;
const DELIVERIES_A_KILL: usize = 1500;
/// Its rows grow the table past the size up to which it is written anew for each commit.
const WIDE: &str = r#"[views]
wide = "SELECT aggregate_id, md5(aggregate_id || version) || encode(sha512(aggregate_id), 'hex') AS filler FROM account"
"#;

struct Scene {
    topic: Topic,
    project: Project,
}

impl Scene {
    /// `root` comes before the folders that it writes.
    fn new(root: &str) -> Scene {
        let topic = Topic::new(3);
        Scene { project: Scene::project(&topic, "disturbed", root), topic }
    }

    fn project(topic: &Topic, name: &str, root: &str) -> Project {
        let Topic { brokers, name: prefix } = topic;
        let rules = ledger::RULES.replace("\"ledger\"", &format!("'{prefix}.{name}'")).replace("[views]\n", WIDE);
        Project::new(&format!(
            "checkpoints = '{root}state'\ncommit_interval = '10ms'\n\
             sinks.lake = {{ type = 'parquet', url = '{root}out', compact_interval = '100ms', grace = '2s' }}\n\
             sinks.topics = {{ type = 'kafka', brokers = '{brokers}' }}\n{rules}{}",
            topic.source()
        ))
    }

    /// Sends deliveries a few at a time, over about `time`.
    fn send(&self, producer: &rdkafka::producer::BaseProducer, deliveries: &[(usize, String)], time: Duration) {
        for burst in deliveries.chunks(deliveries.len().div_ceil(20)) {
            for (account, text) in burst {
                producer.send(self.topic.record(*account as i32 % 3, text)).map_err(|refused| refused.0).unwrap();
            }
            producer.poll(Duration::ZERO);
            std::thread::sleep(time / 20);
        }
    }

    /// `read` gives the bytes at a path from the disturbed run's Parquet sink.
    fn assert_undisturbed(&self, counts: [u64; 6], read: impl Fn(&str) -> Vec<u8>) {
        let calm = Scene::project(&self.topic, "calm", "");
        assert_eq!(calm.replay(3).counts(), counts);
        let manifest: Manifest = serde_json::from_slice(&read("manifest.json")).unwrap();
        for table in ledger::TABLES.into_iter().chain(["wide"]) {
            // Only a running pipeline gives ages.
            let width = match table {
                "foldline_gaps" => 4,
                "foldline_breaks" => 6,
                _ => usize::MAX,
            };
            let ageless = |rows: Vec<String>| {
                sorted(rows.iter().map(|row| row.split('|').take(width).collect::<Vec<_>>().join("|")).collect())
            };
            let rows = ageless(calm.table(table));
            assert!(!rows.is_empty() && ageless(live_rows(&manifest, table, &read)) == rows, "{table} differs");
            let values = |name: &str| {
                let values = self.topic.beside(&format!(".{name}.{table}")).last_values().into_iter();
                values
                    .map(|(key, value)| (key, value.split(",\"since\"").next().unwrap().to_string()))
                    .collect::<BTreeMap<_, _>>()
            };
            assert!(
                !values("calm").is_empty() && values("disturbed") == values("calm"),
                "the topic of {table} differs"
            );
        }
    }
}

/// Kills a run at random moments: some while it restores, most while it ingests, commits and compacts.
fn kill_often(
    scene: &Scene,
    random: &mut StdRng,
    command: impl Fn(&[&str]) -> Command,
    mut look: impl FnMut(),
) -> [u64; 6] {
    let deliveries = ledger::deliveries(random, ACCOUNTS, 20 * rounds() as usize * DELIVERIES_A_KILL);
    let producer = scene.topic.producer(&[("queue.buffering.max.messages", "0")]);
    for part in deliveries.chunks(deliveries.len().div_ceil(20 * rounds() as usize)) {
        let mut running = scene.project.spawn(&mut command(&["--workers", &random.random_range(1..=4).to_string()]));
        if random.random_ratio(2, 3) {
            running.until("readiness", |status| status["ready"] == true);
        }
        scene.send(&producer, part, Duration::from_millis(random.random_range(20..900)));
        running.assert_alive();
        drop(running);
        look();
    }
    scene.topic.send_records(&producer, []);
    let mut running = scene.project.spawn(&mut command(&[]));
    running.until_delivered(deliveries.len());
    running.stop(3).counts()
}

#[test]
#[ignore = "needs Kafka and DuckDB"]
fn kills_leave_what_an_undisturbed_run_leaves() {
    let (scene, random) = (Scene::new(""), &mut StdRng::seed_from_u64(1));
    let (project, mut appended) = (&scene.project, 0);
    // Tables that follow from one another agree only if they are of one commit.
    let look = || {
        if project.path("out/duckdb.sql").exists() {
            let query = "SELECT (SELECT count(*) FROM wide JOIN account USING (aggregate_id) WHERE filler LIKE md5(aggregate_id || version) || '%') \
                = (SELECT count(*) FROM wide) AND (SELECT count(*) FROM wide) = (SELECT count(*) FROM account) \
                AND (SELECT count(*) FROM moves) = (SELECT coalesce(sum(n), 0) FROM by_note)";
            assert_eq!(duckdb(&project.path("out/duckdb.sql"), query), "true\n");
            appended += usize::from(project.read("out/duckdb.sql").contains("EXCEPT ALL"));
        }
    };
    let counts = kill_often(&scene, random, |args| project.run_command(args), look);
    assert!(appended > 0, "no kill fell between two compactions");
    scene.assert_undisturbed(counts, |path| std::fs::read(project.path("out").join(path)).unwrap());
    assert!(project.files("state").len() < 120, "{:?}", project.files("state"));
    assert_eq!(project.operate("replay", &["--rebuild", "--json"]).exits(3).counts(), counts);
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn kills_on_s3_leave_the_same() {
    let (bucket, random) = (Bucket::new(), &mut StdRng::seed_from_u64(2));
    let scene = Scene::new(&format!("{}/", bucket.url));
    let counts = kill_often(&scene, random, |args| bucket.with_keys(scene.project.run_command(args)), || {});
    scene.assert_undisturbed(counts, |path| bucket.read(&format!("out/{path}")));
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn a_store_that_fails_stalls_or_hides_its_success_leaves_the_same() {
    let (bucket, random, proxy) = (Bucket::new(), &mut StdRng::seed_from_u64(3), Proxy::start(3, 60));
    let scene = Scene::new(&format!("{}/", bucket.url));
    let mut command = bucket.with_keys(scene.project.run_command(&[]));
    let mut running =
        scene.project.spawn(command.env("AWS_ENDPOINT_URL", &proxy.url).env("AWS_TIMEOUT", proxy::TIMEOUT));
    let (deliveries, producer) =
        (ledger::deliveries(random, ACCOUNTS, 10_000 * rounds() as usize), scene.topic.producer(&[]));
    let (before, after) = deliveries.split_at(deliveries.len() / 2);
    running.until("readiness", |status| status["ready"] == true);
    scene.send(&producer, before, Duration::from_secs(10 * rounds()));

    proxy.is_down.store(true, Ordering::SeqCst);
    scene.send(&producer, &after[..100], Duration::ZERO);
    running.until("the trouble", |status| status["ready"] == false);
    proxy.is_down.store(false, Ordering::SeqCst);
    scene.send(&producer, &after[100..], Duration::from_secs(10 * rounds()));
    scene.topic.send_records(&producer, []);
    running.until_delivered(deliveries.len());
    drop(running);

    assert!(proxy.faults.iter().all(|count| count.load(Ordering::Relaxed) > 3), "{:?}", proxy.faults);
    let counts = Ran::of(&mut bucket.command(&scene.project, &["replay", "pipeline.toml", "--json"])).exits(3).counts();
    scene.assert_undisturbed(counts, |path| bucket.read(&format!("out/{path}")));
}
