//! Finds a CSV file's header and delimiter, by where the columns are that the pipeline reads.

use foldline_model::types::fold_case;
use foldline_plan::files::Files;

use super::Input;
use super::csv::Line;

/// How many lines a title may have.
const TITLE_LINES: usize = 20;

pub(super) fn usual_delimiter(files: &Files, name: &str) -> u8 {
    let name = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    files.delimiter.unwrap_or(if name.rsplit('.').take(2).any(|extension| extension == "tsv") { b'\t' } else { b',' })
}

/// A cell like ` Unit Price` stands for `unit_price`, unless one is spelled just so.
pub(super) fn names(input: &Input, header: &[u8], delimiter: u8) -> Vec<String> {
    let written = Line::cells(header, delimiter);
    let is_needed = |name: &String| input.needs.columns.contains(name) || input.needs.dotted.contains(name);
    let name = |cell: &String| {
        let (own, trimmed) = (fold_case(cell), fold_case(cell.trim()));
        let joined = trimmed.split([' ', '-', '\u{a0}']).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
        let is_free = |name: &String| *name == own || written.iter().all(|other| fold_case(other) != *name);
        let meant = [own.clone(), trimmed, joined].into_iter().find(|name| is_needed(name) && is_free(name));
        meant.filter(|meant| *meant != own).unwrap_or_else(|| cell.clone())
    };
    written.iter().map(name).collect()
}

/// It depends on the header alone, which is all that is kept with a parked record.
pub(super) fn delimiter(input: &Input, files: &Files, header: &[u8]) -> u8 {
    let usual = usual_delimiter(files, &input.origin.file);
    let found = |delimiter: &u8| {
        let names = names(input, header, *delimiter);
        (input.select(&names).map(|selected| selected.len()).ok(), names.len())
    };
    let others = *b"|\t;,";
    let others = others.into_iter().filter(|_| files.delimiter.is_none() && files.column_names.is_none());
    others.chain([usual]).max_by_key(found).unwrap_or(usual)
}

/// Blanks the lines above the header in the `start` of a file, and gives the delimiter.
pub(super) fn find(input: &Input, files: &Files, start: &mut [u8]) -> u8 {
    let lines = start.split_inclusive(|byte| b"\r\n".contains(byte)).scan(0, |end, line| {
        *end += line.len();
        Some((*end - line.len(), line.trim_ascii_end()))
    });
    let lines: Vec<_> = lines.filter(|line| !line.1.is_empty()).take(TITLE_LINES + 1).collect();
    let filled =
        |line: &[u8], delimiter| Line::cells(line, delimiter).iter().filter(|cell| !cell.trim().is_empty()).count();
    let as_header = |(index, &(offset, line)): (usize, &(usize, &[u8]))| {
        let delimiter = delimiter(input, files, line);
        // A line that is as wide as the header could be a record.
        let is_title = |above: &(usize, &[u8])| filled(above.1, delimiter) < filled(line, delimiter);
        (input.select(&names(input, line, delimiter)).is_ok() && lines[..index].iter().all(is_title))
            .then_some((offset, delimiter))
    };
    let found = lines.iter().enumerate().filter(|_| files.column_names.is_none()).find_map(as_header);
    let (offset, delimiter) =
        found.unwrap_or_else(|| (0, delimiter(input, files, lines.first().map_or(&[], |line| line.1))));
    start[..offset].iter_mut().filter(|byte| !b"\r\n".contains(byte)).for_each(|byte| *byte = b' ');
    delimiter
}
