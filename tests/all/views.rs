//! Every supported form of SQL, against SQLite's recomputation after every tick.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rusqlite::Connection;
use rusqlite::types::Value;

use crate::support::engine::{Record, plan, record, run, run_once};
use crate::support::{for_each_seed, sorted};

const TABLES: &str = r#"
[aggregates.l]
from = ["log"]
where = "starts_with(aggregate_id, 'l')"
state = { g = "text", x = "bigint", y = "bigint", tags = "bigint[]" }
events.Put.fields = { g = "text null", x = "bigint null", y = "bigint null", tags = "bigint[] null" }
events.Put.set = { g = "payload.g", x = "payload.x", y = "payload.y", tags = "payload.tags" }
events.Drop.delete = "true"
[aggregates.r]
from = ["log"]
where = "starts_with(aggregate_id, 'r')"
state = { g = "text", x = "bigint" }
events.Put = { fields = { g = "text null", x = "int null" }, set = { g = "payload.g", x = "payload.x" } }
events.Drop.delete = "true"
[views]
"#;

/// Both engines run the same text, unless SQLite's follows after `~`.
const QUERIES: &[&str] = &[
    "SELECT aggregate_id, x + y * 2 AS z, upper(g) AS u FROM l WHERE x > 1 OR g IS NULL",
    "SELECT CASE WHEN x > y THEN 'more' WHEN x = y THEN 'same' END AS c, coalesce(g, '-') || 'x' AS t FROM l WHERE g NOT IN ('a') OR x BETWEEN 0 AND 2",
    "SELECT g, count(*) AS n, count(x) AS c, sum(x) AS s, min(x) AS lo, max(y) AS hi, max(aggregate_id) AS last FROM l GROUP BY g",
    "SELECT count(*) AS n, sum(x) AS s, min(g) AS lo FROM l WHERE y > 2",
    "SELECT g, x % 2 AS odd, sum(y) AS s FROM l GROUP BY 1, 2 HAVING count(*) > 1 AND sum(y) > 0",
    "SELECT g, count(DISTINCT x) AS c, sum(DISTINCT y) AS s, count(*) AS n FROM l GROUP BY g",
    "SELECT count(DISTINCT g) AS c, max(x) FILTER (WHERE g = 'a') AS m, count(*) FILTER (WHERE x < 0) AS n, count(DISTINCT y) FILTER (WHERE x > 0) AS d FROM l",
    "SELECT g, CAST(round(avg(x) * 100) AS BIGINT) AS a FROM l GROUP BY g ~ SELECT g, CAST(round(sum(x) * 100.0 / count(x)) AS BIGINT) FROM l GROUP BY g",
    "SELECT g, CAST(sum(CAST(x AS DOUBLE) / 4) * 4 AS BIGINT) AS s FROM l GROUP BY g",
    "SELECT DISTINCT g, x FROM l",
    "SELECT l.aggregate_id, r.aggregate_id AS other FROM l JOIN r ON l.g = r.g AND l.x = r.x",
    "SELECT l.y, r.g FROM l, r WHERE l.x = r.x + 1 AND l.y < r.x AND r.g <> 'b'",
    "SELECT g, l.x, r.x AS other FROM l JOIN r USING (g) WHERE l.x > 0",
    "SELECT l.x, r.x AS other FROM l LEFT JOIN r ON l.g = r.g",
    "SELECT l.g, r.x FROM l LEFT JOIN r ON l.g = r.g AND l.x < r.x AND r.x > 0 AND l.y > 0",
    "SELECT l.aggregate_id FROM l LEFT JOIN r ON l.x = r.x WHERE r.aggregate_id IS NULL AND l.y > 0",
    "SELECT l.y, r.aggregate_id FROM l RIGHT JOIN r ON l.x = r.x AND l.g = 'a'",
    "SELECT l.g, r.g AS other, l.y FROM l FULL JOIN r ON l.x = r.x",
    "SELECT l.y, r.x FROM l FULL JOIN r ON l.g = r.g AND l.y <> r.x WHERE coalesce(l.y, 1) > 0",
    "SELECT g, l.y, r.x FROM l FULL JOIN r USING (g)",
    "SELECT l.g, s.one FROM l LEFT JOIN (SELECT x, 1 AS one FROM r) s ON l.x = s.x",
    "SELECT a.aggregate_id, b.y, r.g FROM l a JOIN l b ON a.x = b.y LEFT JOIN r ON r.x = b.x",
    "SELECT r.g, min(l.y) AS lo, count(l.y) AS n FROM r LEFT JOIN l ON l.x = r.x GROUP BY r.g",
    "SELECT g, x FROM l UNION ALL SELECT g, x + 1 FROM r UNION ALL SELECT NULL, y FROM l",
    "SELECT g FROM l UNION SELECT g FROM r",
    "SELECT sum(x) AS s FROM (SELECT g, x FROM l UNION ALL SELECT g, x FROM r) u WHERE g = 'a'",
    "WITH t AS (SELECT g, sum(x) AS s FROM l GROUP BY g) SELECT a.g, b.g AS h FROM t a JOIN t b ON a.s = b.s",
    "SELECT n, count(*) AS c FROM (SELECT g, count(*) AS n FROM l GROUP BY g) t GROUP BY n",
    "SELECT aggregate_id, unnest(tags) AS tag FROM l ~ SELECT aggregate_id, value FROM l, json_each(l.tags)",
    "SELECT tag, sum(x) AS s FROM l, UNNEST(l.tags) AS u(tag) WHERE tag > 0 GROUP BY tag ~ SELECT value, sum(x) FROM l, json_each(l.tags) WHERE value > 0 GROUP BY value",
    "SELECT g, tag FROM l CROSS JOIN UNNEST(tags) AS u(tag) WHERE tag <> x ~ SELECT g, value FROM l, json_each(l.tags) WHERE value <> x",
    "SELECT * FROM (SELECT g, aggregate_id, row_number() OVER (PARTITION BY g ORDER BY x DESC) AS k FROM l) t WHERE k <= 2 \
     ~ SELECT * FROM (SELECT g, aggregate_id, row_number() OVER (PARTITION BY g ORDER BY x DESC NULLS LAST, aggregate_id) AS k FROM l) WHERE k <= 2",
    "SELECT g, y FROM (SELECT g, y FROM l) s QUALIFY row_number() OVER (ORDER BY y) < 4 \
     ~ SELECT g, y FROM l ORDER BY y NULLS LAST, g NULLS LAST LIMIT 3",
    "SELECT g, s FROM (SELECT *, row_number() OVER (ORDER BY s DESC NULLS LAST, g NULLS LAST) AS k FROM (SELECT g, sum(x) AS s FROM l GROUP BY g) a) b WHERE k = 2 AND s > 0",
    "SELECT payload.g, min(payload.x) AS lo, max(state.y) AS hi, count(*) AS n FROM l_events GROUP BY 1 ~ SELECT g, min(x), max(y), count(*) FROM events GROUP BY 1",
    "SELECT aggregate_id, version FROM l_events WHERE event_type = 'Drop' OR payload.x > 3 ~ SELECT aggregate_id, version FROM events WHERE event_type = 'Drop' OR x > 3",
    "SELECT r.g, e.payload.y FROM r LEFT JOIN l_events e ON e.payload.x = r.x AND e.version = 2 ~ SELECT r.g, e.y FROM r LEFT JOIN events e ON e.x = r.x AND e.version = 2",
    "SELECT a.g, a.n + b.c AS both FROM v2 a JOIN v5 b ON a.g = b.g",
    "SELECT aggregate_id, 12 / x AS q FROM l ~ SELECT aggregate_id, 12 / x FROM l WHERE x IS NOT 0",
    "SELECT g, 12 / sum(x) AS q FROM l GROUP BY g ~ SELECT g, 12 / sum(x) FROM l GROUP BY g HAVING sum(x) IS NOT 0",
    "SELECT l.g FROM l JOIN r ON l.g = r.g WHERE 12 / l.x > 3",
    "SELECT g, x, y FROM (SELECT * FROM (SELECT g, x FROM r) z LEFT JOIN (SELECT g, y FROM l) a USING (g)) j ~ SELECT g, r.x, y FROM r LEFT JOIN l USING (g)",
    "SELECT l.g, r.g AS other FROM l FULL JOIN r USING (g)",
    "SELECT g, count(y) AS n FROM l RIGHT JOIN r USING (g) GROUP BY g",
    "SELECT tag, r.g FROM l, UNNEST(l.tags) u(tag) JOIN r ON r.x = tag ~ SELECT value, r.g FROM l, json_each(l.tags) JOIN r ON r.x = value",
    "SELECT r.x, t.y FROM r LEFT JOIN (SELECT g, y, row_number() OVER (PARTITION BY g ORDER BY y NULLS LAST) AS k FROM l) t ON t.g = r.g WHERE t.k = 1",
    "SELECT l.y, r.x FROM l FULL JOIN r ON l.g = r.g AND l.y > 0 WHERE r.x > 0",
    "SELECT CASE WHEN x <> 0 THEN q END AS q FROM (SELECT x, 12 / x AS q FROM l) t",
];

