//! Since when each gap and break has been there, and which breaks have outlasted their grace.
//!
//! The dataflow has no clock, so these columns are added to its rows as an epoch is published.
//! A replay has no clock either: what it finds has no age, and is an alarm at once.

use std::collections::{BTreeSet, HashMap};

use foldline_model::row::Unpack;
use foldline_model::{Datum, Row};
use foldline_operators::saved::{self, Entry, Kind};
use foldline_plan::Plan;
use foldline_sinks::{Changes, Run};

use crate::health::{Breaks, Findings};

/// The first column of an identity. The others are an aggregate, its id and the missing version, or a reconciliation and a key.
pub(crate) const GAP: i64 = 0;
const BREAK: i64 = 1;

/// Microseconds since 1970, and whether it is an alarm.
type Age = (Option<i64>, bool);

struct Finding {
    age: Age,
    group: usize,
    /// Sorted, each with its copies.
    rows: Vec<(Row, isize)>,
}

/// The gaps, or the breaks of one reconciliation.
#[derive(Default)]
struct Group {
    name: String,
    grace: i64,
    /// Identities by their times: those that are not alarms, and those that are.
    by_age: [BTreeSet<(Option<i64>, Row)>; 2],
    rows: [i64; 2],
}

pub(crate) struct Ages {
    findings: HashMap<Row, Finding>,
    groups: Vec<Group>,
    /// What a checkpoint has of findings that the dataflow has yet to show.
    restored: HashMap<Row, Age>,
    unsaved: Option<Vec<u8>>,
}

pub(crate) fn load(entries: &[u8]) -> impl Iterator<Item = (Row, Age)> {
    saved::entries(entries).filter(|entry| entry.kind == Kind::Age).map(|entry| {
        let value = Row::new(entry.value);
        (Row::new(entry.key), (value.get(0).as_exact().map(|since| since as i64), value.get(1).is_true()))
    })
}

fn columns((since, is_alarm): Age, has_alarm: bool) -> Row {
    Row::pack([since.map_or(Datum::Null, Datum::Int)].into_iter().chain(has_alarm.then_some(Datum::Bool(is_alarm))))
}

impl Ages {
    /// `entries` are a checkpoint's, if the run makes any.
    pub fn new(plan: &Plan, entries: Option<&[u8]>) -> Ages {
        let breaks = plan.reconciliations.iter().map(|each| Group {
            name: each.name.clone(),
            grace: each.grace.as_micros().min(1 << 60) as i64,
            ..Group::default()
        });
        Ages {
            findings: HashMap::new(),
            groups: [Group::default()].into_iter().chain(breaks).collect(),
            restored: load(entries.unwrap_or_default()).collect(),
            unsaved: entries.map(|_| Vec::new()),
        }
    }

    fn save(&mut self, identity: &Row, age: Option<Age>) {
        let value = age.map(|age| columns(age, true)).unwrap_or_default();
        self.unsaved.iter_mut().for_each(|unsaved| Entry::new(Kind::Age, 0, identity, &value).write(unsaved));
    }

    /// Shows a finding's rows, or with `sign` -1 takes them back.
    fn show(&mut self, identity: &Row, finding: &Finding, sign: isize, runs: &mut [Run; 2]) {
        let (group, is_break, side) = (&mut self.groups[finding.group], finding.group > 0, usize::from(finding.age.1));
        let (place, suffix) = ((finding.age.0, identity.clone()), columns(finding.age, is_break));
        _ = if sign > 0 { group.by_age[side].insert(place) } else { group.by_age[side].remove(&place) };
        for (row, copies) in &finding.rows {
            group.rows[side] += (sign * copies) as i64;
            runs[usize::from(is_break)].push(&Row::concat(row, &suffix), sign * copies);
        }
    }

