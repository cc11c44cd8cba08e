//! Lists, compares and switches generations. Whichever projector runs takes a switch over, so none is started here.

use foldline::generation::Diff;
use parking_lot::MutexGuard;
use serde::Deserialize;
use serde_json::{Value, json};

use super::input::Input;
use super::{Console, problem, refused, reply};
use crate::generations::{check_accepted, not_promoted};
use crate::http::{PAGE_ROWS, Problem, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    generation: String,
    #[serde(default)]
    accept: Vec<String>,
}

/// A comparison holds two more sets of tables, so there is one at a time.
fn enter<'a>(console: &'a Console, input: &Input) -> Result<(Choice, MutexGuard<'a, ()>), Box<Problem>> {
    let choice: Choice = input.body()?;
    check_accepted(&choice.accept).map_err(Problem::invalid)?;
    let busy = || Problem::unavailable("busy", "another comparison or switch is under way");
    Ok((choice, console.gate.try_lock().ok_or_else(busy)?))
}

/// With the first obstacles of each kind, those that are not accepted first. The evidence has all.
fn shown(mut diff: Diff) -> Value {
    let (mut all, kind) = (std::mem::take(&mut diff.obstacles), |name: &str| name.split(':').next().map(String::from));
    all.sort_by_cached_key(|own| (kind(&own.name), own.is_accepted));
    let kinds = all.chunk_by(|left, right| kind(&left.name) == kind(&right.name)).map(|alike| {
        let first = &alike[..alike.len().min(PAGE_ROWS[0])];
        json!({ "kind": kind(&alike[0].name), "count": alike.len(), "first": first })
    });
    let mut body = json!(diff);
    body["obstacles"] = kinds.collect();
    body
}

pub(super) fn list(console: &Console, input: &Input) -> Reply {
    let ([], all) = (input.parameters([])?, &console.generations);
    reply(json!({ "generations": all.list().map_err(problem)?, "switches": all.switches().map_err(problem)? }))
}

pub(super) fn diff(console: &Console, input: &Input) -> Reply {
    let (Choice { generation, accept }, _gate) = enter(console, input)?;
    reply(shown(console.generations.diff(Some(&generation), &accept, None, &console.means, &|_| {}).map_err(problem)?))
}

pub(super) fn promote(console: &Console, input: &Input) -> Reply {
    let (Choice { generation, accept }, _gate) = enter(console, input)?;
    let diff = console.generations.promote(Some(&generation), &accept, &console.means, &|_| {}).map_err(problem)?;
    match not_promoted(&diff) {
        Some(why) => Err(refused(why).member("diff", shown(diff))),
        None => reply(json!({ "serving": generation })),
    }
}

/// The request names the generation that it leaves, or a repeat of it would undo one more promotion.
pub(super) fn roll_back(console: &Console, input: &Input) -> Reply {
    let (Choice { generation, accept }, _gate) = enter(console, input)?;
    match console.generations.serving_name().map_err(problem)? {
        serving if serving != generation => Err(refused(format!("{serving} serves, and not {generation:?}"))),
        _ => reply(json!({ "serving": console.generations.roll_back(&accept).map_err(problem)? })),
    }
}
