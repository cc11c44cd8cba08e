//! The steps that look at one row at a time, run back to back on a batch's columns.

use arrow::datatypes::DataType;
use foldline_model::expr::Frame;
use foldline_model::{Datum, Expr, render};

use crate::{Tick, Update, findings};

/// A step, with the types of its input's columns.
#[derive(Clone)]
pub(super) struct Linear {
    pub action: Action,
    pub types: Vec<DataType>,
}

#[derive(Clone)]
pub(super) enum Action {
    Map(Vec<Expr>),
    /// As `Map`, but a row is dropped if one of the first `strict` values fails. `key` names it.
    Require {
        values: Vec<Expr>,
        strict: usize,
        key: Vec<usize>,
    },
    Filter(Expr),
    Unnest(Vec<Expr>),
}

pub(super) struct Batch<'a> {
    pub frame: Frame<'a>,
    /// For each row, its tick and its number of copies.
    pub weights: Vec<(Tick, isize)>,
}

impl Batch<'_> {
    /// Keeps the given rows, which may repeat.
    fn keep(&mut self, rows: &[u32]) {
        self.frame.columns = self.frame.columns.iter().map(|column| self.frame.gather(column, rows)).collect();
        self.frame.rows = rows.len();
        self.weights = rows.iter().map(|&row| self.weights[row as usize]).collect();
    }
}

impl Linear {
    pub fn apply<'a>(&'a self, batch: &mut Batch<'a>, view: &str, errors: &mut Vec<Update>) {
        let rows = batch.frame.rows;
        let kept: Vec<u32> = match &self.action {
            Action::Map(values) => return batch.frame.columns = batch.frame.evaluate(values),
            Action::Require { values, strict, key } => {
                let values = batch.frame.evaluate(values);
                let sound = self.sound_rows(&values[..*strict], key, batch, view, errors);
                batch.frame.columns = values;
                sound
            }
            Action::Filter(condition) => {
                let verdicts = condition.evaluate_batch(&batch.frame);
                let mut sound = self.sound_rows(&[verdicts], &[], batch, view, errors);
                sound.retain(|&row| verdicts[row as usize].is_true());
                sound
            }
            Action::Unnest(lists) => {
                let lists = batch.frame.evaluate(lists);
                let (mut parents, mut items) = (Vec::new(), vec![Vec::new(); lists.len()]);
                for row in self.sound_rows(&lists, &[], batch, view, errors) {
                    items.iter_mut().zip(&lists).for_each(|(items, list)| items.extend(list[row as usize].items()));
                    let longest = items.iter().map(Vec::len).max().unwrap_or(0);
                    items.iter_mut().for_each(|items| items.resize(longest, Datum::Null));
                    parents.resize(longest, row);
                }
                batch.keep(&parents);
                let arena = batch.frame.arena;
                return batch.frame.columns.extend(items.into_iter().map(|items| &*arena.collect(items.into_iter())));
            }
        };
        if kept.len() < rows {
            batch.keep(&kept);
        }
    }

    /// The rows in which none of `values` has failed. The others are reported.
    fn sound_rows(
        &self,
        values: &[&[Datum]],
        key: &[usize],
        batch: &Batch,
        view: &str,
        errors: &mut Vec<Update>,
    ) -> Vec<u32> {
        let mut rows: Vec<u32> = (0..batch.frame.rows as u32).collect();
        if !values.iter().any(|column| column.iter().any(Datum::is_error)) {
            return rows;
        }
        rows.retain(|&row| {
            let row = row as usize;
            let Some(detail) = values.iter().find_map(|column| column[row].as_error()) else { return true };
            let shown = (0..self.types.len()).filter(|column| key.is_empty() || key.contains(column));
            let shown = shown.map(|column| (batch.frame.columns[column][row], &self.types[column]));
            let key = render::key(shown.filter(|(value, _)| !value.is_error()));
            errors.push((findings::error(view, detail, key.as_deref()), batch.weights[row].0, batch.weights[row].1));
            false
        });
        rows
    }
}
