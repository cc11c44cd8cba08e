//! The columns of a layer's files, and how a record becomes a row of them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use foldline_model::records::{Flaw, Form, Position, Records};
use foldline_model::types::{self, BIGINT, TEXT, fold_case};
use foldline_model::{Arena, Datum, columns};
use foldline_operators::decode::{Copied, Copier};
use foldline_plan::Plan;
use foldline_plan::copies::EVENT_HASH;
use foldline_sources::SourceError;
use foldline_sources::files::{dialect, is_damage};
use foldline_stores::compacted::{PLACE, Shape};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy, PartialEq)]
enum Content {
    /// One of the copier's fields, one of the records' original columns, or one of [`PLACE`].
    Copy(usize),
    Original(usize),
    Place(usize),
    /// The version, where those are given out on arrival.
    Nothing,
}

/// What the records of one layer share.
#[derive(PartialEq)]
pub(super) struct Kind(Form, Vec<u8>, String, Vec<FieldRef>);

impl Kind {
    pub fn of(plan: &Plan, source: usize, records: &Records) -> Kind {
        let (origin, fields) = (&records.origin, records.batch.schema_ref().fields());
        let originals = fields[origin.form.first_original(fields.len())..].iter();
        let form = if let Form::Message { .. } = origin.form { Form::Message { shows_all: true } } else { origin.form };
        let dialect = if form == Form::Text { dialect(&plan.sources[source], &origin.file) } else { String::new() };
        Kind(
            form,
            origin.header.clone(),
            dialect,
            originals.map(|field| types::field(field.name(), types::without_views(field.data_type()))).collect(),
        )
    }
}

pub(super) struct Layout {
    pub shape: Shape,
    pub schema: SchemaRef,
    contents: Vec<Content>,
}

fn originals<'a>(records: &'a Records, arena: &'a Arena) -> Vec<&'a [Datum<'a>]> {
    let arrays = &records.batch.columns()[records.origin.form.first_original(records.batch.num_columns())..];
    arrays.iter().map(|array| columns::read(array, 0..array.len(), arena)).collect()
}

/// The sum of a hash of each record with its place, which no order changes.
pub(super) fn hash(records: &Records) -> u64 {
    let (arena, mut packed) = (Arena::default(), Vec::new());
    let originals = originals(records, &arena);
    let each = (0..records.batch.num_rows()).map(|row| {
        let Position { partition, number } = records.position(row);
        packed.clear();
        let place =
            [Datum::text(&records.origin_of(row).1.file), Datum::Int(partition.into()), Datum::Int(number as i64)];
        place.into_iter().chain(originals.iter().map(|column| column[row])).for_each(|value| value.pack(&mut packed));
        xxh3_64(&packed)
    });
    each.fold(0, u64::wrapping_add)
}

