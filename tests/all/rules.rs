//! Payloads, upcasters, envelopes and routing.

use crate::support::assert_has;
use crate::support::engine::{Record, record, run_once};
use crate::support::project::{Project, WALLETS, added};

fn of_schema(schema: &str, mut record: Record) -> Record {
    record[4] = Some(schema.into());
    record
}

#[test]
fn a_decimal_never_goes_through_a_float() {
    let project = Project::new(WALLETS);
    project.write("log/a.json", added("w", 1, "9007199254740993.01") + &added("w", 2, "0.01")).replay(0);
    assert_eq!(project.table("wallet"), ["w|2|9007199254740993.02"]);
    assert_has(&project.read("out/manifest.json"), &[r#""balance": "9007199254740993.02""#]);
}

#[test]
fn upcasters_chain_and_carry_fields_over() {
    let rules = r#"
        [aggregates.a]
        from = ["log"]
        state = { cents = "bigint", currency = "text", note = "text" }
        [aggregates.a.events.E]
        schema = 4
        fields = { cents = "bigint", currency = "text", note = "text null" }
        upcast.1 = { price = "payload.money.value", currency = "upper(payload.money.unit)" }
        upcast.3 = { cents = "CAST(payload.price AS DECIMAL(18,2)) * 100" }
        set = { cents = "payload.cents", currency = "payload.currency", note = "payload.note" }"#;
    let events = [
        ("1", r#"{"money": {"value": 0.29, "unit": "eur"}, "note": "old"}"#),
        ("2", r#"{"price": "19.99", "currency": "GBP", "cents": "ignored"}"#),
        ("4", r#"{"cents": 5, "currency": "USD", "price": "ignored"}"#),
        ("3", r#"{"price": 0.001, "currency": "USD"}"#),
        ("5", r#"{"cents": 5, "currency": "USD"}"#),
    ];
    let history = run_once(rules, &events.map(|(schema, payload)| of_schema(schema, record(schema, 1, "E", payload))));
    assert_eq!(history.last("a"), ["1|1|29|EUR|old", "2|1|1999|GBP|NULL", "4|1|5|USD|NULL"]);
    assert_has(
        &history.last("foldline_rejects").join("\n"),
        &["poison|payload.cents: 0.001 does not fit", "poison|schema_version is 5"],
    );
}

#[test]
fn sets_read_the_old_state_and_poison_changes_nothing() {
    let rules = r#"
        [aggregates.a]
        from = ["log"]
        state = { x = "int default 1", y = "int default 2", Seen = "text[] default []", last = "struct(kind text, x int)" }
        events.Swap.set = { x = "state.y", y = "state.x", seen = "array_append(STATE.SEEN, event_id)", last = "{X: state.x, kind: event_type}" }
        events.Bad = { fields.v = "bigint null", set = { x = "100", y = "payload.v" } }
        events."*" = {}"#;
    let events = [
        record("k", 1, "Swap", ""),
        record("k", 2, "Anything", "{}"),
        record("k", 3, "Bad", "{}"),
        record("k", 3, "Bad", r#"{"v": 3000000000}"#),
    ];
    let history = run_once(rules, &events);
    assert_eq!(history.last("a"), [r#"k|2|2|1|["k-1"]|{"kind":"Swap","x":1}"#]);
    assert_has(
        &history.last("foldline_rejects").join("\n"),
        &["set.y: the result is NULL", "set.y: overflow: 3000000000 does not fit int"],
    );
}

#[test]
fn a_payload_that_does_not_fit_is_poison_that_says_why() {
    let rules = "[aggregates.a]\nfrom = ['log']\nevents.E.fields = { n = 'int', at = 'timestamp null', l = 'struct(q int, note text null)[] null' }";
    for (payload, why) in [
        ("{}", "payload.n is missing"),
        (r#"{"n": 1.5}"#, "1.5 does not fit int exactly"),
        (r#"{"n": "1,234"}"#, "\"1,234\" could have a decimal comma"),
        (r#"{"n": 1, "n": 2}"#, "given twice"),
        (r#"{"n": 1, "at": 1767225600}"#, "set epoch"),
        (r#"{"n": 1, "l": [{"q": 1}, {"note": "x"}]}"#, "payload.l.q is missing"),
        (r#"{"n": 1, "l": 3}"#, "not a JSON array"),
        ("[1]", "not a JSON object"),
        (r#"{"n": 1} x"#, "malformed JSON at byte 10"),
    ] {
        let history = run_once(rules, &[record("k", 1, "E", payload)]);
        assert_has(&history.last("foldline_rejects")[0], &["poison|", why]);
        assert_eq!(history.last("foldline_gaps"), ["a|k|1|0"]);
    }
}

#[test]
fn envelopes_read_nested_json_and_add_columns() {
    let project = Project::new(
        r#"name = "changes"
        sinks.lake = { type = "parquet", url = "out", tables = ["item", "item_events"] }
        [sources.cdc]
        type = "files"
        url = "changes.json"
        versions = "arrival"
        filter = "op <> 'heartbeat'"
        [sources.cdc.envelope]
        aggregate_id = "coalesce(after.id, before.id)"
        event_type = "op"
        occurred_at = "to_timestamp_millis(CAST(ts AS BIGINT))"
        payload = "after"
        Actor = "source.User.name"
        [aggregates.item]
        from = ["cdc"]
        state = { name = "text", by = "text" }
        events.c = { fields.name = "text", set = { name = "payload.name", by = "actor || version" } }
        events.d.delete = "true""#,
    );
    let lines = [
        r#"{"op":"c","ts":1500,"after":{"id":7,"name":"bolt"},"source":{"user":{"name":"app"}}}"#,
        r#"{"op":"heartbeat"}"#,
        r#"{"op":"c","after":"{\"id\":8,\"name\":\"nut\"}"}"#,
        "null",
        r#"{"op":"d","before":{"id":8},"after":null}"#,
    ];
    assert_eq!(project.write("changes.json", lines.join("\n")).replay(0).counts(), [5, 3, 0, 0, 0, 2]);
    assert_eq!(project.table("item"), ["7|1|bolt|app1"]);
    assert_has(
        &project.table("item_events")[0],
        &["7|1|NULL|c|1|1970-01-01T00:00:01.500Z|", r#"|app|{"name":"bolt"}|"#],
    );
}

#[test]
fn each_aggregate_reads_its_sources_in_its_own_order() {
    let aggregate = |name, from| {
        format!(
            "[aggregates.{name}]\nfrom = {from}\nwhere = \"event_type = 'Added'\"\nstate.v = 'int'\nevents.Added = {{ fields.amount = 'int', set.v = 'payload.amount' }}\n"
        )
    };
    let project = Project::new(&format!(
        "name = 'p'\nsinks.s = {{ type = 'parquet', url = 'out' }}\nsources.x = {{ type = 'files', url = 'x.json' }}\nsources.y = {{ type = 'files', url = 'y.json' }}\n{}{}",
        aggregate("xy", "['x', 'y']"),
        aggregate("yx", "['y', 'x']"),
    ));
    project
        .write("x.json", added("k", 1, "1") + &added("k", 2, "0").replace("Added", "Other") + "junk\n")
        .write("y.json", added("k", 1, "2"));
    assert_eq!(project.replay(3).counts(), [6, 2, 0, 0, 4, 0]);
    assert_eq!([project.table("xy"), project.table("yx")], [["k|1|1"], ["k|1|2"]]);
}

#[test]
fn the_raw_record_of_a_reject_can_be_delivered_again() {
    let strict = format!("{WALLETS}\n[aggregates.wallet.events.Taken]\nrequire = 'false'");
    let project = Project::new(&strict);
    let texts = |values: [&str; 2]| {
        std::sync::Arc::new(arrow::array::StringArray::from(values.to_vec())) as arrow::array::ArrayRef
    };
    let columns = [
        ("aggregate_id", ["w", "w"]),
        ("version", ["2", "1"]),
        ("event_type", ["Taken", "Added"]),
        ("payload", [r#"{"amount":2}"#, r#"{"amount":5}"#]),
    ];
    project
        .write(
            "log/a.parquet",
            crate::support::project::parquet(columns.map(|(name, values)| (name, texts(values))).into(), None),
        )
        .replay(3);
    let reject = project.table("foldline_rejects").remove(0);
    assert_has(&reject, &["poison|require does not hold: false|false|wallet|w|2|NULL|log|a.parquet:1|"]);

    let mended =
        strict.replace("require = 'false'", "fields.amount = 'int'\nset.balance = 'state.balance - payload.amount'");
    let again = Project::new(&mended);
    again.write("log/a.json", added("w", 1, "5") + reject.split('|').nth(9).unwrap()).replay(0);
    assert_eq!(again.table("wallet"), ["w|2|3.00"]);
}

#[test]
fn an_upcaster_can_read_a_field_as_it_was_written() {
    let rules = "[aggregates.a]\nfrom = ['log']\nstate.n = 'bigint'\n[aggregates.a.events.E]\nschema = 2\nfields.n = 'bigint'\nset.n = 'payload.n'\nupcast.1.n = 'CAST(written.n AS DECIMAL(9,2)) * 100'";
    assert_eq!(run_once(rules, &[record("k", 1, "E", r#"{"n": 12.34}"#)]).last("a"), ["k|1|1234"]);
}
