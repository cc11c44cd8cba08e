//! A function of all rows with one key, kept current.
//!
//! It does what differential's `reduce` does. Since ticks are totally ordered it needs no history, and finds a key by its
//! hash. Sorting every row, as an arrangement must, took most of the time.

use differential_dataflow::{AsCollection, VecCollection};
use foldline_model::Row;
use foldline_model::budget::Holder;
use hashbrown::HashTable;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use xxhash_rust::xxh3::xxh3_64;

use crate::{MESSAGE_ROWS, Tick};

/// So many that the changes and the table of each stay in the cache.
const SHARDS: usize = 256;
/// What a key or a waiting change takes beside its bytes.
const ENTRY_BYTES: usize = 48;

/// Rows in the order of their bytes, each with its copies.
pub(crate) type Group<'a> = [(&'a [u8], isize)];
type Change = ((Row, Row), Tick, isize);

fn write(bytes: &[u8], copies: isize, out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(&(copies as i64).to_le_bytes());
    out.extend_from_slice(bytes);
}

/// What [`write`] has written.
fn read(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], isize)> {
    std::iter::from_fn(move || {
        let (&[a, b, c, d, ref copies @ ..], after) = rest.split_first_chunk::<12>()?;
        let bytes;
        (bytes, rest) = after.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
        Some((bytes, i64::from_le_bytes(*copies) as isize))
    })
}

fn add_up<T: Ord>(rows: &mut Vec<(T, isize)>) {
    // It merges the runs that are in order already.
    rows.sort_by(|left, right| left.0.cmp(&right.0));
    rows.dedup_by(|later, kept| {
        let is_same = later.0 == kept.0;
        kept.1 += if is_same { later.1 } else { 0 };
        is_same
    });
    rows.retain(|row| row.1 != 0);
}

/// The same allocation, for rows that are borrowed from elsewhere.
fn recycle<'b>(mut rows: Vec<(&[u8], isize)>) -> Vec<(&'b [u8], isize)> {
    rows.clear();
    rows.into_iter().map(|_| (&[][..], 0)).collect()
}

#[derive(Default)]
struct Shard {
    /// Each with the hash of its key: the key, and then its rows.
    groups: HashTable<(u64, Box<[u8]>)>,
    /// The tick, the hash and the place in `bytes` of each change that waits. There it is its key and then its row.
    waiting: Vec<(Tick, u64, usize)>,
    bytes: Vec<u8>,
}

impl Shard {
    /// Takes the changes before `frontier`, and says by how many bytes it has grown.
    fn apply<O: Ord>(
        &mut self,
        frontier: Option<Tick>,
        logic: &impl Fn(&[u8], &Group, &mut Vec<(O, isize)>),
        give: &mut impl FnMut(O, Tick, isize),
    ) -> isize {
        let (mut waiting, bytes) = (std::mem::take(&mut self.waiting), std::mem::take(&mut self.bytes));
        let mut growth = -((bytes.len() + waiting.len() * ENTRY_BYTES) as isize);
        let part = |place: usize, nth| read(&bytes[place..]).nth(nth).unwrap_or_default();
        waiting.sort_unstable();
        let (ready, later) = waiting.split_at(waiting.partition_point(|own| frontier.is_none_or(|tick| own.0 < tick)));
        let (mut results, mut packed, mut spare, mut places) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for run in ready.chunk_by(|left, right| (left.0, left.1) == (right.0, right.1)) {
            let (tick, hash, _) = run[0];
            places.extend(run.iter().map(|own| own.2));
            // More than once only for keys that share a hash.
            while let Some(key) = places.first().map(|&place| part(place, 0).0) {
                let is_own = |group: &(u64, Box<[u8]>)| group.0 == hash && read(&group.1).next() == Some((key, 0));
                let before = self.groups.find_entry(hash, is_own).ok().map(|entry| entry.remove().0.1);
                let mut rows = recycle(spare);
                if let Some(before) = &before {
                    rows.extend(read(before).skip(1));
                    logic(key, &rows, &mut results);
                    results.iter_mut().for_each(|result| result.1 = -result.1);
                    growth -= (before.len() + ENTRY_BYTES) as isize;
                }
                rows.extend(places.extract_if(.., |place| part(*place, 0).0 == key).map(|place| part(place, 1)));
                add_up(&mut rows);
                if !rows.is_empty() {
                    logic(key, &rows, &mut results);
                    packed.clear();
                    [(key, 0)].iter().chain(&rows).for_each(|(bytes, copies)| write(bytes, *copies, &mut packed));
                    self.groups.insert_unique(hash, (hash, packed[..].into()), |group| group.0);
                    growth += (packed.len() + ENTRY_BYTES) as isize;
                }
                spare = recycle(rows);
                if before.is_some() {
                    add_up(&mut results);
                }
                results.drain(..).for_each(|(result, copies)| give(result, tick, copies));
            }
        }
        for &(tick, hash, place) in later {
            growth += self.wait(tick, hash, part(place, 0).0, part(place, 1));
        }
        growth
    }

