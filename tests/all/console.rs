//! The console's routes, under `run` and under `serve`. `scripts/check_console.py` drives its page.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::assert_has;
use crate::support::project::{Project, added};
use crate::support::running::{Running, eventually};
use crate::support::sagas::Provider;
use crate::support::service::{Answer, Api};

/// It follows the jobs.
const REST: &str = r#"[sources.files]
type = "files"
url = "log"
poll_interval = "50ms"
[views]
holdings = "SELECT sum(balance) AS total FROM wallet"
[reconcile.rich]
actual = "SELECT aggregate_id, balance FROM wallet WHERE balance > 100"
key = ["aggregate_id"]
[reactions.tell]
on = "job.Opened"
call = "p"
[sinks.lake]
type = "parquet"
url = "out"
[aggregates.wallet]
from = ["files"]
state = { balance = "decimal(38,2) default 0" }
events.Added = { fields = { amount = "decimal(38,2)" }, set.balance = "state.balance + payload.amount" }
"#;
const TOKENS: &str = r#"[[service.tokens]]
actor = "viewer"
token = "reads-reads-reads"
scopes = ["read", "command"]
[[service.tokens]]
actor = "ada"
token = "admin-admin-admin"
scopes = ["admin"]
"#;
const READER: &str = "Authorization: Bearer reads-reads-reads\r\n";
const ADMIN: &str = "Authorization: Bearer admin-admin-admin\r\n";
const VIEWS: [&str; 8] = ["gaps", "breaks", "rejects", "reject", "generations", "sagas", "saga", "history/wallet/rich"];
const ACTIONS: [&str; 8] = ["redrive", "dismiss", "skip", "diff", "promote", "rollback", "retry", "resolve"];
const BOTH: [&str; 2] = ["run", "serve"];

/// A break at `rich`, a gap at `late`, and poison at `odd`, `bad` and `worse`. The provider refuses all.
fn plant(more: &str) -> (Project, Provider) {
    let provider = Provider::new(|_| (400, "{}".into()));
    let project = Project::new(&provider.pipeline(&format!("{REST}{more}")));
    let events = [
        added("rich", 1, "100"),
        added("rich", 2, "123456789012345678901234567890.10"),
        added("late", 2, "5"),
        added("odd", 1, "7").replace("Added", "Gifted"),
        added("bad", 1, "\"<b>much</b>\""),
        added("worse", 1, "\"more\""),
    ];
    project.write("log/1.json", events.concat());
    (project, provider)
}

struct Console {
    running: Running,
    api: Api,
}

impl Console {
    fn start(project: &Project, command: &str) -> Console {
        Console::listening(project, command, "127.0.0.1:0")
    }

    fn listening(project: &Project, command: &str, address: &str) -> Console {
        let words = [command, "pipeline.toml", "--json", "--data", "data", "--listen", address];
        let mut running = project.spawn(&mut project.command(&words));
        let api = eventually("the first commit", || {
            running.assert_alive();
            let api = Api(running.address()?.replace("0.0.0.0", "127.0.0.1"));
            let status = api.send("GET", "/status", ADMIN, "")?.is(200);
            (status["gaps"].as_u64() > Some(0) && api.get("/health").status == 200).then_some(api)
        });
        Console { running, api }
    }

    fn send(&self, method: &str, route: &str, headers: &str, body: &str) -> Answer {
        self.api.send(method, &format!("/console/api/{route}"), headers, body).unwrap()
    }

    fn get(&self, route: &str) -> Answer {
        self.send("GET", route, ADMIN, "")
    }

    fn post(&self, route: &str, body: Value) -> Answer {
        self.send("POST", route, ADMIN, &body.to_string())
    }

    #[track_caller]
    fn until(&self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(route, || Some(self.get(route).is(200)).filter(&holds))
    }

    /// The id of a wallet's reject.
    fn reject(&self, wallet: &str) -> String {
        let page = self.get("rejects").is(200);
        let found = page["rows"].as_array().unwrap().iter().find(|row| row["aggregate_id"] == wallet);
        found.unwrap()["id"].as_str().unwrap().into()
    }
}

