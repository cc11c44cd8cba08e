//! `foldline rebuild`, `diff`, `promote`, `rollback` and `generations`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Subcommand};
use foldline::generation::{Diff, Generations, Listed, Rebuild, Standing};
use foldline::{Error, Means, Patience, Run};
use foldline_stores::log::as_time;
use indicatif::HumanBytes;
use serde_json::json;

use crate::arguments::{Machine, PipelineFile, Spread, location};
use crate::report::{self, count, note, say, with_progress};
use crate::{CLEAN, FAILED, FINDINGS, Outcome, process};

#[derive(Args)]
pub struct Gate {
    #[command(flatten)]
    file: PipelineFile,
    /// The candidate [default: the last one with this file's rules, or else the last]
    generation: Option<String>,
    /// A difference or a finding that is known, by the name that `diff` gives it; a last * stands for any text
    #[arg(long, value_name = "NAME")]
    accept: Vec<String>,
    /// A file with one such name on each line
    #[arg(long, value_name = "FILE")]
    accept_file: Option<PathBuf>,
    #[command(flatten)]
    machine: Machine,
    /// Print one JSON object, and log in JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Switching {
    /// Build a new generation of the tables beside the one that serves
    Rebuild {
        #[command(flatten)]
        file: PipelineFile,
        /// Its name [default: that of a candidate with these rules, which is resumed, or else g2, g3 and so on]
        #[arg(long)]
        name: Option<String>,
        /// Start at the serving generation's checkpoint instead of the first event
        #[arg(long)]
        from_checkpoint: bool,
        /// Read at most this many deliveries a second
        #[arg(long, value_name = "N")]
        rate: Option<NonZeroU64>,
        /// Once it has caught up, stay just behind the serving generation until SIGTERM or its promotion
        #[arg(long)]
        follow: bool,
        #[command(flatten)]
        machine: Machine,
        #[command(flatten)]
        spread: Spread,
        /// Print the summary as one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare a candidate with the serving generation, at one commit
    Diff {
        #[command(flatten)]
        gate: Gate,
        /// The folder or URL for the evidence [default: diffs/NAME beside the checkpoints]
        #[arg(long, value_name = "URL")]
        out: Option<String>,
    },
    /// Make a candidate serve, unless a comparison finds something that is not accepted
    Promote(Gate),
    /// Make the generation serve that did before the last promotion
    Rollback {
        #[command(flatten)]
        file: PipelineFile,
        /// A file that has been read since and is lost, as in input:SOURCE/PATH; a last * stands for any text
        #[arg(long, value_name = "NAME")]
        accept: Vec<String>,
        #[command(flatten)]
        machine: Machine,
        /// Print one JSON object, and log in JSON
        #[arg(long)]
        json: bool,
    },
    /// List the generations, or prune some
    Generations {
        #[command(flatten)]
        file: PipelineFile,
        /// Delete these [default: those that have served, but for the one that a rollback goes to]
        #[arg(long, value_name = "NAME", num_args = 0..)]
        prune: Option<Vec<String>>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

fn open(file: &PipelineFile) -> Result<Generations, Box<dyn std::error::Error>> {
    Ok(Generations::open(&Arc::new(file.load()?), &Patience::default())?)
}

/// For work beside a run in the same process. It is the first to give up when memory runs out.
pub fn yielding(means: &Means) -> Means {
    Means { memory: Some(means.bytes() / 10 * 9), last_resort: None, ..means.clone() }
}

pub fn check_accepted(names: &[String]) -> Result<(), String> {
    names.iter().find(|name| !name.contains(':')).map_or(Ok(()), |name| {
        Err(format!(
            "{name:?} does not say what kind of thing is accepted\n  hint: use the names that `diff` gives, as in new-column:orders.note or gap:*"
        ))
    })
}

/// Why the candidate has not been promoted, if it has not.
pub fn not_promoted(diff: &Diff) -> Option<String> {
    let open = diff.obstacles.iter().filter(|obstacle| !obstacle.is_accepted).count() as u64;
    (open > 0)
        .then(|| format!("{} is not promoted: {} not accepted", diff.candidate, count(open, "thing is", "things are")))
}

impl Gate {
    fn accepted(&self) -> Result<Vec<String>, String> {
        let listed = self.accept_file.as_deref().map(foldline::list::read).transpose()?;
        let names: Vec<_> = listed.into_iter().flatten().chain(self.accept.iter().cloned()).collect();
        check_accepted(&names).map(|()| names)
    }

    fn show(&self, diff: &Diff, is_promoted: Option<bool>) {
        let mut object = json!(diff);
        is_promoted.inspect(|is_promoted| object["promoted"] = json!(is_promoted));
        say(if self.json { object.to_string() } else { diff.to_string() });
    }
}

/// After a switch.
fn publish(generations: &Generations, name: &str, means: &Means) -> Outcome {
    note(format!("{name} serves now"));
    let failed = |error: Error| {
        format!("{name} serves, but its tables have not been written; the next replay or run does that: {error}")
    };
    let summary = with_progress(|report| generations.publish(means, report)).map_err(failed)?;
    note(summary.map_or("A running pipeline has taken it over".into(), |summary| {
        format!("It has caught up, and the sinks have its tables: {}", report::rate(&summary))
    }));
    Ok(CLEAN)
}

fn line(Listed { name, standing, committed_at, counts, findings, bytes }: &Listed) -> String {
    let standing = match standing {
        Standing::Serving => "serving",
        Standing::Building => "building",
        Standing::Candidate => "candidate",
        Standing::Retired => "retired",
    };
    let open = findings.gaps
        + findings.unresolved_rejects
        + findings.errors
        + findings.breaks.iter().map(|own| own.count).sum::<u64>();
    let time =
        if *committed_at > 0 { format!(", as of {:.19}Z", as_time::text(committed_at * 1000)) } else { String::new() };
    format!(
        "{name}  {standing}  {}, {}, {}{time}",
        count(counts.deliveries, "delivery", "deliveries"),
        count(open, "finding", "findings"),
        HumanBytes(*bytes)
    )
}

fn rebuild(file: &PipelineFile, means: Means, rebuild: Rebuild, json: bool) -> Outcome {
    let (generations, is_first) = (open(file)?, means.cluster.as_ref().is_none_or(|cluster| cluster.process == 0));
    let (before, run) = (generations.serving_name()?, Run::building(file.load()?, means, rebuild));
    process::stop_on_signal(run.health().patience.clone())?;
    match with_progress(|report| run.execute(report)) {
        Err(Error::Fenced(_)) if generations.serving_name()? != before => {
            note("The generation has been promoted, and its projector goes on with it".into())
        }
        Ok(summary) if is_first && !summary.has_caught_up => {
            note(format!(
                "Stopped after {}. The same command goes on from there",
                count(summary.counts.deliveries, "delivery", "deliveries")
            ));
            return Ok(FAILED);
        }
        summary => {
            let summary = summary?;
            summary.generation.iter().for_each(|name| {
                note(format!(
                    "{name} has caught up. `foldline diff` compares it, and `foldline promote` makes it serve"
                ))
            });
            return crate::conclude(&summary, json);
        }
    }
    Ok(CLEAN)
}

pub fn run(switching: Switching) -> Outcome {
    match switching {
        Switching::Rebuild { file, name, from_checkpoint, rate, follow, machine, spread, json } => {
            process::log_to_standard_error(json);
            rebuild(
                &file,
                spread.over(machine.means())?,
                Rebuild { name, from_checkpoint, follows: follow, rate: rate.map(u64::from) },
                json,
            )
        }
        Switching::Diff { gate, out } => {
            process::log_to_standard_error(gate.json);
            let (generations, accepted, out) =
                (open(&gate.file)?, gate.accepted()?, out.as_deref().map(location).transpose()?);
            if let Some(out) = &out {
                gate.file.load()?.check_unused(out)?;
            }
            let diff = with_progress(|report| {
                generations.diff(gate.generation.as_deref(), &accepted, out, &gate.machine.means(), report)
            })?;
            gate.show(&diff, None);
            Ok(if diff.is_clear() { CLEAN } else { FINDINGS })
        }
        Switching::Promote(gate) => {
            process::log_to_standard_error(gate.json);
            let (generations, accepted, means) = (open(&gate.file)?, gate.accepted()?, gate.machine.means());
            let diff =
                with_progress(|report| generations.promote(gate.generation.as_deref(), &accepted, &means, report))?;
            gate.show(&diff, Some(diff.is_clear()));
            if let Some(why) = not_promoted(&diff) {
                return Err(format!("{why}\n  hint: mend the cause, or name what is known with --accept").into());
            }
            publish(&generations, &diff.candidate, &means)
        }
        Switching::Rollback { file, accept, machine, json } => {
            process::log_to_standard_error(json);
            let generations = open(&file)?;
            let name = generations.roll_back(&accept)?;
            let status = publish(&generations, &name, &machine.means())?;
            if json {
                say(json!({ "serving": name }).to_string());
            }
            Ok(status)
        }
        Switching::Generations { file, prune, json } => {
            let generations = open(&file)?;
            let pruned = match prune {
                Some(names) if names.is_empty() => generations.prune_retired()?,
                names => names
                    .into_iter()
                    .flatten()
                    .map(|name| generations.prune(&name).map(|()| name))
                    .collect::<Result<_, _>>()?,
            };
            pruned.iter().for_each(|name| note(format!("Pruned {name}")));
            let listed = generations.list()?;
            match &listed[..] {
                _ if json => {
                    say(json!({ "generations": listed, "switches": generations.switches()?, "pruned": pruned })
                        .to_string())
                }
                [] => note("There is no checkpoint, and so no generation".into()),
                _ => listed.iter().map(line).for_each(say),
            }
            Ok(CLEAN)
        }
    }
}
