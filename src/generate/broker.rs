//! What happens to events on their way: they are repeated, delayed, lost, forked and damaged.

use std::collections::{BTreeMap, VecDeque};

use super::dice::Dice;
use super::shop::{Event, OPEN_ORDERS};
use super::{Planted, Settings};

/// In events. Long enough for an order to have several more in the meantime.
const LONGEST_DELAY: u64 = 4 * OPEN_ORDERS;

pub(super) struct Broker {
    settings: Settings,
    dice: Dice,
    ready: VecDeque<Event>,
    /// By when they are due, then by the number of the delivery.
    delayed: BTreeMap<(u64, u64), Event>,
    now: u64,
}

impl Broker {
    pub fn new(settings: &Settings) -> Self {
        Broker {
            settings: settings.clone(),
            dice: Dice::new(settings.seed, "broker"),
            ready: VecDeque::new(),
            delayed: BTreeMap::new(),
            now: 0,
        }
    }

    pub fn publish(&mut self, mut event: Event, planted: &mut Planted) {
        let Settings { duplicates, late, lost, forked, malformed, .. } = self.settings;
        let Planted { events, deliveries, .. } = planted;
        *events += 1;
        self.now = *events;
        let happens = |dice: &mut Dice, rate: f64, count: &mut u64| dice.chance(rate).then(|| *count += 1).is_some();
        if happens(&mut self.dice, lost, &mut planted.lost) {
            return;
        }
        if happens(&mut self.dice, malformed, &mut planted.malformed) {
            event.payload.truncate(event.payload.len() / 2);
        }
        let delay =
            if happens(&mut self.dice, late, &mut planted.late) { 1 + self.dice.below(LONGEST_DELAY) } else { 0 };
        let twin = happens(&mut self.dice, duplicates, &mut planted.duplicates).then(|| event.clone());
        let rival = happens(&mut self.dice, forked, &mut planted.forked)
            .then(|| Event { id: self.dice.uuid(), ..event.clone() });
        for (copy, event) in [Some(event), twin, rival].into_iter().flatten().enumerate() {
            *deliveries += 1;
            match delay + if copy > 0 { 1 + self.dice.below(LONGEST_DELAY) } else { 0 } {
                0 => self.ready.push_back(event),
                delay => drop(self.delayed.insert((self.now + delay, *deliveries), event)),
            }
        }
    }

    pub fn next_due(&mut self) -> Option<Event> {
        self.ready
            .pop_front()
            .or_else(|| Some(self.delayed.first_entry().filter(|first| first.key().0 <= self.now)?.remove()))
    }

    pub fn drain(self) -> impl Iterator<Item = Event> {
        self.ready.into_iter().chain(self.delayed.into_values())
    }
}
