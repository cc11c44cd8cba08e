//! Folds that are written in Rust. The deciders are tested with the brokerage.

use std::sync::Once;

use foldline::rules::{Envelope, Fold, register_fold};
use serde::{Deserialize, Serialize};

use crate::support::assert_has;
use crate::support::engine::{record, run_once, try_plan};
use crate::support::project::Project;

const METERS: &str = r#"
[aggregates.meter]
from = ["log"]
fold = "meter@1"
state = { last = "decimal(9,2)", seen = "bigint[]", events = "int default 0" }
events.Read = { fields = { value = "text" }, set.events = "state.events + 1" }
events.Broken = {}
"#;

#[derive(Serialize, Deserialize)]
struct Meter {
    last: Option<String>,
    seen: Vec<i64>,
}

#[derive(Deserialize)]
enum Event {
    Read { value: String },
    Broken,
}

impl Fold for Meter {
    type State = Meter;
    type Event = Event;

    fn apply(meter: &mut Meter, event: Event, envelope: Envelope) -> Result<(), String> {
        let Event::Read { value } = event else { panic!("it is broken") };
        meter.seen.push(envelope.version);
        meter.last = Some(value).filter(|value| value != "none").map(Some).ok_or("there is no value")?;
        Ok(())
    }
}

fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| [1, 2].into_iter().for_each(|version| register_fold::<Meter>("meter", version)));
}

fn read(version: i64, value: &str) -> crate::support::engine::Record {
    record("m", version, "Read", &format!(r#"{{"value":"{value}"}}"#))
}

#[test]
fn a_fold_gets_each_event_once_and_in_order_beside_the_rules_in_sql() {
    register();
    let history = run_once(METERS, &[read(3, "0.3"), read(1, "1"), read(1, "1"), read(2, "2"), read(5, "5")]);
    assert_eq!(history.last("meter"), ["m|3|0.30|[1,2,3]|3"]);
}

#[test]
fn an_error_a_panic_and_a_lost_digit_are_poison() {
    register();
    for (event, why) in [
        (read(2, "none"), "there is no value"),
        (record("m", 2, "Broken", "{}"), "it is broken"),
        (read(2, "0.001"), "last"),
    ] {
        let history = run_once(METERS, &[read(1, "1"), event]);
        assert_eq!(history.last("meter"), ["m|1|1.00|[1]|1"]);
        assert_has(&history.last("foldline_rejects")[0], &[why]);
    }
}

#[test]
fn a_fold_that_is_missing_or_does_not_fit_is_a_mistake() {
    register();
    assert_has(&try_plan(&METERS.replace("@1", "@3")).unwrap_err(), &["no fold `meter@3`", "meter@2"]);
    assert_has(&try_plan(&METERS.replace("seen =", "saw =")).unwrap_err(), &["cannot read the state", "seen"]);
}

#[test]
fn a_checkpoint_serves_only_the_version_that_made_it() {
    register();
    let head = "name = 'meters'\ncheckpoints = 'checkpoints'\nsinks.lake = { type = 'parquet', url = 'out' }";
    let project = Project::new(&format!("{head}\nsources.log = {{ type = 'files', url = 'log' }}{METERS}"));
    let replay = || foldline::replay(foldline::Plan::load(&project.path("pipeline.toml")).unwrap(), 2, &|_| {});
    for version in 1..=2 {
        let event =
            format!(r#"{{"aggregate_id":"m","version":{version},"event_type":"Read","payload":{{"value":"7"}}}}"#);
        project.write(&format!("log/{version}.json"), event);
        replay().unwrap();
    }
    assert_eq!(project.live_table("meter"), ["m|2|7.00|[1,2]|2"]);
    project.write("pipeline.toml", project.read("pipeline.toml").replace("@1", "@2"));
    assert_has(&replay().unwrap_err().to_string(), &["aggregates.meter"]);
}
