//! The audit trail: one row for each command, whatever came of it.

use std::collections::BTreeMap;

use foldline_model::Datum;
use foldline_plan::service::PURGES;
use serde::{Deserialize, Serialize};

use super::sql::{number, optional_text, text};
use super::{LogError, TableLog, as_time, new_id, now};

/// How many rows one statement looks at, so that none holds up the log for long.
pub(super) const WINDOW_ROWS: i64 = 20_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    #[serde(with = "as_time")]
    pub recorded_at: i64,
    pub class: String,
    pub outcome: String,
    pub command_id: String,
    pub command: String,
    pub stream_type: String,
    pub stream_id: Option<String>,
    pub actor: Option<String>,
    pub correlation_id: Option<String>,
    pub causation_id: Option<String>,
    /// The command's fields as JSON, without the values of sensitive ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    pub detail: Option<String>,
    /// Of the events that it appended.
    pub first_version: Option<i64>,
    pub last_version: Option<i64>,
}

impl Row {
    /// The names of its [`Row::values`].
    pub const COLUMNS: [&str; 14] = [
        "recorded_at",
        "class",
        "outcome",
        "command_id",
        "command",
        "stream_type",
        "stream_id",
        "actor",
        "correlation_id",
        "causation_id",
        "request",
        "detail",
        "first_version",
        "last_version",
    ];

    pub fn values(&self) -> [Datum<'_>; 14] {
        let version = |version: Option<i64>| version.map_or(Datum::Null, Datum::Int);
        [
            Datum::Int(self.recorded_at),
            Datum::text(&self.class),
            Datum::text(&self.outcome),
            Datum::text(&self.command_id),
            Datum::text(&self.command),
            Datum::text(&self.stream_type),
            Datum::optional(self.stream_id.as_deref()),
            Datum::optional(self.actor.as_deref()),
            Datum::optional(self.correlation_id.as_deref()),
            Datum::optional(self.causation_id.as_deref()),
            Datum::optional(self.request.as_deref()),
            Datum::optional(self.detail.as_deref()),
            version(self.first_version),
            version(self.last_version),
        ]
    }

    pub(super) fn of(values: &[Datum]) -> Row {
        let version = |value: Datum| (!value.is_null()).then(|| number(value));
        Row {
            recorded_at: number(values[0]),
            class: text(values[1]),
            outcome: text(values[2]),
            command_id: text(values[3]),
            command: text(values[4]),
            stream_type: text(values[5]),
            stream_id: optional_text(values[6]),
            actor: optional_text(values[7]),
            correlation_id: optional_text(values[8]),
            causation_id: optional_text(values[9]),
            request: optional_text(values[10]),
            detail: optional_text(values[11]),
            first_version: version(values[12]),
            last_version: version(values[13]),
        }
    }

    /// The record of a purge. [`Row::note_purge`] reads the words of those that are stored.
    pub fn purge(class: &str, cutoff: i64) -> Row {
        let (recorded_at, detail) = (now(), format!("rows of the class {class} from before {}", as_time::text(cutoff)));
        let (class, outcome, command_id) = (PURGES.into(), "purged".into(), new_id(recorded_at));
        Row { recorded_at, class, outcome, command_id, command: "purge".into(), detail: Some(detail), ..Row::default() }
    }

    /// If this is the record of a purge, raises its class's cutoff among `purged`.
    pub fn note_purge(&self, purged: &mut BTreeMap<String, i64>) {
        let read = || {
            let detail = self.detail.as_deref().filter(|_| self.class == PURGES)?;
            let (class, time) = detail.strip_prefix("rows of the class ")?.split_once(" from before ")?;
            Some((class, chrono::DateTime::parse_from_rfc3339(time).ok()?.timestamp_micros()))
        };
        if let Some((class, cutoff)) = read() {
            let known = purged.entry(class.into()).or_insert(cutoff);
            *known = cutoff.max(*known);
        }
    }
}

/// Each part that is given must hold.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Positions among [`Row::COLUMNS`], each with the text that it must have.
    pub equal: Vec<(usize, String)>,
    pub since: Option<i64>,
    /// The first time that is too late.
    pub until: Option<i64>,
}

impl Filter {
    /// The columns that can be asked for by their text.
    pub const COLUMNS: std::ops::Range<usize> = 1..10;

