//! `foldline compact`, and what reads its layers: replays, look-ups and commands.

use std::path::Path;
use std::process::Command;

use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::kafka::Topic;
use crate::support::project::{Project, WALLETS, added};
use crate::support::service::{BANK, Kind, on_each_log};
use crate::support::{assert_has, for_each_seed, ledger};

fn ledger_on_files() -> String {
    format!("sinks.lake = {{ type = 'parquet', url = 'out' }}\n{}type = 'files'\nurl = 'log'\n", ledger::RULES)
}

impl Project {
    /// What it says of the first source.
    #[track_caller]
    fn compact(&self, args: &[&str]) -> Value {
        self.run(&[&["compact", "pipeline.toml", "--json"], args].concat()).exits(0).json()["sources"][0].clone()
    }

    /// The counts and the tables that the sources give from their first event.
    #[track_caller]
    fn anew(&self, tables: &[&str]) -> ([u64; 6], Vec<Vec<String>>) {
        let ran = self.run(&["replay", "pipeline.toml", "--json", "--rebuild"]);
        assert!([0, 3].contains(&ran.code), "{}", ran.error);
        (ran.counts(), tables.iter().map(|table| self.table(table)).collect())
    }

    fn bucket_files(&self) -> Vec<String> {
        let files = self.files("log/_compacted").into_iter().filter(|file| file.ends_with(".parquet"));
        files.map(|file| format!("log/_compacted/{file}")).collect()
    }
}

#[test]
fn layers_give_the_tables_gaps_and_rejects_of_their_originals() {
    for_each_seed(6, |seed, random| {
        let (plain, compacted) = (Project::new(&ledger_on_files()), Project::new(&ledger_on_files()));
        let accounts = random.random_range(3..60);
        for (file, part) in ledger::deliveries(random, accounts, 600).chunks(random.random_range(70..200)).enumerate() {
            for project in [&plain, &compacted] {
                project.write(&format!("log/{file}.json"), ledger::lines(part));
            }
            if random.random_ratio(2, 3) {
                compacted.compact(if random.random() { &["--remove-originals"] } else { &[] });
            }
            // A checkpoint may then be anywhere in a layer.
            random.random_ratio(1, 3).then(|| compacted.run(&["replay", "pipeline.toml"]));
        }
        let (expected, resumed) = (plain.anew(&ledger::TABLES), compacted.replay(3).counts());
        assert_eq!((resumed, ledger::TABLES.map(|table| compacted.live_table(table)).to_vec()), {
            (expected.0, ledger::TABLES.map(|table| plain.live_table(table)).to_vec())
        });
        assert_eq!(compacted.anew(&ledger::TABLES), expected, "{seed}");
        compacted.compact(&["--remove-originals"]);
        assert!(compacted.files("log").iter().all(|file| file.starts_with("_compacted/")));
        assert_eq!(compacted.anew(&ledger::TABLES), expected, "{seed}");
    });
}

#[test]
fn rules_may_read_what_was_not_copied_and_parquet_keeps_every_fault() {
    let project = Project::empty();
    let faults = ["--lost", "0.002", "--forked", "0.002", "--malformed", "0.002", "--house-events", "300"];
    project.run(&[&["gen", "orders", ".", "--orders", "4000"], &faults[..]].concat()).exits(0);
    let usual = project.read("orders.toml");
    let wider = usual.replace("fields = { qty = \"bigint\",", "fields = { sku = \"text\", qty = \"bigint\",").replace(
        "[views]",
        "[views]\nskus = 'SELECT payload.sku, count(*) AS n, max(event_id) AS id FROM order_events GROUP BY 1'",
    );
    let tables = ["order_summary", "finance_daily", "foldline_gaps", "foldline_rejects", "foldline_breaks", "skus"];
    let both = || [(&wider, 6), (&usual, 5)].map(|(text, n)| project.write("pipeline.toml", text).anew(&tables[..n]));
    let expected = both();
    assert_eq!(project.compact(&[])["new_records"], expected[0].0[0]);
    assert_eq!(project.compact(&["--remove-originals"])["new_records"], 0);
    assert_eq!(both(), expected);
}

