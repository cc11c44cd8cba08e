//! One aggregate's history, a page at a time.

use std::borrow::Cow;
use std::sync::Arc;

use clap::ValueEnum;
use foldline::Means;
use foldline::history::Historian;
use foldline_sources::SourceError;
use hyper::StatusCode;
use tokio::sync::Semaphore;

use super::lanes::failed;
use crate::http::{self, PAGE_BYTES, PAGE_ROWS, Problem, Reply, number, parameters};
use crate::timeline::{AsOf, Clock, as_json, find_aggregate, findings_as_json};

/// A source without an index is read whole, so few may be under way.
static PLACES: Semaphore = Semaphore::const_new(2);

pub(super) const PARAMETERS: [(&str, &str); 5] = [
    ("as_of", "A version, or a time."),
    ("by", "Which time that is: `business`, the default, or `recorded`."),
    ("limit", "Events in a page. The default is 100, and the limit 1000."),
    ("after", "The `next` of the page before, which is a version."),
    super::reads::GENERATION,
];

/// `path` is an aggregate and an id. `historian` may block.
pub async fn answer(
    historian: impl FnOnce() -> Result<Arc<Historian>, Box<Problem>> + Send + 'static,
    means: Means,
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
            "limit" => limit = http::limit(&value)?,
            "generation" => {}
            _ => return Err(http::no_parameter(&name, &PARAMETERS.map(|own| own.0))),
        }
    }
    let (aggregate, id, cut) = (path[0].to_string(), path[1].to_string(), as_of.cut().map_err(Problem::invalid)?);
    let place = PLACES.acquire().await;
    let work = move || {
        let (historian, _place) = (historian()?, place);
        let aggregate = find_aggregate(historian.plan(), &aggregate)
            .map_err(|why| Problem::new(StatusCode::NOT_FOUND, "not_found", why))?;
        let history =
            historian.ask(aggregate, &id, cut, Means { workers: 1, last_resort: None, ..means }).map_err(|error| {
                match error {
                    foldline::Error::Source(SourceError::Mismatch { problem, .. }) if cut.is_some() => {
                        Problem::invalid(problem.message)
                    }
                    other => failed(&other),
                }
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
    http::blocking(work).await
}
