//! Writes a table's data files: whole, as appended changes, or with changes merged into the files that they touch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::i256;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use foldline_model::budget::{Budget, Share};
use foldline_plan::files::segment;
use foldline_plan::table::Table;
use foldline_stores::manifest::{ChangeFiles, DataFile};
use foldline_stores::series::{Series, checksum, token};
use foldline_stores::{block_on, in_parallel};

use super::encode::{self, Totals};
use crate::{Changes, Delta, Run, SinkError, Spool};

const FILE_ROWS: usize = 1 << 17;
const FILE_BYTES: usize = 128 << 20;
const FIRST_ROW_BYTES: usize = 512;

/// The commit in which a data file was written and its table's folder, if the path is one of the sink's.
pub(super) fn parse_path(path: &str) -> Option<(u64, &str)> {
    let [file, table, commit, "data"] = path.rsplit('/').take(4).collect::<Vec<_>>()[..] else { return None };
    file.strip_suffix(".parquet")?.parse::<u32>().ok()?;
    Some((parse_folder(commit)?, table))
}

pub(super) fn parse_folder(name: &str) -> Option<u64> {
    let (number, token) = name.split_once('-').filter(|(number, token)| number.len() == 10 && token.len() == 16)?;
    u64::from_str_radix(token, 16).ok().and(number.parse().ok())
}

/// Puts files into a folder of its own.
pub(super) struct Writer {
    records: Series,
    folder: String,
    files: AtomicUsize,
    threads: usize,
    budget: Arc<Budget>,
}

impl Writer {
    pub fn new(records: &Series, commit: u64, (threads, budget): (usize, Arc<Budget>)) -> Writer {
        Writer {
            records: records.clone(),
            folder: format!("data/{commit:010}-{}", token()),
            files: AtomicUsize::new(0),
            threads,
            budget,
        }
    }

    fn store(&self, table: &Table, parts: Vec<&[&[u8]]>) -> Result<(Vec<DataFile>, Totals), SinkError> {
        let first = self.files.fetch_add(parts.len(), Ordering::Relaxed);
        let store = |index: usize| {
            let (rows, path) =
                (parts[index], format!("{}/{}/{:05}.parquet", self.folder, segment(&table.name), first + index));
            let (bytes, totals) =
                encode::encode(table, rows).map_err(|cause| SinkError::Encode { table: table.name.clone(), cause })?;
            let before = index.checked_sub(1).and_then(|before| parts[before].last());
            let first_row = rows
                .first()
                .filter(|row| row.len() <= FIRST_ROW_BYTES && before != Some(row))
                .map(|row| BASE64.encode(row));
            let file = DataFile {
                path,
                rows: rows.len() as u64,
                bytes: bytes.len() as u64,
                checksum: checksum(&bytes),
                first_row,
            };
            match block_on(self.records.store.create(&file.path, bytes))? {
                true => Ok((file, totals)),
                false => Err(SinkError::Foreign(self.records.store.location(&file.path).to_string())),
            }
        };
        let (files, totals): (_, Vec<_>) =
            in_parallel((0..parts.len()).collect(), self.threads, store)?.into_iter().unzip();
        let total = |column: usize| totals.iter().fold(i256::ZERO, |sum, totals| sum.wrapping_add(totals[column]));
        Ok((files, (0..table.fields.len()).map(total).collect()))
    }

    fn write(&self, table: &Table, rows: &[&[u8]]) -> Result<(Vec<DataFile>, Totals), SinkError> {
        self.store(table, encode::split(rows, FILE_ROWS, FILE_BYTES))
    }

    /// Does `work` for each piece in turn, while the next is merged.
    pub fn each_piece(
        &self,
        changes: &Delta,
        mut work: impl FnMut(&Changes) -> Result<(), SinkError>,
    ) -> Result<(), SinkError> {
        let mut pieces = changes.pieces(&self.budget);
        if changes.held().is_some() {
            return pieces.try_for_each(|piece| work(&*piece?));
        }
        std::thread::scope(|scope| {
            let (sender, merged) = std::sync::mpsc::sync_channel(0);
            scope.spawn(move || pieces.try_for_each(|piece| sender.send(piece).map_err(drop)));
            merged.into_iter().try_for_each(|piece| work(&*piece?))
        })
    }

