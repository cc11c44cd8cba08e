//! A month's writes and reads at the rates of a running pipeline, from two samples of its metrics.

use std::error::Error;
use std::time::{Duration, Instant};

use foldline_model::exact::{Rounding, parse_any, power_of_ten};
use reqwest::{Client, StatusCode};

use super::amount::Amount;
use crate::report::note;

const MONTH: Duration = Duration::from_secs(30 * 86_400);
const TIMEOUT: Duration = Duration::from_secs(10);
const WRITES: &str = "foldline_applied_total";
const READS: &str = "foldline_reads_total";

pub struct Traffic {
    url: String,
    samples: [String; 2],
    between: Duration,
}

/// The sum of a metric's series. A counter with labels is only described until it has one.
fn total(metrics: &str, name: &str) -> Option<i128> {
    let value = |line: &str| {
        let (digits, scale) = parse_any(line.rsplit(' ').next()?.as_bytes())?;
        digits.checked_mul(power_of_ten(-scale)?)
    };
    let series = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let is_described = metrics.contains(&format!("# TYPE {} ", name.trim_end_matches("_total")));
    series.map(value).try_fold(0i128, |sum, value| sum.checked_add(value?)).filter(|_| is_described)
}

async fn sample(client: &Client, url: &str) -> Result<(String, Instant), String> {
    let failed = |error: reqwest::Error| {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
        format!("cannot read {url}: {}", causes.last().unwrap_or(&error))
    };
    let token = std::env::var("FOLDLINE_TOKEN").ok();
    let request =
        token.iter().fold(client.get(url).timeout(TIMEOUT), |request, token| request.bearer_auth(token.trim()));
    let response = request.send().await.map_err(failed)?;
    let at = Instant::now();
    match response.status() {
        StatusCode::OK => Ok((response.text().await.map_err(failed)?, at)),
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Err(format!("{url} answered {status}\n  hint: put a token that may read it in FOLDLINE_TOKEN"))
        }
        status => Err(format!("{url} answered {status}\n  hint: give the address of `foldline serve` or `run`")),
    }
}

pub fn measure(url: &str, seconds: u64) -> Result<Traffic, Box<dyn Error>> {
    let url = format!("{}/metrics", url.trim_end_matches("/metrics"));
    let client = foldline_stores::http::client(url.starts_with("https:"), true, Default::default())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (first, began) = runtime.block_on(sample(&client, &url))?;
    match total(&first, "foldline_ready") {
        None => return Err(format!("{url} does not have the metrics of a pipeline").into()),
        Some(0) => note("warning: the pipeline is catching up or failing, so these may not be its usual rates".into()),
        Some(_) => {}
    }
    note(format!("measuring for {seconds} s"));
    std::thread::sleep(Duration::from_secs(seconds));
    let (second, ended) = runtime.block_on(sample(&client, &url))?;
    Ok(Traffic { url, samples: [first, second], between: ended - began })
}

impl Traffic {
    /// In millions. `option` gives it in the place of the counter.
    fn monthly(&self, counter: &str, option: &str) -> Result<Amount, String> {
        let (url, [first, second]) = (&self.url, self.samples.each_ref().map(|metrics| total(metrics, counter)));
        let lacks = || format!("{url} has no {counter}\n  hint: ask a process that counts them, or give {option}");
        let (first, second) = first.zip(second).ok_or_else(lacks)?;
        if second < first {
            return Err(format!("{counter} went back, so the pipeline has started again\n  hint: measure once more"));
        }
        let scaled = second.saturating_sub(first).saturating_mul(MONTH.as_micros() as i128);
        let count = Rounding::HalfUp.divide(scaled, self.between.as_micros() as i128, 0).unwrap_or(i128::MAX);
        Amount::new(count, 6).map_err(|_| format!("{counter} grows too fast to be believed\n  hint: give {option}"))
    }

    pub fn writes(&self) -> Result<Amount, String> {
        let none = "no event was applied while it measured\n  hint: measure for more --seconds, or give --writes";
        Some(self.monthly(WRITES, "--writes")?).filter(|writes| *writes != Amount::ZERO).ok_or_else(|| none.into())
    }

    pub fn reads(&self) -> Result<Amount, String> {
        self.monthly(READS, "--reads")
    }
}
