//! Rebuilds beside the serving generation, the gate, and switches under running processes.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::repairs::with_wrong_upcaster;
use crate::support::kafka::Topic;
use crate::support::ledger::{RULES, TABLES, deliveries, lines};
use crate::support::project::{Project, Ran, WALLETS, added, parquet_rows};
use crate::support::running::eventually;
use crate::support::service::{Api, BANK, Kind, on_each_log};
use crate::support::{assert_has, for_each_seed};

on_each_log!(a_service_follows_a_promotion_and_a_rollback_with_no_failed_read);

const NEW_COLUMN: [&str; 2] = ["--accept", "new-column:wallet.adds"];
const TOTAL: &str = "[views]\ntotal = 'SELECT sum(balance) AS total FROM wallet'\n";

fn wallets() -> String {
    format!("checkpoints = 'state'\ncommit_interval = '50ms'\n{WALLETS}poll_interval = '50ms'\n")
}

fn with_adds(text: &str) -> String {
    text.replace("default 0\" }", "default 0\", adds = 'int default 0' }")
        .replace("set.balance", "set.adds = 'state.adds + 1', set.balance")
}

/// A has 11 and B has 5.
fn serving(text: &str) -> Project {
    let project = Project::new(text);
    project.write("log/1.json", added("A", 1, "1") + &added("B", 1, "5")).write("log/2.json", added("A", 2, "10"));
    project.replay(0);
    project
}

/// The names of those that are not accepted.
fn obstacles(ran: &Ran) -> Vec<String> {
    let all = ran.json()["obstacles"].as_array().unwrap().clone();
    all.iter().filter(|own| own["is_accepted"] == false).map(|own| own["name"].as_str().unwrap().into()).collect()
}

impl Project {
    #[track_caller]
    fn ask(&self, command: &str, args: &[&str], code: i32) -> Ran {
        self.operate(command, &[args, &["--json"]].concat()).exits(code)
    }

    #[track_caller]
    fn rebuild_as(&self, text: &str, code: i32) -> Ran {
        self.write("pipeline.toml", text).ask("rebuild", &[], code)
    }

    fn standings(&self) -> Vec<String> {
        let all = self.ask("generations", &[], 0).json()["generations"].as_array().unwrap().clone();
        all.iter().map(|own| format!("{} {}", own["name"], own["standing"]).replace('"', "")).collect()
    }

    /// Every file under a folder, with its bytes.
    pub fn contents(&self, folder: &str) -> Vec<(String, Vec<u8>)> {
        let read = |file: String| (file.clone(), std::fs::read(self.path(folder).join(file)).unwrap());
        self.files(folder).into_iter().map(read).collect()
    }

    /// A file that a running process sees whole or not at all.
    fn deliver(&self, path: &str, text: String) {
        std::fs::rename(self.write("next", text).path("next"), self.path(path)).unwrap();
    }
}