    /// An empty table has one file, for its columns.
    pub fn or_empty(&self, table: &Table, files: Vec<DataFile>) -> Result<Vec<DataFile>, SinkError> {
        if files.is_empty() { Ok(self.store(table, vec![&[]])?.0) } else { Ok(files) }
    }

    /// Writes the rows that came and those that went. Gives `count` each piece's growth, and the totals of both.
    pub fn append(
        &self,
        table: &Table,
        changes: &Delta,
        mut count: impl FnMut(i64, [Totals; 2]),
    ) -> Result<ChangeFiles, SinkError> {
        let (mut files, mut last_row) = (ChangeFiles::default(), None);
        self.each_piece(changes, |piece| {
            let [added, removed] = piece.sides();
            let ((mut more, plus), (mut fewer, minus)) = (self.write(table, &added)?, self.write(table, &removed)?);
            // A row's copies can lie in two pieces.
            if let Some(first) = more.first_mut().filter(|_| last_row.as_deref() == added.first().copied()) {
                first.first_row = None;
            }
            last_row = added.last().map(|row| row.to_vec());
            files.added.append(&mut more);
            files.removed.append(&mut fewer);
            count(added.len() as i64 - removed.len() as i64, [plus, minus]);
            Ok(())
        })?;
        Ok(files)
    }

    fn read(&self, file: &DataFile, take: &mut dyn FnMut(&[u8])) -> Result<(), SinkError> {
        let bytes = block_on(self.records.verified(&file.path, &file.checksum))?;
        Ok(encode::decode(bytes, take).map_err(|cause| self.records.damaged(&file.path, cause))?)
    }

    /// What appended changes come to in all.
    pub fn read_changes(&self, table: &Table, changes: &[ChangeFiles]) -> Result<Delta, SinkError> {
        let mut spool = Spool::new(&table.key);
        for (files, copies) in changes.iter().flat_map(|ChangeFiles { added, removed }| [(added, 1), (removed, -1)]) {
            for file in files {
                self.read(file, &mut |row| spool.push(row, copies))?;
                Spool::keep_within([&mut spool], self.budget.share(Share::Rows), &self.budget)?;
            }
        }
        Ok(spool.finish())
    }

    /// The table's files with `changes` merged in. Those in whose range no change falls stay.
    pub fn rewrite(&self, table: &Table, files: &[DataFile], changes: &Changes) -> Result<Vec<DataFile>, SinkError> {
        // Files go together where the border between them is not known, or one has become small.
        let mut units: Vec<(std::ops::Range<usize>, usize)> = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let border = file.first_row.as_ref().and_then(|row| BASE64.decode(row).ok());
            let is_small = |unit: &[DataFile]| {
                unit.iter().map(|file| file.rows as usize * 8 + file.bytes as usize / 128).sum::<usize>() < FILE_ROWS
            };
            match (units.last_mut(), border) {
                (None, _) => units.push((0..1, 0)),
                (Some(last), Some(border)) if !is_small(&files[last.0.clone()]) => {
                    units.push((index..index + 1, changes.count_before(&border)))
                }
                (Some(last), _) => last.0.end += 1,
            }
        }
        let rewrite = |unit: usize| {
            let (own, start) = (&files[units[unit].0.clone()], units[unit].1);
            let end = units.get(unit + 1).map_or(changes.len(), |next| next.1);
            if start == end {
                return Ok(own.to_vec());
            }
            let mut run = Run::new(&table.key);
            own.iter().try_for_each(|file| self.read(file, &mut |row| run.push(row, 1)))?;
            changes.range(start..end).for_each(|(row, copies)| run.push(row, copies));
            let merged = Changes::merge(&table.key, [run]);
            let [rows, lacking] = merged.sides();
            if !lacking.is_empty() {
                return Err(self.records.damaged(&own[0].path, "it lacks a row that has been removed since").into());
            }
            Ok(self.write(table, &rows)?.0)
        };
        self.or_empty(
            table,
            in_parallel::<_, _, SinkError>((0..units.len()).collect(), self.threads, rewrite)?.concat(),
        )
    }
}
