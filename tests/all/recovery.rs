//! `foldline archive`, `restore` and `verify`, on each kind of log.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldline::Patience;
use foldline_plan::files::Location;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::{Store, block_on};
use rand::RngExt;
use serde_json::{Value, json};

use crate::support::bucket::{Bucket, setting};
use crate::support::kafka::Topic;
use crate::support::project::{Project, Ran, WALLETS, added};
use crate::support::running::{Running, eventually};
use crate::support::service::{Api, BANK, Kind, ORDERS, new_name, on_each_log, psql, with_log};
use crate::support::{assert_has, for_each_seed, sorted};

on_each_log!(
    a_restored_log_goes_on_where_its_archive_ends,
    archivers_and_restores_that_are_killed_lose_and_repeat_nothing,
    a_restore_that_is_killed_within_a_commit_goes_on_there,
    the_fence_stands_until_a_last_run_lifts_it,
    a_service_that_ran_on_the_empty_log_cannot_write_the_restored_one,
    purged_audit_rows_do_not_come_back,
    damage_is_named_and_is_never_restored,
    a_checkpoint_that_is_ahead_of_the_archive_is_refused,
);

/// A new log of this kind, with its archive in the folder `archive`.
fn archived(kind: Kind, pipeline: &str) -> Project {
    Project::new(&with_log(&kind.keep(pipeline), "archive = 'archive'\narchive_interval = '10ms'"))
}

impl Project {
    #[track_caller]
    fn archive_once(&self) -> Value {
        self.on_data("archive", &["--once", "--json"]).exits(0).json()["sources"][0].clone()
    }

    fn in_background(&self, command: &str, args: &[&str]) -> Running {
        self.spawn(&mut self.command(&[&[command, "pipeline.toml", "--data", "data", "--json"], args].concat()))
    }

    fn archive_path(&self) -> String {
        self.path("archive").display().to_string()
    }

    fn restore_from(&self, old: &Project) -> Ran {
        self.on_data("restore", &["--json", "--from", &old.archive_path()])
    }

    #[track_caller]
    fn follow(&self, old: &Project) -> Running {
        let mut running = self.in_background("restore", &["--follow", "--from", &old.archive_path()]);
        running.logs("following the archive");
        running
    }

    #[track_caller]
    fn verified(&self, code: i32) -> Value {
        self.on_data("verify", &["--json"]).exits(code).json()["sources"][0].clone()
    }

    /// Each with its kind before it.
    #[track_caller]
    fn findings(&self) -> String {
        self.on_data("verify", &[]).exits(3).out
    }

    fn trail(&self) -> Vec<String> {
        sorted(self.on_data("audit", &["--json"]).exits(0).out.lines().map(Into::into).collect())
    }

    /// Serves just long enough to move one unit into each of the accounts.
    fn pay(&self, accounts: &[&str]) -> Vec<Value> {
        let (running, api) = self.serve(&[]);
        let receipts = accounts.iter().map(|account| api.move_by(account, 1).is(200)).collect();
        running.stop(0);
        receipts
    }

    /// Gives a manifest other contents, with the checksum for those.
    fn rewrite_manifest(&self, number: u64, change: impl FnOnce(&mut Commit)) {
        let archive = Archive::new(Store::open(&Location::Local(self.path("archive")), &Patience::default()).unwrap());
        let mut commit = block_on(archive.commit(number)).unwrap();
        change(&mut commit);
        std::fs::remove_file(self.path("archive").join(archive.0.path(number))).unwrap();
        assert!(block_on(archive.0.create(number, &commit)).unwrap());
    }
}

impl Running {
    #[track_caller]
    fn logs(&mut self, words: &str) {
        eventually(words, || {
            self.assert_alive();
            self.log().contains(words).then_some(())
        })
    }
}

fn order(key: usize) -> Value {
    json!({ "items": [{ "sku": "é", "qty": 1, "price_cents": 9007199254740993u64 }], "idempotency_key": key.to_string() })
}

