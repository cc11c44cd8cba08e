//! Several processes on loopback, against one.

use std::net::TcpListener;

use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::support::project::{Project, Ran, WALLETS, added};
use crate::support::running::{Running, eventually};
use crate::support::service::Api;
use crate::support::{assert_has, ledger, sorted};

const REPLAY: &[&str] = &["replay", "pipeline.toml"];
const RUN: &[&str] = &["run", "pipeline.toml", "--listen", "127.0.0.1:0"];
const PART: usize = 1500;

struct Hosts(Vec<String>);

impl Hosts {
    /// The ports are below those that the system hands out, so no connection takes one while its process restarts.
    fn new(count: usize) -> Hosts {
        let tried = std::iter::repeat_with(|| format!("127.0.0.1:{}", rand::random_range(12_000..32_000)));
        let held: Vec<_> = tried.filter_map(|address| TcpListener::bind(address).ok()).take(count).collect();
        Hosts(held.iter().map(|listener| listener.local_addr().unwrap().to_string()).collect())
    }

    fn start(&self, project: &Project, process: usize, workers: usize, args: &[&str]) -> Running {
        let (hosts, process, workers) = (self.0.join(","), process.to_string(), workers.to_string());
        let place = ["--json", "--hosts", &hosts, "--process", &process, "--workers", &workers];
        project.spawn(project.command(args).args(place))
    }

    fn start_all(&self, project: &Project, workers: usize, args: &[&str]) -> Vec<Running> {
        (0..self.0.len()).map(|process| self.start(project, process, workers, args)).collect()
    }
}

/// What the first has printed. Only that one knows of findings.
#[track_caller]
fn end(mut processes: Vec<Running>, code: i32) -> Ran {
    let first = processes.remove(0).ends(code);
    processes.into_iter().for_each(|other| drop(other.ends(0)));
    first
}

#[track_caller]
fn together(project: &Project, [processes, workers]: [usize; 2], args: &[&str], code: i32) -> Ran {
    end(Hosts::new(processes).start_all(project, workers, args), code)
}

/// The ledger, and deliveries that it is given a file at a time.
struct Scene {
    project: Project,
    parts: Vec<String>,
    given: usize,
}

impl Scene {
    fn new(seed: u64) -> Scene {
        let project = Project::new(&format!(
            "checkpoints = 'state'\ncommit_interval = '20ms'\nsinks.lake = {{ type = 'parquet', url = 'out' }}\n\
             {}type = 'files'\nurl = 'log'\npoll_interval = '20ms'\n",
            ledger::RULES
        ));
        let deliveries = ledger::deliveries(&mut StdRng::seed_from_u64(seed), 400, 4 * PART);
        Scene { project, parts: deliveries.chunks(PART).map(ledger::lines).collect(), given: 0 }
    }

    /// Gives the number of deliveries so far.
    fn give(&mut self) -> usize {
        self.project.write("next", &self.parts[self.given]);
        std::fs::create_dir_all(self.project.path("log")).unwrap();
        std::fs::rename(self.project.path("next"), self.project.path(&format!("log/{}.json", self.given))).unwrap();
        self.given += 1;
        self.given * PART
    }

    /// Compares with what one process makes of the same files.
    #[track_caller]
    fn assert_as_alone(&self, ran: &Ran) {
        let alone = Project::new(&self.project.read("pipeline.toml"));
        for (number, part) in self.parts[..self.given].iter().enumerate() {
            alone.write(&format!("log/{number}.json"), part);
        }
        assert_eq!(ran.counts(), alone.replay(3).counts());
        for table in ledger::TABLES {
            // Only a running pipeline gives ages.
            let width = match table {
                "foldline_gaps" => 4,
                "foldline_breaks" => 6,
                _ => usize::MAX,
            };
            let [found, expected] = [&self.project, &alone].map(|project| {
                let rows = project.live_table(table).into_iter();
                sorted(rows.map(|row| row.split('|').take(width).collect::<Vec<_>>().join("|")).collect())
            });
            assert!(!expected.is_empty() && found == expected, "{table} differs");
        }
    }
}

