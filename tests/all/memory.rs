//! `--memory`: what spills gives the same tables, and what cannot spill stops the run.

use crate::support::assert_has;
use crate::support::project::Project;

const SMALL: [&str; 4] = ["--memory", "192MiB", "--workers", "1"];

/// More orders than [`SMALL`] holds, without the reconciliation, whose rows cannot spill.
fn orders(more: &str) -> Project {
    let project = Project::empty();
    let faults = ["--lost", "0.0001", "--forked", "0.0001", "--late", "0.05"];
    project.run(&[&["gen", "orders", ".", "--orders", "300000"], &faults[..]].concat()).exits(0);
    let text = project.read("orders.toml");
    let (rules, sink) = (text.split_once("# What the billing").unwrap().0, &text[text.find("[sinks").unwrap()..]);
    project.write("pipeline.toml", format!("{rules}{more}\n{sink}"));
    project
}

#[test]
fn spilled_state_gives_the_same_tables_and_knows_its_duplicates_after_a_restart() {
    let (project, tables) = (orders(""), ["order_summary", "finance_daily", "foldline_gaps", "foldline_rejects"]);
    let replay = |args: &[&str]| {
        let counts = project.run(&[&["replay", "pipeline.toml", "--json"], args].concat()).exits(3).counts();
        (counts, tables.map(|table| project.live_table(table)))
    };
    let first = format!("events/{}", project.files("events")[0]);
    project.run(&[&["replay", "pipeline.toml"], &SMALL[..]].concat()).exits(3);
    project.write("events/zz-again.parquet", std::fs::read(project.path(&first)).unwrap());
    assert!(replay(&SMALL) == replay(&["--rebuild"]));
}

#[test]
fn a_view_that_outgrows_the_budget_is_named_and_nothing_is_published() {
    let project = orders("per_event = 'SELECT event_id, max(version) AS last FROM order_events GROUP BY 1'");
    let ran = project.run(&[&["replay", "pipeline.toml"], &SMALL[..]].concat()).exits(1);
    assert_has(&ran.error, &["per_event", "192 MiB", "--memory"]);
    assert!(!project.path("out/manifest.json").exists());
}

#[test]
fn generated_events_add_up_and_a_budget_that_cannot_hold_is_refused() {
    let project = Project::empty();
    let ran = project.run(&["gen", "replay", "shop", "--orders", "30000", "--json"]).exits(0);
    assert!(ran.counts()[1] > 200_000 && ran.counts()[2] > 0, "{}", ran.out);
    let small = project.run(&["gen", "replay", "other", "--memory", "100MiB"]);
    assert_has(&small.exits(1).error, &["192 MiB", "--memory"]);
    assert_has(&project.run(&["gen", "replay", "other", "--memory", "4"]).exits(2).error, &["unit"]);
}
