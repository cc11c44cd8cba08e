//! A file with one name on each line.

use std::io::Read;
use std::path::Path;

pub fn read(path: &Path) -> Result<Vec<String>, String> {
    let mut text = String::new();
    let decoded = |file| encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let read = std::fs::File::open(path).and_then(|file| decoded(file).read_to_string(&mut text));
    read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect())
}
