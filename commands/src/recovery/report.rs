//! What a verification has found in one source.

use foldline_stores::log::as_time;
use serde::Serialize;

/// A report lists this many findings, and counts the others.
const LISTED: usize = 1000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    /// One word, for programs.
    pub kind: &'static str,
    /// A sentence, which also names the file, stream and version.
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<i64>,
}

impl Finding {
    pub fn new(kind: &'static str, detail: impl Into<String>) -> Finding {
        Finding { kind, detail: detail.into(), ..Finding::default() }
    }

    pub fn in_file(kind: &'static str, file: &str, what: impl std::fmt::Display) -> Finding {
        Finding { file: Some(file.into()), ..Finding::new(kind, format!("{file}: {what}")) }
    }

    pub fn at_version(self, stream_type: &str, stream_id: &str, version: i64) -> Finding {
        Finding {
            detail: format!("{stream_type} {stream_id}, version {version}: {}", self.detail),
            stream_type: Some(stream_type.into()),
            stream_id: Some(stream_id.into()),
            version: Some(version),
            ..self
        }
    }
}

/// Of a log, or of the archive of one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    pub events: u64,
    pub audit_rows: u64,
    /// Of the events, whatever their order and their places.
    #[serde(serialize_with = "as_hex")]
    pub content_hash: u128,
    #[serde(serialize_with = "as_optional_time")]
    pub last_event_at: Option<i64>,
}

fn as_optional_time<S: serde::Serializer>(time: &Option<i64>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(as_time::text).serialize(serializer)
}

fn as_hex<S: serde::Serializer>(hash: &u128, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{hash:032x}"))
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub source: String,
    /// What was looked at, a phrase for each.
    pub checked: Vec<String>,
    pub findings: Vec<Finding>,
    /// How many further findings there were.
    pub unlisted: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Totals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<Totals>,
}

impl Report {
    pub fn new(source: &str) -> Report {
        Report { source: source.into(), ..Report::default() }
    }

    pub fn add(&mut self, finding: Finding) {
        if self.findings.len() < LISTED { self.findings.push(finding) } else { self.unlisted += 1 }
    }

    /// Its findings, indented, and without the control characters that a damaged name may have.
    pub fn lines(&self) -> Vec<String> {
        let line = |finding: &Finding| format!("  {}: {}", finding.kind, finding.detail.replace(char::is_control, " "));
        let rest = (self.unlisted > 0).then(|| format!("  and {} more", self.unlisted));
        self.findings.iter().map(line).chain(rest).collect()
    }
}
