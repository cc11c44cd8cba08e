//! Moves conditions towards the scans, and drops the columns that nothing reads.
//!
//! A condition that can fail never moves past a join, so no row is blamed that SQL would not have
//! looked at.

use std::collections::BTreeSet;

use foldline_model::expr::{Binary, Comparison, Unary};
use foldline_model::{Expr, Op};

use crate::aggregate::Aggregate;
use crate::mistake::Problem;
use crate::relation::{Input, Join, Relation, Step};
use crate::sql::unsupported;

pub(crate) fn optimize(relation: Relation, aggregates: &[Aggregate]) -> Result<Relation, Problem> {
    let all = (0..relation.width()).collect();
    prune(push_down(relation, Vec::new(), aggregates)?, &all, aggregates)
}

fn cannot_fail(expr: &Expr) -> bool {
    !expr.any(&|op| match op {
        Op::Unary(unary) => !matches!(**unary, Unary::Not | Unary::IsNull | Unary::In(_) | Unary::Field(_)),
        Op::Binary(binary) => {
            !matches!(**binary, Binary::Compare(_) | Binary::Same | Binary::And | Binary::Or | Binary::Coalesce)
        }
        Op::Literal(cell) => cell.get().is_error(),
        Op::Call(_) => true,
        _ => false,
    })
}

/// `relation`, with only the rows for which all `conditions` hold.
fn push_down(mut relation: Relation, mut conditions: Vec<Expr>, aggregates: &[Aggregate]) -> Result<Relation, Problem> {
    let mut below = vec![Vec::new(); relation.inputs.len()];
    let input_width = relation.inputs.first().map_or(0, Relation::width);
    match &mut relation.step {
        Step::Filter(condition) => {
            let (safe, risky): (Vec<_>, Vec<_>) = conditions.into_iter().partition(cannot_fail);
            let inner = [condition.clone().conjuncts(), safe].concat();
            return Ok(push_down(relation.inputs.swap_remove(0), inner, aggregates)?.filter(risky));
        }
        Step::Map(exprs) => {
            let is_plain =
                |condition: &mut Expr| condition.columns().iter().all(|&column| exprs[column].args.is_empty());
            below[0] = conditions
                .extract_if(.., is_plain)
                .map(|condition| condition.substitute(&|column| exprs[column].clone()))
                .collect();
        }
        Step::Unnest { .. } => {
            let is_of_input = |condition: &mut Expr| {
                cannot_fail(condition) && condition.columns().iter().all(|&column| column < input_width)
            };
            below[0] = conditions.extract_if(.., is_of_input).collect();
        }
        Step::Union => below.fill(std::mem::take(&mut conditions)),
        Step::Join(join) => below = split_join(join, &mut conditions, input_width)?.into(),
        Step::TopK { limit, .. } => {
            *limit = conditions.iter().filter_map(|condition| rank_bound(condition, input_width)).min();
            if limit.is_none() {
                let hint = "number the rows in a subquery, and keep the first k with WHERE rank <= k";
                return Err(Problem::new("row_number() is supported only for top-k", hint).near("row_number"));
            }
        }
        Step::Scan { input: Input::Events(aggregate), skipped_events, .. } => {
            // For one type of event a condition is often a constant: that type is then all in or all out.
            let aggregate = &aggregates[*aggregate];
            let verdict = |condition: &Expr, event: usize| {
                let specialised =
                    condition.substitute(&|column| aggregate.events_column(&aggregate.events[event], column));
                specialised.as_literal().filter(|value| !value.is_error()).map(|value| value.is_true())
            };
            let events = 0..aggregate.events.len();
            let (skipped, kept): (Vec<_>, Vec<_>) =
                events.partition(|&event| conditions.iter().any(|condition| verdict(condition, event) == Some(false)));
            conditions.retain(|condition| kept.iter().any(|&event| verdict(condition, event).is_none()));
            *skipped_events = skipped;
        }
        _ => {}
    }
    let inputs = std::mem::take(&mut relation.inputs).into_iter().zip(below);
    relation.inputs =
        inputs.map(|(input, conditions)| push_down(input, conditions, aggregates)).collect::<Result<_, _>>()?;
    Ok(relation.filter(conditions))
}

