//! A run as its caller sees it. One that serves goes on with the next generation when another is promoted.

use std::sync::Arc;

use foldline_operators::decode::Lens;
use foldline_plan::Plan;
use foldline_plan::purpose::Purpose;
use foldline_sources::Connector;
use foldline_stores::Patience;
use parking_lot::Mutex;

use crate::catch_up::Progress;
use crate::cluster::{self, Team};
use crate::generation::{Generation, Generations};
use crate::health::Health;
use crate::outlets::Capture;
use crate::role::Role;
use crate::served::Tables;
use crate::{Error, Means, Summary};

pub struct Run {
    /// Of the process's own file.
    pub(crate) plan: Arc<Plan>,
    pub(crate) means: Means,
    pub(crate) role: Role,
    /// Whether it follows the sources.
    pub(crate) follows: bool,
    /// Without one, it is whichever serves.
    pub(crate) generation: Option<Generation>,
    pub(crate) tables: Option<Arc<Tables>>,
    pub(crate) health: Arc<Health>,
    pub(crate) rate: Option<u64>,
    /// If it is about one aggregate: that one's position in the plan, and which records count.
    pub(crate) focus: Option<(usize, Lens)>,
    /// Gets all tables whole.
    pub(crate) capture: Option<Capture>,
    /// Takes the place of the first source.
    pub(crate) supply: Mutex<Option<Box<dyn Connector>>>,
}

/// Reads the sources to their present end, and publishes the tables. With `checkpoints` set, it resumes.
/// Nothing is published unless every source was read whole and every sink holds its data.
pub fn replay(plan: Plan, workers: usize, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
    Run::replaying(plan, workers).execute(report)
}

impl Run {
    pub(crate) fn new(plan: Arc<Plan>, means: Means, role: Role, patience: Patience) -> Run {
        let (follows, health) = (
            patience.is_endless() && matches!(role, Role::Projector { .. }),
            Arc::new(Health::new(&plan.name, patience)),
        );
        let (generation, tables, rate, focus, capture, supply) = Default::default();
        Run { plan, means, role, follows, generation, tables, health, rate, focus, capture, supply }
    }

    pub fn replaying(plan: impl Into<Arc<Plan>>, means: impl Into<Means>) -> Run {
        let plan: Arc<Plan> = plan.into();
        let role = match plan.options.purpose {
            Purpose::Trial { .. } => Role::Apart { is_guided: true },
            _ => Role::Projector { is_rebuild: false, only_from: None },
        };
        Run::new(plan, means.into(), role, Patience::default())
    }

    /// Goes on until its health's patience is told to stop.
    pub fn following(plan: impl Into<Arc<Plan>>, means: impl Into<Means>) -> Run {
        Run::new(plan.into(), means.into(), Role::Projector { is_rebuild: false, only_from: None }, Patience::endless())
    }

    /// Keeps one generation's `tables` current. Unless it `commits`, it starts at another run's checkpoint and writes nothing.
    pub fn serving(self, generation: &Generation, tables: Option<Arc<Tables>>, commits: bool) -> Run {
        Run {
            generation: Some(generation.clone()),
            tables,
            role: if commits { self.role } else { Role::Onlooker },
            ..self
        }
    }

    /// Whether to make the tables anew from the sources and the repairs, in the order in which those were read.
    pub fn rebuilding(mut self, rebuilds: bool) -> Run {
        if let Role::Projector { is_rebuild, .. } = &mut self.role {
            *is_rebuild = rebuilds;
        }
        self
    }

    /// Reads `source` in the place of the plan's first, and makes no checkpoint.
    pub fn reading(self, source: Box<dyn Connector>) -> Run {
        Run { supply: Some(source).into(), role: Role::Apart { is_guided: false }, ..self }
    }

    pub fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    /// With `has_switched`, the run follows a switch.
    fn resolve(&mut self, has_switched: bool) -> Result<Generation, Error> {
        let all = Generations::open(&self.plan, &self.health.patience)?;
        match (&self.generation, &mut self.role) {
            (Some(generation), _) => Ok(generation.clone()),
            (_, Role::Candidate { rebuild, serving }) => {
                let (generation, folder) = all.candidate(rebuild, &*self.means.budget(&self.plan)?)?;
                tracing::info!(generation = generation.name, "building");
                *serving = Some(folder.into());
                Ok(generation)
            }
            _ if has_switched => all.successor(),
            (_, Role::Projector { is_rebuild: false, .. }) => all.serving(),
            _ => all.serving_as(&self.plan),
        }
    }

    pub fn execute(mut self, report: &dyn Fn(Progress)) -> Result<Summary, Error> {
        let (mut has_switched, patience) = (false, &self.health.patience.clone());
        loop {
            let muster =
                |cluster| Team::muster(cluster, &self.means, self.role.name(self.follows), &self.plan, patience);
            let team = self
                .means
                .cluster
                .as_ref()
                .filter(|cluster| cluster.hosts.len() > 1 || cluster.process > 0)
                .map(muster)
                .transpose()?;
            let (summary, is_followed) = match &team {
                Some(team) if team.cluster.process > 0 => {
                    let (sent, is_followed) = cluster::follow(team, &self.plan, &self.means, &self.health);
                    (Summary::of_follower(sent), is_followed)
                }
                _ => {
                    let outcome =
                        self.resolve(has_switched).and_then(|generation| self.session(&generation, &team, report));
                    let (summary, is_retired) =
                        outcome.inspect_err(|error| _ = team.as_ref().inspect(|team| team.fail(error)))?;
                    let is_followed = is_retired && self.generation.is_none() && !patience.is_told_to_stop();
                    (Summary { exchanged_bytes: team.map(|team| team.dissolve(is_followed)), ..summary }, is_followed)
                }
            };
            if !is_followed {
                return Ok(summary);
            }
            tracing::info!("another generation serves now; going on with that one");
            self.health.begin_again();
            (self, has_switched) = (self.rebuilding(false), true);
        }
    }
}
