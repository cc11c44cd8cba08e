//! Reads a log's events in the order of their numbers, and never passes one that may still appear.

use std::time::Duration;

use foldline_model::Datum;
use parking_lot::{Condvar, Mutex};

use super::sql::number;
use super::{LogError, TableLog};

/// What [`TableLog::tail`] gives of an event. The last two are NULL in another program's table.
pub const COLUMNS: [&str; 10] = [
    "global_seq",
    "stream_id",
    "version",
    "event_type",
    "event_schema",
    "payload",
    "metadata",
    "occurred_at",
    "event_id",
    "stream_type",
];

macro_rules! query {
    ($last:literal) => {
        query!($last, "global_seq > CAST($1 AS BIGINT) AND global_seq <= CAST($2 AS BIGINT) ORDER BY global_seq LIMIT $3")
    };
    ($last:literal, $rest:literal) => {
        concat!(
            "SELECT global_seq, CAST(stream_id AS TEXT), version, CAST(event_type AS TEXT), CAST(event_schema AS TEXT), ",
            "payload, metadata, occurred_at, ", $last, " FROM {events} WHERE ", $rest
        )
    };
}

/// Counts this process's appends, so that its readers need not wait for their next look.
static APPENDS: (Mutex<u64>, Condvar) = (Mutex::new(0), Condvar::new());

pub fn ring() {
    *APPENDS.0.lock() += 1;
    APPENDS.1.notify_all();
}

/// Waits for up to `time`, unless this process has appended since `heard` was set.
pub fn listen(heard: &mut u64, time: Duration) {
    let mut appends = APPENDS.0.lock();
    APPENDS.1.wait_while_for(&mut appends, |appends| appends == heard, time);
    *heard = *appends;
}

impl TableLog {
    /// The number of the last event that can be seen.
    pub fn head(&mut self) -> Result<i64, LogError> {
        self.sql.head()
    }

    /// The number and time of the first event after `seq`.
    pub fn first_after(&mut self, seq: i64) -> Result<Option<(i64, i64)>, LogError> {
        let query = "SELECT global_seq, occurred_at FROM {events} WHERE global_seq > CAST($1 AS BIGINT) ORDER BY global_seq LIMIT 1";
        let mut first = None;
        self.sql
            .run(query, &[Datum::Int(seq)], &mut |row| first = Some((number(row[0]), number(row[1]))))
            .map(|_| first)
    }

    /// Whether it still has the event that was read at `seq`. Another program may delete the oldest events of its table.
    pub fn continues(&mut self, seq: i64, time: i64) -> Result<bool, LogError> {
        let is_pruned = !self.is_own && self.first_after(i64::MIN)?.is_some_and(|first| first.0 > seq);
        Ok(is_pruned || self.first_after(seq - 1)? == Some((seq, time)))
    }

    /// For a place up to which the log has been read before.
    pub fn note_settled(&mut self, seq: i64) {
        self.settled = self.settled.max(seq);
    }

    /// The numbers of the events of all streams with this id, in order. Only a log of Foldline's own has an index for it.
    pub fn numbers_of(&mut self, stream_id: &str) -> Result<Vec<i64>, LogError> {
        let mut numbers = Vec::new();
        self.sql.run(
            "SELECT global_seq FROM {events} WHERE stream_id = $1",
            &[Datum::text(stream_id)],
            &mut |row| numbers.push(number(row[0])),
        )?;
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Gives `take` the events with these numbers.
    pub fn pick(&mut self, numbers: &[i64], take: &mut dyn FnMut(&[Datum])) -> Result<(), LogError> {
        let numbers: Vec<_> = numbers.iter().copied().map(Datum::Int).collect();
        self.sql
            .run_each(query!("event_id, stream_type", "global_seq = $1 LIMIT 1"), 1, &numbers, &mut |_, row| take(row))
    }

    /// Gives `take` up to `limit` events after the number `after`, and none past `until`.
    /// Says whether it stopped at a gap that an open transaction may fill.
    pub fn tail(
        &mut self,
        after: i64,
        until: i64,
        limit: usize,
        take: &mut dyn FnMut(&[Datum]),
    ) -> Result<bool, LogError> {
        let query = if self.is_own { query!("event_id, stream_type") } else { query!("NULL, NULL") };
        let (mut at, mut is_blocked, settled) = (after, false, self.settled);
        self.sql.run(query, &[after, until, limit as i64].map(Datum::Int), &mut |row| {
            is_blocked |= number(row[0]) - 1 > at.max(settled);
            if !is_blocked {
                at = number(row[0]);
                take(row);
            }
        })?;
        if is_blocked {
            self.settled = self.sql.settled()?.max(settled);
        }
        Ok(is_blocked)
    }
}
