//! `foldline init`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Float64Array, Int32Array, StringArray, TimestampMillisecondArray};

use crate::support::assert_has;
use crate::support::project::{Project, parquet};

/// The draft, which has been checked and has applied that many events of the sample.
#[track_caller]
fn drafted(name: &str, sample: impl AsRef<[u8]>, applied: u64) -> (String, Project) {
    let project = Project::empty();
    project.write(name, sample).run(&["init", name, "--out", "pipeline.toml"]).exits(0);
    let draft = project.read("pipeline.toml");
    assert_eq!(project.files("").len(), 2);
    project.write("pipeline.toml", draft.replace("pipeline-tables", "out"));
    project.run(&["check", "pipeline.toml"]).exits(0);
    assert_eq!(project.replay(0).json()["applied"], applied, "{draft}");
    (draft, project)
}

#[test]
fn json_gives_the_envelope_exact_types_and_a_state() {
    let sample = r#"
{"streamId":"o1","eventNumber":0,"eventType":"Placed","metadata":{"eventId":"e1","timestamp":1767225600000},"data":{"lines":[{"sku":"007","price":1.5,"note":"x"},{"sku":"8","price":20}],"due":"2026-02-01","gift":true}}
{"streamId":"o1","eventNumber":1.0,"eventType":"Paid","metadata":{"eventId":"e2","timestamp":1767225601000},"data":{"amount":90071992547409931.10,"at":"2026-01-01T10:00:00+02:00"}}
{"streamId":"o1","eventNumber":2,"eventType":"Paid","metadata":{"eventId":"e3","timestamp":1767225602000},"data":{"amount":"0.205","tries":2,"at":null}}
"#;
    let (draft, project) = drafted("events.json.zst", zstd::encode_all(sample.as_bytes(), 1).unwrap(), 3);
    assert_has(
        &draft,
        &[
            "first_version = 0",
            "aggregate_id = \"streamid\"",
            "to_timestamp_millis(",
            "fields.lines = \"struct(sku text, price decimal(18,2), note text null)[]\"",
            "fields.due = \"date\"",
            "fields.gift = \"boolean\"",
            "fields.amount = \"decimal(38,3)\"",
            "fields.at = \"timestamp null\"",
            "fields.tries = \"bigint null\"",
        ],
    );
    assert_eq!(
        project.table("entity_summary"),
        ["o1|2|Paid|2026-01-01T00:00:02Z|90071992547409931.305|2026-02-01|true|2026-01-01T08:00:00Z|2"]
    );
}

#[test]
fn csv_without_versions_is_numbered_as_it_arrives() {
    let sample = "\u{feff}Seq;Order ID;Activity;Date;Amount;Zip;Fee\r\n\
        1;A;Create Fine;01/02/2024;35;01234;\r\n2;B;Create Fine;01/02/2024;36;11234;\r\n\
        3;A;\"Pay; late\";03/02/2024;5;;1,50\r\n4;B;\"Pay; late\";03/02/2024;6;;2,50\r\n";
    let (draft, project) = drafted("log.csv", sample, 4);
    assert_has(
        &draft,
        &[
            "delimiter = \";\"",
            "versions = \"arrival\"",
            "`seq` does not count each aggregate's events",
            "`order id` is only a guess",
            "`date` is not ISO 8601, as in \"01/02/2024\"",
            "fields.amount = \"decimal(18,2)\"",
            "fields.zip = \"text\"",
            "fields.fee = \"text\"  # \"1,50\" is no plain number",
        ],
    );
    assert_eq!(project.table("order_summary")[0], "A|2|Pay; late|35.00|5.00|3|03/02/2024|01234|1,50");
}

