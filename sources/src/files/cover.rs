//! Which of a source's files a compacted archive has, and where it can be read in their place.

use std::collections::HashMap;
use std::sync::Arc;

use foldline_stores::position::SourceFile;

use crate::SourceError;
use crate::compacted::Compacted;

/// Files that follow one another.
pub(super) enum Stretch {
    Originals(usize),
    /// A layer, how many files, and which of its originals they are unless they are all.
    Layer(usize, usize, Option<Arc<[bool]>>),
}

/// For each file that a layer has: that layer, and the file's position in it.
#[derive(Default)]
pub(super) struct Cover(HashMap<SourceFile, (usize, usize)>);

impl Cover {
    /// Also gives all of the source's files, in source order. `present` are those that were listed.
    pub fn of(
        compacted: &Compacted,
        present: Vec<SourceFile>,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Result<(Cover, Vec<SourceFile>), SourceError> {
        let mut by_path: HashMap<_, _> = present.iter().map(|file| (&file.path, file)).collect();
        let is_gone = |file: &SourceFile| is_wanted(&file.path) && !by_path.contains_key(&file.path);
        if compacted.unfit.iter().any(|layer| layer.are_originals_removed || layer.files.iter().any(is_gone)) {
            let cause =
                "it was sorted by another aggregate_id, version, filter or format, and originals have been removed";
            return Err(compacted.refusal(cause, "run `foldline compact` with this pipeline file"));
        }
        let (mut cover, mut files) = (Cover::default(), Vec::new());
        for (index, layer) in compacted.layers().enumerate() {
            for (position, file) in layer.files.iter().enumerate().filter(|(_, file)| is_wanted(&file.path)) {
                match by_path.remove(&file.path).filter(|now| *now != file) {
                    None => {
                        cover.0.insert(file.clone(), (index, position));
                        files.push(file.clone());
                    }
                    Some(_) if layer.are_originals_removed => {
                        let cause =
                            format!("{} has the name of another file, which was compacted and removed", file.path);
                        return Err(compacted.refusal(cause, "give the new file another name"));
                    }
                    // A file that has changed keeps its place.
                    Some(now) => files.push(now.clone()),
                }
            }
        }
        files.extend(present.iter().filter(|file| by_path.contains_key(&file.path)).cloned());
        Ok((cover, files))
    }

    pub fn has(&self, file: &SourceFile) -> bool {
        self.0.contains_key(file)
    }

    /// How to read the first of `files`. A part of a layer is read from it only where `needs_layer` one of the files.
    pub fn first(
        &self,
        compacted: Option<&Compacted>,
        files: &[&SourceFile],
        needs_layer: &dyn Fn(&SourceFile) -> bool,
    ) -> Stretch {
        let places = files.iter().map(|file| self.0.get(*file));
        let Some((&(index, _), layer)) =
            self.0.get(files[0]).and_then(|first| Some((first, compacted?.layers().nth(first.0)?)))
        else {
            return Stretch::Originals(places.take_while(Option::is_none).count().max(1));
        };
        let (mut wanted, mut count, mut next) = (vec![false; layer.files.len()], 0, 0);
        for &(own, position) in places.map_while(|place| place) {
            if own != index || position < next {
                break;
            }
            (wanted[position], count, next) = (true, count + 1, position + 1);
        }
        match count == wanted.len() {
            true => Stretch::Layer(index, count, None),
            false if files[..count].iter().any(|file| needs_layer(file)) => {
                Stretch::Layer(index, count, Some(wanted.into()))
            }
            false => Stretch::Originals(count),
        }
    }
}
