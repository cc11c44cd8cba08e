//! Rules that are written in Rust. They see the declared columns and fields as their own types, through serde.

mod read;
mod write;

use std::cell::Cell;
use std::sync::{PoisonError, RwLock};

use arrow::datatypes::DataType;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::guard::guarded;
use crate::{Arena, Datum};

/// What is known of an event or a command beside its fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Envelope<'a> {
    pub aggregate_id: &'a str,
    /// An event's own. For a command, that of its aggregate before it.
    pub version: i64,
    /// In microseconds since 1970.
    pub occurred_at: Option<i64>,
}

/// Turns an aggregate's state and its next event into its next state.
///
/// It must depend on nothing else: no clock, no random number, no I/O, and not on the order of a `HashMap`.
pub trait Fold: 'static {
    /// A struct with a field for each state column that it uses.
    type State: Serialize + DeserializeOwned;
    /// An enum with a variant for each type of event.
    type Event: DeserializeOwned;

    /// An error or a panic makes the event poison, and leaves the state as it was.
    fn apply(state: &mut Self::State, event: Self::Event, envelope: Envelope) -> Result<(), String>;
}

/// Turns an aggregate's state and a command into events. It may be asked more than once for one command.
pub trait Decider: 'static {
    type State: DeserializeOwned;
    /// A struct of the command's fields.
    type Command: DeserializeOwned;
    type Event: Serialize;

    /// An error refuses the command with that message.
    fn decide(state: Self::State, command: Self::Command, envelope: Envelope) -> Result<Vec<Self::Event>, String>;
}

/// A struct with its type.
pub type Typed<'a> = (Datum<'a>, &'a DataType);

pub struct Call<'a> {
    /// The aggregate's id, the version and the time.
    pub envelope: [Datum<'a>; 3],
    pub state: Typed<'a>,
    /// An event's payload, or a command's fields.
    pub input: Typed<'a>,
    pub arena: &'a Arena,
}

impl Call<'_> {
    fn envelope(&self) -> Envelope<'_> {
        let [id, version, time] = self.envelope;
        Envelope {
            aggregate_id: id.as_bytes().and_then(|id| std::str::from_utf8(id).ok()).unwrap_or_default(),
            version: version.as_exact().unwrap_or(0) as i64,
            occurred_at: time.as_exact().map(|time| time as i64),
        }
    }
}

/// The types of event that can be emitted, each with its fields as a struct.
pub type Events = [(String, DataType)];
/// Each with its position among those.
pub type Emitted<'a> = Vec<(usize, Datum<'a>)>;

#[derive(Clone, Copy, Debug)]
pub enum Code {
    /// Also gets the event's type, and gives the state.
    Fold(for<'a> fn(&Call<'a>, &str) -> Result<Datum<'a>, String>),
    Decider(for<'a> fn(&Call<'a>, &'a Events) -> Result<Emitted<'a>, String>),
}

#[derive(Clone, Debug)]
pub struct Registered {
    /// As in `book@2`.
    pub name: String,
    pub code: Code,
    /// Fails if its state cannot be read from this one.
    pub verify: fn(Typed) -> Result<(), String>,
}

static REGISTRY: RwLock<Vec<Registered>> = RwLock::new(Vec::new());

pub fn registered() -> Vec<Registered> {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone()
}

fn register<State: DeserializeOwned>(name: &str, version: u32, code: Code) {
    let (name, mut all) = (format!("{name}@{version}"), REGISTRY.write().unwrap_or_else(PoisonError::into_inner));
    let is_twin =
        |own: &Registered| own.name == name && std::mem::discriminant(&own.code) == std::mem::discriminant(&code);
    assert!(!all.iter().any(is_twin), "{name} is registered twice");
    all.push(Registered { name, code, verify: |state| read::value::<State>(state).map(drop) });
}

fn contained<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    guarded(work).unwrap_or_else(|panic| Err(format!("it has panicked: {panic}")))
}

/// Lets a pipeline file say `fold = "NAME@VERSION"`. Raise the version whenever it would fold a past event in another way.
///
/// # Panics
/// If there is a fold with that name and version already.
pub fn register_fold<F: Fold>(name: &str, version: u32) {
    fn apply<'a, F: Fold>(call: &Call<'a>, event_type: &str) -> Result<Datum<'a>, String> {
        contained(|| {
            let mut state = read::value(call.state).map_err(|why| format!("its state: {why}"))?;
            F::apply(&mut state, read::variant(event_type, call.input)?, call.envelope())?;
            write::over(&state, call.state, call.arena).map_err(|why| format!("its state: {why}"))
        })
    }
    register::<F::State>(name, version, Code::Fold(apply::<F>));
}

/// Lets a command say `decide = "NAME@VERSION"`.
///
/// # Panics
/// If there is a decider with that name and version already.
pub fn register_decider<D: Decider>(name: &str, version: u32) {
    fn decide<'a, D: Decider>(call: &Call<'a>, events: &'a Events) -> Result<Emitted<'a>, String> {
        contained(|| {
            let state = read::value(call.state).map_err(|why| format!("its state: {why}"))?;
            let emit = |event: D::Event| {
                let chosen = Cell::new(0);
                write::variant(&event, events, &chosen, call.arena).map(|payload| (chosen.get(), payload))
            };
            D::decide(state, read::value(call.input)?, call.envelope())?.into_iter().map(emit).collect()
        })
    }
    register::<D::State>(name, version, Code::Decider(decide::<D>));
}
