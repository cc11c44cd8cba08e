//! Which files a url means, and what their names say about them.

use std::path::{Path, PathBuf};

use foldline_plan::files::{Files, Format, Location};
use foldline_stores::{File, Patience, Store, block_on};

use crate::SourceError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

pub(super) fn kind(path: &str) -> (Option<Format>, Compression) {
    let path = path.to_ascii_lowercase();
    let (stem, compression) = match path.rsplit_once('.') {
        Some((stem, "gz" | "gzip")) => (stem, Compression::Gzip),
        Some((stem, "zst" | "zstd")) => (stem, Compression::Zstd),
        _ => (&*path, Compression::None),
    };
    let format = match stem.rsplit_once('.').map(|(_, extension)| extension) {
        Some("parquet" | "parq" | "pq") => Some(Format::Parquet),
        Some("json" | "jsonl" | "ndjson") => Some(Format::Json),
        Some("csv" | "tsv") => Some(Format::Csv),
        _ => None,
    };
    (format, compression)
}

/// What writers leave beside their data: markers, checksums, unfinished output and folder stand-ins.
fn is_marker(file: &File, pattern: &str) -> bool {
    is_hidden(&file.path, pattern) || file.path.ends_with(".crc") || (file.bytes == 0 && kind(&file.path).0.is_none())
}

/// A partition's folder is data even if its name starts with an underscore, and so is a name that `pattern` spells out.
fn is_hidden(path: &str, pattern: &str) -> bool {
    let is_hidden = |segment: &&str| segment.starts_with('.') || (segment.starts_with('_') && !segment.contains('='));
    path.split('/').filter(is_hidden).any(|segment| !pattern.contains(segment))
}

/// Something on disk that should hold data and that a listing would pass over, like a link to a missing volume.
fn unlisted(path: &Path, relative: &Path, is_wanted: &dyn Fn(&Path) -> bool) -> Option<PathBuf> {
    let Ok(entries) = path.read_dir() else {
        // The store takes a name like `a#1` for one of its own unfinished writes.
        let looks_unfinished = relative
            .to_str()?
            .rsplit_once('#')
            .is_some_and(|(name, number)| number.parse::<u64>().is_ok() && kind(name).0.is_none());
        return (path.symlink_metadata().is_ok() && (!path.is_file() || looks_unfinished) && is_wanted(relative))
            .then(|| path.into());
    };
    entries
        .flatten()
        .filter(|entry| !is_hidden(&entry.file_name().to_string_lossy(), ""))
        .find_map(|entry| unlisted(&entry.path(), &relative.join(entry.file_name()), is_wanted))
}

/// The files in source order, and the store from which their paths start.
pub(super) fn list(files: &Files, patience: &Patience) -> Result<(Store, Vec<File>), SourceError> {
    let is_spelled_out = matches!(&files.location, Location::Local(path) if path.exists());
    let glob = files.glob.as_ref().filter(|_| !is_spelled_out);
    let root = glob.map_or(&files.location, |(root, _)| root);
    // A pattern that matches a folder takes everything in it.
    let is_wanted =
        |path: &Path| glob.is_none_or(|(_, pattern)| path.ancestors().any(|path| path != "" && pattern.is_match(path)));
    let store = Store::open(root, patience)?;
    let is_file = matches!(root, Location::Local(path) if !path.is_dir());
    let mut listed = if is_file { Vec::new() } else { block_on(store.list(""))? };
    if let Location::Local(root) = root
        && let Some(path) = unlisted(root, Path::new(""), &is_wanted)
    {
        let cause = "it is a broken link, or not a plain file, or its name ends in # and a number".into();
        return Err(SourceError::Unreadable { file: path.display().to_string(), cause });
    }
    listed.retain(|file| {
        !is_marker(file, glob.map_or("", |(_, pattern)| pattern.glob().glob())) && is_wanted(file.path.as_ref())
    });
    if listed.is_empty() && glob.is_none() {
        listed.extend(block_on(store.head(""))?);
    }
    Ok((store, listed))
}
