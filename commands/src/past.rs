//! The events that aggregates had before their log began, from the compacted archives in front of it.
//!
//! They may come twice and in any order, so they go through the same sequencing as for the tables.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldline_operators::decode::Pass;
use foldline_operators::parcel::Delivery;
use foldline_operators::solo::Solo;
use foldline_plan::Plan;
use foldline_sources::SourceError;
use foldline_sources::compacted::Compacted;
use foldline_sources::files::FilesSource;
use foldline_stores::Patience;
use foldline_stores::log::LogError;

use crate::State;

/// How often the archives are looked at for files that have come since they were compacted.
const SURVEY: Duration = Duration::from_secs(60);
/// The records of this many aggregates are held at one time.
const AT_ONCE: usize = 256;

pub(crate) struct Past {
    plan: Arc<Plan>,
    aggregate: usize,
    solo: Solo,
    /// Each with its source and when it was last looked at, once that has been done.
    archives: Vec<(usize, Option<(FilesSource, Instant)>)>,
}

fn failed(error: SourceError) -> LogError {
    LogError::Failed { log: "the events from before the log".into(), cause: error.to_string(), may_pass: false }
}

fn compacted<'a>(
    plan: &Plan,
    (source, known): &'a mut (usize, Option<(FilesSource, Instant)>),
) -> Result<&'a mut Compacted, SourceError> {
    let (mut files, surveyed) = match known.take() {
        Some((files, surveyed)) => (files, Some(surveyed).filter(|time| time.elapsed() < SURVEY)),
        None => (
            FilesSource::of(&plan.sources[*source], false, &Patience::default())?
                .expect("only files come before a log"),
            None,
        ),
    };
    let surveyed = surveyed.map_or_else(|| files.verify_compacted().map(|()| Instant::now()), Ok)?;
    Ok(known.insert((files, surveyed)).0.compacted())
}

impl Past {
    /// `None` if the aggregate reads only its log.
    pub fn of(plan: &Arc<Plan>, aggregate: usize) -> Option<Past> {
        let (_, before @ [_, ..]) = plan.aggregates[aggregate].sources.split_last()? else { return None };
        Some(Past {
            plan: plan.clone(),
            aggregate,
            solo: Solo::new(plan),
            archives: before.iter().map(|&source| (source, None)).collect(),
        })
    }

    /// Fails unless all of its files are compacted.
    pub fn verify(&mut self) -> Result<(), LogError> {
        self.archives.iter_mut().try_for_each(|archive| compacted(&self.plan, archive).map(drop)).map_err(failed)
    }

    /// Each state is the initial one, and comes with its aggregate's id.
    pub fn load(&mut self, states: &mut [(&str, &mut State)]) -> Result<(), LogError> {
        for states in states.chunks_mut(AT_ONCE) {
            let find = |archive: &mut (usize, _)| {
                let ids = states.iter().map(|own| own.0).collect();
                compacted(&self.plan, archive)?.find(ids).map(|found| (archive.0, found.into_iter()))
            };
            let mut found = self.archives.iter_mut().map(find).collect::<Result<Vec<_>, _>>().map_err(failed)?;
            for (id, state) in states {
                self.solo.reset();
                for (source, found) in &mut found {
                    let pass = Pass { source: *source, aggregates: vec![self.aggregate], delivery: Delivery::Later };
                    for records in found.next().into_iter().flatten() {
                        let origin = records.origin.clone();
                        self.solo
                            .deliver(&pass, records)
                            .map_err(|problem| failed(SourceError::mismatch(&origin, problem)))?;
                    }
                }
                self.settle(id, state);
            }
        }
        Ok(())
    }

    fn settle(&mut self, id: &str, state: &mut State) {
        let standing = self.solo.standing(self.aggregate, id);
        (state.version, state.floor, state.exists) = (standing.next - 1, standing.next - 1, standing.cells.is_some());
        state.cells = standing.cells.unwrap_or(std::mem::take(&mut state.cells));
        if standing.parked > 0 || standing.has_poison {
            state.fault = Some(format!("its archive lacks a sound event at version {}", standing.next));
        }
    }
}
