//! Brings the processes of a cluster together, and refuses those that do not match.

use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use foldline_plan::Plan;
use foldline_stores::Patience;
use foldline_stores::series::{checksum, token};
use parking_lot::Mutex;

use super::wire::{self, Briefing, Greeting, Message, Terms};
use super::{Cluster, Team};
use crate::{Error, Means};

/// How long a run that will end waits for the others.
const WAIT: Duration = Duration::from_secs(120);
/// How long processes that have all answered may take to connect to one another.
const LINK_WAIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

/// Two builds of one version can differ in what they exchange.
static VERSION: LazyLock<String> = LazyLock::new(|| {
    let (mut hash, program) = (xxhash_rust::xxh3::Xxh3::new(), std::env::current_exe().and_then(std::fs::File::open));
    let mut program = std::io::BufReader::with_capacity(
        1 << 20,
        std::fs::File::open("/proc/self/exe").or(program).expect("a program can read itself"),
    );
    while let Ok(bytes @ [_, ..]) = std::io::BufRead::fill_buf(&mut program) {
        hash.update(bytes);
        let count = bytes.len();
        std::io::BufRead::consume(&mut program, count);
    }
    format!("{} (build {:08x})", env!("CARGO_PKG_VERSION"), hash.digest() as u32)
});

/// Of all that shapes a plan's dataflow.
pub(crate) fn digest(plan: &Plan) -> String {
    let outputs: Vec<_> = plan.outputs.iter().map(|output| &output.table.name).collect();
    let sources: Vec<_> = plan.sources.iter().map(|source| &source.name).collect();
    let aggregates: Vec<_> = plan
        .aggregates
        .iter()
        .map(|own| (&own.name, own.events.iter().map(|event| &event.name).collect::<Vec<_>>()))
        .collect();
    let others =
        plan.views.iter().map(|view| &view.table.name).chain(plan.references.iter().map(|own| &own.table.name));
    let others: Vec<_> = others.chain(plan.reconciliations.iter().map(|each| &each.name)).collect();
    checksum(
        serde_json::json!([
            plan.name,
            plan.fingerprint,
            outputs,
            sources,
            aggregates,
            others,
            format!("{:?}", plan.cut)
        ])
        .to_string()
        .as_bytes(),
    )
}

impl Terms {
    /// Why a process with the `other` terms cannot take part.
    fn objection(&self, other: &Terms) -> Option<(String, &'static str)> {
        Some(match other {
            _ if other.version != self.version => {
                (format!("it is version {}, not {}", other.version, self.version), "run one build everywhere")
            }
            _ if other.command != self.command => {
                (format!("it was started for a {}, not a {}", other.command, self.command), "give all the same command")
            }
            _ if other.processes != self.processes => {
                (format!("it has {} hosts, not {}", other.processes, self.processes), "give all the same --hosts")
            }
            _ if other.workers != self.workers => {
                (format!("it has {} workers, not {}", other.workers, self.workers), "give all the same --workers")
            }
            _ if other.rules != self.rules => {
                ("it has other rules".into(), "give all the same pipeline file, environment and options")
            }
            _ => return None,
        })
    }
}

/// Tries until `attempt` gives something. Without a `limit`, that is until the run is told to stop.
fn persevere<T>(
    what: &str,
    limit: Option<Duration>,
    patience: &Patience,
    mut attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let (started, mut has_told) = (Instant::now(), false);
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        if started.elapsed() > 50 * PAUSE && !std::mem::replace(&mut has_told, true) {
            tracing::info!("waiting for {what}");
        }
        if limit.is_some_and(|limit| started.elapsed() > limit) || !patience.sleep(PAUSE) {
            return Err(Error::refused(
                format!("gave up waiting for {what}"),
                "start every process of --hosts, each with its own --process",
            ));
        }
    }
}

/// The next connection that is one of a cluster's, if one waits.
fn accept(listener: &TcpListener) -> Option<(TcpStream, Greeting)> {
    std::iter::from_fn(|| listener.accept().ok())
        .find_map(|(stream, _)| wire::greeting(&stream).ok().map(|greeting| (stream, greeting)))
}

