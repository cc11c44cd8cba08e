//! Fits a source's or reference table's formulas to the columns that a file really has.

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use foldline_model::convert::Convert;
use foldline_model::types::{self, TEXT, fold_case};
use foldline_model::{Arena, Datum, Expr};

use crate::copies;
use crate::mistake::Problem;
use crate::source::{PayloadSource, RecordFormula, Source, envelope};
use crate::sql::{Namespace, Path};

/// What a connector must read of each record. Names are in lower case.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The columns to read, where they exist.
    pub columns: Vec<String>,
    /// Dotted paths, which a file with a header may have as the names of columns.
    pub dotted: Vec<String>,
    /// Whether the record itself is the payload, so that a reject needs its other columns too.
    pub whole_record: bool,
    pub required: Vec<Requirement>,
}

#[derive(Clone, Debug)]
pub struct Requirement {
    /// The columns that one formula reads, each with its possible names.
    pub columns: Vec<Vec<String>>,
    /// Whether it is a mistake even where records choose their own members, as in JSON, if none has any of them.
    pub vital: bool,
    hint: String,
}

impl Requirement {
    pub(crate) fn for_envelope(purpose: &str, paths: &[Path], vital: bool) -> Requirement {
        let hint = match purpose {
            "filter" => "correct the source's filter".into(),
            "payload" => "name the payload's column in the source's envelope, or set payload = \"*\" there".into(),
            "version" => {
                "set version = \"COLUMN\" in the source's envelope, or versions = \"arrival\" on the source".into()
            }
            _ => format!("set {purpose} = \"COLUMN\" in the source's envelope"),
        };
        Requirement { columns: paths.iter().map(Path::spellings).collect(), vital, hint }
    }

    pub(crate) fn for_reference(name: &str) -> Requirement {
        Requirement { columns: vec![vec![name.into()]], vital: true, hint: "correct the table's `columns`".into() }
    }

    /// The columns that it reads and that `present` lacks.
    pub fn absent<'a>(&'a self, present: &'a [String]) -> impl Iterator<Item = &'a String> {
        let is_present = |spellings: &Vec<String>| present.iter().any(|name| spellings.contains(&fold_case(name)));
        self.columns.iter().filter(move |spellings| !is_present(spellings)).filter_map(|spellings| spellings.last())
    }

    pub fn unmet(&self, column: &str, present: &[String]) -> Problem {
        const LISTED: usize = 100;
        let listed: Vec<String> = present.iter().take(LISTED).map(|name| name.chars().take(200).collect()).collect();
        let hint = match present {
            [only] if only.contains([';', '\t', '|', ',']) => "set `delimiter` to the character between the columns",
            _ => &self.hint,
        };
        Problem::new(format!("there is no column `{column}`; the columns are: {}", listed.join(", ")), hint)
    }
}

impl Needs {
    /// The positions of the columns to read among those that a file has, unless a required one is not there.
    pub fn select(&self, present: &[String]) -> Result<Vec<usize>, Problem> {
        for requirement in &self.required {
            if let Some(column) = requirement.absent(present).next() {
                return Err(requirement.unmet(column, present));
            }
        }
        let mut selected = Vec::new();
        for name in self.columns.iter().chain(&self.dotted) {
            let mut positions = (0..present.len()).filter(|&index| fold_case(&present[index]) == *name);
            selected.extend(positions.next());
            if positions.next().is_some() {
                return Err(Problem::new(
                    format!("two columns are named `{name}`"),
                    "rename one; names match whatever their letter case",
                ));
            }
        }
        selected.sort_unstable();
        selected.dedup();
        Ok(selected)
    }
}

/// The arrays, nested ones included, that bound expressions read as their columns.
#[derive(Debug, Default)]
pub struct Leaves(Vec<Vec<usize>>);

impl Leaves {
    pub fn arrays(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        let descend = |array: ArrayRef, index: &usize| array.as_struct().flatten().1.swap_remove(*index);
        self.0.iter().map(|path| path[1..].iter().fold(batch.column(path[0]).clone(), descend)).collect()
    }

    /// The position in the batch of the column that `expr` just passes on, if it does.
    pub fn plain_column(&self, expr: &Expr) -> Option<usize> {
        if let [column] = self.0[expr.as_column()?][..] { Some(column) } else { None }
    }

    fn column(&mut self, indices: Vec<usize>) -> Expr {
        Expr::column(self.0.iter().position(|known| *known == indices).unwrap_or_else(|| {
            self.0.push(indices);
            self.0.len() - 1
        }))
    }
}

/// A value of a record and its type there.
pub type Typed = (Expr, DataType);

