//! Mistakes in a pipeline file.

use foldline_model::limits::EXPRESSION_DEPTH;

use crate::support::assert_has;
use crate::support::engine::{record, run_once, try_plan};
use crate::support::project::{Project, Ran, WALLETS};

const TABLE: &str = "[aggregates.t]\nfrom = ['log']\nstate = { n = 'bigint', s = 'text' }\nevents.A.fields.v = 'int'\nevents.B.fields.v = 'text'\n";

#[test]
fn every_mistake_is_reported_at_once_with_its_place() {
    let project = Project::new(
        r#"name = "p"
[sources.log]
type = "files"
url = "${NOWHERE}"
fromat = "csv"
[aggregates.a]
from = ["log", "lgo"]
state = { total = "bigint default 0", due = "decimal(40,2)", tag = "txt" }
[aggregates.a.events.E]
fields = { amount = "bigint" }
set.total = "state.total + payload.amout"
set.totl = "1"
require = "occurred_at < now()"
[views]
v = """
SELECT aggregate_id
FROM a WHERE total >> ) 1"""
w = "SELECT * FROM v"
x = "SELECT totals FROM a"
[sinks.s]
type = "parquet"
"#,
    );
    let ran = project.run(&["check", "pipeline.toml"]).exits(1);
    assert_has(
        &ran.error,
        &[
            "has 11 mistakes",
            "pipeline.toml:4:10: the environment variable NOWHERE is not set",
            "pipeline.toml:5:1: unknown key `fromat`\n  hint: did you mean `format`?",
            "pipeline.toml:7:17: unknown source `lgo`\n  hint: did you mean `log`?",
            "pipeline.toml:8:46: a decimal needs",
            "pipeline.toml:8:69: unknown type `txt`\n  hint: did you mean `text`?",
            "pipeline.toml:11:36: unknown field `amout` in `payload`\n  hint: did you mean `amount`?",
            "pipeline.toml:12:5: unknown state column `totl`",
            "pipeline.toml:13:26: now() reads the clock",
            "pipeline.toml:17:23: syntax error",
            "pipeline.toml:19:13: unknown column `totals`\n  hint: did you mean `total`?",
            "pipeline.toml:20:8: `url` is missing",
        ],
    );
    assert_eq!(project.run(&["replay", "pipeline.toml"]).exits(1).error, ran.error);
}

