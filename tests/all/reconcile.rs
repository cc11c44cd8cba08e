//! Reconciliations and reference tables.

use std::collections::BTreeMap;

use rand::RngExt;

use crate::support::engine::{plan, record, run};
use crate::support::project::{Project, WALLETS, added};
use crate::support::{assert_has, for_each_seed, sorted};

#[test]
fn breaks_appear_and_heal_as_recomputation_says() {
    let plan = plan(
        r#"[aggregates.t]
        from = ["log"]
        state = { k = "int", v = "int" }
        events.Put = { fields = { k = "int", v = "int null" }, set = { k = "payload.k", v = "payload.v" } }
        events.Drop.delete = "true"
        [reconcile.r]
        expected = "SELECT k, v FROM t WHERE aggregate_id < '5'"
        actual = "SELECT v, CAST(k AS DECIMAL(12,0)) AS k FROM t WHERE aggregate_id >= '5'"
        key = ["k"]
        tolerance.v = "1""#,
    );
    for_each_seed(60, |seed, random| {
        let (mut rows, mut versions, mut expected, mut ticks) = (BTreeMap::new(), [0; 10], Vec::new(), Vec::new());
        for _ in 0..10 {
            let change = |_| {
                let (id, key) = (random.random_range(0..10), random.random_range(0..5));
                let value = random.random_bool(0.8).then(|| random.random_range(0..4i32));
                versions[id] += 1;
                let is_put = random.random_bool(0.8);
                if is_put {
                    rows.insert(id, (key, value))
                } else {
                    rows.remove(&id)
                };
                record(
                    &id.to_string(),
                    versions[id],
                    if is_put { "Put" } else { "Drop" },
                    &serde_json::json!({ "k": key, "v": value }).to_string(),
                )
            };
            ticks.push((0..4).map(change).collect());
            let show = |value: Option<i32>| value.map_or("NULL".into(), |value| value.to_string());
            let breaks = (0..5).filter_map(|key| {
                let [left, right] = [0..5, 5..10]
                    .map(|ids| rows.range(ids).filter(|row| row.1.0 == key).map(|row| row.1.1).collect::<Vec<_>>());
                Some(match (&left[..], &right[..]) {
                    ([], []) | ([None], [None]) => return None,
                    ([Some(left)], [Some(right)]) if (left - right).abs() <= 1 => return None,
                    ([left], [right]) => format!("r|{key}|mismatch|v|{}|{}", show(*left), show(*right)),
                    ([left], []) => format!("r|{key}|missing|NULL|{}|NULL", show(*left)),
                    ([], [right]) => format!("r|{key}|unexpected|NULL|NULL|{}", show(*right)),
                    _ => format!("r|{key}|duplicate_key|NULL|{} rows|{} rows", left.len(), right.len())
                        .replace("1 rows", "1 row"),
                })
            });
            expected.push(sorted(breaks.collect()));
        }
        let history = run(&plan, &ticks, random);
        assert_eq!(
            (0..10).map(|tick| history.at("foldline_breaks", tick)).collect::<Vec<_>>(),
            expected,
            "seed {seed}"
        );
    });
}

#[test]
fn a_reference_table_is_compared_by_type_and_within_its_tolerance() {
    let project = Project::new(&format!(
        r#"{WALLETS}
        [tables.bank]
        url = "bank.csv"
        columns = {{ id = "text", version = "int", balance = "decimal(10,3)" }}
        [reconcile.bank]
        expected = "SELECT * FROM bank"
        actual = "SELECT aggregate_id AS id, version, balance FROM wallet"
        key = ["id", "version"]
        tolerance = {{ balance = "0.005" }}
        [reconcile.never_negative]
        actual = "SELECT aggregate_id, balance FROM wallet WHERE balance < 0"
        key = ["aggregate_id"]"#
    ));
    project.write(
        "log/a.json",
        ["a", "b", "c", "d"].map(|wallet| added(wallet, 1, "0.19")).concat() + &added("e", 1, "-1"),
    );
    project.write(
        "bank.csv",
        "Balance,ID,version,unused\n0.190,a,1,\n0.195,b,1,\n0.188,c,1,\n0.196,d,1,\n-1,e,1,\nlots,f,1,\n",
    );
    let summary = project.replay(3).json();
    assert_eq!(
        project.table("foldline_breaks"),
        [
            r#"bank|["d",1]|mismatch|balance|0.196|0.19|NULL|true"#,
            "never_negative|e|unexpected|NULL|NULL|-1.00|NULL|true"
        ]
    );
    assert_eq!(
        summary["tolerated"],
        serde_json::json!([{ "reconciliation": "bank", "column": "balance", "count": 2, "sum": "0.007" }])
    );
    assert_has(
        &project.table("foldline_errors")[0],
        &["bank|balance: \"lots\" is not a number of type decimal(10,3)|bank.csv:7"],
    );
}
