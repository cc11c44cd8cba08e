//! Lowers a typed query to a relation, and refuses by name what cannot be kept current.

use arrow::datatypes::{DataType, FieldRef};
use datafusion_common::{DFSchema, NullHandling};
use datafusion_expr::expr::{AggregateFunction, WindowFunctionDefinition};
use datafusion_expr::planner::ContextProvider;
use datafusion_expr::{Distinct, Expr as Sql, JoinConstraint, JoinType, LogicalPlan};
use datafusion_optimizer::AnalyzerRule;
use datafusion_optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion_sql::sqlparser::ast;
use foldline_model::expr::{Binary, Comparison, Unary};
use foldline_model::limits::VIEW_STEPS;
use foldline_model::types::{self, BIGINT, fold_case};
use foldline_model::{Datum, Expr, Op};

use super::parse::Mentions;
use super::problem::{too_many_steps, unordered_intervals};
use super::scalar::Lowering;
use super::{Catalog, Listing, Query, assign, guarded_planning, refuse_bytes, storable, unsupported};
use crate::aggregate::Aggregate;
use crate::binding::Typed;
use crate::document::Entry;
use crate::mistake::Problem;
use crate::optimize::optimize;
use crate::relation::{Aggregation, Join, Reducer, Relation, SortKey, Step};

type Planned = (Relation, Vec<FieldRef>);

impl Query {
    /// The relation and its columns. Gives up silently if a table that it reads is wrong itself.
    pub fn plan(&self, entry: Entry, aggregates: &[Aggregate], catalog: &Catalog) -> Option<Planned> {
        if self.tables().iter().any(|name| matches!(catalog.find(name), Ok(None))) {
            return None;
        }
        entry.check(guarded_planning(|| {
            let logical = catalog.planner().sql_statement_to_plan(ast::Statement::Query(self.syntax.clone()))?;
            count_steps(&logical, &mut 0)?;
            let logical = TypeCoercion::new().analyze(logical, catalog.options())?;
            Translation { catalog, mentions: &self.mentions, lateral: None }
                .translate(&logical)?
                .finish(logical.schema().fields(), aggregates)
        }))
    }
}

impl Listing {
    pub fn select_all(&self, aggregates: &[Aggregate]) -> Result<Planned, Problem> {
        self.scan().finish(&self.names.fields, aggregates)
    }

    fn scan(&self) -> Partial {
        let step = Step::Scan {
            input: self.input,
            columns: (0..self.types.len()).collect(),
            key: self.key.clone(),
            skipped_events: Vec::new(),
        };
        Partial {
            relation: Relation { step, inputs: Vec::new(), types: self.types.clone() },
            values: self.names.values.clone(),
        }
    }
}

fn count_steps(plan: &LogicalPlan, count: &mut usize) -> Result<(), Problem> {
    *count += 1;
    if *count > VIEW_STEPS {
        return Err(too_many_steps());
    }
    plan.inputs().into_iter().try_for_each(|input| count_steps(input, count))
}

/// A relation, and the query's columns as plain selections from it. Steps that only rename or
/// reorder thus cost nothing, and a struct of the events table is built only if it is used whole.
#[derive(Clone)]
struct Partial {
    relation: Relation,
    values: Vec<Expr>,
}

fn columns(range: std::ops::Range<usize>) -> Vec<Expr> {
    range.map(Expr::column).collect()
}

fn types_of(schema: &DFSchema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

impl Partial {
    fn of(relation: Relation) -> Partial {
        Partial { values: columns(0..relation.width()), relation }
    }

    /// Computes `values`, as further columns where they are more than a selection.
    fn select(relation: Relation, values: Vec<Typed>) -> Partial {
        let (mut exprs, mut types) = (columns(0..relation.width()), relation.types.clone());
        let mut select = |(value, data_type): Typed| {
            let is_struct_of_columns = value.op == Op::Pack && value.args.iter().all(|part| part.as_column().is_some());
            if value.as_column().is_some() || is_struct_of_columns {
                return value;
            }
            exprs.push(value);
            types.push(data_type);
            Expr::column(exprs.len() - 1)
        };
        let values = values.into_iter().map(&mut select).collect();
        Partial { relation: relation.map(exprs, types), values }
    }

    fn finish(self, fields: &[FieldRef], aggregates: &[Aggregate]) -> Result<Planned, Problem> {
        let (mut exprs, mut stored) = (Vec::new(), Vec::<FieldRef>::new());
        for (value, field) in self.values.into_iter().zip(fields) {
            let name = fold_case(field.name());
            if stored.iter().any(|other| *other.name() == name) {
                return Err(Problem::new(format!("two columns are named `{name}`"), "rename one with AS").near(name));
            }
            // Parquet has no struct without fields.
            let is_empty_struct = matches!(field.data_type(), DataType::Struct(parts) if parts.is_empty());
            let (value, from) = if is_empty_struct {
                (Expr::literal(Datum::Null), &DataType::Null)
            } else {
                (value, field.data_type())
            };
            let target = storable(from, &format!("`{name}`"))?;
            refuse_bytes(from)?;
            exprs.push(assign(value, from, &target)?);
            stored.push(types::field(name, target));
        }
        if stored.is_empty() {
            return Err(Problem::new("the query has no columns", "select one or more"));
        }
        let types = stored.iter().map(|field| field.data_type().clone()).collect();
        Ok((optimize(self.relation.map(exprs, types), aggregates)?, stored))
    }
}

struct Translation<'a> {
    catalog: &'a Catalog,
    mentions: &'a Mentions,
    /// The left side of `FROM t, UNNEST(t.list)` while the right side is translated.
    lateral: Option<(Partial, DFSchema)>,
}

