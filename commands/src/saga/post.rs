//! Takes a runner's commands to the log: through this process's writers, or for Kafka to the process that has the partition.

use std::sync::Arc;
use std::time::Duration;

use foldline_plan::Plan;
use foldline_plan::service::Scope;
use serde::{Deserialize, Serialize};

use super::calls;
use super::request::Outcome;
use crate::input::digest_text;
use crate::{Call, Front, Logs, Reason, Refusal};

/// The route at which a writer takes them.
pub const ERRANDS: &str = "/commands";
const PATIENCE: Duration = Duration::from_secs(12);

/// What runners show one another. Only someone with the tokens of the scope `admin` can make it.
pub fn runner_token(plan: &Plan) -> String {
    let admins = plan.service.tokens.iter().filter(|token| token.scopes.contains(&Scope::Admin));
    let mut secrets: Vec<_> = admins.map(|token| token.secret.as_str()).collect();
    secrets.sort_unstable();
    digest_text(&[&["a runner of sagas"][..], &secrets].concat())
}

/// A command, by names, since the other process may have another pipeline file.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Errand {
    pub aggregate: String,
    pub command: String,
    pub id: String,
    pub actor: String,
    pub correlation_id: Option<String>,
    pub causation_id: Option<String>,
    pub idempotency_key: Option<String>,
    pub expected_version: Option<i64>,
    pub not_after: Option<i64>,
    pub body: String,
}

impl Errand {
    pub async fn carry_out(&self, plan: &Plan, front: &Front) -> Result<(), Refusal> {
        let mut commands = plan.service.commands.iter();
        let command =
            commands.position(|own| own.name == self.command && plan.aggregates[own.aggregate].name == self.aggregate);
        let call = Call {
            command: command.ok_or_else(|| Reason::Failed.because("the writer's pipeline file lacks the command"))?,
            aggregate_id: Some(&self.id),
            actor: Some(&self.actor),
            correlation_id: self.correlation_id.as_deref(),
            causation_id: self.causation_id.as_deref(),
            idempotency_key: self.idempotency_key.as_deref(),
            expected_version: self.expected_version,
            not_after: self.not_after,
            derives_ids: true,
            body: self.body.as_bytes(),
            ..Call::default()
        };
        front.submit(&call).await.map(drop)
    }
}

pub struct Post {
    pub(super) logs: Arc<Logs>,
    front: Option<Arc<Front>>,
    /// For http and for https.
    clients: [std::sync::OnceLock<Option<reqwest::Client>>; 2],
    token: String,
}

impl Post {
    /// Only a log in Kafka can do without a `front`.
    pub fn new(logs: &Arc<Logs>, front: Option<Arc<Front>>) -> Post {
        Post { logs: logs.clone(), front, clients: Default::default(), token: runner_token(&logs.plan) }
    }

    async fn forward(&self, url: &str, errand: &Errand) -> Result<(), Refusal> {
        let is_secure = url.starts_with("https:");
        let client = self.clients[usize::from(is_secure)]
            .get_or_init(|| foldline_stores::http::client(is_secure, true, Default::default()).ok());
        let client = client.as_ref().ok_or_else(|| Reason::Failed.because("there are no certificates to trust"))?;
        let request = client.post(format!("{url}{ERRANDS}")).bearer_auth(&self.token).timeout(PATIENCE);
        let exchange = async {
            let response = request.body(serde_json::to_vec(errand).unwrap_or_default()).send().await?;
            Ok((response.status(), response.bytes().await?))
        };
        match exchange.await.map_err(|error| calls::broken(&error, "the partition's writer")) {
            Ok((status, body)) => serde_json::from_slice(&body).unwrap_or_else(|_| {
                let is_turned_away = status.is_client_error();
                let reason = if is_turned_away { Reason::Failed } else { Reason::Unknown };
                Err(reason.because(format!("the partition's writer answered {status}")))
            }),
            Err(Outcome::Failed { reason, .. }) => Err(Reason::Failed.because(reason)),
            Err(_) => Err(Reason::Unknown.because("the partition's writer did not answer")),
        }
    }

    pub async fn send(&self, errand: &Errand) -> Result<(), Refusal> {
        let url = match &self.front {
            Some(front) => match errand.carry_out(&self.logs.plan, front).await {
                Err(Refusal { reason: Reason::Elsewhere { url, .. }, .. }) => Some(url),
                answer => return answer,
            },
            None => self.logs.writer_of(&errand.id),
        };
        let absent = || Reason::Failed.because("no process with the role `command` writes this partition of the log");
        self.forward(&url.ok_or_else(absent)?, errand).await
    }
}
