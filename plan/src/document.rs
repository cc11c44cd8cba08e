//! Walks the TOML of a pipeline file, and notes each mistake instead of stopping at the first.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::Environment;
use crate::mistake::{Mistake, Mistakes, Place, Problem};

/// Shorter values are too likely to be ordinary words of a message.
const SHORTEST_SECRET: usize = 7;

pub(crate) struct Document<'d> {
    text: &'d str,
    folder: PathBuf,
    environment: Environment<'d>,
    /// Byte offset, message and hint.
    mistakes: RefCell<Vec<(usize, String, String)>>,
    /// The names and values that have been read from the environment.
    variables: RefCell<Vec<(String, String)>>,
}

impl Document<'_> {
    /// What `read` makes of the file's top table, unless a mistake was noted.
    pub fn read<T>(
        text: &str,
        path: &Path,
        profile: Option<&str>,
        environment: Environment,
        read: impl FnOnce(Entry) -> T,
    ) -> Result<T, Mistakes> {
        let path_from_root = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let folder = path_from_root.parent().unwrap_or(Path::new("")).into();
        let document =
            Document { text, folder, environment, mistakes: RefCell::default(), variables: RefCell::default() };
        let (table, errors) = DeTable::parse_recoverable(text);
        for error in &errors {
            let hint = "the file is TOML: put text in quotes, give each key once, and use \"\"\" around several lines";
            document.note(error.span().map_or(0, |span| span.start), error.message(), hint);
        }
        let mut table = table.into_inner();
        if let Some(problem) = crate::profile::apply(&mut table, profile).err().filter(|_| errors.is_empty()) {
            document.note(0, problem.message, problem.hint);
        }
        let root = Spanned::new(0..0, DeValue::Table(table));
        let value =
            errors.is_empty().then(|| read(Entry { document: &document, name: "", key_offset: 0, value: &root }));

        let mut noted = document.mistakes.into_inner();
        noted.sort();
        noted.dedup();
        let line_starts: Vec<_> =
            [0].into_iter().chain(text.match_indices('\n').map(|(offset, _)| offset + 1)).collect();
        let locate = |(offset, message, hint)| {
            let line = line_starts.partition_point(|&start| start <= offset);
            let column = text.get(line_starts[line - 1]..offset).map_or(0, |before| before.chars().count()) + 1;
            Mistake { line, column, message, hint }
        };
        value
            .filter(|_| noted.is_empty())
            .ok_or_else(|| Mistakes { path: path.into(), list: noted.into_iter().map(locate).collect() })
    }

    fn note(&self, offset: usize, message: impl Into<String>, hint: impl Into<String>) {
        // Any variable may be a secret, and a message may quote the text that it went into.
        let conceal = |text: String| {
            self.variables
                .borrow()
                .iter()
                .fold(text, |text, (name, value)| text.replace(value, &format!("${{{name}}}")))
        };
        self.mistakes.borrow_mut().push((offset, conceal(message.into()), conceal(hint.into())));
    }

    /// Replaces `${NAME}` and `${NAME:-default}`. `$${` stands for `${`.
    fn expand(&self, mut text: &str) -> Result<String, Problem> {
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                text = rest;
                continue;
            }
            let unclosed =
                || Problem::new("`${` has no closing `}`", "write ${NAME}, or $${ for the characters themselves");
            let (reference, after) = rest.split_once('}').ok_or_else(unclosed)?;
            let (name, default) =
                reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
            let value = (self.environment)(name).filter(|value| !value.is_empty() || default.is_none());
            self.variables
                .borrow_mut()
                .extend(value.clone().filter(|value| value.len() >= SHORTEST_SECRET).map(|value| (name.into(), value)));
            expanded.push_str(value.as_deref().or(default).ok_or_else(|| {
                let hint = format!("set it, or give a default as in ${{{name}:-value}}");
                Problem::new(format!("the environment variable {name} is not set"), hint).near(name)
            })?);
            text = after;
        }
        Ok(expanded + text)
    }
}

/// One key and its value. Each accessor notes a mistake when it returns `None`.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'d> {
    document: &'d Document<'d>,
    pub name: &'d str,
    key_offset: usize,
    value: &'d Spanned<DeValue<'d>>,
}