#[test]
fn a_new_column_is_promoted_once_it_is_accepted_and_is_rolled_back() {
    let project = serving(&wallets());
    let sink = project.contents("out");
    assert_has(&project.ask("promote", &[], 1).error, &["there is no candidate"]);
    assert_has(&project.ask("rollback", &[], 1).error, &["no promotion to roll back"]);
    assert_eq!(project.rebuild_as(&with_adds(&wallets()), 0).json()["generation"], "g2");
    assert_eq!(
        (project.standings(), project.contents("out")),
        (vec!["g1 serving".into(), "g2 candidate".into()], sink)
    );

    // The file has the candidate's rules, and the serving generation goes on with its own.
    project.write("log/3.json", added("B", 2, "0.5")).replay(0);
    assert_eq!(project.table("wallet"), ["A|2|11.00", "B|2|5.50"]);
    project.write("log/4.json", added("C", 1, "7"));
    let (sink, diff) = (project.contents("out"), project.ask("diff", &[], 3));
    let table = &diff.json()["tables"][0];
    assert_eq!(obstacles(&diff), [NEW_COLUMN[1]]);
    assert_eq!(table["identical_columns"], json!(["aggregate_id", "version", "balance"]));
    assert_eq!(table["measures"][2], json!({ "name": "sum of balance", "serving": "16.50", "candidate": "16.50" }));
    for wrong in [&[][..], &["--accept", "new-column:wallet.add"], &["--accept", "changed:*"], &["--accept", "*"]] {
        project.ask("promote", wrong, 1);
    }
    assert_eq!((&*project.standings()[0], project.contents("out")), ("g1 serving", sink));

    let promoted =
        project.write("known", format!("{}\r\n", NEW_COLUMN[1])).ask("promote", &["--accept-file", "known"], 0);
    assert_eq!(project.table("wallet"), ["A|2|11.00|2", "B|2|5.50|2", "C|1|7.00|1"]);
    let evidence = format!("{}/summary.txt", promoted.json()["evidence"].as_str().unwrap().trim_end_matches('/'));
    assert_has(&project.read(&evidence), &["g2 against g1", "Accepted:", NEW_COLUMN[1]]);

    project.write("log/5.json", added("A", 3, "100")).replay(0);
    assert_eq!(project.write("log/6.json", added("C", 2, "1")).ask("rollback", &[], 0).json()["serving"], "g1");
    assert_eq!(project.table("wallet"), ["A|3|111.00", "B|2|5.50", "C|2|8.00"]);
    assert_eq!(project.replay(0).counts(), [7, 7, 0, 0, 0, 0]);
    assert_eq!(project.standings(), ["g1 serving", "g2 retired"]);
    project.ask("rollback", &[], 1);
    project.ask("diff", &["g2", "--accept", "new-column:*"], 0);
}

#[test]
fn an_error_of_one_cent_blocks_even_where_the_totals_agree() {
    let project = serving(&(wallets() + TOTAL));
    let shift = "+ payload.amount + CASE WHEN version > 1 THEN 0 WHEN aggregate_id = 'A' THEN 0.01 ELSE -0.01 END";
    project.rebuild_as(&(with_adds(&wallets()).replace("+ payload.amount", shift) + TOTAL), 0);
    assert_eq!(obstacles(&project.ask("promote", &NEW_COLUMN, 1)), ["changed:wallet.balance"]);
    assert_has(&project.operate("diff", &["--out", "found"]).exits(3).out, &["A: 11.00 becomes 11.01"]);
    assert_has(&project.ask("diff", &["--out", "log/found"], 1).error, &["the source `log`"]);
    let files = project
        .contents("found")
        .into_iter()
        .filter(|own| own.0.contains("differences/") && own.0.starts_with("data/"));
    assert_eq!(
        files.flat_map(|own| parquet_rows(own.1)).collect::<Vec<_>>(),
        ["wallet|A|changed|balance|11.00|11.01", "wallet|B|changed|balance|5.00|4.99"]
    );

    project.rebuild_as(&(wallets() + &TOTAL.replace("sum(balance)", "sum(balance + 0.01)")), 0);
    assert!(obstacles(&project.ask("promote", &[], 1)).contains(&"changed:total.total".into()));
    assert_eq!(project.standings(), ["g1 serving", "g2 candidate", "g3 candidate"]);
    assert_eq!(project.table("wallet"), ["A|2|11.00", "B|1|5.00"]);
}