fn gather(
    listener: &TcpListener,
    terms: &Terms,
    limit: Option<Duration>,
    patience: &Patience,
) -> Result<Vec<(usize, TcpStream)>, Error> {
    let mut joined = std::collections::BTreeMap::new();
    persevere("the other processes", limit, patience, || {
        while let Some((stream, greeting)) = accept(listener) {
            let Greeting::Join { process, terms: other } = greeting else { continue };
            if let Some((why, hint)) = terms.objection(&other) {
                let error = Error::refused(format!("process {process} does not match the first: {why}"), hint);
                joined
                    .values()
                    .chain([&stream])
                    .for_each(|stream| drop(wire::send(stream, &Message::Failed(error.to_string()))));
                return Err(error);
            }
            // A process that has started again takes its own place.
            joined.extend((1..terms.processes).contains(&process).then_some((process, stream)));
        }
        Ok((joined.len() + 1 == terms.processes).then_some(()))
    })?;
    Ok(joined.into_iter().collect())
}

impl Team {
    /// Waits until the first process has all the others or, in another, until the first has been reached.
    pub fn muster(
        cluster: &Cluster,
        means: &Means,
        command: &str,
        plan: &Plan,
        patience: &Patience,
    ) -> Result<Arc<Team>, Error> {
        let Cluster { hosts, process } = cluster;
        let own = hosts.get(*process).ok_or_else(|| {
            Error::refused(format!("there is no process {process} among {} hosts", hosts.len()), "they count from 0")
        })?;
        let listener = TcpListener::bind(own).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        let listener = listener.map_err(|error| {
            Error::refused(
                format!("cannot listen on {own}: {error}"),
                "--process is this machine's position in --hosts, from 0",
            )
        })?;
        let terms = Terms {
            version: VERSION.clone(),
            command: command.into(),
            rules: digest(plan),
            processes: hosts.len(),
            workers: means.workers,
        };
        let limit = (!patience.is_endless()).then_some(WAIT);
        let streams = match process {
            0 => gather(&listener, &terms, limit, patience)?,
            _ => {
                let join = Greeting::Join { process: *process, terms };
                vec![(
                    0,
                    persevere(&format!("the first process at {}", hosts[0]), limit, patience, || {
                        Ok(wire::call(&hosts[0], &join).ok())
                    })?,
                )]
            }
        };
        let copy = |(peer, stream): &(usize, TcpStream)| stream.try_clone().map(|stream| (*peer, Mutex::new(stream)));
        let controls =
            streams.iter().map(copy).collect::<Result<_, _>>().map_err(|error| Error::Workers(error.to_string()))?;
        let (hear, heard) = mpsc::channel();
        let (links, sent, has_finished, is_dissolved, ending) = Default::default();
        let (cluster, workers, patience, last_resort) =
            (cluster.clone(), means.workers, patience.clone(), means.last_resort);
        let team = Arc::new(Team {
            cluster,
            workers,
            listener,
            controls,
            heard: heard.into(),
            links,
            patience,
            last_resort,
            sent,
            has_finished,
            is_dissolved,
            ending,
        });
        streams.into_iter().for_each(|(peer, stream)| team.clone().listen(peer, stream, hear.clone()));
        Ok(team)
    }

    /// For the first process.
    pub fn brief(
        &self,
        plan: &Plan,
        saves: bool,
        rate: Option<u64>,
        writer: Option<(String, u64, String)>,
    ) -> Result<(), Error> {
        let briefing = Briefing {
            session: token(),
            rules: plan.rules(),
            digest: digest(plan),
            serves: plan.options.serves,
            saves,
            rate,
            writer,
        };
        self.tell(&Message::Begin(briefing.clone()));
        self.link(&briefing)
    }

    /// Connects to every other process.
    pub(super) fn link(&self, briefing: &Briefing) -> Result<(), Error> {
        let (Cluster { hosts, process }, mut links, patience) = (&self.cluster, self.links.lock(), Patience::default());
        links.resize_with(hosts.len(), || None);
        let greeting = Greeting::Link { process: *process, session: briefing.session.clone() };
        for (peer, host) in hosts.iter().enumerate().take(*process) {
            links[peer] = Some(persevere(&format!("process {peer} at {host}"), Some(LINK_WAIT), &patience, || {
                Ok(wire::call(host, &greeting).ok())
            })?);
        }
        persevere("the later processes to connect", Some(LINK_WAIT), &patience, || {
            while let Some((stream, greeting)) = accept(&self.listener) {
                if let Greeting::Link { process: peer, session } = greeting
                    && session == briefing.session
                    && (process + 1..hosts.len()).contains(&peer)
                {
                    links[peer] = Some(stream);
                }
            }
            Ok(links[process + 1..].iter().all(Option::is_some).then_some(()))
        })
    }
}