#[test]
fn three_processes_make_of_parquet_what_one_does() {
    let project = Project::empty();
    let faults = ["--lost", "0.002", "--forked", "0.002", "--malformed", "0.002", "--breaks", "3"];
    project.run(&[&["gen", "orders", ".", "--orders", "20000"], &faults[..]].concat()).exits(0);
    let names = ["order_summary", "finance_daily", "foldline_gaps", "foldline_rejects", "foldline_breaks"];
    let take_tables = || {
        let tables = names.map(|name| project.live_table(name));
        std::fs::remove_dir_all(project.path("out")).unwrap();
        tables
    };
    let (alone, expected) = (project.run(&["replay", "orders.toml", "--json"]).exits(3), take_tables());
    assert!(expected.iter().all(|rows| !rows.is_empty()));
    for workers in [1, 2] {
        let ran = together(&project, [3, workers], &["replay", "orders.toml"], 3);
        assert_eq!(ran.counts(), alone.counts());
        assert!(ran.json()["exchanged_bytes"].as_u64() > Some(ran.counts()[0]));
        assert!(take_tables() == expected, "with {workers} workers");
    }
}

#[test]
fn a_checkpoint_resumes_with_any_number_of_processes() {
    let mut scene = Scene::new(1);
    for size in [[3, 1], [2, 2], [1, 2], [3, 2]] {
        scene.give();
        let ran = together(&scene.project, size, REPLAY, 3);
        assert_eq!(ran.json()["new_deliveries"], PART);
        scene.assert_as_alone(&ran);
    }
}

#[test]
fn a_run_goes_on_after_any_process_is_killed() {
    let (mut scene, hosts) = (Scene::new(2), Hosts::new(3));
    let until_delivered = |first: &mut Running, count: usize| {
        eventually("the deliveries", || {
            first.assert_alive();
            // Each start in its place listens on another port.
            let address = first.log().rsplit_once("\"address\":\"")?.1.split_once('"')?.0.into();
            let status = Api(address).send("GET", "/status", "", "")?.text;
            let status: serde_json::Value = serde_json::from_str(&status).ok()?;
            (status["ready"] == true && status["counts"]["deliveries"] == count).then_some(())
        })
    };
    let (count, mut processes) = (scene.give(), hosts.start_all(&scene.project, 1, &[RUN, &["--rebuild"]].concat()));
    until_delivered(&mut processes[0], count);
    for victim in [2, 0] {
        drop(processes.remove(victim));
        let count = scene.give();
        processes.insert(victim, hosts.start(&scene.project, victim, 1, RUN));
        until_delivered(&mut processes[0], count);
    }
    until_delivered(&mut processes[0], scene.give());
    processes[1].signal("TERM");
    scene.assert_as_alone(&end(processes, 3));
}

#[test]
fn a_cluster_rebuilds_what_one_process_serves() {
    let mut scene = Scene::new(3);
    scene.give();
    scene.give();
    let (project, rules) = (&scene.project, scene.project.read("pipeline.toml"));
    let served = project.replay(3);
    project.write("pipeline.toml", rules.replace("state = { ", "state = { rank = 'int default 7', "));
    assert_eq!(together(project, [3, 1], &["rebuild", "pipeline.toml"], 3).counts(), served.counts());
    let known = ["gap:*", "reject:*", "break:*", "error:*", "new-column:account.rank"];
    let accepted = known.into_iter().flat_map(|name| ["--accept", name]);
    Ran::of(project.command(&["promote", "pipeline.toml"]).args(accepted)).exits(0);
    scene.give();
    scene.assert_as_alone(&together(&scene.project, [2, 1], REPLAY, 3));
}

#[test]
fn a_process_that_does_not_match_is_refused() {
    let project = Project::new(WALLETS);
    project.write("log/a.json", added("w", 1, "5")).write("other.toml", WALLETS.replace("balance +", "balance -"));
    for (workers, args, why) in [
        (1, &["replay", "other.toml"][..], "it has other rules"),
        (2, REPLAY, "it has 2 workers, not 1"),
        (1, RUN, "give all the same command"),
    ] {
        let hosts = Hosts::new(2);
        for process in [hosts.start(&project, 0, 1, REPLAY), hosts.start(&project, 1, workers, args)] {
            assert_has(&process.ends(1).error, &["process 1 does not match the first", why]);
        }
        assert!(!project.path("out/manifest.json").exists());
    }
}
