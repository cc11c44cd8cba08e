//! `foldline run` on files.

use std::time::{Duration, SystemTime};

use crate::support::assert_has;
use crate::support::project::{Project, WALLETS, added};
use crate::support::running::eventually;

/// Keys of the source may follow it.
fn wallets() -> String {
    format!("commit_interval = '20ms'\n{WALLETS}poll_interval = '20ms'\n")
}

const BILLED: &str = r#"[tables.billed]
url = "billed.csv"
columns = { id = "text", balance = "decimal(38,2)" }
poll_interval = "20ms"
[reconcile.billing]
expected = "SELECT id, balance FROM billed"
actual = "SELECT aggregate_id AS id, balance FROM wallet"
key = ["id"]
grace = "1h"
"#;

impl Project {
    /// So that nobody sees a part of it.
    pub fn put(&self, path: &str, text: impl AsRef<[u8]>) {
        self.write("unfinished", text);
        std::fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        std::fs::rename(self.path("unfinished"), self.path(path)).unwrap();
    }
}

#[test]
fn a_late_file_is_read_once_and_no_time_passes_a_gap() {
    let project = Project::new(&wallets());
    let mut running = project.start();
    project.put("log/b.json", added("A", 1, "1") + &added("A", 3, "100") + &added("B", 1, "5"));
    let since = running.until_delivered(3)["gaps_since"].clone();
    let gaps = project.live_table("foldline_gaps");
    assert!(since.is_i64() && gaps[0].starts_with("wallet|A|2|1|20"), "{gaps:?}");
    running.stop(3);

    let mut running = project.start();
    assert_eq!((project.live_table("foldline_gaps"), &running.until_delivered(3)["gaps_since"]), (gaps, &since));
    project.write("late", added("A", 2, "10"));
    std::fs::File::open(project.path("late")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    std::fs::rename(project.path("late"), project.path("log/a.json")).unwrap();
    running.until_delivered(4);
    assert_eq!(
        (project.live_table("wallet"), project.live_table("foldline_gaps")),
        (vec!["A|3|111.00".into(), "B|1|5.00".into()], vec![])
    );
    running.stop(0);
    assert_eq!(project.start().stop(0).counts(), [4, 4, 0, 0, 0, 0]);
    assert!(project.path(".foldline/wallets/manifests").exists());
}

#[test]
fn a_break_appears_ages_and_heals_as_either_side_changes() {
    let project = Project::new(&(wallets() + BILLED));
    project.write("log/1.json", added("A", 1, "1")).write("billed.csv", "id,balance\nA,1\n");
    let mut running = project.start();
    let breaks = |count: u64, alarms: u64| {
        move |status: &serde_json::Value| {
            status["breaks"][0]["count"] == count && status["breaks"][0]["alarms"] == alarms
        }
    };
    let shown = |count: usize| {
        eventually("the breaks", || Some(project.live_table("foldline_breaks")).filter(|rows| rows.len() == count))
    };
    project.put("billed.csv", "id,balance\nA,3\nB,4\n");
    running.until("two breaks", breaks(2, 0));
    let since = shown(2)[1].split('|').nth(6).unwrap().to_string();
    project.put("log/2.json", added("A", 2, "2") + &added("B", 1, "3"));
    assert_eq!(
        shown(1),
        [format!("billing|B|mismatch|balance|4.00|3.00|{since}|false")],
        "a key stays broken when its kind changes"
    );

    project.put("billed.csv", "id:balance\n");
    assert_has(
        &running.until("the trouble", |status| status["ready"] == false)["troubles"].to_string(),
        &["the table `billed`", "id:balance"],
    );
    assert_eq!(shown(1).len(), 1);
    project.put("billed.csv", "id,balance\nA,3\nB,4.0\n");
    running.until("readiness", |status| status["ready"] == true);
    running.stop(3);

    project.write("pipeline.toml", wallets() + &BILLED.replace("1h", "1s"));
    let mut running = project.start();
    running.until("the alarm", breaks(1, 1));
    eventually("its row", || shown(1)[0].ends_with(&format!("{since}|true")).then_some(()));
    let metrics = running.get("/metrics").unwrap().1;
    assert_has(
        &metrics,
        &[
            "foldline_break_alarms{pipeline=\"wallets\",reconciliation=\"billing\"} 1",
            "foldline_applied_total{pipeline=\"wallets\"} 3",
        ],
    );
    let rules = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/alerts.yaml")).unwrap();
    for rule in
        rules.lines().filter(|line| line.contains("expr:") && !line.contains("outbox") && !line.contains("saga"))
    {
        let names = rule
            .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
            .filter(|word| word.starts_with("foldline_"));
        names.for_each(|name| assert_has(&metrics, &[name]));
    }
    project.put("billed.csv", "id,balance\nA,3\nB,3\n");
    running.until("the healing", breaks(0, 0));
    running.stop(0);
}

#[test]
fn a_second_writer_fences_the_first_even_one_that_has_stalled() {
    let project = Project::new(&wallets());
    project.write("log/0.json", added("A", 1, "1"));
    let mut first = project.start();
    for version in 2..8 {
        project.put(&format!("log/{version}.json"), added("A", version, "1"));
        std::thread::sleep(Duration::from_millis(12 * version as u64));
        first.signal("STOP");
        let mut second = project.start();
        project.put(&format!("log/{version}b.json"), added(&format!("B{version}"), 1, "1"));
        second.until_delivered(2 * version as usize - 1);
        let shown = project.read("out/duckdb.sql");
        first.signal("CONT");
        assert_has(&std::mem::replace(&mut first, second).ends(1).error, &["fenced"]);
        assert_eq!(
            (project.read("out/duckdb.sql"), &project.live_table("wallet")[0]),
            (shown, &format!("A|{version}|{version}.00"))
        );
    }
    assert_eq!(first.stop(0).counts(), [13, 13, 0, 0, 0, 0]);
}

#[test]
fn an_idle_pipeline_writes_nothing_and_sigterm_commits_what_waits() {
    let project = Project::new(&wallets().replacen("20ms", "1h", 1));
    project.write("log/1.json", added("A", 1, "1"));
    let running = project.start();
    assert_eq!(
        [running.get("/health"), running.get("/ready"), running.get("/x")].map(|response| response.unwrap().0),
        [200, 200, 404]
    );
    std::thread::sleep(Duration::from_millis(500));
    let files = project.files("");
    std::thread::sleep(Duration::from_millis(2500));
    assert_eq!(project.files(""), files);

    project.put("log/2.json", added("A", 2, "1"));
    std::thread::sleep(Duration::from_millis(2000));
    assert_has(&project.operate("status", &[]).out, &["1 file behind"]);
    assert_eq!((running.stop(0).counts(), project.table("wallet")), ([2, 2, 0, 0, 0, 0], vec!["A|2|2.00".into()]));
}

#[test]
fn a_running_pipeline_applies_repairs() {
    let project = Project::new(&wallets());
    project.write("log/1.json", added("A", 2, "1"));
    let mut running = project.start();
    project.operate("skip", &["wallet", "A", "1", "--reason", "lost"]).exits(0);
    running.until("the repair", |status| status["counts"]["applied"] == 1);
    running.stop(0);
    project.replay(0);
    assert_eq!(project.table("wallet"), ["A|2|1.00"], "a replay goes on from the run's checkpoint");
}

/// Enough wallets that their table is not small, in a file.
pub fn many_wallets() -> String {
    (0..40_000u64)
        .map(|wallet| added(&format!("{:016x}", wallet.wrapping_mul(0x9e37_79b9_7f4a_7c15)), 1, "1"))
        .collect()
}

#[test]
fn changes_are_appended_and_compacted_so_that_files_stay_few() {
    let project =
        Project::new(&wallets().replace("url = \"out\"", "url = 'out', grace = '0s', compact_interval = '1h'"));
    project.write("log/0.json", many_wallets());
    let mut running = project.start();
    let (symlink, mut most) = (project.read("out/athena/wallet/symlink.txt"), 0);
    for version in 1..=70 {
        project.put(&format!("log/{version}.json"), added("A", version, "1"));
        running.until_delivered(40_000 + version as usize);
        most = most.max(project.manifest().tables.pop().unwrap().changes.len());
    }
    assert!((2..=65).contains(&most) && project.read("out/athena/wallet/symlink.txt") == symlink, "{most}");
    assert!(project.live_table("wallet").contains(&"A|70|70.00".into()));
    drop(running);

    project.write("pipeline.toml", project.read("pipeline.toml").replace("1h", "10ms"));
    let _running = project.start();
    eventually("the compaction", || project.manifest().tables.pop().unwrap().changes.is_empty().then_some(()));
    eventually("the removal of old files", || (project.files("out/data").len() == 5).then_some(()));
    assert!(project.table("wallet").len() == 40_001 && project.read("out/athena/wallet/symlink.txt") != symlink);
}

#[test]
fn a_file_that_is_being_written_at_the_start_is_not_read_in_part() {
    let project =
        Project::new(&(wallets().replace("poll_interval = '20ms'", "poll_interval = '3s'") + "envelope.payload = '*'"));
    let start = "aggregate_id,version,event_type,amount\nA,1,Added,10";
    let mut running = project.write("log/a.csv", start).spawn(&mut project.run_command(&[]));
    running.until("its start", |_| true);
    std::thread::sleep(Duration::from_millis(300));
    project.put("log/a.csv", format!("{start}000\n"));
    running.until_delivered(1);
    assert_eq!((running.stop(0).counts(), project.table("wallet")), ([1, 1, 0, 0, 0, 0], vec!["A|1|10000.00".into()]));
}

#[test]
fn a_rebuild_waits_for_a_file_that_is_being_written_and_keeps_its_repairs() {
    let project = Project::new(&format!("checkpoints = 'state'\n{WALLETS}"));
    project.write("log/a.json", added("A", 2, "1")).replay(3);
    project.operate("skip", &["wallet", "A", "1", "--reason", "lost"]).exits(0);
    project.replay(0);
    let grow =
        |last: i64| project.put("log/a.json", (2..=last).map(|version| added("A", version, "1")).collect::<String>());
    grow(3);
    let mut running = project.spawn(&mut project.run_command(&["--rebuild"]));
    for last in 4..=9 {
        std::thread::sleep(Duration::from_millis(250));
        grow(last);
    }
    running.until("all events", |status| status["counts"]["applied"] == 8);
    running.stop(0);
}
