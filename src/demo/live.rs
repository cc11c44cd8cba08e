//! Serves the brokerage example with traffic and faults, so that the console has something on each page.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use foldline_commands::saga::Share;

use crate::arguments::{Machine, PipelineFile, Running, Serving};
use crate::generate::brokerage::{self, Settings};
use crate::generate::dice::Dice;
use crate::report::{note, say};
use crate::{Outcome, serve};

const PIPELINE: [&str; 2] = [include_str!("../../configs/brokerage.toml"), include_str!("faults.toml")];
const ACCOUNTS: u64 = 200;
const INSTRUMENTS: u64 = 20;
/// The traffic ends by itself, before a demo that was forgotten fills the disk.
const SECONDS: u32 = 1800;

/// One second's quotes. Instruments 0 to 2 each lose or garble one early on, and any may come twice or out of order.
fn write_quotes(folder: &Path, second: u64, dice: &mut Dice) -> std::io::Result<()> {
    let mut lines = Vec::new();
    for (instrument, version) in
        (0..INSTRUMENTS).flat_map(|instrument| [1, 2].map(|nth| (instrument, second * 2 + nth)))
    {
        let price = match (instrument, version) {
            (0, 5) | (1, 61) => continue,
            (2, 7) => "\"n/a\"".into(),
            _ => format!("100.{:02}", dice.below(20)),
        };
        let line = format!(
            r#"{{"aggregate_id":"I{instrument:03}","version":{version},"event_type":"Quoted","payload":{{"price":{price}}}}}"#
        );
        for _ in 0..if dice.chance(0.05) { 2 } else { 1 } {
            lines.insert(dice.below(lines.len() as u64 + 1) as usize, line.clone());
        }
    }
    std::fs::write(folder.join("quotes/.next"), lines.join("\n") + "\n")?;
    std::fs::rename(folder.join("quotes/.next"), folder.join(format!("quotes/{second:06}.json")))
}

fn prepare(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    if folder.read_dir()?.next().is_some() {
        return Err(std::io::Error::other(format!(
            "{} is not empty\n  hint: give --dir a new folder",
            folder.display()
        )));
    }
    std::fs::create_dir(folder.join("quotes"))?;
    std::fs::write(folder.join("brokerage.toml"), PIPELINE.join("\n"))?;
    let holders = |instrument| {
        format!("I{instrument:03},{}\n", ACCOUNTS * brokerage::HELD / INSTRUMENTS + u64::from(instrument == 7))
    };
    std::fs::write(
        folder.join("custodian.csv"),
        "instrument,holders\n".to_string() + &(0..INSTRUMENTS).map(holders).collect::<String>(),
    )?;
    write_quotes(folder, 0, &mut Dice::new(0, "quotes"))
}

fn trade(address: SocketAddr) {
    let settings = Settings {
        host: address.to_string(),
        rate: 100,
        seconds: SECONDS,
        seed: 1,
        accounts: ACCOUNTS,
        instruments: INSTRUMENTS,
        connections: 32,
        read_share: 0.5,
        member_share: 0.3,
        book_share: 0.3,
        rest_share: 0.0,
        memo: 0,
    };
    note(
        brokerage::run(settings, None)
            .map_or_else(|error| format!("error: {error}"), |_| "The traffic has ended".into()),
    );
}

pub fn run(folder: Option<PathBuf>, listen: SocketAddr, machine: Machine) -> Outcome {
    let folder = folder.map_or_else(super::new_temporary_folder, Ok)?;
    prepare(&folder)?;
    let running =
        Running { file: PipelineFile::of(folder.join("brokerage.toml")), machine, rebuild: false, json: false };
    let share = Share { index: 0, of: 1 };
    let serving = Serving {
        running,
        listen,
        roles: Vec::new(),
        partitions: None,
        advertise: None,
        share,
        allow_unauthenticated: false,
    };
    serve::run(serving, |address| {
        let url = format!("http://{address}/console");
        say(format!("The console is at {url}, and the files are in {}. Ctrl-C ends it.", folder.display()));
        std::thread::spawn(move || trade(address));
        std::thread::spawn(move || {
            let mut dice = Dice::new(1, "quotes");
            (1..SECONDS).try_for_each(|second| {
                std::thread::sleep(Duration::from_secs(1));
                write_quotes(&folder, second.into(), &mut dice)
            })
        });
        if std::io::stdout().is_terminal() {
            let mut browser = Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
            std::thread::spawn(move || {
                browser.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()
            });
        }
    })
}
