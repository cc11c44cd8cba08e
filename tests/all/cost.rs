//! `foldline cost`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::support::assert_has;
use crate::support::project::{Project, Ran};

const EXAMPLE: [(&str, &str); 9] = [
    ("--writes", "10"),
    ("--reads", "85"),
    ("--avoided", "1.80"),
    ("--transport", "0.20"),
    ("--projection", "0.50"),
    ("--storage", "0.10"),
    ("--rebuild", "0.08"),
    ("--reconciliation", "0.12"),
    ("--fixed", "18"),
];

/// The example, with some of its values changed.
fn cost(changes: &[(&str, &str)], more: &[&str]) -> Ran {
    let options = EXAMPLE.iter().map(|own| changes.iter().find(|change| change.0 == own.0).unwrap_or(own));
    let options: Vec<_> = options.flat_map(|own| [own.0, own.1]).collect();
    Project::empty().run(&[&["cost"], &options[..], more].concat())
}

#[test]
fn the_example_and_each_change_to_it_give_their_figures() {
    let example = cost(&[], &["--json"]).exits(0).json();
    assert_eq!([&example["net"], &example["break_even"], &example["variable"]], ["125.00", "1.56", "1.00"]);
    assert_eq!(example["pays"], true);
    for (changes, case, net, break_even) in [
        (&[("--writes", "1")][..], "a tenth of the writes", "134.00", "10.56"),
        (&[("--writes", "100")], "ten times the writes", "35.00", "0.66"),
        (&[("--reads", "42.5")], "half the reads", "48.50", "1.56"),
        (&[("--reads", "170")], "twice the reads", "278.00", "1.56"),
        (&[("--avoided", "0.90")], "half the avoided cost", "48.50", "3.11"),
        (&[("--projection", "1"), ("--storage", "0.2")], "twice the projection and storage cost", "119.00", "1.89"),
        (&[("--fixed", "36")], "twice the fixed cost", "107.00", "2.56"),
    ] {
        let row = example["sensitivity"].as_array().unwrap().iter().find(|row| row["case"] == case).unwrap();
        for figures in [row, &cost(changes, &["--json"]).exits(0).json()] {
            assert_eq!([&figures["net"], &figures["break_even"]], [net, break_even], "{case}");
        }
    }
    assert_has(&cost(&[], &[]).exits(0).out, &["pays: net 125.00", "at 1.56 reads per write, and has 8.50", "10.56"]);
    assert_has(&cost(&[("--reads", "0")], &[]).exits(0).out, &["does not pay: net -28.00"]);
}

#[test]
fn the_largest_and_smallest_numbers_are_exact() {
    let (large, small) = ("999999999.999999", "0.000001");
    let most = cost(&EXAMPLE.map(|own| (own.0, large)), &["--json"]).exits(0).json();
    assert_eq!(most["net"], "-4000000000999992000.00");
    let least = cost(&[("--writes", small), ("--avoided", small), ("--fixed", large)], &["--json"]).exits(0).json();
    assert_eq!(least["break_even"], "1000000000000000000000.00");
}

#[test]
fn nonsense_is_refused_with_its_cause() {
    for (option, value, cause) in [
        ("--writes", "0", "more than 0"),
        ("--avoided", "0.00", "more than 0"),
        ("--reads", "-1", "cannot be negative"),
        ("--storage", "-0.1", "cannot be negative"),
        ("--fixed", "1,80", "a plain number"),
        ("--fixed", "NaN", "a plain number"),
        ("--writes", "1e30", "in millions"),
        ("--avoided", "0.0000001", "at most 6 places"),
    ] {
        assert_has(&cost(&[(option, value)], &[]).exits(2).error, &[option, cause]);
    }
    assert_has(&Project::empty().run(&["cost", "--avoided", "1"]).exits(2).error, &["--writes", "--reads"]);
}

/// Runs against a server that wants a token, and has these counts of writes and of each table's reads in turn.
fn measured(token: &str, counts: [(u64, Option<u64>); 2], more: &[&str]) -> Ran {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for ((writes, reads), mut stream) in counts.into_iter().zip(listener.incoming().flatten()) {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|own| !own.is_empty()).collect();
            let status = if head.iter().any(|line| line.ends_with("Bearer secret")) { 200 } else { 401 };
            let mut body = format!(
                "# TYPE foldline_ready gauge\nfoldline_ready 1.0\n# TYPE foldline_applied counter\nfoldline_applied_total{{pipeline=\"a b\"}} {writes}\n"
            );
            body.extend(reads.map(|reads| {
                format!("# TYPE foldline_reads counter\nfoldline_reads_total{{table=\"a\"}} {reads}\nfoldline_reads_total{{table=\"b\"}} {reads}\n")
            }));
            write!(stream, "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    let (project, args) = (Project::empty(), ["cost", "--avoided", "1", "--json", "--seconds", "1", "--from", &url]);
    Ran::of(project.command(&[&args, more].concat()).env("FOLDLINE_TOKEN", token))
}

#[test]
fn writes_and_reads_come_from_two_samples_of_the_metrics() {
    let figures = measured("secret", [(500, Some(70)), (600, Some(270))], &[]).exits(0).json();
    assert_eq!(figures["reads_per_write"], "4.00");
    // 100 a second are 259.2 million in 30 days, and the samples are a little more than a second apart.
    let writes: f64 = figures["writes"].as_str().unwrap().parse().unwrap();
    assert!((25.0..=259.2).contains(&writes), "{writes}");
    assert_eq!(measured("secret", [(5, None), (6, None)], &["--reads", "7"]).exits(0).json()["reads"], "7");

    for (token, counts, cause) in [
        ("other", [(5, None), (6, None)], "FOLDLINE_TOKEN"),
        ("secret", [(5, None), (6, None)], "has no foldline_reads_total"),
        ("secret", [(5, Some(1)), (5, Some(2))], "no event was applied"),
        ("secret", [(5, Some(9)), (6, Some(2))], "has started again"),
    ] {
        assert_has(&measured(token, counts, &[]).exits(1).error, &[cause]);
    }
}