#[test]
fn unsupported_sql_is_refused_by_name() {
    let cases = [
        ("SELECT n FROM t ORDER BY n", "ORDER BY"),
        ("SELECT n FROM t LIMIT 3", "LIMIT"),
        ("SELECT a.n FROM t a CROSS JOIN t b", "cross join"),
        ("SELECT a.n FROM t a JOIN t b ON a.n < b.n", "without an equality"),
        ("SELECT n FROM t WHERE n IN (SELECT n FROM t)", "IN with a subquery"),
        ("SELECT n FROM t WHERE EXISTS (SELECT 1 FROM t)", "EXISTS"),
        ("SELECT (SELECT max(n) FROM t) AS m FROM t", "subquery outside FROM"),
        ("SELECT n FROM t EXCEPT SELECT n FROM t", "EXCEPT"),
        ("SELECT median(n) AS m FROM t", "median()"),
        ("SELECT rank() OVER (ORDER BY n) AS r FROM t", "rank()"),
        ("SELECT sum(n) OVER () AS r FROM t", "window function sum()"),
        ("SELECT row_number() OVER (ORDER BY n) AS r FROM t", "only for top-k"),
        ("SELECT s, count(*) AS c FROM t GROUP BY ROLLUP (s)", "ROLLUP"),
        ("SELECT DISTINCT ON (s) n FROM t", "DISTINCT ON"),
        ("WITH RECURSIVE r AS (SELECT 1) SELECT * FROM r", "RECURSIVE"),
        ("SELECT n FROM t TABLESAMPLE (10 PERCENT)", "TABLESAMPLE"),
        ("SELECT random() AS r FROM t", "random() reads the clock or draws"),
        ("SELECT current_date AS d FROM t", "current_date()"),
        ("SELECT array_avg([n]) AS a FROM t", "through a float"),
        ("SELECT CAST(n AS TIMESTAMP) AS a FROM t", "to_timestamp_millis"),
        ("SELECT divide(n, 2, 0, 'nearest') AS a FROM t", "half_even"),
        ("SELECT payload.v FROM t_events", "declared as int in A and as text in B"),
        ("SELECT a.n, b.n FROM t a JOIN t b ON a.s = b.s", "two columns are named `n`"),
        ("SELECT n, a.n AS m FROM t a FULL JOIN t b USING (n)", "merged column"),
        ("SELECT count(t.*) AS n FROM t", "count(TABLE.*)"),
        ("SELECT n << 62 AS n FROM t", "<<"),
        ("SELECT CAST(n AS DATE) AS d FROM t", "cannot become date"),
        ("SELECT sha256(s) AS h FROM t", "encode(x, 'hex')"),
        ("SELECT uper(s) AS h FROM t", "did you mean `upper`"),
        ("SELECT array_append([{qty: n, sku: s}], {qtty: n, sku: s}) AS l FROM t", "did you mean `qty`"),
        ("SELECT * FROM v", "reads itself"),
        ("SELECT * FROM tt", "did you mean `t`"),
        ("SELECT n FROM t; DROP TABLE t", "syntax error"),
        ("DELETE FROM t", "not supported"),
    ];
    let accepted = cases.iter().filter_map(|(sql, words)| match try_plan(&format!("{TABLE}[views]\nv = \"{sql}\"")) {
        Err(mistakes) if mistakes.contains(words) => None,
        other => Some(format!("{sql}: {:?}", other.err())),
    });
    assert_eq!(accepted.collect::<Vec<_>>(), [""; 0]);
    assert!(try_plan(&format!("{TABLE}[views]\nv = 'SELECT count(*) AS n FROM (SELECT * FROM t_events) e'")).is_ok());
}

#[test]
fn sql_works_up_to_its_limits_and_is_refused_past_them() {
    let rule = |sql: &str| format!("{TABLE}events.C.set.n = \"{sql}\"");
    let depth = EXPRESSION_DEPTH - 2;
    let nested =
        |open: &str, close: &str, times: usize| format!("{}state.n{}", open.repeat(times), close.repeat(times));
    for sql in [
        nested("abs(", ")", depth),
        nested("", " + 0", depth),
        nested("coalesce(1 + ", ", 1)", depth / 2),
        nested("CASE WHEN version > 0 THEN ", " END", depth - 1),
        format!(
            "CASE WHEN version IN ({}) THEN 1 END",
            (0..5000).map(|number| number.to_string()).collect::<Vec<_>>().join(",")
        ),
    ] {
        assert_eq!(run_once(&rule(&sql), &[record("k", 1, "C", "")]).counts.applied, 1);
    }
    for sql in [
        nested("(", ")", 5000),
        nested("", " + 1", 5000),
        nested("", " + 1", 500_000),
        nested("NOT ", "", 300),
        nested("nullif(", ", 1)", 60),
    ] {
        assert_has(&try_plan(&rule(&sql)).unwrap_err(), &["than the limit of"]);
    }
    let doubling = (1..40)
        .map(|step| format!(", c{step} AS (SELECT n FROM c{0} UNION ALL SELECT n FROM c{0})", step - 1))
        .collect::<String>();
    assert_has(
        &try_plan(&format!("{TABLE}[views]\nv = 'WITH c0 AS (SELECT n FROM t){doubling} SELECT n FROM c39'"))
            .unwrap_err(),
        &["than the limit of"],
    );
    assert_has(
        &try_plan(&TABLE.replace("'bigint'", &format!("'int{}'", "[]".repeat(100)))).unwrap_err(),
        &["than the limit of"],
    );
}

