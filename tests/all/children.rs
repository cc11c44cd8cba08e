//! Keyed rows that belong to an aggregate.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::seq::SliceRandom;

use crate::support::engine::{plan, record, run, run_once, try_plan};
use crate::support::project::Project;
use crate::support::{assert_has, for_each_seed, sorted};

const CARTS: &str = r#"
[aggregates.cart]
from = ["log"]
state = { moves = "bigint default 0" }
events.Moved = { fields = { sku = "text null", qty = "bigint" }, set.moves = "state.moves + 1" }
events.Emptied = { delete = "true" }

[aggregates.cart.children.line]
table = "lines"
key = { sku = "text" }
state = { qty = "bigint default 0", first = "bigint" }
events.Moved.require = "line.qty + payload.qty > -100"
events.Moved.set = { qty = "line.qty + payload.qty", first = "coalesce(line.first, version)" }
events.Moved.delete = "line.qty + payload.qty = 0"

[views]
demand = "SELECT sku, sum(qty) AS qty FROM lines GROUP BY sku"
"#;

fn moved(sku: &str, qty: i64) -> String {
    format!(r#"{{"sku":"{sku}","qty":{qty}}}"#)
}

#[test]
fn rows_follow_the_order_of_their_parent_whatever_that_of_the_deliveries() {
    for_each_seed(30, |_, random| {
        let (mut records, mut model) = (Vec::new(), BTreeMap::new());
        for (cart, version) in ["a", "b", "c"].into_iter().flat_map(|cart| (1..=40).map(move |version| (cart, version)))
        {
            if random.random_bool(0.03) {
                model.retain(|(own, _), _| *own != cart);
                records.push(record(cart, version, "Emptied", "{}"));
                continue;
            }
            let (sku, qty) = (["x", "xx", "y", ""][random.random_range(0..4)], random.random_range(-2..=2));
            records.push(record(cart, version, "Moved", &moved(sku, qty)));
            let (_, before, first) = model.remove(&(cart, sku)).unwrap_or((0, 0, version));
            model.extend((before + qty != 0).then_some(((cart, sku), (version, before + qty, first))));
        }
        records.extend_from_within(..30);
        records.shuffle(random);
        let ticks: Vec<_> = records.chunks(25).map(Vec::from).collect();
        let lines =
            model.iter().map(|((cart, sku), (version, qty, first))| format!("{cart}|{sku}|{version}|{qty}|{first}"));
        assert_eq!(run(&plan(CARTS), &ticks, random).last("lines"), sorted(lines.collect()));
    });
}

#[test]
fn an_event_that_a_child_refuses_changes_nothing() {
    for (payload, why) in
        [(moved("x", -200), "require does not hold"), (r#"{"qty":1}"#.into(), "line.sku would be NULL")]
    {
        let history = run_once(CARTS, &[record("a", 1, "Moved", &moved("x", 1)), record("a", 2, "Moved", &payload)]);
        assert_eq!((history.last("lines"), history.last("cart")), (vec!["a|x|1|1|1".into()], vec!["a|1|1".into()]));
        assert_has(&history.last("foldline_rejects")[0], &[why]);
    }
}

#[test]
fn rows_go_on_from_a_checkpoint() {
    let head = "name = 'carts'\ncheckpoints = 'checkpoints'\nsinks.lake = { type = 'parquet', url = 'out' }";
    let project = Project::new(&format!("{head}\nsources.log = {{ type = 'files', url = 'log' }}{CARTS}"));
    for (version, sku, qty) in [(1, "x", 2), (2, "y", 1), (3, "x", 3), (4, "y", -1)] {
        let event =
            format!(r#"{{"aggregate_id":"a","version":{version},"event_type":"Moved","payload":{}}}"#, moved(sku, qty));
        assert_eq!(project.write(&format!("log/{version}.json"), event).replay(0).json()["new_deliveries"], 1);
    }
    assert_eq!(
        (project.live_table("lines"), project.live_table("demand")),
        (vec!["a|x|3|5|1".into()], vec!["x|5".into()])
    );
    project.write("pipeline.toml", project.read("pipeline.toml").replace("> -100", "> -5"));
    assert_has(&project.run(&["replay", "pipeline.toml"]).exits(1).error, &["aggregates.cart"]);
}

#[test]
fn mistakes_are_named() {
    for (old, new, message) in [
        ("key = { sku", "key = { item", "nothing gives the key's `item`"),
        ("events.Moved.delete", "events.Movd.delete", "Movd"),
        ("children.line]", "children.moves]", "is taken"),
        ("first = \"bigint\"", "version = \"bigint\"", "has `version` already"),
    ] {
        assert_has(&try_plan(&CARTS.replace(old, new)).unwrap_err(), &[message]);
    }
}
