//! Arrow arrays to datums and back.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use arrow::error::ArrowError;

use crate::{Arena, Datum};

/// The values of `array` in `rows`. Text is borrowed, not copied.
pub fn read<'a>(array: &'a dyn Array, rows: Range<usize>, arena: &'a Arena) -> &'a [Datum<'a>] {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).map(|nulls| nulls.slice(rows.start, rows.len()));
    // A macro, so that each type gets loops of its own.
    macro_rules! by_row {
        (|$row:ident| $datum:expr) => {
            match &nulls {
                None => &*arena.collect(rows.clone().map(|$row| $datum)),
                Some(nulls) => {
                    let values = arena.repeat(Datum::Null, rows.len());
                    for index in nulls.valid_indices() {
                        let $row = rows.start + index;
                        values[index] = $datum;
                    }
                    values
                }
            }
        };
    }
    macro_rules! each {
        ($typed:expr, |$value:ident| $datum:expr) => {{
            let typed = $typed;
            by_row!(|row| {
                let $value = typed.value(row);
                $datum
            })
        }};
    }
    macro_rules! integers {
        ($arrow:ty) => {{
            let values: &[_] = array.as_primitive::<$arrow>().values();
            by_row!(|row| Datum::exact(values[row].into()))
        }};
    }
    let between = |offsets: &[i32], bytes: &'a [u8]| {
        by_row!(|row| Datum::Text(&bytes[offsets[row] as usize..offsets[row + 1] as usize]))
    };
    let nested = |items: &mut dyn FnMut(usize) -> Datum<'a>| by_row!(|row| items(row));
    let list = |values: &'a dyn Array, offset: &dyn Fn(usize) -> usize| {
        let first = offset(rows.start);
        let items = read(values, first..offset(rows.end), arena);
        nested(&mut |row| arena.nested(items[offset(row) - first..offset(row + 1) - first].iter().copied()))
    };
    use DataType::*;
    match array.data_type() {
        Utf8View if rows.len() == array.len() && array.null_count() == 0 => {
            let mut values = array.as_string_view().bytes_iter();
            arena.collect(rows.map(|_| Datum::Text(values.next().unwrap_or_default())))
        }
        Utf8View => each!(array.as_string_view(), |value| Datum::text(value)),
        Utf8 => between(array.as_string::<i32>().value_offsets(), array.as_string::<i32>().value_data()),
        LargeUtf8 => each!(array.as_string::<i64>(), |value| Datum::text(value)),
        BinaryView => each!(array.as_binary_view(), |value| Datum::Text(value)),
        Binary => between(array.as_binary::<i32>().value_offsets(), array.as_binary::<i32>().value_data()),
        LargeBinary => each!(array.as_binary::<i64>(), |value| Datum::Text(value)),
        FixedSizeBinary(_) => each!(array.as_fixed_size_binary(), |value| Datum::Text(value)),
        Boolean => each!(array.as_boolean(), |value| Datum::Bool(value)),
        Float64 => each!(array.as_primitive::<Float64Type>(), |value| Datum::Float(value)),
        Float32 => each!(array.as_primitive::<Float32Type>(), |value| Datum::Float(value.into())),
        Float16 => each!(array.as_primitive::<Float16Type>(), |value| Datum::Float(value.into())),
        Int64 => integers!(Int64Type),
        Int32 => integers!(Int32Type),
        Int16 => integers!(Int16Type),
        Int8 => integers!(Int8Type),
        UInt64 => integers!(UInt64Type),
        UInt32 => integers!(UInt32Type),
        UInt16 => integers!(UInt16Type),
        UInt8 => integers!(UInt8Type),
        Date32 => integers!(Date32Type),
        Timestamp(TimeUnit::Microsecond, _) => integers!(TimestampMicrosecondType),
        Decimal128(..) => integers!(Decimal128Type),
        Decimal256(..) => each!(array.as_primitive::<Decimal256Type>(), |value| {
            value.to_i128().map_or(Datum::Error("overflow: a decimal has more than 38 digits"), Datum::exact)
        }),
        Null => arena.repeat(Datum::Null, rows.len()),
        List(_) => {
            let lists = array.as_list::<i32>();
            list(lists.values(), &|row| lists.offsets()[row] as usize)
        }
        LargeList(_) => list(array.as_list::<i64>().values(), &|row| array.as_list::<i64>().offsets()[row] as usize),
        FixedSizeList(_, size) => list(array.as_fixed_size_list().values(), &|row| row * *size as usize),
        Map(..) => list(array.as_map().entries(), &|row| array.as_map().offsets()[row] as usize),
        Struct(_) => {
            let fields: Vec<_> =
                array.as_struct().columns().iter().map(|field| read(field, rows.clone(), arena)).collect();
            nested(&mut |row| arena.nested(fields.iter().map(|field| field[row - rows.start])))
        }
        Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let values = read(dictionary.values(), 0..dictionary.values().len(), arena);
            let value = |key: &Datum| key.as_exact().map_or(Datum::Null, |key| values[key as usize]);
            arena.collect(read(dictionary.keys(), rows, arena).iter().map(value))
        }
        // The remaining fixed-width types are carried as the integers that their bits spell.
        other => match other.primitive_width() {
            Some(width) => {
                let data = array.to_data();
                let bytes = &data.buffers()[0][data.offset() * width..];
                nested(&mut |row| {
                    let mut bits = [0; 16];
                    bits[16 - width..].copy_from_slice(&bytes[row * width..][..width]);
                    Datum::exact(i128::from_le_bytes(bits) >> (128 - 8 * width))
                })
            }
            None => arena.repeat(arena.error(format_args!("values of type {other} cannot be read")), rows.len()),
        },
    }
}