#[derive(Debug)]
pub enum Payload {
    /// JSON text, whose bytes are not yet checked.
    Json(Expr),
    /// Named values.
    Fields(Vec<(String, Typed)>),
    /// Typed copies, by their names.
    Copies(Vec<(String, Expr)>),
}

impl Payload {
    pub fn copy(values: &[(String, Expr)], field: &FieldRef) -> Expr {
        let name = copies::name_of(field);
        values.iter().find(|value| value.0 == name).map_or(Expr::literal(Datum::Null), |value| value.1.clone())
    }

    /// The expression for a declared field among named values. A type that cannot convert gives errors.
    pub fn field(values: &[(String, Typed)], field: &FieldRef) -> Expr {
        let Some((_, (value, from))) =
            values.iter().find(|(name, _)| name == field.name().trim_start_matches(crate::aggregate::WRITTEN))
        else {
            return Expr::literal(Datum::Null);
        };
        Convert::between(from, field.data_type()).map(|convert| value.clone().convert(convert)).unwrap_or_else(|| {
            let (from, to) = (types::name(from), types::name(field.data_type()));
            let error = Expr::literal(Arena::default().error(format_args!("a {from} cannot be read as {to}")));
            let is_null = value.clone().unary(foldline_model::expr::Unary::IsNull);
            Expr::new(foldline_model::Op::Case, vec![is_null, Expr::literal(Datum::Null), error])
        })
    }
}

/// A source's formulas over the columns of one schema.
#[derive(Debug)]
pub struct Binding {
    pub leaves: Leaves,
    pub filter: Option<Expr>,
    /// One for each of the source's envelope columns; NULL for those that nothing reads.
    pub envelope: Vec<Expr>,
    pub payload: Payload,
    /// For typed copies, the hashes of the event ids.
    pub id_hashes: Option<Expr>,
}

pub(crate) struct Binder<'a> {
    fields: &'a Fields,
    pub leaves: Leaves,
}

fn find<'a>(fields: &'a Fields, name: &str) -> Option<(usize, &'a FieldRef)> {
    fields.iter().enumerate().find(|(_, field)| fold_case(field.name()) == name)
}

impl<'a> Binder<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Binder { fields: schema.fields(), leaves: Leaves::default() }
    }

    /// Follows a path through structs. Returns the array reached, its type and the names left over.
    fn locate<'p>(&self, path: &'p Path) -> Option<(Vec<usize>, &'a DataType, &'p [String])> {
        let whole = find(self.fields, &path.name()).map(|found| (found, &path.0[..0]));
        let ((index, mut field), mut rest) = whole.or_else(|| Some((find(self.fields, &path.0[0])?, &path.0[1..])))?;
        let mut indices = vec![index];
        while let (DataType::Struct(fields), [name, after @ ..]) = (field.data_type(), rest) {
            let Some((index, inner)) = find(fields, name) else { break };
            indices.push(index);
            (field, rest) = (inner, after);
        }
        Some((indices, field.data_type(), rest))
    }

    /// The value at `path` in a type that SQL knows. Past a text column, the path goes on into its JSON.
    pub fn value(&mut self, path: &Path) -> Result<Typed, Problem> {
        let Some((indices, data_type, rest)) = self.locate(path) else {
            return Ok((Expr::literal(Datum::Null), DataType::Null));
        };
        if let (DataType::Struct(fields), [name, ..]) = (data_type, rest) {
            return Err(Problem::unknown("field", name, fields.iter().map(|field| field.name())));
        }
        let target = crate::sql::storable(data_type, &format!("column `{}`", path.name()))?;
        let value = crate::sql::assign(self.leaves.column(indices), data_type, &target)?;
        match rest {
            [] if data_type.is_null() => Ok((value, DataType::Null)),
            [] => Ok((value, target)),
            _ if target == TEXT => Ok((crate::sql::json_path(value, rest), TEXT)),
            _ => Err(Problem::new(
                format!("`{}` leads into a {}", path.name(), types::name(&target)),
                "only structs and JSON text have fields",
            )),
        }
    }

    fn formula(&mut self, formula: &RecordFormula) -> Result<Typed, Problem> {
        let mut names = Namespace::default();
        for path in &formula.paths {
            let (value, data_type) = self.value(path)?;
            names.add(types::field(path.name(), data_type), value);
        }
        formula.formula.compile(&names)
    }

    /// The columns under `parent` that are wanted.
    fn fields(&mut self, parent: &[usize], fields: &Fields, wanted: impl Fn(&str) -> bool) -> Payload {
        let fields =
            fields.iter().enumerate().map(|(index, field)| (index, fold_case(field.name()), field.data_type().clone()));
        let fields = fields.filter(|(_, name, _)| wanted(name));
        Payload::Fields(
            fields
                .map(|(index, name, data_type)| (name, (self.leaves.column([parent, &[index]].concat()), data_type)))
                .collect(),
        )
    }

    fn payload(&mut self, source: &Source) -> Result<Payload, Problem> {
        let default = Path::of("payload");
        let (path, formula) = match &source.payload {
            PayloadSource::Record => {
                return Ok(
                    self.fields(&[], self.fields, |name| source.needs.columns.iter().any(|column| column == name))
                );
            }
            PayloadSource::Value => {
                let column = find(self.fields, crate::kafka::DECODED).map_or(self.fields.len() - 1, |found| found.0);
                return Ok(Payload::Json(self.leaves.column(vec![column])));
            }
            PayloadSource::Column => (Some(&default), None),
            PayloadSource::Formula(formula) => {
                (formula.paths.first().filter(|_| formula.formula.is_name()), Some(formula))
            }
        };
        let (value, data_type) = match (path.and_then(|path| self.locate(path)), formula) {
            (Some((indices, DataType::Struct(fields), [])), _) => return Ok(self.fields(&indices, fields, |_| true)),
            (Some((indices, data_type, [])), _) if types::is_binary(data_type) => {
                return Ok(Payload::Json(self.leaves.column(indices)));
            }
            (_, Some(formula)) => self.formula(formula)?,
            (_, None) => self.value(&default)?,
        };
        match &data_type {
            DataType::Struct(fields) => {
                let part = |index| value.clone().unary(foldline_model::expr::Unary::Field(index));
                let fields = fields.iter().enumerate();
                Ok(Payload::Fields(
                    fields
                        .map(|(index, field)| (fold_case(field.name()), (part(index), field.data_type().clone())))
                        .collect(),
                ))
            }
            _ if data_type.is_null() || types::is_text(&data_type) => Ok(Payload::Json(value)),
            _ => Err(Problem::new(
                format!("it is a {}", types::name(&data_type)),
                "a payload is JSON text, a struct or \"*\"",
            )),
        }
    }
}

