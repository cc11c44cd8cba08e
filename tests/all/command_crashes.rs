//! Writers that are killed, that race, and whose answers are lost.

use std::collections::BTreeMap;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::RngExt;
use serde_json::{Value, json};

use crate::support::for_each_seed;
use crate::support::project::Project;
use crate::support::running::eventually;
use crate::support::service::{Api, BANK, Kind, on_each_log};

on_each_log!(kills_in_mid_batch_lose_and_double_nothing, two_racing_writers_never_fork_a_stream);

const EVENTS: &str = "[queries.account_events]\n[service]\nsnapshot_every = 7";

/// Clients move 1 into a few accounts for as long as `disturb` runs. Each sends a command until it has a receipt.
/// Gives the receipts by the commands' keys.
fn bombard(apis: &RwLock<Vec<Api>>, disturb: impl FnOnce()) -> BTreeMap<String, Value> {
    let is_over = AtomicBool::new(false);
    let client = |client: usize| {
        let send = |number: usize| {
            let key = format!("{client}-{number}");
            let (path, body) = (
                format!("/accounts/a{}/moves", number % 3),
                json!({ "amount": 1, "memo": key, "idempotency_key": key }),
            );
            let attempt = || {
                let api = apis.read().map(|apis| apis[client % apis.len()].clone()).unwrap();
                let answer = api.post_anywhere(&path, &body).filter(|answer| answer.status == 200)?;
                serde_json::from_str(&answer.text).ok()
            };
            (key.clone(), eventually("a receipt", attempt))
        };
        (0..).take_while(|_| !is_over.load(Ordering::Relaxed)).map(send).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..12).map(|number| scope.spawn(move || client(number))).collect();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(disturb));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

/// Each receipt has its one event and audit row, and there is no other event.
fn verify(project: &Project, receipts: &BTreeMap<String, Value>) {
    let (_running, api) = project.serve(&["--role", "query"]);
    let events = api.all("/tables/account_events?limit=1000");
    let stored = |event: &Value| {
        (event["payload"]["memo"].as_str().unwrap().to_string(), json!([event["aggregate_id"], event["version"]]))
    };
    let told = |(key, receipt): (&String, &Value)| (key.clone(), json!([receipt["account_id"], receipt["version"]]));
    assert_eq!(events.len(), receipts.len());
    assert_eq!(events.iter().map(stored).collect::<BTreeMap<_, _>>(), receipts.iter().map(told).collect());
    let audited = api.all("/audit?outcome=accepted&limit=1000");
    let audited =
        audited.iter().map(|row| json!([row["command_id"], row["stream_id"], row["last_version"]]).to_string());
    let told = receipts.values().map(|own| json!([own["command_id"], own["account_id"], own["version"]]).to_string());
    assert_eq!(crate::support::sorted(audited.collect()), crate::support::sorted(told.collect()));
    for account in api.all("/tables/account?limit=9") {
        assert_eq!(account["balance"].as_f64(), account["version"].as_f64());
    }
    assert!(
        ["rejects", "gaps"].iter().all(|findings| api.all(&format!("/tables/foldline_{findings}?limit=1")).is_empty())
    );
}

fn kills_in_mid_batch_lose_and_double_nothing(kind: Kind) {
    for_each_seed(1, |_, random| {
        let project = Project::new(&(kind.keep(BANK) + EVENTS));
        let (mut running, api) = project.serve(&[]);
        let apis = RwLock::new(vec![api]);
        let receipts = bombard(&apis, || {
            for _ in 0..8 {
                std::thread::sleep(Duration::from_millis(random.random_range(40..160)));
                running.signal("KILL");
                (running, apis.write().unwrap()[0]) = project.serve(&[]);
            }
        });
        verify(&project, &receipts);
    });
}

fn two_racing_writers_never_fork_a_stream(kind: Kind) {
    let project = Project::new(&(kind.keep(BANK) + EVENTS));
    let (first, api) = project.serve(&[]);
    let (apis, mut second) = (RwLock::new(vec![api.clone()]), None);
    let receipts = bombard(&apis, || {
        // The first is in the middle of its work when the second starts, and wakes to find that.
        std::thread::sleep(Duration::from_millis(100));
        (kind == Kind::Kafka).then(|| first.signal("STOP"));
        let (_, other) = second.insert(project.serve(&[]));
        apis.write().unwrap().push(other.clone());
        std::thread::sleep(Duration::from_millis(100));
        first.signal("CONT");
        match kind {
            Kind::Kafka => eventually("a redirect", || api.get("/metrics").text.contains("redirected").then_some(())),
            _ => eventually("conflicts", || (api.metric("retried_commands_total") > 20.0).then_some(())),
        }
    });
    verify(&project, &receipts);

    // Each has an outdated state in its cache now and then, and none may answer from that.
    let apis = apis.into_inner().unwrap();
    let send = |turn: usize, body: Value| apis[turn % 2].post_anywhere("/accounts/z/moves", &body).unwrap();
    for turn in 0..6 {
        send(turn, json!({ "amount": if turn % 2 == 0 { 5 } else { -5 }, "expected_version": turn })).is(200);
    }
    let racers = std::thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|turn| scope.spawn(move || send(turn, json!({ "amount": 1, "expected_version": 6 })).status))
            .map(|own| own.join().unwrap())
    });
    assert_eq!(crate::support::sorted(racers.map(|status| status.to_string()).into()), ["200", "409", "409", "409"]);
    assert_eq!(apis.iter().map(|api| api.account("z", 7)["balance"].clone()).collect::<Value>(), json!([1.0, 1.0]));
}

#[test]
fn a_kill_before_the_commit_leaves_nothing_and_a_lost_answer_is_given_again() {
    let project = Project::new(BANK);
    let ((running, api), lock) = (project.serve(&[]), project.sqlite());
    let body = json!({ "amount": 5, "idempotency_key": "k" });
    let count = |table: &str| {
        project.sqlite().query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get::<_, i64>(0)).unwrap()
    };
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let sent = api.begin("POST", "/accounts/a/moves", "", &body.to_string()).unwrap();
    eventually("the decision", || (api.metric("load_seconds_count") > 0.0).then_some(()));
    drop((running, lock));
    assert!(Api::finish(sent).is_none());
    assert_eq!([count("events"), count("audit")], [0, 0]);

    let (running, api) = project.serve(&["--role", "command"]);
    let unread = api.begin("POST", "/accounts/a/moves", "", &body.to_string());
    eventually("the commit", || (count("events") == 1).then_some(()));
    drop((running, unread));
    let (_running, api) = project.serve(&[]);
    let again = api.post("/accounts/a/moves", body);
    assert_eq!((again.is(200)["version"].clone(), again.header("idempotent-replayed")), (json!(1), Some("true")));
    assert_eq!((count("events"), api.account("a", 1)["balance"].clone()), (1, json!(5.0)));
}
