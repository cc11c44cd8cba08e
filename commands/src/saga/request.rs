//! What is sent for an operation, and what can come back. No value can change the shape of a path or a header.

use foldline_model::render;
use foldline_model::{Cell, Datum, Expr};
use foldline_plan::saga::{Action, Member, Template, Work};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use super::script::Values;

const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const IN_HEADER: &AsciiSet = &CONTROLS.add(b'%');
/// That of a command's body.
const BODY_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub(super) enum Request {
    /// Without a body, it asks whether the command has been carried out.
    Command {
        command: usize,
        id: String,
        body: Option<String>,
    },
    Call(HttpCall),
}

#[derive(Debug)]
pub(super) struct HttpCall {
    pub provider: usize,
    pub method: &'static str,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: Option<String>,
    pub is_look_up: bool,
    pub retry_on: Vec<u16>,
}

#[derive(Clone, Debug)]
pub(super) enum Outcome {
    /// With the body of the reply.
    Answered(Vec<u8>),
    /// The request was understood, and turned down.
    Refused(String),
    /// It has had no effect.
    Failed { reason: String, may_pass: bool },
    /// It may have had its effect. For a look-up: there is no answer.
    Unknown { reason: String, may_pass: bool },
    /// A look-up has found no trace of the operation.
    Absent,
}

fn text(values: &Values, expr: &Expr, what: &str) -> Result<Option<String>, String> {
    values.with(expr, what, |value| value.as_bytes().map(render::escape_invalid))
}

fn path(values: &Values, template: &Template) -> Result<String, String> {
    let mut path = String::new();
    for (piece, value) in &template.0 {
        path.push_str(piece);
        let Some(value) = value else { continue };
        let value = text(values, value, "a value of the path")?.ok_or("a value of the path is NULL")?;
        // Servers and clients resolve such a segment, also when it is escaped.
        if !path.contains('?') && ["", ".", ".."].contains(&value.as_str()) {
            return Err(format!("{value:?} cannot be a part of a path"));
        }
        path.extend(utf8_percent_encode(&value, IN_PATH));
    }
    Ok(path)
}

fn body(values: &Values, members: &[Member]) -> Result<String, String> {
    let compute = |(field, value): &Member| values.with(value, field.name(), |value: Datum| Cell::new(value));
    let (cells, mut body) = (members.iter().map(compute).collect::<Result<Vec<_>, _>>()?, String::new());
    let members = members.iter().zip(&cells).map(|((field, _), cell)| (field.name(), cell.get(), field.data_type()));
    render::object(members, &mut body);
    if body.len() > BODY_BYTES {
        return Err(format!("the request would be larger than the limit of {} KiB", BODY_BYTES >> 10));
    }
    Ok(body)
}

impl Request {
    /// `target_id` is where earlier attempts of a command went, and `undone_id` where the step went that it undoes.
    pub fn of(
        values: &Values,
        action: &Action,
        [target_id, undone_id]: [Option<&String>; 2],
        is_look_up: bool,
    ) -> Result<Request, String> {
        match &action.work {
            Work::Command { command, id, fields } => {
                let id = match (target_id, id) {
                    (None, Some(id)) => text(values, id, "the id")?,
                    _ => target_id.or(undone_id).cloned(),
                };
                let body = (!is_look_up).then(|| body(values, fields)).transpose()?;
                Ok(Request::Command { command: *command, id: id.ok_or("the id is NULL")?, body })
            }
            Work::Call(call) => {
                let mut headers = Vec::new();
                for (name, value) in &call.headers {
                    let escaped =
                        text(values, value, name)?.map(|own| utf8_percent_encode(&own, IN_HEADER).to_string());
                    headers.extend(escaped.map(|value| (name.clone(), value)));
                }
                let status = call.status.as_ref().filter(|_| is_look_up);
                Ok(Request::Call(HttpCall {
                    provider: call.provider,
                    method: if is_look_up { "GET" } else { call.method },
                    path: path(values, status.unwrap_or(&call.path))?,
                    headers,
                    body: call.body.as_ref().filter(|_| !is_look_up).map(|own| body(values, own)).transpose()?,
                    is_look_up,
                    retry_on: action.retry.on.clone(),
                }))
            }
        }
    }
}
