//! Parses SQL within its limits.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{self, Ident, VisitMut};
use datafusion_sql::sqlparser::dialect::DuckDbDialect;
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::{Token, Tokenizer};
use foldline_model::limits::{EXPRESSION_DEPTH, EXPRESSION_SIZE};

use super::catalog;
use super::normalise::{Normaliser, PARAMETER};
use super::problem::{too_deep, too_large};
use crate::kafka::Attribute;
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

/// The text without its comments, layout and letter case, if it is made of SQL's words.
pub(crate) fn words(text: &str) -> Option<String> {
    let tokens = Tokenizer::new(&DuckDbDialect, text).with_unescape(false).tokenize().ok()?;
    let words = tokens.iter().filter_map(|token| match token {
        Token::Whitespace(_) | Token::SemiColon => None,
        Token::Word(_) => Some(token.to_string().to_lowercase()),
        _ => Some(token.to_string()),
    });
    Some(words.collect::<Vec<_>>().join(" "))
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

    /// Gives a message's attributes the names of their columns. `value.key` is the member that `key` hides.
    pub fn name_attributes(&mut self) -> Result<(), Problem> {
        let column = |attribute: Attribute| Ident::with_quote('"', attribute.column());
        let is_hidden = |name: &Ident| name.value == "headers" || Attribute::named(&name.value).is_some();
        let _ = ast::visit_expressions_mut(&mut self.syntax, |expr| {
            if let ast::Expr::CompoundFieldAccess { root, access_chain } = expr
                && matches!(&**root, ast::Expr::Identifier(name) if name.value == "headers")
                && let [ast::AccessExpr::Subscript(ast::Subscript::Index { index: ast::Expr::Value(name) })] =
                    &access_chain[..]
                && let ast::Value::SingleQuotedString(name) = &name.value
            {
                *expr = ast::Expr::Identifier(column(Attribute::Header(name.clone())));
            }
            ControlFlow::<()>::Continue(())
        });
        let outcome = ast::visit_expressions_mut(&mut self.syntax, |expr| {
            let first = match expr {
                ast::Expr::CompoundIdentifier(names)
                    if names[0].value == "value" && names.get(1).is_some_and(is_hidden) =>
                {
                    names.remove(0);
                    return ControlFlow::Continue(());
                }
                ast::Expr::CompoundIdentifier(names) => &mut names[0],
                ast::Expr::Identifier(name) => name,
                _ => return ControlFlow::Continue(()),
            };
            if first.value == "headers" {
                let hint = "write headers['name'], or value.headers for the value's own member";
                return ControlFlow::Break(Problem::new("a header is read by its name", hint).near("headers"));
            }
            Attribute::named(&first.value).into_iter().for_each(|attribute| *first = column(attribute));
            ControlFlow::Continue(())
        });
        outcome.break_value().map_or(Ok(()), Err)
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
    pub(super) mentions: Mentions,
}

/// How a query names columns, which the planner's tree no longer shows.
#[derive(Default)]
pub(super) struct Mentions {
    /// Names without a table's before them; `*` for all.
    pub bare: Vec<String>,
    /// Names after a table's; `*` for all.
    pub qualified: Vec<String>,
}

impl Query {
    pub fn parse(text: &str) -> Result<Query, Problem> {
        let mut parser = parser(text)?;
        let (syntax, mut normaliser) = finish(parser.parse_query()?, parser)?;
        normaliser.tables.retain(|table| !normaliser.common_tables.contains(table));
        Ok(Query { syntax, tables: normaliser.tables, mentions: normaliser.mentions })
    }

    /// The tables that it names, apart from its own CTEs.
    pub fn tables(&self) -> &[String] {
        &self.tables
    }
}
