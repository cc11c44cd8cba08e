//! Signatures of the functions whose library forms would put exact numbers through a float, or refuse them.
//!
//! These only tell the planner a result's type. Lowering replaces each call with an exact kernel.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{DataFusionError, Result, ScalarValue, TableReference, internal_err};
use datafusion_expr::function::{AccumulatorArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion_expr::planner::{ExprPlanner, PlannerResult};
use datafusion_expr::*;
use foldline_model::exact::Exact;
use foldline_model::types::{self, BIGINT, MAX_PRECISION};

use crate::mistake::Problem;

/// Places in the average of integers.
const AVERAGE_SCALE: i8 = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Native {
    name: &'static str,
    aliases: Vec<String>,
    signature: Signature,
}

fn native(name: &'static str, aliases: &[&str], signature: TypeSignature) -> Native {
    let aliases = aliases.iter().map(ToString::to_string).collect();
    Native { name, aliases, signature: Signature::new(signature, Volatility::Immutable) }
}

pub(super) fn scalars() -> Vec<Arc<ScalarUDF>> {
    let functions = [
        ("round", &[][..]),
        ("trunc", &[]),
        ("floor", &[]),
        ("ceil", &["ceiling"]),
        ("divide", &[]),
        ("from_dynamodb", &[]),
        ("signum", &["sign"]),
        ("list_sum", &["array_sum"]),
        ("array_append", &["list_append", "array_push_back", "list_push_back"]),
    ];
    functions.map(|(name, aliases)| Arc::new(native(name, aliases, TypeSignature::VariadicAny).into())).into()
}

pub(super) fn average() -> Arc<AggregateUDF> {
    Arc::new(native("avg", &["mean"], TypeSignature::Any(1)).into())
}

/// The library's gives an unsigned number, which would make decimals of the numbers it meets.
pub(super) fn row_number() -> Arc<WindowUDF> {
    Arc::new(native("row_number", &[], TypeSignature::Nullary).into())
}

impl Native {
    fn misused(&self, types: &[&DataType]) -> DataFusionError {
        let usage = match self.name {
            "divide" => {
                "write divide(a, b, 2, 'half_even'): two integers or decimals, the places to keep, and how to round"
            }
            "from_dynamodb" => "it takes JSON text",
            "list_sum" => "it takes one list of numbers",
            "array_append" => "it takes a list and an item",
            "avg" | "signum" => "it takes a number; CAST text first",
            _ => "it takes a number and, optionally, how many places to keep; CAST text first",
        };
        let types: Vec<_> = types.iter().map(|data_type| types::name(data_type)).collect();
        DataFusionError::External(
            Problem::new(format!("{}() cannot take ({})", self.name, types.join(", ")), usage).near(self.name).into(),
        )
    }

    fn result_type(&self, types: &[&DataType], constant: impl Fn(usize) -> Option<i64>) -> Option<DataType> {
        let is_exact = |data_type: &DataType| Exact::of(data_type).is_some() || data_type.is_null();
        let widest = |scale: i8| DataType::Decimal128(MAX_PRECISION, scale);
        match (self.name, types) {
            ("divide", [left, right, _, _]) if is_exact(left) && is_exact(right) => {
                constant(2).filter(|scale| (0..=MAX_PRECISION.into()).contains(scale)).map(|scale| widest(scale as i8))
            }
            ("array_append", [list, value]) => types::item_type(list).map(|item| match item {
                DataType::Null => types::list_of((*value).clone()),
                _ => types::list_of(types::widen(item, value).unwrap_or_else(|| item.clone())),
            }),
            ("from_dynamodb", [text]) if types::is_text(text) || text.is_null() => Some(types::TEXT),
            ("divide" | "array_append" | "from_dynamodb", _) => None,
            (_, [DataType::Null, ..]) => Some(BIGINT),
            ("list_sum", [list]) => match types::item_type(list)? {
                item if item.is_floating() => Some(DataType::Float64),
                item if item.is_integer() || item.is_null() => Some(BIGINT),
                item => Exact::of(item).map(|exact| widest(exact.scale)),
            },
            ("signum", [value]) => value.is_numeric().then_some(BIGINT),
            ("list_sum" | "signum", _) | (_, [_, _, _, ..]) => None,
            (_, [_, places]) if !places.is_integer() => None,
            (_, [value, ..]) if value.is_floating() => Some(DataType::Float64),
            ("avg", [value]) if value.is_integer() => Some(widest(AVERAGE_SCALE)),
            ("avg", [value]) => Exact::of(value).map(|exact| widest((exact.scale + 4).min(MAX_PRECISION as i8))),
            (_, [DataType::Decimal128(precision, scale), places @ ..]) => {
                let places = if places.is_empty() { Some(0) } else { constant(1) };
                let kept = places.map_or(*scale, |places| places.clamp(0, (*scale).max(0).into()) as i8);
                Some(DataType::Decimal128(
                    (*precision as i8 - scale + kept + 1).clamp(1, MAX_PRECISION as i8) as u8,
                    kept,
                ))
            }
            (_, [value, ..]) => value.is_integer().then(|| (*value).clone()),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for Native {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type depends on constant arguments")
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let types: Vec<_> = args.arg_fields.iter().map(|field| field.data_type()).collect();
        let constant = |index: usize| match args.scalar_arguments.get(index)? {
            Some(ScalarValue::Int64(value)) => *value,
            _ => None,
        };
        self.result_type(&types, constant)
            .map(|data_type| types::field(self.name, data_type))
            .ok_or_else(|| self.misused(&types))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("{} is evaluated by its own kernel", self.name)
    }
}

impl AggregateUDFImpl for Native {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let types: Vec<_> = types.iter().collect();
        self.result_type(&types, |_| None).ok_or_else(|| self.misused(&types))
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("{} is evaluated by its own operator", self.name)
    }
}

impl WindowUDFImpl for Native {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn field(&self, args: WindowUDFFieldArgs) -> Result<FieldRef> {
        Ok(Arc::new(Field::new(args.name(), BIGINT, false)))
    }

    fn partition_evaluator(&self, _: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        internal_err!("{} is evaluated by its own operator", self.name)
    }
}

/// Keeps a dotted name that a struct lacks, so that the mistake can list the fields it has.
#[derive(Debug)]
pub(super) struct FieldNames;

impl ExprPlanner for FieldNames {
    fn plan_compound_identifier(
        &self,
        field: &Field,
        qualifier: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let mut data_type = field.data_type();
        for name in names {
            let DataType::Struct(fields) = data_type else { break };
            let Some((_, inner)) = fields.find(name) else {
                let mut problem = Problem::unknown("field", name, fields.iter().map(|field| field.name()));
                problem.message += &format!(" in `{}`", field.name());
                let column = Expr::Column((qualifier, field).into());
                return Ok(PlannerResult::Planned(ScalarUDF::from(Mistaken::new(problem)).call(vec![column])));
            };
            data_type = inner.data_type();
        }
        Ok(PlannerResult::Original(Vec::new()))
    }
}

/// A call that fails as soon as its type is asked for. The planner drops errors that are raised any earlier.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Mistaken(Problem, Signature);

impl Mistaken {
    fn new(problem: Problem) -> Self {
        Mistaken(problem, Signature::any(1, Volatility::Immutable))
    }
}

impl ScalarUDFImpl for Mistaken {
    fn name(&self) -> &str {
        "field"
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Err(DataFusionError::External(self.0.clone().into()))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Err(DataFusionError::External(self.0.clone().into()))
    }
}