/// Restores one log into the next, and places orders in each. `keeps_positions` is expected of every step.
fn move_through(logs: &[Project], keeps_positions: bool) {
    let mut receipts = Vec::<Value>::new();
    for (turn, log) in logs.iter().enumerate() {
        if let Some(old) = logs[..turn].last() {
            let (restored, before) = (log.restore_from(old).exits(0).json(), old.verified(0));
            assert_eq!(
                (&restored["is_fenced"], &restored["keeps_positions"]),
                (&json!(false), &json!(keeps_positions))
            );
            ["events", "audit_rows", "content_hash"]
                .iter()
                .for_each(|own| assert_eq!(restored[own], before["log"][own]));
            assert_eq!(log.trail(), old.trail());
            assert_has(&log.restore_from(old).exits(1).error, &["is not empty"]);
        }
        let (running, api) = log.serve(&[]);
        for (key, first) in receipts.iter().enumerate() {
            let mut again = api.post("/orders", order(key)).is(201);
            let path = format!("/tables/order_summary?min_position={}", again["position"].as_str().unwrap());
            assert!(api.all(&path).iter().any(|row| row["order_id"] == first["aggregate_id"]));
            if !keeps_positions {
                again["position"] = first["position"].clone();
            }
            assert_eq!(again, *first);
        }
        for _ in 0..4 {
            receipts.push(api.post("/orders", order(receipts.len())).is(201));
        }
        api.post("/orders", json!({ "items": 1 })).fails(400, "invalid");
        running.stop(0);
        assert!(log.archive_once()["messages"].as_u64() > Some(0));
        assert_eq!(log.archive_once()["messages"], 0);
        assert_eq!(log.on_data("replay", &["--json"]).json()["tables"]["order_summary"], receipts.len());
    }
}

fn a_restored_log_goes_on_where_its_archive_ends(kind: Kind) {
    move_through(&[(); 3].map(|()| archived(kind, ORDERS)), kind != Kind::Kafka);
}

#[test]
#[ignore = "needs Kafka and PostgreSQL"]
fn an_archive_restores_into_another_kind_of_log() {
    let on_kafka = |partitions| archived(Kind::Kafka, &with_log(ORDERS, &format!("partitions = {partitions}")));
    let [embedded, postgres] = [Kind::Embedded, Kind::Postgres].map(|kind| move || archived(kind, ORDERS));
    move_through(&[embedded(), postgres(), embedded()], true);
    move_through(&[embedded(), on_kafka(3), on_kafka(2), postgres()], false);
}

fn archivers_and_restores_that_are_killed_lose_and_repeat_nothing(kind: Kind) {
    let ((old, new), is_over) = ((archived(kind, BANK), archived(kind, BANK)), AtomicBool::new(false));
    let (running, api) = old.serve(&["--role", "command"]);
    let commits = || old.path("archive/_manifest").read_dir().map_or(0, Iterator::count);
    let moves = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let turns = (0..20_000).take_while(|_| !is_over.load(Ordering::Relaxed));
            let pause = |_: &_| std::thread::sleep(Duration::from_millis(2));
            turns.inspect(pause).map(|turn| api.move_by(["a", "b", "c"][turn % 3], 1).is(200)).fold(0, |sum, _| sum + 1)
        });
        for_each_seed(8, |_, random| {
            let (before, _archiver) = (commits(), old.in_background("archive", &[]));
            eventually("a commit", || (commits() > before + 1).then_some(()));
            let mut restore = new.in_background("restore", &["--follow", "--from", &old.archive_path()]);
            restore.logs("the log is fenced");
            std::thread::sleep(Duration::from_millis(random.random_range(0..60)));
        });
        old.verified(0);
        is_over.store(true, Ordering::Relaxed);
        load.join().unwrap()
    });
    running.stop(0);
    old.archive_once();
    assert!(old.files("archive").iter().all(|path| !path.starts_with("_staging/")));
    let (restored, before) = (new.restore_from(&old).exits(0).json(), old.verified(0));
    assert_eq!([&restored["events"], &restored["audit_rows"], &before["archive"]["events"]], [moves; 3]);
    assert_eq!((&restored["content_hash"], new.trail()), (&before["log"]["content_hash"], old.trail()));
    assert_eq!(new.on_data("replay", &["--json"]).exits(0).counts(), [moves, moves, 0, 0, 0, 0]);
}