/// The highest rank that `condition` lets through.
fn rank_bound(condition: &Expr, rank: usize) -> Option<usize> {
    let (bound, inclusive) = match (&condition.op, &condition.args[..]) {
        (Op::Unary(unary), [value]) if value.as_column() == Some(rank) => match &**unary {
            Unary::In(values) => (values.last()?.get(), true),
            _ => return None,
        },
        (Op::Binary(binary), [left, right]) => {
            match (&**binary, left.as_column() == Some(rank), right.as_column() == Some(rank)) {
                (Binary::Compare(how @ (Comparison::Less | Comparison::LessOrEqual | Comparison::Equal)), true, _) => {
                    (right.as_literal()?, *how != Comparison::Less)
                }
                (
                    Binary::Compare(how @ (Comparison::Greater | Comparison::GreaterOrEqual | Comparison::Equal)),
                    _,
                    true,
                ) => (left.as_literal()?, *how != Comparison::Greater),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some((bound.as_exact()? - i128::from(!inclusive)).clamp(0, i64::MAX.into()) as usize)
}

/// Finds the join's keys, and returns the conditions that each input can apply by itself.
fn split_join(join: &mut Join, above: &mut Vec<Expr>, left_width: usize) -> Result<[Vec<Expr>; 2], Problem> {
    let side = |expr: &Expr| {
        let sides: BTreeSet<_> = expr.columns().into_iter().map(|column| usize::from(column >= left_width)).collect();
        sides.first().copied().filter(|_| sides.len() == 1)
    };
    let local = |expr: &Expr| expr.substitute(&|column| Expr::column(column.checked_sub(left_width).unwrap_or(column)));
    let mut on = join.condition.take().map(Expr::conjuncts).unwrap_or_default();
    // Comparing a side's column drops the rows in which that side is padding, so there is no need to make them.
    for operand in above
        .iter()
        .filter(|condition| matches!(condition.as_binary(), Some(Binary::Compare(_))))
        .flat_map(|condition| &condition.args)
    {
        if let Some(column) = operand.as_column() {
            join.outer[usize::from(column < left_width)] = false;
        }
    }
    let is_inner = join.outer == [false; 2];
    if is_inner {
        on.append(above);
    }

    let mut below = [Vec::new(), Vec::new()];
    on.retain(|condition| {
        if let (Some(Binary::Compare(Comparison::Equal)), [first, second]) =
            (condition.as_binary(), &condition.args[..])
            && let Some((one, other)) = side(first).zip(side(second)).filter(|(one, other)| one != other)
        {
            join.keys[one].push(local(first));
            join.keys[other].push(local(second));
            return false;
        }
        let target = side(condition).filter(|&side| cannot_fail(condition) && !join.outer[side]);
        target.map(|side| below[side].push(local(condition))).is_none()
    });
    above.retain(|condition| {
        let target = side(condition).filter(|&side| cannot_fail(condition) && !join.outer[1 - side]);
        target.map(|side| below[side].push(local(condition))).is_none()
    });
    if join.keys[0].is_empty() {
        let hint = "join ON an equality between a value of each side".into();
        return Err(Problem { hint, ..unsupported("a cross join, or a join without an equality,").near("join") });
    }
    if is_inner {
        *above = on;
    } else if !on.is_empty() {
        join.condition = Some(Expr::chain(Binary::And, on));
    }
    Ok(below)
}

/// A relation with exactly the `wanted` columns.
fn prune(relation: Relation, wanted: &BTreeSet<usize>, aggregates: &[Aggregate]) -> Result<Relation, Problem> {
    let Relation { mut step, inputs, types } = relation;
    let widths: Vec<_> = inputs.iter().map(Relation::width).collect();
    let input_width: usize = widths.iter().sum();

    // The columns that the step goes on producing, and those that it reads of its inputs side by side.
    let mut produced = wanted.clone();
    match &mut step {
        Step::Scan { input, columns, .. } => {
            *columns = wanted.iter().map(|&column| columns[column]).collect();
            if let Input::Events(aggregate) = *input {
                let aggregate = &aggregates[aggregate];
                let mut fields = columns
                    .iter()
                    .filter_map(|column| aggregate.payload.get(column.checked_sub(aggregate.envelope.len())?));
                fields.try_for_each(|field| field.conflict.clone().map_or(Ok(()), Err))?;
            }
        }
        Step::Map(exprs) => *exprs = wanted.iter().map(|&column| exprs[column].clone()).collect(),
        Step::Reduce { key, aggregations } => {
            *aggregations = wanted.range(key.len()..).map(|column| aggregations[column - key.len()].clone()).collect();
            produced.extend(0..key.len());
        }
        _ => {}
    }
    let mut read = BTreeSet::new();
    for_each_expr(&mut step, &widths, |expr, offset| {
        read.extend(expr.columns().into_iter().map(|column| column + offset))
    });
    match step {
        Step::Union => read = wanted.clone(),
        Step::Filter(_) | Step::Join(_) | Step::Unnest { .. } | Step::TopK { .. } => {
            read.extend(wanted.range(..input_width));
            produced = read.iter().copied().chain(input_width..types.len()).collect();
        }
        _ => {}
    }

    let rank = |column: usize| read.range(..column).count();
    for_each_expr(&mut step, &widths, |expr, offset| {
        *expr = expr.substitute(&|column| Expr::column(rank(column + offset) - rank(offset)))
    });
    let mut pruned = Vec::new();
    for (index, input) in inputs.into_iter().enumerate() {
        let offset = if matches!(step, Step::Join(_)) { widths[..index].iter().sum() } else { 0 };
        let own = read.range(offset..offset + widths[index]).map(|column| column - offset).collect();
        pruned.push(prune(input, &own, aggregates)?);
    }
    let types_of = |columns: &BTreeSet<usize>| columns.iter().map(|&column| types[column].clone()).collect();
    let selection = wanted.iter().map(|column| Expr::column(produced.range(..column).count())).collect();
    Ok(Relation { step, inputs: pruned, types: types_of(&produced) }.map(selection, types_of(wanted)))
}

/// Visits a step's expressions, each with the position at which its input's columns start.
fn for_each_expr(step: &mut Step, widths: &[usize], mut visit: impl FnMut(&mut Expr, usize)) {
    let exprs: Vec<&mut Expr> = match step {
        Step::Map(exprs) | Step::Unnest { lists: exprs } => exprs.iter_mut().collect(),
        Step::Filter(condition) => vec![condition],
        Step::Join(Join { keys: [left, right], condition, .. }) => {
            right.iter_mut().for_each(|expr| visit(expr, widths[0]));
            left.iter_mut().chain(condition).collect()
        }
        Step::Reduce { key, aggregations } => {
            key.iter_mut().chain(aggregations.iter_mut().map(|each| &mut each.argument)).collect()
        }
        Step::TopK { partition, order, .. } => {
            partition.iter_mut().chain(order.iter_mut().map(|key| &mut key.value)).collect()
        }
        Step::Scan { .. } | Step::Tap(_) | Step::Check { .. } | Step::Union => Vec::new(),
    };
    exprs.into_iter().for_each(|expr| visit(expr, 0));
}
