//! The tables, functions and types that SQL can name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion_common::config::ConfigOptions;
use datafusion_common::{DataFusionError, Result, TableReference};
use datafusion_expr::logical_plan::builder::LogicalTableSource;
use datafusion_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, TableSource, Volatility, WindowUDF};
use datafusion_sql::planner::{NullOrdering, ParserOptions, SqlToRel};
use datafusion_sql::sqlparser::ast;
use foldline_model::types::{self, fold_case};

use super::{Namespace, functions};
use crate::document::Entry;
use crate::mistake::Problem;
use crate::relation::Input;

/// A table as SQL sees it.
pub(crate) struct Listing {
    pub input: Input,
    /// The types of the columns that a scan gives.
    pub types: Vec<DataType>,
    /// The table's columns, over those of a scan.
    pub names: Namespace,
    /// Columns that are known to tell rows apart.
    pub key: Vec<usize>,
    /// The key that sinks are told, which for a view may be only declared.
    pub shown_key: Vec<usize>,
    /// Whether that is known to tell rows apart.
    pub is_unique: bool,
}

impl Listing {
    pub fn flat(input: Input, fields: &[FieldRef], key: Vec<usize>) -> Listing {
        let types = fields.iter().map(|field| field.data_type().clone()).collect();
        Listing { input, types, names: Namespace::of(fields), shown_key: key.clone(), is_unique: !key.is_empty(), key }
    }
}

/// The pipeline's tables. One whose definition is wrong has no listing.
#[derive(Default)]
pub(crate) struct Catalog {
    tables: Vec<(String, Option<Listing>)>,
}

impl Catalog {
    pub fn add(&mut self, entry: Entry, name: &str, listing: Option<Listing>) {
        let name = fold_case(name);
        if self.has(&name) {
            entry.fail(
                format!("there is already a table named `{name}`"),
                "state tables, NAME_events, views and reference tables share one set of names",
            );
        } else if name.is_empty()
            || name.chars().any(char::is_control)
            || crate::sink::Findings::ALL.iter().any(|kind| kind.table().name == name)
        {
            entry.fail(format!("{name:?} cannot name a table"), "choose a printable name that no findings table has");
        } else {
            self.tables.push((name, listing));
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tables.iter().any(|table| table.0 == name)
    }

    pub fn find(&self, name: &str) -> Result<Option<&Listing>, Problem> {
        let table = self.tables.iter().find(|table| table.0 == name);
        table
            .map(|table| table.1.as_ref())
            .ok_or_else(|| Problem::unknown("table", name, self.tables.iter().map(|table| &table.0)))
    }

    pub fn names_of(&self, chosen: impl Fn(Input) -> bool) -> impl Iterator<Item = &String> {
        self.tables
            .iter()
            .filter(move |table| table.1.as_ref().is_some_and(|listing| chosen(listing.input)))
            .map(|table| &table.0)
    }

    pub(super) fn planner(&self) -> SqlToRel<'_, Catalog> {
        SqlToRel::new_with_options(
            self,
            ParserOptions::new()
                .with_parse_float_as_decimal(true)
                .with_map_string_types_to_utf8view(false)
                .with_default_null_ordering(NullOrdering::NullsLast),
        )
    }
}

struct Library {
    scalars: HashMap<String, Arc<ScalarUDF>>,
    higher_order: HashMap<String, Arc<HigherOrderUDF>>,
    aggregates: HashMap<String, Arc<AggregateUDF>>,
    windows: HashMap<String, Arc<WindowUDF>>,
    planners: Vec<Arc<dyn ExprPlanner>>,
    options: ConfigOptions,
}

