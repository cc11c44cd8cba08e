//! Describes a service's routes in OpenAPI 3.1.

use arrow::datatypes::{DataType, FieldRef};
use foldline::Plan;
use foldline_model::types;
use foldline_plan::command::{Command, Creates, EXPECTED_VERSION, IDEMPOTENCY_KEY};
use foldline_plan::served::Served;
use foldline_stores::log::audit::{Filter, Row};
use serde_json::{Map, Value, json};

use super::reads::PARAMETERS;
use super::routes::{command_paths, table_paths};

fn kind(name: &str) -> Value {
    json!({ "type": name })
}

fn or_null(mut schema: Value) -> Value {
    schema["type"] = json!([schema["type"], "null"]);
    schema
}

fn object<N: Into<String>>(members: impl IntoIterator<Item = (N, Value)>) -> Value {
    json!({ "type": "object", "properties": members.into_iter().map(|(name, own)| (name.into(), own)).collect::<Map<_, _>>() })
}

/// With `is_input`, an object takes just its fields, and a list no NULL.
fn schema(data_type: &DataType, is_input: bool) -> Value {
    match data_type {
        DataType::Boolean => kind("boolean"),
        DataType::Int32 => json!({ "type": "integer", "format": "int32" }),
        DataType::Int64 => json!({ "type": "integer", "format": "int64" }),
        DataType::Date32 => json!({ "type": "string", "format": "date" }),
        DataType::Timestamp(..) => json!({ "type": "string", "format": "date-time" }),
        DataType::Struct(fields) => members(fields, is_input),
        DataType::List(item) if is_input => json!({ "type": "array", "items": schema(item.data_type(), true) }),
        DataType::List(item) => json!({ "type": "array", "items": or_null(schema(item.data_type(), false)) }),
        number if number.is_numeric() => json!({ "type": "number", "description": types::name(number) }),
        _ => kind("string"),
    }
}

fn members(fields: &[FieldRef], is_input: bool) -> Value {
    let member = |field: &FieldRef| {
        let own = schema(field.data_type(), is_input);
        (field.name().clone(), if field.is_nullable() { or_null(own) } else { own })
    };
    let mut object = object(fields.iter().map(member));
    if is_input {
        object["required"] =
            fields.iter().filter(|field| !field.is_nullable()).map(|field| json!(field.name())).collect();
        object["additionalProperties"] = false.into();
    }
    object
}

fn answer(description: &str, schema: Value) -> Value {
    json!({ "description": description, "content": { "application/json": { "schema": schema } } })
}

fn parameter(place: &str, name: &str, description: &str) -> Value {
    json!({ "in": place, "name": name, "required": place == "path", "description": description, "schema": kind("string") })
}

/// The path's own parameters are added to `parameters`.
fn operation(summary: String, path: &str, mut parameters: Vec<Value>, answers: Vec<(&str, Value)>) -> Value {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    parameters.extend(names.map(|name| parameter("path", name, "An aggregate's id, or a column of the table's key.")));
    let mut responses: Map<_, _> = answers.into_iter().map(|(status, answer)| (status.into(), answer)).collect();
    responses.insert("default".into(), json!({ "$ref": "#/components/responses/Problem" }));
    json!({ "summary": summary, "parameters": parameters, "responses": responses })
}

fn command(plan: &Plan, command: &Command, path: &str) -> Value {
    let aggregate = &plan.aggregates[command.aggregate].name;
    let receipt = [
        (&*format!("{aggregate}_id"), "string"),
        ("version", "integer"),
        ("position", "string"),
        ("command_id", "string"),
    ];
    let receipt =
        answer("The receipt. Its events are in the log.", object(receipt.map(|(name, own)| (name, kind(own)))));
    let headers = [
        ("Idempotency-Key", "A repeat with the same key gets the first receipt."),
        ("If-Match", "The version that the aggregate must have."),
        ("X-Correlation-Id", "Stored with the events and the audit row."),
        ("X-Causation-Id", "Stored with the events and the audit row."),
    ];
    let headers = headers.map(|(name, description)| parameter("header", name, description)).into();
    let status = if command.creates == Creates::Always { "201" } else { "200" };
    let mut operation =
        operation(format!("The command {} of {aggregate}", command.name), path, headers, vec![(status, receipt)]);
    let common = [types::field(EXPECTED_VERSION, types::BIGINT), types::field(IDEMPOTENCY_KEY, types::TEXT)];
    let fields: Vec<_> = command.fields.iter().map(|own| own.as_given()).chain(common).collect();
    let (is_required, body) = (fields.iter().any(|field| !field.is_nullable()), members(&fields, true));
    operation["requestBody"] =
        json!({ "required": is_required, "content": { "application/json": { "schema": body } } });
    operation["description"] =
        command.guards.iter().map(|guard| format!("- 422: {}\n", guard.1)).collect::<String>().into();
    operation
}