#[test]
fn the_environment_is_read_and_secrets_are_not_shown() {
    let project = Project::new(&WALLETS.replace("url = \"log\"", "url = \"${FOLDER:-log}\""));
    project.run(&["check", "pipeline.toml"]).exits(0);
    for url in
        ["s3://key:hunter2@bucket/log", "s3://bucket/log?X-Amz-Signature=hunter2", "https://key:hunter2@host/log"]
    {
        let ran = Ran::of(project.command(&["check", "pipeline.toml"]).env("FOLDER", url)).exits(1);
        assert!(ran.error.contains("URL") && !ran.error.contains("hunter2"), "{}", ran.error);
    }
    project.write("pipeline.toml", format!("{WALLETS}filter = \"token = 1 '${{TOKEN}}'\""));
    assert_has(
        &Ran::of(project.command(&["check", "pipeline.toml"]).env("TOKEN", "hunter2")).exits(1).error,
        &["found: '${TOKEN}'"],
    );
}

#[test]
fn a_file_from_windows_is_the_same_file() {
    let text = format!("\u{feff}{}", WALLETS.replace('\n', "\r\n"));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        Project::empty().write("p.toml", bytes).run(&["check", "p.toml"]).exits(0);
    }
}

#[test]
fn wrong_usage_and_wrong_files_have_their_exit_status() {
    let project = Project::new("name = \"p\nx = [");
    assert_has(&project.run(&["check", "pipeline.toml"]).exits(1).error, &["pipeline.toml:1:", "pipeline.toml:2:"]);
    assert_has(&project.run(&["check", "none.toml"]).exits(1).error, &["cannot read none.toml"]);
    for args in
        [&["replay"][..], &["replay", "pipeline.toml", "--workers", "0"], &["gen", "orders", "d", "--lost", "2"]]
    {
        project.run(args).exits(2);
    }
}

#[test]
fn the_pipelines_in_the_manual_have_no_mistakes() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages =
        root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path()).chain([root.join("README.md")]);
    let mut checked = 0;
    for page in pages
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
        .map(|path| std::fs::read_to_string(path).unwrap())
    {
        for example in page.split("```toml\n").skip(1).filter(|example| example.starts_with("name =")) {
            Project::new(example.split("```").next().unwrap()).run(&["check", "pipeline.toml"]).exits(0);
            checked += 1;
        }
    }
    assert!(checked >= 2);
}

#[test]
fn mistakes_about_kafka_are_found_without_a_broker() {
    let text = |source: &str, sink: &str| {
        let source = format!(
            "type = 'kafka'\nbrokers = ['127.0.0.1:1']\ntopics = ['in']\n{source}\n[sinks.feed]\ntype = 'kafka'\nbrokers = '127.0.0.1:1'\n{sink}"
        );
        WALLETS.replace("sinks.lake", "# ").replace("type = \"files\"\nurl = \"log\"", &source)
    };
    Project::new(&text("properties.fetch.wait.max.ms = 5", "")).run(&["check", "pipeline.toml"]).exits(0);
    for (source, sink, words) in [
        ("url = 'log'", "", "unknown key `url`"),
        ("properties = { 'isolation.level' = 'read_uncommitted' }", "", "Foldline sets `isolation.level` itself"),
        ("properties = { 'sasl.pasword' = 'hunter2-secret' }", "", "property `sasl.pasword` is wrong"),
        ("properties = { 'security.protocol' = 'hunter2-secret' }", "", "property `security.protocol` is wrong"),
        ("envelope.event_type = 'headers.type'", "", "headers['name']"),
        ("archive_interval = 'soon'", "", "not a duration"),
        ("", "topic = 'out'", "several tables would share this topic"),
        ("", "topic = 'a b.{table}'", "cannot name a topic"),
        ("", "topic = 'in'\ntables = ['wallet']", "uses the topic `in`"),
    ] {
        let error = Project::new(&text(source, sink)).run(&["check", "pipeline.toml"]).exits(1).error;
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
}
