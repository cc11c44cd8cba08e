//! The outbox: the events that Kafka has not confirmed, and the lease of the relay that publishes them.
//!
//! A row without a state is due. The relay makes one `dead` when the brokers keep refusing it, and `held` when an
//! earlier event of its stream is dead. An operator only asks, with `replay` or `discard`; the relay then moves the
//! rows, so no row is held behind a letter that has gone.

use std::collections::HashSet;

use foldline_model::Datum;
use serde::Serialize;

use super::sql::{number, text};
use super::table::{event, select_events};
use super::{Event, LogError, Stream, TableLog, as_time};

/// Of the payloads that are read at once.
pub const DUE_BYTES: usize = 16 << 20;

#[derive(Debug, Serialize)]
pub struct DeadLetter {
    pub seq: i64,
    pub stream_type: String,
    pub stream_id: String,
    pub version: i64,
    pub event_id: String,
    #[serde(with = "as_time")]
    pub occurred_at: i64,
    pub error: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Backlog {
    /// All events that have not been published, dead and held ones too.
    pub events: i64,
    pub oldest_seconds: f64,
    pub dead: i64,
    pub held: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Replay,
    Discard,
}

fn numbers(seqs: &[i64]) -> Vec<Datum<'static>> {
    seqs.iter().copied().map(Datum::Int).collect()
}

impl TableLog {
    /// Writes `new` into the lease if that still says `old`.
    pub fn swap_lease(&mut self, old: &str, new: &str) -> Result<bool, LogError> {
        let statement = "UPDATE {foldline} SET value = $2 WHERE name = 'lease' AND value = $1";
        Ok(self.sql.execute(statement, &[old, new].map(Datum::text))? == 1)
    }

    /// The first rows that are due after the number `after`.
    pub fn due(&mut self, after: i64, limit: usize) -> Result<Vec<Event>, LogError> {
        let query = select_events!(
            " FROM {events} WHERE global_seq IN (
                SELECT global_seq FROM {outbox} WHERE global_seq > $1 AND state IS NULL ORDER BY global_seq LIMIT $2)
              ORDER BY global_seq"
        );
        let (mut events, mut bytes) = (Vec::new(), 0);
        self.sql.run(query, &[after, limit as i64].map(Datum::Int), &mut |row| {
            if bytes < DUE_BYTES {
                bytes += events.push_mut(event(row, None)).payload.len();
            }
        })?;
        Ok(events)
    }

    /// Does what operators have asked for. Gives the streams that still have a dead letter, and whether rows became due.
    pub fn settle_letters(&mut self) -> Result<(HashSet<Stream>, bool), LogError> {
        let mut is_asked = false;
        let query = "SELECT global_seq FROM {outbox} WHERE state IN ('replay', 'discard') LIMIT 1";
        self.sql.run(query, &[], &mut |_| is_asked = true)?;
        if is_asked {
            self.transaction(|log| {
                log.sql.execute("DELETE FROM {outbox} WHERE state = 'discard'", &[])?;
                log.sql.execute("UPDATE {outbox} SET state = NULL, error = NULL WHERE state IN ('replay', 'held')", &[])
            })?;
        }
        let query = "SELECT stream_type, stream_id FROM {events}
            WHERE global_seq IN (SELECT global_seq FROM {outbox} WHERE state IN ('dead', 'replay', 'discard'))";
        let mut streams = HashSet::new();
        self.sql.run(query, &[], &mut |row| {
            streams.extend([Stream { kind: text(row[0]).into(), id: text(row[1]).into() }])
        })?;
        Ok((streams, is_asked))
    }

    /// Records a round of the relay. Only what is `published` leaves the outbox, and rows are set aside only if
    /// the lease starts with the relay's `token`.
    pub fn note_round(
        &mut self,
        token: &str,
        published: &[i64],
        held: &[i64],
        dead: &[(i64, String)],
    ) -> Result<(), LogError> {
        let dead: Vec<_> = dead.iter().flat_map(|(seq, error)| [Datum::Int(*seq), Datum::text(error)]).collect();
        self.transaction(|log| {
            let is_holder = log.setting("lease")?.is_some_and(|lease| lease.starts_with(token));
            let (held, dead) = if is_holder { (held, &dead[..]) } else { Default::default() };
            let mut each =
                |statement, width, values: &[Datum]| log.sql.run_each(statement, width, values, &mut |_, _| {});
            each("DELETE FROM {outbox} WHERE global_seq = $1", 1, &numbers(published))?;
            each("UPDATE {outbox} SET state = 'held' WHERE global_seq = $1", 1, &numbers(held))?;
            each("UPDATE {outbox} SET state = 'dead', error = $2 WHERE global_seq = $1", 2, dead)
        })
    }

    pub fn dead_letters(&mut self) -> Result<Vec<DeadLetter>, LogError> {
        let query =
            select_events!(", error FROM {outbox} JOIN {events} USING (global_seq) WHERE state = 'dead' ORDER BY 1");
        let mut letters = Vec::new();
        self.sql.run(query, &[], &mut |row| {
            let Event { seq, stream, version, id: event_id, occurred_at, .. } = event(row, None);
            let (stream_type, stream_id) = (stream.kind.to_string(), stream.id.to_string());
            letters.push(DeadLetter {
                seq,
                stream_type,
                stream_id,
                version,
                event_id,
                occurred_at,
                error: text(row[10]),
            });
        })?;
        Ok(letters)
    }

    /// Asks the relay to try dead letters again, or to go on without them.
    pub fn judge_letters(&mut self, seqs: &[i64], verdict: Verdict) -> Result<(), LogError> {
        let statement = match verdict {
            Verdict::Replay => "UPDATE {outbox} SET state = 'replay' WHERE global_seq = $1 AND state = 'dead'",
            Verdict::Discard => "UPDATE {outbox} SET state = 'discard' WHERE global_seq = $1 AND state = 'dead'",
        };
        self.transaction(|log| log.sql.run_each(statement, 1, &numbers(seqs), &mut |_, _| {}))
    }

    /// Makes the events from the number `first` on due again, and counts those that were not.
    pub fn publish_again(&mut self, first: i64) -> Result<u64, LogError> {
        const STEP: i64 = 10_000;
        let statement = "INSERT INTO {outbox} (global_seq)
            SELECT global_seq FROM {events} WHERE global_seq >= $1 AND global_seq < $2 ON CONFLICT DO NOTHING";
        let mut count = 0;
        for from in (first.max(1)..=self.head()?).step_by(STEP as usize) {
            count += self.transaction(|log| log.sql.execute(statement, &[from, from + STEP].map(Datum::Int)))?;
        }
        Ok(count)
    }

    pub fn backlog(&mut self) -> Result<Backlog, LogError> {
        let query = "SELECT (SELECT count(*) FROM {outbox}), (SELECT count(*) FROM {outbox} WHERE state = 'dead'),
            (SELECT count(*) FROM {outbox} WHERE state = 'held'),
            (SELECT occurred_at FROM {events} WHERE global_seq = (SELECT min(global_seq) FROM {outbox}))";
        let mut backlog = Backlog::default();
        self.sql.run(query, &[], &mut |row| {
            let age = if row[3].is_null() { 0 } else { (super::now() - number(row[3])).max(0) };
            backlog = Backlog {
                events: number(row[0]),
                dead: number(row[1]),
                held: number(row[2]),
                oldest_seconds: age as f64 / 1e6,
            };
        })?;
        Ok(backlog)
    }
}
