//! The Parquet sink on disk.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rand::RngExt;

use crate::support::project::{Project, WALLETS, added, files_of, parquet_rows};
use crate::support::{assert_has, for_each_seed};

fn with_grace(grace: &str) -> String {
    WALLETS.replace("url = \"out\"", &format!("url = \"out\", grace = \"{grace}\""))
}

fn commits(project: &Project) -> usize {
    project.path("out/data").read_dir().unwrap().count()
}

#[test]
fn the_output_describes_itself_and_an_empty_table_has_its_columns() {
    let project = Project::new(&format!(
        "{WALLETS}[views]\nnone = \"SELECT [{{a: version}}] AS l, CAST(NULL AS DATE) AS d FROM wallet WHERE version < 0\""
    ));
    project.write("log/a.json", added("b", 1, "1.25") + &added("a", 1, "-3")).replay(0);
    let manifest: serde_json::Value = serde_json::from_str(&project.read("out/manifest.json")).unwrap();
    let wallet = manifest["tables"].as_array().unwrap().iter().find(|table| table["name"] == "wallet").unwrap();
    assert_eq!(
        (&manifest["foldline_format"], &manifest["sources"][0]["files"][0]["path"]),
        (&1.into(), &"a.json".into())
    );
    assert_eq!(
        (&wallet["rows"], &wallet["control_totals"]),
        (&2.into(), &serde_json::json!({ "version": "2", "balance": "-1.75" }))
    );
    assert_eq!(
        project.read("out/athena/wallet/symlink.txt").lines().collect::<Vec<_>>(),
        files_of(&project.read("out/duckdb.sql"), "wallet")
    );
    assert_has(
        &project.read("out/athena.sql"),
        &[
            "`balance` decimal(38,2)",
            "`l` array<struct<`a`:bigint>>",
            "`d` date",
            "`foldline_errors`",
            "out/athena/wallet/';",
        ],
    );

    let file = std::fs::File::open(&files_of(&project.read("out/duckdb.sql"), "none")[0]).unwrap();
    let reader = parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
    assert_eq!((reader.schema().fields().len(), reader.metadata().file_metadata().num_rows()), (2, 0));
}

#[test]
fn a_large_table_is_split_in_key_order_whatever_the_workers() {
    let project = Project::new(WALLETS);
    project.write(
        "log/a.json",
        (0..140_000).map(|wallet| added(&format!("a-long-common-prefix-{wallet}"), 1, "1")).collect::<String>(),
    );
    let files = ["1", "3"].map(|workers| {
        project.run(&["replay", "pipeline.toml", "--workers", workers]).exits(0);
        files_of(&project.read("out/duckdb.sql"), "wallet")
            .iter()
            .map(|path| std::fs::read(path).unwrap())
            .collect::<Vec<_>>()
    });
    assert!(files[0].len() == 2 && files[0] == files[1]);
    let rows = project.table("wallet");
    assert!(rows.len() == 140_000 && rows.is_sorted_by_key(|row| row.split('|').next().unwrap().to_string()));
}

#[test]
fn old_files_stay_for_the_grace_time_and_only_they_go() {
    let project = Project::new(&format!("{WALLETS}[views]\ngone = 'SELECT version FROM wallet'"));
    project.write("log/a.json", added("w", 1, "1")).write("out/data/mine.parquet/keep", "x").replay(0);
    let first = files_of(&project.read("out/duckdb.sql"), "wallet").remove(0);
    project.write(&format!("{first}.notes"), "mine").write("pipeline.toml", WALLETS).replay(0);
    assert_eq!((parquet_rows(std::fs::read(&first).unwrap()), commits(&project)), (vec!["w|1|1.00".into()], 3));

    // The second commit is as old as the grace time by now, but was current until this run.
    std::thread::sleep(Duration::from_millis(1100));
    project.write("pipeline.toml", with_grace("1s")).replay(0);
    assert!(!project.path(&first).exists() && !project.path("out/athena/gone").exists());
    assert_eq!(commits(&project), 4);

    project.write("pipeline.toml", with_grace("0s")).replay(0);
    assert_eq!((commits(&project), project.files("out/_foldline").len()), (3, 2));
    assert_eq!([project.read(&format!("{first}.notes")), project.read("out/data/mine.parquet/keep")], ["mine", "x"]);
}