impl Translation<'_> {
    fn translate(&mut self, plan: &LogicalPlan) -> Result<Partial, Problem> {
        let refuse = |what: &str, word: &str| Err(unsupported(what).near(word));
        match plan {
            LogicalPlan::TableScan(scan) => {
                Ok(self.catalog.find(scan.table_name.table())?.ok_or_else(|| unsupported("this table"))?.scan())
            }
            LogicalPlan::SubqueryAlias(alias) => self.translate(&alias.input),
            LogicalPlan::Subquery(subquery) => self.translate(&subquery.subquery),
            LogicalPlan::Projection(projection) => {
                let (input, schema) = match (&*projection.input, self.lateral.take()) {
                    (LogicalPlan::EmptyRelation(_), Some(left)) => left,
                    (input, lateral) => {
                        self.lateral = lateral;
                        (self.translate(input)?, (**input.schema()).clone())
                    }
                };
                let mut lowering = Lowering::new(&schema, &input.values);
                let values = projection.expr.iter().map(|sql| lowering.typed(sql)).collect::<Result<_, _>>()?;
                Ok(Partial::select(input.relation, values))
            }
            LogicalPlan::Filter(filter) => {
                let input = self.translate(&filter.input)?;
                let condition = Lowering::new(filter.input.schema(), &input.values)
                    .lower_as(&filter.predicate, &DataType::Boolean)?;
                Ok(Partial { relation: input.relation.filter(vec![condition]), ..input })
            }
            LogicalPlan::Unnest(unnest) => self.unnest(unnest),
            _ if self.lateral.is_some() => refuse("LATERAL, other than UNNEST of a column,", "lateral"),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Aggregate(aggregate) => {
                let input = self.translate(&aggregate.input)?;
                let mut lowering = Lowering::new(aggregate.input.schema(), &input.values);
                let key = aggregate.group_expr.iter().map(|sql| lowering.lower(sql)).collect::<Result<_, _>>()?;
                let aggregations =
                    aggregate.aggr_expr.iter().map(|sql| aggregation(sql, &mut lowering)).collect::<Result<_, _>>()?;
                Ok(Partial::of(input.relation.then(Step::Reduce { key, aggregations }, types_of(&aggregate.schema))))
            }
            LogicalPlan::Distinct(Distinct::All(inner)) => {
                let input = self.translate(inner)?;
                Ok(Partial::of(
                    input
                        .relation
                        .then(Step::Reduce { key: input.values, aggregations: Vec::new() }, types_of(inner.schema())),
                ))
            }
            LogicalPlan::Union(union) => {
                let types = types_of(&union.schema);
                let branch = |plan: &std::sync::Arc<LogicalPlan>| {
                    let input = self.translate(plan)?;
                    let values = input.values.into_iter().zip(types_of(plan.schema())).zip(&types);
                    let values =
                        values.map(|((value, from), to)| assign(value, &from, to)).collect::<Result<_, _>>()?;
                    Ok(input.relation.map(values, types.clone()))
                };
                let inputs = union.inputs.iter().map(branch).collect::<Result<_, Problem>>()?;
                Ok(Partial::of(Relation { step: Step::Union, inputs, types }))
            }
            LogicalPlan::Window(window) => {
                let input = self.translate(&window.input)?;
                window.window_expr.iter().try_fold(input, |input, sql| top_k(input, sql, window.input.schema()))
            }
            LogicalPlan::Distinct(Distinct::On(_)) => refuse("DISTINCT ON", "distinct"),
            LogicalPlan::Values(_) => refuse("VALUES", "values"),
            LogicalPlan::EmptyRelation(_) => refuse("SELECT without FROM", "select"),
            LogicalPlan::AsOfJoin(_) => refuse("ASOF JOIN", "asof"),
            other => Err(unsupported(other.display().to_string().split(':').next().unwrap_or_default())),
        }
    }

    fn join(&mut self, join: &datafusion_expr::Join) -> Result<Partial, Problem> {
        let outer = match join.join_type {
            JoinType::Inner => [false, false],
            JoinType::Left => [true, false],
            JoinType::Right => [false, true],
            JoinType::Full => [true, true],
            _ => return Err(unsupported("a semi join, an anti join, INTERSECT or EXCEPT")),
        };
        let left = self.translate(&join.left)?;
        let is_lateral = matches!(&*join.right, LogicalPlan::Subquery(_))
            || matches!(&*join.right, LogicalPlan::SubqueryAlias(alias) if matches!(&*alias.input, LogicalPlan::Subquery(_)));
        if is_lateral && outer != [false; 2] {
            return Err(unsupported("an outer join with UNNEST or LATERAL").near("join"));
        }
        self.lateral = is_lateral.then(|| (left.clone(), (**join.left.schema()).clone()));
        let right = self.translate(&join.right)?;
        if self.lateral.take().is_some() {
            return Err(unsupported("LATERAL, other than UNNEST of a column,").near("lateral"));
        }

        // A lateral right side has grown out of the left one, and so holds its columns already.
        let shift = if is_lateral { 0 } else { left.relation.width() };
        let shifted = right.values.iter().map(|value| value.substitute(&|column| Expr::column(column + shift)));
        let values: Vec<_> = left.values.iter().cloned().chain(shifted).collect();
        let schema = join.left.schema().join(join.right.schema())?;
        let mut lowering = Lowering::new(&schema, &values);
        let mut conditions = Vec::new();
        for (left, right) in &join.on {
            conditions.push(Expr::binary(
                Binary::Compare(Comparison::Equal),
                lowering.lower(left)?,
                lowering.lower(right)?,
            ));
        }
        conditions
            .extend(join.filter.as_ref().map(|filter| lowering.lower_as(filter, &DataType::Boolean)).transpose()?);
        if is_lateral {
            return Ok(Partial { relation: right.relation.filter(conditions), values });
        }
        let condition = (!conditions.is_empty()).then(|| Expr::chain(Binary::And, conditions));
        let types = [&left.relation.types[..], &right.relation.types].concat();
        let step = Step::Join(Join { keys: Default::default(), outer, condition });
        let relation = Relation { step, inputs: vec![left.relation, right.relation], types };
        let mut values: Vec<_> = values.into_iter().zip(types_of(&schema)).collect();
        if join.join_constraint == JoinConstraint::Using && outer != [false; 2] {
            join.on.iter().try_for_each(|pair| self.merge_using(pair, outer[1], &schema, &mut values))?;
        }
        Ok(Partial::select(relation, values))
    }

    /// A column of USING is that of whichever side has a row, but the planner just picks one side's.
    /// Unless the query also asks for a side's own, both are made the merged one.
    fn merge_using(
        &self,
        (left, right): &(Sql, Sql),
        keeps_right: bool,
        schema: &DFSchema,
        values: &mut [Typed],
    ) -> Result<(), Problem> {
        let columns = [left, right].map(|side| side.column_refs().into_iter().next());
        let [Some(left), Some(right)] = columns else { return Ok(()) };
        let names = |mentions: &[String], name: &str| mentions.iter().any(|mention| mention == name);
        let (Mentions { bare, qualified }, name) = (self.mentions, &left.name);
        let positions = [schema.index_of_column(left)?, schema.index_of_column(right)?];
        let [left, right] = positions.map(|position| values[position].clone());
        let asks_for_a_side = names(qualified, name) || names(qualified, "*");
        if asks_for_a_side && !names(bare, "*") && !(keeps_right && names(bare, name)) {
            return Ok(());
        }
        if asks_for_a_side || left.1 != right.1 {
            let message = format!("an outer join USING ({name}) cannot tell the merged column from each side's here");
            return Err(Problem::new(
                message,
                format!("join with ON, and write coalesce(a.{name}, b.{name}) for the merged one"),
            )
            .near("using"));
        }
        let merged = Expr::binary(Binary::Coalesce, left.0, right.0);
        positions.into_iter().for_each(|position| values[position].0 = merged.clone());
        Ok(())
    }

    fn unnest(&mut self, unnest: &datafusion_expr::Unnest) -> Result<Partial, Problem> {
        if unnest.options.null_handling != NullHandling::Drop && !unnest.list_type_columns.is_empty() {
            return Err(unsupported("an UNNEST that keeps empty lists").near("unnest"));
        }
        let (input, input_types) = (self.translate(&unnest.input)?, types_of(unnest.input.schema()));
        let (mut lists, mut types, mut values) = (Vec::new(), input.relation.types.clone(), Vec::new());
        for (index, (value, data_type)) in input.values.iter().zip(&input_types).enumerate() {
            let uses: Vec<_> = unnest.list_type_columns.iter().filter(|(column, _)| *column == index).collect();
            match data_type {
                DataType::Struct(fields) if unnest.struct_type_columns.contains(&index) => {
                    values.extend(
                        fields
                            .iter()
                            .enumerate()
                            .map(|(part, field)| (value.clone().unary(Unary::Field(part)), field.data_type().clone())),
                    );
                }
                _ if uses.is_empty() => values.push((value.clone(), data_type.clone())),
                _ if uses.iter().any(|(_, list)| list.depth != 1) => {
                    return Err(Problem {
                        hint: "put the inner one in a subquery".into(),
                        ..unsupported("UNNEST directly inside UNNEST").near("unnest")
                    });
                }
                _ => {
                    let item = types::item_type(data_type).unwrap_or(&DataType::Null);
                    values.extend(uses.iter().map(|_| (Expr::column(types.len()), item.clone())));
                    lists.push(value.clone());
                    types.push(item.clone());
                }
            }
        }
        let relation =
            if lists.is_empty() { input.relation } else { input.relation.then(Step::Unnest { lists }, types) };
        Ok(Partial::select(relation, values))
    }
}

