//! Replays that resume, and checkpoints that may not be used.

use rand::RngExt;

use crate::support::project::{Project, WALLETS, added};
use crate::support::{assert_has, for_each_seed, ledger};

fn wallets() -> String {
    format!("checkpoints = 'state'\n{WALLETS}")
}

fn replay(project: &Project, workers: usize) -> foldline::Summary {
    foldline::replay(foldline::Plan::load(&project.path("pipeline.toml")).unwrap(), workers, &|_| {}).unwrap()
}

fn ledger_from(source: &str) -> String {
    let tables = ledger::TABLES[..8].join("', '");
    format!(
        "sinks.lake = {{ type = 'parquet', url = 'out', tables = ['{tables}', 'account_events'] }}\n{}type = 'files'\nurl = 'log'\n{source}",
        ledger::RULES
    )
}

#[test]
fn resuming_anywhere_with_any_workers_gives_what_one_replay_gives() {
    for_each_seed(12, |seed, random| {
        let text = ledger_from(if seed % 3 == 2 { "versions = 'arrival'" } else { "" });
        let (whole, resumed) = (Project::new(&text), Project::new(&format!("checkpoints = 'state'\n{text}")));
        let (deliveries, mut counts) = (ledger::deliveries(random, 12, 500), None);
        for (file, part) in deliveries.chunks(random.random_range(25..120)).enumerate() {
            for project in [&whole, &resumed] {
                project.write(&format!("log/{file:03}.json"), ledger::lines(part));
            }
            counts = Some(replay(&resumed, random.random_range(1..=4)).counts);
        }
        let summary = replay(&whole, 2);
        let again = replay(&resumed, 3);
        assert_eq!(
            (counts, again.counts, again.tables),
            (Some(summary.counts), summary.counts, summary.tables),
            "seed {seed}"
        );
        for table in ledger::TABLES.into_iter().chain(["account_events"]) {
            assert_eq!(resumed.table(table), whole.table(table), "{table}, seed {seed}");
        }
        let totals = |project: &Project| {
            project.manifest().tables.into_iter().map(|table| (table.rows, table.control_totals)).collect::<Vec<_>>()
        };
        assert_eq!(totals(&resumed), totals(&whole), "seed {seed}");
    });
}

#[test]
fn a_commit_writes_what_has_changed_and_old_layers_are_merged() {
    let project = Project::new(&wallets().replace("url = \"out\"", "url = 'out', grace = '0s'"));
    project.write("log/0.json", (0..140_000).map(|wallet| added(&format!("w{wallet:06}"), 1, "1")).collect::<String>());
    replay(&project, 2);
    let size = || {
        project
            .files("state")
            .iter()
            .map(|path| project.path("state").join(path).metadata().unwrap().len())
            .sum::<u64>()
    };
    let (first, files) = (size(), project.manifest().tables.pop().unwrap().files);
    for version in 2..=24 {
        project.write(&format!("log/{version}.json"), added("w000007", version, "1"));
        replay(&project, 2);
    }
    assert!(size() < first + first / 100 && project.files("state").len() < 30, "{:?}", project.files("state"));
    let now = project.manifest().tables.pop().unwrap().files;
    assert!(now[0] != files[0] && now[1..] == files[1..], "only the file that holds the changed row is written anew");
    assert_eq!((project.table("wallet").len(), &*project.table("wallet")[7]), (140_000, "w000007|24|24.00"));
}

#[test]
fn a_checkpoint_never_outlives_its_fold() {
    let project = Project::new(&wallets());
    project.write("log/1.json", added("A", 1, "10")).replay(0);
    project
        .write("log/2.json", added("A", 2, "1"))
        .write("pipeline.toml", wallets().replace("+ payload.amount", "+ 2 * payload.amount"));
    assert_has(&project.replay(1).error, &["other rules", "aggregates.wallet.events.Added", "--rebuild"]);
    assert_eq!(project.table("wallet"), ["A|1|10.00"]);
    project.run(&["replay", "pipeline.toml", "--rebuild"]).exits(0);
    assert_eq!((project.table("wallet"), project.replay(0).counts()), (vec!["A|2|22.00".into()], [2, 2, 0, 0, 0, 0]));
}

