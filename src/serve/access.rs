//! Who may call: bearer tokens, and the defences against pages in a browser.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use foldline::Plan;
use foldline_commands::saga::runner_token;
use foldline_plan::service::Scope;
use foldline_plan::source::Medium;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use sha2::{Digest, Sha256};

use crate::http::Problem;

pub struct Caller {
    /// `None` where there are no tokens.
    pub actor: Option<String>,
    scopes: Vec<Scope>,
}

impl Caller {
    /// Why it may not, if it may not.
    pub fn lacks(&self, scope: Scope) -> Option<String> {
        let name = Scope::NAMED.iter().find(|named| named.1 == scope).map_or("", |named| named.0);
        (!self.scopes.iter().any(|own| *own == scope || *own == Scope::Admin))
            .then(|| format!("this needs a token with the scope `{name}`"))
    }

    pub fn needs(&self, scope: Scope) -> Result<(), Box<Problem>> {
        self.lacks(scope).map_or(Ok(()), |why| Err(Problem::new(StatusCode::FORBIDDEN, "denied", why)))
    }
}

pub struct Access {
    /// By the token's digest, so that the time of a look-up says nothing about a token.
    callers: HashMap<[u8; 32], Caller>,
    anyone: Option<Caller>,
    /// The digest of the runners' token, where they need a writer in another process.
    runner: Option<[u8; 32]>,
    /// Whether all that protects it is that it listens on loopback.
    is_local: bool,
}

fn is_loopback(host: &str) -> bool {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if !port.contains(']') => name,
        _ => host,
    };
    name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The digest of a request's token.
fn bearer(headers: &HeaderMap) -> Option<[u8; 32]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(token.trim()).into())
}

impl Access {
    pub fn new(plan: &Plan, address: SocketAddr, allows_anyone: bool) -> Result<Access, String> {
        let tokens = &plan.service.tokens;
        let is_local = tokens.is_empty() && !allows_anyone;
        if is_local && !address.ip().to_canonical().is_loopback() {
            return Err(format!(
                "{address} is not a loopback address, and anyone who reaches it could send commands and read every table\n  \
                 hint: declare [[service.tokens]], or pass --allow-unauthenticated if something in front of it checks callers"
            ));
        }
        let callers = tokens.iter().map(|token| {
            (
                Sha256::digest(&token.secret).into(),
                Caller { actor: Some(token.actor.clone()), scopes: token.scopes.clone() },
            )
        });
        let anyone = tokens.is_empty().then(|| Caller { actor: None, scopes: vec![Scope::Admin] });
        let has_owners = plan.service.log.is_some_and(|log| matches!(plan.sources[log].medium, Medium::Kafka(_)));
        let runner = (has_owners && !plan.service.sagas.is_empty()).then(|| Sha256::digest(runner_token(plan)).into());
        Ok(Access { callers: callers.collect(), anyone, runner, is_local })
    }

    pub fn is_runner(&self, headers: &HeaderMap) -> bool {
        self.runner.is_some() && self.runner == bearer(headers) && self.check_origin(&Method::POST, headers).is_ok()
    }

    fn check_origin(&self, method: &Method, headers: &HeaderMap) -> Result<(), Box<Problem>> {
        let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
        let refuse = |why| Err(Problem::new(StatusCode::FORBIDDEN, "denied", why));
        let host = text(header::HOST);
        // A page can have its own name resolve to loopback, which makes this service its origin.
        if self.is_local && host.is_some_and(|host| !is_loopback(host)) {
            return refuse("without tokens, the Host must be localhost or a loopback address");
        }
        if method == Method::POST {
            let is_foreign = match headers.get("sec-fetch-site") {
                Some(site) => site != "same-origin" && site != "none",
                None => text(header::ORIGIN)
                    .is_some_and(|origin| origin.split_once("://").is_none_or(|own| Some(own.1) != host)),
            };
            if is_foreign {
                return refuse("a page of another origin may not send commands");
            }
        }
        Ok(())
    }

    pub fn caller(&self, method: &Method, headers: &HeaderMap) -> Result<&Caller, Box<Problem>> {
        self.check_origin(method, headers)?;
        let known = || self.callers.get(&bearer(headers)?);
        self.anyone.as_ref().or_else(known).ok_or_else(|| {
            let problem = Problem::new(StatusCode::UNAUTHORIZED, "unauthenticated", "this needs a valid bearer token");
            problem.header(header::WWW_AUTHENTICATE, "Bearer")
        })
    }
}
