//! What a runner counts, and what its agenda shows.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use foldline_plan::Plan;
use foldline_stores::log;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::agenda::Agenda;
use super::fact::{Fact, Kind, Status};

type Labels = Vec<(&'static str, String)>;

const COUNTERS: [(&str, &str); 6] = [
    ("sagas_started", "Sagas and reactions that this runner has started"),
    ("sagas_completed", "Those that it has taken to their last step"),
    ("sagas_compensated", "Those that it has compensated"),
    ("saga_retries", "Attempts after the first"),
    ("saga_ambiguous_outcomes", "Attempts and look-ups that have left it open whether an effect took place"),
    ("saga_late_successes", "Steps that have succeeded after they were given up"),
];
const GAUGES: [(&str, &str); 5] = [
    ("sagas_in_flight", "Sagas and reactions that have not ended"),
    ("sagas_waiting", "Those that wait for a timer, a callback or a person"),
    ("sagas_compensating", "Those that are turning back"),
    ("sagas_stuck", "Those that are parked for a person"),
    ("sagas_held", "Reactions that wait for an earlier one of their aggregate"),
];

pub(super) struct Meters {
    families: [Family<Labels, Counter>; 6],
    /// For each saga.
    counters: Vec<[Counter; 6]>,
}

impl Meters {
    pub fn new(plan: &Plan) -> Meters {
        let families: [Family<Labels, Counter>; 6] = Default::default();
        let of =
            |name: &String| families.each_ref().map(|own| own.get_or_create(&vec![("saga", name.clone())]).clone());
        Meters { counters: plan.service.sagas.iter().map(|saga| of(&saga.name)).collect(), families }
    }

    pub fn count(&self, saga: usize, fact: &Fact) {
        let index = match fact.kind {
            Kind::Started => 0,
            Kind::Completed => 1,
            Kind::Compensated => 2,
            Kind::StepStarted | Kind::CompensationStarted if fact.note.attempt > Some(1) => 3,
            Kind::OutcomeUnknown => 4,
            Kind::SucceededLate => 5,
            _ => return,
        };
        self.counters[saga][index].inc();
    }

    pub fn register(&self, plan: &Plan, agenda: &Agenda, registry: &mut Registry) {
        let (mut counts, mut oldest) = (vec![[0; 5]; self.counters.len()], BTreeMap::new());
        for open in agenda.open().filter(|open| !open.status.has_ended()) {
            let is = [Status::Waiting, Status::Compensating, Status::Parked].map(|status| open.status == status);
            let own = counts[open.saga].iter_mut().zip([true, is[0], is[1], is[2], open.is_held]);
            own.for_each(|(count, is_counted)| *count += i64::from(is_counted));
            let since = oldest.entry((open.saga, open.step.unwrap_or_default())).or_insert(open.since);
            *since = open.since.min(*since);
        }
        let label = |saga: usize| ("saga", plan.service.sagas[saga].name.clone());
        for (index, (name, help)) in GAUGES.into_iter().enumerate() {
            let family = Family::<Labels, Gauge>::default();
            counts
                .iter()
                .enumerate()
                .for_each(|(saga, own)| _ = family.get_or_create(&vec![label(saga)]).set(own[index]));
            registry.register(name, help, family);
        }
        let ages = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for ((saga, step), since) in oldest {
            let labels = vec![label(saga), ("step", step.to_string())];
            ages.get_or_create(&labels).set((log::now() - since).max(0) as f64 / 1e6);
        }
        registry.register("saga_step_oldest_seconds", "For how long the oldest saga has been at each step", ages);
        COUNTERS
            .into_iter()
            .zip(&self.families)
            .for_each(|((name, help), own)| registry.register(name, help, own.clone()));
    }
}
