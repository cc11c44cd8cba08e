//! What the write side counts. Clones share their counts.

use std::sync::atomic::AtomicU64;

use foldline_stores::log::outbox::Backlog;
use foldline_stores::log::{Event, Snapshot};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::answer::ACCEPTED;

/// About what a row has beside its texts.
const NUMBER_BYTES: usize = 32;

#[derive(Clone)]
pub struct Meters {
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
    accepted: Counter,
    pub(crate) conflicts: Counter,
    pub(crate) retried: Counter,
    pub(crate) exhausted: Counter,
    pub(crate) append_seconds: Histogram,
    pub(crate) load_seconds: Histogram,
    pub(crate) published: Counter,
    event_bytes: Counter,
    snapshot_bytes: Counter,
    outbox: [Gauge<f64, AtomicU64>; 4],
}

impl Default for Meters {
    fn default() -> Meters {
        let (outcomes, times) = (Family::default(), || Histogram::new(exponential_buckets(0.000_125, 2.0, 16)));
        let accepted = Counter::clone(&outcomes.get_or_create(&[("outcome", ACCEPTED)]));
        Meters {
            outcomes,
            accepted,
            conflicts: Counter::default(),
            retried: Counter::default(),
            exhausted: Counter::default(),
            append_seconds: times(),
            load_seconds: times(),
            published: Counter::default(),
            event_bytes: Counter::default(),
            snapshot_bytes: Counter::default(),
            outbox: Default::default(),
        }
    }
}

impl Meters {
    pub(crate) fn count(&self, outcome: &'static str) {
        if outcome == ACCEPTED {
            self.accepted.inc()
        } else {
            self.outcomes.get_or_create(&[("outcome", outcome)]).inc()
        };
    }

    pub(crate) fn note_events(&self, events: &[Event]) {
        let bytes = |Event { stream, id, event_type, payload, metadata, .. }: &Event| {
            NUMBER_BYTES
                + [&*stream.kind, &stream.id, id, event_type, payload, &metadata.command_id]
                    .map(str::len)
                    .iter()
                    .sum::<usize>()
        };
        self.event_bytes.inc_by(events.iter().map(bytes).sum::<usize>() as u64);
    }

    pub(crate) fn note_snapshot(&self, Snapshot { stream, fingerprint, state, .. }: &Snapshot) {
        self.snapshot_bytes
            .inc_by((NUMBER_BYTES + stream.kind.len() + stream.id.len() + fingerprint.len() + state.len()) as u64);
    }

    pub fn note_backlog(&self, backlog: &Backlog) {
        let values = [backlog.events as f64, backlog.oldest_seconds, backlog.dead as f64, backlog.held as f64];
        self.outbox.iter().zip(values).for_each(|(gauge, value)| _ = gauge.set(value));
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("commands", "Commands answered, by their outcome", self.outcomes.clone());
        for (name, help, counter) in [
            ("conflicts", "Commands decided again because another writer came first", &self.conflicts),
            ("retried_commands", "Commands that succeeded after a conflict", &self.retried),
            ("exhausted_commands", "Commands that met a conflict at every attempt", &self.exhausted),
            ("event_bytes", "Bytes of the events appended, without indexes", &self.event_bytes),
            ("snapshot_bytes", "Bytes of the snapshots taken", &self.snapshot_bytes),
            ("outbox_published", "Events that the brokers have confirmed to this relay", &self.published),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("append_seconds", "The commit of one group of commands", self.append_seconds.clone());
        registry.register("load_seconds", "Loading the aggregates that one group lacks", self.load_seconds.clone());
        let gauges = [
            ("outbox_backlog", "Events that have not been published"),
            ("outbox_oldest_seconds", "The age of the oldest of them"),
            ("outbox_dead_letters", "Events that the brokers keep refusing"),
            ("outbox_held", "Events that wait behind a dead letter"),
        ];
        gauges
            .into_iter()
            .zip(&self.outbox)
            .for_each(|((name, help), gauge)| registry.register(name, help, gauge.clone()));
    }
}
