//! Which files a url means, and what their names say about them.

use foldline_plan::files::{Files, Format, Location};
use foldline_stores::{File, Store, StoreError, block_on};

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
fn is_marker(file: &File) -> bool {
    // A partition's folder is data even if its column's name starts with an underscore.
    let is_hidden = |segment: &str| segment.starts_with('.') || (segment.starts_with('_') && !segment.contains('='));
    let has_extension = file.path.rsplit('/').next().is_some_and(|name| name.contains('.'));
    file.path.split('/').any(is_hidden) || file.path.ends_with(".crc") || (file.bytes == 0 && !has_extension)
}

/// The files in source order, and the store from which their paths start.
pub(super) fn list(files: &Files) -> Result<(Store, Vec<File>), StoreError> {
    let is_spelled_out = matches!(&files.location, Location::Local(path) if path.exists());
    let glob = files.glob.as_ref().filter(|_| !is_spelled_out);
    let store = Store::open(glob.map_or(&files.location, |(root, _)| root))?;
    block_on(async {
        let is_file = matches!(&files.location, Location::Local(path) if path.is_file());
        let mut listed = if is_file { Vec::new() } else { store.list("").await? };
        listed.retain(|file| !is_marker(file));
        if let Some((_, pattern)) = glob {
            // A pattern that matches a folder takes everything in it.
            listed.retain(|file| {
                std::path::Path::new(&file.path).ancestors().any(|path| path != "" && pattern.is_match(path))
            });
        } else if listed.is_empty() {
            listed.extend(store.head("").await?);
        }
        Ok((store.clone(), listed))
    })
}