fn a_restore_that_is_killed_within_a_commit_goes_on_there(kind: Kind) {
    let [old, new] = [Kind::Embedded, kind].map(|kind| archived(kind, ORDERS));
    let (running, api) = old.serve(&["--role", "command"]);
    old.run(&["load", &format!("http://{}", api.0), "--rate", "0", "--commands", "15000"]).exits(0);
    running.stop(0);
    assert_eq!(old.archive_once()["commits"], 1);
    for _ in 0..3 {
        let mut command = new.command(&["restore", "pipeline.toml", "--data", "data", "--follow", "--from"]);
        let restore = new.spawn(command.arg(old.archive_path()).env("FOLDLINE_LOG", "debug"));
        // The runs before it may have left nothing to load.
        eventually("a batch", || ["loaded", "following"].into_iter().find(|word| restore.log().contains(word)));
    }
    let (restored, before) = (new.restore_from(&old).exits(0).json(), old.verified(0));
    ["events", "audit_rows", "content_hash"].iter().for_each(|own| assert_eq!(restored[own], before["log"][own]));
}

fn the_fence_stands_until_a_last_run_lifts_it(kind: Kind) {
    let [old, new, stranger] = [(); 3].map(|()| archived(kind, BANK));
    for log in [&old, &stranger] {
        log.pay(&["a"]);
        log.archive_once();
    }
    // As kill -9.
    drop(new.follow(&old));
    let mut serving = new.spawn(&mut new.serve_command(&[]));
    serving.logs("being restored");
    let api = Api(serving.address().unwrap());
    let is_fenced = || assert_has(&api.move_by("a", 1).fails(503, "starting"), &["is being restored"]);
    is_fenced();
    assert_has(&new.findings(), &["restoring: the log is being restored"]);
    assert_has(&new.on_data("archive", &["--once"]).exits(1).error, &["is being restored"]);
    assert_has(&new.restore_from(&stranger).exits(1).error, &["unfinished restore from another archive"]);

    let (first, second) = (new.follow(&old), new.follow(&old));
    old.pay(&["a", "a"]);
    old.archive_once();
    assert_has(&first.ends(1).error, &["a later restore has taken this log over"]);
    assert_eq!(second.stop(0).json()["is_fenced"], true);
    is_fenced();

    old.pay(&["a"]);
    old.archive_once();
    assert_eq!(new.restore_from(&old).exits(0).json()["events"], 4);
    let receipt = eventually("a receipt", || Some(api.move_by("a", 1)).filter(|answer| answer.status != 503)).is(200);
    assert_eq!((&receipt["version"], &api.account("a", 5)["balance"]), (&json!(5), &json!(5.0)));
}

fn a_service_that_ran_on_the_empty_log_cannot_write_the_restored_one(kind: Kind) {
    let [old, new] = [(); 2].map(|()| archived(kind, BANK));
    old.pay(&["a"]);
    old.archive_once();
    let (running, api) = new.serve(&["--role", "command"]);
    let restore = new.follow(&old);
    api.move_by("b", 1).is(503);
    restore.stop(0);
    assert_eq!(new.restore_from(&old).exits(0).json()["events"], 1);
    api.move_by("b", 1).is(503);
    drop(running);
    assert_eq!(new.pay(&["a", "b"]).iter().map(|own| &own["version"]).collect::<Vec<_>>(), [2, 1]);
}