/// As a `run` needs the log to be there.
fn start(project: &Project, command: &str) -> Console {
    if command == "run" {
        Console::start(project, "serve").running.stop(0);
    }
    Console::start(project, command)
}

#[track_caller]
fn until_in_sink(project: &Project, row: &str) {
    eventually(row, || project.live_table("wallet").iter().any(|own| own == row).then_some(()));
}

fn column(page: &Value, name: &str) -> Vec<String> {
    page.as_array().unwrap().iter().map(|row| row[name].as_str().unwrap().into()).collect()
}

#[test]
fn the_page_is_in_the_binary_and_its_data_needs_scopes() {
    for command in BOTH {
        let (project, _provider) = plant(TOKENS);
        let console = start(&project, command);
        let page = console.api.get("/console");
        assert_has(page.header("content-security-policy").unwrap(), &["default-src 'none'", "script-src 'self';"]);
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/console/page")).unwrap() {
            let name = file.unwrap().file_name().into_string().unwrap();
            let answer = console.api.get(&format!("/console/{name}"));
            assert_eq!(answer.status, if name == "index.html" { 308 } else { 200 }, "{name}");
        }
        console.api.get("/console/mod.rs").fails(404, "no_route");

        console.send("GET", "flow", "", "").fails(401, "unauthenticated");
        let flow = console.send("GET", "flow", READER, "");
        assert_eq!((flow.status, flow.header("cache-control")), (200, Some("no-store")));
        assert!(["hush", "127.0.0.1", "admin-"].iter().all(|secret| !flow.text.contains(secret)), "{}", flow.text);
        for (method, routes) in [("GET", VIEWS), ("POST", ACTIONS)] {
            for route in routes {
                console.send(method, route, "", "").fails(401, "unauthenticated");
                assert_has(&console.send(method, route, READER, "").fails(403, "denied"), &["`admin`"]);
            }
        }
        for route in ACTIONS {
            console.get(route).fails(405, "no_route");
            let foreign = format!("{ADMIN}Origin: https://elsewhere.example\r\n");
            assert_has(&console.send("POST", route, &foreign, "{}").fails(403, "denied"), &["another origin"]);
        }
    }
}

#[test]
fn without_tokens_it_is_open_only_on_loopback() {
    for command in BOTH {
        let (project, _provider) = plant("");
        let console = start(&project, command);
        console.send("GET", "rejects", "", "").is(200);
        assert_has(&console.send("GET", "rejects", "Host: elsewhere.example\r\n", "").fails(403, "denied"), &["Host"]);
        console.send("POST", "redrive", "Sec-Fetch-Site: cross-site\r\n", "").fails(403, "denied");
        drop(console);

        let open = Console::listening(&project, "run", "0.0.0.0:0");
        for path in ["/health", "/ready", "/status", "/metrics", "/console"] {
            let ask = || open.api.send("GET", path, "Host: pod.example\r\n", "").filter(|own| own.status != 503);
            assert_eq!(eventually(path, ask).status, 200);
        }
        for answer in [open.get("flow"), open.get("rejects"), open.post("redrive", json!({}))] {
            assert_has(&answer.fails(403, "closed"), &["[[service.tokens]]", "loopback"]);
        }
    }
}