fn table(plan: &Plan, served: &Served, path: &str, is_own: bool) -> Value {
    let (table, given) = (&plan.outputs[served.output].table, path.matches('{').count());
    let own = served.columns.iter().map(|(name, column)| types::field(name, table.fields[*column].data_type().clone()));
    let row = members(&if is_own { own.collect() } else { table.fields.clone() }, false);
    let is_one = table.names_one_row(given) && (is_own || given > 0);
    let bodies = [
        match (is_one, is_own) {
            (true, true) => row,
            (true, false) => object([("row", row)]),
            _ => object([("rows", json!({ "type": "array", "items": row })), ("next", or_null(kind("string")))]),
        },
        object([("status", json!({ "const": "pending" }))]),
    ];
    let [found, pending] = bodies.map(|mut body| {
        [("as_of_seq", "integer"), ("as_of", "string"), ("stale", "boolean")]
            .into_iter()
            .for_each(|(name, own)| body["properties"][name] = kind(own));
        body
    });
    let applies = |name: &str| match name {
        "min_version" | "fallback" => is_one && served.aggregate.is_some(),
        "limit" | "after" => !is_one,
        _ => true,
    };
    let parameters = PARAMETERS.iter().filter(|own| applies(own.0)).map(|(name, text)| parameter("query", name, text));
    let key: Vec<_> =
        table.key[..given].iter().map(|&column| format!(", by {}", table.fields[column].name())).collect();
    let answers = vec![
        ("200", answer("What the table holds.", found)),
        ("202", answer("It has not come that far yet.", pending)),
    ];
    operation(format!("The table {}{}", table.name, key.concat()), path, parameters.collect(), answers)
}

/// `tables` is the plan of the generation that answers reads.
pub(super) fn document(plan: &Plan, tables: &Plan) -> Value {
    let mut paths = json!({});
    for own in &plan.service.commands {
        command_paths(plan, own).for_each(|path| paths[&path]["post"] = command(plan, own, &path));
    }
    for served in &tables.served {
        served.route.iter().for_each(|route| paths[&route.path]["get"] = table(tables, served, &route.path, true));
        table_paths(&tables.outputs[served.output].table)
            .for_each(|path| paths[&path]["get"] = table(tables, served, &path, false));
    }
    let lag = object(["write_head_seq", "projection_seq", "lag_events", "lag_ms"].map(|name| (name, kind("integer"))));
    let filters = Row::COLUMNS[Filter::COLUMNS].iter().chain(&["since", "until", "limit", "after"]);
    let filters = filters.map(|name| parameter("query", name, "")).collect();
    let plain = || json!({ "description": "It is so." });
    for (path, summary, parameters, ok) in [
        ("/staleness", "How far the tables are behind the log", Vec::new(), answer("The lag.", lag)),
        (
            "/audit",
            "The audit trail",
            filters,
            answer("A page.", object([("rows", kind("array")), ("next", or_null(kind("string")))])),
        ),
        (
            "/history/{aggregate}/{id}",
            "An aggregate's events, each with the state after it",
            super::history::PARAMETERS.map(|(name, text)| parameter("query", name, text)).into(),
            answer(
                "A page.",
                object([
                    ("events", kind("array")),
                    ("next", or_null(kind("integer"))),
                    ("gap", or_null(kind("object"))),
                    ("rejects", kind("array")),
                ]),
            ),
        ),
        ("/health", "Whether it has started and can write its log", Vec::new(), plain()),
        ("/ready", "Whether it has caught up and nothing is failing", Vec::new(), plain()),
        ("/status", "Counts, findings and troubles", Vec::new(), answer("The status.", kind("object"))),
        ("/metrics", "Metrics for Prometheus", Vec::new(), json!({ "description": "OpenMetrics text." })),
    ] {
        paths[path]["get"] = operation(summary.into(), path, parameters, vec![("200", ok)]);
    }
    let problem = [
        ("title", "string"),
        ("status", "integer"),
        ("code", "string"),
        ("detail", "string"),
        ("current_version", "integer"),
    ];
    let problem =
        json!({ "application/problem+json": { "schema": object(problem.map(|(name, own)| (name, kind(own)))) } });
    json!({
        "openapi": "3.1.0",
        "info": { "title": plan.name, "version": env!("CARGO_PKG_VERSION") },
        "paths": paths,
        "security": if plan.service.tokens.is_empty() { json!([]) } else { json!([{ "token": [] }]) },
        "components": {
            "responses": { "Problem": { "description": "Why not. `code` names the cause.", "content": problem } },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}
