//! `foldline test`: runs the tests that are written beside a pipeline file, each in a sandbox of its own.

mod compare;
mod providers;
mod service;
mod trial;

use std::io::Read;
use std::path::{Path, PathBuf};

use foldline::Plan;
use foldline_plan::authoring::sandbox::Sandbox;
use foldline_plan::authoring::{Test, read_tests};
use serde_json::json;

use self::providers::Providers;
use crate::arguments::PipelineFile;
use crate::report::{count, printable, say};
use crate::{CLEAN, FAILED, Outcome};

type Attempt<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
#[command(mut_arg("data", |own| own.hide(true)), mut_arg("tables", |own| own.hide(true)))]
pub struct Asking {
    #[command(flatten)]
    file: PipelineFile,
    /// The files of tests [default: NAME.test.toml for NAME.toml]
    tests: Vec<PathBuf>,
    /// Run just the tests that have this in their names
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn load(plan: &Plan, path: &Path, providers: &Providers) -> Attempt<Vec<Test>> {
    let mut text = String::new();
    let decoded = |file| encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let read = std::fs::File::open(path).and_then(|file| decoded(file).read_to_string(&mut text));
    read.map_err(|error| format!("cannot read the tests in {}: {error}", path.display()))?;
    let sandbox = Sandbox { folder: &std::env::temp_dir(), providers: &providers.url, tables: &[] };
    Ok(read_tests(plan, &sandbox, &text, path)?)
}

pub fn run(Asking { file, mut tests, only, json }: Asking) -> Outcome {
    let plan = file.load()?;
    if plan.options.data.is_some() || !plan.options.tables.is_empty() {
        return Err("tests run the whole pipeline in a temporary folder\n  hint: leave out --data and --table".into());
    }
    if tests.is_empty() {
        tests.push(file.config.with_extension("test.toml"));
    }
    let (providers, mut chosen) = (Providers::start(&plan)?, Vec::new());
    for path in &tests {
        let own = load(&plan, path, &providers)?.into_iter().filter(|test| test.name.contains(&only));
        chosen.extend(own.map(|test| (path.display().to_string(), test)));
    }
    if chosen.is_empty() {
        return Err(format!("no test has {only:?} in its name").into());
    }

    let (mut results, mut failed) = (Vec::new(), 0);
    for (path, test) in &chosen {
        let name = printable(&test.name);
        let failures = trial::run(&plan, test, &providers).map_err(|error| format!("{path}: {name}: {error}"))?;
        if !json {
            say(if failures.is_empty() { format!("ok      {name}") } else { format!("FAILED  {name} ({path})") });
            failures.iter().for_each(|failure| say(failure.to_string()));
        }
        failed += usize::from(!failures.is_empty());
        results.push(json!({ "file": path, "name": test.name, "passed": failures.is_empty(), "failures": failures }));
    }
    let passed = chosen.len() - failed;
    say(match json {
        true => json!({ "passed": passed, "failed": failed, "tests": results }).to_string(),
        false => format!("{}: {passed} passed, {failed} failed", count(chosen.len() as u64, "test", "tests")),
    });
    Ok(if failed > 0 { FAILED } else { CLEAN })
}
