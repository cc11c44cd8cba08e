//! A process of a cluster other than the first. It reads no source by itself, and publishes nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use foldline_operators::Update;
use foldline_plan::{Options, Plan};

use super::wire::{Briefing, Message};
use super::{Team, digest};
use crate::checkpoint::Folder;
use crate::engine::{self, Collector, Setup};
use crate::health::Health;
use crate::{Error, Means};

struct Nothing;

impl Collector for Nothing {
    fn collect(&mut self, _: usize, _: &[Update]) {}
}

fn work(team: &Arc<Team>, own: &Plan, means: &Means, briefing: &Briefing, health: &Health) -> Result<(), Error> {
    let plan = Arc::new(own.with_rules(&briefing.rules, &Options { serves: briefing.serves, ..own.options.clone() })?);
    if digest(&plan) != briefing.digest {
        return Err(Error::refused("it has other rules than the first", "give all processes the same environment"));
    }
    let mut setup = Setup {
        rate: briefing.rate,
        team: Some(team.clone()),
        patience: team.patience.clone(),
        ..Setup::new(&plan, means.workers, briefing.saves, means.budget(&plan)?)
    };
    if let Some((generation, number, token)) = &briefing.writer {
        let folder = Folder::root(&plan, &team.patience)?.of(generation)?.written_by(*number);
        if folder.latest()?.is_none_or(|(_, manifest)| manifest.token != *token) {
            let message = format!("{} is not where the first process keeps its checkpoints", folder.location());
            return Err(Error::refused(message, "set `checkpoints` to a bucket or a folder that all processes share"));
        }
        setup.parts = Some(folder);
    }
    team.link(briefing)?;
    health.start_following();
    let (ending, ended) = mpsc::channel();
    let finished = team.clone();
    std::thread::spawn(move || drop((finished.has_finished.wait(), ending)));
    let watch = |feed: &crate::feed::Feed| {
        feed.close(None);
        means.watch(feed, &ended);
        Ok(())
    };
    engine::run(&plan, setup, |_, _| Nothing, watch).map(drop)
}

/// Takes part in one run. Gives the bytes that it has sent, and whether another run follows.
pub(crate) fn follow(team: &Arc<Team>, plan: &Plan, means: &Means, health: &Health) -> (u64, bool) {
    let (ending, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                if team.patience.is_told_to_stop() {
                    return team.tell(&Message::Stop);
                }
            }
        });
        let (heard, _ending) = (team.heard.lock(), ending);
        if let Ok(Message::Begin(briefing)) = heard.recv() {
            work(team, plan, means, &briefing, health).unwrap_or_else(|error| team.fail(&error));
        }
        let sent = team.sent.load(Ordering::Relaxed);
        team.tell(&Message::Sent(sent));
        (sent, matches!(heard.recv(), Ok(Message::Done(true))))
    })
}
