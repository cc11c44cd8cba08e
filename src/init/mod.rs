//! `foldline init`: drafts a pipeline file from a sample of events, and tries it on them.

mod draft;
mod envelope;
mod events;
mod names;
mod sample;
mod shape;
mod value;

use std::error::Error;
use std::io::Write;
use std::path::{Path, PathBuf};

use foldline::{Plan, Run, Summary};
use foldline_plan::Options;
use foldline_plan::authoring::spell;
use foldline_plan::files::{Files, Location};
use foldline_plan::purpose::Purpose;
use foldline_plan::source::Medium;

use self::draft::Draft;
use self::envelope::Hints;
use self::events::{Events, MOST_TYPES};
use self::sample::Sample;
use self::shape::Shape;
use crate::arguments::{Machine, location};
use crate::report::{self, note, say};
use crate::{CLEAN, FINDINGS, Outcome};

/// Ids and versions are judged by this many records, and types by all.
const STUDIED: usize = 50_000;

#[derive(clap::Args)]
pub struct Asking {
    /// A file, a folder or a glob with events: JSON, CSV or Parquet
    sample: String,
    /// The new pipeline file, or - for standard output [default: the sample's name with .toml, here]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    hints: Hints,
    /// The sample's format [default: by each file's extension]
    #[arg(long, value_parser = ["json", "csv", "parquet"])]
    format: Option<String>,
    #[command(flatten)]
    machine: Machine,
}

/// A pipeline's name, from the last part of a path that is no pattern.
fn name_of(path: &str) -> String {
    let stems = path.rsplit('/').filter(|part| !part.contains('*')).filter_map(|part| part.split('.').next());
    stems.map(names::snake).find(|name| !name.is_empty()).unwrap_or("pipeline".into())
}

/// The files of a source with these keys, in the pipeline file at `path`.
fn files(keys: &str, path: &Path) -> Result<Files, Box<dyn Error>> {
    let text = format!("name = \"\"\naggregates.a = {{ from = [\"s\"], events.\"*\" = {{}} }}\n[sources.s]\n{keys}");
    match Plan::parse(&text, path, &|_| None)?.sources.remove(0).medium {
        Medium::Files(files) => Ok(files),
        _ => unreachable!("the keys are those of files"),
    }
}

fn draft(name: &str, mut source: String, sample: &Sample, hints: &Hints) -> Result<String, Box<dyn Error>> {
    let (mut shape, mut first) = (Shape::default(), Vec::new());
    sample.each(|record| {
        shape.add_members(record.members().iter());
        first.extend((first.len() < STUDIED).then_some(record));
    })?;
    if first.is_empty() {
        let hint = "give JSON objects, CSV that starts with its header, or Parquet";
        let cause = sample.first_flaw()?.map(|flaw| format!("; {flaw}")).unwrap_or_default();
        return Err(format!("{} has no record that can be read{cause}\n  hint: {hint}", sample.files.location).into());
    }
    let (envelope, mut events) = (envelope::find(&shape, &first, hints)?, Events::default());
    sample.each(|record| events.add(&envelope, &record))?;
    if !(1..=MOST_TYPES).contains(&events.types.len()) {
        let (column, hint) = (envelope.event_type.unwrap_or_default().join("."), "name another with --type COLUMN");
        return Err(format!(
            "`{column}` is empty or has over {MOST_TYPES} values, so those are no types of event\n  hint: {hint}"
        )
        .into());
    }
    if let Some(delimiter) = sample.files.delimiter.filter(|own| *own != b',') {
        source += &format!("\ndelimiter = {}", spell::string(&char::from(delimiter).to_string()));
    }
    Ok(Draft { name, source: &source, envelope: &envelope, events: &events }.text())
}

/// Replays the sample by the draft, without its sink.
fn try_out(text: &str, path: &Path, machine: &Machine) -> Result<Summary, Box<dyn Error>> {
    let scratch = tempfile::TempDir::with_prefix("foldline-init-")?;
    let options = Options { data: Some(scratch.path().into()), purpose: Purpose::Comparison, ..Options::default() };
    let plan = Plan::parse(text, path, &|_| None)?.with_options(&options)?;
    Ok(Run::replaying(plan, machine.means()).execute(&|_| {})?)
}

pub fn run(Asking { sample, out, hints, format, machine }: Asking) -> Outcome {
    let (place, is_printed) = (location(&sample)?, out.as_deref() == Some(Path::new("-")));
    let path = out.filter(|_| !is_printed).unwrap_or_else(|| format!("{}.toml", name_of(&place.to_string())).into());
    let shown = path.display().to_string();
    if !is_printed && path.symlink_metadata().is_ok() {
        return Err(format!("{shown} exists\n  hint: name a new file with --out").into());
    }
    let own = location(&shown)?;
    let Location::Local(absolute) = &own else { return Err("--out must be a local file".into()) };
    if place.path_to(&own).is_some() {
        let hint = "name a file outside it with --out";
        return Err(format!("{shown} would be in the sample's folder, and be read as events\n  hint: {hint}").into());
    }
    let relative = absolute.parent().and_then(|folder| Location::Local(folder.into()).path_to(&place));
    let url = relative.map_or(place.to_string(), |url| url.trim_end_matches('/').into());
    let mut source = format!("type = \"files\"\nurl = {}", spell::string(&url));
    source.extend(format.map(|format| format!("\nformat = \"{format}\"")));

    let sample = Sample::open(files(&source, &path)?)?;
    let text = draft(&name_of(&shown), source, &sample, &hints)?;
    let summary = try_out(&text, &path, &machine)?;
    if is_printed {
        say(text.trim_end().into());
    } else {
        let written = std::fs::File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|error| format!("cannot write {shown}: {error}"))?;
        note(format!("Wrote {shown}. Read its comments, and then run `foldline replay` on it."));
    }
    note(format!("A trial on the sample: {}", report::replayed(&summary)));
    Ok(if summary.has_findings() { FINDINGS } else { CLEAN })
}