#[test]
fn a_file_that_the_sink_did_not_write_is_never_replaced() {
    for (path, text, words) in [
        ("duckdb.sql", "SELECT 1;", "not written by Foldline"),
        ("athena.sql", "", "not written by Foldline"),
        ("manifest.json", "{}", "not written by Foldline"),
        ("athena/wallet/symlink.txt", "s3://bucket/data/mine.parquet", "not written by Foldline"),
        ("manifest.json", r#"{"foldline_format": 1, "pipeline": "other"}"#, "the pipeline `other`"),
        ("manifest.json", r#"{"foldline_format": 2, "pipeline": "wallets"}"#, "newer than this program"),
    ] {
        let project = Project::new(WALLETS);
        assert_has(
            &project.write("log/a.json", added("w", 1, "1")).write(&format!("out/{path}"), text).replay(1).error,
            &[words],
        );
        assert_eq!((project.files("out"), project.read(&format!("out/{path}"))), (vec![path.into()], text.into()));
    }
}

#[test]
fn no_sink_switches_unless_all_hold_their_data() {
    let project = Project::new(
        &WALLETS
            .replace("sinks.lake", "sinks.lake = { type = 'parquet', url = 'out' }\nsinks.second")
            .replace("\"out\"", "'second'"),
    );
    project.write("log/a.json", added("w", 1, "1")).write("second/data", "a file where a folder must go").replay(1);
    assert!(!project.path("out/duckdb.sql").exists());
}

/// Kills `replay` at random moments while its input grows. After each, `read` must find one whole commit:
/// it gives the bytes at a path from the sink's folder, or at a full one that a pointer names.
pub fn kill_at_any_moment(project: &Project, replay: impl Fn() -> Command, read: impl Fn(&str) -> Vec<u8>) {
    const WALLETS: usize = 300;
    let grow = |version: i64| {
        project.write(
            &format!("log/{version:04}.json"),
            (0..WALLETS).map(|wallet| added(&wallet.to_string(), version, "1")).collect::<String>(),
        )
    };
    let text = |path: &str| String::from_utf8(read(path)).unwrap();
    let rows = |files: &[String]| files.iter().flat_map(|path| parquet_rows(read(path))).collect::<Vec<_>>();
    let version_of = |files: &[String]| {
        let rows = rows(files);
        let version: usize = rows[0].split('|').nth(1).unwrap().parse().unwrap();
        assert!(rows.len() == WALLETS && rows.iter().all(|row| row.ends_with(&format!("|{version}|{version}.00"))));
        version
    };
    let time_a_run = || {
        let started = Instant::now();
        assert!(replay().stdout(Stdio::null()).status().unwrap().success());
        started.elapsed()
    };
    grow(1);
    let whole_run = time_a_run().min(time_a_run());
    for_each_seed(60, |seed, random| {
        grow(seed as i64 + 2);
        let mut child = replay().stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(whole_run.mul_f64(random.random_range(0.2..1.6)));
        child.kill().unwrap();
        assert!(child.wait().unwrap().code().is_none_or(|code| code == 0));

        let script = text("duckdb.sql");
        assert_eq!(
            rows(&files_of(&script, "total")),
            [format!("{}.00", WALLETS * version_of(&files_of(&script, "wallet")))]
        );
        version_of(&text("athena/wallet/symlink.txt").lines().map(String::from).collect::<Vec<_>>());
        let manifest: foldline_stores::manifest::Manifest = serde_json::from_str(&text("manifest.json")).unwrap();
        assert!(
            manifest
                .tables
                .iter()
                .flat_map(|table| &table.files)
                .all(|file| read(&file.path).len() as u64 == file.bytes)
        );
    });
    time_a_run();
}

pub fn pipeline_to_kill() -> String {
    format!("{}[views]\ntotal = 'SELECT sum(balance) AS total FROM wallet'", with_grace("0s"))
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_commit() {
    let project = Project::new(&pipeline_to_kill());
    kill_at_any_moment(
        &project,
        || project.command(&["replay", "pipeline.toml"]),
        |path| std::fs::read(project.path("out").join(path)).unwrap(),
    );
    assert_eq!(commits(&project), 1, "the next whole run removes what the killed ones left");
}

#[test]
fn runs_that_overlap_leave_every_pointer_on_one_commit() {
    let project = Project::new(&with_grace("0s"));
    project.write("log/a.json", added("w", 1, "1"));
    for _ in 0..40 {
        let start = |_| {
            project.command(&["replay", "pipeline.toml"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
        };
        assert!([0; 3].map(start).map(|mut child| child.wait().unwrap().success()).contains(&true));
        let files = files_of(&project.read("out/duckdb.sql"), "wallet");
        assert_eq!(project.read("out/athena/wallet/symlink.txt").lines().collect::<Vec<_>>(), files);
        assert_has(&project.read("out/manifest.json"), &[files[0].split_once("/out/").unwrap().1]);
        assert_eq!(project.table("wallet"), ["w|1|1.00"]);
    }
}
