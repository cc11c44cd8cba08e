//! One aggregate's history, a page at a time.

use std::borrow::Cow;
use std::sync::Arc;

use clap::ValueEnum;
use foldline::Means;
use foldline::history::Historian;
use foldline_sources::SourceError;
use hyper::StatusCode;
use tokio::sync::Semaphore;

use super::Service;
use super::lanes::{Lane, failed};
use super::routes::{PAGE_ROWS, blocking, misdirected, number, parameters};
use super::rows::PAGE_BYTES;
use crate::history::{AsOf, Clock, as_json, find_aggregate, findings_as_json};
use crate::http::{self, Problem, Reply};

/// A source without an index is read whole, so few may be under way.
static PLACES: Semaphore = Semaphore::const_new(2);

pub(super) const PARAMETERS: [(&str, &str); 5] = [
    ("as_of", "A version, or a time."),
    ("by", "Which time that is: `business`, the default, or `recorded`."),
    ("limit", "Events in a page. The default is 100, and the limit 1000."),
    ("after", "The `next` of the page before, which is a version."),
    super::reads::GENERATION,
];

pub(super) async fn answer(
    service: &Arc<Service>,
    lane: Arc<Lane>,
    path: &[Cow<'_, str>],
    query: Option<&str>,
) -> Reply {
    let (mut as_of, mut after, mut limit) = (AsOf::default(), None, PAGE_ROWS[0]);
    for (name, value) in parameters(query) {
        match &*name {
            "as_of" => as_of.as_of = Some(value.into()),
            "by" => {
                as_of.by = Some(
                    Clock::from_str(&value, false)
                        .map_err(|_| Problem::invalid("`by` must be `business` or `recorded`"))?,
                )
            }
            "after" => after = Some(number(&name, &value, i64::MIN..=i64::MAX)?),
            "limit" => limit = number(&name, &value, 1..=PAGE_ROWS[1] as i64)? as usize,
            "generation" => {}
            _ => {
                return Err(Problem::invalid(format!(
                    "`{name}` is not a parameter; there are: {}",
                    PARAMETERS.map(|own| own.0).join(", ")
                )));
            }
        }
    }
    let aggregate =
        find_aggregate(&lane.plan, &path[0]).map_err(|why| Problem::new(StatusCode::NOT_FOUND, "not_found", why))?;
    let (id, cut) = (path[1].to_string(), as_of.cut().map_err(Problem::invalid)?);
    lane.tables.as_ref().ok_or_else(|| misdirected("query"))?;
    let place = PLACES.acquire().await;
    let work = move |service: &Service| {
        let (generation, _place) = (
            lane.generation.as_ref().ok_or_else(|| Problem::unavailable("starting", "the service is starting"))?,
            place,
        );
        let historian = match lane.historian.get() {
            Some(known) => known,
            None => Historian::new(generation)
                .map(|new| lane.historian.get_or_init(|| new))
                .map_err(|error| failed(&error))?,
        };
        let history = historian
            .ask(aggregate, &id, cut, Means { workers: 1, last_resort: None, ..service.lanes.means.clone() })
            .map_err(|error| match error {
                foldline::Error::Source(SourceError::Mismatch { problem, .. }) if cut.is_some() => {
                    Problem::invalid(problem.message)
                }
                other => failed(&other),
            })?;
        let (mut events, mut bytes, mut last, mut next) = (Vec::new(), 0, None, None);
        let each = history.each(after, |moment| {
            next = last.filter(|_| events.len() == limit || bytes > PAGE_BYTES);
            if next.is_none() {
                (bytes, last) = (bytes + events.push_mut(as_json(&moment)).len(), Some(moment.version));
            }
            next.is_none()
        });
        each.map_err(|error| failed(&error))?;
        if events.is_empty() && !history.has_findings && after.is_none() && cut.is_none() {
            return Err(Problem::new(StatusCode::NOT_FOUND, "not_found", "that aggregate has no event"));
        }
        let body = format!(
            r#"{{"events":[{}],"next":{},{}}}"#,
            events.join(","),
            serde_json::json!(next),
            findings_as_json(&history)
        );
        Ok(http::json(StatusCode::OK, body))
    };
    blocking(service, work).await
}