pub(crate) fn about(name: &str) -> impl Fn(Problem) -> Problem {
    move |problem| Problem { message: format!("{name}: {}", problem.message), ..problem }
}

impl Source {
    /// Copies have their types already, and have passed the filter.
    fn bind_copies(&self, schema: &Schema) -> Binding {
        let mut leaves = Leaves::default();
        let columns =
            schema.fields().iter().enumerate().map(|(index, field)| (field.name().clone(), leaves.column(vec![index])));
        let columns: Vec<_> = columns.collect();
        let named = |name: &str| columns.iter().find(|column| column.0 == name).map(|column| column.1.clone());
        let envelope =
            self.envelope.iter().map(|column| named(column.field.name()).unwrap_or(Expr::literal(Datum::Null)));
        Binding {
            leaves,
            filter: None,
            envelope: envelope.collect(),
            id_hashes: named(copies::EVENT_HASH),
            payload: Payload::Copies(columns),
        }
    }

    pub fn bind(&self, schema: &Schema) -> Result<Binding, Problem> {
        if schema.metadata().contains_key(copies::EVENT_HASH) {
            return Ok(self.bind_copies(schema));
        }
        crate::sql::with_deep_stack(|| {
            let mut binder = Binder::new(schema);
            let mut columns = Vec::new();
            for (index, column) in self.envelope.iter().enumerate() {
                let name = column.field.name();
                let typed = match &column.formula {
                    _ if !column.used => Ok((Expr::literal(Datum::Null), DataType::Null)),
                    Some(formula) => binder.formula(formula),
                    None => binder.value(&Path::of(name)),
                };
                let value = typed
                    .and_then(|(value, from)| crate::sql::assign(value, &from, column.field.data_type()))
                    .map_err(about(name))?
                    .following(self.notation);
                columns.push(match index {
                    envelope::SCHEMA_VERSION if !self.needs_schema_version => {
                        Expr::binary(foldline_model::expr::Binary::Coalesce, value, Expr::literal(Datum::Int(1)))
                    }
                    _ => value,
                });
            }
            let filter = self.filter.as_ref().map(|filter| {
                let (value, from) = binder.formula(filter)?;
                crate::sql::assign(value, &from, &DataType::Boolean)
            });
            let filter = filter.transpose().map_err(about("filter"))?.map(|filter| filter.following(self.notation));
            let payload = binder.payload(self).map_err(about("payload"))?;
            Ok(Binding { leaves: binder.leaves, filter, envelope: columns, payload, id_hashes: None })
        })
    }
}
