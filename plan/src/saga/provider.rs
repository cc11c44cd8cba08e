//! An outside service that steps call. Its address and its headers may be secrets.

use std::fmt;

use url::Url;

use crate::document::{Entry, Section};
use crate::mistake::Problem;

/// The runner sets these.
const OWN_HEADERS: [&str; 4] = ["idempotency-key", "host", "content-length", "transfer-encoding"];

#[derive(Clone)]
pub struct Provider {
    pub name: String,
    pub url: Url,
    pub headers: Vec<(String, String)>,
}

impl fmt::Debug for Provider {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the provider {}", self.name)
    }
}

pub(super) fn header_name(entry: Entry) -> Option<String> {
    let name = entry.name.to_ascii_lowercase();
    if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter)) {
        entry.fail("this cannot name a header", "use letters, digits and -");
    } else if OWN_HEADERS.contains(&name.as_str()) {
        entry.fail(format!("Foldline sets the header {} itself", entry.name), "remove it");
    } else {
        return Some(name);
    }
    None
}

fn address(text: &str) -> Result<Url, Problem> {
    match Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        Some(url) if url.authority().contains('@') => {
            Err(Problem::new("this URL may have no user or password", "send them as headers.Authorization"))
        }
        Some(url) => Ok(url),
        None => Err(Problem::new("this is not an HTTP URL", "write it as in \"https://api.example.com/v1\"")),
    }
}

impl Provider {
    pub(crate) fn read(entry: Entry) -> Provider {
        Provider::of(&entry.section(&["url", "headers"]))
    }

    pub(crate) fn of(section: &Section) -> Provider {
        let url = section.require("url", "url = \"https://api.example.com\"").and_then(|entry| entry.parse(address));
        let value = |text: &str| match text.trim().bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
            true => Ok(text.trim().to_string()),
            false => Err(Problem::new("a header's value is one line of ASCII", "encode it as the provider asks")),
        };
        let headers = section.entries("headers").into_iter().filter_map(|own| header_name(own).zip(own.parse(value)));
        Provider {
            name: section.entry.name.into(),
            url: url.unwrap_or_else(|| Url::parse("http://invalid").expect("it is a URL")),
            headers: headers.collect(),
        }
    }
}