fn without_alias(sql: &Sql) -> &Sql {
    if let Sql::Alias(alias) = sql { without_alias(&alias.expr) } else { sql }
}

fn aggregation(sql: &Sql, lowering: &mut Lowering) -> Result<Aggregation, Problem> {
    let Sql::AggregateFunction(AggregateFunction { func, params }) = without_alias(sql) else {
        return Err(unsupported("this aggregate"));
    };
    let function = match func.name() {
        "count" => Reducer::Count,
        "sum" => Reducer::Sum,
        "avg" => Reducer::Avg,
        "min" | "bool_and" => Reducer::Min,
        "max" | "bool_or" => Reducer::Max,
        other => {
            let hint = "a view can use count, sum, min, max and avg; a fold can keep anything else in its state".into();
            return Err(Problem { hint, ..unsupported(&format!("the aggregate function {other}()")).near(other) });
        }
    };
    let [argument] = &params.args[..] else {
        return Err(unsupported(&format!("{}() of several values", func.name())).near(func.name()));
    };
    let (mut argument, argument_type) = lowering.typed(argument)?;
    if matches!(function, Reducer::Sum) && !argument_type.is_numeric() && !argument_type.is_null() {
        return Err(unsupported(&format!("the sum of {}", types::name(&argument_type))).near("sum"));
    }
    if function != Reducer::Count && matches!(argument_type, DataType::Interval(_)) {
        return Err(unordered_intervals());
    }
    if let Some(filter) = &params.filter {
        argument = Expr::new(
            Op::Case,
            vec![lowering.lower_as(filter, &DataType::Boolean)?, argument, Expr::literal(Datum::Null)],
        );
    }
    Ok(Aggregation {
        function,
        argument,
        argument_type,
        distinct: params.distinct && !matches!(function, Reducer::Min | Reducer::Max),
    })
}

