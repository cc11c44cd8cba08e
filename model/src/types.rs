//! Types are Arrow's. This module names the ones that a pipeline can declare and store.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};

pub const TEXT: DataType = DataType::Utf8;
pub const BIGINT: DataType = DataType::Int64;
pub const MAX_PRECISION: u8 = 38;

pub fn timestamp() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

pub fn list_of(item: DataType) -> DataType {
    DataType::new_list(item, true)
}

pub fn field(name: impl Into<String>, data_type: DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type, true))
}

/// The form in which names are compared and written: they match whatever their letter case.
pub fn fold_case(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

pub fn is_binary(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Binary | LargeBinary | BinaryView | FixedSizeBinary(_))
}

/// The type of a list's items, or `None` for any other type.
pub fn item_type(data_type: &DataType) -> Option<&DataType> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// The declarable type that holds every value of `data_type`, with all its parts nullable.
pub fn storable(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match data_type {
        Boolean => Boolean,
        Int8 | Int16 | Int32 | UInt8 | UInt16 => Int32,
        Int64 | UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 | Float32 | Float64 => Float64,
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => {
            let digits = (i16::from(*precision) - i16::from(*scale).min(0)).max((*scale).into());
            Decimal128(digits.min(MAX_PRECISION.into()) as u8, (*scale).clamp(0, MAX_PRECISION as i8))
        }
        Date32 | Date64 => Date32,
        Timestamp(..) => timestamp(),
        Null | Map(..) | Time32(_) | Time64(_) => TEXT,
        Dictionary(_, values) => storable(values)?,
        Struct(fields) if !fields.is_empty() => {
            let fields = fields.iter().map(|part| Some(field(fold_case(part.name()), storable(part.data_type())?)));
            Struct(fields.collect::<Option<_>>()?)
        }
        other if is_text(other) || is_binary(other) => TEXT,
        other => list_of(storable(item_type(other)?)?),
    })
}

/// The narrowest declarable type that holds the values of both without loss.
pub fn widen(left: &DataType, right: &DataType) -> Option<DataType> {
    let (left, right) = (storable(left)?, storable(right)?);
    let digits = |data_type: &DataType| match *data_type {
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => Some((precision - scale as u8, scale as u8)),
        _ => None,
    };
    match (&left, &right) {
        _ if left == right => Some(left),
        (DataType::List(left), DataType::List(right)) => widen(left.data_type(), right.data_type()).map(list_of),
        _ if left.is_integer() && right.is_integer() => Some(BIGINT),
        _ => {
            let (left, right) = (digits(&left)?, digits(&right)?);
            let scale = left.1.max(right.1);
            Some(DataType::Decimal128((left.0.max(right.0) + scale).min(MAX_PRECISION), scale as i8))
        }
    }
}

/// The type as a pipeline file spells it.
pub fn name(data_type: &DataType) -> String {
    match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::Int32 => "int".into(),
        DataType::Int64 => "bigint".into(),
        DataType::Float64 => "double".into(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        DataType::Date32 => "date".into(),
        DataType::Timestamp(..) => "timestamp".into(),
        DataType::Interval(_) | DataType::Duration(_) => "interval".into(),
        DataType::Struct(fields) => {
            let fields: Vec<_> =
                fields.iter().map(|part| format!("{} {}", part.name(), name(part.data_type()))).collect();
            format!("struct({})", fields.join(", "))
        }
        other if is_text(other) => "text".into(),
        other => item_type(other).map_or_else(|| other.to_string().to_lowercase(), |item| name(item) + "[]"),
    }
}

/// The same values, in arrays that share no buffer.
pub fn without_views(data_type: &DataType) -> DataType {
    let plain =
        |field: &FieldRef| std::sync::Arc::new(field.as_ref().clone().with_data_type(without_views(field.data_type())));
    match data_type {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain).collect()),
        DataType::List(item) => DataType::List(plain(item)),
        DataType::Map(entries, sorted) => DataType::Map(plain(entries), *sorted),
        other => other.clone(),
    }
}
