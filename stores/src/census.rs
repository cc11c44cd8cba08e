//! Sorts what was seen of any number of events and audit rows, in a temporary file that goes with the process.

use rusqlite::{Connection, params};

#[derive(Debug, thiserror::Error)]
#[error("cannot sort in a temporary file: {0}\n  hint: set TMPDIR to a folder with room")]
pub struct CensusError(#[from] rusqlite::Error);

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub is_event: bool,
    /// A stream's type and id and a version; or an audit row's class, command id and digest.
    pub kind: String,
    pub name: String,
    pub version: i64,
    pub digest: i64,
    /// Which file of an archive it is in. `None` is the log.
    pub file: Option<u32>,
    pub partition: u32,
    pub offset: i64,
    pub time: i64,
    /// Whether the archive claims to reach this far.
    pub is_covered: bool,
}

impl Sighting {
    pub fn is_of_stream(&self, other: &Sighting) -> bool {
        (self.is_event, &self.kind, &self.name) == (other.is_event, &other.kind, &other.name)
    }
}

pub struct Census(Connection);

impl Census {
    pub fn new() -> Result<Census, CensusError> {
        let connection = Connection::open("")?;
        connection.execute_batch(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32768;
             CREATE TABLE seen (is_event, kind, name, version, digest, file, part, place, time, is_covered); BEGIN",
        )?;
        Ok(Census(connection))
    }

    pub fn add(&mut self, seen: &Sighting) -> Result<(), CensusError> {
        let Sighting { is_event, kind, name, version, digest, file, partition, offset, time, is_covered } = seen;
        let mut insert = self.0.prepare_cached("INSERT INTO seen VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        insert.execute(params![is_event, kind, name, version, digest, file, partition, offset, time, is_covered])?;
        Ok(())
    }

    /// Gives `take` the sightings of each version together: events first, and each stream's in order.
    pub fn sort(self, take: &mut dyn FnMut(&[Sighting])) -> Result<(), CensusError> {
        let mut query = self.0.prepare("SELECT * FROM seen ORDER BY is_event DESC, kind, name, version, rowid")?;
        let (mut rows, mut same) = (query.query([])?, Vec::<Sighting>::new());
        while let Some(row) = rows.next()? {
            let (is_event, kind, name, version, digest, file, partition, offset, time, is_covered) = row.try_into()?;
            let seen = Sighting { is_event, kind, name, version, digest, file, partition, offset, time, is_covered };
            if same.first().is_some_and(|first| !first.is_of_stream(&seen) || first.version != seen.version) {
                take(&same);
                same.clear();
            }
            same.push(seen);
        }
        if !same.is_empty() {
            take(&same);
        }
        Ok(())
    }
}
