//! What expressions give, on batches before the fold and on one row inside it.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::support::engine::{record, run, try_plan};
use crate::support::for_each_seed;

const COLUMNS: [(&str, &str); 9] = [
    ("i", "int"),
    ("n", "bigint"),
    ("m", "bigint"),
    ("d", "decimal(12,2)"),
    ("w", "decimal(38,4)"),
    ("f", "double"),
    ("s", "text"),
    ("t", "timestamp"),
    ("l", "struct(q bigint, p decimal(10,2))[]"),
];

/// The expression, whose values are written `@name`, for each payload. An error is `!` and its message.
/// Reading the payload evaluates it on batches, and reading the state on single rows; both must agree.
fn evaluate(sql: &str, payloads: &[String], random: &mut StdRng) -> Result<Vec<String>, String> {
    let table = |value: fn(&str, &str) -> String| {
        COLUMNS.map(|(name, data_type)| format!("{name} = '{}'", value(name, data_type))).join(", ")
    };
    let (state, fields) = (table(|_, data_type| data_type.into()), table(|_, data_type| format!("{data_type} null")));
    let sets = table(|name, _| format!("payload.{name}"));
    let [batched, single] =
        ["payload.", "state."].map(|prefix| format!("'''CAST(({}) AS TEXT)'''", sql.replace('@', prefix)));
    let plan = try_plan(&format!(
        "[aggregates.a]\nfrom = ['log']\nstate = {{ {state}, result = 'text' }}\n\
         events.Put = {{ fields = {{ {fields} }}, set = {{ {sets} }} }}\n\
         events.Batched = {{ fields = {{ {fields} }}, set.result = {batched} }}\n\
         events.Single.set.result = {single}\n\
         [views]\nresults = \"SELECT aggregate_id, result FROM a WHERE version = 2\""
    ))?;
    let forms = ["Batched", "Single"];
    let events = |(row, payload): (usize, &String)| {
        forms.map(|form| {
            [record(&format!("{form}{row}"), 1, "Put", payload), record(&format!("{form}{row}"), 2, form, payload)]
        })
    };
    let history = run(&plan, &[payloads.iter().enumerate().flat_map(events).flatten().collect()], random);
    let (results, rejects) = (history.last("results"), history.last("foldline_rejects"));
    let outcome = |id: String| {
        let result = results.iter().find_map(|row| row.strip_prefix(&format!("{id}|"))).map(String::from);
        let reject = || {
            rejects
                .iter()
                .find(|row| row.contains(&format!("|{id}|2|")))
                .map(|row| row.split('|').nth(1).unwrap().replace("set.result: ", "!"))
        };
        result.or_else(reject).unwrap_or_else(|| panic!("{rejects:?}"))
    };
    let agreed = |row: usize| {
        let [batched, single] = forms.map(|form| outcome(format!("{form}{row}")));
        assert_eq!(batched, single, "{sql} on {}", payloads[row]);
        single
    };
    Ok((0..payloads.len()).map(agreed).collect())
}

