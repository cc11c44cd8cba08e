//! Tests against MinIO and DuckDB. Run them with `scripts/services cargo test --release -- --ignored`.

use crate::sink::{kill_at_any_moment, pipeline_to_kill};
use crate::support::assert_has;
use crate::support::bucket::{Bucket, duckdb};
use crate::support::project::{Project, Ran, WALLETS, added};

#[test]
#[ignore = "needs MinIO and DuckDB"]
fn a_replay_from_and_to_s3_equals_one_on_disk() {
    let (bucket, project) = (Bucket::new(), Project::empty());
    let settings = ["--orders", "60000", "--lost", "0.001", "--forked", "0.001", "--malformed", "0.001"];
    for place in [".", &bucket.url] {
        Ran::of(&mut bucket.command(&project, &[&["gen", "orders", place], &settings[..]].concat())).exits(0);
    }
    bucket.write("events/_SUCCESS", String::new());
    project.write("s3.toml", project.read("orders.toml").replace("url = \"", &format!("url = \"{}/", bucket.url)));
    let [local, remote] = ["orders.toml", "s3.toml"]
        .map(|file| Ran::of(&mut bucket.command(&project, &["replay", file, "--json"])).exits(3));
    assert_eq!(local.counts(), remote.counts());

    project.write("s3.sql", bucket.script("out/duckdb.sql"));
    for table in ["order_summary", "finance_daily", "foldline_gaps", "foldline_rejects", "foldline_breaks"] {
        let [local, remote] = ["out/duckdb.sql", "s3.sql"]
            .map(|script| duckdb(&project.path(script), &format!("SELECT * FROM {table} ORDER BY ALL")));
        assert!(local == remote && !local.is_empty(), "{table}");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn text_files_globs_and_missing_sources_on_s3() {
    let (bucket, project) = (Bucket::new(), Project::empty());
    bucket.write("log/big é+%.json", (1..=70_000).map(|version| added("w", version, "1")).collect());
    bucket.write("logs-of-others/a.json", added("other", 1, "1"));
    for (url, code) in [("log", 0), ("log/", 0), ("log/big é+%.json", 0), ("lo?/*.json", 0), ("lo", 1)] {
        project.write("pipeline.toml", WALLETS.replace("url = \"log\"", &format!("url = \"{}/{url}\"", bucket.url)));
        Ran::of(&mut bucket.command(&project, &["replay", "pipeline.toml"])).exits(code);
        assert_eq!(project.table("wallet"), ["w|70000|70000.00"], "{url}");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_refusal_by_s3_is_explained_without_secrets() {
    let bucket = Bucket::new();
    let project = Project::new(&WALLETS.replace("url = \"log\"", &format!("url = \"{}\"", bucket.url)));
    let ran = Ran::of(bucket.command(&project, &["replay", "pipeline.toml"]).env("AWS_SECRET_ACCESS_KEY", "hunter2"))
        .exits(1);
    assert_has(&ran.error, &[&bucket.url, "SignatureDoesNotMatch"]);
    assert!(!ran.error.contains("hunter2"));
}

#[test]
#[ignore = "needs MinIO"]
fn a_kill_at_any_moment_leaves_a_whole_commit_on_s3() {
    let bucket = Bucket::new();
    let project = Project::new(&pipeline_to_kill().replace("\"out\"", &format!("\"{}\"", bucket.url)));
    let read = |path: &str| bucket.read(path.strip_prefix(&format!("{}/", bucket.url)).unwrap_or(path));
    kill_at_any_moment(&project, || bucket.command(&project, &["replay", "pipeline.toml"]), read);
}

#[test]
#[ignore = "needs DuckDB"]
fn duckdb_reads_every_type_under_any_name() {
    let view = r#"SELECT balance AS "the ""sum""", version > 0 AS b, CAST(version AS INT) AS i, CAST(0.5 AS DOUBLE) AS f,
        DATE '2026-01-02' AS d, TIMESTAMP '9999-12-31 23:59:59.999999' AS t, [{k: aggregate_id}] AS l FROM wallet"#;
    let pipeline = WALLETS.replace("\"out\"", "\"it's [a]*/k=v\"");
    let project = Project::new(&format!("{pipeline}[views]\n\"../x\\\"; DROP\" = '''{view}'''"));
    project.write("log/a.json", added("w", 1, "9007199254740993.01")).replay(0);
    let script = project.path("it's [a]*/k=v/duckdb.sql");
    let row = duckdb(&script, r#"SELECT *, typeof("the ""sum""") FROM "../x""; drop""#);
    assert_eq!(
        row,
        "9007199254740993.01|true|1|0.5|2026-01-02|9999-12-31 23:59:59.999999+00|[{'k': w}]|DECIMAL(38,2)\n"
    );
    assert_eq!(duckdb(&script, "SELECT count(raw) FROM foldline_rejects"), "0\n");
}