/// The number of rows of `foldline_errors` for each view that has any.
const ERRORS: &str = "
    SELECT 'v38' FROM l WHERE x = 0
    UNION ALL SELECT 'v39' FROM l GROUP BY g HAVING sum(x) = 0
    UNION ALL SELECT 'v40' FROM l JOIN r ON l.g = r.g WHERE l.x = 0";

fn select(database: &Connection, sql: &str) -> Vec<String> {
    let mut statement = database.prepare(sql).unwrap();
    let width = statement.column_count();
    let show = |value| match value {
        Value::Integer(number) => number.to_string(),
        Value::Text(text) => text,
        Value::Null => "NULL".into(),
        other => panic!("{other:?} from {sql}"),
    };
    let rows = statement
        .query_map([], |row| Ok((0..width).map(|column| show(row.get_unwrap(column))).collect::<Vec<_>>().join("|")));
    sorted(rows.unwrap().map(Result::unwrap).collect())
}

fn random_event(random: &mut StdRng, versions: &mut [[i64; 9]; 2]) -> Record {
    let (side, key) = (random.random_range(0..2), random.random_range(0..9));
    versions[side][key] += 1;
    let number = |random: &mut StdRng| random.random_bool(0.85).then(|| random.random_range(-2..5));
    let tags =
        random.random_bool(0.8).then(|| (0..random.random_range(0..4)).map(|_| number(random)).collect::<Vec<_>>());
    let payload = serde_json::json!({ "g": ([Some("a"), Some("b"), Some("c"), None].choose(random)), "x": number(random), "y": number(random), "tags": tags });
    let (event_type, payload) =
        if random.random_bool(0.25) { ("Drop", "{}".into()) } else { ("Put", payload.to_string()) };
    record(&format!("{}{key}", ["l", "r"][side]), versions[side][key], event_type, &payload)
}

