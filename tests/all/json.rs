//! The JSON reader and the number parser, against independent ones.

use arrow::datatypes::DataType;
use foldline_model::exact::Exact;
use foldline_model::json::{Malformed, Members};
use foldline_model::limits::JSON_DEPTH;
use foldline_model::{Arena, Datum, render, types};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::support::for_each_seed;

const NAMES: [&str; 4] = ["a", "amount_in_minor_units", "é\"", "a_name_that_is_longer_than_thirty_two_bytes"];

fn value(random: &mut StdRng, depth: u32) -> Value {
    match random.random_range(0..if depth == 0 { 5 } else { 7 }) {
        0 => [Value::Null, true.into(), false.into()].choose(random).unwrap().clone(),
        1 => (random.random::<i64>() >> random.random_range(0..64)).into(),
        2 => (f64::from(random.random::<i16>()) / 8.0).into(),
        3 | 4 => (0..random.random_range(0..20))
            .map(|_| *['a', 'Z', ' ', '"', '\\', '\n', '\0', 'é', '😀', '}'].choose(random).unwrap())
            .collect::<String>()
            .into(),
        5 => (0..random.random_range(0..3)).map(|_| value(random, depth - 1)).collect(),
        _ => object(random, depth - 1),
    }
}

fn object(random: &mut StdRng, depth: u32) -> Value {
    (0..random.random_range(0..5))
        .map(|_| (*[&NAMES[..], &["other"]].concat().choose(random).unwrap(), value(random, depth)))
        .collect()
}

#[test]
fn members_are_those_that_serde_json_finds_and_damage_is_noticed() {
    let as_text = Members::as_text(&NAMES.map(String::from));
    let as_numbers = Members::of(&NAMES.map(|name| types::field(name, types::BIGINT))).unwrap();
    for_each_seed(20_000, |seed, random| {
        let original = object(random, 3);
        let mut text =
            if random.random() { serde_json::to_vec(&original) } else { serde_json::to_vec_pretty(&original) }.unwrap();
        let (arena, mut values, mut numbers) = (Arena::default(), [Datum::Null; 4], [Datum::Null; 4]);
        as_text.read(&text, &mut values, &arena).unwrap();
        as_numbers.read(&text, &mut numbers, &arena).unwrap();
        for ((name, value), number) in NAMES.iter().zip(values).zip(numbers) {
            match &original[name] {
                Value::Null => assert_eq!(value, Datum::Null, "seed {seed}"),
                Value::String(string) => assert_eq!(value, Datum::text(string), "seed {seed}"),
                other => assert_eq!(
                    &serde_json::from_slice::<Value>(value.as_bytes().unwrap()).unwrap(),
                    other,
                    "seed {seed}"
                ),
            }
            assert!(original[name].as_i64().is_none_or(|expected| number == Datum::Int(expected)), "seed {seed}");
        }

        let at = random.random_range(1..text.len());
        match random.random_range(0..3) {
            0 => text.truncate(at),
            1 => drop(text.remove(at)),
            _ => text[at] = *b"\"\\{}[],:.-+0eEu \x01\xff".choose(random).unwrap(),
        }
        let is_valid = std::str::from_utf8(&text).is_ok_and(|text| serde_json::from_str::<&RawValue>(text).is_ok());
        for members in [&as_text, &as_numbers] {
            assert_eq!(
                members.read(&text, &mut [Datum::Null; 4], &arena).is_ok(),
                is_valid,
                "seed {seed}: {}",
                text.escape_ascii()
            );
        }
    });
}

#[test]
fn escapes_repeats_and_depth() {
    let (members, arena) = (Members::as_text(&["a".into()]), Arena::default());
    let read = |text: &str| {
        let mut values = [Datum::Null];
        members.read(text.as_bytes(), &mut values, &arena).map(|()| render::text(values[0], &types::TEXT))
    };
    assert_eq!(read(r#"{"\u0041": "\ud83d\ude00\/\ud83d\u00e9"}"#), Ok(Some("😀/\u{fffd}é".into())));
    assert_eq!([read(r#"{"a":1,"a":1}"#), read(r#"{"a":1,"A":2,"a":1}"#)], [Ok(Some("1".into())), Ok(None)]);
    let nested = |depth| format!(r#"{{"b":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    assert_eq!([read(&nested(JSON_DEPTH - 1)), read(&nested(1_000_000))], [Ok(None), Err(Malformed::TooDeep)]);
}

#[test]
fn every_spelling_of_a_decimal_gives_its_digits() {
    for_each_seed(20_000, |seed, random| {
        let (unscaled, scale) = ((random.random::<i128>() >> random.random_range(2..128)), random.random_range(0..=38));
        let (data_type, plain) = (DataType::Decimal128(38, scale), render::decimal(unscaled, scale.into()));
        let (members, arena) = (Members::of(&[types::field("v", data_type.clone())]).unwrap(), Arena::default());
        let padded = if scale == 0 { format!("{plain}.000") } else { format!("{plain}{}", "0".repeat(50)) };
        for spelling in [&plain, &padded, &format!("{unscaled}E-{scale}"), &format!("\" {plain} \"")] {
            let (text, mut values) = (format!(r#"{{"v":{spelling}}}"#), [Datum::Null]);
            members.read(text.as_bytes(), &mut values, &arena).unwrap();
            assert_eq!(values[0], Datum::exact(unscaled), "seed {seed}: {spelling}");
        }
        assert!(
            Exact::of(&data_type).unwrap().parse(format!("{padded}1").as_bytes(), &arena).is_error(),
            "seed {seed}"
        );
    });
}
