//! What a long-running process needs: logs, and a way to be stopped.

use std::os::unix::process::CommandExt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldline::Patience;
use foldline::health::Health;
use signal_hook::consts::{SIGINT, SIGTERM};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// For how long a run that has been told to stop waits for something that is failing.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// Of the run that [`give_up`] may start again.
pub static RUN: OnceLock<Arc<Health>> = OnceLock::new();

/// Only Foldline's own events are logged. Those of libraries can quote a request, credentials and all.
pub fn log_to_standard_error(as_json: bool) {
    let level = std::env::var("FOLDLINE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let layer = if as_json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("foldline", level)).init();
}

/// The first signal asks the run to commit and end. A second one ends it at once, which loses nothing either.
pub fn stop_on_signal(patience: Patience) -> std::io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?;
    std::thread::spawn(move || {
        signals.forever().next();
        tracing::info!("stopping");
        patience.stop();
        let mut last_sound = Instant::now();
        while signals.pending().next().is_none() && last_sound.elapsed() < LAST_CHANCE {
            std::thread::sleep(Duration::from_millis(50));
            last_sound = if patience.troubles().is_empty() { Instant::now() } else { last_sound };
        }
        tracing::warn!("ending without a last commit; the next run reads on from the one before");
        end(crate::FAILED);
    });
    Ok(())
}

/// Skips the exit handlers of C libraries, which would free what librdkafka's threads are still using.
pub fn end(status: u8) -> ! {
    drop(std::io::Write::flush(&mut std::io::stdout()));
    signal_hook::low_level::exit(status.into())
}

/// A process of a cluster that has lost a peer starts again in its own place, and waits for the others.
pub fn give_up(error: &foldline::Error) -> ! {
    if let (foldline::Error::PeerLost(cause), Ok(program)) = (error, std::env::current_exe()) {
        tracing::warn!(cause, "starting again, to resume from the last commit");
        // A second --rebuild would set aside what the first has committed.
        let has_committed = RUN.get().is_some_and(|health| health.status().committed_at.is_some());
        let words = std::env::args_os().skip(1).filter(|word| !has_committed || word != "--rebuild");
        drop(std::process::Command::new(program).args(words).exec());
    }
    crate::report::note(format!("error: {error}"));
    end(crate::FAILED)
}
