//! The audit trail of a log in Kafka: one class after another, each in the order of its topic.

use foldline_stores::log::audit::{Filter, Page, Row, wrong_cursor};
use foldline_stores::log::{LogError, versioned};

use super::scan::unreadable;
use super::topic::Topic;

/// Gives `take` a class's rows from an offset on, each with the offset after it, for as long as it says so.
fn scan(topic: &Topic, class: &str, from: i64, take: &mut dyn FnMut(i64, Row) -> bool) -> Result<(), LogError> {
    let name = topic.of_audit(class);
    let Some(extent) = topic.extent(&name, false)? else { return Ok(()) };
    topic.scan(&name, 0, from.max(extent.first[0])..extent.next[0], &mut |offset, message| {
        let row = versioned::decode(message.value().unwrap_or_default());
        Ok(take(offset + 1, row.map_err(|why| unreadable(&name, 0, offset, "an audit row", &why))?))
    })
}

pub(super) fn page(topic: &Topic, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page, LogError> {
    let (classes, mut page) = (&topic.plan.service.audit, Page::default());
    let place = |after: &str| {
        let (class, offset) = after.split_once('.')?;
        Some((classes.iter().position(|own| own.0 == class)?, offset.parse().ok()?))
    };
    let (first, mut from) = after.map_or(Some((0, 0)), place).ok_or_else(wrong_cursor)?;
    for (class, _) in &classes[first..] {
        scan(topic, class, std::mem::take(&mut from), &mut |next, row| {
            if filter.takes(&row.values()) {
                page.rows.push(row);
            }
            page.next = (page.rows.len() >= limit).then(|| format!("{class}.{next}"));
            page.next.is_none()
        })?;
        if page.next.is_some() {
            break;
        }
    }
    Ok(page)
}

/// The time of a class's first row.
pub(super) fn oldest(topic: &Topic, class: &str) -> Result<Option<i64>, LogError> {
    let mut oldest = None;
    scan(topic, class, 0, &mut |_, row| oldest.replace(row.recorded_at).is_some()).map(|()| oldest)
}
