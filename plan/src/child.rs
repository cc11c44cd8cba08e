//! Keyed rows that belong to an aggregate. They are a list in its state, so their rules become one of its `set`s.

use arrow::datatypes::{DataType, FieldRef};
use foldline_model::children::Layout;
use foldline_model::expr::{Binary, Unary};
use foldline_model::fold::State;
use foldline_model::types::{self, BIGINT, fold_case};
use foldline_model::{Cell, Datum, Expr, Op};

use crate::binding::about;
use crate::command::compile;
use crate::declare;
use crate::document::{Entry, Section};
use crate::mistake::Problem;
use crate::source::envelope;
use crate::sql::{self, Namespace};
use crate::view::find_column;

/// What expressions can read already.
const TAKEN: [&str; 3] = ["payload", "state", "command"];

#[derive(Debug)]
pub struct Child {
    pub name: String,
    /// The state column that holds the rows.
    pub column: usize,
    /// The key, then `version`, then the state.
    pub fields: Vec<FieldRef>,
    pub keys: usize,
    /// For each field.
    defaults: Vec<Cell>,
}

/// Values that a key can take by their names: the payload's or the command's fields, and the column of the first.
pub(crate) type Offered<'a> = (&'a [FieldRef], usize);

impl Child {
    /// Adds its column to `state`.
    pub(crate) fn read(entry: Entry, state: &mut State, envelope: &[FieldRef]) -> Child {
        let (section, name) = (entry.section(&["table", "key", "state", "events"]), fold_case(entry.name));
        if TAKEN.contains(&&*name) || state.fields.iter().chain(envelope).any(|field| *field.name() == name) {
            entry.fail(
                format!("the name `{name}` is taken"),
                "expressions read the child's row by it, so choose another",
            );
        }
        let key = section.require("key", "key = { id = \"text\" }");
        let key: Vec<_> = declare::columns(key.map(Entry::entries).unwrap_or_default());
        if let Some(empty) = section.get("key").filter(|own| own.is_table() && key.is_empty()) {
            empty.fail("the key has no column", "declare each as NAME = \"TYPE\"");
        }
        let (mut fields, mut defaults, keys) = (Vec::<FieldRef>::new(), Vec::new(), key.len());
        for column in key.into_iter().map(|own| own.without_default()).chain(declare::columns(section.entries("state")))
        {
            let own = column.field.name();
            if matches!(own.as_str(), "aggregate_id" | "version") || fields.iter().any(|field| field.name() == own) {
                column.entry.fail(format!("the child's table has `{own}` already"), "choose another name");
            }
            fields.push(column.loosened());
            defaults.push(column.default.unwrap_or_default());
        }
        fields.insert(keys, types::field("version", BIGINT));
        defaults.insert(keys, Cell::Null);
        state.fields.push(types::field(&name, types::list_of(DataType::Struct(fields.clone().into()))));
        state.initial.push(Cell::new(Datum::Nested(&[])));
        Child { name, column: state.fields.len() - 1, fields, keys, defaults }
    }

    /// `given` has expressions for some of the key's columns. It fails if another is not offered.
    pub(crate) fn key(
        &self,
        given: Option<Entry>,
        (offered, first): Offered,
        names: &Namespace,
    ) -> Result<Vec<Expr>, Problem> {
        let (fields, given) = (&self.fields[..self.keys], given.map(Entry::entries).unwrap_or_default());
        given.iter().for_each(|entry| _ = entry.check(find_column(entry.name, fields)));
        let value = |field: &FieldRef| {
            let (name, target) = (field.name(), field.data_type());
            if let Some(entry) = given.iter().find(|entry| fold_case(entry.name) == *name) {
                return Ok(compile(*entry, names, target).unwrap_or(Expr::literal(Datum::Null)));
            }
            let lacking = |_| {
                Problem::new(format!("nothing gives the key's `{name}`"), format!("add key.{name} = \"EXPRESSION\""))
            };
            let own = find_column(name, offered).map_err(lacking)?;
            sql::assign(Expr::column(first + own), offered[own].data_type(), target).map_err(about(name))
        };
        fields.iter().map(value).collect()
    }

    fn list(&self) -> Expr {
        Expr::leaf(Op::State(self.column))
    }

    /// The columns of the row with that key. If there is none they are the defaults, and its version is NULL.
    fn row(&self, key: &[Expr]) -> Vec<Expr> {
        let row = Expr::binary(Binary::FindRow, self.list(), Expr::pack(key.to_vec()));
        let column = |index: usize| match (row.clone().unary(Unary::Field(index)), self.defaults[index].get()) {
            (value, Datum::Null) => value,
            (value, default) => Expr::binary(Binary::Coalesce, value, Expr::literal(default)),
        };
        key.iter().cloned().chain((self.keys..self.fields.len()).map(column)).collect()
    }

    /// Lets expressions read that row by the child's name.
    pub(crate) fn show(&self, key: &[Expr], names: &mut Namespace) {
        names.add_struct(&self.name, &self.fields, Expr::literal(Datum::Bool(true)), self.row(key).into_iter());
    }

    /// The rows after an event.
    pub(crate) fn fold(&self, rule: &Section, key: Vec<Expr>, names: &Namespace) -> Expr {
        let (mut row, state) = (self.row(&key), self.keys + 1);
        row[self.keys] = Expr::column(envelope::VERSION);
        for entry in rule.entries("set") {
            let Some(own) = entry.check(find_column(entry.name, &self.fields[state..])) else { continue };
            compile(entry, names, self.fields[state + own].data_type())
                .into_iter()
                .for_each(|value| row[state + own] = value);
        }
        let is_required = |index: &usize| *index < self.keys || self.defaults[*index] != Cell::Null;
        let required = (0..row.len()).filter(is_required).map(|index| (index, self.fields[index].name().clone()));
        let layout = Layout { name: self.name.clone(), keys: self.keys, required: required.collect() };
        let mut rows = Expr::binary(Binary::PutRow(layout.into()), self.list(), Expr::pack(row));
        let condition = |key| rule.get(key).and_then(|entry| Some((compile(entry, names, &DataType::Boolean)?, entry)));
        if let Some((is_deleted, _)) = condition("delete") {
            rows = Expr::new(
                Op::Case,
                vec![is_deleted, Expr::binary(Binary::RemoveRow, self.list(), Expr::pack(key)), rows],
            );
        }
        if let Some((holds, entry)) = condition("require") {
            let poison = format!("require does not hold: {}", entry.written());
            rows = Expr::new(Op::Case, vec![holds, rows, Expr::literal(Datum::Error(&poison))]);
        }
        rows
    }
}
