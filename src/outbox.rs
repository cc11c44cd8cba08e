//! `foldline outbox`.

use std::sync::Arc;

use foldline_commands::Logs;
use foldline_stores::log::outbox::{Backlog, DeadLetter, Verdict};

use crate::arguments::Relaying;
use crate::report::{count, printable, say};
use crate::{CLEAN, FINDINGS, Outcome};

fn lines(backlog: &Backlog, letters: &[DeadLetter]) -> String {
    let age =
        if backlog.events > 0 { format!(", the oldest for {:.0} s", backlog.oldest_seconds) } else { String::new() };
    let mut lines =
        vec![format!("{} to be published{age}", count(backlog.events as u64, "event waits", "events wait"))];
    if !letters.is_empty() {
        lines.push(format!(
            "{}, with {} held behind",
            count(letters.len() as u64, "dead letter", "dead letters"),
            backlog.held
        ));
    }
    lines.extend(letters.iter().map(|DeadLetter { seq, stream_type, stream_id, version, error, .. }| {
        printable(&format!("  {seq}  {stream_type} {stream_id} version {version}: {error}"))
    }));
    lines.join("\n")
}

pub fn run(Relaying { file, replay, discard, from, json }: Relaying) -> Outcome {
    let mut log = Logs::open(&Arc::new(file.load()?), false)?.table()?;
    let letters = log.dead_letters()?;
    let asked = replay
        .map(|seqs| (seqs, Verdict::Replay, "tried again"))
        .or(discard.map(|seqs| (seqs, Verdict::Discard, "left out")));
    if let Some((mut seqs, verdict, outcome)) = asked {
        if let Some(unknown) = seqs.iter().find(|seq| letters.iter().all(|letter| letter.seq != **seq)) {
            return Err(format!("{unknown} is not a dead letter\n  hint: `foldline outbox CONFIG` lists them").into());
        }
        if seqs.is_empty() {
            seqs.extend(letters.iter().map(|letter| letter.seq));
        }
        log.judge_letters(&seqs, verdict)?;
        say(format!("{} will be {outcome} by the relay", count(seqs.len() as u64, "dead letter", "dead letters")));
    } else if let Some(first) = from {
        say(format!("{} will be published again by the relay", count(log.publish_again(first)?, "event", "events")));
    } else {
        let backlog = log.backlog()?;
        say(if json {
            serde_json::json!({ "backlog": backlog, "dead_letters": letters }).to_string()
        } else {
            lines(&backlog, &letters)
        });
        return Ok(if letters.is_empty() { CLEAN } else { FINDINGS });
    }
    Ok(CLEAN)
}
