//! `foldline test`.

use serde_json::json;

use crate::support::assert_has;
use crate::support::project::{Project, Ran};
use crate::support::service::BANK;

/// Every place that it names is one that a test must leave alone.
const SHOP: &str = r#"name = "shop"
checkpoints = "state"
sinks.lake = { type = "parquet", url = "out" }
tables.billed = { url = "missing.csv", columns = { id = "text", cents = "decimal(12,2)", memo = "text" } }
views.by_region = "SELECT region, sum(payload.amount) AS amount FROM wallet_events GROUP BY region"
profiles.strict.aggregates.wallet.events.Added.require = "payload.amount < 5"
[sources.log]
type = "files"
url = "missing"
first_version = 0
filter = "kind <> 'ping'"
envelope = { aggregate_id = "stream", event_type = "kind", region = "upper(country)", rank = "CAST(n AS INT)" }
[aggregates.wallet]
from = ["log"]
state = { balance = "decimal(38,2) default 0", tags = "text[]", rank = "int" }
events.Added = { fields = { amount = "decimal(38,2)", tags = "text[] null" }, set = { balance = "state.balance + payload.amount", tags = "payload.tags", rank = "rank" } }
[reconcile.billed]
expected = "SELECT id, cents FROM billed"
actual = "SELECT aggregate_id AS id, balance AS cents FROM wallet WHERE rank = 1"
key = ["id"]
"#;

fn test(pipeline: &str, tests: &str, more: &[&str]) -> Ran {
    let project = Project::new(pipeline);
    project.write("pipeline.test.toml", tests).write("tmp/.keep", "");
    let ran = Ran::of(project.command(&[&["test", "pipeline.toml"], more].concat()).env("TMPDIR", project.path("tmp")));
    assert_eq!(project.files(""), ["pipeline.test.toml", "pipeline.toml", "tmp/.keep"]);
    ran
}

#[test]
fn the_examples_pass_their_tests() {
    for name in ["orders", "marketplace"] {
        let path = format!("{}/configs/{name}.toml", env!("CARGO_MANIFEST_DIR"));
        assert_has(&Project::empty().run(&["test", &path]).exits(0).out, &["5 tests: 5 passed, 0 failed"]);
    }
}

#[test]
fn given_events_and_rows_go_through_the_dataflow_and_compare_by_type() {
    let tests = r#"
[tests.exact]
given = [
  { type = "Added", id = "w1", region = "EU", rank = 1, payload.amount = 90_071_992_547_409_931.10 },
  { type = "Added", id = "w1", region = "EU", rank = 1, payload = { amount = +0.2, tags = ["a"] } },
  { type = "Added", id = 7, payload.amount = "1" },
]
tables.billed = [{ id = "w1", cents = 5 }]
expect.Wallet = [{ version = 0 }, { aggregate_id = "w1", version = 1, balance = 90071992547409931.300, tags = ["a"] }]
expect.by_region = [{}, { region = {}, amount = 1.00 }]
expect.billed = [{ cents = 5.0, memo = {} }]
expect.foldline_breaks = [{ key = "w1", kind = "mismatch" }]

[tests.sequenced]
given = [
  { type = "Added", id = "w1", version = 1, payload.amount = 2 },
  { type = "Added", id = "w1", version = 0, payload.amount = 1 },
  { type = "Added", id = "w1", version = 1, payload.amount = 2 },
  { type = "Added", id = "w1", version = 1, payload.amount = 9 },
  { type = "Added", id = "w1", version = 5, payload.amount = 1 },
]
expect.wallet = [{ balance = 3 }]
expect.foldline_rejects = [{ reason = "fork" }]
expect.foldline_gaps = [{ missing_version = 2, parked = 1 }]

[tests.empty]
expect.wallet = []
"#;
    assert_has(&test(SHOP, tests, &[]).exits(0).out, &["3 passed"]);
    assert_has(&test(SHOP, tests, &["--only", "seq"]).exits(0).out, &["1 test: 1 passed"]);
    assert_has(&test(SHOP, tests, &["--only", "other"]).exits(1).error, &["no test has \"other\""]);
    assert_has(&test(SHOP, tests, &["--profile", "strict"]).exits(1).out, &["FAILED  exact", "poison"]);
}

#[test]
fn a_failure_shows_what_was_expected_beside_what_came() {
    let tests = r#"
[tests.rows]
commands = [{ send = "account.move", id = "a", fields.amount = 1.5 }, { send = "account.move", id = "b", fields.amount = 2 }]
expect.account = [{ balance = 1.51 }, { balance = 2 }]
[tests.events]
given = [{ type = "Moved", id = "a", payload.amount = 3 }]
commands = [{ send = "account.close", id = "a", emits = { type = "Moved", payload.amount = -3 } }]
[tests.message]
commands = [{ send = "account.move", id = "a", fields.amount = 0, refused = "nothing" }]
[tests.refusal]
commands = [{ send = "account.close", id = "a" }]
[tests.finding]
given = [{ type = "Moved", id = "a", payload.amount = -3 }]
[tests.sound]
commands = [{ send = "account.move", id = "a", fields.amount = 0, refused = "nothing moves" }]
"#;
    assert_has(
        &test(BANK, tests, &[]).exits(1).out,
        &[
            "account, beside 1 as expected\n    expected  {\"balance\":1.51}\n    actual    {\"aggregate_id\":\"a\",\"balance\":1.50}",
            "command 1, account.close\n    expected  Moved {\"amount\":-3.00}\n    actual    Moved {\"amount\":-3.00}\n              Closed {}",
            "expected  refused: nothing\n    actual    refused: nothing moves",
            "expected  accepted\n    actual    not_found: there is no account \"a\"",
            "foldline_rejects\n    expected  nothing\n    actual    {\"reason\":\"poison\"",
            "ok      sound\n6 tests: 1 passed, 5 failed",
        ],
    );
    let report = test(BANK, tests, &["--json"]).exits(1).json();
    assert_eq!([&report["passed"], &report["failed"]], [1, 5]);
    assert_eq!(report["tests"][2]["failures"][0]["actual"], json!(["refused: nothing moves"]));
}