#[test]
fn it_shows_the_plan_the_findings_and_a_history() {
    for command in BOTH {
        let (project, _provider) = plant("");
        let console = start(&project, command);
        let flow = console.get("flow").is(200);
        let names = column(&flow["graph"]["nodes"], "name");
        let edges = |kind: &str| {
            let pairs: Vec<[usize; 2]> = serde_json::from_value(flow["graph"][kind].clone()).unwrap();
            crate::support::sorted(pairs.iter().map(|pair| pair.map(|node| &*names[node]).join(">")).collect())
                .join(" ")
        };
        let expected =
            "files>wallet holdings>lake job>lake job>tell log>job tell>lake wallet>holdings wallet>lake wallet>rich";
        assert_eq!([edges("edges"), edges("commands")], [expected, "tell>p"]);
        assert_eq!((&flow["generation"], flow["tables"].is_null()), (&json!("g1"), command == "run"));

        let gaps = console.get("gaps?limit=3").is(200);
        assert_eq!((&gaps["total"], &gaps["next"]), (&json!(4), &json!(3)));
        assert_eq!(gaps["ages"].as_array().unwrap().iter().filter_map(|own| own["count"].as_u64()).sum::<u64>(), 4);
        let rest = console.get("gaps?after=3").is(200);
        assert_eq!((rest["rows"].as_array().unwrap().len(), &rest["next"]), (1, &Value::Null));
        let breaks = console.get("breaks").is(200);
        assert_eq!([column(&breaks["rows"], "name"), column(&breaks["rows"], "key")], [["rich"], ["rich"]]);
        assert!(console.get("rejects").is(200)["rows"][0].get("raw").is_none());
        assert_has(&console.get(&format!("reject?id={}", console.reject("bad"))).text, &["<b>much</b>"]);
        assert_has(
            &console.get("history/wallet/rich?after=1").text,
            &[r#"{"balance":123456789012345678901234567990.10}"#],
        );

        for route in ["gaps?limit=1001", "gaps?after=-1", "breaks?page=2", "rejects?all=1", "reject", "sagas?status=x"]
        {
            console.get(route).fails(400, "invalid");
        }
        for route in ["reject?id=x", "history/purse/w", "history/wallet/w", "sagas?saga=x", "saga?saga=tell&id=x"] {
            console.get(route).fails(404, "not_found");
        }
        console.get("nothing").fails(404, "no_route");
    }
}

#[test]
fn repairs_take_effect() {
    for command in BOTH {
        let (project, _provider) = plant("");
        drop(start(&project, command));
        let rule = "events.Gifted = { fields = { amount = 'decimal(38,2)' }, set.balance = 'payload.amount' }\n";
        project.write("pipeline.toml", project.read("pipeline.toml") + rule);
        let console = Console::start(&project, command);
        let [odd, bad, worse] = ["odd", "bad", "worse"].map(|wallet| console.reject(wallet));
        for (route, body) in [
            ("dismiss", json!({ "ids": [bad], "reason": " " })),
            ("dismiss", json!({ "ids": [], "reason": "r" })),
            ("redrive", json!({ "ids": vec!["x"; 1001] })),
            ("redrive", json!({ "id": bad })),
            ("redrive", json!({ "ids": [bad, worse], "record": "{}" })),
        ] {
            console.post(route, body).fails(400, "invalid");
        }
        console.post("redrive", json!({ "record": "x".repeat(300_000) })).fails(413, "too_large");
        console.post("redrive", json!({ "ids": ["x"] })).fails(422, "refused");
        console.post("redrive", json!({ "ids": [bad], "record": "{" })).fails(422, "refused");

        assert_eq!(console.post("redrive", json!({ "ids": [odd] })).is(200)["repair"], 1);
        until_in_sink(&project, "odd|1|7.00");
        console.post("redrive", json!({ "ids": [bad], "record": added("bad", 1, "9").trim() })).is(200);
        until_in_sink(&project, "bad|1|9.00");
        console.post("dismiss", json!({ "ids": [worse], "reason": "a test" })).is(200);
        console.until("rejects", |page| page["total"] == 0);
        assert_has(&console.get("rejects?all=true").text, &["a test"]);
        assert_has(&console.post("redrive", json!({})).fails(422, "refused"), &["no unresolved poison"]);

        let skip =
            |version| json!({ "aggregate": "wallet", "aggregate_id": "late", "version": version, "reason": "lost" });
        assert_has(&console.post("skip", skip(2)).fails(422, "refused"), &["waits for version 1"]);
        console.post("skip", skip(1)).is(200);
        until_in_sink(&project, "late|2|5.00");
    }
}

#[test]
fn a_candidate_is_compared_promoted_and_rolled_back() {
    for command in BOTH {
        let (project, _provider) = plant("");
        let console = start(&project, command);
        project.write("new.toml", project.read("pipeline.toml").replace("AS total", "AS total, count(*) AS wallets"));
        project.run(&["rebuild", "new.toml", "--data", "data"]).exits(3);
        assert_eq!(column(&console.get("generations").is(200)["generations"], "standing"), ["serving", "candidate"]);

        let choice = |generation: &str, accept: &[&str]| json!({ "generation": generation, "accept": accept });
        let diff = console.post("diff", choice("g2", &[])).is(200);
        assert_eq!(column(&diff["obstacles"], "kind"), ["break", "gap", "new-column", "reject"]);
        console.post("diff", choice("g3", &[])).fails(422, "refused");
        console.post("promote", choice("g2", &["all"])).fails(400, "invalid");
        console.post("rollback", choice("g1", &[])).fails(422, "refused");
        let mut accepted = vec!["break:*", "gap:*", "reject:*"];
        assert_has(&console.post("promote", choice("g2", &accepted)).fails(422, "refused"), &["1 thing is not"]);
        assert_eq!(console.get("flow").is(200)["generation"], "g1");

        let until_columns = |count: usize| {
            eventually("the tables", || (project.live_table("holdings")[0].split('|').count() == count).then_some(()))
        };
        accepted.push("new-column:holdings.wallets");
        assert_eq!(console.post("promote", choice("g2", &accepted)).is(200)["serving"], "g2");
        until_columns(2);
        assert_eq!(console.get("flow").is(200)["generation"], "g2");
        assert_has(&console.post("rollback", choice("g1", &[])).fails(422, "refused"), &["g2 serves"]);
        assert_eq!(console.post("rollback", choice("g2", &[])).is(200)["serving"], "g1");
        until_columns(1);
    }
}

#[test]
fn parked_sagas_are_retried_and_resolved() {
    for command in BOTH {
        let (project, provider) = plant(TOKENS);
        let mut console = Console::start(&project, "serve");
        for job in ["a", "b"] {
            console.api.send("POST", &format!("/commands/job/open/{job}"), ADMIN, "").unwrap().is(200);
        }
        let ids = column(&console.until("sagas", |open| open["counts"]["parked"] == 2)["sagas"], "id");
        if command == "run" {
            console.running.stop(0);
            console = Console::start(&project, command);
        }
        provider.answer_with(|_| (200, "{}".into()));
        let resolution = |outcome| json!({ "saga": "tell", "id": ids[1], "outcome": outcome, "reason": "by phone" });
        assert_has(&console.post("resolve", resolution("maybe")).fails(422, "refused"), &["the outcome is"]);
        console.post("retry", json!({ "saga": "tell", "ids": [ids[0]] })).is(200);
        console.post("resolve", resolution("closed")).is(200);
        console.post("retry", json!({ "saga": "tell", "ids": [ids[1]] })).fails(422, "refused");
        assert_has(&console.get(&format!("saga?saga=tell&id={}", ids[1])).text, &["by phone", r#""actor":"ada""#]);

        let _runner = (command == "run").then(|| project.serve(&["--role", "saga"]));
        console.until("sagas", |open| open["open"] == 0);
        assert_eq!(provider.heard().len(), 3);
    }
}

#[test]
fn reads_are_counted_and_the_dashboard_names_real_metrics() {
    let (project, _provider) = plant("");
    let console = start(&project, "serve");
    console.api.post("/commands/job/open/a", json!({})).is(200);
    console.until("sagas", |open| open["counts"]["parked"] == 1);
    let paths = ["/tables/wallet", "/tables/wallet/rich", "/tables/wallet/nobody", "/tables/wallet?limit=0"];
    assert_eq!(paths.map(|path| console.api.get(path).status), [200, 200, 404, 400]);
    assert_eq!(console.api.metric("reads_total"), 3.0);

    let text = console.api.get("/metrics").text;
    let known: HashSet<_> = (text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')))
        .flat_map(|(name, kind)| {
            let suffixes = match kind {
                "counter" => &["_total"][..],
                "histogram" => &["_bucket", "_sum", "_count"],
                _ => &[""],
            };
            suffixes.iter().map(move |suffix| format!("{name}{suffix}"))
        })
        .collect();
    let dashboard = include_str!("../../configs/grafana.json");
    assert!(serde_json::from_str::<Value>(dashboard).unwrap()["panels"].is_array());
    let words = dashboard.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let named: Vec<_> = words.filter(|word| word.starts_with("foldline_")).collect();
    let unknown: Vec<_> = named.iter().filter(|name| !known.contains(**name)).collect();
    assert!(named.len() > 20 && unknown.is_empty(), "{unknown:?}");
}
