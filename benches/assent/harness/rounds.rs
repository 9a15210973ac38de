//! The results of one target's rounds.

use std::fmt;

use super::{load::LoadStats, usage::CpuUsage};

/// The results of one round.
pub type Round = (LoadStats, CpuUsage);

/// Accumulates rounds. Displays their medians and the range of their rates.
#[derive(Default)]
pub struct Rounds {
    stats: Vec<LoadStats>,
    cpu: Vec<CpuUsage>,
}

impl Rounds {
    /// Adds the results of one round.
    pub fn push(&mut self, (stats, cpu): Round) {
        self.stats.push(stats);
        self.cpu.push(cpu);
    }

    /// Returns the median rate and latencies. Panics if there are no rounds.
    pub fn median(&self) -> LoadStats {
        LoadStats::median(&self.stats)
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rates = || self.stats.iter().map(|round| round.rate);
        let min_rate = rates().fold(f64::MAX, f64::min);
        let max_rate = rates().fold(0.0, f64::max);
        write!(f, "{}  {min_rate:.0}..{max_rate:.0} tx/s  CPU µs:", self.median())?;
        let CpuUsage { servers, benchmark, with_database } = CpuUsage::median(&self.cpu);
        // A peer's process id is unknown, so its own CPU time is zero.
        if servers > 0.0 {
            write!(f, " {servers:.0} server,")?;
        }
        write!(f, " {with_database:.0} with its database, {benchmark:.0} benchmark")
    }
}
