//! What a request gives: the parameters of a `GET`, or the JSON object of a `POST`.

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::http::{self, PAGE_BYTES, PAGE_ROWS, Problem};
use crate::serve::{self, Caller};

pub(super) struct Input {
    query: Option<String>,
    body: Bytes,
    pub actor: String,
}

/// Which rows of a list are asked for.
pub(super) struct Page {
    after: usize,
    pub limit: usize,
}

impl Input {
    pub async fn read(head: &Parts, body: Incoming, caller: &Caller) -> Result<Input, Box<Problem>> {
        let body = serve::read_body(body).await.map_err(|refusal| serve::problem_of(&refusal))?;
        let actor = caller.actor.clone().unwrap_or_else(|| "operator".into());
        Ok(Input { query: head.uri.query().map(String::from), body, actor })
    }

    /// The values of these parameters. Any other is refused.
    pub fn parameters<const N: usize>(&self, names: [&str; N]) -> Result<[Option<String>; N], Box<Problem>> {
        let mut values = [const { None }; N];
        for (name, value) in http::parameters(self.query.as_deref()) {
            let index = names.iter().position(|own| *own == name).ok_or_else(|| http::no_parameter(&name, &names))?;
            values[index] = Some(value.into());
        }
        Ok(values)
    }

    pub fn body<T: DeserializeOwned>(&self) -> Result<T, Box<Problem>> {
        let text = if self.body.is_empty() { &b"{}"[..] } else { &self.body };
        serde_json::from_slice(text).map_err(|error| Problem::invalid(format!("the body does not fit: {error}")))
    }
}

pub(super) fn required<T>(name: &str, value: Option<T>) -> Result<T, Box<Problem>> {
    value.ok_or_else(|| Problem::invalid(format!("`{name}` is missing")))
}

pub(super) fn reason(text: &str) -> Result<String, Box<Problem>> {
    crate::arguments::reason(text).map_err(Problem::invalid)
}

pub(super) fn ids(ids: Vec<String>) -> Result<Vec<String>, Box<Problem>> {
    let most = PAGE_ROWS[1];
    Some(ids)
        .filter(|ids| (1..=most).contains(&ids.len()))
        .ok_or_else(|| Problem::invalid(format!("`ids` must name from 1 to {most}")))
}

impl Page {
    pub fn new(after: Option<String>, limit: Option<String>) -> Result<Page, Box<Problem>> {
        let after = after.map_or(Ok(0), |text| http::number("after", &text, 0..=i64::MAX))? as usize;
        Ok(Page { after, limit: limit.map_or(Ok(PAGE_ROWS[0]), |text| http::limit(&text))? })
    }

    pub fn of<T>(&self, all: &[T], show: impl Fn(&T) -> Value) -> Value {
        let mut bytes = 0;
        let fits = |row: &Value| {
            let before = bytes;
            bytes += row.to_string().len();
            before <= PAGE_BYTES
        };
        let rows: Vec<_> = all.iter().skip(self.after).take(self.limit).map(show).take_while(fits).collect();
        let next = Some(self.after + rows.len()).filter(|next| *next < all.len());
        json!({ "total": all.len(), "rows": rows, "next": next })
    }
}