#[test]
fn a_file_that_has_changed_since_is_read_as_it_is_now() {
    let project = Project::new(WALLETS);
    project.write("log/a.json", added("A", 1, "1")).write("log/b.json", added("A", 2, "2")).compact(&[]);
    project.write("log/a.json", added("A", 1, "100")).write("log/c.json", added("B", 1, "5"));
    let expected = vec![vec!["A|2|102.00".to_string(), "B|1|5.00".into()]];
    assert_eq!(project.anew(&["wallet"]).1, expected);
    assert_eq!(project.compact(&["--remove-originals"])["removed_files"], 3);
    assert_eq!(project.anew(&["wallet"]).1, expected);
}

#[test]
fn a_file_that_has_changed_keeps_its_place_in_a_fork() {
    let project = Project::new(WALLETS);
    project.write("log/a.json", added("A", 1, "1")).write("log/b.json", added("A", 1, "9")).compact(&[]);
    project.write("log/a.json", added("A", 1, "1") + "\n");
    assert_eq!(project.anew(&["wallet"]).1, [["A|1|1.00"]]);
}

#[test]
fn each_record_keeps_the_partition_of_its_file() {
    let project = Project::new(WALLETS);
    project.write("log/region=eu/x.json", added("A", 1, "1")).write("log/region=us/x.json", added("B", 1, "2"));
    project.compact(&["--remove-originals"]);
    let text = WALLETS.replace("+ payload.amount", "+ payload.amount * length(area) * ascii(area)");
    project.write("pipeline.toml", text + "envelope.area = 'CAST(region AS TEXT)'");
    for _ in 0..2 {
        assert_eq!(project.anew(&["wallet"]).1, [["A|1|202.00", "B|1|468.00"]]);
        assert_eq!(project.compact(&[])["layers"], 1);
    }
}

#[test]
fn nothing_is_read_or_removed_that_would_leave_events_out() {
    let project = Project::new(WALLETS);
    let refusal = |args: &[&str]| project.run(&[&["compact", "pipeline.toml"], args].concat()).exits(1).error;
    project.write("log/a.json", added("A", 1, "1")).write("log/b.json", added("B", 1, "2")).compact(&[]);
    if cfg!(target_os = "linux") {
        let _writer = std::fs::File::options().append(true).open(project.path("log/a.json")).unwrap();
        assert_has(&refusal(&["--remove-originals"]), &["a.json open for writing"]);
    }

    let filter = "filter = 'version > 0'\n";
    let other = format!("{WALLETS}[sources.other]\ntype = 'files'\nurl = 'log'\n{filter}");
    project.write("pipeline.toml", other.replace("from = [\"log\"]", "from = ['log', 'other']"));
    assert_has(&refusal(&[]), &["read one folder"]);

    std::fs::remove_file(project.path("log/a.json")).unwrap();
    assert_has(&project.write("pipeline.toml", format!("{WALLETS}{filter}")).replay(1).error, &["foldline compact"]);
    project.compact(&["--remove-originals"]);
    assert_eq!(project.anew(&["wallet"]).1, [["A|1|1.00", "B|1|2.00"]]);

    std::fs::remove_dir_all(project.path("log/_compacted/manifests")).unwrap();
    project.write("log/c.json", added("C", 1, "3"));
    [project.replay(1).error, refusal(&[])].iter().for_each(|error| assert_has(error, &["manifest is missing"]));
}

#[test]
fn versions_that_are_given_on_arrival_keep_their_order() {
    let project =
        Project::new(&(WALLETS.replace("+ payload.amount", "* 10 + payload.amount") + "versions = 'arrival'"));
    for (file, digits) in ["31", "2"].into_iter().enumerate() {
        let lines: String = digits.chars().map(|digit| added("A", 0, &digit.to_string())).collect();
        project.write(&format!("log/{file}.json"), lines);
    }
    project.compact(&["--remove-originals"]);
    assert_eq!(project.anew(&["wallet"]).1, [["A|3|312.00"]]);
}

