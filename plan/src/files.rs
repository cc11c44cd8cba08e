//! Where files are, and how they are read.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use encoding_rs::Encoding;
use foldline_model::notation::Notation;
use globset::{GlobBuilder, GlobMatcher};

use crate::declare::duration;
use crate::document::{Entry, Section};
use crate::mistake::Problem;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// An absolute path.
    Local(PathBuf),
    /// `key` has no slash at either end.
    Remote { cloud: Cloud, bucket: String, key: String },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cloud {
    S3,
    Gcs,
    Azure,
}

const SCHEMES: [(&str, Cloud); 5] =
    [("s3", Cloud::S3), ("s3a", Cloud::S3), ("gs", Cloud::Gcs), ("az", Cloud::Azure), ("azure", Cloud::Azure)];

impl Location {
    pub(crate) fn read(entry: Entry) -> Option<Location> {
        entry.parse(|url| Location::parse(url, entry.folder()))
    }

    /// A URL or a path, which starts at the absolute `folder` if it is relative.
    /// An error never repeats the URL, since a wrong one may hold a secret.
    pub fn parse(url: &str, folder: &Path) -> Result<Location, Problem> {
        let wrong = |message: &str| Problem::new(message, "write a path, or a URL as in s3://bucket/folder");
        let Some((scheme, rest)) = url.split_once("://") else {
            return if url.trim().is_empty() {
                Err(wrong("the url is empty"))
            } else {
                Ok(Location::Local(resolve(&folder.join(url))))
            };
        };
        if scheme.eq_ignore_ascii_case("file") {
            let path = url::Url::parse(&url.replace('?', "%3F").replace('#', "%23"))
                .ok()
                .and_then(|url| url.to_file_path().ok());
            return path.map(Location::Local).ok_or_else(|| wrong("a file:// URL needs an absolute path"));
        }
        let known = SCHEMES.iter().find(|known| known.0.eq_ignore_ascii_case(scheme));
        let cloud = known.ok_or_else(|| wrong("the URL's scheme is none of s3, gs, az and file"))?.1;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains(['@', ':']) || rest.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
            let hint =
                "give credentials and the endpoint in the environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL";
            return Err(Problem::new("a URL may not hold credentials, a port or a query", hint));
        }
        if bucket.is_empty() || !bucket.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter)) {
            return Err(wrong("the URL has no valid bucket name"));
        }
        Ok(Location::Remote { cloud, bucket: bucket.into(), key: key.trim_matches('/').into() })
    }

    pub fn join(&self, relative: &str) -> Location {
        match self {
            Location::Local(path) => Location::Local(path.join(relative)),
            Location::Remote { cloud, bucket, key } => {
                let key = format!("{key}/{relative}").trim_matches('/').into();
                Location::Remote { cloud: *cloud, bucket: bucket.clone(), key }
            }
        }
    }

    /// The path from this folder to `other`, if that is inside it or the same.
    pub fn path_to(&self, other: &Location) -> Option<String> {
        let (folder, other) = (format!("{self}/").replace("//", "/"), format!("{other}/").replace("//", "/"));
        other.strip_prefix(&folder).map(str::to_string)
    }
}

/// Takes `.` and `..` out of a path, whether or not all of it exists.
fn resolve(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            resolved = resolved.canonicalize().unwrap_or(resolved);
            resolved.pop();
        } else {
            resolved.push(component);
        }
    }
    resolved
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Location::Local(path) => path.display().fmt(out),
            Location::Remote { cloud, bucket, key } => {
                let scheme = SCHEMES.iter().find(|known| known.1 == *cloud).map_or("", |known| known.0);
                write!(out, "{scheme}://{bucket}{}{key}", if key.is_empty() { "" } else { "/" })
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Parquet,
    Json,
    Csv,
    Avro,
}

/// The files of a source or of a reference table.
#[derive(Clone, Debug)]
pub struct Files {
    pub location: Location,
    /// If the url has a wildcard: the folder before it, and the pattern from there on.
    pub glob: Option<(Location, GlobMatcher)>,
    /// `None` leaves it to each file's extension.
    pub format: Option<Format>,
    pub delimiter: Option<u8>,
    /// Of text without a byte-order mark, unless that is UTF-8.
    pub encoding: Option<&'static Encoding>,
    pub notation: Notation,
    /// The names of the columns of CSV files that have no header.
    pub column_names: Option<Vec<String>>,
    /// How often a running pipeline looks for new files.
    pub poll_interval: Duration,
}

