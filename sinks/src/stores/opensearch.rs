//! OpenSearch: an index for each table and generation, served under the alias `PREFIX-TABLE`.
//!
//! A write cannot depend on another document. So each writer has an alias of its own for each index, which its
//! successor takes away, and the control record's turn is the version of what it writes.

use arrow::datatypes::DataType;
use foldline_model::{render, types};
use foldline_plan::saga::Provider;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::http::{parse, until_admitted};
use super::keyed::{Change, Documents};
use super::{Catalog, Control, Fault, Place};
use foldline_stores::http;

pub(super) struct OpenSearch {
    client: Client,
    provider: Provider,
    prefix: String,
    /// The sequence number and primary term of the control record as it was last seen.
    seen: [Value; 2],
}

fn mapping(data_type: &DataType) -> Value {
    match types::storable(data_type).unwrap_or(DataType::Utf8) {
        DataType::Boolean => json!({"type": "boolean"}),
        DataType::Int32 | DataType::Int64 => json!({"type": "long"}),
        DataType::Float64 | DataType::Decimal128(..) => json!({"type": "double", "ignore_malformed": true}),
        DataType::Date32 | DataType::Timestamp(..) => json!({"type": "date", "ignore_malformed": true}),
        DataType::Struct(fields) => {
            let parts = fields.iter().map(|field| (field.name().clone(), mapping(field.data_type())));
            json!({"dynamic": false, "properties": parts.collect::<Map<_, _>>()})
        }
        DataType::List(item) => mapping(item.data_type()),
        _ if matches!(data_type, DataType::Map(..)) => json!({"type": "object", "enabled": false}),
        _ => json!({"type": "keyword", "ignore_above": 8191, "fields": {"text": {"type": "text"}}}),
    }
}

impl OpenSearch {
    pub fn connect(provider: &Provider, prefix: &str) -> Result<OpenSearch, Fault> {
        let client = http::client_for(&provider.url, &provider.headers).map_err(Fault::Failed)?;
        Ok(OpenSearch { client, provider: provider.clone(), prefix: prefix.into(), seen: Default::default() })
    }

    /// `None` if the answer has the status `spared`.
    fn send(
        &self,
        method: Method,
        path: &str,
        body: String,
        spared: Option<StatusCode>,
    ) -> Result<Option<bytes::Bytes>, Fault> {
        let url = format!("{}/{path}", self.provider.url.as_str().trim_end_matches('/'));
        until_admitted(|| {
            let request = self.client.request(method.clone(), &url).header(CONTENT_TYPE, "application/json");
            match http::exchange(request.body(body.clone())).map_err(Fault::Failed)? {
                (status, answer) if status.is_success() => Ok(Some(Some(answer))),
                (status, _) if Some(status) == spared => Ok(Some(None)),
                (StatusCode::TOO_MANY_REQUESTS, _) => Ok(None),
                (StatusCode::CONFLICT, _) => Err(Fault::Fenced),
                (status, answer) => {
                    let error = &parse::<Value>(&answer).unwrap_or_default()["error"];
                    Err(Fault::Failed(format!(
                        "it answers {status}: {}",
                        error["reason"].as_str().unwrap_or("no reason")
                    )))
                }
            }
        })
    }

    fn ask(&self, method: Method, path: &str, body: Value) -> Result<bytes::Bytes, Fault> {
        Ok(self.send(method, path, body.to_string(), None)?.unwrap_or_default())
    }

    /// `Null` if it is not there.
    fn get(&self, path: &str) -> Result<Value, Fault> {
        self.send(Method::GET, path, String::new(), Some(StatusCode::NOT_FOUND))?
            .map_or(Ok(Value::Null), |body| parse(&body))
    }

    fn create(&self, index: &str, mappings: Value) -> Result<(), Fault> {
        // A refresh interval that is not set lets an index that nobody searches go stale.
        let settings = json!({"auto_expand_replicas": "0-1", "refresh_interval": "1s"});
        match self.get(&format!("{index}/_alias"))? {
            Value::Null => self.ask(Method::PUT, index, json!({"settings": settings, "mappings": mappings})).map(drop),
            _ => Ok(()),
        }
    }

    fn served(&self, table: &str) -> String {
        format!("{}-{table}", self.prefix)
    }

    /// No pattern that starts with the prefix finds a row twice.
    fn index(&self, space: &str, table: &str) -> String {
        format!("foldline-{}-{table}-{space}", self.prefix)
    }

    fn own_alias(&self, control: &Control, space: &str, table: &str) -> String {
        format!("{}-{}", self.index(space, table), control.writer)
    }
}

impl Catalog for OpenSearch {
    fn control(&mut self) -> Result<Option<String>, Fault> {
        let found = self.get(&format!("{}/_doc/control", self.index("control", "foldline_sink")))?;
        self.seen = ["_seq_no", "_primary_term"].map(|name| found[name].clone());
        Ok(found["_source"]["record"].as_str().map(String::from))
    }

    fn swap(&mut self, old: Option<&Control>, new: &Control) -> Result<(), Fault> {
        let index = self.index("control", "foldline_sink");
        let condition = match old {
            Some(_) => format!("if_seq_no={}&if_primary_term={}", self.seen[0], self.seen[1]),
            None => self.create(&index, json!({"enabled": false})).map(|()| "op_type=create".into())?,
        };
        let answer =
            self.ask(Method::PUT, &format!("{index}/_doc/control?{condition}"), json!({"record": new.text}))?;
        let answer: Value = parse(&answer)?;
        self.seen = ["_seq_no", "_primary_term"].map(|name| answer[name].clone());
        Ok(())
    }