/// An array of `values`. An error becomes NULL.
pub fn build(values: &[Datum], data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    let present = |value: &Datum| !value.is_null() && !value.is_error();
    let nulls = || (!values.iter().all(present)).then(|| values.iter().map(present).collect::<NullBuffer>());
    let from = |simpler: DataType| {
        cast_with_options(&build(values, &simpler)?, data_type, &CastOptions { safe: false, ..Default::default() })
    };
    let offsets = |length: fn(&Datum) -> usize| {
        OffsetBuffer::<i32>::try_from_lengths(values.iter().map(length))
            .map_err(|error| ArrowError::InvalidArgumentError(error.to_string()))
    };
    let bytes = || {
        let offsets = offsets(|value| value.as_bytes().map_or(0, <[u8]>::len))?;
        let mut bytes = Vec::with_capacity(offsets[values.len()] as usize);
        values.iter().filter_map(|value| value.as_bytes()).for_each(|text| bytes.extend_from_slice(text));
        BinaryArray::try_new(offsets, bytes.into(), nulls())
    };
    let items = |entries: &FieldRef| {
        let items: Vec<_> = values.iter().flat_map(|value| value.items()).collect();
        Ok::<_, ArrowError>((offsets(|value| value.items().count())?, build(&items, entries.data_type())?))
    };
    use DataType::*;
    Ok(match data_type {
        Null => Arc::new(NullArray::new(values.len())),
        Boolean => Arc::new(BooleanArray::new(values.iter().map(Datum::is_true).collect(), nulls())),
        Float64 => {
            let floats = values.iter().map(|value| if let Datum::Float(value) = value { *value } else { 0.0 });
            Arc::new(Float64Array::new(floats.collect(), nulls()))
        }
        Binary => Arc::new(bytes()?),
        Utf8 => Arc::new(StringArray::try_from_binary(bytes()?)?),
        List(item) => {
            let (offsets, items) = items(item)?;
            Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls())?)
        }
        Map(entries, sorted) => {
            let (offsets, items) = items(entries)?;
            Arc::new(MapArray::try_new(entries.clone(), offsets, items.as_struct().clone(), nulls(), *sorted)?)
        }
        Struct(fields) => {
            let mut rows: Vec<_> = values.iter().map(|value| value.items()).collect();
            let columns = fields.iter().map(|field| {
                let column: Vec<_> = rows.iter_mut().map(|row| row.next().unwrap_or(Datum::Null)).collect();
                build(&column, field.data_type())
            });
            let columns = columns.collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls(), values.len())?)
        }
        Float16 | Float32 => from(Float64)?,
        LargeUtf8 | Utf8View => from(Utf8)?,
        LargeBinary | BinaryView | FixedSizeBinary(_) => from(Binary)?,
        LargeList(item) | FixedSizeList(item, _) => from(List(item.clone()))?,
        Dictionary(_, values) => from((**values).clone())?,
        other => {
            let numbers = values.iter().map(|value| value.as_exact().unwrap_or_default());
            let buffer: Buffer = match other.primitive_width() {
                Some(1) => numbers.map(|number| number as i8).collect(),
                Some(2) => numbers.map(|number| number as i16).collect(),
                Some(4) => numbers.map(|number| number as i32).collect(),
                Some(8) => numbers.map(|number| number as i64).collect(),
                Some(16) => numbers.collect(),
                Some(_) => numbers.map(i256::from_i128).collect(),
                None => return Err(ArrowError::NotYetImplemented(format!("values of type {other}"))),
            };
            make_array(ArrayData::builder(other.clone()).len(values.len()).add_buffer(buffer).nulls(nulls()).build()?)
        }
    })
}

/// Turns packed rows into one slice of datums for each of their `width` columns.
pub fn transpose<'a>(
    rows: impl ExactSizeIterator<Item = &'a [u8]>,
    width: usize,
    arena: &'a Arena,
) -> Vec<&'a [Datum<'a>]> {
    let mut columns: Vec<_> = (0..width).map(|_| arena.repeat(Datum::Null, rows.len())).collect();
    for (index, row) in rows.enumerate() {
        let mut values = crate::row::Unpack::new(row);
        columns.iter_mut().for_each(|column| values.next_into(&mut column[index]));
    }
    columns.into_iter().map(|column| &*column).collect()
}