#[test]
fn a_hole_in_the_archive_blocks() {
    let text =
        wallets().replace("[\"log\"]", "['archive', 'log']") + "[sources.archive]\ntype = 'files'\nurl = 'archive'\n";
    let project = Project::new(&text);
    project
        .write("archive/1.json", added("A", 1, "1") + &added("A", 3, "100"))
        .write("log/4.json", added("A", 4, "1000"));
    project.write("archive/2.json", added("A", 2, "10")).write("archive/3.json", added("B", 1, "5")).replay(0);
    std::fs::rename(project.path("archive/2.json"), project.path("aside")).unwrap();
    assert_eq!(project.rebuild_as(&text, 3).counts(), [4, 2, 0, 2, 0, 0]);
    let refused = project.ask("promote", &["--accept", "gap:*"], 1);
    assert_eq!(
        obstacles(&refused),
        ["changed:wallet.balance", "changed:wallet.version", "input:archive/2.json", "new-gap:wallet/A"]
    );
    assert_has(&refused.out, &["A: 4 becomes 1"]);

    // A whole aggregate leaves no gap.
    std::fs::rename(project.path("aside"), project.path("archive/2.json")).unwrap();
    project.write("archive/3.json", added("A", 1, "1"));
    project.ask("rebuild", &["--name", "again"], 0);
    assert_eq!(obstacles(&project.ask("promote", &[], 1)), ["input:archive/3.json", "missing-rows:wallet"]);
    assert_eq!(project.table("wallet"), ["A|4|1111.00", "B|1|5.00"]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_hole_that_both_generations_have_blocks_until_it_is_named() {
    let topic = Topic::new(1);
    let text = topic.wallets().replace("[\"log\"]", "['archive', 'log']")
        + "[sources.archive]\ntype = 'files'\nurl = 'archive'\n";
    let project = Project::new(&text);
    topic.send(0, &[added("A", 4, "1000")]);
    project.write("archive/1.json", added("A", 1, "1") + &added("A", 3, "100")).replay(3);
    project.rebuild_as(&text, 3);
    topic.send(0, &[added("B", 1, "5")]);
    project.replay(3);
    topic.send(0, &[added("B", 2, "5")]);
    assert_eq!(obstacles(&project.ask("promote", &[], 1)), ["gap:wallet/A"]);
    project.ask("promote", &["--accept", "gap:wallet/A"], 0);
    assert_eq!(project.table("wallet"), ["A|1|1.00", "B|2|10.00"]);
}

#[test]
fn the_same_rules_give_the_same_tables_whatever_was_delivered() {
    for_each_seed(2, |seed, random| {
        let text = format!(
            "checkpoints = 'state'\nsinks.lake = {{ type = 'parquet', url = 'out' }}\n{RULES}type = 'files'\nurl = 'log'\n"
        );
        let (project, all) = (Project::new(&text), deliveries(random, 12, 600));
        // Files come against the order of their paths, which decides forks.
        for (index, some) in all.chunks(160).enumerate() {
            project.write(&format!("log/{}.json", 9 - index), lines(some)).replay(3);
            if index == 1 {
                let start: &[_] = if seed % 2 == 0 { &[] } else { &["--from-checkpoint"] };
                project.ask("rebuild", &[start, &["--workers", "3"]].concat(), 3);
            }
        }
        let tables = || TABLES.map(|table| project.table(table).len());
        let before = (tables(), TABLES[..8].iter().map(|table| project.table(table)).collect::<Vec<_>>());
        let known = ["gap:*", "reject:*", "break:*", "error:*"].map(|name| ["--accept", name]).concat();
        project.ask("diff", &[], 3);
        project.ask("promote", &known, 0);
        assert_eq!((tables(), TABLES[..8].iter().map(|table| project.table(table)).collect()), before);
    });
}

#[test]
fn a_rebuild_from_the_checkpoint_needs_no_old_file_and_the_same_fold() {
    let project = serving(&wallets());
    std::fs::remove_file(project.path("log/1.json")).unwrap();
    let past = "[views]\nadds = 'SELECT sum(payload.amount) AS total FROM wallet_events'\n";
    for other in [wallets().replace("+ payload", "+ 2 * payload"), with_adds(&wallets()), wallets() + past] {
        let refused = project.write("pipeline.toml", other).ask("rebuild", &["--from-checkpoint"], 1);
        assert_has(&refused.error, &["other rules", "leave out --from-checkpoint"]);
    }
    project.write("pipeline.toml", wallets() + TOTAL).ask("rebuild", &["--from-checkpoint"], 0);
    project.write("log/3.json", added("A", 3, "100")).replay(0);
    assert_eq!(obstacles(&project.ask("diff", &[], 3)), ["new-table:total"]);
    project.ask("promote", &["--accept", "new-table:total"], 0);
    assert_eq!(project.table("total"), ["116.00"]);
}

#[test]
fn a_rebuild_that_is_killed_goes_on_from_its_last_commit() {
    let project = Project::new(&wallets());
    for file in 1..=40 {
        let events: String = (0..50).map(|wallet| added(&format!("w{wallet}"), file, "0.01")).collect();
        project.write(&format!("log/{file:02}.json"), events);
    }
    project.replay(0);
    project.write("pipeline.toml", with_adds(&wallets()));
    let slow = project.spawn(&mut project.command(&["rebuild", "pipeline.toml", "--rate", "100"]));
    let committed = || project.ask("generations", &[], 0).json()["generations"][1]["counts"]["deliveries"].as_u64();
    eventually("a commit", || committed().filter(|deliveries| *deliveries > 0));
    drop(slow);
    assert_eq!(project.standings(), ["g1 serving", "g2 building"]);
    assert_has(&project.ask("promote", &NEW_COLUMN, 1).error, &["has not caught up"]);

    // What it has committed is not read again.
    std::fs::remove_file(project.path("log/01.json")).unwrap();
    assert_eq!(project.ask("rebuild", &[], 0).counts(), [2000, 2000, 0, 0, 0, 0]);
    assert_eq!(obstacles(&project.ask("diff", &[], 3)), [NEW_COLUMN[1]]);
}

#[test]
fn named_tables_are_compared_alone_and_promoted_only_where_they_are_served_alone() {
    let (project, only) = (serving(&(wallets() + TOTAL)), ["--table", "total"]);
    project.write("pipeline.toml", wallets() + &TOTAL.replace("sum(", "max(")).ask("rebuild", &only, 0);
    assert!(obstacles(&project.ask("diff", &only, 3)).contains(&"changed:total.total".into()));
    let accepted = [&only[..], &["--accept", "changed:total.*", "--accept", "retyped:total.*"]].concat();
    assert_has(&project.ask("promote", &accepted, 1).error, &["served together with others"]);
    assert_eq!(project.table("total"), ["16.00"]);

    let text = wallets().replace("url = \"out\"", "url = 'out', tables = ['total']");
    let project = Project::new(&(text.clone() + TOTAL));
    project.write("log/1.json", added("A", 1, "11") + &added("B", 1, "5")).ask("replay", &only, 0);
    project.write("pipeline.toml", text + &TOTAL.replace("sum(", "max(")).ask("rebuild", &only, 0);
    project.ask("promote", &accepted, 0);
    assert_eq!(project.table("total"), ["11.00"]);
}

#[test]
fn pruning_spares_what_serves_and_what_a_rollback_needs() {
    let project = serving(&wallets());
    for _ in 0..2 {
        project.ask("rebuild", &[], 0);
        project.ask("promote", &[], 0);
    }
    assert_eq!(project.ask("generations", &["--prune"], 0).json()["pruned"], json!(["g1"]));
    for (name, why) in [("g3", "serves"), ("g1", "there is no generation"), ("..", "no name")] {
        assert_has(&project.ask("generations", &["--prune", name], 1).error, &[why]);
    }
    project.write("log/3.json", added("A", 3, "100")).ask("rollback", &[], 0);
    assert_eq!(project.standings(), ["g2 serving", "g3 retired"]);
    assert_eq!(project.table("wallet"), ["A|3|111.00", "B|1|5.00"]);

    // Other tables under the old name would come to serve by a rollback, past the gate.
    project.write("pipeline.toml", wallets().replace("+ payload", "- payload"));
    assert_has(&project.ask("rebuild", &["--name", "g1"], 1).error, &["has served"]);
    assert_has(&project.ask("rollback", &[], 1).error, &["has been pruned"]);
    assert_eq!(project.files("state/evidence").iter().filter(|file| file.ends_with("summary.txt")).count(), 2);
}

#[test]
fn a_rollback_does_not_lose_a_file_unasked() {
    let project = serving(&wallets());
    project.ask("rebuild", &[], 0);
    project.ask("promote", &[], 0);
    project.write("log/3.json", added("C", 1, "7")).write("log/4.json", added("D", 1, "9")).replay(0);
    ["log/1.json", "log/3.json"].iter().for_each(|file| std::fs::remove_file(project.path(file)).unwrap());
    assert_has(&project.ask("rollback", &[], 1).error, &["g1 would lack", "input:log/3.json\n"]);
    assert_eq!(project.standings(), ["g1 retired", "g2 serving"]);
    project.ask("rollback", &["--accept", "input:log/3.json"], 0);
    assert_eq!(project.table("wallet"), ["A|2|11.00", "B|1|5.00", "D|1|9.00"]);
}

#[test]
fn a_comparison_has_the_repairs_and_the_reference_data_of_the_serving_commit() {
    let rates = "[tables.rates]\nurl = 'rates.csv'\ncolumns.rate = 'int'\n[views]\n";
    let text = wallets()
        + rates
        + "worth = 'SELECT aggregate_id, balance * rate AS worth FROM wallet JOIN rates ON rate = version'\n";
    let project = Project::new(&text);
    project
        .write("rates.csv", "rate\n1\n3\n")
        .write("log/1.json", added("A", 1, "1") + &added("A", 3, "100"))
        .replay(3);
    project.rebuild_as(&text, 3);
    project.operate("skip", &["wallet", "A", "2", "--reason", "lost"]).exits(0);
    assert_eq!(obstacles(&project.ask("diff", &[], 3)), ["gap:wallet/A"], "neither has the repair yet");
    project.replay(0);
    project.write("log/2.json", added("A", 2, "10")).operate("replay", &[]);
    project.ask("diff", &["--accept", "reject:*"], 0);
    assert_eq!(project.table("worth"), ["A|303.00"]);

    project.write("rates.csv", "rate\n1\n2\n4\n");
    assert_has(&project.ask("promote", &["--accept", "reject:*"], 1).error, &["other reference data"]);
    project.operate("replay", &[]);
    project.ask("promote", &["--accept", "reject:*"], 0);
    assert_eq!((project.table("wallet"), project.table("worth")), (vec!["A|3|101.00".into()], vec![]));
}

#[test]
fn a_mended_upcaster_serves_only_once_it_is_promoted() {
    let ([wrong, mended], events) = with_wrong_upcaster(&wallets());
    let project = Project::new(&wrong);
    project.write("log/1.json", events.concat()).replay(3);
    project.rebuild_as(&mended, 0);
    assert_eq!(obstacles(&project.ask("diff", &[], 3)), ["changed:wallet.balance", "changed:wallet.version"]);
    project.ask("promote", &["--accept", "changed:wallet.*"], 0);
    assert_eq!((project.table("wallet"), project.table("foldline_rejects")), (vec!["A|3|111.00".into()], vec![]));
}

#[test]
fn a_run_follows_a_promotion_and_a_rollback() {
    let project = serving(&wallets());
    let mut running = project.start();
    project.write("pipeline.toml", with_adds(&wallets()));
    let following = project.spawn(&mut project.command(&["rebuild", "pipeline.toml", "--follow"]));
    let shows = |row: &str| eventually(row, || (project.live_table("wallet")[0] == row).then_some(()));
    project.deliver("log/3.json", added("A", 3, "100"));
    shows("A|3|111.00");
    eventually("the candidate", || {
        let own = &project.ask("generations", &[], 0).json()["generations"][1];
        (own["standing"] == "candidate" && own["counts"]["applied"] == 4).then_some(())
    });
    project.ask("promote", &NEW_COLUMN, 0);
    following.ends(0);
    project.deliver("log/4.json", added("A", 4, "1000"));
    shows("A|4|1111.00|4");
    project.ask("rollback", &[], 0);
    project.deliver("log/5.json", added("A", 5, "0.01"));
    shows("A|5|1111.01");
    running.assert_alive();
    assert_eq!(running.stop(0).counts(), [6, 6, 0, 0, 0, 0]);
}

/// Moves and reads until it is told to stop. Gives the generations that have answered, in their order.
fn use_steadily(api: &Api, is_over: &AtomicBool) -> Vec<String> {
    let mut seen = Vec::new();
    for version in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        api.move_by("busy", 2).is(200);
        let look = || Some(api.get(&format!("/accounts/busy?min_version={version}"))).filter(|own| own.status != 202);
        for answer in [eventually("the version", look), api.get("/accounts/busy")] {
            let (row, generation) = (answer.is(200), answer.header("foldline-generation").unwrap());
            assert_eq!(row["balance"], 2.0 * version as f64);
            assert_eq!(row["last"], if generation == "g2" { json!(2.0) } else { Value::Null });
            seen.push(generation.to_string());
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    seen.dedup();
    seen
}

/// Tells the load to stop, also when a test fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn a_service_follows_a_promotion_and_a_rollback_with_no_failed_read(kind: Kind) {
    let text = kind.keep(BANK) + "[sinks.lake]\ntype = 'parquet'\nurl = 'out'\n";
    let (project, is_over) = (Project::new(&text), AtomicBool::new(false));
    let (running, api) = project.serve(&[]);
    api.move_by("a", 5).is(200);
    api.account("a", 1);
    eventually("the commit", || project.path("out/manifest.json").exists().then_some(()));
    let serves = |name: &str| {
        eventually(name, || (api.get("/accounts/a").header("foldline-generation") == Some(name)).then_some(()))
    };
    let sink_has = |row: &str| eventually(row, || (project.live_table("account").contains(&row.into())).then_some(()));
    let seen = std::thread::scope(|scope| {
        let (load, ending) = (scope.spawn(|| use_steadily(&api, &is_over)), Ending(&is_over));
        let last = text.replace("\"int default 0\"", "'int default 0', last = 'decimal(38,2)'");
        project.write("pipeline.toml", last.replace("set = { ", "set = { last = 'payload.amount', "));
        api.get("/accounts/a?generation=g2").fails(404, "no_generation");
        project.on_data("rebuild", &[]).exits(0);
        api.move_by("a", 1).is(200);
        let canary = eventually("the canary", || {
            Some(api.get("/accounts/a?generation=g2&min_version=2")).filter(|own| own.status == 200)
        });
        assert_eq!((canary.header("foldline-generation"), &canary.is(200)["last"]), (Some("g2"), &json!(1.0)));
        sink_has("a|2|6.00|2");

        assert_eq!(obstacles(&project.on_data("promote", &["--json"]).exits(1)), ["new-column:account.last"]);
        project.on_data("promote", &["--accept", "new-column:account.last"]).exits(0);
        serves("g2");
        api.move_by("a", 3).is(200);
        sink_has("a|3|9.00|3|3.00");
        assert_eq!(api.get("/history/account/a").is(200)["events"][2]["state"]["last"], 3.0);
        project.on_data("rollback", &[]).exits(0);
        serves("g1");
        api.move_by("a", 1).is(200);
        sink_has("a|4|10.00|4");
        drop(ending);
        load.join().unwrap()
    });
    assert!(seen.len() <= 3 && seen.iter().zip(["g1", "g2", "g1"]).all(|(own, name)| own == name), "{seen:?}");
    running.stop(0);
}

#[test]
fn a_candidate_reaches_no_broker_and_leaves_the_log_as_it_is() {
    let project = Project::new(BANK);
    let (running, api) = project.serve(&[]);
    api.move_by("a", 5).is(200);
    api.account("a", 1);
    running.stop(0);
    let broker = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let keys = format!("brokers = '{}'\ntopic = 'effects'\n", broker.local_addr().unwrap());
    project.write(
        "pipeline.toml",
        format!("{BANK}[outbox]\n{keys}[sinks.out]\ntype = 'kafka'\ntables = ['account']\n{keys}"),
    );
    let changes = project.sqlite();
    let version = || changes.query_row("PRAGMA data_version", [], |row| row.get::<_, i64>(0)).unwrap();
    let before = version();
    for command in [&["rebuild"][..], &["diff"], &["history", "account", "a"], &["replay", "--into", "trial"]] {
        project.on_data(command[0], &command[1..]).exits(0);
    }
    broker.set_nonblocking(true).unwrap();
    assert!(broker.accept().is_err());
    assert_eq!(version(), before);
}
