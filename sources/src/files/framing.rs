//! Tells how the records of a JSON file are laid out.

use super::split::Framing;

/// How much of a file decides its framing.
pub(super) const START_BYTES: u64 = 64 << 10;

/// Lines, where one bad record cannot swallow the next, unless the file plainly opens an array or a longer object.
pub(super) fn of_json(start: &[u8]) -> Framing {
    let text = start.trim_ascii_start();
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<serde::de::IgnoredAny>();
    let first = values.next();
    let (value, rest) = text.split_at(values.byte_offset());
    let is_objects = match (text, first) {
        ([b'[', ..], Some(Ok(_))) if !rest.trim_ascii().is_empty() => value.contains(&b'\n'),
        ([b'[', items @ ..], _) => matches!(items.trim_ascii_start(), [b'{' | b']' | b'n', ..]),
        ([b'{', ..], Some(Ok(_))) => value.contains(&b'\n') || rest.iter().find(|byte| **byte != b' ') == Some(&b'{'),
        ([b'{', members @ ..], Some(Err(error))) => {
            error.is_eof()
                && members.contains(&b'\n')
                && (start.len() as u64 == START_BYTES || matches!(members, [b'\n' | b'\r', b' ' | b'\t' | b'\n', ..]))
        }
        _ => false,
    };
    if is_objects { Framing::Objects } else { Framing::Lines }
}
