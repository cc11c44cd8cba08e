//! DynamoDB: a table for each table and generation. It has no aliases, so the control item names those that serve.

use std::collections::HashMap;
use std::time::Duration;

use arrow::datatypes::DataType;
use foldline_model::render;
use foldline_plan::table::Table;
use foldline_stores::{aws_credentials, aws_region, block_on, without_secrets};
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Method, Url};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::http::{parse, until_admitted};
use super::keyed::{Change, Documents};
use super::{Catalog, Control, Fault, Place};
use foldline_stores::http;

const KEY: &str = "foldline_key";
const BUSY: [&str; 4] = ["Throttling", "ThroughputExceeded", "RequestLimitExceeded", "TransactionConflict"];

pub(super) struct DynamoDb {
    client: Client,
    url: Url,
    region: String,
    credentials: AwsCredentialProvider,
    prefix: String,
}

fn key(text: &str) -> Value {
    json!({KEY: {"S": text}})
}

fn failed(cause: impl ToString) -> Fault {
    Fault::Failed(without_secrets(cause.to_string()))
}

/// Lists and structs are kept as JSON in a string, and so is a float that DynamoDB's numbers cannot hold.
fn attribute(json: &str, data_type: &DataType) -> Result<Value, Fault> {
    let fits = || json.parse().is_ok_and(|number: f64| number == 0.0 || (1e-129..1e125).contains(&number.abs()));
    Ok(match json.as_bytes() {
        b"null" => json!({"NULL": true}),
        b"true" | b"false" => json!({"BOOL": json == "true"}),
        [b'"', ..] => json!({"S": parse::<String>(json.as_bytes())?}),
        _ if data_type.is_numeric() && fits() => json!({"N": json}),
        _ => json!({"S": json}),
    })
}

/// The document from which the item was made.
fn document(table: &Table, item: &Value) -> String {
    let mut out = String::new();
    for field in &table.fields {
        let (own, data_type) = (&item[field.name()], field.data_type());
        out.push_str(&format!("{}\"{}\":", if out.is_empty() { '{' } else { ',' }, field.name()));
        match (own["S"].as_str(), own["N"].as_str(), data_type) {
            (Some(text), ..) if data_type.is_nested() => out.push_str(text),
            (Some(text), ..) => render::string(text, &mut out),
            // DynamoDB drops the zeros at the end of a number.
            (_, Some(number), DataType::Decimal128(_, scale @ 1..)) => {
                let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
                out.push_str(&format!("{whole}.{fraction:0<0$}", *scale as usize));
            }
            (_, Some(number), DataType::Float64) if let Ok(number) = number.parse::<f64>() => {
                out.push_str(&format!("{number:?}"))
            }
            (_, Some(number), _) => out.push_str(number),
            _ => out.push_str(&own["BOOL"].to_string()),
        }
    }
    out + "}"
}

impl DynamoDb {
    pub fn connect(url: Option<&Url>, prefix: &str) -> Result<DynamoDb, Fault> {
        let region = aws_region().ok_or_else(|| failed("AWS_REGION is not set"))?;
        let usual = || Url::parse(&format!("https://dynamodb.{region}.amazonaws.com")).map_err(failed);
        let url = url.cloned().map_or_else(usual, Ok)?;
        let (client, credentials) =
            (http::client_for(&url, &[]).map_err(failed)?, aws_credentials(&region).map_err(failed)?);
        Ok(DynamoDb { client, url, region, credentials, prefix: prefix.into() })
    }

    /// `Null` if a table is not there.
    fn ask(&self, action: &str, body: Value) -> Result<Value, Fault> {
        let body = bytes::Bytes::from(body.to_string());
        until_admitted(|| {
            let mut signed = HttpRequest::new(body.clone().into());
            (*signed.method_mut(), *signed.uri_mut()) = (Method::POST, self.url.as_str().parse().map_err(failed)?);
            signed.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.0"));
            signed.headers_mut().insert("x-amz-target", format!("DynamoDB_20120810.{action}").parse().map_err(failed)?);
            let credential = block_on(self.credentials.get_credential()).map_err(failed)?;
            AwsAuthorizer::new(&credential, "dynamodb", &self.region)
                .try_authorize(&mut signed, None)
                .map_err(failed)?;
            let request = self.client.post(self.url.clone()).headers(signed.headers().clone()).body(body.clone());
            let (status, answer) = http::exchange(request).map_err(failed)?;
            if status.is_success() {
                return parse(&answer).map(Some);
            }
            let answer: Value = parse(&answer).unwrap_or_default();
            let kind = answer["__type"].as_str().and_then(|kind| kind.rsplit('#').next()).unwrap_or(status.as_str());
            let reasons =
                answer["CancellationReasons"].as_array().into_iter().flatten().filter_map(|own| own["Code"].as_str());
            let kinds: Vec<_> = reasons.chain([kind]).collect();
            let has = |part: &str| kinds.iter().any(|kind| kind.contains(part));
            // The message about a signature quotes the session token.
            let message = answer["message"].as_str().or(answer["Message"].as_str()).filter(|_| !has("Signature"));
            match format!("{kind}: {}", message.unwrap_or("no reason")) {
                _ if has("ResourceNotFound") => Ok(Some(Value::Null)),
                _ if has("ConditionalCheckFailed") => Err(Fault::Fenced),
                _ if BUSY.into_iter().any(has) => Ok(None),
                cause if has("Validation") => Err(Fault::Refused(cause)),
                cause => Err(Fault::Failed(cause)),
            }
        })
    }

