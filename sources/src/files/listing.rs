//! Which files a url means, and what their names say about them.

use std::path::{Path, PathBuf};

use foldline_plan::files::{Files, Format, Location};
use foldline_stores::compacted::{FOLDER, REMOVED};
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
        Some("avro") => Some(Format::Avro),
        _ => None,
    };
    (format, compression)
}

/// What writers leave beside their data: markers, checksums, unfinished output and folder stand-ins.
fn is_marker(file: &File, pattern: &str) -> bool {
    // Kafka Connect names them as in `orders+0+0000000000.keys.json`.
    let name = file.path.rsplit('/').next().and_then(|name| name.rsplit_once('+')).map_or("", |parts| parts.1);
    let is_companion = [".keys.", ".headers."].iter().any(|kind| name.contains(kind) && !pattern.contains(kind));
    is_companion
        || is_hidden(&file.path, pattern)
        || file.path.ends_with(".crc")
        || (file.bytes == 0 && kind(&file.path).0.is_none())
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

/// The files in the order of their paths, the store from which those start, and whether a compacted archive lies there.
/// Unless the caller `knows_layers`, one that has replaced its originals is an error.
pub(super) fn list(
    files: &Files,
    knows_layers: bool,
    patience: &Patience,
) -> Result<(Store, Vec<File>, bool), SourceError> {
    let (root, glob) = files.root();
    let is_wanted = |path: &Path| Files::wants(glob, path);
    let store = Store::open(root, patience)?;
    let is_file = matches!(root, Location::Local(path) if !path.is_dir());
    // Walking the thousands of files of its layers would take most of a look-up's time.
    let has_manifests = matches!(root, Location::Local(path) if path.join(FOLDER).join("manifests").is_dir());
    let mut listed = match () {
        _ if is_file => Vec::new(),
        _ if has_manifests => block_on(store.list_around(FOLDER))?,
        _ => block_on(store.list(""))?,
    };
    if let Location::Local(root) = root
        && let Some(path) = unlisted(root, Path::new(""), &is_wanted)
    {
        let cause = "it is a broken link, or not a plain file, or its name ends in # and a number".into();
        return Err(SourceError::Unreadable { file: path.display().to_string(), cause });
    }
    let marker = format!("{FOLDER}/{REMOVED}");
    if let Some(file) =
        listed.iter().find(|file| file.path.ends_with(&marker) && !(knows_layers && file.path == marker))
    {
        let (location, cause) = (
            store.location(&file.path[..file.path.len() - marker.len()]).to_string(),
            "its files have been compacted and removed".into(),
        );
        return Err(SourceError::Layers {
            location,
            cause,
            hint: "read it with a source whose url is just that folder",
        });
    }
    let is_compacted = has_manifests || listed.iter().any(|file| file.path.split('/').next() == Some(FOLDER));
    listed.retain(|file| {
        !is_marker(file, glob.map_or("", |pattern| pattern.glob().glob())) && is_wanted(file.path.as_ref())
    });
    if listed.is_empty() && glob.is_none() && !is_compacted {
        listed.extend(block_on(store.head(""))?);
    }
    Ok((store, listed, is_compacted))
}
