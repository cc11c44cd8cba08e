//! The first rows of each partition, in an order.
//!
//! A partition's rows are first cut down within buckets, so one changed row in a large partition
//! costs a look at its bucket and at the buckets' winners.

use foldline_model::row::Unpack;
use foldline_model::types::BIGINT;
use foldline_model::{Datum, Expr, Row};
use foldline_plan::relation::SortKey;
use xxhash_rust::xxh3::xxh3_64;

use super::per_key::{Group, per_key};
use super::stage::Stage;

/// A candidate is its sort key, then its columns, then the key's length: so its bytes sort as it should.
fn columns_of(candidate: &[u8]) -> &[u8] {
    candidate.split_last_chunk().map_or(&[], |(rest, length)| &rest[u32::from_le_bytes(*length) as usize..])
}

fn first<'a>(candidates: &Group<'a>, limit: usize) -> impl Iterator<Item = &'a [u8]> {
    candidates
        .iter()
        .flat_map(|&(candidate, copies)| std::iter::repeat_n(candidate, copies.max(0) as usize))
        .take(limit)
}

impl<'scope> Stage<'scope> {
    /// At most `limit` rows of each partition, with their rank from 1 as a further column.
    pub fn top_k(self, partition: Vec<Expr>, order: Vec<SortKey>, limit: usize) -> Stage<'scope> {
        let (types, blame, key_width) = ([&self.types[..], &[BIGINT]].concat(), self.blame.clone(), partition.len());
        let values = partition.into_iter().chain(order.iter().map(|key| key.value.clone())).collect();
        let mut buffer = Vec::new();
        let candidates = self.require(values, true).pack(move |frame, row| {
            let (key, rest) = frame.columns.split_at(key_width);
            buffer.clear();
            order
                .iter()
                .zip(rest)
                .for_each(|(key, column)| column[row].sort_key(key.descending, key.nulls_first, &mut buffer));
            let length = buffer.len() as u32;
            rest[order.len()..].iter().for_each(|column| column[row].pack(&mut buffer));
            buffer.extend(length.to_le_bytes());
            let candidate = Row::new(&buffer);
            let bucket = Datum::Int((xxh3_64(&candidate) % 256) as i64);
            Some((
                Row::pack_with(&mut buffer, [bucket].into_iter().chain(key.iter().map(|column| column[row]))),
                candidate,
            ))
        });

        let of_bucket = move |key: &[u8], candidates: &Group, winners: &mut Vec<_>| {
            let mut partition = Unpack::new(key);
            partition.next();
            winners.extend(first(candidates, limit).map(|winner| ((Row::new(partition.rest()), Row::new(winner)), 1)));
        };
        let of_partition = move |_: &[u8], candidates: &Group, winners: &mut Vec<_>| {
            let mut buffer = Vec::new();
            winners.extend(first(candidates, limit).zip(1..).map(|(winner, rank)| {
                (Row::concat(columns_of(winner), &Row::pack_with(&mut buffer, [Datum::Int(rank)])), 1)
            }));
        };
        let winners = per_key("TopKOfBucket", candidates, blame.holder.clone(), of_bucket);
        Stage::new(per_key("TopK", winners, blame.holder.clone(), of_partition), types, blame)
    }
}