#[test]
fn views_equal_their_recomputation_after_every_tick() {
    let views =
        QUERIES.iter().enumerate().map(|(index, sql)| (format!("v{index}"), sql.split_once('~').unwrap_or((sql, sql))));
    let plan =
        plan(&views.clone().fold(TABLES.to_string(), |text, (name, (sql, _))| format!("{text}{name} = \"{sql}\"\n")));
    let database = Connection::open_in_memory().unwrap();
    let schema = "
        CREATE TABLE log (aggregate_id, version INTEGER, event_id, event_type, schema_version, payload);
        CREATE VIEW decoded AS SELECT *, payload ->> 'g' AS g, payload ->> 'x' AS x, payload ->> 'y' AS y, payload ->> 'tags' AS tags FROM log;
        CREATE VIEW events AS SELECT * FROM decoded WHERE aggregate_id LIKE 'l%';
        CREATE VIEW latest AS SELECT * FROM decoded d
            WHERE event_type = 'Put' AND version = (SELECT max(version) FROM log WHERE aggregate_id = d.aggregate_id);
        CREATE TABLE l (aggregate_id, g, x, y, tags);
        CREATE TABLE r (aggregate_id, g, x);
        CREATE VIEW v2 (g, n) AS SELECT g, count(*) FROM l GROUP BY g;
        CREATE VIEW v5 (g, c) AS SELECT g, count(DISTINCT x) FROM l GROUP BY g;";
    database.execute_batch(schema).unwrap();
    let refresh = "
        DELETE FROM l; INSERT INTO l SELECT aggregate_id, g, x, y, tags FROM latest WHERE aggregate_id LIKE 'l%';
        DELETE FROM r; INSERT INTO r SELECT aggregate_id, g, x FROM latest WHERE aggregate_id LIKE 'r%';";

    for_each_seed(40, |seed, random| {
        let mut versions = Default::default();
        let ticks: Vec<Vec<_>> = (0..12)
            .map(|_| (0..*[0, 1, 3, 20].choose(random).unwrap()).map(|_| random_event(random, &mut versions)).collect())
            .collect();
        let history = run(&plan, &ticks, random);
        database.execute("DELETE FROM log", []).unwrap();
        for (tick, records) in ticks.iter().enumerate() {
            for record in records {
                database
                    .execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", rusqlite::params_from_iter(record))
                    .unwrap();
            }
            database.execute_batch(refresh).unwrap();
            for (name, (sql, oracle)) in views.clone() {
                assert_eq!(history.at(&name, tick), select(&database, oracle), "seed {seed}, tick {tick}: {sql}");
            }
            let blamed: Vec<_> = history
                .at("foldline_errors", tick)
                .iter()
                .map(|error| error.split('|').next().unwrap().to_string())
                .collect();
            assert_eq!(blamed, select(&database, ERRORS), "seed {seed}, tick {tick}");
        }
    });
}