fn purged_audit_rows_do_not_come_back(kind: Kind) {
    let [old, early, late] = [(); 3].map(|()| archived(kind, BANK));
    let refuse = |api: &Api| api.move_by("a", 0).fails(422, "refused");
    let (running, api) = old.serve(&[]);
    refuse(&api);
    api.move_by("a", 1).is(200);
    old.archive_once();
    // This one is purged before it is archived.
    refuse(&api);
    running.stop(0);
    early.follow(&old).stop(0);

    let forgetful = old.read("pipeline.toml") + "[audit.retention]\nrefused = '100ms'\n";
    let (running, api) = old.write("pipeline.toml", forgetful).serve(&[]);
    eventually("the purge", || api.all("/audit?class=refused").is_empty().then_some(()));
    running.stop(0);
    old.verified(0);
    old.archive_once();
    assert_eq!(old.verified(0)["archive"]["audit_rows"], old.trail().len() + 1);
    for new in [early, late] {
        new.restore_from(&old).exits(0);
        assert_eq!(new.trail(), old.trail());
    }
}

fn damage_is_named_and_is_never_restored(kind: Kind) {
    // With the default interval, each run of the archiver makes one commit.
    let [old, new] = [(); 2].map(|()| Project::new(&with_log(&kind.keep(BANK), "archive = 'archive'")));
    let (running, api) = old.serve(&[]);
    for _ in 0..3 {
        api.move_by("a", 1).is(200);
        let has_all = |report: Value| ["events", "audit_rows"].map(|own| report["archive"][own] == report["log"][own]);
        old.archive_once();
        assert_eq!(has_all(old.verified(0)), [true; 2]);
    }
    running.stop(0);
    let files = old.files("archive");
    let of_events: Vec<_> = files.iter().filter(|path| path.starts_with("date=")).collect();
    let of_audit = files.iter().find(|path| path.starts_with("_audit/")).unwrap();
    let manifests: Vec<_> = files.iter().filter(|path| path.starts_with("_manifest/")).collect();
    let cases: [(&String, Option<&str>, &[&str]); 6] = [
        (of_events[1], Some("spoilt"), &["its checksum is wrong", "gap: account a, version 2: the archive lacks it"]),
        (of_events[1], None, &[of_events[1], "it is missing", "version 2: the log has it, and the archive does not"]),
        (of_audit, None, &[of_audit, "an audit row of the command"]),
        (manifests[1], Some("{}"), &[manifests[1], "damaged"]),
        (manifests[1], None, &[manifests[1], "it is missing"]),
        (manifests[2], None, &["stray", of_events[2], "the manifest 3 is missing"]),
    ];
    for (path, spoilt, words) in cases {
        let path = old.path("archive").join(path);
        let sound = std::fs::read(&path).unwrap();
        spoilt.map_or_else(|| std::fs::remove_file(&path), |spoilt| std::fs::write(&path, spoilt)).unwrap();
        assert_has(&old.findings(), words);
        new.restore_from(&old).exits(1);
        assert_has(&new.findings(), &["being restored"]);
        std::fs::write(&path, sound).unwrap();
    }
    assert_eq!(new.restore_from(&old).exits(0).json()["events"], 3);
}

fn a_checkpoint_that_is_ahead_of_the_archive_is_refused(kind: Kind) {
    let [old, new] = [(); 2].map(|()| archived(kind, &format!("checkpoints = 'state'\n{BANK}")));
    old.pay(&["a"]);
    old.archive_once();
    old.pay(&["a"]);
    old.on_data("replay", &[]).exits(0);
    std::fs::rename(old.path("state"), new.path("state")).unwrap();
    new.restore_from(&old).exits(0);
    let (running, api) = new.serve(&["--role", "command"]);
    assert_eq!(["a", "b"].map(|account| api.move_by(account, 5).is(200)["version"].clone()), [2, 1]);
    running.stop(0);
    assert_has(&new.on_data("replay", &[]).exits(1).error, &["not the log that was read so far", "--rebuild"]);
    for args in [&["--rebuild", "--json"][..], &["--json"]] {
        assert_eq!(new.on_data("replay", args).exits(0).counts(), [3, 3, 0, 0, 0, 0]);
    }
}

