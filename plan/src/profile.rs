//! Lays one section of `[profiles]` over the rest of a pipeline file.

use toml::de::{DeTable, DeValue};

use crate::mistake::Problem;

const PROFILES: &str = "profiles";

/// Tables are merged, and any other value takes the place of the file's.
fn merge<'i>(table: &mut DeTable<'i>, layer: DeTable<'i>) {
    for (key, value) in layer {
        match (table.get_mut(key.get_ref().as_ref()).map(|own| own.get_mut()), value.get_ref()) {
            (Some(DeValue::Table(own)), DeValue::Table(layer)) => merge(own, layer.clone()),
            _ => drop(table.insert(key, value)),
        }
    }
}

/// Leaves the table without its profiles.
pub(crate) fn apply(table: &mut DeTable, profile: Option<&str>) -> Result<(), Problem> {
    let (all, rest): (DeTable, DeTable) =
        std::mem::take(table).into_iter().partition(|own| own.0.get_ref() == PROFILES);
    *table = rest;
    let wrong = || Problem::new("a profile is a table", "write its sections as in [profiles.NAME.sinks.NAME]");
    let all = all
        .into_iter()
        .next()
        .map_or(Ok(DeTable::default()), |own| own.1.get_ref().as_table().cloned().ok_or_else(wrong))?;
    let Some(name) = profile else { return Ok(()) };
    let layer = all.get(name).ok_or_else(|| Problem::unknown("profile", name, all.keys().map(|key| key.get_ref())))?;
    merge(table, layer.get_ref().as_table().ok_or_else(wrong)?.clone());
    Ok(())
}
