//! Lowers a typed SQL expression to a compiled one, with checked arithmetic and exact conversions.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion_common::DFSchema;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::expr::{Between, BinaryExpr, Case, HigherOrderFunction, InList, ScalarFunction};
use datafusion_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion_expr::{Expr as Sql, ExprSchemable, Operator};
use foldline_model::convert::Convert;
use foldline_model::exact::{Exact, Rounding};
use foldline_model::expr::{Arithmetic, Binary, Comparison, Lambda, Unary};
use foldline_model::limits::EXPRESSION_SIZE;
use foldline_model::types::{self, fold_case, is_text, item_type};
use foldline_model::{Arena, Cell, Datum, Expr, Op, columns};

use super::call::call;
use super::catalog::check_repeatable;
use super::problem::{cannot_convert, too_large, unordered_intervals};
use super::{assign, unsupported};
use crate::binding::Typed;
use crate::mistake::Problem;

type Lowered = Result<Expr, Problem>;

/// Library functions that turn a list of exact numbers into floats.
const FLOAT_LIST_FUNCTIONS: [&str; 5] = ["array_avg", "array_product", "array_add", "array_subtract", "array_scale"];
/// Library functions that exist only as a rewriting into others.
const REWRITTEN_FUNCTIONS: [&str; 5] = ["nvl2", "arrow_cast", "arrow_try_cast", "cast_to_type", "try_cast_to_type"];

pub(super) struct Lowering<'a> {
    schema: &'a DFSchema,
    /// What each of the schema's columns stands for.
    columns: &'a [Expr],
    parameters: Vec<String>,
    size: usize,
}

fn null() -> Expr {
    Expr::literal(Datum::Null)
}

fn negate_if(negated: bool, value: Expr) -> Expr {
    if negated { value.unary(Unary::Not) } else { value }
}

impl<'a> Lowering<'a> {
    pub fn new(schema: &'a DFSchema, columns: &'a [Expr]) -> Self {
        Lowering { schema, columns, parameters: Vec::new(), size: 0 }
    }

    pub fn typed(&mut self, sql: &Sql) -> Result<Typed, Problem> {
        let data_type = sql.get_type(self.schema)?;
        Ok((self.lower(sql)?, data_type))
    }

    pub fn lower_as(&mut self, sql: &Sql, target: &DataType) -> Lowered {
        let (value, from) = self.typed(sql)?;
        assign(value, &from, target)
    }

