//! Inner and outer equi-joins.

use differential_dataflow::operators::ThresholdTotal;
use foldline_model::{Datum, Expr, Row};
use foldline_plan::relation::Join;

use super::per_key::per_key;
use super::stage::Stage;

/// NULL equals nothing.
fn has_null(key: &Row) -> bool {
    key.iter().any(|part| part.is_null())
}

/// The left input's columns, then the right's.
pub fn join<'scope>(inputs: [Stage<'scope>; 2], join: &Join) -> Stage<'scope> {
    let (types, blame) = ([&inputs[0].types[..], &inputs[1].types].concat(), inputs[0].blame.clone());
    let (widths, key_width) = ([inputs[0].types.len(), inputs[1].types.len()], join.keys[0].len());
    let [left, right] = inputs;
    let keyed =
        [(left, 0), (right, 1)].map(|(input, side)| input.require(join.keys[side].clone(), true).keyed(key_width));
    let matchable = keyed.clone().map(|rows| rows.filter(|(key, _)| !has_null(key)));
    let arranged = matchable.clone().map(|rows| rows.arrange_by_key());

    let pairs = arranged[0].clone().join_core(arranged[1].clone(), |_, left, right| Some(Row::concat(left, right)));
    let mut pairs = Stage::new(pairs, types.clone(), blame.clone());
    if join.outer == [false; 2] {
        return pairs;
    }
    if let Some(condition) = &join.condition {
        pairs = pairs.filter(condition.clone()).shared();
    }

    let unmatched = (0..2).filter(|&side| join.outer[side]).map(|side| {
        // Without a further condition a row's key decides whether it has a match; with one, the whole row does.
        let unmatched = if join.condition.is_none() {
            let sides = [0, 1].map(|own| matchable[own].clone().map(move |(key, _)| (key, Row::new(&[own as u8]))));
            let [left, right] = sides;
            let lone = per_key("Unmatched", left.concat(right), blame.holder.clone(), move |key, sides, lone| {
                lone.extend(matches!(sides, [([only], _)] if usize::from(*only) == side).then(|| (Row::new(key), 1)));
            });
            let keyless = keyed[side].clone().filter(|(key, _)| has_null(key)).map(|(_, row)| row);
            arranged[side].clone().join_core(lone.arrange_by_self(), |_, row, _| Some(row.clone())).concat(keyless)
        } else {
            let (rows, own) =
                (keyed[side].clone().map(|(_, row)| row), side * widths[0]..side * widths[0] + widths[side]);
            let matches = pairs.clone().map(own.clone().map(Expr::column).collect(), types[own].into()).finish();
            let candidates = rows.clone().map(|row| (row.clone(), row)).arrange_by_key();
            let matched =
                candidates.join_core(matches.distinct_total().arrange_by_self(), |_, row, _| Some(row.clone()));
            rows.concat(matched.negate())
        };
        // Cancelled here, so that later steps never meet, and blame, a padded row that does not exist.
        let (unmatched, nulls) = (unmatched.consolidate(), Row::pack(vec![Datum::Null; widths[1 - side]]));
        unmatched.map(move |row| if side == 0 { Row::concat(&row, &nulls) } else { Row::concat(&nulls, &row) })
    });
    let unmatched: Vec<_> = unmatched.collect();
    Stage::new(pairs.finish().concatenate(unmatched), types, blame)
}
