//! Plans the views, each after those that it reads.

use arrow::datatypes::FieldRef;
use foldline_model::types::fold_case;

use crate::aggregate::Aggregate;
use crate::document::Entry;
use crate::mistake::Problem;
use crate::reconcile::Reconciliation;
use crate::relation::{Input, Step};
use crate::sql::{Catalog, Listing, Query};
use crate::table::{Table, View};

struct Pending<'d> {
    entry: Entry<'d>,
    sql: Option<(Entry<'d>, Query)>,
    key: Option<Entry<'d>>,
}

pub(crate) fn read_all(entries: &[Entry], aggregates: &[Aggregate], catalog: &mut Catalog) -> Vec<View> {
    let mut pending = Vec::new();
    for &entry in entries {
        let section = entry.is_table().then(|| entry.section(&["sql", "key"]));
        let sql = section.as_ref().map_or(Some(entry), |section| section.require("sql", "sql = \"SELECT …\""));
        let sql = sql.and_then(|sql| Some((sql, sql.parse(Query::parse)?)));
        pending.push(Pending { entry, sql, key: section.and_then(|section| section.get("key")) });
    }
    let mut views = Vec::new();
    while !pending.is_empty() {
        let is_pending =
            |name: &String| pending.iter().any(|view| fold_case(view.entry.name) == *name) && !catalog.has(name);
        let is_ready =
            |view: &Pending| view.sql.as_ref().is_none_or(|(_, query)| !query.tables().iter().any(is_pending));
        let Some(ready) = pending.iter().position(is_ready) else {
            for view in pending {
                view.entry.fail(
                    format!("`{}` reads itself, or a view that does", view.entry.name),
                    "views cannot be recursive",
                );
                catalog.add(view.entry, view.entry.name, None);
            }
            break;
        };
        let Pending { entry, sql, key } = pending.remove(ready);
        let view = sql.and_then(|(sql, query)| {
            let (relation, fields) = query.plan(sql, aggregates, catalog)?;
            let key = key.map_or_else(|| relation.key().unwrap_or_default(), |key| read_key(key, &fields));
            let (types, is_unique) = (relation.types.clone(), relation.key().as_ref() == Some(&key));
            let relation = relation.then(Step::Check { key: key.clone() }, types);
            Some(View {
                table: Table { name: fold_case(entry.name), fields, key, is_unique },
                relation,
                is_idle: false,
            })
        });
        let listing = view.as_ref().map(|view| {
            let mut listing =
                Listing::flat(Input::View(views.len()), &view.table.fields, view.relation.key().unwrap_or_default());
            (listing.shown_key, listing.is_unique) = (view.table.key.clone(), view.table.is_unique);
            listing
        });
        catalog.add(entry, entry.name, listing);
        views.extend(view);
    }
    views
}

/// Leaves out the reconciliations that read none of `tables`, and makes the views idle that then nothing needs.
pub(crate) fn keep_only(tables: &[Input], views: &mut [View], reconciliations: &mut Vec<Reconciliation>) {
    reconciliations.retain(|each| each.reads(views).iter().any(|input| tables.contains(input)));
    let mut needed: Vec<_> = reconciliations.iter().flat_map(|each| each.reads(views)).collect();
    for table in tables {
        needed.push(*table);
        if let Input::View(view) = table {
            views[*view].relation.add_reads(views, &mut needed);
        }
    }
    views.iter_mut().enumerate().for_each(|(index, view)| view.is_idle = !needed.contains(&Input::View(index)));
}

pub(crate) fn find_column(name: &str, fields: &[FieldRef]) -> Result<usize, Problem> {
    let position = fields.iter().position(|field| *field.name() == fold_case(name));
    position.ok_or_else(|| Problem::unknown("column", name, fields.iter().map(|field| field.name())))
}

pub(crate) fn read_key(key: Entry, fields: &[FieldRef]) -> Vec<usize> {
    key.list().into_iter().filter_map(|entry| entry.parse(|name| find_column(name, fields))).collect()
}