    fn insist(&self, action: &str, body: Value) -> Result<Value, Fault> {
        Some(self.ask(action, body)?).filter(|answer| !answer.is_null()).ok_or(Fault::Fenced)
    }

    fn name(&self, space: &str, table: &str) -> String {
        format!("{}.{table}.{space}", self.prefix)
    }

    fn control_table(&self) -> String {
        format!("{}.foldline_sink", self.prefix)
    }

    fn status(&self, name: &str) -> Result<Value, Fault> {
        Ok(self.ask("DescribeTable", json!({"TableName": name}))?["Table"]["TableStatus"].clone())
    }

    fn create(&self, name: &str) -> Result<(), Fault> {
        let shape = json!({
            "TableName": name,
            "BillingMode": "PAY_PER_REQUEST",
            "KeySchema": [{"AttributeName": KEY, "KeyType": "HASH"}],
            "AttributeDefinitions": [{"AttributeName": KEY, "AttributeType": "S"}],
        });
        if self.status(name)?.is_null() {
            self.ask("CreateTable", shape)?;
        }
        for _ in 0..120 {
            if matches!(self.status(name)?.as_str(), Some("ACTIVE" | "UPDATING")) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(500));
        }
        Err(failed(format!("the table `{name}` is not ready after a minute")))
    }

    /// `request` on the control item, if that is still `control`.
    fn if_still(&self, control: Option<&Control>, mut request: Value) -> Value {
        request["TableName"] = self.control_table().into();
        request["ConditionExpression"] =
            control.map_or("attribute_not_exists(foldline_record)", |_| "foldline_record = :record").into();
        if let Some(control) = control {
            request["ExpressionAttributeValues"] = json!({":record": {"S": control.text}});
        }
        request
    }
}

impl Catalog for DynamoDb {
    fn control(&mut self) -> Result<Option<String>, Fault> {
        let found = self.ask(
            "GetItem",
            json!({"TableName": self.control_table(), "Key": key("control"), "ConsistentRead": true}),
        )?;
        Ok(found["Item"]["foldline_record"]["S"].as_str().map(String::from))
    }

    fn swap(&mut self, old: Option<&Control>, new: &Control) -> Result<(), Fault> {
        if old.is_none() {
            self.create(&self.control_table())?;
        }
        let served: Map<_, _> =
            new.served_tables().map(|(space, table)| (table.into(), json!({"S": self.name(space, table)}))).collect();
        let item = json!({KEY: {"S": "control"}, "foldline_record": {"S": new.text}, "tables": {"M": served}});
        self.insist("PutItem", self.if_still(old, json!({"Item": item}))).map(drop)
    }

    fn open(&mut self, at: Place) -> Result<(), Fault> {
        self.create(&self.name(at.space, &at.table.name))
    }

    fn is_intact(&mut self, at: Place, _: Option<i64>) -> Result<bool, Fault> {
        Ok(!self.status(&self.name(at.space, &at.table.name))?.is_null())
    }

    fn remove(&mut self, _: &Control, space: &str, table: &str) -> Result<(), Fault> {
        self.ask("DeleteTable", json!({"TableName": self.name(space, table)})).map(drop)
    }
}

impl Documents for DynamoDb {
    /// A transaction takes 100 actions and 4 MB.
    const REQUEST: (usize, usize) = (99, 2 << 20);

    fn put(&mut self, Place { control, space, table }: Place, changes: &[Change]) -> Result<(), Fault> {
        let name = self.name(space, &table.name);
        let mut actions = vec![json!({"ConditionCheck": self.if_still(Some(control), json!({"Key": key("control")}))})];
        for (text, document) in changes {
            let mut item = key(text);
            let Some(document) = document else {
                actions.push(json!({"Delete": {"TableName": name, "Key": item}}));
                continue;
            };
            let members: HashMap<&str, &RawValue> = parse(document.as_bytes())?;
            for field in &table.fields {
                item[field.name()] = attribute(members[&field.name()[..]].get(), field.data_type())?;
            }
            actions.push(json!({"Put": {"TableName": name, "Item": item}}));
        }
        self.insist("TransactWriteItems", json!({"TransactItems": actions})).map(drop)
    }

    fn scan(&mut self, Place { space, table, .. }: Place, each: &mut dyn FnMut(&str, &str)) -> Result<(), Fault> {
        let mut request = json!({"TableName": self.name(space, &table.name), "ConsistentRead": true});
        loop {
            let page = self.insist("Scan", request.clone())?;
            for item in page["Items"].as_array().into_iter().flatten() {
                each(item[KEY]["S"].as_str().unwrap_or_default(), &document(table, item));
            }
            let Some(last) = page.get("LastEvaluatedKey") else { return Ok(()) };
            request["ExclusiveStartKey"] = last.clone();
        }
    }
}
