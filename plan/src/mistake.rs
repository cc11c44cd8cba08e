//! What is wrong with a pipeline file, and where.

use std::fmt;
use std::path::PathBuf;

/// A mistake whose place in the file is not known yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{message}\n  hint: {hint}")]
pub struct Problem {
    pub message: String,
    pub hint: String,
    pub(crate) place: Place,
}

/// A place inside a string of the file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Start,
    Word(String),
    At { line: usize, column: usize },
}

impl Problem {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Problem { message: message.into(), hint: hint.into(), place: Place::Start }
    }

    pub(crate) fn near(self, word: impl Into<String>) -> Self {
        Problem { place: Place::Word(word.into()), ..self }
    }

    /// A name that is none of `known`.
    pub(crate) fn unknown<S: AsRef<str>>(kind: &str, name: &str, known: impl IntoIterator<Item = S>) -> Self {
        const LISTED: usize = 24;
        let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_string()).collect();
        let distance = |other: &String| strsim::damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
        let closest = known.iter().filter(|_| name.len() < 200).min_by_key(|other| distance(other));
        let hint = match closest.filter(|other| distance(other) <= (name.len() / 3).max(1)) {
            Some(other) => format!("did you mean `{other}`?"),
            None if known.is_empty() => "none is declared".into(),
            None if known.len() > LISTED => "check its spelling against the manual".into(),
            None => format!("choose from: {}", known.join(", ")),
        };
        Problem::new(format!("unknown {kind} `{name}`"), hint).near(name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mistake {
    pub line: usize,
    pub column: usize,
    pub message: String,
    pub hint: String,
}

/// Every mistake in one file, in its order. The file's own lines are not shown, as they may hold secrets.
#[derive(Debug, thiserror::Error)]
pub struct Mistakes {
    pub path: PathBuf,
    pub list: Vec<Mistake>,
}

impl fmt::Display for Mistakes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let path = self.path.display();
        write!(out, "{path} has {} mistake{}", self.list.len(), if self.list.len() == 1 { "" } else { "s" })?;
        for Mistake { line, column, message, hint } in &self.list {
            write!(out, "\n\n{path}:{line}:{column}: {message}\n  hint: {hint}")?;
        }
        Ok(())
    }
}
