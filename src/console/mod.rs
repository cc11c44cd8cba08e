//! The console: a page that is in the binary, and the routes under `/console/api` that it calls.
//!
//! Those do what the commands of the same names do, with the same code. The page has its rates from `/status` and
//! `/metrics`, and its rows from `/tables`.

mod assets;
mod findings;
mod flow;
mod generations;
mod input;
mod sagas;

use std::sync::Arc;

use foldline::generation::{Generation, Generations};
use foldline::history::Historian;
use foldline::{Error, Means, Patience, Plan};
use foldline_commands::Logs;
use foldline_plan::service::Scope;
use hyper::{Method, StatusCode, header};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;

use self::input::Input;
use crate::http::{self, Problem, Reply, Request};
use crate::serve::{self, Access, history};

const ROOT: &str = "/console";
const CLOSED: &str = "the console is closed, since anyone who reaches this address could read events and change the \
                      pipeline; declare [[service.tokens]], or listen on a loopback address";

/// A checkpoint's findings and the open sagas are read whole, so few requests are worked on at a time.
static PLACES: Semaphore = Semaphore::const_new(3);

type Handler = fn(&Console, &Input) -> Reply;

const ROUTES: [(Method, &str, Scope, Handler); 16] = [
    (Method::GET, "flow", Scope::Read, flow::show),
    (Method::GET, "gaps", Scope::Admin, findings::gaps),
    (Method::GET, "breaks", Scope::Admin, findings::breaks),
    (Method::GET, "rejects", Scope::Admin, findings::rejects),
    (Method::GET, "reject", Scope::Admin, findings::reject),
    (Method::POST, "redrive", Scope::Admin, findings::redrive),
    (Method::POST, "dismiss", Scope::Admin, findings::dismiss),
    (Method::POST, "skip", Scope::Admin, findings::skip),
    (Method::GET, "generations", Scope::Admin, generations::list),
    (Method::POST, "diff", Scope::Admin, generations::diff),
    (Method::POST, "promote", Scope::Admin, generations::promote),
    (Method::POST, "rollback", Scope::Admin, generations::roll_back),
    (Method::GET, "sagas", Scope::Admin, sagas::list),
    (Method::GET, "saga", Scope::Admin, sagas::show),
    (Method::POST, "retry", Scope::Admin, sagas::retry),
    (Method::POST, "resolve", Scope::Admin, sagas::resolve),
];

pub struct Console {
    /// That of the process's own file.
    plan: Arc<Plan>,
    generations: Generations,
    means: Means,
    /// Whether this process answers reads of tables.
    has_tables: bool,
    serving: Mutex<Option<Generation>>,
    logs: Mutex<Option<Arc<Logs>>>,
    /// Held while generations are compared or switched.
    gate: Mutex<()>,
}

pub fn owns(path: &str) -> bool {
    path.strip_prefix(ROOT).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn reply(body: Value) -> Reply {
    Ok(http::json(StatusCode::OK, body.to_string()))
}

fn refused(why: impl Into<String>) -> Box<Problem> {
    Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "refused", why)
}

fn problem(error: Error) -> Box<Problem> {
    match error {
        Error::Refused { message, hint } => refused(message).member("hint", hint),
        Error::OutOfMemory { .. } => refused("this process has too little memory left for it; use the command line"),
        other => serve::failed(&other),
    }
}

impl Console {
    pub fn new(plan: &Arc<Plan>, means: &Means, has_tables: bool) -> Result<Arc<Console>, Error> {
        Ok(Arc::new(Console {
            plan: plan.clone(),
            generations: Generations::open(plan, &Patience::default())?,
            means: Means { workers: 1, ..crate::generations::yielding(means) },
            has_tables,
            serving: Mutex::default(),
            logs: Mutex::default(),
            gate: Mutex::default(),
        }))
    }

    /// Its rules are planned once for each switch.
    fn serving(&self) -> Result<Generation, Error> {
        let known = self.serving.lock().clone();
        match known {
            Some(known) if known.is_serving()? => Ok(known),
            _ => self.generations.serving().inspect(|new| *self.serving.lock() = Some(new.clone())),
        }
    }

    /// Without `access`, nobody gets more than the page itself.
    pub async fn answer(self: Arc<Self>, access: Option<&Access>, request: Request) -> Reply {
        let (head, body) = request.into_parts();
        let path = &head.uri.path()[ROOT.len()..];
        let Some(name) = path.strip_prefix("/api/") else { return assets::answer(&head.method, path) };
        let access = access.ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "closed", CLOSED))?;
        let caller = access.caller(&head.method, &head.headers)?;
        let response = if let Some(subject) = name.strip_prefix("history/").filter(|_| head.method == Method::GET) {
            caller.needs(Scope::Admin)?;
            let (aggregate, id) = subject.split_once('/').ok_or_else(http::no_route)?;
            let (path, means) = ([http::decode(aggregate)?, http::decode(id)?], self.means.clone());
            let historian = move || self.serving().and_then(|own| Historian::new(&own)).map(Arc::new).map_err(problem);
            history::answer(historian, means, &path, head.uri.query()).await
        } else {
            let (method, name, scope, handle) =
                ROUTES.into_iter().find(|own| own.1 == name).ok_or_else(http::no_route)?;
            if method != head.method {
                return Err(http::other_method(method.as_str()));
            }
            caller.needs(scope)?;
            let (input, place) = (Input::read(&head, body, caller).await?, PLACES.acquire().await);
            http::blocking(move || {
                let (reply, _place) = (handle(&self, &input), place);
                if method == Method::POST && reply.is_ok() {
                    tracing::info!(action = name, actor = input.actor, "done from the console");
                }
                reply
            })
            .await
        };
        Ok(http::with_header(response?, header::CACHE_CONTROL, "no-store"))
    }
}
