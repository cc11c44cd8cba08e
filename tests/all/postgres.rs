//! What only a log in PostgreSQL meets: slow transactions, other programs' tables, and a network.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Child;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::assert_has;
use crate::support::bucket::setting;
use crate::support::project::{Project, WALLETS};
use crate::support::running::eventually;
use crate::support::service::{BANK, new_name, psql, with_log};

struct Session(Child);

impl Session {
    fn new() -> Session {
        Session(psql().spawn().unwrap())
    }

    /// Returns when the statements have been carried out.
    fn run(&mut self, statements: &str) -> &mut Session {
        writeln!(self.0.stdin.as_mut().unwrap(), "{statements};\nSELECT 'done';").unwrap();
        assert!(
            BufReader::new(self.0.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "done"),
            "{statements}"
        );
        self
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().unwrap();
    }
}

/// Wallets from a new table of another program's.
fn foreign() -> (Project, String) {
    let table = new_name();
    Session::new().run(&format!(
        "CREATE TABLE {table} (global_seq serial PRIMARY KEY, stream_id varchar(40), version int, event_type text DEFAULT 'Added',
         event_schema smallint DEFAULT 1, payload jsonb, metadata jsonb DEFAULT '{{\"actor\": \"ann\"}}', occurred_at timestamptz DEFAULT now())"
    ));
    let source = format!("type = 'log'\nurl = '{}'\ntable = '{table}'\n", setting("FOLDLINE_POSTGRES"));
    let views = "[views]\nactors = 'SELECT actor, count(*) AS events FROM wallet_events GROUP BY actor'";
    (
        Project::new(&format!(
            "commit_interval = '50ms'\n{}{views}",
            WALLETS.replace("type = \"files\"\nurl = \"log\"\n", &source)
        )),
        table,
    )
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_slow_transaction_is_not_skipped_and_a_rollback_is() {
    let (project, table) = foreign();
    let insert = |id: &str, version: i64, amount: &str| {
        format!(
            "INSERT INTO {table} (stream_id, version, payload) VALUES ('{id}', {version}, '{{\"amount\": {amount}}}')"
        )
    };
    let (mut quick, mut slow, mut unrelated) = (Session::new(), Session::new(), Session::new());
    unrelated.run("BEGIN; SELECT pg_current_xact_id()");
    quick
        .run(&insert("A", 1, "9007199254740993.01"))
        .run(&format!("BEGIN; {}; ROLLBACK", insert("X", 1, "1")))
        .run(&insert("B", 1, "5"));
    let mut running = project.start();
    assert_eq!(running.until_delivered(2)["counts"]["applied"], 2);

    slow.run(&format!("BEGIN; {}", insert("C", 1, "10")));
    quick.run(&insert("B", 2, "5"));
    running
        .until("the report of the wait", |status| status["troubles"].to_string().contains("waits for a transaction"));
    drop(running);
    let mut running = project.spawn(&mut project.run_command(&[]));
    slow.run(&format!("PREPARE TRANSACTION '{table}'"));
    std::thread::sleep(std::time::Duration::from_millis(300));
    slow.run(&format!("COMMIT PREPARED '{table}'"));
    running.until_delivered(4);

    // This one has drawn its number, and has not written anything yet.
    slow.run(&format!("BEGIN; SELECT nextval('{table}_global_seq_seq')"));
    quick.run(&insert("B", 3, "5"));
    std::thread::sleep(std::time::Duration::from_millis(300));
    slow.run(&format!("INSERT INTO {table} (global_seq, stream_id, version, payload) VALUES (lastval(), 'A', 2, '{{\"amount\": 0.01}}'); COMMIT"));
    running.until_delivered(6);
    running.stop(0);
    assert_eq!(project.table("wallet"), ["A|2|9007199254740993.02", "B|3|15.00", "C|1|10.00"]);
    assert_eq!(project.table("actors"), ["ann|6"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn what_cannot_be_read_or_written_safely_is_refused_without_the_password() {
    let ((project, table), url) = (foreign(), setting("FOLDLINE_POSTGRES"));
    let text = project.read("pipeline.toml");
    let refusal = |text: String, command: &str, words: &str| {
        project.write("pipeline.toml", text);
        let error = project
            .on_data(command, if command == "serve" { &["--listen", "127.0.0.1:0"] } else { &[] })
            .exits(1)
            .error;
        assert_has(&error, &[words]);
        assert!(!error.contains("dummy"), "{error}");
    };
    refusal(with_log(BANK, &format!("url = '{url}'\ntable = '{table}'")), "serve", "can only read it");
    refusal(text.replace("foldline-dummy", "wrong-dummy"), "replay", "password authentication failed");
    refusal(text.replace(&url, &format!("{url}?colour=dummy")), "replay", "not valid");
    refusal(text.replace(&url, &format!("{url}?sslmode=verify-full")), "replay", "certificate");
    refusal(text.replace(&table, "nothing"), "replay", "there is no log");
    project
        .write(
            "pipeline.toml",
            text.replace("table = ", &format!("ca = '{}'\ntable = ", setting("FOLDLINE_POSTGRES_CA"))),
        )
        .replay(0);
    Session::new()
        .run(&format!("CREATE VIEW {table}_view AS TABLE {table}; ALTER SEQUENCE {table}_global_seq_seq CACHE 20"));
    refusal(text.replace(&table, &format!("{table}_view")), "replay", "is not a table");
    refusal(text, "replay", "CACHE 20");
}

const SOUND: u8 = 0;
const LOSE_ANSWER: u8 = 1;
const DELAY_COMMIT: u8 = 2;
const FALL_SILENT: u8 = 3;

/// Stands in front of the test's PostgreSQL, and does to the next COMMIT what `fault` says.
fn proxy(fault: Arc<AtomicU8>) -> String {
    let (url, listener) = (setting("FOLDLINE_POSTGRES"), TcpListener::bind("127.0.0.1:0").unwrap());
    let server = url.split_once('@').unwrap().1.split_once('/').unwrap().0.to_string();
    let url = format!("{}?sslmode=disable", url.replace(&server, &listener.local_addr().unwrap().to_string()));
    let relay = move |mut client: TcpStream, fault: Arc<AtomicU8>, server: String| {
        let (mut server, mut buffer) = (TcpStream::connect(server)?, vec![0; 1 << 16]);
        [&client, &server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
        let silence = Arc::new(Mutex::new(()));
        let (mut held, shared) = (None, silence.clone());
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = from.read(&mut buffer)
                && shared.lock().is_ok_and(|_| to.write_all(&buffer[..count]).is_ok())
            {}
        });
        while let count @ 1.. = client.read(&mut buffer)? {
            let fault =
                if buffer[..count].ends_with(b"COMMIT\0") { fault.swap(SOUND, Ordering::SeqCst) } else { SOUND };
            if fault == DELAY_COMMIT {
                client.shutdown(Shutdown::Both)?;
                std::thread::sleep(std::time::Duration::from_millis(500));
            }
            held = held.or_else(|| (fault == FALL_SILENT).then(|| silence.lock()));
            (fault == LOSE_ANSWER).then(|| client.shutdown(Shutdown::Write));
            server.write_all(&buffer[..count])?;
        }
        server.shutdown(Shutdown::Write)
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (fault, server) = (fault.clone(), server.clone());
            std::thread::spawn(move || relay(client, fault, server));
        }
    });
    url
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_answer_is_lost_or_that_arrives_late_counts_once() {
    let (fault, schema) = (Arc::new(AtomicU8::new(SOUND)), new_name());
    let project = Project::new(&with_log(BANK, &format!("url = '{}'\nschema = '{schema}'", proxy(fault.clone()))));
    let (_running, api) = project.serve(&[]);
    for (version, planned) in (1..).zip([LOSE_ANSWER, DELAY_COMMIT, LOSE_ANSWER]) {
        fault.store(planned, Ordering::SeqCst);
        assert_eq!(api.move_by("a", 1).is(200)["version"], version);
        assert_eq!(fault.load(Ordering::SeqCst), SOUND);
    }
    std::thread::sleep(std::time::Duration::from_millis(600));
    assert_eq!(api.move_by("a", 1).is(200)["version"], 4);
    assert_eq!(api.account("a", 4)["balance"], json!(4.0));
    eventually("recovery", || (api.get("/ready").status == 200).then_some(()));
    assert_eq!(api.all("/audit?stream_id=a").len(), 4);
    for statement in [
        "DELETE FROM {}.events",
        "TRUNCATE {}.events_audit",
        "DELETE FROM {}.events_audit",
        "UPDATE {}.events SET version = 9",
    ] {
        let output = psql().args(["-c", &statement.replace("{}", &schema)]).output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), &["append-only"]);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_timeout_after_success_is_unknown_until_the_key_is_sent_again() {
    let fault = Arc::new(AtomicU8::new(SOUND));
    let project =
        Project::new(&with_log(BANK, &format!("url = '{}'\nschema = '{}'", proxy(fault.clone()), new_name())));
    let (_running, api) = project.serve(&[]);
    let keyed = || api.post("/accounts/a/moves", json!({ "amount": 1, "idempotency_key": "k" }));
    fault.store(FALL_SILENT, Ordering::SeqCst);
    keyed().fails(504, "unknown");
    assert_eq!(api.account("a", 1)["moves"], 1);
    let again = eventually("the receipt", || Some(keyed()).filter(|answer| answer.status == 200));
    assert_eq!((again.is(200)["version"].clone(), again.header("idempotent-replayed")), (json!(1), Some("true")));
}
