//! Rejects, and what operators do about them and about gaps.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, StringArray};
use serde_json::Value;

use crate::support::assert_has;
use crate::support::project::{Project, WALLETS, added, parquet};

fn wallets() -> String {
    format!("checkpoints = 'state'\n{WALLETS}")
}

/// A pipeline whose upcaster fails, the same with it mended, and three events of which the second needs it.
pub fn with_wrong_upcaster(text: &str) -> ([String; 2], [String; 3]) {
    let upcast = |field: &str| {
        text.replace(
            "{ fields = {",
            &format!("{{ schema = 2, upcast.1.amount = 'CAST(payload.{field} AS INT)', fields = {{"),
        )
    };
    let event = |version: i64, schema: i64, payload: &str| {
        format!(
            r#"{{"aggregate_id":"A","version":{version},"event_type":"Added","schema_version":{schema},"payload":{payload}}}"#
        ) + "\n"
    };
    (
        [upcast("wrong"), upcast("cents")],
        [event(1, 2, r#"{"amount":1}"#), event(2, 1, r#"{"cents":10}"#), event(3, 2, r#"{"amount":100}"#)],
    )
}

impl Project {
    pub fn operate(&self, command: &str, args: &[&str]) -> crate::support::project::Ran {
        self.run(&[&[command, "pipeline.toml"], args].concat())
    }

    fn rejects(&self) -> Vec<Value> {
        self.operate("rejects", &["--json"])
            .exits(0)
            .out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    fn reject_id(&self, reason: &str) -> String {
        self.rejects().iter().find(|reject| reject["reason"] == reason).unwrap()["id"].as_str().unwrap().into()
    }

    /// A restart and a rebuild must both leave the tables as they are.
    #[track_caller]
    pub fn assert_durable(&self, code: i32) {
        let tables = || ["wallet", "foldline_gaps", "foldline_rejects"].map(|table| self.table(table));
        let (before, counts) = (tables(), self.replay(code).counts());
        assert_eq!(tables(), before);
        std::fs::remove_dir_all(self.path("out")).unwrap();
        assert_eq!((self.replay(code).counts(), tables()), (counts, before.clone()));
        assert_eq!(
            (self.operate("replay", &["--rebuild", "--json", "--workers", "3"]).exits(code).counts(), tables()),
            (counts, before)
        );
    }
}

#[test]
fn a_redrive_upcasts_the_original_bytes_again() {
    for versions in ["", "versions = 'arrival'"] {
        let ([wrong, mended], events) = with_wrong_upcaster(&(wallets() + versions));
        let project = Project::new(&wrong);
        assert_eq!(project.write("log/a.json", events.concat()).replay(3).counts(), [3, 1, 0, 1, 1, 0]);
        project.operate("redrive", &[]).exits(0);
        assert_eq!(
            (project.replay(3).counts(), project.rejects().len()),
            ([3, 1, 0, 1, 1, 0], 1),
            "nothing has been mended yet"
        );
        assert_has(
            &project.operate("status", &[]).exits(3).out,
            &["wallet A waits for version 2", "payload.amount is missing"],
        );

        project.write("pipeline.toml", mended);
        for _ in 0..2 {
            project.operate("redrive", &[&project.reject_id("poison")]).exits(0);
        }
        assert_eq!(
            (project.replay(0).counts(), project.table("wallet")),
            ([3, 3, 0, 0, 0, 0], vec!["A|3|111.00".into()])
        );
        assert_has(&project.operate("redrive", &[]).exits(0).out, &["nothing was recorded"]);
        project.assert_durable(0);
    }
}

#[test]
fn a_new_type_of_event_is_redriven_from_any_format() {
    let text = |values: [&str; 3]| Arc::new(StringArray::from_iter_values(values)) as ArrayRef;
    let columns = vec![
        ("aggregate_id", text(["A"; 3])),
        ("version", Arc::new(Int64Array::from(vec![1, 2, 3]))),
        ("event_type", text(["Added", "Taken", "Added"])),
        ("amount", Arc::new(BinaryArray::from_iter_values(["1", "", "100"]))),
        ("fee", text(["", "10", ""])),
    ];
    let csv = "fee,version,event_type,amount\n,1,Added,1\n10,2,Taken,\n,3,Added,100\n";
    for (path, bytes) in [("log/a.parquet", parquet(columns, None)), ("log/aggregate_id=A/a.csv", csv.into())] {
        let text = wallets() + "envelope.payload = '*'";
        let project = Project::new(&text);
        project.write(path, bytes).replay(3);
        project.write(
            "pipeline.toml",
            text.replace(
                "[sources.log]",
                "events.Taken = { fields.fee = 'int', set.balance = 'state.balance - payload.fee' }\n[sources.log]",
            ),
        );
        project.operate("redrive", &[]).exits(0);
        project.replay(0);
        assert_eq!(project.table("wallet"), ["A|3|91.00"], "{path}");
        project.assert_durable(0);
    }
}

#[test]
fn a_corrected_record_takes_the_place_of_a_reject() {
    let text = |values: [&str; 3]| Arc::new(StringArray::from_iter_values(values)) as ArrayRef;
    let payloads = [r#"{"amount":1}"#, r#"{"amount":"ten"}"#, r#"{"amount":100}"#];
    let columns = vec![
        ("aggregate_id", text(["A"; 3])),
        ("version", Arc::new(Int64Array::from(vec![1, 2, 3]))),
        ("event_type", text(["Added"; 3])),
        ("payload", Arc::new(BinaryArray::from_iter_values(payloads))),
    ];
    let json = |second: String| (added("A", 1, "1") + &second + &added("A", 3, "100")).into_bytes();
    for (path, bytes, reason, versions) in [
        ("log/a.parquet", parquet(columns, None), "poison", ""),
        ("log/a.json", json(added("A", 2, "\"ten\"")), "poison", "versions = 'arrival'"),
        ("log/a.json", json(added("A", 2, "ten")), "unreadable", ""),
    ] {
        let project = Project::new(&(wallets() + versions));
        project.write(path, bytes).replay(3);
        let id = project.reject_id(reason);
        let raw = project.operate("rejects", &[&id, "--raw"]).exits(0).out;
        project.write("fix", format!("\u{feff}{}", raw.replace("ten", "10").replace('\n', "\r\n")));
        project.operate("redrive", &[&id, "--record", "fix", "--reason", "a typo"]).exits(0);
        assert_eq!(
            (project.replay(0).counts(), project.table("wallet")),
            ([4, 3, 0, 0, 1, 0], vec!["A|3|111.00".into()]),
            "{path}"
        );
        assert_has(&project.table("foldline_rejects")[0], &["|true|", "corrected by repair 1: a typo"]);
        project.assert_durable(0);
    }
}

#[test]
fn a_skip_passes_one_version_and_its_event_is_a_fork_from_then_on() {
    let project = Project::new(&wallets());
    project.write("log/b.json", added("A", 1, "1") + &added("A", 3, "\"x\"") + &added("A", 4, "100")).replay(3);
    assert_has(
        &project.operate("skip", &["wallet", "A", "3", "--reason", "lost"]).exits(1).error,
        &["waits for version 2"],
    );
    assert_has(&project.operate("skip", &["wallet", "B", "2", "--reason", "lost"]).exits(1).error, &["has no gap"]);
    project.operate("skip", &["wallet", "A", "2"]).exits(2);
    for version in ["2", "3"] {
        project.operate("skip", &["wallet", "A", version, "--reason", "lost"]).exits(0);
    }
    assert_has(&project.operate("status", &[]).exits(3).out, &["2 not applied yet"]);
    project.replay(0);
    assert_has(&project.table("foldline_rejects")[0], &["skipped: lost"]);
    project.write("log/a.json", added("A", 2, "10")).replay(3);
    assert_eq!((project.table("wallet"), &project.rejects()[0]["reason"]), (vec!["A|4|101.00".into()], &"fork".into()));
    project.assert_durable(3);
}

#[test]
fn dismissing_resolves_a_reject_or_a_stray_parked_event_for_good() {
    let project = Project::new(&wallets());
    let log = added("A", 1, "1") + &added("A", 1, "2") + &added("A", 9000, "5") + &added("B", 1, "null") + "torn\n";
    assert_eq!(project.write("log/a.json", &log).replay(3).json()["gaps"], 2);
    assert_has(&project.operate("redrive", &[&project.reject_id("fork")]).exits(1).error, &["--record"]);
    assert_has(&project.operate("dismiss", &["feed", "--reason", "x"]).exits(1).error, &["no unresolved reject"]);
    assert_has(
        &project.operate("dismiss", &["--parked", "wallet", "A", "7", "--reason", "x"]).exits(1).error,
        &["nothing parked"],
    );
    let ids = ["fork", "poison", "unreadable"].map(|reason| project.reject_id(reason));
    project.operate("dismiss", &[&ids[0], &ids[1], &ids[2], "--reason", "test data"]).exits(0);
    project.operate("dismiss", &["--parked", "wallet", "A", "9000", "--reason", "test data"]).exits(0);
    assert_eq!(project.replay(0).counts(), [5, 1, 0, 0, 4, 0]);
    assert_eq!(project.write("log/again.json", &log).replay(0).counts(), [10, 1, 5, 0, 4, 0]);
    assert_eq!(project.operate("rejects", &["--all"]).exits(0).out.matches("dismissed: test data").count(), 4);
    project.operate("status", &[]).exits(0);
    project.assert_durable(0);
}

#[test]
fn a_correction_holds_whatever_it_changes_and_when_the_rules_do() {
    let text = wallets().replace("set.balance", "require = 'occurred_at IS NOT NULL', set.balance");
    let (project, timed) = (Project::new(&text), |event: String| {
        event.replace("\"version\"", "\"occurred_at\":\"2026-01-01\",\"version\"")
    });
    project.write("log/a.json", timed(added("A", 1, "1")) + &added("A", 2, "10")).replay(3);
    let correct = |record: String| {
        project.write("fix", record).operate("redrive", &[&project.reject_id("poison"), "--record", "fix"])
    };
    for (record, fault) in [
        (added("A", 2, "10,"), "malformed JSON"),
        (added("A", 2, "null"), "amount is missing"),
        ("null".into(), "skip"),
    ] {
        assert_has(&correct(record).exits(1).error, &[fault]);
    }
    correct(added("A", 2, "10")).exits(0);
    assert_eq!(
        (project.replay(3).counts(), project.rejects().len()),
        ([3, 1, 0, 0, 2, 0], 1),
        "the same record is poison again"
    );
    correct(timed(added("A", 2, "10"))).exits(0);
    project.replay(0);
    project.assert_durable(0);
    project
        .write("pipeline.toml", text.replace("{ amount =", "{ note = 'text null', amount ="))
        .operate("replay", &["--rebuild"])
        .exits(0);
    assert_eq!(project.table("wallet"), ["A|2|11.00"]);
}

#[test]
fn a_repair_of_poison_that_has_been_passed_meanwhile_does_nothing() {
    let project = Project::new(&wallets());
    project.write("log/a.json", added("A", 1, "null")).replay(3);
    project
        .write("fix", added("A", 2, "10"))
        .operate("redrive", &[&project.reject_id("poison"), "--record", "fix"])
        .exits(0);
    assert_has(&project.write("log/b.json", added("A", 1, "1")).replay(0).error, &["changed nothing"]);
    assert_eq!(project.table("wallet"), ["A|1|1.00"]);
    project.assert_durable(0);
}

#[test]
fn a_correction_goes_only_to_the_aggregate_that_could_not_read_it() {
    let large = "[aggregates.large]\nfrom = ['log']\nwhere = 'CAST(producer AS INT) > 5'\nevents.Added = {}";
    let project = Project::new(&format!("{}versions = 'arrival'\n{large}", wallets()));
    let record = |producer: &str| {
        added("A", 1, "10").replace("\"version\"", &format!("\"producer\":\"{producer}\",\"version\""))
    };
    project.write("log/a.json", record("nine")).replay(3);
    project
        .write("fix", record("9"))
        .operate("redrive", &[&project.reject_id("unreadable"), "--record", "fix"])
        .exits(0);
    project.replay(0);
    assert_eq!([project.table("wallet"), project.table("large")], [["A|1|10.00"], ["A|1"]]);
    project.assert_durable(0);
}