#[test]
fn a_lost_log_comes_back_in_its_place_with_its_checkpoint_and_its_archive() {
    let project = archived(Kind::Embedded, &format!("checkpoints = 'state'\n{BANK}"));
    assert_has(&project.findings(), &["no_archive", "unreachable"]);
    assert_has(&project.on_data("restore", &[]).exits(1).error, &["is not the archive of a log"]);
    let archiver = (project.pay(&["a", "b"]), project.in_background("archive", &[])).1;
    eventually("a commit", || project.path("archive/_manifest").exists().then_some(()));
    project.pay(&["a"]);
    archiver.stop(0);
    std::fs::remove_dir_all(project.path("data")).unwrap();
    let report = project.verified(3);
    assert_eq!((&report["archive"]["events"], report["findings"].as_array().unwrap().len()), (&json!(3), 1));
    assert_has(report["findings"][0]["detail"].as_str().unwrap(), &["the log was not reachable"]);

    // A service that is started too early makes a new, empty log.
    project.serve(&["--role", "command"]).0.stop(0);
    assert_has(&project.findings(), &["other_log"]);
    assert_has(&project.on_data("archive", &["--once"]).exits(1).error, &["the archive of another log"]);
    assert_has(&project.on_data("restore", &[]).exits(0).out, &["restored and verified 3 events and 3 audit rows"]);
    assert_eq!(project.pay(&["a"])[0]["version"], 3);
    assert_eq!(project.on_data("replay", &["--json"]).exits(0).counts(), [4, 4, 0, 0, 0, 0]);
    assert_eq!(
        (project.archive_once()["messages"].clone(), project.verified(0)["archive"]["events"].clone()),
        (json!(2), json!(4))
    );
}

#[test]
fn two_logs_with_one_past_cannot_share_an_archive() {
    let old = archived(Kind::Embedded, BANK);
    let new = Project::new(&with_log(BANK, &format!("archive = '{}'", old.archive_path())));
    old.pay(&["a"]);
    old.archive_once();
    new.on_data("restore", &[]).exits(0);
    old.pay(&["a"]);
    old.archive_once();
    new.pay(&["a"]);
    assert_has(&new.on_data("archive", &["--once"]).exits(1).error, &["has gone back"]);
    assert_has(&new.findings(), &["account a, version 2: the log and the archive have different events"]);
}

#[test]
fn what_was_not_published_is_in_the_restored_outbox() {
    let pipeline = format!("{BANK}[outbox]\nbrokers = '127.0.0.1:1'\ntopic = 'events'\n");
    let [old, new] = [(); 2].map(|()| archived(Kind::Embedded, &pipeline));
    let (running, api) = old.serve(&["--role", "command"]);
    (0..5).for_each(|_| drop(api.move_by("a", 1).is(200)));
    running.stop(0);
    old.sqlite().execute("DELETE FROM outbox WHERE global_seq <= 2", []).unwrap();
    old.archive_once();
    assert_eq!(new.restore_from(&old).exits(0).json()["unpublished"], 3);
    assert_eq!(new.on_data("outbox", &["--json"]).exits(0).json()["backlog"]["events"], 3);
}

#[test]
fn manifests_that_do_not_fit_their_files_or_one_another_are_findings() {
    let project = archived(Kind::Embedded, BANK);
    for _ in 0..2 {
        project.pay(&["a", "a"]);
        project.archive_once();
    }
    type Change = fn(&mut Commit);
    let cases: [(Change, &str); 4] = [
        (|commit| commit.files[1].messages += 1, "it has 2 rows, and its manifest says 3"),
        (
            |commit| commit.ranges[1].messages += 1,
            "it counts 3 messages of `events`, partition 0, and its files have 2",
        ),
        (|commit| commit.ranges[1].from += 1, "offsets 2 to 2 of `events`, partition 0, are not in the archive"),
        (|commit| commit.ranges[1].from -= 2, "offsets 0 to 1 of `events`, partition 0, are covered twice"),
    ];
    let (path, sound) = ("archive/_manifest/000000000002.json", project.read("archive/_manifest/000000000002.json"));
    for (change, words) in cases {
        project.write(path, &sound).rewrite_manifest(2, change);
        assert_has(&project.findings(), &[words]);
    }
}