    fn all_as<'s>(&mut self, all: impl IntoIterator<Item = &'s Sql>, target: &DataType) -> Result<Vec<Expr>, Problem> {
        all.into_iter().map(|sql| self.lower_as(sql, target)).collect()
    }

    pub fn lower(&mut self, sql: &Sql) -> Lowered {
        self.size += 1;
        if self.size > 2 * EXPRESSION_SIZE {
            return Err(too_large());
        }
        let is = |value: Expr, constant| Expr::binary(Binary::Same, value, Expr::literal(Datum::Bool(constant)));
        Ok(match sql {
            Sql::Alias(alias) => self.lower(&alias.expr)?,
            Sql::Column(column) | Sql::OuterReferenceColumn(_, column) => {
                self.columns[self.schema.index_of_column(column)?].clone()
            }
            Sql::Literal(value, _) => Expr::literal(columns::read(&value.to_array()?, 0..1, &Arena::default())[0]),
            Sql::LambdaVariable(variable) => {
                let level = self.parameters.iter().rev().position(|name| *name == variable.name);
                Expr::leaf(Op::Variable(level.ok_or_else(|| unsupported("a lambda's parameter in this place"))?))
            }
            Sql::BinaryExpr(binary) => self.binary(sql, binary)?,
            Sql::Not(value) => self.lower_as(value, &DataType::Boolean)?.unary(Unary::Not),
            Sql::IsNull(value) | Sql::IsUnknown(value) => self.lower(value)?.unary(Unary::IsNull),
            Sql::IsNotNull(value) | Sql::IsNotUnknown(value) => {
                self.lower(value)?.unary(Unary::IsNull).unary(Unary::Not)
            }
            Sql::IsTrue(value) | Sql::IsNotTrue(value) => {
                negate_if(matches!(sql, Sql::IsNotTrue(_)), is(self.lower(value)?, true))
            }
            Sql::IsFalse(value) | Sql::IsNotFalse(value) => {
                negate_if(matches!(sql, Sql::IsNotFalse(_)), is(self.lower(value)?, false))
            }
            Sql::Negative(value) => match self.typed(value)? {
                (value, data_type) if data_type.is_numeric() => value.unary(Unary::Negate(Exact::of(&data_type))),
                typed => call(sql, vec![typed])?,
            },
            Sql::Between(Between { expr, negated, low, high }) => {
                let bounds = [
                    self.compare(Comparison::GreaterOrEqual, expr, low)?,
                    self.compare(Comparison::LessOrEqual, expr, high)?,
                ];
                negate_if(*negated, Expr::chain(Binary::And, bounds.into()))
            }
            Sql::InList(list) => negate_if(list.negated, self.in_list(list)?),
            Sql::Case(case) => self.case(case, &sql.get_type(self.schema)?)?,
            Sql::Cast(cast) => self.cast(sql, &cast.expr, cast.field.data_type(), Unary::Convert)?,
            Sql::TryCast(cast) => self.cast(sql, &cast.expr, cast.field.data_type(), Unary::TryConvert)?,
            Sql::ScalarFunction(function) => self.function(sql, function)?,
            Sql::HigherOrderFunction(function) => self.higher_order(function)?,
            Sql::Like(_) | Sql::SimilarTo(_) => self.library(sql)?,
            Sql::AggregateFunction(function) => {
                let (name, hint) =
                    (function.func.name(), "a rule sees one event: add to the state, or use it in a view");
                return Err(
                    Problem::new(format!("the aggregate function {name}() cannot be used here"), hint).near(name)
                );
            }
            Sql::Exists(_) => return Err(unsupported("EXISTS").near("exists")),
            Sql::InSubquery(_) => return Err(unsupported("IN with a subquery").near("in")),
            Sql::ScalarSubquery(_) | Sql::SetComparison(_) => return Err(unsupported("a subquery outside FROM")),
            Sql::GroupingSet(_) => return Err(unsupported("GROUPING SETS, ROLLUP or CUBE").near("group")),
            other => return Err(unsupported(&format!("{} in this place", other.variant_name()))),
        })
    }

    fn library(&mut self, sql: &Sql) -> Lowered {
        let mut children = Vec::new();
        sql.apply_children(|child| {
            children.push(self.typed(child));
            Ok(TreeNodeRecursion::Continue)
        })?;
        call(sql, children.into_iter().collect::<Result<_, _>>()?)
    }

    fn cast(&mut self, sql: &Sql, value: &Sql, to: &DataType, how: fn(Convert) -> Unary) -> Lowered {
        // The planner adds days to a date by way of its number.
        let was_date = *to == DataType::Date32
            && value
                .exists(|part| Ok(part.get_type(self.schema).is_ok_and(|data_type| data_type == DataType::Date32)))?;
        let (value, from) = self.typed(value)?;
        let guesses_unit =
            from.is_numeric() && (matches!(to, DataType::Timestamp(..)) || (*to == DataType::Date32 && !was_date));
        match Convert::between(&from, to) {
            Some(convert) => Ok(value.unary(how(convert))),
            None if guesses_unit || !arrow::compute::can_cast_types(&from, to) => Err(cannot_convert(&from, to)),
            None => call(sql, vec![(value, from)]),
        }
    }

    /// A value to compare. The planner compares times in nanoseconds, which end in the year 2262.
    pub fn comparable(&mut self, sql: &Sql) -> Lowered {
        if sql.get_type(self.schema)? == DataType::Interval(IntervalUnit::MonthDayNano) {
            return Ok(self.lower(sql)?.unary(Unary::IntervalLength));
        }
        let DataType::Timestamp(TimeUnit::Nanosecond, zone) = sql.get_type(self.schema)? else {
            return self.lower(sql);
        };
        let value = if let Sql::Cast(cast) = sql { &cast.expr } else { sql };
        let target = DataType::Timestamp(TimeUnit::Microsecond, zone);
        self.lower(&Sql::Cast(datafusion_expr::Cast::new(Box::new(value.clone()), target)))
    }

    fn compare<'s>(&mut self, comparison: Comparison, left: &'s Sql, right: &'s Sql) -> Lowered {
        // The planner gives text the type of the number beside it, into which 10 does not fit if that is 9.5.
        let wide = DataType::Decimal128(38, 18);
        let text = |sql: &'s Sql| match sql {
            Sql::Cast(cast)
                if types::widen(cast.field.data_type(), &wide).as_ref() == Some(&wide)
                    && !matches!(cast.field.data_type(), DataType::Decimal128(21.., _)) =>
            {
                Some(&*cast.expr).filter(|inner| {
                    inner.get_type(self.schema).is_ok_and(|from| is_text(&from)) && !inner.column_refs().is_empty()
                })
            }
            _ => None,
        };
        let operands = match [text(left), text(right)] {
            [None, None] => vec![self.comparable(left)?, self.comparable(right)?],
            [first, second] => self.all_as([first.unwrap_or(left), second.unwrap_or(right)], &wide)?,
        };
        Ok(Expr::chain(Binary::Compare(comparison), operands))
    }

    fn in_list(&mut self, list: &InList) -> Lowered {
        let items = list.list.iter().map(|item| self.comparable(item)).collect::<Result<Vec<_>, _>>()?;
        let constants =
            items.iter().map(|item| item.as_literal().filter(|value| !value.is_null() && !value.is_error()));
        if let Some(mut constants) = constants.collect::<Option<Vec<_>>>() {
            constants.sort();
            return Ok(self.comparable(&list.expr)?.unary(Unary::In(constants.into_iter().map(Cell::new).collect())));
        }
        let tests = items
            .into_iter()
            .map(|item| Ok(Expr::binary(Binary::Compare(Comparison::Equal), self.comparable(&list.expr)?, item)));
        Ok(Expr::chain(Binary::Or, tests.collect::<Result<_, Problem>>()?))
    }

    fn case(&mut self, case: &Case, result: &DataType) -> Lowered {
        let mut args = Vec::new();
        for (when, then) in &case.when_then_expr {
            args.push(match &case.expr {
                Some(value) => self.compare(Comparison::Equal, value, when)?,
                None => self.lower_as(when, &DataType::Boolean)?,
            });
            args.push(self.lower_as(then, result)?);
        }
        args.push(case.else_expr.as_ref().map_or(Ok(null()), |otherwise| self.lower_as(otherwise, result))?);
        Ok(Expr::new(Op::Case, args))
    }

    fn binary(&mut self, sql: &Sql, BinaryExpr { left, op, right }: &BinaryExpr) -> Lowered {
        let both = [&**left, &**right];
        let arithmetic = match op {
            Operator::Eq => return self.compare(Comparison::Equal, left, right),
            Operator::NotEq => return self.compare(Comparison::NotEqual, left, right),
            Operator::Lt => return self.compare(Comparison::Less, left, right),
            Operator::LtEq => return self.compare(Comparison::LessOrEqual, left, right),
            Operator::Gt => return self.compare(Comparison::Greater, left, right),
            Operator::GtEq => return self.compare(Comparison::GreaterOrEqual, left, right),
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => {
                let same = Expr::binary(Binary::Same, self.comparable(left)?, self.comparable(right)?);
                return Ok(negate_if(*op == Operator::IsDistinctFrom, same));
            }
            Operator::And => return Ok(Expr::chain(Binary::And, self.all_as(both, &DataType::Boolean)?)),
            Operator::Or => return Ok(Expr::chain(Binary::Or, self.all_as(both, &DataType::Boolean)?)),
            Operator::StringConcat if is_text(&sql.get_type(self.schema)?) => {
                return Ok(Expr::chain(Binary::Concat, self.all_as(both, &types::TEXT)?));
            }
            Operator::BitwiseShiftLeft => return Err(unsupported("<<, which drops bits,")),
            Operator::BitwiseXor => {
                return Err(unsupported("^, which means a power in some dialects and XOR in others,"));
            }
            Operator::Plus => Arithmetic::Add,
            Operator::Minus => Arithmetic::Subtract,
            Operator::Multiply => Arithmetic::Multiply,
            Operator::Divide => Arithmetic::Divide,
            Operator::Modulo => Arithmetic::Remainder,
            _ => return self.library(sql),
        };
        let (left, right, result) = (self.typed(left)?, self.typed(right)?, sql.get_type(self.schema)?);
        if left.1.is_null() || right.1.is_null() {
            return Ok(null());
        }
        if result.is_floating() {
            return Ok(Expr::binary(Binary::Float(arithmetic), left.0, right.0));
        }
        let (Some(first), Some(second), Some(to)) = (Exact::of(&left.1), Exact::of(&right.1), Exact::of(&result))
        else {
            return call(sql, vec![left, right]);
        };
        let align = |value: Expr, scale: i8| match scale == to.scale {
            true => value,
            false => value.convert(Convert::Rescale { scale, to: Exact::widest(to.scale) }),
        };
        let (left, right) = match arithmetic {
            Arithmetic::Multiply | Arithmetic::Divide => (left.0, right.0),
            _ => (align(left.0, first.scale), align(right.0, second.scale)),
        };
        let operation = match arithmetic {
            Arithmetic::Add => Binary::Add(to),
            Arithmetic::Subtract => Binary::Subtract(to),
            Arithmetic::Remainder => Binary::Remainder(to),
            Arithmetic::Multiply => Binary::Multiply(to),
            Arithmetic::Divide => Binary::divide(&first, &second, to, Rounding::Down),
        };
        Ok(Expr::binary(operation, left, right))
    }

    fn function(&mut self, sql: &Sql, ScalarFunction { func, args }: &ScalarFunction) -> Lowered {
        check_repeatable(func)?;
        let result = sql.get_type(self.schema)?;
        let first_type = args.first().map(|arg| arg.get_type(self.schema)).transpose()?.unwrap_or(DataType::Null);
        let item = item_type(&first_type);
        Ok(match (func.name(), &args[..]) {
            ("coalesce" | "nvl", _) => Expr::chain(Binary::Coalesce, self.all_as(args, &result)?),
            ("greatest" | "least", _) if matches!(result, DataType::Interval(_)) => return Err(unordered_intervals()),
            ("signum", [value]) => self.lower(value)?.unary(Unary::Sign),
            // In JSON and CSV an epoch number is text.
            (
                "to_timestamp_seconds" | "to_timestamp_millis" | "to_timestamp_micros" | "to_timestamp_nanos",
                [value],
            ) if is_text(&first_type) => {
                let number =
                    self.lower(&Sql::TryCast(datafusion_expr::TryCast::new(Box::new(value.clone()), types::BIGINT)))?;
                Expr::new(
                    Op::Case,
                    vec![
                        number.clone().unary(Unary::IsNull),
                        self.library(sql)?,
                        call(sql, vec![(number, types::BIGINT)])?,
                    ],
                )
            }
            ("greatest", _) => Expr::chain(Binary::Greatest, self.all_as(args, &result)?),
            ("least", _) => Expr::chain(Binary::Least, self.all_as(args, &result)?),
            ("nullif", [value, other]) => {
                Expr::new(Op::Case, vec![self.compare(Comparison::Equal, value, other)?, null(), self.lower(value)?])
            }
            ("abs", [value]) => self.lower(value)?.unary(Unary::Abs(Exact::of(&result))),
            ("from_dynamodb", [item]) => self.lower(item)?.unary(Unary::FromDynamoDb),
            ("list_sum", [list]) => self.lower(list)?.unary(Unary::ListSum(Exact::of(&result))),
            (name @ ("round" | "trunc" | "floor" | "ceil"), [value, places @ ..]) => {
                let mode = match name {
                    "round" => Rounding::HalfUp,
                    "trunc" => Rounding::Down,
                    "floor" => Rounding::Floor,
                    _ => Rounding::Ceiling,
                };
                let places = places
                    .first()
                    .map_or(Ok(Expr::literal(Datum::Int(0))), |places| self.lower_as(places, &types::BIGINT))?;
                let scale = Exact::of(&first_type).map_or(0, |exact| exact.scale);
                Expr::binary(Binary::Round { scale, mode, to: Exact::of(&result) }, self.lower(value)?, places)
            }
            ("divide", [left, right, _, mode]) => {
                let (left, right, mode) = (self.typed(left)?, self.typed(right)?, self.lower(mode)?);
                let name = String::from_utf8_lossy(mode.as_literal().and_then(Datum::as_bytes).unwrap_or_default())
                    .to_lowercase();
                let mode = Rounding::NAMES.iter().find(|known| known.0 == name);
                let mode = mode
                    .ok_or_else(|| Problem::unknown("rounding mode", &name, Rounding::NAMES.map(|known| known.0)))?
                    .1;
                match (Exact::of(&left.1), Exact::of(&right.1), Exact::of(&result)) {
                    (Some(first), Some(second), Some(to)) => {
                        Expr::binary(Binary::divide(&first, &second, to, mode), left.0, right.0)
                    }
                    _ => null(),
                }
            }
            ("get_field", [value, names @ ..]) => match field_path(&first_type, names) {
                Some(path) => {
                    path.into_iter().fold(self.lower(value)?, |value, index| value.unary(Unary::Field(index)))
                }
                None => self.library(sql)?,
            },
            ("named_struct", _) => Expr::pack(
                args.iter().skip(1).step_by(2).map(|value| self.lower(value)).collect::<Result<Vec<_>, _>>()?,
            ),
            ("make_array", _) => Expr::pack(self.all_as(args, item_type(&result).unwrap_or(&DataType::Null))?),
            ("array_append", [list, value]) => Expr::binary(
                Binary::ListAppend,
                self.lower_as(list, &result)?,
                self.lower_as(value, item_type(&result).unwrap_or(&DataType::Null))?,
            ),
            ("array_length", [list]) => self.lower(list)?.unary(Unary::ListLength),
            ("cardinality", [list]) if item.is_some_and(|item| item_type(item).is_none()) => {
                self.lower(list)?.unary(Unary::ListLength)
            }
            ("array_has", [list, value]) if item == Some(&value.get_type(self.schema)?) => {
                Expr::binary(Binary::ListContains, self.lower(list)?, self.lower(value)?)
            }
            (name, _)
                if FLOAT_LIST_FUNCTIONS.contains(&name)
                    && args.iter().any(|arg| self.is_exact_list_made_float(arg)) =>
            {
                let hint = "compute it exactly with list_sum, list_transform and array_length";
                return Err(Problem::new(format!("{name}() would put exact numbers through a float"), hint));
            }
            (name, _) if REWRITTEN_FUNCTIONS.contains(&name) => {
                match func.simplify(
                    args.clone(),
                    &SimplifyContext::builder().with_schema(self.schema.clone().into()).build(),
                )? {
                    ExprSimplifyResult::Simplified(rewritten) => self.lower(&rewritten)?,
                    ExprSimplifyResult::Original(_) => self.library(sql)?,
                }
            }
            _ => self.library(sql)?,
        })
    }

    fn is_exact_list_made_float(&self, sql: &Sql) -> bool {
        let Sql::Cast(cast) = sql else { return false };
        cast.expr.get_type(self.schema).is_ok_and(|from| item_type(&from).and_then(Exact::of).is_some())
    }

    fn higher_order(&mut self, function: &HigherOrderFunction) -> Lowered {
        let lambda = match function.name() {
            "array_transform" => Lambda::Transform,
            "array_filter" => Lambda::Filter,
            "array_any_match" => Lambda::AnyMatch,
            "array_first" => Lambda::First,
            other => return Err(unsupported(&format!("{other}()")).near(other)),
        };
        let [list, Sql::Lambda(body)] = &function.args[..] else { return Err(unsupported("this use of a lambda")) };
        let list = self.lower(list)?;
        self.parameters.extend(body.params.first().cloned());
        let body = if lambda == Lambda::Transform {
            self.lower(&body.body)
        } else {
            self.lower_as(&body.body, &DataType::Boolean)
        };
        self.parameters.pop();
        Ok(Expr::new(Op::Lambda(lambda.into()), vec![list, body?]))
    }
}

/// The positions of the named fields, if each step is into a struct.
fn field_path(mut data_type: &DataType, names: &[Sql]) -> Option<Vec<usize>> {
    let step = |name: &Sql| {
        let (DataType::Struct(fields), Sql::Literal(name, _)) = (data_type, name) else { return None };
        let name = name.try_as_str()??;
        let (index, field) = fields.find(name).or_else(|| fields.find(&fold_case(name)))?;
        data_type = field.data_type();
        Some(index)
    };
    names.iter().map(step).collect()
}