impl<'d> Entry<'d> {
    pub fn folder(self) -> &'d Path {
        &self.document.folder
    }

    /// Notes a mistake at the key.
    pub fn fail(self, message: impl Into<String>, hint: impl Into<String>) {
        self.document.note(self.key_offset, message, hint);
    }

    /// Notes a mistake in the value.
    pub fn report(self, problem: Problem) {
        let span = self.value.span();
        let written = self.document.text.get(span.clone()).unwrap_or_default();
        let inside = match &problem.place {
            Place::Start => None,
            Place::Word(word) => find_word(written, word),
            Place::At { line, column } => find_position(written, *line, *column),
        };
        self.document.note(span.start + inside.unwrap_or(0), problem.message, problem.hint);
    }

    pub fn check<T>(self, outcome: Result<T, Problem>) -> Option<T> {
        outcome.map_err(|problem| self.report(problem)).ok()
    }

    fn expect<T>(self, value: Option<T>, expected: &str, example: &str) -> Option<T> {
        self.check(value.ok_or_else(|| {
            let message = format!("`{}` must be {expected}, not {}", self.name, self.value.get_ref().type_str());
            Problem::new(message, format!("write it as in {} = {example}", self.name))
        }))
    }

    pub fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn is_string(self) -> bool {
        self.value.get_ref().is_str()
    }

    pub fn is_list(self) -> bool {
        self.value.get_ref().is_array()
    }

    /// Whether a mistake has been noted anywhere in the file.
    pub fn has_mistakes(self) -> bool {
        !self.document.mistakes.borrow().is_empty()
    }

    /// A string, a number or a boolean, as text.
    pub fn scalar(self) -> Option<String> {
        match self.value.get_ref() {
            DeValue::Boolean(value) => Some(value.to_string()),
            DeValue::Integer(_) => self.integer().map(|integer| integer.to_string()),
            _ => self.digits(),
        }
    }

    /// The value in JSON. A number keeps its digits, and since TOML has no null, `{}` stands for it.
    pub fn json(self) -> String {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        match self.value.get_ref() {
            DeValue::Table(table) if table.is_empty() => "null".into(),
            DeValue::Table(_) => {
                let member = |own: Entry| format!("{}:{}", quoted(own.name), own.json());
                format!("{{{}}}", self.entries().into_iter().map(member).collect::<Vec<_>>().join(","))
            }
            DeValue::Array(_) => {
                format!("[{}]", self.list().into_iter().map(Entry::json).collect::<Vec<_>>().join(","))
            }
            DeValue::String(_) => quoted(&self.string().unwrap_or_default()),
            DeValue::Datetime(time) => quoted(&time.to_string()),
            DeValue::Float(float) if float.as_str().ends_with(char::is_alphabetic) => quoted(float.as_str()),
            DeValue::Integer(integer) if integer.radix() != 10 => self.scalar().unwrap_or_default(),
            DeValue::Boolean(value) => value.to_string(),
            _ => self.digits().unwrap_or_default().trim_start_matches('+').into(),
        }
    }

    /// The string before the environment is read into it, which is safe to show.
    pub fn written(self) -> &'d str {
        self.value.get_ref().as_str().unwrap_or_default()
    }

    pub fn string(self) -> Option<String> {
        self.check(self.document.expand(self.expect(self.value.get_ref().as_str(), "a string", "\"…\"")?))
    }

    /// What `parse` makes of the string.
    pub fn parse<T>(self, parse: impl FnOnce(&str) -> Result<T, Problem>) -> Option<T> {
        self.check(parse(&self.string()?))
    }

    /// The value that the string names among `choices`.
    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Option<T> {
        self.parse(|name| {
            let chosen = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(name));
            chosen
                .map(|choice| choice.1)
                .ok_or_else(|| Problem::unknown(self.name, name, choices.iter().map(|choice| choice.0)))
        })
    }

    /// What a table's `type` chooses. After a mistake, the first of the choices.
    pub fn kind<T: Copy>(self, choices: &[(&str, T)]) -> T {
        let entry =
            Section { entry: self, entries: self.entries() }.require("type", &format!("type = \"{}\"", choices[0].0));
        entry.and_then(|entry| entry.choice(choices)).unwrap_or(choices[0].1)
    }

    /// A number's digits, with or without quotes around them.
    pub fn digits(self) -> Option<String> {
        match self.value.get_ref() {
            DeValue::Integer(integer) if integer.radix() == 10 => Some(integer.as_str().into()),
            DeValue::Float(float) => Some(float.as_str().into()),
            _ => self.string(),
        }
    }

    pub fn integer(self) -> Option<i64> {
        let integer = self.value.get_ref().as_integer();
        self.expect(
            integer.and_then(|integer| i64::from_str_radix(integer.as_str(), integer.radix()).ok()),
            "a whole number",
            "1",
        )
    }

    /// A whole number in `range`, which starts at zero or above.
    pub fn count(self, range: RangeInclusive<i64>) -> Option<usize> {
        let message = format!("`{}` must be from {} to {}", self.name, range.start(), range.end());
        let count = Some(self.integer()?).filter(|count| range.contains(count));
        self.check(count.map(|count| count as usize).ok_or_else(|| Problem::new(message, "choose a number in between")))
    }

    pub fn boolean(self) -> Option<bool> {
        self.expect(self.value.get_ref().as_bool(), "true or false", "true")
    }

    pub fn list(self) -> Vec<Entry<'d>> {
        let items = self
            .expect(self.value.get_ref().as_array(), "a list", "[\"a\", \"b\"]")
            .into_iter()
            .flat_map(|items| items.iter());
        items.map(|value| Entry { value, key_offset: value.span().start, ..self }).collect()
    }

    /// A value, or a list of them.
    pub fn one_or_more(self) -> Vec<Entry<'d>> {
        let items = if self.is_list() { self.list() } else { vec![self] };
        if items.is_empty() {
            self.fail(format!("`{}` is empty", self.name), "list one or more");
        }
        items
    }

    pub fn entries(self) -> Vec<Entry<'d>> {
        let table = self.expect(self.value.get_ref().as_table(), "a table", "{ key = \"…\" }").into_iter().flatten();
        table.map(|(key, value)| Entry { name: key.get_ref(), key_offset: key.span().start, value, ..self }).collect()
    }

    /// The entry under `key` of a table that has been read as a section.
    pub fn get(self, key: &str) -> Option<Entry<'d>> {
        self.entries().into_iter().find(|entry| entry.name == key)
    }

    /// A table that may hold only the `known` keys.
    pub fn section(self, known: &[&str]) -> Section<'d> {
        let entries = self.entries();
        for entry in entries.iter().filter(|entry| !known.contains(&entry.name)) {
            let problem = Problem::unknown("key", entry.name, known);
            entry.fail(problem.message, problem.hint);
        }
        Section { entry: self, entries }
    }
}

