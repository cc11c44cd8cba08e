//! GROUP BY and DISTINCT.
//!
//! Each worker adds up its own rows within a tick, so a group costs one update for each worker and
//! tick however many rows it has. Only a DISTINCT aggregate, or a minimum or maximum over rows that
//! can be retracted, keeps the values themselves.

use arrow::datatypes::DataType;
use differential_dataflow::operators::CountTotal;
use differential_dataflow::{AsCollection, VecCollection};
use foldline_model::budget::Holder;
use foldline_model::exact::Exact;
use foldline_model::expr::Unary;
use foldline_model::row::same_bytes;
use foldline_model::{Arena, Expr, Row};
use foldline_plan::relation::{Aggregation, Reducer, SortKey};
use timely::dataflow::operators::ToStream;
use xxhash_rust::xxh3::xxh3_64;

use super::linear::Batch;
use super::stage::{Consumer, Stage, all_columns};
use super::sums::Sums;
use crate::Tick;
use crate::index::{Entry, Index, prefetch};

/// Groups that a worker holds back before it passes them on in the middle of a tick.
const HELD_GROUPS: usize = 1 << 20;
/// About what each of them takes.
const GROUP_BYTES: isize = 256;
const LOOK_AHEAD: usize = 6;

/// Adds up rows whose columns are a key and then arguments.
struct Adder {
    key_width: usize,
    aggregations: usize,
    /// For each argument: the position of its aggregation, and its function.
    lanes: Vec<(usize, Reducer)>,
    /// Whether the rows are the input's own, rather than values picked out of it for one aggregation.
    is_direct: bool,
    positions: Index,
    groups: Vec<(Row, Tick, Sums)>,
    holder: Holder,
}

impl Consumer<Row, Sums> for Adder {
    fn take(&mut self, batch: &Batch, output: &mut Vec<(Row, Tick, Sums)>) {
        let (key, arguments) = batch.frame.columns.split_at(self.key_width);
        // In passes, so that the waits for memory overlap.
        let (mut packed, mut ends) = (Vec::with_capacity(64 * batch.weights.len()), vec![0]);
        for row in 0..batch.weights.len() {
            key.iter().for_each(|column| column[row].pack(&mut packed));
            ends.push(packed.len());
        }
        let key = |row: usize| &packed[ends[row]..ends[row + 1]];
        let hashes: Vec<_> = (0..batch.weights.len()).map(|row| xxh3_64(key(row))).collect();
        let (guesses, before) = (self.positions.guess(hashes.iter().copied()), self.groups.len());
        for (row, &(tick, copies)) in batch.weights.iter().enumerate() {
            if let Some(&Some(later)) = guesses.get(row + 2 * LOOK_AHEAD) {
                let group = self.groups.as_ptr().wrapping_add(later).cast::<u8>();
                (0..=size_of::<(Row, Tick, Sums)>())
                    .step_by(64)
                    .for_each(|offset| prefetch(group.wrapping_add(offset)));
            }
            if let Some(&Some(soon)) = guesses.get(row + LOOK_AHEAD) {
                self.groups[soon].2.prefetch();
            }
            let is_group =
                |position: &usize| same_bytes(&self.groups[*position].0, key(row)) && self.groups[*position].1 == tick;
            let found = guesses[row]
                .filter(is_group)
                .or_else(|| self.positions.find(hashes[row], |entry| is_group(&entry.slot())).map(Entry::slot));
            let position = found.unwrap_or_else(|| {
                self.positions.insert(Entry::new(hashes[row], self.groups.len(), 0));
                self.groups.push((Row::new(key(row)), tick, Sums::new(self.aggregations)));
                self.groups.len() - 1
            });
            let sums = &mut self.groups[position].2;
            sums.add_rows(copies);
            for (&(lane, function), column) in self.lanes.iter().zip(arguments) {
                sums.add_value(lane, function, !self.is_direct, column[row], copies);
            }
        }
        self.holder.add((self.groups.len() - before) as isize * GROUP_BYTES);
        if self.groups.len() >= HELD_GROUPS {
            self.flush(output);
        }
    }

