//! SQL, from text to compiled expressions and relations.
//!
//! DataFusion parses, resolves names and coerces types. Its optimiser is never run, because it
//! folds constants with arithmetic that wraps.

mod call;
mod catalog;
mod functions;
mod normalise;
mod parse;
mod problem;
mod query;
mod rewrite;
mod scalar;

use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion_common::DFSchema;
use datafusion_common::tree_node::TreeNode;
use datafusion_optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use datafusion_sql::planner::PlannerContext;
use foldline_model::convert::Convert;
use foldline_model::expr::Unary;
use foldline_model::guard::guarded;
use foldline_model::json::Members;
use foldline_model::types;
use foldline_model::{Datum, Expr, Op};

pub(crate) use self::catalog::{Catalog, Listing};
pub(crate) use self::parse::{Formula, Path, Query, parser, words};
pub(crate) use self::problem::unsupported;
use self::scalar::Lowering;
use crate::binding::Typed;
use crate::mistake::Problem;

/// Runs `work` on a stack that holds the planner's recursion at the stated limits.
pub(crate) fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    const STACK_BYTES: usize = 256 << 20;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread.expect("the planner's thread starts").join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn guarded_planning<T>(work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    guarded(work).unwrap_or_else(|panic| {
        Err(Problem::new(format!("this SQL cannot be planned: {panic}"), "write it in a simpler way"))
    })
}

/// The names that an expression may use, and what each stands for.
#[derive(Clone, Default)]
pub(crate) struct Namespace {
    fields: Vec<FieldRef>,
    values: Vec<Expr>,
}

impl Namespace {
    /// Each field stands for the column in its position.
    pub fn of(fields: &[FieldRef]) -> Namespace {
        Namespace { fields: fields.to_vec(), values: (0..fields.len()).map(Expr::column).collect() }
    }

    pub fn add(&mut self, field: FieldRef, value: Expr) {
        self.fields.push(field);
        self.values.push(value);
    }

    /// A struct that is built only if it is used whole; reading a field reads that part directly.
    pub fn add_struct(&mut self, name: &str, fields: &[FieldRef], present: Expr, parts: impl Iterator<Item = Expr>) {
        let value = Expr { op: Op::Pack, args: std::iter::once(present).chain(parts).collect() };
        self.add(types::field(name, DataType::Struct(fields.into())), value);
    }
}

impl Formula {
    pub fn compile(&self, names: &Namespace) -> Result<Typed, Problem> {
        guarded_planning(|| {
            let schema = DFSchema::try_from(Schema::new(names.fields.clone()))?;
            let expr =
                Catalog::default().planner().sql_to_expr(self.syntax().clone(), &schema, &mut PlannerContext::new())?;
            let expr = expr.rewrite(&mut TypeCoercionRewriter::new(&schema))?.data;
            Lowering::new(&schema, &names.values).typed(&expr)
        })
    }

    /// Compiles a value for a place of a declared type.
    pub fn compile_as(&self, names: &Namespace, target: &DataType) -> Result<Expr, Problem> {
        let (value, from) = self.compile(names)?;
        refuse_bytes(&from)?;
        let value = assign(value, &from, target)?;
        match value.as_literal().and_then(Datum::as_error) {
            Some(message) => Err(Problem::new(
                format!("this always fails: {message}"),
                "correct the value, or the type that it is given to",
            )),
            None => Ok(value),
        }
    }
}

fn refuse_bytes(data_type: &DataType) -> Result<(), Problem> {
    if types::is_binary(data_type) {
        Err(Problem::new("the value is bytes, which a table cannot hold", "write encode(x, 'hex')"))
    } else {
        Ok(())
    }
}

/// Converts a value to a declared type, exactly.
pub(crate) fn assign(value: Expr, from: &DataType, to: &DataType) -> Result<Expr, Problem> {
    // In a struct that is spelled out, a field that would be dropped is a slip.
    if let (DataType::Struct(given), DataType::Struct(declared)) = (innermost(from), innermost(to))
        && (value.any(&|op| matches!(op, Op::Pack)) || value.as_literal().is_some())
        && let Some(extra) = given.iter().find(|field| declared.find(&types::fold_case(field.name())).is_none())
    {
        return Err(match extra.name().as_str() {
            "c0" => Problem::new("the struct's fields have no names", "write it as in {name: value, other: value}"),
            name => Problem::unknown("field", name, declared.iter().map(|field| field.name())),
        });
    }
    match Convert::between(from, to) {
        // The declaration is wrong, which has been reported.
        _ if to.is_null() => Ok(value),
        Some(convert) => Ok(value.convert(convert)),
        None => Err(problem::cannot_convert(from, to)),
    }
}

fn innermost(data_type: &DataType) -> &DataType {
    types::item_type(data_type).map_or(data_type, innermost)
}

pub(crate) fn storable(data_type: &DataType, what: &str) -> Result<DataType, Problem> {
    types::storable(data_type).ok_or_else(|| {
        let hint = "turn it into a number, text, date or timestamp; date_part('epoch', x) gives an interval's seconds";
        Problem::new(format!("{what} is of type {}, which a table cannot hold", types::name(data_type)), hint)
    })
}

/// The text at `names` inside JSON text.
pub(crate) fn json_path(value: Expr, names: &[String]) -> Expr {
    names.chunks(1).fold(value, |value, name| value.unary(Unary::JsonMember(Members::as_text(name))))
}
