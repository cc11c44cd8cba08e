//! Files as people save them: the tables of the clean file, or a message that names the setting.

use crate::support::assert_has;
use crate::support::project::Project;

const EVENTS: &str = r#"name = "payments"
sinks.lake = { type = "parquet", url = "out" }
[aggregates.paid]
from = ["log"]
state = { who = "text", price = "decimal(18,3)", due = "date", at = "timestamp" }
[aggregates.paid.events.Paid]
fields = { who = "text", unit_price = "decimal(18,3)", due = "date" }
set = { who = "payload.who", price = "payload.unit_price", due = "payload.due", at = "occurred_at" }
[sources.log]
type = "files"
url = "in"
envelope.payload = "*"
"#;
const REFERENCE: &str = r#"name = "payments"
sinks.lake = { type = "parquet", url = "out", tables = ["paid"] }
[tables.paid]
url = "in"
columns.aggregate_id = "text"
columns.version = "bigint"
columns.who = "text"
columns.unit_price = "decimal(18,3)"
columns.due = "date"
columns.occurred_at = "timestamp"
"#;

const CSV: &str = "aggregate_id;version;event_type;who;unit_price;due;occurred_at
a;1;Paid;Zoë;1234;2026-01-31;2026-01-31T14:05:00Z
b;1;Paid;Al;-0.25;2026-04-03;2026-04-03T00:00:00Z
";
const JSON: &str = r#"[
{"aggregate_id": "a", "version": 1, "event_type": "Paid", "who": "Zoë", "unit_price": 1234,
 "due": "2026-01-31", "occurred_at": "2026-01-31T14:05:00Z"},
{"aggregate_id": "b", "version": 1, "event_type": "Paid", "who": "Al", "unit_price": -0.25,
 "due": "2026-04-03", "occurred_at": "2026-04-03T00:00:00Z"}]
"#;
const TIME: &str = "2026-01-31T14:05:00Z";
const TABLE: [&str; 2] =
    ["a|1|Zoë|1234.000|2026-01-31|2026-01-31T14:05:00Z", "b|1|Al|-0.250|2026-04-03|2026-04-03T00:00:00Z"];

/// The file as events, and as a reference table.
fn projects(settings: &str, bytes: &[u8]) -> [Project; 2] {
    [EVENTS, REFERENCE].map(|pipeline| {
        let project = Project::new(&format!("{pipeline}{settings}"));
        project.write(if bytes.starts_with(b"[") { "in/a.json" } else { "in/a.csv" }, bytes);
        project
    })
}

#[track_caller]
fn assert_same(settings: &str, bytes: impl AsRef<[u8]>) {
    for project in projects(settings, bytes.as_ref()) {
        project.replay(0);
        assert_eq!(project.table("paid"), TABLE, "{}", bytes.as_ref().escape_ascii());
    }
}

/// One record is left out, and listed.
#[track_caller]
fn assert_left_out(settings: &str, bytes: impl AsRef<[u8]>, message: &[&str]) {
    let findings = ["foldline_rejects", "foldline_errors"];
    for (project, findings) in projects(settings, bytes.as_ref()).iter().zip(findings) {
        project.replay(3);
        assert_eq!(project.table("paid").len(), 1, "{}", bytes.as_ref().escape_ascii());
        assert_has(&project.table(findings).concat(), message);
    }
}

