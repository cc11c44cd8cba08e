//! One dataflow over several processes.
//!
//! The first process numbers the input, commits and publishes. All of them fetch Parquet, fold, keep views and store
//! their own parts of a checkpoint.
//!
//! Invariant: a process that fails, or loses a peer, ends without advancing the dataflow's clock. So no epoch is
//! committed that lacks a worker's share, and all resume from the last commit as one process would after `kill -9`.

pub(crate) mod errands;
mod follower;
mod muster;
pub(crate) mod post;
mod wire;

use std::any::Any;
use std::fmt::Display;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use foldline_stores::Patience;
use parking_lot::Mutex;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};

pub(crate) use self::follower::follow;
pub(crate) use self::muster::digest;
use self::wire::{Frames, Link, Message};
use crate::Error;

/// A peer that has failed says why, which may arrive after its other connection has closed.
const LAST_WORD: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Cluster {
    /// Where each process listens, as `HOST:PORT`.
    pub hosts: Vec<String>,
    /// This one's position among them.
    pub process: usize,
}

/// One process's place in one run.
pub(crate) struct Team {
    pub cluster: Cluster,
    workers: usize,
    listener: TcpListener,
    /// The first process has one to each other, and each other one to the first. With the peer's number.
    controls: Vec<(usize, Mutex<TcpStream>)>,
    /// What comes over those and is waited for.
    heard: Mutex<mpsc::Receiver<Message>>,
    links: Mutex<Vec<Option<TcpStream>>>,
    patience: Patience,
    last_resort: Option<fn(&Error) -> !>,
    sent: AtomicU64,
    /// Set once this process's workers have ended.
    pub has_finished: OnceLock<()>,
    is_dissolved: AtomicBool,
    /// Held for ever by the first thread that gives up.
    ending: Mutex<()>,
}

impl Team {
    fn tell(&self, message: &Message) {
        // A peer that has gone is noticed by whoever listens to it.
        self.controls.iter().for_each(|(_, stream)| drop(wire::send(&stream.lock(), message)));
    }

    fn end(&self, error: &Error) -> ! {
        self.last_resort.inspect(|end| end(error));
        tracing::error!(cause = %error, "the cluster has failed");
        std::process::exit(1)
    }

    /// Ends every process.
    pub fn fail(&self, error: &Error) -> ! {
        let _ending = self.ending.lock();
        self.tell(&Message::Failed(match error {
            Error::Elsewhere(told) => told.clone(),
            own => format!("process {} has failed: {own}", self.cluster.process),
        }));
        self.end(error)
    }

    fn lose(&self, peer: usize, cause: &dyn Display) -> ! {
        std::thread::sleep(LAST_WORD);
        let _ending = self.ending.lock();
        let cause = format!("process {peer} at {} is lost: {cause}", self.cluster.hosts[peer]);
        self.end(&if self.patience.is_told_to_stop() { Error::Elsewhere(cause) } else { Error::PeerLost(cause) })
    }

    fn listen(self: Arc<Team>, peer: usize, stream: TcpStream, heard: mpsc::Sender<Message>) {
        // The listener's address is free for the next run once the team has gone.
        let weak = Arc::downgrade(&self);
        std::thread::spawn(move || {
            for message in wire::messages(stream) {
                let Some(team) = weak.upgrade().filter(|team| !team.is_dissolved.load(Ordering::Acquire)) else {
                    return;
                };
                match message {
                    Err(error) => team.lose(peer, &error),
                    Ok(Message::Failed(cause)) => team.fail(&Error::Elsewhere(cause)),
                    Ok(Message::Stop) => team.patience.stop(),
                    Ok(message) => {
                        let is_last = matches!(message, Message::Done(_));
                        drop(team);
                        if heard.send(message).is_err() || is_last {
                            return;
                        }
                    }
                }
            }
        });
    }

    /// For timely: this process's workers, and what must be kept until they have ended.
    pub fn allocators(self: &Arc<Team>) -> Result<(Vec<AllocatorBuilder>, Box<dyn Any + Send>), String> {
        let hooks = timely::communication::Hooks::default();
        let link = |(peer, stream): (usize, Option<TcpStream>)| {
            Some(Link { stream: stream?, peer, team: self.clone(), frames: Frames::default() })
        };
        let links = std::mem::take(&mut *self.links.lock()).into_iter().enumerate().map(link).collect();
        let inner = ProcessBuilder::new_typed_vector(self.workers, hooks.refill.clone(), hooks.spill.clone());
        let (builders, guard) =
            initialize_networking_from_sockets(inner, links, self.cluster.process, self.workers, hooks)
                .map_err(|error| error.to_string())?;
        Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(guard)))
    }

    /// For the first process, once all is published. Gives the bytes that the dataflow has sent between processes.
    pub fn dissolve(&self, is_followed: bool) -> u64 {
        let heard = self.heard.lock();
        let others = heard
            .iter()
            .take(self.controls.len())
            .map(|message| if let Message::Sent(bytes) = message { bytes } else { 0 });
        let total = others.sum::<u64>() + self.sent.load(Ordering::Relaxed);
        self.is_dissolved.store(true, Ordering::Release);
        self.tell(&Message::Done(is_followed));
        total
    }
}
