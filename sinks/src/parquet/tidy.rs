//! Deletes the files to which no reader has been led for the grace time.
//!
//! A receipt says that the pointers had reached a record by the time the store gave the receipt.
//! Once it is as old as the grace time, the files that were written before that record and that it
//! does not name are dead, those of killed runs among them.

use std::collections::HashSet;
use std::time::Duration;

use foldline_plan::files::segment;
use foldline_stores::series::Series;

use super::data::{parse_folder, parse_path};
use super::ledger::Record;
use crate::SinkError;

/// The pointers have reached the record `current`.
pub(super) async fn tidy(records: Series, current: u64, tables: Vec<String>, grace: Duration) -> Result<(), SinkError> {
    let (store, receipts) = (&records.store, Series { folder: "_foldline/receipts", ..records.clone() });
    receipts.create(current, &()).await?;
    let listed = store.list(receipts.folder).await?;
    let mut times: Vec<_> =
        listed.iter().filter_map(|file| Some((receipts.number_of(&file.path)?, file.modified))).collect();
    times.retain(|(number, _)| *number <= current);
    let Some(&(_, now)) = times.last() else { return Ok(()) };
    let expired = times
        .iter()
        .rfind(|(_, time)| now.duration_since(*time).is_ok_and(|age| age >= grace))
        .map_or(0, |time| time.0);

    if let Some(record) = records.read::<Record>(expired).await? {
        let entries = record.manifest.iter().flat_map(|manifest| &manifest.tables);
        let named: HashSet<_> = entries.clone().flat_map(|table| table.all_files()).map(|file| &*file.path).collect();
        let is_dead =
            |path: &str| parse_path(path).is_some_and(|(commit, _)| commit < record.floor) && !named.contains(path);
        let dead: Vec<_> =
            store.list("data").await?.into_iter().map(|file| file.path).filter(|path| is_dead(path)).collect();
        // A symlink that still names a dead file belongs to a table that is no longer written.
        let written: HashSet<_> = tables.iter().map(|table| segment(table)).collect();
        let folders: HashSet<_> = dead
            .iter()
            .filter_map(|path| Some(parse_path(path)?.1))
            .filter(|folder| !written.contains(*folder))
            .collect();
        for symlink in folders.into_iter().map(|folder| format!("athena/{folder}/symlink.txt")) {
            let text = store.get(&symlink).await?.unwrap_or_default();
            if dead.iter().any(|path| String::from_utf8_lossy(&text).contains(path)) {
                store.delete(&symlink).await?;
            }
        }
        store.delete_all(dead).await?;
        let is_dead_folder =
            |path: &str| path.split('/').nth(1).and_then(parse_folder).is_some_and(|commit| commit < record.floor);
        store.remove_leftovers("data", &is_dead_folder);
    }

    let is_kept = |number: u64| number >= current || (number >= expired && times.iter().any(|time| time.0 == number));
    let mut old: Vec<_> = records
        .numbers(0)
        .await?
        .into_iter()
        .filter(|number| !is_kept(*number))
        .map(|number| records.path(number))
        .collect();
    old.extend(times.iter().filter(|time| !is_kept(time.0)).map(|time| receipts.path(time.0)));
    for series in [&records, &receipts] {
        store.remove_leftovers(series.folder, &|path| series.number_of(path).is_some_and(|number| number <= current));
    }
    Ok(store.delete_all(old).await?)
}
