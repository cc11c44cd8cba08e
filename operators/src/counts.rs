//! What became of the deliveries.

use serde::{Deserialize, Serialize};

/// Always, `deliveries` = `applied` + `duplicates` + `parked` + `rejected` + `skipped`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub deliveries: u64,
    pub applied: u64,
    pub duplicates: u64,
    /// Those that wait now.
    pub parked: u64,
    pub rejected: u64,
    pub skipped: u64,
    /// Those that were parked and have since had their turn.
    pub released: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        self.deliveries += other.deliveries;
        self.applied += other.applied;
        self.duplicates += other.duplicates;
        self.parked += other.parked;
        self.rejected += other.rejected;
        self.skipped += other.skipped;
        self.released += other.released;
    }
}