pub(crate) struct Section<'d> {
    pub entry: Entry<'d>,
    entries: Vec<Entry<'d>>,
}

impl<'d> Section<'d> {
    pub fn get(&self, key: &str) -> Option<Entry<'d>> {
        self.entries.iter().copied().find(|entry| entry.name == key)
    }

    pub fn require(&self, key: &str, example: &str) -> Option<Entry<'d>> {
        let entry = self.get(key);
        if entry.is_none() && self.entry.is_table() {
            self.entry.fail(format!("`{key}` is missing"), format!("add it, as in {example}"));
        }
        entry
    }

    /// The entries of the table under `key`, if there is one.
    pub fn entries(&self, key: &str) -> Vec<Entry<'d>> {
        self.get(key).map(Entry::entries).unwrap_or_default()
    }
}

fn find_word(written: &str, word: &str) -> Option<usize> {
    let is_letter = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (written, word) = (written.to_ascii_lowercase(), word.to_ascii_lowercase());
    let mut offsets = written.match_indices(&word).map(|(offset, _)| offset);
    offsets.find(|&offset| {
        !written[..offset].ends_with(is_letter) && !written[offset + word.len()..].starts_with(is_letter)
    })
}

/// Where a line and column of a string's content lie in the string as it is written, quotes included.
fn find_position(written: &str, line: usize, column: usize) -> Option<usize> {
    let content = match written.strip_prefix("\"\"\"").or_else(|| written.strip_prefix("'''")) {
        Some(rest) => rest.strip_prefix("\r\n").or_else(|| rest.strip_prefix('\n')).unwrap_or(rest),
        None => written.get(1..)?,
    };
    let start: usize = content.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum();
    let (within, _) = content[start..].char_indices().nth(column.checked_sub(1)?)?;
    Some(written.len() - content.len() + start + within)
}