    /// Turns changes to the gaps and the breaks into those of their tables, whose keys are `keys`.
    pub fn update(&mut self, changes: [&Changes; 2], keys: [&[usize]; 2], now: Option<i64>) -> [Changes; 2] {
        let (mut runs, mut touched) = (keys.map(Run::new), HashMap::new());
        for (kind, changes, width) in [(GAP, changes[0], 3), (BREAK, changes[1], 2)] {
            for (row, copies) in changes.iter() {
                let identity = Row::pack([Datum::Int(kind)].into_iter().chain(Unpack::new(row).take(width)));
                let finding =
                    touched.entry(identity).or_insert_with_key(|identity| match self.findings.remove(identity) {
                        Some(finding) => {
                            self.show(identity, &finding, -1, &mut runs);
                            finding
                        }
                        None => {
                            let is_own = |group: &Group| identity.get(1) == Datum::text(&group.name);
                            let group = self.groups.iter().rposition(is_own).filter(|_| kind == BREAK).unwrap_or(0);
                            let age = self.restored.remove(identity).unwrap_or_else(|| {
                                let age = (now, now.is_none() || self.groups[group].grace == 0);
                                self.save(identity, Some(age));
                                age
                            });
                            Finding { age, group, rows: Vec::new() }
                        }
                    });
                match finding.rows.binary_search_by(|known| known.0[..].cmp(row)) {
                    Ok(position) => finding.rows[position].1 += copies,
                    Err(position) => finding.rows.insert(position, (Row::new(row), copies)),
                }
            }
        }
        for (identity, mut finding) in touched {
            finding.rows.retain(|row| row.1 != 0);
            if finding.rows.is_empty() {
                self.save(&identity, None);
            } else {
                self.show(&identity, &finding, 1, &mut runs);
                self.findings.insert(identity, finding);
            }
        }
        std::mem::take(&mut self.restored).into_keys().for_each(|healed| self.save(&healed, None));
        now.into_iter().for_each(|now| self.pass_time(now, &mut runs));
        let mut keys = keys.into_iter();
        runs.map(|run| Changes::merge(keys.next().unwrap_or_default(), [run]))
    }

    /// Gives an age to what has none, and makes an alarm of what has outlasted its grace.
    fn pass_time(&mut self, now: i64, runs: &mut [Run; 2]) {
        for group in 0..self.groups.len() {
            let Group { grace, by_age: [quiet, alarms], .. } = &self.groups[group];
            let due = quiet.iter().take_while(|(since, _)| since.is_none_or(|since| since + grace <= now));
            let due: Vec<_> = due
                .chain(alarms.iter().take_while(|(since, _)| since.is_none()))
                .map(|place| place.1.clone())
                .collect();
            let grace = *grace;
            for identity in due {
                let Some(mut finding) = self.findings.remove(&identity) else { continue };
                self.show(&identity, &finding, -1, runs);
                let since = finding.age.0.unwrap_or(now);
                finding.age = (Some(since), since + grace <= now);
                self.save(&identity, Some(finding.age));
                self.show(&identity, &finding, 1, runs);
                self.findings.insert(identity, finding);
            }
        }
    }

    /// When time alone will next change a row.
    pub fn next_change(&self) -> Option<i64> {
        let due = self.groups.iter().flat_map(|Group { grace, by_age: [quiet, alarms], .. }| {
            let ageless = alarms.first().filter(|first| first.0.is_none());
            quiet.first().into_iter().chain(ageless).map(move |(since, _)| since.map_or(0, |since| since + grace))
        });
        due.min()
    }

    pub fn take_unsaved(&mut self) -> Vec<u8> {
        self.unsaved.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Without the rejects and errors.
    pub fn findings(&self) -> Findings {
        let oldest =
            |group: &Group| group.by_age.iter().filter_map(|set| set.first()?.0).min().map(|since| since / 1000);
        let rows = |group: &Group| (group.rows[0] + group.rows[1]) as u64;
        let breaks = |group: &Group| Breaks {
            name: group.name.clone(),
            count: rows(group),
            alarms: group.rows[1] as u64,
            since: oldest(group),
        };
        Findings {
            gaps: rows(&self.groups[0]),
            gaps_since: oldest(&self.groups[0]),
            breaks: self.groups[1..].iter().map(breaks).collect(),
            ..Findings::default()
        }
    }

    /// One row of the gaps, or of the breaks, without its age.
    pub fn example(&self, of_breaks: bool) -> Option<&Row> {
        let groups = if of_breaks { &self.groups[1..] } else { &self.groups[..1] };
        let (_, identity) = groups.iter().flat_map(|group| group.by_age.iter().rev()).find_map(BTreeSet::first)?;
        Some(&self.findings.get(identity)?.rows.first()?.0)
    }
}
