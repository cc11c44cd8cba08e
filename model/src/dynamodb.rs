//! DynamoDB's JSON, in which each value is wrapped in its type, as plain JSON.

use serde_json::Value;

/// Numbers stay strings, and so keep their digits.
fn unwrap(attribute: Value) -> Option<Value> {
    let Value::Object(wrapper) = attribute else { return None };
    let [(kind, value)] = <[_; 1]>::try_from(wrapper.into_iter().collect::<Vec<_>>()).ok()?;
    match (&*kind, value) {
        ("NULL", _) => Some(Value::Null),
        ("M", members) => item(members),
        ("L", Value::Array(items)) => items.into_iter().map(unwrap).collect(),
        ("S" | "N" | "B" | "BOOL" | "SS" | "NS" | "BS", value) => Some(value).filter(|value| !value.is_number()),
        _ => None,
    }
}

fn item(item: Value) -> Option<Value> {
    let Value::Object(members) = item else { return None };
    members.into_iter().map(|(name, attribute)| Some((name, unwrap(attribute)?))).collect()
}

pub(crate) fn plain(text: &[u8]) -> Option<Value> {
    item(serde_json::from_slice(text).ok()?)
}
