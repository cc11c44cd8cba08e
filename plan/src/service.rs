//! What `foldline serve` takes from a pipeline file: its commands, its limits, who may call it, and what is audited.

use std::fmt;
use std::time::Duration;

use crate::aggregate::Aggregate;
use crate::command::{ACCEPTED, Command, REFUSED};
use crate::declare::duration;
use crate::document::{Entry, Section};
use crate::log::Outbox;
use crate::mistake::Problem;
use crate::route::Routes;
use crate::saga::{Provider, Saga};
use crate::source::{Medium, Source};

const SHORTEST_TOKEN: usize = 16;
/// The audit class of the rows that record a purge. It has no retention.
pub const PURGES: &str = "purges";

#[derive(Debug)]
pub struct Service {
    /// The source that the commands append to.
    pub log: Option<usize>,
    pub commands: Vec<Command>,
    /// The reactions are among them.
    pub sagas: Vec<Saga>,
    pub providers: Vec<Provider>,
    pub outbox: Option<Outbox>,
    /// Each audit class, and for how long its rows are kept if not for ever.
    pub audit: Vec<(String, Option<Duration>)>,
    pub tokens: Vec<Token>,
    /// 0 for none.
    pub snapshot_every: i64,
    pub snapshots_in_background: bool,
    pub cached_aggregates: usize,
    /// How many commands may wait for each writer.
    pub queue: usize,
    pub stale_after: Duration,
    /// The lag past which commands of low priority are refused.
    pub throttle_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Read,
    Command,
    /// Includes the others.
    Admin,
}

impl Scope {
    pub const NAMED: [(&str, Scope); 3] = [("read", Scope::Read), ("command", Scope::Command), ("admin", Scope::Admin)];
}

pub struct Token {
    pub actor: String,
    pub secret: String,
    pub scopes: Vec<Scope>,
}

impl fmt::Debug for Token {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "a token of {}", self.actor)
    }
}

impl Token {
    fn read(entry: Entry, earlier: &[Token]) -> Option<Token> {
        let section = entry.section(&["actor", "token", "scopes"]);
        let actor = section.require("actor", "actor = \"checkout\"").and_then(Entry::string);
        let scopes = section.require("scopes", "scopes = [\"read\", \"command\"]").map(Entry::one_or_more);
        let scopes = scopes.unwrap_or_default().into_iter().filter_map(|entry| entry.choice(&Scope::NAMED)).collect();
        let secret = section.require("token", "token = \"${CHECKOUT_TOKEN}\"")?.parse(|text| match text.trim() {
            text if text.len() < SHORTEST_TOKEN || !text.bytes().all(|byte| byte.is_ascii_graphic()) => {
                let message = format!("a token has at least {SHORTEST_TOKEN} characters, in ASCII and without spaces");
                Err(Problem::new(message, "make one with `openssl rand -hex 24`"))
            }
            text if earlier.iter().any(|other| other.secret == text) => {
                Err(Problem::new("this token is given twice", "give each actor a token of its own"))
            }
            text => Ok(text.to_string()),
        });
        Some(Token { actor: actor?, secret: secret?, scopes })
    }
}

pub(crate) fn audit_class(name: &str) -> Result<String, Problem> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
    match is_word && (1..=40).contains(&name.len()) && ![PURGES, REFUSED].contains(&name) {
        true => Ok(name.into()),
        false => Err(Problem::new(
            format!("{name:?} cannot name a command's audit class"),
            format!("use up to 40 small letters, digits and _, other than {REFUSED} and {PURGES}"),
        )),
    }
}

fn audit(entry: Option<Entry>, commands: &[Command]) -> Vec<(String, Option<Duration>)> {
    let mut names: Vec<_> = commands.iter().map(|command| &*command.audit_class).chain([ACCEPTED, REFUSED]).collect();
    names.sort_unstable();
    names.dedup();
    let retention = entry.and_then(|entry| entry.section(&["retention"]).get("retention"));
    let retention = retention.map(|entry| entry.section(&names));
    let kept = |name: &str| retention.as_ref()?.get(name)?.parse(duration);
    names.iter().chain([&PURGES]).map(|name| (name.to_string(), kept(name))).collect()
}