fn top_k(mut input: Partial, sql: &Sql, schema: &DFSchema) -> Result<Partial, Problem> {
    let Sql::WindowFunction(window) = without_alias(sql) else { return Err(unsupported("this window")) };
    let name = window.fun.name();
    if !matches!(window.fun, WindowFunctionDefinition::WindowUDF(_)) || name != "row_number" {
        return Err(unsupported(&format!("the window function {name}()")).near(name));
    }
    let mut lowering = Lowering::new(schema, &input.values);
    let partition = window.params.partition_by.iter().map(|sql| lowering.lower(sql)).collect::<Result<_, _>>()?;
    let mut order = Vec::new();
    for sort in &window.params.order_by {
        order.push(SortKey {
            value: lowering.comparable(&sort.expr)?,
            descending: !sort.asc,
            nulls_first: sort.nulls_first,
        });
    }
    // Ties break on the whole row. Columns after those that tell rows apart cannot matter.
    let position =
        |part: usize| input.values.iter().position(|value| value.as_column() == Some(part)).map(|index| index + 1);
    let needed = input
        .relation
        .key()
        .and_then(|key| key.into_iter().try_fold(0, |needed, part| Some(position(part)?.max(needed))));
    let ties = input.values.iter().take(needed.unwrap_or(schema.fields().len()));
    order.extend(ties.map(|value| SortKey { value: value.clone(), descending: false, nulls_first: false }));

    input.values.push(Expr::column(input.relation.width()));
    let types = [&input.relation.types[..], &[BIGINT]].concat();
    Ok(Partial {
        relation: input.relation.then(Step::TopK { partition, order, limit: None }, types),
        values: input.values,
    })
}
