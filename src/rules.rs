//! Rules in Rust, for what outgrows SQL. A program registers its own, and then calls [`main`](crate::main).
//!
//! The pipeline file still declares the state's columns and the events' fields, and names each rule with its version.
//! `src/main.rs` and `src/matcher.rs` are a whole program.
//!
//! ```
//! use foldline::rules::{Envelope, Fold, register_fold};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Streak {
//!     now: i64,
//!     best: i64,
//! }
//!
//! #[derive(serde::Deserialize)]
//! enum Game {
//!     Won {},
//!     Lost {},
//! }
//!
//! impl Fold for Streak {
//!     type State = Streak;
//!     type Event = Game;
//!
//!     fn apply(streak: &mut Streak, game: Game, _: Envelope) -> Result<(), String> {
//!         streak.now = if matches!(game, Game::Won {}) { streak.now + 1 } else { 0 };
//!         streak.best = streak.best.max(streak.now);
//!         Ok(())
//!     }
//! }
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! register_fold::<Streak>("streak", 1);
//!
//! let folder = tempfile::tempdir()?;
//! std::fs::write(folder.path().join("games.csv"), "aggregate_id,version,event_type\np,2,Won\np,1,Won\np,3,Lost\n")?;
//! std::fs::write(folder.path().join("games.toml"), r#"
//!     name = "games"
//!     sources.log = { type = "files", url = "games.csv" }
//!
//!     [aggregates.player]
//!     from = ["log"]
//!     fold = "streak@1"
//!     state = { now = "bigint default 0", best = "bigint default 0" }
//!     events = { Won = {}, Lost = {} }
//!
//!     [reconcile.best]
//!     actual = "SELECT aggregate_id FROM player WHERE best <> 2"
//!     key = ["aggregate_id"]
//! "#)?;
//! let summary = foldline::replay(foldline::Plan::load(&folder.path().join("games.toml"))?, 1, &|_| {})?;
//! assert!(summary.counts.applied == 3 && !summary.has_findings());
//! # Ok(())
//! # }
//! ```

pub use foldline_model::native::{Decider, Envelope, Fold, register_decider, register_fold};