    /// Says by how many bytes it has grown.
    fn wait(&mut self, tick: Tick, hash: u64, key: &[u8], (row, copies): (&[u8], isize)) -> isize {
        let place = self.bytes.len();
        self.waiting.push((tick, hash, place));
        write(key, 0, &mut self.bytes);
        write(row, copies, &mut self.bytes);
        (self.bytes.len() - place + ENTRY_BYTES) as isize
    }
}

/// `logic` adds its results for a key that has rows. A change costs a look at all rows of its key.
pub(crate) fn per_key<'scope, O: Ord + Clone + 'static>(
    name: &str,
    rows: VecCollection<'scope, Tick, (Row, Row), isize>,
    holder: Holder,
    logic: impl Fn(&[u8], &Group, &mut Vec<(O, isize)>) + 'static,
) -> VecCollection<'scope, Tick, O, isize> {
    let mut builder = OperatorBuilder::new(name.into(), rows.scope());
    // The worker, the shard and the table each go by other bits.
    let mut input = builder.new_input(rows.inner, Exchange::new(|change: &Change| xxh3_64(&change.0.0) >> 40));
    let (mut output, results) = builder.new_output::<Vec<(O, Tick, isize)>>();
    builder.build(move |_| {
        // For the earliest tick of which a change may wait.
        let mut held: Option<Capability<Tick>> = None;
        let mut shards: Vec<_> = (0..SHARDS).map(|_| Shard::default()).collect();
        move |frontiers| {
            let (mut output, mut growth) = (output.activate(), 0);
            input.for_each(|capability, changes: &mut Vec<Change>| {
                for ((key, row), tick, copies) in changes.drain(..) {
                    let hash = xxh3_64(&key);
                    growth += shards[(hash >> 32) as usize % SHARDS].wait(tick, hash, &key, (&row, copies));
                }
                held = held.take().into_iter().chain(capability.retain_least(0)).min_by_key(|own| *own.time());
            });
            if let Some(capability) = held.take_if(|capability| !frontiers[0].less_equal(capability.time())) {
                let (frontier, mut results) = (frontiers[0].frontier().first().copied(), Vec::new());
                let mut give = |result, tick, copies| {
                    results.push((result, tick, copies));
                    if results.len() >= MESSAGE_ROWS {
                        output
                            .give(&capability, &mut std::mem::replace(&mut results, Vec::with_capacity(MESSAGE_ROWS)));
                    }
                };
                for shard in shards.iter_mut().filter(|shard| !shard.waiting.is_empty()) {
                    growth += shard.apply(frontier, &logic, &mut give);
                }
                output.give(&capability, &mut results);
                let first = shards.iter().filter_map(|shard| shard.waiting.first()).map(|own| own.0).min();
                held = first.map(|tick| capability.delayed(&tick));
            }
            holder.add(growth);
        }
    });
    results.as_collection()
}