/// Functions by name and alias. A later one replaces an earlier one.
fn by_name<F>(
    functions: impl IntoIterator<Item = Arc<F>>,
    name: fn(&F) -> &str,
    aliases: fn(&F) -> &[String],
) -> HashMap<String, Arc<F>> {
    let mut named = HashMap::new();
    for function in functions {
        let names = aliases(&function).iter().cloned().chain([name(&function).into()]);
        named.extend(names.map(|name| (name, function.clone())));
    }
    named
}

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let scalars = [
        datafusion_functions::all_default_functions(),
        datafusion_functions_nested::all_default_nested_functions(),
        functions::scalars(),
    ];
    let aggregates =
        datafusion_functions_aggregate::all_default_aggregate_functions().into_iter().chain([functions::average()]);
    let windows =
        datafusion_functions_window::all_default_window_functions().into_iter().chain([functions::row_number()]);
    Library {
        scalars: by_name(scalars.concat(), ScalarUDF::name, ScalarUDF::aliases),
        higher_order: by_name(
            datafusion_functions_nested::all_default_higher_order_functions(),
            HigherOrderUDF::name,
            HigherOrderUDF::aliases,
        ),
        aggregates: by_name(aggregates, AggregateUDF::name, AggregateUDF::aliases),
        windows: by_name(windows, WindowUDF::name, WindowUDF::aliases),
        planners: vec![
            Arc::new(functions::FieldNames),
            Arc::new(super::rewrite::Rewrites),
            Arc::new(datafusion_functions::core::planner::CoreFunctionPlanner::default()),
            Arc::new(datafusion_functions_nested::planner::NestedFunctionPlanner),
            Arc::new(datafusion_functions_nested::planner::FieldAccessPlanner),
            Arc::new(datafusion_functions::datetime::planner::DatetimeFunctionPlanner),
            Arc::new(datafusion_functions::unicode::planner::UnicodeFunctionPlanner),
            Arc::new(datafusion_functions_aggregate::planner::AggregateFunctionPlanner),
            Arc::new(datafusion_functions_window::planner::WindowFunctionPlanner),
        ],
        options: ConfigOptions::default(),
    }
});

pub(super) fn scalar_function(name: &str) -> Result<&'static ScalarUDF> {
    LIBRARY
        .scalars
        .get(name)
        .map(|function| &**function)
        .ok_or_else(|| DataFusionError::Plan(format!("there is no {name}()")))
}

pub(super) fn check_repeatable(function: &ScalarUDF) -> Result<(), Problem> {
    if function.signature().volatility == Volatility::Immutable {
        return Ok(());
    }
    let message = format!("{}() reads the clock or draws random numbers, so a rebuild would differ", function.name());
    Err(Problem::new(message, "use a value of the event, such as occurred_at or event_id").near(function.name()))
}

pub(super) fn check_scalar_function(name: &str) -> Result<(), Problem> {
    match LIBRARY.scalars.get(name) {
        Some(function) => check_repeatable(function),
        None if LIBRARY.higher_order.contains_key(name) => Ok(()),
        None => {
            Err(Problem::unknown("function", name, LIBRARY.scalars.keys().collect::<std::collections::BTreeSet<_>>()))
        }
    }
}

#[derive(Debug)]
struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        Ok(match sql_type {
            ast::DataType::Timestamp(..) | ast::DataType::Datetime(_) => Some(types::field("", types::timestamp())),
            ast::DataType::Float(_) | ast::DataType::Real | ast::DataType::Float4 => {
                Some(types::field("", DataType::Float64))
            }
            _ => None,
        })
    }
}

impl ContextProvider for Catalog {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        let listing =
            self.find(&name.to_vec().join(".")).map_err(|problem| DataFusionError::External(problem.into()))?;
        let fields = listing.map(|listing| listing.names.fields.clone()).unwrap_or_default();
        Ok(Arc::new(LogicalTableSource::new(Arc::new(Schema::new(fields)))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &LIBRARY.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        LIBRARY.scalars.get(if name == "len" { "length" } else { name }).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        LIBRARY.higher_order.get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        LIBRARY.aggregates.get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        LIBRARY.windows.get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &LIBRARY.options
    }

    fn udf_names(&self) -> Vec<String> {
        LIBRARY.scalars.keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        LIBRARY.higher_order.keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        LIBRARY.aggregates.keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        LIBRARY.windows.keys().cloned().collect()
    }
}