#[test]
fn every_mistake_in_the_tests_has_its_line_and_column() {
    let tests = r#"[tests.wrong]
given = [{ type = "Moved", id = "a", version = 3 }, { type = "Moved" }]
commands = [{ send = "account.mvoe" }, { send = "account.close", emits = "Clsoed" }]
expect.account = [{ balanse = 1 }, { balance = 0.001 }]
expect.acount = []
tables.rates = []
expected = 1
"#;
    assert_has(
        &test(BANK, tests, &[]).exits(1).error,
        &[
            "pipeline.test.toml has 9 mistakes",
            ":2:38: the next version is 1",
            ":2:53: `id` is missing",
            ":3:23: unknown command `account.mvoe`\n  hint: did you mean `account.move`?",
            ":3:75: unknown event `Clsoed`",
            ":4:21: unknown column or field `balanse`",
            ":4:48: balance: 0.001 does not fit decimal(38,2) exactly",
            ":5:8: unknown table `acount`\n  hint: did you mean `account`?",
            ":6:8: unknown reference table `rates`",
            ":7:1: unknown key `expected`",
        ],
    );
    assert_has(&test(BANK, "", &[]).exits(1).error, &["the file has no test"]);
    assert_has(&test(BANK, "", &["other.toml"]).exits(1).error, &["cannot read the tests in other.toml"]);
}

#[test]
fn commands_go_on_from_events_before_the_log() {
    let pipeline =
        BANK.replace("[\"log\"]", "[\"old\", \"log\"]") + "[sources.old]\ntype = \"files\"\nurl = \"missing\"";
    let tests = r#"
[tests.both]
given = [{ type = "Moved", id = "a", source = "old", payload.amount = 3 }, { type = "Moved", id = "a", payload.amount = 4 }]
commands = [{ send = "account.tip", id = "a" }]
expect.account = [{ version = 3, balance = 7.01 }]
[tests.neither]
commands = [{ send = "account.move", id = "a", fields.amount = 1 }]
"#;
    test(&pipeline, tests, &[]).exits(0);
}

#[test]
fn sagas_run_to_rest_and_call_only_the_stand_in() {
    let provider = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let sagas = r#"
[sagas.review]
on = "account.Moved"
when = "payload.amount > 100"
id = "aggregate_id"
compensate = { command = "account.close", id = "aggregate_id" }
steps = [
  { name = "approve", wait = true, result = { yes = "boolean" }, require = "result.yes", timeout = "7d" },
  { name = "report", call = "office", path = "/reports/{operation_id}", body.amount = "payload.amount" },
]
"#;
    let pipeline = format!("{BANK}{sagas}[providers.office]\nurl = \"http://{}\"", provider.local_addr().unwrap());
    let tests = r#"
[tests.waits]
commands = [{ send = "account.move", id = "a", fields.amount = 200 }, { pass = "6d" }]
expect.review = [{ status = "waiting", step = "approve" }]
[tests.expires]
commands = [{ send = "account.move", id = "a", fields.amount = 200 }, { pass = "8d" }]
expect = { review = [{ status = "compensated" }], account = [] }
[tests.approved]
commands = [{ send = "account.move", id = "a", fields.amount = 200 }, { send = "review.approve", id = "a", fields.yes = true }]
calls = [{ provider = "office", path = "/reports/*", body.amount = 200.00 }]
expect.review = [{ status = "completed" }]
[tests.other_call]
commands = [{ send = "account.move", id = "a", fields.amount = 200 }, { send = "review.approve", id = "a", fields.yes = true }]
calls = [{ provider = "office", path = "/other" }]
"#;
    let parts =
        ["FAILED  other_call", "expected  office /other {}\n    actual    office /reports/", "3 passed, 1 failed"];
    assert_has(&test(&pipeline, tests, &[]).exits(1).out, &parts);
    provider.set_nonblocking(true).unwrap();
    assert!(provider.accept().is_err());
}

#[test]
fn no_broker_or_database_is_asked() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let pipeline = BANK.replace("type = \"log\"", &format!("type = \"log\"\nurl = \"postgres://u@{address}/d\""))
        + &format!(
            r#"[outbox]
brokers = "{address}"
topic = "out"
[sources.clicks]
type = "kafka"
brokers = "{address}"
topics = ["clicks"]
envelope = {{ aggregate_id = "key" }}
[aggregates.page]
from = ["clicks"]
events.Clicked = {{}}
[tables.rates]
type = "postgres"
url = "postgres://u@{address}/d"
table = "rates"
columns = {{ rate = "decimal(9,4)" }}
[tables.served]
sink = "store"
table = "account"
[sinks.store]
type = "postgres"
url = "postgres://u@{address}/d"
tables = ["account"]
[reconcile.served]
expected = "SELECT aggregate_id, balance FROM account"
actual = "SELECT aggregate_id, balance FROM served"
key = ["aggregate_id"]
"#
        );
    let tests = r#"
[tests.apart]
given = [{ type = "Clicked", id = "home" }]
tables.rates = [{ rate = 0.19 }]
commands = [{ send = "account.move", id = "a", fields.amount = 1 }]
expect = { page = [{ version = 1 }], account = [{ balance = 1 }], rates = [{ rate = 0.19 }] }
"#;
    test(&pipeline, tests, &[]).exits(0);
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
}