#[track_caller]
fn assert_refused(settings: &str, bytes: impl AsRef<[u8]>, message: &[&str]) {
    for project in projects(settings, bytes.as_ref()) {
        assert_has(&project.replay(1).error, message);
    }
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn the_delimiter_and_the_header_are_found() {
    for delimiter in [",", ";", "\t", "|"] {
        assert_same("", CSV.replace(';', delimiter));
    }
    assert_same("", CSV.replace("unit_price", " Unit Price").replace("event_type", "Event-Type"));
    assert_same("", CSV.replace('\n', "\r\n;;;;;;\r\n\r\n"));
    for title in ["\u{feff}Payments, \"April\"\r\n\r\nExported;today\r\n", "sep=;\n", &"x\n".repeat(20)] {
        assert_same("", format!("{title}{CSV}"));
    }
    assert_refused("", "x\n".repeat(21) + CSV, &["no column `aggregate_id`"]);
    assert_refused("delimiter = ','", CSV, &["set `delimiter`"]);
}

#[test]
fn a_record_above_the_header_is_no_title() {
    assert_refused("", format!("c;1;Paid;Cy;1;2026-01-31;{TIME}\n{CSV}"), &["no column `aggregate_id`"]);
}

#[test]
fn a_parked_record_keeps_its_header_across_a_restart() {
    let project = Project::new(&format!("checkpoints = 'state'\n{EVENTS}decimal = ','"));
    let saved = format!("Payments\n{}", CSV.replace("unit_price", "Unit Price").replace('.', ","));
    project.write("in/a.csv", saved.replace("a;1", "a;2").replace("1234", "1.234")).replay(3);
    project.write("in/b.csv", saved.replace("1234", "1").replace(';', "\t")).replay(0);
    assert_eq!(project.table("paid"), [&TABLE[0].replace("a|1", "a|2"), TABLE[1]]);
}

#[test]
fn encodings() {
    let western: Vec<_> = CSV.chars().map(|letter| letter as u8).collect();
    assert_same("", utf16(&format!("\u{feff}{CSV}")));
    assert_same("encoding = 'utf-16le'", utf16(CSV));
    assert_same("encoding = 'windows-1252'", &western);
    assert_same("encoding = 'windows-1252'", format!("\u{feff}{CSV}"));
    assert_left_out("", &western, &["UTF-8", "`encoding`"]);
    assert_refused("encoding = 'western'", &western, &["no known encoding"]);
}

#[test]
fn a_pipeline_file_from_windows() {
    let text = format!("\u{feff}{}", EVENTS.replace('\n', "\r\n"));
    for bytes in [utf16(&text), text.into_bytes()] {
        let project = Project::empty();
        project.write("pipeline.toml", bytes).write("in/a.csv", CSV).replay(0);
        assert_eq!(project.table("paid"), TABLE);
    }
}

#[test]
fn numbers() {
    for number in ["1234,00", "1,234.00", "1.234,00", "1 234", "1\u{a0}234,00", "1'234.00", " +1234 "] {
        assert_same("", CSV.replace("1234", number));
    }
    assert_same("", CSV.replace("-0.25", "−0,25"));
    assert_same("", JSON);
    assert_same("", JSON.replace("1234", "\"1234\"").replace(": 1,", ": \"1\","));
    for number in ["$1234", "(1234)", "1234-", "12 34", "1,2,34"] {
        assert_left_out("", CSV.replace("1234", number), &[number, "is not a number"]);
    }
}

#[test]
fn a_mark_that_could_be_either_needs_decimal() {
    let (comma, point) = (CSV.replace("1234", "1,234"), CSV.replace("1234", "1.234").replace("-0.25", "-0,25"));
    assert_left_out("", &comma, &["\"1,234\"", "set decimal = "]);
    assert_same("decimal = '.'", &comma);
    assert_refused("", &point, &["\"1.234\" on line 2", "\"-0,25\" on line 3", "set decimal = "]);
    assert_same("decimal = ','", &point);
    assert_left_out("decimal = ','", CSV, &["\"-0.25\"", "`decimal`"]);
    assert_refused("decimal = ','", JSON, &["`decimal` applies only to CSV"]);
}

#[test]
fn json_in_a_cell_keeps_its_decimal_point() {
    let project = Project::new(&EVENTS.replace("envelope.payload = \"*\"", "decimal = ','"));
    let cell = r#""{""who"": ""Al"", ""unit_price"": 1.234, ""due"": ""2026-01-31""}""#;
    project.write("in/a.csv", format!("aggregate_id;version;event_type;payload\na;1;Paid;{cell}\n")).replay(0);
    assert_eq!(project.table("paid"), ["a|1|Al|1.234|2026-01-31|NULL"]);
}

#[test]
fn times() {
    for time in [
        "2026/01/31 14:05",
        "1/31/2026 2:05 PM",
        "31.01.2026 15:05:00 +01:00",
        "2026-01-31 14:05:00 UTC",
        "Sat, 31 Jan 2026 15:05:00 +0100",
    ] {
        assert_same("", CSV.replace(TIME, time));
        assert_same("", JSON.replace(TIME, time));
    }
    for day in ["31.01.2026", "31 Jan 2026", "January 31, 2026"] {
        assert_same("", CSV.replace("2026-01-31;", &format!("{day};")));
    }
    for time in ["31/01/26", "31/01/2026 25:00", "2026-02-30"] {
        assert_left_out("", CSV.replace(TIME, time), &[time]);
    }
}

#[test]
fn a_day_that_could_be_a_month_needs_dates() {
    for clean in [CSV, JSON] {
        let on = |day| clean.replacen("2026-04-03", day, 1);
        assert_left_out("", on("03/04/2026"), &["\"03/04/2026\"", "set dates = "]);
        assert_same("dates = 'dmy'", on("03/04/2026"));
        assert_same("dates = 'mdy'", on("4/3/2026"));
        assert_left_out("dates = 'mdy'", on("31/01/2026"), &["\"31/01/2026\"", "`dates`"]);
    }
}

#[test]
fn a_time_that_is_a_number_needs_epoch() {
    for (unit, places) in [("s", 0), ("ms", 3), ("us", 6), ("ns", 9)] {
        let number = format!("1769868300{}", "0".repeat(places));
        for text in [CSV.replace(TIME, &number), JSON.replace(&format!("\"{TIME}\""), &number)] {
            assert_left_out("", &text, &[&number, "set epoch = "]);
            assert_same(&format!("epoch = '{unit}'"), &text);
        }
    }
}
