//! A pipeline's status as Prometheus reads it.

use std::fmt;

use foldline::health::{self, Distribution, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

#[derive(Debug)]
struct Metrics(Status);

fn age(since: Option<i64>) -> f64 {
    since.map_or(0.0, |since| (health::now() - since).max(0) as f64 / 1000.0)
}

/// One gauge for each value of `label`.
fn gauges<'a>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    label: &str,
    values: impl Iterator<Item = (&'a String, f64)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    values
        .into_iter()
        .try_for_each(|(text, value)| family.encode_family(&[(label, text.as_str())])?.encode_gauge(&value))
}

fn histogram(out: &mut DescriptorEncoder, name: &str, help: &str, times: &Distribution) -> fmt::Result {
    let seconds =
        |&(bound, count): &(u64, u64)| (if bound == u64::MAX { f64::MAX } else { bound as f64 / 1000.0 }, count);
    let buckets: Vec<_> = times.buckets.iter().map(seconds).collect();
    out.encode_descriptor(name, help, None, MetricType::Histogram)?.encode_histogram::<NoLabelSet>(
        times.sum / 1000.0,
        times.count,
        &buckets,
        None,
    )
}

impl Collector for Metrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let Status {
            ready,
            epoch,
            committed_at,
            counts,
            findings,
            sources,
            sinks,
            troubles,
            latency_ms,
            commit_ms,
            ..
        } = &self.0;
        for (name, help, value) in [
            ("deliveries", "Records read from the sources.", counts.deliveries),
            ("applied", "Events applied.", counts.applied),
            ("duplicates", "Deliveries that repeated an earlier one.", counts.duplicates),
            ("skipped", "Tombstones, and records that a filter dropped.", counts.skipped),
            ("commits", "Epochs committed.", *epoch),
        ] {
            out.encode_descriptor(name, help, None, MetricType::Counter)?
                .encode_counter::<NoLabelSet, _, f64>(&value, None)?;
        }
        for (name, help, value) in [
            ("ready", "1 if it has caught up and nothing is failing.", f64::from(*ready)),
            ("parked", "Events that wait behind a gap.", counts.parked as f64),
            ("rejects", "Rejected deliveries, resolved or not.", counts.rejected as f64),
            ("unresolved_rejects", "Rejects that are not resolved.", findings.unresolved_rejects as f64),
            ("errors", "Rows and groups that a view cannot compute.", findings.errors as f64),
            ("gaps", "Aggregates that wait for a version.", findings.gaps as f64),
            ("oldest_gap_seconds", "The age of the oldest gap.", age(findings.gaps_since)),
            (
                "last_commit_timestamp_seconds",
                "When the last epoch was committed.",
                committed_at.unwrap_or(0) as f64 / 1000.0,
            ),
        ] {
            out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        let (lags, breaks, out) = (sources.iter(), findings.breaks.iter(), &mut out);
        gauges(
            out,
            "lag_events",
            "Offsets that have not been read.",
            "source",
            lags.clone().map(|lag| (&lag.name, lag.events as f64)),
        )?;
        gauges(
            out,
            "lag_seconds",
            "While behind, the age of the last message read.",
            "source",
            lags.map(|lag| (&lag.name, age(lag.since))),
        )?;
        gauges(
            out,
            "breaks",
            "Differences found.",
            "reconciliation",
            breaks.clone().map(|each| (&each.name, each.count as f64)),
        )?;
        gauges(
            out,
            "break_alarms",
            "Breaks older than the grace.",
            "reconciliation",
            breaks.clone().map(|each| (&each.name, each.alarms as f64)),
        )?;
        gauges(
            out,
            "oldest_break_seconds",
            "The age of the oldest break.",
            "reconciliation",
            breaks.map(|each| (&each.name, age(each.since))),
        )?;
        gauges(
            out,
            "sink_lag_seconds",
            "The age of the oldest commit that a read store lacks.",
            "sink",
            sinks.iter().map(|each| (&each.name, age(each.since))),
        )?;
        gauges(
            out,
            "sink_shed",
            "1 while a read store makes way for the others.",
            "sink",
            sinks.iter().map(|each| (&each.name, each.is_shed.into())),
        )?;
        gauges(
            out,
            "failing_seconds",
            "For how long something has been failing.",
            "subject",
            troubles.iter().map(|each| (&each.subject, age(each.since))),
        )?;
        histogram(
            out,
            "event_to_table_seconds",
            "From a message's timestamp until the tables in memory hold it.",
            latency_ms,
        )?;
        histogram(out, "commit_seconds", "From the end of an epoch until all sinks hold it.", commit_ms)
    }
}

pub fn text(status: Status, register: &dyn Fn(&mut Registry)) -> String {
    let mut registry =
        Registry::with_prefix_and_labels("foldline", [("pipeline".into(), status.pipeline.clone().into())].into_iter());
    register(&mut registry);
    registry.register_collector(Box::new(Metrics(status)));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
    text
}
