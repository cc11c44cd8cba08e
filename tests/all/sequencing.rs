//! The engine against a naive model of the sequencing rules, over random deliveries.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};

use crate::support::engine::{Record, plan, record, run, run_once};
use crate::support::{for_each_seed, sorted};

const RULES: &str = r#"
filter = "event_type <> 'Ping'"
[aggregates.counter]
from = ["log"]
where = "event_type <> 'Other'"
state = { total = "bigint default 0", trail = "bigint default 1" }
[aggregates.counter.events.Add]
schema = 2
fields = { n = "bigint" }
upcast.1 = { n = "CAST(payload.tens AS BIGINT) * 10" }
require = "state.total + payload.n >= 0"
set = { total = "state.total + payload.n", trail = "(state.trail * 31 + state.total + version) % 1000003" }
[aggregates.counter.events.Clear]
delete = "state.total > 20"
[views]
applied = "SELECT aggregate_id, version, event_id, payload.n, state.total FROM counter_events"
"#;

#[derive(Clone, Debug, PartialEq)]
enum Content {
    Add(i64),
    Clear,
    /// A type, a schema and a payload that cannot be decoded.
    Undecodable(&'static str, i64, &'static str),
    Ping,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
struct Delivery {
    aggregate: Option<String>,
    version: i64,
    id: Option<String>,
    content: Content,
}

impl Delivery {
    /// Equal deliveries may be spelled differently, where they can be decoded.
    fn spell(&self, random: &mut StdRng) -> Record {
        let may_vary = self.aggregate.is_some() && self.version > 0;
        let (event_type, schema, payload) = match self.content {
            Content::Add(n) if may_vary && n % 10 == 0 && random.random() => {
                ("Add", 1, format!(r#"{{"tens": "{}"}}"#, n / 10))
            }
            Content::Add(n) if may_vary && random.random() => {
                ("Add", 2, format!(r#"{{"noise": [{}], "N": {n}.0}}"#, random.random::<u8>()))
            }
            Content::Add(n) => ("Add", 2, format!(r#"{{"n":{n}}}"#)),
            Content::Undecodable(event_type, schema, payload) => (event_type, schema, payload.into()),
            Content::Clear => ("Clear", 1, "{}".into()),
            Content::Ping => ("Ping", 1, "{}".into()),
            Content::Other => ("Other", 1, "{}".into()),
        };
        [
            self.aggregate.clone(),
            Some(self.version.to_string()),
            self.id.clone(),
            Some(event_type.into()),
            Some(schema.to_string()),
            Some(payload),
        ]
    }
}

#[derive(Default)]
struct Counter {
    version: i64,
    numbered: i64,
    row: Option<(i64, i64)>,
    applied_ids: Vec<String>,
    seen_ids: Vec<String>,
    parked: Vec<(usize, Delivery)>,
}

/// Remembers everything, and searches it from the start.
#[derive(Default)]
struct Model {
    by_arrival: bool,
    earlier: Vec<Delivery>,
    counters: BTreeMap<String, Counter>,
    rejects: Vec<(&'static str, usize, Delivery)>,
    applied: Vec<String>,
    deliveries: usize,
    duplicates: u64,
    skipped: u64,
}

impl Model {
    fn deliver(&mut self, mut delivery: Delivery) {
        self.deliveries += 1;
        if delivery.content == Content::Ping {
            return self.skipped += 1;
        }
        if let Some(name) = delivery.aggregate.clone().filter(|_| self.by_arrival && delivery.content != Content::Other)
        {
            let counter = self.counters.entry(name).or_default();
            if delivery.id.as_ref().is_some_and(|id| counter.seen_ids.contains(id)) {
                return self.duplicates += 1;
            }
            counter.seen_ids.extend(delivery.id.clone());
            counter.numbered += 1;
            delivery.version = counter.numbered;
        }
        if self.earlier.contains(&delivery) {
            return self.duplicates += 1;
        }
        self.earlier.push(delivery.clone());
        self.judge(self.deliveries, delivery);
    }

    fn judge(&mut self, position: usize, delivery: Delivery) {
        let Some(name) = delivery.aggregate.clone().filter(|_| delivery.version >= 1) else {
            return self.rejects.push(("unreadable", position, delivery));
        };
        let counter = self.counters.entry(name.clone()).or_default();
        let (total, trail) = counter.row.unwrap_or((0, 1));
        let before = counter.version;
        let reason = match delivery.content {
            Content::Other => Some("unrouted"),
            Content::Undecodable(..) => Some("poison"),
            _ if delivery.version <= counter.version => Some("fork"),
            _ if delivery.version > counter.version + 1 => return counter.parked.push((position, delivery)),
            _ if delivery.id.as_ref().is_some_and(|id| counter.applied_ids.contains(id)) => {
                counter.version += 1;
                Some("repeated_id")
            }
            Content::Add(n) if total + n < 0 => Some("poison"),
            ref content => {
                counter.row = match content {
                    Content::Add(n) => Some((total + n, (trail * 31 + total + delivery.version) % 1_000_003)),
                    _ => (total <= 20).then_some((total, trail)),
                };
                counter.version += 1;
                counter.applied_ids.extend(delivery.id.clone());
                let n = if let Content::Add(n) = content { n.to_string() } else { "NULL".into() };
                let (id, total) = (delivery.id.as_deref().unwrap_or("NULL"), counter.row.map_or(0, |row| row.0));
                self.applied.push(format!("{name}|{}|{id}|{n}|{total}", delivery.version));
                None
            }
        };
        let next = counter.version + 1;
        let due: Vec<_> =
            counter.parked.extract_if(.., |(_, parked)| next > before + 1 && parked.version == next).collect();
        self.rejects.extend(reason.map(|reason| (reason, position, delivery)));
        due.into_iter().for_each(|(position, parked)| self.judge(position, parked));
    }

    fn is_open_poison(&self, (reason, _, delivery): &(&str, usize, Delivery)) -> bool {
        *reason == "poison" && delivery.version > self.counters[delivery.aggregate.as_ref().unwrap()].version
    }

    /// The state table, the applied events, the gaps and the rejects.
    fn tables(&self) -> [Vec<String>; 4] {
        let states = self.counters.iter().filter_map(|(name, counter)| {
            counter.row.map(|(total, trail)| format!("{name}|{}|{total}|{trail}", counter.version))
        });
        let is_stuck = |name: &String| {
            self.rejects.iter().any(|reject| reject.2.aggregate.as_ref() == Some(name) && self.is_open_poison(reject))
        };
        let gaps = self.counters.iter().filter(|(name, counter)| !counter.parked.is_empty() || is_stuck(name));
        let gaps =
            gaps.map(|(name, counter)| format!("counter|{name}|{}|{}", counter.version + 1, counter.parked.len()));
        let rejects = self.rejects.iter().map(|reject| {
            format!("{}|{}|memory:{}", reject.0, reject.0 == "poison" && !self.is_open_poison(reject), reject.1)
        });
        [states.collect(), self.applied.clone(), gaps.collect(), rejects.collect()].map(sorted)
    }
}

fn deliveries(random: &mut StdRng, by_arrival: bool) -> Vec<Delivery> {
    let (faults, with_ids) =
        (*[0.0, 0.01, 0.05, 0.2].choose(random).unwrap(), *[1.0, 1.0, 0.5, 0.0].choose(random).unwrap());
    let mut all = Vec::new();
    for aggregate in 0..random.random_range(1..8) {
        // Some are long enough to outgrow the inbox's chain.
        for version in 1..=*[1, 4, 12, 70].choose(random).unwrap() {
            let id = |random: &mut StdRng, name: String| random.random_bool(with_ids).then_some(name);
            let content =
                if random.random_bool(0.1) { Content::Clear } else { Content::Add(random.random_range(0..5) * 5) };
            let sound = Delivery {
                aggregate: Some(format!("a{aggregate}")),
                version,
                id: id(random, format!("e{version}")),
                content,
            };
            let with = |content| Delivery { content, ..sound.clone() };
            let poison = [
                ("Add", 2, "{\"n\":"),
                ("Add", 2, "{}"),
                ("Add", 2, "{\"n\":0.5}"),
                ("Add", 3, "{\"n\":1}"),
                ("Add", 1, "{\"tens\":\"x\"}"),
                ("New", 1, "{}"),
            ];
            let poison = *poison.choose(random).unwrap();
            let faulty = [
                Delivery { id: id(random, format!("rival{version}")), ..with(Content::Add(7)) },
                with(Content::Add(3)),
                with(Content::Add(-1_000_000)),
                with(Content::Add(-10)),
                with(Content::Undecodable(poison.0, poison.1, poison.2)),
                Delivery { id: Some(format!("e{}", random.random_range(1..=version))), ..sound.clone() },
                Delivery { aggregate: None, ..sound.clone() },
                Delivery { version: 0, ..sound.clone() },
                with(Content::Ping),
                with(Content::Other),
            ];
            all.extend(faulty.into_iter().filter(|_| random.random_bool(faults)));
            all.extend((!random.random_bool(faults / 4.0)).then_some(sound));
        }
    }
    if by_arrival {
        all.iter_mut().for_each(|delivery| delivery.version = 1);
    }
    let window = *[1, 3, 20, 10_000].choose(random).unwrap();
    all.chunks_mut(window).for_each(|part| part.shuffle(random));
    for _ in 0..random.random_range(0..=all.len()) {
        let again = all.choose(random).unwrap().clone();
        all.insert(random.random_range(0..=all.len()), again);
    }
    all
}

fn agrees_with_the_model(by_arrival: bool) {
    let plan = plan(&format!("{}{RULES}", if by_arrival { "versions = 'arrival'" } else { "" }));
    for_each_seed(250, |seed, random| {
        let all = deliveries(random, by_arrival);
        let mut ticks: Vec<_> = all.chunks(random.random_range(all.len() / 6 + 1..=all.len() + 1)).collect();
        ticks.push(&all);
        let spelled: Vec<Vec<_>> =
            ticks.iter().map(|tick| tick.iter().map(|delivery| delivery.spell(random)).collect()).collect();
        let history = run(&plan, &spelled, random);

        let mut model = Model { by_arrival, ..Model::default() };
        for (tick, deliveries) in ticks.iter().enumerate() {
            let before = model.tables();
            deliveries.iter().for_each(|delivery| model.deliver(delivery.clone()));
            let mut tables =
                ["counter", "applied", "foldline_gaps", "foldline_rejects"].map(|table| history.at(table, tick));
            let brief = |reject: &String| [0, 2, 8].map(|column| reject.split('|').nth(column).unwrap()).join("|");
            tables[3] = sorted(tables[3].iter().map(brief).collect());
            assert_eq!(tables, model.tables(), "seed {seed}, tick {tick}");
            if tick + 1 == ticks.len() && (!by_arrival || all.iter().all(|delivery| delivery.id.is_some())) {
                assert_eq!(tables, before, "seed {seed}: delivering everything again changed a table");
            }
        }
        let counts = history.counts;
        let parked: usize = model.counters.values().map(|counter| counter.parked.len()).sum();
        assert_eq!(
            [counts.deliveries, counts.applied, counts.duplicates, counts.parked, counts.rejected, counts.skipped],
            [
                model.deliveries as u64,
                model.applied.len() as u64,
                model.duplicates,
                parked as u64,
                model.rejects.len() as u64,
                model.skipped
            ],
            "seed {seed}"
        );
    });
}

#[test]
fn versioned_deliveries_agree_with_the_model() {
    agrees_with_the_model(false);
}

#[test]
fn deliveries_numbered_by_arrival_agree_with_the_model() {
    agrees_with_the_model(true);
}

#[test]
fn a_long_history_delivered_backwards_is_released_without_recursion() {
    let rules = "[aggregates.a]\nfrom = ['log']\nstate.n = 'bigint default 0'\nevents.E.set.n = 'state.n + 1'";
    let records: Vec<_> = (1..=100_000).rev().map(|version| record("x", version, "E", "{}")).collect();
    let history = run_once(rules, &records);
    assert_eq!(history.last("a"), ["x|100000|100000"]);
    assert_eq!((history.counts.released, history.counts.parked), (99_999, 0));
}

#[test]
fn versions_may_start_at_zero() {
    let rules = "first_version = 0\n[aggregates.a]\nfrom = ['log']\nevents.E = {}";
    let history = run_once(rules, &[record("x", 0, "E", ""), record("y", 1, "E", ""), record("z", -1, "E", "")]);
    assert_eq!(history.last("a"), ["x|0"]);
    assert_eq!(history.last("foldline_gaps"), ["a|y|0|1"]);
    assert!(history.last("foldline_rejects")[0].starts_with("unreadable|version -1 is below"));
}