#[test]
fn a_log_that_was_edited_or_damaged_is_a_finding() {
    let project = archived(Kind::Embedded, BANK);
    project.pay(&["a", "a", "a", "b", "c"]);
    project.archive_once();
    let edits = r#"DROP TRIGGER events_stay; DROP TRIGGER events_remain;
        DELETE FROM events WHERE global_seq = 2;
        UPDATE events SET payload = '{"amount":2}' WHERE stream_id = 'b';
        UPDATE events SET payload = '{' WHERE stream_id = 'c';
        PRAGMA writable_schema = ON;
        UPDATE sqlite_schema SET sql = replace(sql, 'IS NOT NULL', 'IS NULL') WHERE name = 'events_receipts'"#;
    project.sqlite().execute_batch(edits).unwrap();
    let report = project.verified(3);
    let gap = report["findings"].as_array().unwrap().iter().find(|finding| finding["kind"] == "gap").unwrap();
    assert_eq!([&gap["stream_type"], &gap["stream_id"], &gap["version"]], [&json!("account"), &json!("a"), &json!(2)]);
    assert_has(
        &project.findings(),
        &["integrity: ", "b, version 1: the log and the archive have different", "account c, version 1, is not JSON"],
    );
}

#[test]
fn other_sources_have_nothing_to_verify_or_restore() {
    let project = Project::new(WALLETS);
    assert_has(&project.write("log/a.json", added("A", 1, "1")).on_data("verify", &[]).exits(0).out, &["log: "]);
    assert_has(&project.on_data("restore", &[]).exits(1).error, &["no one log"]);
    assert_has(&Project::new(BANK).on_data("restore", &[]).exits(1).error, &["names no archive", "--from"]);
    let shared = archived(Kind::Embedded, &format!("checkpoints = 'archive'\n{BANK}"));
    assert_has(&shared.run(&["check", "pipeline.toml"]).exits(1).error, &["writes to the same place"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn tables_that_are_dropped_under_a_running_service_are_fenced_against_it() {
    let (schema, url) = (new_name(), setting("FOLDLINE_POSTGRES"));
    let keys = format!("url = '{url}'\nschema = '{schema}'\narchive = 'archive'");
    let (project, sql) =
        (Project::new(&with_log(BANK, &keys)), |text: String| Ran::of(psql().args(["-c", &text])).exits(0));
    let (_running, api) = project.serve(&["--role", "command"]);
    api.move_by("a", 1).is(200);
    project.archive_once();
    api.move_by("a", 100).is(200);
    sql(format!("DROP SCHEMA {schema} CASCADE"));
    let restore = project.follow(&project);
    ["b", "a"].iter().for_each(|account| drop(api.move_by(account, 1).is(503)));
    restore.stop(0);
    assert_eq!(project.on_data("restore", &["--json"]).exits(0).json()["events"], 1);
    eventually("an answer", || Some(api.move_by("a", -2)).filter(|answer| answer.status != 503)).fails(422, "refused");
    assert_eq!(api.move_by("a", -1).is(200)["version"], 2);
    project.archive_once();
    project.verified(0);

    sql(format!("CREATE TABLE {schema}.theirs (global_seq bigserial)"));
    project.write("pipeline.toml", with_log(BANK, &format!("{keys}\ntable = 'theirs'")));
    for (command, args) in [("archive", &["--once"][..]), ("restore", &[])] {
        assert_has(&project.on_data(command, args).exits(1).error, &["was not made by Foldline"]);
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_log_is_restored_from_a_bucket() {
    let bucket = Bucket::new();
    let project = Project::new(&with_log(BANK, &format!("archive = '{}'", bucket.url)));
    let run = |args: &[&str], code| {
        Ran::of(&mut bucket.command(&project, &[args, &["pipeline.toml", "--data", "data"]].concat())).exits(code)
    };
    project.pay(&["a", "a"]);
    run(&["archive", "--once"], 0);
    std::fs::remove_dir_all(project.path("data")).unwrap();
    assert_eq!(run(&["restore", "--json"], 0).json()["events"], 2);
    run(&["verify"], 0);
    bucket.write("_manifest/000000000001.json", "spoilt".into());
    assert_has(&run(&["verify"], 3).out, &["000000000001.json"]);
}

#[test]
#[ignore = "needs Kafka"]
fn events_that_retention_has_deleted_are_in_the_archive_or_are_named() {
    let topic = Topic { brokers: setting("FOLDLINE_KAFKA"), name: new_name() };
    let keys = format!("brokers = '{}'\ntopic = '{}'\narchive = 'archive'", topic.brokers, topic.name);
    let (old, new) = (Project::new(&with_log(BANK, &keys)), archived(Kind::Kafka, BANK));
    old.pay(&["a", "a"]);
    old.archive_once();
    topic.expire_before(0, -1);
    old.pay(&["a"]);
    assert_eq!(old.verified(0)["log"]["events"], 1);
    topic.expire_before(0, -1);
    assert_has(&old.findings(), &["hole: offsets 4 to 5"]);
    assert_has(&old.on_data("archive", &["--once"]).exits(1).error, &["offsets 4 to 5", "before they were archived"]);
    assert_eq!(new.restore_from(&old).exits(0).json()["events"], 2);
}

#[test]
#[ignore = "needs Kafka"]
fn a_log_in_kafka_comes_back_under_its_name_and_needs_a_new_archive() {
    let topic = Topic { brokers: setting("FOLDLINE_KAFKA"), name: new_name() };
    let keys = format!("brokers = '{}'\ntopic = '{}'\narchive = 'archive'", topic.brokers, topic.name);
    let project = Project::new(&with_log(BANK, &keys));
    project.pay(&["a", "a"]);
    project.archive_once();
    topic.delete();
    assert_has(&project.findings(), &["unreachable"]);
    assert_has(&project.on_data("restore", &[]).exits(1).error, &[".audit.accepted` is not empty"]);
    topic.beside(".audit.accepted").delete();
    assert_has(&project.on_data("restore", &[]).exits(0).out, &["2 events", "an `archive` of its own"]);
    assert_has(&project.spawn(&mut project.serve_command(&[])).ends(1).error, &["give it a new `archive`"]);
    project.write("pipeline.toml", with_log(BANK, &keys.replace("'archive'", "'second'")));
    project.on_data("replay", &["--rebuild"]).exits(0);
    assert_eq!(project.pay(&["a"])[0]["version"], 3);
    project.archive_once();
    assert_eq!(project.verified(0)["archive"]["events"], 3);
}

#[test]
#[ignore = "needs Kafka"]
fn the_archive_of_a_plain_topic_is_verified_and_is_no_log() {
    let topic = Topic::new(2);
    let project = Project::new(&(topic.wallets() + "archive = 'archive'\naccept_expired = true\n"));
    topic.send(1, &[added("A", 1, "1")]);
    project.archive_once();
    project.verified(0);
    topic.send(1, &[added("A", 2, "1"), added("A", 3, "1")]);
    topic.expire_before(1, 2);
    project.archive_once();
    assert_has(&project.findings(), &["hole", "offsets 1 to 1", "partition 1"]);
    assert_has(&Project::new(BANK).restore_from(&project).exits(1).error, &["is not the archive of a log"]);
}
