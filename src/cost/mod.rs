//! `foldline cost`: whether a projection pays.

mod amount;
mod traffic;

use serde::Serialize;

use self::amount::Amount;
use crate::arguments::service_url;
use crate::report::say;
use crate::{CLEAN, Outcome};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "net = R·a − W·v − F, and break-even reads per write = (v + F/W) / a.\n\
    With --from, a bearer token is taken from FOLDLINE_TOKEN.")]
pub struct Asking {
    /// Millions of writes a month
    #[arg(long, value_name = "W", value_parser = Amount::positive, required_unless_present = "from")]
    writes: Option<Amount>,
    /// Millions of reads a month
    #[arg(long, value_name = "R", value_parser = Amount::parse, required_unless_present = "from")]
    reads: Option<Amount>,
    /// The cost that the projection avoids, for each million reads
    #[arg(long, value_name = "A", value_parser = Amount::positive)]
    avoided: Amount,
    /// The fixed cost of a month
    #[arg(long, value_name = "F", value_parser = Amount::parse, default_value = "0")]
    fixed: Amount,
    /// Measure the writes and reads that are not given at this running pipeline, as in http://127.0.0.1:8080
    #[arg(long, value_name = "URL", value_parser = service_url)]
    from: Option<String>,
    /// For how long to measure
    #[arg(long, value_name = "N", default_value_t = 10, requires = "from", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    parts: Parts,
}

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "The cost of each million writes, which adds up to v")]
struct Parts {
    /// Carrying the events
    #[arg(long, value_name = "COST", value_parser = Amount::parse, default_value = "0")]
    transport: Amount,
    /// Writing the projection
    #[arg(long, value_name = "COST", value_parser = Amount::parse, default_value = "0")]
    projection: Amount,
    /// Storing it
    #[arg(long, value_name = "COST", value_parser = Amount::parse, default_value = "0")]
    storage: Amount,
    /// Rebuilding it
    #[arg(long, value_name = "COST", value_parser = Amount::parse, default_value = "0")]
    rebuild: Amount,
    /// Reconciling it
    #[arg(long, value_name = "COST", value_parser = Amount::parse, default_value = "0")]
    reconciliation: Amount,
}

#[derive(Clone, Copy)]
struct Case {
    writes: Amount,
    reads: Amount,
    avoided: Amount,
    parts: Parts,
    fixed: Amount,
}

/// Numbers are text, so that no digit is lost.
#[derive(Serialize)]
struct Figures {
    case: &'static str,
    writes: String,
    reads: String,
    avoided: String,
    variable: String,
    fixed: String,
    net: String,
    break_even: String,
    reads_per_write: String,
    pays: bool,
}

impl Case {
    fn figures(self, case: &'static str) -> Figures {
        let Case { writes, reads, avoided, parts, fixed } = self;
        let variable = parts.transport + parts.projection + parts.storage + parts.rebuild + parts.reconciliation;
        let cost = writes * variable + fixed * Amount::ONE;
        let net = reads * avoided - cost;
        Figures {
            case,
            writes: writes.text(0),
            reads: reads.text(0),
            avoided: avoided.text(2),
            variable: variable.text(2),
            fixed: fixed.text(2),
            net: amount::ratio(net, Amount::ONE * Amount::ONE),
            break_even: amount::ratio(cost, writes * avoided),
            reads_per_write: amount::ratio(reads * Amount::ONE, writes * Amount::ONE),
            pays: net > 0,
        }
    }

    /// Each changes one thing.
    fn sensitivity(self) -> [Figures; 7] {
        let Case { writes, reads, avoided, parts, fixed } = self;
        let dearer = Parts { projection: parts.projection.times(2), storage: parts.storage.times(2), ..parts };
        [
            Case { writes: writes.over(10), ..self }.figures("a tenth of the writes"),
            Case { writes: writes.times(10), ..self }.figures("ten times the writes"),
            Case { reads: reads.over(2), ..self }.figures("half the reads"),
            Case { reads: reads.times(2), ..self }.figures("twice the reads"),
            Case { avoided: avoided.over(2), ..self }.figures("half the avoided cost"),
            Case { parts: dearer, ..self }.figures("twice the projection and storage cost"),
            Case { fixed: fixed.times(2), ..self }.figures("twice the fixed cost"),
        ]
    }
}

fn report(given: &Figures, others: &[Figures]) -> String {
    let mut rows = vec![["", "W", "R", "a", "v", "F", "net", "break-even"]];
    rows.extend([given].into_iter().chain(others).map(|own| {
        [own.case, &own.writes, &own.reads, &own.avoided, &own.variable, &own.fixed, &own.net, &own.break_even]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or_default();
    let line = |row: &[&str; 8]| {
        let cells = (1..row.len()).map(|column| format!("  {:>1$}", row[column], width(column)));
        format!("{:<1$}", row[0], width(0)) + &cells.collect::<String>()
    };
    format!(
        "The projection {}: net {} a month.\nIt breaks even at {} reads per write, and has {}.\n\n{}",
        if given.pays { "pays" } else { "does not pay" },
        given.net,
        given.break_even,
        given.reads_per_write,
        rows.iter().map(line).collect::<Vec<_>>().join("\n")
    )
}

pub fn run(Asking { writes, reads, avoided, fixed, from, seconds, json, parts }: Asking) -> Outcome {
    let (writes, reads) = match (writes, reads, from) {
        (Some(writes), Some(reads), None) => (writes, reads),
        (Some(_), Some(_), Some(_)) => {
            return Err("--from has nothing to measure\n  hint: leave out --writes, --reads or both".into());
        }
        (_, _, from) => {
            let traffic = traffic::measure(&from.unwrap_or_default(), seconds)?;
            (writes.map_or_else(|| traffic.writes(), Ok)?, reads.map_or_else(|| traffic.reads(), Ok)?)
        }
    };
    let case = Case { writes, reads, avoided, parts, fixed };
    let (given, sensitivity) = (case.figures("as given"), case.sensitivity());
    let mut object = serde_json::to_value(&given)?;
    object["sensitivity"] = serde_json::to_value(&sensitivity)?;
    say(if json { object.to_string() } else { report(&given, &sensitivity) });
    Ok(CLEAN)
}