#[test]
fn a_damaged_layer_is_named_and_costs_no_original() {
    let project = Project::new(WALLETS);
    project.write("log/a.json", (1..200).map(|version| added("A", version, "1")).collect::<String>()).compact(&[]);
    let [file] = &project.bucket_files()[..] else { panic!("one bucket has them all") };
    let mut bytes = std::fs::read(project.path(file)).unwrap();
    let middle = bytes.len() / 3;
    bytes[middle] ^= 1;
    project.write(file, bytes);
    assert_has(&project.run(&["verify", "pipeline.toml"]).exits(3).out, &[file.rsplit('/').next().unwrap(), "damaged"]);
    project.run(&["compact", "pipeline.toml", "--remove-originals"]).exits(1);
    assert!(project.path("log/a.json").exists());
    assert_has(&project.replay(1).error, &["damaged"]);
    assert_has(&project.run(&["history", "pipeline.toml", "wallet", "A"]).exits(1).error, &["damaged"]);
    std::fs::remove_file(project.path(file)).unwrap();
    assert_has(&project.replay(1).error, &[file.rsplit('/').next().unwrap()]);
}

#[test]
#[ignore = "needs Kafka"]
fn the_archive_of_a_topic_is_compacted_up_to_its_offsets() {
    let topic = Topic::new(2);
    let project = Project::new(&(topic.wallets() + "archive = 'archive'\n"));
    for round in [0, 2] {
        topic.send(0, &[added("A", round + 2, "2"), "{torn".into(), added("A", round + 1, "1")]);
        topic.send(1, &[added("B", 1, "5"), added("B", 3, "7")]);
        project.run(&["archive", "pipeline.toml", "--once"]).exits(0);
        topic.send(1, &[added(&format!("C{round}"), 1, "9")]);
        let tables = ["wallet", "foldline_gaps", "foldline_rejects"];
        let expected = project.anew(&tables);
        assert!(project.compact(&[])["new_records"].as_u64() >= Some(5));
        assert_eq!(project.anew(&tables), expected);
    }
    assert_has(&project.run(&["compact", "pipeline.toml", "--remove-originals"]).exits(1).error, &["backup"]);
}

/// `FOLDLINE_WRITE_FIXTURES=1` makes the files of a new format. Those of a released one must never change.
#[test]
fn layers_of_every_format_still_open() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/compacted-1");
    let copy =
        |from: &Path, to: &Path| assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
    let (plain, stored) = (Project::new(&ledger_on_files()), Project::new(&ledger_on_files()));
    if std::env::var_os("FOLDLINE_WRITE_FIXTURES").is_some() {
        let (project, random) = (Project::new(&ledger_on_files()), &mut SeedableRng::seed_from_u64(7));
        project.write("log/0.json", ledger::lines(&ledger::deliveries(random, 6, 60)));
        std::fs::create_dir_all(&fixture).unwrap();
        copy(&project.path("log"), &fixture.join("plain"));
        project.compact(&["--remove-originals"]);
        copy(&project.path("log"), &fixture.join("compacted"));
    }
    copy(&fixture.join("plain"), &plain.path("log"));
    copy(&fixture.join("compacted"), &stored.path("log"));
    assert_eq!(stored.anew(&ledger::TABLES), plain.anew(&ledger::TABLES));
}

fn commands_go_on_from_the_events_before_their_log(kind: Kind) {
    let text =
        BANK.replace("from = [\"log\"]", "from = ['old', 'log']") + "[sources.old]\ntype = 'files'\nurl = 'log'\n";
    let (project, moved) = (Project::new(&kind.keep(&text)), |id, at, by| added(id, at, by).replace("Added", "Moved"));
    let lines =
        [moved("a", 2, "5"), moved("a", 1, "10"), moved("a", 2, "5"), moved("gap", 1, "1"), moved("gap", 3, "1")];
    project.write("log/0.json", lines.concat());
    assert_has(&project.spawn(&mut project.serve_command(&[])).ends(1).error, &["foldline compact"]);
    project.on_data("compact", &["--source", "old"]).exits(0);
    for (version, balance) in [(3, 11.0), (4, 7.0)] {
        let (running, api) = project.serve(&[]);
        api.move_by("a", -16).is(422);
        assert_eq!(api.move_by("a", -4).is(200)["version"], version);
        assert_eq!(api.account("a", version)["balance"], balance);
        // Its next version is taken by an event that has not come yet.
        assert!(api.post("/accounts/gap/moves", json!({ "amount": 1 })).status >= 400);
        assert!(api.move_by("new", 1).status < 300);
        running.stop(0);
    }
    let verified = project.on_data("verify", &[]).exits(3).out;
    assert!(verified.contains("gap") && !verified.contains("the log lacks it"), "{verified}");
}

on_each_log!(commands_go_on_from_the_events_before_their_log);
