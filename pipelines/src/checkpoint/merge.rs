//! Merges a shelf's layers, so that their number grows with the logarithm of the state and old entries go.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use foldline_operators::saved::{self, KEY_GROUPS};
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

/// Works through a range of key groups at a time, so its memory does not grow with the state.
pub(super) fn merge(
    folder: &Folder,
    layers: &[Layer],
    is_oldest: bool,
    is_cancelled: &AtomicBool,
) -> Result<Layer, Error> {
    let (files, mut loaded, mut merged) = (layers.concat(), HashMap::new(), Vec::new());
    for groups in saved::ranges(0..KEY_GROUPS, files.iter().map(|file| file.bytes as usize).sum()) {
        if is_cancelled.load(Ordering::Relaxed) {
            break;
        }
        let overlaps =
            |index: &usize| files[*index].groups.start < groups.end && groups.start < files[*index].groups.end;
        loaded.retain(|index, _| overlaps(index));
        let inputs: Vec<_> = (0..files.len()).filter(overlaps).collect();
        for &index in &inputs {
            if let std::collections::hash_map::Entry::Vacant(vacancy) = loaded.entry(index) {
                vacancy.insert(block_on(folder.read(&files[index]))?);
            }
        }
        let part = saved::merge(inputs.iter().map(|index| &loaded[index][..]), groups.clone(), is_oldest);
        if !part.bytes.is_empty() {
            merged.push(block_on(folder.write(part))?);
        }
    }
    Ok(merged)
}
