//! The generator, the demo, and the example pipeline that both use.

use crate::support::assert_has;
use crate::support::project::{Project, Ran};

fn generate(project: &Project, folder: &str, settings: &[&str]) -> serde_json::Value {
    project.run(&[&["gen", "orders", folder, "--orders", "3000", "--json"], settings].concat()).exits(0).json()
}

fn replay(project: &Project, code: i32) -> Ran {
    project.run(&["replay", "orders.toml", "--json"]).exits(code)
}

#[test]
fn the_demo_finds_what_it_planted() {
    let project = Project::empty();
    let ran = project.run(&["demo", "--dir", ".", "--orders", "2000"]).exits(0);
    assert_has(&ran.out, &["a second", "duplicates", "0 gaps left", "1 break", "duckdb -init"]);
    assert_eq!(project.table("order_summary").len(), 2004);
}

#[test]
fn a_seed_decides_the_files_and_nothing_is_overwritten() {
    let project = Project::empty();
    let bytes = |folder: &str, seed: &str| {
        generate(&project, folder, &["--seed", seed]);
        std::fs::read(project.path(&format!("{folder}/events/part-00000000.parquet"))).unwrap()
    };
    assert!(bytes("a", "1") == bytes("b", "1") && bytes("a", "1") != bytes("c", "2"));
    assert_has(&project.run(&["gen", "orders", "a", "--orders", "10"]).exits(1).error, &["is there already"]);
}

#[test]
fn orders_have_about_ten_events_a_long_tail_and_both_schemas() {
    let project = Project::empty();
    generate(&project, ".", &[]);
    replay(&project, 0);
    let mut lengths: Vec<u64> =
        project.table("order_summary").iter().map(|row| row.split('|').nth(1).unwrap().parse().unwrap()).collect();
    lengths.sort_unstable();
    assert_eq!(lengths.split_off(3000), [10_000; 4]);
    assert!((27_000..33_000).contains(&lengths.iter().sum::<u64>()) && lengths[2999] > 100);
    let events =
        crate::support::project::parquet_rows(std::fs::read(project.path("events/part-00000000.parquet")).unwrap())
            .concat();
    assert_has(&events, &["|OrderPlaced|1|", "|OrderPlaced|2|"]);
}

#[test]
fn each_planted_fault_is_found_as_often_as_it_was_planted() {
    for (fault, code) in [("duplicates", 0), ("forked", 3), ("malformed", 3), ("lost", 3)] {
        let project = Project::empty();
        let planted = generate(&project, ".", &[&format!("--{fault}"), "0.02", "--late", "0.1"]);
        let [planted, events, duplicates] = [fault, "events", "duplicates"].map(|name| planted[name].as_u64().unwrap());
        let [_, applied, dropped, parked, rejected, _] = replay(&project, code).counts();
        assert!((events / 60..events / 40).contains(&planted) && dropped == duplicates, "{fault}");
        let (never_applied, bad) = (matches!(fault, "malformed" | "lost"), matches!(fault, "malformed" | "forked"));
        assert_eq!(
            (applied + parked, rejected),
            (events - planted * u64::from(never_applied), planted * u64::from(bad)),
            "{fault}"
        );
    }
}