    fn open(&mut self, Place { control, space, table }: Place) -> Result<(), Fault> {
        let (index, served) = (self.index(space, &table.name), self.served(&table.name));
        let behind = self.get(&format!("{served}/_alias"))?;
        if behind
            .as_object()
            .into_iter()
            .flat_map(Map::keys)
            .any(|other| !other.starts_with(&self.index("", &table.name)))
        {
            return Err(Fault::Taken(format!("`{served}` was not made by this sink, so it is left alone")));
        }
        self.create(&index, mapping(&DataType::Struct(table.fields.clone().into())))?;
        let found = self.get(&format!("{index}/_alias"))?;
        let others = found[&index]["aliases"]
            .as_object()
            .into_iter()
            .flat_map(Map::keys)
            .filter(|alias| alias.starts_with(&index));
        let mut actions: Vec<_> = others.map(|alias| json!({"remove": {"index": index, "alias": alias}})).collect();
        actions.push(json!({"add": {"index": index, "alias": self.own_alias(control, space, &table.name)}}));
        self.ask(Method::POST, "_aliases", json!({"actions": actions})).map(drop)
    }

    fn is_intact(&mut self, Place { space, table, .. }: Place, _: Option<i64>) -> Result<bool, Fault> {
        let index = self.index(space, &table.name);
        Ok(self.get(&format!("{index}/_alias"))?[&index]["aliases"].get(self.served(&table.name)).is_some())
    }

    /// A writer that stalls between the two steps can turn the aliases back. Its successor then finds them not intact.
    fn cut_over(&mut self, old: &Control, new: &Control) -> Result<(), Fault> {
        let mut actions = Vec::new();
        for (name, table) in
            new.spaces.iter().flat_map(|(name, space)| space.tables.iter().map(move |table| (name, table)))
        {
            let (index, alias) = (self.index(name, table), self.served(table));
            if new.serving.as_ref() == Some(name) {
                self.send(Method::POST, &format!("{index}/_refresh"), String::new(), None)?;
                actions.push(json!({"add": {"index": index, "alias": alias}}));
            } else if self.get(&format!("{index}/_alias"))?[&index]["aliases"].get(&alias).is_some() {
                actions.push(json!({"remove": {"index": index, "alias": alias}}));
            }
        }
        self.swap(Some(old), new)?;
        self.ask(Method::POST, "_aliases", json!({"actions": actions})).map(drop)
    }

    fn remove(&mut self, _: &Control, space: &str, table: &str) -> Result<(), Fault> {
        self.send(Method::DELETE, &self.index(space, table), String::new(), Some(StatusCode::NOT_FOUND)).map(drop)
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    _scroll_id: String,
    _shards: Value,
    #[serde(borrow)]
    hits: Hits<'a>,
}

#[derive(Deserialize)]
struct Hits<'a> {
    #[serde(borrow)]
    hits: Vec<Hit<'a>>,
}

#[derive(Deserialize)]
struct Hit<'a> {
    _id: String,
    #[serde(borrow)]
    _source: &'a RawValue,
}

impl Documents for OpenSearch {
    const REQUEST: (usize, usize) = (5000, 5 << 20);

    fn put(&mut self, Place { control, space, table }: Place, changes: &[Change]) -> Result<(), Fault> {
        let alias = self.own_alias(control, space, &table.name);
        let path = format!("{alias}/_bulk?require_alias=true&filter_path=items.*.status,items.*.error.type");
        let mut left: Vec<_> = changes.iter().collect();
        until_admitted(|| {
            let mut body = String::new();
            for (key, document) in &left {
                body.push_str(if document.is_some() { r#"{"index":{"_id":"# } else { r#"{"delete":{"_id":"# });
                render::string(key, &mut body);
                body.push_str(&format!(",\"version\":{},\"version_type\":\"external_gte\"}}}}\n", control.turn));
                body.extend(document.iter().flat_map(|document| [document, "\n"]));
            }
            let answer: Value = parse(&self.send(Method::POST, &path, body, None)?.unwrap_or_default())?;
            // Each change succeeds or fails by itself.
            for (index, change) in std::mem::take(&mut left).into_iter().enumerate() {
                let item = &answer["items"][index][if change.1.is_some() { "index" } else { "delete" }];
                match (item["status"].as_u64(), item["error"]["type"].as_str()) {
                    (Some(_), None) => {}
                    (Some(429 | 503), _) => left.push(change),
                    (Some(404 | 409), _) => return Err(Fault::Fenced),
                    (Some(400), Some(kind)) => return Err(Fault::Refused(format!("{kind} in `{}`", table.name))),
                    (_, kind) => return Err(Fault::Failed(kind.unwrap_or("its answer lacks a row").into())),
                }
            }
            Ok(left.is_empty().then_some(()))
        })
    }

    fn scan(&mut self, Place { space, table, .. }: Place, each: &mut dyn FnMut(&str, &str)) -> Result<(), Fault> {
        let index = self.index(space, &table.name);
        self.send(Method::POST, &format!("{index}/_refresh"), String::new(), None)?;
        let mut body =
            self.ask(Method::POST, &format!("{index}/_search?scroll=1m"), json!({"size": 5000, "sort": ["_doc"]}))?;
        loop {
            let Page { _scroll_id: scroll, _shards: shards, hits: Hits { hits } } = parse(&body)?;
            if shards["successful"] != shards["total"] {
                return Err(Fault::Failed(format!("a shard of `{index}` does not answer")));
            }
            if hits.is_empty() {
                return self.ask(Method::DELETE, "_search/scroll", json!({"scroll_id": scroll})).map(drop);
            }
            hits.iter().for_each(|hit| each(&hit._id, hit._source.get()));
            body = self.ask(Method::POST, "_search/scroll", json!({"scroll": "1m", "scroll_id": scroll}))?;
        }
    }
}
