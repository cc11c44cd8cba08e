//! A read of a table: what it must wait for, and when it is refused or answered from the log.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use foldline::health;
use foldline_commands::{Aggregates, Position};
use foldline_model::convert::Convert;
use foldline_model::row::Unpack;
use foldline_model::types::TEXT;
use foldline_model::{Arena, Cell, Datum, render};
use foldline_pipelines::freshness::{Freshness, Reached};
use foldline_pipelines::served::{self, Shown};
use foldline_plan::sink::Findings;
use hyper::{StatusCode, header};
use tokio::time::Instant;

use super::Service;
use super::lanes::Lane;
use super::routes::{blocking, log_failed, misdirected};
use super::rows::{AsOf, Cursor, Shape};
use crate::http::{self, PAGE_ROWS, Problem, Reply, Response, number, parameters};

/// A view with more errors than this counts as having one for each row that it lacks.
const SEARCHED_ERRORS: usize = 10_000;
const LONGEST_WAIT_MILLISECONDS: i64 = 2000;
pub(super) const GENERATION: (&str, &str) =
    ("generation", "Answer from this generation instead of the one that serves.");
pub(super) const PARAMETERS: [(&str, &str); 7] = [
    ("min_position", "Wait for the command whose receipt had this position, or for an earlier answer's as_of_seq."),
    ("min_version", "Wait until the aggregate's row has this version."),
    ("wait_ms", "Wait for at most this long. The default and the limit are 2000."),
    ("fallback", "With `log`, an aggregate's row that the tables cannot give comes from the log."),
    ("limit", "Rows in a page. The default is 100, and the limit 1000."),
    ("after", "The `next` of the page before."),
    GENERATION,
];

enum Least {
    Position(Position),
    Seq(i64),
}

pub(super) struct Read<'a> {
    service: &'a Arc<Service>,
    lane: &'a Lane,
    shape: Shape<'a>,
    key: Vec<Cell>,
    /// The key as the tables have it.
    prefix: Vec<u8>,
    /// Whether it names one row.
    is_one: bool,
    least: Vec<Least>,
    min_version: i64,
    wait: Duration,
    falls_back: bool,
    page: (Cursor, usize),
}

