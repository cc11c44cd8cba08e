//! Gives names, numbers and field accesses the one spelling that the planner reads correctly.
//! On the way it checks the depth, and notes the tables and functions that are named.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{self, Ident, VisitorMut};
use foldline_model::exact::{parse_any, power_of_ten};
use foldline_model::limits::{EXPRESSION_DEPTH, VIEW_STEPS};
use foldline_model::render::decimal;
use foldline_model::types::fold_case;

use super::parse::{Mentions, parser};
use super::problem::{too_deep, too_many_steps};
use super::unsupported;
use crate::mistake::Problem;

/// Starts the name of a lambda's parameter, which thus never meets a column's.
pub(super) const PARAMETER: char = 'λ';

#[derive(Default)]
pub(super) struct Normaliser {
    depth: usize,
    parameters: Vec<String>,
    pub functions: Vec<String>,
    pub tables: Vec<String>,
    pub common_tables: Vec<String>,
    aliases: Vec<String>,
    /// For each query that is being visited: the scans that it has so far, and its CTEs that are yet to come, last first.
    open_queries: Vec<(usize, Vec<String>)>,
    /// The scans that each CTE stands for. The planner copies a CTE for each use, which can double them at every step.
    scans: Vec<(String, usize)>,
    pub mentions: Mentions,
}

/// The `fields` of `root`, one inside the other.
fn access(root: ast::Expr, fields: &[Ident]) -> ast::Expr {
    match fields {
        [] => root,
        _ => ast::Expr::CompoundFieldAccess { root: Box::new(root), access_chain: fields.iter().map(dot).collect() },
    }
}

/// Makes one dotted name of the start of `a.b[1].c`, and plain text of later fields, which is all the planner takes.
fn respell_access(root: &mut ast::Expr, chain: &mut Vec<ast::AccessExpr>) {
    while let [ast::AccessExpr::Dot(ast::Expr::Identifier(field)), ..] = &chain[..] {
        match root {
            ast::Expr::Identifier(name) => *root = ast::Expr::CompoundIdentifier(vec![name.clone(), field.clone()]),
            ast::Expr::CompoundIdentifier(names) => names.push(field.clone()),
            _ => break,
        }
        chain.remove(0);
    }
    for step in chain {
        if let ast::AccessExpr::Dot(ast::Expr::Identifier(field)) = step {
            *step = dot(field);
        }
    }
}

/// Calls the column `payload.amount` by its field's name, unless another column has that.
fn name_fields(items: &mut [ast::SelectItem]) {
    let name = |item: &ast::SelectItem| match item {
        ast::SelectItem::UnnamedExpr(ast::Expr::Identifier(name))
        | ast::SelectItem::ExprWithAlias { alias: name, .. } => Some(fold_case(&name.value)),
        ast::SelectItem::UnnamedExpr(ast::Expr::CompoundIdentifier(names)) => {
            names.last().map(|name| fold_case(&name.value))
        }
        _ => None,
    };
    let names: Vec<_> = items.iter().map(name).collect();
    let is_struct = |name: &Ident| matches!(&*fold_case(&name.value), "payload" | "state");
    for (item, own) in items.iter_mut().zip(&names) {
        if let ast::SelectItem::UnnamedExpr(expr @ ast::Expr::CompoundIdentifier(path)) = &*item
            && let Some((field, before)) = path.split_last()
            && before.iter().any(is_struct)
            && names.iter().filter(|name| *name == own).count() == 1
        {
            *item = ast::SelectItem::ExprWithAlias { expr: expr.clone(), alias: field.clone() };
        }
    }
}

fn dot(field: &Ident) -> ast::AccessExpr {
    ast::AccessExpr::Dot(ast::Expr::value(ast::Value::SingleQuotedString(fold_case(&field.value))))
}