impl Files {
    pub(crate) const KEYS: [&str; 8] =
        ["url", "format", "encoding", "decimal", "delimiter", "header", "columns", "poll_interval"];

    /// Where its paths start, and the pattern that they must match. A path that exists is no pattern.
    pub fn root(&self) -> (&Location, Option<&GlobMatcher>) {
        let is_spelled_out = matches!(&self.location, Location::Local(path) if path.exists());
        self.glob
            .as_ref()
            .filter(|_| !is_spelled_out)
            .map_or((&self.location, None), |(root, pattern)| (root, Some(pattern)))
    }

    /// A pattern that matches a folder takes everything in it.
    pub fn wants(pattern: Option<&GlobMatcher>, path: &Path) -> bool {
        pattern.is_none_or(|pattern| path.ancestors().any(|path| !path.is_empty() && pattern.is_match(path)))
    }

    /// `column_names` is asked only if the files have no header.
    pub(crate) fn read(section: &Section, column_names: impl FnOnce() -> Vec<String>) -> Files {
        let url = section.require("url", "url = \"events/\"");
        let place = url.and_then(|entry| {
            entry.parse(|url| Ok((Location::parse(url, entry.folder())?, glob(url, entry.folder()))))
        });
        let (location, glob) = place.unwrap_or((Location::Local(PathBuf::from("\0")), None));
        let formats =
            [("parquet", Format::Parquet), ("json", Format::Json), ("csv", Format::Csv), ("avro", Format::Avro)];
        let format = section.get("format").and_then(|entry| entry.choice(&formats));
        for entry in ["delimiter", "header", "decimal"].into_iter().filter_map(|key| section.get(key)) {
            if format.is_some_and(|format| format != Format::Csv) {
                entry.fail(format!("`{}` applies only to CSV", entry.name), "remove it, or set format = \"csv\"");
            }
        }
        let delimiter = section.get("delimiter").and_then(|entry| {
            entry.parse(|text| match text.as_bytes() {
                [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
                b"\\t" => Ok(b'\t'),
                _ => Err(Problem::new("the delimiter must be one ASCII character", "write it as in \";\" or \"\\t\"")),
            })
        });
        let column_names = (section.get("header").and_then(Entry::boolean) == Some(false)).then(column_names);
        let poll_interval = section.get("poll_interval").and_then(|entry| entry.parse(duration));
        let encoding = section.get("encoding").and_then(|entry| {
            let unknown =
                || Problem::new("this is no known encoding", "write it as in \"windows-1252\" or \"shift_jis\"");
            entry.parse(|label| Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown))
        });
        Files {
            encoding: encoding.filter(|encoding| *encoding != encoding_rs::UTF_8),
            notation: notation(section),
            location,
            glob,
            format,
            delimiter,
            column_names,
            poll_interval: poll_interval.unwrap_or(Duration::from_secs(1)),
        }
    }
}

/// Beside `decimal`, which only files have.
pub(crate) const NOTATION_KEYS: [&str; 2] = ["dates", "epoch"];

pub(crate) fn notation(section: &Section) -> Notation {
    Notation {
        decimal_mark: section.get("decimal").and_then(|entry| entry.choice(&[(",", ','), (".", '.')])),
        is_day_first: section.get("dates").and_then(|entry| entry.choice(&[("dmy", true), ("mdy", false)])),
        epoch_places: section.get("epoch").and_then(|entry| entry.choice(&[("s", 0), ("ms", 3), ("us", 6), ("ns", 9)])),
    }
}

/// A url that is no valid pattern is taken as it is spelled.
fn glob(url: &str, folder: &Path) -> Option<(Location, GlobMatcher)> {
    let start = url[..url.find(['*', '?', '[', '{'])?].rfind('/').map_or(0, |slash| slash + 1);
    let root = Location::parse(if start == 0 { "." } else { &url[..start] }, folder).ok()?;
    let pattern = GlobBuilder::new(url[start..].trim_end_matches('/')).literal_separator(true).build().ok()?;
    Some((root, pattern.compile_matcher()))
}

/// A name as a path segment that means the same to every store and reader.
pub fn segment(name: &str) -> String {
    let is_plain = |(position, byte): (usize, u8)| {
        byte.is_ascii_lowercase() || byte.is_ascii_digit() || (byte == b'_' && position > 0)
    };
    name.bytes()
        .enumerate()
        .map(|each| if is_plain(each) { char::from(each.1).to_string() } else { format!("-{:02x}", each.1) })
        .collect()
}