fn amounts(data_type: &str, view: &str) -> String {
    format!(
        "[aggregates.t]\nfrom = ['log']\nstate.v = '{data_type}'\nevents.Put = {{ fields.v = '{data_type}', set.v = 'payload.v' }}\n[views]\nv = \"{view}\""
    )
}

fn put(key: &str, version: i64, value: &str) -> Record {
    record(key, version, "Put", &format!(r#"{{"v":{value}}}"#))
}

#[test]
fn a_sum_that_overflows_is_an_error_until_it_fits_again() {
    let big = "9".repeat(38);
    for (data_type, largest) in [("bigint", &*i64::MAX.to_string()), ("decimal(38,0)", &big)] {
        let ticks = [
            vec![put("a", 1, largest)],
            vec![put("b", 1, largest), put("c", 1, largest)],
            vec![put("c", 2, &format!("-{largest}"))],
        ];
        for_each_seed(4, |_, random| {
            let history =
                run(&plan(&amounts(data_type, "SELECT 'all' AS k, sum(v) AS s FROM t GROUP BY 1")), &ticks, random);
            assert_eq!(
                [0, 1, 2].map(|tick| history.at("v", tick)),
                [vec![format!("all|{largest}")], vec![], vec![format!("all|{largest}")]]
            );
            assert_eq!([0, 1, 2].map(|tick| history.at("foldline_errors", tick).len()), [0, 1, 0]);
            let error = &history.at("foldline_errors", 1)[0];
            assert!(error.starts_with("v|overflow") && error.ends_with("|all"), "{error}");
        });
    }
}

#[test]
fn a_sum_of_doubles_is_exact_whatever_came_and_went() {
    let ticks = [
        vec![put("a", 1, "1e300"), put("b", 1, "0.1"), put("c", 1, "0.2"), put("d", 1, "-1e300")],
        vec![put("a", 2, "0.3"), put("d", 2, "5e-324")],
    ];
    for_each_seed(6, |_, random| {
        let history = run(&plan(&amounts("double", "SELECT sum(v) AS s FROM t")), &ticks, random);
        assert_eq!([history.at("v", 0), history.at("v", 1)], [["0.30000000000000004"], ["0.6"]]);
    });
}

#[test]
fn averages_are_decimals() {
    let view = "SELECT avg(v) AS a, avg(DISTINCT v) AS d FROM t";
    let rows = [put("a", 1, "9007199254740993"), put("b", 1, "9007199254740993"), put("c", 1, "9007199254740994")];
    assert_eq!(
        run_once(&amounts("bigint", view), &rows).last("v"),
        ["9007199254740993.3333333333333333|9007199254740993.5000000000000000"]
    );
    assert_eq!(
        run_once(&amounts("decimal(20,2)", view), &rows).last("v"),
        ["9007199254740993.333333|9007199254740993.500000"]
    );
}

#[test]
fn structs_and_lists_of_events_can_be_selected_and_unnested() {
    let rules = r#"
        [aggregates.t]
        from = ["log"]
        state.n = "int default 0"
        events.A = { fields = { lines = "struct(sku text, qty int)[]", fee = "int" }, set.n = "state.n + 1" }
        events.B.fields.fee = "decimal(6,2)"
        [views]
        whole = "SELECT payload, state FROM t_events"
        lines = "SELECT line.sku, sum(line.qty) AS qty FROM (SELECT unnest(payload.lines) AS line FROM t_events) u GROUP BY 1"
        lateral_lines = "SELECT e.version, u.line.sku AS sku FROM t_events e, UNNEST(e.payload.lines) AS u(line)"
        bare_lines = "SELECT line.qty AS qty FROM t_events CROSS JOIN UNNEST(payload.lines) AS u(line)"
        fees = "WITH e AS (SELECT * FROM t_events) SELECT sum(payload.fee) AS fee FROM e""#;
    let first = r#"{"lines":[{"sku":"p","qty":2},{"sku":"p","qty":3}],"fee":1}"#;
    let history = run_once(rules, &[record("x", 1, "A", first), record("x", 2, "B", r#"{"fee":0.25}"#)]);
    assert_eq!(
        history.last("whole"),
        [format!(r#"{}.00}}|{{"n":1}}"#, first.trim_end_matches('}')), r#"{"lines":null,"fee":0.25}|{"n":1}"#.into()]
    );
    assert_eq!([history.last("lines"), history.last("fees")], [["p|5"], ["1.25"]]);
    assert_eq!([history.last("lateral_lines"), history.last("bare_lines")], [["1|p", "1|p"], ["2", "3"]]);
}
