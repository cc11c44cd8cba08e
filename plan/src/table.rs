//! Tables: their columns, and the reference tables that are read from files.

use arrow::datatypes::{FieldRef, Schema};
use foldline_model::Expr;
use foldline_model::types::fold_case;

use crate::binding::{Binder, Leaves, Needs, Requirement, about};
use crate::declare;
use crate::document::Entry;
use crate::files::Files;
use crate::mistake::Problem;
use crate::relation::{Input, Relation};
use crate::sql::{self, Catalog, Listing, Path};

#[derive(Clone, Debug)]
pub struct Table {
    pub name: String,
    pub fields: Vec<FieldRef>,
    /// The columns that identify a row, if any are known.
    pub key: Vec<usize>,
    /// Whether no two rows can share the key. A key that a view only declares is not known to be.
    pub is_unique: bool,
}

impl Table {
    /// Whether that many of the key's first columns leave at most one row.
    pub fn names_one_row(&self, columns: usize) -> bool {
        self.is_unique && columns == self.key.len()
    }
}

#[derive(Debug)]
pub struct View {
    pub table: Table,
    pub relation: Relation,
    /// Whether nothing that this process keeps needs it.
    pub is_idle: bool,
}

#[derive(Debug)]
pub struct Reference {
    pub table: Table,
    pub files: Files,
    pub needs: Needs,
}

impl Reference {
    pub(crate) fn read(entry: Entry, index: usize, catalog: &mut Catalog) -> Reference {
        let section = entry.section(&Files::KEYS);
        let declared = section.require("columns", "columns = { id = \"text\", amount = \"bigint\" }");
        let columns = declare::columns(declared.map(Entry::entries).unwrap_or_default());
        let fields: Vec<_> = columns.into_iter().map(|column| column.without_default().loosened()).collect();
        if let Some(declared) = declared.filter(|declared| fields.is_empty() && declared.is_table()) {
            declared.fail("the table has no columns", "declare each as NAME = \"TYPE\"");
        }
        let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
        catalog.add(
            entry,
            entry.name,
            (!fields.is_empty()).then(|| Listing::flat(Input::Reference(index), &fields, Vec::new())),
        );
        Reference {
            files: Files::read(&section, || names.clone()),
            needs: Needs {
                required: names.iter().map(|name| Requirement::for_reference(name)).collect(),
                columns: names,
                ..Needs::default()
            },
            table: Table { name: fold_case(entry.name), fields, key: Vec::new(), is_unique: false },
        }
    }

    /// The table's columns over those of one schema.
    pub fn bind(&self, schema: &Schema) -> Result<(Leaves, Vec<Expr>), Problem> {
        let mut binder = Binder::new(schema);
        let columns = self.table.fields.iter().map(|field| {
            let typed = binder.value(&Path::of(field.name()));
            typed.and_then(|(value, from)| sql::assign(value, &from, field.data_type())).map_err(about(field.name()))
        });
        let columns = columns.collect::<Result<_, _>>()?;
        Ok((binder.leaves, columns))
    }
}