impl<'a> Read<'a> {
    pub fn new(
        service: &'a Arc<Service>,
        lane: &'a Lane,
        served: usize,
        is_own: bool,
        path: &[Cow<str>],
        query: Option<&str>,
    ) -> Result<Read<'a>, Box<Problem>> {
        let served = &lane.plan.served[served];
        let (table, arena) = (&lane.plan.outputs[served.output].table, Arena::default());
        let value = |(text, &column): (&Cow<str>, &usize)| {
            let field = &table.fields[column];
            match Convert::between(&TEXT, field.data_type())
                .map_or(Datum::Null, |own| own.apply(Datum::text(text), &arena))
            {
                Datum::Error(why) => Err(Problem::invalid(format!("{}: {why}", field.name()))),
                value => Ok(Cell::new(value)),
            }
        };
        let key: Vec<_> = path.iter().zip(&table.key).map(value).collect::<Result<_, _>>()?;
        let mut read = Read {
            service,
            lane,
            shape: Shape { table, served, is_own },
            prefix: served::key(key.iter().map(Cell::get)),
            is_one: table.names_one_row(key.len()) && (is_own || !key.is_empty()),
            key,
            least: Vec::new(),
            min_version: 0,
            wait: Duration::from_millis(LONGEST_WAIT_MILLISECONDS as u64),
            falls_back: false,
            page: (Cursor::default(), PAGE_ROWS[0]),
        };
        parameters(query).try_for_each(|(name, value)| read.take(&name, &value)).map(|()| read)
    }

    fn take(&mut self, name: &str, value: &str) -> Result<(), Box<Problem>> {
        let wrong = |why: &str| Problem::invalid(format!("`{name}` {why}"));
        match name {
            "min_position" => {
                let least = value.parse().map(Least::Position).ok().or_else(|| value.parse().ok().map(Least::Seq));
                self.least.push(least.ok_or_else(|| wrong("must be a receipt's position, or an as_of_seq"))?);
            }
            "min_version" if self.is_one && self.shape.served.aggregate.is_some() => {
                self.min_version = number(name, value, 0..=i64::MAX)?
            }
            "min_version" => return Err(wrong("is for one row of an aggregate's table; use min_position")),
            "fallback" if value != "log" => return Err(wrong("must be `log`")),
            "fallback" if self.in_log().is_some() => self.falls_back = true,
            "fallback" => return Err(wrong("is for one row of an aggregate that has commands")),
            "generation" => {}
            "wait_ms" => self.wait = Duration::from_millis(number(name, value, 0..=LONGEST_WAIT_MILLISECONDS)? as u64),
            "limit" => self.page.1 = http::limit(value)?,
            "after" => self.page.0 = Cursor::parse(value).ok_or_else(|| wrong("must be the `next` of a page"))?,
            _ => return Err(http::no_parameter(name, &PARAMETERS.map(|own| own.0))),
        }
        Ok(())
    }

    /// The aggregate and its id, if the log can give this row.
    fn in_log(&self) -> Option<(usize, String)> {
        let commands = &self.lane.plan.service.commands;
        let aggregate =
            self.shape.served.aggregate.filter(|own| commands.iter().any(|command| command.aggregate == *own))?;
        let id = String::from_utf8_lossy(self.key.first()?.get().as_bytes()?);
        (!id.contains(char::is_control)).then(|| (aggregate, id.into()))
    }

    fn as_of(&self, shown: &Shown, time: i64) -> AsOf {
        let is_stale = health::now() - time > self.service.plan.service.stale_after.as_millis() as i64;
        AsOf { seq: shown.reached.seq, time, is_stale }
    }

    fn problem(&self, status: StatusCode, code: &str, detail: String, as_of: &AsOf) -> Box<Problem> {
        Problem::new(status, code, detail)
            .member("as_of_seq", as_of.seq)
            .member("as_of", as_of.time_text())
            .member("stale", as_of.is_stale)
    }

    fn one(&self, row: Option<&[Datum]>, as_of: &AsOf) -> Reply {
        let Shape { table, served, is_own } = self.shape;
        let body = match (row, served.default.as_ref().filter(|_| is_own)) {
            (Some(row), _) => self.shape.one(row),
            (None, Some(default)) => {
                let mut row: Vec<_> = default.iter().map(Cell::get).collect();
                table.key.iter().zip(&self.key).for_each(|(&column, value)| row[column] = value.get());
                self.shape.one(&row)
            }
            (None, None) => {
                return Err(self.problem(
                    StatusCode::NOT_FOUND,
                    "not_found",
                    format!("{} has no such row", table.name),
                    as_of,
                ));
            }
        };
        let response = http::json(StatusCode::OK, as_of.finish(body));
        Ok(match (served.aggregate, row) {
            (Some(_), Some([_, Datum::Int(version), ..])) => {
                http::with_header(response, header::ETAG, format!("\"{version}\""))
            }
            _ => response,
        })
    }

    fn is_reached(&self, reached: &Reached) -> Result<bool, Box<Problem>> {
        let has = |least: &Least| match least {
            Least::Position(Position { log, partition, seq }) => reached.has(log, *partition, *seq),
            Least::Seq(seq) => Some(reached.seq >= *seq),
        };
        let has_all = self.least.iter().try_fold(true, |has_all, least| Some(has_all & has(least)?));
        has_all.ok_or_else(|| Problem::invalid("`min_position` is a place in another log"))
    }

    fn verify_unbroken(&self, shown: &Shown, as_of: &AsOf) -> Result<(), Box<Problem>> {
        let has_break = |name: &&String| {
            shown.rows(Findings::Breaks as usize, &served::key([Datum::text(name)]), &[]).next().is_some()
        };
        self.shape.served.refuses_on_breaks_of.iter().find(has_break).map_or(Ok(()), |name| {
            let detail = format!("the reconciliation `{name}` has found a break in {}", self.shape.table.name);
            Err(self.problem(StatusCode::SERVICE_UNAVAILABLE, "break", detail, as_of))
        })
    }

    /// Whether the row may be missing because its view has left it out.
    fn has_failed(&self, shown: &Shown) -> bool {
        let Shape { table, .. } = self.shape;
        let types = table.key.iter().map(|&column| table.fields[column].data_type());
        let (view, key) =
            (served::key([Datum::text(&table.name)]), render::key(self.key.iter().map(Cell::get).zip(types)));
        shown.rows(Findings::Errors as usize, &view, &[]).enumerate().any(|(index, (_, error, _))| {
            index == SEARCHED_ERRORS
                || Unpack::new(error).nth(2).and_then(Datum::as_bytes) == key.as_deref().map(str::as_bytes)
        })
    }

    /// `None` while the tables lack what it waits for. `time` was taken before `shown`.
    fn try_tables(&self, shown: &Shown, time: i64) -> Result<Option<Response>, Box<Problem>> {
        let (Shape { table, served, .. }, as_of) = (self.shape, self.as_of(shown, time));
        let row = self.is_one.then(|| shown.rows(served.output, &self.prefix, &[]).next()).flatten();
        let row: Option<Vec<_>> = row.map(|(_, row, _)| Unpack::new(row).collect());
        let lacks_version =
            self.min_version > 0 && row.as_ref().is_none_or(|row| row[1] < Datum::Int(self.min_version));
        let is_too_stale = as_of.is_stale && served.refuses_when_stale;
        if !self.is_reached(&shown.reached)? || lacks_version || (is_too_stale && self.falls_back) {
            return Ok(None);
        }
        self.verify_unbroken(shown, &as_of)?;
        if is_too_stale {
            return Err(self.problem(
                StatusCode::SERVICE_UNAVAILABLE,
                "stale",
                format!("{} is stale", table.name),
                &as_of,
            ));
        }
        if self.is_one && row.is_none() && self.has_failed(shown) {
            let detail = format!("{} cannot compute this row; see foldline_errors", table.name);
            return Err(self.problem(StatusCode::INTERNAL_SERVER_ERROR, "uncomputable", detail, &as_of));
        }
        let page = || {
            http::json(StatusCode::OK, as_of.finish(self.shape.page(shown, &self.prefix, &self.page.0, self.page.1)))
        };
        Ok(Some(if self.is_one { self.one(row.as_deref(), &as_of)? } else { page() }))
    }

    /// `None` if not even the log has what it waits for, or if it has a row that is not wanted from there.
    async fn try_log(&self, (aggregate, id): (usize, String)) -> Result<Option<Response>, Box<Problem>> {
        let plan = self.lane.plan.clone();
        let (state, id, ends, time) = blocking(self.service, move |service| {
            let (started, time) = (service.started()?, health::now());
            let logs = started.logs.as_ref().ok_or_else(|| misdirected("query"))?;
            let ends =
                started.freshness.ends().ok_or_else(|| Problem::unavailable("failed", "the log does not answer"))?;
            let state = logs.with(logs.partition_of(&id), |log| Aggregates::new(&plan).load(log, aggregate, &id));
            Ok((state.map_err(|error| log_failed(&error))?, id, ends, time))
        })
        .await?;
        if state.fault.is_some() && self.falls_back {
            return Err(Problem::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "unfoldable",
                "the rules cannot fold this aggregate's events",
            ));
        }
        let row: Vec<_> = [Datum::text(&id), Datum::Int(state.version)]
            .into_iter()
            .chain(state.cells.iter().map(Cell::get))
            .collect();
        let is_answer =
            state.fault.is_none() && state.version >= self.min_version && (self.falls_back || !state.exists);
        let as_of = AsOf { seq: ends.seq, time, is_stale: false };
        (is_answer && self.is_reached(&ends)?).then(|| self.one(state.exists.then_some(&row[..]), &as_of)).transpose()
    }

    /// The samples follow the generation that serves. Another is as current only where it has come as far.
    fn current_at(&self, freshness: &Freshness) -> i64 {
        let time = freshness.current_at();
        if self.lane.seq() >= Some(freshness.current_seq()) || self.lane.tables.is_none() { time } else { 0 }
    }

    pub async fn answer(self) -> Reply {
        let (freshness, mut deadline) = (&self.service.started()?.freshness, None);
        let look = |tables: &served::Tables| {
            let time = self.current_at(freshness);
            tables.read().map_or(Ok(None), |shown| self.try_tables(&shown, time))
        };
        match &self.lane.tables {
            Some(tables) => loop {
                let changed = tables.changed.notified();
                if let Some(response) = look(tables)? {
                    return Ok(response);
                }
                if tokio::time::timeout_at(*deadline.get_or_insert_with(|| Instant::now() + self.wait), changed)
                    .await
                    .is_err()
                {
                    break;
                }
            },
            None if self.falls_back && self.shape.served.refuses_on_breaks_of.is_empty() => {}
            None => return Err(misdirected("query")),
        }
        let time = self.current_at(freshness);
        let judge = |shown: &Shown| {
            let as_of = self.as_of(shown, time);
            self.verify_unbroken(shown, &as_of).map(|()| as_of)
        };
        let as_of =
            self.lane.tables.as_ref().and_then(|tables| tables.read().map(|shown| judge(&shown))).transpose()?;
        // The version that is waited for may be one that has deleted the row.
        let may_be_deleted = |(aggregate, _): &(usize, String)| {
            self.min_version > 0
                && self.lane.plan.aggregates[*aggregate].events.iter().any(|event| event.rule.delete.is_some())
        };
        if let Some(place) = self.in_log().filter(|place| self.falls_back || may_be_deleted(place))
            && (as_of.is_some() || self.shape.served.refuses_on_breaks_of.is_empty())
            && let Some(response) = self.try_log(place).await?
        {
            return Ok(response);
        }
        if as_of.is_none() && self.least.is_empty() && self.min_version == 0 {
            return Err(Problem::unavailable("starting", "the tables have not caught up with their sources yet"));
        }
        let body = as_of.unwrap_or(AsOf { seq: 0, time: 0, is_stale: true }).finish(r#"{"status":"pending""#.into());
        Ok(http::with_header(http::json(StatusCode::ACCEPTED, body), header::RETRY_AFTER, "1"))
    }
}