/// The log that an aggregate's commands append to. They must see the events that its tables see, and as those do.
fn log_of(entry: Entry, aggregate: &Aggregate, sources: &[Source], root: &Section) -> Option<usize> {
    let log = match aggregate.sources[..] {
        [ref before @ .., log]
            if sources[log].is_log && before.iter().all(|&own| matches!(sources[own].medium, Medium::Files(_))) =>
        {
            log
        }
        _ if !aggregate.has_all_sources => return None,
        _ => {
            let message = "an aggregate with commands reads one source of type \"log\", and before it only files";
            entry.get("from")?.fail(message, "a command must see every event of its aggregate");
            return None;
        }
    };
    let source = root.entries("sources")[log];
    let settings = ["filter", "envelope", "first_version", "versions"].into_iter().filter_map(|key| source.get(key));
    for setting in settings.chain(entry.get("where")) {
        let message = format!("`{}` cannot be set where commands write", setting.name);
        setting.fail(message, "remove it; Foldline knows the form of its own events");
    }
    Some(log)
}

impl Service {
    /// Runners reach a writer in another process with a token that is made from those of the scope `admin`.
    pub(crate) fn check_runners(&self, root: &Section, sources: &[Source]) {
        let has_owners = self.log.is_some_and(|log| matches!(sources[log].medium, Medium::Kafka(_)));
        let lacks_admin = !self.tokens.iter().any(|token| token.scopes.contains(&Scope::Admin));
        let tokens = root.get("service").and_then(|service| service.get("tokens"));
        if let Some(tokens) = tokens.filter(|_| has_owners && lacks_admin && !self.sagas.is_empty()) {
            tokens.fail("sagas on a log in Kafka need a token with the scope `admin`", "add one, for their runners");
        }
    }

    pub(crate) fn read(root: &Section, aggregates: &[Aggregate], sources: &[Source]) -> Service {
        let (mut log, mut commands, mut routes, mut streams) = (None, Vec::new(), Routes::default(), Vec::new());
        for (index, (entry, aggregate)) in root.entries("aggregates").into_iter().zip(aggregates).enumerate() {
            let Some(own) = entry.is_table().then(|| entry.get("commands")).flatten() else { continue };
            let written = log_of(entry, aggregate, sources, root);
            if written.zip(log).is_some_and(|(written, log)| written != log) {
                own.fail("other commands append to another log", "give all aggregates with commands one log");
            }
            if streams.contains(&&aggregate.stream) {
                own.fail("another aggregate's commands append to these streams", "give each its own `stream`");
            }
            streams.push(&aggregate.stream);
            log = log.or(written);
            commands.extend(own.entries().into_iter().map(|own| Command::read(own, index, aggregate, &mut routes)));
        }
        if let Some(outbox) = root.get("outbox")
            && log.is_none_or(|log| !matches!(sources[log].medium, Medium::Table(_)))
            && !root.entry.has_mistakes()
        {
            let message = "an outbox belongs to commands whose log is embedded or in PostgreSQL";
            outbox.fail(message, "remove it; a log in Kafka can be read as it is");
        }

        let keys =
            ["tokens", "snapshot_every", "snapshots", "cached_aggregates", "queue", "stale_after", "throttle_after"];
        let section = root.get("service").map(|entry| entry.section(&keys));
        let get = |key| section.as_ref()?.get(key);
        let count = |key, least, default| get(key).and_then(|entry| entry.count(least..=1 << 40)).unwrap_or(default);
        let time = |key, seconds| get(key).and_then(|own| own.parse(duration)).unwrap_or(Duration::from_secs(seconds));
        let mut tokens = Vec::new();
        for entry in get("tokens").map(Entry::one_or_more).unwrap_or_default() {
            tokens.extend(Token::read(entry, &tokens));
        }
        let snapshots = get("snapshots").and_then(|entry| entry.choice(&[("inline", false), ("background", true)]));
        Service {
            log,
            outbox: root.get("outbox").map(Outbox::read),
            audit: audit(root.get("audit"), &commands),
            commands,
            sagas: Vec::new(),
            providers: Vec::new(),
            tokens,
            snapshot_every: count("snapshot_every", 0, 100) as i64,
            snapshots_in_background: snapshots == Some(true),
            cached_aggregates: count("cached_aggregates", 0, 100_000),
            queue: count("queue", 1, 10_000),
            stale_after: time("stale_after", 30),
            throttle_after: time("throttle_after", 5),
        }
    }
}
