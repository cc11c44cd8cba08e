//! Operations without a kernel of their own, evaluated by DataFusion.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, DFSchema, ScalarValue};
use datafusion_expr::Expr as Sql;
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use foldline_model::expr::{Call, Function};
use foldline_model::{Expr, Op, columns, types};

use super::problem::describe;
use crate::binding::Typed;
use crate::mistake::Problem;

#[derive(Debug)]
struct Physical {
    expr: Arc<dyn PhysicalExpr>,
    schema: SchemaRef,
    argument_types: Vec<DataType>,
}

impl Function for Physical {
    fn argument_types(&self) -> &[DataType] {
        &self.argument_types
    }

    fn call(&self, arguments: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef, String> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), arguments, &options)
            .map_err(|error| error.to_string())?;
        self.expr.evaluate(&batch).and_then(|value| value.into_array(rows)).map_err(|error| describe(&error))
    }
}

/// The operation at the top of `sql`, over `children` in the place of its own.
/// Constants stay constants, as many functions insist.
pub(super) fn call(sql: &Sql, children: Vec<Typed>) -> Result<Expr, Problem> {
    let (mut fields, mut arguments, mut replacements) = (Vec::new(), Vec::new(), Vec::new());
    for (value, data_type) in children {
        let constant = value.as_literal().filter(|value| !value.is_error());
        let constant =
            constant.and_then(|value| ScalarValue::try_from_array(&columns::build(&[value], &data_type).ok()?, 0).ok());
        replacements.push(constant.map(|constant| Sql::Literal(constant, None)).unwrap_or_else(|| {
            let name = format!("argument_{}", fields.len() + 1);
            fields.push(types::field(&name, data_type));
            arguments.push(value);
            Sql::Column(Column::new_unqualified(name))
        }));
    }
    let mut replacements = replacements.into_iter();
    let sql = sql.clone().map_children(|child| Ok(Transformed::yes(replacements.next().unwrap_or(child))))?.data;
    let argument_types = fields.iter().map(|field| field.data_type().clone()).collect();
    let schema = Arc::new(Schema::new(fields));
    let expr =
        create_physical_expr(&sql, &DFSchema::try_from(schema.clone())?, &ExecutionProps::new(), &Default::default())?;
    Ok(Expr::new(Op::Call(Call(Arc::new(Physical { expr, schema, argument_types }))), arguments))
}