#[test]
fn only_a_change_that_applied_events_would_show_asks_for_a_rebuild() {
    let text = wallets().replace("[sources.log]", "events.Rare.set.balance = '7'\nevents.\"*\" = {}\n[sources.log]")
        + "[views]\ntotal = 'SELECT sum(balance) AS t FROM wallet'\n";
    for (from, to, refusal) in [
        ("state.balance + payload.amount", "STATE.Balance+ /* the same */ payload.amount -- really", None),
        ("name = \"wallets\"", "# A comment\nname='wallets'\ncommit_interval = '5s'", None),
        (
            "total = 'SELECT sum(balance) AS t FROM wallet'",
            "total = { sql = '''\nselect SUM( balance ) as t\nfrom wallet;''' }",
            None,
        ),
        ("url = \"log\"", "url = './log/*.json'\npoll_interval = '3s'\nfirst_version = 1", None),
        ("url = \"out\"", "url = 'elsewhere'", None),
        ("'7'", "'8'", None),
        ("events.Rare", "events.New.fields.x = 'int'\nevents.Rare", None),
        ("{ fields = { amount", "{ schema = 2, fields = { amount", None),
        ("{ fields = { amount", "{ schema = 2, upcast.1.amount = '1', fields = { amount", Some("events.Added")),
        ("events.Rare", "events.Other = {}\nevents.Rare", Some("events.Other")),
        ("events.\"*\" = {}", "", Some("events.*")),
        ("default 0", "default 1", Some("aggregates.wallet")),
        ("sum(balance)", "max(balance)", Some("views.total")),
        ("url = \"log\"", "url = 'log'\nfilter = 'version > 1'", Some("sources.log")),
        ("url = \"out\"", "url = 'out', tables = ['wallet_events']", Some("--rebuild")),
    ] {
        let project = Project::new(&text);
        let other = r#"{"aggregate_id":"A","version":2,"event_type":"Other","schema_version":1,"payload":{}}"#;
        project
            .write("log/1.json", added("A", 1, "10").replace("\"version\"", "\"schema_version\":1,\"version\"") + other)
            .replay(0);
        assert!(text.contains(from));
        let ran = project.write("pipeline.toml", text.replace(from, to)).run(&["replay", "pipeline.toml", "--json"]);
        match refusal {
            Some(section) => assert_has(&ran.exits(1).error, &["other rules", section]),
            None => assert_eq!(ran.exits(0).counts(), [2, 2, 0, 0, 0, 0], "{to}"),
        }
    }
}

#[test]
fn a_checkpoint_that_cannot_be_trusted_is_refused_with_the_way_out() {
    let spoil = |folder: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        let project = Project::new(&wallets());
        project.write("log/1.json", added("A", 1, "10")).replay(0);
        for path in project.files(folder).into_iter().map(|path| format!("{folder}/{path}")) {
            project.write(&path, change(std::fs::read(project.path(&path)).unwrap()));
        }
        project.write("log/2.json", added("A", 2, "1"));
        project
    };
    let replace =
        |from: &'static str, to| move |bytes| String::from_utf8(bytes).unwrap().replace(from, to).into_bytes();
    let flip = |mut bytes: Vec<u8>| {
        *bytes.last_mut().unwrap() ^= 1;
        bytes
    };
    for project in [
        spoil("state/parts", &flip),
        spoil("state/manifests", &replace("\"applied\":1", "\"applied\":2")),
        spoil("state/manifests", &|_| Vec::new()),
    ] {
        assert_has(&project.replay(1).error, &["is damaged", "--rebuild"]);
        assert_eq!(project.table("wallet"), ["A|1|10.00"]);
        project.run(&["replay", "pipeline.toml", "--rebuild"]).exits(0);
        assert_eq!(project.table("wallet"), ["A|2|11.00"]);
    }
    let newer = spoil("state/manifests", &replace("\"foldline_format\":1", "\"foldline_format\":2"));
    assert_has(&newer.replay(1).error, &["format 2", "upgrade"]);
    let other = spoil("state/manifests", &|bytes| bytes);
    other.write("pipeline.toml", wallets().replace("\"wallets\"", "'other'").replace("\"out\"", "'out2'"));
    assert_has(&other.run(&["replay", "pipeline.toml", "--rebuild"]).exits(1).error, &["the pipeline `wallets`"]);
}

#[test]
fn a_rebuild_reads_files_in_the_order_in_which_they_came() {
    let project = Project::new(&wallets());
    project.write("log/b.json", added("A", 1, "2")).replay(0);
    project.write("log/a.json", added("A", 1, "1")).replay(3);
    let before = [project.table("wallet"), project.table("foldline_rejects")];
    project.run(&["replay", "pipeline.toml", "--rebuild"]).exits(3);
    assert_eq!(
        ([project.table("wallet"), project.table("foldline_rejects")], &*before[0][0]),
        (before.clone(), "A|1|2.00")
    );
    let ran = project.replay(3);
    assert_eq!((ran.counts(), &ran.json()["new_deliveries"]), ([2, 1, 0, 0, 1, 0], &0.into()));
}

