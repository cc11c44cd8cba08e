//! Follows the sources, the reference tables and the repairs, each on a thread of its own, until the run stops.
//!
//! They take turns at the intake. A reader keeps its turn from one mark to the next.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread::Scope;
use std::time::Duration;

use foldline_sources::{Connector, Piece, Watch};
use parking_lot::{Mutex, MutexGuard};

use crate::Error;
use crate::feed::Feed;
use crate::health::Health;
use crate::intake::{Intake, Purpose};
use crate::references::ReferenceReader;
use crate::repairs::Repairs;

/// How often the logs are asked for their ends, and the checkpoints' folder for repairs.
const POLL: Duration = Duration::from_secs(1);
/// How often the clock is looked at while something waits for it, and otherwise.
const BEATS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];

/// `watches` are by reader.
pub(crate) fn watch_logs<'scope, 'a>(
    scope: &'scope Scope<'scope, 'a>,
    watches: &'a [Option<Arc<dyn Watch>>],
    feed: &'a Feed,
    health: &'a Health,
    commits: bool,
) {
    for (reader, watch) in watches.iter().enumerate().filter_map(|(reader, watch)| Some((reader, watch.as_ref()?))) {
        scope.spawn(move || {
            while !feed.has_failed() {
                if let Some(ends) = watch.ends() {
                    health.note_ends(reader, ends);
                    commits.then(|| watch.acknowledge(&health.committed_offsets(reader)));
                }
                if !health.patience.sleep(POLL) {
                    break;
                }
            }
        });
    }
}

/// Publishes what the run has caught up with, and goes on from there. A failure closes the feed.
pub(crate) fn follow<'a>(
    mut intake: Intake<'a>,
    connectors: &mut [Box<dyn Connector>],
    references: &mut [ReferenceReader],
    repairs: &Repairs,
    health: &Health,
) -> Intake<'a> {
    let (feed, patience, mut applied) = (intake.feed, &health.patience, intake.repairs);
    if intake.has_news || intake.is_unpublished {
        let _ = intake.seal(Purpose::Publish, false);
    }
    if intake.wait().is_break() {
        return intake;
    }
    intake.tables.iter().for_each(|tables| tables.show());
    health.start_following();
    tracing::info!(deliveries = health.status().counts.deliveries, "caught up, and following");

    let intake = Mutex::new(intake);
    let turn = || intake.lock();
    let fail = |outcome: Result<(), Error>| outcome.unwrap_or_else(|error| feed.close(Some(error)));
    std::thread::scope(|scope| {
        for (reader, connector) in connectors.iter_mut().enumerate() {
            scope.spawn(move || {
                let mut held: Option<MutexGuard<Intake>> = None;
                let outcome = connector.follow(&mut |piece| {
                    let is_mark = piece.is_mark() || matches!(piece, Piece::Lost { .. });
                    let flow = held.get_or_insert_with(turn).accept(reader, piece);
                    held.take_if(|_| is_mark || flow.is_break());
                    if is_mark && patience.is_stopping() { ControlFlow::Break(()) } else { flow }
                });
                // A reader that gives up between two marks must do so before anyone else can end the epoch.
                let is_harmless = held.is_none() && patience.is_stopping();
                fail(outcome.or_else(|error| if is_harmless { Ok(()) } else { Err(error.into()) }));
            });
        }
        for reference in references {
            scope.spawn(move || {
                while let Some(change) = reference.next_change() {
                    let mut intake = turn();
                    intake.listings[reference.index].clone_from(&reference.listing);
                    let _ = intake.add(change);
                }
            });
        }
        scope.spawn(|| {
            let mut poll = || {
                while let Some(decision) = repairs.get(applied + 1)? {
                    repairs.apply(decision, &mut turn());
                    applied += 1;
                }
                Ok(())
            };
            while patience.sleep(POLL) {
                fail(poll());
            }
        });
        let mut beat = BEATS[0];
        while patience.sleep(beat) {
            let mut intake = turn();
            if intake.keep_time().is_break() {
                patience.wind_down();
            }
            beat = BEATS[usize::from(!intake.has_news)];
        }
    });
    intake.into_inner()
}