#[test]
fn parquet_has_its_own_types_and_several_schemas() {
    let text = |values: [&str; 2]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
    let columns: Vec<(_, ArrayRef)> = vec![
        ("aggregate_id", text(["a", "a"])),
        ("version", Arc::new(Int32Array::from(vec![1, 2]))),
        ("event_type", text(["Set", "Set"])),
        ("schema_version", Arc::new(Int32Array::from(vec![1, 2]))),
        ("created_at", Arc::new(TimestampMillisecondArray::from(vec![0, 1000]))),
        ("rate", Arc::new(Decimal128Array::from(vec![1000, 2500]).with_precision_and_scale(9, 4).unwrap())),
        ("price", Arc::new(Float64Array::from(vec![0.1, 19.99]))),
        ("ratio", Arc::new(Float64Array::from(vec![1.0 / 3.0, f64::NAN]))),
    ];
    let (draft, _) = drafted("part.parquet", parquet(columns, None), 2);
    let parts =
        ["schema = 2", "rate = \"decimal(18,4)\"", "price = \"decimal(18,2)\"", "ratio = \"double\"", "created_at"];
    assert_has(&draft, &parts);
}

#[test]
fn changes_of_rows_keep_the_last_and_delete() {
    let sample = r#"{"before":null,"after":{"id":1,"name":"a"},"op":"c","ts_ms":1589355606100}
{"before":null,"after":{"id":2,"name":"b"},"op":"c","ts_ms":1589355606100}
{"before":{"id":1,"name":"a"},"after":{"id":1,"name":"c"},"op":"u","ts_ms":1589355607000}
{"before":{"id":2,"name":"b"},"after":null,"op":"d","ts_ms":1589355608000}
"#;
    assert_eq!(drafted("changes.json", sample, 4).1.table("entity_summary"), ["1|2|u|2020-05-13T07:40:07Z|1|c"]);
}

#[test]
fn names_from_the_sample_stay_text() {
    let names =
        ["a\"b", "x'); --", "${HOME}", "select", "a.b", "line\n[sinks.x]", "größe", "version", "1st", "a\\b", "%"];
    let record = |(version, name): (usize, &str)| {
        let payload = serde_json::json!({ name: 1, "inner": { name: [name] }, " padded": 1, "": 2, "mixed": if version > 1 { name.into() } else { serde_json::json!([1]) } });
        serde_json::json!({ "aggregate_id": "a", "version": version, "event_type": name, "payload": payload })
            .to_string()
            + "\n"
    };
    let (draft, project) =
        drafted("${x} 'a'.json", (1..).zip(names).map(record).collect::<String>(), names.len() as u64);
    assert_eq!(project.table("entity_summary"), [format!("a|11|%{}", "|1".repeat(names.len()))], "{draft}");
}

#[test]
fn what_cannot_be_drafted_is_said_and_no_file_is_overwritten() {
    let project = Project::empty();
    project.write("in/Day 1.csv", "who,what\nann,came\nann,left\n").write("empty.json", "[]").write("notes.txt", "x");
    project.write("titled.csv", "Report\nid,type\n");
    for (args, cause) in [
        (&["titled.csv"][..], "titled.csv:2: the row has 2 cells"),
        (&["in"], "no column looks like an aggregate's id; the columns are: who, what"),
        (&["in", "--id", "whom"], "no column `whom`"),
        (&["in", "--id", "who", "--out", "in/p.toml"], "in the sample's folder"),
        (&["empty.json"], "has no record"),
        (&["missing.json"], "matches no file"),
        (&["notes.txt"], "cannot tell the format"),
        (&["in", "--id", "who", "--out", "notes.txt"], "notes.txt exists"),
    ] {
        assert_has(&project.run(&[&["init"], args].concat()).exits(1).error, &[cause]);
    }
    assert_eq!((project.files("").len(), project.read("notes.txt").as_str()), (4, "x"));
    project.run(&["init", "in/Day 1.csv", "--id", "who", "--type", "what"]).exits(0);
    assert_has(&project.read("day_1.toml"), &["url = \"in/Day 1.csv\"", "events.left]"]);
}

#[test]
fn faults_of_the_sample_are_findings_of_the_trial() {
    let project = Project::empty();
    let event = |version| format!("{{\"aggregate_id\":\"a\",\"version\":{version},\"type\":\"T\"}}\n");
    project.write("log.json", [event(1), event(2), "{oops}\n".into(), event(3), event(5)].concat());
    let ran = project.run(&["init", "log.json", "--out", "-"]).exits(3);
    assert_has(&ran.out, &["[aggregates.entity.events.T]"]);
    assert_has(&ran.error, &["1 gap", "1 unresolved reject"]);
    assert_eq!(project.files(""), ["log.json"]);
}