#[test]
fn a_file_that_grows_is_read_again_unless_that_would_count_twice() {
    for (versions, code) in [("", 0), ("versions = 'arrival'", 1)] {
        let project = Project::new(&(wallets() + versions));
        project.write("log/a.json", added("A", 1, "1")).replay(0);
        let ran = project.write("log/a.json", added("A", 1, "1") + &added("A", 2, "2")).replay(code);
        assert_eq!(project.table("wallet"), [if code == 0 { "A|2|3.00" } else { "A|1|1.00" }]);
        assert_eq!(ran.error.contains("a.json of `log` has changed"), code == 1);
    }
}

#[test]
fn a_sink_that_is_new_or_emptied_or_whose_reference_changed_gets_its_tables_whole() {
    let text = wallets()
        + "[tables.owners]\nurl = 'owners.csv'\ncolumns = { id = 'text', name = 'text' }\n[views]\nnamed = 'SELECT name, balance FROM wallet JOIN owners ON id = aggregate_id'";
    let project = Project::new(&text);
    project
        .write("log/1.json", added("A", 1, "1") + &added("B", 1, "2"))
        .write("owners.csv", "id,name\nA,first\n")
        .replay(0);
    std::fs::remove_dir_all(project.path("out")).unwrap();
    project.replay(0);
    assert_eq!([project.table("wallet"), project.table("named")], [vec!["A|1|1.00", "B|1|2.00"], vec!["first|1.00"]]);
    project.write("owners.csv", "id,name\nB,second\n").write("log/2.json", added("B", 2, "2")).replay(0);
    assert_eq!([project.table("wallet"), project.table("named")], [vec!["A|1|1.00", "B|2|4.00"], vec!["second|4.00"]]);
    std::fs::remove_dir_all(project.path("out/data")).unwrap();
    project.replay(0);
    assert_eq!(project.table("named"), ["second|4.00"]);
    project
        .write("pipeline.toml", text.replace("owners.csv'", "owners.csv'\ndelimiter = ';'\nheader = false"))
        .replay(3);
    assert_eq!((project.table("named").len(), project.table("foldline_errors").len()), (0, 2));
}

/// `FOLDLINE_WRITE_FIXTURES=1` makes the files of a new format. Those of a released one must never change.
#[test]
fn checkpoints_of_every_format_still_open() {
    let (text, random) =
        (format!("checkpoints = 'state'\n{}", ledger_from("")), &mut rand::SeedableRng::seed_from_u64(7));
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-1");
    let copy = |from: &std::path::Path, to: &std::path::Path| {
        assert!(std::process::Command::new("cp").arg("-r").args([from, to]).status().unwrap().success())
    };
    if std::env::var_os("FOLDLINE_WRITE_FIXTURES").is_some() {
        let project = Project::new(&text);
        for (file, part) in ledger::deliveries(random, 6, 90).chunks(30).enumerate() {
            project.write(&format!("log/{file}.json"), ledger::lines(part));
            (file < 2).then(|| project.replay(3));
        }
        std::fs::remove_dir_all(project.path("out")).unwrap();
        copy(&project.path(""), &fixture);
    }
    let (resumed, whole) = (Project::empty(), Project::empty());
    for project in [&resumed, &whole] {
        copy(&fixture.join("."), &project.path(""));
    }
    std::fs::remove_dir_all(whole.path("state")).unwrap();
    for read in ["log/0.json", "log/1.json"] {
        std::fs::remove_file(resumed.path(read)).unwrap();
    }
    assert_eq!(resumed.replay(3).counts(), whole.replay(3).counts());
    ledger::TABLES.into_iter().for_each(|table| assert_eq!(resumed.table(table), whole.table(table), "{table}"));
}

#[test]
fn files_without_versions_are_not_read_twice_under_another_path() {
    let project = Project::new(&(wallets() + "versions = 'arrival'"));
    project.write("log/x/a.json", added("A", 1, "1")).replay(0);
    project.write("pipeline.toml", project.read("pipeline.toml").replace("url = \"log\"", "url = 'log/x'"));
    assert_has(&project.replay(1).error, &["a.json of `log` has changed or moved"]);
}