    fn flush(&mut self, output: &mut Vec<(Row, Tick, Sums)>) {
        self.positions = Index::default();
        self.holder.add(-(self.groups.len() as isize) * GROUP_BYTES);
        output.append(&mut std::mem::take(&mut self.groups));
    }
}

impl<'scope> Stage<'scope> {
    /// The key's columns and the aggregations', which have `types`.
    pub fn reduce(
        self,
        key: Vec<Expr>,
        aggregations: Vec<Aggregation>,
        types: Vec<DataType>,
        never_retracts: bool,
    ) -> Stage<'scope> {
        let (key_width, blame) = (key.len(), self.blame.clone());
        let mut sums = self.sums(key, &aggregations, never_retracts);
        if key_width == 0 {
            // Without GROUP BY there is a row even when there is no input.
            let mut seed = Sums::new(aggregations.len());
            seed.add_rows(1);
            let seeds = (sums.scope().index() == 0).then_some((Row::default(), 0, seed));
            sums = seeds.to_stream(sums.scope()).as_collection().concat(sums);
        }

        let exact: Vec<_> = types[key_width..].iter().map(Exact::of).collect();
        let (mut arena, mut buffer) = (Arena::default(), Vec::new());
        let rows = sums.count_total().map(move |(key, sums)| {
            arena.reset();
            let results = aggregations.iter().zip(&exact).enumerate();
            let results = results.map(|(lane, (aggregation, to))| sums.result(lane, aggregation, to.as_ref(), &arena));
            Row::pack_with(&mut buffer, key.iter().chain(results))
        });
        Stage::new(rows, types, blame)
    }

    fn sums(
        self,
        key: Vec<Expr>,
        aggregations: &[Aggregation],
        never_retracts: bool,
    ) -> VecCollection<'scope, Tick, Row, Sums> {
        let key_width = key.len();
        let add = |stage: Stage<'scope>, lanes: &[usize], is_direct| {
            let lanes = lanes.iter().map(|&lane| (lane, aggregations[lane].function)).collect();
            let ((positions, groups), holder) = (Default::default(), stage.blame.holder.clone());
            stage.consume(Box::new(Adder {
                key_width,
                aggregations: aggregations.len(),
                lanes,
                is_direct,
                positions,
                groups,
                holder,
            }))
        };
        let is_direct = |lane: &usize| {
            let Aggregation { function, distinct, .. } = aggregations[*lane];
            !distinct && (never_retracts || !matches!(function, Reducer::Min | Reducer::Max))
        };
        let (direct, picked): (Vec<_>, Vec<_>) = (0..aggregations.len()).partition(is_direct);
        let arguments = aggregations.iter().map(|aggregation| aggregation.argument.clone());
        let input = self.require(key.into_iter().chain(arguments).collect(), false);
        if picked.is_empty() {
            return match input.keeper.clone() {
                Some(keeper) => keeper.keep(&input.blame.view.clone(), "sums", add(input, &direct, true)),
                None => add(input, &direct, true),
            };
        }

        let input = input.kept().shared();
        let with = |lanes: &[usize]| {
            let columns: Vec<_> = all_columns(key_width)
                .into_iter()
                .chain(lanes.iter().map(|lane| Expr::column(key_width + lane)))
                .collect();
            let types = vec![DataType::Null; columns.len()];
            input.clone().map(columns, types)
        };
        let picked = picked.into_iter().map(|lane| {
            let values = with(&[lane]).filter(Expr::column(key_width).unary(Unary::IsNull).unary(Unary::Not));
            let types = values.types.clone();
            let values = match aggregations[lane].function {
                function @ (Reducer::Min | Reducer::Max) => {
                    let order = SortKey {
                        value: Expr::column(key_width),
                        descending: function == Reducer::Max,
                        nulls_first: false,
                    };
                    values.top_k(all_columns(key_width), vec![order], 1)
                }
                _ => values.reduce(all_columns(key_width + 1), Vec::new(), types, never_retracts),
            };
            add(values, &[lane], false)
        });
        add(with(&direct), &direct, true).concatenate(picked)
    }
}
