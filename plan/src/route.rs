//! The paths that a pipeline file gives its commands and tables.

use crate::document::Entry;
use crate::mistake::Problem;

/// The first segments of the paths that every service has.
const RESERVED: [&str; 11] = [
    "audit",
    "commands",
    "console",
    "health",
    "history",
    "metrics",
    "openapi.json",
    "ready",
    "staleness",
    "status",
    "tables",
];
const MOST_PARAMETERS: usize = 16;

#[derive(Clone, Debug)]
pub struct Route {
    /// As in `/orders/{id}/pay`.
    pub path: String,
    pub parameters: Vec<String>,
    /// The path without the names of its parameters.
    shape: String,
}

fn parse(path: &str) -> Result<Route, Problem> {
    let wrong = |message: &str| Problem::new(message, "write it as in \"/things/{id}/close\"");
    let segments = path.strip_prefix('/').ok_or_else(|| wrong("a route starts with /"))?.split('/');
    let mut route = Route { path: path.into(), parameters: Vec::new(), shape: String::new() };
    for (index, segment) in segments.enumerate() {
        let parameter = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        let word = parameter.unwrap_or(segment);
        let is_plain = word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.~:".contains(letter));
        if !is_plain || word.trim_matches('.').is_empty() {
            return Err(wrong("each segment of a route is a word of letters, digits, - and _, or a {parameter}"));
        }
        if index == 0 && (parameter.is_some() || RESERVED.contains(&word)) {
            let hint = format!("start it with a word other than {}", RESERVED.join(", "));
            return Err(Problem::new("this route would hide one that every service has", hint));
        }
        route.parameters.extend(parameter.map(str::to_string));
        route.shape.extend(["/", if parameter.is_some() { "{}" } else { word }]);
    }
    if route.parameters.len() > MOST_PARAMETERS {
        return Err(wrong(&format!("a route has at most {MOST_PARAMETERS} parameters")));
    }
    Ok(route)
}

/// The routes of one HTTP method.
#[derive(Default)]
pub(crate) struct Routes(Vec<String>);

impl Routes {
    pub fn read(&mut self, entry: Entry) -> Option<Route> {
        let route = entry.parse(parse)?;
        if self.0.contains(&route.shape) {
            entry.fail("another route has this path", "give each a path of its own");
        }
        self.0.push(route.shape.clone());
        Some(route)
    }
}