#[test]
fn expressions_give_the_stated_values() {
    let payload = r#"{"i": 7, "n": 9223372036854775807, "m": 0, "d": 2.5, "w": 9007199254740993.01, "f": 0.1, "s": "Ab",
        "t": "2026-03-01T23:30:00-02:00", "l": [{"q": 9007199254740993, "p": 0.1}, {"q": 2, "p": 0.2}]}"#;
    let cases = [
        ("@i / 2", "3"),
        ("-@i / 2", "-3"),
        ("-@i % 4", "-3"),
        ("@d / 3", "0.833333"),
        ("@i / 2.0", "3.5000"),
        ("@d * @d + 0.001", "6.2510"),
        ("@w + 0.01", "9007199254740993.0200"),
        ("0.1 + 0.2 = 0.3", "true"),
        ("@i * 1e3 + 25e-1", "7002.5"),
        ("@n + 9223372036854775808", "18446744073709551615"),
        ("@n + 1", "!overflow"),
        ("@n * 2 / 2", "!overflow"),
        ("-(-@n - 1)", "!overflow"),
        ("abs(-@n - 1)", "!overflow"),
        ("(-@n - 1) / -1", "!overflow"),
        ("@w * @w * @w", "!overflow"),
        ("CAST(@n AS INT)", "!overflow"),
        ("@i / @m", "!division by zero"),
        ("@d % @m", "!division by zero"),
        ("@f / @m", "!division by zero"),
        ("CASE WHEN @m <> 0 THEN @i / @m ELSE -1 END", "-1"),
        ("CASE WHEN @i > 0 THEN 1 ELSE 9223372036854775807 + 1 END", "1"),
        ("@m <> 0 AND @i / @m > 1", "false"),
        ("coalesce(@i, @i / @m)", "7"),
        ("@i / nullif(@m, 0)", "NULL"),
        ("CAST(@d AS BIGINT)", "!2.50 does not fit bigint exactly"),
        ("CAST('1.005' AS DECIMAL(6,2)) + @m", "!1.005 does not fit"),
        ("TRY_CAST(@s AS BIGINT)", "NULL"),
        ("CAST(@f AS DECIMAL(6,2))", "0.10"),
        ("CAST(@f + 0.2 AS DECIMAL(38,20))", "!the double 0.30000000000000004"),
        ("CAST(round(@f + 0.2, 2) AS DECIMAL(6,2))", "0.30"),
        ("[round(@d), round(-@d), floor(-@d), ceil(@d), trunc(-@d)]", "[3,-3,-3,3,-2]"),
        ("round(@w, 1)", "9007199254740993.0"),
        ("round(@n - 7, -2) + floor(@m)", "9223372036854775800"),
        ("round(@d * 1.111, @i - 5)", "2.78000"),
        (
            "[divide(@d, 1, 0, 'half_even'), divide(@i, 2, 0, 'half_even'), divide(@d, 1, 0, 'half_down'), divide(-@d, 1, 0, 'half_up')]",
            "[2,4,2,-3]",
        ),
        (
            "[divide(-@i, 3, 1, 'up'), divide(-@i, 3, 1, 'down'), divide(-@i, 3, 1, 'ceiling'), divide(@i, -3, 1, 'floor')]",
            "[-2.4,-2.3,-2.3,-2.4]",
        ),
        ("divide(@w, @w * 3, 37, 'half_up')", "0.3333333333333333333333333333333333333"),
        ("list_sum(list_transform(@l, x -> x.q))", "9007199254740995"),
        ("list_sum(list_transform(@l, X -> x.Q * X.p + @i))", "900719925474113.70"),
        ("list_sum([@n, 1])", "!overflow"),
        ("list_sum(list_transform(list_filter(@l, x -> x.q < @m), x -> x.q))", "NULL"),
        ("list_transform(@l, x -> list_sum(list_transform([1, 2], y -> y * x.p)))", "[0.30,0.60]"),
        ("array_any_match(@l, x -> x.p > 0.15)", "true"),
        ("array_length(array_append(@l, {q: 1, p: 0.5}))", "3"),
        ("@l[2].q + cardinality(@l)", "4"),
        ("array_has([1, 7], @i)", "true"),
        ("list_transform([{a: [@i]}], x -> x.a[1])", "[7]"),
        ("array_sort([@i, 3, @m])", "[0,3,7]"),
        ("{a: @i, b: @s}", r#"{"a":7,"b":"Ab"}"#),
        ("greatest(@i, @d, NULL) + least(@m, 1)", "7.00"),
        ("@i IN (1, NULL)", "NULL"),
        ("upper(@s) || '-' || @i", "AB-7"),
        ("@s LIKE 'A%' AND @s ILIKE '_B' AND regexp_like(@s, '^A')", "true"),
        ("concat_ws('/', substr(@s, 2), length(@s), nvl2(@s, 'y', 'n'))", "b/2/y"),
        ("to_date(@s)", "!"),
        ("[length(@l), len([@i]), length(@s), sign(-@d), @i // 2]", "[2,1,2,-1,3]"),
        ("[@i / array_length(@l), -cardinality(@l), @l[length(@l)].q, array_position([@d], 2.5)]", "[3,-2,2,1]"),
        ("signum(@i) * @w", "9007199254740993.0100"),
        ("CAST(100000000000000001 / power(10, @i - 5) AS DECIMAL(20,2))", "!the double"),
        ("(@t + INTERVAL '20 days') - @t < INTERVAL '30 days' AND INTERVAL '1 day' = INTERVAL '24 hours'", "true"),
        ("CAST(@t AS DATE) + INTERVAL '1 hour'", "2026-03-02T01:00:00Z"),
        ("CAST(@t AS DATE) + @i + INTERVAL '1 month'", "2026-04-09"),
        ("greatest(@t, DATE '9999-12-31')", "9999-12-31T00:00:00Z"),
        ("CAST(@i + 3 AS TEXT) > 9.5 AND CAST(@d AS TEXT) BETWEEN 0 AND 3", "true"),
        ("list_contains(list_prepend(0, [@d]), 2.5)", "true"),
        ("to_timestamp_seconds(CAST(@i AS TEXT))", "1970-01-01T00:00:07Z"),
        ("@t", "2026-03-02T01:30:00Z"),
        ("CAST(@t AS DATE)", "2026-03-02"),
        ("CAST(@t AT TIME ZONE 'America/New_York' AS DATE)", "2026-03-01"),
        ("date_trunc('month', @t) + INTERVAL '1 day'", "2026-03-02T00:00:00Z"),
        ("extract(hour FROM @t)", "1"),
        ("@t < '9999-12-31' AND @t BETWEEN DATE '2026-01-01' AND TIMESTAMP '9000-01-01 00:00:00'", "true"),
        ("date_part('epoch', @t - TIMESTAMP '2026-03-02 01:00:00')", "1800.0"),
        ("CAST('2024-02-29T23:59:0' || @i || '.25Z' AS TIMESTAMP)", "2024-02-29T23:59:07.250Z"),
        ("CAST('1969-12-31T23:59:0' || @i || '.0000019Z' AS TIMESTAMP)", "1969-12-31T23:59:07.000001Z"),
        ("TRY_CAST('2023-02-29T23:59:0' || @i || 'Z' AS TIMESTAMP)", "NULL"),
        ("to_timestamp_millis(@i)", "1970-01-01T00:00:00.007Z"),
    ];
    let random = &mut rand::SeedableRng::seed_from_u64(0);
    let failures = cases.iter().filter_map(|(sql, expected)| match evaluate(sql, &[payload.into()], random) {
        Ok(results) if results[0] == *expected || (expected.starts_with('!') && results[0].starts_with(expected)) => {
            None
        }
        Err(mistake)
            if expected
                .strip_prefix('!')
                .is_some_and(|message| mistake.contains(&format!("always fails: {message}"))) =>
        {
            None
        }
        other => Some(format!("{sql} should be {expected}: {other:?}")),
    });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

fn number(random: &mut StdRng, depth: u32) -> String {
    let forms = [
        "(# + #)",
        "(# - #)",
        "(# * #)",
        "(# / #)",
        "(# % #)",
        "(- #)",
        "abs(#)",
        "round(#, 1)",
        "coalesce(#, #)",
        "greatest(#, #)",
        "nullif(#, #)",
        "divide(#, #, 3, 'half_even')",
        "CAST(# AS DECIMAL(14,3))",
        "CASE WHEN # < # OR # IS NULL THEN # ELSE # END",
        "CASE WHEN # = # AND # > 0 THEN # WHEN # IN (0, 1) THEN 5 END",
        "list_sum(list_transform(@l, x -> x.q * #))",
        "array_length(list_filter(@l, x -> x.p > #))",
        "length(CAST(# AS TEXT))",
        "TRY_CAST(CAST(# AS TEXT) AS INT)",
    ];
    if depth == 0 || random.random_bool(0.2) {
        return ["@i", "@n", "@m", "@d", "@w", "2", "0.5"].choose(random).unwrap().to_string();
    }
    forms
        .choose(random)
        .unwrap()
        .chars()
        .map(|letter| if letter == '#' { number(random, depth - 1) } else { letter.into() })
        .collect()
}

#[test]
fn batches_and_single_rows_agree_on_random_expressions() {
    for_each_seed(150, |seed, random| {
        let payload = |random: &mut StdRng| {
            let mut pick =
                |values: &[&'static str]| *[values, &["0", "1", "-3", "null"]].concat().choose(random).unwrap();
            let (i, n, m) = (
                pick(&["2147483647"]),
                pick(&["9223372036854775807", "4000000000"]),
                pick(&["-9223372036854775808", "7"]),
            );
            let (d, w) = (pick(&["0.05", "-12.35"]), pick(&["1e33", "0.0001"]));
            let l = ["null", "[]", r#"[{"q":2,"p":0.5},null,{"q":-1,"p":3}]"#].choose(random).unwrap();
            format!(r#"{{"i":{i},"n":{n},"m":{m},"d":{d},"w":{w},"l":{l}}}"#)
        };
        let payloads: Vec<_> = (0..20).map(|_| payload(random)).collect();
        let sql = number(random, 3);
        if let Err(mistake) = evaluate(&sql, &payloads, random) {
            assert!(mistake.contains("always fails") || mistake.contains("scale"), "seed {seed}: {sql}\n{mistake}");
        }
    });
}