impl Layout {
    /// What a replay reads comes first, so that it takes one request.
    pub fn new(
        plan: &Arc<Plan>,
        source: usize,
        Kind(form, header, _, originals): &Kind,
        records: &Records,
    ) -> Result<Layout, SourceError> {
        let copier = Copier::new(plan, source, records.batch.schema_ref())
            .map_err(|problem| SourceError::mismatch(&records.origin, problem))?;
        let named = |name: &str| copier.fields.iter().position(|field| field.name() == name);
        let of_copy = |copy: usize| copier.original(copy, *form).map_or(Content::Copy(copy), Content::Original);
        let mut contents: Vec<_> =
            ["aggregate_id", "version", EVENT_HASH].map(|name| named(name).map_or(Content::Nothing, of_copy)).into();
        let typed = (0..copier.fields.len()).filter(|copy| Some(*copy) != named("event_id")).map(of_copy);
        let all = typed
            .chain((0..PLACE.len()).map(Content::Place))
            .chain(named("event_id").map(of_copy))
            .chain((0..originals.len()).map(Content::Original));
        all.for_each(|content| contents.extend((!contents.contains(&content)).then_some(content)));
        let mut names: Vec<_> = originals.iter().map(|field| fold_case(field.name())).collect();
        let mut field = |content: &Content| {
            let (name, data_type) = match *content {
                Content::Original(_) if *form == Form::Text => return types::field("record", DataType::Binary),
                Content::Original(column) => return originals[column].clone(),
                Content::Place(index) => {
                    (PLACE[index].into(), [DataType::Int32, DataType::Int32, BIGINT, TEXT][index].clone())
                }
                Content::Nothing => ("foldline_version".into(), BIGINT),
                Content::Copy(copy) => {
                    let field = &copier.fields[copy];
                    let name = field.name().trim_start().replace(EVENT_HASH.trim(), "event_hash");
                    let name = name.strip_suffix(&format!(" {}", types::name(field.data_type()))).unwrap_or(&name);
                    (
                        format!("foldline_{}", name.replace(|letter: char| !letter.is_alphanumeric(), "_")),
                        field.data_type().clone(),
                    )
                }
            };
            let name =
                (0..).map(|count| name.clone() + &"_".repeat(count)).find(|name| !names.contains(name)).unwrap_or(name);
            types::field(names.push_mut(name).clone(), data_type)
        };
        let schema = Arc::new(Schema::new(contents.iter().map(&mut field).collect::<Vec<_>>()));
        let column =
            |content: Content| contents.iter().position(|own| *own == content).expect("every content has a column");
        let shape = Shape {
            form: *form,
            header: header.clone(),
            originals: (0..originals.len()).map(|own| column(Content::Original(own))).collect(),
            place: column(Content::Place(0)),
            copies: copier
                .fields
                .iter()
                .enumerate()
                .map(|(copy, field)| (field.name().clone(), column(of_copy(copy))))
                .collect(),
        };
        Ok(Layout { shape, schema, contents })
    }

    /// Gives `take` each record's aggregate id, if it has one, and its row. A last column says whether its copies are whole.
    /// `origins` has the position in the layer of each file or topic.
    pub fn rows(
        &self,
        copied: &Copied,
        records: &Records,
        origins: &HashMap<String, i64>,
        mut take: impl FnMut(Option<&[u8]>, &[u8]),
    ) {
        let (arena, rows) = (Arena::default(), 0..records.batch.num_rows());
        let (originals, nulls, mut known) =
            (originals(records, &arena), &*arena.repeat(Datum::Null, rows.len()), Vec::new());
        let file = |row: usize| {
            let (index, origin) = records.origin_of(row);
            known.resize(known.len().max(index + 1), None);
            Datum::Int(*known[index].get_or_insert_with(|| origins[&origin.file]))
        };
        let damage = arena.repeat(Datum::Null, rows.len());
        for (row, flaw) in &records.flaws {
            if let Flaw::Unreadable(detail) = flaw
                && is_damage(detail)
            {
                damage[*row as usize] = Datum::text(detail);
            }
        }
        let places: [&[Datum]; 4] = [
            arena.collect(rows.clone().map(file)),
            arena.collect(rows.clone().map(|row| Datum::Int(records.position(row).partition.into()))),
            arena.collect(rows.clone().map(|row| Datum::Int(records.position(row).number as i64))),
            damage,
        ];
        let column = |content: &Content| match *content {
            Content::Copy(copy) => copied.columns[copy],
            Content::Original(column) => originals[column],
            Content::Place(index) => places[index],
            Content::Nothing => nulls,
        };
        let (columns, mut packed): (Vec<_>, _) = (self.contents.iter().map(column).collect(), Vec::new());
        for row in rows {
            packed.clear();
            columns
                .iter()
                .for_each(|column| (if column[row].is_error() { Datum::Null } else { column[row] }).pack(&mut packed));
            Datum::Bool(copied.is_whole[row]).pack(&mut packed);
            take(columns[0][row].as_bytes(), &packed);
        }
    }
}
