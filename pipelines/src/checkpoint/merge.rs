//! Merges a shelf's layers, so that their number grows with the logarithm of the state and old entries go.

use std::sync::atomic::{AtomicBool, Ordering};

use foldline_model::budget::Budget;
use foldline_operators::pile::Pile;
use foldline_stores::block_on;

use super::Folder;
use super::manifest::Layer;
use crate::Error;

/// Fewer layers than this are not worth a merge.
const FEWEST: usize = 8;
/// From this many on, the newest are merged whatever their sizes.
const MANY: usize = 32;

/// The first of the layers to merge, which are all from there on. Each is no larger than those after it together.
pub(super) fn due(layers: &[Layer]) -> Option<usize> {
    let sizes: Vec<u64> = layers.iter().map(|layer| layer.iter().map(|file| file.bytes).sum()).collect();
    let last = layers.len().checked_sub(FEWEST)?;
    (0..=last).find(|&first| sizes[first] <= sizes[first + 1..].iter().sum()).or((layers.len() >= MANY).then_some(last))
}

/// Its memory does not grow with the state.
pub(super) fn merge(
    folder: &Folder,
    layers: &[Layer],
    is_oldest: bool,
    budget: &Budget,
    is_cancelled: &AtomicBool,
) -> Result<Layer, Error> {
    let (mut pile, goes_on) = (Pile::default(), || !is_cancelled.load(Ordering::Relaxed));
    for file in layers.iter().flatten().take_while(|_| goes_on()) {
        pile.push(&block_on(folder.read(file))?, budget)?;
    }
    pile.into_parts(is_oldest).take_while(|_| goes_on()).map(|part| Ok(block_on(folder.write(part?))?)).collect()
}
