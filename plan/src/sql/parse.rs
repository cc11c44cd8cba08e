//! Parses SQL, enforces its limits, and gives names and numbers one spelling.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{self, Ident, VisitMut, VisitorMut};
use datafusion_sql::sqlparser::dialect::DuckDbDialect;
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::{Token, Tokenizer};
use foldline_model::exact::{parse_any, power_of_ten};
use foldline_model::limits::{EXPRESSION_DEPTH, EXPRESSION_SIZE};
use foldline_model::render::decimal;
use foldline_model::types::fold_case;

use super::problem::{too_deep, too_large};
use super::{catalog, unsupported};
use crate::mistake::Problem;

pub(crate) fn parser(text: &str) -> Result<Parser<'static>, Problem> {
    static DIALECT: DuckDbDialect = DuckDbDialect;
    let tokens = Tokenizer::new(&DIALECT, text).tokenize_with_location().map_err(ParserError::from)?;
    if tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_))).count() > EXPRESSION_SIZE {
        return Err(too_large());
    }
    let mut depth = 0usize;
    for token in &tokens {
        match token.token {
            Token::LParen | Token::LBracket | Token::LBrace if depth == EXPRESSION_DEPTH => return Err(too_deep()),
            Token::LParen | Token::LBracket | Token::LBrace => depth += 1,
            Token::RParen | Token::RBracket | Token::RBrace => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(Parser::new(&DIALECT).with_recursion_limit(4 * EXPRESSION_DEPTH).with_tokens_with_locations(tokens))
}

fn finish<T: VisitMut>(mut syntax: T, mut parser: Parser) -> Result<(T, Normaliser), Problem> {
    while parser.consume_token(&Token::SemiColon) {}
    if parser.peek_token().token != Token::EOF {
        parser.expected::<()>("the end", parser.peek_token())?;
    }
    let mut normaliser = Normaliser::default();
    syntax.visit(&mut normaliser).break_value().map_or(Ok((syntax, normaliser)), Err)
}

/// A dotted name, in lower case.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Path(pub Vec<String>);

impl Path {
    pub fn of(name: &str) -> Path {
        Path(vec![name.into()])
    }

    pub fn name(&self) -> String {
        self.0.join(".")
    }

    /// The names of the record's columns in which it may start.
    pub fn spellings(&self) -> Vec<String> {
        vec![self.name(), self.0[0].clone()]
    }
}

/// One SQL expression.
#[derive(Debug)]
pub(crate) struct Formula {
    syntax: Box<ast::Expr>,
    functions: Vec<String>,
}

impl Formula {
    pub fn parse(text: &str) -> Result<Formula, Problem> {
        Formula::parse_rest(parser(text)?)
    }

    pub fn parse_rest(mut parser: Parser) -> Result<Formula, Problem> {
        let (syntax, normaliser) = finish(Box::new(parser.parse_expr()?), parser)?;
        Ok(Formula { syntax, functions: normaliser.functions })
    }

    pub(super) fn syntax(&self) -> &ast::Expr {
        &self.syntax
    }

    pub fn is_name(&self) -> bool {
        matches!(*self.syntax, ast::Expr::Identifier(_))
    }

    /// What can be checked before the types are known.
    pub fn check_functions(&self) -> Result<(), Problem> {
        self.functions.iter().try_for_each(|name| catalog::check_scalar_function(name))
    }

    /// Turns each chosen dotted name into a single name, and returns those.
    pub fn take_paths(&mut self, chosen: impl Fn(&Path) -> bool) -> Vec<Path> {
        let mut paths = Vec::new();
        let _ = ast::visit_expressions_mut(&mut self.syntax, |expr| {
            let path = match expr {
                ast::Expr::Identifier(name) => Some(Path::of(&name.value)),
                ast::Expr::CompoundIdentifier(names) => {
                    Some(Path(names.iter().map(|name| name.value.clone()).collect()))
                }
                _ => None,
            };
            if let Some(path) = path.filter(|path| !path.0[0].starts_with(PARAMETER) && chosen(path)) {
                *expr = ast::Expr::Identifier(Ident::with_quote('"', path.name()));
                if paths.iter().all(|known: &Path| known.name() != path.name()) {
                    paths.push(path);
                }
            }
            ControlFlow::<()>::Continue(())
        });
        paths
    }
}

/// One SELECT.
pub(crate) struct Query {
    pub(super) syntax: Box<ast::Query>,
    tables: Vec<String>,
}

impl Query {
    pub fn parse(text: &str) -> Result<Query, Problem> {
        let mut parser = parser(text)?;
        let (syntax, mut normaliser) = finish(parser.parse_query()?, parser)?;
        normaliser.tables.retain(|table| !normaliser.common_tables.contains(table));
        Ok(Query { syntax, tables: normaliser.tables })
    }

    /// The tables that it names, apart from its own CTEs.
    pub fn tables(&self) -> &[String] {
        &self.tables
    }
}

/// Starts the name of a lambda's parameter, which thus never meets a column's.
const PARAMETER: char = 'λ';

#[derive(Default)]
struct Normaliser {
    depth: usize,
    parameters: Vec<String>,
    functions: Vec<String>,
    tables: Vec<String>,
    common_tables: Vec<String>,
}

fn string(text: String) -> ast::Expr {
    ast::Expr::value(ast::Value::SingleQuotedString(text))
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
            ast::TableFactor::Table { name, .. } => self.tables.push(last_name(name)),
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
        // The planner looks for a lambda's parameter only in a name without dots.
        if let Some((first, fields)) = names.split_first().filter(|(first, _)| self.parameters.contains(&first.value)) {
            let root = ast::Expr::Identifier(Ident::with_quote('"', format!("{PARAMETER}{}", first.value)));
            let access_chain: Vec<_> =
                fields.iter().map(|field| ast::AccessExpr::Dot(string(field.value.clone()))).collect();
            *expr = if access_chain.is_empty() {
                root
            } else {
                ast::Expr::CompoundFieldAccess { root: Box::new(root), access_chain }
            };
        }
        ControlFlow::Continue(())
    }
}

fn last_name(name: &ast::ObjectName) -> String {
    name.0.last().and_then(ast::ObjectNamePart::as_ident).map(|name| fold_case(&name.value)).unwrap_or_default()
}