    pub fn takes(&self, values: &[Datum]) -> bool {
        (self.since.unwrap_or(i64::MIN)..self.until.unwrap_or(i64::MAX)).contains(&number(values[0]))
            && self.equal.iter().all(|(column, wanted)| values[*column] == Datum::text(wanted))
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Page {
    pub rows: Vec<Row>,
    /// Where to go on, unless that was all.
    pub next: Option<String>,
}

pub fn wrong_cursor() -> LogError {
    LogError::Refused {
        message: "`after` is not a place in this audit trail".into(),
        hint: "give the `next` of a page",
    }
}

/// A row's number and then its [`Row::COLUMNS`], before the rest of a query.
macro_rules! select_audit {
    ($rest:literal) => {
        concat!(
            "SELECT seq, recorded_at, class, outcome, command_id, command, stream_type, stream_id, actor, correlation_id, ",
            "causation_id, request, detail, first_version, last_version FROM {audit}",
            $rest
        )
    };
}
pub(super) use select_audit;

impl TableLog {
    /// Lets a class's rows from before `cutoff` be deleted. None up to the number `purged_to` is left to be.
    pub(super) fn note_cutoff(&mut self, class: &str, cutoff: i64, purged_to: i64) -> Result<(), LogError> {
        let statement = "INSERT INTO {retention} VALUES ($1, $2, $3)
            ON CONFLICT (class) DO UPDATE SET cutoff = excluded.cutoff, purged_to = excluded.purged_to";
        self.sql.execute(statement, &[Datum::text(class), Datum::Int(cutoff), Datum::Int(purged_to)]).map(drop)
    }

    pub(super) fn insert_audit<'a>(&mut self, rows: impl Iterator<Item = &'a Row>) -> Result<(), LogError> {
        let statement =
            "INSERT INTO {audit} (recorded_at, class, outcome, command_id, command, stream_type, stream_id, actor,
            correlation_id, causation_id, request, detail, first_version, last_version)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)";
        self.sql.run_each(
            statement,
            Row::COLUMNS.len(),
            &rows.flat_map(Row::values).collect::<Vec<_>>(),
            &mut |_, _| {},
        )
    }

    pub(super) fn select_audit(
        &mut self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page, LogError> {
        let query = select_audit!(" WHERE seq > $1 ORDER BY seq LIMIT $2");
        let (mut at, mut rows) = (after.map_or(Ok(0), str::parse).map_err(|_| wrong_cursor())?, Vec::new());
        let mut window = (limit as i64).min(WINDOW_ROWS);
        while rows.len() < limit {
            let mut seen = 0;
            self.sql.run(query, &[at, window].map(Datum::Int), &mut |row| {
                if rows.len() < limit {
                    (at, seen) = (number(row[0]), seen + 1);
                    rows.extend(filter.takes(&row[1..]).then(|| Row::of(&row[1..])));
                }
            })?;
            if seen < window && rows.len() < limit {
                return Ok(Page { rows, next: None });
            }
            window = (window * 8).min(WINDOW_ROWS);
        }
        Ok(Page { rows, next: Some(at.to_string()) })
    }

    pub(super) fn purge_audit(&mut self, class: &str, cutoff: i64) -> Result<(), LogError> {
        let (mut from, mut is_recorded, name) = (0, false, Datum::text(class));
        self.sql
            .run("SELECT purged_to FROM {retention} WHERE class = $1", &[name], &mut |row| from = number(row[0]))?;
        loop {
            // Rows are stored in about the order of their times. Whatever follows a young one waits for a later purge.
            let (mut to, mut is_old, mut has_own) = (from, true, false);
            let query = "SELECT seq, recorded_at, class FROM {audit} WHERE seq > $1 ORDER BY seq LIMIT $2";
            self.sql.run(query, &[from, WINDOW_ROWS / 10].map(Datum::Int), &mut |row| {
                is_old &= number(row[1]) < cutoff;
                (to, has_own) = if is_old { (number(row[0]), has_own || row[2] == name) } else { (to, has_own) };
            })?;
            if to == from {
                return Ok(());
            }
            self.transaction(|log| {
                // Its record comes first, so the highest number is never deleted and given out again.
                if has_own && !std::mem::replace(&mut is_recorded, true) {
                    log.insert_audit([&Row::purge(class, cutoff)].into_iter())?;
                }
                log.note_cutoff(class, cutoff, to)?;
                let statement = "DELETE FROM {audit} WHERE class = $1 AND seq > $2 AND seq <= $3";
                log.sql.execute(statement, &[name, Datum::Int(from), Datum::Int(to)])
            })?;
            from = to;
            // Commands wait for the same lock.
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    }
}
