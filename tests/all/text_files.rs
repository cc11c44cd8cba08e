//! JSON and CSV files.

use std::io::Write;

use foldline_model::limits::RECORD_BYTES;
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::support::project::{Project, WALLETS, added};
use crate::support::{assert_has, for_each_seed};

const CSV: &str = "aggregate_id,version,event_type,amount\nw,1,Added,1.5\n\"w\",2,Added,\"2\"\n";

fn own_columns(settings: &str) -> Project {
    Project::new(&format!("{WALLETS}envelope.payload = '*'\n{settings}"))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn csv_as_people_save_it_gives_the_same_table() {
    let cases: [(&str, &str, Vec<u8>); 10] = [
        ("a.csv", "", CSV.trim_end().into()),
        ("A.CSV", "", format!("\u{feff}{}\r\n,,,\r\n", CSV.replace('\n', "\r\n\r\n")).into()),
        ("a.csv", "", CSV.replace('\n', "\r").into()),
        ("a.csv", "", utf16(&CSV.replace("version,", " Version ,"))),
        ("a.tsv", "", CSV.replace(',', "\t").into()),
        ("a.txt", "format = 'csv'\ndelimiter = ';'", CSV.replace(',', ";").into()),
        (
            "a.csv",
            "header = false\ncolumns = ['event_type', 'amount', 'aggregate_id', 'version']",
            "Added,3,w,2\nAdded,.5,w,1".into(),
        ),
        ("a.csv.gz", "", [gzip(&CSV.as_bytes()[..45]), gzip(&CSV.as_bytes()[45..])].concat()),
        ("a.csv.zst", "", zstd::encode_all(CSV.as_bytes(), 1).unwrap()),
        ("a.csv", "", CSV.replace('\n', ",5\" disk\n").into()),
    ];
    for (name, settings, bytes) in cases {
        let project = own_columns(settings);
        project.write(&format!("log/{name}"), &bytes).replay(0);
        assert_eq!(project.table("wallet"), ["w|2|3.50"], "{}", bytes.escape_ascii());
    }
}

#[test]
fn json_as_people_save_it_gives_the_same_table() {
    let lines = added("w", 1, "1.5") + &added("w", 2, "\"2\"");
    let values: Vec<serde_json::Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for bytes in [
        format!("\u{feff}\n{}", lines.replace('\n', "\r\n \r\n")).into(),
        utf16(&lines),
        serde_json::to_vec(&values).unwrap(),
        lines.replace('\n', "").into(),
        lines.replace(',', ",\n  ").into(),
        serde_json::to_vec_pretty(&values).unwrap(),
        values.iter().flat_map(|value| serde_json::to_vec_pretty(value).unwrap()).collect(),
    ] {
        let project = Project::new(WALLETS);
        project.write("log/a.json", &bytes).write("log/empty.json", "").write("log/none.json", "[]\n").replay(0);
        assert_eq!(project.table("wallet"), ["w|2|3.50"], "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_truncated_file_is_an_error_that_names_it() {
    let (lines, half) = (added("w", 1, "1") + &added("w", 2, "1"), |bytes: &[u8]| bytes[..bytes.len() - 7].to_vec());
    for (name, bytes) in [
        ("a.json", half(lines.as_bytes())),
        ("a.json", format!("[{},", added("w", 1, "1")).into()),
        ("a.json.gz", half(&gzip(lines.as_bytes()))),
        ("a.json.gz", Vec::new()),
        ("a.json", half(&gzip(lines.as_bytes()))),
        ("a.json", Vec::new()),
        ("a.csv", "\n".into()),
        ("a.json.zst", half(&zstd::encode_all(lines.as_bytes(), 1).unwrap())),
        ("a.csv", half(CSV.as_bytes())),
        ("a.csv", CSV.replace("\"2\"", "\"2").into()),
    ] {
        assert_has(
            &own_columns("").write(&format!("log/{name}"), bytes).replay(1).error,
            &[name, "truncated or unreadable"],
        );
    }
}

#[test]
fn a_bad_record_is_a_reject_with_its_line_and_text() {
    let huge = added("w", 9, &format!("\"{}\"", "1".repeat(RECORD_BYTES + (3 << 20))));
    let lines = [
        b"[1]\n{\"version\": 1\n\xff\n",
        added("w", 1, "1").as_bytes(),
        huge.as_bytes(),
        b"{\"aggregate_id\":\"w\"}\n\xff\n",
        added("w", 2, "1").as_bytes(),
    ]
    .concat();
    let project = Project::new(WALLETS);
    assert_eq!(project.write("log/a.json", lines).replay(3).counts(), [8, 2, 1, 0, 5, 0]);
    assert_has(
        &project.table("foldline_rejects").join("\n"),
        &[
            "a.json:1|[1]",
            "a.json:2|{\"version\": 1",
            "a.json:3|\\xff",
            "limit of 16 MiB",
            "a.json:5|",
            "version is missing",
        ],
    );

    let project = own_columns("");
    project
        .write(
            "log/a.csv",
            format!("{CSV}\"two\nlines\",1,Added\nw,x,Added,1\nw,3,Added,1,5\nw,3,Added,\n").replace('\n', "\r\n"),
        )
        .replay(3);
    assert_has(
        &project.table("foldline_rejects").join("\n"),
        &["has 3 cells", "a.csv:4|", "a.csv:6|w,x,Added,1", "has 5 cells", "payload.amount is missing"],
    );
}

#[test]
fn a_member_that_no_json_record_has_is_an_error() {
    let project = Project::new(WALLETS);
    assert_has(
        &project.write("log/a.json", added("w", 1, "1").replace("version", "seq")).replay(1).error,
        &["no column `version`", "aggregate_id, seq"],
    );
    assert_eq!(project.write("log/b.json", added("w", 1, "1")).replay(3).counts(), [2, 1, 0, 0, 1, 0]);
}

#[test]
fn records_are_whole_wherever_the_blocks_are_cut() {
    let pipeline = "name = 'p'\nsinks.s = { type = 'parquet', url = 'out' }\ntables.t = { url = 'in', columns = { n = 'int', s = 'text' } }\nviews.v = { sql = 'SELECT * FROM t', key = ['n'] }";
    for_each_seed(6, |seed, random| {
        let cell = |_| {
            (0..random.random_range(1..40))
                .map(|_| *["\"", ",", "\n", "\r\n", "\\", "}", "é", "x"].choose(random).unwrap())
                .collect::<String>()
        };
        let cells: Vec<_> = (0..80_000).map(cell).collect();
        let numbered = cells.iter().enumerate();
        let project = Project::new(pipeline);
        if seed % 2 == 0 {
            project.write(
                "in/a.csv",
                numbered.clone().fold("n,s\r\n".to_string(), |text, (n, s)| {
                    text + &format!("{n},\"{}\"\r\n", s.replace('"', "\"\""))
                }),
            );
        } else {
            project.write(
                "in/a.json",
                numbered
                    .clone()
                    .map(|(n, s)| serde_json::json!({ "n": n, "s": s }))
                    .collect::<serde_json::Value>()
                    .to_string(),
            );
        }
        project.replay(0);
        assert!(project.table("v") == numbered.map(|(n, s)| format!("{n}|{s}")).collect::<Vec<_>>(), "seed {seed}");
    });
}

#[test]
fn a_stray_quote_costs_only_its_own_row() {
    for last in ["\"y z\"", "y"] {
        let rows = format!(
            "aggregate_id,version,event_type,amount,note\r\na,1,Added,1,\"5 inch\r\nb,1,Added,2,\r\nc,1,Added,3,{last}\r\n"
        );
        let project = own_columns("");
        project.write("log/a.csv", rows).write("log/b.csv", CSV.replace("\"2\"", "\"1\"2")).replay(3);
        assert_eq!(project.table("wallet"), ["b|1|2.00", "c|1|3.00", "w|1|1.50"]);
        assert_has(&project.table("foldline_rejects").join("\n"), &["a.csv:2|a,1,Added,1,\"5 inch|", "b.csv:3|"]);
    }
}

#[test]
fn a_filter_on_a_member_that_no_record_has_must_not_drop_them_all() {
    let with = |filter: &str, code| {
        Project::new(&format!("{WALLETS}filter = \"{filter}\"")).write("log/a.json", added("w", 1, "1")).replay(code)
    };
    assert_has(&with("knd <> 'ping'", 1).error, &["no column `knd`"]);
    assert_eq!(with("deleted IS NULL", 0).counts()[1], 1);
}
