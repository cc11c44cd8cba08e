//! The read stores of `scripts/services`, seen as their users see them. DynamoDB is moto.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::bucket::setting;
use super::project::{Project, Ran};
use super::service::{Api, new_name};

/// Declares a test for each kind of store, which calls the function of that name.
macro_rules! on_each_store {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::support::stores::on_each_store!($name: postgres valkey opensearch dynamodb);
        }
    )+};
    ($name:ident: $($kind:ident)+) => {$(
        #[test]
        #[ignore = "needs scripts/services"]
        fn $kind() {
            super::$name(&$crate::support::stores::Store::shared(stringify!($kind)))
        }
    )+};
}
pub(crate) use on_each_store;

pub struct Store {
    pub kind: &'static str,
    pub url: String,
    pub prefix: String,
}

/// A server of a test's own, which it may kill.
pub struct Server(Project, &'static str);

impl Server {
    pub fn start(kind: &'static str) -> (Server, Store) {
        let server = Server(Project::empty(), kind);
        std::fs::set_permissions(server.0.path(""), PermissionsExt::from_mode(0o711)).unwrap();
        server.tell("start");
        let url = server.0.read("env").lines().next().unwrap().split_once('=').unwrap().1.into();
        (server, Store { kind, url, prefix: new_name() })
    }

    pub fn tell(&self, what: &str) {
        let mut script = std::process::Command::new(format!("{}/scripts/{}", env!("CARGO_MANIFEST_DIR"), self.1));
        assert!(script.arg(what).arg(self.0.path("")).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.tell("kill");
    }
}

impl Store {
    pub fn shared(kind: &'static str) -> Store {
        Store { kind, url: setting(&format!("FOLDLINE_{}", kind.to_uppercase())), prefix: new_name() }
    }

    /// As an inline table, with further keys.
    pub fn sink(&self, keys: &str) -> String {
        let key = if self.kind == "postgres" { "schema" } else { "prefix" };
        format!("{{ type = '{}', url = '{}', {key} = '{}', {keys} }}", self.kind, self.url, self.prefix)
    }

    /// Empty if it fails.
    pub fn sql(&self, statements: &str) -> String {
        Ran::of(std::process::Command::new("psql").args(["-XqAt", "-c", statements, &self.url])).out.trim().into()
    }

    pub fn redis<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(&*self.url).unwrap().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    }

    fn http(&self, method: &str, path: &str, headers: &str, body: &str) -> Value {
        let answer = Api(self.url["http://".len()..].into()).send(method, path, headers, body);
        answer.and_then(|answer| serde_json::from_str(&answer.text).ok()).unwrap_or_default()
    }

    pub fn opensearch(&self, method: &str, path: &str, body: &str) -> Value {
        self.http(method, path, "Content-Type: application/json\r\n", body)
    }

    pub fn dynamodb(&self, action: &str, body: Value) -> Value {
        let signature = "AWS4-HMAC-SHA256 Credential=foldline/20270101/us-east-1/dynamodb/aws4_request, SignedHeaders=host, Signature=0";
        let headers = format!(
            "X-Amz-Target: DynamoDB_20120810.{action}\r\nContent-Type: application/x-amz-json-1.0\r\nAuthorization: {signature}\r\n"
        );
        self.http("POST", "/", &headers, &body.to_string())
    }

    fn dynamodb_table(&self, table: &str) -> Value {
        let control =
            json!({"TableName": format!("{}.foldline_sink", self.prefix), "Key": {"foldline_key": {"S": "control"}}});
        self.dynamodb("GetItem", control)["Item"]["tables"]["M"][table]["S"].clone()
    }

    /// The rows that are served.
    pub fn rows(&self, table: &str) -> Vec<Value> {
        let (prefix, parse) = (&self.prefix, |text: &str| serde_json::from_str(text).unwrap());
        let list = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
        match self.kind {
            "postgres" => {
                self.sql(&format!("SELECT row_to_json(t) FROM {prefix}.{table} t")).lines().map(parse).collect()
            }
            "valkey" => self
                .redis::<Vec<String>>(&["HVALS", &format!("{prefix}:{table}")])
                .iter()
                .map(|text| parse(text))
                .collect(),
            "opensearch" => {
                self.opensearch("POST", &format!("/{prefix}-{table}/_refresh"), "");
                let found = self.opensearch("GET", &format!("/{prefix}-{table}/_search?size=10000"), "");
                list(&found["hits"]["hits"]).map(|hit| hit["_source"].clone()).collect()
            }
            _ => {
                let plain = |(name, value): (&String, &Value)| {
                    (name.clone(), value["N"].as_str().map_or(value["S"].clone(), parse))
                };
                let Value::String(name) = self.dynamodb_table(table) else { return Vec::new() };
                let found = self.dynamodb("Scan", json!({"TableName": name}));
                list(&found["Items"])
                    .map(|item| Value::Object(item.as_object().unwrap().iter().map(plain).collect()))
                    .collect()
            }
        }
    }

    /// The table `wallet`, as each one's balance.
    pub fn balances(&self) -> BTreeMap<String, i64> {
        let entry = |row: Value| (row["aggregate_id"].as_str().unwrap().into(), row["balance"].as_i64().unwrap());
        self.rows("wallet").into_iter().map(entry).collect()
    }

    /// Sets the balance of a wallet at version 1 behind the sink's back.
    pub fn alter(&self, wallet: &str, balance: i64) {
        let (prefix, row) =
            (&self.prefix, json!({"aggregate_id": wallet, "version": 1, "balance": balance}).to_string());
        match self.kind {
            "postgres" => drop(
                self.sql(&format!("UPDATE {prefix}.wallet SET balance = {balance} WHERE aggregate_id = '{wallet}'")),
            ),
            "valkey" => self.redis(&["HSET", &format!("{prefix}:wallet"), wallet, &row]),
            "opensearch" => drop(self.opensearch("PUT", &format!("/{prefix}-wallet/_doc/{wallet}"), &row)),
            _ => {
                let item = json!({"foldline_key": {"S": wallet}, "aggregate_id": {"S": wallet}, "version": {"N": "1"}, "balance": {"N": balance.to_string()}});
                self.dynamodb("PutItem", json!({"TableName": self.dynamodb_table("wallet"), "Item": item}));
            }
        }
    }

    /// Deletes the served table `wallet`.
    pub fn lose_table(&self) {
        let prefix = &self.prefix;
        match self.kind {
            "postgres" => drop(self.sql(&format!("DELETE FROM {prefix}.wallet"))),
            "valkey" => self.redis(&["DEL", &format!("{prefix}:wallet")]),
            "opensearch" => drop(self.opensearch("DELETE", &format!("/foldline-{prefix}-wallet-*"), "")),
            _ => drop(self.dynamodb("DeleteTable", json!({"TableName": self.dynamodb_table("wallet")}))),
        }
    }

    /// How many generations have a table `wallet`.
    pub fn generations(&self) -> usize {
        let prefix = &self.prefix;
        match self.kind {
            "postgres" => {
                self.sql(&format!("SELECT 1 FROM pg_namespace WHERE starts_with(nspname, '{prefix}_')")).lines().count()
            }
            "valkey" => self.redis::<Vec<String>>(&["KEYS", &format!("{prefix}*:wallet")]).len(),
            "opensearch" => {
                self.opensearch("GET", &format!("/foldline-{prefix}-wallet-*/_alias"), "").as_object().unwrap().len()
            }
            _ => self.dynamodb("ListTables", json!({})).to_string().matches(&format!("{prefix}.wallet.")).count(),
        }
    }
}