/// A plain spelling for a number that the planner would make unsigned, or give a negative scale.
fn respell(number: &str) -> Option<String> {
    let digits = number.replace('_', "");
    if !digits.contains(['e', 'E']) && (digits.contains('.') || digits.parse::<i64>().is_ok()) {
        return None;
    }
    let plain = parse_any(digits.as_bytes()).and_then(|(value, scale)| match scale {
        1..=38 => Some((value, scale)),
        _ => Some((value.checked_mul(power_of_ten(-scale)?)?, 0)),
    });
    Some(match plain.filter(|(value, _)| Some(*value) < power_of_ten(38)) {
        Some((value, 0)) if i64::try_from(value).is_err() => {
            format!("CAST('{value}' AS DECIMAL({}, 0))", value.ilog10() + 1)
        }
        Some((value, scale)) => decimal(value, scale),
        None if digits.contains(['e', 'E']) => format!("CAST('{digits}' AS DOUBLE)"),
        None => format!("CAST('{digits}' AS DECIMAL(38, 0))"),
    })
}

impl VisitorMut for Normaliser {
    type Break = Problem;

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> ControlFlow<Problem> {
        ident.value = fold_case(&ident.value);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Problem> {
        let refuse = |what: &str, word: &str| ControlFlow::Break(unsupported(what).near(word));
        self.depth += 1;
        match &query.with {
            _ if query.limit_clause.is_some() || query.fetch.is_some() => {
                refuse("LIMIT or OFFSET, as opposed to top-k through row_number(),", "limit")
            }
            _ if query.order_by.is_some() => refuse("ORDER BY, since a table has no order,", "order"),
            Some(with) if with.recursive => refuse("WITH RECURSIVE", "recursive"),
            _ => ControlFlow::Continue(()),
        }?;
        let names =
            query.with.iter().flat_map(|with| &with.cte_tables).rev().map(|common| fold_case(&common.alias.name.value));
        self.open_queries.push((0, names.collect()));
        // A CTE hides a table of its name only from what comes after it.
        for common in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            common.materialized = None;
            let name = fold_case(&common.alias.name.value);
            let reads_name = |table: &ast::ObjectName| {
                if last_name(table) == name { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            if ast::visit_relations(&common.query, reads_name).is_continue() {
                self.common_tables.push(name);
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<Problem> {
        self.depth -= 1;
        let (scans, _) = self.open_queries.pop().unwrap_or_default();
        if let Some((outer_scans, names)) = self.open_queries.last_mut() {
            match names.pop() {
                Some(name) => self.scans.push((name, scans)),
                None => *outer_scans += scans,
            }
        }
        if scans > VIEW_STEPS { ControlFlow::Break(too_many_steps()) } else { ControlFlow::Continue(()) }
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Problem> {
        name_fields(&mut select.projection);
        // After a comma, UNNEST would bind to the joins that follow it before it met the table that it reads.
        for item in std::mem::take(&mut select.from) {
            let is_unnest = match &item.relation {
                ast::TableFactor::Table { name, args: Some(_), .. } | ast::TableFactor::Function { name, .. } => {
                    last_name(name) == "unnest"
                }
                other => matches!(other, ast::TableFactor::UNNEST { .. }),
            };
            match select.from.last_mut().filter(|_| is_unnest) {
                Some(left) => {
                    left.joins.push(ast::Join {
                        relation: item.relation,
                        global: false,
                        join_operator: ast::JoinOperator::CrossJoin(ast::JoinConstraint::None),
                    });
                    left.joins.extend(item.joins);
                }
                None => select.from.push(item),
            }
        }
        for item in &select.projection {
            match item {
                ast::SelectItem::Wildcard(_) => self.mentions.bare.push("*".into()),
                ast::SelectItem::QualifiedWildcard(..) => self.mentions.qualified.push("*".into()),
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut ast::TableFactor) -> ControlFlow<Problem> {
        if let ast::TableFactor::UNNEST { array_exprs, .. } = factor {
            // The planner reads no field of a column of the left side, unless it is spelled as an access.
            let _ = ast::visit_expressions_mut(array_exprs, |expr| {
                if let ast::Expr::CompoundIdentifier(names) = expr {
                    let (root, fields) = names.split_at(1 + usize::from(self.aliases.contains(&names[0].value)));
                    let root = if let [name] = root {
                        ast::Expr::Identifier(name.clone())
                    } else {
                        ast::Expr::CompoundIdentifier(root.into())
                    };
                    *expr = access(root, fields);
                }
                ControlFlow::<()>::Continue(())
            });
        }
        match factor {
            ast::TableFactor::Table { alias: Some(alias), .. }
            | ast::TableFactor::Derived { alias: Some(alias), .. }
            | ast::TableFactor::UNNEST { alias: Some(alias), .. } => self.aliases.push(fold_case(&alias.name.value)),
            ast::TableFactor::Table { name, .. } => self.aliases.push(last_name(name)),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut ast::TableFactor) -> ControlFlow<Problem> {
        match factor {
            ast::TableFactor::Table { sample: Some(_), .. } | ast::TableFactor::Derived { sample: Some(_), .. } => {
                return ControlFlow::Break(unsupported("TABLESAMPLE").near("tablesample"));
            }
            // This dialect reads UNNEST in FROM as a table function.
            ast::TableFactor::Table {
                name,
                args: Some(ast::TableFunctionArgs { args, .. }),
                alias,
                with_ordinality: false,
                ..
            }
            | ast::TableFactor::Function { name, args, alias, with_ordinality: false, .. }
                if last_name(name) == "unnest" =>
            {
                let lists = args.iter().filter_map(|arg| match arg {
                    ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(list)) => Some(list.clone()),
                    _ => None,
                });
                let (alias, array_exprs) = (alias.take(), lists.collect());
                *factor = ast::TableFactor::UNNEST {
                    alias,
                    array_exprs,
                    with_offset: false,
                    with_offset_alias: None,
                    with_ordinality: false,
                };
            }
            ast::TableFactor::Table { name, .. } => {
                let name = last_name(name);
                let scans = self
                    .scans
                    .iter()
                    .filter(|common| common.0 == name)
                    .map(|common| common.1)
                    .max()
                    .unwrap_or(0)
                    .max(1);
                self.open_queries.last_mut().into_iter().for_each(|query| query.0 += scans);
                self.tables.push(name);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Problem> {
        self.depth += 1;
        match expr {
            _ if self.depth > EXPRESSION_DEPTH => return ControlFlow::Break(too_deep()),
            ast::Expr::Lambda(lambda) if lambda.params.len() != 1 => {
                return ControlFlow::Break(unsupported("a lambda with several parameters"));
            }
            ast::Expr::Lambda(lambda) => {
                let mut parameter = lambda.params[0].clone();
                self.parameters.push(fold_case(&parameter.name.value));
                parameter.name = Ident::with_quote('"', format!("{PARAMETER}{}", fold_case(&parameter.name.value)));
                lambda.params = ast::OneOrManyWithParens::One(parameter);
            }
            ast::Expr::CompoundFieldAccess { root, access_chain } => respell_access(root, access_chain),
            ast::Expr::Function(ast::Function { args: ast::FunctionArguments::List(list), .. })
                if matches!(list.args[..], [ast::FunctionArg::Unnamed(ast::FunctionArgExpr::QualifiedWildcard(_))]) =>
            {
                return ControlFlow::Break(Problem {
                    hint: "count one of its columns that is never NULL".into(),
                    ..unsupported("count(TABLE.*)")
                });
            }
            ast::Expr::Function(function) => self.functions.push(last_name(&function.name)),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Problem> {
        self.depth -= 1;
        let names = match expr {
            ast::Expr::Identifier(name) => std::slice::from_ref(name),
            ast::Expr::CompoundIdentifier(names) => names,
            ast::Expr::Lambda(_) => {
                self.parameters.pop();
                &[]
            }
            ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(number, _), .. }) => {
                if let Some(respelled) = respell(number).and_then(|text| parser(&text).ok()?.parse_expr().ok()) {
                    *expr = respelled;
                }
                &[]
            }
            _ => &[],
        };
        self.mentions.bare.extend(names.first().map(|name| name.value.clone()));
        self.mentions.qualified.extend(names.get(1).map(|name| name.value.clone()));
        // The planner looks for a lambda's parameter only in a name without dots.
        if let Some((first, fields)) = names.split_first().filter(|(first, _)| self.parameters.contains(&first.value)) {
            let root = ast::Expr::Identifier(Ident::with_quote('"', format!("{PARAMETER}{}", first.value)));
            *expr = access(root, fields);
        }
        ControlFlow::Continue(())
    }
}

fn last_name(name: &ast::ObjectName) -> String {
    name.0.last().and_then(ast::ObjectNamePart::as_ident).map(|name| fold_case(&name.value)).unwrap_or_default()
}
