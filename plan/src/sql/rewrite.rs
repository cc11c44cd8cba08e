//! Changes calls and operators before they are typed, where the library's coercion would give a
//! wrong answer or refuse a sound one.

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawScalarExpr};
use datafusion_expr::{Cast, Expr, ExprSchemable};
use datafusion_functions_nested::length::array_length_udf;
use datafusion_sql::sqlparser::ast::BinaryOperator;
use foldline_model::types::{self, is_text, item_type};

#[derive(Debug)]
pub(super) struct Rewrites;

fn cast(value: &mut Expr, to: DataType) {
    *value = Expr::Cast(Cast::new(Box::new(value.clone()), to));
}

fn is_whole_days(interval: &Expr) -> bool {
    matches!(interval, Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) if interval.nanoseconds == 0)
}

impl ExprPlanner for Rewrites {
    fn plan_scalar(&self, mut call: RawScalarExpr, schema: &DFSchema) -> Result<PlannerResult<RawScalarExpr>> {
        let type_of = |value: &Expr| value.get_type(schema).unwrap_or(DataType::Null);
        // The position of a list, and those of the arguments that stand for its items.
        let (list, items) = match call.func.name() {
            "array_has" | "array_position" | "array_positions" | "array_remove" | "array_remove_all" => (0, 1..2),
            "array_replace" | "array_replace_all" => (0, 1..3),
            "array_length" | "cardinality" | "array_ndims" => (0, 0..0),
            "array_prepend" => (1, 0..1),
            // It would count the characters of the list's text.
            "character_length" if call.args.iter().any(|arg| item_type(&type_of(arg)).is_some()) => {
                call.func = array_length_udf();
                (0, 0..0)
            }
            // They would meet in nanoseconds, which end in the year 2262.
            "coalesce" | "nvl" | "greatest" | "least" => {
                let types: Vec<_> = call.args.iter().map(type_of).collect();
                if types.contains(&types::timestamp()) {
                    let others = call
                        .args
                        .iter_mut()
                        .zip(&types)
                        .filter(|(_, from)| **from == DataType::Date32 || is_text(from));
                    others.for_each(|(value, _)| cast(value, types::timestamp()));
                }
                return Ok(PlannerResult::Original(call));
            }
            _ => return Ok(PlannerResult::Original(call)),
        };
        let list = call.args.get(list).map(type_of);
        if let Some(item @ (DataType::Decimal128(..) | DataType::Struct(_) | DataType::Date32)) =
            list.as_ref().and_then(item_type)
        {
            call.args.get_mut(items).into_iter().flatten().for_each(|value| cast(value, item.clone()));
        }
        // These give unsigned numbers, which would turn the integers that they meet into decimals.
        if matches!(call.func.name(), "array_length" | "cardinality" | "array_ndims" | "array_position") {
            let mut count = call.func.call(call.args);
            cast(&mut count, types::BIGINT);
            return Ok(PlannerResult::Planned(count));
        }
        Ok(PlannerResult::Original(call))
    }

    fn plan_binary_op(&self, mut binary: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let RawBinaryExpr { op, left, right } = &mut binary;
        match op {
            BinaryOperator::DuckIntegerDivide => {
                let quotient =
                    datafusion_expr::binary_expr(left.clone(), datafusion_expr::Operator::Divide, right.clone());
                return Ok(PlannerResult::Planned(super::catalog::scalar_function("trunc")?.call(vec![quotient])));
            }
            // A date would stay a date, and lose the hours.
            BinaryOperator::Plus | BinaryOperator::Minus => match (left.get_type(schema), right.get_type(schema)) {
                (Ok(DataType::Date32), Ok(DataType::Interval(_))) if !is_whole_days(right) => {
                    cast(left, types::timestamp())
                }
                (Ok(DataType::Interval(_)), Ok(DataType::Date32)) if !is_whole_days(left) => {
                    cast(right, types::timestamp())
                }
                _ => {}
            },
            _ => {}
        }
        Ok(PlannerResult::Original(binary))
    }
}
